//! What a run has shown, for the terminal and as a page.

mod availability;
mod charts;
mod page;

pub use self::availability::Availability;
pub use self::page::page;
use crate::checker::{Case, Judgement};

use crate::history::Outcome;

pub fn summary(case: &Case, judgement: &Judgement) -> String {
    let figures = figures(case).map(|(what, count)| format!("{count} {what}"));
    let mut lines = Vec::from_iter(figures.chunks(4).map(|some| some.join(", ")));
    for found in &judgement.anomalies {
        let example = found.examples.first().map_or("", |example| &example.text);
        lines.push(format!("  {} x {}, as in: {example}", found.count, found.anomaly.name));
        lines.extend(found.excuse.iter().map(|excuse| format!("      allowed: {excuse}")));
    }
    lines.extend(judgement.doubts.iter().map(|doubt| format!("  {doubt}")));
    lines.push(format!("{}: {}.", judgement.verdict, judgement.verdict.meaning()));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// A history may come from anywhere, and must not be able to drive a terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn figures(case: &Case) -> [(&'static str, usize); 8] {
    let sends = |outcome| case.sends.iter().filter(|sent| sent.outcome == outcome).count();
    [
        ("writes acknowledged", sends(Outcome::Ok)),
        ("failed", sends(Outcome::Failed)),
        ("unknown", sends(Outcome::Unknown)),
        ("records polled", case.polled().count()),
        ("faults", case.blows.len()),
        ("elections", case.elections()),
        ("probes appended and truncated", case.truncations()),
        ("retries deduplicated", case.deduplicated_retries()),
    ]
}
