//! The group coordinator's API. Each method finds the group's shard, runs one operation on the group, and holds the
//! result back until it is safe to reveal.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_host::{Host, RateLimitedLog, warn_rate_limited};
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_replication::{ReplicaManager, VerificationGuard, Waiter};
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
    GroupSnapshot, JOIN_EPOCH, JoinGroupError, JoinGroupParams, JoinGroupResult, MemberIdentity, OffsetChange,
    OffsetRequester, ShareGroups, StreamsHeartbeat, StreamsHeartbeatResult, SyncGroupParams, SyncGroupResult,
    TopicPartition,
};

/// Coordinates the groups of the `__consumer_offsets` partitions that this broker leads.
pub struct GroupCoordinator {
    host: Host,
    config: Arc<GroupConfig>,
    pub(crate) runtime: CoordinatorRuntime<GroupStateMachine>,
    rate_limited_log: RateLimitedLog,
}

impl GroupCoordinator {
    pub fn new(host: Host, replicas: ReplicaManager, config: GroupConfig) -> Self {
        let config = Arc::new(config);
        let runtime = CoordinatorRuntime::new(
            host.clone(),
            replicas,
            OFFSETS_TOPIC,
            GroupStateMachine(config.clone()),
            config.commit_timeout,
        );
        Self { host, config, runtime, rate_limited_log: RateLimitedLog::default() }
    }

    /// Loads and unloads shards as partition leadership changes. Never returns.
    pub async fn run(&self) {
        self.runtime.follow_leadership().await;
    }

    /// The partition whose leader coordinates `group_id`. `None` until the offsets topic exists.
    pub fn partition_for(&self, group_id: &str) -> Option<PartitionId> {
        self.runtime.partition_for(group_id)
    }

    /// Handles JoinGroup. It returns when the rebalance's join phase ends, or at once if no rebalance is needed.
    pub async fn join(&self, group_id: &str, join: JoinGroupParams) -> Result<JoinGroupResult, JoinGroupError> {
        let shard = self.shard_for_members(group_id).await?;
        if !(self.config.min_session_timeout..=self.config.max_session_timeout).contains(&join.session_timeout) {
            return Err(ErrorCode::InvalidSessionTimeout.into());
        }
        let joiner = (&join.identity, member_slots(&join.protocols, []));
        self.check_capacity(&shard, group_id, Some(joiner)).map_err(|error| error.code())?;
        let unique_suffix = TopicId::random(&self.host).uuid().to_string();
        let (responder, joined) = oneshot::channel();
        self.with_group(&shard, group_id, |group, step| group.join(join, &unique_suffix, responder, step))?;
        // The responder is dropped if the shard is unloaded.
        let joined = joined.await.map_err(|_| ErrorCode::NotCoordinator)??;

        if joined.awaits_commit {
            shard.wait_for_commit().await?;
        }
        Ok(joined)
    }

    /// Handles SyncGroup. It returns once the leader's assignment is committed.
    pub async fn sync_group(&self, group_id: &str, params: SyncGroupParams) -> Result<SyncGroupResult, ErrorCode> {
        let shard = self.shard_for_members(group_id).await?;
        let (responder, result) = oneshot::channel();
        self.with_group(&shard, group_id, |group, step| group.sync_group(params, responder, step))?;
        let result = result.await.map_err(|_| ErrorCode::NotCoordinator)??;
        shard.wait_for_commit().await?;
        Ok(result)
    }

    /// Handles a classic Heartbeat.
    pub async fn heartbeat(&self, group_id: &str, member: &MemberIdentity, generation: i32) -> Result<(), ErrorCode> {
        let shard = self.shard_for_members(group_id).await?;
        let outcome = self.with_group(&shard, group_id, |group, step| group.heartbeat(member, generation, step))?;
        // These errors evict the member, so a deposed coordinator must not return them.
        if outcome.is_err_and(|error| error != ErrorCode::RebalanceInProgress) {
            self.runtime.confirm_leadership(&shard).await?;
        }
        outcome
    }

    /// Handles LeaveGroup, and returns a result for each member. `reason` is the client's explanation.
    pub async fn leave(
        &self,
        group_id: &str,
        members: &[MemberIdentity],
        reason: Option<&str>,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        check_group_id(group_id)?;
        self.run_group_operation(group_id, |group, step| group.leave(members, reason, step)).await
    }

    /// Handles ConsumerGroupHeartbeat. A joining member with no member id is given one.
    pub async fn consumer_heartbeat(
        &self,
        group_id: &str,
        mut request: ConsumerHeartbeat,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        // Reject an invalid pattern here, outside the shard's lock.
        if let Some(pattern) = &request.pattern {
            compile_pattern(pattern)?;
        }
        let needed_slots = member_slots(&[], request.topics.iter().flatten());
        if request.member_epoch == JOIN_EPOCH || needed_slots > 1 {
            let shard = self.runtime.shard_for(group_id).await?;
            self.check_capacity(&shard, group_id, Some((&request.identity, needed_slots)))?;
        }
        if request.identity.member_id.is_empty() {
            request.identity.member_id = TopicId::random(&self.host).to_string();
        }
        self.run_group_operation(group_id, |group, step| group.consumer_heartbeat(request, step)).await
    }

    /// Handles StreamsGroupHeartbeat. The caller creates the internal topics that the result lists.
    pub async fn streams_heartbeat(
        &self,
        group_id: &str,
        request: StreamsHeartbeat,
    ) -> Result<StreamsHeartbeatResult, ApiError> {
        request.check_limits()?;
        let needed_slots = request.member_slots();
        if request.member_epoch == JOIN_EPOCH || needed_slots > 1 {
            let shard = self.runtime.shard_for(group_id).await?;
            self.check_capacity(&shard, group_id, Some((&request.identity, needed_slots)))?;
        }
        self.run_group_operation(group_id, |group, step| group.streams_heartbeat(request, step)).await
    }

    /// The operations of share groups.
    pub fn share_groups(&self) -> ShareGroups<'_> {
        ShareGroups(self)
    }

    /// Commits offsets. Within a `transaction` they stay pending until its marker arrives. Returns what has changed if the
    /// requester is not a member, and otherwise nothing.
    pub async fn commit_offsets(
        &self,
        group_id: &str,
        requester: &OffsetRequester,
        transaction: Option<TransactionContext>,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
    ) -> Result<Vec<OffsetChange>, ErrorCode> {
        let is_from_outside = requester.epoch < 0 && transaction.is_none();
        let tracked = offsets.iter().filter(|_| is_from_outside).map(|(partition, _)| partition.clone()).collect();
        let shard = self.runtime.shard_for(group_id).await?;
        self.check_capacity(&shard, group_id, None).map_err(|error| error.code())?;
        let outcome = shard.step(|table, step| {
            let ((), changes) = table.with_group(group_id, &self.config, |group| {
                group.track_offset_changes(tracked, |group| group.commit_offsets(requester, transaction, offsets, step))
            })?;
            if let Some(transaction) = transaction {
                table.track_transaction(transaction.producer.id, group_id);
            }
            Ok(changes)
        })?;
        self.release_when_committed(&shard, outcome).await
    }

    /// Appends a transaction marker to a partition of the offsets topic, and commits or discards the transaction's
    /// pending offsets there.
    pub async fn append_marker(
        &self,
        partition: PartitionId,
        marker: TransactionMarker,
        guard: Option<VerificationGuard>,
    ) -> Result<Waiter, ErrorCode> {
        let shard = self.runtime.loaded_shard(partition).await.map_err(|_| ErrorCode::NotLeaderOrFollower)?;
        shard.append_marker(marker, guard)
    }

    /// Runs `read` on a group's offsets. The result is returned only once those offsets are committed and a leadership
    /// check has shown that they are the latest.
    pub async fn read_offsets<T>(
        &self,
        group_id: &str,
        requester: Option<&OffsetRequester>,
        read: impl FnOnce(&GroupOffsetStore) -> T,
    ) -> Result<T, ErrorCode> {
        let shard = self.runtime.shard_for(group_id).await?;
        let found = self.with_group(&shard, group_id, |group, _| group.offsets_for(requester).map(read))?;
        self.runtime.confirm_leadership(&shard).await.and(found)
    }

    /// Deletes the offsets of `partitions`, except in topics that the group subscribes to. Returns the subscribed
    /// topics, and what was deleted.
    pub async fn delete_offsets(
        &self,
        group_id: &str,
        partitions: &BTreeSet<TopicPartition>,
    ) -> Result<(BTreeSet<String>, Vec<OffsetChange>), ErrorCode> {
        check_group_id(group_id)?;
        self.run_group_operation(group_id, |group, step| {
            group.track_offset_changes(partitions.clone(), |group| group.delete_offsets(partitions, step))
        })
        .await
    }

    /// Deletes a group that has no members, and returns the offsets that are deleted with it.
    pub async fn delete(&self, group_id: &str) -> Result<Vec<OffsetChange>, ApiError> {
        self.run_group_operation(group_id, |group, step| {
            group.check_no_dead_letters(step.image)?;
            let partitions = group.all_offsets().committed().keys().cloned().collect();
            let ((), deleted) = group.track_offset_changes(partitions, |group| group.delete(step))?;
            Ok(deleted)
        })
        .await
    }

    /// Has every member give up its partitions and be assigned again. Returns false if the group has no members.
    pub async fn force_rebalance(&self, group_id: &str) -> Result<bool, ErrorCode> {
        self.run_group_operation(group_id, Group::force_rebalance).await
    }

    /// Returns `None` if the group does not exist.
    pub async fn describe(&self, group_id: &str) -> Result<Option<GroupDescription>, ErrorCode> {
        self.run_group_operation(group_id, |group, step| Ok(group.describe(step.image))).await
    }

    /// The groups that this broker coordinates.
    pub async fn list(&self) -> Result<Vec<GroupListing>, ErrorCode> {
        let shards = self.runtime.loaded_shards().await?;
        // A shard that has been unloaded meanwhile has no groups that this broker coordinates.
        Ok(shards.iter().flat_map(|shard| list_shard_groups(shard).unwrap_or_default()).collect())
    }

    /// The groups of each shard that this broker has loaded. This waits for nothing, so it may show uncommitted state.
    pub fn peek_groups(&self) -> Vec<Vec<GroupListing>> {
        self.runtime.led_shards().iter().filter_map(|shard| list_shard_groups(shard).ok()).collect()
    }

    /// A group's members, offsets and rebalances. `None` if it does not exist, or this broker has not loaded its shard.
    /// This waits for nothing, so it may show uncommitted state.
    pub fn peek_group(&self, group_id: &str) -> Option<GroupSnapshot> {
        let shard = self.runtime.reconcile_shard(self.partition_for(group_id)?)?;
        let copy = |group: &mut Group, step: &mut StepContext<'_>| {
            let description = group.describe(step.image)?;
            let offsets = group.all_offsets().committed().iter().map(|(partition, committed)| {
                (PartitionId::new(committed.topic_id, partition.index), Offset(committed.offset))
            });
            let rebalances = group.rebalances().clone();
            Some(GroupSnapshot { description, offsets: offsets.collect(), rebalances })
        };
        self.with_group(&shard, group_id, copy).ok()?
    }

    /// Runs `work` on a group, and returns its outcome through [`Self::release_when_committed`].
    pub(crate) async fn run_group_operation<T, E: From<ErrorCode>>(
        &self,
        id: &str,
        work: impl FnOnce(&mut Group, &mut StepContext<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let shard = self.runtime.shard_for(id).await?;
        let outcome = self.with_group(&shard, id, work)?;
        self.release_when_committed(&shard, outcome).await
    }

    /// Holds back an outcome until everything that it depends on is committed.
    ///
    /// An error also needs a leadership check. It can evict a member, and a deposed coordinator might return it only
    /// because it never heard of that member.
    async fn release_when_committed<T, E: From<ErrorCode>>(
        &self,
        shard: &Shard<GroupStateMachine>,
        outcome: Result<T, E>,
    ) -> Result<T, E> {
        if outcome.is_ok() {
            shard.wait_for_commit().await?;
        } else {
            self.runtime.confirm_leadership(shard).await?;
        }
        outcome
    }

    /// Checks the shard's limits on groups and members. `joiner` is a joining member with the slots that it needs.
    pub(crate) fn check_capacity(
        &self,
        shard: &Shard<GroupStateMachine>,
        group_id: &str,
        joiner: Option<(&MemberIdentity, usize)>,
    ) -> Result<(), ApiError> {
        let outcome = shard.step(|table, _| table.check_capacity(group_id, joiner, &self.config))?;
        // Most group responses have no error message, so log it too.
        if let Err(error) = &outcome {
            warn_rate_limited!(self.rate_limited_log, "refused a request of the group {group_id:.200?}: {error}");
        }
        outcome
    }

    /// The shard for a membership request, which unlike an offset request may not have an empty group id.
    async fn shard_for_members(&self, group_id: &str) -> Result<Arc<Shard<GroupStateMachine>>, ErrorCode> {
        check_group_id(group_id)?;
        self.runtime.shard_for(group_id).await
    }

    /// Runs `work` on a group, under its shard's lock.
    pub(crate) fn with_group<T>(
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

fn check_group_id(group_id: &str) -> Result<(), ErrorCode> {
    if group_id.is_empty() { Err(ErrorCode::InvalidGroupId) } else { Ok(()) }
}
