//! The report of a run: a summary for the terminal, and an HTML page.

mod availability;
mod charts;
mod page;

pub use self::availability::Availability;
pub use self::page::page;
use crate::checker::{CheckResult, ParsedHistory};

use crate::history::OperationOutcome;

/// The text that is printed at the end of a run.
pub fn summary(parsed: &ParsedHistory, result: &CheckResult) -> String {
    let figures = key_figures(parsed).map(|(what, count)| format!("{count} {what}"));
    let mut lines = Vec::from_iter(figures.chunks(4).map(|row| row.join(", ")));
    for found in &result.anomalies {
        let example = found.examples.first().map_or("", |example| &example.text);
        lines.push(format!("  {} x {}, as in: {example}", found.count, found.anomaly.name));
        if let Some(exemption) = &found.exemption {
            lines.push(format!("      allowed: {exemption}"));
        }
    }
    for stuck in &parsed.stuck_clients {
        lines.push(format!("  the client {} did not end, and the run went on without it; it was at", stuck.client));
        lines.extend(stuck.stack.lines().map(|frame| format!("  {frame}")));
    }
    lines.extend(result.inconclusive_reasons.iter().map(|reason| format!("  {reason}")));
    lines.push(format!("{}: {}.", result.verdict, result.verdict.meaning()));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// Replaces control characters. A history may come from anywhere, and must not send escape sequences to the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn key_figures(parsed: &ParsedHistory) -> [(&'static str, usize); 8] {
    let sends = |outcome| parsed.sends.iter().filter(|sent| sent.outcome == outcome).count();
    [
        ("writes acknowledged", sends(OperationOutcome::Ok)),
        ("failed", sends(OperationOutcome::Failed)),
        ("unknown", sends(OperationOutcome::Unknown)),
        ("records polled", parsed.polled().count()),
        ("faults", parsed.faults.len()),
        ("elections", parsed.elections()),
        ("probes appended and truncated", parsed.truncated_probes()),
        ("retries deduplicated", parsed.deduplicated_retries()),
    ]
}
