//! Exemptions: the anomalies that a broker is not blamed for, because the run's settings or faults went beyond its
//! guarantees. Each exemption covers only certain anomalies, and only the time in which its cause could have produced
//! them, so the rest of the run is still held to every guarantee.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::{Anomaly, AnomalyCause, AnomalyInstance, ParsedHistory};
use crate::Node;
use crate::clients::Sent;
use crate::history::{HistoryEntry, HistoryEvent, Micros, seconds};
use crate::nemesis::InjectedFault;
use crate::setup::{Acks, System, join};
use crate::workloads::holds_transactions;

/// The age of the oldest write that may be unflushed with write caching. Floodmark flushes every five seconds, and the
/// flush is allowed another five. Kafka leaves flushing to the kernel, so it has no such limit.
const FLOODMARK_MAX_UNFLUSHED_US: Micros = 10_000_000;
const UNCLEAN_ELECTION_REASON: &str = "an unclean election discards the records that the new leader lacks";
const ALWAYS: RangeInclusive<Micros> = 0..=Micros::MAX;

/// All the exemptions that apply to one run.
pub struct Exemptions<'a> {
    parsed: &'a ParsedHistory,
    all: Vec<Exemption>,
}

struct Exemption {
    reason: String,
    scope: ExemptionScope,
    /// The exemption applies only if a line of the anomaly's evidence overlaps this time.
    during: RangeInclusive<Micros>,
}

/// Which anomalies an exemption covers.
enum ExemptionScope {
    /// The anomalies that follow from acknowledging a record before it is committed. A record that a consumer has seen
    /// must still not be lost.
    EarlyAcknowledgement,
    /// Responses from a deposed leader.
    StaleResponses,
    /// Every anomaly that a loss of committed records can cause.
    Loss,
    /// Every anomaly in a partition that holds transactions. Losing a marker or the coordinator's decision leaves a
    /// transaction open for ever, or commits or aborts it together with the next.
    Transactions,
    Everything,
}

impl<'a> Exemptions<'a> {
    pub fn new(parsed: &'a ParsedHistory) -> Self {
        let setup = &parsed.setup;
        let from_settings = [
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
                "Kafka lets a deposed leader answer until it learns of the election",
            ),
        ];
        let mut all = Vec::new();
        for (applies, scope, reason) in from_settings {
            if applies {
                all.push(Exemption { reason: reason.to_owned(), scope, during: ALWAYS });
            }
        }
        let may_have_lost_data = |injected: &&HistoryEntry<InjectedFault>| {
            injected.fault.loses_data(setup) && (injected.hits > 0 || injected.fault.cuts_power())
        };
        let lossy_faults = Vec::from_iter(parsed.faults.iter().filter(may_have_lost_data));
        for round in lossy_faults.chunk_by(|one, other| parsed.share_a_round(one, other)) {
            all.extend(exemptions_for_round(parsed, round));
        }
        Self { parsed, all }
    }

    /// Returns the reason of the first exemption that covers this instance of `anomaly`, if any does.
    pub fn reason_for(&self, anomaly: &Anomaly, instance: &AnomalyInstance) -> Option<&str> {
        let history = &self.parsed.history;
        let rests_on_send = || instance.lines.first().is_some_and(|line| history.kind(*line) == Sent::KIND);
        let covers = |scope: &ExemptionScope| match scope {
            ExemptionScope::EarlyAcknowledgement => {
                let is_premature =
                    anomaly.cause == AnomalyCause::Loss || anomaly.name == super::MINORITY_ACKNOWLEDGEMENT.name;
                anomaly.cause == AnomalyCause::Retry || (is_premature && rests_on_send())
            }
            ExemptionScope::StaleResponses => anomaly.cause == AnomalyCause::StaleLeader,
            ExemptionScope::Loss => anomaly.cause != AnomalyCause::Bug,
            ExemptionScope::Transactions => {
                instance.lines.iter().filter_map(|line| history.partition(*line)).any(holds_transactions)
            }
            ExemptionScope::Everything => true,
        };
        let overlaps_evidence = |Exemption { during, .. }: &&Exemption| {
            let mut spans = instance.lines.iter().map(|line| history.span(*line));
            spans.any(|span| span.start() <= during.end() && during.start() <= span.end())
        };
        self.all
            .iter()
            .filter(overlaps_evidence)
            .find(|exemption| covers(&exemption.scope))
            .map(|exemption| exemption.reason.as_str())
    }
}

/// Returns the exemptions that follow from the data-losing faults of one round. A committed record must survive as long
/// as fewer nodes than the minimum ISR lose data before all have caught up again.
fn exemptions_for_round(parsed: &ParsedHistory, round: &[&HistoryEntry<InjectedFault>]) -> Vec<Exemption> {
    let setup = &parsed.setup;
    let began = round[0].began_us;
    let nodes_hit_by = |matches: fn(&InjectedFault) -> bool| -> BTreeSet<Node> {
        round.iter().filter(|injected| matches(injected)).flat_map(|injected| injected.nodes.iter().copied()).collect()
    };
    let lost_any_data = nodes_hit_by(|_| true);
    let lost_flushed_data = nodes_hit_by(|injected| !injected.fault.cuts_power());
    let faults = join(round.iter().map(|injected| injected.fault), " and ");
    let when = seconds(began);
    let reason = format!(
        "{faults} at {when:.1} s lost data on {} nodes, with min.insync.replicas={}",
        lost_any_data.len(),
        setup.min_isr()
    );
    let exemption = |reason: &str, scope, during| Exemption { reason: reason.to_owned(), scope, during };
    let permanent = |reason: &str| {
        vec![
            exemption(reason, ExemptionScope::Loss, ALWAYS),
            exemption(reason, ExemptionScope::Everything, began..=Micros::MAX),
        ]
    };
    if round.iter().any(|injected| !injected.fault.cuts_power() && injected.fault.exceeds_promise(setup)) {
        permanent("Kafka does not repair a damaged replica")
    } else if lost_flushed_data.len() >= setup.min_isr() {
        permanent(&reason)
    } else if lost_any_data.len() >= setup.min_isr() {
        // Too few nodes lost flushed data, so only the records that were unflushed at the power loss may be gone.
        let from = if setup.system == System::Floodmark { began.saturating_sub(FLOODMARK_MAX_UNFLUSHED_US) } else { 0 };
        let until = parsed.settled_after(began).unwrap_or(Micros::MAX);
        vec![
            exemption(&reason, ExemptionScope::Loss, from..=until),
            exemption(&reason, ExemptionScope::Transactions, from..=Micros::MAX),
        ]
    } else {
        Vec::new()
    }
}
