//! How the cluster looks from one node, going by the views that the voters send it.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_config::Timers;
use floodmark_host::{Address, Attention, watch};
use floodmark_metadata::decide::BrokerLife;
use floodmark_raft::QuorumId;
use floodmark_wire::NodeId;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Control;
use crate::protocol::View;

pub struct Pulse {
    timers: Timers,
    state: Mutex<State>,
    outlook: watch::Sender<Outlook>,
}

struct State {
    attention: Attention,
    /// This node's id, if it is a voter itself.
    seat: Option<NodeId>,
    voters: BTreeMap<Address, Contact>,
    /// Where the controller last said that the voters are.
    named_voters: Vec<Address>,
    controller_heard: Instant,
    /// The quorum that this node is in, or has its metadata from. The views of any other are ignored.
    quorum: Option<QuorumId>,
    /// A quorum that lacks what this node has acted on. Its views are ignored too.
    refused: Option<QuorumId>,
}

struct Contact {
    /// When it last sent its view, or refused a connection, which also shows that the network is there.
    answered: Instant,
    view: Option<View>,
    is_own_seat: bool,
    /// The quorum in which it has a vote, if that is not this node's.
    other_quorum: Option<QuorumId>,
}

/// How the cluster looks from this node, ahead of the metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outlook {
    /// A voter that has said just now that it is the controller.
    pub(crate) controller: Option<Address>,
    pub has_lost_controller: bool,
    /// Whether the voters that it has lost in silence are also enough to go on without it.
    pub is_outnumbered: bool,
    /// The brokers that some voter knows to be out of service, in metadata newer than this node's.
    pub inactive: Vec<BrokerLife>,
    /// The brokers that may be about to lose their leaderships, each with the moment at which that came to be known.
    pub doubted: BTreeMap<BrokerLife, Instant>,
    /// A metadata version that every live broker acts on.
    pub applied_by_all: u64,
}

impl Pulse {
    pub fn new(timers: Timers) -> Self {
        let now = Instant::now();
        let state = State {
            attention: timers.attention(now),
            seat: None,
            voters: BTreeMap::new(),
            named_voters: Vec::new(),
            controller_heard: now,
            quorum: None,
            refused: None,
        };
        Self { timers, state: Mutex::new(state), outlook: watch::Sender::new(Outlook::default()) }
    }

    pub fn outlook(&self) -> watch::Ref<'_, Outlook> {
        self.outlook.borrow()
    }

    pub fn outlooks(&self) -> watch::Receiver<Outlook> {
        self.outlook.subscribe()
    }

    pub(crate) fn quorum(&self) -> Option<QuorumId> {
        self.state.lock().quorum
    }

    pub(crate) fn tie_to(&self, quorum: Option<QuorumId>) {
        self.state.lock().quorum = quorum;
    }

    pub(crate) fn set_refused(&self, quorum: Option<QuorumId>) {
        self.state.lock().refused = quorum;
    }

    /// Whether a voter answers whose quorum was restored later than this node's.
    pub(crate) fn hears_later_restore(&self) -> bool {
        let state = self.state.lock();
        let is_fresh = |contact: &&Contact| state.attention.since(contact.answered) <= self.timers.session_timeout;
        let mut others = state.voters.values().filter(is_fresh).filter_map(|contact| contact.other_quorum);
        state.quorum.is_some_and(|ours| others.any(|theirs| theirs.restored_ms > ours.restored_ms))
    }

    /// The second opinion: whether a voter other than this one, and other than `broker` itself, still hears it.
    pub(crate) fn is_vouched_for(&self, broker: BrokerLife) -> bool {
        let state = self.state.lock();
        let is_third_party = |view: &&View| Some(view.voter) != state.seat && view.voter != broker.id;
        let hears = |view: &View| !view.suspected.contains(&broker) && !view.inactive.contains(&broker);
        state.fresh_views(self.timers).map(|(_, view)| view).filter(is_third_party).any(hears)
    }

    pub(crate) fn count_heard(&self, is_voter: impl Fn(NodeId) -> bool) -> usize {
        let state = self.state.lock();
        let heard = state.fresh_views(self.timers).map(|(_, view)| view.voter).chain(state.seat);
        heard.filter(|&id| is_voter(id)).collect::<BTreeSet<_>>().len()
    }

    /// Expects views from `known` and from the voters that the controller has named, and returns all of those.
    pub(crate) fn expect_voters(&self, mut known: Vec<Address>, seat: Option<NodeId>) -> Vec<Address> {
        let state = &mut *self.state.lock();
        known.extend_from_slice(&state.named_voters);
        state.seat = seat;
        state.voters.retain(|address, _| known.contains(address));
        for address in &known {
            state.voters.entry(address.clone()).or_insert(Contact {
                answered: Instant::now(),
                view: None,
                is_own_seat: false,
                other_quorum: None,
            });
        }
        known
    }

    /// With no view, the voter has refused a connection.
    pub(crate) fn note(&self, control: &Control, address: &Address, view: Option<View>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let theirs = view.as_ref().filter(|view| view.has_vote).and_then(|view| view.quorum);
        let other_quorum = theirs.filter(|&theirs| state.quorum.is_some_and(|ours| ours != theirs));
        let is_refused = theirs.is_some() && theirs == state.refused;
        let view = view.filter(|_| other_quorum.is_none() && !is_refused);
        if let Some(view) = view.as_ref().filter(|view| view.is_controller) {
            state.controller_heard = now;
            state.named_voters.clone_from(&view.voters);
        }
        let is_own_seat = view.as_ref().map(|view| Some(view.voter) == state.seat);
        let Some(contact) = state.voters.get_mut(address) else { return };
        let is_news = contact.view != view;
        let is_newly_foreign = other_quorum.is_some() && contact.other_quorum != other_quorum;
        let is_own_seat = is_own_seat.unwrap_or(contact.is_own_seat);
        *contact = Contact { answered: now, view, is_own_seat, other_quorum };
        drop(state);
        if is_newly_foreign {
            tracing::warn!(
                "the voter at {address} belongs to another quorum of this cluster, as after `quorum restore` or a start \
                 without its files; the two quorums refuse each other. To keep one, stop the other's voters, move \
                 their folders named quorum away, and start them again"
            );
        }
        if is_news {
            self.reconsider(control);
        }
    }

    pub(crate) fn reconsider(&self, control: &Control) {
        let (mut state, now, session) = (self.state.lock(), Instant::now(), self.timers.session_timeout);
        state.attention.tick(now);
        let (views, version) = (|| state.fresh_views(self.timers).map(|(_, view)| view), control.feed.image().version);
        let has_lost_controller = state.attention.since(state.controller_heard) > session;

        let is_silent = |contact: &Contact| state.attention.since(contact.answered) > self.timers.isolation_timeout();
        let silent = state.voters.values().filter(|contact| !contact.is_own_seat && is_silent(contact)).count();
        let before = self.outlook().doubted.clone();
        let doubted = views().flat_map(|view| view.suspected.iter().chain(&view.inactive));
        self.outlook.send_if_different(Outlook {
            controller: state
                .fresh_views(self.timers)
                .find(|(_, view)| view.is_controller)
                .map(|(address, _)| address.clone()),
            has_lost_controller,
            is_outnumbered: has_lost_controller && 2 * silent > state.voters.len(),
            inactive: views().filter(|view| view.version > version).flat_map(|view| &view.inactive).copied().collect(),
            doubted: doubted.map(|broker| (*broker, before.get(broker).copied().unwrap_or(now))).collect(),
            applied_by_all: views().map(|view| view.applied_by_all).max().unwrap_or(0),
        });
    }
}

impl State {
    fn fresh_views(&self, timers: Timers) -> impl Iterator<Item = (&Address, &View)> {
        let fresh_for = (timers.session_timeout + timers.heartbeat_interval) / 2;
        let fresh = self.voters.iter().filter(move |(_, contact)| self.attention.since(contact.answered) <= fresh_for);
        fresh.filter_map(|(address, contact)| Some((address, contact.view.as_ref().filter(|view| view.has_vote)?)))
    }
}
