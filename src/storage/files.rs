//! Files that are open only while they are in use, and the other limits that all of a node's logs share.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};

use floodmark_host::{Disk, DiskError, DiskResult, File, IoContext, OpenMode};
use parking_lot::Mutex;

use crate::write_back::{DescriptorBudget, UnflushedRecords};

const MAX_OPEN_FILES: usize = 2048;

pub struct LogResources {
    pub(crate) disk: Arc<dyn Disk>,
    /// The memory that all tails together hold.
    pub(crate) tail_cache_bytes: AtomicUsize,
    max_open_files: usize,
    /// Oldest first. These references are what keeps a file open between uses.
    open_files: Mutex<VecDeque<Arc<dyn File>>>,
    spare_descriptors: DescriptorBudget,
}

impl LogResources {
    pub fn new(disk: Arc<dyn Disk>) -> Arc<Self> {
        let max_open_files = (disk.max_descriptors() / 4).clamp(1, MAX_OPEN_FILES);
        let spare_descriptors = DescriptorBudget::new(disk.max_descriptors() / 8);
        let open_files = Mutex::default();
        Arc::new(Self { disk, tail_cache_bytes: AtomicUsize::new(0), max_open_files, open_files, spare_descriptors })
    }

    /// Closes every file that is not in use at this moment. The busy ones are soon opened again.
    pub fn close_files(&self) {
        let files = std::mem::take(&mut *self.open_files.lock());
        drop(files);
    }

    fn keep_open(&self, file: Arc<dyn File>) {
        let mut files = self.open_files.lock();
        let evicted = if files.len() == self.max_open_files { files.pop_front() } else { None };
        files.push_back(file);
        drop((files, evicted));
    }
}

/// Whether a read may wait for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// Fails with [`std::io::ErrorKind::WouldBlock`] instead, and waits at most for the file to be opened.
    CachedOnly,
    Blocking,
}

pub(crate) struct LazyFile {
    path: PathBuf,
    resources: Arc<LogResources>,
    handle: Mutex<Option<Weak<dyn File>>>,
    pinned: OnceLock<Arc<dyn File>>,
    unflushed: Mutex<Option<UnflushedRecords>>,
}

impl LazyFile {
    pub fn new(resources: &Arc<LogResources>, path: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            path,
            resources: resources.clone(),
            handle: Mutex::new(None),
            pinned: OnceLock::new(),
            unflushed: Mutex::new(None),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn open(&self, mode: OpenMode) -> DiskResult<Arc<dyn File>> {
        let mut open = self.handle.lock();
        if let Some(file) = open.as_ref().and_then(Weak::upgrade).filter(|_| mode != OpenMode::Replace) {
            return Ok(file);
        }
        let file = self.resources.disk.open(&self.path, mode).during("open", &self.path)?;
        *open = Some(Arc::downgrade(&file));
        self.resources.keep_open(file.clone());
        Ok(file)
    }

    /// Keeps the file open for as long as this lives, so that it can be read after its name has gone.
    pub fn pin(&self) -> DiskResult<()> {
        self.open(OpenMode::Existing).map(|file| drop(self.pinned.set(file)))
    }

    pub fn size(&self) -> DiskResult<u64> {
        self.open(OpenMode::Existing)?.size().during("read", &self.path)
    }

    pub fn read(&self, position: u64, len: usize, access: ReadMode) -> DiskResult<Vec<u8>> {
        let file = self.open(OpenMode::Existing)?;
        let mut content = vec![0; len];
        match access {
            ReadMode::CachedOnly => file.read_cached_at(&mut content, position),
            ReadMode::Blocking => file.read_exact_at(&mut content, position),
        }
        .during("read", &self.path)?;
        Ok(content)
    }

    pub fn read_into(&self, buffer: &mut [u8], position: u64) -> DiskResult<()> {
        self.open(OpenMode::Existing)?.read_exact_at(buffer, position).during("read", &self.path)
    }

    pub fn write(&self, parts: &mut [IoSlice<'_>], position: u64) -> DiskResult<()> {
        self.open(OpenMode::Existing)?.write_all_at(parts, position).during("write", &self.path)
    }

    /// Appends at `position`, so that [`Self::sync`] is sure to fail if the device does not get the bytes.
    pub fn append_records(&self, parts: &mut [IoSlice<'_>], position: u64) -> DiskResult<()> {
        let file = self.open(OpenMode::Existing)?;
        let mut unsynced = self.unflushed.lock();
        let records =
            unsynced.get_or_insert_with(|| UnflushedRecords::begin(&self.resources.spare_descriptors, &file, position));
        records.append(&*file, parts, position).during("write", &self.path)
    }

    pub fn truncate(&self, size: u64) -> DiskResult<()> {
        let file = self.open(OpenMode::CreateIfMissing)?;
        let must_sync_first = self.unflushed.lock().as_ref().is_some_and(|records| records.needs_bytes_past(size));
        if must_sync_first {
            self.flush()?;
        }
        file.truncate(size).during("truncate", &self.path)
    }

    pub fn flush(&self) -> DiskResult<()> {
        let file = self.open(OpenMode::Existing)?;
        let has_unsynced_records = self.unflushed.lock().is_some();
        let mut unsynced = None;
        if has_unsynced_records {
            self.check_not_replaced(&*file)?;
            // Taken before the sync, so that an append which the sync misses is left to the next one.
            unsynced = self.unflushed.lock().take();
        }
        file.fsync().during("sync", &self.path)?;
        unsynced.map_or(Ok(()), |records| records.verify_after_fsync(&*file)).during("sync", &self.path)
    }

    /// A file that somebody has removed or replaced still takes writes and syncs, and the next start finds none of them.
    fn check_not_replaced(&self, file: &dyn File) -> DiskResult<()> {
        let named = self.resources.disk.file_id(&self.path).during("find", &self.path)?;
        if named != file.id().during("find", &self.path)? {
            return Err(DiskError::damaged(&self.path, "it was replaced by another file while in use"));
        }
        Ok(())
    }

    pub fn remove(&self) -> DiskResult<()> {
        self.resources.disk.remove_if_exists(&self.path)
    }
}
