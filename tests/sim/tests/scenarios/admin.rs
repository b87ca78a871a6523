//! Settings changed at run time, elections on request, and the quorum's description. The codes are Kafka's.

use floodmark_client::{Election, SettingsOf};
use floodmark_sim::{Cluster, eventually};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use crate::on_cluster;
use crate::requests::*;

const TOPIC: (i8, &str) = (2, "t");
const CLUSTER: (i8, &str) = (4, "");
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

type Edit<'a> = (&'a str, i8, Option<&'a str>);

pub fn alter_request((kind, name): (i8, &str), edits: &[Edit<'_>]) -> IncrementalAlterConfigsRequest {
    let configs = edits.iter().map(|&(key, operation, value)| {
        AlterableConfig::default().with_name(text(key)).with_config_operation(operation).with_value(value.map(text))
    });
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
}

async fn alter(cluster: &Cluster, request: IncrementalAlterConfigsRequest) -> Option<ErrorCode> {
    ErrorCode::try_from_code(cluster.connect(1).await.call(&request, 1).await.unwrap().responses[0].error_code)
}

/// Each place that gives `key` a value, the winner first.
async fn describe(cluster: &Cluster, (kind, name): (i8, &str), key: &str) -> Vec<String> {
    let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    let resources = vec![resource.with_configuration_keys(Some(vec![text(key)]))];
    let request = DescribeConfigsRequest::default().with_resources(resources).with_include_synonyms(true);
    let configs = cluster.connect(1).await.call(&request, 4).await.unwrap().results.remove(0).configs;
    let synonyms = configs.into_iter().flat_map(|config| config.synonyms);
    synonyms.map(|synonym| format!("{} from {}", synonym.value.unwrap(), synonym.source)).collect()
}

#[test]
fn a_topic_overrides_the_cluster_which_overrides_the_file_and_each_takes_effect_at_once() {
    on_cluster(1, &[("message.max.bytes", "5000")], async |cluster| {
        create(cluster, &[&[1]]).await;
        let (client, large) = (cluster.client(), "x".repeat(1000));
        let fits =
            async |cluster: &Cluster| produce(&mut cluster.connect(1).await, ALL, batch(&[&large])).await.is_ok();
        client.alter_settings(SettingsOf::Cluster, &[("message.max.bytes", Some("100"))]).await.unwrap();
        assert!(!fits(cluster).await);
        set(cluster, "max.message.bytes", "2000").await;
        cluster.stop(1).await;
        cluster.start(1);
        until_standing(cluster, 1, 1, &[1]).await;
        assert!(fits(cluster).await);
        assert_eq!(
            describe(cluster, TOPIC, "max.message.bytes").await,
            ["2000 from 1", "100 from 3", "5000 from 4", "1048588 from 5"]
        );
        assert_eq!(describe(cluster, CLUSTER, "message.max.bytes").await, ["100 from 3"]);
        assert_eq!(
            describe(cluster, (4, "1"), "message.max.bytes").await,
            ["100 from 3", "5000 from 4", "1048588 from 5"]
        );
        assert_eq!(alter(cluster, alter_request(TOPIC, &[("max.message.bytes", DELETE, None)])).await, None);
        assert!(!fits(cluster).await);
    });
}

#[test]
fn lists_grow_and_shrink_from_their_default() {
    on_cluster(1, &[], async |cluster| {
        create(cluster, &[&[1]]).await;
        for (operation, items, result) in
            [(APPEND, "compact,delete", "delete,compact from 1"), (SUBTRACT, "delete,other", "compact from 1")]
        {
            assert_eq!(alter(cluster, alter_request(TOPIC, &[("cleanup.policy", operation, Some(items))])).await, None);
            assert_eq!(describe(cluster, TOPIC, "cleanup.policy").await[0], result);
        }
    });
}

#[test]
fn a_refused_or_merely_validated_change_leaves_every_setting_as_it_was() {
    use ErrorCode::*;
    on_cluster(1, &[], async |cluster| {
        create(cluster, &[&[1]]).await;
        let (version, good) = (cluster.image().version, ("index.interval.bytes", SET, Some("1")));
        let cases: [((i8, &str), &[Edit<'_>], ErrorCode); 11] = [
            (TOPIC, &[good, ("nope", SET, Some("1"))], InvalidConfig),
            (TOPIC, &[good, ("flush.messages", SET, Some("0"))], InvalidConfig),
            (TOPIC, &[good, ("flush.ms", APPEND, Some("1"))], InvalidConfig),
            (TOPIC, &[good, ("flush.ms", SET, None)], InvalidRequest),
            (TOPIC, &[good, good], InvalidRequest),
            ((2, "missing"), &[good], UnknownTopicOrPartition),
            ((2, "bad name"), &[good], InvalidTopicException),
            ((99, "t"), &[good], InvalidRequest),
            (CLUSTER, &[("log.dirs", SET, Some("/x"))], InvalidRequest),
            (CLUSTER, &[("min.insync.replicas", SET, Some("many"))], InvalidRequest),
            ((4, "1"), &[("min.insync.replicas", SET, Some("1"))], InvalidConfig),
        ];
        for (resource, edits, error) in cases {
            assert_eq!(alter(cluster, alter_request(resource, edits)).await, Some(error), "{resource:?} {edits:?}");
        }
        assert_eq!(alter(cluster, alter_request(TOPIC, &[good]).with_validate_only(true)).await, None);
        assert_eq!(cluster.image().version, version);
    });
}

#[test]
fn a_preferred_election_says_for_each_partition_what_came_of_it() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[3, 2], &[2, 3]]).await;
        let client = cluster.client_of(&[1]);
        let elect = async |partitions: Option<&[(&str, i32)]>| -> Vec<_> {
            let results = client.elect_leaders(Election::Preferred, partitions).await.unwrap().into_iter();
            results.map(|result| (result.partition, result.outcome.err().map(|error| error.code()))).collect()
        };
        cluster.stop(3).await;
        let errors =
            [ErrorCode::PreferredLeaderNotAvailable, ErrorCode::ElectionNotNeeded, ErrorCode::UnknownTopicOrPartition];
        assert_eq!(elect(Some(&[("t", 0), ("t", 1), ("t", 2)])).await, Vec::from_iter((0..).zip(errors.map(Some))));
        cluster.start(3);
        until_standing(cluster, 1, 2, &[3, 2]).await;
        assert_eq!(elect(None).await, [(0, None)]);
        until_standing(cluster, 1, 3, &[3, 2]).await;
    });
}

#[test]
fn any_broker_describes_the_quorum_with_its_voters_and_observers() {
    on_cluster(4, &[], async |cluster| {
        cluster.kill(1).await;
        create(cluster, &[&[4]]).await;
        let is_level = |quorum: &floodmark_client::QuorumDescription| {
            quorum.voters[1..]
                .iter()
                .chain(&quorum.observers)
                .all(|member| member.log_end == Some(quorum.high_watermark))
        };
        let quorum = eventually("the live nodes are level", async || {
            cluster.client_of(&[4]).describe_quorum().await.ok().filter(is_level)
        })
        .await;
        let ids =
            |members: &[floodmark_client::QuorumReplica]| Vec::from_iter(members.iter().map(|member| member.node.0));
        assert_eq!((ids(&quorum.voters), ids(&quorum.observers)), (vec![1, 2, 3], vec![4]));
        assert!(quorum.leader.0 != 1 && quorum.voters[0].log_end < Some(quorum.high_watermark), "{quorum:?}");
    });
}
