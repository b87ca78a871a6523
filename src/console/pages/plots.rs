//! Plots of the throughput over the last two minutes, as inline SVG.

use floodmark_inspection::{SLOT_SECONDS, Throughput, ThroughputGap, TrafficRate};
use maud::{Markup, html};

use super::formatting::{format_brokers, format_scaled};

/// A rate is shown as the average over this long, so that a producer that writes in bursts does not read as idle.
const AVERAGE_SECONDS: u32 = 30;

/// Picks the quantity to plot from a sample.
pub type RateSelector = fn(&TrafficRate) -> f32;

pub const BYTES_IN: RateSelector = |rate| rate.bytes_in;
pub const BYTES_OUT: RateSelector = |rate| rate.bytes_out;
const RECORDS_IN: RateSelector = |rate| rate.records_in;

/// Three plots side by side: bytes written, bytes read, and records written. `throughput` has one series.
pub fn throughput_plots(Throughput { series, gaps }: &Throughput) -> Markup {
    let rates = &series.concat();
    let plots = [("Written", "B/s", BYTES_IN), ("Read", "B/s", BYTES_OUT), ("Records written", "/s", RECORDS_IN)];
    html! {
        div.plots {
            @for (name, unit, select) in plots {
                figure.card {
                    figcaption {
                        span { (name) " " small { (AVERAGE_SECONDS) " s average" } } strong { (recent_rate(rates, select, unit)) }
                    }
                    (curve(rates, select, gaps))
                    div.axis {
                        span { (rates.len() as u32 * SLOT_SECONDS / 60) " min ago" }
                        span { "peak " (format_scaled(peak(rates, select).into(), unit)) }
                        span { "now" }
                    }
                }
            }
        }
        (gap_notice(gaps))
    }
}

/// Says why the shaded part of the plots may be too low.
pub fn gap_notice(gaps: &[ThroughputGap]) -> Markup {
    let mut silent = Vec::new();
    let mut started = Vec::new();
    for gap in gaps {
        match *gap {
            ThroughputGap::NoAnswer(broker) => silent.push(broker),
            ThroughputGap::StartedLately(broker, _) => started.push(broker),
        }
    }
    let names = |brokers: &[_]| format_brokers(brokers).to_lowercase();
    html! {
        p.gaps {
            @if !silent.is_empty() {
                span.warn { "These rates are too low. They lack the present and past traffic of " (names(&silent)) "." }
            } @else if !started.is_empty() {
                small { "The shaded time is before the start of " (names(&started)) "." }
            }
        }
    }
}

pub fn recent_rate(rates: &[TrafficRate], select: RateSelector, unit: &str) -> String {
    let slots = AVERAGE_SECONDS / SLOT_SECONDS;
    let sum: f32 = rates.iter().rev().take(slots as usize).map(select).sum();
    format_scaled(f64::from(sum) / f64::from(slots), unit)
}

/// A line with a filled area, scaled so that its peak nearly reaches the top. The time for which some broker's traffic is
/// missing is shaded.
pub fn curve(rates: &[TrafficRate], select: RateSelector, gaps: &[ThroughputGap]) -> Markup {
    let complete_slots = gaps.iter().map(|gap| match gap {
        ThroughputGap::NoAnswer(_) => 0,
        ThroughputGap::StartedLately(_, seconds) => (seconds / SLOT_SECONDS) as usize,
    });
    let complete_slots = complete_slots.min().unwrap_or(usize::MAX);
    let top = peak(rates, select).max(1.0);
    let width = rates.len().saturating_sub(1);
    let point = |(x, rate): (usize, &TrafficRate)| format!("{x},{:.0} ", 98.0 - 92.0 * select(rate) / top);
    let points = String::from_iter(rates.iter().enumerate().map(point));
    html! {
        svg.curve viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" aria-hidden="true" {
            rect.incomplete width=(width.saturating_sub(complete_slots)) height="100" {}
            polygon points={ "0,100 " (points) (width) ",100" } {}
            polyline points=(points) {}
        }
    }
}

fn peak(rates: &[TrafficRate], select: RateSelector) -> f32 {
    rates.iter().map(select).fold(0.0, f32::max)
}
