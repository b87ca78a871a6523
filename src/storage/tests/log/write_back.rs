//! Tests that a failed write-back is detected, although the kernel may forget it once nobody has the file open.

use std::io::IoSlice;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use floodmark_host::{DiskSpace, File, FileId, FileLock, OpenMode};

use super::*;

#[derive(Default)]
struct Observations {
    fsyncs: AtomicUsize,
    /// The segments that were closed with writes that had not been fsynced.
    closed_unflushed: Mutex<Vec<PathBuf>>,
}

/// The real disk, with a chosen limit on descriptors. It records its fsyncs and closes in [`Observations`].
struct WatchedDisk {
    max_descriptors: usize,
    seen: Arc<Observations>,
}

struct WatchedFile {
    file: Arc<dyn File>,
    path: PathBuf,
    is_unflushed: Mutex<bool>,
    seen: Arc<Observations>,
}

impl floodmark_host::Disk for WatchedDisk {
    fn open(&self, path: &Path, mode: OpenMode) -> std::io::Result<Arc<dyn File>> {
        Ok(Arc::new(WatchedFile {
            file: OsDisk.open(path, mode)?,
            path: path.to_owned(),
            is_unflushed: Mutex::new(false),
            seen: self.seen.clone(),
        }))
    }

    fn create_dir_all(&self, path: &Path) -> std::io::Result<()> {
        OsDisk.create_dir_all(path)
    }

    fn list(&self, directory: &Path) -> std::io::Result<Vec<String>> {
        OsDisk.list(directory)
    }

    fn rename(&self, from: &Path, to: &Path) -> std::io::Result<()> {
        OsDisk.rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> std::io::Result<()> {
        OsDisk.remove_file(path)
    }

    fn remove_dir_all(&self, path: &Path) -> std::io::Result<()> {
        OsDisk.remove_dir_all(path)
    }

    fn fsync_dir(&self, path: &Path) -> std::io::Result<()> {
        OsDisk.fsync_dir(path)
    }

    fn lock(&self, path: &Path) -> std::io::Result<FileLock> {
        OsDisk.lock(path)
    }

    fn file_id(&self, path: &Path) -> std::io::Result<FileId> {
        OsDisk.file_id(path)
    }

    fn space(&self, path: &Path) -> std::io::Result<DiskSpace> {
        OsDisk.space(path)
    }

    fn max_descriptors(&self) -> usize {
        self.max_descriptors
    }
}

impl File for WatchedFile {
    fn id(&self) -> std::io::Result<FileId> {
        self.file.id()
    }

    fn size(&self) -> std::io::Result<u64> {
        self.file.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> std::io::Result<()> {
        self.file.read_exact_at(buffer, position)
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> std::io::Result<()> {
        self.file.read_cached_at(buffer, position)
    }

    fn write_all_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> std::io::Result<()> {
        *self.is_unflushed.lock().unwrap() = true;
        self.file.write_all_at(parts, position)
    }

    fn truncate(&self, size: u64) -> std::io::Result<()> {
        self.file.truncate(size)
    }

    fn fsync(&self) -> std::io::Result<()> {
        *self.is_unflushed.lock().unwrap() = false;
        self.seen.fsyncs.fetch_add(1, SeqCst);
        self.file.fsync()
    }

    fn reserve(&self, size: u64) -> std::io::Result<()> {
        self.file.reserve(size)
    }

    fn drop_cache(&self) -> std::io::Result<()> {
        self.file.drop_cache()
    }
}

impl Drop for WatchedFile {
    fn drop(&mut self) {
        if *self.is_unflushed.lock().unwrap() && self.path.extension().is_some_and(|extension| extension == "log") {
            self.seen.closed_unflushed.lock().unwrap().push(self.path.clone());
        }
    }
}

/// A log with ten unflushed segments, in which every file that may be closed has been closed.
fn unflushed_log(dir: &TestDir, max_descriptors: usize) -> (Log, Arc<Observations>) {
    let seen = Arc::new(Observations::default());
    let resources = LogResources::new(Arc::new(WatchedDisk { max_descriptors, seen: seen.clone() }));
    let mut log = Log::new(&resources, dir.directory.path(), log_name(), dir.config.clone());
    append(&mut log, 10, 1);
    resources.close_files();
    (log, seen)
}

fn every_batch_rolls() -> TestDir {
    TestDir::new(|config| config.max_index_bytes = 4)
}

#[test]
fn a_segment_stays_open_until_it_is_flushed() {
    let (_log, seen) = unflushed_log(&every_batch_rolls(), 1024);
    assert_eq!(*seen.closed_unflushed.lock().unwrap(), [] as [PathBuf; 0]);
}

#[test]
fn an_append_never_waits_for_an_fsync_however_few_descriptors_there_are() {
    let dir = every_batch_rolls();
    let (mut log, seen) = unflushed_log(&dir, 16);
    assert_eq!(seen.fsyncs.load(SeqCst), 0);
    log.truncator(0).truncate(Offset(7)).unwrap();
    append(&mut log, 2, 1);
    flush(&mut log, FlushDepth::Everything);
    assert_eq!(log.flushed_records_end(), log.end_offset());
}

#[test]
fn a_write_that_was_lost_while_its_segment_was_closed_fails_the_flush() {
    let dir = every_batch_rolls();
    let (mut log, seen) = unflushed_log(&dir, 16);
    let closed = seen.closed_unflushed.lock().unwrap().pop();
    let closed = closed.unwrap();
    let size = std::fs::metadata(&closed).unwrap().len();
    std::fs::write(&closed, vec![0; size as usize]).unwrap();
    let job = FlushJob::plan(&mut log, FlushDepth::Records, Offset(0), 0).unwrap().unwrap();
    assert!(job.run().unwrap_err().is_failed_fsync());
}
