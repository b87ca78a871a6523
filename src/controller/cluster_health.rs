//! How the cluster looks from one node, going by the views that the voters send it.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_config::FailureTimeouts;
use floodmark_host::{Address, PauseAwareClock, watch};
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_raft::QuorumId;
use floodmark_wire::NodeId;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::ControlPlane;
use crate::protocol::VoterView;

pub struct ClusterHealth {
    timers: FailureTimeouts,
    state: Mutex<HealthState>,
    view: watch::Sender<HealthView>,
}

struct HealthState {
    clock: PauseAwareClock,
    /// This node's id, if it is a voter itself.
    own_voter_id: Option<NodeId>,
    voters: BTreeMap<Address, VoterContact>,
    /// Where the controller last said that the voters are.
    voters_named_by_controller: Vec<Address>,
    last_controller_response_at: Instant,
    /// The quorum that this node is in, or has its metadata from. The views of any other are ignored.
    quorum: Option<QuorumId>,
    /// A quorum that lacks what this node has acted on. Its views are ignored too.
    refused_quorum: Option<QuorumId>,
}

struct VoterContact {
    /// When it last sent its view, or refused a connection, which also shows that the network is there.
    last_response_at: Instant,
    view: Option<VoterView>,
    is_self: bool,
    /// The quorum in which it has a vote, if that is not this node's.
    other_quorum: Option<QuorumId>,
}

/// How the cluster looks from this node, ahead of the metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthView {
    /// A voter that has said just now that it is the controller.
    pub(crate) controller: Option<Address>,
    pub has_lost_controller: bool,
    /// Whether the voters that it has lost in silence are also enough to go on without it.
    pub is_voter_majority_silent: bool,
    /// The brokers that some voter knows to be out of service, in metadata newer than this node's.
    pub inactive: Vec<BrokerIdAndEpoch>,
    /// The brokers that may be about to lose their leaderships, each with the moment at which that came to be known.
    pub suspected_since: BTreeMap<BrokerIdAndEpoch, Instant>,
    /// A metadata version that every live broker acts on.
    pub version_applied_by_all: u64,
}

impl ClusterHealth {
    pub fn new(timers: FailureTimeouts) -> Self {
        let now = Instant::now();
        let state = HealthState {
            clock: timers.pause_aware_clock(now),
            own_voter_id: None,
            voters: BTreeMap::new(),
            voters_named_by_controller: Vec::new(),
            last_controller_response_at: now,
            quorum: None,
            refused_quorum: None,
        };
        Self { timers, state: Mutex::new(state), view: watch::Sender::new(HealthView::default()) }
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

    /// Whether a voter answers whose quorum was restored later than this node's.
    pub(crate) fn sees_later_restored_quorum(&self) -> bool {
        let state = self.state.lock();
        let is_fresh = |contact: &&VoterContact| {
            state.clock.observed_time_since(contact.last_response_at) <= self.timers.session_timeout
        };
        let mut others = state.voters.values().filter(is_fresh).filter_map(|contact| contact.other_quorum);
        state.quorum.is_some_and(|ours| others.any(|theirs| theirs.restored_ms > ours.restored_ms))
    }

    /// The second opinion: whether a voter other than this one, and other than `broker` itself, still hears it.
    pub(crate) fn is_reported_alive(&self, broker: BrokerIdAndEpoch) -> bool {
        let state = self.state.lock();
        let is_third_party = |view: &&VoterView| Some(view.voter) != state.own_voter_id && view.voter != broker.id;
        let hears = |view: &VoterView| !view.suspected.contains(&broker) && !view.inactive.contains(&broker);
        state.fresh_views(self.timers).map(|(_, view)| view).filter(is_third_party).any(hears)
    }

    pub(crate) fn count_responsive_voters(&self, is_voter: impl Fn(NodeId) -> bool) -> usize {
        let state = self.state.lock();
        let heard = state.fresh_views(self.timers).map(|(_, view)| view.voter).chain(state.own_voter_id);
        heard.filter(|&id| is_voter(id)).collect::<BTreeSet<_>>().len()
    }

    /// Expects views from `known` and from the voters that the controller has named, and returns all of those.
    pub(crate) fn expect_voters(&self, mut known: Vec<Address>, seat: Option<NodeId>) -> Vec<Address> {
        let state = &mut *self.state.lock();
        known.extend_from_slice(&state.voters_named_by_controller);
        state.own_voter_id = seat;
        state.voters.retain(|address, _| known.contains(address));
        for address in &known {
            state.voters.entry(address.clone()).or_insert(VoterContact {
                last_response_at: Instant::now(),
                view: None,
                is_self: false,
                other_quorum: None,
            });
        }
        known
    }

    /// With no view, the voter has refused a connection.
    pub(crate) fn record_voter_response(&self, control: &ControlPlane, address: &Address, view: Option<VoterView>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let theirs = view.as_ref().filter(|view| view.has_vote).and_then(|view| view.quorum);
        let other_quorum = theirs.filter(|&theirs| state.quorum.is_some_and(|ours| ours != theirs));
        let is_refused = theirs.is_some() && theirs == state.refused_quorum;
        let view = view.filter(|_| other_quorum.is_none() && !is_refused);
        if let Some(view) = view.as_ref().filter(|view| view.is_controller) {
            state.last_controller_response_at = now;
            state.voters_named_by_controller.clone_from(&view.voters);
        }
        let is_own_seat = view.as_ref().map(|view| Some(view.voter) == state.own_voter_id);
        let Some(contact) = state.voters.get_mut(address) else { return };
        let is_news = contact.view != view;
        let is_newly_foreign = other_quorum.is_some() && contact.other_quorum != other_quorum;
        let is_own_seat = is_own_seat.unwrap_or(contact.is_self);
        *contact = VoterContact { last_response_at: now, view, is_self: is_own_seat, other_quorum };
        drop(state);
        if is_newly_foreign {
            tracing::warn!(
                "the voter at {address} belongs to another quorum of this cluster, as after `quorum restore` or a start \
                 without its files; the two quorums refuse each other. To keep one, stop the other's voters, move \
                 their folders named quorum away, and start them again"
            );
        }
        if is_news {
            self.refresh_view(control);
        }
    }

    pub(crate) fn refresh_view(&self, control: &ControlPlane) {
        let (mut state, now, session) = (self.state.lock(), Instant::now(), self.timers.session_timeout);
        state.clock.tick(now);
        let (views, version) =
            (|| state.fresh_views(self.timers).map(|(_, view)| view), control.metadata.image().version);
        let has_lost_controller = state.clock.observed_time_since(state.last_controller_response_at) > session;

        let is_silent = |contact: &VoterContact| {
            state.clock.observed_time_since(contact.last_response_at) > self.timers.isolation_timeout()
        };
        let silent = state.voters.values().filter(|contact| !contact.is_self && is_silent(contact)).count();
        let before = self.view().suspected_since.clone();
        let doubted = views().flat_map(|view| view.suspected.iter().chain(&view.inactive));
        self.view.send_if_different(HealthView {
            controller: state
                .fresh_views(self.timers)
                .find(|(_, view)| view.is_controller)
                .map(|(address, _)| address.clone()),
            has_lost_controller,
            is_voter_majority_silent: has_lost_controller && 2 * silent > state.voters.len(),
            inactive: views().filter(|view| view.version > version).flat_map(|view| &view.inactive).copied().collect(),
            suspected_since: doubted.map(|broker| (*broker, before.get(broker).copied().unwrap_or(now))).collect(),
            version_applied_by_all: views().map(|view| view.version_applied_by_all).max().unwrap_or(0),
        });
    }
}

impl HealthState {
    fn fresh_views(&self, timers: FailureTimeouts) -> impl Iterator<Item = (&Address, &VoterView)> {
        let fresh_for = (timers.session_timeout + timers.heartbeat_interval) / 2;
        let fresh = self
            .voters
            .iter()
            .filter(move |(_, contact)| self.clock.observed_time_since(contact.last_response_at) <= fresh_for);
        fresh.filter_map(|(address, contact)| Some((address, contact.view.as_ref().filter(|view| view.has_vote)?)))
    }
}
