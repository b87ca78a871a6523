//! Throughput over the last two minutes.

use floodmark_inspection::{Rate, SLOT_SECONDS};
use maud::{Markup, html};

use super::words::scaled;

pub type Measure = fn(&Rate) -> f32;

pub const BYTES_IN: Measure = |rate| rate.bytes_in;
pub const BYTES_OUT: Measure = |rate| rate.bytes_out;
const RECORDS_IN: Measure = |rate| rate.records_in;

pub fn plots(rates: &[Rate]) -> Markup {
    html! {
        div.plots {
            @for (name, unit, measure) in [("Written", "B/s", BYTES_IN), ("Read", "B/s", BYTES_OUT), ("Records written", "/s", RECORDS_IN)] {
                figure.card {
                    figcaption { span { (name) } strong { (latest(rates, measure, unit)) } }
                    (curve(rates, measure))
                    div.axis {
                        span { (rates.len() as u32 * SLOT_SECONDS / 60) " min ago" }
                        span { "peak " (scaled(peak(rates, measure).into(), unit)) }
                        span { "now" }
                    }
                }
            }
        }
    }
}

pub fn latest(rates: &[Rate], measure: Measure, unit: &str) -> String {
    scaled(rates.last().map_or(0.0, measure).into(), unit)
}

pub fn curve(rates: &[Rate], measure: Measure) -> Markup {
    let (top, width) = (peak(rates, measure).max(1.0), rates.len().saturating_sub(1));
    let point = |(x, rate): (usize, &Rate)| format!("{x},{:.0} ", 98.0 - 92.0 * measure(rate) / top);
    let points = String::from_iter(rates.iter().enumerate().map(point));
    html! {
        svg.curve viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" aria-hidden="true" {
            polygon points={ "0,100 " (points) (width) ",100" } {}
            polyline points=(points) {}
        }
    }
}

fn peak(rates: &[Rate], measure: Measure) -> f32 {
    rates.iter().map(measure).fold(0.0, f32::max)
}
