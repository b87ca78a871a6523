//! `floodmark elect`: triggers preferred or unclean leader elections.

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::{ElectionResult, ElectionType, TopicPartition};
use floodmark_wire::ErrorCode;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::{Confirmation, NegativeAnswer};

/// Elect preferred leaders, or force an unclean election in partitions that have no leader. Exits with 3 if an election
/// fails.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark elect\n  floodmark elect orders --partition 3 --unclean")]
pub struct ElectCommand {
    /// The topic [default: all]
    topic: Option<String>,
    /// A partition of the topic. May be repeated [default: all]
    #[arg(long = "partition", short, value_name = "PARTITION", requires = "topic")]
    partitions: Vec<i32>,
    /// Elect the best live replica of each leaderless partition, even one that lacks acknowledged records
    #[arg(long)]
    unclean: bool,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl ElectCommand {
    pub async fn run(mut self) -> Result<()> {
        let client = self.connection.connect().await?;
        if let Some(topic) = &self.topic {
            let topic = client.fetch_topic_metadata(topic).await?;
            for &index in &self.partitions {
                // Fails if the partition does not exist.
                topic.partition(index)?;
            }
            if self.partitions.is_empty() {
                self.partitions.extend(topic.partitions.keys());
            }
        }
        if self.unclean {
            self.confirmation.require("An unclean election can lose acknowledged records. Go ahead?")?;
        }
        let partitions =
            self.topic.as_deref().map(|topic| Vec::from_iter(self.partitions.iter().map(|&index| (topic, index))));
        let election_type = if self.unclean { ElectionType::Unclean } else { ElectionType::Preferred };
        let mut results = client.elect_leaders(election_type, partitions.as_deref()).await?;
        results
            .retain(|result| !result.outcome.as_ref().is_err_and(|error| error.code() == ErrorCode::ElectionNotNeeded));

        let error = |result: &ElectionResult| result.outcome.as_ref().err().map(ToString::to_string);
        let rows = results.iter().map(|result| {
            [
                TopicPartition::new(&result.topic, result.partition).to_string(),
                error(result).unwrap_or("elected".to_owned()),
            ]
        });
        let text = if results.is_empty() {
            "No election was needed.".to_owned()
        } else {
            format_table(["PARTITION", "OUTCOME"], rows)
        };
        let values = results
            .iter()
            .map(|result| json!({ "topic": result.topic, "partition": result.partition, "error": error(result) }));
        self.connection.print_result(&Vec::from_iter(values), text)?;
        ensure!(results.iter().all(|result| result.outcome.is_ok()), NegativeAnswer);
        Ok(())
    }
}
