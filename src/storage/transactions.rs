//! What a log knows of transactions: which are open, which were aborted, and so how far it is stable.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::records::{BatchHeader, TransactionMarker, TransactionResult};
use floodmark_wire::{Offset, ProducerId};

use crate::aborts::AbortIndex;
use crate::producers::ProducerStates;
use crate::{AbortLookup, AbortedTxn, Log, ProducerState};

#[derive(Debug, Default)]
pub(crate) struct CompletedTransactions {
    pub aborts: AbortIndex,
    /// From the first record to the marker, of each transaction whose marker may not be committed. Oldest marker first.
    /// Those from before a snapshot are lost with a restart, which shows nothing wrong: a marker's verdict is final.
    unreplicated: VecDeque<Range<Offset>>,
    /// That snapshot's offset. Compaction cannot be undone, so it waits until the markers before this are committed.
    pub tracked_from: Offset,
}

impl CompletedTransactions {
    /// Takes note of a batch that is in the log, and has `producers` do so.
    pub fn track_batch(
        &mut self,
        producers: &mut ProducerStates,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
        now_ms: i64,
    ) {
        let Some((first, marker)) = producers.track_batch(header, marker, now_ms).zip(marker) else { return };
        self.unreplicated.push_back(first..header.base_offset);
        if marker.result == TransactionResult::Abort {
            let stable_end = producers.first_open_transaction_offset().unwrap_or(header.end_offset());
            self.aborts.push(AbortedTxn {
                producer_id: marker.producer.id,
                first_offset: first,
                marker_offset: header.base_offset,
                last_stable_offset: stable_end,
            });
        }
    }

    pub fn on_high_watermark_advanced(&mut self, high_watermark: Offset) {
        while self.unreplicated.pop_front_if(|oldest| oldest.end < high_watermark).is_some() {}
    }

    pub fn truncate_from(&mut self, offset: Offset, disk: &dyn Disk, directory: &Path) -> DiskResult<()> {
        self.aborts.truncate_from(offset, disk, directory)?;
        self.unreplicated.retain(|transaction| transaction.end < offset);
        self.tracked_from = offset;
        Ok(())
    }
}

impl Log {
    /// Every transaction that begins before this has a committed marker.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        let unsettled = self.transactions.unreplicated.iter().rev().take_while(|ended| ended.end >= high_watermark);
        let firsts = unsettled.map(|ended| ended.start).chain(self.producers.first_open_transaction_offset());
        firsts.min().map_or(high_watermark, |first| first.max(self.start_offset()).min(high_watermark))
    }

    /// No record before this is part of a transaction any more: it is deleted, or compaction has settled it.
    pub fn transactions_resolved_end(&self) -> Offset {
        self.first_offset().max(self.cleaner_checkpoint.cleaned.compacted_end)
    }

    /// What a reader of `offsets` must skip. It holds only for what was read since [`Self::settled_end`] last moved.
    pub fn find_aborted_transactions(&self, offsets: Range<Offset>) -> AbortLookup {
        // An earlier abort may have lost its marker, and a client would then skip all that its producer wrote later.
        let unsettled = offsets.start.max(self.transactions_resolved_end())..offsets.end;
        self.transactions.aborts.find_overlapping(unsettled, &self.resources.disk, &self.directory)
    }

    pub(crate) fn remove_obsolete_aborts(&mut self) {
        self.transactions.aborts.remove_before(self.transactions_resolved_end());
    }

    pub fn producer(&self, id: ProducerId) -> Option<&ProducerState> {
        self.producers.get(id)
    }

    pub fn producers(&self) -> impl ExactSizeIterator<Item = (ProducerId, &ProducerState)> {
        self.producers.iter()
    }
}
