//! A log's view of transactions: its last stable offset, and the aborted transactions that consumers must skip. Open
//! transactions are tracked in [`crate::producers`].

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::Offset;
use floodmark_wire::records::{BatchHeader, TransactionMarker, TransactionResult};

use crate::AbortedTxn;
use crate::aborts::AbortIndex;
use crate::producers::ProducerStates;

/// The transactions whose markers are in the log.
#[derive(Debug, Default)]
pub(crate) struct CompletedTransactions {
    pub aborts: AbortIndex,
    /// The range from the first record to the marker, for each transaction whose marker may be above the high
    /// watermark. They hold back the last stable offset. The oldest marker comes first.
    ///
    /// A restart loses the entries from before the producer snapshot that it loads. Consumers see nothing wrong as a
    /// result, because a transaction's result is final once its marker is written.
    unreplicated: VecDeque<Range<Offset>>,
    /// `unreplicated` may lack markers before this offset, which is that of the snapshot that the state was rebuilt
    /// from. Compaction cannot be undone, so it waits until the high watermark has reached this offset.
    pub tracked_from: Offset,
}

impl CompletedTransactions {
    /// Updates `producers` with a batch that is in the log. If the batch ends a transaction, records that transaction.
    pub fn track_batch(
        &mut self,
        producers: &mut ProducerStates,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
        now_ms: i64,
    ) {
        let completed_from = producers.track_batch(header, marker, now_ms);
        let Some((first_offset, marker)) = completed_from.zip(marker) else { return };
        self.unreplicated.push_back(first_offset..header.base_offset);
        if marker.result == TransactionResult::Abort {
            let last_stable_offset = producers.first_open_transaction_offset().unwrap_or(header.end_offset());
            self.aborts.push(AbortedTxn {
                producer_id: marker.producer.id,
                first_offset,
                marker_offset: header.base_offset,
                last_stable_offset,
            });
        }
    }

    /// Where the oldest transaction begins whose marker is not below `high_watermark`.
    pub fn first_unreplicated_offset(&self, high_watermark: Offset) -> Option<Offset> {
        let unreplicated = self.unreplicated.iter().rev().take_while(|transaction| transaction.end >= high_watermark);
        unreplicated.map(|transaction| transaction.start).min()
    }

    pub fn on_high_watermark_advanced(&mut self, high_watermark: Offset) {
        while self.unreplicated.pop_front_if(|oldest| oldest.end < high_watermark).is_some() {}
    }

    /// Forgets the transactions whose markers are at or after `offset`.
    pub fn truncate_from(&mut self, offset: Offset, disk: &dyn Disk, directory: &Path) -> DiskResult<()> {
        self.aborts.truncate_from(offset, disk, directory)?;
        self.unreplicated.retain(|transaction| transaction.end < offset);
        self.tracked_from = offset;
        Ok(())
    }
}
