//! `floodmark consume --share`: prints records as a member of a share group, and accepts those that it has printed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use floodmark_client::{Client, ShareConsumer, StartAt, TopicPartition, UnconfirmedAcceptance};
use floodmark_wire::ErrorCode;

use super::quiet_timer::QuietTimer;
use super::{ConsumeCommand, write_to_stdout};
use crate::cli::output::format_count;
use crate::cli::print_stderr;
use crate::cli::records::StallReporter;
use crate::cli::signals::StopSignal;

impl ConsumeCommand {
    pub(super) async fn run_in_share_group(&self, client: &Client, group: &str) -> Result<()> {
        if client.reads_committed() {
            print_stderr(format_args!("note: isolation.level has no effect; set the group's share.isolation.level"));
        }
        let topic = &self.selection.topic;
        let mut consumer = ShareConsumer::new(client.clone(), group, topic).await?;
        if self.selection.has_start() {
            self.selection.check_range()?;
            set_missing_start_offsets(client, group, topic, self.selection.start_position(false))
                .await
                .with_context(|| format!("cannot set where the share group {group:?} starts"))?;
        }
        let outcome = self.print_and_accept(&mut consumer).await;
        consumer.close().await;
        outcome
    }

    /// Polls and prints until a limit is reached or a signal arrives. Records are accepted only after they are written.
    async fn print_and_accept(&self, consumer: &mut ShareConsumer) -> Result<()> {
        let mut stop = StopSignal::listen()?;
        let mut remaining = self.max_messages;
        let mut quiet_timer = QuietTimer::new(self.timeout_ms);
        let mut stall_reporter = StallReporter::default();
        while remaining != Some(0) && !stop.has_arrived {
            // A signal lets the fetch finish, because releasing what it has acquired would use up a delivery attempt.
            let Some(records) = stop.run_with_grace_period(consumer.poll(remaining)).await else { break };
            let records = records?;
            stall_reporter.report(consumer.longest_stall());
            let output = self.format_records(&records)?;
            let write = stop.run_with_grace_period(write_to_stdout(&output));
            let Some(written) = consumer.keep_alive_during(write).await else { break };
            written?;
            for UnconfirmedAcceptance { topic_partition, records, error } in consumer.accept().await {
                let records = format_count(records, "printed record");
                print_stderr(format_args!(
                    "warning: the group may deliver {records} of {topic_partition} again, \
                     because accepting failed: {error}"
                ));
            }
            remaining = remaining.map(|count| count.saturating_sub(records.len() as u64));
            if quiet_timer.has_expired(records.is_empty() && consumer.has_assignment())
                && StallReporter::is_reading_everything(consumer.longest_stall())?
            {
                break;
            }
        }
        Ok(())
    }
}

/// Makes the group begin at `start` in each partition of `topic` in which it has no start offset yet.
async fn set_missing_start_offsets(client: &Client, group: &str, topic: &str, start: StartAt) -> Result<()> {
    let missing = find_partitions_without_start(client, group, topic).await?;
    if missing.is_empty() {
        return Ok(());
    }
    let offsets = client.resolve_offsets(topic, &missing, start).await?.into_iter();
    let offsets = BTreeMap::from_iter(offsets.map(|(index, offset)| (TopicPartition::new(topic, index), offset)));
    match client.set_share_start_offsets(group, &offsets).await {
        Err(error) if error.code() == Some(ErrorCode::NonEmptyGroup) => {
            // A second consumer with the same flag may have set the offsets and joined in the meantime.
            if !find_partitions_without_start(client, group, topic).await?.is_empty() {
                print_stderr(format_args!(
                    "warning: the --from flag has no effect, because {group:?} has members; its \
                     share.auto.offset.reset says where it starts"
                ));
            }
            Ok(())
        }
        outcome => Ok(outcome?),
    }
}

async fn find_partitions_without_start(client: &Client, group: &str, topic: &str) -> Result<Vec<i32>> {
    let starts = client.share_start_offsets(group).await?;
    let indexes = client.fetch_topic_metadata(topic).await?.partitions.into_keys();
    Ok(indexes.filter(|&index| !starts.contains_key(&TopicPartition::new(topic, index))).collect())
}
