//! Copying the offsets of consumer groups.
//!
//! They name no leader epoch at the target. The source's mean nothing there, and would make a consumer wait or rewind.

use std::cell::RefCell;
use std::collections::BTreeMap;

use floodmark_client::{Committed, GroupListing, Place};
use floodmark_wire::ErrorCode;
use futures_util::{StreamExt, stream};

use crate::Trouble::{Source, Target};
use crate::{CONCURRENCY, Mirror, Result};

pub type Commits = BTreeMap<Place, Committed>;

/// The source's offsets as this process has last dealt with them, by group.
#[derive(Default)]
pub struct Copied(RefCell<BTreeMap<String, Commits>>);

impl Mirror {
    pub(crate) async fn chosen_groups(&self) -> Result<Vec<GroupListing>> {
        let mut all = self.source.list_groups().await.map_err(Source)?;
        all.retain(|each| self.groups.matches(&each.group) && !each.protocol.eq_ignore_ascii_case("share"));
        Ok(all)
    }

    /// The group's offsets at the source in the partitions of `ends`, none of them past its end.
    pub(crate) async fn offsets_within(&self, group: &str, ends: &BTreeMap<Place, i64>) -> Result<Commits> {
        let within = |(place, committed): (Place, Committed)| {
            let offset = committed.offset.min(*ends.get(&place)?);
            Some((place, Committed { offset, ..committed }))
        };
        Ok(self.source.commits(group).await.map_err(Source)?.into_iter().filter_map(within).collect())
    }

    /// One group's trouble does not keep the others from their turn.
    pub(crate) async fn copy_offsets(&self, ends: &BTreeMap<Place, i64>, copied: &Copied) -> Result<()> {
        let groups = self.chosen_groups().await?;
        copied.0.borrow_mut().retain(|name, _| groups.binary_search_by(|each| each.group.cmp(name)).is_ok());
        let outcomes = stream::iter(&groups).map(|each| self.copy_group(&each.group, ends, copied));
        outcomes.buffer_unordered(CONCURRENCY).fold(Ok(()), async |first, next| first.and(next)).await
    }

    async fn copy_group(&self, group: &str, ends: &BTreeMap<Place, i64>, copied: &Copied) -> Result<()> {
        let wanted = self.offsets_within(group, ends).await?;
        let before = copied.0.borrow().get(group).cloned().unwrap_or_default();
        if wanted.is_empty() {
            return Ok(());
        }
        let present = self.target.commits(group).await.map_err(Target)?;
        let is_due = |(place, wanted): &(Place, Committed)| may_replace(wanted, present.get(place), before.get(place));
        let due = Commits::from_iter(wanted.clone().into_iter().filter(is_due));
        if !due.is_empty() {
            match self.target.commit(group, &due).await {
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
fn may_replace(wanted: &Committed, present: Option<&Committed>, before: Option<&Committed>) -> bool {
    present.is_none_or(|present| before != Some(wanted) && (wanted.offset > present.offset || before == Some(present)))
}
