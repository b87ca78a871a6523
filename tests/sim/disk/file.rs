//! One file, in the page cache and on the device.

use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::sync::Arc;

use floodmark_host::{File, FileId};
use parking_lot::Mutex;

use super::Device;
use crate::World;

pub struct SimFile {
    world: Arc<World>,
    device: Arc<Mutex<Device>>,
    content: Mutex<FileContent>,
}

#[derive(Default)]
struct FileContent {
    cached: Vec<u8>,
    on_device: Vec<u8>,
    /// The size that it can grow to without taking more room.
    allocated: usize,
    /// What a failed sync has marked clean without writing it.
    lost_by_failed_fsync: Range<usize>,
    /// A position, and the bit that was flipped there.
    flipped_bit: Option<(usize, u8)>,
}

impl SimFile {
    pub(super) fn new(world: &Arc<World>, device: &Arc<Mutex<Device>>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), device: device.clone(), content: Mutex::default() })
    }

    pub fn flip_bit(&self, position: usize, bit: u8) {
        let FileContent { cached: current, on_device: durable, flipped_bit: flip, .. } = &mut *self.content.lock();
        for byte in [current, durable].into_iter().filter_map(|bytes| bytes.get_mut(position)) {
            *byte ^= 1 << bit;
        }
        *flip = Some((position, 1 << bit));
    }

    /// Shows what was written, or with `is_durable` what of that is on the device, as it was before any flip.
    pub(crate) fn inspect<T>(&self, is_durable: bool, look: impl FnOnce(&[u8]) -> T) -> T {
        let content = self.content.lock();
        let bytes = if is_durable { &content.on_device } else { &content.cached };
        let Some((position, mask)) = content.flipped_bit.filter(|&(position, _)| position < bytes.len()) else {
            return look(bytes);
        };
        let mut mended = bytes.clone();
        mended[position] ^= mask;
        look(&mended)
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.content.lock().allocated
    }

    /// Some of what was written since the last sync reached the device, perhaps with a hole in it, and the file may
    /// have grown with zeros.
    pub(super) fn lose_power(&self) {
        let content = &mut *self.content.lock();
        content.drop_pages_of_failed_fsync();
        let (agreed, FileContent { cached: current, on_device: durable, .. }) =
            (content.flushed_prefix_len(), &mut *content);
        let between = |from: usize, to: usize| self.world.random(from as u64..to as u64 + 1) as usize;
        let written = between(agreed, current.len());
        let hole_start = if self.world.random(0..4) == 0 { between(agreed, written) } else { written };
        let hole_end = between(hole_start, written);
        durable.resize([durable.len(), written, current.len()][between(0, 2)].max(written), 0);
        for part in [0..hole_start, hole_end..written] {
            durable[part.clone()].copy_from_slice(&current[part]);
        }
        current.clone_from(durable);
        content.allocated = content.allocated.max(content.cached.len());
        content.flipped_bit.take_if(|(position, _)| *position >= hole_start);
    }
}

impl FileContent {
    /// How much of the start is the same in the cache and on the device.
    fn flushed_prefix_len(&self) -> usize {
        self.cached.iter().zip(&self.on_device).take_while(|(new, old)| new == old).count()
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
        let (content, start) = (self.content.lock(), position as usize);
        buffer.copy_from_slice(content.cached.get(start..start + buffer.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        if self.world.random(0..10) == 0 {
            Err(ErrorKind::WouldBlock.into())
        } else {
            self.read_exact_at(buffer, position)
        }
    }

    fn write_all_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        let (content, device, mut start) = (&mut *self.content.lock(), &mut *self.device.lock(), position as usize);
        for part in parts {
            device.begin_change()?;
            content.allocated += device.allocate((start + part.len()).saturating_sub(content.allocated));
            let end = content.allocated.clamp(start, start + part.len());
            content.cached.resize(content.cached.len().max(end), 0);
            content.cached[start..end].copy_from_slice(&part[..end - start]);
            if end < start + part.len() {
                return Err(ErrorKind::StorageFull.into());
            }
            start = end;
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let (content, device, size) = (&mut *self.content.lock(), &mut *self.device.lock(), size as usize);
        device.begin_change()?;
        device.release(std::mem::replace(&mut content.allocated, size).saturating_sub(size));
        content.cached.resize(size, 0);
        content.lost_by_failed_fsync =
            content.lost_by_failed_fsync.start.min(size)..content.lost_by_failed_fsync.end.min(size);
        content.flipped_bit.take_if(|(position, _)| *position >= size);
        Ok(())
    }

    fn fsync(&self) -> io::Result<()> {
        let (content, device) = (&mut *self.content.lock(), &mut *self.device.lock());
        device.begin_fsync()?;
        device.fsync_count += 1;
        if device.fails_next_fsync && content.cached != content.on_device {
            (device.fails_next_fsync, content.lost_by_failed_fsync) =
                (false, content.flushed_prefix_len()..content.cached.len());
            return Err(io::Error::other("the device has failed"));
        }
        content.on_device.clone_from(&content.cached);
        content.on_device[content.lost_by_failed_fsync.clone()].fill(0);
        Ok(())
    }

    fn reserve(&self, size: u64) -> io::Result<()> {
        let (content, device) = (&mut *self.content.lock(), &mut *self.device.lock());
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
