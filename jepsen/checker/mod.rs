//! The checker, which finds the anomalies in a history and gives a verdict. It looks at nothing but the history.

mod cluster;
mod exemptions;
mod offset_floors;
mod order;
mod parsed_history;
mod records;
mod transactions;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;

pub(crate) use self::cluster::MINORITY_ACKNOWLEDGEMENT;
use self::exemptions::Exemptions;
pub(crate) use self::offset_floors::{KnownOffset, OffsetFloors};
pub use self::parsed_history::ParsedHistory;
use crate::history::LineNumber;

/// How many instances of an anomaly are kept as evidence.
const MAX_EXAMPLES: usize = 3;

/// A kind of anomaly, such as `lost-write`.
pub struct Anomaly {
    pub name: &'static str,
    /// A sentence that explains the anomaly in the report.
    pub meaning: &'static str,
    pub(crate) cause: AnomalyCause,
}

/// What could cause an anomaly in a correct broker. This decides which exemptions can cover it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AnomalyCause {
    /// Nothing could: the anomaly shows a bug.
    Bug,
    /// Committed records were lost.
    Loss,
    /// A loss of records, or retries without idempotence.
    Retry,
    /// A loss of records, or a response from a deposed leader.
    StaleLeader,
}

/// One instance of an anomaly, with the fewest lines of history that show it.
pub struct AnomalyInstance {
    pub text: String,
    /// The evidence. A send comes first only if its acknowledgement is the sole sign that the record was in the log.
    /// The exemption for acks=1 relies on that order.
    pub lines: Vec<LineNumber>,
}

/// Collects what the checks find: anomalies, and reasons why the run has tested too little.
#[derive(Default)]
pub(crate) struct Findings {
    found: Vec<(&'static Anomaly, AnomalyInstance)>,
    inconclusive_reasons: Vec<String>,
    needs_more_rounds: bool,
}

impl Findings {
    pub fn add(&mut self, anomaly: &'static Anomaly, text: String, lines: impl IntoIterator<Item = LineNumber>) {
        let mut lines = Vec::from_iter(lines);
        lines.dedup();
        self.found.push((anomaly, AnomalyInstance { text, lines }));
    }

    /// Makes the run inconclusive if `count` is below `minimum`, too few of `what` for a clean result to mean anything.
    /// While the run is under way, this also makes the nemesis go on for longer.
    pub fn require(&mut self, what: &str, count: usize, minimum: usize) {
        self.needs_more_rounds |= count < minimum;
        self.require_at_end(what, count, minimum);
    }

    /// Like [`Self::require`], for something that is recorded only at the end of a run, so that more rounds do not
    /// help.
    pub fn require_at_end(&mut self, what: &str, count: usize, minimum: usize) {
        if count < minimum {
            self.inconclusive_reasons.push(format!("too few {what}: {count}, where at least {minimum} are needed"));
        }
    }
}

/// All that the checker concludes from one history.
pub struct CheckResult {
    pub verdict: RunVerdict,
    /// The anomalies without an exemption come first.
    pub anomalies: Vec<AnomalySummary>,
    /// Why the run has tested too little for a clean result to count.
    pub inconclusive_reasons: Vec<String>,
    /// Whether more load and faults could remove any of the `inconclusive_reasons`.
    pub needs_more_rounds: bool,
}

/// All instances of one anomaly that have the same exemption, or none.
pub struct AnomalySummary {
    pub anomaly: &'static Anomaly,
    /// Why the broker is not to blame, if it is not.
    pub exemption: Option<String>,
    pub count: usize,
    pub examples: Vec<AnomalyInstance>,
}

/// The verdict on a run. The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunVerdict {
    Valid,
    /// Data was lost, under faults or settings that allow a loss.
    Loss,
    Inconclusive,
    Invalid,
}

/// Runs every check on a history. An error means that the history is malformed or cannot be checked.
pub fn check_history(parsed: &ParsedHistory) -> Result<CheckResult> {
    let mut findings = Findings::default();
    records::check(parsed, &mut findings);
    order::check(parsed, &mut findings);
    transactions::check(parsed, &mut findings);
    cluster::check(parsed, &mut findings)?;
    for workload in parsed.setup.chosen_workloads() {
        (workload.check)(parsed, &mut findings)?;
    }
    parsed.history.require_all_read()?;

    let exemptions = Exemptions::new(parsed);
    let mut summaries = BTreeMap::new();
    // Sort so that the instances with the shortest evidence become the examples.
    findings.found.sort_by_key(|(_, instance)| instance.lines.len());
    for (anomaly, instance) in findings.found {
        let exemption = exemptions.reason_for(anomaly, &instance);
        let new_summary =
            || AnomalySummary { anomaly, exemption: exemption.map(str::to_owned), count: 0, examples: Vec::new() };
        let summary = summaries.entry((exemption, anomaly.name)).or_insert_with(new_summary);
        summary.count += 1;
        if summary.count <= MAX_EXAMPLES {
            summary.examples.push(instance);
        }
    }
    let anomalies: Vec<AnomalySummary> = summaries.into_values().collect();
    let verdict = if anomalies.iter().any(|found| found.exemption.is_none()) {
        RunVerdict::Invalid
    } else if anomalies.iter().any(|found| found.anomaly.cause != AnomalyCause::StaleLeader) {
        // Every anomaly is exempt. Stale responses alone lose no data, so they leave the run valid.
        RunVerdict::Loss
    } else if findings.inconclusive_reasons.is_empty() {
        RunVerdict::Valid
    } else {
        RunVerdict::Inconclusive
    };
    Ok(CheckResult {
        verdict,
        anomalies,
        inconclusive_reasons: findings.inconclusive_reasons,
        needs_more_rounds: findings.needs_more_rounds,
    })
}

impl RunVerdict {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Valid => 0,
            Self::Invalid => 1,
            Self::Inconclusive => 3,
            Self::Loss => 4,
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Valid => "every promise was kept",
            Self::Loss => "data was lost, as these settings and faults allow; the broker is not to blame",
            Self::Inconclusive => "nothing was found, but the run proves too little",
            Self::Invalid => "a promise was broken",
        }
    }
}

impl fmt::Display for RunVerdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_uppercase())
    }
}
