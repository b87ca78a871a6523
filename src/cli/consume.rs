//! `floodmark consume`: prints a topic's records, alone or as a member of a consumer group.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use clap::Args;
use floodmark_client::{
    Client, ClientOptions, Consumer, ConsumerGap, ConsumerRecord, GroupConsumer, StalledPartition, StartAt,
    TopicPartition,
};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};

use super::connect::{ConnectionArgs, READ_COMMITTED, READ_UNCOMMITTED};
use super::signals::stop_requested;
use super::{is_closed_output, print_stderr, time};

/// After Ctrl-C, a write that is in progress gets this long to finish, so that the records it prints are also
/// committed.
const OUTPUT_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// A partition that has been unreadable for less than this is assumed to be in a leader election, and is not reported.
const LONG_STALL: Duration = Duration::from_secs(5);

/// Print a topic's records until Ctrl-C, by default starting at its end. Exits with 1 if any records were missed.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark consume orders --from-beginning --print-key --until-end")]
pub struct ConsumeCommand {
    /// The topic to read
    topic: String,
    /// Consume as a member of this group, resuming from its offsets. The --from flags apply where it has none
    #[arg(long, short)]
    group: Option<String>,
    /// Read only this partition. May be repeated
    #[arg(long = "partition", short, value_name = "PARTITION", conflicts_with = "group")]
    partitions: Vec<i32>,
    /// Start at the oldest record
    #[arg(long, group = "start")]
    from_beginning: bool,
    /// Start at this offset in each partition
    #[arg(long, visible_alias = "offset", group = "start", value_name = "OFFSET")]
    #[arg(value_parser = clap::value_parser!(i64).range(0..))]
    from_offset: Option<i64>,
    /// Start at a time: 2026-03-01T09:30:00Z, a local date and time, Unix seconds or milliseconds, or a duration ago,
    /// such as 15m
    #[arg(long, group = "start", value_name = "TIME", value_parser = time::parse)]
    from_time: Option<i64>,
    /// With read_committed, skip aborted transactions and stop at open ones [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL", value_parser = [READ_UNCOMMITTED, READ_COMMITTED])]
    isolation_level: Option<String>,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "COUNT")]
    max_messages: Option<u64>,
    /// Stop at the end that each partition had at the start. Implies --from-beginning, unless another --from flag is
    /// given
    #[arg(long, short = 'e')]
    until_end: bool,
    /// Stop after this long without a record
    #[arg(long, value_name = "MS")]
    timeout_ms: Option<u32>,
    /// Print each record's partition and offset before its value
    #[arg(long)]
    print_offset: bool,
    /// Print each record's timestamp before its value
    #[arg(long)]
    print_timestamp: bool,
    /// Print each record's headers before its value
    #[arg(long)]
    print_headers: bool,
    /// Print each record's key before its value
    #[arg(long)]
    print_key: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

/// A consumer with or without a group.
enum AnyConsumer {
    Standalone(Box<Consumer>),
    InGroup(Box<GroupConsumer>),
}

/// Where the command must stop, and which problems it has reported.
struct ConsumeProgress {
    /// The offset at which to stop in each partition. Set only with `--until-end`.
    end_offsets: Option<BTreeMap<i32, i64>>,
    /// How many gaps have been reported. Any gap makes the command fail in the end.
    gap_count: usize,
    /// When the last reported stall began, so that each stall is reported once.
    reported_stall_start: Option<Instant>,
}

impl ConsumeCommand {
    pub async fn run(self) -> Result<()> {
        let reads_committed = self.isolation_level.as_ref().map(|level| level == READ_COMMITTED);
        let set_isolation_level = |options: &mut ClientOptions| {
            if let Some(reads_committed) = reads_committed {
                options.reads_committed = reads_committed;
            }
        };
        let client = self.connection.connect_with(set_isolation_level).await?;
        // Fail immediately if the topic does not exist.
        client.fetch_topic_metadata(&self.topic).await?;
        if let Some(time) = self.from_time {
            print_stderr(format_args!("Reading from {}.", time::describe(time)));
        }
        let mut progress = ConsumeProgress {
            end_offsets: self.fetch_end_offsets(&client).await?,
            gap_count: 0,
            reported_stall_start: None,
        };
        let partitions = (!self.partitions.is_empty()).then_some(&self.partitions[..]);
        let mut consumer = match &self.group {
            Some(group) => AnyConsumer::InGroup(
                GroupConsumer::new(client.clone(), group, &self.topic, self.start_position()).into(),
            ),
            None => AnyConsumer::Standalone(
                Consumer::new(client.clone(), &self.topic, partitions, self.start_position()).await?.into(),
            ),
        };
        let outcome = self.print_records(&client, &mut consumer, &mut progress).await;
        if let AnyConsumer::InGroup(member) = &mut consumer {
            member.close().await?;
        }
        progress.report_gaps(&mut consumer);
        if outcome.as_ref().err().is_none_or(is_closed_output) {
            ensure!(
                progress.gap_count == 0,
                "records were missed or replaced while the topic was read: see the warnings above"
            );
        }
        outcome
    }

    /// With `--until-end`, returns each partition's current end. Warns if an open transaction hides records from a
    /// `read_committed` consumer.
    async fn fetch_end_offsets(&self, client: &Client) -> Result<Option<BTreeMap<i32, i64>>> {
        if !self.until_end {
            return Ok(None);
        }
        let mut partitions = self.partitions.clone();
        if partitions.is_empty() {
            partitions.extend(client.fetch_topic_metadata(&self.topic).await?.partitions.keys());
        }
        if !client.reads_committed() {
            return Ok(Some(client.resolve_offsets(&self.topic, &partitions, StartAt::Latest).await?));
        }
        // Fetch the high watermarks first, so that a record written between the two requests is not mistaken for one
        // that a transaction hides.
        let high_watermarks =
            client.with_read_uncommitted().resolve_offsets(&self.topic, &partitions, StartAt::Latest).await?;
        let ends = client.resolve_offsets(&self.topic, &partitions, StartAt::Latest).await?;
        for (index, end) in ends.iter().filter(|&(index, end)| Some(end) < high_watermarks.get(index)) {
            let topic_partition = TopicPartition::new(&self.topic, *index);
            print_stderr(format_args!(
                "warning: {topic_partition} is read only up to offset {end}, where a transaction is still open"
            ));
        }
        Ok(Some(ends))
    }

    fn start_position(&self) -> StartAt {
        let given = self.from_offset.map(StartAt::Offset).or(self.from_time.map(StartAt::Time));
        given.unwrap_or(if self.from_beginning || self.until_end { StartAt::Earliest } else { StartAt::Latest })
    }

    /// Polls and prints until a limit is reached or a signal arrives. Records are marked for commit only after they are
    /// written.
    async fn print_records(
        &self,
        client: &Client,
        consumer: &mut AnyConsumer,
        progress: &mut ConsumeProgress,
    ) -> Result<()> {
        let mut stdout = tokio::io::stdout();
        let is_terminal = io::stdout().is_terminal();
        let mut stop = std::pin::pin!(stop_requested()?);
        let mut is_stopping = false;
        let mut remaining = self.max_messages.unwrap_or(u64::MAX);
        let mut quiet_since = None;
        while remaining > 0 && !progress.has_reached_end(consumer) {
            if is_stopping {
                return self.result_after_signal();
            }
            let mut records = tokio::select! {
                () = &mut stop => return self.result_after_signal(),
                records = consumer.poll() => records?,
            };
            if progress.report_gaps(consumer) {
                // The log was truncated or re-created, so the previous ends may never be reached.
                progress.end_offsets = self.fetch_end_offsets(client).await?;
            }
            progress.report_stall(consumer);
            records.retain(|record| progress.is_before_end(record.partition, record.offset));
            records.truncate(remaining.try_into().unwrap_or(usize::MAX));
            let mut output = Vec::new();
            for record in &records {
                if self.connection.json {
                    writeln!(output, "{}", record_to_json(record))?;
                } else {
                    self.write_text(&mut output, record, is_terminal)?;
                }
            }
            // The write can block on a slow reader. Meanwhile, keep the group session alive and keep reacting to
            // signals.
            let grace_period_over = async {
                stop.as_mut().await;
                is_stopping = true;
                sleep(OUTPUT_GRACE_PERIOD).await;
            };
            tokio::select! {
                written = async { stdout.write_all(&output).await.and(stdout.flush().await) } => written?,
                () = grace_period_over => return self.result_after_signal(),
                never = consumer.keep_session_alive() => match never {},
            }
            if let AnyConsumer::InGroup(member) = consumer {
                for record in &records {
                    member.mark_processed(record);
                }
            }
            remaining -= records.len() as u64;
            if !records.is_empty() {
                quiet_since = None;
            }
            let quiet_for = quiet_since.get_or_insert_with(Instant::now).elapsed();
            let has_timed_out = self.timeout_ms.is_some_and(|ms| quiet_for >= Duration::from_millis(ms.into()));
            if records.is_empty() && has_timed_out {
                // A partition that cannot be read may still have records. Keep trying, and fail if the stall lasts.
                let Some(StalledPartition { topic_partition, since, error }) = consumer.longest_stall() else {
                    break;
                };
                ensure!(
                    since.elapsed() < LONG_STALL,
                    "--timeout-ms has run out while {topic_partition} cannot be read: {error}"
                );
            }
        }
        Ok(())
    }

    /// A signal is the normal way to end an endless read, but with `--until-end` it means that the output is
    /// incomplete.
    fn result_after_signal(&self) -> Result<()> {
        ensure!(!self.until_end, "stopped before the end of {}", self.topic);
        Ok(())
    }

    /// Writes one record as a line of text. A pipe gets the bytes unchanged. On a terminal, control characters are
    /// escaped so that a record cannot control the terminal.
    fn write_text(&self, output: &mut impl Write, record: &ConsumerRecord, is_terminal: bool) -> io::Result<()> {
        let write_field = |output: &mut dyn Write, bytes: Option<&Bytes>, terminator: &str| {
            match bytes {
                Some(bytes) if is_terminal => {
                    for character in String::from_utf8_lossy(bytes).chars() {
                        if character.is_control() && character != '\t' {
                            write!(output, "{}", character.escape_debug())?;
                        } else {
                            write!(output, "{character}")?;
                        }
                    }
                }
                _ => output.write_all(bytes.map_or(b"null", |bytes| bytes))?,
            }
            output.write_all(terminator.as_bytes())
        };
        if self.print_offset {
            write!(output, "{}:{}\t", record.partition, record.offset)?;
        }
        if self.print_timestamp {
            let time = Timestamp::from_millisecond(record.timestamp);
            write!(output, "{}\t", time.map_or_else(|_| record.timestamp.to_string(), |time| format!("{time:.3}")))?;
        }
        if self.print_headers {
            for (index, (name, value)) in record.headers.iter().enumerate() {
                write_field(output, Some(name), "=")?;
                write_field(output, value.as_ref(), if index + 1 < record.headers.len() { "," } else { "" })?;
            }
            output.write_all(b"\t")?;
        }
        if self.print_key {
            write_field(output, record.key.as_ref(), "\t")?;
        }
        write_field(output, record.value.as_ref(), "\n")
    }
}

impl ConsumeProgress {
    /// Whether `offset` is still to be read. Without `--until-end`, every offset is.
    fn is_before_end(&self, partition: i32, offset: i64) -> bool {
        self.end_offsets.as_ref().is_none_or(|ends| ends.get(&partition).is_some_and(|&end| offset < end))
    }

    /// Whether `--until-end` was given and every partition has been read to its end.
    fn has_reached_end(&self, consumer: &AnyConsumer) -> bool {
        // A group's offset may be at or past the end only because the log was truncated, which only a fetch reveals.
        if self.end_offsets.is_none() || !consumer.has_validated_positions() {
            return false;
        }
        let Some(positions) = consumer.positions() else { return false };
        positions.iter().all(|(&partition, &next)| !self.is_before_end(partition, next))
    }

    /// Prints a warning for each new gap, except for deleted records that lie past the end. Returns whether a log was
    /// truncated or re-created, which may have moved its end.
    fn report_gaps(&mut self, consumer: &mut AnyConsumer) -> bool {
        let mut has_replaced_records = false;
        for gap in consumer.take_gaps() {
            match &gap {
                ConsumerGap::Deleted { topic_partition, offsets }
                    if !self.is_before_end(topic_partition.partition, offsets.start) =>
                {
                    continue;
                }
                ConsumerGap::Deleted { .. } => {}
                ConsumerGap::Truncated { .. } | ConsumerGap::TopicRecreated { .. } => has_replaced_records = true,
            }
            print_stderr(format_args!("warning: {gap}"));
            self.gap_count += 1;
        }
        has_replaced_records
    }

    /// Warns, once per stall, about a partition that has been unreadable for [`LONG_STALL`].
    fn report_stall(&mut self, consumer: &AnyConsumer) {
        if let Some(StalledPartition { topic_partition, since, error }) = consumer.longest_stall()
            && since.elapsed() >= LONG_STALL
            && self.reported_stall_start != Some(*since)
        {
            self.reported_stall_start = Some(*since);
            print_stderr(format_args!("warning: {topic_partition} cannot be read, and is being tried again: {error}"));
        }
    }
}

impl AnyConsumer {
    fn take_gaps(&mut self) -> Vec<ConsumerGap> {
        match self {
            Self::Standalone(consumer) => consumer.take_gaps(),
            Self::InGroup(member) => member.take_gaps(),
        }
    }

    fn longest_stall(&self) -> Option<&StalledPartition> {
        match self {
            Self::Standalone(consumer) => consumer.longest_stall(),
            Self::InGroup(member) => member.longest_stall(),
        }
    }

    fn has_validated_positions(&self) -> bool {
        match self {
            Self::Standalone(_) => true,
            Self::InGroup(member) => member.has_validated_positions(),
        }
    }

    async fn poll(&mut self) -> floodmark_client::Result<Vec<ConsumerRecord>> {
        match self {
            Self::Standalone(consumer) => consumer.poll().await,
            Self::InGroup(member) => member.poll().await,
        }
    }

    async fn keep_session_alive(&mut self) -> Infallible {
        match self {
            Self::Standalone(_) => std::future::pending().await,
            Self::InGroup(member) => member.keep_session_alive().await,
        }
    }

    fn positions(&self) -> Option<&BTreeMap<i32, i64>> {
        match self {
            Self::Standalone(consumer) => Some(consumer.positions()),
            Self::InGroup(member) => member.positions(),
        }
    }
}

/// Converts a record to JSON. A key, value or header becomes a string if it is UTF-8, `null` if it is null, and
/// otherwise `{"base64": …}`.
pub fn record_to_json(record: &ConsumerRecord) -> Value {
    let field = |bytes: Option<&Bytes>| {
        bytes.map(|bytes| {
            str::from_utf8(bytes).map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Value::from)
        })
    };
    let headers =
        record.headers.iter().map(|(name, value)| json!({ "name": field(Some(name)), "value": field(value.as_ref()) }));
    json!({
        "partition": record.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "key": field(record.key.as_ref()),
        "value": field(record.value.as_ref()),
        "headers": headers.collect::<Vec<_>>(),
    })
}
