//! The index of a log's aborted transactions, stored in `.txnindex` files. The newest files are also held in memory.
//!
//! Unlike in Kafka, a file covers a fixed span of offsets and not a segment, so compaction and retention need not
//! rewrite it.

mod file;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{Malformed, Offset, ProducerId};

use file::{AbortBlock, BLOCK_ENTRIES, OFFSETS_PER_FILE};
pub(crate) use file::{EXTENSION, file_base_offset_for};

/// An aborted transaction, from its first record to its abort marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTxn {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    pub marker_offset: Offset,
    /// The last stable offset just after the abort. No transaction that ended later began before it, so a search can
    /// stop here.
    pub(crate) last_stable_offset: Offset,
}

/// All of a log's aborted transactions, in the order of their markers.
#[derive(Debug, Default)]
pub(crate) struct AbortIndex {
    /// Summaries of the older aborts, which are only on disk. Each file is either wholly here or wholly in `entries`.
    blocks: VecDeque<AbortBlock>,
    /// The newer aborts, which are held in memory.
    entries: VecDeque<AbortedTxn>,
    /// The base offsets of the files that exist, or that a flush has been told to write.
    files: BTreeSet<Offset>,
    /// The base offsets of the files that the next flush must rewrite.
    stale_files: BTreeSet<Offset>,
}

/// A file's base offset and its new content, or `None` if the file is to be removed.
pub(crate) type AbortFileChange = (Offset, Option<Vec<u8>>);

/// A search for the aborts that overlap some offsets, to run with the log's lock released.
#[must_use]
pub struct AbortLookup {
    offsets: Range<Offset>,
    /// The log's directory, and the blocks to read from it.
    on_disk: Option<(Arc<dyn Disk>, PathBuf, Vec<AbortBlock>)>,
    in_memory: Vec<AbortedTxn>,
}

impl AbortIndex {
    pub fn push(&mut self, abort: AbortedTxn) {
        self.entries.push_back(abort);
        self.stale_files.insert(file_base_offset_for(abort.marker_offset));
    }

    /// Plans a search for the aborted transactions whose range, from first record to marker, overlaps `offsets`.
    pub fn find_overlapping(&self, offsets: Range<Offset>, disk: &Arc<dyn Disk>, directory: &Path) -> AbortLookup {
        let mut blocks = Vec::new();
        let first_block = self.blocks.partition_point(|block| block.last_abort.marker_offset < offsets.start);
        for block in self.blocks.range(first_block..) {
            if block.min_first_offset < offsets.end {
                blocks.push(*block);
            }
            if block.last_abort.last_stable_offset >= offsets.end {
                break;
            }
        }
        let mut in_memory = Vec::new();
        for abort in self.entries.range(self.count_before(offsets.start)..) {
            if abort.first_offset < offsets.end {
                in_memory.push(*abort);
            }
            if abort.last_stable_offset >= offsets.end {
                break;
            }
        }
        let on_disk = (!blocks.is_empty()).then(|| (disk.clone(), directory.to_owned(), blocks));
        AbortLookup { offsets, on_disk, in_memory }
    }

    /// Forgets the aborts whose markers are before `offset`. A block is forgotten only once all of its aborts are.
    pub fn remove_before(&mut self, offset: Offset) {
        while self.blocks.pop_front_if(|block| block.last_abort.marker_offset < offset).is_some() {}
        let removed = self.entries.drain(..self.count_before(offset));
        self.stale_files.extend(removed.map(|abort| file_base_offset_for(abort.marker_offset)));
    }

    /// Forgets the aborts whose markers are at or after `offset`. The file that covers `offset` will have to be
    /// rewritten, so this reads it back into memory if it is only on disk.
    pub fn truncate_from(&mut self, offset: Offset, disk: &dyn Disk, directory: &Path) -> DiskResult<()> {
        let first_changed =
            self.blocks.partition_point(|block| block.file_base_offset() < file_base_offset_for(offset));
        let mut reloaded = Vec::new();
        for block in self.blocks.range(first_changed..).take_while(|block| block.first_marker_offset < offset) {
            reloaded.extend(block.read(disk, directory)?);
        }
        self.stale_files.extend(self.blocks.drain(first_changed..).map(|block| block.file_base_offset()));
        for abort in reloaded.into_iter().rev() {
            self.entries.push_front(abort);
        }
        let removed = self.entries.drain(self.count_before(offset)..);
        self.stale_files.extend(removed.map(|abort| file_base_offset_for(abort.marker_offset)));
        Ok(())
    }

    /// Replaces entries with block summaries, for each file that is saved and covers only offsets before
    /// `committed_end`.
    pub fn unload_before(&mut self, committed_end: Offset) {
        while let Some(base_offset) = self.entries.front().map(|oldest| file_base_offset_for(oldest.marker_offset))
            && base_offset + OFFSETS_PER_FILE <= committed_end
            && !self.stale_files.contains(&base_offset)
        {
            let entries = Vec::from_iter(self.entries.drain(..self.count_before(base_offset + OFFSETS_PER_FILE)));
            self.blocks.extend((0..).zip(entries.chunks(BLOCK_ENTRIES)).filter_map(AbortBlock::summarize));
            self.entries.shrink_to_fit();
        }
    }

    /// How many of the aborts in memory have their marker before `offset`.
    fn count_before(&self, offset: Offset) -> usize {
        self.entries.partition_point(|abort| abort.marker_offset < offset)
    }

    /// The marker of the last abort in each file, oldest first.
    pub fn last_marker_of_each_file(&self) -> Vec<Offset> {
        let aborts = self.blocks.iter().map(|block| &block.last_abort).chain(&self.entries);
        let mut markers = Vec::from_iter(aborts.rev().map(|abort| abort.marker_offset));
        markers.dedup_by_key(|marker| file_base_offset_for(*marker));
        markers.reverse();
        markers
    }

    pub fn is_saved(&self) -> bool {
        self.stale_files.is_empty()
    }

    /// Returns the files that a flush must write or remove, and counts them as saved.
    ///
    /// Only files wholly before `resolved_end` are removed, and other empty ones are rewritten. A crash can undo a
    /// removal, so the old content of a removed file must be harmless.
    pub fn take_changes(&mut self, resolved_end: Offset) -> Vec<AbortFileChange> {
        let stale = std::mem::take(&mut self.stale_files);
        self.files.extend(&stale);
        let first_needed = file_base_offset_for(resolved_end);
        let obsolete = self.files.extract_if(..first_needed, |_| true);
        let mut changes = Vec::from_iter(obsolete.map(|base_offset| (base_offset, None)));
        for &base_offset in stale.range(first_needed..) {
            let entries =
                self.entries.range(self.count_before(base_offset)..self.count_before(base_offset + OFFSETS_PER_FILE));
            changes.push((base_offset, Some(file::encode(entries))));
        }
        changes
    }

    /// Marks every file that is held in memory as stale. Call this if the changes from [`Self::take_changes`] may not
    /// have been written.
    pub fn mark_unsaved(&mut self) {
        let first_in_memory = self.blocks.back().map_or(Offset(0), |block| block.file_base_offset() + OFFSETS_PER_FILE);
        self.stale_files.extend(self.files.range(first_in_memory..));
    }

    /// Adds the content of one file. Files must be loaded in order of offset. The next flush rewrites a damaged one.
    pub fn load(&mut self, base_offset: Offset, content: &[u8]) -> Result<(), Malformed> {
        self.files.insert(base_offset);
        match file::decode(base_offset, content) {
            Ok(entries) => {
                self.entries.extend(entries);
                Ok(())
            }
            Err(problem) => {
                self.stale_files.insert(base_offset);
                Err(problem)
            }
        }
    }
}

impl AbortLookup {
    /// Whether [`Self::run`] may wait for the disk.
    pub fn reads_disk(&self) -> bool {
        self.on_disk.is_some()
    }

    /// Returns the aborted transactions, in the order of their markers.
    pub fn run(&self) -> DiskResult<Vec<AbortedTxn>> {
        let mut found = Vec::new();
        if let Some((disk, directory, blocks)) = &self.on_disk {
            let overlaps =
                |abort: &AbortedTxn| abort.marker_offset >= self.offsets.start && abort.first_offset < self.offsets.end;
            for block in blocks {
                found.extend(block.read(&**disk, directory)?.into_iter().filter(overlaps));
            }
        }
        found.extend(&self.in_memory);
        Ok(found)
    }
}
