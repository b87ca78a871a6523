//! The leader epochs of the records that a consumer has read. The consumer uses them to detect that a log was truncated
//! below its position (KIP-320).

/// The leader epochs that a consumer has read in one partition.
#[derive(Debug)]
pub(crate) struct ReadEpochs {
    /// No record before the consumer's position has a later epoch than this. Each fetch sends it as
    /// `last_fetched_epoch`, for the leader to check.
    pub last_epoch: i32,
    /// Each epoch that has been read, with the first offset that was read in it.
    epoch_starts: Vec<(i32, i64)>,
}

impl ReadEpochs {
    /// `last_epoch` is the epoch stored with the committed offset, or else the partition's current leader epoch.
    pub fn new(last_epoch: i32) -> Self {
        Self { last_epoch, epoch_starts: Vec::new() }
    }

    /// Records that a batch of `epoch` was read, starting at `first_offset`.
    pub fn record_read(&mut self, epoch: i32, first_offset: i64) {
        if self.epoch_starts.last().is_none_or(|&(previous, _)| previous != epoch) {
            self.epoch_starts.push((epoch, first_offset));
        }
        self.last_epoch = epoch;
    }

    /// Returns the leader epoch to commit with `offset`: the epoch of the record before it.
    pub fn epoch_before(&self, offset: i64) -> i32 {
        self.epoch_starts.iter().rfind(|&&(_, start)| start < offset).map_or(self.last_epoch, |&(epoch, _)| epoch)
    }

    /// Handles a diverging epoch from the leader: the newest epoch in its log that is at most [`Self::last_epoch`] is
    /// `epoch`, and that ends at `end_offset`.
    ///
    /// Returns the offset up to which the leader's log matches what was read. This is `position` if nothing was lost.
    pub fn rewind(&mut self, position: i64, epoch: i32, end_offset: i64) -> i64 {
        let first_lost_offset =
            self.epoch_starts.iter().find(|&&(read_epoch, _)| read_epoch > epoch).map(|&(_, start)| start);
        let common_end = position.min(end_offset).min(first_lost_offset.unwrap_or(i64::MAX));
        self.epoch_starts.retain(|&(_, start)| start < common_end);
        self.last_epoch = epoch;
        common_end
    }
}
