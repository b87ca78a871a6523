//! The leader epoch cache: the offset at which each leader epoch begins in a log (KIP-101).
//!
//! Only epochs that have a batch are listed, so the cache depends on nothing but the log: a leader change writes
//! nothing, and a lost file can be rebuilt from batch headers. The one exception is the epoch of the last record that
//! retention has deleted, which stays so that even an empty log can be compared with another.
//!
//! A leader's current epoch may have no batch yet, so the leader adds it when it responds to a query about epochs.

use std::sync::Arc;

use floodmark_wire::{EpochEnd, LeaderEpoch, Offset};

use crate::{checkpoint, checksummed};

pub(crate) const FILE_NAME: &str = "leader-epoch-checkpoint";

/// The start offsets of a log's leader epochs. A clone is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LeaderEpochCache {
    /// Each epoch with its start offset, oldest first. The list is shared with the reads that are in progress.
    starts: Arc<Vec<(LeaderEpoch, Offset)>>,
    /// Whether `leader-epoch-checkpoint` needs to be rewritten.
    pub is_dirty: bool,
}

impl LeaderEpochCache {
    pub fn last(&self) -> Option<LeaderEpoch> {
        self.starts.last().map(|&(epoch, _)| epoch)
    }

    pub fn starts(&self) -> &[(LeaderEpoch, Offset)] {
        &self.starts
    }

    /// Starts a new epoch at `base_offset` if `epoch` is higher than the last.
    pub fn track_batch(&mut self, epoch: LeaderEpoch, base_offset: Offset) {
        if self.last() < Some(epoch) {
            Arc::make_mut(&mut self.starts).push((epoch, base_offset));
            self.is_dirty = true;
        }
    }

    /// Removes the epochs that begin at or after `end_offset`.
    pub fn truncate(&mut self, end_offset: Offset) {
        let retained_count = self.starts.partition_point(|&(_, start)| start < end_offset);
        self.is_dirty |= retained_count < self.starts.len();
        Arc::make_mut(&mut self.starts).truncate(retained_count);
    }

    /// Keeps the epoch that holds `offset`, and all after it.
    pub fn remove_before(&mut self, offset: Offset) {
        let removed_count = self.starts.partition_point(|&(_, start)| start <= offset).saturating_sub(1);
        self.is_dirty |= removed_count > 0;
        Arc::make_mut(&mut self.starts).drain(..removed_count);
    }

    /// The largest epoch not above `epoch`, and where it ends.
    pub fn end_of(&self, epoch: Option<LeaderEpoch>, log_end: Offset) -> EpochEnd {
        let (earlier, later) = self.starts.split_at(self.starts.partition_point(|&(known, _)| Some(known) <= epoch));
        EpochEnd {
            epoch: earlier.last().map(|&(epoch, _)| epoch),
            end_offset: later.first().map_or(log_end, |&(_, start)| start),
        }
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.starts[..self.starts.partition_point(|&(_, start)| start <= offset)].last().map(|&(epoch, _)| epoch)
    }

    pub fn render(&self) -> Vec<u8> {
        let lines = checkpoint::render(self.starts.iter().map(|(epoch, start)| format!("{epoch} {start}")));
        checksummed::append_checksum(lines.as_bytes())
    }

    /// Parses `leader-epoch-checkpoint`. `content` is the file without its checksum line, which format 1 lacks.
    pub fn parse(content: &[u8]) -> Option<Self> {
        let entry = |[epoch, start]: [&str; 2]| Some((LeaderEpoch(epoch.parse().ok()?), Offset(start.parse().ok()?)));
        let starts = checkpoint::parse(content, entry)?;
        starts
            .is_sorted_by(|previous, next| previous.0 < next.0 && previous.1 < next.1)
            .then_some(Self { starts: starts.into(), is_dirty: false })
    }
}
