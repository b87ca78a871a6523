//! When a voter campaigns.
//!
//! openraft's own timer is off. It would count the time for which this node was paused against the leader, and it
//! would sit out the lease of a leader that is known to be dead.

use std::time::Duration;

use floodmark_host::{Host, PauseAwareClock, watch};
use openraft::{Raft, ReadPolicy};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::log_store::RaftLogStore;
use crate::state_machine::MapStateMachine;
use crate::{QuorumStatus, Types, VoterId};

/// The reasons to campaign, or not to.
#[derive(Default)]
pub struct ElectionSignals {
    /// When this voter last heard from a leader, or gave a candidate its vote.
    last_contact: Mutex<Option<Instant>>,
    pub leader_died: Notify,
}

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
    /// Begins with a campaign, since a cluster that is starting has no leader to wait for. Pre-vote keeps a campaign
    /// from disturbing a quorum that has one.
    pub async fn run(self, vigil: &ElectionSignals) {
        loop {
            // The last round may have been cut short while it had them off.
            self.raft.runtime_config().heartbeat(true);
            tokio::select! {
                biased;
                // A leader may come and go during one pause of a campaign.
                () = vigil.leader_died.notified() => {}
                () = self.campaign_until_contact(vigil) => self.wait_until_leader_is_lost(vigil).await,
            }
        }
    }

    async fn campaign_until_contact(&self, vigil: &ElectionSignals) {
        let (before, mut pause) = (vigil.last_contact(), self.lease / 20);
        sleep(pause * self.rank()).await;
        while vigil.last_contact() == before && !self.is_leader() {
            // The vote that is being synced may decide an election, which a new campaign would void.
            if !self.log.is_saving_vote() {
                let _ = self.raft.trigger().elect(true).await;
            }
            // The pauses grow, so that an election on slow links gets the time that it needs.
            pause = self.lease.min(2 * pause);
            sleep(pause + pause.mul_f64((self.host.random() % 100) as f64 / 200.0)).await;
        }
    }

    /// The other voters refuse to vote until their leases have run out, so this waits a little longer than one.
    async fn wait_until_leader_is_lost(&self, vigil: &ElectionSignals) {
        let (mut attention, mut confirmed) = (PauseAwareClock::new(self.lease / 2, Instant::now()), Instant::now());
        while timeout_at(self.host.next_tick(self.lease / 12), vigil.leader_died.notified()).await.is_err() {
            attention.tick(Instant::now());
            if self.is_leader() {
                vigil.record_contact();
                self.pause_heartbeats_if_unconfirmed(&attention, &mut confirmed).await;
            } else {
                confirmed = Instant::now();
            }
            if vigil.last_contact().is_none_or(|contact| attention.observed_time_since(contact) > self.lease * 4 / 3) {
                return;
            }
        }
    }

    /// A leader whose heartbeats arrive and are never answered can decide nothing, and would keep the others from
    /// electing one that can. So it falls silent for long enough that they do.
    async fn pause_heartbeats_if_unconfirmed(&self, attention: &PauseAwareClock, confirmed: &mut Instant) {
        if self.raft.get_read_linearizer(ReadPolicy::LeaseRead).await.is_ok() {
            *confirmed = Instant::now();
        } else if attention.observed_time_since(*confirmed) > 2 * self.lease {
            self.raft.runtime_config().heartbeat(false);
            let me = Some(*self.raft.node_id());
            let _ = timeout(2 * self.lease, self.status.clone().wait_until(|status| status.leader != me)).await;
            self.raft.runtime_config().heartbeat(true);
            *confirmed = Instant::now();
        }
    }

    /// Voters take turns, so that they do not split the vote.
    fn rank(&self) -> u32 {
        let status = self.status.borrow();
        let goes_first = |voter: &&VoterId| *voter < self.raft.node_id() && Some(**voter) != status.leader;
        status.voters.iter().filter(goes_first).count() as u32
    }

    fn is_leader(&self) -> bool {
        self.status.borrow().leader == Some(*self.raft.node_id())
    }
}
