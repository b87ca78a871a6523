//! A voter's end of the heartbeats: it hears every node, and tells them what it makes of each other.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Bug, watch};
use floodmark_metadata::decide::{BrokerIdAndEpoch, SetBrokerState};
use floodmark_metadata::{BrokerRegistration, BrokerState};
use floodmark_peer::{PeerConnection, PeerError, message_frame};
use floodmark_raft::{Quorum, QuorumStatus, VoterId};
use floodmark_wire::{IncarnationId, NodeId, native};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::ControlPlane;
use crate::liveness::{LivenessStatus, LivenessTracker, ProcessPresence};
use crate::protocol::{HeartbeatHello, NodeHeartbeat, VoterView, agreed_heartbeat_interval};
use crate::timeline::TimelineEvent;

/// A proxy accepts for a dead process and then closes, so this many failed handshakes count as a refusal.
const MAX_FAILED_HANDSHAKES: usize = 3;

pub struct FailureDetector {
    control: ControlPlane,
    quorum: Arc<Quorum>,
    liveness: Mutex<LivenessTracker>,
    /// The processes that keep the view's `applied_by_all` where it is.
    slowest_appliers: Mutex<BTreeSet<IncarnationId>>,
    pub view: watch::Sender<VoterView>,
    /// What the active controller should do about the brokers that this voter has lost.
    pub fencing_proposals: watch::Sender<Vec<SetBrokerState>>,
}

impl FailureDetector {
    pub fn new(control: &ControlPlane, quorum: Arc<Quorum>) -> Self {
        Self {
            liveness: Mutex::new(LivenessTracker::new(control.config.timeouts, Instant::now())),
            slowest_appliers: Mutex::default(),
            view: watch::Sender::new(VoterView {
                voter: NodeId(quorum.voter().node),
                heartbeat_interval: control.config.timeouts.heartbeat_interval,
                ..VoterView::default()
            }),
            fencing_proposals: watch::Sender::new(Vec::new()),
            control: control.clone(),
            quorum,
        }
    }

    pub async fn run(&self) {
        let (tick, mut status) = (self.control.config.timeouts.tick_interval(), self.quorum.status());
        loop {
            // The quorum may be waiting for its disk, and the judging must go on meanwhile.
            let is_controller = timeout(2 * tick, self.quorum.holds_lease()).await.unwrap_or(false);
            self.view
                .send_if_modified(|view| std::mem::replace(&mut view.is_controller, is_controller) != is_controller);
            self.assess_brokers();
            if timeout_at(self.control.host.next_tick(tick), status.next_change()).await.is_ok() {
                self.record_controller_event(&status.borrow());
            }
        }
    }

    fn record_controller_event(&self, &QuorumStatus { leader, term, .. }: &QuorumStatus) {
        if let Some(leader) = leader {
            let ControlPlane { timeline, metadata: feed, .. } = &self.control;
            timeline.record(feed.image().version, None, TimelineEvent::Controller { node: NodeId(leader.node), term });
        }
    }

    pub fn record_heartbeat(
        &self,
        process: IncarnationId,
        NodeHeartbeat { applied_version, liveness_check }: NodeHeartbeat,
    ) {
        self.liveness.lock().record_liveness_check(process, liveness_check, Instant::now());
        self.liveness.lock().record_heartbeat(process, applied_version, Instant::now());
        // A stopping broker may be waiting to hear just this. To judge all at each one's news would be quadratic.
        let VoterView { version_applied_by_all: applied_by_all, version: judged, .. } = *self.view.borrow();
        let newest = self.control.metadata.image().version;
        let is_last = applied_version > applied_by_all && self.remove_slowest_applier(process);
        if newest > judged || is_last && newest > applied_by_all {
            self.assess_brokers();
        }
    }

    /// Returns whether no laggard is left.
    fn remove_slowest_applier(&self, process: IncarnationId) -> bool {
        let mut laggards = self.slowest_appliers.lock();
        laggards.remove(&process);
        laggards.is_empty()
    }

    /// The metadata version that a process last gave, and how long ago.
    pub fn last_heartbeat(&self, process: IncarnationId) -> Option<(u64, Duration)> {
        self.liveness.lock().last_heartbeat(process).map(|(version, heard)| (version, heard.elapsed()))
    }

    /// Brings the view and the accusations up to date.
    pub fn assess_brokers(&self) {
        let (ControlPlane { metadata: feed, health: pulse, host, config, .. }, now) = (&self.control, Instant::now());
        let (image, mut liveness) = (feed.image(), self.liveness.lock());
        pulse.set_quorum(self.quorum.id());
        liveness.tick(now, |process| image.brokers().any(|broker| broker.incarnation == process));
        let QuorumStatus { voters, addresses, .. } = self.quorum.status().borrow().clone();
        let hears_majority =
            2 * pulse.count_responsive_voters(|id| voters.iter().any(|voter| voter.node == id.0)) > voters.len();
        let has_vote = voters.contains(&self.quorum.voter());
        if !has_vote || !hears_majority {
            liveness.reset_silences(now);
        }
        let VoterView { is_controller, liveness_check, .. } = *self.view.borrow();
        let address = |voter: &VoterId| self.control.address_of(*voter, addresses.get(voter)?);
        let mut view = VoterView {
            voter: NodeId(self.quorum.voter().node),
            quorum: self.quorum.id(),
            liveness_check,
            has_vote,
            is_controller,
            version: image.version,
            version_applied_by_all: image.version,
            voters: voters.iter().filter_map(address).collect(),
            heartbeat_interval: config.timeouts.heartbeat_interval,
            ..VoterView::default()
        };
        let (mut accusations, mut versions) = (Vec::new(), Vec::new());
        for broker in image.brokers() {
            let mut verdict = liveness.assess(broker.incarnation, pulse.is_reported_alive(broker.id_and_epoch()), now);
            let expected_version = if broker.state == BrokerState::Active { image.version } else { 0 };
            if liveness.is_stale(broker.incarnation, expected_version, now) {
                verdict = LivenessStatus::Gone;
            }
            if host.planted_bugs().has(Bug::AccusesAtRandom) && host.random().is_multiple_of(16) {
                verdict = [LivenessStatus::Silent, LivenessStatus::Gone][host.random() as usize % 2];
            }
            match (broker.state, verdict) {
                (BrokerState::Active, LivenessStatus::Alive) => {
                    let applied = liveness.last_heartbeat(broker.incarnation).map_or(0, |(version, _)| version);
                    view.version_applied_by_all = view.version_applied_by_all.min(applied);
                    versions.push((broker.incarnation, applied));
                }
                (BrokerState::Active, _) => view.suspected.push(broker.id_and_epoch()),
                _ => view.inactive.push(broker.id_and_epoch()),
            }
            let state = match (broker.state, verdict) {
                (BrokerState::Active, LivenessStatus::Silent) if config.timeouts.extends_last_follower_session => {
                    BrokerState::Silent
                }
                (BrokerState::Active, LivenessStatus::Silent | LivenessStatus::Gone)
                | (BrokerState::Silent, LivenessStatus::Gone) => BrokerState::Fenced,
                _ => continue,
            };
            accusations.push(SetBrokerState { broker: broker.id_and_epoch(), state });
        }
        versions.retain(|&(_, applied)| applied == view.version_applied_by_all);
        *self.slowest_appliers.lock() = versions.into_iter().map(|(process, _)| process).collect();
        self.view.send_if_different(view);
        self.fencing_proposals.send_if_different(accusations);
    }

    /// For a broker that asks to be active, which is proof of life.
    pub fn clear_suspicion(&self, broker: BrokerIdAndEpoch) {
        if let Ok(broker) = broker.find_registration(&self.control.metadata.image()) {
            self.record_heartbeat(broker.incarnation, NodeHeartbeat::default());
            self.assess_brokers();
        }
    }

    /// Whether the process that registered as `broker` runs right now. After its death this does not wait, unless the
    /// death was silent and has just happened.
    pub async fn is_running(&self, broker: &BrokerRegistration) -> bool {
        let mut liveness_check = 0;
        self.view.send_if_modified(|view| {
            view.liveness_check += 1;
            liveness_check = view.liveness_check;
            true
        });
        loop {
            let is_vouched_for = self.control.health.is_reported_alive(broker.id_and_epoch());
            let presence =
                self.liveness.lock().presence(broker.incarnation, liveness_check, is_vouched_for, Instant::now());
            match presence {
                ProcessPresence::Running => return true,
                ProcessPresence::Gone => return false,
                ProcessPresence::Unknown => sleep(self.control.config.timeouts.tick_interval() / 5).await,
            }
        }
    }

    pub fn has_seen(&self, process: IncarnationId) -> bool {
        self.liveness.lock().has_seen(process)
    }

    /// Hears one node until its connection ends, and then finds out whether the node has.
    pub async fn serve_heartbeats(&self, mut connection: PeerConnection, node: HeartbeatHello) -> PeerError {
        self.liveness.lock().record_connection(node.incarnation, &node.address, Instant::now());
        let Err(error) = self.run_connection(&mut connection, &node).await;
        drop(connection);
        self.liveness.lock().record_connection_closed(node.incarnation);
        self.assess_brokers();
        if self.refuses_connections(&node).await && self.liveness.lock().record_connection_refused(node.incarnation) {
            self.assess_brokers();
            if let Some(voter) = node.voter {
                self.quorum.on_node_death(voter.0).await;
            }
        }
        error
    }

    async fn run_connection(
        &self,
        connection: &mut PeerConnection,
        node: &HeartbeatHello,
    ) -> Result<Infallible, PeerError> {
        let (timers, mut views) = (self.control.config.timeouts, self.view.subscribe());
        let (frames, writer) = (&mut connection.frames, &mut connection.writer);
        let hear = async {
            loop {
                let frame =
                    timeout(2 * timers.extended_session_timeout, frames.next()).await.map_err(io::Error::from)??;
                self.record_heartbeat(node.incarnation, native::decode(&frame)?);
            }
        };
        let tell = async {
            loop {
                let frame = message_frame(&*views.borrow_and_update());
                writer.send(frame.finish()).await?;
                let due = self.control.host.next_tick(agreed_heartbeat_interval(timers, node.heartbeat_interval));
                let _ = timeout_at(due, views.next_change()).await;
            }
        };
        tokio::select! {
            biased;
            ended = hear => ended,
            ended = tell => ended,
        }
    }

    async fn refuses_connections(&self, node: &HeartbeatHello) -> bool {
        let ControlPlane { peers, config, .. } = &self.control;
        for _ in 0..MAX_FAILED_HANDSHAKES {
            match timeout(config.timeouts.session_timeout, peers.connect(&node.address, node.channel)).await {
                Ok(Err(error)) if error.is_connection_refused() => return true,
                Ok(Err(error)) if error.is_hang_up() => {}
                _ => return false,
            }
        }
        true
    }
}
