//! All of a broker's logs: placing new ones, deleting them, their checkpoints, and the directories that fail.

mod commit_points;
mod identify;
mod open;
mod relocation;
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
pub use identify::parse_log_directory;
pub use open::{Recovered, Shortfall};
pub use relocation::Relocation;
pub use strays::{Stray, StrayReason};

use crate::checkpoint::{self, Checkpoints};
use crate::directory::{IDENTITY_COPY_FILE, IDENTITY_FILE};
use crate::{Log, LogName, Resources, last_life};

const TRASH_SUFFIX: &str = "-delete";
/// That of a copy which is on its way from another directory.
const FUTURE_SUFFIX: &str = "-future";
const PROBE_FILE: &str = "room-probe";
/// A full disk counts as having room again once it takes this much.
const PROBE_BYTES: usize = 1 << 20;

pub struct LogStore {
    resources: Arc<Resources>,
    directories: Vec<Directory>,
    boot_id: Option<String>,
    /// Held while checkpoint files are written.
    saving: Mutex<()>,
    /// So that two failures at once do not each count on the other's directory.
    giving_up: Mutex<()>,
    /// Keeps passing names apart, since a log can come and go twice before the trash is emptied.
    next_serial: AtomicI64,
}

struct Directory {
    path: PathBuf,
    /// Final, for this life. Nothing in it is touched again.
    has_failed: AtomicBool,
    state: Mutex<DirectoryState>,
    commit_points: CommitPoints,
}

#[derive(Default)]
struct DirectoryState {
    logs: usize,
    checkpoints: Checkpoints,
    checkpoints_changed: bool,
    trash: Vec<PathBuf>,
    strays: Vec<Stray>,
}

impl LogStore {
    /// An empty log in the `preferred` directory, or else in the one that has the fewest. Nothing is written yet.
    pub fn create(&self, name: LogName, config: Arc<TopicConfig>, preferred: Option<&Path>) -> Log {
        let rank = |directory: &&Directory| {
            (directory.has_failed(), preferred != Some(&directory.path), directory.state.lock().logs)
        };
        let directory = self.directories.iter().min_by_key(rank).expect("a broker has a data directory");
        directory.state.lock().logs += 1;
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
        log.forget_files();
        if directory.has_failed() {
            return Ok(());
        }
        let trash = directory.path.join(self.passing_name(log, TRASH_SUFFIX));
        let renamed = self.resources.disk.rename(&log.directory, &trash).during("rename", &log.directory);
        directory.forget(&log.name);
        match renamed {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            // Even a new name can take room, and deleting is how a full disk gets some.
            Err(error) if error.is_full() => {
                self.resources.disk.remove_dir_all(&log.directory).during("remove", &log.directory)
            }
            Err(error) => self.contain(&directory.path, error),
            Ok(()) => {
                directory.state.lock().trash.push(trash);
                Ok(())
            }
        }
    }

    fn passing_name(&self, log: &Log, suffix: &str) -> String {
        let PartitionId { topic, index } = log.name.id;
        format!("{topic}.{index}.{}{suffix}", self.next_serial.fetch_add(1, SeqCst))
    }

    pub fn empty_trash(&self) -> DiskResult<()> {
        let mut outcome = Ok(());
        for directory in self.working() {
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
    pub fn note_checkpoint(&self, log: &Log, high_watermark: Offset) {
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
    pub fn note_commit_point(&self, log: &Log, high_watermark: Offset) {
        self.directory_of(log).commit_points.raise(&log.name, high_watermark.min(log.synced_records_end()));
    }

    pub fn save_checkpoints(&self) -> DiskResult<()> {
        let _saving = self.saving.lock();
        for Directory { path, state, .. } in self.working() {
            let changed = {
                let mut state = state.lock();
                std::mem::take(&mut state.checkpoints_changed).then(|| state.checkpoints.clone())
            };
            if let Some(checkpoints) = changed {
                checkpoint::save(&*self.resources.disk, path, &checkpoints)
                    .inspect_err(|_| state.lock().checkpoints_changed = true)
                    .or_else(|error| self.contain(path, error))?;
            }
        }
        Ok(())
    }

    pub fn close_files(&self) {
        self.resources.close_files();
    }

    /// Makes sure that no checkpoint on disk is ahead of its log, as it must before that log is written to again.
    pub fn lower_checkpoints(&self) -> DiskResult<()> {
        {
            // Another caller may be in the middle of the sync that this one needs.
            let _saving = self.saving.lock();
            for directory in self.working() {
                directory.commit_points.sync_lowerings().or_else(|error| self.contain(&directory.path, error))?;
            }
        }
        match self.save_checkpoints() {
            // With none at all, the next start checks everything.
            Err(error) if error.is_full() => self.each_directory(checkpoint::discard),
            saved => saved,
        }
    }

    /// The first step after the controller has heard what recovery found. Until then the evidence stays on disk.
    pub fn mark_running(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.lower_checkpoints()?;
        for directory in self.working() {
            directory
                .commit_points
                .start(&*self.resources.disk)
                .or_else(|error| self.contain(&directory.path, error))?;
        }
        let marked = self.each_directory(|disk, path| {
            last_life::mark_running(disk, path, epoch, self.boot_id.as_deref())?;
            last_life::note_outages(disk, path, &self.failed_paths())
        });
        marked.or_else(|error| if error.is_full() { Ok(()) } else { Err(error) })
    }

    /// After a failed sync, so that the next start trusts nothing about this life.
    pub fn unmark_running(&self) -> DiskResult<()> {
        self.each_directory(last_life::unmark_running)
    }

    /// The last step of a clean stop: every log has been synced and noted, and none will be written again.
    pub fn mark_clean_stop(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.save_checkpoints()?;
        self.each_directory(|disk, path| last_life::mark_clean_stop(disk, path, epoch))
    }

    /// Whether every directory takes a write of some size.
    pub fn has_room(&self) -> bool {
        let probe = |disk: &(dyn Disk + 'static), directory: &Path| {
            let path = directory.join(PROBE_FILE);
            let file = disk.open(&path, OpenMode::Replace).during("create", &path)?;
            let written = file.write_all_at(&mut [IoSlice::new(&vec![0; PROBE_BYTES])], 0).during("write", &path);
            disk.discard(&path).and(written)
        };
        self.each_directory(probe).is_ok()
    }

    /// Each directory, with whether it works.
    pub fn directories(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.directories.iter().map(|directory| (&*directory.path, !directory.has_failed()))
    }

    pub fn is_offline(&self, log: &Log) -> bool {
        self.directories.len() > 1 && self.directory_of(log).has_failed()
    }

    /// Goes on without the directory at `path`. Returns false, and changes nothing, if it is the last that works.
    pub fn give_up(&self, path: &Path, cause: &DiskError) -> bool {
        let _alone = self.giving_up.lock();
        let Some(directory) = self.working().find(|directory| directory.path == path) else { return true };
        if self.working().count() == 1 {
            return false;
        }
        directory.has_failed.store(true, SeqCst);
        tracing::error!("{} has failed, and its replicas are offline until it is mended: {cause}", path.display());
        let disk = &*self.resources.disk;
        if last_life::unmark_running(disk, path).is_err() {
            let failed = self.failed_paths();
            self.working().for_each(|witness| drop(last_life::note_outages(disk, &witness.path, &failed)));
        }
        true
    }

    /// Looks for a directory that has gone or cannot be read, which no write need have come upon. Fails if the last has gone.
    pub fn check_directories(&self) -> DiskResult<()> {
        for Directory { path, .. } in self.working() {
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
                Err(error) if error.kind() == ErrorKind::NotFound => self.contain(path, error)?,
                Err(error) if error.is_outage() => drop(self.give_up(path, &error)),
                _ => {}
            }
        }
        Ok(())
    }

    /// An error that costs only the directory at `path` is no failure of the job as a whole.
    fn contain(&self, path: &Path, error: DiskError) -> DiskResult<()> {
        let is_contained = (error.is_outage() || error.kind() == ErrorKind::NotFound) && self.give_up(path, &error);
        if is_contained { Ok(()) } else { Err(error) }
    }

    fn failed_paths(&self) -> Vec<&Path> {
        self.directories().filter(|(_, works)| !works).map(|(path, _)| path).collect()
    }

    fn working(&self) -> impl Iterator<Item = &Directory> {
        self.directories.iter().filter(|directory| !directory.has_failed())
    }

    fn each_directory(&self, job: impl Fn(&(dyn Disk + 'static), &Path) -> DiskResult<()>) -> DiskResult<()> {
        self.working().try_for_each(|Directory { path, .. }| {
            job(&*self.resources.disk, path).or_else(|error| self.contain(path, error))
        })
    }

    fn directory_of(&self, log: &Log) -> &Directory {
        let holds_log = |directory: &&Directory| log.data_directory() == directory.path;
        self.directories.iter().find(holds_log).expect("every log comes from this store")
    }
}

impl Directory {
    /// For a log that is no longer here. [`LogStore::lower_checkpoints`] makes that durable.
    fn forget(&self, name: &LogName) {
        self.commit_points.lower(name.id, Offset(0));
        let state = &mut *self.state.lock();
        state.logs -= 1;
        state.checkpoints_changed |= state.checkpoints.remove(name).is_some();
    }

    fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }
}

impl Log {
    /// Leaves the log empty, with nothing to sync, for when its folder is about to go.
    fn forget_files(&mut self) {
        self.void_reads();
        self.segments.clear();
        self.kept.clear();
        self.unsynced = Default::default();
        self.marks = Default::default();
        self.saved_marks = Default::default();
    }
}
