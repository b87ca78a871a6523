//! Writes the results as Markdown, JSON and SVG. The files are rewritten after each part, so that an interrupted run
//! keeps what it has measured.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use comfy_table::Table;
use serde::Serialize;

use super::plot::{self, Curve};
use crate::figures::{self, Figures, RatioColumn};

#[derive(Default, Serialize)]
pub struct PerformanceReport {
    #[serde(skip)]
    directory: PathBuf,
    #[serde(skip)]
    markdown: String,
    tables: Vec<ReportTable>,
    latency_against_load: Vec<Curve>,
}

#[derive(Serialize)]
struct ReportTable {
    title: &'static str,
    columns: Vec<(String, Figures)>,
}

impl PerformanceReport {
    pub fn new(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
        eprintln!("The results go to {}", directory.display());
        let report = Self { directory: directory.to_owned(), ..Self::default() };
        report.save()?;
        Ok(report)
    }

    /// Prints a table and saves it. `ratio` is the heading of the column that compares two systems.
    pub fn add_table(&mut self, title: &'static str, columns: Vec<(String, Figures)>, ratio: &str) -> Result<()> {
        let table = figures::table(&columns, ratio);
        self.add_section(title, &table, columns)
    }

    /// Prints and saves a table that has a single column of figures.
    pub fn add_column(&mut self, title: &'static str, heading: &str, figures: Figures) -> Result<()> {
        self.add_table_with_ratios(title, vec![(heading.to_owned(), figures)], &[])
    }

    pub fn add_table_with_ratios(
        &mut self,
        title: &'static str,
        columns: Vec<(String, Figures)>,
        ratios: &[RatioColumn<'_>],
    ) -> Result<()> {
        let table = figures::table_with_ratios(&columns, ratios);
        self.add_section(title, &table, columns)
    }

    fn add_section(&mut self, title: &'static str, table: &Table, columns: Vec<(String, Figures)>) -> Result<()> {
        let section = format!("## {title}\n\n{table}\n\n");
        print!("{section}");
        self.markdown += &section;
        self.tables.push(ReportTable { title, columns });
        self.save()
    }

    pub fn add_curve(&mut self, curve: Curve) -> Result<()> {
        self.latency_against_load.push(curve);
        self.save()
    }

    fn save(&self) -> Result<()> {
        let plot = plot::latency_against_load(&self.latency_against_load).into_string();
        fs::write(self.directory.join("tables.md"), &self.markdown)?;
        fs::write(self.directory.join("figures.json"), serde_json::to_string_pretty(self)?)?;
        Ok(fs::write(self.directory.join("latency.svg"), plot)?)
    }
}
