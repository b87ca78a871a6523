//! Verifies stored batches as they are read, so that the broker finds damage before its clients do.

use floodmark_host::DiskResult;
use floodmark_wire::records::{BatchHeader, HEADER_BYTES};
use floodmark_wire::{Malformed, Offset};

use crate::epochs::LeaderEpochCache;
use crate::files::LazyFile;
use crate::scan::damaged_at;

/// A range is read through a buffer of this size, which stays in the processor's cache.
const WINDOW_BYTES: usize = 128 << 10;

/// Checks the checksums, offsets and leader epochs of consecutive batches.
///
/// Damage in the first batch is an error. Later damage only stops the check, so that the caller can serve the valid
/// batches before it.
pub(crate) struct BatchVerifier<'a> {
    file: &'a LazyFile,
    epochs: &'a LeaderEpochCache,
    start_position: u64,
    /// The size of the batches that have passed so far.
    pub verified_bytes: usize,
    /// The first batch must hold this offset, and each later one must begin with it.
    pub next_offset: Offset,
}

impl<'a> BatchVerifier<'a> {
    pub fn new(file: &'a LazyFile, epochs: &'a LeaderEpochCache, start_position: u64, from: Offset) -> Self {
        Self { file, epochs, start_position, verified_bytes: 0, next_offset: from }
    }

    /// Checks `batches`, which hold the whole range that is being read.
    pub fn check_memory(&mut self, batches: &[u8]) -> DiskResult<()> {
        let outcome = self.check_window(batches, batches.len());
        self.fail_if_nothing_verified(outcome.map(drop))
    }

    /// Checks `len` bytes of the file, which also brings them into the page cache.
    pub fn check_file(&mut self, len: usize) -> DiskResult<()> {
        let mut window = Vec::new();
        let mut needed = 0;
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

    /// Checks the complete batches in `window`, which is the next part of a range of `len` bytes. If the window ends
    /// inside a batch whose header it holds, returns that batch's size, which the next window must hold. Otherwise
    /// returns 0.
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
            self.verified_bytes += header.size;
            self.next_offset = header.end_offset();
            window = &window[header.size..];
        }
        Ok(0)
    }

    fn fail_if_nothing_verified(&self, outcome: Result<(), Malformed>) -> DiskResult<()> {
        match outcome {
            Err(problem) if self.verified_bytes == 0 => Err(damaged_at(self.file, self.start_position, problem)),
            _ => Ok(()),
        }
    }
}
