//! A node's link to the active controller, wherever that is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use floodmark_host::{Address, watch};
use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::{BrokerIdAndEpoch, Decision};
use floodmark_raft::{QuorumId, QuorumStatus};
use floodmark_wire::{ApiError, ErrorCode, NodeId, native};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::protocol::{CallerHistory, ControlRequest, ControlResponse, ControllerRequest};
use crate::voter::METADATA_FETCH_WAIT;
use crate::{ControlPlane, QuorumReport, Voter, VoterSelector};

const INITIAL_BACKOFF: Duration = Duration::from_millis(2);
const LACKS_HISTORY: &str = "its history lacks metadata that this node has acted on";

/// Every call keeps trying until a controller answers; callers that cannot wait for ever add a timeout. Clones are
/// cheap.
#[derive(Clone)]
pub struct ControllerClient(Arc<ControllerClientState>);

struct ControllerClientState {
    control: ControlPlane,
    /// This node's own seat, if it has one. It hears of a new leader sooner than the heartbeats could say.
    voter: Option<Arc<Voter>>,
    /// Where a controller last answered, or was last said to be.
    controller_hint: watch::Sender<Option<Address>>,
    /// Why each address last failed.
    failures: Mutex<BTreeMap<Address, String>>,
    /// Whether the last controller to answer lacked metadata that this node has acted on.
    is_refusing_quorum: AtomicBool,
}

impl ControllerClient {
    pub fn new(control: &ControlPlane, voter: Option<Arc<Voter>>) -> Self {
        Self(Arc::new(ControllerClientState {
            control: control.clone(),
            voter,
            controller_hint: watch::Sender::new(None),
            failures: Mutex::default(),
            is_refusing_quorum: AtomicBool::new(false),
        }))
    }

    /// Has the controller decide. Returns its reply, and the version of an image that holds the outcome.
    pub async fn submit<D: Decision<Response: Send + 'static>>(
        &self,
        decision: D,
    ) -> Result<(D::Response, u64), ApiError> {
        self.request(ControllerRequest::Decide(decision.into())).await
    }

    /// The first of `images` to hold all that was decided before this call.
    pub async fn newest_image(
        &self,
        mut images: watch::Receiver<Arc<MetadataImage>>,
    ) -> Result<Arc<MetadataImage>, ApiError> {
        let version: u64 = self.request(ControllerRequest::NewestVersion).await?.0;
        Ok(images.wait_for(|image| (image.version >= version).then(|| image.clone())).await)
    }

    /// Ends once there is a controller whose history has all that this node has acted on.
    pub async fn confirm_history(&self) -> Result<(), ApiError> {
        self.request::<u64>(ControllerRequest::NewestVersion).await.map(drop)
    }

    pub async fn describe_quorum(&self) -> Result<QuorumReport, ApiError> {
        Ok(self.request(ControllerRequest::Describe).await?.0)
    }

    pub async fn add_voter(&self, seat: VoterSelector) -> Result<(), ApiError> {
        self.request(ControllerRequest::AddVoter(seat)).await.map(|(done, _)| done)
    }

    pub async fn remove_voter(&self, seat: VoterSelector) -> Result<(), ApiError> {
        self.request(ControllerRequest::RemoveVoter(seat)).await.map(|(done, _)| done)
    }

    /// Has `broker` made active whenever it is fenced and fit to serve. Ends only if another process has taken its id.
    pub async fn stay_active(self, broker: BrokerIdAndEpoch) {
        let (ControlPlane { config, watchdog: vitals, fatal, .. }, mut images) =
            (&self.0.control, self.0.control.metadata.watch_image());
        loop {
            images
                .wait_until(|image| {
                    broker
                        .find_registration(image)
                        .map_or(true, |record| record.is_reconciled && record.state.is_fenced())
                })
                .await;
            if !vitals.is_stuck()
                && let Err(error) = self
                    .request_with_retries::<()>(ControllerRequest::Activate(broker), config.timeouts.session_timeout)
                    .await
            {
                return fatal.raise(error);
            }
            let _ =
                timeout(config.timeouts.heartbeat_interval, images.wait_until(|image| broker.is_active(image))).await;
        }
    }

    /// Keeps the feed of a node outside the quorum up to date.
    pub async fn follow_metadata(self) {
        let ControlPlane { metadata: feed, config, fatal, health: pulse, .. } = &self.0.control;
        loop {
            let request = ControllerRequest::FetchMetadata(feed.image().version);
            let (quorum, news) =
                match self.request_with_retries(request, METADATA_FETCH_WAIT + config.timeouts.session_timeout).await {
                    Ok((reply, _)) => reply,
                    Err(error) => return fatal.raise(error),
                };
            pulse.set_quorum(quorum);
            if let Err(problem) = feed.apply_delta(news) {
                return fatal.raise(problem);
            }
        }
    }

    /// The active controller, as far as this node knows. Only voters do.
    pub fn controller_id(&self) -> Option<NodeId> {
        Some(NodeId(self.quorum_status()?.borrow().leader?.node))
    }

    /// `None` without the controller role.
    pub fn quorum_status(&self) -> Option<watch::Receiver<QuorumStatus>> {
        Some(self.0.voter.as_ref()?.quorum.status())
    }

    /// Whether this node's `metadata.log.dir` has turned out to be an older copy since the node started.
    pub fn is_voter_state_rolled_back(&self) -> bool {
        self.0.voter.as_ref().is_some_and(|voter| voter.is_state_rolled_back.load(SeqCst))
    }

    /// Completes "waiting for …" when no controller answers.
    pub fn describe_controller_search(&self) -> String {
        let failures: Vec<_> =
            self.0.failures.lock().iter().map(|(address, why)| format!("; {address}: {why}")).collect();
        format!("a controller, which takes a majority of the voters{}", failures.concat())
    }

    /// On the control plane, so that no pooled connection depends on a busy data thread.
    pub(crate) async fn request<T: DeserializeOwned + Send + 'static>(
        &self,
        request: ControllerRequest,
    ) -> Result<(T, u64), ApiError> {
        let (link, patience) = (self.clone(), 3 * self.0.control.config.timeouts.session_timeout);
        self.0.control.host.spawn(async move { link.request_with_retries(request, patience).await }).await
    }

    /// An attempt that gets no answer within `patience` is made again, so `request` may arrive more than once.
    /// Each such attempt doubles the patience, since a quorum on slow disks may need longer to commit.
    pub(crate) async fn request_with_retries<T: DeserializeOwned>(
        &self,
        request: ControllerRequest,
        mut patience: Duration,
    ) -> Result<(T, u64), ApiError> {
        let ControllerClientState { control, controller_hint: hint, failures, .. } = &*self.0;
        let seeds = control.config.initial_voters.iter().map(|seed| seed.address.clone());
        let (mut guesses, mut pause) = (seeds.cycle().skip(control.host.random() as usize % 64), INITIAL_BACKOFF);
        loop {
            let target = self.presumed_controller().or_else(|| guesses.next());
            if let Some(target) = &target {
                let reply = tokio::select! {
                    biased;
                    reply = timeout(patience, self.send_once(target, &request)) => reply,
                    () = self.until_controller_moves_from(Some(target)) => continue,
                };
                let reply = reply.unwrap_or_else(|_| {
                    patience = control.config.timeouts.stall_timeout().min(2 * patience);
                    Err("no answer".to_owned())
                });
                let (next, why) = match reply {
                    Ok(ControlResponse::Done { result, version }) => {
                        hint.send_if_different(Some(target.clone()));
                        failures.lock().clear();
                        self.accept_quorum(target);
                        let unreadable = |problem| {
                            ApiError::new(
                                ErrorCode::UnknownServerError,
                                format!("the controller's reply is unreadable: {problem}"),
                            )
                        };
                        return Ok((native::decode(&result?).map_err(unreadable)?, version));
                    }
                    Ok(ControlResponse::NotController(next)) => (next, "it is up, and not the controller".to_owned()),
                    Ok(ControlResponse::OtherQuorum) => (None, "it is the controller of another quorum".to_owned()),
                    Ok(ControlResponse::LacksHistory(quorum)) => {
                        self.refuse_quorum(target, quorum);
                        sleep(control.config.timeouts.heartbeat_interval).await;
                        (None, LACKS_HISTORY.to_owned())
                    }
                    Err(why) => (None, why),
                };
                hint.send_if_modified(|hint| {
                    (hint.is_none() || hint.as_ref() == Some(target)) && std::mem::replace(hint, next) != *hint
                });
                failures.lock().insert(target.clone(), why);
            }
            let _ = timeout(pause, self.until_controller_moves_from(self.presumed_controller().as_ref())).await;
            pause = (2 * pause).min(control.config.timeouts.tick_interval());
        }
    }

    async fn send_once(&self, target: &Address, request: &ControllerRequest) -> Result<ControlResponse, String> {
        let ControlPlane { metadata: feed, peers, health: pulse, .. } = &self.0.control;
        let quorum = match (&self.0.voter, request) {
            (Some(voter), _) => voter.quorum.id(),
            // This is how a node outside the quorum comes to be tied to a restored one.
            (None, ControllerRequest::FetchMetadata(_)) => None,
            (None, _) => pulse.quorum(),
        };
        let request = ControlRequest::Controller(
            CallerHistory { quorum, applied_metadata: feed.applied_metadata() },
            request.clone(),
        );
        match &self.0.voter {
            Some(voter) if voter.address == *target => Ok(voter.handle(request).await),
            _ => peers.call(target, &request).await.map_err(|error| error.to_string()),
        }
    }

    fn refuse_quorum(&self, controller: &Address, quorum: Option<QuorumId>) {
        // A voter goes on hearing its own quorum, in which it still has duties.
        if self.0.voter.is_none() {
            self.0.control.health.set_refused_quorum(quorum);
        }
        if !self.0.is_refusing_quorum.swap(true, Relaxed) {
            tracing::error!(
                "this node refuses the quorum at {controller}: {LACKS_HISTORY}, as when the controllers have started \
                 without their files or from an older copy. Nothing is changed or deleted. This node goes on by itself \
                 once the controllers have their files back, or after `floodmark quorum restore`"
            );
        }
    }

    fn accept_quorum(&self, controller: &Address) {
        if self.0.is_refusing_quorum.swap(false, Relaxed) {
            self.0.control.health.set_refused_quorum(None);
            tracing::info!("the quorum at {controller} has all that this node has acted on, and this node follows it");
        }
    }

    pub(crate) fn presumed_controller(&self) -> Option<Address> {
        let by_heartbeats = self.0.control.health.view().controller.clone();
        let by_own_seat = || self.0.voter.as_ref().and_then(|voter| voter.leader_address());
        by_heartbeats.or_else(by_own_seat).or_else(|| self.0.controller_hint.borrow().clone())
    }

    /// Ends when the controller is believed to be somewhere other than `known`.
    async fn until_controller_moves_from(&self, known: Option<&Address>) {
        let (mut hint, mut status) = (self.0.controller_hint.subscribe(), self.quorum_status());
        let mut outlooks = self.0.control.health.watch_view();
        while self.presumed_controller().is_none_or(|believed| Some(&believed) == known) {
            tokio::select! {
                biased;
                () = hint.next_change() => {}
                () = outlooks.next_change() => {}
                Some(()) = OptionFuture::from(status.as_mut().map(watch::Receiver::next_change)) => {}
            }
        }
    }
}
