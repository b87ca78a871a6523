//! A history with the lines that most checks need, ready parsed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use crate::Node;
use crate::clients::retrier::Retry;
use crate::clients::{Poll, ReadMode, Sent, TransactionEnd};
use crate::history::{History, HistoryEntry, Micros, OperationOutcome};
use crate::nemesis::{InjectedFault, RoundEnd};
use crate::observer::{CONTROLLER, LeaderChange};
use crate::run::{Placement, RunEnd};
use crate::setup::Setup;

/// Refusals of a probe that a broker gives only for a record that it has appended.
const ERRORS_AFTER_APPEND: [&str; 2] = ["RequestTimedOut", "NotEnoughReplicasAfterAppend"];

pub struct ParsedHistory {
    pub history: History,
    pub setup: Setup,
    /// Whether the run got to its end. If not, nothing is known to be missing.
    pub(crate) is_complete: bool,
    pub(crate) sends: Vec<HistoryEntry<Sent>>,
    pub(crate) retries: Vec<HistoryEntry<Retry>>,
    pub(crate) polls: Vec<HistoryEntry<Poll>>,
    pub(crate) faults: Vec<HistoryEntry<InjectedFault>>,
    pub(crate) rounds: Vec<HistoryEntry<RoundEnd>>,
    pub(crate) leader_changes: Vec<HistoryEntry<LeaderChange>>,
    pub(crate) placements: BTreeMap<String, Vec<Node>>,
    /// Places in `sends`, by value.
    send_index_by_value: BTreeMap<u64, usize>,
    transaction_outcomes: BTreeMap<u64, OperationOutcome>,
}

impl ParsedHistory {
    pub fn new(history: History) -> Result<Self> {
        let setup =
            Setup::clone(history.entries::<Setup>()?.first().context("it has no setup line, so it is no history")?);
        ensure!(
            setup.chosen_workloads().count() == setup.workloads.len(),
            "not all of {:?} are workloads",
            setup.workloads
        );
        ensure!(matches!(setup.nodes, 3 | 5), "its setup has {} nodes, and not 3 or 5", setup.nodes);
        let (sends, mut senders, mut blows) =
            (history.entries::<Sent>()?, BTreeMap::new(), history.entries::<InjectedFault>()?);
        for (place, sent) in sends.iter().enumerate() {
            ensure!(senders.insert(sent.value, place).is_none(), "line {} sends {} again", sent.line.0, sent.value);
        }
        blows.sort_by_key(|blow| blow.began_us);
        let mut case = Self {
            is_complete: !history.entries::<RunEnd>()?.is_empty(),
            retries: history.entries()?,
            polls: history.entries()?,
            rounds: history.entries()?,
            leader_changes: history.entries()?,
            placements: history
                .entries::<Placement>()?
                .iter()
                .map(|at| (at.partition.clone(), at.replicas.clone()))
                .collect(),
            transaction_outcomes: history
                .entries::<TransactionEnd>()?
                .iter()
                .map(|ended| (ended.id, ended.outcome))
                .collect(),
            history,
            setup,
            sends,
            faults: blows,
            send_index_by_value: senders,
        };
        // A transaction of unknown outcome has committed if anyone else has read from it.
        let writer = |(poll, _, value): (&HistoryEntry<Poll>, _, _)| {
            case.send_of(value)?.transaction.filter(|id| Some(*id) != poll.transaction)
        };
        let read: BTreeSet<u64> = case.polled().filter_map(writer).collect();
        case.transaction_outcomes.retain(|_, outcome| *outcome != OperationOutcome::Unknown);
        for id in read {
            case.transaction_outcomes.entry(id).or_insert(OperationOutcome::Ok);
        }
        Ok(case)
    }

    /// Every record that a consumer was shown: its poll, offset and value.
    pub(crate) fn polled(&self) -> impl Iterator<Item = (&HistoryEntry<Poll>, i64, u64)> {
        self.polls.iter().flat_map(|poll| poll.records.iter().map(move |&(offset, value)| (poll, offset, value)))
    }

    /// The same, for one way of reading.
    pub(crate) fn polled_by(&self, reading: ReadMode) -> impl Iterator<Item = (&HistoryEntry<Poll>, i64, u64)> {
        self.polled().filter(move |(poll, ..)| poll.reading == reading)
    }

    /// The sends that were acknowledged, whatever became of their transactions.
    pub(crate) fn acknowledged(&self) -> impl Iterator<Item = &HistoryEntry<Sent>> {
        self.sends.iter().filter(|sent| sent.outcome == OperationOutcome::Ok)
    }

    pub(crate) fn send_of(&self, value: u64) -> Option<&HistoryEntry<Sent>> {
        self.send_index_by_value.get(&value).map(|place| &self.sends[*place])
    }

    /// A send's outcome, with that of its transaction taken into account.
    pub(crate) fn outcome(&self, sent: &Sent) -> OperationOutcome {
        let of_transaction = |id| self.transaction_outcomes.get(&id).copied().unwrap_or(OperationOutcome::Unknown);
        match (sent.outcome, sent.transaction.map_or(OperationOutcome::Ok, of_transaction)) {
            (OperationOutcome::Failed, _) | (_, OperationOutcome::Failed) => OperationOutcome::Failed,
            (OperationOutcome::Ok, OperationOutcome::Ok) => OperationOutcome::Ok,
            _ => OperationOutcome::Unknown,
        }
    }

    /// The faults that had `node` in a minority for all of the given time.
    pub(crate) fn isolations_during(
        &self,
        node: Node,
        began: Micros,
        ended: Micros,
    ) -> impl Iterator<Item = &HistoryEntry<InjectedFault>> {
        self.faults
            .iter()
            .filter(move |blow| blow.minority.contains(&node) && blow.began_us <= began && ended <= blow.ended_us)
    }

    /// The partitions that `side` has enough replicas of.
    pub(crate) fn servable_by(&self, side: &[Node]) -> impl Iterator<Item = &String> {
        self.placements
            .iter()
            .filter(move |(partition, replicas)| self.setup.can_serve(side, partition, replicas))
            .map(|(partition, _)| partition)
    }

    /// When the cluster was first whole again after `time`.
    pub(crate) fn settled_after(&self, time: Micros) -> Option<Micros> {
        self.rounds.iter().find(|round| round.at > time && round.complaint.is_none()).map(|round| round.at)
    }

    pub(crate) fn share_a_round(&self, one: &InjectedFault, other: &InjectedFault) -> bool {
        self.settled_after(one.began_us) == self.settled_after(other.began_us)
    }

    /// The probes that a leader appended, and that are gone at the end.
    pub(crate) fn truncated_probes(&self) -> usize {
        let kept: BTreeSet<_> = self.polled_by(ReadMode::Final).map(|(.., value)| value).collect();
        let appended = self
            .sends
            .iter()
            .filter(|sent| sent.error.as_deref().is_some_and(|error| ERRORS_AFTER_APPEND.contains(&error)));
        appended.filter(|sent| self.is_complete && !kept.contains(&sent.value)).count()
    }

    pub(crate) fn deduplicated_retries(&self) -> usize {
        let first_offset = |retry: &Retry| self.send_of(retry.value)?.offset;
        self.retries.iter().filter(|retry| first_offset(retry) == Some(retry.offset)).count()
    }

    /// The changes of leader, and the controller's new terms, once the faults had begun.
    pub(crate) fn elections(&self) -> usize {
        let first_blow = self.faults.first().map_or(Micros::MAX, |blow| blow.began_us);
        let mut leaders = BTreeMap::new();
        let changes = self
            .leader_changes
            .iter()
            .filter(|new| leaders.insert(&new.of, new.leader) != Some(new.leader) || new.of == CONTROLLER);
        changes.filter(|change| change.at > first_blow && change.leader.is_some()).count()
    }
}
