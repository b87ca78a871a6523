//! `floodmark produce`: writes records from the arguments or from standard input to a topic.

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use floodmark_client::{Acks, Client, Partitioner, Producer, ProducerOptions, ProducerRecord};
use floodmark_config::table::MAX_MESSAGE_BYTES;
use floodmark_wire::ErrorCode;
use floodmark_wire::records::{Codec, HEADER_BYTES};

use super::connect::ConnectionArgs;
use super::line_reader::LineReader;
use super::settings::{KeyValue, parse_key_value};
use super::visible_settings::VisibleTopicSettings;
use super::{print_json, print_stderr};

/// Write records to a topic: the given values, or else one for each line of standard input.
#[derive(Args)]
#[command(after_help = "Example:\n  \
        printf 'ann:paid\\nbob:sent\\n' | floodmark produce orders --key-separator : --header source=shop\n  \
        floodmark produce customers --key ann --tombstone")]
pub struct ProduceCommand {
    /// The topic to write to
    topic: String,
    /// The values to write, one record each
    values: Vec<String>,
    /// The key of every record
    #[arg(long, short, conflicts_with = "key_separator")]
    key: Option<String>,
    /// Split each line into key and value at the first occurrence of this text
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// Write a record with a null value for --key. Without --key, each argument or line is such a record's key
    #[arg(long, conflicts_with_all = ["key_separator", "null_marker"])]
    tombstone: bool,
    /// Write a key or value that equals this text as null
    #[arg(long, value_name = "TEXT")]
    null_marker: Option<String>,
    /// A header for every record. May be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_key_value)]
    headers: Vec<KeyValue>,
    /// Write everything to this partition
    #[arg(long, short, conflicts_with = "partitioner")]
    partition: Option<i32>,
    /// How to choose each record's partition
    #[arg(long, default_value = "key")]
    partitioner: PartitionerArg,
    /// Which replicas must have a record before it counts as written
    #[arg(long, default_value = "all", allow_negative_numbers = true)]
    acks: AcksArg,
    /// The compression codec: none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compression: Codec,
    /// The maximum number of bytes to send at once. Buffered records are also sent whenever the input pauses
    #[arg(long, value_name = "BYTES", default_value_t = 512 << 10)]
    batch_size: usize,
    /// Send each record by itself, and wait for its acknowledgement before sending the next
    #[arg(long, conflicts_with = "batch_size")]
    one_at_a_time: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum PartitionerArg {
    /// By the hash of the key, as the Java producer does. Records without a key share one partition per batch
    Key,
    RoundRobin,
    Random,
}

#[derive(Clone, Copy, ValueEnum)]
enum AcksArg {
    #[value(name = "0")]
    None,
    #[value(name = "1")]
    Leader,
    #[value(alias = "-1")]
    All,
}

type NullableBytes<'a> = Option<&'a [u8]>;

/// Turns lines into records, and flushes the producer whenever enough bytes are pending.
struct RecordWriter<'a> {
    command: &'a ProduceCommand,
    headers: Vec<(&'a [u8], NullableBytes<'a>)>,
    producer: Producer,
    max_pending_bytes: usize,
    pending_bytes: usize,
    lines_read: u64,
    records_written: u64,
}

impl ProduceCommand {
    pub async fn run(self) -> Result<()> {
        let has_unused_values = self.tombstone && self.key.is_some() && !self.values.is_empty();
        ensure!(!has_unused_values, "a tombstone has no value, so give either --key or the keys as arguments");
        let client = self.connection.connect().await?;
        let lookup = client.fetch_metadata(Some(&[&self.topic]), false).await;
        let was_missing = lookup.is_err_and(|error| error.code() == Some(ErrorCode::UnknownTopicOrPartition));
        let producer = Producer::new(client.clone(), &self.topic, self.producer_options()).await?;
        if was_missing {
            print_stderr(format_args!("note: the topic {:?} did not exist, and was created", self.topic));
        }
        let max_pending_bytes = self.max_pending_bytes(&client).await;
        let headers = self.headers.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))).collect();
        let mut writer = RecordWriter {
            command: &self,
            headers,
            producer,
            max_pending_bytes,
            pending_bytes: 0,
            lines_read: 0,
            records_written: 0,
        };
        let write_result = writer.write_all().await;
        // Flush even after an error, so that the records before a bad line are still sent.
        let flush_result = writer.flush().await;
        flush_result
            .and(write_result)
            .with_context(|| format!("stopped after writing {} records", writer.records_written))?;
        if !self.connection.json {
            print_stderr(format_args!("Wrote {} record(s) to {}.", writer.records_written, self.topic));
        }
        Ok(())
    }

    /// Returns how many bytes to collect before a flush.
    ///
    /// Normally the producer splits and resends a batch that is rejected as too large. With acks=0 it never sees the
    /// rejection, so the topic's size limit is applied from the start.
    async fn max_pending_bytes(&self, client: &Client) -> usize {
        if !matches!(self.acks, AcksArg::None) {
            return self.batch_size;
        }
        let settings = VisibleTopicSettings::fetch(client, &self.topic).await;
        let limit = settings.number::<usize>(MAX_MESSAGE_BYTES.setting.name);
        limit.map_or(self.batch_size, |limit| self.batch_size.min(limit.saturating_sub(HEADER_BYTES)))
    }

    fn producer_options(&self) -> ProducerOptions {
        let partitioner = match (self.partition, self.partitioner) {
            (Some(index), _) => Partitioner::Fixed(index),
            (None, PartitionerArg::Key) => Partitioner::Key,
            (None, PartitionerArg::RoundRobin) => Partitioner::RoundRobin,
            (None, PartitionerArg::Random) => Partitioner::Random,
        };
        let acks = match self.acks {
            AcksArg::None => Acks::None,
            AcksArg::Leader => Acks::Leader,
            AcksArg::All => Acks::All,
        };
        ProducerOptions { acks, codec: self.compression, fallback_codec: None, partitioner }
    }
}

impl<'a> RecordWriter<'a> {
    async fn write_all(&mut self) -> Result<()> {
        if let Some(key) = self.command.key.as_ref().filter(|_| self.command.tombstone) {
            return self.write_line(key.as_bytes()).await;
        }
        for value in &self.command.values {
            self.write_line(value.as_bytes()).await?;
        }
        if !self.command.values.is_empty() {
            return Ok(());
        }
        let mut lines = LineReader::new(tokio::io::stdin());
        loop {
            if !lines.has_next_ready() {
                self.flush().await?;
            }
            let Some(line) = lines.next_line().await? else { return Ok(()) };
            self.write_line(line).await?;
        }
    }

    async fn write_line(&mut self, line: &[u8]) -> Result<()> {
        self.lines_read += 1;
        let (key, value) = self.split_line(line)?;
        let size = ProducerRecord { key, value, headers: &self.headers }.max_size();
        if self.command.one_at_a_time || self.pending_bytes + size > self.max_pending_bytes {
            self.flush().await?;
        }
        self.pending_bytes += size;
        self.producer.push(ProducerRecord { key, value, headers: &self.headers });
        Ok(())
    }

    /// Returns the key and the value that a line stands for.
    fn split_line<'l>(&self, line: &'l [u8]) -> Result<(NullableBytes<'l>, NullableBytes<'l>)>
    where
        'a: 'l,
    {
        let command = self.command;
        if command.tombstone {
            return Ok((Some(line), None));
        }
        let (key, value) = match &command.key_separator {
            None => (command.key.as_deref().map(str::as_bytes), line),
            Some(separator) => {
                let position = line.windows(separator.len()).position(|window| window == separator.as_bytes());
                let position =
                    position.with_context(|| format!("line {} has no key separator {separator:?}", self.lines_read))?;
                (Some(&line[..position]), &line[position + separator.len()..])
            }
        };
        let is_present = |field: &&[u8]| command.null_marker.as_ref().is_none_or(|marker| marker.as_bytes() != *field);
        Ok((key.filter(is_present), Some(value).filter(is_present)))
    }

    async fn flush(&mut self) -> Result<()> {
        if self.pending_bytes == 0 {
            return Ok(());
        }
        self.pending_bytes = 0;
        let mut deliveries = Vec::new();
        let outcome = self.producer.flush_into(&mut deliveries).await;
        for delivery in deliveries {
            self.records_written += delivery.records as u64;
            if self.command.connection.json {
                print_json(&delivery)?;
            }
        }
        Ok(outcome?)
    }
}
