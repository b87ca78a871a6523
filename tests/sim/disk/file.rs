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
    content: Mutex<Content>,
}

#[derive(Default)]
struct Content {
    current: Vec<u8>,
    durable: Vec<u8>,
    /// The size that it can grow to without taking more room.
    allocated: usize,
    /// What a failed sync has marked clean without writing it.
    unwritten: Range<usize>,
    /// A position, and the bit that was flipped there.
    flip: Option<(usize, u8)>,
}

impl SimFile {
    pub(super) fn new(world: &Arc<World>, device: &Arc<Mutex<Device>>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), device: device.clone(), content: Mutex::default() })
    }

    pub fn flip_bit(&self, position: usize, bit: u8) {
        let Content { current, durable, flip, .. } = &mut *self.content.lock();
        for byte in [current, durable].into_iter().filter_map(|bytes| bytes.get_mut(position)) {
            *byte ^= 1 << bit;
        }
        *flip = Some((position, 1 << bit));
    }

    /// Shows what was written, or with `is_durable` what of that is on the device, as it was before any flip.
    pub(crate) fn inspect<T>(&self, is_durable: bool, look: impl FnOnce(&[u8]) -> T) -> T {
        let content = self.content.lock();
        let bytes = if is_durable { &content.durable } else { &content.current };
        let Some((position, mask)) = content.flip.filter(|&(position, _)| position < bytes.len()) else {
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
        content.forget_unwritten();
        let (agreed, Content { current, durable, .. }) = (content.agreed(), &mut *content);
        let between = |from: usize, to: usize| self.world.random(from as u64..to as u64 + 1) as usize;
        let written = between(agreed, current.len());
        let hole_start = if self.world.random(0..4) == 0 { between(agreed, written) } else { written };
        let hole_end = between(hole_start, written);
        durable.resize([durable.len(), written, current.len()][between(0, 2)].max(written), 0);
        for part in [0..hole_start, hole_end..written] {
            durable[part.clone()].copy_from_slice(&current[part]);
        }
        current.clone_from(durable);
        content.allocated = content.allocated.max(content.current.len());
        content.flip.take_if(|(position, _)| *position >= hole_start);
    }
}

impl Content {
    /// How much of the start is the same in the cache and on the device.
    fn agreed(&self) -> usize {
        self.current.iter().zip(&self.durable).take_while(|(new, old)| new == old).count()
    }

    fn forget_unwritten(&mut self) {
        let lost = std::mem::take(&mut self.unwritten);
        self.current[lost].fill(0);
    }
}

impl File for SimFile {
    fn id(&self) -> io::Result<FileId> {
        Ok(FileId { device: 0, inode: std::ptr::from_ref(self).addr() as u64 })
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.content.lock().current.len() as u64)
    }

    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.device.lock().bytes_read += buffer.len();
        let (content, start) = (self.content.lock(), position as usize);
        buffer.copy_from_slice(content.current.get(start..start + buffer.len()).ok_or(ErrorKind::UnexpectedEof)?);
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
            content.current.resize(content.current.len().max(end), 0);
            content.current[start..end].copy_from_slice(&part[..end - start]);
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
        content.current.resize(size, 0);
        content.unwritten = content.unwritten.start.min(size)..content.unwritten.end.min(size);
        content.flip.take_if(|(position, _)| *position >= size);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let (content, device) = (&mut *self.content.lock(), &mut *self.device.lock());
        device.begin_sync()?;
        device.syncs += 1;
        if device.fails_next_sync && content.current != content.durable {
            (device.fails_next_sync, content.unwritten) = (false, content.agreed()..content.current.len());
            return Err(io::Error::other("the device has failed"));
        }
        content.durable.clone_from(&content.current);
        content.durable[content.unwritten.clone()].fill(0);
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
        self.content.lock().forget_unwritten();
        Ok(())
    }
}
