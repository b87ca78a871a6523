//! Members that speak the classic protocol, while a group migrates. Each has a generation to itself: its epoch.
//!
//! None of them leads. A join is answered at once, a sync hands over what the coordinator has assigned, and a heartbeat
//! says to join again whenever there is a step to take.

use std::collections::BTreeMap;

use bytes::Bytes;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ErrorCode, Malformed};

use super::member::{ConsumerMember, ConsumerMemberMetadata, ConsumerMemberState, CurrentAssignment};
use super::{ConsumerGroup, GroupEpochs};
use crate::classic::{ClassicGroup, ClassicMemberMetadata};
use crate::embedded_protocol::{PROTOCOL_TYPE, Subscription, decode_assignment, encode_assignment};
use crate::runtime::StepContext;
use crate::{
    JoinGroupError, JoinGroupParams, JoinGroupResult, MemberIdentity, MemberProtocol, SyncGroupParams, SyncGroupResult,
};

impl ConsumerGroup {
    /// Every member keeps what it has.
    pub fn convert_from_classic_group(
        &mut self,
        classic: &ClassicGroup,
        step: &StepContext<'_>,
    ) -> Result<(), Malformed> {
        let consumers =
            classic.member_subscriptions(step.image).ok_or(Malformed::new("its members are not consumers"))?;
        let epoch = classic.generation();
        for (id, seat, subscription) in consumers {
            let target = decode_assignment(&seat.assignment, step.image)?;
            // A cooperative member may not yet have given up what its last assignment took from it.
            let revoking = &subscription.owned - &target;
            let stage = if revoking.is_empty() {
                ConsumerMemberState::Stable
            } else {
                ConsumerMemberState::UnrevokedPartitions
            };
            let mut member = ConsumerMember {
                metadata: metadata_from_classic(seat.clone(), subscription),
                target: target.clone(),
                ..ConsumerMember::default()
            };
            member.set_current_assignment(CurrentAssignment {
                epoch,
                previous_epoch: epoch,
                state: stage,
                assigned: target,
                revoking,
            });
            self.set_member(id, Some(member));
        }
        self.epochs = Some(GroupEpochs { group: epoch, assignment: epoch, topics_fingerprint: 0 });
        self.renew_sessions(step.now, step.image);
        Ok(())
    }

    /// The epoch and the members, if there are some and all of them are classic.
    pub fn members_for_downgrade(
        &self,
        image: &MetadataImage,
    ) -> Option<(i32, BTreeMap<String, ClassicMemberMetadata>)> {
        if self.is_empty() || !self.members.values().all(ConsumerMember::is_classic) {
            return None;
        }
        let seat = |(id, member): (&String, &ConsumerMember)| {
            let ConsumerMemberMetadata { instance_id, client_id, client_host, rebalance_timeout, classic, .. } =
                member.metadata.clone();
            let ((session_timeout, protocols), assignment) = (classic?, member.classic_assignment(image));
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
        Some((self.epochs().assignment, self.members.iter().map(seat).collect::<Option<_>>()?))
    }

    pub fn classic_join(
        &mut self,
        join: JoinGroupParams,
        unique: &str,
        step: &StepContext<'_>,
    ) -> Result<JoinGroupResult, JoinGroupError> {
        let is_shared = |offered: &MemberProtocol| {
            let others = self.members.iter().filter(|(id, _)| **id != join.identity.member_id);
            let mut lists = others.filter_map(|(_, member)| member.metadata.classic.as_ref());
            lists.all(|(_, protocols)| protocols.iter().any(|protocol| protocol.name == offered.name))
        };
        let first = join
            .protocols
            .first()
            .filter(|_| join.protocol_type == PROTOCOL_TYPE && join.protocols.iter().any(is_shared));
        let first = first.ok_or(ErrorCode::InconsistentGroupProtocol)?.clone();
        let mut subscription =
            Subscription::decode(&first.metadata, step.image).or(Err(ErrorCode::InconsistentGroupProtocol))?;

        let mut identity = join.identity.clone();
        if identity.member_id.is_empty() {
            identity.member_id = join.new_member_id(unique);
            if identity.instance_id.is_none() && join.requires_known_member_id {
                return Err(JoinGroupError::MemberIdRequired(identity.member_id));
            }
        } else if identity.instance_id.is_some() {
            self.find_member(&identity).map_err(|error| error.code())?;
        }
        let (old, owned) = (
            self.admit_member(&identity, true).map_err(|error| error.code())?,
            std::mem::take(&mut subscription.owned),
        );
        let JoinGroupParams {
            client_id,
            client_host,
            session_timeout,
            rebalance_timeout,
            protocols,
            protocol_type,
            ..
        } = join;
        let (MemberIdentity { member_id, instance_id }, assignment) = (identity, Bytes::new());
        let seat = ClassicMemberMetadata {
            instance_id,
            client_id,
            client_host,
            session_timeout,
            rebalance_timeout,
            protocols,
            assignment,
        };
        let mut member =
            self.update_member_and_targets(&member_id, old, metadata_from_classic(seat, subscription), step);
        self.reconcile_member(&mut member, Some(&owned));
        (member.session_deadline, member.rebalance_deadline) =
            (Some(step.now + session_timeout), Some(step.now + rebalance_timeout));
        let generation = member.current.epoch;
        self.set_member(&member_id, Some(member));
        Ok(JoinGroupResult {
            generation,
            protocol_type,
            protocol: first.name,
            member_id,
            awaits_commit: true,
            ..JoinGroupResult::default()
        })
    }

    pub fn classic_sync(
        &mut self,
        sync: SyncGroupParams,
        step: &StepContext<'_>,
    ) -> Result<SyncGroupResult, ErrorCode> {
        let assignment_epoch = self.epochs().assignment;
        let member = self.validate_classic_member(&sync.identity, sync.generation, step)?;
        let protocol = member.first_protocol().map(|protocol| protocol.name.clone()).unwrap_or_default();
        if sync.protocol_type.is_some_and(|claimed| claimed != PROTOCOL_TYPE)
            || sync.protocol.is_some_and(|claimed| claimed != protocol)
        {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        if member.current.epoch < assignment_epoch && member.current.state != ConsumerMemberState::UnrevokedPartitions {
            return Err(ErrorCode::RebalanceInProgress);
        }
        member.rebalance_deadline = None;
        Ok(SyncGroupResult {
            protocol_type: PROTOCOL_TYPE.to_owned(),
            protocol,
            assignment: member.classic_assignment(step.image),
        })
    }

    pub fn classic_heartbeat(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        step: &StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let ConsumerMember { target, current: progress, .. } =
            self.find_member(identity).map_err(|error| error.code())?;
        let has_step = match progress.state {
            ConsumerMemberState::Stable => false,
            ConsumerMemberState::UnrevokedPartitions => true,
            ConsumerMemberState::UnreleasedPartitions => {
                target.difference(&progress.assigned).all(|partition| !self.holder_counts.contains_key(partition))
            }
        };
        let must_join = has_step || progress.epoch < self.epochs().group;
        let member = self.validate_classic_member(identity, generation, step)?;
        if must_join {
            member.rebalance_deadline.get_or_insert(step.now + member.metadata.rebalance_timeout);
            return Err(ErrorCode::RebalanceInProgress);
        }
        Ok(())
    }

    /// An administrator removes members of either protocol in this way.
    pub fn classic_leave(&mut self, leavers: &[MemberIdentity], image: &MetadataImage) -> Vec<Result<(), ErrorCode>> {
        let find = |identity: &MemberIdentity| match &identity.instance_id {
            Some(instance) if identity.member_id.is_empty() => {
                self.static_member_id(instance).ok_or(ErrorCode::UnknownMemberId)
            }
            _ => self.find_member(identity).map(|_| identity.member_id.clone()).map_err(|error| error.code()),
        };
        let found = Vec::from_iter(leavers.iter().map(find));
        self.remove_members(&Vec::from_iter(found.iter().flatten().cloned()), image);
        found.into_iter().map(|id| id.map(drop)).collect()
    }

    /// Renews its session. Only its timers may be changed through this.
    fn validate_classic_member(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        step: &StepContext<'_>,
    ) -> Result<&mut ConsumerMember, ErrorCode> {
        self.find_member(identity).map_err(|error| error.code())?;
        let member = self.members.get_mut(&identity.member_id).filter(|member| member.is_classic());
        let member = member.ok_or(ErrorCode::UnknownMemberId)?;
        member.check_epoch(generation)?;
        member.renew_session(step.now, Default::default());
        Ok(member)
    }
}

impl ConsumerMember {
    fn first_protocol(&self) -> Option<&MemberProtocol> {
        self.metadata.classic.as_ref()?.1.first()
    }

    fn classic_assignment(&self, image: &MetadataImage) -> Bytes {
        let subscription = self.first_protocol().and_then(|first| Subscription::decode(&first.metadata, image).ok());
        encode_assignment(&self.current.assigned, subscription.map_or(0, |subscription| subscription.version), image)
    }
}

fn metadata_from_classic(
    seat: ClassicMemberMetadata,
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
    } = seat;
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
