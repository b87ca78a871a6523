//! One HTML page that needs nothing else.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::availability::{FaultCost, fault_costs};
use super::charts::Charts;
use crate::checker::{AnomalySummary, CheckResult, ParsedHistory};
use crate::history::seconds;
use crate::setup::join;

/// The most items of a list that a line of evidence shows in full.
const ABRIDGE_ABOVE_ITEMS: usize = 8;

pub fn page(case: &ParsedHistory, judgement: &CheckResult) -> String {
    let (setup, verdict, charts) = (&case.setup, judgement.verdict, Charts::new(case));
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
                    p { (setup.nodes) " nodes of " (setup.system) " for " (format!("{:.0}", seconds(case.history.end_time()))) " s: " (verdict.meaning()) "." }
                    @for doubt in &judgement.inconclusive_reasons { p { "There were " (doubt) "." } }
                }
                pre.command { (setup.command_line()) }
                dl { @for (what, count) in super::key_figures(case) { div { dd { (count) } dt { (what) } } } }
                @if !judgement.anomalies.is_empty() { h2 { "Anomalies" } }
                @for found in &judgement.anomalies { (anomaly_section(case, found)) }
                (chart_section("Throughput", "Writes by when they ended; red ones failed or are unknown. Shaded times are faults. Bursts are cut off at the top.", charts.throughput()))
                (chart_section("Latency", "librdkafka's acknowledged writes by when they began: the median, and faintly up to the slowest.", charts.latency()))
                (chart_section("Who led when", "Each colour is a node, from when any node first reported it until another was. A blank means that none was.", charts.leaders()))
                h2 { "Faults" }
                p.note {
                    "Hits are packets dropped, processes signalled, bits flipped or bytes lost. The gap is the longest "
                    "that one partition went without an acknowledgement. A + marks faults that shared a round."
                }
                div.wide { (fault_table(case)) }
            }
        }
    };
    page.into_string()
}

fn anomaly_section(case: &ParsedHistory, found: &AnomalySummary) -> Markup {
    html! {
        section class=(if found.exemption.is_some() { "loss" } else { "invalid" }) {
            h3 { (found.anomaly.name) span.note { " × " (found.count) } }
            p { (found.anomaly.meaning) }
            @if let Some(excuse) = &found.exemption { p { b { "Allowed: " } (excuse) "." } }
            @for (place, example) in found.examples.iter().enumerate() {
                details open[place == 0] {
                    summary { (example.text) }
                    @for &line in &example.lines {
                        pre { span.note { "line " (line.0) "  " } (abridged(case.history.text(line), &example.text)) }
                    }
                }
            }
        }
    }
}

/// A poll or a replica can fill a line with thousands of pairs. This keeps those with a number that `finding` names.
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

fn fault_table(case: &ParsedHistory) -> Markup {
    let time = |micros| format!("{:.2}", seconds(micros));
    html! {
        table {
            tr { @for title in ["Fault", "Aimed at", "Nodes", "Began, s", "Lasted, s", "Hits", "Acknowledged", "Gap, s"] { th { (title) } } }
            @for FaultCost { injected, is_alone, acknowledged, longest_gap } in fault_costs(case) {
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
