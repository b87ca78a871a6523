//! Computing how far the copies have caught up, by asking both clusters. This works whether or not a mirror is running.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use floodmark_client::{ClientError, GroupListing, LogBoundary, TopicPartition};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::MirrorError::{Conflict, Source, Target};
use crate::position::CopyPosition;
use crate::staleness::MISSED_TOMBSTONES_WARNING;
use crate::topics::{TopicPair, TopicPairing, TopicWithSettings};
use crate::{MAX_CONCURRENT_LOOKUPS, Mirror, Result};

/// What `floodmark mirror status` shows.
#[derive(Clone, Debug, Serialize)]
pub struct MirrorStatus {
    pub topics: Vec<TopicStatus>,
    /// The selected groups that have an offset in a mirrored topic.
    pub groups: Vec<GroupStatus>,
    /// The end offset at the source of each mirrored partition.
    #[serde(skip)]
    pub(crate) source_ends: BTreeMap<TopicPartition, i64>,
}

/// The state and lag of one selected topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TopicStatus {
    pub topic: String,
    pub state: MirrorState,
    /// The number of offsets still to copy, including those of open transactions.
    pub lag: i64,
    /// Why the topic is stopped or pending, or why a mirrored copy may differ from its source.
    pub reason: Option<String>,
}

/// The state of one topic. The variants' names are shown to users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MirrorState {
    /// A mirror has yet to create the copy, add partitions, change its settings, or delete records that the source has
    /// deleted.
    Pending,
    /// The copy matches its source, apart from its lag.
    Mirrored,
    /// The copy has been opened to producers.
    Promoted,
    /// The topic cannot be mirrored.
    Stopped,
}

/// How one group's offsets at the target compare with those at the source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GroupStatus {
    pub group: String,
    /// Whether the group has members at the source.
    pub has_members: bool,
    /// The number of partitions in which the group's offset at the target is missing, or behind the source's.
    pub partitions_behind: usize,
    /// The number of partitions in which the target's offset is ahead. The group has consumed at the target, or was
    /// reset at the source while no mirror ran.
    pub partitions_ahead: usize,
}

impl TopicStatus {
    pub fn has_caught_up(&self) -> bool {
        matches!(self.state, MirrorState::Mirrored | MirrorState::Promoted) && self.lag == 0
    }
}

impl GroupStatus {
    /// Whether the group's consumers would resume at the target exactly where they stopped at the source.
    pub fn may_move(&self) -> bool {
        !self.has_members && self.partitions_behind == 0 && self.partitions_ahead == 0
    }
}

impl Mirror {
    pub async fn status(&self) -> Result<MirrorStatus> {
        self.retry(async || {
            let mut topics = Vec::new();
            let mut source_ends = BTreeMap::new();
            for (topic, pairing) in self.pair_topics().await? {
                let (state, lag, reason) = match self.compute_topic_status(pairing, &mut source_ends).await {
                    Err(Conflict(reason)) => (MirrorState::Stopped, 0, Some(reason)),
                    Err(error) => return Err(error),
                    Ok((state, lag, reason)) => (state, lag, reason.map(str::to_owned)),
                };
                topics.push(TopicStatus { topic, state, lag, reason });
            }
            let groups = stream::iter(self.list_selected_groups().await?)
                .map(|listing| self.compute_group_status(listing, &source_ends));
            let groups: Vec<_> = groups.buffered(MAX_CONCURRENT_LOOKUPS).try_collect().await?;
            Ok(MirrorStatus { topics, groups: groups.into_iter().flatten().collect(), source_ends })
        })
        .await
    }

    /// Retries `attempt` after retriable errors from either cluster, such as those during a leader election.
    pub(crate) async fn retry<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let mut backoff = self.target.backoff();
        loop {
            match attempt().await {
                Err(Source(error)) => backoff.wait_or_fail(error).await.map_err(Source)?,
                Err(Target(error)) => backoff.wait_or_fail(error).await.map_err(Target)?,
                result => return result,
            }
        }
    }

    /// Returns a topic's state, lag and reason, and adds its partitions to `source_ends` if it is mirrored. A stopped
    /// topic is returned as a `Conflict`.
    async fn compute_topic_status(
        &self,
        pairing: TopicPairing,
        source_ends: &mut BTreeMap<TopicPartition, i64>,
    ) -> Result<(MirrorState, i64, Option<&'static str>)> {
        let not_started = async |source| {
            let lag = self.count_source_offsets(source).await.map_err(Source)?;
            Ok((MirrorState::Pending, lag, Some("no mirror has started copying it")))
        };
        let topic_pair = match pairing {
            TopicPairing::Promoted => return Ok((MirrorState::Promoted, 0, None)),
            TopicPairing::Stopped(reason) => return Err(Conflict(reason)),
            TopicPairing::Missing(source) => return not_started(source).await,
            TopicPairing::Unclaimed(TopicPair { source, target }) => {
                self.require_empty(&target).await?;
                return not_started(source).await;
            }
            TopicPairing::Mirrored(topic_pair) => topic_pair,
        };
        let find_position =
            async |index| Ok((index, self.find_copy_position(&topic_pair.partition_pair(index)?).await?));
        let positions: Vec<(i32, CopyPosition)> = stream::iter(topic_pair.partition_indexes())
            .map(find_position)
            .buffered(MAX_CONCURRENT_LOOKUPS)
            .try_collect()
            .await?;
        let TopicPair { source, target } = &topic_pair;
        source_ends.extend(
            positions
                .iter()
                .map(|(index, position)| (TopicPartition::new(&source.info.name, *index), position.source_end)),
        );
        let has_undeleted_records = |(_, position): &(_, CopyPosition)| {
            position.target_start < position.source_start && !source.settings.is_compacted()
        };
        let reason = if positions.len() < source.info.partitions.len() {
            Some("it has yet to get the source's new partitions")
        } else if !source.settings.changes_for(&target.settings).is_empty() {
            Some("it has yet to get the source's settings")
        } else {
            positions.iter().any(has_undeleted_records).then_some("it has yet to delete what the source has deleted")
        };
        let state = if reason.is_some() { MirrorState::Pending } else { MirrorState::Mirrored };
        let reason = reason.or(target.settings.has_missed_tombstones().then_some(MISSED_TOMBSTONES_WARNING));
        Ok((state, positions.iter().map(|(_, position)| position.lag()).sum(), reason))
    }

    /// Returns the number of offsets between log start and high watermark, summed over the source topic's partitions.
    async fn count_source_offsets(
        &self,
        TopicWithSettings { info, .. }: TopicWithSettings,
    ) -> std::result::Result<i64, ClientError> {
        let mut count = 0;
        for &index in info.partitions.keys() {
            let partition = info.partition_at_leader(index)?;
            let start = self.source.fetch_boundary_offset(&partition, LogBoundary::LogStart).await?;
            count += self.source.fetch_boundary_offset(&partition, LogBoundary::HighWatermark).await? - start;
        }
        Ok(count)
    }

    async fn compute_group_status(
        &self,
        listing: GroupListing,
        source_ends: &BTreeMap<TopicPartition, i64>,
    ) -> Result<Option<GroupStatus>> {
        // The group may have consumed further since `source_ends` was looked up, so its offsets are not limited to
        // those ends.
        let mut source_offsets = self.source.fetch_group_offsets_once(&listing.group).await.map_err(Source)?;
        source_offsets.retain(|topic_partition, _| source_ends.contains_key(topic_partition));
        if source_offsets.is_empty() {
            return Ok(None);
        }
        let target_offsets = self.target.fetch_group_offsets_once(&listing.group).await.map_err(Target)?;
        let count_partitions = |ordering| {
            let target_offset = |topic_partition| target_offsets.get(topic_partition).map(|committed| committed.offset);
            source_offsets
                .iter()
                .filter(|(topic_partition, at_source)| {
                    target_offset(*topic_partition).cmp(&Some(at_source.offset)) == ordering
                })
                .count()
        };
        let partitions_behind = count_partitions(Ordering::Less);
        let partitions_ahead = count_partitions(Ordering::Greater);
        let has_members = !["Empty", "Dead"].contains(&listing.state.as_str());
        Ok(Some(GroupStatus { group: listing.group, has_members, partitions_behind, partitions_ahead }))
    }
}
