//! All of a broker's logs: finding them at start, placing new ones, deleting them, and their checkpoints.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskError, DiskResult, IoContext};
use floodmark_wire::{BrokerEpoch, Offset, PartitionId, TopicId};
use parking_lot::Mutex;

use crate::checkpoint::{self, Checkpoints};
use crate::log::TOPIC_ID_FILE;
use crate::{Checkpoint, Log, LogName, Resources};

/// Holds the broker's epoch. It is written after everything else is synced, and removed before anything is touched.
const CLEAN_STOP_FILE: &str = "clean-stop";
const TRASH_SUFFIX: &str = "-delete";

pub struct LogStore {
    resources: Arc<Resources>,
    directories: Vec<Directory>,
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

pub struct Recovered {
    /// Each log that has a directory, with its checkpointed high watermark.
    pub logs: Vec<(Log, Offset)>,
    /// The broker's last epoch, if it stopped cleanly and every log is as it was left.
    pub clean_stop_epoch: Option<BrokerEpoch>,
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
        now_ms: i64,
    ) -> DiskResult<(Self, Recovered)> {
        let directories = paths.iter().map(|path| Directory { path: path.clone(), state: Mutex::default() }).collect();
        let store = Self { resources, directories, saving: Mutex::default() };
        let (mut logs, mut epochs) = (Vec::new(), Vec::new());
        for directory in &store.directories {
            epochs.push(store.recover_directory(directory, defaults, now_ms, &mut logs)?);
        }
        store.save_checkpoints()?;
        store.resources.close_files();
        let clean_stop_epoch = epochs.iter().copied().reduce(|one, other| one.filter(|_| one == other)).flatten();
        Ok((store, Recovered { logs, clean_stop_epoch }))
    }

    fn recover_directory(
        &self,
        Directory { path, state }: &Directory,
        defaults: &Arc<TopicConfig>,
        now_ms: i64,
        logs: &mut Vec<(Log, Offset)>,
    ) -> DiskResult<Option<BrokerEpoch>> {
        let (disk, state) = (&self.resources.disk, &mut *state.lock());
        let saved = checkpoint::load(&**disk, path)?;
        let clean_stop_epoch = self.take_clean_stop(path)?.filter(|_| saved.is_some());
        let saved = saved.unwrap_or_default();
        let durable_end = |saved: &Checkpoint| clean_stop_epoch.map_or(saved.recovery_point(), |_| saved.synced_end);

        for entry in disk.list(path).during("list", path)? {
            if is_trash(&entry) {
                state.trash.push(path.join(&entry));
            }
            let Some(name) = self.identify_log(path, &entry, &saved)? else { continue };
            let saved = saved.get(&name).copied().unwrap_or_default();
            let mut log = Log::new(&self.resources, path, name.clone(), defaults.clone());
            log.recover(durable_end(&saved), now_ms)?;
            let high_watermark = saved.high_watermark.clamp(log.start_offset(), log.end_offset());
            state.logs += 1;
            state.checkpoints.insert(name, Checkpoint { synced_end: log.synced_end(), high_watermark });
            logs.push((log, high_watermark));
        }

        let mut is_whole = true;
        for (name, saved) in &saved {
            let found = state.checkpoints.get(name).map_or(Offset(0), |found| found.synced_end);
            if found < durable_end(saved) && clean_stop_epoch.is_some() {
                tracing::error!("{name} held records up to offset {}, and now ends at {found}", durable_end(saved));
                is_whole = false;
            }
        }
        state.checkpoints_changed = state.checkpoints != saved || saved.is_empty();
        Ok(clean_stop_epoch.filter(|_| is_whole))
    }

    fn take_clean_stop(&self, directory: &Path) -> DiskResult<Option<BrokerEpoch>> {
        let (disk, marker) = (&self.resources.disk, directory.join(CLEAN_STOP_FILE));
        let Some(content) = disk.read(&marker, 1 << 16)? else { return Ok(None) };
        disk.discard(&marker)?;
        disk.sync_parent(&marker)?;
        Ok(String::from_utf8_lossy(&content).trim().parse().ok().map(BrokerEpoch))
    }

    /// Which log an entry of a data directory is, if any.
    fn identify_log(&self, directory: &Path, entry: &str, saved: &Checkpoints) -> DiskResult<Option<LogName>> {
        let Some((topic, index)) = parse_log_directory(entry) else { return Ok(None) };
        let (disk, path) = (&self.resources.disk, directory.join(entry));
        let content = match disk.read(&path.join(TOPIC_ID_FILE), 1 << 16) {
            Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => return Ok(None),
            content => content?,
        };
        if let Some(id) = content.and_then(|content| Log::parse_topic_id(&content)) {
            return Ok(Some(LogName { id: PartitionId::new(id, index), topic: topic.into() }));
        }
        if let Some((name, _)) =
            saved.iter().find(|(name, saved)| name.to_string() == entry && saved.synced_end > Offset(0))
        {
            let problem = format!("it should hold the lines \"version: 0\" and \"topic_id: {}\"", name.id.topic);
            return Err(DiskError::damaged(&path.join(TOPIC_ID_FILE), problem));
        }
        // Most likely the power failed before this log's first sync. Nothing says whose it is, so it is not deleted.
        let taken = disk.list(directory).during("list", directory)?;
        let free = (0..).map(|number| format!("{number}.stray")).find(|name| !taken.contains(name)).unwrap_or_default();
        tracing::warn!("{} has no readable {TOPIC_ID_FILE}, and is set aside as {free}", path.display());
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
        log.unsynced = Default::default();
        let PartitionId { topic, index } = log.name.id;
        let trash = directory.path.join(format!("{topic}.{index}{TRASH_SUFFIX}"));
        let renamed = self.resources.disk.rename(&log.directory, &trash);
        let mut state = directory.state.lock();
        state.logs -= 1;
        state.checkpoints_changed |= state.checkpoints.remove(&log.name).is_some();
        match renamed {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            renamed => renamed.during("rename", &log.directory).map(|()| state.trash.push(trash)),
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

    /// The last step of a clean stop: every log has been synced and noted, and none will be written again.
    pub fn mark_clean_stop(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        self.save_checkpoints()?;
        let mark = |directory: &Directory| {
            self.resources.disk.replace(&directory.path.join(CLEAN_STOP_FILE), format!("{epoch}\n").as_bytes())
        };
        self.directories.iter().try_for_each(mark)
    }

    fn directory_of(&self, log: &Log) -> &Directory {
        let holds_log = |directory: &&Directory| log.directory.parent() == Some(&directory.path);
        self.directories.iter().find(holds_log).expect("every log comes from this store")
    }
}
