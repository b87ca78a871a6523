//! The group coordinator: groups on the runtime, and their requests.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_host::Host;
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_replication::Replicas;
use floodmark_wire::{ErrorCode, Malformed, PartitionId, TopicId};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::group::{self, Group};
use crate::runtime::{Machine, Runtime, Shard, Step};
use crate::{CommittedOffset, Identity, Join, JoinRefusal, Joined, Sync, Synced, TopicPartition};

pub struct Groups {
    host: Host,
    config: GroupConfig,
    runtime: Runtime<GroupMachine>,
}

#[derive(Clone)]
struct GroupMachine(GroupConfig);

/// The groups of one partition.
#[derive(Default)]
struct Table {
    groups: BTreeMap<Arc<str>, Entry>,
    /// When to look at each group next. That may be too early, since a heartbeat does not move it.
    wake_ups: BTreeSet<(Instant, Arc<str>)>,
}

struct Entry {
    group: Group,
    wake_up: Option<Instant>,
}

impl Groups {
    pub fn new(host: Host, replicas: Replicas, config: GroupConfig) -> Self {
        let runtime = Runtime::new(host.clone(), replicas, OFFSETS_TOPIC, GroupMachine(config), config.commit_timeout);
        Self { host, config, runtime }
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
        let (unique, (reply, joined)) = (TopicId::random(&self.host).uuid().to_string(), oneshot::channel());
        self.with_group(&shard, group, |group, step| group.join(join, &unique, reply, step))?;
        let joined = joined.await.map_err(|_| ErrorCode::NotCoordinator)??;
        // Only a static member's new id is written on the way here.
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
        self.with_group(&shard, group, |group, step| group.heartbeat(member, generation, step.now))?
    }

    pub async fn leave(&self, group: &str, members: &[Identity]) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        let shard = self.shard_for_members(group).await?;
        self.with_group(&shard, group, |group, step| group.leave(members, step))
    }

    /// A negative `generation` with no member is a commit from outside the group, which only an empty one accepts.
    pub async fn commit_offsets(
        &self,
        group: &str,
        member: &Identity,
        generation: i32,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
    ) -> Result<(), ErrorCode> {
        let shard = self.runtime.shard_for(group).await?;
        self.with_group(&shard, group, |group, step| group.commit_offsets(member, generation, offsets, step))??;
        shard.committed().await
    }

    /// Lets `read` look at a group's offsets. What it finds is returned once that is committed, and known to be the latest.
    pub async fn read_offsets<T>(
        &self,
        group: &str,
        read: impl FnOnce(&BTreeMap<TopicPartition, CommittedOffset>) -> T,
    ) -> Result<T, ErrorCode> {
        let shard = self.runtime.shard_for(group).await?;
        let found = self.with_group(&shard, group, |group, _| read(group.offsets()))?;
        self.runtime.confirm(&shard).await.map(|()| found)
    }

    async fn shard_for_members(&self, group: &str) -> Result<Arc<Shard<GroupMachine>>, ErrorCode> {
        if group.is_empty() { Err(ErrorCode::InvalidGroupId) } else { self.runtime.shard_for(group).await }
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

impl Table {
    /// A group that does not exist is an empty one, which is kept only if `work` gives it something to remember.
    fn with_group<T>(&mut self, id: &str, config: &GroupConfig, work: impl FnOnce(&mut Group) -> T) -> T {
        let id = self.groups.get_key_value(id).map_or_else(|| id.into(), |(known, _)| known.clone());
        let entry = self
            .groups
            .entry(id.clone())
            .or_insert_with(|| Entry { group: Group::new(id.clone(), *config), wake_up: None });
        let result = work(&mut entry.group);
        if let Some(deadline) =
            entry.group.next_deadline().filter(|&deadline| entry.wake_up.is_none_or(|set| deadline < set))
        {
            if let Some(later) = entry.wake_up.replace(deadline) {
                self.wake_ups.remove(&(later, id.clone()));
            }
            self.wake_ups.insert((deadline, id));
        } else if entry.wake_up.is_none() && entry.group.is_blank() {
            self.groups.remove(&id);
        }
        result
    }
}

impl Machine for GroupMachine {
    type State = Table;

    fn replay(&self, table: &mut Table, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        if let Some((id, stored)) = group::decode(key, value)? {
            table.with_group(id, &self.0, |group| group.restore(stored));
        }
        Ok(())
    }

    fn start(&self, table: &mut Table, now: Instant) {
        let ids: Vec<_> = table.groups.keys().cloned().collect();
        ids.iter().for_each(|id| table.with_group(id, &self.0, |group| group.renew_sessions(now)));
    }

    fn next_deadline(&self, table: &Table) -> Option<Instant> {
        table.wake_ups.first().map(|&(deadline, _)| deadline)
    }

    fn expire(&self, table: &mut Table, step: &mut Step<'_>) {
        while self.next_deadline(table).is_some_and(|deadline| deadline <= step.now)
            && let Some((_, id)) = table.wake_ups.pop_first()
        {
            table.groups.entry(id.clone()).and_modify(|entry| entry.wake_up = None);
            table.with_group(&id, &self.0, |group| group.expire(step));
        }
    }
}
