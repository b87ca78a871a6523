//! How far the copies have come, as the two clusters tell it. No mirror need be running.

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

#[derive(Clone, Debug, Serialize)]
pub struct MirrorStatus {
    pub topics: Vec<TopicStatus>,
    /// Those with an offset in a topic that is being mirrored.
    pub groups: Vec<GroupStatus>,
    /// Where the source of each mirrored partition ends.
    #[serde(skip)]
    pub(crate) source_ends: BTreeMap<TopicPartition, i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TopicStatus {
    pub topic: String,
    pub state: MirrorState,
    /// The offsets that are still to be copied, those of open transactions included.
    pub lag: i64,
    /// Why it is stopped or pending, or why a mirrored copy may differ from its source.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MirrorState {
    /// A mirror has yet to create it, grow it or change its settings.
    Pending,
    Mirrored,
    Promoted,
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GroupStatus {
    pub group: String,
    /// At the source.
    pub has_members: bool,
    /// The partitions in which its offset at the target is behind the source's.
    pub partitions_behind: usize,
    /// Those in which it has gone on at the target, or was reset at the source while no mirror ran.
    pub partitions_ahead: usize,
}

impl TopicStatus {
    pub fn has_caught_up(&self) -> bool {
        matches!(self.state, MirrorState::Mirrored | MirrorState::Promoted) && self.lag == 0
    }
}

impl GroupStatus {
    /// Whether its consumers would go on at the target exactly where they have stopped.
    pub fn may_move(&self) -> bool {
        !self.has_members && self.partitions_behind == 0 && self.partitions_ahead == 0
    }
}

impl Mirror {
    pub async fn status(&self) -> Result<MirrorStatus> {
        self.retry(async || {
            let (mut topics, mut ends) = (Vec::new(), BTreeMap::new());
            for (topic, standing) in self.pair_topics().await? {
                let (state, lag, reason) = match self.compute_topic_status(standing, &mut ends).await {
                    Err(Conflict(reason)) => (MirrorState::Stopped, 0, Some(reason)),
                    judged => judged.map(|(state, lag, reason)| (state, lag, reason.map(str::to_owned)))?,
                };
                topics.push(TopicStatus { topic, state, lag, reason });
            }
            let groups = stream::iter(self.list_selected_groups().await?)
                .map(|listing| self.compute_group_status(listing, &ends));
            let groups: Vec<_> = groups.buffered(MAX_CONCURRENT_LOOKUPS).try_collect().await?;
            Ok(MirrorStatus { topics, groups: groups.into_iter().flatten().collect(), source_ends: ends })
        })
        .await
    }

    /// Rides out elections on either side.
    pub(crate) async fn retry<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let mut backoff = self.target.backoff();
        loop {
            match attempt().await {
                Err(Source(error)) => backoff.wait_or_fail(error).await.map_err(Source)?,
                Err(Target(error)) => backoff.wait_or_fail(error).await.map_err(Target)?,
                done => return done,
            }
        }
    }

    async fn compute_topic_status(
        &self,
        standing: TopicPairing,
        ends: &mut BTreeMap<TopicPartition, i64>,
    ) -> Result<(MirrorState, i64, Option<&'static str>)> {
        let not_begun = async |source| {
            let lag = self.count_source_offsets(source).await.map_err(Source)?;
            Ok((MirrorState::Pending, lag, Some("no mirror has begun on it")))
        };
        let twins = match standing {
            TopicPairing::Promoted => return Ok((MirrorState::Promoted, 0, None)),
            TopicPairing::Stopped(reason) => return Err(Conflict(reason)),
            TopicPairing::Missing(source) => return not_begun(source).await,
            TopicPairing::Unclaimed(TopicPair { source, target }) => {
                self.require_empty(&target).await?;
                return not_begun(source).await;
            }
            TopicPairing::Mirrored(twins) => twins,
        };
        let examine = async |index| Ok((index, self.find_copy_position(&twins.partition_pair(index)?).await?));
        let seams: Vec<(i32, CopyPosition)> =
            stream::iter(twins.partition_indexes()).map(examine).buffered(MAX_CONCURRENT_LOOKUPS).try_collect().await?;
        let TopicPair { source, target } = &twins;
        ends.extend(
            seams.iter().map(|(index, seam)| (TopicPartition::new(&source.info.name, *index), seam.source_end)),
        );
        let lacks_deletion =
            |(_, seam): &(_, CopyPosition)| seam.target_start < seam.source_start && !source.settings.is_compacted();
        let reason = if seams.len() < source.info.partitions.len() {
            Some("it has yet to get the source's new partitions")
        } else if !source.settings.changes_for(&target.settings).is_empty() {
            Some("it has yet to get the source's settings")
        } else {
            seams.iter().any(lacks_deletion).then_some("it has yet to delete what the source has deleted")
        };
        let state = if reason.is_some() { MirrorState::Pending } else { MirrorState::Mirrored };
        let reason = reason.or(target.settings.has_missed_tombstones().then_some(MISSED_TOMBSTONES_WARNING));
        Ok((state, seams.iter().map(|(_, seam)| seam.lag()).sum(), reason))
    }

    /// How many offsets the source has of a topic.
    async fn count_source_offsets(
        &self,
        TopicWithSettings { info, .. }: TopicWithSettings,
    ) -> std::result::Result<i64, ClientError> {
        let mut span = 0;
        for &index in info.partitions.keys() {
            let led = info.partition_at_leader(index)?;
            let start = self.source.fetch_boundary_offset(&led, LogBoundary::LogStart).await?;
            span += self.source.fetch_boundary_offset(&led, LogBoundary::HighWatermark).await? - start;
        }
        Ok(span)
    }

    async fn compute_group_status(
        &self,
        listing: GroupListing,
        ends: &BTreeMap<TopicPartition, i64>,
    ) -> Result<Option<GroupStatus>> {
        // It may have read on since the ends were looked up, so its offsets are not cut down to them.
        let mut wanted = self.source.fetch_group_offsets_once(&listing.group).await.map_err(Source)?;
        wanted.retain(|place, _| ends.contains_key(place));
        if wanted.is_empty() {
            return Ok(None);
        }
        let present = self.target.fetch_group_offsets_once(&listing.group).await.map_err(Target)?;
        let count = |order| {
            let at_target = |place| present.get(place).map(|committed| committed.offset);
            wanted.iter().filter(|(place, wanted)| at_target(*place).cmp(&Some(wanted.offset)) == order).count()
        };
        let (partitions_behind, partitions_ahead) = (count(Ordering::Less), count(Ordering::Greater));
        let has_members = !["Empty", "Dead"].contains(&listing.state.as_str());
        Ok(Some(GroupStatus { group: listing.group, has_members, partitions_behind, partitions_ahead }))
    }
}
