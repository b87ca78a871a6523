//! A voter's end of the heartbeats: it hears every node, and tells them what it makes of each other.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Bug, watch};
use floodmark_metadata::decide::{BrokerLife, SetBrokerState};
use floodmark_metadata::{Broker, BrokerState};
use floodmark_peer::{Connection, PeerError, message_frame};
use floodmark_raft::{Quorum, Status, VoterId};
use floodmark_wire::{IncarnationId, NodeId, native};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::Control;
use crate::liveness::{Liveness, Presence, Verdict};
use crate::protocol::{Beat, Introduction, View, shared_interval};
use crate::timeline::Event;

/// A proxy accepts for a dead process and then closes, so this many failed handshakes count as a refusal.
const FAILED_HANDSHAKES: usize = 3;

pub struct Monitor {
    control: Control,
    quorum: Arc<Quorum>,
    liveness: Mutex<Liveness>,
    /// The processes that keep the view's `applied_by_all` where it is.
    laggards: Mutex<BTreeSet<IncarnationId>>,
    pub view: watch::Sender<View>,
    /// What the active controller should do about the brokers that this voter has lost.
    pub accusations: watch::Sender<Vec<SetBrokerState>>,
}

impl Monitor {
    pub fn new(control: &Control, quorum: Arc<Quorum>) -> Self {
        Self {
            liveness: Mutex::new(Liveness::new(control.config.timers, Instant::now())),
            laggards: Mutex::default(),
            view: watch::Sender::new(View {
                voter: NodeId(quorum.voter().node),
                heartbeat_interval: control.config.timers.heartbeat_interval,
                ..View::default()
            }),
            accusations: watch::Sender::new(Vec::new()),
            control: control.clone(),
            quorum,
        }
    }

    pub async fn run(&self) {
        let (tick, mut status) = (self.control.config.timers.tick(), self.quorum.status());
        loop {
            // The quorum may be waiting for its disk, and the judging must go on meanwhile.
            let is_controller = timeout(2 * tick, self.quorum.holds_lease()).await.unwrap_or(false);
            self.view
                .send_if_modified(|view| std::mem::replace(&mut view.is_controller, is_controller) != is_controller);
            self.judge();
            if timeout_at(self.control.host.next_beat(tick), status.next_change()).await.is_ok() {
                self.note_controller(&status.borrow());
            }
        }
    }

    fn note_controller(&self, &Status { leader, term, .. }: &Status) {
        if let Some(leader) = leader {
            let Control { timeline, feed, .. } = &self.control;
            timeline.note(feed.image().version, None, Event::Controller { node: NodeId(leader.node), term });
        }
    }

    pub fn hear(&self, process: IncarnationId, Beat { applied_version, liveness_check }: Beat) {
        self.liveness.lock().note_answer(process, liveness_check, Instant::now());
        self.liveness.lock().hear(process, applied_version, Instant::now());
        // A stopping broker may be waiting to hear just this. To judge all at each one's news would be quadratic.
        let View { applied_by_all, version: judged, .. } = *self.view.borrow();
        let newest = self.control.feed.image().version;
        let is_last = applied_version > applied_by_all && self.strike_off(process);
        if newest > judged || is_last && newest > applied_by_all {
            self.judge();
        }
    }

    /// Returns whether no laggard is left.
    fn strike_off(&self, process: IncarnationId) -> bool {
        let mut laggards = self.laggards.lock();
        laggards.remove(&process);
        laggards.is_empty()
    }

    /// The metadata version that a process last gave, and how long ago.
    pub fn last_beat(&self, process: IncarnationId) -> Option<(u64, Duration)> {
        self.liveness.lock().last_beat(process).map(|(version, heard)| (version, heard.elapsed()))
    }

    /// Brings the view and the accusations up to date.
    pub fn judge(&self) {
        let (Control { feed, pulse, host, config, .. }, now) = (&self.control, Instant::now());
        let (image, mut liveness) = (feed.image(), self.liveness.lock());
        pulse.tie_to(self.quorum.id());
        liveness.tick(now, |process| image.brokers().any(|broker| broker.incarnation == process));
        let Status { voters, addresses, .. } = self.quorum.status().borrow().clone();
        let hears_majority = 2 * pulse.count_heard(|id| voters.iter().any(|voter| voter.node == id.0)) > voters.len();
        let has_vote = voters.contains(&self.quorum.voter());
        if !has_vote || !hears_majority {
            liveness.start_over(now);
        }
        let View { is_controller, liveness_check, .. } = *self.view.borrow();
        let address = |voter: &VoterId| self.control.address_of(*voter, addresses.get(voter)?);
        let mut view = View {
            voter: NodeId(self.quorum.voter().node),
            quorum: self.quorum.id(),
            liveness_check,
            has_vote,
            is_controller,
            version: image.version,
            applied_by_all: image.version,
            voters: voters.iter().filter_map(address).collect(),
            heartbeat_interval: config.timers.heartbeat_interval,
            ..View::default()
        };
        let (mut accusations, mut versions) = (Vec::new(), Vec::new());
        for broker in image.brokers() {
            let mut verdict = liveness.judge(broker.incarnation, pulse.is_vouched_for(broker.life()), now);
            let expected_version = if broker.state == BrokerState::Active { image.version } else { 0 };
            if liveness.is_stale(broker.incarnation, expected_version, now) {
                verdict = Verdict::Gone;
            }
            if host.planted().has(Bug::AccusesAtRandom) && host.random().is_multiple_of(16) {
                verdict = [Verdict::Silent, Verdict::Gone][host.random() as usize % 2];
            }
            match (broker.state, verdict) {
                (BrokerState::Active, Verdict::Alive) => {
                    let applied = liveness.last_beat(broker.incarnation).map_or(0, |(version, _)| version);
                    view.applied_by_all = view.applied_by_all.min(applied);
                    versions.push((broker.incarnation, applied));
                }
                (BrokerState::Active, _) => view.suspected.push(broker.life()),
                _ => view.inactive.push(broker.life()),
            }
            let state = match (broker.state, verdict) {
                (BrokerState::Active, Verdict::Silent) if config.timers.spares_last_follower => BrokerState::Silent,
                (BrokerState::Active, Verdict::Silent | Verdict::Gone) | (BrokerState::Silent, Verdict::Gone) => {
                    BrokerState::Fenced
                }
                _ => continue,
            };
            accusations.push(SetBrokerState { broker: broker.life(), state });
        }
        versions.retain(|&(_, applied)| applied == view.applied_by_all);
        *self.laggards.lock() = versions.into_iter().map(|(process, _)| process).collect();
        self.view.send_if_different(view);
        self.accusations.send_if_different(accusations);
    }

    /// For a broker that asks to be active, which is proof of life.
    pub fn acquit(&self, broker: BrokerLife) {
        if let Ok(broker) = broker.find(&self.control.feed.image()) {
            self.hear(broker.incarnation, Beat::default());
            self.judge();
        }
    }

    /// Whether the process that registered as `broker` runs right now. After its death this does not wait, unless the
    /// death was silent and has just happened.
    pub async fn is_running(&self, broker: &Broker) -> bool {
        let mut liveness_check = 0;
        self.view.send_if_modified(|view| {
            view.liveness_check += 1;
            liveness_check = view.liveness_check;
            true
        });
        loop {
            let is_vouched_for = self.control.pulse.is_vouched_for(broker.life());
            let presence =
                self.liveness.lock().presence(broker.incarnation, liveness_check, is_vouched_for, Instant::now());
            match presence {
                Presence::Running => return true,
                Presence::Gone => return false,
                Presence::Unknown => sleep(self.control.config.timers.tick() / 5).await,
            }
        }
    }

    pub fn has_met(&self, process: IncarnationId) -> bool {
        self.liveness.lock().has_met(process)
    }

    /// Hears one node until its connection ends, and then finds out whether the node has.
    pub async fn listen(&self, mut connection: Connection, node: Introduction) -> PeerError {
        self.liveness.lock().meet(node.process, &node.address, Instant::now());
        let Err(error) = self.converse(&mut connection, &node).await;
        drop(connection);
        self.liveness.lock().note_close(node.process);
        self.judge();
        if self.is_refused_by(&node).await && self.liveness.lock().note_refusal(node.process) {
            self.judge();
            if let Some(voter) = node.voter {
                self.quorum.note_death(voter.0).await;
            }
        }
        error
    }

    async fn converse(&self, connection: &mut Connection, node: &Introduction) -> Result<Infallible, PeerError> {
        let (timers, mut views) = (self.control.config.timers, self.view.subscribe());
        let (frames, writer) = (&mut connection.frames, &mut connection.writer);
        let hear = async {
            loop {
                let frame = timeout(2 * timers.longest_silence, frames.next()).await.map_err(io::Error::from)??;
                self.hear(node.process, native::decode(&frame)?);
            }
        };
        let tell = async {
            loop {
                let frame = message_frame(&*views.borrow_and_update());
                writer.send(frame.finish()).await?;
                let due = self.control.host.next_beat(shared_interval(timers, node.heartbeat_interval));
                let _ = timeout_at(due, views.next_change()).await;
            }
        };
        tokio::select! {
            biased;
            ended = hear => ended,
            ended = tell => ended,
        }
    }

    async fn is_refused_by(&self, node: &Introduction) -> bool {
        let Control { peers, config, .. } = &self.control;
        for _ in 0..FAILED_HANDSHAKES {
            match timeout(config.timers.session_timeout, peers.dial(&node.address, node.lane)).await {
                Ok(Err(error)) if error.is_connection_refused() => return true,
                Ok(Err(error)) if error.is_hang_up() => {}
                _ => return false,
            }
        }
        true
    }
}
