//! Works out how far groups are behind, in records and in seconds. A group's coordinator does that, from the offsets that
//! it holds and from what it asks of the partitions' leaders.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_coordinator::{
    AssignedMember, GroupDescription, GroupKind, GroupListing, GroupSnapshot, RebalanceHistory,
};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::log_bounds::LogBounds;
use super::queues::QueueView;
use super::record_ages::{NextRecord, NextRecordsRequest};
use crate::AuthorizedView;

/// The most offsets whose age one leader is asked for at once. Those that are furthest behind go first.
const MAX_AGES_PER_LEADER: usize = 20_000;

/// Where a group is in one partition that it has committed to, or that one of its members is assigned.
#[derive(Clone, Serialize, Deserialize)]
pub struct GroupPosition {
    pub topic: Arc<str>,
    pub partition: PartitionId,
    /// For a share group, this is its start offset.
    pub committed: Option<Offset>,
    /// `None` if the partition's leader has not reported them.
    pub log: Option<LogBounds>,
    /// The age of the oldest unread record, by its timestamp. 0 if there is none, and `None` if that is not known.
    pub lag_ms: Option<i64>,
    /// The position of the partition's owner among the group's members.
    pub owner: Option<usize>,
    /// Only a share group has this. Its partitions have no owner.
    pub queue: Option<Box<QueueView>>,
}

/// A group with its positions in the topics that the caller may describe.
pub(crate) struct GroupLag {
    pub listing: GroupListing,
    pub members: Vec<AssignedMember>,
    /// As in ConsumerGroupDescribe, the members are not for a caller who may not describe a topic that they read.
    pub are_members_hidden: bool,
    /// What keeps a streams group from being assigned tasks. `None` if the members are hidden.
    pub topics_problem: Option<String>,
    pub positions: Vec<GroupPosition>,
    pub rebalances: RebalanceHistory,
}

impl GroupPosition {
    /// How many offsets there are to read, or for a share group to finish. Those that have been deleted do not count.
    pub fn lag(&self) -> Option<i64> {
        if let Some(queue) = &self.queue {
            return queue.lag();
        }
        Some((self.log?.high_watermark - self.first_unread()?).max(0))
    }

    /// How many offsets were deleted before the group read them.
    pub fn missed(&self) -> i64 {
        self.log.zip(self.committed).map_or(0, |(log, committed)| (log.start - committed).max(0))
    }

    /// How far the committed offset lies beyond the end of the log. The group may skip that many records.
    pub fn past_the_end(&self) -> i64 {
        self.log.zip(self.committed).map_or(0, |(log, committed)| (committed - log.high_watermark).max(0))
    }

    pub fn is_out_of_range(&self) -> bool {
        self.missed() > 0 || self.past_the_end() > 0
    }

    fn first_unread(&self) -> Option<Offset> {
        Some(self.log?.start.max(self.committed.unwrap_or_default()))
    }
}

impl GroupLag {
    /// The total of the partitions whose lag is known.
    pub fn known_lag(&self) -> i64 {
        self.positions.iter().filter_map(GroupPosition::lag).fold(0, i64::saturating_add)
    }

    pub fn is_share_group(&self) -> bool {
        self.listing.kind == GroupKind::Share
    }

    pub fn sort_positions(&mut self) {
        self.positions
            .sort_by(|one, other| (&one.topic, one.partition.index).cmp(&(&other.topic, other.partition.index)));
    }
}

impl AuthorizedView {
    /// These groups of this broker, with their lag in records. A group that no longer exists is left out.
    pub(crate) async fn group_lags(&self, ids: Vec<String>) -> Vec<GroupLag> {
        let look_up = move |view: &Self| {
            let peek = |id: &String| view.inspector.broker.get()?.groups.peek_group(id);
            let groups = Vec::from_iter(ids.iter().filter_map(peek).map(|snapshot| view.find_positions(snapshot)));
            let mut topics = BTreeSet::new();
            for position in groups.iter().flat_map(|group| &group.positions) {
                topics.insert(position.partition.topic);
            }
            (groups, topics)
        };
        let (mut groups, topics) = self.run_blocking(look_up).await;
        let share_groups = groups.iter().filter(|group| group.is_share_group());
        let reports = join_all(share_groups.map(|group| self.fetch_queue_reports(&group.listing.id)));
        let (bounds, reports) = tokio::join!(biased; self.fetch_log_bounds(topics), reports);
        self.run_blocking(move |view| {
            for position in groups.iter_mut().flat_map(|group| &mut group.positions) {
                position.log = bounds.get(position.partition);
            }
            for (group, reports) in groups.iter_mut().filter(|group| group.is_share_group()).zip(reports) {
                view.set_queue_positions(group, reports);
            }
            for position in groups.iter_mut().flat_map(|group| &mut group.positions) {
                position.lag_ms = position.lag().filter(|&lag| lag == 0);
            }
            groups
        })
        .await
    }

    /// Fills in the lag in time of the positions that are behind.
    pub(crate) async fn with_lag_in_time(&self, groups: Vec<GroupLag>) -> Vec<GroupLag> {
        let (mut groups, requests) = self
            .run_blocking(|view| {
                let requests = view.plan_age_requests(&groups);
                (groups, requests)
            })
            .await;
        let send = async |(leader, request): (NodeId, NextRecordsRequest)| {
            let found = self.inspector.request_from(leader, request.clone()).await.unwrap_or_default();
            request.0.into_iter().zip(found)
        };
        let responses = join_all(requests.into_iter().map(send)).await;
        let now_ms = self.inspector.host.wall_clock_ms();
        self.run_blocking(move |_| {
            let next_records = BTreeMap::from_iter(responses.into_iter().flatten());
            let positions = groups.iter_mut().flat_map(|group| &mut group.positions);
            for position in positions.filter(|position| position.lag_ms.is_none()) {
                let next = position.first_unread().and_then(|offset| next_records.get(&(position.partition, offset)));
                position.lag_ms = match next {
                    Some(NextRecord::None) => Some(0),
                    // A negative timestamp means that the record has none.
                    Some(&NextRecord::WithTimestamp(timestamp @ 0..)) => Some((now_ms - timestamp).max(0)),
                    _ => None,
                };
            }
            groups
        })
        .await
    }

    fn plan_age_requests(&self, groups: &[GroupLag]) -> BTreeMap<NodeId, NextRecordsRequest> {
        let positions = groups.iter().flat_map(|group| &group.positions).filter(|position| position.lag_ms.is_none());
        let wanted = positions
            .filter_map(|position| Some((Reverse(position.lag()?), position.partition, position.first_unread()?)));
        let mut requests = BTreeMap::<_, NextRecordsRequest>::new();
        for (_, id, offset) in BTreeSet::from_iter(wanted) {
            let Some(leader) = self.image.partition(id).and_then(|partition| partition.leader) else { continue };
            let NextRecordsRequest(offsets) = requests.entry(leader).or_default();
            if offsets.len() < MAX_AGES_PER_LEADER {
                offsets.push((id, offset));
            }
        }
        requests
    }

    /// The positions are sorted by topic and partition, and lack what only the leaders know. A share group gets
    /// none here, because its positions are its queues.
    fn find_positions(&self, GroupSnapshot { description, offsets, rebalances }: GroupSnapshot) -> GroupLag {
        let mut assigned_topics = description.assigned_topics().into_iter().filter_map(|id| self.image.topic(id));
        let mut are_members_hidden = assigned_topics.any(|topic| !self.may_describe_topic(topic));
        let mut topics_problem = None;
        if let GroupDescription::Streams(group) = &description {
            let is_hidden = |name| !self.is_allowed(Operation::Describe, Resource::Topic(name));
            are_members_hidden = group.topology.topic_names().into_iter().any(is_hidden);
            topics_problem = group.topics_problem.clone().filter(|_| !are_members_hidden);
        }
        let (listing, members) = description.into_assigned_members(&self.image);
        let mut owners = BTreeMap::new();
        for (index, member) in members.iter().enumerate().filter(|_| listing.kind != GroupKind::Share) {
            owners.extend(member.partitions.iter().map(|&id| (id, index)));
        }
        let committed = offsets.into_iter().filter(|(_, offset)| offset.0 >= 0);
        let mut entries = Vec::from_iter(committed.map(|(id, offset)| (id, Some(offset), owners.remove(&id))));
        entries.extend(owners.into_iter().map(|(id, owner)| (id, None, Some(owner))));

        let mut positions = Vec::with_capacity(entries.len());
        for same_topic in entries.chunk_by(|(one, ..), (next, ..)| one.topic == next.topic) {
            let (first, ..) = same_topic[0];
            let Some(topic) = self.image.topic(first.topic).filter(|topic| self.may_describe_topic(topic)) else {
                continue;
            };
            positions.extend(same_topic.iter().map(|&(partition, committed, owner)| GroupPosition {
                topic: topic.name.clone(),
                partition,
                committed,
                log: None,
                lag_ms: None,
                owner,
                queue: None,
            }));
        }
        let mut group = GroupLag { listing, members, are_members_hidden, topics_problem, positions, rebalances };
        group.sort_positions();
        group
    }
}
