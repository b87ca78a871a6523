//! Copying the committed offsets of consumer groups.
//!
//! Offsets are committed at the target without a leader epoch. The source's epochs mean nothing there, and would make a
//! consumer wait or rewind.

use std::cell::RefCell;
use std::collections::BTreeMap;

use floodmark_client::{GroupListing, OffsetAndMetadata, TopicPartition};
use floodmark_wire::ErrorCode;
use futures_util::{StreamExt, stream};

use crate::MirrorError::{Source, Target};
use crate::{MAX_CONCURRENT_LOOKUPS, Mirror, Result};

/// One group's committed offsets.
pub type GroupOffsets = BTreeMap<TopicPartition, OffsetAndMetadata>;

/// Each group's offsets at the source, as of the last time that this process copied them.
#[derive(Default)]
pub struct CopiedGroupOffsets(RefCell<BTreeMap<String, GroupOffsets>>);

impl Mirror {
    /// Lists the source's groups that match the pattern, sorted by name. Share groups are left out.
    pub(crate) async fn list_selected_groups(&self) -> Result<Vec<GroupListing>> {
        let mut listings = self.source.list_groups().await.map_err(Source)?;
        listings
            .retain(|listing| self.groups.matches(&listing.group) && !listing.protocol.eq_ignore_ascii_case("share"));
        Ok(listings)
    }

    /// Fetches a group's offsets at the source for the partitions in `ends`. Each offset is limited to its partition's
    /// end, so that it is never out of range at the target.
    pub(crate) async fn fetch_clamped_source_offsets(
        &self,
        group: &str,
        ends: &BTreeMap<TopicPartition, i64>,
    ) -> Result<GroupOffsets> {
        let clamp = |(topic_partition, committed): (TopicPartition, OffsetAndMetadata)| {
            let offset = committed.offset.min(*ends.get(&topic_partition)?);
            Some((topic_partition, OffsetAndMetadata { offset, ..committed }))
        };
        let offsets = self.source.fetch_group_offsets_once(group).await.map_err(Source)?;
        Ok(offsets.into_iter().filter_map(clamp).collect())
    }

    /// Copies the offsets of all selected groups. If a group fails, the others are still copied, and the first error is
    /// returned.
    pub(crate) async fn copy_all_group_offsets(
        &self,
        ends: &BTreeMap<TopicPartition, i64>,
        copied: &CopiedGroupOffsets,
    ) -> Result<()> {
        let groups = self.list_selected_groups().await?;
        // Forget the groups that no longer exist.
        copied.0.borrow_mut().retain(|name, _| groups.binary_search_by(|listing| listing.group.cmp(name)).is_ok());
        let outcomes = stream::iter(&groups).map(|listing| self.copy_group_offsets(&listing.group, ends, copied));
        let outcomes: Vec<_> = outcomes.buffer_unordered(MAX_CONCURRENT_LOOKUPS).collect().await;
        outcomes.into_iter().collect()
    }

    async fn copy_group_offsets(
        &self,
        group: &str,
        ends: &BTreeMap<TopicPartition, i64>,
        copied: &CopiedGroupOffsets,
    ) -> Result<()> {
        let at_source = self.fetch_clamped_source_offsets(group, ends).await?;
        let last_copied = copied.0.borrow().get(group).cloned().unwrap_or_default();
        if at_source.is_empty() {
            return Ok(());
        }
        let at_target = self.target.fetch_group_offsets_once(group).await.map_err(Target)?;
        let should_copy = |(topic_partition, at_source): &(TopicPartition, OffsetAndMetadata)| {
            should_copy_offset(at_source, at_target.get(topic_partition), last_copied.get(topic_partition))
        };
        let to_commit = GroupOffsets::from_iter(at_source.clone().into_iter().filter(should_copy));
        if !to_commit.is_empty() {
            match self.target.commit_group_offsets_once(group, &to_commit).await {
                // The group has members at the target, and only they may commit its offsets.
                Err(error) if error.code() == Some(ErrorCode::UnknownMemberId) => {}
                outcome => outcome.map_err(Target)?,
            }
        }
        copied.0.borrow_mut().insert(group.to_owned(), at_source);
        Ok(())
    }
}

/// Whether to commit the source's offset at the target.
///
/// A group that has moved to the target advances or is reset there, and the mirror must not undo that. So an offset is
/// copied only if it has changed at the source. It may move the target's offset backwards only if that is still the one
/// that was last copied.
fn should_copy_offset(
    at_source: &OffsetAndMetadata,
    at_target: Option<&OffsetAndMetadata>,
    last_copied: Option<&OffsetAndMetadata>,
) -> bool {
    let Some(at_target) = at_target else { return true };
    let has_changed_at_source = last_copied != Some(at_source);
    let is_unchanged_at_target = last_copied == Some(at_target);
    has_changed_at_source && (at_source.offset > at_target.offset || is_unchanged_at_target)
}
