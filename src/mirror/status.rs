//! How far the copies have come, as the two clusters tell it. No mirror need be running.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use floodmark_client::{ClientError, Edge, GroupListing, Place};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::Trouble::{Conflict, Source, Target};
use crate::seam::Seam;
use crate::staleness::MISSED_TOMBSTONES;
use crate::topics::{Side, Standing, Twins};
use crate::{CONCURRENCY, Mirror, Result};

#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub topics: Vec<TopicStatus>,
    /// Those with an offset in a topic that is being mirrored.
    pub groups: Vec<GroupStatus>,
    /// Where the source of each mirrored partition ends.
    #[serde(skip)]
    pub(crate) ends: BTreeMap<Place, i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TopicStatus {
    pub topic: String,
    pub state: State,
    /// The offsets that are still to be copied, those of open transactions included.
    pub lag: i64,
    /// Why it is stopped or pending, or why a mirrored copy may differ from its source.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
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
        matches!(self.state, State::Mirrored | State::Promoted) && self.lag == 0
    }
}

impl GroupStatus {
    /// Whether its consumers would go on at the target exactly where they have stopped.
    pub fn may_move(&self) -> bool {
        !self.has_members && self.partitions_behind == 0 && self.partitions_ahead == 0
    }
}

impl Mirror {
    pub async fn status(&self) -> Result<Status> {
        self.retry(async || {
            let (mut topics, mut ends) = (Vec::new(), BTreeMap::new());
            for (topic, standing) in self.survey().await? {
                let (state, lag, reason) = match self.judge(standing, &mut ends).await {
                    Err(Conflict(reason)) => (State::Stopped, 0, Some(reason)),
                    judged => judged.map(|(state, lag, reason)| (state, lag, reason.map(str::to_owned)))?,
                };
                topics.push(TopicStatus { topic, state, lag, reason });
            }
            let groups = stream::iter(self.chosen_groups().await?).map(|listing| self.judge_group(listing, &ends));
            let groups: Vec<_> = groups.buffered(CONCURRENCY).try_collect().await?;
            Ok(Status { topics, groups: groups.into_iter().flatten().collect(), ends })
        })
        .await
    }

    /// Rides out elections on either side.
    pub(crate) async fn retry<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let mut backoff = self.target.backoff();
        loop {
            match attempt().await {
                Err(Source(error)) => backoff.after(error).await.map_err(Source)?,
                Err(Target(error)) => backoff.after(error).await.map_err(Target)?,
                done => return done,
            }
        }
    }

    async fn judge(
        &self,
        standing: Standing,
        ends: &mut BTreeMap<Place, i64>,
    ) -> Result<(State, i64, Option<&'static str>)> {
        let not_begun = async |source| {
            let lag = self.span_of(source).await.map_err(Source)?;
            Ok((State::Pending, lag, Some("no mirror has begun on it")))
        };
        let twins = match standing {
            Standing::Promoted => return Ok((State::Promoted, 0, None)),
            Standing::Stopped(reason) => return Err(Conflict(reason)),
            Standing::Missing(source) => return not_begun(source).await,
            Standing::Unclaimed(Twins { source, target }) => {
                self.require_empty(&target).await?;
                return not_begun(source).await;
            }
            Standing::Mirrored(twins) => twins,
        };
        let examine = async |index| Ok((index, self.examine(&twins.pair(index)?).await?));
        let seams: Vec<(i32, Seam)> =
            stream::iter(twins.indexes()).map(examine).buffered(CONCURRENCY).try_collect().await?;
        let Twins { source, target } = &twins;
        ends.extend(seams.iter().map(|(index, seam)| (Place::new(&source.info.name, *index), seam.source_end)));
        let lacks_deletion = |(_, seam): &(_, Seam)| seam.start < seam.source_start && !source.settings.is_compacted();
        let reason = if seams.len() < source.info.partitions.len() {
            Some("it has yet to get the source's new partitions")
        } else if !source.settings.changes_for(&target.settings).is_empty() {
            Some("it has yet to get the source's settings")
        } else {
            seams.iter().any(lacks_deletion).then_some("it has yet to delete what the source has deleted")
        };
        let state = if reason.is_some() { State::Pending } else { State::Mirrored };
        let reason = reason.or(target.settings.has_missed_tombstones().then_some(MISSED_TOMBSTONES));
        Ok((state, seams.iter().map(|(_, seam)| seam.lag()).sum(), reason))
    }

    /// How many offsets the source has of a topic.
    async fn span_of(&self, Side { info, .. }: Side) -> std::result::Result<i64, ClientError> {
        let mut span = 0;
        for &index in info.partitions.keys() {
            let led = info.led(index)?;
            let start = self.source.edge(&led, Edge::Start).await?;
            span += self.source.edge(&led, Edge::HighWatermark).await? - start;
        }
        Ok(span)
    }

    async fn judge_group(&self, listing: GroupListing, ends: &BTreeMap<Place, i64>) -> Result<Option<GroupStatus>> {
        // It may have read on since the ends were looked up, so its offsets are not cut down to them.
        let mut wanted = self.source.commits(&listing.group).await.map_err(Source)?;
        wanted.retain(|place, _| ends.contains_key(place));
        if wanted.is_empty() {
            return Ok(None);
        }
        let present = self.target.commits(&listing.group).await.map_err(Target)?;
        let count = |order| {
            let at_target = |place| present.get(place).map(|committed| committed.offset);
            wanted.iter().filter(|(place, wanted)| at_target(*place).cmp(&Some(wanted.offset)) == order).count()
        };
        let (partitions_behind, partitions_ahead) = (count(Ordering::Less), count(Ordering::Greater));
        let has_members = !["Empty", "Dead"].contains(&listing.state.as_str());
        Ok(Some(GroupStatus { group: listing.group, has_members, partitions_behind, partitions_ahead }))
    }
}
