//! Waiting until a local cluster takes writes, and creating the topics that it should start with.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use floodmark_client::{Client, ClientOptions, ClusterMetadata, NewTopic};
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use floodmark_wire::ErrorCode;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long to wait for the partitions of an earlier run. Some may never become writable, as when their data was lost.
const OLD_PARTITIONS_TIMEOUT: Duration = Duration::from_secs(6);

/// A topic that must exist before the cluster counts as ready.
#[derive(Clone)]
pub struct WantedTopic {
    pub name: String,
    /// `None` stands for the brokers' `num.partitions`, or for however many the topic has if it exists.
    pub partitions: Option<u16>,
}

impl FromStr for WantedTopic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((name, count)) = text.split_once(':') else {
            return Ok(Self { name: text.to_owned(), partitions: None });
        };
        match count.parse() {
            Ok(partitions @ 1..) => Ok(Self { name: name.to_owned(), partitions: Some(partitions) }),
            _ => Err(format!("the number of partitions must be from 1 to {}, not {count:?}", u16::MAX)),
        }
    }
}

/// Asks each node of a starting cluster what it knows.
pub struct ReadinessCheck {
    addresses: Vec<Address>,
    connector: Arc<SecureConnector>,
}

impl ReadinessCheck {
    /// The check connects to the brokers at `addresses` with the inter-broker security settings in `properties`.
    pub fn new(addresses: &[Address], properties: &Properties) -> Result<Self> {
        let security = NodeConfig::new(properties)?.listeners.to_brokers;
        let connector = SecureConnector::open(&security).map_err(|problem| anyhow!(problem))?;
        Ok(Self { addresses: addresses.to_vec(), connector: Arc::new(connector) })
    }

    /// Waits until every node knows all the brokers and `topics`, and sees every partition as writable.
    pub async fn wait_until_ready(&self, topics: &[WantedTopic]) -> Result<()> {
        self.wait_until_all_nodes_see(|cluster| cluster.brokers.len() >= self.addresses.len()).await;
        // After the timeout the cluster is reported as ready, so that the user can find out what is wrong with it.
        let _ = timeout(OLD_PARTITIONS_TIMEOUT, self.wait_until_all_nodes_see(is_every_partition_writable)).await;
        let client = self.client_for(&self.addresses[0]);
        for topic in topics {
            self.create(&client, topic).await.with_context(|| format!("cannot create the topic {:?}", topic.name))?;
        }
        Ok(())
    }

    /// Creates a topic unless it exists, and waits until every node knows it.
    async fn create(&self, client: &Client, wanted: &WantedTopic) -> Result<()> {
        let partitions = wanted.partitions.map(i32::from);
        match client.create_topic(&NewTopic { name: wanted.name.clone(), partitions, ..NewTopic::default() }).await {
            Err(error) if error.code() == Some(ErrorCode::TopicAlreadyExists) => {}
            created => created?,
        }
        self.wait_until_all_nodes_see(|cluster| cluster.topics.iter().any(|topic| topic.name == wanted.name)).await;
        if let Some(partitions) = wanted.partitions {
            let actual = client.fetch_topic_metadata(&wanted.name).await?.partitions.len();
            let actual_text = if actual == 1 { "1 partition".to_owned() } else { format!("{actual} partitions") };
            ensure!(actual == usize::from(partitions), "it exists already, with {actual_text} instead of {partitions}");
        }
        Ok(())
    }

    async fn wait_until_all_nodes_see(&self, condition: impl Fn(&ClusterMetadata) -> bool) {
        let wait_for_node = async |address| {
            // An error only means that the node is not up yet.
            while !self.client_for(address).fetch_metadata(None, false).await.is_ok_and(|cluster| condition(&cluster)) {
                sleep(POLL_INTERVAL).await;
            }
        };
        join_all(self.addresses.iter().map(wait_for_node)).await;
    }

    /// Returns a new client, whose first request goes to `address`. It may send later requests to any broker.
    fn client_for(&self, address: &Address) -> Client {
        Client::new(os::current(), ClientOptions { bootstrap: vec![address.clone()], ..self.client_options() })
    }

    /// The options for a client of this cluster that has the rights of a broker.
    pub fn client_options(&self) -> ClientOptions {
        ClientOptions { connector: self.connector.clone(), ..ClientOptions::new(self.addresses.clone()) }
    }
}

/// Whether every partition has a leader, and a majority of its replicas in sync.
fn is_every_partition_writable(cluster: &ClusterMetadata) -> bool {
    let mut partitions = cluster.topics.iter().flat_map(|topic| topic.partitions.values());
    partitions
        .all(|partition| partition.leader.is_some() && 2 * partition.in_sync_replicas.len() > partition.replicas.len())
}
