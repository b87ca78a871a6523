//! Where a run has gone beyond what its settings promise. Each excuse covers only certain anomalies, and only for the
//! time in which it could have caused them, so that the rest of the run is still held to everything.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::{Anomaly, AnomalyCause, AnomalyInstance, ParsedHistory};
use crate::Node;
use crate::clients::Sent;
use crate::history::{HistoryEntry, HistoryEvent, Micros, seconds};
use crate::nemesis::InjectedFault;
use crate::setup::{Acks, System, join};
use crate::workloads::is_transactional;

/// With write caching, Floodmark syncs every five seconds, and the syncs get as long again. Kafka leaves it all to the kernel.
const FLOODMARK_MAX_UNFLUSHED_US: Micros = 10_000_000;
const UNCLEAN_ELECTION_REASON: &str = "an unclean election gives up what its winner lacks";
const ALWAYS: RangeInclusive<Micros> = 0..=Micros::MAX;

pub struct Exemptions<'a> {
    parsed: &'a ParsedHistory,
    all: Vec<Exemption>,
}

struct Exemption {
    reason: String,
    scope: ExemptionScope,
    /// Some line of a finding's evidence must be from this time.
    during: RangeInclusive<Micros>,
}

enum ExemptionScope {
    /// What follows from an acknowledgement being no commit. All that a consumer has seen must still stay.
    EarlyAcknowledgement,
    StaleResponses,
    Loss,
    /// A marker or a decision that is lost leaves a transaction open for good, or to share the fate of the next.
    Transactions,
    Everything,
}

impl<'a> Exemptions<'a> {
    pub fn new(case: &'a ParsedHistory) -> Self {
        let setup = &case.setup;
        let of_settings = [
            (
                setup.acks == Acks::Leader,
                ExemptionScope::EarlyAcknowledgement,
                "acks=1 is answered before a record is replicated",
            ),
            (setup.unclean, ExemptionScope::Loss, UNCLEAN_ELECTION_REASON),
            (setup.unclean, ExemptionScope::Transactions, UNCLEAN_ELECTION_REASON),
            (
                setup.system == System::Kafka,
                ExemptionScope::StaleResponses,
                "Kafka lets a deposed leader answer until it learns better",
            ),
        ];
        let of_settings = of_settings.into_iter().filter(|(applies, ..)| *applies);
        let mut all = Vec::from_iter(of_settings.map(|(_, scope, why)| Exemption {
            reason: why.to_owned(),
            scope,
            during: ALWAYS,
        }));
        let harmful = Vec::from_iter(
            case.faults
                .iter()
                .filter(|blow| blow.fault.loses_data(setup) && (blow.hits > 0 || blow.fault.cuts_power())),
        );
        let rounds = harmful.chunk_by(|one, other| case.share_a_round(one, other));
        all.extend(rounds.flat_map(|round| exemptions_for_round(case, round)));
        Self { parsed: case, all }
    }

    pub fn reason_for(&self, anomaly: &Anomaly, finding: &AnomalyInstance) -> Option<&str> {
        let history = &self.parsed.history;
        let rests_on_send = || finding.lines.first().is_some_and(|line| history.kind(*line) == Sent::KIND);
        let covers = |scope: &ExemptionScope| match scope {
            ExemptionScope::EarlyAcknowledgement => {
                let is_premature =
                    anomaly.cause == AnomalyCause::Loss || anomaly.name == super::MINORITY_ACKNOWLEDGEMENT.name;
                anomaly.cause == AnomalyCause::Retry || is_premature && rests_on_send()
            }
            ExemptionScope::StaleResponses => anomaly.cause == AnomalyCause::StaleLeader,
            ExemptionScope::Loss => anomaly.cause != AnomalyCause::Bug,
            ExemptionScope::Transactions => {
                finding.lines.iter().filter_map(|line| history.partition(*line)).any(is_transactional)
            }
            ExemptionScope::Everything => true,
        };
        let is_timely = |Exemption { during, .. }: &&Exemption| {
            let mut spans = finding.lines.iter().map(|line| history.span(*line));
            spans.any(|span| span.start() <= during.end() && during.start() <= span.end())
        };
        self.all.iter().filter(is_timely).find(|excuse| covers(&excuse.scope)).map(|excuse| excuse.reason.as_str())
    }
}

/// A committed record survives as long as fewer nodes than the minimum ISR lose data before all have caught up again.
fn exemptions_for_round(case: &ParsedHistory, round: &[&HistoryEntry<InjectedFault>]) -> Vec<Exemption> {
    let (setup, began) = (&case.setup, round[0].began_us);
    let nodes = |is_meant: fn(&InjectedFault) -> bool| -> BTreeSet<Node> {
        round.iter().filter(|blow| is_meant(blow)).flat_map(|blow| blow.nodes.iter().copied()).collect()
    };
    let (harmed, lost_synced_data) = (nodes(|_| true), nodes(|blow| !blow.fault.cuts_power()));
    let (faults, when) = (join(round.iter().map(|blow| blow.fault), " and "), seconds(began));
    let why = format!(
        "{faults} at {when:.1} s cost {} nodes data, with min.insync.replicas={}",
        harmed.len(),
        setup.min_isr()
    );
    let excuse = |why: &str, scope, during| Exemption { reason: why.to_owned(), scope, during };
    let for_good = |why: &str| {
        vec![excuse(why, ExemptionScope::Loss, ALWAYS), excuse(why, ExemptionScope::Everything, began..=Micros::MAX)]
    };
    if round.iter().any(|blow| !blow.fault.cuts_power() && blow.fault.exceeds_promise(setup)) {
        for_good("Kafka does not repair a damaged replica")
    } else if lost_synced_data.len() >= setup.min_isr() {
        for_good(&why)
    } else if harmed.len() >= setup.min_isr() {
        let from = if setup.system == System::Floodmark { began.saturating_sub(FLOODMARK_MAX_UNFLUSHED_US) } else { 0 };
        let until = case.settled_after(began).unwrap_or(Micros::MAX);
        vec![
            excuse(&why, ExemptionScope::Loss, from..=until),
            excuse(&why, ExemptionScope::Transactions, from..=Micros::MAX),
        ]
    } else {
        Vec::new()
    }
}
