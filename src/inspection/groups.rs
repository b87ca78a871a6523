//! Views of consumer groups and their lag. A group's coordinator computes the lag, from the committed offsets that it
//! holds and the high watermarks that it requests from the partitions' leaders.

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

/// The timeout for a request whose handler itself sends requests to other brokers.
const NESTED_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// One row of the list of groups.
#[derive(Serialize, Deserialize)]
pub struct GroupSummary {
    pub id: String,
    pub state: String,
    /// Whether the group uses the classic protocol, and not the consumer protocol.
    pub is_classic: bool,
    pub coordinator: NodeId,
    /// How many partitions have a committed offset. This, `lag` and `unknown` cover only the topics that the caller may
    /// describe.
    pub partitions: usize,
    /// The total lag of the partitions whose lag is known.
    pub lag: i64,
    /// How many partitions have an unknown lag, because no leader has reported their high watermark.
    pub unknown: usize,
}

/// One group, with its members and its committed offsets.
#[derive(Serialize, Deserialize)]
pub struct GroupDetail {
    pub summary: GroupSummary,
    /// `None` if any member is assigned a topic that the caller may not describe.
    pub members: Option<Paged<GroupMemberView>>,
    pub positions: Paged<GroupPosition>,
}

/// One member of a group.
#[derive(Serialize, Deserialize)]
pub struct GroupMemberView {
    pub id: String,
    pub client_id: String,
    pub client_host: String,
}

/// A group's committed offset in one partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct GroupPosition {
    pub topic: Arc<str>,
    pub partition: PartitionId,
    pub committed: Offset,
    /// `None` if the partition's leader has not reported it.
    pub high_watermark: Option<Offset>,
}

/// A group with all of its positions, as its coordinator sees it.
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
        let GroupListing { id, is_classic, state, .. } = self.listing.clone();
        let lags = || self.positions.iter().map(GroupPosition::lag);
        let lag = lags().flatten().fold(0, i64::saturating_add);
        let unknown = lags().filter(Option::is_none).count();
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

/// Asks a broker for the next page of the groups that it coordinates.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupListRequest {
    caller: Caller,
    id_substring: String,
    after: Option<String>,
}

/// Asks a group's coordinator for its details.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupDetailRequest {
    caller: Caller,
    id: String,
    skipped: usize,
}

impl InspectionRequest for GroupListRequest {
    /// The groups, and how many partitions of the offsets topic the broker is serving. The requester adds those counts
    /// up to tell whether it has heard from every coordinator.
    type Response = (Vec<GroupSummary>, usize);
    const TIMEOUT: Duration = NESTED_REQUEST_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, id_substring, after } = self;
        let view = inspector.authorized_view(caller);
        let node_id = inspector.node_id()?;
        let is_wanted = move |id: &str| id.contains(&id_substring) && Some(id) > after.as_deref();
        // One more than a page, so that the requester can tell whether there is a next page.
        let (listings, partitions) = view.local_group_listings(is_wanted, PAGE_SIZE + 1).await;
        let group_lags = view.group_lags(listings).await;
        let summarize = move |_: &AuthorizedView| group_lags.iter().map(|group| group.summary(node_id)).collect();
        Some((view.run_blocking(summarize).await, partitions))
    }
}

impl InspectionRequest for GroupDetailRequest {
    /// `None` if the group does not exist.
    type Response = Option<GroupDetail>;
    const TIMEOUT: Duration = NESTED_REQUEST_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, id, skipped } = self;
        let view = inspector.authorized_view(caller);
        let node_id = inspector.node_id()?;
        let Some(group) = inspector.broker.get()?.groups.describe(&id).await.ok()? else { return Some(None) };
        let may_see_members = group
            .assigned_topics()
            .iter()
            .filter_map(|&id| view.image.topic(id))
            .all(|topic| view.may_describe_topic(topic));
        let member_view = |identity: MemberIdentity, client_id, client_host| GroupMemberView {
            id: identity.member_id,
            client_id,
            client_host,
        };
        let (listing, members) = match group {
            GroupDescription::Classic { listing, members, .. } => (
                listing,
                members
                    .into_iter()
                    .map(|member| member_view(member.identity, member.client_id, member.client_host))
                    .collect(),
            ),
            GroupDescription::Consumer { listing, members, .. } => (
                listing,
                members
                    .into_iter()
                    .map(|member| member_view(member.identity, member.client_id, member.client_host))
                    .collect(),
            ),
        };
        let group_lag = view.group_lags(vec![listing]).await.pop()?;
        let detail = move |_: &AuthorizedView| GroupDetail {
            summary: group_lag.summary(node_id),
            members: may_see_members.then_some(members),
            positions: group_lag.positions.into_iter().skip(skipped).collect(),
        };
        Some(Some(view.run_blocking(detail).await))
    }
}

impl AuthorizedView {
    /// One page of the groups whose ids sort after `after` and contain `id_substring`. Also returns whether every
    /// coordinator has responded, so that no group is missing.
    pub async fn groups(&self, id_substring: String, after: Option<String>) -> (Paged<GroupSummary>, bool) {
        let responses = self
            .inspector
            .request_from_all(GroupListRequest { caller: self.caller.clone(), id_substring, after })
            .await;
        let (groups, partitions): (Vec<_>, Vec<_>) = responses.into_iter().filter_map(|(_, response)| response).unzip();
        let mut groups = Vec::from_iter(groups.into_iter().flatten());
        groups.sort_by(|one, other| one.id.cmp(&other.id));
        let expected = self.image.topic_named(OFFSETS_TOPIC).map_or(0, |topic| topic.partition_count as usize);
        let is_complete = partitions.iter().sum::<usize>() >= expected;
        (groups.into_iter().collect(), is_complete)
    }

    /// The details of one group. Its page of positions begins after the first `skipped`.
    pub async fn group(&self, id: &str, skipped: usize) -> Result<GroupDetail, ApiError> {
        self.require_permission(Operation::Describe, Resource::Group(id))?;
        let unknown =
            || ApiError::new(ErrorCode::GroupIdNotFound, format!("There is no group {id:?} that this node can see."));
        let offsets_partition =
            self.inspector.broker.get().and_then(|broker| broker.groups.partition_for(id)).ok_or_else(unknown)?;
        let coordinator = self.image.partition(offsets_partition).and_then(|partition| partition.leader);
        let coordinator =
            coordinator.ok_or(ApiError::new(ErrorCode::CoordinatorNotAvailable, "The group has no coordinator."))?;
        let request = GroupDetailRequest { caller: self.caller.clone(), id: id.to_owned(), skipped };
        let response = self.inspector.request_from(coordinator, request).await;
        let detail = response.ok_or_else(|| no_response_error(coordinator))?;
        detail.ok_or_else(unknown)
    }

    /// The first `limit` of this broker's groups, by id, that the caller may describe and that `is_wanted` accepts.
    /// Also returns how many partitions of the offsets topic this broker is serving.
    pub(crate) async fn local_group_listings(
        &self,
        is_wanted: impl Fn(&str) -> bool + Send + 'static,
        limit: usize,
    ) -> (Vec<GroupListing>, usize) {
        self.run_blocking(move |view| {
            let groups_by_partition =
                view.inspector.broker.get().map(|broker| broker.groups.peek_groups()).unwrap_or_default();
            let partitions = groups_by_partition.len();
            let mut listings = Vec::from_iter(groups_by_partition.into_iter().flatten());
            listings.retain(|listing| {
                is_wanted(&listing.id) && view.is_allowed(Operation::Describe, Resource::Group(&listing.id))
            });
            listings.sort_by(|one, other| one.id.cmp(&other.id));
            listings.truncate(limit);
            (listings, partitions)
        })
        .await
    }

    /// Looks up the committed offsets of these local groups, and the high watermarks to compare them with.
    pub(crate) async fn group_lags(&self, listings: Vec<GroupListing>) -> Vec<GroupLag> {
        let look_up_positions = move |view: &Self| {
            let with_positions =
                |listing: GroupListing| GroupLag { positions: view.committed_positions(&listing.id), listing };
            let group_lags = Vec::from_iter(listings.into_iter().map(with_positions));
            let mut topics = BTreeSet::new();
            for position in group_lags.iter().flat_map(|group| &group.positions) {
                topics.insert(position.partition.topic);
            }
            (group_lags, topics)
        };
        let (mut group_lags, topics) = self.run_blocking(look_up_positions).await;
        let watermarks = self.fetch_high_watermarks(topics).await;
        self.run_blocking(move |_| {
            for position in group_lags.iter_mut().flat_map(|group| &mut group.positions) {
                position.high_watermark = watermarks.get(position.partition);
            }
            group_lags
        })
        .await
    }

    /// A local group's committed offsets in the topics that the caller may describe, without high watermarks.
    fn committed_positions(&self, group: &str) -> Vec<GroupPosition> {
        let offsets = self.inspector.broker.get().map(|broker| broker.groups.peek_offsets(group)).unwrap_or_default();
        let mut positions = Vec::with_capacity(offsets.len());
        for topic_offsets in offsets.chunk_by(|(one, _), (next, _)| one.topic == next.topic) {
            let Some(topic) = self.image.topic(topic_offsets[0].0.topic).filter(|topic| self.may_describe_topic(topic))
            else {
                continue;
            };
            for &(partition, committed) in topic_offsets.iter().filter(|(_, committed)| committed.0 >= 0) {
                positions.push(GroupPosition { topic: topic.name.clone(), partition, committed, high_watermark: None });
            }
        }
        positions
    }
}
