//! Copying the offsets of consumer groups.
//!
//! They name no leader epoch at the target. The source's mean nothing there, and would make a consumer wait or rewind.

use std::cell::RefCell;
use std::collections::BTreeMap;

use floodmark_client::{GroupListing, OffsetAndMetadata, TopicPartition};
use floodmark_wire::ErrorCode;
use futures_util::{StreamExt, stream};

use crate::MirrorError::{Source, Target};
use crate::{MAX_CONCURRENT_LOOKUPS, Mirror, Result};

pub type GroupOffsets = BTreeMap<TopicPartition, OffsetAndMetadata>;

/// The source's offsets as this process has last dealt with them, by group.
#[derive(Default)]
pub struct CopiedGroupOffsets(RefCell<BTreeMap<String, GroupOffsets>>);

impl Mirror {
    pub(crate) async fn list_selected_groups(&self) -> Result<Vec<GroupListing>> {
        let mut all = self.source.list_groups().await.map_err(Source)?;
        all.retain(|each| self.groups.matches(&each.group) && !each.protocol.eq_ignore_ascii_case("share"));
        Ok(all)
    }

    /// The group's offsets at the source in the partitions of `ends`, none of them past its end.
    pub(crate) async fn fetch_clamped_source_offsets(
        &self,
        group: &str,
        ends: &BTreeMap<TopicPartition, i64>,
    ) -> Result<GroupOffsets> {
        let within = |(place, committed): (TopicPartition, OffsetAndMetadata)| {
            let offset = committed.offset.min(*ends.get(&place)?);
            Some((place, OffsetAndMetadata { offset, ..committed }))
        };
        Ok(self.source.fetch_group_offsets_once(group).await.map_err(Source)?.into_iter().filter_map(within).collect())
    }

    /// One group's trouble does not keep the others from their turn.
    pub(crate) async fn copy_all_group_offsets(
        &self,
        ends: &BTreeMap<TopicPartition, i64>,
        copied: &CopiedGroupOffsets,
    ) -> Result<()> {
        let groups = self.list_selected_groups().await?;
        copied.0.borrow_mut().retain(|name, _| groups.binary_search_by(|each| each.group.cmp(name)).is_ok());
        let outcomes = stream::iter(&groups).map(|each| self.copy_group_offsets(&each.group, ends, copied));
        outcomes.buffer_unordered(MAX_CONCURRENT_LOOKUPS).fold(Ok(()), async |first, next| first.and(next)).await
    }

    async fn copy_group_offsets(
        &self,
        group: &str,
        ends: &BTreeMap<TopicPartition, i64>,
        copied: &CopiedGroupOffsets,
    ) -> Result<()> {
        let wanted = self.fetch_clamped_source_offsets(group, ends).await?;
        let before = copied.0.borrow().get(group).cloned().unwrap_or_default();
        if wanted.is_empty() {
            return Ok(());
        }
        let present = self.target.fetch_group_offsets_once(group).await.map_err(Target)?;
        let is_due = |(place, wanted): &(TopicPartition, OffsetAndMetadata)| {
            should_copy_offset(wanted, present.get(place), before.get(place))
        };
        let due = GroupOffsets::from_iter(wanted.clone().into_iter().filter(is_due));
        if !due.is_empty() {
            match self.target.commit_group_offsets_once(group, &due).await {
                // The group has members at the target, and its offsets are theirs.
                Err(error) if error.code() == Some(ErrorCode::UnknownMemberId) => {}
                outcome => outcome.map_err(Target)?,
            }
        }
        copied.0.borrow_mut().insert(group.to_owned(), wanted);
        Ok(())
    }
}

/// A group that has moved to the target goes on, or is reset, there. So only a change at the source is copied, and it takes
/// an offset back only if that is the one copied `before`.
fn should_copy_offset(
    wanted: &OffsetAndMetadata,
    present: Option<&OffsetAndMetadata>,
    before: Option<&OffsetAndMetadata>,
) -> bool {
    present.is_none_or(|present| before != Some(wanted) && (wanted.offset > present.offset || before == Some(present)))
}
