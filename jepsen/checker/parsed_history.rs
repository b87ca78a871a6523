//! A history with the kinds of line that most checks need already parsed, and the queries that the checks share.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use crate::Node;
use crate::clients::retrier::Retry;
use crate::clients::threads::StuckClient;
use crate::clients::{Poll, ReadMode, Sent, TransactionEnd};
use crate::history::{History, HistoryEntry, Micros, OperationOutcome};
use crate::nemesis::{InjectedFault, RoundEnd};
use crate::observer::{CONTROLLER, LeaderChange};
use crate::run::{Placement, RunEnd};
use crate::setup::Setup;

/// The errors that a broker returns to a probe only after it has appended the record.
const ERRORS_AFTER_APPEND: [&str; 2] = ["RequestTimedOut", "NotEnoughReplicasAfterAppend"];

/// The input of every check.
pub struct ParsedHistory {
    pub history: History,
    pub setup: Setup,
    /// Whether the run got to its end. If it did not, no record can be declared missing.
    pub(crate) is_complete: bool,
    pub(crate) sends: Vec<HistoryEntry<Sent>>,
    pub(crate) retries: Vec<HistoryEntry<Retry>>,
    pub(crate) polls: Vec<HistoryEntry<Poll>>,
    /// In the order in which they began.
    pub(crate) faults: Vec<HistoryEntry<InjectedFault>>,
    pub(crate) rounds: Vec<HistoryEntry<RoundEnd>>,
    pub(crate) leader_changes: Vec<HistoryEntry<LeaderChange>>,
    pub(crate) stuck_clients: Vec<HistoryEntry<StuckClient>>,
    /// The replicas of each workload partition.
    pub(crate) placements: BTreeMap<String, Vec<Node>>,
    /// The index in `sends` of the send of each value.
    send_index_by_value: BTreeMap<u64, usize>,
    /// By transaction id. A transaction that is missing here has an unknown outcome.
    transaction_outcomes: BTreeMap<u64, OperationOutcome>,
}

impl ParsedHistory {
    pub fn new(history: History) -> Result<Self> {
        let setups = history.entries::<Setup>()?;
        let setup = Setup::clone(setups.first().context("it has no setup line, so it is not a history")?);
        ensure!(
            setup.chosen_workloads().count() == setup.workloads.len(),
            "its setup names an unknown workload among {:?}",
            setup.workloads
        );
        ensure!(matches!(setup.nodes, 3 | 5), "its setup has {} nodes instead of 3 or 5", setup.nodes);
        let sends = history.entries::<Sent>()?;
        let mut send_index_by_value = BTreeMap::new();
        let mut faults = history.entries::<InjectedFault>()?;
        for (index, sent) in sends.iter().enumerate() {
            let is_new_value = send_index_by_value.insert(sent.value, index).is_none();
            ensure!(is_new_value, "line {} sends {} again", sent.line.0, sent.value);
        }
        faults.sort_by_key(|injected| injected.began_us);
        let mut parsed = Self {
            is_complete: !history.entries::<RunEnd>()?.is_empty(),
            retries: history.entries()?,
            polls: history.entries()?,
            rounds: history.entries()?,
            leader_changes: history.entries()?,
            stuck_clients: history.entries()?,
            placements: history
                .entries::<Placement>()?
                .iter()
                .map(|placement| (placement.partition.clone(), placement.replicas.clone()))
                .collect(),
            transaction_outcomes: history
                .entries::<TransactionEnd>()?
                .iter()
                .map(|ended| (ended.id, ended.outcome))
                .collect(),
            history,
            setup,
            sends,
            faults,
            send_index_by_value,
        };
        // A transaction of unknown outcome has committed if a poll outside it has read one of its values.
        let writer = |(poll, _, value): (&HistoryEntry<Poll>, _, _)| {
            parsed.send_of(value)?.transaction.filter(|id| Some(*id) != poll.transaction)
        };
        let read_transactions: BTreeSet<u64> = parsed.polled().filter_map(writer).collect();
        parsed.transaction_outcomes.retain(|_, outcome| *outcome != OperationOutcome::Unknown);
        for id in read_transactions {
            parsed.transaction_outcomes.entry(id).or_insert(OperationOutcome::Ok);
        }
        Ok(parsed)
    }

    /// Every record that a consumer received, as its poll, offset and value.
    pub(crate) fn polled(&self) -> impl Iterator<Item = (&HistoryEntry<Poll>, i64, u64)> {
        self.polls.iter().flat_map(|poll| poll.records.iter().map(move |&(offset, value)| (poll, offset, value)))
    }

    /// Like [`Self::polled`], for only the consumers that read in the given mode.
    pub(crate) fn polled_by(&self, reading: ReadMode) -> impl Iterator<Item = (&HistoryEntry<Poll>, i64, u64)> {
        self.polled().filter(move |(poll, ..)| poll.reading == reading)
    }

    /// The sends that were acknowledged, whatever became of their transactions.
    pub(crate) fn acknowledged(&self) -> impl Iterator<Item = &HistoryEntry<Sent>> {
        self.sends.iter().filter(|sent| sent.outcome == OperationOutcome::Ok)
    }

    /// The send that wrote `value`. Values are unique, so there is at most one.
    pub(crate) fn send_of(&self, value: u64) -> Option<&HistoryEntry<Sent>> {
        self.send_index_by_value.get(&value).map(|index| &self.sends[*index])
    }

    /// A send's outcome, with that of its transaction taken into account.
    pub(crate) fn outcome(&self, sent: &Sent) -> OperationOutcome {
        let transaction_outcome = |id| self.transaction_outcomes.get(&id).copied().unwrap_or(OperationOutcome::Unknown);
        match (sent.outcome, sent.transaction.map_or(OperationOutcome::Ok, transaction_outcome)) {
            (OperationOutcome::Failed, _) | (_, OperationOutcome::Failed) => OperationOutcome::Failed,
            (OperationOutcome::Ok, OperationOutcome::Ok) => OperationOutcome::Ok,
            _ => OperationOutcome::Unknown,
        }
    }

    /// The faults that kept `node` in an isolated minority for the whole time from `began` to `ended`.
    pub(crate) fn isolations_during(
        &self,
        node: Node,
        began: Micros,
        ended: Micros,
    ) -> impl Iterator<Item = &HistoryEntry<InjectedFault>> {
        self.faults.iter().filter(move |injected| {
            injected.minority.contains(&node) && injected.began_us <= began && ended <= injected.ended_us
        })
    }

    /// The partitions that the nodes in `side` can serve without the other nodes.
    pub(crate) fn servable_by(&self, side: &[Node]) -> impl Iterator<Item = &String> {
        self.placements
            .iter()
            .filter(move |(partition, replicas)| self.setup.can_serve(side, partition, replicas))
            .map(|(partition, _)| partition)
    }

    /// When the cluster first settled after `time`.
    pub(crate) fn settled_after(&self, time: Micros) -> Option<Micros> {
        self.rounds.iter().find(|round| round.at > time && round.problem.is_none()).map(|round| round.at)
    }

    pub(crate) fn share_a_round(&self, one: &InjectedFault, other: &InjectedFault) -> bool {
        self.settled_after(one.began_us) == self.settled_after(other.began_us)
    }

    /// Counts the probe writes that a leader appended and that are missing from the final read, so were truncated.
    pub(crate) fn truncated_probes(&self) -> usize {
        let final_values: BTreeSet<_> = self.polled_by(ReadMode::Final).map(|(.., value)| value).collect();
        let appended = self
            .sends
            .iter()
            .filter(|sent| sent.error.as_deref().is_some_and(|error| ERRORS_AFTER_APPEND.contains(&error)));
        appended.filter(|sent| self.is_complete && !final_values.contains(&sent.value)).count()
    }

    /// Counts the retries that got the same offset as the original send.
    pub(crate) fn deduplicated_retries(&self) -> usize {
        let first_offset = |retry: &Retry| self.send_of(retry.value)?.offset;
        self.retries.iter().filter(|retry| first_offset(retry) == Some(retry.offset)).count()
    }

    /// Counts the changes of partition leader and the controller's new terms after the first fault began.
    pub(crate) fn elections(&self) -> usize {
        let first_fault_began = self.faults.first().map_or(Micros::MAX, |injected| injected.began_us);
        let mut leaders = BTreeMap::new();
        let mut elections = 0;
        for change in &self.leader_changes {
            let previous_leader = leaders.insert(&change.of, change.leader);
            let is_election = previous_leader != Some(change.leader) || change.of == CONTROLLER;
            if is_election && change.at > first_fault_began && change.leader.is_some() {
                elections += 1;
            }
        }
        elections
    }
}
