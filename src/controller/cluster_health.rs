//! How the cluster looks from one node, going by the [`VoterView`]s that come back on its heartbeat connections.
//!
//! This is how a node finds the controller, learns of a suspected broker before the metadata says so, finds a way around
//! a cut link, and notices that it is itself isolated.

use std::collections::{BTreeMap, BTreeSet};

use crate::{ControlPlane, FailureTimeouts};
use floodmark_host::{Address, PauseAwareClock, watch};
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_peer::Relays;
use floodmark_raft::QuorumId;
use floodmark_wire::NodeId;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::protocol::VoterView;

/// Collects the latest view from each voter, and sums them up in a [`HealthView`].
pub struct ClusterHealth {
    timeouts: FailureTimeouts,
    state: Mutex<HealthState>,
    view: watch::Sender<HealthView>,
}

struct HealthState {
    clock: PauseAwareClock,
    /// This node's id, if it is a voter itself.
    own_voter_id: Option<NodeId>,
    /// The voters that this node sends heartbeats to.
    voters: BTreeMap<Address, VoterContact>,
    /// The voters' addresses, as the controller last listed them.
    voters_named_by_controller: Vec<Address>,
    last_controller_response_at: Instant,
    /// The quorum that this node is in, or has its metadata from. Views from any other quorum are ignored.
    quorum: Option<QuorumId>,
    /// A quorum that lacks metadata which this node has acted on. Its views are ignored too.
    refused_quorum: Option<QuorumId>,
}

/// The last response from one voter.
struct VoterContact {
    /// When the voter last sent its view or refused a connection. A refusal also shows that the network works.
    last_response_at: Instant,
    /// Like `last_response_at`, leaving out the views that came through a relay.
    last_direct_response_at: Instant,
    view: Option<VoterView>,
    is_self: bool,
    /// The quorum in which the voter has its vote, if that is not this node's quorum.
    other_quorum: Option<QuorumId>,
}

/// What has come back on a heartbeat connection.
pub(crate) enum VoterResponse {
    Direct(VoterView),
    Relayed(VoterView),
    /// The voter's address has refused the connection.
    Refused,
}

/// A summary of the voters' views. It can be ahead of the metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthView {
    /// The address of a voter that has recently said that it is the controller.
    pub(crate) controller: Option<Address>,
    /// Whether no voter has claimed to be the controller for a session timeout.
    pub has_lost_controller: bool,
    /// Whether the controller is lost and a majority of the voters is silent. That majority may be running the cluster
    /// without this node.
    pub is_voter_majority_silent: bool,
    /// The brokers that some voter knows to be out of service, in metadata newer than this node's.
    pub inactive: Vec<BrokerIdAndEpoch>,
    /// The brokers that some voter suspects or knows to be inactive, and so may be about to lose their leaderships.
    /// Each comes with the time when this node first learned that.
    pub suspected_since: BTreeMap<BrokerIdAndEpoch, Instant>,
    /// A metadata version that every live broker has applied.
    pub version_applied_by_all: u64,
}

impl HealthView {
    pub fn hears_controller(&self) -> bool {
        self.controller.is_some()
    }
}

impl ClusterHealth {
    pub fn new(timeouts: FailureTimeouts) -> Self {
        let now = Instant::now();
        let state = HealthState {
            clock: timeouts.pause_aware_clock(now),
            own_voter_id: None,
            voters: BTreeMap::new(),
            voters_named_by_controller: Vec::new(),
            last_controller_response_at: now,
            quorum: None,
            refused_quorum: None,
        };
        Self { timeouts, state: Mutex::new(state), view: watch::Sender::new(HealthView::default()) }
    }

    pub fn view(&self) -> watch::Ref<'_, HealthView> {
        self.view.borrow()
    }

    pub fn watch_view(&self) -> watch::Receiver<HealthView> {
        self.view.subscribe()
    }

    pub(crate) fn quorum(&self) -> Option<QuorumId> {
        self.state.lock().quorum
    }

    pub(crate) fn set_quorum(&self, quorum: Option<QuorumId>) {
        self.state.lock().quorum = quorum;
    }

    pub(crate) fn set_refused_quorum(&self, quorum: Option<QuorumId>) {
        self.state.lock().refused_quorum = quorum;
    }

    /// Whether a voter is responding whose quorum was restored later than this node's.
    pub(crate) fn sees_later_restored_quorum(&self) -> bool {
        let state = self.state.lock();
        let is_fresh = |contact: &&VoterContact| {
            state.clock.observed_time_since(contact.last_response_at) <= self.timeouts.session_timeout
        };
        let mut others = state.voters.values().filter(is_fresh).filter_map(|contact| contact.other_quorum);
        state
            .quorum
            .is_some_and(|own_quorum| others.any(|their_quorum| their_quorum.restored_ms > own_quorum.restored_ms))
    }

    /// The indirect liveness report: whether some voter, other than this node and `broker` itself, still hears
    /// `broker`. Only a voter that could relay between the two counts. A broker that is any farther away would never
    /// reach this node.
    pub(crate) fn is_reported_alive(&self, broker: BrokerIdAndEpoch) -> bool {
        let state = self.state.lock();
        let reports_alive = |view: &VoterView| {
            view.voter != broker.id
                && [&view.suspected, &view.inactive, &view.relayed].iter().all(|brokers| !brokers.contains(&broker))
        };
        state.direct_views(self.timeouts).any(|(_, view)| reports_alive(view))
    }

    /// The other voters whose views have recently arrived without a relay.
    pub(crate) fn voters_heard_directly(&self) -> Vec<Address> {
        self.state.lock().direct_views(self.timeouts).map(|(address, _)| address.clone()).collect()
    }

    /// Counts the nodes that pass `is_voter` and have recently sent a view, including this node if it is a voter.
    pub(crate) fn count_responsive_voters(&self, is_voter: impl Fn(NodeId) -> bool) -> usize {
        let state = self.state.lock();
        let responsive = state.fresh_views(self.timeouts).map(|(_, view)| view.voter).chain(state.own_voter_id);
        responsive.filter(|&id| is_voter(id)).collect::<BTreeSet<_>>().len()
    }

    /// Sets the voters that views are expected from to `known` plus the voters that the controller has listed, and
    /// returns their addresses.
    pub(crate) fn expect_voters(&self, mut known: Vec<Address>, own_voter_id: Option<NodeId>) -> Vec<Address> {
        let state = &mut *self.state.lock();
        known.extend_from_slice(&state.voters_named_by_controller);
        state.own_voter_id = own_voter_id;
        state.voters.retain(|address, _| known.contains(address));
        for address in &known {
            state.voters.entry(address.clone()).or_insert(VoterContact {
                last_response_at: Instant::now(),
                last_direct_response_at: Instant::now(),
                view: None,
                is_self: false,
                other_quorum: None,
            });
        }
        known
    }

    pub(crate) fn record_voter_response(&self, control: &ControlPlane, address: &Address, response: VoterResponse) {
        let is_relayed = matches!(response, VoterResponse::Relayed(_));
        let view = match response {
            VoterResponse::Direct(view) | VoterResponse::Relayed(view) => Some(view),
            VoterResponse::Refused => None,
        };
        let mut state = self.state.lock();
        let now = Instant::now();
        let their_quorum = view.as_ref().filter(|view| view.has_vote).and_then(|view| view.quorum);
        let other_quorum =
            their_quorum.filter(|&their_quorum| state.quorum.is_some_and(|own_quorum| own_quorum != their_quorum));
        let is_refused = their_quorum.is_some() && their_quorum == state.refused_quorum;
        let view = view.filter(|_| other_quorum.is_none() && !is_refused);
        if let Some(view) = view.as_ref().filter(|view| view.is_controller) {
            state.last_controller_response_at = now;
            state.voters_named_by_controller.clone_from(&view.voters);
        }
        let is_self = view.as_ref().map(|view| Some(view.voter) == state.own_voter_id);
        let Some(contact) = state.voters.get_mut(address) else { return };
        let has_view_changed = contact.view != view;
        let is_newly_foreign = other_quorum.is_some() && contact.other_quorum != other_quorum;
        let is_self = is_self.unwrap_or(contact.is_self);
        let last_direct_response_at = if is_relayed { contact.last_direct_response_at } else { now };
        *contact = VoterContact { last_response_at: now, last_direct_response_at, view, is_self, other_quorum };
        drop(state);
        if is_newly_foreign {
            tracing::warn!(
                "the voter at {address} belongs to another quorum of this cluster, as after `quorum restore` or a \
                 start without its files; the two quorums refuse each other. To keep one, stop the other's voters, \
                 move their folders named quorum away, and start them again"
            );
        }
        if has_view_changed {
            self.refresh_view(control);
        }
    }

    /// Recomputes the [`HealthView`] and the relays from the recent views, and publishes what has changed.
    pub(crate) fn refresh_view(&self, control: &ControlPlane) {
        let mut state = self.state.lock();
        let now = Instant::now();
        let session_timeout = self.timeouts.session_timeout;
        state.clock.tick(now);
        let former_relays = control.peers.watch_relays().borrow().clone();
        control.peers.set_relays(state.choose_relays(&former_relays, self.timeouts));
        let views = || state.fresh_views(self.timeouts).map(|(_, view)| view);
        let version = control.metadata.image().version;
        let has_lost_controller = state.clock.observed_time_since(state.last_controller_response_at) > session_timeout;

        let is_silent = |contact: &VoterContact| {
            state.clock.observed_time_since(contact.last_response_at) > self.timeouts.isolation_timeout()
        };
        let silent_count = state.voters.values().filter(|contact| !contact.is_self && is_silent(contact)).count();
        let before = self.view().suspected_since.clone();
        let suspected = views().flat_map(|view| view.suspected.iter().chain(&view.inactive));
        self.view.send_if_different(HealthView {
            controller: state
                .fresh_views(self.timeouts)
                .find(|(_, view)| view.is_controller)
                .map(|(address, _)| address.clone()),
            has_lost_controller,
            is_voter_majority_silent: has_lost_controller && 2 * silent_count > state.voters.len(),
            inactive: views().filter(|view| view.version > version).flat_map(|view| &view.inactive).copied().collect(),
            suspected_since: suspected.map(|broker| (*broker, before.get(broker).copied().unwrap_or(now))).collect(),
            version_applied_by_all: views().map(|view| view.version_applied_by_all).max().unwrap_or(0),
        });
    }
}

impl HealthState {
    fn is_recent(&self, response_at: Instant, timeouts: FailureTimeouts) -> bool {
        self.clock.observed_time_since(response_at) <= timeouts.suspicion_timeout()
    }

    /// The views that arrived recently, from nodes that have a vote.
    fn fresh_views(&self, timeouts: FailureTimeouts) -> impl Iterator<Item = (&Address, &VoterView)> {
        let fresh = self.voters.iter().filter(move |(_, contact)| self.is_recent(contact.last_response_at, timeouts));
        fresh.filter_map(|(address, contact)| Some((address, contact.view.as_ref().filter(|view| view.has_vote)?)))
    }

    /// The fresh views of the other voters that need no relay.
    fn direct_views(&self, timeouts: FailureTimeouts) -> impl Iterator<Item = (&Address, &VoterView)> {
        self.fresh_views(timeouts).filter(move |(address, _)| {
            let contact = &self.voters[*address];
            !contact.is_self && self.is_recent(contact.last_direct_response_at, timeouts)
        })
    }

    /// For each voter that has gone silent, finds another that this node hears and that still hears it. A relay in
    /// `former` is kept while it will do, since a change breaks the calls in progress.
    fn choose_relays(&self, former: &Relays, timeouts: FailureTimeouts) -> Relays {
        let mut relays = Relays::new();
        for (target, contact) in &self.voters {
            if contact.is_self || self.is_recent(contact.last_direct_response_at, timeouts) {
                continue;
            }
            let candidates =
                self.direct_views(timeouts).filter(|(_, view)| view.voters_heard_directly.contains(target));
            if let Some((relay, _)) = candidates.min_by_key(|&(relay, _)| former.get(target) != Some(relay)) {
                relays.insert(target.clone(), relay.clone());
            }
        }
        relays
    }
}
