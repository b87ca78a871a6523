//! The report's charts, as inline SVG. Each spans the time of the run, with the faults shaded in the background.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use crate::checker::ParsedHistory;
use crate::history::{Micros, OperationOutcome, seconds};
use crate::observer::{CONTROLLER, COORDINATOR};
use crate::setup::join;

const WIDTH: f64 = 1100.0;
/// The margins for labels, to the left of the plot, above it and below it.
const LEFT: f64 = 84.0;
const TOP: f64 = 84.0;
const BOTTOM: f64 = 24.0;
const PLOT_HEIGHT: f64 = 170.0;
const ROW_HEIGHT: f64 = 18.0;
/// The most columns that the time axis is divided into.
const COLUMNS: u64 = 340;
/// The labels of the logarithmic latency axis.
const DECADES: [&str; 6] = ["1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"];

/// Draws the charts of one run on a common time axis.
pub struct Charts<'a> {
    parsed: &'a ParsedHistory,
    start: Micros,
    end: Micros,
}

impl<'a> Charts<'a> {
    /// The time axis runs from the first send or fault to the last.
    pub fn new(parsed: &'a ParsedHistory) -> Self {
        let times = || {
            parsed
                .sends
                .iter()
                .map(|sent| sent.at)
                .chain(parsed.faults.iter().flat_map(|injected| [injected.began_us, injected.at]))
        };
        let start = times().min().unwrap_or(0);
        Self { parsed, start, end: times().max().unwrap_or(0).min(parsed.history.end_time()).max(start + 1_000_000) }
    }

    /// Writes per second, with failed and unknown writes stacked on the acknowledged ones.
    pub fn throughput(&self) -> Markup {
        let mut counts = BTreeMap::<u64, [u32; 2]>::new();
        for sent in &self.parsed.sends {
            counts.entry(self.column(sent.at)).or_default()[usize::from(sent.outcome != OperationOutcome::Ok)] += 1;
        }
        let rate = |count: u32| f64::from(count) / seconds(self.column_time());
        // Scale the axis by the median, since the burst that follows a stall would flatten everything else.
        let mut totals = Vec::from_iter(counts.values().map(|[ok, other]| rate(ok + other)));
        totals.sort_by(f64::total_cmp);
        let top = (totals.get(totals.len() / 2).unwrap_or(&1.0) * 2.5 / 200.0).ceil() * 200.0;
        let y = |count| PLOT_HEIGHT * (1.0 - (rate(count) / top).min(1.0));
        let labels = [0.0, 0.5, 1.0].map(|share| (share, format!("{:.0}/s", share * top)));
        self.frame(
            "Writes each second",
            PLOT_HEIGHT,
            html! {
                (grid(&labels))
                @for (&column, &[ok, other]) in &counts {
                    (self.bar("ok", column, y(ok), PLOT_HEIGHT))
                    @if other > 0 { (self.bar("bad", column, y(ok + other).min(y(ok) - 2.0).max(0.0), y(ok).max(2.0))) }
                }
            },
        )
    }

    /// The median and the worst latency of librdkafka's acknowledged writes.
    pub fn latency(&self) -> Markup {
        let mut latencies = BTreeMap::<u64, Vec<Micros>>::new();
        for sent in self.parsed.acknowledged().filter(|sent| sent.via.is_none()) {
            latencies.entry(self.column(sent.began_us)).or_default().push(sent.at.saturating_sub(sent.began_us));
        }
        for column in latencies.values_mut() {
            column.sort();
        }
        let highest = (DECADES.len() - 1) as f64;
        let y = |latency: Micros| PLOT_HEIGHT * (1.0 - ((latency as f64 / 1e3).log10() / highest).clamp(0.0, 1.0));
        let labels =
            Vec::from_iter((0..).zip(DECADES).map(|(power, label)| (f64::from(power) / highest, label.to_owned())));
        self.frame(
            "Latency of acknowledged writes",
            PLOT_HEIGHT,
            html! {
                (grid(&labels))
                @for (&column, sorted) in &latencies {
                    @let median = y(sorted[sorted.len() / 2]);
                    (self.bar("faint", column, y(sorted[sorted.len() - 1]), median))
                    (self.bar("ok", column, median - 1.5, median + 1.5))
                }
            },
        )
    }

    /// A row for the controller and for each partition, coloured by the node that led it.
    pub fn leaders(&self) -> Markup {
        let mut roles =
            Vec::from_iter(BTreeSet::from_iter(self.parsed.leader_changes.iter().map(|change| change.of.as_str())));
        roles.sort_by_key(|role| *role != CONTROLLER);
        self.frame("Who led when", ROW_HEIGHT * roles.len() as f64, html! {
            @for (row, role) in roles.iter().enumerate() {
                @let y = ROW_HEIGHT * row as f64;
                @let changes = Vec::from_iter(self.parsed.leader_changes.iter().filter(|change| change.of == *role));
                text.end x=(LEFT - 6.0) y=(y + 13.0) { (if *role == COORDINATOR { "coordinator" } else { role }) }
                @for (at, change) in changes.iter().enumerate() {
                    @let left = self.x(change.at);
                    @let right = self.x(changes.get(at + 1).map_or(self.end, |next| next.at));
                    @if let Some(node) = change.leader {
                        @let width = round_to_tenths(right - left);
                        rect class={ "node n" (node) } x=(left) y=(y + 2.0) width=(width) height=(ROW_HEIGHT - 4.0) {
                            title { "node " (node) ", epoch " (change.epoch) }
                        }
                        @if right - left > 12.0 { text.on-node x=(left + 3.0) y=(y + 13.0) { (node) } }
                    }
                }
            }
        })
    }

    /// Wraps `content` in an SVG element with the time axis and the shaded faults.
    fn frame(&self, title: &str, height: f64, content: Markup) -> Markup {
        let step = (self.end - self.start).div_ceil(75_000_000).max(1) * 5_000_000;
        let ticks = (self.start.div_ceil(step)..=self.end / step).map(|tick| tick * step);
        html! {
            svg viewBox={ "0 " (-TOP) " " (WIDTH) " " (TOP + height + BOTTOM) } role="img" aria-label=(title) {
                @for injected in &self.parsed.faults {
                    @let left = self.x(injected.began_us);
                    @let width = round_to_tenths(self.x(injected.ended_us) - left).max(1.0);
                    rect.fault x=(left) y="0" width=(width) height=(height) {
                        title { (injected.fault) " on " (join(&injected.nodes, ", ")) }
                    }
                }
                @for round in self.parsed.faults.chunk_by(|one, other| self.parsed.share_a_round(one, other)) {
                    @let names = join(round.iter().map(|injected| injected.fault), " + ");
                    text transform={ "translate(" (self.x(round[0].began_us) + 6.0) " -4) rotate(-35)" } { (names) }
                }
                @for tick in ticks { text.middle x=(self.x(tick)) y=(height + 16.0) { (seconds(tick)) " s" } }
                (content)
            }
        }
    }

    fn bar(&self, class: &str, column: u64, top: f64, bottom: f64) -> Markup {
        let [left, right] =
            [column, column + 1].map(|column| self.x(self.start.saturating_add(column * self.column_time())));
        let width = round_to_tenths(right - left);
        let height = round_to_tenths(bottom - top);
        html! { rect class=(class) x=(left) y=(round_to_tenths(top)) width=(width) height=(height) {} }
    }

    /// The time that one column covers.
    fn column_time(&self) -> Micros {
        (self.end - self.start).div_ceil(COLUMNS).max(200_000)
    }

    fn column(&self, time: Micros) -> u64 {
        (time.clamp(self.start, self.end) - self.start) / self.column_time()
    }

    fn x(&self, time: Micros) -> f64 {
        let share = (time.clamp(self.start, self.end) - self.start) as f64 / (self.end - self.start).max(1) as f64;
        round_to_tenths(LEFT + share * (WIDTH - LEFT - 50.0))
    }
}

/// Draws the horizontal grid lines. Each label comes with its height, as a fraction of the plot's.
fn grid(labels: &[(f64, String)]) -> Markup {
    html! {
        @for (share, label) in labels {
            @let y = round_to_tenths(PLOT_HEIGHT * (1.0 - share));
            line x1=(LEFT) x2=(WIDTH - 50.0) y1=(y) y2=(y) {}
            text.end x=(LEFT - 6.0) y=(y + 4.0) { (label) }
        }
    }
}

fn round_to_tenths(length: f64) -> f64 {
    (length * 10.0).round() / 10.0
}
