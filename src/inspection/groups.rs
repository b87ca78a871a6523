//! Consumer groups and their lag. A group's coordinator works that out, and asks the partitions' leaders for the rest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_coordinator::{Description, Listing};
use floodmark_security::{Caller, Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::sight::no_answer;
use crate::{Inspector, PAGE, Page, Sight};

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
    /// Each with its client's id and host.
    pub members: Page<[String; 3]>,
    pub positions: Page<Position>,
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
pub(crate) struct HighWatermarks(Vec<PartitionId>);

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

impl Question for HighWatermarks {
    type Answer = Vec<Option<Offset>>;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let replicas = inspector.broker.get()?.replicas.clone();
        let look_up = move || self.0.into_iter().map(|id| Some(replicas.get(id)?.high_watermark())).collect();
        Some(inspector.host.blocking(look_up).await)
    }
}

impl Question for ListGroups {
    type Answer = Vec<GroupSummary>;
    const PATIENCE: Duration = NESTED_PATIENCE;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let (Self { caller, part, after }, me) = (self, inspector.node_id()?);
        let is_wanted = move |id: &str| id.contains(&part) && Some(id) > after.as_deref();
        Some(inspector.sight(caller).standings(is_wanted, PAGE + 1).await.iter().map(|each| each.summary(me)).collect())
    }
}

impl Question for DescribeGroup {
    type Answer = Option<GroupDetail>;
    const PATIENCE: Duration = NESTED_PATIENCE;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let Self { caller, id, skipped } = self;
        let members = match inspector.broker.get()?.groups.describe(&id).await.ok()? {
            Some(Description::Classic { members, .. }) => {
                members.into_iter().map(|each| [each.identity.member_id, each.client_id, each.client_host]).collect()
            }
            Some(Description::Consumer { members, .. }) => {
                members.into_iter().map(|each| [each.identity.member_id, each.client_id, each.client_host]).collect()
            }
            None => return Some(None),
        };
        let standing = inspector.sight(caller).standings(move |other| other == id, 1).await.pop()?;
        let summary = standing.summary(inspector.node_id()?);
        Some(Some(GroupDetail { summary, members, positions: standing.positions.into_iter().skip(skipped).collect() }))
    }
}

impl Sight {
    /// Those after the id `after` whose ids hold `part`, and the brokers whose groups are missing.
    pub async fn groups(&self, part: String, after: Option<String>) -> (Page<GroupSummary>, Vec<NodeId>) {
        let answers = self.inspector.ask_all(ListGroups { caller: self.caller.clone(), part, after }).await;
        let silent = answers.iter().filter(|(_, answer)| answer.is_none()).map(|(broker, _)| *broker).collect();
        let mut groups = Vec::from_iter(answers.into_iter().filter_map(|(_, answer)| answer).flatten());
        groups.sort_by(|one, other| one.id.cmp(&other.id));
        (groups.into_iter().collect(), silent)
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

    /// The first `most` of this broker's groups that the caller may describe, and whose id `is_wanted`.
    pub(crate) async fn standings(
        &self,
        is_wanted: impl Fn(&str) -> bool + Send + 'static,
        most: usize,
    ) -> Vec<Standing> {
        let (mut standings, by_leader) = self
            .walk(move |sight| {
                let standings = sight.committed(is_wanted, most);
                let by_leader = sight.by_leader(standings.iter().flat_map(|each| &each.positions));
                (standings, by_leader)
            })
            .await;
        let ask = async |(leader, ids): (NodeId, Vec<PartitionId>)| {
            let ends = self.inspector.ask(leader, HighWatermarks(ids.clone())).await.unwrap_or_default();
            ids.into_iter().zip(ends)
        };
        let answers = join_all(by_leader.into_iter().map(ask)).await;
        self.walk(move |_| {
            let ends = BTreeMap::from_iter(answers.into_iter().flatten());
            let positions = standings.iter_mut().flat_map(|each| &mut each.positions);
            positions.for_each(|position| position.high_watermark = ends.get(&position.partition).copied().flatten());
            standings
        })
        .await
    }

    fn committed(&self, is_wanted: impl Fn(&str) -> bool, most: usize) -> Vec<Standing> {
        let mut standings = BTreeMap::new();
        let Some(broker) = self.inspector.broker.get() else { return Vec::new() };
        broker.groups.glance(|listing, offsets| {
            if is_wanted(&listing.id) && self.may(Operation::Describe, Resource::Group(&listing.id)) {
                let positions = offsets.committed().iter().filter_map(|(place, offset)| {
                    let topic = self.image.topic(offset.topic_id).filter(|topic| self.sees(topic))?;
                    let (partition, committed) = (PartitionId::new(topic.id, place.index), Offset(offset.offset));
                    (offset.offset >= 0).then(|| Position {
                        topic: topic.name.clone(),
                        partition,
                        committed,
                        high_watermark: None,
                    })
                });
                standings.insert(listing.id.clone(), Standing { listing, positions: positions.collect() });
                (standings.len() > most).then(|| standings.pop_last());
            }
        });
        standings.into_values().collect()
    }

    fn by_leader<'a>(&self, positions: impl Iterator<Item = &'a Position>) -> BTreeMap<NodeId, Vec<PartitionId>> {
        let (mut ids, mut by_leader) =
            (Vec::from_iter(positions.map(|position| position.partition)), BTreeMap::<_, Vec<_>>::new());
        ids.sort();
        ids.dedup();
        for id in ids {
            self.image
                .partition(id)
                .and_then(|partition| partition.leader)
                .inspect(|&leader| by_leader.entry(leader).or_default().push(id));
        }
        by_leader
    }
}
