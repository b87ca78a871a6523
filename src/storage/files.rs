//! Files that are opened on demand and closed when idle, and the limits that all of a node's logs share.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use floodmark_host::{Disk, DiskError, DiskResult, File, FileId, IoContext, OpenMode, PlantedBugs};
use parking_lot::Mutex;

use crate::write_back::{DescriptorBudget, UnflushedRecords};

/// The cache of open files takes a quarter of the process's descriptors, up to this many. Each background flush round
/// empties it, so it holds only the files that were used in the last few seconds.
const MAX_OPEN_FILES: usize = 1 << 16;
/// The logs' shares are taken from what remains after this many, which a node needs for its listeners, runtimes, quorum
/// and write-ahead logs.
const FIXED_DESCRIPTORS: usize = 64;

/// What all of a node's logs share: the disk, the cache of open files, and the budgets for descriptors and memory.
pub struct LogResources {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) planted_bugs: PlantedBugs,
    /// `log.wal.max.partition.bytes`.
    pub(crate) wal_partition_bytes: usize,
    /// The memory that the tail caches of all logs hold together.
    pub(crate) tail_cache_bytes: AtomicUsize,
    max_open_files: usize,
    /// The most recently opened files, oldest first. These references are what keeps a file open between uses.
    open_files: Mutex<VecDeque<Arc<dyn File>>>,
    /// Descriptors for holding files with unflushed records open. See [`crate::write_back`].
    spare_descriptors: DescriptorBudget,
}

impl LogResources {
    /// Resources for logs that always flush their own segments.
    pub fn new(disk: Arc<dyn Disk>) -> Arc<Self> {
        Self::with_wal(disk, 0, PlantedBugs::default())
    }

    pub fn with_wal(disk: Arc<dyn Disk>, wal_partition_bytes: usize, planted_bugs: PlantedBugs) -> Arc<Self> {
        let descriptors = disk.max_descriptors().saturating_sub(FIXED_DESCRIPTORS);
        let max_open_files = (descriptors / 4).clamp(1, MAX_OPEN_FILES);
        let spare_descriptors = DescriptorBudget::new(descriptors / 8);
        let open_files = Mutex::default();
        Arc::new(Self {
            disk,
            planted_bugs,
            wal_partition_bytes,
            tail_cache_bytes: AtomicUsize::new(0),
            max_open_files,
            open_files,
            spare_descriptors,
        })
    }

    /// Closes every file that is not in use at this moment. The busy ones are soon opened again.
    pub fn close_files(&self) {
        let files = std::mem::take(&mut *self.open_files.lock());
        // Closing can be slow, so it happens after the lock is released.
        drop(files);
    }

    fn keep_open(&self, file: Arc<dyn File>) {
        let mut files = self.open_files.lock();
        let evicted = if files.len() == self.max_open_files { files.pop_front() } else { None };
        files.push_back(file);
        // Closing can be slow, so release the lock first.
        drop(files);
        drop(evicted);
    }
}

/// Whether a read may wait for the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// Fails with [`std::io::ErrorKind::WouldBlock`] unless the data is in the page cache. It may still wait for the
    /// file to be opened.
    CachedOnly,
    Blocking,
}

/// A file that is opened on first use, and again whenever [`LogResources`] has closed it. An idle log therefore costs
/// no descriptors.
pub(crate) struct LazyFile {
    path: PathBuf,
    resources: Arc<LogResources>,
    handle: Mutex<Option<Weak<dyn File>>>,
    /// The strong reference that [`Self::pin`] takes.
    pinned: OnceLock<Arc<dyn File>>,
    /// The records that were appended since the last flush began, and the file that they went to.
    unflushed: Mutex<Option<(UnflushedRecords, FileId)>>,
    /// False only if this process has flushed the file, and not changed it since.
    may_have_changed: AtomicBool,
}

impl LazyFile {
    pub fn new(resources: &Arc<LogResources>, path: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            path,
            resources: resources.clone(),
            handle: Mutex::new(None),
            pinned: OnceLock::new(),
            unflushed: Mutex::new(None),
            may_have_changed: AtomicBool::new(true),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the open file, opening it if need be. [`OpenMode::Replace`] always opens it again.
    pub fn open(&self, mode: OpenMode) -> DiskResult<Arc<dyn File>> {
        let mut handle = self.handle.lock();
        if let Some(file) = handle.as_ref().and_then(Weak::upgrade).filter(|_| mode != OpenMode::Replace) {
            return Ok(file);
        }
        let file = self.resources.disk.open(&self.path, mode).during("open", &self.path)?;
        *handle = Some(Arc::downgrade(&file));
        self.resources.keep_open(file.clone());
        Ok(file)
    }

    /// Keeps the file open until this value is dropped, so that it can still be read after it is removed or renamed.
    pub fn pin(&self) -> DiskResult<()> {
        let file = self.open(OpenMode::Existing)?;
        self.pinned.get_or_init(|| file);
        Ok(())
    }

    pub fn size(&self) -> DiskResult<u64> {
        self.open(OpenMode::Existing)?.size().during("read", &self.path)
    }

    pub fn read(&self, position: u64, len: usize, mode: ReadMode) -> DiskResult<Vec<u8>> {
        let file = self.open(OpenMode::Existing)?;
        let mut content = vec![0; len];
        match mode {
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
        let written = self.open(OpenMode::Existing)?.write_all_at(parts, position);
        self.may_have_changed.store(true, SeqCst);
        written.during("write", &self.path)
    }

    /// Appends at `position`, so that [`Self::flush`] is sure to fail if the disk does not get the bytes.
    pub fn append_records(&self, parts: &mut [IoSlice<'_>], position: u64) -> DiskResult<()> {
        let file = self.open(OpenMode::Existing)?;
        let unflushed = &mut *self.unflushed.lock();
        let (records, _) = match unflushed {
            Some(earlier) => earlier,
            None => {
                let id = file.id().during("find", &self.path)?;
                unflushed.insert((UnflushedRecords::begin(&self.resources.spare_descriptors, &file, position), id))
            }
        };
        records.append(&*file, parts, position).during("write", &self.path)
    }

    /// Truncates the file, or creates it if it is missing. If that would remove unflushed records that have to be read
    /// back, the file is flushed first.
    pub fn truncate(&self, size: u64) -> DiskResult<()> {
        let file = self.open(OpenMode::CreateIfMissing)?;
        let must_flush_first =
            self.unflushed.lock().as_ref().is_some_and(|(records, _)| records.needs_bytes_past(size));
        if must_flush_first {
            self.flush()?;
        }
        let truncated = file.truncate(size);
        self.may_have_changed.store(true, SeqCst);
        truncated.during("truncate", &self.path)
    }

    /// Whether [`Self::flush`] may have anything to do.
    pub fn needs_flush(&self) -> bool {
        self.may_have_changed.load(SeqCst) || self.unflushed.lock().is_some()
    }

    /// Fsyncs the file, and makes sure that the records appended since the last flush have reached the disk.
    pub fn flush(&self) -> DiskResult<()> {
        let file = self.open(OpenMode::Existing)?;
        // This comes before the fsync, so that a change which the fsync misses is left to the next flush.
        let unflushed = self.take_unflushed_records()?;
        self.may_have_changed.store(false, SeqCst);
        file.fsync().during_fsync(&self.path)?;
        if let Some(records) = unflushed {
            records.verify_after_fsync(&*file).during_fsync(&self.path)?;
        }
        Ok(())
    }

    fn take_unflushed_records(&self) -> DiskResult<Option<UnflushedRecords>> {
        if !self.check_not_replaced()? {
            return Ok(None);
        }
        Ok(self.unflushed.lock().take().map(|(records, _)| records))
    }

    /// Fails if the path no longer leads to the file that holds the unflushed records, and otherwise returns whether
    /// there are any. A file that somebody has removed or replaced still accepts writes and fsyncs, but the next
    /// startup would find none of the data.
    pub fn check_not_replaced(&self) -> DiskResult<bool> {
        let Some(id) = self.unflushed.lock().as_ref().map(|&(_, id)| id) else { return Ok(false) };
        if self.resources.disk.file_id(&self.path).during("find", &self.path)? != id {
            return Err(DiskError::damaged(&self.path, "it was replaced by another file while in use"));
        }
        Ok(true)
    }

    pub fn remove(&self) -> DiskResult<()> {
        self.resources.disk.remove_if_exists(&self.path)
    }
}
