//! `floodmark consume`: prints a topic's records, alone or as a member of a consumer group.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::Args;
use floodmark_client::ConsumerRecord;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};

use super::connect::{ConnectionArgs, READ_COMMITTED, READ_UNCOMMITTED, set_isolation_level};
use super::output::format_json;
use super::records::json::record_to_json;
use super::records::{ReadEnd, RecordSelection, TopicReader};
use super::signals::stop_requested;
use super::{print_stderr, time};

/// After Ctrl-C, a write that is in progress gets this long to finish, so that the records it prints are also
/// committed.
const OUTPUT_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Print a topic's records until Ctrl-C, by default starting at its end. Exits with 1 if any records were missed.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark consume orders --from-beginning --print-key --until-end\n  \
    floodmark consume orders --key ann --until-end --print-offset\n  floodmark consume orders --last 10")]
pub struct ConsumeCommand {
    #[command(flatten)]
    selection: RecordSelection,
    /// Consume as a member of this group, resuming from its offsets. The --from flags apply where it has none
    #[arg(long, short, conflicts_with_all = RecordSelection::SKIPPING_ARGUMENTS)]
    group: Option<String>,
    /// With read_committed, skip aborted transactions and stop at open ones [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL", value_parser = [READ_UNCOMMITTED, READ_COMMITTED])]
    isolation_level: Option<String>,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "COUNT")]
    max_messages: Option<u64>,
    /// Stop at the end that each partition had at the start. Implies --from-beginning, unless another --from flag is
    /// given. --to-offset, --to-time and --last imply this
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

impl ConsumeCommand {
    pub async fn run(self) -> Result<()> {
        let client = self
            .connection
            .connect_with(|options| set_isolation_level(options, self.isolation_level.as_deref()))
            .await?;
        let end = self.stops_at_end().then_some(ReadEnd::LastStableOffset);
        let mut reader = TopicReader::open(&client, &self.selection, self.group.as_deref(), end).await?;
        if !self.selection.filter().is_empty() && !self.selection.has_start() && !self.stops_at_end() {
            print_stderr(format_args!(
                "note: waiting for new records that match; --until-end searches those that exist"
            ));
        }
        let outcome = self.print_records(&mut reader).await;
        reader.close(outcome).await
    }

    fn stops_at_end(&self) -> bool {
        self.until_end || self.selection.has_end()
    }

    /// Polls and prints until a limit is reached or a signal arrives. Records are marked for commit only after they are
    /// written.
    async fn print_records(&self, reader: &mut TopicReader<'_>) -> Result<()> {
        let mut stdout = tokio::io::stdout();
        let is_terminal = io::stdout().is_terminal();
        let mut stop = std::pin::pin!(stop_requested()?);
        let mut is_stopping = false;
        let mut remaining = self.max_messages.unwrap_or(u64::MAX);
        let mut quiet_since = None;
        while remaining > 0 && !reader.has_reached_end() {
            if is_stopping {
                return self.result_after_signal();
            }
            let mut records = tokio::select! {
                () = &mut stop => return self.result_after_signal(),
                records = reader.poll() => records?,
            };
            let is_quiet = records.is_empty();
            records.retain(|record| reader.matches(record));
            records.truncate(remaining.try_into().unwrap_or(usize::MAX));
            let mut output = Vec::new();
            for record in &records {
                if self.connection.json {
                    writeln!(output, "{}", format_json(&record_to_json(record))?)?;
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
                never = reader.keep_session_alive() => match never {},
            }
            reader.mark_processed(&records);
            remaining -= records.len() as u64;
            if !is_quiet {
                quiet_since = None;
            }
            let quiet_for = quiet_since.get_or_insert_with(Instant::now).elapsed();
            let has_timed_out = self.timeout_ms.is_some_and(|ms| quiet_for >= Duration::from_millis(ms.into()));
            // A partition that cannot be read may still have records.
            if is_quiet && has_timed_out && reader.is_reading_everything()? {
                break;
            }
        }
        Ok(())
    }

    /// A signal is the normal way to end an endless read. Otherwise it means that the output is incomplete.
    fn result_after_signal(&self) -> Result<()> {
        ensure!(!self.stops_at_end(), "stopped before the end of {}", self.selection.topic);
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
            write!(output, "{}\t", time::format(record.timestamp))?;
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
