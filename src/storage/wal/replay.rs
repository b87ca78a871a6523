//! Writes a log's copies from the write-ahead log back into its segments, at startup.
//!
//! Afterwards the segments are as if each had been flushed for every commit, and recovery need not know of the WAL. A
//! replay only fills in what a power loss took. It never overwrites a valid batch, and never leaves a hole.

use std::io::{ErrorKind, IoSlice};
use std::path::Path;
use std::sync::Arc;

use floodmark_host::{DiskResult, OpenMode};

use super::WalWrite;
use crate::files::LazyFile;
use crate::scan::HeaderScan;
use crate::segment::offset_file;
use crate::{LogResources, ReadMode};

/// Replays `writes` into the segments in `folder`, and flushes those. The caller flushes the folder itself.
///
/// Returns false if any write was left out.
pub(crate) fn replay_writes(resources: &Arc<LogResources>, folder: &Path, writes: &[WalWrite]) -> DiskResult<bool> {
    let mut has_replayed_all = true;
    for writes in writes.chunk_by(|one, next| one.at.segment == next.at.segment) {
        let first = writes[0].at;
        let file = LazyFile::new(resources, offset_file(folder, first.segment, "log"));
        // Only a segment whose first write is here can have been created since its folder was flushed.
        let mode = if first.position == 0 { OpenMode::CreateIfMissing } else { OpenMode::Existing };
        // The file stays open until its fsync, which might otherwise miss an error.
        let _open_file = match file.open(mode) {
            // Recovery reports the missing segment.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                has_replayed_all = false;
                continue;
            }
            opened => opened?,
        };
        for write in writes {
            if !may_replay(&file, write)? {
                has_replayed_all = false;
                break;
            }
            // Bytes that read correctly are written too. After a failed fsync they may be only in the page cache.
            file.write(&mut [IoSlice::new(&write.bytes)], write.at.position)?;
        }
        file.flush()?;
    }
    Ok(has_replayed_all)
}

fn may_replay(file: &LazyFile, write: &WalWrite) -> DiskResult<bool> {
    let size = file.size()?;
    // What comes before the write is lost. It was a large append whose flush had not ended, so no producer was told of
    // this write either.
    let Some(bytes_after) = size.checked_sub(write.at.position) else { return Ok(false) };
    let existing = match file.read(write.at.position, write.bytes.len().min(bytes_after as usize), ReadMode::Blocking) {
        // Writing over an unreadable sector repairs it.
        Err(error) if error.is_damage() => return Ok(true),
        existing => existing?,
    };
    // A lost write usually reads as zeros. Other bytes are either garbage too, or newer than an out-of-date copy of the
    // WAL.
    let difference = existing.iter().zip(&write.bytes).position(|(&found, &wanted)| found != wanted && found != 0);
    match difference.map(|index| is_in_valid_batch(file, write.at.position + index as u64, size)) {
        None | Some(Ok(false)) => Ok(true),
        Some(Ok(true)) => {
            tracing::warn!("{} differs from the write-ahead log, and is left as it is", file.path().display());
            Ok(false)
        }
        Some(Err(error)) if error.is_damage() => Ok(true),
        Some(Err(error)) => Err(error),
    }
}

/// Whether the byte at `position` is part of a batch with a valid checksum.
fn is_in_valid_batch(file: &LazyFile, position: u64, size: u64) -> DiskResult<bool> {
    for found in HeaderScan::new(file, 0, size, ReadMode::Blocking) {
        let (start, header) = found?;
        if position < start + header.size as u64 {
            return Ok(header.verify(&file.read(start, header.size, ReadMode::Blocking)?).is_ok());
        }
    }
    Ok(false)
}
