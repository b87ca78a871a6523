//! A node's client for the active controller. It finds out which voter that is, and retries until it gets a response.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use floodmark_host::{Address, Task, watch};
use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::{BrokerIdAndEpoch, Decision};
use floodmark_metadata::timeline::Actor;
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

/// Sends requests to the active controller. Every call keeps trying until a controller responds, so a caller that
/// cannot wait forever must add a timeout. Clones are cheap.
#[derive(Clone)]
pub struct ControllerClient(Arc<ControllerClientState>);

struct ControllerClientState {
    control: ControlPlane,
    /// This node's voter, if it has the controller role. Raft tells it of a new leader even without heartbeats.
    voter: Option<Arc<Voter>>,
    /// The address at which a controller last responded, or was last said to be.
    controller_hint: watch::Sender<Option<Address>>,
    /// Why the last attempt at each address failed.
    failures: Mutex<BTreeMap<Address, String>>,
    /// Whether the last controller to respond lacked metadata that this node has acted on.
    is_refusing_quorum: AtomicBool,
}

/// The controller's response to a request that succeeded.
struct EncodedResponse {
    body: Bytes,
    /// A metadata version that includes the request's changes.
    version: u64,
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

    /// Has the controller run `decision`. Returns its response, and a metadata version that includes its changes.
    pub async fn submit<D: Decision<Response: Send + 'static>>(
        &self,
        decision: D,
    ) -> Result<(D::Response, u64), ApiError> {
        self.submit_for(None, decision).await
    }

    /// Like [`Self::submit`], on behalf of a client.
    pub async fn submit_for<D: Decision<Response: Send + 'static>>(
        &self,
        actor: Option<Actor>,
        decision: D,
    ) -> Result<(D::Response, u64), ApiError> {
        self.request(ControllerRequest::Decide(decision.into(), actor)).await
    }

    /// Waits for the first of `images` that holds everything which was committed before this call.
    pub async fn newest_image(
        &self,
        mut images: watch::Receiver<Arc<MetadataImage>>,
    ) -> Result<Arc<MetadataImage>, ApiError> {
        let (version, _): (u64, _) = self.request(ControllerRequest::NewestVersion).await?;
        Ok(images.wait_for(|image| (image.version >= version).then(|| image.clone())).await)
    }

    /// Waits until there is a controller whose history includes all the metadata that this node has acted on.
    pub async fn confirm_history(&self) -> Result<(), ApiError> {
        self.request::<u64>(ControllerRequest::NewestVersion).await.map(drop)
    }

    pub async fn describe_quorum(&self) -> Result<QuorumReport, ApiError> {
        self.request(ControllerRequest::Describe).await.map(|(report, _)| report)
    }

    pub async fn add_voter(&self, selector: VoterSelector) -> Result<(), ApiError> {
        self.request(ControllerRequest::AddVoter(selector)).await.map(|(done, _)| done)
    }

    pub async fn remove_voter(&self, selector: VoterSelector) -> Result<(), ApiError> {
        self.request(ControllerRequest::RemoveVoter(selector)).await.map(|(done, _)| done)
    }

    pub async fn remove_learner(&self, id: NodeId) -> Result<(), ApiError> {
        self.request(ControllerRequest::RemoveLearner(id)).await.map(|(done, _)| done)
    }

    /// Asks the controller to activate `broker` whenever it is fenced and fit to serve. If another process has
    /// registered with the broker's id, this stops the node and returns.
    pub(crate) async fn stay_active(self, broker: BrokerIdAndEpoch) {
        let ControlPlane { timeouts, watchdog, fatal, metadata, .. } = &self.0.control;
        let mut images = metadata.watch_image();
        let should_request = |image: &MetadataImage| match broker.find_registration(image) {
            Ok(registration) => registration.is_reconciled && registration.state.is_fenced(),
            // The controller will refuse the request, with the error that stops this node.
            Err(_) => true,
        };
        loop {
            images.wait_until(|image| should_request(image)).await;
            if !watchdog.is_stuck()
                && let Err(error) =
                    self.request_with_retries(ControllerRequest::Activate(broker), timeouts.session_timeout).await
            {
                fatal.raise(error);
                return;
            }
            // If the broker is still not active after this wait, the loop asks again.
            let _ = timeout(timeouts.heartbeat_interval, images.wait_until(|image| broker.is_active(image))).await;
        }
    }

    /// Fetches the committed metadata from the controller by long polling, for a node that is not in the quorum.
    pub(crate) async fn follow_metadata(self) {
        let ControlPlane { metadata, timeouts, fatal, health, .. } = &self.0.control;
        loop {
            let request = ControllerRequest::FetchMetadata(metadata.image().version);
            let attempt_timeout = METADATA_FETCH_WAIT + timeouts.session_timeout;
            let (quorum, delta) =
                match self.request_with_retries(request, attempt_timeout).await.and_then(decode_response) {
                    Ok((response, _)) => response,
                    Err(error) => {
                        fatal.raise(error);
                        return;
                    }
                };
            health.set_quorum(quorum);
            if let Err(problem) = metadata.apply_delta(delta) {
                fatal.raise(problem);
                return;
            }
        }
    }

    /// The id of the active controller, if this node knows it. Only a node with the controller role can.
    pub fn controller_id(&self) -> Option<NodeId> {
        Some(NodeId(self.quorum_status()?.borrow().leader?.node))
    }

    /// Watches this node's Raft status. `None` if the node lacks the controller role.
    pub fn quorum_status(&self) -> Option<watch::Receiver<QuorumStatus>> {
        Some(self.0.voter.as_ref()?.quorum.status())
    }

    /// Whether this node has the controller role but no vote yet, as after its disk was wiped.
    pub fn awaits_vote(&self) -> bool {
        self.0.voter.as_ref().is_some_and(|voter| !voter.quorum.stable_voters().contains(&voter.quorum.voter()))
    }

    /// Whether this node's `metadata.log.dir` has turned out to be an older copy since the node started.
    pub fn is_voter_state_rolled_back(&self) -> bool {
        self.0.voter.as_ref().is_some_and(|voter| voter.is_state_rolled_back.load(SeqCst))
    }

    /// Says why no controller has responded, in words that complete "waiting for …".
    pub fn describe_controller_search(&self) -> String {
        let failures: Vec<_> =
            self.0.failures.lock().iter().map(|(address, reason)| format!("; {address}: {reason}")).collect();
        format!("a controller, which needs a majority of the voters{}", failures.concat())
    }

    /// Sends `request` until a controller responds. Returns the response and its metadata version.
    pub(crate) async fn request<T: DeserializeOwned>(&self, request: ControllerRequest) -> Result<(T, u64), ApiError> {
        decode_response(self.spawn_request(request).await?)
    }

    /// Starts sending `request` on the control plane, so that no pooled connection depends on a busy data thread.
    ///
    /// This is not generic, so the controller's code that it reaches is compiled once, not once for each kind of
    /// response.
    fn spawn_request(&self, request: ControllerRequest) -> Task<Result<EncodedResponse, ApiError>> {
        let client = self.clone();
        let attempt_timeout = 3 * self.0.control.timeouts.session_timeout;
        self.0.control.host.spawn(async move { client.request_with_retries(request, attempt_timeout).await })
    }

    /// Sends `request` to the presumed controller, or else to each initial voter in rotation, until one responds.
    ///
    /// An attempt with no response within `attempt_timeout` is made again, so `request` may arrive more than once. Each
    /// such attempt doubles the timeout, since a quorum on slow disks may need longer to commit.
    async fn request_with_retries(
        &self,
        request: ControllerRequest,
        mut attempt_timeout: Duration,
    ) -> Result<EncodedResponse, ApiError> {
        let ControllerClientState { control, controller_hint, failures, .. } = &*self.0;
        let initial_voters = control.config.initial_voters.iter().map(|initial_voter| initial_voter.address.clone());
        let mut guesses = initial_voters.cycle().skip(control.host.random() as usize % 64);
        let mut backoff = INITIAL_BACKOFF;
        loop {
            let target = self.presumed_controller().or_else(|| guesses.next());
            if let Some(target) = &target {
                let response = tokio::select! {
                    biased;
                    response = timeout(attempt_timeout, self.send_once(target, &request)) => response,
                    () = self.until_controller_moves_from(Some(target)) => continue,
                };
                let response = match response {
                    Ok(response) => response,
                    Err(_timed_out) => {
                        attempt_timeout = control.timeouts.stall_timeout().min(2 * attempt_timeout);
                        Err("no answer".to_owned())
                    }
                };
                let (redirect, reason) = match response {
                    Ok(ControlResponse::Done { result, version }) => {
                        controller_hint.send_if_different(Some(target.clone()));
                        failures.lock().clear();
                        self.accept_quorum(target);
                        return Ok(EncodedResponse { body: result?, version });
                    }
                    Ok(ControlResponse::NotController(redirect)) => {
                        (redirect, "it is up, and not the controller".to_owned())
                    }
                    Ok(ControlResponse::OtherQuorum) => (None, "it is the controller of another quorum".to_owned()),
                    Ok(ControlResponse::LacksHistory(quorum)) => {
                        self.refuse_quorum(target, quorum);
                        sleep(control.timeouts.heartbeat_interval).await;
                        (None, LACKS_HISTORY.to_owned())
                    }
                    Err(reason) => (None, reason),
                };
                controller_hint.send_if_modified(|hint| {
                    // A hint for another address came from a concurrent request, and may be newer than this failure.
                    let may_replace = hint.is_none() || hint.as_ref() == Some(target);
                    let is_modified = may_replace && *hint != redirect;
                    if is_modified {
                        *hint = redirect;
                    }
                    is_modified
                });
                failures.lock().insert(target.clone(), reason);
            }
            // Try again after the back-off, or as soon as the controller is thought to be somewhere else.
            let _ = timeout(backoff, self.until_controller_moves_from(self.presumed_controller().as_ref())).await;
            backoff = (2 * backoff).min(control.timeouts.tick_interval());
        }
    }

    /// Makes one attempt. A request to this node's own voter does not go over the network.
    async fn send_once(&self, target: &Address, request: &ControllerRequest) -> Result<ControlResponse, String> {
        let ControlPlane { metadata, peers, health, .. } = &self.0.control;
        let quorum = match (&self.0.voter, request) {
            (Some(voter), _) => voter.quorum.id(),
            // A metadata fetch names no quorum, which is how a node outside the quorum comes to follow a restored one.
            (None, ControllerRequest::FetchMetadata(_)) => None,
            (None, _) => health.quorum(),
        };
        let request = ControlRequest::Controller(
            CallerHistory { quorum, applied_metadata: metadata.applied_metadata() },
            request.clone(),
        );
        match &self.0.voter {
            Some(voter) if voter.address == *target => Ok(voter.handle(request).await),
            _ => peers.call(target, &request).await.map_err(|error| error.to_string()),
        }
    }

    /// Records that the controller's history lacks metadata which this node has acted on, and logs that once.
    fn refuse_quorum(&self, controller: &Address, quorum: Option<QuorumId>) {
        // A voter goes on listening to its own quorum, in which it still has duties.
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

    /// Ends any refusal, now that a controller with the right history has responded.
    fn accept_quorum(&self, controller: &Address) {
        if self.0.is_refusing_quorum.swap(false, Relaxed) {
            self.0.control.health.set_refused_quorum(None);
            tracing::info!("the quorum at {controller} has all that this node has acted on, and this node follows it");
        }
    }

    /// The best guess at the controller's address: from heartbeats, else from Raft, else from the last response.
    pub(crate) fn presumed_controller(&self) -> Option<Address> {
        let by_heartbeats = self.0.control.health.view().controller.clone();
        let by_own_voter = || self.0.voter.as_ref().and_then(|voter| voter.leader_address());
        by_heartbeats.or_else(by_own_voter).or_else(|| self.0.controller_hint.borrow().clone())
    }

    /// Waits until the controller is presumed to be somewhere other than `known`.
    async fn until_controller_moves_from(&self, known: Option<&Address>) {
        let mut hint = self.0.controller_hint.subscribe();
        let mut status = self.quorum_status();
        let mut health_views = self.0.control.health.watch_view();
        while self.presumed_controller().is_none_or(|presumed| Some(&presumed) == known) {
            tokio::select! {
                biased;
                () = hint.next_change() => {}
                () = health_views.next_change() => {}
                Some(()) = OptionFuture::from(status.as_mut().map(watch::Receiver::next_change)) => {}
            }
        }
    }
}

fn decode_response<T: DeserializeOwned>(response: EncodedResponse) -> Result<(T, u64), ApiError> {
    let unreadable = |problem| {
        ApiError::new(ErrorCode::UnknownServerError, format!("the controller's response is unreadable: {problem}"))
    };
    Ok((native::decode(&response.body).map_err(unreadable)?, response.version))
}
