//! [`LogStore`], like Kafka's `LogManager`: places new logs in the directories of `log.dirs`, deletes logs, saves their
//! checkpoints, and takes failed directories offline.

mod commit_points;
mod directory_list;
mod directory_move;
mod identify;
mod open;
mod previous_incarnation;
mod quarantined_writes;
mod strays;
mod wal_replay;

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
use crate::directory::check_is_present;
use crate::wal::WalState;
use crate::{Log, LogCheckpoint, LogName, LogResources, WriteAheadLog, last_shutdown};

/// The suffix of a deleted log's folder until its files are removed.
const TRASH_SUFFIX: &str = "-delete";
/// The suffix of a future log: an unfinished copy of a log that is moving here from another directory.
const FUTURE_SUFFIX: &str = "-future";
const FREE_SPACE_PROBE_FILE: &str = "room-probe";
/// A full disk counts as having free space again once a write of this size succeeds.
const FREE_SPACE_PROBE_BYTES: usize = 1 << 20;

/// A broker's log directories. The store does not own the logs: the caller does, and passes them in.
pub struct LogStore {
    resources: Arc<LogResources>,
    directories: Vec<StoreDirectory>,
    boot_id: Option<String>,
    /// Held while checkpoint files are written.
    checkpoint_lock: Mutex<()>,
    /// Held while a directory is taken offline, so that two that fail at once do not each count on the other one
    /// working.
    failure_lock: Mutex<()>,
    /// Makes temporary folder names unique, since a log can be created and deleted twice before the trash is emptied.
    next_serial: AtomicI64,
}

/// One entry of `log.dirs`.
struct StoreDirectory {
    path: PathBuf,
    /// Once set, this stays set until the broker restarts, and nothing in the directory is touched again.
    has_failed: AtomicBool,
    state: Mutex<DirectoryState>,
    commit_points: CommitPoints,
    wal: Arc<WriteAheadLog>,
}

#[derive(Default)]
struct DirectoryState {
    log_count: usize,
    checkpoints: Checkpoints,
    checkpoints_changed: bool,
    /// Whether a log has been deleted since the directory's entries were last flushed.
    has_unflushed_deletion: bool,
    /// The folders that [`LogStore::empty_trash`] is to remove.
    trash: Vec<PathBuf>,
    strays: Vec<StrayLog>,
}

/// Parses a folder name of the form `<topic id>.<partition>.<serial><suffix>`.
fn parse_temporary_folder_name(name: &str, suffix: &str) -> Option<PartitionId> {
    let [topic, index, serial] = Vec::from_iter(name.strip_suffix(suffix)?.split('.')).try_into().ok()?;
    str::parse::<i64>(serial).ok()?;
    Some(PartitionId::new(str::parse(topic).ok()?, str::parse(index).ok()?))
}

impl LogStore {
    /// Creates an empty log in the `preferred` directory, or else in the online directory that has the fewest logs.
    /// Nothing is written to disk yet.
    pub fn create(&self, name: LogName, config: Arc<TopicConfig>, preferred: Option<&Path>) -> Log {
        self.create_avoiding(&[], name, config, preferred)
    }

    /// Like [`Self::create`], but uses a `cordoned` directory only if no other works.
    pub fn create_avoiding(
        &self,
        cordoned: &[PathBuf],
        name: LogName,
        config: Arc<TopicConfig>,
        preferred: Option<&Path>,
    ) -> Log {
        let rank = |directory: &&StoreDirectory| {
            let path = &directory.path;
            (directory.has_failed(), cordoned.contains(path), preferred != Some(path), directory.state.lock().log_count)
        };
        let directory = self.directories.iter().min_by_key(rank).expect("a broker has a data directory");
        directory.state.lock().log_count += 1;
        self.new_log(directory, name, config)
    }

    fn new_log(&self, directory: &StoreDirectory, name: LogName, config: Arc<TopicConfig>) -> Log {
        let mut log = Log::new(&self.resources, &directory.path, name, config);
        log.wal = WalState::new(&directory.wal, self.resources.wal_partition_bytes);
        log
    }

    /// Creates a placeholder for a log that was not found and may be in a failed directory. Returns `None` if no
    /// directory has failed.
    pub fn create_offline(&self, name: LogName, config: Arc<TopicConfig>) -> Option<Log> {
        let directory = self.directories.iter().find(|directory| directory.has_failed())?;
        Some(Log::new(&self.resources, &directory.path, name, config))
    }

    /// Moves the log's folder to the trash, which frees its name at once, and leaves `log` empty. [`Self::empty_trash`]
    /// frees the space. Call [`Self::flush_lowered_checkpoints`] before another log takes the name.
    pub fn delete(&self, log: &mut Log) -> DiskResult<()> {
        let directory = self.directory_of(log);
        log.detach_from_files();
        if directory.has_failed() {
            return Ok(());
        }
        let trash = directory.path.join(self.temporary_folder_name(log, TRASH_SUFFIX));
        let renamed = self.resources.disk.rename(&log.folder.path, &trash).during("rename", &log.folder.path);
        directory.unregister_log(&log.name);
        directory.state.lock().has_unflushed_deletion = true;
        match renamed {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            // Even a rename can need free space, and deleting a topic is how a full disk gets some.
            Err(error) if error.is_full() => {
                self.resources.disk.remove_dir_all(&log.folder.path).during("remove", &log.folder.path)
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

    /// Removes the folders of deleted logs. Those that fail stay for the next call, and the first error is returned.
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

    /// Updates the log's checkpoint in memory, for the next [`Self::save_checkpoints`]. Also lowers its commit point if
    /// the high watermark has fallen below it.
    pub fn update_checkpoint(&self, log: &Log, high_watermark: Offset) {
        if !log.has_directory() {
            return;
        }
        let checkpoint = LogCheckpoint::describe(log, high_watermark);
        let directory = self.directory_of(log);
        directory.commit_points.lower(log.name.id, high_watermark);
        let mut state = directory.state.lock();
        let previous = state.checkpoints.insert(log.name.clone(), checkpoint);
        state.checkpoints_changed |= previous != Some(checkpoint);
    }

    /// Raises the log's commit point. Call this whenever its high watermark or its flushed end has risen. It writes
    /// only to the page cache.
    pub fn update_commit_point(&self, log: &Log, high_watermark: Offset) {
        self.directory_of(log).commit_points.raise(&log.name, high_watermark.min(log.flushed_records_end()));
    }

    /// Writes the checkpoint files of each directory whose checkpoints have changed.
    pub fn save_checkpoints(&self) -> DiskResult<()> {
        let _guard = self.checkpoint_lock.lock();
        for StoreDirectory { path, state, .. } in self.online_directories() {
            let changed = {
                let mut state = state.lock();
                std::mem::take(&mut state.checkpoints_changed).then(|| state.checkpoints.clone())
            };
            if let Some(checkpoints) = changed
                && let Err(error) = checkpoint::save(&*self.resources.disk, path, &checkpoints)
            {
                state.lock().checkpoints_changed = true;
                self.handle_directory_error(path, error)?;
            }
        }
        Ok(())
    }

    pub fn close_files(&self) {
        self.resources.close_files();
    }

    /// Makes sure that no checkpoint or commit point on disk is ahead of its log. This must happen after a log is
    /// truncated or deleted, before it is written to again.
    pub fn flush_lowered_checkpoints(&self) -> DiskResult<()> {
        {
            // Another caller may be in the middle of the fsync that this one needs, so wait for it.
            let _guard = self.checkpoint_lock.lock();
            for directory in self.online_directories() {
                directory
                    .flush_deletions(&*self.resources.disk)
                    .and_then(|()| directory.commit_points.flush_lowerings())
                    .or_else(|error| self.handle_directory_error(&directory.path, error))?;
            }
        }
        match self.save_checkpoints() {
            // Removing the checkpoints needs no free space, and makes the next startup check everything.
            Err(error) if error.is_full() => self.for_each_online_directory(checkpoint::discard),
            saved => saved,
        }
    }

    /// Writes the `running` markers, and replaces the old checkpoints and commit points. Call this as soon as the
    /// controller has been told what recovery found. Until then the old files stay, as evidence of any loss.
    pub fn mark_running(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.flush_lowered_checkpoints()?;
        for directory in self.online_directories() {
            directory
                .commit_points
                .rewrite_and_open(&*self.resources.disk)
                .and_then(|()| quarantined_writes::mark_registered(&*self.resources.disk, directory))
                .or_else(|error| self.handle_directory_error(&directory.path, error))?;
        }
        // This comes before the markers, since a startup that finds a marker expects a write-ahead log. A broker can do
        // without one, which it must on a full disk.
        match self.roll_wals() {
            Err(error) if error.is_full() && !error.is_failed_fsync() => {}
            rolled => rolled?,
        }
        self.save_directory_lists(epoch)?;
        let marked = self.for_each_online_directory(|disk, path| {
            last_shutdown::mark_running(disk, path, epoch, self.boot_id.as_deref())?;
            last_shutdown::record_failed_directories(disk, path, &self.failed_paths())
        });
        match marked {
            // A broker must be able to start on a full disk. A missing marker only makes the next startup more
            // cautious.
            Err(error) if error.is_full() => Ok(()),
            marked => marked,
        }
    }

    /// Removes the `running` markers. Call this after a failed fsync, so that the next startup does not trust the page
    /// cache.
    pub fn unmark_running(&self) -> DiskResult<()> {
        self.for_each_online_directory(last_shutdown::unmark_running)
    }

    /// The last step of a clean shutdown. Every log must have been flushed and given to [`Self::update_checkpoint`],
    /// and none may be written again.
    pub fn mark_clean_stop(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.for_each_online_wal(WriteAheadLog::close)?;
        self.save_checkpoints()?;
        self.remove_directory_lists()?;
        self.for_each_online_directory(|disk, path| last_shutdown::mark_clean_stop(disk, path, epoch))
    }

    /// Each directory's path and write-ahead log.
    pub fn wals(&self) -> impl Iterator<Item = (&Path, &Arc<WriteAheadLog>)> {
        self.directories.iter().map(|directory| (&*directory.path, &directory.wal))
    }

    /// Whether [`WriteAheadLog::needs_logs_flushed`] holds in any directory that is online.
    pub fn needs_logs_flushed(&self) -> bool {
        self.online_directories().any(|directory| directory.wal.needs_logs_flushed())
    }

    /// Starts a new file in each write-ahead log that has been used. Once the logs that pin the older files have been
    /// flushed, [`Self::trim_wals`] removes those. Only one of these two may run at a time.
    pub fn roll_wals(&self) -> DiskResult<()> {
        self.for_each_online_wal(WriteAheadLog::roll)
    }

    /// Removes the files of the write-ahead logs that no log needs any more.
    pub fn trim_wals(&self) -> DiskResult<()> {
        self.for_each_online_wal(WriteAheadLog::remove_unpinned_files)
    }

    /// Runs `job` in every directory, even if it fails in one, and returns the first error.
    fn for_each_online_wal(&self, job: fn(&WriteAheadLog) -> DiskResult<()>) -> DiskResult<()> {
        let mut outcome = Ok(());
        for StoreDirectory { path, wal, .. } in self.online_directories() {
            outcome = outcome.and(job(wal).or_else(|error| self.handle_directory_error(path, error)));
        }
        outcome
    }

    /// Whether every online directory accepts a write of [`FREE_SPACE_PROBE_BYTES`].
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

    /// Each directory's path, and whether it is online.
    pub fn directories(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.directories.iter().map(|directory| (&*directory.path, !directory.has_failed()))
    }

    /// Whether the log is in a directory that has failed.
    pub fn is_offline(&self, log: &Log) -> bool {
        self.directories.len() > 1 && self.directory_of(log).has_failed()
    }

    /// Stops using the directory at `path`. Returns false, and changes nothing, if it is the last one online.
    pub fn take_directory_offline(&self, path: &Path, cause: &DiskError) -> bool {
        let _guard = self.failure_lock.lock();
        let Some(directory) = self.online_directories().find(|directory| directory.path == path) else { return true };
        if self.online_directories().count() == 1 {
            return false;
        }
        directory.has_failed.store(true, SeqCst);
        tracing::error!(
            "{} has failed, and its replicas are offline until it is repaired and the node is restarted: {cause}",
            path.display()
        );
        let disk = &*self.resources.disk;
        if last_shutdown::unmark_running(disk, path).is_err() {
            let failed = self.failed_paths();
            // The marker could not be removed, so tell the next startup through the other directories to ignore it.
            for online in self.online_directories() {
                if let Err(error) = last_shutdown::record_failed_directories(disk, &online.path, &failed) {
                    tracing::debug!("could not record the failure of {}: {error}", path.display());
                }
            }
        }
        true
    }

    /// Takes offline any directory that has disappeared or become unreadable, which an idle broker would not otherwise
    /// notice. Fails if the last one has disappeared.
    pub fn check_directories(&self) -> DiskResult<()> {
        for StoreDirectory { path, .. } in self.online_directories() {
            match check_is_present(&*self.resources.disk, path) {
                Err(error) if error.kind() == ErrorKind::NotFound => self.handle_directory_error(path, error)?,
                Err(error) if error.is_directory_failure() => {
                    self.take_directory_offline(path, &error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes the directory at `path` offline if `error` means that it has failed. Returns the error if it means
    /// something else, or if no other directory is online.
    fn handle_directory_error(&self, path: &Path, error: DiskError) -> DiskResult<()> {
        let is_handled = (error.is_directory_failure() || error.kind() == ErrorKind::NotFound)
            && self.take_directory_offline(path, &error);
        if is_handled { Ok(()) } else { Err(error) }
    }

    fn failed_paths(&self) -> Vec<&Path> {
        self.directories().filter(|(_, is_online)| !is_online).map(|(path, _)| path).collect()
    }

    fn online_directories(&self) -> impl Iterator<Item = &StoreDirectory> {
        self.directories.iter().filter(|directory| !directory.has_failed())
    }

    fn for_each_online_directory(
        &self,
        job: impl Fn(&(dyn Disk + 'static), &Path) -> DiskResult<()>,
    ) -> DiskResult<()> {
        for StoreDirectory { path, .. } in self.online_directories() {
            if let Err(error) = job(&*self.resources.disk, path) {
                self.handle_directory_error(path, error)?;
            }
        }
        Ok(())
    }

    fn directory_of(&self, log: &Log) -> &StoreDirectory {
        let holds_log = |directory: &&StoreDirectory| log.data_directory() == directory.path;
        self.directories.iter().find(holds_log).expect("every log comes from this store")
    }
}

impl StoreDirectory {
    /// Makes the deletions of logs durable. Otherwise a power loss could bring back a folder whose name a new log has
    /// taken, and the new log's records in the write-ahead log would have nowhere to go.
    fn flush_deletions(&self, disk: &dyn Disk) -> DiskResult<()> {
        if !std::mem::take(&mut self.state.lock().has_unflushed_deletion) {
            return Ok(());
        }
        disk.fsync_dir(&self.path).during_fsync(&self.path)?;
        self.wal.commit()
    }

    /// Forgets a log that is no longer in this directory. [`LogStore::flush_lowered_checkpoints`] makes that durable.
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
