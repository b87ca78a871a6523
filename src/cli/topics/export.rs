//! `floodmark topics export`: writes records to a file of JSON Lines.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use floodmark_client::Client;
use serde_json::json;

use crate::cli::connect::{ConnectionArgs, READ_COMMITTED, READ_UNCOMMITTED};
use crate::cli::output::{format_count, format_json, print_stderr};
use crate::cli::progress_line::ProgressLine;
use crate::cli::records::json::record_to_json;
use crate::cli::records::{ReadEnd, RecordSelection, TopicReader};
use crate::cli::signals::stop_requested;

// The arguments of `floodmark topics export`.
#[derive(Args)]
pub struct ExportArgs {
    /// The file to write, which must not exist yet, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    selection: RecordSelection,
    /// With read_uncommitted, aborted records are exported too, and an import makes ordinary records of them
    #[arg(long, value_name = "LEVEL", value_parser = [READ_UNCOMMITTED, READ_COMMITTED], default_value = READ_COMMITTED)]
    pub isolation_level: String,
}

impl ExportArgs {
    pub async fn run(self, connection: &ConnectionArgs, client: &Client) -> Result<()> {
        let topic = &self.selection.topic;
        if self.output == Path::new("-") {
            let count = self.write_records(client, io::stdout()).await?;
            print_stderr(format_args!("Exported {} of {topic}.", format_count(count, "record")));
            return Ok(());
        }
        let path = self.output.display();
        let count = tokio::select! {
            () = stop_requested()? => Err(anyhow!("the export was stopped")),
            count = self.write_file(client) => count,
        };
        let count = count.with_context(|| format!("{path} was not written"))?;
        let sentence = format!("Exported {} of {topic} to {path}.", format_count(count, "record"));
        connection.print_result(&json!({ "topic": topic, "records": count }), sentence)
    }

    /// The file gets its name only once it is complete, so that nobody takes part of a topic for the whole.
    async fn write_file(&self, client: &Client) -> Result<usize> {
        ensure!(self.output.symlink_metadata().is_err(), "it exists already");
        let path = std::path::absolute(&self.output)?;
        let directory = path.parent().context("it is not a file's name")?;
        let everyone_within_umask = Permissions::from_mode(0o666);
        let file = tempfile::Builder::new()
            .prefix("export-")
            .suffix(".partial")
            .permissions(everyone_within_umask)
            .tempfile_in(directory)?;
        let count = self.write_records(client, file.as_file()).await?;
        file.as_file().sync_all()?;
        file.persist_noclobber(&path).map_err(|failure| failure.error)?;
        std::fs::File::open(directory)?.sync_all()?;
        Ok(count)
    }

    /// Returns how many records were written.
    async fn write_records(&self, client: &Client, output: impl Write) -> Result<usize> {
        let mut reader = TopicReader::open(client, &self.selection, None, Some(ReadEnd::HighWatermark)).await?;
        let mut output = BufWriter::new(output);
        let mut progress = ProgressLine::new();
        let total = reader.remaining_offsets().unwrap_or(0).max(1);
        let mut count = 0;
        while !reader.has_reached_end() {
            for record in reader.poll().await?.iter().filter(|record| reader.matches(record)) {
                writeln!(output, "{}", format_json(&record_to_json(record))?)?;
                count += 1;
            }
            let percent = 100 - 100 * reader.remaining_offsets().unwrap_or(0) / total;
            progress.update(format_args!("{percent}% read, {} exported", format_count(count, "record")));
        }
        output.flush()?;
        reader.close(Ok(())).await?;
        Ok(count)
    }
}
