//! All of a broker's logs: finding them at start, placing new ones, deleting them, and their checkpoints.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{Disk, DiskResult, IoContext, OpenMode};
use floodmark_wire::{BrokerEpoch, Offset, PartitionId, TopicId};
use parking_lot::Mutex;

use crate::checkpoint::{self, Checkpoints};
use crate::last_life::{self, Ending, LastLife};
use crate::log::TOPIC_ID_FILE;
use crate::{Checkpoint, Condition, Log, LogName, Resources};

const TRASH_SUFFIX: &str = "-delete";
const PROBE_FILE: &str = "room-probe";
/// A full disk counts as having room again once it takes this much.
const PROBE_BYTES: usize = 1 << 20;

pub struct LogStore {
    resources: Arc<Resources>,
    directories: Vec<Directory>,
    boot_id: Option<String>,
    /// Held while checkpoint files are written.
    saving: Mutex<()>,
}

struct Directory {
    path: PathBuf,
    state: Mutex<DirectoryState>,
}

#[derive(Default)]
struct DirectoryState {
    logs: usize,
    checkpoints: Checkpoints,
    checkpoints_changed: bool,
    trash: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Recovered {
    /// Each log that has a directory, with its checkpointed high watermark.
    pub logs: Vec<(Log, Offset)>,
    pub last_life: Option<LastLife>,
    pub shortfalls: BTreeMap<LogName, Shortfall>,
}

/// How a log came back shorter than it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// Something was wrong with it, and it still reaches as far as is known to have been synced.
    Torn,
    /// It ends at `found`, or is gone, and was synced up to `expected`.
    Lost { expected: Offset, found: Offset },
}

/// The topic and the partition that a directory's name stands for.
pub(crate) fn parse_log_directory(name: &str) -> Option<(&str, i32)> {
    let (topic, digits) = name.rsplit_once('-')?;
    let index: i32 = digits.parse().ok()?;
    (!topic.is_empty() && index.to_string() == digits).then_some((topic, index))
}

fn is_trash(name: &str) -> bool {
    let parts = name.strip_suffix(TRASH_SUFFIX).and_then(|rest| rest.split_once('.'));
    parts.is_some_and(|(topic, index)| topic.parse::<TopicId>().is_ok() && index.parse::<i32>().is_ok())
}

impl LogStore {
    /// Recovers every log under `paths`. Indexes are rebuilt as `defaults` says, since no topic is known yet.
    pub fn open(
        resources: Arc<Resources>,
        paths: &[PathBuf],
        defaults: &Arc<TopicConfig>,
        boot_id: Option<String>,
        now_ms: i64,
    ) -> DiskResult<(Self, Recovered)> {
        let directories = paths.iter().map(|path| Directory { path: path.clone(), state: Mutex::default() }).collect();
        let store = Self { resources, directories, boot_id, saving: Mutex::default() };
        let (mut recovered, mut lives) = (Recovered::default(), Vec::new());
        for directory in &store.directories {
            lives.push(store.recover_directory(directory, defaults, now_ms, &mut recovered)?);
        }
        store.resources.close_files();
        recovered.last_life = lives.into_iter().reduce(LastLife::combine).flatten();
        Ok((store, recovered))
    }

    fn recover_directory(
        &self,
        Directory { path, state }: &Directory,
        defaults: &Arc<TopicConfig>,
        now_ms: i64,
        recovered: &mut Recovered,
    ) -> DiskResult<Option<LastLife>> {
        let (disk, state) = (&self.resources.disk, &mut *state.lock());
        let saved = checkpoint::load(&**disk, path)?;
        let last_life = LastLife::take(&**disk, path, self.boot_id.as_deref())?.filter(|_| saved.is_some());
        let (saved, is_clean) = (saved.unwrap_or_default(), last_life.is_some_and(|life| life.ending == Ending::Clean));
        let durable_end = |saved: &Checkpoint| if is_clean { saved.synced_end } else { saved.recovery_point() };

        for entry in disk.list(path).during("list", path)? {
            if is_trash(&entry) {
                state.trash.push(path.join(&entry));
            }
            let Some(name) = self.identify_log(path, &entry, &saved)? else { continue };
            let saved = saved.get(&name).copied().unwrap_or_default();
            let mut log = Log::new(&self.resources, path, name.clone(), defaults.clone());
            // The last life may have ended in a failed sync, which leaves pages in the cache that the disk never got.
            if last_life.is_none() {
                log.drop_cache()?;
            }
            let condition = log.recover(durable_end(&saved), now_ms)?;
            if condition != Condition::Whole {
                recovered.shortfalls.insert(name.clone(), Shortfall::Torn);
            }
            // A rebuilt log may have a wrong epoch anywhere, and must let its leader cut there.
            let high_watermark = if condition == Condition::Rebuilt { Offset(0) } else { saved.high_watermark };
            let high_watermark = high_watermark.clamp(log.start_offset(), log.end_offset());
            state.logs += 1;
            state.checkpoints.insert(name, Checkpoint { synced_end: log.synced_end(), high_watermark });
            recovered.logs.push((log, high_watermark));
        }

        let ends: BTreeMap<_, _> = recovered.logs.iter().map(|(log, _)| (log.name(), log.end_offset())).collect();
        for (name, expected) in saved.iter().map(|(name, saved)| (name, durable_end(saved))) {
            let found = ends.get(name).copied().unwrap_or_default();
            if found < expected {
                recovered.shortfalls.insert(name.clone(), Shortfall::Lost { expected, found });
            }
        }
        state.checkpoints_changed = state.checkpoints != saved || saved.is_empty();
        Ok(last_life)
    }

    /// Which log an entry of a data directory is, if any.
    fn identify_log(&self, directory: &Path, entry: &str, saved: &Checkpoints) -> DiskResult<Option<LogName>> {
        let Some((topic, index)) = parse_log_directory(entry) else { return Ok(None) };
        let (disk, path) = (&self.resources.disk, directory.join(entry));
        let content = match disk.read(&path.join(TOPIC_ID_FILE), 1 << 16) {
            Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => return Ok(None),
            content => content?,
        };
        let name = content.and_then(|content| Log::parse_topic_id(&content));
        let name = name.map(|id| LogName { id: PartitionId::new(id, index), topic: topic.into() });
        let is_contradicted = |name: &LogName| {
            !saved.contains_key(name) && saved.keys().any(|other| other.id.index == index && *other.topic == *topic)
        };
        if let Some(name) = name.filter(|name| !is_contradicted(name)) {
            return Ok(Some(name));
        }
        // The power failed before this log's first sync, or a file is damaged. With a wrong id it would be taken for
        // a deleted topic's.
        let taken = disk.list(directory).during("list", directory)?;
        let free = (0..).map(|number| format!("{number}.stray")).find(|name| !taken.contains(name)).unwrap_or_default();
        tracing::warn!("{} has no {TOPIC_ID_FILE} that can be believed, and is set aside as {free}", path.display());
        disk.rename(&path, &directory.join(free)).during("rename", &path)?;
        Ok(None)
    }

    /// An empty log in the directory that has the fewest. Nothing is written yet.
    pub fn create(&self, name: LogName, config: Arc<TopicConfig>) -> Log {
        let directory = self.directories.iter().min_by_key(|directory| directory.state.lock().logs);
        let directory = directory.expect("a broker has a data directory");
        directory.state.lock().logs += 1;
        Log::new(&self.resources, &directory.path, name, config)
    }

    /// Frees the log's name at once, and leaves the log empty. [`Self::empty_trash`] frees its space.
    pub fn delete(&self, log: &mut Log) -> DiskResult<()> {
        let directory = self.directory_of(log);
        log.void_reads();
        log.segments.clear();
        (log.unsynced, log.marks, log.saved_marks) = Default::default();
        let PartitionId { topic, index } = log.name.id;
        let trash = directory.path.join(format!("{topic}.{index}{TRASH_SUFFIX}"));
        let renamed = self.resources.disk.rename(&log.directory, &trash).during("rename", &log.directory);
        let mut state = directory.state.lock();
        state.logs -= 1;
        state.checkpoints_changed |= state.checkpoints.remove(&log.name).is_some();
        match renamed {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            // Even a new name can take room, and deleting is how a full disk gets some.
            Err(error) if error.is_full() => {
                self.resources.disk.remove_dir_all(&log.directory).during("remove", &log.directory)
            }
            renamed => renamed.map(|()| state.trash.push(trash)),
        }
    }

    pub fn empty_trash(&self) -> DiskResult<()> {
        for directory in &self.directories {
            let trash = std::mem::take(&mut directory.state.lock().trash);
            trash.iter().try_for_each(|path| self.resources.disk.remove_dir_all(path).during("remove", path))?;
        }
        Ok(())
    }

    /// Takes note of where a log stands, for the next [`Self::save_checkpoints`].
    pub fn note_checkpoint(&self, log: &Log, high_watermark: Offset) {
        if !log.has_directory() {
            return;
        }
        let checkpoint = Checkpoint { synced_end: log.synced_end(), high_watermark };
        let mut state = self.directory_of(log).state.lock();
        state.checkpoints_changed |= state.checkpoints.insert(log.name.clone(), checkpoint) != Some(checkpoint);
    }

    pub fn save_checkpoints(&self) -> DiskResult<()> {
        let _saving = self.saving.lock();
        for Directory { path, state } in &self.directories {
            let changed = {
                let mut state = state.lock();
                std::mem::take(&mut state.checkpoints_changed).then(|| state.checkpoints.clone())
            };
            if let Some(checkpoints) = changed {
                checkpoint::save(&*self.resources.disk, path, &checkpoints)
                    .inspect_err(|_| state.lock().checkpoints_changed = true)?;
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

    fn each_directory(&self, job: impl Fn(&(dyn Disk + 'static), &Path) -> DiskResult<()>) -> DiskResult<()> {
        self.directories.iter().try_for_each(|directory| job(&*self.resources.disk, &directory.path))
    }

    fn directory_of(&self, log: &Log) -> &Directory {
        let holds_log = |directory: &&Directory| log.directory.parent() == Some(&directory.path);
        self.directories.iter().find(holds_log).expect("every log comes from this store")
    }
}
