//! The group coordinator: groups on the runtime, and their requests.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_host::{Complaints, Host, complain};
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_replication::{Commit, Replicas, Warrant};
use floodmark_wire::records::Marker;
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use tokio::sync::oneshot;

use crate::consumer::compile_pattern;
use crate::group::Group;
use crate::messages::places;
use crate::runtime::{Runtime, Shard, Step, Within};
use crate::table::GroupMachine;
use crate::{
    Beat, BeatReply, Claim, CommittedOffset, Description, Identity, Join, JoinRefusal, Joined, Listing, Offsets, Sync,
    Synced, TopicPartition,
};

pub struct Groups {
    host: Host,
    config: GroupConfig,
    runtime: Runtime<GroupMachine>,
    complaints: Complaints,
}

impl Groups {
    pub fn new(host: Host, replicas: Replicas, config: GroupConfig) -> Self {
        let runtime = Runtime::new(host.clone(), replicas, OFFSETS_TOPIC, GroupMachine(config), config.commit_timeout);
        Self { host, config, runtime, complaints: Complaints::default() }
    }

    /// Never ends.
    pub async fn run(&self) {
        self.runtime.follow_leadership().await;
    }

    /// The partition whose leader coordinates `group`, once the offsets topic exists.
    pub fn partition_for(&self, group: &str) -> Option<PartitionId> {
        self.runtime.partition_for(group)
    }

    pub async fn join(&self, group: &str, join: Join) -> Result<Joined, JoinRefusal> {
        let shard = self.shard_for_members(group).await?;
        if !(self.config.min_session_timeout..=self.config.max_session_timeout).contains(&join.session_timeout) {
            return Err(ErrorCode::InvalidSessionTimeout.into());
        }
        self.check_room(&shard, group, Some((&join.identity, places(&join.protocols, []))))
            .map_err(|error| error.code())?;
        let (unique, (reply, joined)) = (TopicId::random(&self.host).uuid().to_string(), oneshot::channel());
        self.with_group(&shard, group, |group, step| group.join(join, &unique, reply, step))?;
        let joined = joined.await.map_err(|_| ErrorCode::NotCoordinator)??;

        if joined.was_recorded {
            shard.committed().await?;
        }
        Ok(joined)
    }

    pub async fn sync(&self, group: &str, sync: Sync) -> Result<Synced, ErrorCode> {
        let (shard, (reply, synced)) = (self.shard_for_members(group).await?, oneshot::channel());
        self.with_group(&shard, group, |group, step| group.sync(sync, reply, step))?;
        let synced = synced.await.map_err(|_| ErrorCode::NotCoordinator)??;
        shard.committed().await.map(|()| synced)
    }

    pub async fn heartbeat(&self, group: &str, member: &Identity, generation: i32) -> Result<(), ErrorCode> {
        let shard = self.shard_for_members(group).await?;
        let outcome = self.with_group(&shard, group, |group, step| group.heartbeat(member, generation, step))?;
        if outcome.is_err_and(|error| error != ErrorCode::RebalanceInProgress) {
            self.runtime.confirm(&shard).await?;
        }
        outcome
    }

    pub async fn leave(&self, group: &str, members: &[Identity]) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        check_id(group)?;
        self.change(group, |group, step| group.leave(members, step)).await
    }

    /// A joiner with no member id is given one.
    pub async fn consumer_heartbeat(&self, group: &str, mut beat: Beat) -> Result<BeatReply, ApiError> {
        beat.pattern.as_deref().map(compile_pattern).transpose()?;
        let needed = places(&[], beat.topics.iter().flatten());
        if beat.epoch == Beat::JOINING || needed > 1 {
            self.check_room(&*self.runtime.shard_for(group).await?, group, Some((&beat.identity, needed)))?;
        }
        if beat.identity.member_id.is_empty() {
            beat.identity.member_id = TopicId::random(&self.host).to_string();
        }
        self.change(group, |group, step| group.consumer_heartbeat(beat, step)).await
    }

    pub async fn commit_offsets(
        &self,
        group: &str,
        claim: &Claim,
        within: Option<Within>,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
    ) -> Result<(), ErrorCode> {
        let shard = self.runtime.shard_for(group).await?;
        self.check_room(&shard, group, None).map_err(|error| error.code())?;
        let outcome = shard.step(|table, step| {
            table.with_group(group, &self.config, |group| group.commit_offsets(claim, within, offsets, step))?;
            within.inspect(|within| table.note_transaction(within.producer.id, group));
            Ok(())
        })?;
        self.release(&shard, outcome).await
    }

    /// Ends a transaction in one partition of the offsets topic.
    pub async fn append_marker(
        &self,
        partition: PartitionId,
        marker: Marker,
        warrant: Option<Warrant>,
    ) -> Result<Commit, ErrorCode> {
        let shard = self.runtime.shard(partition).await.map_err(|_| ErrorCode::NotLeaderOrFollower)?;
        shard.append_marker(marker, warrant)
    }

    /// Lets `read` look at a group's offsets. What it finds is returned once that is committed, and known to be the latest.
    pub async fn read_offsets<T>(
        &self,
        group: &str,
        claim: Option<&Claim>,
        read: impl FnOnce(&Offsets) -> T,
    ) -> Result<T, ErrorCode> {
        let shard = self.runtime.shard_for(group).await?;
        let found = self.with_group(&shard, group, |group, _| group.offsets(claim).map(read))?;
        self.runtime.confirm(&shard).await.and(found)
    }

    /// Returns the topics whose offsets have stayed, because the group reads them.
    pub async fn delete_offsets(
        &self,
        group: &str,
        partitions: &BTreeSet<TopicPartition>,
    ) -> Result<BTreeSet<String>, ErrorCode> {
        check_id(group)?;
        self.change(group, |group, step| group.delete_offsets(partitions, step)).await
    }

    pub async fn delete(&self, group: &str) -> Result<(), ErrorCode> {
        self.change(group, Group::delete).await
    }

    pub async fn describe(&self, group: &str) -> Result<Option<Description>, ErrorCode> {
        self.change(group, |group, _| Ok(group.describe())).await
    }

    /// The groups that this broker coordinates.
    pub async fn list(&self) -> Result<Vec<Listing>, ErrorCode> {
        Ok(self.runtime.shards().await?.iter().flat_map(|shard| listings(shard).unwrap_or_default()).collect())
    }

    /// The groups of each partition that this broker coordinates, and has loaded. Neither this nor the next waits for
    /// anything, so what they show may be yet to commit.
    pub fn glance_at_groups(&self) -> Vec<Vec<Listing>> {
        self.runtime.led_shards().iter().filter_map(|shard| listings(shard).ok()).collect()
    }

    pub fn glance_at_offsets(&self, group: &str) -> Vec<(PartitionId, Offset)> {
        let copy = |group: &mut Group, _: &mut Step<'_>| {
            let committed = group.all_offsets().committed().iter();
            committed.map(|(place, each)| (PartitionId::new(each.topic_id, place.index), Offset(each.offset))).collect()
        };
        let shard = self.partition_for(group).and_then(|id| self.runtime.reconcile(id));
        shard.and_then(|shard| self.with_group(&shard, group, copy).ok()).unwrap_or_default()
    }

    async fn change<T, E: From<ErrorCode>>(
        &self,
        id: &str,
        work: impl FnOnce(&mut Group, &mut Step<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let shard = self.runtime.shard_for(id).await?;
        let outcome = self.with_group(&shard, id, work)?;
        self.release(&shard, outcome).await
    }

    /// Holds back an outcome until all that it rests on is committed. A refusal costs a member its place, so a deposed
    /// coordinator, which may just not have heard of it, must give none.
    async fn release<T, E: From<ErrorCode>>(&self, shard: &Shard<GroupMachine>, outcome: Result<T, E>) -> Result<T, E> {
        if outcome.is_ok() { shard.committed().await } else { self.runtime.confirm(shard).await }?;
        outcome
    }

    /// The older replies have no words, so the log has them too.
    fn check_room(
        &self,
        shard: &Shard<GroupMachine>,
        group: &str,
        joiner: Option<(&Identity, usize)>,
    ) -> Result<(), ApiError> {
        let room = shard.step(|table, _| table.check_room(group, joiner, &self.config))?;
        room.inspect_err(|error| complain!(self.complaints, "refused a request of the group {group:.200?}: {error}"))
    }

    async fn shard_for_members(&self, group: &str) -> Result<Arc<Shard<GroupMachine>>, ErrorCode> {
        check_id(group)?;
        self.runtime.shard_for(group).await
    }

    fn with_group<T>(
        &self,
        shard: &Shard<GroupMachine>,
        id: &str,
        work: impl FnOnce(&mut Group, &mut Step<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        shard.step(|table, step| table.with_group(id, &self.config, |group| work(group, step)))
    }
}

fn listings(shard: &Shard<GroupMachine>) -> Result<Vec<Listing>, ErrorCode> {
    shard.step(|table, _| table.existing().map(Group::listing).collect())
}

fn check_id(group: &str) -> Result<(), ErrorCode> {
    if group.is_empty() { Err(ErrorCode::InvalidGroupId) } else { Ok(()) }
}
