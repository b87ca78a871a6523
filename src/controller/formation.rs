//! How a voter comes to be in the quorum, with no format step.
//!
//! The founders form the quorum only when every one of them says that it is empty. Otherwise two wiped nodes out of
//! three could found a new cluster, and the survivor would delete its data to match. Everyone else joins.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use floodmark_config::Seed;
use floodmark_host::Address;
use floodmark_raft::Status;
use floodmark_wire::{ApiError, ErrorCode, NodeId, native};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::protocol::{History, Reply, Request, Seat, Standing};
use crate::{Link, Voter, explain_wait};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const USUAL_OBSTACLE: &str = "that takes a majority of its voters";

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
        let reason = Mutex::new("the other founders of the quorum".to_owned());
        let is_owed_vote = explain_wait(self.found_or_join(link, &reason), || reason.lock().clone()).await;
        if is_owed_vote {
            let seat = Seat { id: NodeId(self.quorum.voter().node), directory: None };
            while link.add_voter(seat).await.is_err_and(|error| error.code() != ErrorCode::DuplicateVoter) {
                sleep(self.control.config.timers.heartbeat_interval).await;
            }
        }
        let mut status = self.quorum.status();
        let has_leader = explain_wait(status.wait_until(|status| status.leader.is_some()), || link.describe_search());
        tokio::join!(biased; has_leader, self.stay_joined(link));
    }

    async fn stay_joined(&self, link: &Link) {
        let session_timeout = self.control.config.timers.session_timeout;
        loop {
            sleep(session_timeout).await;
            // No leader calls on a node that was dropped while it was away, or that a restored quorum has never had.
            if self.quorum.time_without_leader() > 3 * session_timeout {
                let outcome = self.ask_to_join(link).await;
                tracing::debug!("asked to join the quorum: {outcome:?}");
            }
        }
    }

    async fn ask_to_join(&self, link: &Link) -> Result<(), ApiError> {
        link.ask::<()>(Request::Join(self.quorum.voter(), self.address.clone())).await.map(drop)
    }

    /// Returns whether it had to give up a vote to get in.
    async fn found_or_join(&self, link: &Link, reason: &Mutex<String>) -> bool {
        let (mut is_owed_vote, mut obstacle) = (false, USUAL_OBSTACLE.to_owned());
        let (me, mut status, mut pause) = (self.quorum.voter(), self.quorum.status(), FIRST_PAUSE);
        let is_seated = |status: &Status| {
            status.addresses.contains_key(&me)
                && status.voters.iter().all(|voter| voter.node != me.node || *voter == me)
        };
        while !is_seated(&status.borrow()) {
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
                    is_owed_vote |= self.shed_forgotten_seat(link).await;
                    let refusal = self.ask_to_join(link).await.err().and_then(|refusal| refusal.message);
                    obstacle = refusal.unwrap_or(USUAL_OBSTACLE.to_owned());
                }
                Step::Wait(what) => *reason.lock() = what,
                Step::Fail(problem) => {
                    self.control.fatal.raise(problem);
                    break;
                }
            }
            let _ = timeout(pause, status.wait_until(is_seated)).await;
            pause = (pause * 3 / 2).min(self.control.config.timers.heartbeat_interval);
        }
        is_owed_vote
    }

    /// Returns whether that seat had a vote.
    async fn shed_forgotten_seat(&self, link: &Link) -> bool {
        if !self.has_amnesia.load(SeqCst) {
            return false;
        }
        let me = self.quorum.voter();
        let Ok(report) = link.describe_quorum().await else { return false };
        let had_vote = report.voters.iter().any(|voter| voter.directory.0 == me.directory);
        self.has_amnesia.store(link.ask::<()>(Request::Forget(me)).await.is_err(), SeqCst);
        had_vote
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
    if me.history == History::Lost
        && standings().filter(|founder| founder.history == History::Lost).count() == answers.len()
    {
        Step::Fail(
            "the data directories belong to a cluster whose quorum files are gone; check metadata.log.dir".to_owned(),
        )
    } else if !obstacles.is_empty() {
        Step::Wait(format!("every founder, to form the quorum; not ready: {}", obstacles.join(", ")))
    } else if standings().map(|founder| founder.voter).min() == Some(me.voter) {
        Step::Found
    } else {
        Step::Wait("the founder with the lowest id to form the quorum".to_owned())
    }
}
