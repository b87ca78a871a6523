//! Throughput over the last two minutes.

use floodmark_inspection::{SLOT_SECONDS, TrafficRate};
use maud::{Markup, html};

use super::formatting::format_scaled;

pub type RateSelector = fn(&TrafficRate) -> f32;

pub const BYTES_IN: RateSelector = |rate| rate.bytes_in;
pub const BYTES_OUT: RateSelector = |rate| rate.bytes_out;
const RECORDS_IN: RateSelector = |rate| rate.records_in;

pub fn throughput_plots(rates: &[TrafficRate]) -> Markup {
    html! {
        div.plots {
            @for (name, unit, measure) in [("Written", "B/s", BYTES_IN), ("Read", "B/s", BYTES_OUT), ("Records written", "/s", RECORDS_IN)] {
                figure.card {
                    figcaption { span { (name) } strong { (latest_rate(rates, measure, unit)) } }
                    (curve(rates, measure))
                    div.axis {
                        span { (rates.len() as u32 * SLOT_SECONDS / 60) " min ago" }
                        span { "peak " (format_scaled(peak(rates, measure).into(), unit)) }
                        span { "now" }
                    }
                }
            }
        }
    }
}

pub fn latest_rate(rates: &[TrafficRate], measure: RateSelector, unit: &str) -> String {
    format_scaled(rates.last().map_or(0.0, measure).into(), unit)
}

pub fn curve(rates: &[TrafficRate], measure: RateSelector) -> Markup {
    let (top, width) = (peak(rates, measure).max(1.0), rates.len().saturating_sub(1));
    let point = |(x, rate): (usize, &TrafficRate)| format!("{x},{:.0} ", 98.0 - 92.0 * measure(rate) / top);
    let points = String::from_iter(rates.iter().enumerate().map(point));
    html! {
        svg.curve viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" aria-hidden="true" {
            polygon points={ "0,100 " (points) (width) ",100" } {}
            polyline points=(points) {}
        }
    }
}

fn peak(rates: &[TrafficRate], measure: RateSelector) -> f32 {
    rates.iter().map(measure).fold(0.0, f32::max)
}
