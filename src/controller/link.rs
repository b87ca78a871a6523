//! A node's link to the active controller, wherever that is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use floodmark_host::{Address, watch};
use floodmark_metadata::Image;
use floodmark_metadata::decide::{BrokerLife, Decision};
use floodmark_raft::{QuorumId, Status};
use floodmark_wire::{ApiError, ErrorCode, NodeId, native};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::protocol::{Caller, ControllerRequest, Reply, Request};
use crate::voter::FOLLOW_WAIT;
use crate::{Control, QuorumReport, Seat, Voter};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LACKS_HISTORY: &str = "its history lacks metadata that this node has acted on";

/// Every call keeps trying until a controller answers; callers that cannot wait for ever add a timeout. Clones are
/// cheap.
#[derive(Clone)]
pub struct Link(Arc<Inner>);

struct Inner {
    control: Control,
    /// This node's own seat, if it has one. It hears of a new leader sooner than the heartbeats could say.
    voter: Option<Arc<Voter>>,
    /// Where a controller last answered, or was last said to be.
    hint: watch::Sender<Option<Address>>,
    /// Why each address last failed.
    failures: Mutex<BTreeMap<Address, String>>,
    /// Whether the last controller to answer lacked metadata that this node has acted on.
    is_refusing: AtomicBool,
}

impl Link {
    pub fn new(control: &Control, voter: Option<Arc<Voter>>) -> Self {
        Self(Arc::new(Inner {
            control: control.clone(),
            voter,
            hint: watch::Sender::new(None),
            failures: Mutex::default(),
            is_refusing: AtomicBool::new(false),
        }))
    }

    /// Has the controller decide. Returns its reply, and the version of an image that holds the outcome.
    pub async fn submit<D: Decision<Reply: Send + 'static>>(&self, decision: D) -> Result<(D::Reply, u64), ApiError> {
        self.ask(ControllerRequest::Decide(decision.into())).await
    }

    /// The first of `images` to hold all that was decided before this call.
    pub async fn newest_image(&self, mut images: watch::Receiver<Arc<Image>>) -> Result<Arc<Image>, ApiError> {
        let version: u64 = self.ask(ControllerRequest::NewestVersion).await?.0;
        Ok(images.wait_for(|image| (image.version >= version).then(|| image.clone())).await)
    }

    /// Ends once there is a controller whose history has all that this node has acted on.
    pub async fn confirm_history(&self) -> Result<(), ApiError> {
        self.ask::<u64>(ControllerRequest::NewestVersion).await.map(drop)
    }

    pub async fn describe_quorum(&self) -> Result<QuorumReport, ApiError> {
        Ok(self.ask(ControllerRequest::Describe).await?.0)
    }

    pub async fn add_voter(&self, seat: Seat) -> Result<(), ApiError> {
        self.ask(ControllerRequest::AddVoter(seat)).await.map(|(done, _)| done)
    }

    pub async fn remove_voter(&self, seat: Seat) -> Result<(), ApiError> {
        self.ask(ControllerRequest::RemoveVoter(seat)).await.map(|(done, _)| done)
    }

    /// Has `broker` made active whenever it is fenced and fit to serve. Ends only if another process has taken its id.
    pub async fn stay_active(self, broker: BrokerLife) {
        let (Control { config, vitals, fatal, .. }, mut images) = (&self.0.control, self.0.control.feed.images());
        loop {
            images
                .wait_until(|image| {
                    broker.find(image).map_or(true, |record| record.is_swept && record.state.is_fenced())
                })
                .await;
            if !vitals.is_stuck()
                && let Err(error) =
                    self.call::<()>(ControllerRequest::Activate(broker), config.timers.session_timeout).await
            {
                return fatal.raise(error);
            }
            let _ = timeout(config.timers.heartbeat_interval, images.wait_until(|image| broker.is_active(image))).await;
        }
    }

    /// Keeps the feed of a node outside the quorum up to date.
    pub async fn follow_metadata(self) {
        let Control { feed, config, fatal, pulse, .. } = &self.0.control;
        loop {
            let request = ControllerRequest::Follow(feed.image().version);
            let (quorum, news) = match self.call(request, FOLLOW_WAIT + config.timers.session_timeout).await {
                Ok((reply, _)) => reply,
                Err(error) => return fatal.raise(error),
            };
            pulse.tie_to(quorum);
            if let Err(problem) = feed.take_news(news) {
                return fatal.raise(problem);
            }
        }
    }

    /// The active controller, as far as this node knows. Only voters do.
    pub fn controller_id(&self) -> Option<NodeId> {
        Some(NodeId(self.quorum_status()?.borrow().leader?.node))
    }

    /// `None` without the controller role.
    pub fn quorum_status(&self) -> Option<watch::Receiver<Status>> {
        Some(self.0.voter.as_ref()?.quorum.status())
    }

    /// Whether this node's `metadata.log.dir` has turned out to be an older copy since the node started.
    pub fn has_voter_gone_back(&self) -> bool {
        self.0.voter.as_ref().is_some_and(|voter| voter.has_gone_back.load(SeqCst))
    }

    /// Completes "waiting for …" when no controller answers.
    pub fn describe_search(&self) -> String {
        let failures: Vec<_> =
            self.0.failures.lock().iter().map(|(address, why)| format!("; {address}: {why}")).collect();
        format!("a controller, which takes a majority of the voters{}", failures.concat())
    }

    /// On the control plane, so that no pooled connection depends on a busy data thread.
    pub(crate) async fn ask<T: DeserializeOwned + Send + 'static>(
        &self,
        request: ControllerRequest,
    ) -> Result<(T, u64), ApiError> {
        let (link, patience) = (self.clone(), 3 * self.0.control.config.timers.session_timeout);
        self.0.control.host.spawn(async move { link.call(request, patience).await }).await
    }

    /// An attempt that gets no answer within `patience` is made again, so `request` may arrive more than once.
    /// Each such attempt doubles the patience, since a quorum on slow disks may need longer to commit.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        request: ControllerRequest,
        mut patience: Duration,
    ) -> Result<(T, u64), ApiError> {
        let Inner { control, hint, failures, .. } = &*self.0;
        let seeds = control.config.seeds.iter().map(|seed| seed.address.clone());
        let (mut guesses, mut pause) = (seeds.cycle().skip(control.host.random() as usize % 64), FIRST_PAUSE);
        loop {
            let target = self.believed_controller().or_else(|| guesses.next());
            if let Some(target) = &target {
                let reply = tokio::select! {
                    biased;
                    reply = timeout(patience, self.send(target, &request)) => reply,
                    () = self.controller_moved_from(Some(target)) => continue,
                };
                let reply = reply.unwrap_or_else(|_| {
                    patience = control.config.timers.longest_stall().min(2 * patience);
                    Err("no answer".to_owned())
                });
                let (next, why) = match reply {
                    Ok(Reply::Done { result, version }) => {
                        hint.send_if_different(Some(target.clone()));
                        failures.lock().clear();
                        self.note_acceptance(target);
                        let unreadable = |problem| {
                            ApiError::new(
                                ErrorCode::UnknownServerError,
                                format!("the controller's reply is unreadable: {problem}"),
                            )
                        };
                        return Ok((native::decode(&result?).map_err(unreadable)?, version));
                    }
                    Ok(Reply::NotController(next)) => (next, "it is up, and not the controller".to_owned()),
                    Ok(Reply::OtherQuorum) => (None, "it is the controller of another quorum".to_owned()),
                    Ok(Reply::LacksHistory(quorum)) => {
                        self.note_refusal(target, quorum);
                        sleep(control.config.timers.heartbeat_interval).await;
                        (None, LACKS_HISTORY.to_owned())
                    }
                    Err(why) => (None, why),
                };
                hint.send_if_modified(|hint| {
                    (hint.is_none() || hint.as_ref() == Some(target)) && std::mem::replace(hint, next) != *hint
                });
                failures.lock().insert(target.clone(), why);
            }
            let _ = timeout(pause, self.controller_moved_from(self.believed_controller().as_ref())).await;
            pause = (2 * pause).min(control.config.timers.tick());
        }
    }

    async fn send(&self, target: &Address, request: &ControllerRequest) -> Result<Reply, String> {
        let Control { feed, peers, pulse, .. } = &self.0.control;
        let quorum = match (&self.0.voter, request) {
            (Some(voter), _) => voter.quorum.id(),
            // This is how a node outside the quorum comes to be tied to a restored one.
            (None, ControllerRequest::Follow(_)) => None,
            (None, _) => pulse.quorum(),
        };
        let request = Request::Controller(Caller { quorum, acted_on: feed.acted_on() }, request.clone());
        match &self.0.voter {
            Some(voter) if voter.address == *target => Ok(voter.handle(request).await),
            _ => peers.call(target, &request).await.map_err(|error| error.to_string()),
        }
    }

    fn note_refusal(&self, controller: &Address, quorum: Option<QuorumId>) {
        // A voter goes on hearing its own quorum, in which it still has duties.
        if self.0.voter.is_none() {
            self.0.control.pulse.set_refused(quorum);
        }
        if !self.0.is_refusing.swap(true, Relaxed) {
            tracing::error!(
                "this node refuses the quorum at {controller}: {LACKS_HISTORY}, as when the controllers have started \
                 without their files or from an older copy. Nothing is changed or deleted. This node goes on by itself \
                 once the controllers have their files back, or after `floodmark quorum restore`"
            );
        }
    }

    fn note_acceptance(&self, controller: &Address) {
        if self.0.is_refusing.swap(false, Relaxed) {
            self.0.control.pulse.set_refused(None);
            tracing::info!("the quorum at {controller} has all that this node has acted on, and this node follows it");
        }
    }

    pub(crate) fn believed_controller(&self) -> Option<Address> {
        let by_heartbeats = self.0.control.pulse.outlook().controller.clone();
        let by_own_seat = || self.0.voter.as_ref().and_then(|voter| voter.leader_address());
        by_heartbeats.or_else(by_own_seat).or_else(|| self.0.hint.borrow().clone())
    }

    /// Ends when the controller is believed to be somewhere other than `known`.
    async fn controller_moved_from(&self, known: Option<&Address>) {
        let (mut hint, mut status) = (self.0.hint.subscribe(), self.quorum_status());
        let mut outlooks = self.0.control.pulse.outlooks();
        while self.believed_controller().is_none_or(|believed| Some(&believed) == known) {
            tokio::select! {
                biased;
                () = hint.next_change() => {}
                () = outlooks.next_change() => {}
                Some(()) = OptionFuture::from(status.as_mut().map(watch::Receiver::next_change)) => {}
            }
        }
    }
}
