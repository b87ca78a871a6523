//! The members of a group under the classic protocol. It is given the time, and does no I/O but for its journal.
//!
//! ```text
//! Empty ──join──► Preparing ──all joined──► Completing ──leader's sync──► Stable
//!   ▲                 │ ▲                       │                           │
//!   └──nobody left────┘ └───────a member comes, changes, leaves or expires──┘
//! ```

mod join;
mod rebalance;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::GroupConfig;
use floodmark_metadata::MetadataImage;
use floodmark_wire::ErrorCode;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::embedded_protocol::{PROTOCOL_TYPE, Subscription};
use crate::messages::member_slots;
use crate::runtime::StepContext;
use crate::{
    ClassicMemberDescription, GroupDescription, GroupListing, JoinGroupError, JoinGroupResult, MemberIdentity,
    MemberProtocol, SyncGroupResult,
};

pub type JoinResponder = oneshot::Sender<Result<JoinGroupResult, JoinGroupError>>;
pub type SyncResponder = oneshot::Sender<Result<SyncGroupResult, ErrorCode>>;

pub(crate) struct ClassicGroup {
    id: Arc<str>,
    config: GroupConfig,
    state: ClassicGroupState,
    generation: i32,
    protocol_type: String,
    protocol: Option<String>,
    leader: Option<String>,
    members: BTreeMap<String, ClassicMember>,
    /// Ids that were handed out for a join to come (KIP-394), and when each lapses.
    pending_members: BTreeMap<String, Instant>,
    /// When its last generation was recorded.
    recorded_ms: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClassicGroupState {
    Empty,
    /// Members are joining. A group that was empty also waits until `not_before`, for more of them.
    PreparingRebalance {
        deadline: Instant,
        not_before: Option<Instant>,
    },
    /// The leader is working out the assignment.
    CompletingRebalance,
    Stable,
}

/// What is recorded of a member, and goes with it to the other protocol.
#[derive(Clone, Debug, Default)]
pub struct ClassicMemberMetadata {
    /// Set for a static member (KIP-345).
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// In order of preference.
    pub protocols: Vec<MemberProtocol>,
    pub assignment: Bytes,
}

#[derive(Default)]
struct ClassicMember {
    metadata: ClassicMemberMetadata,
    /// `None` while the group is being loaded.
    session_deadline: Option<Instant>,
    /// By when it must ask for its assignment, if it has not yet.
    sync_deadline: Option<Instant>,
    awaiting_join: Option<JoinResponder>,
    awaiting_sync: Option<SyncResponder>,
}

impl ClassicGroup {
    pub fn new(id: Arc<str>, config: GroupConfig) -> Self {
        Self {
            id,
            config,
            state: ClassicGroupState::Empty,
            generation: 0,
            protocol_type: String::new(),
            protocol: None,
            leader: None,
            members: BTreeMap::new(),
            pending_members: BTreeMap::new(),
            recorded_ms: None,
        }
    }

    /// A stable group of members that had the other protocol, which at once rebalances.
    pub fn convert_from_consumer_group(&mut self, generation: i32, seats: BTreeMap<String, ClassicMemberMetadata>) {
        self.members = seats
            .into_iter()
            .map(|(id, seat)| (id, ClassicMember { metadata: seat, ..ClassicMember::default() }))
            .collect();
        (self.generation, self.state, self.protocol_type) =
            (generation, ClassicGroupState::Stable, PROTOCOL_TYPE.to_owned());
        (self.leader, self.protocol) = (self.members.keys().next().cloned(), self.choose_protocol());
    }

    /// Forgets everything. Members that are waiting are told to join again.
    pub fn reset(&mut self) {
        self.members.values_mut().for_each(|member| member.fail_waiting_requests(ErrorCode::RebalanceInProgress));
        *self = Self::new(self.id.clone(), self.config);
    }

    /// Whether it is no different from a group that never was.
    pub fn is_vacant(&self) -> bool {
        self.generation == 0 && self.members.is_empty() && self.pending_members.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.state == ClassicGroupState::Empty
    }

    pub fn member_slots(&self) -> usize {
        self.pending_members.len()
            + self.members.values().map(|member| member_slots(&member.metadata.protocols, [])).sum::<usize>()
    }

    pub fn member_slots_of(&self, MemberIdentity { member_id, instance_id }: &MemberIdentity) -> usize {
        let predecessor = instance_id.as_ref().and_then(|instance| self.static_member_id(instance));
        let member = self.members.get(predecessor.as_ref().unwrap_or(member_id));
        member.map_or(self.pending_members.contains_key(member_id).into(), |member| {
            member_slots(&member.metadata.protocols, [])
        })
    }

    pub fn has_pending_members(&self) -> bool {
        !self.pending_members.is_empty()
    }

    pub fn empty_since_ms(&self) -> Option<i64> {
        self.recorded_ms.filter(|_| self.is_empty())
    }

    pub fn generation(&self) -> i32 {
        self.generation
    }

    /// Each member with its subscription, if they are all consumers.
    pub fn member_subscriptions(
        &self,
        image: &MetadataImage,
    ) -> Option<Vec<(&String, &ClassicMemberMetadata, Subscription)>> {
        let subscription = |member: &ClassicMember| {
            let chosen = self.protocol.as_ref().and_then(|name| member.protocol_metadata(name));
            Subscription::decode(chosen.or(member.metadata.protocols.first().map(|first| &first.metadata))?, image).ok()
        };
        let consumers = self.members.iter().map(|(id, member)| Some((id, &member.metadata, subscription(member)?)));
        (self.members.is_empty() || self.protocol_type == PROTOCOL_TYPE).then(|| consumers.collect())?
    }

    /// `None` if the members say what they read in a way that is not understood here.
    pub fn subscribed_topics(&self, image: &MetadataImage) -> Option<BTreeSet<String>> {
        Some(self.member_subscriptions(image)?.into_iter().flat_map(|(.., subscription)| subscription.topics).collect())
    }

    pub fn is_stable(&self) -> bool {
        self.state == ClassicGroupState::Stable
    }

    pub fn listing(&self) -> GroupListing {
        let state = match self.state {
            ClassicGroupState::Empty => "Empty",
            ClassicGroupState::PreparingRebalance { .. } => "PreparingRebalance",
            ClassicGroupState::CompletingRebalance => "CompletingRebalance",
            ClassicGroupState::Stable => "Stable",
        };
        GroupListing { id: self.id.to_string(), is_classic: true, protocol_type: self.protocol_type.clone(), state }
    }

    pub fn describe(&self) -> GroupDescription {
        let protocol = self.protocol.as_ref().filter(|_| self.is_stable());
        let describe = |(id, member): (&String, &ClassicMember)| ClassicMemberDescription {
            identity: MemberIdentity { member_id: id.clone(), instance_id: member.metadata.instance_id.clone() },
            client_id: member.metadata.client_id.clone(),
            client_host: member.metadata.client_host.clone(),
            metadata: protocol.and_then(|name| member.protocol_metadata(name)).cloned().unwrap_or_default(),
            assignment: member.metadata.assignment.clone(),
        };
        let members = self.members.iter().map(describe).collect();
        GroupDescription::Classic { listing: self.listing(), protocol: protocol.cloned().unwrap_or_default(), members }
    }

    pub fn heartbeat(&mut self, identity: &MemberIdentity, generation: i32, now: Instant) -> Result<(), ErrorCode> {
        self.find_member_in_generation(identity, generation)?.renew_session(now);
        if matches!(self.state, ClassicGroupState::PreparingRebalance { .. }) {
            Err(ErrorCode::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    pub fn leave(&mut self, leavers: &[MemberIdentity], step: &mut StepContext<'_>) -> Vec<Result<(), ErrorCode>> {
        let size = self.members.len();
        let leave = |identity: &MemberIdentity| {
            let id = match &identity.instance_id {
                // An administrator may remove a static member by its instance alone.
                Some(instance) if identity.member_id.is_empty() => {
                    self.static_member_id(instance).ok_or(ErrorCode::UnknownMemberId)?
                }
                _ if self.pending_members.remove(&identity.member_id).is_some() => return Ok(()),
                _ => self.find_member(identity).map(|_| identity.member_id.clone())?,
            };
            self.remove_member(&id);
            Ok(())
        };
        let results = leavers.iter().map(leave).collect();
        self.rebalance_after_departures(size, step);
        results
    }

    pub fn validate_offset_commit(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        now: Instant,
    ) -> Result<(), ErrorCode> {
        if generation >= 0 || self.state != ClassicGroupState::Empty {
            self.find_member_in_generation(identity, generation)?.renew_session(now);
        }
        if self.state == ClassicGroupState::CompletingRebalance { Err(ErrorCode::RebalanceInProgress) } else { Ok(()) }
    }

    pub fn renew_sessions(&mut self, now: Instant) {
        self.members.values_mut().for_each(|member| member.renew_session(now));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let of_phase = match self.state {
            ClassicGroupState::PreparingRebalance { deadline, not_before } => Some(not_before.unwrap_or(deadline)),
            _ => None,
        };
        self.members
            .values()
            .filter_map(ClassicMember::deadline)
            .chain(self.pending_members.values().copied())
            .chain(of_phase)
            .min()
    }

    pub fn expire(&mut self, step: &mut StepContext<'_>) {
        let size = self.members.len();
        self.pending_members.retain(|_, lapses| *lapses > step.now);
        self.remove_members_where(|member| member.deadline().is_some_and(|deadline| deadline <= step.now));
        self.rebalance_after_departures(size, step);
    }

    fn find_member(&mut self, identity: &MemberIdentity) -> Result<&mut ClassicMember, ErrorCode> {
        match identity.instance_id.as_ref().map(|instance| self.static_member_id(instance)) {
            Some(None) => Err(ErrorCode::UnknownMemberId),
            Some(Some(current)) if current != identity.member_id => Err(ErrorCode::FencedInstanceId),
            _ => self.members.get_mut(&identity.member_id).ok_or(ErrorCode::UnknownMemberId),
        }
    }

    fn find_member_in_generation(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
    ) -> Result<&mut ClassicMember, ErrorCode> {
        let is_current = generation == self.generation;
        Some(self.find_member(identity)?).filter(|_| is_current).ok_or(ErrorCode::IllegalGeneration)
    }

    fn static_member_id(&self, instance: &str) -> Option<String> {
        self.members
            .iter()
            .find(|(_, member)| member.metadata.instance_id.as_deref() == Some(instance))
            .map(|(id, _)| id.clone())
    }

    fn remove_member(&mut self, id: &str) {
        if let Some(mut member) = self.members.remove(id) {
            member.fail_waiting_requests(ErrorCode::UnknownMemberId);
        }
    }

    fn remove_members_where(&mut self, test: impl Fn(&ClassicMember) -> bool) {
        for (_, mut member) in self.members.extract_if(.., |_, member| test(member)) {
            member.fail_waiting_requests(ErrorCode::UnknownMemberId);
        }
    }
}

impl ClassicMember {
    fn renew_session(&mut self, now: Instant) {
        self.session_deadline = Some(now + self.metadata.session_timeout);
    }

    /// A member that is waiting for a reply cannot send heartbeats, so its session does not run meanwhile.
    fn deadline(&self) -> Option<Instant> {
        let is_waiting = self.awaiting_join.is_some() || self.awaiting_sync.is_some();
        self.session_deadline.into_iter().chain(self.sync_deadline).min().filter(|_| !is_waiting)
    }

    fn protocol_metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.metadata.protocols.iter().find(|offered| offered.name == protocol).map(|offered| &offered.metadata)
    }

    fn fail_waiting_requests(&mut self, error: ErrorCode) {
        if let Some(reply) = self.awaiting_join.take() {
            drop(reply.send(Err(error.into())));
        }
        if let Some(reply) = self.awaiting_sync.take() {
            drop(reply.send(Err(error)));
        }
    }
}
