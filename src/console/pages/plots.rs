//! Plots of the throughput over the last two minutes, as inline SVG.

use floodmark_inspection::{SLOT_SECONDS, TrafficRate};
use maud::{Markup, html};

use super::formatting::format_scaled;

/// Picks the quantity to plot from a sample.
pub type RateSelector = fn(&TrafficRate) -> f32;

pub const BYTES_IN: RateSelector = |rate| rate.bytes_in;
pub const BYTES_OUT: RateSelector = |rate| rate.bytes_out;
const RECORDS_IN: RateSelector = |rate| rate.records_in;

/// Three plots side by side: bytes written, bytes read, and records written.
pub fn throughput_plots(rates: &[TrafficRate]) -> Markup {
    let plots = [("Written", "B/s", BYTES_IN), ("Read", "B/s", BYTES_OUT), ("Records written", "/s", RECORDS_IN)];
    html! {
        div.plots {
            @for (name, unit, select) in plots {
                figure.card {
                    figcaption { span { (name) } strong { (latest_rate(rates, select, unit)) } }
                    (curve(rates, select))
                    div.axis {
                        span { (rates.len() as u32 * SLOT_SECONDS / 60) " min ago" }
                        span { "peak " (format_scaled(peak(rates, select).into(), unit)) }
                        span { "now" }
                    }
                }
            }
        }
    }
}

pub fn latest_rate(rates: &[TrafficRate], select: RateSelector, unit: &str) -> String {
    format_scaled(rates.last().map_or(0.0, select).into(), unit)
}

/// A line with a shaded area, scaled so that its peak nearly reaches the top.
pub fn curve(rates: &[TrafficRate], select: RateSelector) -> Markup {
    let top = peak(rates, select).max(1.0);
    let width = rates.len().saturating_sub(1);
    let point = |(x, rate): (usize, &TrafficRate)| format!("{x},{:.0} ", 98.0 - 92.0 * select(rate) / top);
    let points = String::from_iter(rates.iter().enumerate().map(point));
    html! {
        svg.curve viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" aria-hidden="true" {
            polygon points={ "0,100 " (points) (width) ",100" } {}
            polyline points=(points) {}
        }
    }
}

fn peak(rates: &[TrafficRate], select: RateSelector) -> f32 {
    rates.iter().map(select).fold(0.0, f32::max)
}
