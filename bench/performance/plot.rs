//! Plots p99 latency against load, as SVG. Both axes are logarithmic.

use maud::{Markup, html};
use serde::Serialize;

const COLOURS: [&str; 2] = ["#1668b8", "#c2571a"];
const RATE_AXIS: Axis = Axis { powers: (2, 6), from: 70.0, to: 690.0 };
const LATENCY_AXIS: Axis = Axis { powers: (-1, 4), from: 340.0, to: 40.0 };

/// One system's latency at rising rates.
#[derive(Serialize)]
pub struct Curve {
    pub system: String,
    /// Each point is a rate in records per second, and the p99 latency in milliseconds.
    pub points: Vec<(f64, f64)>,
}

/// A logarithmic axis.
struct Axis {
    /// The powers of ten at the axis's two ends.
    powers: (i32, i32),
    /// The pixel coordinate of the lower end.
    from: f64,
    /// The pixel coordinate of the upper end.
    to: f64,
}

pub fn latency_against_load(curves: &[Curve]) -> Markup {
    html! {
        svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 390" font-family="sans-serif" font-size="13" {
            rect width="100%" height="100%" fill="white" {}
            text x=(RATE_AXIS.from) y="22" font-weight="bold" { "From producer to consumer: p99 in ms" }
            text x="380" y="380" text-anchor="middle" { "Records of 1 KB a second" }
            @for (x, value) in RATE_AXIS.ticks() {
                line x1=(x) x2=(x) y1=(LATENCY_AXIS.from) y2=(LATENCY_AXIS.to) stroke="#ddd" {}
                text x=(x) y="358" text-anchor="middle" { (value) }
            }
            @for (y, value) in LATENCY_AXIS.ticks() {
                line x1=(RATE_AXIS.from) x2=(RATE_AXIS.to) y1=(y) y2=(y) stroke="#ddd" {}
                text x="62" y=(y + 4.0) text-anchor="end" { (value) }
            }
            @for ((curve, colour), row) in curves.iter().zip(COLOURS).zip(0..) {
                @let positions = || curve.points.iter().map(|&(rate, p99)| (RATE_AXIS.position(rate), LATENCY_AXIS.position(p99)));
                @let points = String::from_iter(positions().map(|(x, y)| format!("{x},{y} ")));
                polyline points=(points) fill="none" stroke=(colour) stroke-width="2" {}
                @for (x, y) in positions() { circle cx=(x) cy=(y) r="3" fill=(colour) {} }
                text x="84" y=(62 + 18 * row) fill=(colour) font-weight="bold" { (curve.system) }
            }
        }
    }
}

impl Axis {
    /// The pixel coordinate of `value`, clamped to the axis.
    fn position(&self, value: f64) -> f64 {
        let lowest = f64::from(self.powers.0);
        let highest = f64::from(self.powers.1);
        let share = ((value.log10() - lowest) / (highest - lowest)).clamp(0.0, 1.0);
        (self.from + share * (self.to - self.from)).round()
    }

    /// The pixel coordinate and the value of each power of ten.
    fn ticks(&self) -> impl Iterator<Item = (f64, f64)> {
        (self.powers.0..=self.powers.1).map(|power| 10f64.powi(power)).map(|value| (self.position(value), value))
    }
}
