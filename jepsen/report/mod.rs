//! What a run has shown, for the terminal and as a page.

mod availability;
mod charts;
mod page;

pub use self::availability::Availability;
pub use self::page::page;
use crate::checker::{CheckResult, ParsedHistory};

use crate::history::OperationOutcome;

pub fn summary(case: &ParsedHistory, judgement: &CheckResult) -> String {
    let figures = key_figures(case).map(|(what, count)| format!("{count} {what}"));
    let mut lines = Vec::from_iter(figures.chunks(4).map(|some| some.join(", ")));
    for found in &judgement.anomalies {
        let example = found.examples.first().map_or("", |example| &example.text);
        lines.push(format!("  {} x {}, as in: {example}", found.count, found.anomaly.name));
        lines.extend(found.exemption.iter().map(|excuse| format!("      allowed: {excuse}")));
    }
    lines.extend(judgement.inconclusive_reasons.iter().map(|doubt| format!("  {doubt}")));
    lines.push(format!("{}: {}.", judgement.verdict, judgement.verdict.meaning()));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// A history may come from anywhere, and must not be able to drive a terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn key_figures(case: &ParsedHistory) -> [(&'static str, usize); 8] {
    let sends = |outcome| case.sends.iter().filter(|sent| sent.outcome == outcome).count();
    [
        ("writes acknowledged", sends(OperationOutcome::Ok)),
        ("failed", sends(OperationOutcome::Failed)),
        ("unknown", sends(OperationOutcome::Unknown)),
        ("records polled", case.polled().count()),
        ("faults", case.faults.len()),
        ("elections", case.elections()),
        ("probes appended and truncated", case.truncated_probes()),
        ("retries deduplicated", case.deduplicated_retries()),
    ]
}
