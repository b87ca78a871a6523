//! `floodmark top`: shows the heaviest clients, principals or topics.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use floodmark_client::{Client, ClientError};
use floodmark_inspection::{
    ClientGrouping, ClientQuery, ClientReport, ClientRow, MAX_CLIENT_ROWS, OperatorQuery, UsageMeasure,
};
use floodmark_wire::printable;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::connect::ConnectionArgs;
use super::operator_query::ask_floodmark;
use super::output::{format_list, format_size};
use super::signals::stop_requested;
use super::time;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// A longer name is cut in the table, so that it does not push the numbers off the screen.
const MAX_NAME_CHARACTERS: usize = 48;

/// Show the heaviest clients, principals or topics, live until Ctrl-C. Rates cover the last ten seconds.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark top\n  floodmark top --topic orders --sort bytes-in --once")]
pub struct TopCommand {
    /// What a row stands for
    #[arg(long, default_value = "client")]
    by: GroupingArg,
    /// The column to sort by
    #[arg(long, default_value = "requests")]
    sort: MeasureArg,
    /// Count only the Produce and Fetch requests for this topic
    #[arg(long, short)]
    topic: Option<String>,
    /// Count only this principal's clients
    #[arg(long)]
    principal: Option<String>,
    /// The most rows to show, up to 1000
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 50)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=MAX_CLIENT_ROWS as i64))]
    limit: u16,
    /// Print once and exit, as also happens with --json or without a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum GroupingArg {
    /// A principal with one client id
    Client,
    Principal,
    Topic,
}

#[derive(Clone, Copy, ValueEnum)]
enum MeasureArg {
    Requests,
    BytesIn,
    BytesOut,
    Errors,
    Throttled,
    Connections,
}

/// The terminal's alternate screen, without a cursor or wrapped lines. Dropping this restores the terminal.
struct FullScreen;

impl TopCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        let report = self.fetch(&client).await?;
        if self.once || self.connection.json || !io::stdout().is_terminal() {
            let rows = Vec::from_iter(report.rows.iter().map(row_to_json));
            let value = json!({ "rows": rows, "missing_brokers": report.missing_brokers });
            return self.connection.print_result(&value, self.format_report(&report));
        }
        tokio::select! {
            () = stop_requested()? => Ok(()),
            failure = self.show_live(&client, &report) => failure,
        }
    }

    async fn show_live(&self, client: &Client, first: &ClientReport) -> Result<()> {
        let screen = FullScreen::enter()?;
        let mut text = self.format_report(first);
        loop {
            screen.draw(&format!("{}  Ctrl-C quits\n{text}", time::format(client.wall_clock_ms())))?;
            sleep(REFRESH_INTERVAL).await;
            text = match self.fetch(client).await {
                Ok(report) => self.format_report(&report),
                Err(error) if error.downcast_ref().is_some_and(ClientError::is_retriable) => {
                    printable(&error.to_string())
                }
                Err(error) => return Err(error),
            };
        }
    }

    async fn fetch(&self, client: &Client) -> Result<ClientReport> {
        let group_by = match self.by {
            GroupingArg::Client => ClientGrouping::Client,
            GroupingArg::Principal => ClientGrouping::Principal,
            GroupingArg::Topic => ClientGrouping::Topic,
        };
        let sort_by = match self.sort {
            MeasureArg::Requests => UsageMeasure::Requests,
            MeasureArg::BytesIn => UsageMeasure::BytesIn,
            MeasureArg::BytesOut => UsageMeasure::BytesOut,
            MeasureArg::Errors => UsageMeasure::Errors,
            MeasureArg::Throttled => UsageMeasure::Throttled,
            MeasureArg::Connections => UsageMeasure::Connections,
        };
        let query = ClientQuery { group_by, sort_by, topic: self.topic.clone(), principal: self.principal.clone() };
        let mut report: ClientReport = ask_floodmark(client, &OperatorQuery::Clients(query)).await?;
        report.rows.truncate(self.limit.into());
        Ok(report)
    }

    fn format_report(&self, report: &ClientReport) -> String {
        let name_columns: &[&str] = match self.by {
            GroupingArg::Client => &["CLIENT ID", "PRINCIPAL"],
            GroupingArg::Principal => &["PRINCIPAL"],
            GroupingArg::Topic => &["TOPIC"],
        };
        let columns = ["REQ/S", "IN/S", "OUT/S", "ERR/S", "THROTTLED", "CONNS", "SOFTWARE", "ADDRESS"];
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(name_columns.iter().chain(&columns));
        for row in &report.rows {
            let principal = row.principal.as_ref().map(|principal| principal.as_str());
            let names = [row.client_id.as_deref(), principal, row.topic.as_deref()].into_iter().flatten();
            let names = names.take(name_columns.len()).map(format_name);
            let rate = row.per_second;
            table.add_row(Vec::from_iter(names.chain([
                format!("{:.1}", rate.requests),
                format_size(rate.bytes_in as u64),
                format_size(rate.bytes_out as u64),
                format!("{:.1}", rate.errors),
                format!("{:.0} ms/s", rate.throttled_seconds * 1000.0),
                row.connections.to_string(),
                format_list(
                    row.software.iter().map(|software| format_name(&format!("{} {}", software.name, software.version))),
                ),
                format_list(&row.addresses),
            ])));
        }
        match &report.missing_brokers[..] {
            [] => table.trim_fmt(),
            missing => {
                format!(
                    "There is no answer from broker {}, whose clients are not counted.\n{}",
                    format_list(missing),
                    table.trim_fmt()
                )
            }
        }
    }
}

fn format_name(name: &str) -> String {
    match name.char_indices().nth(MAX_NAME_CHARACTERS) {
        Some((end, _)) => printable(&name[..end]) + "…",
        None if name.is_empty() => "-".to_owned(),
        None => printable(name),
    }
}

fn row_to_json(row: &ClientRow) -> Value {
    json!({
        "principal": row.principal.as_ref().map(|principal| principal.as_str()),
        "client_id": row.client_id,
        "topic": row.topic,
        "software": row.software,
        "addresses": row.addresses,
        "connections": row.connections,
        "per_second": row.per_second,
        "total": row.total,
    })
}

impl FullScreen {
    fn enter() -> io::Result<Self> {
        write_to_terminal("\x1b[?1049h\x1b[?25l\x1b[?7l")?;
        Ok(Self)
    }

    /// Replaces the screen's contents with as many lines as fit.
    fn draw(&self, text: &str) -> io::Result<()> {
        // A terminal that does not know its size reports 0.
        let height = match rustix::termios::tcgetwinsize(io::stdout())?.ws_row {
            0 => usize::MAX,
            rows => rows.into(),
        };
        let lines = Vec::from_iter(text.lines().take(height));
        write_to_terminal(&format!("\x1b[H\x1b[J{}", lines.join("\n")))
    }
}

impl Drop for FullScreen {
    fn drop(&mut self) {
        // A terminal that cannot be written needs no restoring.
        let _ = write_to_terminal("\x1b[?7h\x1b[?25h\x1b[?1049l");
    }
}

fn write_to_terminal(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}
