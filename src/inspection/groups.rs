//! Consumer groups and their lag. A group's coordinator works that out, and asks the partitions' leaders for the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use floodmark_coordinator::{GroupDescription, GroupListing, MemberIdentity};
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_security::{Caller, Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::authorized_view::no_response_error;
use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector, PAGE_SIZE, Paged};

/// For a question whose answer takes another.
const NESTED_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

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
    pub members: Option<Paged<GroupMemberView>>,
    pub positions: Paged<GroupPosition>,
}

#[derive(Serialize, Deserialize)]
pub struct GroupMemberView {
    pub id: String,
    pub client_id: String,
    pub client_host: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GroupPosition {
    pub topic: Arc<str>,
    pub partition: PartitionId,
    pub committed: Offset,
    pub high_watermark: Option<Offset>,
}

/// A group on its coordinator.
pub(crate) struct GroupLag {
    pub listing: GroupListing,
    pub positions: Vec<GroupPosition>,
}

impl GroupPosition {
    pub fn lag(&self) -> Option<i64> {
        self.high_watermark.map(|end| (end - self.committed).max(0))
    }
}

impl GroupLag {
    fn summary(&self, coordinator: NodeId) -> GroupSummary {
        let (GroupListing { id, is_classic, state, .. }, lags) =
            (self.listing.clone(), || self.positions.iter().map(GroupPosition::lag));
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
pub(crate) struct GroupListRequest {
    caller: Caller,
    id_substring: String,
    after: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupDetailRequest {
    caller: Caller,
    id: String,
    skipped: usize,
}

impl InspectionRequest for GroupListRequest {
    /// With the number of the offsets topic's partitions that they are from.
    type Response = (Vec<GroupSummary>, usize);
    const TIMEOUT: Duration = NESTED_REQUEST_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, id_substring: part, after } = self;
        let (sight, me) = (inspector.authorized_view(caller), inspector.node_id()?);
        let is_wanted = move |id: &str| id.contains(&part) && Some(id) > after.as_deref();
        let (listings, partitions) = sight.local_group_listings(is_wanted, PAGE_SIZE + 1).await;
        let standings = sight.group_lags(listings).await;
        Some((sight.run_blocking(move |_| standings.iter().map(|each| each.summary(me)).collect()).await, partitions))
    }
}

impl InspectionRequest for GroupDetailRequest {
    type Response = Option<GroupDetail>;
    const TIMEOUT: Duration = NESTED_REQUEST_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, id, skipped } = self;
        let (sight, me) = (inspector.authorized_view(caller), inspector.node_id()?);
        let Some(group) = inspector.broker.get()?.groups.describe(&id).await.ok()? else { return Some(None) };
        let sees_all = group
            .assigned_topics()
            .iter()
            .filter_map(|&id| sight.image.topic(id))
            .all(|topic| sight.may_describe_topic(topic));
        let view = |identity: MemberIdentity, client_id, client_host| GroupMemberView {
            id: identity.member_id,
            client_id,
            client_host,
        };
        let (listing, members) = match group {
            GroupDescription::Classic { listing, members, .. } => (
                listing,
                members.into_iter().map(|each| view(each.identity, each.client_id, each.client_host)).collect(),
            ),
            GroupDescription::Consumer { listing, members, .. } => (
                listing,
                members.into_iter().map(|each| view(each.identity, each.client_id, each.client_host)).collect(),
            ),
        };
        let standing = sight.group_lags(vec![listing]).await.pop()?;
        let detail = move |_: &AuthorizedView| GroupDetail {
            summary: standing.summary(me),
            members: sees_all.then_some(members),
            positions: standing.positions.into_iter().skip(skipped).collect(),
        };
        Some(Some(sight.run_blocking(detail).await))
    }
}

impl AuthorizedView {
    /// Those after the id `after` whose ids hold `part`, and whether every coordinator has answered.
    pub async fn groups(&self, part: String, after: Option<String>) -> (Paged<GroupSummary>, bool) {
        let answers = self
            .inspector
            .request_from_all(GroupListRequest { caller: self.caller.clone(), id_substring: part, after })
            .await;
        let (groups, partitions): (Vec<_>, Vec<_>) = answers.into_iter().filter_map(|(_, answer)| answer).unzip();
        let mut groups = Vec::from_iter(groups.into_iter().flatten());
        groups.sort_by(|one, other| one.id.cmp(&other.id));
        let expected = self.image.topic_named(OFFSETS_TOPIC).map_or(0, |topic| topic.partition_count as usize);
        (groups.into_iter().collect(), partitions.iter().sum::<usize>() >= expected)
    }

    /// Without the first `skipped` of its positions.
    pub async fn group(&self, id: &str, skipped: usize) -> Result<GroupDetail, ApiError> {
        self.require_permission(Operation::Describe, Resource::Group(id))?;
        let unknown =
            || ApiError::new(ErrorCode::GroupIdNotFound, format!("There is no group {id:?} to be seen from here."));
        let home =
            self.inspector.broker.get().and_then(|broker| broker.groups.partition_for(id)).ok_or_else(unknown)?;
        let coordinator = self.image.partition(home).and_then(|partition| partition.leader);
        let coordinator =
            coordinator.ok_or(ApiError::new(ErrorCode::CoordinatorNotAvailable, "The group has no coordinator."))?;
        let question = GroupDetailRequest { caller: self.caller.clone(), id: id.to_owned(), skipped };
        self.inspector
            .request_from(coordinator, question)
            .await
            .ok_or_else(|| no_response_error(coordinator))?
            .ok_or_else(unknown)
    }

    /// The first `most` of this broker's groups that the caller may describe and whose id `is_wanted`, and how many
    /// partitions of the offsets topic it serves.
    pub(crate) async fn local_group_listings(
        &self,
        is_wanted: impl Fn(&str) -> bool + Send + 'static,
        most: usize,
    ) -> (Vec<GroupListing>, usize) {
        self.run_blocking(move |sight| {
            let all = sight.inspector.broker.get().map(|broker| broker.groups.peek_groups()).unwrap_or_default();
            let (partitions, mut listings) = (all.len(), Vec::from_iter(all.into_iter().flatten()));
            listings
                .retain(|each| is_wanted(&each.id) && sight.is_allowed(Operation::Describe, Resource::Group(&each.id)));
            listings.sort_by(|one, other| one.id.cmp(&other.id));
            listings.truncate(most);
            (listings, partitions)
        })
        .await
    }

    pub(crate) async fn group_lags(&self, listings: Vec<GroupListing>) -> Vec<GroupLag> {
        let (mut standings, topics) = self
            .run_blocking(move |sight| {
                let standing =
                    |listing: GroupListing| GroupLag { positions: sight.committed_positions(&listing.id), listing };
                let (standings, mut topics) = (Vec::from_iter(listings.into_iter().map(standing)), BTreeSet::new());
                topics.extend(standings.iter().flat_map(|each| &each.positions).map(|each| each.partition.topic));
                (standings, topics)
            })
            .await;
        let watermarks = self.fetch_high_watermarks(topics).await;
        self.run_blocking(move |_| {
            let positions = standings.iter_mut().flat_map(|each| &mut each.positions);
            positions.for_each(|position| position.high_watermark = watermarks.get(position.partition));
            standings
        })
        .await
    }

    /// With no high watermarks yet.
    fn committed_positions(&self, group: &str) -> Vec<GroupPosition> {
        let offsets = self.inspector.broker.get().map(|broker| broker.groups.peek_offsets(group)).unwrap_or_default();
        let mut positions = Vec::with_capacity(offsets.len());
        for of_topic in offsets.chunk_by(|(one, _), (next, _)| one.topic == next.topic) {
            let Some(topic) = self.image.topic(of_topic[0].0.topic).filter(|topic| self.may_describe_topic(topic))
            else {
                continue;
            };
            positions.extend(of_topic.iter().filter(|(_, committed)| committed.0 >= 0).map(
                |&(partition, committed)| GroupPosition {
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
