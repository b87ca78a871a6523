//! Creating, growing, describing and deleting topics.

use std::path::Path;

use floodmark_client::NewTopic;
use floodmark_sim::eventually;
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_topic_partitions_request::Cursor;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    CreateTopicsRequest, DescribeConfigsRequest, DescribeTopicPartitionsRequest, MetadataRequest,
};

use crate::helpers::*;
use crate::on_cluster;

fn new_topic(name: &str, partitions: i32) -> NewTopic {
    NewTopic { name: name.to_owned(), partitions: Some(partitions), ..NewTopic::default() }
}

#[test]
fn a_topics_partition_count_can_grow_but_not_shrink() {
    on_cluster(3, &[], async |cluster| {
        let client = cluster.client();
        client.create_topic(&new_topic("t", 2)).await.unwrap();
        client.create_partitions("t", 5).await.unwrap();
        for count in [5, 3] {
            assert_eq!(
                client.create_partitions("t", count).await.unwrap_err().code(),
                Some(ErrorCode::InvalidPartitions)
            );
        }
        let partitions = client.fetch_topic_metadata("t").await.unwrap().partitions;
        assert_eq!(partitions.values().map(|partition| partition.replicas.len()).collect::<Vec<_>>(), [3; 5]);
    });
}

#[test]
fn any_broker_accepts_admin_requests_and_shows_their_effect_at_once() {
    on_cluster(5, &[], async |cluster| {
        for id in 1..=5 {
            let client = cluster.client_via(&[id]);
            client.create_topic(&new_topic("t", id)).await.unwrap();
            assert_eq!(client.fetch_topic_metadata("t").await.unwrap().partitions.len(), id as usize);
            client.delete_topic("t").await.unwrap();
            assert_eq!(
                client.fetch_topic_metadata("t").await.unwrap_err().code(),
                Some(ErrorCode::UnknownTopicOrPartition)
            );
        }
    });
}

#[test]
fn topics_are_auto_created_only_when_both_client_and_broker_allow_it() {
    on_cluster(3, &[("num.partitions", "4")], async |cluster| {
        cluster.stop(3).await;
        cluster.set_property(3, "auto.create.topics.enable", "false");
        cluster.start(3);
        cluster.wait_until_all_active().await;
        assert!(cluster.client_via(&[1]).fetch_metadata(Some(&["t"]), false).await.is_err());
        assert!(cluster.client_via(&[3]).fetch_metadata(Some(&["t"]), true).await.is_err());
        let created = cluster.client_via(&[1]).fetch_metadata(Some(&["t"]), true).await.unwrap().topics.remove(0);
        assert_eq!(created.partitions.len(), 4);
        assert_eq!(created.partitions[&0].replicas.len(), 3);
    });
}

#[test]
fn a_broker_that_missed_a_re_creation_keeps_nothing_of_the_old_topic() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["old", "old"]).await;
        cluster.stop(3).await;
        cluster.client().delete_topic("t").await.unwrap();
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["new", "new"]).await;
        cluster.start(3);
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2, 3]).await;
        assert_eq!(cluster.log_bytes(3, "t-0"), cluster.log_bytes(1, "t-0"));
        let has_deleted_log =
            |id| cluster.disk(id).list(Path::new("/data")).unwrap().iter().any(|name| name.ends_with("-delete"));
        eventually("the old logs are gone", async || (!(1..=3).any(has_deleted_log)).then_some(())).await;
    });
}

#[test]
fn a_topics_settings_are_checked_applied_and_described_with_their_sources() {
    on_cluster(1, &[("message.max.bytes", "5000")], async |cluster| {
        let topic_with_setting = |name: &str, value: &str| NewTopic {
            settings: vec![(name.to_owned(), value.to_owned())],
            ..new_topic("t", 1)
        };
        for (name, value, hint) in [
            ("segment.byte", "1", "did you mean segment.bytes"),
            ("segment.ms", "soon", "soon"),
            ("remote.storage.enable", "true", "only the default"),
        ] {
            let error = cluster.client().create_topic(&topic_with_setting(name, value)).await.unwrap_err();
            assert!(error.code() == Some(ErrorCode::InvalidConfig) && error.to_string().contains(hint), "{error}");
        }
        cluster.client().create_topic(&topic_with_setting("max.message.bytes", "100")).await.unwrap();
        let connection = &mut cluster.connect(1).await;
        assert_eq!(produce(connection, ACKS_ALL, batch(&["x"; 10])).await, Err(ErrorCode::MessageTooLarge));

        let resource = DescribeConfigsResource::default().with_resource_type(2).with_resource_name(text("t"));
        let resources = vec![resource.with_configuration_keys(Some(vec![text("max.message.bytes")]))];
        let request = DescribeConfigsRequest::default().with_resources(resources).with_include_synonyms(true);
        let described = connection.call(&request, 4).await.unwrap();
        let synonyms = described.results[0].configs[0]
            .synonyms
            .iter()
            .map(|synonym| (synonym.name.as_str(), synonym.value.as_deref().unwrap(), synonym.source));
        assert_eq!(
            synonyms.collect::<Vec<_>>(),
            [("max.message.bytes", "100", 1), ("message.max.bytes", "5000", 4), ("message.max.bytes", "1048588", 5)]
        );
    });
}

#[test]
fn a_small_request_cannot_ask_for_a_huge_amount() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let connection = &mut cluster.connect(1).await;
        let id = cluster.client().fetch_topic_metadata("t").await.unwrap().id.uuid();
        // A topic that is requested by id under several names is described only once.
        let aliases =
            ["a", "b"].map(|name| MetadataRequestTopic::default().with_topic_id(id).with_name(Some(text(name))));
        let request = MetadataRequest::default().with_topics(Some(aliases.into()));
        assert_eq!(connection.call(&request, 12).await.unwrap().topics.len(), 1);

        let large = ["a", "b"].map(|name| {
            CreatableTopic::default().with_name(text(name)).with_num_partitions(6000).with_replication_factor(1)
        });
        let results =
            connection.call(&CreateTopicsRequest::default().with_topics(large.into()), 7).await.unwrap().topics;
        assert!(results.iter().all(|result| result.error_code == ErrorCode::PolicyViolation.code()));
        assert_eq!(cluster.client().fetch_metadata(None, false).await.unwrap().topics.len(), 1);
    });
}

#[test]
fn partitions_are_described_in_pages() {
    on_cluster(1, &[], async |cluster| {
        for (name, partitions) in [("b", 3), ("a", 2), ("c", 1)] {
            cluster.client().create_topic(&new_topic(name, partitions)).await.unwrap();
        }
        let mut request = DescribeTopicPartitionsRequest::default().with_response_partition_limit(2);
        let mut pages = Vec::new();
        loop {
            let response = cluster.connect(1).await.call(&request, 0).await.unwrap();
            let page = response.topics.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|partition| format!("{}{}", topic.name.as_ref().unwrap().0, partition.partition_index))
            });
            pages.push(page.collect::<String>());
            let Some(next) = response.next_cursor else { break };
            request.cursor =
                Some(Cursor::default().with_topic_name(next.topic_name).with_partition_index(next.partition_index));
        }
        assert_eq!(pages, ["a0a1", "b0b1", "b2c0"]);
    });
}
