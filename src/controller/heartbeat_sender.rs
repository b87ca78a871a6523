//! A node's end of the heartbeats: it beats to every voter, and passes their views on to its [`Pulse`](crate::Pulse).

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use floodmark_host::{Address, Task, watch};
use floodmark_peer::{Channel, PeerError, message_frame};
use floodmark_wire::native;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::protocol::{ControlRequest, HeartbeatHello, NodeHeartbeat, VoterView, agreed_heartbeat_interval};
use crate::{ControlPlane, ControllerClient, Voter};

#[derive(Clone)]
pub struct HeartbeatSender {
    pub control: ControlPlane,
    pub controller_client: ControllerClient,
    pub voter: Option<Arc<Voter>>,
    pub hello: HeartbeatHello,
}

impl HeartbeatSender {
    /// Beats to every voter that it knows of.
    pub async fn run(self) {
        let (ControlPlane { config, health: pulse, host, .. }, mut tasks) =
            (&self.control, BTreeMap::<Address, Task>::new());

        loop {
            let seeds = config.initial_voters.iter().map(|seed| seed.address.clone());
            let own = self.voter.as_ref().map(|voter| voter.address.clone());
            let known = seeds.chain(own).chain(self.controller_client.presumed_controller()).collect();
            let wanted = pulse.expect_voters(known, self.hello.voter);
            tasks.retain(|address, _| wanted.contains(address));
            for address in wanted {
                tasks.entry(address.clone()).or_insert_with(|| host.spawn(self.clone().send_heartbeats_to(address)));
            }
            pulse.refresh_view(&self.control);
            sleep_until(host.next_tick(2 * config.timeouts.tick_interval())).await;
        }
    }

    async fn send_heartbeats_to(self, address: Address) {
        let ControlPlane { config, health: pulse, host, .. } = &self.control;
        if let Some(voter) = self.voter.as_ref().filter(|voter| voter.address == address) {
            let mut views = voter.failure_detector.view.subscribe();
            loop {
                let liveness_check = views.borrow().liveness_check;
                if let Some(beat) = self.next_heartbeat(liveness_check) {
                    voter.failure_detector.record_heartbeat(self.hello.incarnation, beat);
                }
                let view = views.borrow_and_update().clone();
                pulse.record_voter_response(&self.control, &address, Some(view));
                let _ = timeout_at(host.next_tick(config.timeouts.heartbeat_interval), views.next_change()).await;
            }
        }
        loop {
            let started = Instant::now();
            let Err(error) = self.run_connection(&address).await;
            if error.is_connection_refused() {
                pulse.record_voter_response(&self.control, &address, None);
            }
            sleep_until(started + config.timeouts.tick_interval()).await;
        }
    }

    async fn run_connection(&self, address: &Address) -> Result<Infallible, PeerError> {
        let ControlPlane { config, peers, health: pulse, host, .. } = &self.control;
        let (session_timeout, interval) =
            (config.timeouts.session_timeout, watch::Sender::new(config.timeouts.heartbeat_interval));
        let mut connection = peers.connect_within(address, Channel::Control, session_timeout).await?;
        connection.send(&ControlRequest::Heartbeats(self.hello.clone())).await?;
        let (frames, writer) = (&mut connection.frames, &mut connection.writer);
        let liveness_check = AtomicU64::new(0);
        let listen = async {
            loop {
                let frame = timeout(2 * session_timeout, frames.next()).await.map_err(io::Error::from)??;
                let view: VoterView = native::decode(&frame)?;
                interval.send_if_different(agreed_heartbeat_interval(config.timeouts, view.heartbeat_interval));
                liveness_check.store(view.liveness_check, Relaxed);
                pulse.record_voter_response(&self.control, address, Some(view));
            }
        };
        let beat = async {
            loop {
                if let Some(beat) = self.next_heartbeat(liveness_check.load(Relaxed)) {
                    writer.send(message_frame(&beat).finish()).await?;
                }
                let (mut changes, pause) = (interval.subscribe(), *interval.borrow());
                let _ = timeout_at(host.next_tick(pause), changes.next_change()).await;
            }
        };
        tokio::select! {
            biased;
            ended = listen => ended,
            ended = beat => ended,
        }
    }

    /// A node whose disk or data threads are stuck keeps silent, and is fenced like a frozen one.
    fn next_heartbeat(&self, liveness_check: u64) -> Option<NodeHeartbeat> {
        let vitals = &self.control.watchdog;
        (!vitals.is_stuck()).then(|| NodeHeartbeat { applied_version: vitals.applied_version(), liveness_check })
    }
}
