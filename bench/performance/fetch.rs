//! Fetch requests on a bare connection, for the measurements that need less than a consumer does.

use anyhow::{Context, Result, ensure};
use floodmark_client::BrokerConnection;
use floodmark_host::os;
use floodmark_wire::text;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::cluster::{BenchCluster, node_index};

pub const FETCH_VERSION: i16 = 11;

pub async fn connect_to_leader(cluster: &BenchCluster<'_>, topic: &str, partition: i32) -> Result<BrokerConnection> {
    let metadata = cluster.client.fetch_topic_metadata(topic).await?;
    let leader = metadata.partition(partition)?.leader.context("there is no leader")?;
    Ok(BrokerConnection::connect_plaintext(&os::current(), &cluster.servers[node_index(leader)], "bench").await?)
}

/// A request for one partition, which does not wait for records.
pub fn fetch_request(topic: &str, partition: i32, offset: i64, max_bytes: i32) -> FetchRequest {
    let from = FetchPartition::default().with_partition(partition).with_fetch_offset(offset);
    let topic =
        FetchTopic::default().with_topic(text(topic)).with_partitions(vec![from.with_partition_max_bytes(max_bytes)]);
    FetchRequest::default().with_topics(vec![topic])
}

/// The one partition in the response to a [`fetch_request`]. Fails if it has an error.
pub fn fetched_partition(mut response: FetchResponse) -> Result<PartitionData> {
    let partition = response.responses.pop().and_then(|mut topic| topic.partitions.pop());
    let partition = partition.context("the Fetch response has no partition")?;
    ensure!(partition.error_code == 0, "a fetch has failed with {}", partition.error_code);
    Ok(partition)
}
