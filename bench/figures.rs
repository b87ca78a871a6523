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
struct Figure {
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
}

impl Figure {
    /// The median, followed by the range if there is more than one sample.
    fn describe(&self) -> String {
        let number = |value: f64| format!("{value:.*}", if value < 20.0 { 2 } else { 0 });
        let median = number(self.samples.median());
        match self.samples.count() {
            1 => median,
            _ => format!("{median} ({}-{})", number(self.samples.lowest()), number(self.samples.highest())),
        }
    }
}

/// Renders a Markdown table with a column for each of `results`, which must all have the same figures in the same
/// order. If there are exactly two, a last column headed `ratio` shows how many times better the first is.
pub fn table(results: &[(String, Figures)], ratio: &str) -> Table {
    let mut table = Table::new();
    let systems = results.iter().map(|(system, _)| system.clone());
    let ratio = (results.len() == 2).then(|| ratio.to_owned());
    table.load_style(presets::ASCII_MARKDOWN).set_header(["Figure".to_owned()].into_iter().chain(systems).chain(ratio));
    let Some((_, first_column)) = results.first() else { return table };
    for (row, first) in first_column.0.iter().enumerate() {
        let ratio = results.get(1).map(|(_, other)| match first.better {
            Better::Higher => first.samples.median() / other.0[row].samples.median(),
            Better::Lower => other.0[row].samples.median() / first.samples.median(),
        });
        let cells = results.iter().map(|(_, figures)| figures.0[row].describe());
        table.add_row([first.name.clone()].into_iter().chain(cells).chain(ratio.map(|ratio| format!("{ratio:.1}"))));
    }
    table
}
