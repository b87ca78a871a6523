//! Building one batch of dead letters, in the format of KIP-1191.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use floodmark_coordinator::DeadLetterCause;
use floodmark_wire::records::{BatchBuilder, Codec, Record};
use floodmark_wire::{Malformed, Offset};

use crate::batches::LogBatch;

/// More than the encoding of a record adds to its fields, or that of a header to its name and value.
const FIELD_OVERHEAD_BYTES: usize = 32;

/// A record that is given up.
#[derive(Clone, Copy)]
pub struct DeadLetter {
    pub offset: Offset,
    pub delivery_count: i16,
    pub cause: DeadLetterCause,
}

/// Where dead letters come from.
pub struct Origin {
    pub group: Arc<str>,
    pub topic: Arc<str>,
    pub partition: i32,
}

pub struct DeadLetterBatch {
    origin: Origin,
    now_ms: i64,
    max_bytes: usize,
    /// The letters that are still to be added, in order. It is emptied when the batch is full.
    remaining: VecDeque<DeadLetter>,
    added: Vec<Offset>,
    builder: BatchBuilder,
}

impl DeadLetterBatch {
    /// The batch takes as many of `letters` as fit in `max_bytes`, and at least one.
    pub fn new(origin: Origin, letters: VecDeque<DeadLetter>, max_bytes: usize, now_ms: i64) -> Self {
        Self { origin, now_ms, max_bytes, remaining: letters, added: Vec::new(), builder: BatchBuilder::default() }
    }

    /// The offset of the next letter to add. `None` if the batch is complete.
    pub fn next_offset(&self) -> Option<Offset> {
        self.remaining.front().map(|letter| letter.offset)
    }

    /// Adds the letters before `end`, without their records.
    pub fn add_without_records(&mut self, end: Offset) {
        while self.next_offset().is_some_and(|offset| offset < end) {
            self.add_next(None);
        }
    }

    /// Adds the letters up to the end of `batches`, each with its record unless compaction has removed that.
    pub fn add_with_records(&mut self, batches: &[Arc<LogBatch>]) -> Result<(), Malformed> {
        for batch in batches {
            if self.next_offset().is_none_or(|offset| offset >= batch.header.end_offset()) {
                continue;
            }
            for record in batch.records()?.iter() {
                let record = record?;
                self.add_without_records(record.offset);
                if self.next_offset() == Some(record.offset) {
                    self.add_next(Some(&record));
                }
            }
            self.add_without_records(batch.header.end_offset());
        }
        Ok(())
    }

    /// Returns the encoded batch, and the offsets of the letters in it.
    pub fn finish(mut self) -> (Bytes, Vec<Offset>) {
        // A record may have fitted into its own topic only because it was compressed.
        let codec = if self.builder.size() > self.max_bytes { Codec::Zstd } else { Codec::None };
        (self.builder.finish(codec, None).to_bytes(), self.added)
    }

    fn add_next(&mut self, record: Option<&Record<'_>>) {
        let Some(letter) = self.remaining.pop_front() else { return };
        let message = match letter.cause {
            DeadLetterCause::Rejected => "Offset rejected by client.",
            DeadLetterCause::Exhausted => "Offset delivery count exceeded the threshold.",
        };
        let explanation = [
            ("__dlq.errors.topic", self.origin.topic.to_string()),
            ("__dlq.errors.partition", self.origin.partition.to_string()),
            ("__dlq.errors.offset", letter.offset.to_string()),
            ("__dlq.errors.group", self.origin.group.to_string()),
            ("__dlq.errors.delivery.count", letter.delivery_count.to_string()),
            ("__dlq.errors.message", message.to_owned()),
        ];
        // The explanation comes last, since a reader takes the last header of a name, and a producer may use any name.
        let mut headers = Vec::from_iter(record.into_iter().flat_map(Record::headers));
        headers.extend(explanation.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))));
        let key = record.and_then(|record| record.key);
        let value = record.and_then(|record| record.value);

        let fields = headers.iter().flat_map(|&(name, value)| [Some(name), value]).chain([key, value]);
        let size: usize = fields.map(|field| field.map_or(0, <[u8]>::len) + FIELD_OVERHEAD_BYTES).sum();
        if self.builder.count() > 0 && self.builder.size() + size > self.max_bytes {
            self.remaining.clear();
        } else {
            self.builder.push_with_headers(self.now_ms, key, value, &headers);
            self.added.push(letter.offset);
        }
    }
}
