//! Detects that the kernel has failed to write records back from the page cache to the disk.
//!
//! Linux reports such a failure at the next fsync only if it still has the file's inode in memory, and it may drop the
//! inode once the file is closed. So a file with unflushed records is held open. When file descriptors run short, the
//! records are read back after the fsync instead: if the inode was dropped, so were its cached pages, and the read
//! shows what the disk really holds.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crc_fast::{CrcAlgorithm, Digest};
use floodmark_host::File;

const READ_BACK_BYTES: u64 = 256 << 10;

/// How the records that were appended to a file since its last flush began are guarded against a silent loss.
pub(crate) enum UnflushedRecords {
    /// The file stays open, so its fsync reports any failure.
    HeldOpen { _file: Arc<dyn File>, _permit: DescriptorPermit },
    /// No descriptor was available, so the records are read back after the fsync.
    ToReadBack(Box<WrittenRange>),
}

/// A range of a file, and the checksum of what was written there.
#[derive(Clone)]
pub(crate) struct WrittenRange {
    positions: Range<u64>,
    checksum: Digest,
}

/// How many more files may be held open for their unflushed records.
pub(crate) struct DescriptorBudget(Arc<AtomicUsize>);

/// The right to hold one file open. Dropping it returns the descriptor to the budget.
pub(crate) struct DescriptorPermit(Arc<AtomicUsize>);

impl DescriptorBudget {
    pub fn new(descriptors: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(descriptors)))
    }

    fn try_acquire(&self) -> Option<DescriptorPermit> {
        self.0.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).ok()?;
        Some(DescriptorPermit(self.0.clone()))
    }
}

impl Drop for DescriptorPermit {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl UnflushedRecords {
    /// Starts to guard `file`. Call this before the first append since a flush, which will be at `position`.
    pub fn begin(budget: &DescriptorBudget, file: &Arc<dyn File>, position: u64) -> Self {
        match budget.try_acquire() {
            Some(permit) => Self::HeldOpen { _file: file.clone(), _permit: permit },
            None => {
                let checksum = Digest::new(CrcAlgorithm::Crc32Iscsi);
                Self::ToReadBack(Box::new(WrittenRange { positions: position..position, checksum }))
            }
        }
    }

    /// Writes at `position`, which is where the last append ended.
    pub fn append(&mut self, file: &dyn File, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        let Self::ToReadBack(written) = self else { return file.write_all_at(parts, position) };
        // The write consumes `parts`, and a write that fails must not count.
        let mut extended = WrittenRange::clone(written);
        for part in parts.iter() {
            extended.checksum.update(part);
            extended.positions.end += part.len() as u64;
        }
        file.write_all_at(parts, position)?;
        **written = extended;
        Ok(())
    }

    /// Whether truncating the file to `size` would remove bytes that [`Self::verify_after_fsync`] has to read.
    pub fn needs_bytes_past(&self, size: u64) -> bool {
        matches!(self, Self::ToReadBack(written) if written.positions.end > size)
    }

    /// Fails if the records are not on the disk. Call this after an fsync of `file` has succeeded.
    pub fn verify_after_fsync(self, file: &dyn File) -> io::Result<()> {
        let Self::ToReadBack(written) = self else { return Ok(()) };
        let Range { start, end } = written.positions;
        let mut found = Digest::new(CrcAlgorithm::Crc32Iscsi);
        let mut chunk = Vec::new();
        for position in (start..end).step_by(READ_BACK_BYTES as usize) {
            chunk.resize(READ_BACK_BYTES.min(end - position) as usize, 0);
            file.read_exact_at(&mut chunk, position)?;
            found.update(&chunk);
        }
        if found.finalize() != written.checksum.finalize() {
            return Err(io::Error::other(format!("the device has lost what was written from byte {start} to {end}")));
        }
        Ok(())
    }
}
