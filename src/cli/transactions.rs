//! `floodmark transactions`: inspects transactions and producers, and aborts transactions.

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::{Client, PartitionProducer, TransactionDescription, TransactionListing};
use floodmark_metadata::TRANSACTIONS_TOPIC;
use jiff::Timestamp;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::{Confirmation, coordinators};

/// List and describe transactions, find hanging ones, and abort them.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark transactions list --state Ongoing")]
pub struct TransactionsCommand {
    #[command(subcommand)]
    action: TransactionsAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum TransactionsAction {
    /// List the transactional ids
    #[command(after_help = "Example:\n  floodmark transactions list --state Ongoing")]
    List {
        /// List only ids in this state: Empty, Ongoing, PrepareCommit, PrepareAbort, CompleteCommit or CompleteAbort.
        /// May be repeated
        #[arg(long = "state", value_name = "STATE")]
        states: Vec<String>,
    },
    /// Show a transactional id's producer and transaction, as its coordinator sees them
    #[command(after_help = "Example:\n  floodmark transactions describe payments-1")]
    Describe {
        /// The producer's transactional id
        transactional_id: String,
    },
    /// Show the producers of a topic's partitions, and where their open transactions begin
    #[command(visible_alias = "describe-producers", after_help = "Example:\n  floodmark transactions producers orders")]
    Producers {
        /// The topic
        topic: String,
        /// The partition [default: all]
        #[arg(long, short)]
        partition: Option<i32>,
    },
    /// Find open transactions that no coordinator will end. They block read_committed consumers
    #[command(after_help = "Example:\n  floodmark transactions find-hanging")]
    FindHanging {
        /// The topics to search [default: all]
        topics: Vec<String>,
    },
    /// Abort a hanging transaction in one partition
    #[command(after_help = "Example:\n  floodmark transactions abort orders --partition 3 --start-offset 1200")]
    Abort {
        /// The topic
        topic: String,
        /// The partition
        #[arg(long, short)]
        partition: i32,
        /// The transaction's first offset, as find-hanging shows it
        #[arg(long, value_name = "OFFSET")]
        start_offset: i64,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Abort a transactional id's open transaction in all of its partitions, and fence its producer
    #[command(after_help = "Example:\n  floodmark transactions terminate payments-1")]
    Terminate {
        /// The producer's transactional id
        transactional_id: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

impl TransactionsCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        let print_result = |value: serde_json::Value, text: String| self.connection.print_result(&value, text);
        match self.action {
            TransactionsAction::List { states } => {
                let listed = client.list_transactions(&states).await?;
                print_result(json!(listed), format_listings(&listed))?;
                coordinators::require_all_available(&client, TRANSACTIONS_TOPIC, "transactions").await
            }
            TransactionsAction::Describe { transactional_id } => {
                let described = client.describe_transaction(&transactional_id).await?;
                print_result(json!(described), format_description(&described))
            }
            TransactionsAction::Producers { topic, partition } => {
                let found = client.describe_producers(&client.fetch_topic_metadata(&topic).await?, partition).await?;
                print_result(json!(found), format_producers(&found))
            }
            TransactionsAction::FindHanging { topics } => {
                let names = Vec::from_iter(topics.iter().map(String::as_str));
                let topics = client.fetch_metadata((!names.is_empty()).then_some(&names), false).await?.topics;
                let found = client.find_hanging_transactions(&topics).await?;
                print_result(
                    json!(found),
                    if found.is_empty() { "No transaction hangs.".to_owned() } else { format_producers(&found) },
                )
            }
            TransactionsAction::Abort { topic, partition, start_offset, confirmation } => {
                let aborted = abort_hanging_transaction(&client, &topic, partition, start_offset, confirmation).await?;
                print_result(
                    json!(aborted),
                    format!("Aborted the transaction from offset {start_offset} of {topic}-{partition}."),
                )
            }
            TransactionsAction::Terminate { transactional_id: id, confirmation } => {
                client.describe_transaction(&id).await?;
                confirmation.require(&format!("Abort the transaction of {id:?}, and fence its producer?"))?;
                client.fence_producer(&id).await?;
                print_result(
                    json!({ "transactional_id": id, "terminated": true }),
                    format!("Fenced {id:?}, which has no open transaction now."),
                )
            }
        }
    }
}

/// Aborts the transaction that begins at `start_offset`, after checking that it is hanging.
async fn abort_hanging_transaction(
    client: &Client,
    topic: &str,
    partition: i32,
    start_offset: i64,
    confirmation: Confirmation,
) -> Result<PartitionProducer> {
    let info = client.fetch_topic_metadata(topic).await?;
    let location = format!("offset {start_offset} of {topic}-{partition}");
    let is_wanted =
        |producer: &PartitionProducer| producer.partition == partition && producer.open_from == Some(start_offset);
    let open = client.describe_producers(&info, Some(partition)).await?.into_iter().find(is_wanted);
    let open = open.with_context(|| format!("no open transaction begins at {location}"))?;
    ensure!(
        client.find_hanging_transactions(&[info]).await?.iter().any(is_wanted),
        "the transaction from {location} does not hang, and aborting it in one partition could leave it partly \
         committed; `transactions terminate` aborts all of it"
    );
    confirmation.require(&format!("Abort the transaction from {location}?"))?;
    client.abort_in_partition(&open).await?;
    Ok(open)
}

fn format_time(ms: Option<i64>) -> String {
    let time = ms.filter(|&ms| ms >= 0).and_then(|ms| Timestamp::from_millisecond(ms).ok());
    time.map_or("-".to_owned(), |time| time.to_string())
}

fn format_listings(listed: &[TransactionListing]) -> String {
    let row = |listing: &TransactionListing| {
        let id = listing.transactional_id.escape_debug().to_string();
        [id, listing.coordinator.to_string(), listing.producer_id.to_string(), listing.state.clone()]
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
    let row = |producer: &PartitionProducer| {
        [
            producer.topic.clone(),
            producer.partition.to_string(),
            producer.producer_id.to_string(),
            producer.producer_epoch.to_string(),
            producer.last_sequence.to_string(),
            format_time(Some(producer.last_timestamp)),
            producer.open_from.map_or("-".to_owned(), |offset| offset.to_string()),
        ]
    };
    format_table(
        ["TOPIC", "PARTITION", "PRODUCER", "EPOCH", "LAST SEQUENCE", "LAST TIMESTAMP", "START OFFSET"],
        found.iter().map(row),
    )
}
