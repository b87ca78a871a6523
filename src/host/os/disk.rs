//! [`Disk`] and [`File`] on the real file system.

use std::fs::{self, OpenOptions, TryLockError};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use crate::{Disk, DiskSpace, File, FileId, FileLock, OpenMode};

/// The operating system's file system.
pub struct OsDisk;

pub(super) struct OsFile(pub(super) fs::File);

/// The most buffers that one vectored system call accepts (`IOV_MAX`).
pub(super) const MAX_SLICES: usize = 1024;

fn open(path: &Path, mode: OpenMode) -> io::Result<fs::File> {
    let create = mode != OpenMode::Existing;
    let truncate = mode == OpenMode::Replace;
    OpenOptions::new().read(true).write(true).create(create).truncate(truncate).open(path)
}

fn id_of(metadata: fs::Metadata) -> FileId {
    FileId { device: metadata.dev(), inode: metadata.ino() }
}

#[cfg(target_os = "linux")]
fn fsync_file_system(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(fs::File::open(path)?)?)
}

#[cfg(not(target_os = "linux"))]
fn fsync_file_system(_: &Path) -> io::Result<()> {
    rustix::fs::sync();
    Ok(())
}

impl Disk for OsDisk {
    fn parallelism(&self) -> usize {
        /// A device serves this many fsyncs or reads in about the time of one, so they pay even with few cores.
        const MIN_THREADS: usize = 8;
        std::thread::available_parallelism().map_or(1, usize::from).max(MIN_THREADS)
    }

    fn keep_others_out(&self, directory: &Path) -> io::Result<()> {
        const OTHERS: u32 = 0o007;
        let mode = fs::metadata(directory)?.mode();
        if mode & OTHERS == 0 {
            return Ok(());
        }
        fs::set_permissions(directory, fs::Permissions::from_mode(mode & !OTHERS))
    }

    fn max_descriptors(&self) -> usize {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
    }

    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(OsFile(open(path, mode)?)))
    }

    #[cfg(target_os = "linux")]
    fn create_direct(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        match super::direct_file::DirectFile::open(OsFile(open(path, OpenMode::Replace)?), path) {
            Ok(direct) => Ok(Arc::new(direct)),
            Err(cached) => Ok(Arc::new(cached)),
        }
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = entries.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    #[cfg(target_os = "linux")]
    fn remove_file(&self, path: &Path) -> io::Result<()> {
        super::removed_file::remove(path)
    }

    #[cfg(not(target_os = "linux"))]
    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        super::removed_file::remove_large_files(path)?;
        fs::remove_dir_all(path)
    }

    fn fsync_dir(&self, path: &Path) -> io::Result<()> {
        fs::File::open(path)?.sync_all()
    }

    fn fsync_entry(&self, parent: &Path, path: &Path) -> io::Result<()> {
        match self.fsync_dir(parent) {
            // Only a readable directory can be fsynced, and a data directory's parent may have only search permission.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => fsync_file_system(path),
            result => result,
        }
    }

    fn lock(&self, path: &Path) -> io::Result<FileLock> {
        let file = open(path, OpenMode::CreateIfMissing)?;
        match file.try_lock() {
            Ok(()) => Ok(Box::new(file)),
            Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Linux has unique mount ids from 6.8 on. An older kernel ignores the request, and leaves its bit out of the mask.
    #[cfg(target_os = "linux")]
    fn mount_id(&self, path: &Path) -> Option<u64> {
        use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
        const STATX_MNT_ID_UNIQUE: u32 = 0x4000;
        let status = statx(CWD, path, AtFlags::empty(), StatxFlags::from_bits_retain(STATX_MNT_ID_UNIQUE)).ok()?;
        (status.stx_mask & STATX_MNT_ID_UNIQUE != 0).then_some(status.stx_mnt_id)
    }

    fn file_id(&self, path: &Path) -> io::Result<FileId> {
        fs::metadata(path).map(id_of)
    }

    fn space(&self, path: &Path) -> io::Result<DiskSpace> {
        let system = rustix::fs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(system.f_frsize);
        Ok(DiskSpace { total_bytes: bytes(system.f_blocks), usable_bytes: bytes(system.f_bavail) })
    }
}

#[cfg(target_os = "linux")]
impl Drop for OsFile {
    fn drop(&mut self) {
        super::removed_file::before_close(&self.0);
    }
}

impl File for OsFile {
    fn id(&self) -> io::Result<FileId> {
        self.0.metadata().map(id_of)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, position)
    }

    #[cfg(target_os = "linux")]
    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        let wanted = buffer.len();
        match preadv2(&self.0, &mut [io::IoSliceMut::new(buffer)], position, ReadWriteFlags::NOWAIT) {
            Ok(read) if read == wanted => Ok(()),
            // The file system cannot say what is cached (tmpfs, some overlays), so everything counts as cached.
            Err(Errno::OPNOTSUPP) => self.read_exact_at(buffer, position),
            // The range is not fully cached, or the read failed. A real fault shows again in the blocking read that
            // follows.
            _ => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn read_cached_at(&self, _: &mut [u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn write_all_at(&self, mut parts: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
        // Skip leading empty slices, so that an empty write is not mistaken for a failed one.
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let slices = &parts[..parts.len().min(MAX_SLICES)];
            match rustix::io::retry_on_intr(|| rustix::io::pwritev(&self.0, slices, position))? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => {
                    position += written as u64;
                    IoSlice::advance_slices(&mut parts, written);
                }
            }
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.set_len(size)
    }

    fn fsync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    fn reserve(&self, _size: u64) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        rustix::fs::fallocate(&self.0, rustix::fs::FallocateFlags::KEEP_SIZE, 0, _size)?;
        Ok(())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn drop_cache(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(&self.0, 0, None, rustix::fs::Advice::DontNeed)?;
        Ok(())
    }
}
