//! From a history to a verdict. Nothing here looks at anything but the history.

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

/// How many cases of an anomaly are kept as its evidence.
const MAX_EXAMPLES: usize = 3;

pub struct Anomaly {
    pub name: &'static str,
    pub meaning: &'static str,
    pub(crate) cause: AnomalyCause,
}

/// What could bring an anomaly about in a broker that works as it should.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AnomalyCause {
    Bug,
    /// Committed records were lost.
    Loss,
    /// A loss, or retries without idempotence.
    Retry,
    /// A loss, or an answer from a leader that has been deposed.
    StaleLeader,
}

/// One case of an anomaly, with the fewest lines of history that show it.
pub struct AnomalyInstance {
    pub text: String,
    /// A send comes first only if its acknowledgement is all that says the record was there.
    pub lines: Vec<LineNumber>,
}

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

    /// Makes the run inconclusive if it has too few of `what` for a clean result to mean anything.
    pub fn require(&mut self, what: &str, count: usize, fewest: usize) {
        self.needs_more_rounds |= count < fewest;
        self.require_at_end(what, count, fewest);
    }

    /// The same, for what only the end of a run shows, so that attacking for longer is no help.
    pub fn require_at_end(&mut self, what: &str, count: usize, fewest: usize) {
        if count < fewest {
            self.inconclusive_reasons.push(format!("too few {what}: {count}, where it takes {fewest}"));
        }
    }
}

pub struct CheckResult {
    pub verdict: RunVerdict,
    /// Those that the broker is blamed for come first.
    pub anomalies: Vec<AnomalySummary>,
    /// Why the run proves too little.
    pub inconclusive_reasons: Vec<String>,
    /// Whether more load and faults could dispel any of those.
    pub needs_more_rounds: bool,
}

pub struct AnomalySummary {
    pub anomaly: &'static Anomaly,
    /// Why the broker is not to blame.
    pub exemption: Option<String>,
    pub count: usize,
    pub examples: Vec<AnomalyInstance>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunVerdict {
    Valid,
    /// Something was lost, under faults or settings for which nothing else was promised.
    Loss,
    Inconclusive,
    Invalid,
}

pub fn check_history(case: &ParsedHistory) -> Result<CheckResult> {
    let mut findings = Findings::default();
    records::check(case, &mut findings);
    order::check(case, &mut findings);
    transactions::check(case, &mut findings);
    cluster::check(case, &mut findings)?;
    case.setup.chosen_workloads().try_for_each(|workload| (workload.check)(case, &mut findings))?;
    case.history.require_all_read()?;

    let (excuses, mut occurrences) = (Exemptions::new(case), BTreeMap::new());
    findings.found.sort_by_key(|(_, finding)| finding.lines.len());
    for (anomaly, finding) in findings.found {
        let excuse = excuses.reason_for(anomaly, &finding);
        let new = || AnomalySummary { anomaly, exemption: excuse.map(str::to_owned), count: 0, examples: Vec::new() };
        let occurrence = occurrences.entry((excuse, anomaly.name)).or_insert_with(new);
        occurrence.count += 1;
        occurrence.examples.extend((occurrence.count <= MAX_EXAMPLES).then_some(finding));
    }
    let anomalies: Vec<AnomalySummary> = occurrences.into_values().collect();
    let verdict = if anomalies.iter().any(|found| found.exemption.is_none()) {
        RunVerdict::Invalid
    } else if anomalies.iter().any(|found| found.anomaly.cause != AnomalyCause::StaleLeader) {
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
