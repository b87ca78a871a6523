//! `floodmark topics delete-records`: advances the start of a topic's partitions.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use floodmark_client::{Client, Consumer, StartAt, TopicPartition};
use serde_json::json;

use crate::cli::connect::ConnectionArgs;
use crate::cli::output::format_table;
use crate::cli::visible_settings::VisibleTopicSettings;
use crate::cli::{Confirmation, time};

// The arguments of `floodmark topics delete-records`.
#[derive(Args)]
pub struct DeleteRecordsArgs {
    /// The topic's name
    topic: String,
    /// Only in this partition. May be repeated [default: all]
    #[arg(long = "partition", short, value_name = "PARTITION")]
    partitions: Vec<i32>,
    #[command(flatten)]
    target: DeletionTarget,
    /// Show what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

// Where the partitions will start. Exactly one of these flags is given.
#[derive(Args)]
#[group(required = true, multiple = false)]
struct DeletionTarget {
    /// Delete the records before this offset
    #[arg(long, alias = "to-offset", value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
    before_offset: Option<i64>,
    /// Delete up to the first record from this time: 2026-03-01T09:30:00Z, Unix seconds or milliseconds, or a duration
    /// ago, such as 48h
    #[arg(long, alias = "to-time", value_name = "TIME", value_parser = time::parse)]
    before_time: Option<i64>,
    /// Delete every record, and keep the topic
    #[arg(long)]
    all: bool,
}

impl DeleteRecordsArgs {
    pub async fn run(self, connection: &ConnectionArgs, client: &Client) -> Result<()> {
        let topic = &self.topic;
        self.require_delete_policy(client).await?;
        let mut partitions = self.partitions.clone();
        if partitions.is_empty() {
            partitions.extend(client.fetch_topic_metadata(topic).await?.partitions.keys());
        }
        let starts = client.resolve_offsets(topic, &partitions, StartAt::Earliest).await?;
        let new_starts = self.find_new_starts(client, &starts).await?;
        let rows = new_starts.iter().map(|(&index, new_start)| {
            let start = starts[&index];
            [
                TopicPartition::new(topic, index).to_string(),
                start.to_string(),
                new_start.to_string(),
                (new_start - start).to_string(),
            ]
        });
        let mut plan = format_table(["PARTITION", "START", "NEW START", "OFFSETS DELETED"], rows);
        if let Some(time) = self.target.before_time {
            plan += &format!("\nThe new starts are the first records from {}.", time::describe(time));
        }
        connection.print_preview(&plan)?;
        if !self.dry_run {
            self.confirmation.require(&format!("Delete these records of {topic} for good?"))?;
            client
                .backoff()
                .retry(|| self.delete_once(client, &new_starts))
                .await
                .context("not every partition's records were deleted")?;
        }
        let partitions =
            new_starts.iter().map(|(index, to)| json!({ "partition": index, "from": starts[index], "to": to }));
        let outcome = if self.dry_run { "Nothing was changed." } else { "The records are deleted." };
        connection.print_result(
            &json!({ "topic": topic, "partitions": Vec::from_iter(partitions), "executed": !self.dry_run }),
            outcome,
        )
    }

    /// Fails if the topic is compacted only. The brokers would refuse it too, but without saying why.
    async fn require_delete_policy(&self, client: &Client) -> Result<()> {
        let settings = VisibleTopicSettings::fetch(client, &self.topic).await;
        ensure!(
            settings.has_cleanup_policy("delete") != Some(false),
            "the cleanup.policy of {} does not include delete; add that, or write tombstones",
            self.topic
        );
        Ok(())
    }

    async fn find_new_starts(&self, client: &Client, starts: &BTreeMap<i32, i64>) -> Result<BTreeMap<i32, i64>> {
        let partitions = Vec::from_iter(starts.keys().copied());
        let mut new_starts = client.resolve_offsets(&self.topic, &partitions, StartAt::Latest).await?;
        if let Some(time) = self.target.before_time {
            return self.find_first_records_from(client, time, new_starts).await;
        }
        if let Some(offset) = self.target.before_offset {
            for (index, end) in &mut new_starts {
                ensure!(offset <= *end, "offset {offset} is past the end of {}-{index}, which is {end}", self.topic);
                *end = offset.max(starts[index]);
            }
        }
        Ok(new_starts)
    }

    /// Returns the offset of each partition's first record from `time`, or its end if there is none.
    ///
    /// ListOffsets alone may find a transaction's marker, which has the broker's time, amid older records.
    async fn find_first_records_from(
        &self,
        client: &Client,
        time: i64,
        mut ends: BTreeMap<i32, i64>,
    ) -> Result<BTreeMap<i32, i64>> {
        let partitions = Vec::from_iter(ends.keys().copied());
        let mut consumer = Consumer::new(client.clone(), &self.topic, Some(&partitions), StartAt::Time(time)).await?;
        while consumer.positions().iter().any(|(partition, position)| *position < ends[partition]) {
            consumer.end_offsets.clone_from(&ends);
            for record in consumer.poll().await?.iter().filter(|record| record.timestamp >= time) {
                ends.entry(record.partition).and_modify(|end| *end = record.offset.min(*end));
            }
            if let Some(gap) = consumer.take_gaps().first() {
                bail!("{gap}");
            }
        }
        Ok(ends)
    }

    async fn delete_once(&self, client: &Client, new_starts: &BTreeMap<i32, i64>) -> floodmark_client::Result<()> {
        let topic = client.fetch_topic_metadata(&self.topic).await?;
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (&index, &offset) in new_starts {
            let partition = topic.partition_at_leader(index)?;
            by_leader.entry(partition.leader).or_default().push((partition, offset));
        }
        for led in by_leader.values() {
            let request = Vec::from_iter(led.iter().map(|(partition, offset)| (partition, *offset)));
            for result in client.delete_records(&request).await? {
                result?;
            }
        }
        Ok(())
    }
}
