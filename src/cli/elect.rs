//! `floodmark elect`.

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::{ElectionResult, ElectionType, TopicPartition};
use floodmark_wire::ErrorCode;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::{Confirmation, NegativeAnswer};

/// Give partitions back to their first replicas, or force a leader on those that have none. Exits with 3 if one failed.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark elect\n  floodmark elect orders --partition 3 --unclean")]
pub struct ElectCommand {
    /// The topic [default: all]
    topic: Option<String>,
    /// May be repeated [default: all]
    #[arg(long = "partition", short, value_name = "PARTITION", requires = "topic")]
    partitions: Vec<i32>,
    /// Elect the best live replica of each leaderless partition, even one that lacks acknowledged records
    #[arg(long)]
    unclean: bool,
    #[command(flatten)]
    consent: Confirmation,
    #[command(flatten)]
    connect: ConnectionArgs,
}

impl ElectCommand {
    pub async fn run(mut self) -> Result<()> {
        let client = self.connect.connect().await?;
        if let Some(topic) = &self.topic {
            let topic = client.fetch_topic_metadata(topic).await?;
            self.partitions.iter().try_for_each(|&index| topic.partition(index).map(drop))?;
            if self.partitions.is_empty() {
                self.partitions.extend(topic.partitions.keys());
            }
        }
        if self.unclean {
            self.consent.require("An unclean election can lose acknowledged records. Go ahead?")?;
        }
        let chosen =
            self.topic.as_deref().map(|topic| Vec::from_iter(self.partitions.iter().map(|&index| (topic, index))));
        let mut results = client
            .elect_leaders(
                if self.unclean { ElectionType::Unclean } else { ElectionType::Preferred },
                chosen.as_deref(),
            )
            .await?;
        results.retain(|each| !each.outcome.as_ref().is_err_and(|error| error.code() == ErrorCode::ElectionNotNeeded));

        let error = |each: &ElectionResult| each.outcome.as_ref().err().map(ToString::to_string);
        let rows = results.iter().map(|each| {
            [TopicPartition::new(&each.topic, each.partition).to_string(), error(each).unwrap_or("elected".to_owned())]
        });
        let text = if results.is_empty() {
            "No election was needed.".to_owned()
        } else {
            format_table(["PARTITION", "OUTCOME"], rows)
        };
        let values = results
            .iter()
            .map(|each| json!({ "topic": each.topic, "partition": each.partition, "error": error(each) }));
        self.connect.print_result(&Vec::from_iter(values), text)?;
        ensure!(results.iter().all(|each| each.outcome.is_ok()), NegativeAnswer);
        Ok(())
    }
}
