//! A node's end of the heartbeat connections. It sends heartbeats to every voter, and passes the views that come back
//! to its [`ClusterHealth`](crate::ClusterHealth).
//!
//! A voter that cannot be reached directly also gets heartbeats through a relay. The attempts to connect directly go on
//! beside those, and show when the link is back.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use floodmark_host::{Address, Task, watch};
use floodmark_peer::{PeerError, message_frame};
use floodmark_wire::native;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::cluster_health::VoterResponse;
use crate::protocol::{ControlRequest, HeartbeatHello, NodeHeartbeat, VoterView, agreed_heartbeat_interval};
use crate::{ControlPlane, ControllerClient, Voter};

/// The task that sends a node's heartbeats.
#[derive(Clone)]
pub struct HeartbeatSender {
    pub control: ControlPlane,
    pub controller_client: ControllerClient,
    /// This node's own voter, if it has the controller role.
    pub voter: Option<Arc<Voter>>,
    /// The first message on each heartbeat connection.
    pub hello: HeartbeatHello,
}

impl HeartbeatSender {
    /// Keeps one heartbeat task running for each voter that this node knows of, and refreshes the health view.
    pub(crate) async fn run(self) {
        let ControlPlane { config, timeouts, health, host, .. } = &self.control;
        let mut tasks = BTreeMap::<Address, Task>::new();
        loop {
            let initial_voters = config.initial_voters.iter().map(|initial_voter| initial_voter.address.clone());
            let own_address = self.voter.as_ref().map(|voter| voter.address.clone());
            let known = initial_voters.chain(own_address).chain(self.controller_client.presumed_controller()).collect();
            let wanted = health.expect_voters(known, self.hello.voter);
            tasks.retain(|address, _| wanted.contains(address));
            for address in wanted {
                tasks.entry(address.clone()).or_insert_with(|| host.spawn(self.clone().send_heartbeats_to(address)));
            }
            health.refresh_view(&self.control);
            sleep_until(host.next_tick(2 * timeouts.tick_interval())).await;
        }
    }

    /// Sends heartbeats to one voter, reconnecting after any failure. This node's own voter is called directly.
    async fn send_heartbeats_to(self, address: Address) {
        let ControlPlane { timeouts, health, host, .. } = &self.control;
        if let Some(voter) = self.voter.as_ref().filter(|voter| voter.address == address) {
            let mut views = voter.failure_detector.view.subscribe();
            loop {
                let liveness_check = views.borrow().liveness_check;
                if let Some(heartbeat) = self.next_heartbeat(liveness_check, false) {
                    voter.failure_detector.record_heartbeat(self.hello.incarnation, heartbeat);
                }
                let view = views.borrow_and_update().clone();
                health.record_voter_response(&self.control, &address, VoterResponse::Direct(view));
                // Go round again when the next heartbeat is due, or as soon as the view changes.
                let _ = timeout_at(host.next_tick(timeouts.heartbeat_interval), views.next_change()).await;
            }
        }
        tokio::join!(biased; self.keep_connected(&address, None), self.keep_connected_through_relays(&address));
    }

    /// Keeps a connection to the voter at `address` through its relay, whenever it has one.
    async fn keep_connected_through_relays(&self, address: &Address) {
        let mut relays = self.control.peers.watch_relays();
        loop {
            let relay = relays.wait_for(|relays| relays.get(address).cloned()).await;
            tokio::select! {
                biased;
                () = relays.wait_until(|relays| relays.get(address) != Some(&relay)) => {}
                () = self.keep_connected(address, Some(&relay)) => {}
            }
        }
    }

    async fn keep_connected(&self, address: &Address, relay: Option<&Address>) {
        let ControlPlane { timeouts, health, .. } = &self.control;
        loop {
            let started = Instant::now();
            let Err(error) = self.run_connection(address, relay).await;
            if error.is_connection_refused() && relay.is_none() {
                health.record_voter_response(&self.control, address, VoterResponse::Refused);
            }
            sleep_until(started + timeouts.tick_interval()).await;
        }
    }

    /// Sends heartbeats and receives views on one connection, until it fails.
    async fn run_connection(&self, address: &Address, relay: Option<&Address>) -> Result<Infallible, PeerError> {
        let ControlPlane { timeouts, peers, health, host, .. } = &self.control;
        let session_timeout = timeouts.session_timeout;
        let interval = watch::Sender::new(timeouts.heartbeat_interval);
        let mut connection = peers.connect_to_voter_within(address, relay, session_timeout).await?;
        connection.send(&ControlRequest::Heartbeats(self.hello.clone())).await?;
        let frames = &mut connection.frames;
        let writer = &mut connection.writer;
        let liveness_check = AtomicU64::new(0);
        let receive_views = async {
            loop {
                let frame = timeout(2 * session_timeout, frames.next()).await.map_err(io::Error::from)??;
                let view: VoterView = native::decode(&frame)?;
                interval.send_if_different(agreed_heartbeat_interval(*timeouts, view.heartbeat_interval));
                liveness_check.store(view.liveness_check, Relaxed);
                let response = if relay.is_some() { VoterResponse::Relayed(view) } else { VoterResponse::Direct(view) };
                health.record_voter_response(&self.control, address, response);
            }
        };
        let send_heartbeats = async {
            loop {
                if let Some(heartbeat) = self.next_heartbeat(liveness_check.load(Relaxed), relay.is_some()) {
                    writer.send(message_frame(&heartbeat).finish()).await?;
                }
                let mut changes = interval.subscribe();
                let pause = *interval.borrow();
                // Send the next heartbeat when it is due, or as soon as the interval changes.
                let _ = timeout_at(host.next_tick(pause), changes.next_change()).await;
            }
        };
        tokio::select! {
            biased;
            ended = receive_views => ended,
            ended = send_heartbeats => ended,
        }
    }

    /// `None` while this node's disk or data threads are stuck. The node then stays silent, and is fenced as if it were
    /// frozen.
    fn next_heartbeat(&self, liveness_check: u64, is_relayed: bool) -> Option<NodeHeartbeat> {
        let watchdog = &self.control.watchdog;
        (!watchdog.is_stuck()).then(|| NodeHeartbeat {
            applied_version: watchdog.applied_version(),
            liveness_check,
            is_relayed,
        })
    }
}
