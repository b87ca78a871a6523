//! Checking stored batches on their way out, so that damage is found by the broker and not by its clients.

use floodmark_host::DiskResult;
use floodmark_wire::records::{BatchHeader, HEADER_BYTES};
use floodmark_wire::{Malformed, Offset};

use crate::epochs::LeaderEpochCache;
use crate::files::LazyFile;
use crate::scan::damaged_at;

/// A range is read through a buffer of this size, which stays in the processor's cache.
const WINDOW_BYTES: usize = 128 << 10;

/// Follows a run of batches. It stops quietly at damage, unless that is in the very first.
pub(crate) struct BatchVerifier<'a> {
    file: &'a LazyFile,
    epochs: &'a LeaderEpochCache,
    start_position: u64,
    /// What has passed so far.
    pub verified_bytes: usize,
    /// The first batch must hold this offset, and each later one must begin with it.
    pub next_offset: Offset,
}

impl<'a> BatchVerifier<'a> {
    pub fn new(file: &'a LazyFile, epochs: &'a LeaderEpochCache, start: u64, from: Offset) -> Self {
        Self { file, epochs, start_position: start, verified_bytes: 0, next_offset: from }
    }

    /// Checks `batches`, which are all that is to be read.
    pub fn check_memory(&mut self, batches: &[u8]) -> DiskResult<()> {
        let outcome = self.check_window(batches, batches.len());
        self.fail_if_nothing_verified(outcome.map(drop))
    }

    /// Checks `len` bytes of the file, which also brings them into the page cache.
    pub fn check_file(&mut self, len: usize) -> DiskResult<()> {
        let (mut window, mut needed) = (Vec::new(), 0);
        while self.verified_bytes < len {
            window.resize(WINDOW_BYTES.max(needed).min(len - self.verified_bytes), 0);
            self.file.read_into(&mut window, self.start_position + self.verified_bytes as u64)?;
            match self.check_window(&window, len) {
                Ok(size_of_next) => needed = size_of_next,
                Err(problem) => return self.fail_if_nothing_verified(Err(problem)),
            }
        }
        Ok(())
    }

    /// Checks the whole batches in `window`, of `len` bytes in all. Returns what the next window must hold.
    fn check_window(&mut self, mut window: &[u8], len: usize) -> Result<usize, Malformed> {
        while !window.is_empty() {
            let has_more = self.verified_bytes + window.len() < len;
            if has_more && window.len() < HEADER_BYTES {
                break;
            }
            let header = BatchHeader::parse(window)?;
            if has_more && header.size > window.len() {
                return Ok(header.size);
            }
            header.verify(window)?;
            // The checksum covers neither the offset nor the epoch.
            let is_in_place = (header.base_offset..header.end_offset()).contains(&self.next_offset)
                && (self.verified_bytes == 0 || header.base_offset == self.next_offset);
            if !is_in_place || self.epochs.epoch_at(header.base_offset) != Some(header.leader_epoch) {
                let BatchHeader { base_offset, leader_epoch, .. } = header;
                return Err(Malformed::new(format!("a batch claims offset {base_offset} in epoch {leader_epoch}")));
            }
            (self.verified_bytes, self.next_offset, window) =
                (self.verified_bytes + header.size, header.end_offset(), &window[header.size..]);
        }
        Ok(0)
    }

    fn fail_if_nothing_verified(&self, outcome: Result<(), Malformed>) -> DiskResult<()> {
        outcome.or_else(|problem| {
            if self.verified_bytes > 0 { Ok(()) } else { Err(damaged_at(self.file, self.start_position, problem)) }
        })
    }
}
