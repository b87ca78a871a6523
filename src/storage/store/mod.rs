//! All of a broker's logs: placing new ones, deleting them, their checkpoints, and the directories that fail.

mod open;
mod relocation;

use std::io::{ErrorKind, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use floodmark_config::TopicConfig;
use floodmark_host::{Disk, DiskError, DiskResult, IoContext, OpenMode};
use floodmark_wire::{BrokerEpoch, Offset, PartitionId};
use parking_lot::Mutex;

pub(crate) use open::parse_log_directory;
pub use open::{Recovered, Shortfall};
pub use relocation::Relocation;

use crate::checkpoint::{self, Checkpoints};
use crate::directory::IDENTITY_FILE;
use crate::{Checkpoint, Log, LogName, Resources, last_life};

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
}

#[derive(Default)]
struct DirectoryState {
    logs: usize,
    checkpoints: Checkpoints,
    checkpoints_changed: bool,
    trash: Vec<PathBuf>,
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
        log.void_reads();
        log.segments.clear();
        (log.unsynced, log.marks, log.saved_marks) = Default::default();
        if directory.has_failed() {
            return Ok(());
        }
        let trash = directory.path.join(self.passing_name(log, TRASH_SUFFIX));
        let renamed = self.resources.disk.rename(&log.directory, &trash).during("rename", &log.directory);
        let mut state = directory.state.lock();
        state.logs -= 1;
        state.checkpoints_changed |= state.checkpoints.remove(&log.name).is_some();
        match renamed {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            // Even a new name can take room, and deleting is how a full disk gets some.
            Err(error) if error.is_full() => {
                self.resources.disk.remove_dir_all(&log.directory).during("remove", &log.directory)
            }
            renamed => renamed.map(|()| state.trash.push(trash)).or_else(|error| self.contain(&directory.path, error)),
        }
    }

    /// Takes a log out of use, and keeps its files. Returns where, which is where they were if their directory fails.
    pub fn set_aside(&self, log: Log) -> DiskResult<PathBuf> {
        {
            let state = &mut *self.directory_of(&log).state.lock();
            state.logs -= 1;
            state.checkpoints_changed |= state.checkpoints.remove(&log.name).is_some();
        }
        self.set_files_aside(log)
    }

    fn set_files_aside(&self, log: Log) -> DiskResult<PathBuf> {
        if !self.is_offline(&log) {
            match self.rename_as_stray(&log.directory) {
                Ok(stray) => return Ok(stray),
                Err(error) => self.contain(log.data_directory(), error)?,
            }
        }
        Ok(log.directory)
    }

    fn passing_name(&self, log: &Log, suffix: &str) -> String {
        let PartitionId { topic, index } = log.name.id;
        format!("{topic}.{index}.{}{suffix}", self.next_serial.fetch_add(1, SeqCst))
    }

    fn rename_as_stray(&self, path: &Path) -> DiskResult<PathBuf> {
        let (disk, directory) = (&self.resources.disk, path.parent().unwrap_or(path));
        let taken = disk.list(directory).during("list", directory)?;
        let free = (0..)
            .map(|number| format!("{number}.stray"))
            .find(|name| taken.binary_search(name).is_err())
            .unwrap_or_default();
        let stray = directory.join(free);
        disk.rename(path, &stray).during("rename", path).map(|()| stray)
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
        let checkpoint = Checkpoint { synced_end: log.fully_synced_end(), high_watermark };
        let mut state = self.directory_of(log).state.lock();
        state.checkpoints_changed |= state.checkpoints.insert(log.name.clone(), checkpoint) != Some(checkpoint);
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
        match self.save_checkpoints() {
            // With none at all, the next start checks everything.
            Err(error) if error.is_full() => self.each_directory(checkpoint::discard),
            saved => saved,
        }
    }

    /// The first step after the controller has heard what recovery found. Until then the evidence stays on disk.
    pub fn mark_running(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.lower_checkpoints()?;
        let marked =
            self.each_directory(|disk, path| last_life::mark_running(disk, path, epoch, self.boot_id.as_deref()));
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
            let failed = Vec::from_iter(self.directories().filter(|(_, works)| !works).map(|(path, _)| path));
            self.working().for_each(|witness| drop(last_life::note_outages(disk, &witness.path, &failed)));
        }
        true
    }

    /// Looks for a directory that has gone or cannot be read, which no write need have come upon.
    pub fn check_directories(&self) {
        for Directory { path, .. } in self.working().filter(|_| self.directories.len() > 1) {
            let file = path.join(IDENTITY_FILE);
            match self.resources.disk.open(&file, OpenMode::Existing).during("open", &file) {
                Err(error) if error.is_outage() || error.kind() == ErrorKind::NotFound => {
                    self.give_up(path, &error);
                }
                _ => {}
            }
        }
    }

    /// An error that costs only the directory at `path` is no failure of the job as a whole.
    fn contain(&self, path: &Path, error: DiskError) -> DiskResult<()> {
        let is_contained = (error.is_outage() || error.kind() == ErrorKind::NotFound) && self.give_up(path, &error);
        if is_contained { Ok(()) } else { Err(error) }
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
    fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }
}
