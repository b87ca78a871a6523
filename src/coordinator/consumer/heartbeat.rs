//! ConsumerGroupHeartbeat: joining, staying and leaving.

use floodmark_wire::{ApiError, ErrorCode};

use super::ConsumerGroup;
use super::member::{Member, Profile, Progress, Stage};
use crate::runtime::Step;
use crate::{Beat, BeatReply, Identity, Partitions};

impl ConsumerGroup {
    pub fn heartbeat(&mut self, beat: Beat, step: &Step<'_>) -> Result<BeatReply, ApiError> {
        let id = beat.identity.member_id.clone();
        let old = match beat.epoch {
            Beat::JOINING => self.admit(&beat.identity, false)?,
            ..Beat::JOINING => return self.leave(beat, step),
            _ => Some(self.member_in_epoch(&beat)?.clone()),
        };
        // A client sends everything when it may have missed a reply.
        let is_full = beat.rebalance_timeout.is_some()
            && (beat.topics.is_some() || beat.pattern.is_some())
            && beat.owned.is_some();
        let before = old.as_ref().map(|old| old.progress.clone()).unwrap_or_default();
        let profile = old
            .as_ref()
            .filter(|_| beat.epoch != Beat::JOINING)
            .map(|old| old.profile.clone())
            .unwrap_or_default()
            .updated(&beat);
        // One that has missed a reply is only told it again. Another step, also missed, would get it fenced.
        let is_behind = beat.epoch != Beat::JOINING && beat.epoch < before.epoch;
        let mut member = self.retarget(&id, old, profile, step);
        if !is_behind {
            self.advance(&mut member, beat.owned.as_ref());
        }

        let timers = self.timers(step.image);
        member.renew_session(step.now, timers.session_timeout);
        if member.progress != before {
            member.restart_timers(step.now, timers.session_timeout);
        }
        let Progress { epoch, assigned, .. } = &member.progress;
        let assignment =
            (is_full || beat.epoch == Beat::JOINING || *assigned != before.assigned).then(|| assigned.clone());
        let reply = BeatReply { member_id: id.clone(), epoch: *epoch, interval: timers.heartbeat_interval, assignment };
        self.put(&id, Some(member));
        Ok(reply)
    }

    /// The member that a joiner carries on as, if any. A static one takes its predecessor's place, and with `evicts`
    /// does so even if that has not said that it is away.
    pub(super) fn admit(
        &mut self,
        Identity { member_id, instance_id }: &Identity,
        evicts: bool,
    ) -> Result<Option<Member>, ApiError> {
        let predecessor = instance_id.as_ref().and_then(|instance| self.member_id_of(instance));
        let Some((old_id, old)) = self.members.get_key_value(predecessor.as_ref().unwrap_or(member_id)) else {
            let problem =
                format!("Group {} has {} members, which is group.consumer.max.size.", self.id, self.config.max_size);
            let is_full = self.members.len() >= self.config.max_size;
            return if is_full { Err(ApiError::new(ErrorCode::GroupMaxSizeReached, problem)) } else { Ok(None) };
        };
        let (old_id, mut member) = (old_id.clone(), old.clone());
        if old_id != *member_id && !(evicts || member.is_classic() || member.progress.epoch == Beat::AWAY) {
            let problem = format!("Member {old_id} has this instance id, and has not left group {}.", self.id);
            return Err(ApiError::new(ErrorCode::UnreleasedInstanceId, problem));
        }
        if old_id != *member_id || member.progress.epoch == Beat::AWAY {
            (member.progress.epoch, member.progress.previous_epoch) = (0, 0);
            member.held_since.values_mut().for_each(|since| *since = 0);
            self.put(&old_id, None);
        }
        Ok(Some(member))
    }

    /// Gives a member its new profile, brings the targets up to date, and returns it.
    pub(super) fn retarget(&mut self, id: &str, old: Option<Member>, profile: Profile, step: &Step<'_>) -> Member {
        let changes_targets = |old: &Profile| {
            (&old.topics, &old.pattern, old.assignor) != (&profile.topics, &profile.pattern, profile.assignor)
        };
        let must_raise_epoch = old.as_ref().is_none_or(|old| changes_targets(&old.profile));
        self.put(id, Some(Member { profile, ..old.unwrap_or_default() }));
        self.review_epoch(must_raise_epoch, step.image);
        self.review_targets(step.image);
        self.members.get(id).cloned().unwrap_or_default()
    }

    /// Takes a member as far towards its target as it can get.
    pub(super) fn advance(&self, member: &mut Member, owned: Option<&Partitions>) {
        member.reconcile(self.epochs().assignment, owned, |partition| self.holders.contains_key(&partition));
    }

    /// A member that has missed the reply with its new epoch may go on, unless it claims more than it should have.
    fn member_in_epoch(&self, beat: &Beat) -> Result<&Member, ApiError> {
        let member = self.member(&beat.identity)?;
        let Progress { epoch, previous_epoch, assigned, .. } = &member.progress;
        let has_missed_reply =
            beat.epoch == *previous_epoch && beat.owned.as_ref().is_some_and(|owned| owned.is_subset(assigned));
        if beat.epoch == *epoch || has_missed_reply && beat.epoch < *epoch {
            return Ok(member);
        }
        let problem = format!(
            "The member's epoch is {epoch}, not {}. It must give up its partitions and join again.",
            beat.epoch
        );
        Err(ApiError::new(ErrorCode::FencedMemberEpoch, problem))
    }

    fn leave(&mut self, Beat { identity, epoch, .. }: Beat, step: &Step<'_>) -> Result<BeatReply, ApiError> {
        let mut member = self.member(&identity)?.clone();
        if epoch == Beat::AWAY {
            let previous_epoch = member.progress.epoch;
            member.set_progress(Progress {
                epoch,
                previous_epoch,
                stage: Stage::Stable,
                revoking: Partitions::new(),
                ..member.progress.clone()
            });
            member.answer_by = None;
            self.put(&identity.member_id, Some(member));
        } else {
            self.remove(std::slice::from_ref(&identity.member_id), step.image);
        }
        Ok(BeatReply { member_id: identity.member_id, epoch, ..BeatReply::default() })
    }
}

impl Profile {
    fn updated(self, beat: &Beat) -> Self {
        let pattern = beat.pattern.clone().or(self.pattern).filter(|pattern| !pattern.is_empty());
        Self {
            instance_id: beat.identity.instance_id.clone().or(self.instance_id),
            rack: beat.rack.clone().or(self.rack),
            client_id: beat.client_id.clone(),
            client_host: beat.client_host.clone(),
            topics: beat.topics.clone().unwrap_or(self.topics),
            viewer: pattern.as_ref().and(beat.viewer.clone()),
            pattern,
            rebalance_timeout: beat.rebalance_timeout.unwrap_or(self.rebalance_timeout),
            assignor: beat.assignor.or(self.assignor),
            classic: None,
        }
    }
}
