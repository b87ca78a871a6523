//! The members of a group under the classic protocol. It is given the time, and does no I/O but for its journal.
//!
//! ```text
//! Empty ──join──► Preparing ──all joined──► Completing ──leader's sync──► Stable
//!   ▲                 │ ▲                       │                           │
//!   └──nobody left────┘ └───────a member comes, changes, leaves or expires──┘
//! ```

mod join;
mod rebalance;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::GroupConfig;
use floodmark_metadata::Image;
use floodmark_wire::ErrorCode;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::embedded::{PROTOCOL_TYPE, Subscription};
use crate::messages::places;
use crate::runtime::Step;
use crate::{ClassicMember, Description, Identity, JoinRefusal, Joined, Listing, Protocol, Synced};

pub type JoinReply = oneshot::Sender<Result<Joined, JoinRefusal>>;
pub type SyncReply = oneshot::Sender<Result<Synced, ErrorCode>>;

pub(crate) struct ClassicGroup {
    id: Arc<str>,
    config: GroupConfig,
    phase: Phase,
    generation: i32,
    protocol_type: String,
    protocol: Option<String>,
    leader: Option<String>,
    members: BTreeMap<String, Member>,
    /// Ids that were handed out for a join to come (KIP-394), and when each lapses.
    expected: BTreeMap<String, Instant>,
    /// When its last generation was recorded.
    recorded_ms: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Empty,
    /// Members are joining. A group that was empty also waits until `not_before`, for more of them.
    Preparing {
        deadline: Instant,
        not_before: Option<Instant>,
    },
    /// The leader is working out the assignment.
    Completing,
    Stable,
}

/// What is recorded of a member, and goes with it to the other protocol.
#[derive(Clone, Debug, Default)]
pub struct Seat {
    /// Set for a static member (KIP-345).
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// In order of preference.
    pub protocols: Vec<Protocol>,
    pub assignment: Bytes,
}

#[derive(Default)]
struct Member {
    seat: Seat,
    /// `None` while the group is being loaded.
    session_end: Option<Instant>,
    /// By when it must ask for its assignment, if it has not yet.
    sync_by: Option<Instant>,
    joining: Option<JoinReply>,
    syncing: Option<SyncReply>,
}

impl ClassicGroup {
    pub fn new(id: Arc<str>, config: GroupConfig) -> Self {
        Self {
            id,
            config,
            phase: Phase::Empty,
            generation: 0,
            protocol_type: String::new(),
            protocol: None,
            leader: None,
            members: BTreeMap::new(),
            expected: BTreeMap::new(),
            recorded_ms: None,
        }
    }

    /// A stable group of members that had the other protocol, which at once rebalances.
    pub fn take_over(&mut self, generation: i32, seats: BTreeMap<String, Seat>) {
        self.members = seats.into_iter().map(|(id, seat)| (id, Member { seat, ..Member::default() })).collect();
        (self.generation, self.phase, self.protocol_type) = (generation, Phase::Stable, PROTOCOL_TYPE.to_owned());
        (self.leader, self.protocol) = (self.members.keys().next().cloned(), self.choose_protocol());
    }

    /// Forgets everything. Members that are waiting are told to join again.
    pub fn dissolve(&mut self) {
        self.members.values_mut().for_each(|member| member.refuse_waiting(ErrorCode::RebalanceInProgress));
        *self = Self::new(self.id.clone(), self.config);
    }

    /// Whether it is no different from a group that never was.
    pub fn is_blank(&self) -> bool {
        self.generation == 0 && self.members.is_empty() && self.expected.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.phase == Phase::Empty
    }

    pub fn places(&self) -> usize {
        self.expected.len() + self.members.values().map(|member| places(&member.seat.protocols, [])).sum::<usize>()
    }

    pub fn places_of(&self, Identity { member_id, instance_id }: &Identity) -> usize {
        let predecessor = instance_id.as_ref().and_then(|instance| self.member_id_of(instance));
        let member = self.members.get(predecessor.as_ref().unwrap_or(member_id));
        member.map_or(self.expected.contains_key(member_id).into(), |member| places(&member.seat.protocols, []))
    }

    pub fn expects_members(&self) -> bool {
        !self.expected.is_empty()
    }

    pub fn empty_since_ms(&self) -> Option<i64> {
        self.recorded_ms.filter(|_| self.is_empty())
    }

    pub fn generation(&self) -> i32 {
        self.generation
    }

    /// Each member with its subscription, if they are all consumers.
    pub fn consumers(&self, image: &Image) -> Option<Vec<(&String, &Seat, Subscription)>> {
        let subscription = |member: &Member| {
            let chosen = self.protocol.as_ref().and_then(|name| member.metadata(name));
            Subscription::decode(chosen.or(member.seat.protocols.first().map(|first| &first.metadata))?, image).ok()
        };
        let consumers = self.members.iter().map(|(id, member)| Some((id, &member.seat, subscription(member)?)));
        (self.members.is_empty() || self.protocol_type == PROTOCOL_TYPE).then(|| consumers.collect())?
    }

    /// `None` if the members say what they read in a way that is not understood here.
    pub fn topics(&self, image: &Image) -> Option<BTreeSet<String>> {
        Some(self.consumers(image)?.into_iter().flat_map(|(.., subscription)| subscription.topics).collect())
    }

    pub fn is_stable(&self) -> bool {
        self.phase == Phase::Stable
    }

    pub fn listing(&self) -> Listing {
        let state = match self.phase {
            Phase::Empty => "Empty",
            Phase::Preparing { .. } => "PreparingRebalance",
            Phase::Completing => "CompletingRebalance",
            Phase::Stable => "Stable",
        };
        Listing { id: self.id.to_string(), is_classic: true, protocol_type: self.protocol_type.clone(), state }
    }

    pub fn describe(&self) -> Description {
        let protocol = self.protocol.as_ref().filter(|_| self.is_stable());
        let describe = |(id, member): (&String, &Member)| ClassicMember {
            identity: Identity { member_id: id.clone(), instance_id: member.seat.instance_id.clone() },
            client_id: member.seat.client_id.clone(),
            client_host: member.seat.client_host.clone(),
            metadata: protocol.and_then(|name| member.metadata(name)).cloned().unwrap_or_default(),
            assignment: member.seat.assignment.clone(),
        };
        let members = self.members.iter().map(describe).collect();
        Description::Classic { listing: self.listing(), protocol: protocol.cloned().unwrap_or_default(), members }
    }

    pub fn heartbeat(&mut self, identity: &Identity, generation: i32, now: Instant) -> Result<(), ErrorCode> {
        self.member_of_generation(identity, generation)?.renew_session(now);
        if matches!(self.phase, Phase::Preparing { .. }) { Err(ErrorCode::RebalanceInProgress) } else { Ok(()) }
    }

    pub fn leave(&mut self, leavers: &[Identity], step: &mut Step<'_>) -> Vec<Result<(), ErrorCode>> {
        let size = self.members.len();
        let leave = |identity: &Identity| {
            let id = match &identity.instance_id {
                // An administrator may remove a static member by its instance alone.
                Some(instance) if identity.member_id.is_empty() => {
                    self.member_id_of(instance).ok_or(ErrorCode::UnknownMemberId)?
                }
                _ if self.expected.remove(&identity.member_id).is_some() => return Ok(()),
                _ => self.member(identity).map(|_| identity.member_id.clone())?,
            };
            self.remove_member(&id);
            Ok(())
        };
        let results = leavers.iter().map(leave).collect();
        self.after_departures(size, step);
        results
    }

    pub fn admit_commit(&mut self, identity: &Identity, generation: i32, now: Instant) -> Result<(), ErrorCode> {
        if generation >= 0 || self.phase != Phase::Empty {
            self.member_of_generation(identity, generation)?.renew_session(now);
        }
        if self.phase == Phase::Completing { Err(ErrorCode::RebalanceInProgress) } else { Ok(()) }
    }

    pub fn renew_sessions(&mut self, now: Instant) {
        self.members.values_mut().for_each(|member| member.renew_session(now));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let of_phase = match self.phase {
            Phase::Preparing { deadline, not_before } => Some(not_before.unwrap_or(deadline)),
            _ => None,
        };
        self.members.values().filter_map(Member::deadline).chain(self.expected.values().copied()).chain(of_phase).min()
    }

    pub fn expire(&mut self, step: &mut Step<'_>) {
        let size = self.members.len();
        self.expected.retain(|_, lapses| *lapses > step.now);
        self.remove_members_where(|member| member.deadline().is_some_and(|deadline| deadline <= step.now));
        self.after_departures(size, step);
    }

    fn member(&mut self, identity: &Identity) -> Result<&mut Member, ErrorCode> {
        match identity.instance_id.as_ref().map(|instance| self.member_id_of(instance)) {
            Some(None) => Err(ErrorCode::UnknownMemberId),
            Some(Some(current)) if current != identity.member_id => Err(ErrorCode::FencedInstanceId),
            _ => self.members.get_mut(&identity.member_id).ok_or(ErrorCode::UnknownMemberId),
        }
    }

    fn member_of_generation(&mut self, identity: &Identity, generation: i32) -> Result<&mut Member, ErrorCode> {
        let is_current = generation == self.generation;
        Some(self.member(identity)?).filter(|_| is_current).ok_or(ErrorCode::IllegalGeneration)
    }

    fn member_id_of(&self, instance: &str) -> Option<String> {
        self.members
            .iter()
            .find(|(_, member)| member.seat.instance_id.as_deref() == Some(instance))
            .map(|(id, _)| id.clone())
    }

    fn remove_member(&mut self, id: &str) {
        if let Some(mut member) = self.members.remove(id) {
            member.refuse_waiting(ErrorCode::UnknownMemberId);
        }
    }

    fn remove_members_where(&mut self, test: impl Fn(&Member) -> bool) {
        for (_, mut member) in self.members.extract_if(.., |_, member| test(member)) {
            member.refuse_waiting(ErrorCode::UnknownMemberId);
        }
    }
}

impl Member {
    fn renew_session(&mut self, now: Instant) {
        self.session_end = Some(now + self.seat.session_timeout);
    }

    /// A member that is waiting for a reply cannot send heartbeats, so its session does not run meanwhile.
    fn deadline(&self) -> Option<Instant> {
        let is_waiting = self.joining.is_some() || self.syncing.is_some();
        self.session_end.into_iter().chain(self.sync_by).min().filter(|_| !is_waiting)
    }

    fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.seat.protocols.iter().find(|offered| offered.name == protocol).map(|offered| &offered.metadata)
    }

    fn refuse_waiting(&mut self, error: ErrorCode) {
        if let Some(reply) = self.joining.take() {
            drop(reply.send(Err(error.into())));
        }
        if let Some(reply) = self.syncing.take() {
            drop(reply.send(Err(error)));
        }
    }
}
