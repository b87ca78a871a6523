//! A simulated disk. It can lose power, fill up, fsync slowly, fail an fsync, flip a bit, or crash its process between
//! any two operations.

mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Disk, DiskSpace, File, FileId, FileLock, OpenMode};
use floodmark_raft::{AppliedStore, KeyChange, MemoryStore, OpenStore};
use parking_lot::Mutex;

pub use file::SimFile;

use crate::World;
use crate::cluster::{DATA_DIRECTORY, SECOND_DIRECTORY};

/// One machine's file system, in memory.
pub struct SimDisk {
    world: Arc<World>,
    root: Arc<SimDirectory>,
    pub device: Arc<Mutex<Device>>,
    /// Stands in for the content of sled's folder. It is saved only now and then, so it is usually stale after a crash.
    saved_applied_store: Arc<Mutex<MemoryStore>>,
}

/// The faults that are armed on a disk, and counters of what the disk has done.
#[derive(Default)]
pub struct Device {
    /// The free space, or `None` for no limit.
    pub free_bytes: Option<usize>,
    /// Whether something else on the machine immediately takes any space that is freed.
    pub is_freed_space_taken: bool,
    /// Whether the next fsync of a file with unflushed data fails.
    pub fails_next_fsync: bool,
    /// How often the file system has been mounted again.
    pub(crate) remounts: u64,
    /// The kinds of the files and folders that have been created in the data directories.
    pub(crate) created_kinds: BTreeSet<String>,
    /// A directory in which nothing can be opened, listed, renamed or removed.
    pub failed_directory: Option<&'static str>,
    /// How many more operations in `failed_directory` succeed before it starts to fail.
    pub uses_before_failing: usize,
    pub bytes_read: usize,
    /// How many times a file has been fsynced.
    pub fsync_count: usize,
    /// How long each fsync of a file or a directory takes.
    pub(crate) fsync_time: Duration,
    /// How many fsyncs the job that is running has made on a slow disk. Their time has yet to pass.
    pub(crate) slow_fsyncs: u32,
    /// How many more changes the disk accepts. After that it refuses every change, and calls `on_crash` at the first.
    pub(crate) changes_until_crash: Option<u64>,
    pub(crate) on_crash: Option<Box<dyn FnOnce() + Send>>,
}

impl Device {
    /// Counts one change to the disk, and fails if the process is to have crashed by now.
    fn begin_change(&mut self) -> io::Result<()> {
        match &mut self.changes_until_crash {
            None => {}
            Some(0) => {
                if let Some(on_crash) = self.on_crash.take() {
                    on_crash();
                }
                return Err(io::Error::other("the process has died"));
            }
            Some(left) => *left -= 1,
        }
        Ok(())
    }

    fn begin_fsync(&mut self) -> io::Result<()> {
        self.slow_fsyncs += u32::from(!self.fsync_time.is_zero());
        self.begin_change()
    }

    /// Takes up to `bytes` from the free space, and returns how many it got.
    fn allocate(&mut self, bytes: usize) -> usize {
        let granted = bytes.min(self.free_bytes.unwrap_or(usize::MAX));
        self.free_bytes = self.free_bytes.map(|free| free - granted);
        granted
    }

    fn release(&mut self, bytes: usize) {
        self.free_bytes = self.free_bytes.map(|free| if self.is_freed_space_taken { free } else { free + bytes });
    }
}

/// A value as programs see it, and as it is stored on the device.
#[derive(Default)]
struct CachedAndStored<T> {
    cached: T,
    on_device: T,
}

/// A directory's entries by name. A change to them is sure to survive a power loss only after an fsync of the
/// directory.
type SimDirectory = Mutex<CachedAndStored<BTreeMap<String, DirectoryEntry>>>;

#[derive(Clone)]
enum DirectoryEntry {
    Directory(Arc<SimDirectory>),
    File(Arc<SimFile>),
}

impl DirectoryEntry {
    fn allocated_bytes(&self) -> usize {
        match self {
            Self::Directory(directory) => directory.lock().cached.values().map(Self::allocated_bytes).sum(),
            Self::File(file) => file.allocated_bytes(),
        }
    }
}

impl SimDisk {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            root: Arc::default(),
            device: Arc::default(),
            saved_applied_store: Arc::default(),
        })
    }

    /// Discards a random part of everything that has not been flushed.
    pub fn lose_power(&self) {
        self.drop_unflushed(&self.root);
    }

    /// The files in a directory, or none if it does not exist. This bypasses faults and does not count as I/O.
    pub fn files_in(&self, path: &Path) -> BTreeMap<String, Arc<SimFile>> {
        let file = |(name, entry): (&String, &DirectoryEntry)| match entry {
            DirectoryEntry::File(file) => Some((name.clone(), file.clone())),
            DirectoryEntry::Directory(_) => None,
        };
        self.find_directory(path)
            .map(|directory| directory.lock().cached.iter().filter_map(file).collect())
            .unwrap_or_default()
    }

    /// The path of the folder of a partition such as `orders-0`, in whichever data directory has it.
    pub fn log_directory(&self, partition: &str) -> PathBuf {
        let [first, second] = [DATA_DIRECTORY, SECOND_DIRECTORY].map(|directory| Path::new(directory).join(partition));
        if self.find_directory(&first).is_err() && self.find_directory(&second).is_ok() { second } else { first }
    }

    /// Returns a function that opens the stand-in for sled. Like sled, the store is empty once its folder is gone.
    pub fn store_opener(self: &Arc<Self>) -> OpenStore {
        let disk = self.clone();
        Box::new(move |folder| {
            if disk.find_directory(folder).is_err() {
                *disk.saved_applied_store.lock() = MemoryStore::default();
                disk.create_dir_all(folder)?;
            }
            Ok(Box::new(SimAppliedStore {
                world: disk.world.clone(),
                device: disk.device.clone(),
                current: disk.saved_applied_store.lock().clone(),
                saved: disk.saved_applied_store.clone(),
            }))
        })
    }

    fn drop_unflushed(&self, directory: &SimDirectory) {
        let names = &mut *directory.lock();
        // The kernel may or may not have written the directory's unflushed entries by itself.
        if self.world.random(0..2) == 0 {
            names.cached.clone_from(&names.on_device);
        }
        names.on_device.clone_from(&names.cached);
        for entry in names.cached.values() {
            match entry {
                DirectoryEntry::Directory(inner) => self.drop_unflushed(inner),
                DirectoryEntry::File(file) => file.lose_power(),
            }
        }
    }

    fn find_directory(&self, path: &Path) -> io::Result<Arc<SimDirectory>> {
        path_components(path).try_fold(self.root.clone(), |directory, name| match directory.lock().cached.get(&name) {
            Some(DirectoryEntry::Directory(inner)) => Ok(inner.clone()),
            Some(DirectoryEntry::File(_)) => Err(ErrorKind::NotADirectory.into()),
            None => Err(ErrorKind::NotFound.into()),
        })
    }

    /// Fails with an I/O error if `path` is in the failed directory.
    fn check_accessible(&self, path: &Path) -> io::Result<()> {
        const EIO: i32 = 5;
        let mut device = self.device.lock();
        if device.failed_directory.is_some_and(|failed| path.starts_with(failed)) {
            let left = device.uses_before_failing.checked_sub(1);
            device.uses_before_failing = left.ok_or_else(|| io::Error::from_raw_os_error(EIO))?;
        }
        Ok(())
    }

    fn parent_and_name(&self, path: &Path) -> io::Result<(Arc<SimDirectory>, String)> {
        self.check_accessible(path)?;
        Ok((self.find_directory(path.parent().unwrap())?, path_components(path).last().unwrap()))
    }

    fn record_created_kind(&self, path: &Path) {
        let relative_path =
            [DATA_DIRECTORY, SECOND_DIRECTORY].into_iter().find_map(|root| path.strip_prefix(root).ok());
        if let Some(relative_path) = relative_path.filter(|relative_path| !relative_path.as_os_str().is_empty()) {
            self.device.lock().created_kinds.insert(crate::file_kind_of(relative_path));
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let bytes = self.unlink(path)?.allocated_bytes();
        self.device.lock().release(bytes);
        Ok(())
    }

    /// Removes an entry from its directory and returns it, without freeing its space.
    fn unlink(&self, path: &Path) -> io::Result<DirectoryEntry> {
        self.device.lock().begin_change()?;
        let (directory, name) = self.parent_and_name(path)?;
        Ok(directory.lock().cached.remove(&name).ok_or(ErrorKind::NotFound)?)
    }
}

fn path_components(path: &Path) -> impl Iterator<Item = String> {
    path.iter().map(|name| name.to_string_lossy().into_owned()).filter(|name| name != "/" && name != ".")
}

impl Disk for SimDisk {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Arc<dyn File>> {
        let (directory, name) = self.parent_and_name(path)?;
        let names = &mut directory.lock().cached;
        if !names.contains_key(&name) {
            if mode == OpenMode::Existing {
                return Err(ErrorKind::NotFound.into());
            }
            self.device.lock().begin_change()?;
            self.record_created_kind(path);
        }
        let new_file = || DirectoryEntry::File(SimFile::new(&self.world, &self.device));
        let DirectoryEntry::File(file) = names.entry(name).or_insert_with(new_file) else {
            return Err(ErrorKind::IsADirectory.into());
        };
        if mode == OpenMode::Replace {
            file.truncate(0)?;
        }
        Ok(file.clone())
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.check_accessible(path)?;
        if self.find_directory(path).is_err() {
            self.create_dir_all(path.parent().unwrap())?;
            self.device.lock().begin_change()?;
            let (parent, name) = self.parent_and_name(path)?;
            self.record_created_kind(path);
            parent.lock().cached.entry(name).or_insert_with(|| DirectoryEntry::Directory(Arc::default()));
        }
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        self.check_accessible(directory)?;
        Ok(self.find_directory(directory)?.lock().cached.keys().cloned().collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (directory, name) = self.parent_and_name(to)?;
        let entry = self.unlink(from)?;
        let replaced_bytes = directory.lock().cached.insert(name, entry).map_or(0, |old| old.allocated_bytes());
        self.device.lock().release(replaced_bytes);
        self.record_created_kind(to);
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.remove(path)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.remove(path)
    }

    fn fsync_dir(&self, path: &Path) -> io::Result<()> {
        self.device.lock().begin_fsync()?;
        self.check_accessible(path)?;
        let directory = self.find_directory(path)?;
        let names = &mut *directory.lock();
        names.on_device.clone_from(&names.cached);
        Ok(())
    }

    /// Always succeeds, because only one process at a time runs on a simulated machine.
    fn lock(&self, _: &Path) -> io::Result<FileLock> {
        Ok(Box::new(()))
    }

    fn mount_id(&self, _: &Path) -> Option<u64> {
        Some(self.device.lock().remounts)
    }

    fn file_id(&self, path: &Path) -> io::Result<FileId> {
        self.open(path, OpenMode::Existing)?.id()
    }

    fn space(&self, path: &Path) -> io::Result<DiskSpace> {
        let total_bytes = 1 << 30;
        self.check_accessible(path)?;
        let usable_bytes = self.device.lock().free_bytes.map_or(total_bytes, |free| free as u64);
        Ok(DiskSpace { total_bytes, usable_bytes })
    }
}

/// The stand-in for sled. It saves its content at a clean close, and otherwise only after one change in five.
struct SimAppliedStore {
    world: Arc<World>,
    device: Arc<Mutex<Device>>,
    current: MemoryStore,
    saved: Arc<Mutex<MemoryStore>>,
}

impl AppliedStore for SimAppliedStore {
    fn records(&self) -> io::Result<Vec<KeyChange>> {
        self.current.records()
    }

    fn apply(&mut self, changes: &[KeyChange]) -> io::Result<()> {
        if self.device.lock().free_bytes == Some(0) {
            return Err(ErrorKind::StorageFull.into());
        }
        self.current.apply(changes)?;
        if self.world.random(0..5) == 0 {
            self.saved.lock().clone_from(&self.current);
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        *self.saved.lock() = self.current;
        Ok(())
    }
}
