//! Tests of the faults that can be injected into a local cluster.

mod commands;
mod coordinators;
mod ledger;
mod nodes_and_links;
mod requests;

use std::time::Duration;

use floodmark_client::{
    Acks, BrokerConnection, Client, ClientOptions, Consumer, Producer, ProducerOptions, ProducerRecord, StartAt,
};
use floodmark_host::{Address, os};
use floodmark_testing::RunningCluster;
use floodmark_wire::NodeId;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::harness::WAIT_TIMEOUT;

/// Applies a fault that is given as JSON, and returns the id of its node if it has one.
async fn apply(cluster: &RunningCluster, fault: Value) -> Option<u16> {
    cluster.apply(serde_json::from_value(fault).unwrap()).await.unwrap().node
}

fn addresses(cluster: &RunningCluster) -> Vec<Address> {
    cluster.bootstrap_servers().split(',').map(|address| address.parse().unwrap()).collect()
}

/// A client that soon gives up on a silent node, and goes on to the others.
fn client(cluster: &RunningCluster) -> Client {
    let options = ClientOptions::new(addresses(cluster));
    Client::new(
        os::current(),
        ClientOptions { request_timeout: Duration::from_secs(2), retry_timeout: WAIT_TIMEOUT, ..options },
    )
}

async fn connect(cluster: &RunningCluster, node: u16, client_id: &str) -> BrokerConnection {
    let address = &addresses(cluster)[usize::from(node - 1)];
    BrokerConnection::connect_plaintext(&os::current(), address, client_id).await.unwrap()
}

async fn eventually<T>(condition: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let wait = async {
        loop {
            if let Some(value) = attempt().await {
                return value;
            }
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(WAIT_TIMEOUT, wait).await.unwrap_or_else(|_| panic!("timed out waiting until {condition}"))
}

/// Writes one record to the topic `t`, with retries.
async fn write(cluster: &RunningCluster, value: &str) {
    let options = ProducerOptions { acks: Acks::All, ..ProducerOptions::default() };
    let mut producer = eventually("t is known", async || Producer::new(client(cluster), "t", options).await.ok()).await;
    producer.push(ProducerRecord { value: Some(value.as_bytes()), ..ProducerRecord::default() });
    producer.flush().await.unwrap();
}

/// The values in partition 0 of `topic`, concatenated.
async fn read_all(cluster: &RunningCluster, topic: &str) -> String {
    let end = client(cluster).resolve_offsets(topic, &[0], StartAt::Latest).await.unwrap()[&0];
    let mut consumer = Consumer::new(client(cluster), topic, Some(&[0]), StartAt::Earliest).await.unwrap();
    let mut values = Vec::new();
    while consumer.positions()[&0] < end {
        values.extend(consumer.poll().await.unwrap().into_iter().flat_map(|record| record.value.unwrap()));
    }
    String::from_utf8(values).unwrap()
}

/// The leader and the ISR of partition 0 of `topic`.
async fn leader_and_isr(cluster: &RunningCluster, topic: &str) -> (u16, Vec<u16>) {
    let id = |node: NodeId| node.0 as u16;
    eventually("the partition has a leader", async || {
        let partition = client(cluster).fetch_topic_metadata(topic).await.ok()?.partitions.remove(&0)?;
        Some((id(partition.leader?), partition.in_sync_replicas.into_iter().map(id).collect()))
    })
    .await
}
