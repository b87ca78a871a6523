//! Decides when a voter starts an election.
//!
//! openraft's own election timer is off, for two reasons. It would count time for which this node was paused as the
//! leader's silence, and it would wait for the lease of a leader that is known to be dead.

use std::time::Duration;

use floodmark_host::{Host, PauseAwareClock, watch};
use openraft::{Raft, ReadPolicy};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::log_store::RaftLogStore;
use crate::state_machine::MapStateMachine;
use crate::{QuorumStatus, Types, VoterId};

/// What the rest of the voter tells the [`Campaigner`] about the leader.
#[derive(Default)]
pub struct ElectionSignals {
    /// When this voter last heard from a leader, or gave a candidate its vote.
    last_contact: Mutex<Option<Instant>>,
    /// Notified when the leader's process is known to be dead.
    pub leader_died: Notify,
}

/// The task that replaces openraft's election timer.
pub struct Campaigner {
    pub host: Host,
    pub raft: Raft<Types, MapStateMachine>,
    pub log: RaftLogStore,
    pub status: watch::Receiver<QuorumStatus>,
    pub lease: Duration,
}

impl ElectionSignals {
    pub fn record_contact(&self) {
        *self.last_contact.lock() = Some(Instant::now());
    }

    pub fn last_contact(&self) -> Option<Instant> {
        *self.last_contact.lock()
    }
}

impl Campaigner {
    /// Alternates between campaigning and watching the leader. It begins with a campaign, since a cluster that is
    /// starting has no leader to wait for. Pre-vote keeps that campaign from disturbing a quorum that has one.
    pub async fn run(self, signals: &ElectionSignals) {
        loop {
            // The previous round may have been cancelled while it had heartbeats paused.
            self.raft.runtime_config().heartbeat(true);
            tokio::select! {
                biased;
                // A leader can be elected and die within one pause of a campaign, so its death restarts the campaign.
                () = signals.leader_died.notified() => {}
                () = self.campaign_until_contact(signals) => self.wait_until_leader_is_lost(signals).await,
            }
        }
    }

    /// Starts elections until this voter hears from a leader, votes for a candidate or becomes the leader.
    async fn campaign_until_contact(&self, signals: &ElectionSignals) {
        let contact_before = signals.last_contact();
        let mut pause = self.lease / 20;
        sleep(pause * self.rank()).await;
        while signals.last_contact() == contact_before && !self.is_leader() {
            // The vote that is being flushed may decide an election, and a new campaign would invalidate it.
            if !self.log.is_saving_vote() {
                // This fails only if openraft has stopped, which `publish_status` reports.
                let _ = self.raft.trigger().elect(true).await;
            }
            // The pauses grow, so that an election on slow links gets the time that it needs.
            pause = self.lease.min(2 * pause);
            sleep(pause + pause.mul_f64((self.host.random() % 100) as f64 / 200.0)).await;
        }
    }

    /// Returns when the leader is known to be dead, or has been silent for a little longer than one lease. The other
    /// voters would refuse to vote before their leases have expired.
    async fn wait_until_leader_is_lost(&self, signals: &ElectionSignals) {
        let mut clock = PauseAwareClock::new(self.lease / 2, Instant::now());
        let mut confirmed_at = Instant::now();
        while timeout_at(self.host.next_tick(self.lease / 12), signals.leader_died.notified()).await.is_err() {
            clock.tick(Instant::now());
            if self.is_leader() {
                signals.record_contact();
                self.pause_heartbeats_if_unconfirmed(&clock, &mut confirmed_at).await;
            } else {
                confirmed_at = Instant::now();
            }
            if signals.last_contact().is_none_or(|contact| clock.observed_time_since(contact) > self.lease * 4 / 3) {
                return;
            }
        }
    }

    /// Pauses this leader's heartbeats if no majority has confirmed it for two leases.
    ///
    /// A leader whose heartbeats arrive but whose responses are lost can commit nothing, yet it keeps the other voters
    /// from electing one that can. So it goes silent for long enough that they do.
    async fn pause_heartbeats_if_unconfirmed(&self, clock: &PauseAwareClock, confirmed_at: &mut Instant) {
        if self.raft.get_read_linearizer(ReadPolicy::LeaseRead).await.is_ok() {
            *confirmed_at = Instant::now();
        } else if clock.observed_time_since(*confirmed_at) > 2 * self.lease {
            self.raft.runtime_config().heartbeat(false);
            let me = Some(*self.raft.node_id());
            // Heartbeats resume whether or not another leader was elected in time.
            let _ = timeout(2 * self.lease, self.status.clone().wait_until(|status| status.leader != me)).await;
            self.raft.runtime_config().heartbeat(true);
            *confirmed_at = Instant::now();
        }
    }

    /// This voter's place in the order in which voters campaign, so that they do not split the vote. The last known
    /// leader is not counted.
    fn rank(&self) -> u32 {
        let status = self.status.borrow();
        let goes_first = |voter: &&VoterId| *voter < self.raft.node_id() && Some(**voter) != status.leader;
        status.voters.iter().filter(goes_first).count() as u32
    }

    fn is_leader(&self) -> bool {
        self.status.borrow().leader == Some(*self.raft.node_id())
    }
}
