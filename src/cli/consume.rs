//! `floodmark consume`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use clap::Args;
use floodmark_client::{ClientOptions, Consumer, GroupConsumer, Record, StartAt};
use jiff::{SignedDuration, Timestamp, civil, tz};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};

use super::connect::{Connect, READ_COMMITTED, READ_UNCOMMITTED};
use super::signals::stop_requested;

/// After Ctrl-C, output that is under way gets this long, so that what was printed is also committed.
const OUTPUT_GRACE: Duration = Duration::from_secs(1);

/// Print a topic's records, from its end unless told otherwise, until Ctrl-C.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark consume orders --from-beginning --print-key --until-end")]
pub struct Consume {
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
    /// Start at a time: 2026-03-01T09:30:00Z, a local date and time, Unix milliseconds, or so long ago, such as 15m
    #[arg(long, group = "start", value_name = "TIME", value_parser = parse_time)]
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
    connect: Connect,
}

enum Reader {
    Alone(Box<Consumer>),
    InGroup(Box<GroupConsumer>),
}

impl Consume {
    pub async fn run(self) -> Result<()> {
        let reads_committed = self.isolation_level.as_ref().map(|level| level == READ_COMMITTED);
        let isolate =
            |options: &mut ClientOptions| options.reads_committed = reads_committed.unwrap_or(options.reads_committed);
        let client = self.connect.client_with(isolate).await?;
        let topic = client.topic(&self.topic).await?;
        let partitions = if self.partitions.is_empty() {
            topic.partitions.keys().copied().collect()
        } else {
            self.partitions.clone()
        };
        let ends =
            if self.until_end { Some(client.offsets(&self.topic, &partitions, StartAt::Latest).await?) } else { None };
        let chosen = (!self.partitions.is_empty()).then_some(&self.partitions[..]);
        let mut reader = match &self.group {
            Some(group) => Reader::InGroup(GroupConsumer::new(client, group, &self.topic, self.start()).into()),
            None => Reader::Alone(Consumer::new(client, &self.topic, chosen, self.start()).await?.into()),
        };
        let outcome = self.print_records(&mut reader, ends.as_ref()).await;
        if let Reader::InGroup(member) = reader {
            member.close().await?;
        }
        outcome
    }

    fn start(&self) -> StartAt {
        let given = self.from_offset.map(StartAt::Offset).or(self.from_time.map(StartAt::Time));
        given.unwrap_or(if self.from_beginning || self.until_end { StartAt::Earliest } else { StartAt::Latest })
    }

    async fn print_records(&self, reader: &mut Reader, ends: Option<&BTreeMap<i32, i64>>) -> Result<()> {
        let (mut stdout, is_terminal) = (tokio::io::stdout(), io::stdout().is_terminal());
        let (mut stop, mut is_stopping) = (std::pin::pin!(stop_requested()?), false);
        let (mut left, mut quiet_since) = (self.max_messages.unwrap_or(u64::MAX), None);
        let is_before_end =
            |partition: i32, offset: i64| ends.is_none_or(|ends| ends.get(&partition).is_some_and(|&end| offset < end));
        let has_reached_end = |positions: &BTreeMap<i32, i64>| {
            ends.is_some() && positions.iter().all(|(&partition, &next)| !is_before_end(partition, next))
        };
        while left > 0 && !is_stopping && !reader.positions().is_some_and(has_reached_end) {
            let mut records = tokio::select! {
             () = &mut stop => break,
             records = reader.poll() => records?,
            };
            records.retain(|record| is_before_end(record.partition, record.offset));
            records.truncate(left.try_into().unwrap_or(usize::MAX));
            let mut output = Vec::new();
            for record in &records {
                match self.connect.json {
                    true => writeln!(output, "{}", to_json(record))?,
                    false => self.write_text(&mut output, record, is_terminal)?,
                }
            }
            // A slow reader of the output must cost neither the place in the group nor the answer to a signal.
            let give_up = async {
                stop.as_mut().await;
                is_stopping = true;
                sleep(OUTPUT_GRACE).await;
            };
            tokio::select! {
                written = async { stdout.write_all(&output).await.and(stdout.flush().await) } => written?,
                () = give_up => break,
                never = reader.stay_alive() => match never {},
            }
            if let Reader::InGroup(member) = reader {
                records.iter().for_each(|record| member.mark_done(record));
            }
            left -= records.len() as u64;
            let since = *quiet_since.insert(quiet_since.filter(|_| records.is_empty()).unwrap_or_else(Instant::now));
            if records.is_empty()
                && self.timeout_ms.is_some_and(|ms| since.elapsed() >= Duration::from_millis(ms.into()))
            {
                break;
            }
        }
        Ok(())
    }

    /// Bytes go to a pipe as they are. On a terminal, control characters are shown and not obeyed.
    fn write_text(&self, output: &mut impl Write, record: &Record, is_terminal: bool) -> io::Result<()> {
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

impl Reader {
    async fn poll(&mut self) -> floodmark_client::Result<Vec<Record>> {
        match self {
            Self::Alone(consumer) => consumer.poll().await,
            Self::InGroup(member) => member.poll().await,
        }
    }

    async fn stay_alive(&mut self) -> Infallible {
        match self {
            Self::Alone(_) => std::future::pending().await,
            Self::InGroup(member) => member.stay_alive().await,
        }
    }

    fn positions(&self) -> Option<&BTreeMap<i32, i64>> {
        match self {
            Self::Alone(consumer) => Some(consumer.positions()),
            Self::InGroup(member) => member.positions(),
        }
    }
}

/// Text is a string, null is null, and anything else is `{"base64": …}`.
pub fn to_json(record: &Record) -> Value {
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

pub fn parse_time(text: &str) -> Result<i64, String> {
    let exact = || text.parse::<Timestamp>().ok();
    let local = || text.parse::<civil::DateTime>().ok().and_then(|time| tz::TimeZone::system().to_timestamp(time).ok());
    let ago = || Timestamp::now().checked_sub(text.parse::<SignedDuration>().ok()?.abs()).ok();
    let time = text.parse().ok().or_else(|| exact().or_else(local).or_else(ago).map(Timestamp::as_millisecond));
    time.ok_or_else(|| {
        "expected a time such as 2026-03-01T09:30:00Z, Unix milliseconds, or a span such as 15m or 2h".to_owned()
    })
}
