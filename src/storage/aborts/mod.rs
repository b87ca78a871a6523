//! A log's aborted transactions, in `.txnindex` files. Those of the newest files are in memory too.
//!
//! Each file is for a fixed span of offsets and not for a segment, so compaction and retention need not know of it.

mod file;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{Malformed, Offset, ProducerId};

use file::{AbortBlock, BLOCK_ENTRIES, OFFSETS_PER_FILE};
pub(crate) use file::{EXTENSION, file_base_offset_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTxn {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    pub marker_offset: Offset,
    /// No transaction that ended later began before this.
    pub(crate) last_stable_offset: Offset,
}

#[derive(Debug, Default)]
pub(crate) struct AbortIndex {
    /// The older aborts, which are only on disk. A file is either wholly here or wholly in `entries`.
    blocks: VecDeque<AbortBlock>,
    /// The newer aborts. Both lists are in the order of the markers.
    entries: VecDeque<AbortedTxn>,
    /// The names of the files that there are or should be, and of those that are out of date.
    files: BTreeSet<Offset>,
    stale_files: BTreeSet<Offset>,
}

/// A file's name, with its content or with none if it is to go.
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

    /// Looks for those that have a record or their marker among `offsets`, or on both sides of them.
    pub fn find_overlapping(&self, offsets: Range<Offset>, disk: &Arc<dyn Disk>, directory: &Path) -> AbortLookup {
        let mut blocks = Vec::new();
        for block in
            self.blocks.range(self.blocks.partition_point(|block| block.last_abort.marker_offset < offsets.start)..)
        {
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

    pub fn remove_before(&mut self, offset: Offset) {
        while self.blocks.pop_front_if(|block| block.last_abort.marker_offset < offset).is_some() {}
        let forgotten = self.entries.drain(..self.count_before(offset));
        self.stale_files.extend(forgotten.map(|abort| file_base_offset_for(abort.marker_offset)));
    }

    /// The file that holds `offset` is about to change, so this reads it back if it is only on disk.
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
        let forgotten = self.entries.drain(self.count_before(offset)..);
        self.stale_files.extend(forgotten.map(|abort| file_base_offset_for(abort.marker_offset)));
        Ok(())
    }

    /// Drops from memory the files that are saved, and whose span ends by `committed_end`.
    pub fn unload_before(&mut self, committed_end: Offset) {
        while let Some(name) = self.entries.front().map(|oldest| file_base_offset_for(oldest.marker_offset))
            && name + OFFSETS_PER_FILE <= committed_end
            && !self.stale_files.contains(&name)
        {
            let entries = Vec::from_iter(self.entries.drain(..self.count_before(name + OFFSETS_PER_FILE)));
            self.blocks.extend((0..).zip(entries.chunks(BLOCK_ENTRIES)).filter_map(AbortBlock::summarize));
            self.entries.shrink_to_fit();
        }
    }

    fn count_before(&self, offset: Offset) -> usize {
        self.entries.partition_point(|abort| abort.marker_offset < offset)
    }

    /// The marker of the last abort in each file, oldest first.
    pub fn last_marker_of_each_file(&self) -> Vec<Offset> {
        let all = self.blocks.iter().map(|block| &block.last_abort).chain(&self.entries);
        let mut markers = Vec::from_iter(all.rev().map(|abort| abort.marker_offset));
        markers.dedup_by_key(|marker| file_base_offset_for(*marker));
        markers.reverse();
        markers
    }

    pub fn is_saved(&self) -> bool {
        self.stale_files.is_empty()
    }

    /// Only a file wholly before `floor` is removed: a crash can undo that, and what it holds must then be of no account.
    pub fn take_changes(&mut self, floor: Offset) -> Vec<AbortFileChange> {
        let stale = std::mem::take(&mut self.stale_files);
        self.files.extend(&stale);
        let mut changes =
            Vec::from_iter(self.files.extract_if(..file_base_offset_for(floor), |_| true).map(|name| (name, None)));
        for &name in stale.range(file_base_offset_for(floor)..) {
            let entries = self.entries.range(self.count_before(name)..self.count_before(name + OFFSETS_PER_FILE));
            changes.push((name, Some(file::encode(entries))));
        }
        changes
    }

    /// For when the changes that were taken may not have been made.
    pub fn mark_unsaved(&mut self) {
        let first_in_memory = self.blocks.back().map_or(Offset(0), |block| block.file_base_offset() + OFFSETS_PER_FILE);
        self.stale_files.extend(self.files.range(first_in_memory..));
    }

    /// Files must be loaded in the order of their names. One that is damaged is written anew by the next sync.
    pub fn load(&mut self, name: Offset, content: &[u8]) -> Result<(), Malformed> {
        self.files.insert(name);
        let entries = file::decode(name, content).inspect_err(|_| self.stale_files.extend([name]))?;
        self.entries.extend(entries);
        Ok(())
    }
}

impl AbortLookup {
    /// Whether [`Self::run`] may wait for the device.
    pub fn reads_disk(&self) -> bool {
        self.on_disk.is_some()
    }

    /// The aborts, in the order of their markers.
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
