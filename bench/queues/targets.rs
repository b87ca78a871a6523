//! The figures of the queues benchmark, and the tables that show each beside its target.

use comfy_table::{Table, presets};

use crate::figures::{Better, Figure, Figures};

/// A quantity that is measured.
#[derive(Clone, Copy)]
pub enum Metric {
    Rate,
    Cpu,
    MedianLatency,
    P99Latency,
    PeakMemory,
}

impl Metric {
    /// Prints one sample of this metric as progress, and adds it to `column`.
    pub fn record(self, column: &mut Column, case: &str, sample: f64) {
        let name = self.figure_name(case);
        eprintln!("{}: {name}: {sample:.2}", column.heading);
        let better = if let Self::Rate = self { Better::Higher } else { Better::Lower };
        column.figures.add(&name, better, sample);
    }

    fn figure_name(self, case: &str) -> String {
        let metric = match self {
            Self::Rate => "records a second",
            Self::Cpu => "broker CPU per record, µs",
            Self::MedianLatency => "median, ms",
            Self::P99Latency => "p99, ms",
            Self::PeakMemory => "peak resident per node, MB",
        };
        format!("{case}: {metric}")
    }
}

/// The figures of one system, or of one scale.
pub struct Column {
    heading: &'static str,
    figures: Figures,
}

impl Column {
    pub fn new(heading: &'static str) -> Self {
        Self { heading, figures: Figures::default() }
    }
}

/// How many times better than the baseline a metric should at least be. `None` shows the metric without a target.
pub type Target = (Metric, Option<f64>);

/// Prints a Markdown table with a row for each case and target that either column has a figure for. Prints nothing if
/// there is no such row.
pub fn print_table(title: &str, subject: &Column, baseline: &Column, cases: &[&str], targets: &[Target]) {
    let mut table = Table::new();
    let headings = ["Figure", subject.heading, baseline.heading, "Times better", "Target", "Met"];
    table.load_style(presets::ASCII_MARKDOWN).set_header(headings);
    for case in cases {
        for &(metric, target) in targets {
            let name = metric.figure_name(case);
            let figures = [subject.figures.get(&name), baseline.figures.get(&name)];
            if figures.iter().any(Option::is_some) {
                table.add_row(row(name, figures, target));
            }
        }
    }
    if !table.is_empty() {
        println!("## {title}\n\n{table}\n");
    }
}

fn row(name: String, [subject, baseline]: [Option<&Figure>; 2], target: Option<f64>) -> [String; 6] {
    let times = subject.zip(baseline).and_then(|(subject, baseline)| subject.times_better_than(baseline));
    let verdict = times.zip(target).map(|(times, target)| if times >= target { "yes" } else { "NO" });
    [
        name,
        subject.map(Figure::describe).unwrap_or_default(),
        baseline.map(Figure::describe).unwrap_or_default(),
        times.map(|times| format!("{times:.2}")).unwrap_or_default(),
        target.map(|target| format!("at least {target}")).unwrap_or_default(),
        verdict.unwrap_or_default().to_owned(),
    ]
}
