//! A history with the lines that most checks need, ready parsed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use crate::Node;
use crate::clients::retrier::Retry;
use crate::clients::{Poll, Reading, Sent, Transaction};
use crate::history::{Entry, History, Micros, Outcome};
use crate::nemesis::{Blow, Settled};
use crate::run::{End, Placement};
use crate::setup::Setup;
use crate::watch::{CONTROLLER, Leader};

/// Refusals of a probe that a broker gives only for a record that it has appended.
const AFTER_APPEND: [&str; 2] = ["RequestTimedOut", "NotEnoughReplicasAfterAppend"];

pub struct Case {
    pub history: History,
    pub setup: Setup,
    /// Whether the run got to its end. If not, nothing is known to be missing.
    pub(crate) is_whole: bool,
    pub(crate) sends: Vec<Entry<Sent>>,
    pub(crate) retries: Vec<Entry<Retry>>,
    pub(crate) polls: Vec<Entry<Poll>>,
    pub(crate) blows: Vec<Entry<Blow>>,
    pub(crate) rounds: Vec<Entry<Settled>>,
    pub(crate) leaders: Vec<Entry<Leader>>,
    pub(crate) placements: BTreeMap<String, Vec<Node>>,
    /// Places in `sends`, by value.
    senders: BTreeMap<u64, usize>,
    transactions: BTreeMap<u64, Outcome>,
}

impl Case {
    pub fn new(history: History) -> Result<Self> {
        let setup = Setup::clone(history.of::<Setup>()?.first().context("it has no setup line, so it is no history")?);
        ensure!(
            setup.chosen_workloads().count() == setup.workloads.len(),
            "not all of {:?} are workloads",
            setup.workloads
        );
        ensure!(matches!(setup.nodes, 3 | 5), "its setup has {} nodes, and not 3 or 5", setup.nodes);
        let (sends, mut senders, mut blows) = (history.of::<Sent>()?, BTreeMap::new(), history.of::<Blow>()?);
        for (place, sent) in sends.iter().enumerate() {
            ensure!(senders.insert(sent.value, place).is_none(), "line {} sends {} again", sent.line.0, sent.value);
        }
        blows.sort_by_key(|blow| blow.began_us);
        let mut case = Self {
            is_whole: !history.of::<End>()?.is_empty(),
            retries: history.of()?,
            polls: history.of()?,
            rounds: history.of()?,
            leaders: history.of()?,
            placements: history
                .of::<Placement>()?
                .iter()
                .map(|at| (at.partition.clone(), at.replicas.clone()))
                .collect(),
            transactions: history.of::<Transaction>()?.iter().map(|ended| (ended.id, ended.outcome)).collect(),
            history,
            setup,
            sends,
            blows,
            senders,
        };
        // A transaction of unknown outcome has committed if anyone else has read from it.
        let writer = |(poll, _, value): (&Entry<Poll>, _, _)| {
            case.sent(value)?.transaction.filter(|id| Some(*id) != poll.transaction)
        };
        let read: BTreeSet<u64> = case.polled().filter_map(writer).collect();
        case.transactions.retain(|_, outcome| *outcome != Outcome::Unknown);
        for id in read {
            case.transactions.entry(id).or_insert(Outcome::Ok);
        }
        Ok(case)
    }

    /// Every record that a consumer was shown: its poll, offset and value.
    pub(crate) fn polled(&self) -> impl Iterator<Item = (&Entry<Poll>, i64, u64)> {
        self.polls.iter().flat_map(|poll| poll.records.iter().map(move |&(offset, value)| (poll, offset, value)))
    }

    /// The same, for one way of reading.
    pub(crate) fn polled_by(&self, reading: Reading) -> impl Iterator<Item = (&Entry<Poll>, i64, u64)> {
        self.polled().filter(move |(poll, ..)| poll.reading == reading)
    }

    /// The sends that were acknowledged, whatever became of their transactions.
    pub(crate) fn acknowledged(&self) -> impl Iterator<Item = &Entry<Sent>> {
        self.sends.iter().filter(|sent| sent.outcome == Outcome::Ok)
    }

    pub(crate) fn sent(&self, value: u64) -> Option<&Entry<Sent>> {
        self.senders.get(&value).map(|place| &self.sends[*place])
    }

    /// A send's outcome, with that of its transaction taken into account.
    pub(crate) fn outcome(&self, sent: &Sent) -> Outcome {
        let of_transaction = |id| self.transactions.get(&id).copied().unwrap_or(Outcome::Unknown);
        match (sent.outcome, sent.transaction.map_or(Outcome::Ok, of_transaction)) {
            (Outcome::Failed, _) | (_, Outcome::Failed) => Outcome::Failed,
            (Outcome::Ok, Outcome::Ok) => Outcome::Ok,
            _ => Outcome::Unknown,
        }
    }

    /// The faults that had `node` in a minority for all of the given time.
    pub(crate) fn cuts_around(&self, node: Node, began: Micros, ended: Micros) -> impl Iterator<Item = &Entry<Blow>> {
        self.blows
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

    pub(crate) fn share_a_round(&self, one: &Blow, other: &Blow) -> bool {
        self.settled_after(one.began_us) == self.settled_after(other.began_us)
    }

    /// The probes that a leader appended, and that are gone at the end.
    pub(crate) fn truncations(&self) -> usize {
        let kept: BTreeSet<_> = self.polled_by(Reading::Final).map(|(.., value)| value).collect();
        let appended =
            self.sends.iter().filter(|sent| sent.error.as_deref().is_some_and(|error| AFTER_APPEND.contains(&error)));
        appended.filter(|sent| self.is_whole && !kept.contains(&sent.value)).count()
    }

    pub(crate) fn deduplicated_retries(&self) -> usize {
        let first_offset = |retry: &Retry| self.sent(retry.value)?.offset;
        self.retries.iter().filter(|retry| first_offset(retry) == Some(retry.offset)).count()
    }

    /// The changes of leader, and the controller's new terms, once the faults had begun.
    pub(crate) fn elections(&self) -> usize {
        let first_blow = self.blows.first().map_or(Micros::MAX, |blow| blow.began_us);
        let mut leaders = BTreeMap::new();
        let changes = self
            .leaders
            .iter()
            .filter(|new| leaders.insert(&new.of, new.leader) != Some(new.leader) || new.of == CONTROLLER);
        changes.filter(|change| change.at > first_blow && change.leader.is_some()).count()
    }
}
