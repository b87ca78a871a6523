//! The figures, side by side.

use comfy_table::{Table, presets};

use crate::System;

#[derive(Clone, Copy)]
pub enum Better {
    Higher,
    Lower,
}

/// In the order in which each was first measured.
#[derive(Default)]
pub struct Figures(Vec<Figure>);

struct Figure {
    name: String,
    better: Better,
    /// Sorted, and never empty.
    samples: Vec<f64>,
}

impl Figures {
    pub fn add(&mut self, name: &str, better: Better, sample: f64) {
        match self.0.iter_mut().find(|figure| figure.name == name) {
            Some(figure) => figure.samples.insert(figure.samples.partition_point(|&other| other < sample), sample),
            None => self.0.push(Figure { name: name.to_owned(), better, samples: vec![sample] }),
        }
    }
}

impl Figure {
    fn median(&self) -> f64 {
        (self.samples[(self.samples.len() - 1) / 2] + self.samples[self.samples.len() / 2]) / 2.0
    }

    /// The median, and the range if there is one.
    fn describe(&self) -> String {
        let number = |value: f64| format!("{value:.*}", if value < 20.0 { 2 } else { 0 });
        match self.samples[..] {
            [lowest, .., highest] => format!("{} ({}-{})", number(self.median()), number(lowest), number(highest)),
            _ => number(self.median()),
        }
    }
}

/// A Markdown table. Every system has the same figures.
pub fn table(results: &[(System, Figures)]) -> Table {
    let mut table = Table::new();
    let systems = results.iter().map(|(system, _)| format!("{system:?}"));
    let ratio = (results.len() == 2).then(|| "Times better".to_owned());
    table.load_style(presets::ASCII_MARKDOWN).set_header(["Figure".to_owned()].into_iter().chain(systems).chain(ratio));
    for (row, first) in results.iter().take(1).flat_map(|(_, figures)| figures.0.iter().enumerate()) {
        let ratio = results.get(1).map(|(_, other)| match first.better {
            Better::Higher => first.median() / other.0[row].median(),
            Better::Lower => other.0[row].median() / first.median(),
        });
        let cells = results.iter().map(|(_, figures)| figures.0[row].describe());
        table.add_row([first.name.clone()].into_iter().chain(cells).chain(ratio.map(|ratio| format!("{ratio:.1}"))));
    }
    table
}
