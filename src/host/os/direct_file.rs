//! A file that is written past the page cache, with `O_DIRECT`.
//!
//! For a small write that is flushed at once and never read, that saves the kernel from dirtying a page, finding it
//! again and writing it back. Direct writes must cover whole blocks, so each one repeats the start of the block in
//! which it begins, as the page cache would.

use std::fs::{self, OpenOptions};
use std::io::{self, IoSlice};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::disk::OsFile;
use crate::{File, FileId};

/// A multiple of the alignment that devices ask for, in memory and in the file.
const BLOCK_BYTES: usize = 4096;
/// A larger write is made in parts of this size.
const BUFFER_BYTES: usize = 256 << 10;

/// See [`Disk::create_direct`](crate::Disk::create_direct).
pub(super) struct DirectFile {
    /// The same file without `O_DIRECT`, for all but writes.
    cached: OsFile,
    writer: Mutex<BlockWriter>,
}

struct BlockWriter {
    file: fs::File,
    /// Holds an aligned buffer of [`BUFFER_BYTES`].
    memory: Vec<u8>,
    /// Where the last write that ended inside a block ended, and the bytes of that block up to there.
    partial_block: (u64, Vec<u8>),
}

impl DirectFile {
    /// Opens the file `cached` again, at `path`. Gives it back if its file system has no direct writes.
    pub fn open(cached: OsFile, path: &Path) -> Result<Self, OsFile> {
        let opened = OpenOptions::new().write(true).custom_flags(OFlags::DIRECT.bits() as i32).open(path);
        let Ok(file) = opened else { return Err(cached) };
        let mut writer =
            BlockWriter { file, memory: vec![0; BUFFER_BYTES + BLOCK_BYTES], partial_block: (0, Vec::new()) };
        // Some file systems take the flag, and then refuse the writes.
        if writer.write(&cached, &[IoSlice::new(&[0])], 0).is_err() {
            return Err(cached);
        }
        Ok(Self { cached, writer: Mutex::new(writer) })
    }
}

impl BlockWriter {
    fn write(&mut self, cached: &OsFile, parts: &[IoSlice<'_>], position: u64) -> io::Result<()> {
        let aligned_start = self.memory.as_ptr().align_offset(BLOCK_BYTES);
        let buffer = &mut self.memory[aligned_start..][..BUFFER_BYTES];
        let mut filled = (position % BLOCK_BYTES as u64) as usize;
        let mut buffer_position = position - filled as u64;
        match &self.partial_block {
            (end, bytes) if *end == position => buffer[..filled].copy_from_slice(bytes),
            _ => cached.read_exact_at(&mut buffer[..filled], buffer_position)?,
        }
        for mut part in parts.iter().map(|part| &**part) {
            while !part.is_empty() {
                let (fitting, rest) = part.split_at(part.len().min(BUFFER_BYTES - filled));
                buffer[filled..][..fitting.len()].copy_from_slice(fitting);
                filled += fitting.len();
                part = rest;
                if filled == BUFFER_BYTES {
                    self.file.write_all_at(buffer, buffer_position)?;
                    buffer_position += BUFFER_BYTES as u64;
                    filled = 0;
                }
            }
        }
        let padded = filled.next_multiple_of(BLOCK_BYTES);
        buffer[filled..padded].fill(0);
        self.file.write_all_at(&buffer[..padded], buffer_position)?;
        if filled < padded {
            let (end, bytes) = &mut self.partial_block;
            *end = buffer_position + filled as u64;
            bytes.clear();
            bytes.extend_from_slice(&buffer[padded - BLOCK_BYTES..filled]);
        }
        Ok(())
    }
}

impl File for DirectFile {
    fn write_all_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        self.writer.lock().write(&self.cached, parts, position)
    }

    fn id(&self) -> io::Result<FileId> {
        self.cached.id()
    }

    fn size(&self) -> io::Result<u64> {
        self.cached.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.cached.read_exact_at(buffer, position)
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.cached.read_cached_at(buffer, position)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.cached.truncate(size)
    }

    fn fsync(&self) -> io::Result<()> {
        self.cached.fsync()
    }

    fn reserve(&self, size: u64) -> io::Result<()> {
        self.cached.reserve(size)
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.cached.drop_cache()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Disk;
    use crate::os::OsDisk;

    #[test]
    fn unaligned_writes_into_zeros_read_back_whole() {
        // The system's temporary directory is often a tmpfs, which may have no direct writes.
        let directory = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let path = directory.path().join("file");
        let file = OsDisk.create_direct(&path).unwrap();
        let mut expected = Vec::new();
        for size in [1, 4095, 4096, 100, 5000, BUFFER_BYTES - 5100, 3 * BUFFER_BYTES + 7, 9] {
            let position = expected.len();
            // Zeros that end inside a later block make the next write read its first block back.
            if size % 2 == 1 {
                let zeros_at = position.next_multiple_of(BLOCK_BYTES) as u64;
                file.write_all_at(&mut [IoSlice::new(&[0; 10])], zeros_at).unwrap();
            }
            expected.extend((position..position + size).map(|index| (index % 251) as u8 + 1));
            let (head, tail) = expected[position..].split_at(size / 3);
            file.write_all_at(&mut [IoSlice::new(head), IoSlice::new(tail)], position as u64).unwrap();
        }
        let content = fs::read(path).unwrap();
        let (written, padding) = content.split_at(expected.len());
        assert!(written == expected);
        assert!(padding.iter().all(|&byte| byte == 0));
    }
}
