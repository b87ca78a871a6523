//! Members that speak the classic protocol, while a group migrates. Each has a generation to itself: its epoch.
//!
//! None of them leads. A join is answered at once, a sync hands over what the coordinator has assigned, and a heartbeat
//! says to join again whenever there is a step to take.

use std::collections::BTreeMap;

use bytes::Bytes;
use floodmark_metadata::Image;
use floodmark_wire::{ErrorCode, Malformed};

use super::member::{Member, Profile, Progress, Stage};
use super::{ConsumerGroup, Epochs};
use crate::classic::{ClassicGroup, Seat};
use crate::embedded::{PROTOCOL_TYPE, Subscription, decode_assignment, encode_assignment};
use crate::runtime::Step;
use crate::{Identity, Join, JoinRefusal, Joined, Protocol, Sync, Synced};

impl ConsumerGroup {
    /// Every member keeps what it has.
    pub fn take_over(&mut self, classic: &ClassicGroup, step: &Step<'_>) -> Result<(), Malformed> {
        let consumers = classic.consumers(step.image).ok_or(Malformed::new("its members are not consumers"))?;
        let epoch = classic.generation();
        for (id, seat, subscription) in consumers {
            let target = decode_assignment(&seat.assignment, step.image)?;
            // A cooperative member may not yet have given up what its last assignment took from it.
            let revoking = &subscription.owned - &target;
            let stage = if revoking.is_empty() { Stage::Stable } else { Stage::Revoking };
            let mut member =
                Member { profile: profile_of(seat.clone(), subscription), target: target.clone(), ..Member::default() };
            member.set_progress(Progress { epoch, previous_epoch: epoch, stage, assigned: target, revoking });
            self.put(id, Some(member));
        }
        self.epochs = Some(Epochs { group: epoch, assignment: epoch, topics_fingerprint: 0 });
        self.renew_sessions(step.now, step.image);
        Ok(())
    }

    /// The epoch and the members, if there are some and all of them are classic.
    pub fn classic_seats(&self, image: &Image) -> Option<(i32, BTreeMap<String, Seat>)> {
        if self.is_empty() || !self.members.values().all(Member::is_classic) {
            return None;
        }
        let seat = |(id, member): (&String, &Member)| {
            let Profile { instance_id, client_id, client_host, rebalance_timeout, classic, .. } =
                member.profile.clone();
            let ((session_timeout, protocols), assignment) = (classic?, member.classic_assignment(image));
            Some((
                id.clone(),
                Seat { instance_id, client_id, client_host, session_timeout, rebalance_timeout, protocols, assignment },
            ))
        };
        Some((self.epochs().assignment, self.members.iter().map(seat).collect::<Option<_>>()?))
    }

    pub fn classic_join(&mut self, join: Join, unique: &str, step: &Step<'_>) -> Result<Joined, JoinRefusal> {
        let is_shared = |offered: &Protocol| {
            let others = self.members.iter().filter(|(id, _)| **id != join.identity.member_id);
            let mut lists = others.filter_map(|(_, member)| member.profile.classic.as_ref());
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
            if identity.instance_id.is_none() && join.takes_id_first {
                return Err(JoinRefusal::MemberIdRequired(identity.member_id));
            }
        } else if identity.instance_id.is_some() {
            self.member(&identity).map_err(|error| error.code())?;
        }
        let (old, owned) =
            (self.admit(&identity, true).map_err(|error| error.code())?, std::mem::take(&mut subscription.owned));
        let Join { client_id, client_host, session_timeout, rebalance_timeout, protocols, protocol_type, .. } = join;
        let (Identity { member_id, instance_id }, assignment) = (identity, Bytes::new());
        let seat =
            Seat { instance_id, client_id, client_host, session_timeout, rebalance_timeout, protocols, assignment };
        let mut member = self.retarget(&member_id, old, profile_of(seat, subscription), step);
        self.advance(&mut member, Some(&owned));
        (member.session_end, member.answer_by) = (Some(step.now + session_timeout), Some(step.now + rebalance_timeout));
        let generation = member.progress.epoch;
        self.put(&member_id, Some(member));
        Ok(Joined {
            generation,
            protocol_type,
            protocol: first.name,
            member_id,
            was_recorded: true,
            ..Joined::default()
        })
    }

    pub fn classic_sync(&mut self, sync: Sync, step: &Step<'_>) -> Result<Synced, ErrorCode> {
        let assignment_epoch = self.epochs().assignment;
        let member = self.classic_member(&sync.identity, sync.generation, step)?;
        let protocol = member.first_protocol().map(|protocol| protocol.name.clone()).unwrap_or_default();
        if sync.protocol_type.is_some_and(|claimed| claimed != PROTOCOL_TYPE)
            || sync.protocol.is_some_and(|claimed| claimed != protocol)
        {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        if member.progress.epoch < assignment_epoch && member.progress.stage != Stage::Revoking {
            return Err(ErrorCode::RebalanceInProgress);
        }
        member.answer_by = None;
        Ok(Synced {
            protocol_type: PROTOCOL_TYPE.to_owned(),
            protocol,
            assignment: member.classic_assignment(step.image),
        })
    }

    pub fn classic_heartbeat(
        &mut self,
        identity: &Identity,
        generation: i32,
        step: &Step<'_>,
    ) -> Result<(), ErrorCode> {
        let Member { target, progress, .. } = self.member(identity).map_err(|error| error.code())?;
        let has_step = match progress.stage {
            Stage::Stable => false,
            Stage::Revoking => true,
            Stage::Waiting => {
                target.difference(&progress.assigned).all(|partition| !self.holders.contains_key(partition))
            }
        };
        let must_join = has_step || progress.epoch < self.epochs().group;
        let member = self.classic_member(identity, generation, step)?;
        if must_join {
            member.answer_by.get_or_insert(step.now + member.profile.rebalance_timeout);
            return Err(ErrorCode::RebalanceInProgress);
        }
        Ok(())
    }

    /// An administrator removes members of either protocol in this way.
    pub fn classic_leave(&mut self, leavers: &[Identity], image: &Image) -> Vec<Result<(), ErrorCode>> {
        let find = |identity: &Identity| match &identity.instance_id {
            Some(instance) if identity.member_id.is_empty() => {
                self.member_id_of(instance).ok_or(ErrorCode::UnknownMemberId)
            }
            _ => self.member(identity).map(|_| identity.member_id.clone()).map_err(|error| error.code()),
        };
        let found = Vec::from_iter(leavers.iter().map(find));
        self.remove(&Vec::from_iter(found.iter().flatten().cloned()), image);
        found.into_iter().map(|id| id.map(drop)).collect()
    }

    /// Renews its session. Only its timers may be changed through this.
    fn classic_member(
        &mut self,
        identity: &Identity,
        generation: i32,
        step: &Step<'_>,
    ) -> Result<&mut Member, ErrorCode> {
        self.member(identity).map_err(|error| error.code())?;
        let member = self.members.get_mut(&identity.member_id).filter(|member| member.is_classic());
        let member = member.ok_or(ErrorCode::UnknownMemberId)?;
        member.check_epoch(generation)?;
        member.renew_session(step.now, Default::default());
        Ok(member)
    }
}

impl Member {
    fn first_protocol(&self) -> Option<&Protocol> {
        self.profile.classic.as_ref()?.1.first()
    }

    fn classic_assignment(&self, image: &Image) -> Bytes {
        let subscription = self.first_protocol().and_then(|first| Subscription::decode(&first.metadata, image).ok());
        encode_assignment(&self.progress.assigned, subscription.map_or(0, |subscription| subscription.version), image)
    }
}

fn profile_of(seat: Seat, Subscription { topics, rack, .. }: Subscription) -> Profile {
    let Seat { instance_id, client_id, client_host, session_timeout, rebalance_timeout, protocols, .. } = seat;
    let classic = Some((session_timeout, protocols));
    Profile {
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
