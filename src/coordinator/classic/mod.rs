//! The members of a group under the classic protocol. The group is given the time, and does no I/O except through its
//! journal.
//!
//! ```text
//! Empty ──join──► PreparingRebalance ──all joined──► CompletingRebalance ──leader's SyncGroup──► Stable
//!   ▲                 │      ▲                                │                                    │
//!   └──nobody left────┘      └───────────────a member joins, changes, leaves or expires────────────┘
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
use crate::rebalances::RebalanceNote;
use crate::runtime::StepContext;
use crate::{
    ClassicMemberDescription, GroupDescription, GroupKind, GroupListing, JoinGroupError, JoinGroupResult,
    MemberAtFault, MemberIdentity, MemberProtocol, Rebalance, RebalanceReason, SyncGroupResult,
};

/// Where the response to a waiting JoinGroup request goes.
pub type JoinResponder = oneshot::Sender<Result<JoinGroupResult, JoinGroupError>>;
/// Where the response to a waiting SyncGroup request goes.
pub type SyncResponder = oneshot::Sender<Result<SyncGroupResult, ErrorCode>>;

/// Sends the response to a JoinGroup or SyncGroup request.
pub fn respond<T>(responder: oneshot::Sender<T>, response: T) {
    // This fails only if the client has disconnected, and then there is nobody to tell.
    let _ = responder.send(response);
}

/// A group's membership under the classic protocol, where a member computes the assignment.
pub(crate) struct ClassicGroup {
    id: Arc<str>,
    config: Arc<GroupConfig>,
    state: ClassicGroupState,
    generation: i32,
    protocol_type: String,
    protocol: Option<String>,
    leader: Option<String>,
    members: BTreeMap<String, ClassicMember>,
    /// The member ids that were handed out for a join that has not arrived yet (KIP-394), and when each expires.
    pending_members: BTreeMap<String, Instant>,
    /// When the group's record was last written. For an empty group, offset retention counts from then.
    recorded_ms: Option<i64>,
    rebalance_notes: Vec<RebalanceNote>,
}

/// The states in the diagram above, with Kafka's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClassicGroupState {
    Empty,
    /// Members are joining. A group that was empty also waits until `not_before`, in case more members arrive.
    PreparingRebalance {
        deadline: Instant,
        not_before: Option<Instant>,
    },
    /// The leader is computing the assignment.
    CompletingRebalance,
    Stable,
}

/// The part of a member that is stored, and that carries over when the group changes protocol.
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

/// A member, with its timers and any request that it is waiting on.
#[derive(Default)]
struct ClassicMember {
    metadata: ClassicMemberMetadata,
    /// `None` while the group is being loaded.
    session_deadline: Option<Instant>,
    /// When the member is removed unless it has sent SyncGroup. `None` once it has.
    sync_deadline: Option<Instant>,
    awaiting_join: Option<JoinResponder>,
    awaiting_sync: Option<SyncResponder>,
}

impl ClassicGroup {
    pub fn new(id: Arc<str>, config: Arc<GroupConfig>) -> Self {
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
            rebalance_notes: Vec::new(),
        }
    }

    /// Becomes a stable group of `members`, which come from a consumer group. The caller must begin a rebalance at
    /// once.
    pub fn convert_from_consumer_group(&mut self, generation: i32, members: BTreeMap<String, ClassicMemberMetadata>) {
        self.members = members
            .into_iter()
            .map(|(id, metadata)| (id, ClassicMember { metadata, ..ClassicMember::default() }))
            .collect();
        self.generation = generation;
        self.state = ClassicGroupState::Stable;
        self.protocol_type = PROTOCOL_TYPE.to_owned();
        self.leader = self.members.keys().next().cloned();
        self.protocol = self.choose_protocol();
    }

    /// Forgets all state. Members with a waiting request are told to join again.
    pub fn reset(&mut self) {
        for member in self.members.values_mut() {
            member.fail_waiting_requests(ErrorCode::RebalanceInProgress);
        }
        *self = Self::new(self.id.clone(), self.config.clone());
    }

    /// Whether the group is indistinguishable from one that never existed.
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

    pub fn take_rebalance_notes(&mut self) -> Vec<RebalanceNote> {
        std::mem::take(&mut self.rebalance_notes)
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

    /// Each member's id, metadata and decoded subscription. `None` unless all the members are consumers.
    pub fn member_subscriptions(
        &self,
        image: &MetadataImage,
    ) -> Option<Vec<(&String, &ClassicMemberMetadata, Subscription)>> {
        let subscription = |member: &ClassicMember| {
            let chosen = self.protocol.as_ref().and_then(|name| member.protocol_metadata(name));
            Subscription::decode(chosen.or(member.metadata.protocols.first().map(|first| &first.metadata))?, image).ok()
        };
        if !self.members.is_empty() && self.protocol_type != PROTOCOL_TYPE {
            return None;
        }
        self.members.iter().map(|(id, member)| Some((id, &member.metadata, subscription(member)?))).collect()
    }

    /// The topics that any member subscribes to. `None` if the members' metadata is not a consumer subscription.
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
        GroupListing {
            id: self.id.to_string(),
            kind: GroupKind::Classic,
            protocol_type: self.protocol_type.clone(),
            state,
        }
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

    /// Renews a member's session, and tells it whether it must join again.
    pub fn heartbeat(&mut self, identity: &MemberIdentity, generation: i32, now: Instant) -> Result<(), ErrorCode> {
        self.find_member_in_generation(identity, generation)?.renew_session(now);
        if matches!(self.state, ClassicGroupState::PreparingRebalance { .. }) {
            Err(ErrorCode::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    /// Removes members, and returns a result for each.
    pub fn leave(
        &mut self,
        leaving_members: &[MemberIdentity],
        reason: Option<&str>,
        step: &mut StepContext<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let mut departures = Vec::new();
        let leave = |identity: &MemberIdentity| {
            let id = match &identity.instance_id {
                // An administrator may remove a static member by its instance id alone.
                Some(instance) if identity.member_id.is_empty() => {
                    self.static_member_id(instance).ok_or(ErrorCode::UnknownMemberId)?
                }
                _ if self.pending_members.remove(&identity.member_id).is_some() => return Ok(()),
                _ => self.find_member(identity).map(|_| identity.member_id.clone())?,
            };
            departures.extend(self.remove_member(&id).map(|member| (member, RebalanceReason::MemberLeft)));
            Ok(())
        };
        let results = leaving_members.iter().map(leave).collect();
        if let Some(rebalance) = Rebalance::after_departures(&departures, step.wall_clock_ms) {
            self.begin_rebalance(rebalance.with_client_reason(reason), step.now);
        }
        self.try_complete_join(step);
        results
    }

    /// Checks that a member may commit offsets, and renews its session. An empty group also accepts a commit from
    /// outside, which has a negative generation.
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
        for member in self.members.values_mut() {
            member.renew_session(now);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let join_phase_deadline = match self.state {
            ClassicGroupState::PreparingRebalance { deadline, not_before } => Some(not_before.unwrap_or(deadline)),
            _ => None,
        };
        self.members
            .values()
            .filter_map(ClassicMember::deadline)
            .chain(self.pending_members.values().copied())
            .chain(join_phase_deadline)
            .min()
    }

    /// Removes the members and pending ids whose deadlines have passed, and ends the join phase if that is due.
    pub fn expire(&mut self, step: &mut StepContext<'_>) {
        self.pending_members.retain(|_, expires_at| *expires_at > step.now);
        let is_past = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= step.now);
        let expired = self.remove_members_where(|member| is_past(member.deadline()));
        let departures = Vec::from_iter(expired.iter().map(|(id, member)| {
            let is_silent = is_past(member.session_deadline);
            let reason = if is_silent { RebalanceReason::SessionTimeout } else { RebalanceReason::RebalanceTimeout };
            (member.at_fault(id), reason)
        }));
        if matches!(self.state, ClassicGroupState::PreparingRebalance { .. }) {
            self.rebalance_notes.extend(departures.into_iter().map(|(member, _)| RebalanceNote::HeldUpBy(member)));
        } else if let Some(rebalance) = Rebalance::after_departures(&departures, step.wall_clock_ms) {
            self.begin_rebalance(rebalance, step.now);
        }
        self.try_complete_join(step);
    }

    /// Finds a member by its id. If an instance id is given, it must belong to that member.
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
        let member = self.find_member(identity)?;
        if is_current { Ok(member) } else { Err(ErrorCode::IllegalGeneration) }
    }

    fn static_member_id(&self, instance: &str) -> Option<String> {
        self.members
            .iter()
            .find(|(_, member)| member.metadata.instance_id.as_deref() == Some(instance))
            .map(|(id, _)| id.clone())
    }

    fn remove_member(&mut self, id: &str) -> Option<MemberAtFault> {
        let mut member = self.members.remove(id)?;
        member.fail_waiting_requests(ErrorCode::UnknownMemberId);
        Some(member.at_fault(id))
    }

    /// Returns the removed members, with their ids.
    fn remove_members_where(&mut self, should_remove: impl Fn(&ClassicMember) -> bool) -> Vec<(String, ClassicMember)> {
        let mut removed = Vec::from_iter(self.members.extract_if(.., |_, member| should_remove(member)));
        for (_, member) in &mut removed {
            member.fail_waiting_requests(ErrorCode::UnknownMemberId);
        }
        removed
    }
}

impl ClassicMember {
    fn at_fault(&self, id: &str) -> MemberAtFault {
        MemberAtFault::new(id, &self.metadata.client_id, &self.metadata.client_host)
    }

    fn renew_session(&mut self, now: Instant) {
        self.session_deadline = Some(now + self.metadata.session_timeout);
    }

    /// When the member expires. One that is waiting for a response cannot send heartbeats, so it has no deadline
    /// meanwhile.
    fn deadline(&self) -> Option<Instant> {
        let is_waiting = self.awaiting_join.is_some() || self.awaiting_sync.is_some();
        self.session_deadline.into_iter().chain(self.sync_deadline).min().filter(|_| !is_waiting)
    }

    fn protocol_metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.metadata.protocols.iter().find(|offered| offered.name == protocol).map(|offered| &offered.metadata)
    }

    fn fail_waiting_requests(&mut self, error: ErrorCode) {
        if let Some(responder) = self.awaiting_join.take() {
            respond(responder, Err(error.into()));
        }
        if let Some(responder) = self.awaiting_sync.take() {
            respond(responder, Err(error));
        }
    }
}
