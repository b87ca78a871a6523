//! `floodmark produce`.

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use floodmark_client::{Acks, Client, NewRecord, Partitioner, Producer, ProducerOptions};
use floodmark_config::table::MAX_MESSAGE_BYTES;
use floodmark_wire::records::{Codec, HEADER_BYTES};

use super::connect::Connect;
use super::lines::Lines;
use super::settings::{KeyValue, parse_key_value};
use super::{note, print_json};

/// What a record takes in a batch besides its key, value and headers, at most.
const RECORD_OVERHEAD_BYTES: usize = 24;

/// Write records to a topic: the given values, or else one for each line of standard input.
#[derive(Args)]
#[command(
    after_help = "Example:\n  printf 'ann:paid\\nbob:sent\\n' | floodmark produce orders --key-separator : --header source=shop"
)]
pub struct Produce {
    /// The topic to write to
    topic: String,
    /// A value for each record
    values: Vec<String>,
    /// The key of every record
    #[arg(long, short, conflicts_with = "key_separator")]
    key: Option<String>,
    /// Take each record's key from before the first of these in its line
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// A header for every record. May be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_key_value)]
    headers: Vec<KeyValue>,
    /// Write everything to this partition
    #[arg(long, short, conflicts_with = "partitioner")]
    partition: Option<i32>,
    /// How to choose each record's partition
    #[arg(long, default_value = "key")]
    partitioner: Choice,
    /// Which replicas must have a record before it counts as written
    #[arg(long, default_value = "all", allow_negative_numbers = true)]
    acks: Wait,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compression: Codec,
    /// The most to send at once. Whatever has been read is also sent as soon as the input pauses
    #[arg(long, value_name = "BYTES", default_value_t = 512 << 10)]
    batch_size: usize,
    /// Send each record by itself, and wait for it before the next
    #[arg(long, conflicts_with = "batch_size")]
    one_at_a_time: bool,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    /// By the hash of the key, as Java does. Records without one stay together for a batch
    Key,
    RoundRobin,
    Random,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wait {
    #[value(name = "0")]
    None,
    #[value(name = "1")]
    Leader,
    #[value(alias = "-1")]
    All,
}

struct Writer<'a> {
    command: &'a Produce,
    headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
    producer: Producer,
    max_pending_bytes: usize,
    pending_bytes: usize,
    read: u64,
    written: u64,
}

impl Produce {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.client().await?;
        let producer = Producer::new(client.clone(), &self.topic, self.options()).await?;
        let max_pending_bytes = self.max_pending_bytes(&client).await;
        let headers = self.headers.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))).collect();
        let mut writer =
            Writer { command: &self, headers, producer, max_pending_bytes, pending_bytes: 0, read: 0, written: 0 };
        let outcome = writer.write_all().await;
        // What came before a bad line is still sent.
        writer
            .flush()
            .await
            .and(outcome)
            .with_context(|| format!("stopped after writing {} records", writer.written))?;
        if !self.connect.json {
            note(format_args!("Wrote {} record(s) to {}.", writer.written, self.topic));
        }
        Ok(())
    }

    /// A batch that is refused as too large is split and sent again. With acks=0 there is no refusal to go by, so the
    /// topic's limit is kept to from the start, if this user may know it.
    async fn max_pending_bytes(&self, client: &Client) -> usize {
        let topic_limit = async || {
            let settings = client.settings_of_topics(&[&self.topic], &[MAX_MESSAGE_BYTES.setting.name]).await.ok()?;
            settings.get(&self.topic)?.first()?.value.as_ref()?.parse::<usize>().ok()
        };
        let limit = if matches!(self.acks, Wait::None) { topic_limit().await } else { None };
        limit.map_or(self.batch_size, |limit| self.batch_size.min(limit.saturating_sub(HEADER_BYTES)))
    }

    fn options(&self) -> ProducerOptions {
        let partitioner = match (self.partition, self.partitioner) {
            (Some(index), _) => Partitioner::Fixed(index),
            (None, Choice::Key) => Partitioner::Key,
            (None, Choice::RoundRobin) => Partitioner::RoundRobin,
            (None, Choice::Random) => Partitioner::Random,
        };
        let acks = match self.acks {
            Wait::None => Acks::None,
            Wait::Leader => Acks::Leader,
            Wait::All => Acks::All,
        };
        ProducerOptions { acks, codec: self.compression, partitioner }
    }
}

impl Writer<'_> {
    async fn write_all(&mut self) -> Result<()> {
        for value in &self.command.values {
            self.write(value.as_bytes()).await?;
        }
        if !self.command.values.is_empty() {
            return Ok(());
        }
        let mut lines = Lines::new(tokio::io::stdin());
        loop {
            if !lines.has_next_ready() {
                self.flush().await?;
            }
            let Some(line) = lines.next().await? else { return Ok(()) };
            self.write(line).await?;
        }
    }

    async fn write(&mut self, line: &[u8]) -> Result<()> {
        self.read += 1;
        let (key, value) = match &self.command.key_separator {
            None => (self.command.key.as_deref().map(str::as_bytes), line),
            Some(separator) => {
                let at = line.windows(separator.len()).position(|window| window == separator.as_bytes());
                let at = at.with_context(|| format!("line {} has no key separator {separator:?}", self.read))?;
                (Some(&line[..at]), &line[at + separator.len()..])
            }
        };
        let header_bytes: usize = self.command.headers.iter().map(|(name, value)| name.len() + value.len() + 6).sum();
        let size = key.map_or(0, <[u8]>::len) + value.len() + header_bytes + RECORD_OVERHEAD_BYTES;
        if self.command.one_at_a_time || self.pending_bytes + size > self.max_pending_bytes {
            self.flush().await?;
        }
        self.pending_bytes += size;
        self.producer.push(NewRecord { key, value: Some(value), headers: &self.headers });
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.pending_bytes) == 0 {
            return Ok(());
        }
        let mut deliveries = Vec::new();
        let outcome = self.producer.flush_into(&mut deliveries).await;
        for delivery in deliveries {
            self.written += delivery.records as u64;
            if self.command.connect.json {
                print_json(&delivery)?;
            }
        }
        Ok(outcome?)
    }
}
