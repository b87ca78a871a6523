//! The group coordinator: groups on the runtime, and their requests.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_host::{Host, RateLimitedLog, warn_rate_limited};
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_replication::{CommitWaiter, ReplicaManager, VerificationGuard};
use floodmark_wire::records::TransactionMarker;
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use tokio::sync::oneshot;

use crate::consumer::compile_pattern;
use crate::group::Group;
use crate::group_table::GroupStateMachine;
use crate::messages::member_slots;
use crate::runtime::{CoordinatorRuntime, Shard, StepContext, TransactionContext};
use crate::{
    CommittedOffset, ConsumerHeartbeat, ConsumerHeartbeatResult, GroupDescription, GroupListing, GroupOffsetStore,
    JoinGroupError, JoinGroupParams, JoinGroupResult, MemberIdentity, OffsetRequester, SyncGroupParams,
    SyncGroupResult, TopicPartition,
};

pub struct GroupCoordinator {
    host: Host,
    config: GroupConfig,
    runtime: CoordinatorRuntime<GroupStateMachine>,
    rate_limited_log: RateLimitedLog,
}

impl GroupCoordinator {
    pub fn new(host: Host, replicas: ReplicaManager, config: GroupConfig) -> Self {
        let runtime = CoordinatorRuntime::new(
            host.clone(),
            replicas,
            OFFSETS_TOPIC,
            GroupStateMachine(config),
            config.commit_timeout,
        );
        Self { host, config, runtime, rate_limited_log: RateLimitedLog::default() }
    }

    /// Never ends.
    pub async fn run(&self) {
        self.runtime.follow_leadership().await;
    }

    /// The partition whose leader coordinates `group`, once the offsets topic exists.
    pub fn partition_for(&self, group: &str) -> Option<PartitionId> {
        self.runtime.partition_for(group)
    }

    pub async fn join(&self, group: &str, join: JoinGroupParams) -> Result<JoinGroupResult, JoinGroupError> {
        let shard = self.shard_for_members(group).await?;
        if !(self.config.min_session_timeout..=self.config.max_session_timeout).contains(&join.session_timeout) {
            return Err(ErrorCode::InvalidSessionTimeout.into());
        }
        self.check_capacity(&shard, group, Some((&join.identity, member_slots(&join.protocols, []))))
            .map_err(|error| error.code())?;
        let (unique, (reply, joined)) = (TopicId::random(&self.host).uuid().to_string(), oneshot::channel());
        self.with_group(&shard, group, |group, step| group.join(join, &unique, reply, step))?;
        let joined = joined.await.map_err(|_| ErrorCode::NotCoordinator)??;

        if joined.awaits_commit {
            shard.wait_for_commit().await?;
        }
        Ok(joined)
    }

    pub async fn sync_group(&self, group: &str, sync: SyncGroupParams) -> Result<SyncGroupResult, ErrorCode> {
        let (shard, (reply, synced)) = (self.shard_for_members(group).await?, oneshot::channel());
        self.with_group(&shard, group, |group, step| group.sync_group(sync, reply, step))?;
        let synced = synced.await.map_err(|_| ErrorCode::NotCoordinator)??;
        shard.wait_for_commit().await.map(|()| synced)
    }

    pub async fn heartbeat(&self, group: &str, member: &MemberIdentity, generation: i32) -> Result<(), ErrorCode> {
        let shard = self.shard_for_members(group).await?;
        let outcome = self.with_group(&shard, group, |group, step| group.heartbeat(member, generation, step))?;
        if outcome.is_err_and(|error| error != ErrorCode::RebalanceInProgress) {
            self.runtime.confirm_leadership(&shard).await?;
        }
        outcome
    }

    pub async fn leave(
        &self,
        group: &str,
        members: &[MemberIdentity],
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        check_group_id(group)?;
        self.run_group_operation(group, |group, step| group.leave(members, step)).await
    }

    /// A joiner with no member id is given one.
    pub async fn consumer_heartbeat(
        &self,
        group: &str,
        mut beat: ConsumerHeartbeat,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        beat.pattern.as_deref().map(compile_pattern).transpose()?;
        let needed = member_slots(&[], beat.topics.iter().flatten());
        if beat.member_epoch == ConsumerHeartbeat::JOIN_EPOCH || needed > 1 {
            self.check_capacity(&*self.runtime.shard_for(group).await?, group, Some((&beat.identity, needed)))?;
        }
        if beat.identity.member_id.is_empty() {
            beat.identity.member_id = TopicId::random(&self.host).to_string();
        }
        self.run_group_operation(group, |group, step| group.consumer_heartbeat(beat, step)).await
    }

    pub async fn commit_offsets(
        &self,
        group: &str,
        claim: &OffsetRequester,
        within: Option<TransactionContext>,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
    ) -> Result<(), ErrorCode> {
        let shard = self.runtime.shard_for(group).await?;
        self.check_capacity(&shard, group, None).map_err(|error| error.code())?;
        let outcome = shard.step(|table, step| {
            table.with_group(group, &self.config, |group| group.commit_offsets(claim, within, offsets, step))?;
            within.inspect(|within| table.track_transaction(within.producer.id, group));
            Ok(())
        })?;
        self.release_when_committed(&shard, outcome).await
    }

    /// Ends a transaction in one partition of the offsets topic.
    pub async fn append_marker(
        &self,
        partition: PartitionId,
        marker: TransactionMarker,
        warrant: Option<VerificationGuard>,
    ) -> Result<CommitWaiter, ErrorCode> {
        let shard = self.runtime.loaded_shard(partition).await.map_err(|_| ErrorCode::NotLeaderOrFollower)?;
        shard.append_marker(marker, warrant)
    }

    /// Lets `read` look at a group's offsets. What it finds is returned once that is committed, and known to be the latest.
    pub async fn read_offsets<T>(
        &self,
        group: &str,
        claim: Option<&OffsetRequester>,
        read: impl FnOnce(&GroupOffsetStore) -> T,
    ) -> Result<T, ErrorCode> {
        let shard = self.runtime.shard_for(group).await?;
        let found = self.with_group(&shard, group, |group, _| group.offsets_for(claim).map(read))?;
        self.runtime.confirm_leadership(&shard).await.and(found)
    }

    /// Returns the topics whose offsets have stayed, because the group reads them.
    pub async fn delete_offsets(
        &self,
        group: &str,
        partitions: &BTreeSet<TopicPartition>,
    ) -> Result<BTreeSet<String>, ErrorCode> {
        check_group_id(group)?;
        self.run_group_operation(group, |group, step| group.delete_offsets(partitions, step)).await
    }

    pub async fn delete(&self, group: &str) -> Result<(), ErrorCode> {
        self.run_group_operation(group, Group::delete).await
    }

    pub async fn describe(&self, group: &str) -> Result<Option<GroupDescription>, ErrorCode> {
        self.run_group_operation(group, |group, _| Ok(group.describe())).await
    }

    /// The groups that this broker coordinates.
    pub async fn list(&self) -> Result<Vec<GroupListing>, ErrorCode> {
        Ok(self
            .runtime
            .loaded_shards()
            .await?
            .iter()
            .flat_map(|shard| list_shard_groups(shard).unwrap_or_default())
            .collect())
    }

    /// The groups of each partition that this broker coordinates, and has loaded. Neither this nor the next waits for
    /// anything, so what they show may be yet to commit.
    pub fn peek_groups(&self) -> Vec<Vec<GroupListing>> {
        self.runtime.led_shards().iter().filter_map(|shard| list_shard_groups(shard).ok()).collect()
    }

    pub fn peek_offsets(&self, group: &str) -> Vec<(PartitionId, Offset)> {
        let copy = |group: &mut Group, _: &mut StepContext<'_>| {
            let committed = group.all_offsets().committed().iter();
            committed.map(|(place, each)| (PartitionId::new(each.topic_id, place.index), Offset(each.offset))).collect()
        };
        let shard = self.partition_for(group).and_then(|id| self.runtime.reconcile_shard(id));
        shard.and_then(|shard| self.with_group(&shard, group, copy).ok()).unwrap_or_default()
    }

    async fn run_group_operation<T, E: From<ErrorCode>>(
        &self,
        id: &str,
        work: impl FnOnce(&mut Group, &mut StepContext<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let shard = self.runtime.shard_for(id).await?;
        let outcome = self.with_group(&shard, id, work)?;
        self.release_when_committed(&shard, outcome).await
    }

    /// Holds back an outcome until all that it rests on is committed. A refusal costs a member its place, so a deposed
    /// coordinator, which may just not have heard of it, must give none.
    async fn release_when_committed<T, E: From<ErrorCode>>(
        &self,
        shard: &Shard<GroupStateMachine>,
        outcome: Result<T, E>,
    ) -> Result<T, E> {
        if outcome.is_ok() { shard.wait_for_commit().await } else { self.runtime.confirm_leadership(shard).await }?;
        outcome
    }

    /// The older replies have no words, so the log has them too.
    fn check_capacity(
        &self,
        shard: &Shard<GroupStateMachine>,
        group: &str,
        joiner: Option<(&MemberIdentity, usize)>,
    ) -> Result<(), ApiError> {
        let room = shard.step(|table, _| table.check_capacity(group, joiner, &self.config))?;
        room.inspect_err(|error| {
            warn_rate_limited!(self.rate_limited_log, "refused a request of the group {group:.200?}: {error}")
        })
    }

    async fn shard_for_members(&self, group: &str) -> Result<Arc<Shard<GroupStateMachine>>, ErrorCode> {
        check_group_id(group)?;
        self.runtime.shard_for(group).await
    }

    fn with_group<T>(
        &self,
        shard: &Shard<GroupStateMachine>,
        id: &str,
        work: impl FnOnce(&mut Group, &mut StepContext<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        shard.step(|table, step| table.with_group(id, &self.config, |group| work(group, step)))
    }
}

fn list_shard_groups(shard: &Shard<GroupStateMachine>) -> Result<Vec<GroupListing>, ErrorCode> {
    shard.step(|table, _| table.existing_groups().map(Group::listing).collect())
}

fn check_group_id(group: &str) -> Result<(), ErrorCode> {
    if group.is_empty() { Err(ErrorCode::InvalidGroupId) } else { Ok(()) }
}
