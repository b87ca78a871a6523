//! All of a broker's logs: placing new ones, deleting them, their checkpoints, and the directories that fail.

mod commit_points;
mod directory_move;
mod identify;
mod open;
mod strays;

use std::io::{ErrorKind, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use floodmark_config::TopicConfig;
use floodmark_host::{Disk, DiskError, DiskResult, IoContext, OpenMode};
use floodmark_wire::{BrokerEpoch, Offset, PartitionId};
use parking_lot::Mutex;

use commit_points::CommitPoints;
pub use directory_move::LogDirectoryMove;
pub use identify::parse_log_directory;
pub use open::{RecoveredLogs, RecoveryLoss};
pub use strays::{StrayLog, StrayReason};

use crate::checkpoint::{self, Checkpoints};
use crate::directory::{IDENTITY_COPY_FILE, IDENTITY_FILE};
use crate::{Log, LogName, LogResources, last_shutdown};

const TRASH_SUFFIX: &str = "-delete";
/// That of a copy which is on its way from another directory.
const FUTURE_SUFFIX: &str = "-future";
const FREE_SPACE_PROBE_FILE: &str = "room-probe";
/// A full disk counts as having room again once it takes this much.
const FREE_SPACE_PROBE_BYTES: usize = 1 << 20;

pub struct LogStore {
    resources: Arc<LogResources>,
    directories: Vec<StoreDirectory>,
    boot_id: Option<String>,
    /// Held while checkpoint files are written.
    checkpoint_lock: Mutex<()>,
    /// So that two failures at once do not each count on the other's directory.
    failure_lock: Mutex<()>,
    /// Keeps passing names apart, since a log can come and go twice before the trash is emptied.
    next_serial: AtomicI64,
}

struct StoreDirectory {
    path: PathBuf,
    /// Final, for this life. Nothing in it is touched again.
    has_failed: AtomicBool,
    state: Mutex<DirectoryState>,
    commit_points: CommitPoints,
}

#[derive(Default)]
struct DirectoryState {
    log_count: usize,
    checkpoints: Checkpoints,
    checkpoints_changed: bool,
    trash: Vec<PathBuf>,
    strays: Vec<StrayLog>,
}

impl LogStore {
    /// An empty log in the `preferred` directory, or else in the one that has the fewest. Nothing is written yet.
    pub fn create(&self, name: LogName, config: Arc<TopicConfig>, preferred: Option<&Path>) -> Log {
        let rank = |directory: &&StoreDirectory| {
            (directory.has_failed(), preferred != Some(&directory.path), directory.state.lock().log_count)
        };
        let directory = self.directories.iter().min_by_key(rank).expect("a broker has a data directory");
        directory.state.lock().log_count += 1;
        Log::new(&self.resources, &directory.path, name, config)
    }

    /// A stand-in for a log that was not found, if there is a failed directory that it may be in.
    pub fn create_offline(&self, name: LogName, config: Arc<TopicConfig>) -> Option<Log> {
        let directory = self.directories.iter().find(|directory| directory.has_failed())?;
        Some(Log::new(&self.resources, &directory.path, name, config))
    }

    /// Frees the log's name at once, and leaves the log empty. [`Self::empty_trash`] frees its space.
    pub fn delete(&self, log: &mut Log) -> DiskResult<()> {
        let directory = self.directory_of(log);
        log.detach_from_files();
        if directory.has_failed() {
            return Ok(());
        }
        let trash = directory.path.join(self.temporary_folder_name(log, TRASH_SUFFIX));
        let renamed = self.resources.disk.rename(&log.directory, &trash).during("rename", &log.directory);
        directory.unregister_log(&log.name);
        match renamed {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            // Even a new name can take room, and deleting is how a full disk gets some.
            Err(error) if error.is_full() => {
                self.resources.disk.remove_dir_all(&log.directory).during("remove", &log.directory)
            }
            Err(error) => self.handle_directory_error(&directory.path, error),
            Ok(()) => {
                directory.state.lock().trash.push(trash);
                Ok(())
            }
        }
    }

    fn temporary_folder_name(&self, log: &Log, suffix: &str) -> String {
        let PartitionId { topic, index } = log.name.id;
        format!("{topic}.{index}.{}{suffix}", self.next_serial.fetch_add(1, SeqCst))
    }

    pub fn empty_trash(&self) -> DiskResult<()> {
        let mut outcome = Ok(());
        for directory in self.online_directories() {
            let trash = std::mem::take(&mut directory.state.lock().trash);
            for path in trash {
                if let Err(error) = self.resources.disk.remove_dir_all(&path).during("remove", &path)
                    && error.kind() != std::io::ErrorKind::NotFound
                {
                    directory.state.lock().trash.push(path);
                    outcome = outcome.and(Err(error));
                }
            }
        }
        outcome
    }

    /// Takes note of where a log stands, for the next [`Self::save_checkpoints`].
    pub fn update_checkpoint(&self, log: &Log, high_watermark: Offset) {
        if !log.has_directory() {
            return;
        }
        let checkpoint = log.checkpoint(high_watermark);
        let directory = self.directory_of(log);
        directory.commit_points.lower(log.name.id, high_watermark);
        let mut state = directory.state.lock();
        state.checkpoints_changed |= state.checkpoints.insert(log.name.clone(), checkpoint) != Some(checkpoint);
    }

    /// For whenever a log's high watermark or its synced end has risen. This writes to the page cache alone.
    pub fn update_commit_point(&self, log: &Log, high_watermark: Offset) {
        self.directory_of(log).commit_points.raise(&log.name, high_watermark.min(log.flushed_records_end()));
    }

    pub fn save_checkpoints(&self) -> DiskResult<()> {
        let _saving = self.checkpoint_lock.lock();
        for StoreDirectory { path, state, .. } in self.online_directories() {
            let changed = {
                let mut state = state.lock();
                std::mem::take(&mut state.checkpoints_changed).then(|| state.checkpoints.clone())
            };
            if let Some(checkpoints) = changed {
                checkpoint::save(&*self.resources.disk, path, &checkpoints)
                    .inspect_err(|_| state.lock().checkpoints_changed = true)
                    .or_else(|error| self.handle_directory_error(path, error))?;
            }
        }
        Ok(())
    }

    pub fn close_files(&self) {
        self.resources.close_files();
    }

    /// Makes sure that no checkpoint on disk is ahead of its log, as it must before that log is written to again.
    pub fn flush_lowered_checkpoints(&self) -> DiskResult<()> {
        {
            // Another caller may be in the middle of the sync that this one needs.
            let _saving = self.checkpoint_lock.lock();
            for directory in self.online_directories() {
                directory
                    .commit_points
                    .flush_lowerings()
                    .or_else(|error| self.handle_directory_error(&directory.path, error))?;
            }
        }
        match self.save_checkpoints() {
            // With none at all, the next start checks everything.
            Err(error) if error.is_full() => self.for_each_online_directory(checkpoint::discard),
            saved => saved,
        }
    }

    /// The first step after the controller has heard what recovery found. Until then the evidence stays on disk.
    pub fn mark_running(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.flush_lowered_checkpoints()?;
        for directory in self.online_directories() {
            directory
                .commit_points
                .rewrite_and_open(&*self.resources.disk)
                .or_else(|error| self.handle_directory_error(&directory.path, error))?;
        }
        let marked = self.for_each_online_directory(|disk, path| {
            last_shutdown::mark_running(disk, path, epoch, self.boot_id.as_deref())?;
            last_shutdown::record_failed_directories(disk, path, &self.failed_paths())
        });
        marked.or_else(|error| if error.is_full() { Ok(()) } else { Err(error) })
    }

    /// After a failed sync, so that the next start trusts nothing about this life.
    pub fn unmark_running(&self) -> DiskResult<()> {
        self.for_each_online_directory(last_shutdown::unmark_running)
    }

    /// The last step of a clean stop: every log has been synced and noted, and none will be written again.
    pub fn mark_clean_stop(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.save_checkpoints()?;
        self.for_each_online_directory(|disk, path| last_shutdown::mark_clean_stop(disk, path, epoch))
    }

    /// Whether every directory takes a write of some size.
    pub fn has_free_space(&self) -> bool {
        let probe = |disk: &(dyn Disk + 'static), directory: &Path| {
            let path = directory.join(FREE_SPACE_PROBE_FILE);
            let file = disk.open(&path, OpenMode::Replace).during("create", &path)?;
            let written =
                file.write_all_at(&mut [IoSlice::new(&vec![0; FREE_SPACE_PROBE_BYTES])], 0).during("write", &path);
            disk.remove_if_exists(&path).and(written)
        };
        self.for_each_online_directory(probe).is_ok()
    }

    /// Each directory, with whether it works.
    pub fn directories(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.directories.iter().map(|directory| (&*directory.path, !directory.has_failed()))
    }

    pub fn is_offline(&self, log: &Log) -> bool {
        self.directories.len() > 1 && self.directory_of(log).has_failed()
    }

    /// Goes on without the directory at `path`. Returns false, and changes nothing, if it is the last that works.
    pub fn take_directory_offline(&self, path: &Path, cause: &DiskError) -> bool {
        let _alone = self.failure_lock.lock();
        let Some(directory) = self.online_directories().find(|directory| directory.path == path) else { return true };
        if self.online_directories().count() == 1 {
            return false;
        }
        directory.has_failed.store(true, SeqCst);
        tracing::error!("{} has failed, and its replicas are offline until it is mended: {cause}", path.display());
        let disk = &*self.resources.disk;
        if last_shutdown::unmark_running(disk, path).is_err() {
            let failed = self.failed_paths();
            self.online_directories()
                .for_each(|witness| drop(last_shutdown::record_failed_directories(disk, &witness.path, &failed)));
        }
        true
    }

    /// Looks for a directory that has gone or cannot be read, which no write need have come upon. Fails if the last has gone.
    pub fn check_directories(&self) -> DiskResult<()> {
        for StoreDirectory { path, .. } in self.online_directories() {
            let open = |name| {
                let file = path.join(name);
                self.resources.disk.open(&file, OpenMode::Existing).during("open", &file)
            };
            // The next start restores either file from the other.
            let opened = match open(IDENTITY_COPY_FILE) {
                Err(error) if error.kind() == ErrorKind::NotFound => open(IDENTITY_FILE),
                opened => opened,
            };
            match opened {
                Err(error) if error.kind() == ErrorKind::NotFound => self.handle_directory_error(path, error)?,
                Err(error) if error.is_directory_failure() => drop(self.take_directory_offline(path, &error)),
                _ => {}
            }
        }
        Ok(())
    }

    /// An error that costs only the directory at `path` is no failure of the job as a whole.
    fn handle_directory_error(&self, path: &Path, error: DiskError) -> DiskResult<()> {
        let is_contained = (error.is_directory_failure() || error.kind() == ErrorKind::NotFound)
            && self.take_directory_offline(path, &error);
        if is_contained { Ok(()) } else { Err(error) }
    }

    fn failed_paths(&self) -> Vec<&Path> {
        self.directories().filter(|(_, works)| !works).map(|(path, _)| path).collect()
    }

    fn online_directories(&self) -> impl Iterator<Item = &StoreDirectory> {
        self.directories.iter().filter(|directory| !directory.has_failed())
    }

    fn for_each_online_directory(
        &self,
        job: impl Fn(&(dyn Disk + 'static), &Path) -> DiskResult<()>,
    ) -> DiskResult<()> {
        self.online_directories().try_for_each(|StoreDirectory { path, .. }| {
            job(&*self.resources.disk, path).or_else(|error| self.handle_directory_error(path, error))
        })
    }

    fn directory_of(&self, log: &Log) -> &StoreDirectory {
        let holds_log = |directory: &&StoreDirectory| log.data_directory() == directory.path;
        self.directories.iter().find(holds_log).expect("every log comes from this store")
    }
}

impl StoreDirectory {
    /// For a log that is no longer here. [`LogStore::lower_checkpoints`] makes that durable.
    fn unregister_log(&self, name: &LogName) {
        self.commit_points.lower(name.id, Offset(0));
        let state = &mut *self.state.lock();
        state.log_count -= 1;
        state.checkpoints_changed |= state.checkpoints.remove(name).is_some();
    }

    fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }
}

impl Log {
    /// Leaves the log empty, with nothing to sync, for when its folder is about to go.
    fn detach_from_files(&mut self) {
        self.invalidate_reads();
        self.segments.clear();
        self.quarantined.clear();
        self.unflushed = Default::default();
        self.cleaner_checkpoint = Default::default();
        self.saved_cleaner_checkpoint = Default::default();
    }
}
