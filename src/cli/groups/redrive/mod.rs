//! `floodmark groups redrive`: sends a share group's dead letters back to the partitions that they came from.
//!
//! The command is an ordinary consumer and producer, so the caller's own ACLs apply. It reads the dead letters twice:
//! once to show and check what it will do, and once to send them.

mod dead_letter;
mod key_order;
mod plan;
mod progress;
mod sender;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use clap::Args;
use floodmark_client::{Client, ConfigResource, TopicPartition};
use floodmark_wire::{ErrorCode, printable};
use serde_json::json;

use plan::RedrivePlan;
use progress::RedriveProgress;

use crate::cli::Confirmation;
use crate::cli::connect::ConnectionArgs;
use crate::cli::output::{format_count, format_table};

const DEAD_LETTER_TOPIC_SETTING: &str = "errors.deadletterqueue.topic.name";

// The arguments of `floodmark groups redrive`.
#[derive(Args)]
pub struct RedriveArgs {
    /// The share group's id
    group: String,
    /// The topic that has the dead letters [default: the group's errors.deadletterqueue.topic.name]
    #[arg(long, value_name = "TOPIC")]
    dead_letter_topic: Option<String>,
    /// The share group that stores how far redrives have got [default: GROUP.redrive]
    #[arg(long, value_name = "GROUP")]
    progress_group: Option<String>,
    /// Pass over the dead letters that came from this topic. Later redrives do not return to them. May be repeated
    #[arg(long = "skip-topic", value_name = "TOPIC")]
    skipped_topics: Vec<String>,
    /// Write to this topic although the group has no offsets in it. May be repeated
    #[arg(long = "allow-topic", value_name = "TOPIC")]
    allowed_topics: Vec<String>,
    /// Show what would be sent, and send nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

impl RedriveArgs {
    pub async fn run(self, connection: &ConnectionArgs, client: &Client) -> Result<()> {
        let group = &self.group;
        let topic = self.find_dead_letter_topic(client).await?;
        let progress_group = self.progress_group.clone().unwrap_or_else(|| format!("{group}.redrive"));
        ensure!(progress_group != *group, "--progress-group must not be the group that is redriven");
        let partitions = Vec::from_iter(client.fetch_topic_metadata(&topic).await?.partitions.into_keys());
        let progress = RedriveProgress::load(client, &progress_group, &topic).await?;
        let ranges = progress.find_remaining_ranges(&partitions).await?;
        let plan = RedrivePlan::scan(client, &topic, ranges, group, &self.skipped_topics).await?;
        let destinations = plan.destinations();
        connection.print_preview(&self.describe_plan(&plan, &destinations, &progress))?;
        self.check_destinations(client, &destinations).await?;

        let left_out = plan.left_out;
        let has_work = !destinations.is_empty() || left_out.of_skipped_topics > 0;
        let is_executed = has_work && !self.dry_run;
        let mut sent = 0;
        if is_executed {
            self.confirmation.require(&format!("Send {} again?", format_count(plan.origins.len(), "record")))?;
            sent = sender::send(client, group, plan, progress).await?;
        }
        let destinations = destinations.iter().map(|(TopicPartition { topic, partition }, records)| {
            json!({ "topic": topic, "partition": partition, "records": records })
        });
        let report = json!({
            "group": group,
            "dead_letter_topic": topic,
            "destinations": Vec::from_iter(destinations),
            "left_out": left_out,
            "sent": sent,
            "executed": is_executed,
        });
        let outcome = if is_executed {
            format!("Sent {}.", format_count(sent, "record"))
        } else {
            "Nothing was sent.".to_owned()
        };
        connection.print_result(&report, outcome)
    }

    async fn find_dead_letter_topic(&self, client: &Client) -> Result<String> {
        let group = &self.group;
        ensure!(!group.is_empty(), "the group's name is empty");
        if let Some(topic) = &self.dead_letter_topic {
            return Ok(topic.clone());
        }
        let settings = client.describe_settings(ConfigResource::Group(group)).await;
        let settings =
            settings.with_context(|| format!("cannot read the settings of {group:?}, so give --dead-letter-topic"))?;
        let setting = settings.into_iter().find(|setting| setting.name == DEAD_LETTER_TOPIC_SETTING);
        let topic = setting.and_then(|setting| setting.value).filter(|topic| !topic.is_empty());
        topic.with_context(|| {
            format!("the group {group:?} has no {DEAD_LETTER_TOPIC_SETTING}, so give --dead-letter-topic")
        })
    }

    fn describe_plan(
        &self,
        plan: &RedrivePlan,
        destinations: &BTreeMap<TopicPartition, usize>,
        progress: &RedriveProgress<'_>,
    ) -> String {
        let found = format_count(plan.origins.len(), "dead letter");
        let since = if progress.is_first_redrive() { "" } else { " since the last redrive" };
        let mut lines = vec![format!("{} has {found} of {:?} to send{since}.", progress.topic, self.group)];
        if !destinations.is_empty() {
            let rows = destinations.iter().map(|(destination, count)| [destination.to_string(), count.to_string()]);
            lines.push(format_table(["TO PARTITION", "RECORDS"], rows));
        }
        lines.extend(plan.left_out.describe());
        if plan.left_out.without_record + plan.left_out.malformed > 0 {
            lines.push(format!(
                "To see them all: floodmark consume {} --until-end --print-headers --header {}={}",
                progress.topic,
                dead_letter::GROUP_HEADER,
                printable(&self.group)
            ));
        }
        if !destinations.is_empty() {
            lines.push("They are written as new records, after any later ones with the same key.".into());
            lines.push("So every other group that reads them will see them again.".into());
        }
        lines.join("\n")
    }

    /// Finds what would stop the redrive halfway, and refuses a topic that the dead letters cannot have come from.
    async fn check_destinations(&self, client: &Client, destinations: &BTreeMap<TopicPartition, usize>) -> Result<()> {
        let group = &self.group;
        let mut topics_to_verify = BTreeSet::new();
        let destinations = Vec::from_iter(destinations.keys());
        for same_topic in destinations.chunk_by(|one, next| one.topic == next.topic) {
            let topic = &same_topic[0].topic;
            require_writable(client, same_topic).await.with_context(|| {
                format!(
                    "nothing was sent, because {topic} cannot take its records (--skip-topic {topic} passes over them)"
                )
            })?;
            if !self.allowed_topics.contains(topic) {
                topics_to_verify.insert(topic);
            }
        }
        if topics_to_verify.is_empty() {
            return Ok(());
        }
        // Whoever may write to the dead-letter topic can put any topic's name into a header, and would then write to
        // that topic with the caller's permissions.
        let offsets = client.describe_share_offsets(group).await?;
        for topic in topics_to_verify {
            ensure!(
                offsets.keys().any(|topic_partition| topic_partition.topic == *topic),
                "nothing was sent, because dead letters name the topic {topic}, in which {group:?} has no offsets; \
                 give --allow-topic {topic} or --skip-topic {topic}"
            );
        }
        Ok(())
    }
}

/// Fails unless these partitions of one topic exist, and the caller may write to them.
async fn require_writable(client: &Client, partitions: &[&TopicPartition]) -> Result<()> {
    let topic = client.fetch_topic_metadata(&partitions[0].topic).await?;
    for topic_partition in partitions {
        topic.partition(topic_partition.partition)?;
    }
    ensure!(
        client.may_write_topic(&topic.name).await?,
        "you lack the permission write on it ({:?})",
        ErrorCode::TopicAuthorizationFailed
    );
    Ok(())
}
