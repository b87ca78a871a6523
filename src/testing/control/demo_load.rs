//! A steady producer that the page can switch on, so that there is something to watch.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use floodmark_client::{Acks, Client, ClientOptions, NewTopic, Producer, ProducerOptions, ProducerRecord};
use floodmark_host::{Host, Task};
use floodmark_wire::{ErrorCode, NodeId};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::cluster::LocalCluster;

pub const DEMO_TOPIC: &str = "chaos-demo";
const RECORD_INTERVAL: Duration = Duration::from_millis(50);
/// Short enough for the producer to follow a failover as soon as the cluster has made it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

pub struct DemoLoad {
    host: Host,
    producer: Mutex<Option<Task>>,
}

impl DemoLoad {
    pub fn new(host: Host) -> Self {
        Self { host, producer: Mutex::default() }
    }

    pub fn is_running(&self) -> bool {
        self.producer.lock().is_some()
    }

    /// Creates the topic unless it exists, and writes to it with acks=1, so that a failover has something to truncate.
    pub async fn start(&self, cluster: &LocalCluster) -> Result<()> {
        let options = ClientOptions {
            client_id: "floodmark-demo".to_owned(),
            request_timeout: REQUEST_TIMEOUT,
            ..cluster.readiness.client_options()
        };
        let client = Client::new(self.host.clone(), options);
        if client.fetch_topic_metadata(DEMO_TOPIC).await.is_err() {
            match client.create_topic(&demo_topic(cluster)).await {
                Err(error) if error.code() == Some(ErrorCode::TopicAlreadyExists) => {}
                created => created.with_context(|| format!("cannot create the topic {DEMO_TOPIC}"))?,
            }
        }
        *self.producer.lock() = Some(self.host.spawn(async move {
            loop {
                // Faults may make the producer give up. It then starts again.
                let Err(error) = produce(&client).await;
                tracing::debug!("the demonstration load has failed: {error}");
                sleep(RECORD_INTERVAL).await;
            }
        }));
        Ok(())
    }

    pub fn stop(&self) {
        self.producer.lock().take();
    }
}

/// With two replicas and a minimum ISR of one, three nodes are enough to lose the whole ISR and keep a quorum, which an
/// unclean election needs.
fn demo_topic(cluster: &LocalCluster) -> NewTopic {
    let replicas = cluster.nodes().iter().take(2).map(|node| NodeId(node.id.into()));
    let settings = [("min.insync.replicas", "1"), ("segment.ms", "600000"), ("retention.ms", "600000")];
    NewTopic {
        name: DEMO_TOPIC.to_owned(),
        assignment: vec![replicas.collect()],
        settings: settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        ..NewTopic::default()
    }
}

async fn produce(client: &Client) -> Result<Infallible> {
    let options = ProducerOptions { acks: Acks::Leader, ..ProducerOptions::default() };
    let mut producer = Producer::new(client.clone(), DEMO_TOPIC, options).await?;
    loop {
        let value = client.wall_clock_ms().to_string();
        producer.push(ProducerRecord { value: Some(value.as_bytes()), ..ProducerRecord::default() });
        producer.flush().await?;
        sleep(RECORD_INTERVAL).await;
    }
}
