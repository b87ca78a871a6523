//! `floodmark topics import`: appends the records in a file of JSON Lines to a topic.

mod destination;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use encoding_rs_io::DecodeReaderBytesBuilder;
use floodmark_client::{Client, ClientError, Producer, ProducerOptions, ProducerRecord};
use floodmark_wire::ErrorCode;
use floodmark_wire::records::Codec;
use serde_json::json;
use tokio::net::unix::pipe;
use tokio::task::{JoinHandle, spawn_blocking};

use self::destination::Destination;
use crate::cli::connect::ConnectionArgs;
use crate::cli::line_reader::{LineReader, UTF_8_BYTE_ORDER_MARK};
use crate::cli::output::format_count;
use crate::cli::progress_line::ProgressLine;
use crate::cli::records::json::{Field, ParsedRecord};
use crate::cli::signals::stop_requested;

/// The records are sent whenever this many bytes of them have been read.
const FLUSH_BYTES: usize = 900 << 10;

// The arguments of `floodmark topics import`.
#[derive(Args)]
pub struct ImportArgs {
    /// The topic to write to, which must exist
    topic: String,
    /// The file to read, or - for standard input
    #[arg(long, short, value_name = "FILE")]
    input: PathBuf,
    /// Skip the lines before this one, to go on after an error
    #[arg(long, value_name = "NUMBER", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    from_line: u64,
    /// Choose each record's partition by its key, as for a topic with another number of partitions
    #[arg(long)]
    repartition: bool,
    /// Give each record the time of its import
    #[arg(long)]
    new_timestamps: bool,
    /// Import records that are older than the topic's retention.ms, although retention may delete them at once
    #[arg(long, conflicts_with = "new_timestamps")]
    allow_expired: bool,
    /// The compression codec: none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compression: Codec,
}

/// Sends the records of lines, and knows which lines are written.
struct Importer<'a> {
    args: &'a ImportArgs,
    client: &'a Client,
    producer: Producer,
    destination: Destination<'a>,
    pending_bytes: usize,
    /// The first line that the producer has not been given.
    next_line: u64,
    /// Every line before this one is written.
    first_unwritten_line: u64,
    has_failed_flush: bool,
    records_written: usize,
}

impl ImportArgs {
    pub async fn run(self, connection: &ConnectionArgs, client: &Client) -> Result<()> {
        let (mut lines, decoding) =
            open_input(&self.input).with_context(|| format!("cannot read {}", self.input.display()))?;
        let mut importer = Importer::new(&self, client).await?;
        let read_result = importer.push_lines(&mut lines).await;
        let read_result = match read_result {
            Ok(()) => decoding.await?.map(drop).with_context(|| format!("cannot read {}", self.input.display())),
            failed => failed,
        };
        // Flush even after an error, so that every line before a bad one is written.
        importer.flush().await.and(read_result).with_context(|| importer.describe_stop())?;
        importer.destination.require_not_recreated(client).await?;
        let count = importer.records_written;
        let sentence = format!("Imported {} into {}.", format_count(count, "record"), self.topic);
        connection.print_result(&json!({ "topic": self.topic, "records": count }), sentence)
    }
}

/// Returns the input's lines, and the thread that reads it. UTF-16 with a byte order mark becomes UTF-8 on the way.
fn open_input(path: &Path) -> io::Result<(LineReader<pipe::Receiver>, JoinHandle<io::Result<u64>>)> {
    let input: Box<dyn Read + Send> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
    let (reader, mut writer) = io::pipe()?;
    let lines = LineReader::new(pipe::Receiver::from_owned_fd(reader.into())?);
    Ok((lines, spawn_blocking(move || io::copy(&mut decoded, &mut writer))))
}

impl<'a> Importer<'a> {
    async fn new(args: &'a ImportArgs, client: &'a Client) -> Result<Self> {
        // The producer would create a missing topic, with a number of partitions that may not fit the file.
        let destination = Destination::fetch(client, &args.topic).await?;
        let options = ProducerOptions { codec: args.compression, ..ProducerOptions::default() };
        Ok(Self {
            args,
            client,
            producer: Producer::new(client.clone(), &args.topic, options).await?,
            destination,
            pending_bytes: 0,
            next_line: args.from_line,
            first_unwritten_line: args.from_line,
            has_failed_flush: false,
            records_written: 0,
        })
    }

    async fn push_lines(&mut self, lines: &mut LineReader<pipe::Receiver>) -> Result<()> {
        let mut stop = std::pin::pin!(stop_requested()?);
        let mut progress = ProgressLine::new();
        for number in 1.. {
            // A signal takes effect only here, and never during a flush, so that it is known which lines are written.
            let line = tokio::select! {
                biased;
                () = &mut stop => bail!("interrupted"),
                line = lines.next_line() => line?,
            };
            let Some(line) = line else {
                ensure!(
                    number >= self.args.from_line,
                    "--from-line is past the end of the input, which has {} lines",
                    number - 1
                );
                break;
            };
            if number >= self.args.from_line {
                self.push_line(line).await.with_context(|| format!("line {number}"))?;
                self.next_line = number + 1;
            }
            if self.pending_bytes >= FLUSH_BYTES {
                self.flush().await?;
                progress.update(format_args!("{} imported", format_count(self.records_written, "record")));
            }
        }
        Ok(())
    }

    async fn push_line(&mut self, line: &[u8]) -> Result<()> {
        // Where files have been joined, a byte order mark can begin any line.
        let line = line.strip_prefix(UTF_8_BYTE_ORDER_MARK).unwrap_or(line);
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let parsed = ParsedRecord::from_line(line)?;
        let headers =
            Vec::from_iter(parsed.headers.iter().flatten().map(|header| (&header.name.0[..], bytes_of(&header.value))));
        let record = ProducerRecord { key: bytes_of(&parsed.key), value: bytes_of(&parsed.value), headers: &headers };
        let partition = match parsed.partition.filter(|_| !self.args.repartition) {
            Some(partition) => self.destination.check_partition(partition)?,
            None => self.producer.choose_partition(record.key),
        };
        let timestamp = match parsed.timestamp.filter(|_| !self.args.new_timestamps) {
            Some(timestamp) => self.destination.check_timestamp(timestamp, self.args.allow_expired)?,
            None => self.client.wall_clock_ms(),
        };
        if self.destination.may_refuse(&record, timestamp, self.client.wall_clock_ms()) {
            return self.write_alone(partition, timestamp, record).await;
        }
        self.pending_bytes += record.max_size();
        self.producer.push_to(partition, timestamp, record);
        Ok(())
    }

    /// Sends the record of `next_line` in a request of its own, so that the broker can refuse it without refusing others.
    async fn write_alone(&mut self, partition: i32, timestamp: i64, record: ProducerRecord<'_>) -> Result<()> {
        self.flush().await?;
        self.producer.push_to(partition, timestamp, record);
        if let Err(error) = self.producer.flush().await {
            return Err(self.note_failed_write(error));
        }
        self.records_written += 1;
        self.first_unwritten_line = self.next_line + 1;
        Ok(())
    }

    /// Notes whether the line is in doubt after `error`, and returns the error to show.
    fn note_failed_write(&mut self, error: ClientError) -> anyhow::Error {
        match error.code() {
            Some(ErrorCode::MessageTooLarge) => {
                anyhow!(error).context("raise the topic's max.message.bytes, or give --compression")
            }
            Some(ErrorCode::InvalidRecord | ErrorCode::InvalidTimestamp) => error.into(),
            // After any other error, the line may be written.
            _ => {
                self.has_failed_flush = true;
                self.next_line += 1;
                error.into()
            }
        }
    }

    async fn flush(&mut self) -> Result<()> {
        if self.pending_bytes == 0 {
            return Ok(());
        }
        self.pending_bytes = 0;
        let mut deliveries = Vec::new();
        let outcome = self.producer.flush_into(&mut deliveries).await;
        self.records_written += deliveries.iter().map(|delivery| delivery.records as usize).sum::<usize>();
        self.has_failed_flush = outcome.is_err();
        outcome?;
        self.first_unwritten_line = self.next_line;
        Ok(())
    }

    fn describe_stop(&self) -> String {
        let written = format_count(self.records_written, "record");
        let Self { first_unwritten_line, next_line, .. } = self;
        if self.has_failed_flush {
            format!(
                "stopped after writing {written}; of lines {first_unwritten_line} to {}, some may be written",
                next_line - 1
            )
        } else {
            format!("stopped after writing {written} (--from-line {next_line} goes on from there)")
        }
    }
}

fn bytes_of(field: &Option<Field>) -> Option<&[u8]> {
    field.as_ref().map(|field| &field.0[..])
}
