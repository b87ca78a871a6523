//! `floodmark consume`: prints a topic's records, alone or as a member of a consumer group or a share group.

mod quiet_timer;
mod share;

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::Args;
use floodmark_client::ConsumerRecord;
use tokio::io::AsyncWriteExt;

use quiet_timer::QuietTimer;

use super::connect::{ConnectionArgs, READ_COMMITTED, READ_UNCOMMITTED, set_isolation_level};
use super::output::format_json;
use super::records::json::record_to_json;
use super::records::{ReadEnd, RecordSelection, TopicReader};
use super::signals::StopSignal;
use super::{print_stderr, time};

/// Print a topic's records until Ctrl-C, by default starting at its end. Exits with 1 if any records were missed.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark consume orders --from-beginning --print-key --until-end\n  \
    floodmark consume orders --key ann --until-end --print-offset\n  floodmark consume orders --last 10\n  \
    floodmark consume jobs --share --group workers --max-messages 1")]
pub struct ConsumeCommand {
    #[command(flatten)]
    selection: RecordSelection,
    /// Consume as a member of this group, resuming from its offsets. The --from flags apply where it has none
    #[arg(long, short, conflicts_with_all = RecordSelection::SKIPPING_ARGUMENTS)]
    group: Option<String>,
    /// Take records from --group as a share group, and accept each one once it is printed. The group's settings choose
    /// the isolation level
    #[arg(long, requires = "group", conflicts_with_all = RecordSelection::SKIPPING_ARGUMENTS)]
    #[arg(conflicts_with_all = ["until_end", "to_offset", "isolation_level"])]
    share: bool,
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
        if let Some(group) = self.group.as_ref().filter(|_| self.share) {
            return self.run_in_share_group(&client, group).await;
        }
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
        let mut stop = StopSignal::listen()?;
        let mut remaining = self.max_messages.unwrap_or(u64::MAX);
        let mut quiet_timer = QuietTimer::new(self.timeout_ms);
        while remaining > 0 && !reader.has_reached_end() {
            if stop.has_arrived {
                return self.result_after_signal();
            }
            let mut records = tokio::select! {
                () = stop.wait() => return self.result_after_signal(),
                records = reader.poll() => records?,
            };
            let is_quiet = records.is_empty();
            records.retain(|record| reader.matches(record));
            records.truncate(remaining.try_into().unwrap_or(usize::MAX));
            let output = self.format_records(&records)?;
            // The write can block on a slow reader. Meanwhile, keep the group session alive and keep reacting to
            // signals.
            let written = tokio::select! {
                written = stop.run_with_grace_period(write_to_stdout(&output)) => written,
                never = reader.keep_session_alive() => match never {},
            };
            let Some(written) = written else { return self.result_after_signal() };
            written?;
            reader.mark_processed(&records);
            remaining -= records.len() as u64;
            // A partition that cannot be read may still have records.
            if quiet_timer.has_expired(is_quiet) && reader.is_reading_everything()? {
                break;
            }
        }
        Ok(())
    }

    fn format_records(&self, records: &[ConsumerRecord]) -> Result<Vec<u8>> {
        let is_terminal = io::stdout().is_terminal();
        let mut output = Vec::new();
        for record in records {
            if self.connection.json {
                writeln!(output, "{}", format_json(&record_to_json(record))?)?;
            } else {
                self.write_text(&mut output, record, is_terminal)?;
            }
        }
        Ok(output)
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

async fn write_to_stdout(output: &[u8]) -> io::Result<()> {
    let mut stdout = tokio::io::stdout();
    stdout.write_all(output).await?;
    stdout.flush().await
}
