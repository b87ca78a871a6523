//! How a voter comes to be in the quorum, with no format step.
//!
//! The founders form the quorum only when every one of them says that it is empty. Otherwise two wiped nodes out of
//! three could found a new cluster, and the survivor would delete its data to match. Everyone else joins.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use floodmark_config::Seed;
use floodmark_host::Address;
use floodmark_raft::Status;
use floodmark_wire::{ApiError, NodeId, native};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::protocol::{ControllerRequest, History, Reply, Request, Standing};
use crate::{Link, Voter, explain_wait};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const USUAL_OBSTACLE: &str = "that takes a majority of its voters, with their files intact; if there is none any more, \
                              run `floodmark quorum restore` on the voter with the newest metadata";
/// How many session timeouts a member does without a leader before it looks for another way into a quorum.
const LEADERLESS_SESSIONS: u32 = 3;

/// What the founders' answers call for.
#[derive(Debug, PartialEq, Eq)]
enum Step {
    Found,
    Join,
    Wait(String),
    Fail(String),
}

impl Voter {
    /// Brings this node into the quorum, and keeps it there.
    pub async fn take_seat(&self, link: &Link) {
        loop {
            let reason = tokio::select! {
                biased;
                () = self.quorum.went_back() => {
                    self.has_gone_back.store(true, SeqCst);
                    "another voter has seen this one's journal go further than it does now"
                }
                () = self.until_superseded() => "this voter's quorum has no majority, and a restored one has taken its place",
                () = self.stay_joined(link) => return,
            };
            if let Err(error) = self.quorum.start_over(reason.to_owned()).await {
                return self.control.fatal.raise(error);
            }
        }
    }

    /// Ends only if the node cannot go on.
    async fn stay_joined(&self, link: &Link) {
        let mut status = self.quorum.status();
        loop {
            let reason = Mutex::new("the other founders of the quorum".to_owned());
            if let Err(problem) = explain_wait(self.found_or_join(link, &reason), || reason.lock().clone()).await {
                return self.control.fatal.raise(problem);
            }
            let mut leaders = self.quorum.status();
            let has_leader =
                explain_wait(leaders.wait_until(|status| status.leader.is_some()), || link.describe_search());
            tokio::select! {
                biased;
                // A voter that returns with an earlier identity learns only as it catches up that it was replaced.
                () = status.wait_until(|status| !self.is_seated(status)) => {}
                _ = async { tokio::join!(biased; has_leader, self.ask_to_join_while_leaderless(link)) } => {}
            }
        }
    }

    /// No leader calls on a node that was dropped while it was away.
    async fn ask_to_join_while_leaderless(&self, link: &Link) {
        let session_timeout = self.control.config.timers.session_timeout;
        loop {
            sleep(session_timeout).await;
            if self.quorum.time_without_leader() > LEADERLESS_SESSIONS * session_timeout {
                let outcome = self.ask_to_join(link).await;
                tracing::debug!("asked to join the quorum: {outcome:?}");
            }
        }
    }

    /// Ends once this node's quorum has long had no majority, while one that was restored since then answers.
    async fn until_superseded(&self) {
        let pulse = &self.control.pulse;
        let mut sessions = 0;
        while sessions < LEADERLESS_SESSIONS {
            sleep(self.control.config.timers.session_timeout).await;
            let voters = self.quorum.status().borrow().voters.clone();
            let heard = pulse.count_heard(|id| voters.iter().any(|voter| voter.node == id.0));
            let has_lost_controller = pulse.outlook().has_lost_controller;
            let is_superseded = has_lost_controller && 2 * heard <= voters.len() && pulse.hears_later_restore();
            sessions = if is_superseded { sessions + 1 } else { 0 };
        }
    }

    /// Whether this node is a member, and no other identity of it has a vote.
    fn is_seated(&self, status: &Status) -> bool {
        let me = self.quorum.voter();
        status.addresses.contains_key(&me) && status.voters.iter().all(|voter| voter.node != me.node || *voter == me)
    }

    async fn ask_to_join(&self, link: &Link) -> Result<(), ApiError> {
        link.ask::<()>(ControllerRequest::Join(self.quorum.voter(), self.address.clone())).await.map(drop)
    }

    async fn found_or_join(&self, link: &Link, reason: &Mutex<String>) -> Result<(), String> {
        let mut obstacle = USUAL_OBSTACLE.to_owned();
        let mut status = self.quorum.status();
        let mut pause = FIRST_PAUSE;
        while !self.is_seated(&status.borrow()) {
            let answers = self.probe_founders().await;
            match next_step(self.standing(), &answers) {
                Step::Found => {
                    let founders = answers
                        .into_iter()
                        .filter_map(|(seed, answer)| Some((answer.ok()?.voter, seed.address.to_string())));
                    if let Err(error) = self.quorum.found(founders.collect()).await {
                        *reason.lock() = format!("a chance to found the quorum: {error}");
                    }
                }
                Step::Join => {
                    *reason.lock() = format!("the quorum to admit this node: {obstacle}");
                    let refusal = self.ask_to_join(link).await.err().and_then(|refusal| refusal.message);
                    obstacle = refusal.unwrap_or(USUAL_OBSTACLE.to_owned());
                }
                Step::Wait(what) => *reason.lock() = what,
                Step::Fail(problem) => return Err(problem),
            }
            let _ = timeout(pause, status.wait_until(|status| self.is_seated(status))).await;
            pause = (pause * 3 / 2).min(self.control.config.timers.heartbeat_interval);
        }
        Ok(())
    }

    async fn probe_founders(&self) -> Vec<(Seed, Result<Standing, String>)> {
        let (me, seeds) = (self.standing(), &self.control.config.seeds);
        if seeds.is_empty() {
            return vec![(Seed { id: None, address: self.address.clone() }, Ok(me))];
        }
        let probe = |seed: Seed| async move {
            let answer = if seed.id == Some(NodeId(me.voter.node)) { Ok(me) } else { self.probe(&seed.address).await };
            (seed, answer)
        };
        join_all(seeds.iter().cloned().map(probe)).await
    }

    pub(crate) async fn probe(&self, address: &Address) -> Result<Standing, String> {
        let call = self.control.peers.call(address, &Request::Probe);
        match timeout(self.control.config.timers.session_timeout, call).await {
            Ok(Ok(Reply::Done { result: Ok(standing), .. })) => {
                native::decode(&standing).map_err(|error| error.to_string())
            }
            Ok(Err(error)) => Err(error.to_string()),
            _ => Err("no answer".to_owned()),
        }
    }
}

fn next_step(me: Standing, answers: &[(Seed, Result<Standing, String>)]) -> Step {
    let standings = || answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    if me.history == History::InQuorum || standings().any(|founder| founder.history == History::InQuorum) {
        return Step::Join;
    }
    let obstacle = |(seed, answer): &(Seed, Result<Standing, String>)| {
        let problem = match answer {
            Err(error) => error.clone(),
            Ok(founder) if seed.id.is_some_and(|id| id.0 != founder.voter.node) => {
                format!("node {} answers there", founder.voter)
            }
            Ok(founder) if founder.history == History::Lost => "it has data, and its quorum files are gone".to_owned(),
            Ok(founder) if standings().filter(|other| other.voter.node == founder.voter.node).count() > 1 => {
                format!("another founder has the id {} too", founder.voter)
            }
            Ok(_) => return None,
        };
        Some(format!("{}{} ({problem})", seed.id.map_or(String::new(), |id| format!("node {id} at ")), seed.address))
    };
    let obstacles: Vec<String> = answers.iter().filter_map(obstacle).collect();
    let lost = standings().filter(|founder| founder.history == History::Lost).count();
    if me.history == History::Lost && lost == answers.len() {
        let problem = "every founder's quorum files are gone or damaged; check metadata.log.dir and its mount, or else \
                       run `floodmark quorum restore` on one of them";
        match answers {
            [_] => Step::Fail(problem.to_owned()),
            _ => Step::Wait(format!("a founder that has the quorum's files: {problem}")),
        }
    } else if me.history == History::Lost {
        Step::Wait(format!("the quorum to admit this node: {USUAL_OBSTACLE}; not ready: {}", obstacles.join(", ")))
    } else if !obstacles.is_empty() {
        Step::Wait(format!("every founder, to form the quorum; not ready: {}", obstacles.join(", ")))
    } else if standings().map(|founder| founder.voter).min() == Some(me.voter) {
        Step::Found
    } else {
        Step::Wait("the founder with the lowest id to form the quorum".to_owned())
    }
}
