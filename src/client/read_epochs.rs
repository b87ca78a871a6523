//! The leader epochs of what a consumer has read, by which it finds out that a log was truncated under it (KIP-320).

/// One for each partition.
#[derive(Debug)]
pub(crate) struct ReadEpochs {
    /// No record before the consumer's position has a later epoch. A fetch names it, and the leader checks it.
    pub last_epoch: i32,
    /// Each epoch that has been read, with the first offset that was read in it.
    epoch_starts: Vec<(i32, i64)>,
}

impl ReadEpochs {
    /// Before anything has been read, `last` is the epoch of a committed offset, or else the partition's own.
    pub fn new(last: i32) -> Self {
        Self { last_epoch: last, epoch_starts: Vec::new() }
    }

    pub fn record_read(&mut self, epoch: i32, first_offset: i64) {
        if self.epoch_starts.last().is_none_or(|&(known, _)| known != epoch) {
            self.epoch_starts.push((epoch, first_offset));
        }
        self.last_epoch = epoch;
    }

    /// The epoch to commit with `offset`.
    pub fn epoch_before(&self, offset: i64) -> i32 {
        self.epoch_starts.iter().rfind(|&&(_, start)| start < offset).map_or(self.last_epoch, |&(epoch, _)| epoch)
    }

    /// Takes the leader's word that its newest epoch up to [`Self::last`] is `epoch`, which ends at `end_offset`.
    /// Returns how far its log is the one that was read, which is `position` if nothing was lost.
    pub fn rewind(&mut self, position: i64, epoch: i32, end_offset: i64) -> i64 {
        let first_unknown = self.epoch_starts.iter().find(|&&(read, _)| read > epoch).map(|&(_, start)| start);
        let shared_end = position.min(end_offset).min(first_unknown.unwrap_or(i64::MAX));
        self.epoch_starts.retain(|&(_, start)| start < shared_end);
        self.last_epoch = epoch;
        shared_end
    }
}
