//! Admin requests: changing settings at run time, electing leaders, and describing the quorum. The numeric codes are
//! those of Kafka's protocol.

use floodmark_client::{ConfigResource, ElectionType};
use floodmark_sim::{Cluster, eventually};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use crate::helpers::*;
use crate::on_cluster;

/// A config resource is a type and a name. Type 2 is a topic, and type 4 is a broker.
const TOPIC_RESOURCE: (i8, &str) = (2, "t");
/// The broker resource with an empty name holds the defaults for the whole cluster.
const CLUSTER_RESOURCE: (i8, &str) = (4, "");
// The operations of IncrementalAlterConfigs.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// A setting's name, an operation, and a value.
type ConfigEdit<'a> = (&'a str, i8, Option<&'a str>);

pub fn alter_request((resource_type, name): (i8, &str), edits: &[ConfigEdit<'_>]) -> IncrementalAlterConfigsRequest {
    let configs = edits.iter().map(|&(key, operation, value)| {
        AlterableConfig::default().with_name(text(key)).with_config_operation(operation).with_value(value.map(text))
    });
    let resource = AlterConfigsResource::default().with_resource_type(resource_type).with_resource_name(text(name));
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
}

/// Sends the request to node 1, and returns its error if it has one.
async fn alter(cluster: &Cluster, request: IncrementalAlterConfigsRequest) -> Option<ErrorCode> {
    ErrorCode::try_from_code(cluster.connect(1).await.call(&request, 1).await.unwrap().responses[0].error_code)
}

/// Every value that `key` has for a resource, as "value from source", with the one in effect first. The sources are 1
/// for the topic, 3 for the cluster's default, 4 for the properties file and 5 for the built-in default.
async fn describe_synonyms(cluster: &Cluster, (resource_type, name): (i8, &str), key: &str) -> Vec<String> {
    let resource = DescribeConfigsResource::default().with_resource_type(resource_type).with_resource_name(text(name));
    let resources = vec![resource.with_configuration_keys(Some(vec![text(key)]))];
    let request = DescribeConfigsRequest::default().with_resources(resources).with_include_synonyms(true);
    let configs = cluster.connect(1).await.call(&request, 4).await.unwrap().results.remove(0).configs;
    let synonyms = configs.into_iter().flat_map(|config| config.synonyms);
    synonyms.map(|synonym| format!("{} from {}", synonym.value.unwrap(), synonym.source)).collect()
}

#[test]
fn a_topic_overrides_the_cluster_which_overrides_the_file_and_each_takes_effect_at_once() {
    on_cluster(1, &[("message.max.bytes", "5000")], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let client = cluster.client();
        let large = "x".repeat(1000);
        let is_accepted =
            async |cluster: &Cluster| produce(&mut cluster.connect(1).await, ACKS_ALL, batch(&[&large])).await.is_ok();
        client.alter_settings(ConfigResource::Cluster, &[("message.max.bytes", Some("100"))]).await.unwrap();
        assert!(!is_accepted(cluster).await);
        set_topic_setting(cluster, "max.message.bytes", "2000").await;
        cluster.stop(1).await;
        cluster.start(1);
        wait_for_leader_and_isr(cluster, 1, 1, &[1]).await;
        assert!(is_accepted(cluster).await);
        assert_eq!(
            describe_synonyms(cluster, TOPIC_RESOURCE, "max.message.bytes").await,
            ["2000 from 1", "100 from 3", "5000 from 4", "1048588 from 5"]
        );
        assert_eq!(describe_synonyms(cluster, CLUSTER_RESOURCE, "message.max.bytes").await, ["100 from 3"]);
        assert_eq!(
            describe_synonyms(cluster, (4, "1"), "message.max.bytes").await,
            ["100 from 3", "5000 from 4", "1048588 from 5"]
        );
        assert_eq!(alter(cluster, alter_request(TOPIC_RESOURCE, &[("max.message.bytes", DELETE, None)])).await, None);
        assert!(!is_accepted(cluster).await);
    });
}

#[test]
fn append_and_subtract_on_a_list_setting_start_from_its_default() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        for (operation, items, result) in
            [(APPEND, "compact,delete", "delete,compact from 1"), (SUBTRACT, "delete,other", "compact from 1")]
        {
            assert_eq!(
                alter(cluster, alter_request(TOPIC_RESOURCE, &[("cleanup.policy", operation, Some(items))])).await,
                None
            );
            assert_eq!(describe_synonyms(cluster, TOPIC_RESOURCE, "cleanup.policy").await[0], result);
        }
    });
}

#[test]
fn a_refused_or_merely_validated_change_leaves_every_setting_as_it_was() {
    use ErrorCode::*;
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let version = cluster.image().version;
        let valid_edit = ("index.interval.bytes", SET, Some("1"));
        let cases: [((i8, &str), &[ConfigEdit<'_>], ErrorCode); 11] = [
            (TOPIC_RESOURCE, &[valid_edit, ("nope", SET, Some("1"))], InvalidConfig),
            (TOPIC_RESOURCE, &[valid_edit, ("flush.messages", SET, Some("0"))], InvalidConfig),
            (TOPIC_RESOURCE, &[valid_edit, ("flush.ms", APPEND, Some("1"))], InvalidConfig),
            (TOPIC_RESOURCE, &[valid_edit, ("flush.ms", SET, None)], InvalidRequest),
            (TOPIC_RESOURCE, &[valid_edit, valid_edit], InvalidRequest),
            ((2, "missing"), &[valid_edit], UnknownTopicOrPartition),
            ((2, "bad name"), &[valid_edit], InvalidTopicException),
            ((99, "t"), &[valid_edit], InvalidRequest),
            (CLUSTER_RESOURCE, &[("log.dirs", SET, Some("/x"))], InvalidRequest),
            (CLUSTER_RESOURCE, &[("min.insync.replicas", SET, Some("many"))], InvalidRequest),
            ((4, "1"), &[("min.insync.replicas", SET, Some("1"))], InvalidConfig),
        ];
        for (resource, edits, error) in cases {
            assert_eq!(alter(cluster, alter_request(resource, edits)).await, Some(error), "{resource:?} {edits:?}");
        }
        assert_eq!(alter(cluster, alter_request(TOPIC_RESOURCE, &[valid_edit]).with_validate_only(true)).await, None);
        assert_eq!(cluster.image().version, version);
    });
}

#[test]
fn a_preferred_leader_election_reports_a_result_for_each_partition() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[3, 2], &[2, 3]]).await;
        let client = cluster.client_via(&[1]);
        let elect = async |partitions: Option<&[(&str, i32)]>| -> Vec<_> {
            let results = client.elect_leaders(ElectionType::Preferred, partitions).await.unwrap().into_iter();
            results.map(|result| (result.partition, result.outcome.err().map(|error| error.code()))).collect()
        };
        cluster.stop(3).await;
        let errors =
            [ErrorCode::PreferredLeaderNotAvailable, ErrorCode::ElectionNotNeeded, ErrorCode::UnknownTopicOrPartition];
        assert_eq!(elect(Some(&[("t", 0), ("t", 1), ("t", 2)])).await, Vec::from_iter((0..).zip(errors.map(Some))));
        cluster.start(3);
        wait_for_leader_and_isr(cluster, 1, 2, &[3, 2]).await;
        assert_eq!(elect(None).await, [(0, None)]);
        wait_for_leader_and_isr(cluster, 1, 3, &[3, 2]).await;
    });
}

#[test]
fn any_broker_describes_the_quorum_with_its_voters_and_observers() {
    on_cluster(4, &[], async |cluster| {
        cluster.kill(1).await;
        create_topic(cluster, &[&[4]]).await;
        let has_caught_up = |quorum: &floodmark_client::QuorumDescription| {
            quorum.voters[1..]
                .iter()
                .chain(&quorum.observers)
                .all(|member| member.log_end == Some(quorum.high_watermark))
        };
        let quorum = eventually("the live nodes have caught up", async || {
            cluster.client_via(&[4]).describe_quorum().await.ok().filter(has_caught_up)
        })
        .await;
        let ids =
            |members: &[floodmark_client::QuorumReplica]| Vec::from_iter(members.iter().map(|member| member.node.0));
        assert_eq!(ids(&quorum.voters), vec![1, 2, 3]);
        assert_eq!(ids(&quorum.observers), vec![4]);
        assert!(quorum.leader.0 != 1 && quorum.voters[0].log_end < Some(quorum.high_watermark), "{quorum:?}");
    });
}
