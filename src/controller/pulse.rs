//! A node's end of the heartbeats: it beats to every voter, and learns from their views how it stands.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use floodmark_config::Timers;
use floodmark_host::{Address, Attention, Task, watch};
use floodmark_metadata::decide::BrokerLife;
use floodmark_peer::{Lane, PeerError, message_frame};
use floodmark_wire::{NodeId, compact};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::protocol::{Beat, Introduction, Request, View, shared_interval};
use crate::{Control, Link, Voter};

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
}

struct Contact {
    /// When it last sent its view, or refused a connection, which also shows that the network is there.
    answered: Instant,
    view: Option<View>,
    is_own_seat: bool,
}

/// How the cluster looks from this node, ahead of the metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outlook {
    /// A voter that has said just now that it is the controller.
    pub(crate) controller: Option<Address>,
    pub has_lost_controller: bool,
    /// Whether it has also lost every other voter, in silence.
    pub is_alone: bool,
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
        };
        Self { timers, state: Mutex::new(state), outlook: watch::Sender::new(Outlook::default()) }
    }

    pub fn outlook(&self) -> watch::Ref<'_, Outlook> {
        self.outlook.borrow()
    }

    pub fn outlooks(&self) -> watch::Receiver<Outlook> {
        self.outlook.subscribe()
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

    fn note(&self, control: &Control, address: &Address, view: Option<View>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some(view) = view.as_ref().filter(|view| view.is_controller) {
            state.controller_heard = now;
            state.named_voters.clone_from(&view.voters);
        }
        let is_own_seat = view.as_ref().map(|view| Some(view.voter) == state.seat);
        let Some(contact) = state.voters.get_mut(address) else { return };
        let is_news = contact.view != view;
        *contact = Contact { answered: now, view, is_own_seat: is_own_seat.unwrap_or(contact.is_own_seat) };
        drop(state);
        if is_news {
            self.reconsider(control);
        }
    }

    fn reconsider(&self, control: &Control) {
        let (mut state, now, session) = (self.state.lock(), Instant::now(), self.timers.session_timeout);
        state.attention.tick(now);
        let (views, version) = (|| state.fresh_views(self.timers).map(|(_, view)| view), control.feed.image().version);
        let has_lost_controller = state.attention.since(state.controller_heard) > session;
        let mut others = state.voters.values().filter(|contact| !contact.is_own_seat).peekable();
        let is_silent = |contact: &Contact| state.attention.since(contact.answered) > session * 3 / 2;
        let before = self.outlook().doubted.clone();
        let doubted = views().flat_map(|view| view.suspected.iter().chain(&view.inactive));
        self.outlook.send_if_different(Outlook {
            controller: state
                .fresh_views(self.timers)
                .find(|(_, view)| view.is_controller)
                .map(|(address, _)| address.clone()),
            has_lost_controller,
            is_alone: has_lost_controller && others.peek().is_some() && others.all(is_silent),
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
        fresh.filter_map(|(address, contact)| Some((address, contact.view.as_ref()?)))
    }
}

/// Sends this node's heartbeats.
#[derive(Clone)]
pub struct Heart {
    pub control: Control,
    pub link: Link,
    pub voter: Option<Arc<Voter>>,
    pub introduction: Introduction,
}

impl Heart {
    /// Beats to every voter that it knows of.
    pub async fn run(self) {
        let (Control { config, pulse, host, .. }, mut tasks) = (&self.control, BTreeMap::<Address, Task>::new());
        pulse.state.lock().seat = self.introduction.voter;
        loop {
            let seeds = config.seeds.iter().map(|seed| seed.address.clone());
            let own = self.voter.as_ref().map(|voter| voter.address.clone());
            let named = pulse.state.lock().named_voters.clone();
            let wanted: Vec<_> = seeds.chain(own).chain(named).chain(self.link.believed_controller()).collect();
            tasks.retain(|address, _| wanted.contains(address));
            pulse.state.lock().voters.retain(|address, _| wanted.contains(address));
            for address in wanted {
                let contact = Contact { answered: Instant::now(), view: None, is_own_seat: false };
                pulse.state.lock().voters.entry(address.clone()).or_insert(contact);
                tasks.entry(address.clone()).or_insert_with(|| host.spawn(self.clone().beat_to(address)));
            }
            pulse.reconsider(&self.control);
            sleep(2 * config.timers.tick()).await;
        }
    }

    async fn beat_to(self, address: Address) {
        let Control { config, pulse, .. } = &self.control;
        if let Some(voter) = self.voter.as_ref().filter(|voter| voter.address == address) {
            let mut views = voter.monitor.view.subscribe();
            loop {
                self.beat().inspect(|&beat| voter.monitor.hear(self.introduction.process, beat));
                let view = views.borrow_and_update().clone();
                pulse.note(&self.control, &address, Some(view));
                let _ = timeout(config.timers.heartbeat_interval, views.next_change()).await;
            }
        }
        loop {
            let started = Instant::now();
            let Err(error) = self.converse(&address).await;
            if error.is_connection_refused() {
                pulse.note(&self.control, &address, None);
            }
            tokio::time::sleep_until(started + config.timers.tick()).await;
        }
    }

    async fn converse(&self, address: &Address) -> Result<Infallible, PeerError> {
        let Control { config, peers, pulse, .. } = &self.control;
        let (session_timeout, interval) =
            (config.timers.session_timeout, watch::Sender::new(config.timers.heartbeat_interval));
        let dialled = timeout(session_timeout, peers.dial(address, Lane::Control)).await;
        let mut connection = dialled.map_err(io::Error::from)??;
        connection.send(&Request::Heartbeats(self.introduction.clone())).await?;
        let (frames, writer) = (&mut connection.frames, &mut connection.writer);
        let listen = async {
            loop {
                let frame = timeout(2 * session_timeout, frames.next()).await.map_err(io::Error::from)??;
                let view: View = compact::decode(&frame)?;
                interval.send_if_different(shared_interval(config.timers, view.heartbeat_interval));
                pulse.note(&self.control, address, Some(view));
            }
        };
        let beat = async {
            loop {
                if let Some(beat) = self.beat() {
                    writer.send(message_frame(&beat).finish()).await?;
                }
                let (mut changes, pause) = (interval.subscribe(), *interval.borrow());
                let _ = timeout(pause, changes.next_change()).await;
            }
        };
        tokio::select! {
            biased;
            ended = listen => ended,
            ended = beat => ended,
        }
    }

    /// A node whose disk or data threads are stuck keeps silent, and is fenced like a frozen one.
    fn beat(&self) -> Option<Beat> {
        let vitals = &self.control.vitals;
        (!vitals.is_stuck()).then(|| Beat { applied_version: vitals.applied_version() })
    }
}
