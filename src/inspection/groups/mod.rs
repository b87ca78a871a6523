//! Views of groups: their members, their lag and their rebalances. Each comes from the group's coordinator.

pub(crate) mod lag;
pub(crate) mod log_bounds;
pub(crate) mod queues;
pub(crate) mod record_ages;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_coordinator::{AssignedMember, GroupKind, GroupListing, PartitionSet, Rebalance};
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_security::{Caller, Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId};
use serde::{Deserialize, Serialize};

use lag::GroupLag;
pub use lag::GroupPosition;

use crate::authorized_view::no_response_error;
use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector, NameSearch, PAGE_SIZE, Paged};

/// The timeout for a request whose handler itself sends requests to other brokers.
const NESTED_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// One row of the list of groups. It covers only the topics that the caller may describe.
#[derive(Serialize, Deserialize)]
pub struct GroupSummary {
    pub id: String,
    pub state: String,
    pub kind: GroupKind,
    pub coordinator: NodeId,
    pub member_count: usize,
    /// How many partitions have a committed offset or an owner.
    pub partitions: usize,
    /// The total lag of the partitions whose lag is known, and how many others there are.
    pub lag: i64,
    pub unknown_lags: usize,
    /// The longest of the lags in time that are known, and how many others there are.
    pub lag_ms: i64,
    pub unknown_lag_times: usize,
    /// How many committed offsets lie outside their logs.
    pub out_of_range: usize,
    /// How many queues of a share group have failed to write their dead letters. A release without share groups does
    /// not send this.
    #[serde(default)]
    pub blocked_queues: usize,
}

#[derive(Serialize, Deserialize)]
pub struct GroupDetail {
    pub summary: GroupSummary,
    /// The requested range of the members.
    pub members: Vec<GroupMemberView>,
    /// Whether the members read a topic that the caller may not describe. No member, owner or rebalance is listed then.
    pub are_members_hidden: bool,
    /// What is wrong with the topics of a streams group, if that keeps it from being assigned tasks.
    pub topics_problem: Option<String>,
    /// The requested range of the positions, each with its owner.
    pub positions: Vec<(GroupPosition, Option<MemberName>)>,
    /// Newest first, since the coordinator took the group over.
    pub rebalances: Vec<RebalanceView>,
    pub rebalance_count: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MemberName {
    pub id: String,
    pub client_id: String,
    pub host: String,
}

#[derive(Serialize, Deserialize)]
pub struct GroupMemberView {
    pub name: MemberName,
    pub instance_id: Option<String>,
    /// The indexes of its partitions in each topic that the caller may describe.
    pub partitions: Vec<(Arc<str>, Vec<i32>)>,
    /// The partitions of a streams member's standby tasks, in the same form as `partitions`.
    pub standby_partitions: Vec<(Arc<str>, Vec<i32>)>,
}

#[derive(Serialize, Deserialize)]
pub struct RebalanceView {
    pub at_ms: i64,
    /// A stable name for scripts.
    pub reason: String,
    pub member: Option<MemberName>,
    /// A clause that completes "because …", in which whatever a client has chosen is escaped.
    pub description: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ListOrder {
    ByName,
    /// The largest lag first.
    ByLag,
}

/// One page of groups, and the total lag of all the groups in the list.
pub struct GroupList {
    pub page: Paged<GroupSummary>,
    pub total_lag: i64,
    /// Whether every coordinator has responded, and knows every lag.
    pub is_complete: bool,
}

/// Which part of a group to describe.
#[derive(Clone, Serialize, Deserialize)]
pub struct GroupSelection {
    pub positions: Range<usize>,
    pub members: Range<usize>,
    pub order: ListOrder,
}

/// Asks a broker for the first `limit` of the groups that it coordinates.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupListRequest {
    caller: Caller,
    search: NameSearch,
    order: ListOrder,
    limit: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GroupListResponse {
    first_groups: Vec<GroupSummary>,
    group_count: usize,
    total_lag: i64,
    knows_every_lag: bool,
    /// How many partitions of the offsets topic the broker is serving. The requester adds these up to tell whether it
    /// has heard from every coordinator.
    offsets_partitions: usize,
}

/// Asks a group's coordinator for its details.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupDetailRequest {
    caller: Caller,
    id: String,
    selection: GroupSelection,
}

impl GroupSelection {
    pub const ALL: Self = Self { positions: 0..usize::MAX, members: 0..usize::MAX, order: ListOrder::ByName };
}

impl GroupLag {
    fn summary(&self, coordinator: NodeId) -> GroupSummary {
        let GroupListing { id, kind, state, .. } = self.listing.clone();
        let count = |is_counted: fn(&GroupPosition) -> bool| {
            self.positions.iter().filter(|position| is_counted(position)).count()
        };
        GroupSummary {
            id,
            state: state.to_owned(),
            kind,
            coordinator,
            member_count: self.members.len(),
            partitions: self.positions.len(),
            lag: self.known_lag(),
            unknown_lags: count(|position| position.lag().is_none()),
            lag_ms: self.positions.iter().filter_map(|position| position.lag_ms).max().unwrap_or(0),
            unknown_lag_times: count(|position| position.lag_ms.is_none()),
            out_of_range: count(GroupPosition::is_out_of_range),
            blocked_queues: count(|position| {
                position.queue.as_ref().is_some_and(|queue| queue.dead_letter_problem.is_some())
            }),
        }
    }
}

impl MemberName {
    pub fn new(id: &str, client_id: &str, client_host: &str) -> Self {
        // Kafka's protocol has a slash before the address.
        Self {
            id: id.to_owned(),
            client_id: client_id.to_owned(),
            host: client_host.trim_start_matches('/').to_owned(),
        }
    }

    fn of(member: &AssignedMember) -> Self {
        Self::new(&member.identity.member_id, &member.client_id, &member.client_host)
    }
}

impl RebalanceView {
    fn new(rebalance: &Rebalance) -> Self {
        let member = rebalance.member.as_ref();
        Self {
            at_ms: rebalance.at_ms,
            reason: rebalance.reason.name().to_owned(),
            member: member.map(|member| MemberName::new(&member.id, &member.client_id, &member.client_host)),
            description: rebalance.to_string(),
        }
    }
}

impl InspectionRequest for GroupListRequest {
    type Response = GroupListResponse;
    const TIMEOUT: Duration = NESTED_REQUEST_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, search, order, limit } = self;
        let view = inspector.authorized_view(caller);
        let node_id = inspector.node_id()?;
        let (ids, offsets_partitions) = view.local_group_ids(search).await;
        let mut groups = view.group_lags(ids).await;
        let select = move |_: &AuthorizedView| {
            let response = GroupListResponse {
                first_groups: Vec::new(),
                group_count: groups.len(),
                total_lag: groups.iter().map(GroupLag::known_lag).fold(0, i64::saturating_add),
                knows_every_lag: groups
                    .iter()
                    .flat_map(|group| &group.positions)
                    .all(|position| position.log.is_some()),
                offsets_partitions,
            };
            if order == ListOrder::ByLag {
                groups.sort_by_cached_key(|group| Reverse(group.known_lag()));
            }
            groups.truncate(limit);
            (groups, response)
        };
        let (groups, response) = view.run_blocking(select).await;
        let groups = view.with_lag_in_time(groups).await;
        let first_groups =
            view.run_blocking(move |_| groups.iter().map(|group| group.summary(node_id)).collect()).await;
        Some(GroupListResponse { first_groups, ..response })
    }
}

impl InspectionRequest for GroupDetailRequest {
    /// `None` if the group does not exist.
    type Response = Option<GroupDetail>;
    const TIMEOUT: Duration = NESTED_REQUEST_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, id, selection } = self;
        let view = inspector.authorized_view(caller);
        let node_id = inspector.node_id()?;
        // This waits until the group is loaded, and fails unless this broker is its coordinator.
        inspector.broker.get()?.groups.describe(&id).await.ok()?;
        let group = view.with_lag_in_time(view.group_lags(vec![id]).await).await.pop();
        Some(view.run_blocking(move |view| Some(view.group_detail(group?, selection, node_id))).await)
    }
}

impl AuthorizedView {
    /// One page of the groups whose ids match `search`, after the first `skipped`.
    pub async fn groups(&self, search: NameSearch, order: ListOrder, skipped: usize) -> GroupList {
        let limit = skipped.saturating_add(PAGE_SIZE);
        let request = GroupListRequest { caller: self.caller.clone(), search, order, limit };
        let responses = self.inspector.request_from_all(request).await;
        let responses = Vec::from_iter(responses.into_iter().filter_map(|(_, response)| response));
        let expected = self.image.topic_named(OFFSETS_TOPIC).map_or(0, |topic| topic.partition_count as usize);
        let is_complete = responses.iter().map(|response| response.offsets_partitions).sum::<usize>() >= expected
            && responses.iter().all(|response| response.knows_every_lag);
        let total = responses.iter().map(|response| response.group_count).sum();
        let total_lag = responses.iter().map(|response| response.total_lag).fold(0, i64::saturating_add);
        let mut groups = Vec::from_iter(responses.into_iter().flat_map(|response| response.first_groups));
        groups.sort_by(|one, other| one.id.cmp(&other.id));
        if order == ListOrder::ByLag {
            groups.sort_by_key(|group| Reverse(group.lag));
        }
        GroupList { page: Paged { total, ..Paged::of(groups, skipped) }, total_lag, is_complete }
    }

    pub async fn group(&self, id: &str, selection: GroupSelection) -> Result<GroupDetail, ApiError> {
        self.require_permission(Operation::Describe, Resource::Group(id))?;
        let unknown =
            || self.not_found(ErrorCode::GroupIdNotFound, format!("There is no group {id:?} that this node can see."));
        let offsets_partition =
            self.inspector.broker.get().and_then(|broker| broker.groups.partition_for(id)).ok_or_else(unknown)?;
        let coordinator = self.image.partition(offsets_partition).and_then(|partition| partition.leader);
        let coordinator =
            coordinator.ok_or(ApiError::new(ErrorCode::CoordinatorNotAvailable, "The group has no coordinator."))?;
        let request = GroupDetailRequest { caller: self.caller.clone(), id: id.to_owned(), selection };
        let response = self.inspector.request_from(coordinator, request).await;
        let detail = response.ok_or_else(|| no_response_error(coordinator))?;
        detail.ok_or_else(unknown)
    }

    /// The sorted ids of this broker's groups that match `search`, and that the caller may describe. Also returns how
    /// many partitions of the offsets topic this broker is serving.
    pub(crate) async fn local_group_ids(&self, search: NameSearch) -> (Vec<String>, usize) {
        self.run_blocking(move |view| {
            let groups_by_partition =
                view.inspector.broker.get().map(|broker| broker.groups.peek_groups()).unwrap_or_default();
            let partitions = groups_by_partition.len();
            let mut ids = Vec::from_iter(groups_by_partition.into_iter().flatten().map(|listing| listing.id));
            ids.retain(|id| search.matches(id) && view.is_allowed(Operation::Describe, Resource::Group(id)));
            ids.sort();
            (ids, partitions)
        })
        .await
    }

    fn group_detail(&self, group: GroupLag, selection: GroupSelection, coordinator: NodeId) -> GroupDetail {
        let summary = group.summary(coordinator);
        let GroupLag { mut members, are_members_hidden, topics_problem, mut positions, mut rebalances, .. } = group;
        if are_members_hidden {
            members.clear();
            rebalances.latest.clear();
        }
        if selection.order == ListOrder::ByLag {
            positions.sort_by_key(|position| Reverse(position.lag()));
        }
        let with_owner = |position: GroupPosition| {
            let owner = position.owner.and_then(|index| members.get(index)).map(MemberName::of);
            (position, owner)
        };
        let positions = positions.into_iter().take(selection.positions.end).skip(selection.positions.start);
        let selected_members = members.iter().take(selection.members.end).skip(selection.members.start);
        GroupDetail {
            summary,
            members: selected_members.map(|member| self.member_view(member)).collect(),
            are_members_hidden,
            topics_problem,
            positions: positions.map(with_owner).collect(),
            rebalances: rebalances.latest.iter().rev().map(RebalanceView::new).collect(),
            rebalance_count: rebalances.counts.values().sum(),
        }
    }

    fn member_view(&self, member: &AssignedMember) -> GroupMemberView {
        GroupMemberView {
            name: MemberName::of(member),
            instance_id: member.identity.instance_id.clone(),
            partitions: self.visible_indexes_by_topic(&member.partitions),
            standby_partitions: self.visible_indexes_by_topic(&member.standby_partitions),
        }
    }

    fn visible_indexes_by_topic(&self, partitions: &PartitionSet) -> Vec<(Arc<str>, Vec<i32>)> {
        let by_topic = floodmark_coordinator::indexes_by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
            let topic = self.image.topic(id).filter(|topic| self.may_describe_topic(topic))?;
            Some((topic.name.clone(), indexes))
        });
        let mut by_topic = Vec::from_iter(by_topic);
        by_topic.sort();
        by_topic
    }
}
