//! `floodmark produce`.

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use floodmark_client::{Acks, NewRecord, Partitioner, Producer, ProducerOptions};
use floodmark_wire::records::Codec;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::connect::Connect;
use super::settings::{KeyValue, parse_key_value};
use super::{note, print_json};

/// A bound on memory, for input that has no line ends.
const MAX_LINE_BYTES: u64 = 128 << 20;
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
    pending_bytes: usize,
    read: u64,
    written: u64,
}

impl Produce {
    pub async fn run(self) -> Result<()> {
        let producer = Producer::new(self.connect.client().await?, &self.topic, self.options()).await?;
        let headers = self.headers.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))).collect();
        let mut writer = Writer { command: &self, headers, producer, pending_bytes: 0, read: 0, written: 0 };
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
        let (mut input, mut line) = (BufReader::with_capacity(1 << 20, tokio::io::stdin()), Vec::new());
        while self.command.values.is_empty() {
            if !input.buffer().contains(&b'\n') {
                self.flush().await?;
            }
            line.clear();
            match (&mut input)
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .await
                .context("cannot read the input")? as u64
            {
                0 => break,
                MAX_LINE_BYTES => bail!("line {} is longer than {MAX_LINE_BYTES} bytes", self.read + 1),
                _ => self.write(line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(&line)).await?,
            }
        }
        Ok(())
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
        if self.command.one_at_a_time || self.pending_bytes + size > self.command.batch_size {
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
                // Not passed on as it is: a closed output must not look as if all the input had been written.
                print_json(&delivery).map_err(|error| anyhow::anyhow!("cannot print: {error}"))?;
            }
        }
        Ok(outcome?)
    }
}
