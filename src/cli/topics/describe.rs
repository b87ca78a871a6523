//! `floodmark topics describe`: each partition's leader and replicas, and each replica's offsets and size.

use std::collections::BTreeMap;

use anyhow::Result;
use comfy_table::{Table, presets};
use floodmark_client::{Client, ClusterMetadata, ReplicaDescription, TopicDescription, TopicPartition};
use floodmark_wire::NodeId;
use futures_util::future::join_all;

use crate::cli::output::{format_list, format_size};

/// Describes the named topics, or all topics except the internal ones if `names` is empty.
pub async fn describe(client: &Client, names: &[String]) -> Result<Vec<TopicDescription>> {
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let cluster = client.fetch_metadata((!names.is_empty()).then_some(&names), false).await?;
    let describe_all = async {
        let mut described = Vec::new();
        for topic in cluster.topics.iter().filter(|topic| !names.is_empty() || !topic.is_internal) {
            described.push(client.describe_topic(&cluster, topic).await?);
        }
        anyhow::Ok(described)
    };
    let (described, sizes) = tokio::join!(describe_all, fetch_replica_sizes(client, &cluster));
    let mut described = described?;
    for topic in &mut described {
        for partition in &mut topic.partitions {
            for log in &mut partition.logs {
                log.bytes = sizes.get(&(TopicPartition::new(&topic.name, partition.partition), log.broker)).copied();
            }
        }
    }
    Ok(described)
}

/// The size of each broker's replicas. A broker that is down, or that the user may not ask, has none.
async fn fetch_replica_sizes(client: &Client, cluster: &ClusterMetadata) -> BTreeMap<(TopicPartition, NodeId), u64> {
    let fetch = async |&broker: &NodeId| (broker, client.describe_log_dirs(broker).await.unwrap_or_default());
    let mut sizes = BTreeMap::new();
    for (broker, directories) in join_all(cluster.brokers.keys().map(fetch)).await {
        let logs = directories.into_iter().flat_map(|directory| directory.logs).filter(|log| !log.is_future);
        sizes.extend(logs.map(|log| ((log.topic_partition, broker), log.bytes)));
    }
    sizes
}

pub fn format_topic(topic: &TopicDescription) -> String {
    let ids = |ids: &[NodeId]| format_list(ids);
    let offsets = |logs: &[ReplicaDescription], pick: fn(&ReplicaDescription) -> Option<i64>| {
        let format_replica = |log: &ReplicaDescription| {
            format!("{}:{}", log.broker, pick(log).map_or("?".to_owned(), |offset| offset.to_string()))
        };
        logs.iter().map(format_replica).collect::<Vec<_>>().join(" ")
    };
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header([
        "PARTITION",
        "LEADER",
        "EPOCH",
        "REPLICAS",
        "ISR",
        "OUT OF SYNC",
        "LOG END",
        "HIGH WATERMARK",
        "START",
        "SIZE",
    ]);
    for partition in &topic.partitions {
        let leader = match partition.leader {
            Some(id) => id.to_string(),
            None if partition.waiting_for.is_empty() => "none".to_owned(),
            None => format!("none, waiting for {}", ids(&partition.waiting_for)),
        };
        let leader_log = partition.logs.iter().find(|log| Some(log.broker) == partition.leader);
        table.add_row([
            partition.partition.to_string(),
            leader,
            partition.leader_epoch.to_string(),
            ids(&partition.replicas),
            ids(&partition.isr),
            ids(&partition.out_of_sync),
            offsets(&partition.logs, |log| log.log_end),
            offsets(&partition.logs, |log| log.high_watermark),
            format_list(leader_log.and_then(|log| log.log_start)),
            format_list(leader_log.and_then(|log| log.bytes).map(format_size)),
        ]);
    }
    let configs: Vec<_> =
        topic.configs.iter().map(|(name, value)| format!("  {name}={}", value.escape_debug())).collect();
    format!(
        "Topic {}  id {}  partitions {}{}\n{}",
        topic.name,
        topic.id,
        topic.partitions.len(),
        configs.concat(),
        table.trim_fmt()
    )
}
