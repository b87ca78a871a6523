//! Classic-protocol members of a consumer group, which exist while the group migrates between protocols.
//!
//! Each such member has a generation of its own, which is its member epoch, and none is the leader. JoinGroup gets its
//! response at once, SyncGroup returns what the coordinator has assigned, and Heartbeat tells the member to join again
//! whenever its assignment can make progress.

use std::collections::BTreeMap;

use bytes::Bytes;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ErrorCode, Malformed};

use super::ConsumerGroup;
use super::member::{ConsumerMember, ConsumerMemberMetadata};
use crate::classic::{ClassicGroup, ClassicMemberMetadata};
use crate::embedded_protocol::{PROTOCOL_TYPE, Subscription, decode_assignment, encode_assignment};
use crate::reconciler::{CurrentAssignment, MemberState, Reconciler};
use crate::runtime::StepContext;
use crate::{
    JoinGroupError, JoinGroupParams, JoinGroupResult, MemberIdentity, MemberProtocol, RebalanceReason, SyncGroupParams,
    SyncGroupResult,
};

impl ConsumerGroup {
    /// Takes over the members of a classic group. Every member keeps its current partitions.
    pub fn convert_from_classic_group(
        &mut self,
        classic: &ClassicGroup,
        step: &StepContext<'_>,
    ) -> Result<(), Malformed> {
        let consumers =
            classic.member_subscriptions(step.image).ok_or(Malformed::new("its members are not consumers"))?;
        let epoch = classic.generation();
        self.reconciler = Reconciler::new(self.reconciler.group_id().clone(), epoch);
        for (id, classic_metadata, subscription) in consumers {
            let target = decode_assignment(&classic_metadata.assignment, step.image)?;
            // A cooperative member may not yet have revoked the partitions that its last assignment took from it.
            let revoking = &subscription.owned - &target;
            let state = if revoking.is_empty() { MemberState::Stable } else { MemberState::Unrevoked };
            let mut member = ConsumerMember {
                metadata: metadata_from_classic(classic_metadata.clone(), subscription),
                target: target.clone(),
                ..ConsumerMember::default()
            };
            member.set_current_assignment(CurrentAssignment {
                epoch,
                previous_epoch: epoch,
                state,
                assigned: target,
                revoking,
            });
            self.reconciler.set_member(id, Some(member));
        }
        self.renew_sessions(step.now, step.image);
        Ok(())
    }

    /// The generation and members for the equivalent classic group. `None` if there are no members, or any uses the
    /// consumer protocol.
    pub fn members_for_downgrade(
        &self,
        image: &MetadataImage,
    ) -> Option<(i32, BTreeMap<String, ClassicMemberMetadata>)> {
        if self.reconciler.is_empty() || !self.reconciler.members().values().all(ConsumerMember::is_classic) {
            return None;
        }
        let to_classic = |(id, member): (&String, &ConsumerMember)| {
            let ConsumerMemberMetadata { instance_id, client_id, client_host, rebalance_timeout, classic, .. } =
                member.metadata.clone();
            let (session_timeout, protocols) = classic?;
            let assignment = member.classic_assignment(image);
            Some((
                id.clone(),
                ClassicMemberMetadata {
                    instance_id,
                    client_id,
                    client_host,
                    session_timeout,
                    rebalance_timeout,
                    protocols,
                    assignment,
                },
            ))
        };
        Some((
            self.reconciler.epochs().assignment,
            self.reconciler.members().iter().map(to_classic).collect::<Option<_>>()?,
        ))
    }

    /// Handles JoinGroup, which does for a classic member what a heartbeat does for the others.
    pub fn classic_join(
        &mut self,
        join: JoinGroupParams,
        unique_suffix: &str,
        step: &StepContext<'_>,
    ) -> Result<JoinGroupResult, JoinGroupError> {
        let is_shared = |offered: &MemberProtocol| {
            let others = self.reconciler.members().iter().filter(|(id, _)| **id != join.identity.member_id);
            let mut classic_members = others.filter_map(|(_, member)| member.metadata.classic.as_ref());
            classic_members.all(|(_, protocols)| protocols.iter().any(|protocol| protocol.name == offered.name))
        };
        if join.protocol_type != PROTOCOL_TYPE || !join.protocols.iter().any(is_shared) {
            return Err(ErrorCode::InconsistentGroupProtocol.into());
        }
        let first = join.protocols.first().ok_or(ErrorCode::InconsistentGroupProtocol)?.clone();
        let mut subscription =
            Subscription::decode(&first.metadata, step.image).or(Err(ErrorCode::InconsistentGroupProtocol))?;

        let mut identity = join.identity.clone();
        if identity.member_id.is_empty() {
            identity.member_id = join.new_member_id(unique_suffix);
            if identity.instance_id.is_none() && join.requires_known_member_id {
                return Err(JoinGroupError::MemberIdRequired(identity.member_id));
            }
        } else if identity.instance_id.is_some() {
            self.reconciler.find_member(&identity).map_err(|error| error.code())?;
        }
        let old = self.reconciler.admit_member(&identity, self.config.max_size, true).map_err(|error| error.code())?;
        let owned = std::mem::take(&mut subscription.owned);
        let JoinGroupParams {
            client_id,
            client_host,
            session_timeout,
            rebalance_timeout,
            protocols,
            protocol_type,
            ..
        } = join;
        let MemberIdentity { member_id, instance_id } = identity;
        let assignment = Bytes::new();
        let classic_metadata = ClassicMemberMetadata {
            instance_id,
            client_id,
            client_host,
            session_timeout,
            rebalance_timeout,
            protocols,
            assignment,
        };
        self.update_member_and_targets(&member_id, old, metadata_from_classic(classic_metadata, subscription), step);
        let mut member = self.reconciler.members().get(&member_id).cloned().unwrap_or_default();
        self.reconciler.reconcile_member(&mut member, Some(&owned));
        member.session_deadline = Some(step.now + session_timeout);
        member.rebalance_deadline = Some(step.now + rebalance_timeout);
        let generation = member.current.epoch;
        self.reconciler.set_member(&member_id, Some(member));
        Ok(JoinGroupResult {
            generation,
            protocol_type,
            protocol: first.name,
            member_id,
            awaits_commit: true,
            ..JoinGroupResult::default()
        })
    }

    /// Handles SyncGroup by returning the member's current assignment.
    pub fn classic_sync(
        &mut self,
        params: SyncGroupParams,
        step: &StepContext<'_>,
    ) -> Result<SyncGroupResult, ErrorCode> {
        let assignment_epoch = self.reconciler.epochs().assignment;
        let member = self.validate_classic_member(&params.identity, params.generation, step)?;
        let protocol = member.first_protocol().map(|protocol| protocol.name.clone()).unwrap_or_default();
        if params.protocol_type.is_some_and(|claimed| claimed != PROTOCOL_TYPE)
            || params.protocol.is_some_and(|claimed| claimed != protocol)
        {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        if member.current.epoch < assignment_epoch && member.current.state != MemberState::Unrevoked {
            return Err(ErrorCode::RebalanceInProgress);
        }
        member.rebalance_deadline = None;
        Ok(SyncGroupResult {
            protocol_type: PROTOCOL_TYPE.to_owned(),
            protocol,
            assignment: member.classic_assignment(step.image),
        })
    }

    /// Handles Heartbeat. REBALANCE_IN_PROGRESS tells the member to join again, which is how it moves towards its
    /// target.
    pub fn classic_heartbeat(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        step: &StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let ConsumerMember { target, current, .. } =
            self.reconciler.find_member(identity).map_err(|error| error.code())?;
        let can_progress = match current.state {
            MemberState::Stable => false,
            MemberState::Unrevoked => true,
            MemberState::Unreleased => {
                target.difference(&current.assigned).all(|partition| !self.reconciler.is_claimed(partition))
            }
        };
        let must_join = can_progress || current.epoch < self.reconciler.epochs().group;
        let member = self.validate_classic_member(identity, generation, step)?;
        if must_join {
            member.rebalance_deadline.get_or_insert(step.now + member.metadata.rebalance_timeout);
            return Err(ErrorCode::RebalanceInProgress);
        }
        Ok(())
    }

    /// Handles LeaveGroup. An administrator also uses it to remove members of either protocol.
    pub fn classic_leave(
        &mut self,
        leaving_members: &[MemberIdentity],
        reason: Option<&str>,
        step: &StepContext<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let find = |identity: &MemberIdentity| match &identity.instance_id {
            Some(instance) if identity.member_id.is_empty() => {
                self.reconciler.static_member_id(instance).cloned().ok_or(ErrorCode::UnknownMemberId)
            }
            _ => {
                self.reconciler.find_member(identity).map(|_| identity.member_id.clone()).map_err(|error| error.code())
            }
        };
        let found = Vec::from_iter(leaving_members.iter().map(find));
        let ids = Vec::from_iter(found.iter().flatten().cloned());
        let rebalance = self.reconciler.remove_members(&ids, |_| RebalanceReason::MemberLeft, step);
        self.rebalance_after_departures(rebalance.map(|rebalance| rebalance.with_client_reason(reason)), step);
        found.into_iter().map(|id| id.map(drop)).collect()
    }

    /// Finds a classic member, checks its generation, and renews its session. The caller may change only the member's
    /// timers, since other changes would bypass the undo log.
    fn validate_classic_member(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        step: &StepContext<'_>,
    ) -> Result<&mut ConsumerMember, ErrorCode> {
        self.reconciler.find_member(identity).map_err(|error| error.code())?;
        let member = self.reconciler.member_for_timers(&identity.member_id).filter(|member| member.is_classic());
        let member = member.ok_or(ErrorCode::UnknownMemberId)?;
        member.check_epoch(generation)?;
        // A classic member has its own session timeout, so the group's is not needed.
        member.renew_session(step.now, Default::default());
        Ok(member)
    }
}

impl ConsumerMember {
    fn first_protocol(&self) -> Option<&MemberProtocol> {
        self.metadata.classic.as_ref()?.1.first()
    }

    /// The member's current assignment, encoded in the version of its subscription.
    fn classic_assignment(&self, image: &MetadataImage) -> Bytes {
        let subscription = self.first_protocol().and_then(|first| Subscription::decode(&first.metadata, image).ok());
        encode_assignment(&self.current.assigned, subscription.map_or(0, |subscription| subscription.version), image)
    }
}

fn metadata_from_classic(
    classic_metadata: ClassicMemberMetadata,
    Subscription { topics, rack, .. }: Subscription,
) -> ConsumerMemberMetadata {
    let ClassicMemberMetadata {
        instance_id,
        client_id,
        client_host,
        session_timeout,
        rebalance_timeout,
        protocols,
        ..
    } = classic_metadata;
    let classic = Some((session_timeout, protocols));
    ConsumerMemberMetadata {
        instance_id,
        rack,
        client_id,
        client_host,
        topics,
        pattern: None,
        viewer: None,
        rebalance_timeout,
        assignor: None,
        classic,
    }
}
