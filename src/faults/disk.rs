//! A disk that can be slow or full, and that a killed node can no longer change.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use floodmark_host::{Disk, DiskSpace, File, FileId, FileLock, OpenMode};
use parking_lot::{Condvar, Mutex, RwLock};
use rustix::io::Errno;

/// The faults of a node's disk, which all its open files share.
#[derive(Default)]
pub struct DiskFaults {
    is_full: AtomicBool,
    flush_delay: Mutex<Duration>,
    flush_delay_changed: Condvar,
    /// Each change to the disk holds this for reading, so a kill waits for the changes that are under way.
    is_killed: RwLock<bool>,
    locks: Mutex<Vec<Weak<Mutex<Option<FileLock>>>>>,
}

impl DiskFaults {
    pub fn set(&self, is_full: bool, flush_delay: Duration) {
        self.is_full.store(is_full, SeqCst);
        *self.flush_delay.lock() = flush_delay;
        self.flush_delay_changed.notify_all();
    }

    pub fn kill(&self) {
        *self.is_killed.write() = true;
        self.set(false, Duration::ZERO);
        for lock in self.locks.lock().iter().filter_map(Weak::upgrade) {
            lock.lock().take();
        }
    }

    fn change<T>(&self, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let is_killed = self.is_killed.read();
        if *is_killed { Err(io::Error::other("the node has been killed")) } else { change() }
    }

    /// Fails if the disk is full and `needs_space` is true.
    fn check_space(&self, needs_space: impl FnOnce() -> io::Result<bool>) -> io::Result<()> {
        if self.is_full.load(SeqCst) && needs_space()? { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }

    fn flush(&self, flush: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let started = Instant::now();
        let mut delay = self.flush_delay.lock();
        while started.elapsed() < *delay {
            let end = started + *delay;
            self.flush_delay_changed.wait_until(&mut delay, end);
        }
        drop(delay);
        flush()
    }
}

pub struct FaultyDisk {
    pub inner: Arc<dyn Disk>,
    pub faults: Arc<DiskFaults>,
}

impl FaultyDisk {
    fn open_with(&self, open: impl FnOnce() -> io::Result<Arc<dyn File>>) -> io::Result<Arc<dyn File>> {
        let inner = self.faults.change(open)?;
        Ok(Arc::new(FaultyFile { inner, faults: self.faults.clone(), reserved_bytes: AtomicU64::new(0) }))
    }
}

impl Disk for FaultyDisk {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Arc<dyn File>> {
        self.open_with(|| self.inner.open(path, mode))
    }

    fn create_direct(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.open_with(|| self.inner.create_direct(path))
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.faults.check_space(|| Ok(self.inner.file_id(path).is_err()))?;
        self.faults.change(|| self.inner.create_dir_all(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        self.inner.list(directory)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.faults.change(|| self.inner.rename(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.faults.change(|| self.inner.remove_file(path))
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.faults.change(|| self.inner.remove_dir_all(path))
    }

    fn fsync_dir(&self, path: &Path) -> io::Result<()> {
        self.faults.flush(|| self.inner.fsync_dir(path))
    }

    fn fsync_entry(&self, parent: &Path, path: &Path) -> io::Result<()> {
        self.faults.flush(|| self.inner.fsync_entry(parent, path))
    }

    fn lock(&self, path: &Path) -> io::Result<FileLock> {
        self.faults.change(|| {
            let lock = Arc::new(Mutex::new(Some(self.inner.lock(path)?)));
            self.faults.locks.lock().push(Arc::downgrade(&lock));
            Ok(Box::new(lock) as FileLock)
        })
    }

    fn space(&self, path: &Path) -> io::Result<DiskSpace> {
        let space = self.inner.space(path)?;
        Ok(if self.faults.is_full.load(SeqCst) { DiskSpace { usable_bytes: 0, ..space } } else { space })
    }

    fn file_id(&self, path: &Path) -> io::Result<FileId> {
        self.inner.file_id(path)
    }

    fn mount_id(&self, path: &Path) -> Option<u64> {
        self.inner.mount_id(path)
    }

    fn parallelism(&self) -> usize {
        self.inner.parallelism()
    }

    fn keep_others_out(&self, directory: &Path) -> io::Result<()> {
        self.faults.change(|| self.inner.keep_others_out(directory))
    }

    fn max_descriptors(&self) -> usize {
        self.inner.max_descriptors()
    }
}

/// On a full disk it can be overwritten, and can grow into the space that it has reserved, but no further.
struct FaultyFile {
    inner: Arc<dyn File>,
    faults: Arc<DiskFaults>,
    reserved_bytes: AtomicU64,
}

impl FaultyFile {
    fn check_space_until(&self, end: u64) -> io::Result<()> {
        self.faults.check_space(|| Ok(end > self.inner.size()?.max(self.reserved_bytes.load(SeqCst))))
    }
}

impl File for FaultyFile {
    fn id(&self) -> io::Result<FileId> {
        self.inner.id()
    }

    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.inner.read_exact_at(buffer, position)
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.inner.read_cached_at(buffer, position)
    }

    fn write_all_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        self.check_space_until(position + parts.iter().map(|part| part.len() as u64).sum::<u64>())?;
        self.faults.change(|| self.inner.write_all_at(parts, position))
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.faults.change(|| self.inner.truncate(size))
    }

    fn fsync(&self) -> io::Result<()> {
        self.faults.flush(|| self.inner.fsync())
    }

    fn reserve(&self, size: u64) -> io::Result<()> {
        self.check_space_until(size)?;
        self.faults.change(|| self.inner.reserve(size))?;
        self.reserved_bytes.fetch_max(size, SeqCst);
        Ok(())
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.inner.drop_cache()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inner.descriptor()
    }
}
