//! A leader's arithmetic for one epoch: where the followers are, how far the high watermark may go, and who should
//! join or leave the ISR. It has no clock and does no I/O.

use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::Partition;
use floodmark_metadata::decide::{BrokerLife, IsrProposal};
use floodmark_wire::{NodeId, Offset};
use tokio::time::Instant;

#[derive(Debug)]
pub struct Leadership {
    /// As the controller last committed it.
    pub partition: Arc<Partition>,
    /// The end of the log when this epoch began.
    pub epoch_start: Offset,
    followers: Vec<Follower>,
    /// Stays, answered or not, until a higher partition epoch shows that it can no longer be accepted.
    proposal: Option<IsrProposal>,
}

#[derive(Debug)]
struct Follower {
    id: NodeId,
    /// The end of its log, and the life that reported it. `None` until it has fetched in this epoch.
    position: Option<(Offset, BrokerLife)>,
    /// The last moment at which it is known to have held all that the leader did.
    caught_up_at: Instant,
    /// The end of the leader's log at its last fetch, and when that was.
    last_fetch: (Offset, Instant),
}

impl Leadership {
    pub fn new(partition: Arc<Partition>, log_end: Offset, now: Instant) -> Self {
        let follower = |&id| Follower { id, position: None, caught_up_at: now, last_fetch: (log_end, now) };
        let followers = partition.replicas.iter().filter(|&&id| Some(id) != partition.leader).map(follower).collect();
        Self { partition, epoch_start: log_end, followers, proposal: None }
    }

    /// Takes a newer record of the same leader epoch.
    pub fn update(&mut self, partition: Arc<Partition>) {
        self.proposal.take_if(|proposal| proposal.partition_epoch < partition.partition_epoch);
        self.partition = partition;
    }

    /// Called before the log grows past `log_end`. A follower that is waiting there starts to lag only now.
    pub fn before_append(&mut self, log_end: Offset, now: Instant) {
        for follower in self.followers.iter_mut().filter(|follower| follower.end() == Some(log_end)) {
            follower.caught_up_at = now;
        }
    }

    /// Takes note that a follower's log matches the leader's up to `offset`. Returns false for one that is no
    /// replica, or is an earlier life of one.
    pub fn record_fetch(&mut self, broker: BrokerLife, offset: Offset, log_end: Offset, now: Instant) -> bool {
        let is_current = |follower: &&mut Follower| {
            follower.id == broker.id && follower.position.is_none_or(|(_, known)| known.epoch <= broker.epoch)
        };
        let Some(follower) = self.followers.iter_mut().find(is_current) else { return false };
        // Under steady load a follower is never at the very end, but it keeps reaching where the end just was.
        let (end_then, then) = std::mem::replace(&mut follower.last_fetch, (log_end, now));
        if offset >= log_end {
            follower.caught_up_at = now;
        } else if offset >= end_then {
            follower.caught_up_at = follower.caught_up_at.max(then);
        }
        // Within one life and epoch a log only grows, so anything less is an old connection's late word.
        let known = follower.position.filter(|&(_, known)| known == broker).map_or(offset, |(end, _)| end);
        follower.position = Some((offset.max(known), broker));
        true
    }

    /// The lowest log end among the replicas that could be elected, or `None` if the high watermark may not move.
    ///
    /// A replica counts from the moment that it is proposed until its removal is committed, since the controller may
    /// elect it at any time in between (KIP-497). Under the minimum nothing commits, which is what keeps the replicas
    /// that have left the ISR eligible (KIP-966).
    pub fn high_watermark(&self, log_end: Offset) -> Option<Offset> {
        let is_proposed = |id| self.proposal.iter().flat_map(|proposal| &proposal.add).any(|broker| broker.id == id);
        let mut electable =
            self.followers.iter().filter(|follower| self.is_in_sync(follower) || is_proposed(follower.id));
        let lowest = electable.try_fold(log_end, |lowest, follower| Some(lowest.min(follower.end()?)));
        lowest.filter(|_| !self.partition.is_under_min_isr())
    }

    /// Proposes the followers outside the ISR that `may_join` and have reached `offset`, which is at least the high
    /// watermark. They must have reached the epoch's start too: a new leader's high watermark may lag what was
    /// committed.
    pub fn propose_additions(&mut self, offset: Offset, now: Instant, may_join: impl Fn(BrokerLife) -> bool) -> bool {
        let outsiders = self.followers.iter().filter(|follower| !self.is_in_sync(follower));
        let ready =
            outsiders.filter_map(|follower| follower.position).filter(|&(end, _)| end >= offset.max(self.epoch_start));
        let add: Vec<_> = ready.map(|(_, broker)| broker).filter(|&broker| may_join(broker)).collect();
        for follower in self.followers.iter_mut().filter(|follower| add.iter().any(|broker| broker.id == follower.id)) {
            follower.caught_up_at = now;
        }
        self.propose(add, Vec::new())
    }

    pub fn propose_removals(&mut self, log_end: Offset, max_lag: Duration, now: Instant) -> bool {
        let late = self.behind(log_end).filter(|follower| now - follower.caught_up_at > max_lag);
        self.propose(Vec::new(), late.map(|follower| follower.id).collect())
    }

    pub fn proposal(&self) -> Option<&IsrProposal> {
        self.proposal.as_ref()
    }

    /// Whether time alone could call for a change.
    pub fn is_settled(&self, log_end: Offset) -> bool {
        self.proposal.is_none() && self.behind(log_end).next().is_none()
    }

    fn propose(&mut self, add: Vec<BrokerLife>, remove: Vec<NodeId>) -> bool {
        let is_new = self.proposal.is_none() && !(add.is_empty() && remove.is_empty());
        if is_new {
            let Partition { leader_epoch, partition_epoch, .. } = *self.partition;
            self.proposal = Some(IsrProposal { leader_epoch, partition_epoch, add, remove });
        }
        is_new
    }

    fn behind(&self, log_end: Offset) -> impl Iterator<Item = &Follower> {
        self.followers.iter().filter(move |follower| self.is_in_sync(follower) && follower.end() != Some(log_end))
    }

    fn is_in_sync(&self, follower: &Follower) -> bool {
        self.partition.in_sync_replicas.contains(&follower.id)
    }
}

impl Follower {
    fn end(&self) -> Option<Offset> {
        self.position.map(|(end, _)| end)
    }
}

#[cfg(test)]
mod tests {
    use floodmark_wire::{BrokerEpoch, LeaderEpoch, PartitionEpoch};

    use super::*;

    const END: Offset = Offset(10);
    const MAX_LAG: Duration = Duration::from_secs(30);

    fn life(id: i32) -> BrokerLife {
        BrokerLife { id: NodeId(id), epoch: BrokerEpoch(5) }
    }

    /// Broker 1 leads 1, 2 and 3, with a min ISR of 2.
    fn record(partition_epoch: i32, in_sync: &[i32]) -> Arc<Partition> {
        Arc::new(Partition {
            replicas: [1, 2, 3].map(NodeId).into(),
            leader: Some(NodeId(1)),
            leader_epoch: LeaderEpoch(0),
            partition_epoch: PartitionEpoch(partition_epoch),
            in_sync_replicas: in_sync.iter().copied().map(NodeId).collect(),
            eligible_replicas: Vec::new(),
            last_known_replicas: Vec::new(),
            min_isr: 2,
            lossy_epoch: None,
        })
    }

    fn leading(in_sync: &[i32], ends: [i64; 2], now: Instant) -> Leadership {
        let mut leadership = Leadership::new(record(0, in_sync), Offset(0), now);
        for (id, end) in (2..).zip(ends) {
            leadership.record_fetch(life(id), Offset(end), END, now);
        }
        leadership
    }

    #[test]
    fn a_replica_counts_from_its_proposal_until_its_removal_commits() {
        let now = Instant::now();
        let mut leadership = leading(&[1, 2], [10, 4], now);
        assert_eq!(leadership.high_watermark(END), Some(END));
        assert!(leadership.propose_additions(Offset(4), now, |_| true));
        assert_eq!(leadership.high_watermark(END), Some(Offset(4)));

        leadership.update(record(1, &[1, 2, 3]));
        assert!(leadership.propose_removals(END, MAX_LAG, now + 2 * MAX_LAG));
        leadership.update(record(1, &[1, 2, 3]));
        assert_eq!(leadership.high_watermark(END), Some(Offset(4)));
        leadership.update(record(2, &[1, 2]));
        assert_eq!(leadership.high_watermark(END), Some(END));
    }

    #[test]
    fn the_high_watermark_stands_still_under_the_minimum_whatever_is_proposed() {
        let now = Instant::now();
        let mut leadership = leading(&[1], [10, 10], now);
        assert!(leadership.propose_additions(END, now, |_| true));
        assert_eq!(leadership.high_watermark(END), None);
    }

    #[test]
    fn a_follower_joins_only_from_the_start_of_the_epoch() {
        let now = Instant::now();
        let mut leadership = Leadership::new(record(0, &[1, 2]), END, now);
        leadership.record_fetch(life(3), Offset(5), END, now);
        assert!(!leadership.propose_additions(Offset(5), now, |_| true));
        leadership.record_fetch(life(3), END, END, now);
        assert!(leadership.propose_additions(Offset(5), now, |_| true));
    }

    #[test]
    fn an_earlier_life_or_an_old_connection_changes_nothing() {
        let now = Instant::now();
        let mut leadership = leading(&[1, 2, 3], [10, 3], now);
        assert!(!leadership.record_fetch(BrokerLife { epoch: BrokerEpoch(4), ..life(3) }, END, END, now));
        leadership.record_fetch(life(3), Offset(1), END, now);
        assert_eq!(leadership.high_watermark(END), Some(Offset(3)));
    }

    #[test]
    fn lag_is_counted_from_when_data_began_to_wait() {
        let start = Instant::now();
        let mut leadership = leading(&[1, 2, 3], [10, 10], start);
        let append = start + 100 * MAX_LAG;
        assert!(leadership.is_settled(END));
        leadership.before_append(END, append);
        leadership.record_fetch(life(2), END + 1, END + 1, append);
        assert!(!leadership.propose_removals(END + 1, MAX_LAG, append + MAX_LAG));
        assert!(leadership.propose_removals(END + 1, MAX_LAG, append + 2 * MAX_LAG));
        assert_eq!(leadership.proposal().unwrap().remove, [NodeId(3)]);
    }
}
