//! A voter's end of the heartbeat connections. It receives every node's heartbeats, assesses each broker with a
//! [`LivenessTracker`], and sends its conclusions back to every node as a [`VoterView`].
//!
//! Every voter does this all the time, but only the active controller acts on its own fencing proposals.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::watch;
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

/// A proxy accepts connections for a dead process and then closes them, so this many failed handshakes in a row count
/// as a refused connection.
const MAX_FAILED_HANDSHAKES: usize = 3;

/// One voter's knowledge of which brokers are alive.
pub struct FailureDetector {
    control: ControlPlane,
    quorum: Arc<Quorum>,
    liveness: Mutex<LivenessTracker>,
    /// The processes with the lowest applied metadata version, which keep the view's `version_applied_by_all` where it
    /// is.
    slowest_appliers: Mutex<BTreeSet<IncarnationId>>,
    /// This voter's current conclusions, which it sends to every node.
    pub view: watch::Sender<VoterView>,
    /// The state changes that the active controller should commit for the brokers that this voter finds silent or dead.
    pub fencing_proposals: watch::Sender<Vec<SetBrokerState>>,
}

impl FailureDetector {
    pub fn new(control: &ControlPlane, quorum: Arc<Quorum>) -> Self {
        Self {
            liveness: Mutex::new(LivenessTracker::new(control.timeouts, Instant::now())),
            slowest_appliers: Mutex::default(),
            view: watch::Sender::new(VoterView {
                voter: NodeId(quorum.voter().node),
                heartbeat_interval: control.timeouts.heartbeat_interval,
                ..VoterView::default()
            }),
            fencing_proposals: watch::Sender::new(Vec::new()),
            control: control.clone(),
            quorum,
        }
    }

    /// Assesses the brokers on every tick, and whenever the quorum's status changes.
    pub async fn run(&self) {
        let tick = self.control.timeouts.tick_interval();
        let mut status = self.quorum.status();
        loop {
            // The quorum may be waiting for its disk, and failure detection must go on meanwhile.
            let is_controller = timeout(2 * tick, self.quorum.holds_lease()).await.unwrap_or(false);
            self.view.send_if_modified(|view| {
                let is_modified = view.is_controller != is_controller;
                view.is_controller = is_controller;
                is_modified
            });
            self.assess_brokers();
            // A timeout is the next tick.
            let _ = timeout_at(self.control.host.next_tick(tick), status.next_change()).await;
        }
    }

    pub fn record_heartbeat(
        &self,
        incarnation: IncarnationId,
        NodeHeartbeat { applied_version, liveness_check, is_relayed }: NodeHeartbeat,
    ) {
        self.liveness.lock().record_liveness_check(incarnation, liveness_check, Instant::now());
        self.liveness.lock().record_heartbeat(incarnation, applied_version, Instant::now());
        self.liveness.lock().set_relayed(incarnation, is_relayed, Instant::now());
        // A stopping broker may be waiting to learn that everyone has applied a version, so that is published at once.
        // But assessing every broker on each one's heartbeat would be quadratic, so only the last to catch up triggers
        // it.
        let VoterView { version_applied_by_all, version: assessed_version, .. } = *self.view.borrow();
        let newest_version = self.control.metadata.image().version;
        let was_last_slowest = applied_version > version_applied_by_all && self.remove_slowest_applier(incarnation);
        if newest_version > assessed_version || (was_last_slowest && newest_version > version_applied_by_all) {
            self.assess_brokers();
        }
    }

    /// Removes a process from `slowest_appliers`, and returns whether that set is now empty.
    fn remove_slowest_applier(&self, incarnation: IncarnationId) -> bool {
        let mut slowest = self.slowest_appliers.lock();
        slowest.remove(&incarnation);
        slowest.is_empty()
    }

    /// The applied metadata version in a process's last heartbeat, and how long ago that arrived.
    pub fn last_heartbeat(&self, incarnation: IncarnationId) -> Option<(u64, Duration)> {
        self.liveness.lock().last_heartbeat(incarnation).map(|(version, received_at)| (version, received_at.elapsed()))
    }

    /// Assesses every broker, and publishes the resulting view and fencing proposals.
    pub fn assess_brokers(&self) {
        let ControlPlane { metadata, health, host, timeouts, .. } = &self.control;
        let now = Instant::now();
        let image = metadata.image();
        let mut liveness = self.liveness.lock();
        health.set_quorum(self.quorum.id());
        liveness.tick(now, |incarnation| image.brokers().any(|broker| broker.incarnation == incarnation));
        let QuorumStatus { voters, addresses, .. } = self.quorum.status().borrow().clone();
        let hears_majority =
            2 * health.count_responsive_voters(|id| voters.iter().any(|voter| voter.node == id.0)) > voters.len();
        let has_vote = voters.contains(&self.quorum.voter());
        // Without a vote this node gets no heartbeats, and without a majority it may be the one that is isolated. In
        // neither case does silence say anything about a broker.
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
            voters_heard_directly: health.voters_heard_directly(),
            heartbeat_interval: timeouts.heartbeat_interval,
            ..VoterView::default()
        };
        let mut fencing_proposals = Vec::new();
        let mut applied_versions = Vec::new();
        for broker in image.brokers() {
            let mut status = liveness.assess(broker.incarnation, health.is_reported_alive(broker.id_and_epoch()), now);
            let expected_version = if broker.state == BrokerState::Active { image.version } else { 0 };
            if liveness.is_stale(broker.incarnation, expected_version, now) {
                status = LivenessStatus::Dead;
            }
            if host.planted_bugs().has(Bug::FencesAtRandom) && host.random().is_multiple_of(16) {
                status = [LivenessStatus::Silent, LivenessStatus::Dead][host.random() as usize % 2];
            }
            match (broker.state, status) {
                (BrokerState::Active, LivenessStatus::Alive) => {
                    let applied = liveness.last_heartbeat(broker.incarnation).map_or(0, |(version, _)| version);
                    view.version_applied_by_all = view.version_applied_by_all.min(applied);
                    applied_versions.push((broker.incarnation, applied));
                }
                (BrokerState::Active, _) => view.suspected.push(broker.id_and_epoch()),
                _ => view.inactive.push(broker.id_and_epoch()),
            }
            if liveness.is_relayed(broker.incarnation) {
                view.relayed.push(broker.id_and_epoch());
            }
            let state = match (broker.state, status) {
                (BrokerState::Active, LivenessStatus::Silent) if timeouts.extends_last_follower_session => {
                    BrokerState::Silent
                }
                (BrokerState::Active, LivenessStatus::Silent | LivenessStatus::Dead)
                | (BrokerState::Silent, LivenessStatus::Dead) => BrokerState::Fenced,
                _ => continue,
            };
            fencing_proposals.push(SetBrokerState { broker: broker.id_and_epoch(), state });
        }
        applied_versions.retain(|&(_, applied)| applied == view.version_applied_by_all);
        *self.slowest_appliers.lock() = applied_versions.into_iter().map(|(incarnation, _)| incarnation).collect();
        self.view.send_if_different(view);
        self.fencing_proposals.send_if_different(fencing_proposals);
    }

    /// Counts a broker's request to be activated as a heartbeat, so that it is not fenced again at once.
    pub fn clear_suspicion(&self, broker: BrokerIdAndEpoch) {
        if let Ok(broker) = broker.find_registration(&self.control.metadata.image()) {
            self.record_heartbeat(broker.incarnation, NodeHeartbeat::default());
            self.assess_brokers();
        }
    }

    /// Whether the process that registered as `broker` is running right now. This sends a new liveness check and waits
    /// for the echo. For a dead process it returns at once, unless the process died silently and only just now.
    pub async fn is_running(&self, broker: &BrokerRegistration) -> bool {
        let mut liveness_check = 0;
        self.view.send_if_modified(|view| {
            view.liveness_check += 1;
            liveness_check = view.liveness_check;
            true
        });
        loop {
            let is_reported_alive = self.control.health.is_reported_alive(broker.id_and_epoch());
            let presence =
                self.liveness.lock().presence(broker.incarnation, liveness_check, is_reported_alive, Instant::now());
            match presence {
                ProcessPresence::Running => return true,
                ProcessPresence::NotRunning => return false,
                ProcessPresence::Unknown => sleep(self.control.timeouts.tick_interval() / 5).await,
            }
        }
    }

    pub fn has_seen(&self, incarnation: IncarnationId) -> bool {
        self.liveness.lock().has_seen(incarnation)
    }

    /// Serves one node's heartbeat connection until it ends. Then connects to the node to find out whether it has died,
    /// which detects a crash without waiting for a session timeout.
    pub async fn serve_heartbeats(&self, mut connection: PeerConnection, hello: HeartbeatHello) -> PeerError {
        self.liveness.lock().record_connection(hello.incarnation, &hello.address, Instant::now());
        let Err(error) = self.run_connection(&mut connection, &hello).await;
        drop(connection);
        self.liveness.lock().record_connection_closed(hello.incarnation);
        self.assess_brokers();
        if self.refuses_connections(&hello).await && self.liveness.lock().record_connection_refused(hello.incarnation) {
            self.assess_brokers();
            if let Some(voter) = hello.voter {
                self.quorum.on_node_death(voter.0).await;
            }
        }
        error
    }

    /// Receives heartbeats and sends views, until the connection fails.
    async fn run_connection(
        &self,
        connection: &mut PeerConnection,
        hello: &HeartbeatHello,
    ) -> Result<Infallible, PeerError> {
        let timeouts = self.control.timeouts;
        let mut views = self.view.subscribe();
        let PeerConnection { frames, writer, .. } = connection;
        let receive_heartbeats = async {
            loop {
                let frame =
                    timeout(2 * timeouts.extended_session_timeout, frames.next()).await.map_err(io::Error::from)??;
                self.record_heartbeat(hello.incarnation, native::decode(&frame)?);
            }
        };
        let send_views = async {
            loop {
                let frame = message_frame(&*views.borrow_and_update());
                writer.send(frame.finish()).await?;
                let due = self.control.host.next_tick(agreed_heartbeat_interval(timeouts, hello.heartbeat_interval));
                // Send the next view when it is due, or as soon as it changes.
                let _ = timeout_at(due, views.next_change()).await;
            }
        };
        tokio::select! {
            biased;
            ended = receive_heartbeats => ended,
            ended = send_views => ended,
        }
    }

    /// Whether nothing listens at the node's address any more. A timeout proves nothing, and gives false.
    async fn refuses_connections(&self, hello: &HeartbeatHello) -> bool {
        let ControlPlane { peers, timeouts, .. } = &self.control;
        for _ in 0..MAX_FAILED_HANDSHAKES {
            match timeout(timeouts.session_timeout, peers.connect(&hello.address, hello.channel)).await {
                Ok(Err(error)) if error.is_connection_refused() => return true,
                Ok(Err(error)) if error.is_hang_up() => {}
                _ => return false,
            }
        }
        true
    }
}
