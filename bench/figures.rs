//! Collects named measurements, and renders those of several systems side by side.

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::samples::Samples;

/// Whether a higher or a lower value of a figure is better.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Better {
    Higher,
    Lower,
}

/// The figures of one system, in the order in which each was first measured.
#[derive(Default, Serialize)]
pub struct Figures(Vec<Figure>);

#[derive(Serialize)]
pub struct Figure {
    name: String,
    better: Better,
    samples: Samples,
}

impl Figures {
    pub fn add(&mut self, name: &str, better: Better, sample: f64) {
        match self.0.iter_mut().find(|figure| figure.name == name) {
            Some(figure) => figure.samples.add(sample),
            None => self.0.push(Figure { name: name.to_owned(), better, samples: Samples::new(sample) }),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Figure> {
        self.0.iter().find(|figure| figure.name == name)
    }
}

impl Figure {
    /// Compares the medians. Returns `None` if that would divide by zero.
    pub fn times_better_than(&self, baseline: &Self) -> Option<f64> {
        let times = match self.better {
            Better::Higher => self.samples.median() / baseline.samples.median(),
            Better::Lower => baseline.samples.median() / self.samples.median(),
        };
        times.is_finite().then_some(times)
    }

    /// The median, followed by the range if there is more than one sample.
    pub fn describe(&self) -> String {
        let number = |value: f64| format!("{value:.*}", if value < 20.0 { 2 } else { 0 });
        let median = number(self.samples.median());
        match self.samples.count() {
            1 => median,
            _ => format!("{median} ({}-{})", number(self.samples.lowest()), number(self.samples.highest())),
        }
    }
}

/// A column that shows how many times better one column of a table is than another. Both are given by their index.
pub struct RatioColumn<'a> {
    pub heading: &'a str,
    pub subject: usize,
    pub baseline: usize,
}

/// Renders a Markdown table with a column for each of `results`. If there are exactly two, a last column headed `ratio`
/// shows how many times better the first is.
pub fn table(results: &[(String, Figures)], ratio: &str) -> Table {
    let ratio = (results.len() == 2).then_some(RatioColumn { heading: ratio, subject: 0, baseline: 1 });
    table_with_ratios(results, ratio.as_slice())
}

/// Renders a Markdown table with a column for each of `results` and `ratios`, and a row for each figure of the first
/// result. A cell is empty if its column lacks the figure.
pub fn table_with_ratios(results: &[(String, Figures)], ratios: &[RatioColumn<'_>]) -> Table {
    let mut headings = vec!["Figure"];
    headings.extend(results.iter().map(|(heading, _)| heading.as_str()));
    headings.extend(ratios.iter().map(|ratio| ratio.heading));
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(headings);
    let Some((_, first_column)) = results.first() else { return table };
    for Figure { name, .. } in &first_column.0 {
        let figures = Vec::from_iter(results.iter().map(|(_, figures)| figures.get(name)));
        let mut row = vec![name.clone()];
        row.extend(figures.iter().map(|figure| figure.map(Figure::describe).unwrap_or_default()));
        for ratio in ratios {
            let pair = figures[ratio.subject].zip(figures[ratio.baseline]);
            let times = pair.and_then(|(subject, baseline)| subject.times_better_than(baseline));
            row.push(times.map(|times| format!("{times:.2}")).unwrap_or_default());
        }
        table.add_row(row);
    }
    table
}
