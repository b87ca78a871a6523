//! The file `commit-points`: how far each log in a directory is both committed and flushed, as of its last
//! acknowledgement.
//!
//! A checkpoint can be seconds old. Without this file, recovery could not tell a torn write from the loss of records
//! that were acknowledged since then. Each log has a slot, which is overwritten in the page cache without an fsync, at
//! almost no cost. Whatever a slot says after a power failure was true when it was written, so it is still a lower
//! bound.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::BufMut;
use floodmark_host::{Disk, DiskResult, File, IoContext, OpenMode};
use floodmark_wire::records::checksum;
use floodmark_wire::{Cursor, Offset, PartitionId, TopicId};
use parking_lot::Mutex;

use crate::LogName;
use crate::checkpoint::MAX_FILE_BYTES;

const FILE_NAME: &str = "commit-points";
/// A power of two, so that no slot straddles two sectors.
const SLOT_BYTES: usize = 64;

/// The content of one slot: the log's records before `offset` are committed and flushed.
#[derive(Clone, Copy, Debug)]
pub(super) struct CommitPoint {
    pub id: PartitionId,
    /// The checksum of the topic's name, which ties the topic id to a folder.
    pub name_checksum: u32,
    pub offset: Offset,
}

/// One directory's `commit-points` file.
pub(super) struct CommitPoints {
    path: PathBuf,
    slots: Mutex<CommitPointSlots>,
}

#[derive(Default)]
struct CommitPointSlots {
    /// The open file. It is `None` until the broker has registered, because until then the old content is evidence of
    /// any loss and must not be overwritten.
    file: Option<Arc<dyn File>>,
    /// The slot number and content for each log.
    taken: BTreeMap<PartitionId, (usize, CommitPoint)>,
    free: Vec<usize>,
    /// Whether the disk may still show the old value of a slot that has been lowered or freed.
    has_unflushed_lowering: bool,
    /// Whether writing a lowered slot failed, so that the whole file must be emptied.
    has_failed_lowering: bool,
}

pub(super) fn name_checksum(topic: &str) -> u32 {
    checksum(topic.as_bytes())
}

impl CommitPoint {
    fn encode(&self) -> [u8; SLOT_BYTES] {
        let mut fields = Vec::with_capacity(SLOT_BYTES);
        fields.put_u128(self.id.topic.0);
        fields.put_i32(self.id.index);
        fields.put_u32(self.name_checksum);
        fields.put_i64(self.offset.0);
        let mut slot = [0; SLOT_BYTES];
        slot[4..4 + fields.len()].copy_from_slice(&fields);
        let sum = checksum(&slot[4..]);
        slot[..4].copy_from_slice(&sum.to_be_bytes());
        slot
    }

    /// `None` for a slot that is free, torn or damaged.
    fn decode(slot: &[u8]) -> Option<Self> {
        let (sum, fields) = slot.split_first_chunk()?;
        if checksum(fields).to_be_bytes() != *sum {
            return None;
        }
        let mut cursor = Cursor(fields);
        let topic = TopicId(u128::from_be_bytes(cursor.array().ok()?));
        let id = PartitionId::new(topic, cursor.i32().ok()?);
        Some(Self { id, name_checksum: cursor.i32().ok()? as u32, offset: Offset(cursor.i64().ok()?) })
    }
}

impl CommitPoints {
    pub fn new(directory: &Path) -> Self {
        Self { path: directory.join(FILE_NAME), slots: Mutex::default() }
    }

    /// Reads the commit points that the broker's previous incarnation left.
    pub fn load(&self, disk: &(dyn Disk + 'static)) -> DiskResult<Vec<CommitPoint>> {
        let content = disk.read(&self.path, MAX_FILE_BYTES)?.unwrap_or_default();
        Ok(content.chunks_exact(SLOT_BYTES).filter_map(CommitPoint::decode).collect())
    }

    /// Replaces the previous incarnation's file with the current commit points. No log may be in use yet.
    pub fn rewrite_and_open(&self, disk: &(dyn Disk + 'static)) -> DiskResult<()> {
        let mut slots = self.slots.lock();
        let mut content = vec![0; (slots.taken.len() + slots.free.len()) * SLOT_BYTES];
        for (slot, point) in slots.taken.values() {
            content[slot * SLOT_BYTES..][..SLOT_BYTES].copy_from_slice(&point.encode());
        }
        match disk.replace(&self.path, &content) {
            // On a full disk, empty the file instead. That needs no space, and leaves no claim that has become false.
            Err(error) if error.is_full() && !error.is_failed_fsync() => {
                let file = disk.open(&self.path, OpenMode::Replace).during("create", &self.path)?;
                file.fsync().during_fsync(&self.path)?;
            }
            replaced => replaced?,
        }
        slots.file = Some(disk.open(&self.path, OpenMode::Existing).during("open", &self.path)?);
        Ok(())
    }

    /// Raises a log's commit point to `offset`. The caller must hold the log's lock, so that no two writes to one slot
    /// overlap.
    pub fn raise(&self, name: &LogName, offset: Offset) {
        let mut slots = self.slots.lock();
        let known = slots.taken.get(&name.id).copied();
        if offset <= known.map_or(Offset(0), |(_, point)| point.offset) {
            return;
        }
        let (slot, point) = match known {
            Some((slot, point)) => (slot, CommitPoint { offset, ..point }),
            None => {
                let slot = slots.free.pop().unwrap_or(slots.taken.len());
                (slot, CommitPoint { id: name.id, name_checksum: name_checksum(&name.topic), offset })
            }
        };
        slots.taken.insert(name.id, (slot, point));
        let file = slots.file.clone();
        drop(slots);
        if let Some(file) = file {
            // A failed write is harmless: it leaves an older lower bound, or none.
            let _ = write_slot(&*file, slot, &point.encode());
        }
    }

    /// Lowers the commit point of a log that has been truncated to `end_offset`. Offset 0 frees the slot.
    pub fn lower(&self, id: PartitionId, end_offset: Offset) {
        let slots = &mut *self.slots.lock();
        let Some((slot, point)) = slots.taken.get_mut(&id).filter(|(_, point)| point.offset > end_offset) else {
            return;
        };
        point.offset = end_offset;
        let slot = *slot;
        let mut content = point.encode();
        if end_offset == Offset(0) {
            content = [0; SLOT_BYTES];
            slots.taken.remove(&id);
            slots.free.push(slot);
        }
        if let Some(file) = &slots.file {
            slots.has_unflushed_lowering = true;
            slots.has_failed_lowering |= write_slot(&**file, slot, &content).is_err();
        }
    }

    /// Makes every earlier [`Self::lower`] durable. A slot that stayed too high would make recovery report a loss.
    pub fn flush_lowerings(&self) -> DiskResult<()> {
        let mut slots = self.slots.lock();
        let needs_flush = std::mem::take(&mut slots.has_unflushed_lowering);
        let needs_emptying = std::mem::take(&mut slots.has_failed_lowering);
        let Some(file) = slots.file.clone().filter(|_| needs_flush) else { return Ok(()) };
        drop(slots);
        if needs_emptying {
            file.truncate(0).during("truncate", &self.path)?;
        }
        file.fsync().during_fsync(&self.path)
    }
}

fn write_slot(file: &dyn File, slot: usize, content: &[u8; SLOT_BYTES]) -> std::io::Result<()> {
    file.write_all_at(&mut [IoSlice::new(content)], (slot * SLOT_BYTES) as u64)
}
