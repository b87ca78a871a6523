//! A simulated file, with one copy of its content in the page cache and another on the device.

use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::sync::Arc;

use floodmark_host::{File, FileId};
use parking_lot::Mutex;

use super::Device;
use crate::World;

/// A file's inode. An open handle keeps it alive after its name is removed.
pub struct SimFile {
    world: Arc<World>,
    device: Arc<Mutex<Device>>,
    content: Mutex<FileContent>,
}

#[derive(Default)]
struct FileContent {
    /// The content that reads return.
    cached: Vec<u8>,
    /// The content that is sure to survive a power loss.
    on_device: Vec<u8>,
    /// The size that the file can grow to without using more of the disk's free space.
    allocated: usize,
    /// The bytes that a failed fsync marked clean without writing them, as Linux does. No later fsync writes them, and
    /// they read as zeros once they leave the page cache.
    lost_by_failed_fsync: Range<usize>,
    /// The position and mask of the last bit that was flipped.
    flipped_bit: Option<(usize, u8)>,
}

impl SimFile {
    pub(super) fn new(world: &Arc<World>, device: &Arc<Mutex<Device>>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), device: device.clone(), content: Mutex::default() })
    }

    /// Flips one bit, both in the page cache and on the device.
    pub fn flip_bit(&self, position: usize, bit: u8) {
        let FileContent { cached, on_device, flipped_bit, .. } = &mut *self.content.lock();
        for byte in [cached, on_device].into_iter().filter_map(|bytes| bytes.get_mut(position)) {
            *byte ^= 1 << bit;
        }
        *flipped_bit = Some((position, 1 << bit));
    }

    /// Passes the file's content to `read`, without counting as I/O. With `flushed_only` that is the content on the
    /// device, and otherwise the cached content. A flipped bit is shown with its original value.
    pub(crate) fn inspect<T>(&self, flushed_only: bool, read: impl FnOnce(&[u8]) -> T) -> T {
        let content = self.content.lock();
        let bytes = if flushed_only { &content.on_device } else { &content.cached };
        let Some((position, mask)) = content.flipped_bit.filter(|&(position, _)| position < bytes.len()) else {
            return read(bytes);
        };
        let mut repaired = bytes.clone();
        repaired[position] ^= mask;
        read(&repaired)
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.content.lock().allocated
    }

    /// Simulates a power loss. A random prefix of the unflushed data reaches the device, perhaps with a hole in it, and
    /// the file may also have grown with zeros.
    pub(super) fn lose_power(&self) {
        let content = &mut *self.content.lock();
        content.drop_pages_of_failed_fsync();
        let flushed_len = content.flushed_prefix_len();
        let changed_end = content.changed_end().max(flushed_len);
        let FileContent { cached, on_device, .. } = &mut *content;
        let random_between = |from: usize, to: usize| self.world.random(from as u64..to as u64 + 1) as usize;
        let written_len = random_between(flushed_len, changed_end);
        let hole_start =
            if self.world.random(0..4) == 0 { random_between(flushed_len, written_len) } else { written_len };
        let hole_end = random_between(hole_start, written_len);
        // The file's size is stored apart from its data, so it may be the old size, the new size, or in between.
        let stored_size =
            [on_device.len(), written_len.max(on_device.len().min(cached.len())), cached.len()][random_between(0, 2)];
        on_device.resize(stored_size.max(written_len), 0);
        for part in [0..hole_start, hole_end..written_len] {
            on_device[part.clone()].copy_from_slice(&cached[part]);
        }
        cached.clone_from(on_device);
        content.allocated = content.allocated.max(content.cached.len());
        content.flipped_bit.take_if(|(position, _)| *position >= hole_start);
    }
}

impl FileContent {
    /// The length of the prefix that is the same in the page cache and on the device.
    fn flushed_prefix_len(&self) -> usize {
        self.cached.iter().zip(&self.on_device).take_while(|(new, old)| new == old).count()
    }

    /// The end of the last byte that differs between the page cache and the device.
    fn changed_end(&self) -> usize {
        if self.cached.len() != self.on_device.len() {
            return self.cached.len();
        }
        self.cached.iter().zip(&self.on_device).rposition(|(new, old)| new != old).map_or(0, |last| last + 1)
    }

    fn drop_pages_of_failed_fsync(&mut self) {
        let lost = std::mem::take(&mut self.lost_by_failed_fsync);
        self.cached[lost].fill(0);
    }
}

impl File for SimFile {
    fn id(&self) -> io::Result<FileId> {
        Ok(FileId { device: 0, inode: std::ptr::from_ref(self).addr() as u64 })
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.content.lock().cached.len() as u64)
    }

    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.device.lock().bytes_read += buffer.len();
        let content = self.content.lock();
        let start = position as usize;
        buffer.copy_from_slice(content.cached.get(start..start + buffer.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    /// One read in ten misses the page cache, so that the callers' slow paths are tested too.
    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        if self.world.random(0..10) == 0 {
            Err(ErrorKind::WouldBlock.into())
        } else {
            self.read_exact_at(buffer, position)
        }
    }

    fn write_all_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        let content = &mut *self.content.lock();
        let device = &mut *self.device.lock();
        let mut start = position as usize;
        for part in parts {
            device.begin_change()?;
            content.allocated += device.allocate((start + part.len()).saturating_sub(content.allocated));
            let end = content.allocated.clamp(start, start + part.len());
            content.cached.resize(content.cached.len().max(end), 0);
            content.cached[start..end].copy_from_slice(&part[..end - start]);
            // Writing over a flipped bit repairs it.
            if let Some((position, mask)) = content.flipped_bit.take_if(|(position, _)| (start..end).contains(position))
                && let Some(byte) = content.on_device.get_mut(position)
            {
                *byte ^= mask;
            }
            if end < start + part.len() {
                return Err(ErrorKind::StorageFull.into());
            }
            start = end;
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let content = &mut *self.content.lock();
        let device = &mut *self.device.lock();
        let size = size as usize;
        device.begin_change()?;
        device.release(content.allocated.saturating_sub(size));
        content.allocated = size;
        content.cached.resize(size, 0);
        content.lost_by_failed_fsync =
            content.lost_by_failed_fsync.start.min(size)..content.lost_by_failed_fsync.end.min(size);
        content.flipped_bit.take_if(|(position, _)| *position >= size);
        Ok(())
    }

    fn fsync(&self) -> io::Result<()> {
        let content = &mut *self.content.lock();
        let device = &mut *self.device.lock();
        device.begin_fsync()?;
        device.fsync_count += 1;
        if device.fails_next_fsync && content.cached != content.on_device {
            device.fails_next_fsync = false;
            content.lost_by_failed_fsync = content.flushed_prefix_len()..content.cached.len();
            return Err(io::Error::other("the device has failed"));
        }
        content.on_device.clone_from(&content.cached);
        content.on_device[content.lost_by_failed_fsync.clone()].fill(0);
        Ok(())
    }

    fn reserve(&self, size: u64) -> io::Result<()> {
        let content = &mut *self.content.lock();
        let device = &mut *self.device.lock();
        let wanted = (size as usize).saturating_sub(content.allocated);
        if device.free_bytes.is_some_and(|free| free < wanted) {
            return Err(ErrorKind::StorageFull.into());
        }
        content.allocated += device.allocate(wanted);
        Ok(())
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.content.lock().drop_pages_of_failed_fsync();
        Ok(())
    }
}
