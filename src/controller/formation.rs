//! How a voter comes to be in the quorum, with no format step.
//!
//! The founders form the quorum only when every one of them says that it is empty. Otherwise two wiped nodes out of
//! three could found a new cluster, and the survivor would delete its data to match. Everyone else joins.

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
const DEFAULT_JOIN_ADVICE: &str = "that takes a majority of its voters, with their files intact; if there is none any more, \
                              run `floodmark quorum restore` on the voter with the newest metadata";
/// How many session timeouts a member does without a leader before it looks for another way into a quorum.
const LEADERLESS_SESSIONS: u32 = 3;

/// What the founders' answers call for.
#[derive(Debug, PartialEq, Eq)]
enum FormationStep {
    Bootstrap,
    Join,
    Wait(String),
    Fail(String),
}

impl Voter {
    /// Brings this node into the quorum, and keeps it there.
    pub async fn maintain_membership(&self, link: &ControllerClient) {
        loop {
            let reason = tokio::select! {
                biased;
                () = self.quorum.wait_for_journal_rollback() => {
                    self.is_state_rolled_back.store(true, SeqCst);
                    "another voter has seen this one's journal go further than it does now"
                }
                () = self.until_superseded() => "this voter's quorum has no majority, and a restored one has taken its place",
                () = self.stay_joined(link) => return,
            };
            if let Err(error) = self.quorum.restart_as_new_voter(reason.to_owned()).await {
                return self.control.fatal.raise(error);
            }
        }
    }

    /// Ends only if the node cannot go on.
    async fn stay_joined(&self, link: &ControllerClient) {
        let mut status = self.quorum.status();
        loop {
            let reason = Mutex::new("the other founders of the quorum".to_owned());
            if let Err(problem) =
                log_while_waiting(self.bootstrap_or_join(link, &reason), || reason.lock().clone()).await
            {
                return self.control.fatal.raise(problem);
            }
            let mut leaders = self.quorum.status();
            let has_leader = log_while_waiting(leaders.wait_until(|status| status.leader.is_some()), || {
                link.describe_controller_search()
            });
            tokio::select! {
                biased;
                // A voter that returns with an earlier identity learns only as it catches up that it was replaced.
                () = status.wait_until(|status| !self.is_member(status)) => {}
                _ = async { tokio::join!(biased; has_leader, self.request_join_while_leaderless(link)) } => {}
            }
        }
    }

    /// No leader calls on a node that was dropped while it was away.
    async fn request_join_while_leaderless(&self, link: &ControllerClient) {
        let session_timeout = self.control.config.timeouts.session_timeout;
        loop {
            sleep(session_timeout).await;
            if self.quorum.time_without_leader() > LEADERLESS_SESSIONS * session_timeout {
                let outcome = self.request_join(link).await;
                tracing::debug!("asked to join the quorum: {outcome:?}");
            }
        }
    }

    /// Ends once this node's quorum has long had no majority, while one that was restored since then answers.
    async fn until_superseded(&self) {
        let pulse = &self.control.health;
        let mut sessions = 0;
        while sessions < LEADERLESS_SESSIONS {
            sleep(self.control.config.timeouts.session_timeout).await;
            let voters = self.quorum.status().borrow().voters.clone();
            let heard = pulse.count_responsive_voters(|id| voters.iter().any(|voter| voter.node == id.0));
            let has_lost_controller = pulse.view().has_lost_controller;
            let is_superseded = has_lost_controller && 2 * heard <= voters.len() && pulse.sees_later_restored_quorum();
            sessions = if is_superseded { sessions + 1 } else { 0 };
        }
    }

    /// Whether this node is a member, and no other identity of it has a vote.
    fn is_member(&self, status: &QuorumStatus) -> bool {
        let me = self.quorum.voter();
        status.addresses.contains_key(&me) && status.voters.iter().all(|voter| voter.node != me.node || *voter == me)
    }

    async fn request_join(&self, link: &ControllerClient) -> Result<(), ApiError> {
        link.request::<()>(ControllerRequest::Join(self.quorum.voter(), self.address.clone())).await.map(drop)
    }

    async fn bootstrap_or_join(&self, link: &ControllerClient, reason: &Mutex<String>) -> Result<(), String> {
        let mut obstacle = DEFAULT_JOIN_ADVICE.to_owned();
        let mut status = self.quorum.status();
        let mut pause = INITIAL_BACKOFF;
        while !self.is_member(&status.borrow()) {
            let answers = self.probe_initial_voters().await;
            match next_step(self.probe_response(), &answers) {
                FormationStep::Bootstrap => {
                    let founders = answers
                        .into_iter()
                        .filter_map(|(seed, answer)| Some((answer.ok()?.voter, seed.address.to_string())));
                    if let Err(error) = self.quorum.initialize(founders.collect()).await {
                        *reason.lock() = format!("a chance to found the quorum: {error}");
                    }
                }
                FormationStep::Join => {
                    *reason.lock() = format!("the quorum to admit this node: {obstacle}");
                    let refusal = self.request_join(link).await.err().and_then(|refusal| refusal.message);
                    obstacle = refusal.unwrap_or(DEFAULT_JOIN_ADVICE.to_owned());
                }
                FormationStep::Wait(what) => *reason.lock() = what,
                FormationStep::Fail(problem) => return Err(problem),
            }
            let _ = timeout(pause, status.wait_until(|status| self.is_member(status))).await;
            pause = (pause * 3 / 2).min(self.control.config.timeouts.heartbeat_interval);
        }
        Ok(())
    }

    async fn probe_initial_voters(&self) -> Vec<(InitialVoter, Result<ProbeResponse, String>)> {
        let (me, seeds) = (self.probe_response(), &self.control.config.initial_voters);
        if seeds.is_empty() {
            return vec![(InitialVoter { id: None, address: self.address.clone() }, Ok(me))];
        }
        let probe = |seed: InitialVoter| async move {
            let answer = if seed.id == Some(NodeId(me.voter.node)) { Ok(me) } else { self.probe(&seed.address).await };
            (seed, answer)
        };
        join_all(seeds.iter().cloned().map(probe)).await
    }

    pub(crate) async fn probe(&self, address: &Address) -> Result<ProbeResponse, String> {
        let call = self.control.peers.call(address, &ControlRequest::Probe);
        match timeout(self.control.config.timeouts.session_timeout, call).await {
            Ok(Ok(ControlResponse::Done { result: Ok(standing), .. })) => {
                native::decode(&standing).map_err(|error| error.to_string())
            }
            Ok(Err(error)) => Err(error.to_string()),
            _ => Err("no answer".to_owned()),
        }
    }
}

fn next_step(me: ProbeResponse, answers: &[(InitialVoter, Result<ProbeResponse, String>)]) -> FormationStep {
    let standings = || answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    if me.history == VoterHistory::InQuorum || standings().any(|founder| founder.history == VoterHistory::InQuorum) {
        return FormationStep::Join;
    }
    let obstacle = |(seed, answer): &(InitialVoter, Result<ProbeResponse, String>)| {
        let problem = match answer {
            Err(error) => error.clone(),
            Ok(founder) if seed.id.is_some_and(|id| id.0 != founder.voter.node) => {
                format!("node {} answers there", founder.voter)
            }
            Ok(founder) if founder.history == VoterHistory::Lost => {
                "it has data, and its quorum files are gone".to_owned()
            }
            Ok(founder) if standings().filter(|other| other.voter.node == founder.voter.node).count() > 1 => {
                format!("another founder has the id {} too", founder.voter)
            }
            Ok(_) => return None,
        };
        Some(format!("{}{} ({problem})", seed.id.map_or(String::new(), |id| format!("node {id} at ")), seed.address))
    };
    let obstacles: Vec<String> = answers.iter().filter_map(obstacle).collect();
    let lost = standings().filter(|founder| founder.history == VoterHistory::Lost).count();
    if me.history == VoterHistory::Lost && lost == answers.len() {
        let problem = "every founder's quorum files are gone or damaged; check metadata.log.dir and its mount, or else \
                       run `floodmark quorum restore` on one of them";
        match answers {
            [_] => FormationStep::Fail(problem.to_owned()),
            _ => FormationStep::Wait(format!("a founder that has the quorum's files: {problem}")),
        }
    } else if me.history == VoterHistory::Lost {
        FormationStep::Wait(format!(
            "the quorum to admit this node: {DEFAULT_JOIN_ADVICE}; not ready: {}",
            obstacles.join(", ")
        ))
    } else if !obstacles.is_empty() {
        FormationStep::Wait(format!("every founder, to form the quorum; not ready: {}", obstacles.join(", ")))
    } else if standings().map(|founder| founder.voter).min() == Some(me.voter) {
        FormationStep::Bootstrap
    } else {
        FormationStep::Wait("the founder with the lowest id to form the quorum".to_owned())
    }
}
