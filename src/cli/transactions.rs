//! `floodmark transactions`.

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::{Client, PartitionProducer, TransactionDescription, TransactionListing};
use floodmark_metadata::TRANSACTIONS_TOPIC;
use jiff::Timestamp;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::{Confirmation, coordinators};

/// List and describe transactions, find those that hang, and abort them.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark transactions list --state Ongoing")]
pub struct TransactionsCommand {
    #[command(subcommand)]
    action: TransactionsAction,
    #[command(flatten)]
    connect: ConnectionArgs,
}

#[derive(Subcommand)]
enum TransactionsAction {
    /// List the transactional ids
    #[command(after_help = "Example:\n  floodmark transactions list --state Ongoing")]
    List {
        /// Only those that are Empty, Ongoing, PrepareCommit, PrepareAbort, CompleteCommit or CompleteAbort. May be repeated
        #[arg(long = "state", value_name = "STATE")]
        states: Vec<String>,
    },
    /// Show an id's producer and transaction, as its coordinator knows them
    #[command(after_help = "Example:\n  floodmark transactions describe payments-1")]
    Describe {
        /// The producer's transactional id
        transactional_id: String,
    },
    /// Show the producers that a topic's partitions know, and where their open transactions begin
    #[command(visible_alias = "describe-producers", after_help = "Example:\n  floodmark transactions producers orders")]
    Producers {
        /// The topic
        topic: String,
        /// The partition [default: all]
        #[arg(long, short)]
        partition: Option<i32>,
    },
    /// Find open transactions that no coordinator is going to end. They hold up read_committed consumers
    #[command(after_help = "Example:\n  floodmark transactions find-hanging")]
    FindHanging {
        /// The topics to search [default: all]
        topics: Vec<String>,
    },
    /// Abort a transaction that hangs in one partition
    #[command(after_help = "Example:\n  floodmark transactions abort orders --partition 3 --start-offset 1200")]
    Abort {
        /// The topic
        topic: String,
        /// The partition
        #[arg(long, short)]
        partition: i32,
        /// As find-hanging shows it
        #[arg(long, value_name = "OFFSET")]
        start_offset: i64,
        #[command(flatten)]
        consent: Confirmation,
    },
    /// Abort an id's open transaction in all of its partitions, and fence its producer
    #[command(after_help = "Example:\n  floodmark transactions terminate payments-1")]
    Terminate {
        /// The producer's transactional id
        transactional_id: String,
        #[command(flatten)]
        consent: Confirmation,
    },
}

impl TransactionsCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.connect().await?;
        let show = |value: serde_json::Value, text: String| self.connect.print_result(&value, text);
        match self.action {
            TransactionsAction::List { states } => {
                let listed = client.list_transactions(&states).await?;
                show(json!(listed), format_listings(&listed))?;
                coordinators::require_all_available(&client, TRANSACTIONS_TOPIC, "transactions").await
            }
            TransactionsAction::Describe { transactional_id } => {
                let described = client.describe_transaction(&transactional_id).await?;
                show(json!(described), format_description(&described))
            }
            TransactionsAction::Producers { topic, partition } => {
                let found = client.describe_producers(&client.fetch_topic_metadata(&topic).await?, partition).await?;
                show(json!(found), format_producers(&found))
            }
            TransactionsAction::FindHanging { topics } => {
                let names = Vec::from_iter(topics.iter().map(String::as_str));
                let topics = client.fetch_metadata((!names.is_empty()).then_some(&names), false).await?.topics;
                let found = client.find_hanging_transactions(&topics).await?;
                show(
                    json!(found),
                    if found.is_empty() { "No transaction hangs.".to_owned() } else { format_producers(&found) },
                )
            }
            TransactionsAction::Abort { topic, partition, start_offset, consent } => {
                let aborted = abort_hanging_transaction(&client, &topic, partition, start_offset, consent).await?;
                show(
                    json!(aborted),
                    format!("Aborted the transaction from offset {start_offset} of {topic}-{partition}."),
                )
            }
            TransactionsAction::Terminate { transactional_id: id, consent } => {
                client.describe_transaction(&id).await?;
                consent.require(&format!("Abort the transaction of {id:?}, and fence its producer?"))?;
                client.fence_producer(&id).await?;
                show(
                    json!({ "transactional_id": id, "terminated": true }),
                    format!("Fenced {id:?}, which has no open transaction now."),
                )
            }
        }
    }
}

async fn abort_hanging_transaction(
    client: &Client,
    topic: &str,
    partition: i32,
    start: i64,
    consent: Confirmation,
) -> Result<PartitionProducer> {
    let (info, place) = (client.fetch_topic_metadata(topic).await?, format!("offset {start} of {topic}-{partition}"));
    let is_meant = |each: &PartitionProducer| (each.partition, each.open_from) == (partition, Some(start));
    let open = client.describe_producers(&info, Some(partition)).await?.into_iter().find(is_meant);
    let open = open.with_context(|| format!("no open transaction begins at {place}"))?;
    ensure!(
        client.find_hanging_transactions(&[info]).await?.iter().any(is_meant),
        "the transaction from {place} does not hang, and to abort it here alone could tear it; `transactions terminate` aborts all of it"
    );
    consent.require(&format!("Abort the transaction from {place}?"))?;
    client.abort_in_partition(&open).await?;
    Ok(open)
}

fn format_time(ms: Option<i64>) -> String {
    let time = ms.filter(|&ms| ms >= 0).and_then(|ms| Timestamp::from_millisecond(ms).ok());
    time.map_or("-".to_owned(), |time| time.to_string())
}

fn format_listings(listed: &[TransactionListing]) -> String {
    let row = |each: &TransactionListing| {
        let id = each.transactional_id.escape_debug().to_string();
        [id, each.coordinator.to_string(), each.producer_id.to_string(), each.state.clone()]
    };
    format_table(["TRANSACTIONAL ID", "COORDINATOR", "PRODUCER", "STATE"], listed.iter().map(row))
}

fn format_description(described: &TransactionDescription) -> String {
    let partitions = described
        .partitions
        .iter()
        .flat_map(|(topic, indexes)| indexes.iter().map(move |index| format!("{topic}-{index}")));
    let row = [
        described.transactional_id.escape_debug().to_string(),
        described.producer_id.to_string(),
        described.producer_epoch.to_string(),
        described.state.clone(),
        format_time(described.started_ms),
        described.timeout_ms.to_string(),
        Vec::from_iter(partitions).join(","),
    ];
    format_table(["TRANSACTIONAL ID", "PRODUCER", "EPOCH", "STATE", "STARTED", "TIMEOUT MS", "PARTITIONS"], [row])
}

fn format_producers(found: &[PartitionProducer]) -> String {
    let row = |each: &PartitionProducer| {
        [
            each.topic.clone(),
            each.partition.to_string(),
            each.producer_id.to_string(),
            each.producer_epoch.to_string(),
            each.last_sequence.to_string(),
            format_time(Some(each.last_timestamp)),
            each.open_from.map_or("-".to_owned(), |offset| offset.to_string()),
        ]
    };
    format_table(
        ["TOPIC", "PARTITION", "PRODUCER", "EPOCH", "LAST SEQUENCE", "LAST TIMESTAMP", "START OFFSET"],
        found.iter().map(row),
    )
}
