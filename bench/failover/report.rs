//! Collects the failover benchmark's results, and renders them beside their targets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use comfy_table::{Table, presets};

use super::SystemVariant;
use super::fault::Fault;
use super::producers::ClientLibrary;
use crate::samples::Samples;

/// A target is missed if any trial takes longer than this many times the target.
const MAX_RATIO_OF_WORST_TO_TARGET: f64 = 3.0;

/// All results for one system.
pub struct FailoverResults {
    pub variant: SystemVariant,
    /// A cell is `None` if not even one trial of its row could be finished.
    cells: BTreeMap<ReportRow, Option<ReportCell>>,
    notes: Vec<String>,
    was_aborted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReportRow {
    /// The longest write stall that one client saw during one kind of fault.
    WriteStall(Fault, ClientLibrary),
    /// The time until Metadata shows new leaders, with this many partitions.
    Metadata(u32),
}

struct ReportCell {
    /// One sample for each trial. It is infinite if writes did not resume.
    milliseconds: Samples,
    failed_deliveries: u64,
}

impl FailoverResults {
    pub fn new(variant: SystemVariant) -> Self {
        Self { variant, cells: BTreeMap::new(), notes: Vec::new(), was_aborted: false }
    }

    /// Adds the result of one trial. `time` is `None` if writes did not resume.
    pub fn add(&mut self, row: ReportRow, time: Option<Duration>, failed_deliveries: u64) {
        let sample = time.map_or(f64::INFINITY, milliseconds);
        match self.cells.entry(row).or_default() {
            Some(cell) => {
                cell.milliseconds.add(sample);
                cell.failed_deliveries += failed_deliveries;
            }
            empty => *empty = Some(ReportCell { milliseconds: Samples::new(sample), failed_deliveries }),
        }
    }

    /// Prints a note at once, and keeps it to print again under the table.
    pub fn add_note(&mut self, note: String) {
        eprintln!("{}: {note}", self.variant);
        self.notes.push(note);
    }

    /// Records that the system could not complete `row`, which is a result in itself.
    pub fn give_up(&mut self, row: ReportRow, cause: &anyhow::Error) {
        self.cells.entry(row).or_default();
        self.add_note(format!("gave up on \"{row}\": {cause:#}"));
    }

    /// Records that an error ended this system's run early.
    pub fn mark_aborted(&mut self, cause: &anyhow::Error) {
        self.was_aborted = true;
        self.add_note(format!("the run was aborted: {cause:#}"));
    }

    pub fn was_aborted(&self) -> bool {
        self.was_aborted
    }
}

impl ReportRow {
    /// The target for the median in milliseconds, if the row has one.
    fn target(self) -> Option<f64> {
        let Self::WriteStall(fault, library) = self else { return None };
        Some(milliseconds(fault.target_stall() + library.backoff_allowance()))
    }
}

impl fmt::Display for ReportRow {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WriteStall(fault, _) => fault.fmt(formatter),
            Self::Metadata(partitions) => write!(formatter, "kill -9 to Metadata, {partitions} partitions"),
        }
    }
}

impl ReportCell {
    fn meets(&self, target: f64) -> bool {
        self.milliseconds.median() <= target
            && self.milliseconds.highest() <= MAX_RATIO_OF_WORST_TO_TARGET * target
            && self.failed_deliveries == 0
    }

    fn describe(&self) -> String {
        let number = |value: f64| if value.is_finite() { format!("{value:.0}") } else { "stalled".to_owned() };
        let median = number(self.milliseconds.median());
        let worst = number(self.milliseconds.highest());
        let times = format!("{median} / {worst} ({})", self.milliseconds.count());
        if self.failed_deliveries == 0 { times } else { format!("{times}, {} failed", self.failed_deliveries) }
    }
}

/// Renders a Markdown table with a column for each system, followed by a legend and the notes.
pub fn render_report(all_results: &[FailoverResults]) -> String {
    let floodmark = all_results.iter().find(|results| results.variant == SystemVariant::Floodmark);
    let mut header = ["Fault", "Client", "Target"].map(str::to_owned).to_vec();
    header.extend(all_results.iter().map(|results| results.variant.to_string()));
    header.extend(floodmark.map(|_| "Floodmark met it".to_owned()));
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header);
    for &row in all_results.iter().flat_map(|results| results.cells.keys()).collect::<BTreeSet<_>>() {
        let client = if let ReportRow::WriteStall(_, library) = row { library.to_string() } else { String::new() };
        let mut cells = vec![row.to_string(), client, row.target().map(|ms| format!("{ms:.0}")).unwrap_or_default()];
        cells.extend(all_results.iter().map(|results| match results.cells.get(&row) {
            Some(Some(cell)) => cell.describe(),
            Some(None) => "not managed".to_owned(),
            None => "not measured".to_owned(),
        }));
        cells.extend(floodmark.map(|results| match (results.cells.get(&row), row.target()) {
            (Some(Some(cell)), Some(target)) => if cell.meets(target) { "yes" } else { "no" }.to_owned(),
            _ => String::new(),
        }));
        table.add_row(cells);
    }
    let notes = all_results
        .iter()
        .flat_map(|results| results.notes.iter().map(|note| format!("- {}: {note}\n", results.variant)));
    format!(
        "{table}\n\nMilliseconds: median / worst (trials). In a stalled trial, writes did not resume in time.\n\
         A target is met if the median is within it, no trial is over {MAX_RATIO_OF_WORST_TO_TARGET} times it, and no delivery \
         failed.\n{}",
        notes.collect::<String>()
    )
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
