//! From a history to a verdict. Nothing here looks at anything but the history.

mod case;
mod cluster;
mod floors;
mod order;
mod promise;
mod records;
mod transactions;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;

pub use self::case::Case;
pub(crate) use self::cluster::MINORITY_ACKNOWLEDGEMENT;
pub(crate) use self::floors::{Floors, Mark};
use self::promise::Excuses;
use crate::history::Line;

/// How many cases of an anomaly are kept as its evidence.
const EXAMPLES: usize = 3;

pub struct Anomaly {
    pub name: &'static str,
    pub meaning: &'static str,
    pub(crate) cause: Cause,
}

/// What could bring an anomaly about in a broker that works as it should.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    Bug,
    /// Committed records were lost.
    Loss,
    /// A loss, or retries without idempotence.
    Retry,
    /// A loss, or an answer from a leader that has been deposed.
    StaleLeader,
}

/// One case of an anomaly, with the fewest lines of history that show it.
pub struct Finding {
    pub text: String,
    /// A send comes first only if its acknowledgement is all that says the record was there.
    pub lines: Vec<Line>,
}

#[derive(Default)]
pub(crate) struct Findings {
    found: Vec<(&'static Anomaly, Finding)>,
    doubts: Vec<String>,
    needs_more_rounds: bool,
}

impl Findings {
    pub fn add(&mut self, anomaly: &'static Anomaly, text: String, lines: impl IntoIterator<Item = Line>) {
        let mut lines = Vec::from_iter(lines);
        lines.dedup();
        self.found.push((anomaly, Finding { text, lines }));
    }

    /// Makes the run inconclusive if it has too few of `what` for a clean result to mean anything.
    pub fn require(&mut self, what: &str, count: usize, fewest: usize) {
        self.needs_more_rounds |= count < fewest;
        self.require_at_end(what, count, fewest);
    }

    /// The same, for what only the end of a run shows, so that attacking for longer is no help.
    pub fn require_at_end(&mut self, what: &str, count: usize, fewest: usize) {
        if count < fewest {
            self.doubts.push(format!("too few {what}: {count}, where it takes {fewest}"));
        }
    }
}

pub struct Judgement {
    pub verdict: Verdict,
    /// Those that the broker is blamed for come first.
    pub anomalies: Vec<Occurrence>,
    /// Why the run proves too little.
    pub doubts: Vec<String>,
    /// Whether more load and faults could dispel any of those.
    pub needs_more_rounds: bool,
}

pub struct Occurrence {
    pub anomaly: &'static Anomaly,
    /// Why the broker is not to blame.
    pub excuse: Option<String>,
    pub count: usize,
    pub examples: Vec<Finding>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Valid,
    /// Something was lost, under faults or settings for which nothing else was promised.
    Loss,
    Inconclusive,
    Invalid,
}

pub fn judge(case: &Case) -> Result<Judgement> {
    let mut findings = Findings::default();
    records::check(case, &mut findings);
    order::check(case, &mut findings);
    transactions::check(case, &mut findings);
    cluster::check(case, &mut findings)?;
    case.setup.chosen_workloads().try_for_each(|workload| (workload.check)(case, &mut findings))?;
    case.history.require_all_read()?;

    let (excuses, mut occurrences) = (Excuses::new(case), BTreeMap::new());
    findings.found.sort_by_key(|(_, finding)| finding.lines.len());
    for (anomaly, finding) in findings.found {
        let excuse = excuses.of(anomaly, &finding);
        let new = || Occurrence { anomaly, excuse: excuse.map(str::to_owned), count: 0, examples: Vec::new() };
        let occurrence = occurrences.entry((excuse, anomaly.name)).or_insert_with(new);
        occurrence.count += 1;
        occurrence.examples.extend((occurrence.count <= EXAMPLES).then_some(finding));
    }
    let anomalies: Vec<Occurrence> = occurrences.into_values().collect();
    let verdict = if anomalies.iter().any(|found| found.excuse.is_none()) {
        Verdict::Invalid
    } else if anomalies.iter().any(|found| found.anomaly.cause != Cause::StaleLeader) {
        Verdict::Loss
    } else if findings.doubts.is_empty() {
        Verdict::Valid
    } else {
        Verdict::Inconclusive
    };
    Ok(Judgement { verdict, anomalies, doubts: findings.doubts, needs_more_rounds: findings.needs_more_rounds })
}

impl Verdict {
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

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_uppercase())
    }
}
