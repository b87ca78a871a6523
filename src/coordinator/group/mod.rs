//! One consumer group under the classic protocol. It is given the time, and does no I/O but for its journal.
//!
//! ```text
//! Empty ──join──► Preparing ──all joined──► Completing ──leader's sync──► Stable
//!   ▲                 │ ▲                       │                           │
//!   └──nobody left────┘ └───────a member comes, changes, leaves or expires──┘
//! ```

mod join;
mod messages;
mod rebalance;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::GroupConfig;
use floodmark_wire::ErrorCode;
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use messages::*;
pub(crate) use stored::decode;

use crate::runtime::Step;

type JoinReply = oneshot::Sender<Result<Joined, JoinRefusal>>;
type SyncReply = oneshot::Sender<Result<Synced, ErrorCode>>;

pub(crate) struct Group {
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
    offsets: BTreeMap<TopicPartition, CommittedOffset>,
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

#[derive(Default)]
struct Member {
    /// Set for a static member (KIP-345).
    instance_id: Option<String>,
    client_id: String,
    client_host: String,
    session_timeout: Duration,
    rebalance_timeout: Duration,
    /// In order of preference.
    protocols: Vec<Protocol>,
    assignment: Bytes,
    /// `None` while the group is being loaded.
    session_end: Option<Instant>,
    /// By when it must ask for its assignment, if it has not yet.
    sync_by: Option<Instant>,
    joining: Option<JoinReply>,
    syncing: Option<SyncReply>,
}

impl Group {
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
            offsets: BTreeMap::new(),
        }
    }

    /// Whether it is no different from a group that never was.
    pub fn is_blank(&self) -> bool {
        self.generation == 0 && self.members.is_empty() && self.expected.is_empty() && self.offsets.is_empty()
    }

    pub fn offsets(&self) -> &BTreeMap<TopicPartition, CommittedOffset> {
        &self.offsets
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

    pub fn commit_offsets(
        &mut self,
        identity: &Identity,
        generation: i32,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        step: &mut Step<'_>,
    ) -> Result<(), ErrorCode> {
        if generation >= 0 && self.is_blank() {
            return Err(ErrorCode::GroupIdNotFound);
        }
        if generation >= 0 || self.phase != Phase::Empty {
            self.member_of_generation(identity, generation)?.renew_session(step.now);
            if self.phase == Phase::Completing {
                return Err(ErrorCode::RebalanceInProgress);
            }
        }
        let mut records = offsets
            .iter()
            .map(|(partition, offset)| stored::offset_record(&self.id, partition, offset, step.wall_clock_ms));
        step.journal.append(&mut records).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::InvalidCommitOffsetSize,
            other => other,
        })?;
        self.offsets.extend(offsets);
        Ok(())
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
            .find(|(_, member)| member.instance_id.as_deref() == Some(instance))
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
        self.session_end = Some(now + self.session_timeout);
    }

    /// A member that is waiting for a reply cannot send heartbeats, so its session does not run meanwhile.
    fn deadline(&self) -> Option<Instant> {
        let is_waiting = self.joining.is_some() || self.syncing.is_some();
        self.session_end.into_iter().chain(self.sync_by).min().filter(|_| !is_waiting)
    }

    fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|offered| offered.name == protocol).map(|offered| &offered.metadata)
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
