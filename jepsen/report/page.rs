//! One HTML page that needs nothing else.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::availability::{Cost, costs};
use super::charts::Charts;
use crate::checker::{Case, Judgement, Occurrence};
use crate::history::seconds;
use crate::setup::list;

/// The most items of a list that a line of evidence shows in full.
const LONGEST_LIST: usize = 8;

pub fn page(case: &Case, judgement: &Judgement) -> String {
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
                    p { (setup.nodes) " nodes of " (setup.system) " for " (format!("{:.0}", seconds(case.history.end()))) " s: " (verdict.meaning()) "." }
                    @for doubt in &judgement.doubts { p { "There were " (doubt) "." } }
                }
                pre.command { (setup.command()) }
                dl { @for (what, count) in super::figures(case) { div { dd { (count) } dt { (what) } } } }
                @if !judgement.anomalies.is_empty() { h2 { "Anomalies" } }
                @for found in &judgement.anomalies { (anomaly(case, found)) }
                (figure("Throughput", "Writes by when they ended; red ones failed or are unknown. Shaded times are faults. Bursts are cut off at the top.", charts.throughput()))
                (figure("Latency", "librdkafka's acknowledged writes by when they began: the median, and faintly up to the slowest.", charts.latency()))
                (figure("Who led when", "Each colour is a node, from when any node first reported it until another was. A blank means that none was.", charts.leaders()))
                h2 { "Faults" }
                p.note {
                    "Hits are packets dropped, processes signalled, bits flipped or bytes lost. The gap is the longest "
                    "that one partition went without an acknowledgement. A + marks faults that shared a round."
                }
                div.wide { (faults(case)) }
            }
        }
    };
    page.into_string()
}

fn anomaly(case: &Case, found: &Occurrence) -> Markup {
    html! {
        section class=(if found.excuse.is_some() { "loss" } else { "invalid" }) {
            h3 { (found.anomaly.name) span.note { " × " (found.count) } }
            p { (found.anomaly.meaning) }
            @if let Some(excuse) = &found.excuse { p { b { "Allowed: " } (excuse) "." } }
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
    let Some((pairs, tail)) = rest.split_once("]]").filter(|_| rest.matches("],[").count() >= LONGEST_LIST) else {
        return line.to_owned();
    };
    let is_named = |pair: &str| pair.split(',').any(|number| named.contains(&number));
    let mut kept = Vec::from_iter(
        pairs.split("],[").map(|pair| if is_named(pair) { format!("[{pair}]") } else { "…".to_owned() }),
    );
    kept.dedup_by(|one, other| one == "…" && other == "…");
    format!("{head}:[{}]{tail}", kept.join(","))
}

fn figure(title: &str, caption: &str, chart: Markup) -> Markup {
    html! { h2 { (title) } p.note { (caption) } div.wide { (chart) } }
}

fn faults(case: &Case) -> Markup {
    let time = |micros| format!("{:.2}", seconds(micros));
    html! {
        table {
            tr { @for title in ["Fault", "Aimed at", "Nodes", "Began, s", "Lasted, s", "Hits", "Acknowledged", "Gap, s"] { th { (title) } } }
            @for Cost { blow, is_alone, acknowledged, longest_gap } in costs(case) {
                tr {
                    td { (blow.fault) @if !is_alone { " +" } }
                    td { (blow.target) }
                    td { (list(&blow.nodes, ", ")) }
                    td { (time(blow.began_us)) }
                    td { (time(blow.ended_us.saturating_sub(blow.began_us))) }
                    td { (blow.hits) }
                    td { (acknowledged) }
                    td { (longest_gap.map(time).unwrap_or_default()) }
                }
            }
        }
    }
}
