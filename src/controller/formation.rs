//! How a voter comes to be in the quorum, with no format step: it either bootstraps the quorum or joins it.
//!
//! The initial voters bootstrap the quorum only when every one of them says that it has never been in a cluster.
//! Otherwise two wiped nodes out of three could form a new cluster, and the survivor would delete its data to match.
//! Every other voter asks the controller to let it join.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use floodmark_config::InitialVoter;
use floodmark_host::Address;
use floodmark_raft::QuorumStatus;
use floodmark_wire::{ApiError, NodeId, native};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::protocol::{ControlRequest, ControlResponse, ControllerRequest, ProbeResponse, VoterHistory};
use crate::{ControllerClient, Voter, log_while_waiting};

const INITIAL_BACKOFF: Duration = Duration::from_millis(5);
const DEFAULT_JOIN_ADVICE: &str = "check that no other running node has this node.id, and that a majority of the \
     voters is running; only if most voters have lost their files, run `floodmark quorum restore` on the voter with \
     the newest metadata";
/// How many session timeouts a member goes without a leader before it looks for another way into a quorum.
const LEADERLESS_SESSIONS: u32 = 3;

/// What this voter should do next, given the initial voters' responses to a probe.
#[derive(Debug, PartialEq, Eq)]
enum FormationStep {
    /// Form the quorum from the initial voters.
    Bootstrap,
    /// Ask the controller of the existing quorum to admit this node.
    Join,
    /// Probe again later. The text completes "waiting for …".
    Wait(String),
    /// Stop the node with this error.
    Fail(String),
}

impl Voter {
    /// Brings this node into the quorum, and keeps it there. If its Raft state turns out to be rolled back or
    /// superseded by a restore, the node quarantines that state and joins again as a new voter.
    pub(crate) async fn maintain_membership(&self, client: &ControllerClient) {
        loop {
            let reason = tokio::select! {
                biased;
                () = self.quorum.wait_for_journal_rollback() => {
                    self.is_state_rolled_back.store(true, SeqCst);
                    "this voter's journal has rolled back: another voter remembers a later state of it"
                }
                () = self.until_superseded() => {
                    "this voter's quorum has no majority, and a restored one has taken its place"
                }
                () = self.stay_joined(client) => return,
            };
            if let Err(error) = self.quorum.restart_as_new_voter(reason.to_owned()).await {
                self.control.fatal.raise(error);
                return;
            }
        }
    }

    /// Bootstraps or joins the quorum, and joins again whenever this node is no longer a member. Returns only after
    /// raising a fatal error.
    async fn stay_joined(&self, client: &ControllerClient) {
        let mut status = self.quorum.status();
        loop {
            let reason = Mutex::new("the other initial voters of the quorum".to_owned());
            if let Err(problem) =
                log_while_waiting(self.bootstrap_or_join(client, &reason), || reason.lock().clone()).await
            {
                self.control.fatal.raise(problem);
                return;
            }
            let mut leader_status = self.quorum.status();
            let has_leader = log_while_waiting(leader_status.wait_until(|status| status.leader.is_some()), || {
                client.describe_controller_search()
            });
            tokio::select! {
                biased;
                // A voter that returns with an earlier identity learns only as it catches up that it was replaced.
                () = status.wait_until(|status| !self.is_member(status)) => {}
                _ = async { tokio::join!(biased; has_leader, self.request_join_while_leaderless(client)) } => {}
            }
        }
    }

    /// Asks to join whenever this node has long had no leader. It may have been removed from the quorum while it was
    /// away, and then no leader would ever contact it.
    async fn request_join_while_leaderless(&self, client: &ControllerClient) {
        let session_timeout = self.control.timeouts.session_timeout;
        loop {
            sleep(session_timeout).await;
            if self.quorum.time_without_leader() > LEADERLESS_SESSIONS * session_timeout {
                let outcome = self.request_join(client).await;
                tracing::debug!("asked to join the quorum: {outcome:?}");
            }
        }
    }

    /// Waits until this node's quorum has long had no majority, while a quorum that was restored later is responding.
    async fn until_superseded(&self) {
        let health = &self.control.health;
        let mut sessions = 0;
        while sessions < LEADERLESS_SESSIONS {
            sleep(self.control.timeouts.session_timeout).await;
            let voters = self.quorum.status().borrow().voters.clone();
            let responsive = health.count_responsive_voters(|id| voters.iter().any(|voter| voter.node == id.0));
            let has_lost_controller = health.view().has_lost_controller;
            let is_superseded =
                has_lost_controller && 2 * responsive <= voters.len() && health.sees_later_restored_quorum();
            sessions = if is_superseded { sessions + 1 } else { 0 };
        }
    }

    /// Whether this node is a voter or a learner, and no other identity of the same node has a vote.
    fn is_member(&self, status: &QuorumStatus) -> bool {
        let me = self.quorum.voter();
        status.addresses.contains_key(&me) && status.voters.iter().all(|voter| voter.node != me.node || *voter == me)
    }

    async fn request_join(&self, client: &ControllerClient) -> Result<(), ApiError> {
        client.request::<()>(ControllerRequest::Join(self.quorum.voter(), self.address.clone())).await.map(drop)
    }

    /// Probes the initial voters and acts on the result, until this node is a member. Keeps `reason` up to date for the
    /// log line that says what the node is waiting for.
    async fn bootstrap_or_join(&self, client: &ControllerClient, reason: &Mutex<String>) -> Result<(), String> {
        let mut obstacle = DEFAULT_JOIN_ADVICE.to_owned();
        let mut status = self.quorum.status();
        let mut backoff = INITIAL_BACKOFF;
        while !self.is_member(&status.borrow()) {
            let probes = self.probe_initial_voters().await;
            match next_step(self.probe_response(), &probes) {
                FormationStep::Bootstrap => {
                    let voters = probes.into_iter().filter_map(|(initial_voter, probe_result)| {
                        Some((probe_result.ok()?.voter, initial_voter.address.to_string()))
                    });
                    if let Err(error) = self.quorum.initialize(voters.collect()).await {
                        *reason.lock() =
                            format!("the next attempt to form the quorum, since the last one failed: {error}");
                    }
                }
                FormationStep::Join => {
                    *reason.lock() = format!("the quorum to admit this node: {obstacle}");
                    let refusal = self.request_join(client).await.err().and_then(|refusal| refusal.message);
                    obstacle = refusal.unwrap_or(DEFAULT_JOIN_ADVICE.to_owned());
                }
                FormationStep::Wait(awaited) => *reason.lock() = awaited,
                FormationStep::Fail(problem) => return Err(problem),
            }
            // Probe again after the back-off, unless this node becomes a member first.
            let _ = timeout(backoff, status.wait_until(|status| self.is_member(status))).await;
            backoff = (backoff * 3 / 2).min(self.control.timeouts.heartbeat_interval);
        }
        Ok(())
    }

    /// Probes all the initial voters at once. With none configured, this node is the only one.
    async fn probe_initial_voters(&self) -> Vec<(InitialVoter, Result<ProbeResponse, String>)> {
        let me = self.probe_response();
        let initial_voters = &self.control.config.initial_voters;
        if initial_voters.is_empty() {
            return vec![(InitialVoter { id: None, address: self.address.clone() }, Ok(me))];
        }
        let probe = |initial_voter: InitialVoter| async move {
            let probe_result = if initial_voter.id == Some(NodeId(me.voter.node)) {
                Ok(me)
            } else {
                self.probe(&initial_voter.address).await
            };
            (initial_voter, probe_result)
        };
        join_all(initial_voters.iter().cloned().map(probe)).await
    }

    /// Asks the voter at `address` for its identity and history. The error is a reason for a log line.
    pub(crate) async fn probe(&self, address: &Address) -> Result<ProbeResponse, String> {
        let call = self.control.peers.call(address, &ControlRequest::Probe);
        match timeout(self.control.timeouts.session_timeout, call).await {
            Ok(Ok(ControlResponse::Done { result: Ok(encoded), .. })) => {
                native::decode(&encoded).map_err(|error| error.to_string())
            }
            Ok(Err(error)) => Err(error.to_string()),
            _ => Err("no answer".to_owned()),
        }
    }
}

/// Decides what to do from this node's own state `me` and the result of probing each initial voter.
fn next_step(me: ProbeResponse, probes: &[(InitialVoter, Result<ProbeResponse, String>)]) -> FormationStep {
    let responses = || probes.iter().filter_map(|(_, probe_result)| probe_result.as_ref().ok());
    if me.history == VoterHistory::InQuorum || responses().any(|probed| probed.history == VoterHistory::InQuorum) {
        return FormationStep::Join;
    }
    let obstacle = |(initial_voter, probe_result): &(InitialVoter, Result<ProbeResponse, String>)| {
        let problem = match probe_result {
            Err(error) => error.clone(),
            Ok(probed) if initial_voter.id.is_some_and(|id| id.0 != probed.voter.node) => {
                format!("node {} answers there", probed.voter)
            }
            Ok(probed) if probed.history == VoterHistory::Lost => {
                "it has data, and its quorum files are gone".to_owned()
            }
            Ok(probed) if responses().filter(|other| other.voter.node == probed.voter.node).count() > 1 => {
                format!("another initial voter has the id {} too", probed.voter)
            }
            Ok(_) => return None,
        };
        let address = &initial_voter.address;
        Some(match initial_voter.id {
            Some(id) => format!("node {id} at {address} ({problem})"),
            None => format!("{address} ({problem})"),
        })
    };
    let obstacles: Vec<String> = probes.iter().filter_map(obstacle).collect();
    let lost_count = responses().filter(|probed| probed.history == VoterHistory::Lost).count();
    if me.history == VoterHistory::Lost && lost_count == probes.len() {
        let problem = "every initial voter's quorum files are gone or damaged; check metadata.log.dir and its mount, \
                       or else run `floodmark quorum restore` on one of them";
        match probes {
            [_] => FormationStep::Fail(problem.to_owned()),
            _ => FormationStep::Wait(format!("an initial voter that has the quorum's files: {problem}")),
        }
    } else if me.history == VoterHistory::Lost {
        FormationStep::Wait(format!(
            "the quorum to admit this node: {DEFAULT_JOIN_ADVICE}; not ready: {}",
            obstacles.join(", ")
        ))
    } else if !obstacles.is_empty() {
        FormationStep::Wait(format!("every initial voter, to form the quorum; not ready: {}", obstacles.join(", ")))
    } else if responses().map(|probed| probed.voter).min() == Some(me.voter) {
        FormationStep::Bootstrap
    } else {
        FormationStep::Wait("the initial voter with the lowest id to form the quorum".to_owned())
    }
}
