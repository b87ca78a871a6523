//! The report as one self-contained HTML page.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::availability::{FaultCost, fault_costs};
use super::charts::Charts;
use crate::checker::{AnomalySummary, CheckResult, ParsedHistory};
use crate::history::seconds;
use crate::setup::join;

/// A line of evidence with a longer list than this is abridged.
const ABRIDGE_ABOVE_ITEMS: usize = 8;

/// Renders the contents of `report.html`.
pub fn page(parsed: &ParsedHistory, result: &CheckResult) -> String {
    let setup = &parsed.setup;
    let verdict = result.verdict;
    let charts = Charts::new(parsed);
    let length = format!("{:.0}", seconds(parsed.history.end_time()));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (verdict) ": " (setup.system) ", seed " (setup.seed) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header class=(verdict.to_string().to_lowercase()) {
                    h1 { (verdict) }
                    p { (setup.nodes) " nodes of " (setup.system) " for " (length) " s: " (verdict.meaning()) "." }
                    @for reason in &result.inconclusive_reasons { p { "There were " (reason) "." } }
                }
                pre.command { (setup.command_line()) }
                dl { @for (what, count) in super::key_figures(parsed) { div { dd { (count) } dt { (what) } } } }
                @if !result.anomalies.is_empty() { h2 { "Anomalies" } }
                @for found in &result.anomalies { (anomaly_section(parsed, found)) }
                (chart_section(
                    "Throughput",
                    "Writes by when they ended; red ones failed or are unknown. Shaded times are faults. \
                     Bursts are clipped at the top.",
                    charts.throughput(),
                ))
                (chart_section(
                    "Latency",
                    "librdkafka's acknowledged writes by when they began: the median, and faintly up to the slowest.",
                    charts.latency(),
                ))
                (chart_section(
                    "Who led when",
                    "Each colour is a node, from when any node first reported it until another was. \
                     A blank means that none was.",
                    charts.leaders(),
                ))
                h2 { "Faults" }
                p.note {
                    "Hits are packets dropped, processes signalled, bits flipped or bytes lost. The gap is the longest "
                    "that one partition went without an acknowledgement. A + marks faults that shared a round."
                }
                div.wide { (fault_table(parsed)) }
            }
        }
    };
    page.into_string()
}

fn anomaly_section(parsed: &ParsedHistory, found: &AnomalySummary) -> Markup {
    html! {
        section class=(if found.exemption.is_some() { "loss" } else { "invalid" }) {
            h3 { (found.anomaly.name) span.note { " × " (found.count) } }
            p { (found.anomaly.meaning) }
            @if let Some(exemption) = &found.exemption { p { b { "Allowed: " } (exemption) "." } }
            @for (index, example) in found.examples.iter().enumerate() {
                details open[index == 0] {
                    summary { (example.text) }
                    @for &line in &example.lines {
                        pre { span.note { "line " (line.0) "  " } (abridged(parsed.history.text(line), &example.text)) }
                    }
                }
            }
        }
    }
}

/// Shortens a line of evidence. A poll or a replica can fill a line with thousands of pairs, so this keeps only the
/// pairs that contain a number which the text of `finding` mentions.
fn abridged(line: &str, finding: &str) -> String {
    let named = Vec::from_iter(finding.split([' ', ',']).filter(|word| word.parse::<i64>().is_ok()));
    let Some((head, rest)) = line.split_once(":[[") else { return line.to_owned() };
    let Some((pairs, tail)) = rest.split_once("]]").filter(|_| rest.matches("],[").count() >= ABRIDGE_ABOVE_ITEMS)
    else {
        return line.to_owned();
    };
    let is_named = |pair: &str| pair.split(',').any(|number| named.contains(&number));
    let mut kept = Vec::from_iter(
        pairs.split("],[").map(|pair| if is_named(pair) { format!("[{pair}]") } else { "…".to_owned() }),
    );
    kept.dedup_by(|one, other| one == "…" && other == "…");
    format!("{head}:[{}]{tail}", kept.join(","))
}

fn chart_section(title: &str, caption: &str, chart: Markup) -> Markup {
    html! { h2 { (title) } p.note { (caption) } div.wide { (chart) } }
}

fn fault_table(parsed: &ParsedHistory) -> Markup {
    let titles = ["Fault", "Aimed at", "Nodes", "Began, s", "Lasted, s", "Hits", "Acknowledged", "Gap, s"];
    let time = |micros| format!("{:.2}", seconds(micros));
    html! {
        table {
            tr { @for title in titles { th { (title) } } }
            @for FaultCost { injected, is_alone, acknowledged, longest_gap } in fault_costs(parsed) {
                tr {
                    td { (injected.fault) @if !is_alone { " +" } }
                    td { (injected.target) }
                    td { (join(&injected.nodes, ", ")) }
                    td { (time(injected.began_us)) }
                    td { (time(injected.ended_us.saturating_sub(injected.began_us))) }
                    td { (injected.hits) }
                    td { (acknowledged) }
                    td { (longest_gap.map(time).unwrap_or_default()) }
                }
            }
        }
    }
}
