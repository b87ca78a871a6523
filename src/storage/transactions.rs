//! What a log knows of transactions: which are open, which were aborted, and so how far it is stable.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::records::{BatchHeader, Marker, Verdict};
use floodmark_wire::{Offset, ProducerId};

use crate::aborts::Aborts;
use crate::producers::Producers;
use crate::{Abort, AbortLookup, Log, Producer};

#[derive(Debug, Default)]
pub(crate) struct Outcomes {
    pub aborts: Aborts,
    /// From the first record to the marker, of each transaction whose marker may not be committed. Oldest marker first.
    /// Those from before a snapshot are lost with a restart, which shows nothing wrong: a marker's verdict is final.
    recent: VecDeque<Range<Offset>>,
    /// That snapshot's offset. Compaction cannot be undone, so it waits until the markers before this are committed.
    pub recent_from: Offset,
}

impl Outcomes {
    /// Takes note of a batch that is in the log, and has `producers` do so.
    pub fn observe(&mut self, producers: &mut Producers, header: &BatchHeader, marker: Option<Marker>, now_ms: i64) {
        let Some((first, marker)) = producers.observe(header, marker, now_ms).zip(marker) else { return };
        self.recent.push_back(first..header.base_offset);
        if marker.verdict == Verdict::Abort {
            let stable_end = producers.first_open().unwrap_or(header.end_offset());
            self.aborts.push(Abort { producer: marker.producer.id, first, marker: header.base_offset, stable_end });
        }
    }

    pub fn note_committed(&mut self, high_watermark: Offset) {
        while self.recent.pop_front_if(|oldest| oldest.end < high_watermark).is_some() {}
    }

    pub fn forget_from(&mut self, offset: Offset, disk: &dyn Disk, directory: &Path) -> DiskResult<()> {
        self.aborts.forget_from(offset, disk, directory)?;
        self.recent.retain(|transaction| transaction.end < offset);
        self.recent_from = offset;
        Ok(())
    }
}

impl Log {
    /// Every transaction that begins before this has a committed marker.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        let unsettled = self.outcomes.recent.iter().rev().take_while(|ended| ended.end >= high_watermark);
        let firsts = unsettled.map(|ended| ended.start).chain(self.producers.first_open());
        firsts.min().map_or(high_watermark, |first| first.max(self.start_offset()).min(high_watermark))
    }

    /// No record before this is part of a transaction any more: it is deleted, or compaction has settled it.
    pub fn settled_end(&self) -> Offset {
        self.first_offset().max(self.marks.cleaned.compacted_end)
    }

    /// What a reader of `offsets` must skip. It holds only for what was read since [`Self::settled_end`] last moved.
    pub fn aborts_among(&self, offsets: Range<Offset>) -> AbortLookup {
        // An earlier abort may have lost its marker, and a client would then skip all that its producer wrote later.
        let unsettled = offsets.start.max(self.settled_end())..offsets.end;
        self.outcomes.aborts.overlapping(unsettled, &self.resources.disk, &self.directory)
    }

    pub(crate) fn forget_settled_aborts(&mut self) {
        self.outcomes.aborts.forget_before(self.settled_end());
    }

    pub fn producer(&self, id: ProducerId) -> Option<&Producer> {
        self.producers.get(id)
    }

    pub fn producers(&self) -> impl ExactSizeIterator<Item = (ProducerId, &Producer)> {
        self.producers.iter()
    }
}
