//! `floodmark consume`.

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

/// After Ctrl-C, output that is under way gets this long, so that what was printed is also committed.
const OUTPUT_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// A partition that cannot be read for less than this is taken to be between two leaders.
const LONG_STALL: Duration = Duration::from_secs(5);

/// Print a topic's records, from its end unless told otherwise, until Ctrl-C. Exits with 1 if it has missed any.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark consume orders --from-beginning --print-key --until-end")]
pub struct ConsumeCommand {
    /// The topic to read
    topic: String,
    /// Share the partitions with this group, and resume from its offsets. The --from flags apply where it has none
    #[arg(long, short)]
    group: Option<String>,
    /// Read only this partition. May be repeated
    #[arg(long = "partition", short, value_name = "PARTITION", conflicts_with = "group")]
    partitions: Vec<i32>,
    /// Start at the oldest record
    #[arg(long, group = "start")]
    from_beginning: bool,
    /// Start at this offset in each partition
    #[arg(long, visible_alias = "offset", group = "start", value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
    from_offset: Option<i64>,
    /// Start at a time: 2026-03-01T09:30:00Z, a local date and time, Unix seconds or milliseconds, or so long ago, such as 15m
    #[arg(long, group = "start", value_name = "TIME", value_parser = time::parse)]
    from_time: Option<i64>,
    /// With read_committed, skip aborted transactions and stop at open ones [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL", value_parser = [READ_UNCOMMITTED, READ_COMMITTED])]
    isolation_level: Option<String>,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "COUNT")]
    max_messages: Option<u64>,
    /// Stop after the records that were there at the start. Implies --from-beginning, unless told otherwise
    #[arg(long, short = 'e')]
    until_end: bool,
    /// Stop after this long without a record
    #[arg(long, value_name = "MS")]
    timeout_ms: Option<u32>,
    /// Print each record's partition and offset before it
    #[arg(long)]
    print_offset: bool,
    /// Print each record's time before it
    #[arg(long)]
    print_timestamp: bool,
    /// Print each record's headers before it
    #[arg(long)]
    print_headers: bool,
    /// Print each record's key before it
    #[arg(long)]
    print_key: bool,
    #[command(flatten)]
    connect: ConnectionArgs,
}

enum AnyConsumer {
    Standalone(Box<Consumer>),
    InGroup(Box<GroupConsumer>),
}

struct ConsumeProgress {
    /// With `--until-end`.
    end_offsets: Option<BTreeMap<i32, i64>>,
    gap_count: usize,
    /// When the stall that was last reported began.
    reported_stall_start: Option<Instant>,
}

impl ConsumeCommand {
    pub async fn run(self) -> Result<()> {
        let reads_committed = self.isolation_level.as_ref().map(|level| level == READ_COMMITTED);
        let isolate =
            |options: &mut ClientOptions| options.reads_committed = reads_committed.unwrap_or(options.reads_committed);
        let client = self.connect.connect_with(isolate).await?;
        client.fetch_topic_metadata(&self.topic).await?;
        if let Some(time) = self.from_time {
            print_stderr(format_args!("Reading from {}.", time::describe(time)));
        }
        let mut progress = ConsumeProgress {
            end_offsets: self.fetch_end_offsets(&client).await?,
            gap_count: 0,
            reported_stall_start: None,
        };
        let chosen = (!self.partitions.is_empty()).then_some(&self.partitions[..]);
        let mut reader = match &self.group {
            Some(group) => AnyConsumer::InGroup(
                GroupConsumer::new(client.clone(), group, &self.topic, self.start_position()).into(),
            ),
            None => AnyConsumer::Standalone(
                Consumer::new(client.clone(), &self.topic, chosen, self.start_position()).await?.into(),
            ),
        };
        let outcome = self.print_records(&client, &mut reader, &mut progress).await;
        if let AnyConsumer::InGroup(member) = &mut reader {
            member.close().await?;
        }
        progress.report_gaps(&mut reader);
        if outcome.as_ref().err().is_none_or(is_closed_output) {
            ensure!(
                progress.gap_count == 0,
                "the output is not the topic's records as they are: see the warnings above"
            );
        }
        outcome
    }

    /// With `--until-end`, where each partition ends now.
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
        // Asked first, so that a record which is written between the two questions does not pass for a hidden one.
        let high_watermarks =
            client.with_read_uncommitted().resolve_offsets(&self.topic, &partitions, StartAt::Latest).await?;
        let ends = client.resolve_offsets(&self.topic, &partitions, StartAt::Latest).await?;
        for (index, end) in ends.iter().filter(|&(index, end)| Some(end) < high_watermarks.get(index)) {
            let place = TopicPartition::new(&self.topic, *index);
            print_stderr(format_args!(
                "warning: {place} is read only up to offset {end}, where a transaction is still open"
            ));
        }
        Ok(Some(ends))
    }

    fn start_position(&self) -> StartAt {
        let given = self.from_offset.map(StartAt::Offset).or(self.from_time.map(StartAt::Time));
        given.unwrap_or(if self.from_beginning || self.until_end { StartAt::Earliest } else { StartAt::Latest })
    }

    async fn print_records(
        &self,
        client: &Client,
        reader: &mut AnyConsumer,
        progress: &mut ConsumeProgress,
    ) -> Result<()> {
        let mut stdout = tokio::io::stdout();
        let is_terminal = io::stdout().is_terminal();
        let mut stop = std::pin::pin!(stop_requested()?);
        let mut is_stopping = false;
        let mut left = self.max_messages.unwrap_or(u64::MAX);
        let mut quiet_since = None;
        while left > 0 && !progress.has_reached_end(reader) {
            if is_stopping {
                return self.result_after_signal();
            }
            let mut records = tokio::select! {
                () = &mut stop => return self.result_after_signal(),
                records = reader.poll() => records?,
            };
            if progress.report_gaps(reader) {
                // The old ends may now never be reached.
                progress.end_offsets = self.fetch_end_offsets(client).await?;
            }
            progress.report_stall(reader);
            records.retain(|record| progress.is_before_end(record.partition, record.offset));
            records.truncate(left.try_into().unwrap_or(usize::MAX));
            let mut output = Vec::new();
            for record in &records {
                match self.connect.json {
                    true => writeln!(output, "{}", record_to_json(record))?,
                    false => self.write_text(&mut output, record, is_terminal)?,
                }
            }
            // A slow reader of the output must cost neither the place in the group nor the answer to a signal.
            let give_up = async {
                stop.as_mut().await;
                is_stopping = true;
                sleep(OUTPUT_GRACE_PERIOD).await;
            };
            tokio::select! {
                written = async { stdout.write_all(&output).await.and(stdout.flush().await) } => written?,
                () = give_up => return self.result_after_signal(),
                never = reader.keep_session_alive() => match never {},
            }
            if let AnyConsumer::InGroup(member) = reader {
                records.iter().for_each(|record| member.mark_processed(record));
            }
            left -= records.len() as u64;
            let since = *quiet_since.insert(quiet_since.filter(|_| records.is_empty()).unwrap_or_else(Instant::now));
            if records.is_empty()
                && self.timeout_ms.is_some_and(|ms| since.elapsed() >= Duration::from_millis(ms.into()))
            {
                // A partition that cannot be read is not a quiet one.
                let Some(StalledPartition { topic_partition: place, since, error }) = reader.longest_stall() else {
                    break;
                };
                ensure!(since.elapsed() < LONG_STALL, "--timeout-ms has run out while {place} cannot be read: {error}");
            }
        }
        Ok(())
    }

    /// A signal is how an endless read is meant to end, but it leaves a read to the end incomplete.
    fn result_after_signal(&self) -> Result<()> {
        ensure!(!self.until_end, "stopped before the end of {}", self.topic);
        Ok(())
    }

    /// Bytes go to a pipe as they are. On a terminal, control characters are shown and not obeyed.
    fn write_text(&self, output: &mut impl Write, record: &ConsumerRecord, is_terminal: bool) -> io::Result<()> {
        let put = |output: &mut dyn Write, bytes: Option<&Bytes>, then: &str| {
            match bytes {
                Some(bytes) if is_terminal => {
                    String::from_utf8_lossy(bytes).chars().try_for_each(|c| match c.is_control() && c != '\t' {
                        true => write!(output, "{}", c.escape_debug()),
                        false => write!(output, "{c}"),
                    })?
                }
                _ => output.write_all(bytes.map_or(b"null", |bytes| bytes))?,
            }
            output.write_all(then.as_bytes())
        };
        if self.print_offset {
            write!(output, "{}:{}\t", record.partition, record.offset)?;
        }
        if self.print_timestamp {
            let time = Timestamp::from_millisecond(record.timestamp);
            write!(output, "{}\t", time.map_or_else(|_| record.timestamp.to_string(), |time| format!("{time:.3}")))?;
        }
        if self.print_headers {
            for (at, (name, value)) in record.headers.iter().enumerate() {
                put(output, Some(name), "=")?;
                put(output, value.as_ref(), if at + 1 < record.headers.len() { "," } else { "" })?;
            }
            output.write_all(b"\t")?;
        }
        if self.print_key {
            put(output, record.key.as_ref(), "\t")?;
        }
        put(output, record.value.as_ref(), "\n")
    }
}

impl ConsumeProgress {
    fn is_before_end(&self, partition: i32, offset: i64) -> bool {
        self.end_offsets.as_ref().is_none_or(|ends| ends.get(&partition).is_some_and(|&end| offset < end))
    }

    /// A group's offset may lie at the end only because the log was truncated, which takes a fetch to find out.
    fn has_reached_end(&self, reader: &AnyConsumer) -> bool {
        let Some(positions) =
            reader.positions().filter(|_| self.end_offsets.is_some() && reader.has_validated_positions())
        else {
            return false;
        };
        positions.iter().all(|(&partition, &next)| !self.is_before_end(partition, next))
    }

    /// Returns whether a gap has replaced records, and so may have moved the end.
    fn report_gaps(&mut self, reader: &mut AnyConsumer) -> bool {
        let mut has_replaced_records = false;
        for gap in reader.take_gaps() {
            match &gap {
                ConsumerGap::Deleted { topic_partition: place, offsets }
                    if !self.is_before_end(place.partition, offsets.start) =>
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

    fn report_stall(&mut self, reader: &AnyConsumer) {
        if let Some(StalledPartition { topic_partition: place, since, error }) = reader.longest_stall()
            && since.elapsed() >= LONG_STALL
            && self.reported_stall_start.replace(*since) != Some(*since)
        {
            print_stderr(format_args!("warning: {place} cannot be read, and is being tried again: {error}"));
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

/// Text is a string, null is null, and anything else is `{"base64": …}`.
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
