//! Consumer groups and their lag. A group's coordinator works that out, and asks the partitions' leaders for the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use floodmark_coordinator::{Description, Identity, Listing};
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_security::{Caller, Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::sight::no_answer;
use crate::{Inspector, PAGE, Paged, Sight};

/// For a question whose answer takes another.
const NESTED_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct GroupSummary {
    pub id: String,
    pub state: String,
    pub is_classic: bool,
    pub coordinator: NodeId,
    /// These are of the partitions with an offset, in the topics that the caller may describe.
    pub partitions: usize,
    pub lag: i64,
    /// Those whose leaders have not said where they end.
    pub unknown: usize,
}

#[derive(Serialize, Deserialize)]
pub struct GroupDetail {
    pub summary: GroupSummary,
    /// `None` if they read a topic that the caller may not describe.
    pub members: Option<Paged<MemberView>>,
    pub positions: Paged<Position>,
}

#[derive(Serialize, Deserialize)]
pub struct MemberView {
    pub id: String,
    pub client_id: String,
    pub client_host: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Position {
    pub topic: Arc<str>,
    pub partition: PartitionId,
    pub committed: Offset,
    pub high_watermark: Option<Offset>,
}

/// A group on its coordinator.
pub(crate) struct Standing {
    pub listing: Listing,
    pub positions: Vec<Position>,
}

impl Position {
    pub fn lag(&self) -> Option<i64> {
        self.high_watermark.map(|end| (end - self.committed).max(0))
    }
}

impl Standing {
    fn summary(&self, coordinator: NodeId) -> GroupSummary {
        let (Listing { id, is_classic, state, .. }, lags) =
            (self.listing.clone(), || self.positions.iter().map(Position::lag));
        let (lag, unknown) = (lags().flatten().fold(0, i64::saturating_add), lags().filter(Option::is_none).count());
        GroupSummary {
            id,
            state: state.to_owned(),
            is_classic,
            coordinator,
            partitions: self.positions.len(),
            lag,
            unknown,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListGroups {
    caller: Caller,
    part: String,
    after: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DescribeGroup {
    caller: Caller,
    id: String,
    skipped: usize,
}

impl Question for ListGroups {
    /// With the number of the offsets topic's partitions that they are from.
    type Answer = (Vec<GroupSummary>, usize);
    const PATIENCE: Duration = NESTED_PATIENCE;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let Self { caller, part, after } = self;
        let (sight, me) = (inspector.sight(caller), inspector.node_id()?);
        let is_wanted = move |id: &str| id.contains(&part) && Some(id) > after.as_deref();
        let (listings, partitions) = sight.listings(is_wanted, PAGE + 1).await;
        let standings = sight.standings(listings).await;
        Some((sight.walk(move |_| standings.iter().map(|each| each.summary(me)).collect()).await, partitions))
    }
}

impl Question for DescribeGroup {
    type Answer = Option<GroupDetail>;
    const PATIENCE: Duration = NESTED_PATIENCE;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let Self { caller, id, skipped } = self;
        let (sight, me) = (inspector.sight(caller), inspector.node_id()?);
        let Some(group) = inspector.broker.get()?.groups.describe(&id).await.ok()? else { return Some(None) };
        let sees_all =
            group.assigned_topics().iter().filter_map(|&id| sight.image.topic(id)).all(|topic| sight.sees(topic));
        let view =
            |identity: Identity, client_id, client_host| MemberView { id: identity.member_id, client_id, client_host };
        let (listing, members) = match group {
            Description::Classic { listing, members, .. } => (
                listing,
                members.into_iter().map(|each| view(each.identity, each.client_id, each.client_host)).collect(),
            ),
            Description::Consumer { listing, members, .. } => (
                listing,
                members.into_iter().map(|each| view(each.identity, each.client_id, each.client_host)).collect(),
            ),
        };
        let standing = sight.standings(vec![listing]).await.pop()?;
        let detail = move |_: &Sight| GroupDetail {
            summary: standing.summary(me),
            members: sees_all.then_some(members),
            positions: standing.positions.into_iter().skip(skipped).collect(),
        };
        Some(Some(sight.walk(detail).await))
    }
}

impl Sight {
    /// Those after the id `after` whose ids hold `part`, and whether every coordinator has answered.
    pub async fn groups(&self, part: String, after: Option<String>) -> (Paged<GroupSummary>, bool) {
        let answers = self.inspector.ask_all(ListGroups { caller: self.caller.clone(), part, after }).await;
        let (groups, partitions): (Vec<_>, Vec<_>) = answers.into_iter().filter_map(|(_, answer)| answer).unzip();
        let mut groups = Vec::from_iter(groups.into_iter().flatten());
        groups.sort_by(|one, other| one.id.cmp(&other.id));
        let expected = self.image.topic_named(OFFSETS_TOPIC).map_or(0, |topic| topic.partition_count as usize);
        (groups.into_iter().collect(), partitions.iter().sum::<usize>() >= expected)
    }

    /// Without the first `skipped` of its positions.
    pub async fn group(&self, id: &str, skipped: usize) -> Result<GroupDetail, ApiError> {
        self.require(Operation::Describe, Resource::Group(id))?;
        let unknown =
            || ApiError::new(ErrorCode::GroupIdNotFound, format!("There is no group {id:?} to be seen from here."));
        let home =
            self.inspector.broker.get().and_then(|broker| broker.groups.partition_for(id)).ok_or_else(unknown)?;
        let coordinator = self.image.partition(home).and_then(|partition| partition.leader);
        let coordinator =
            coordinator.ok_or(ApiError::new(ErrorCode::CoordinatorNotAvailable, "The group has no coordinator."))?;
        let question = DescribeGroup { caller: self.caller.clone(), id: id.to_owned(), skipped };
        self.inspector.ask(coordinator, question).await.ok_or_else(|| no_answer(coordinator))?.ok_or_else(unknown)
    }

    /// The first `most` of this broker's groups that the caller may describe and whose id `is_wanted`, and how many
    /// partitions of the offsets topic it serves.
    pub(crate) async fn listings(
        &self,
        is_wanted: impl Fn(&str) -> bool + Send + 'static,
        most: usize,
    ) -> (Vec<Listing>, usize) {
        self.walk(move |sight| {
            let all = sight.inspector.broker.get().map(|broker| broker.groups.glance_at_groups()).unwrap_or_default();
            let (partitions, mut listings) = (all.len(), Vec::from_iter(all.into_iter().flatten()));
            listings.retain(|each| is_wanted(&each.id) && sight.may(Operation::Describe, Resource::Group(&each.id)));
            listings.sort_by(|one, other| one.id.cmp(&other.id));
            listings.truncate(most);
            (listings, partitions)
        })
        .await
    }

    pub(crate) async fn standings(&self, listings: Vec<Listing>) -> Vec<Standing> {
        let (mut standings, topics) = self
            .walk(move |sight| {
                let standing = |listing: Listing| Standing { positions: sight.positions(&listing.id), listing };
                let (standings, mut topics) = (Vec::from_iter(listings.into_iter().map(standing)), BTreeSet::new());
                topics.extend(standings.iter().flat_map(|each| &each.positions).map(|each| each.partition.topic));
                (standings, topics)
            })
            .await;
        let watermarks = self.watermarks(topics).await;
        self.walk(move |_| {
            let positions = standings.iter_mut().flat_map(|each| &mut each.positions);
            positions.for_each(|position| position.high_watermark = watermarks.get(position.partition));
            standings
        })
        .await
    }

    /// With no high watermarks yet.
    fn positions(&self, group: &str) -> Vec<Position> {
        let offsets =
            self.inspector.broker.get().map(|broker| broker.groups.glance_at_offsets(group)).unwrap_or_default();
        let mut positions = Vec::with_capacity(offsets.len());
        for of_topic in offsets.chunk_by(|(one, _), (next, _)| one.topic == next.topic) {
            let Some(topic) = self.image.topic(of_topic[0].0.topic).filter(|topic| self.sees(topic)) else { continue };
            positions.extend(of_topic.iter().filter(|(_, committed)| committed.0 >= 0).map(
                |&(partition, committed)| Position {
                    topic: topic.name.clone(),
                    partition,
                    committed,
                    high_watermark: None,
                },
            ));
        }
        positions
    }
}
