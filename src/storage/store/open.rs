//! Finding and recovering a broker's logs at start.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::{Offset, PartitionId, TopicId};
use parking_lot::Mutex;

use super::{Directory, FUTURE_SUFFIX, LogStore, TRASH_SUFFIX};
use crate::checkpoint::{self, Checkpoints};
use crate::last_life::{Ending, LastLife, saw_outage};
use crate::log::TOPIC_ID_FILE;
use crate::{Checkpoint, Condition, Log, LogName, Resources};

#[derive(Default)]
pub struct Recovered {
    /// Each log that has a directory, with its checkpointed high watermark.
    pub logs: Vec<(Log, Offset)>,
    pub last_life: Option<LastLife>,
    pub shortfalls: BTreeMap<LogName, Shortfall>,
    /// Whether some directory cannot say how that life ended, so that a log which was not found may have been in it.
    pub may_lack_logs: bool,
}

/// How a log came back shorter than it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// Something was wrong with it, and it still reaches as far as is known to have been synced.
    Torn,
    /// It ends at `found`, or is gone, and was synced up to `expected`.
    Lost { expected: Offset, found: Offset },
}

/// What one directory holds.
struct Found {
    last_life: Option<LastLife>,
    logs: Vec<(Log, Condition)>,
    saved: Checkpoints,
}

impl Found {
    /// How far a log is known to have been synced.
    fn durable_end(&self, name: &LogName) -> Offset {
        let (saved, ending) =
            (self.saved.get(name).copied().unwrap_or_default(), self.last_life.map(|life| life.ending));
        if ending == Some(Ending::Clean) { saved.synced_end } else { saved.recovery_point() }
    }
}

/// The topic and the partition that a directory's name stands for.
pub(crate) fn parse_log_directory(name: &str) -> Option<(&str, i32)> {
    let (topic, digits) = name.rsplit_once('-')?;
    let index: i32 = digits.parse().ok()?;
    (!topic.is_empty() && index.to_string() == digits).then_some((topic, index))
}

fn is_trash(name: &str) -> bool {
    let parts =
        name.strip_suffix(TRASH_SUFFIX).or(name.strip_suffix(FUTURE_SUFFIX)).and_then(|rest| rest.split_once('.'));
    parts.is_some_and(|(topic, numbers)| {
        topic.parse::<TopicId>().is_ok() && numbers.split('.').all(|number| number.parse::<i64>().is_ok())
    })
}

impl LogStore {
    /// Recovers every log under `paths`, but for those of them that have `failed`. Indexes are rebuilt as `defaults`
    /// says, since no topic is known yet.
    pub fn open(
        resources: Arc<Resources>,
        paths: &[PathBuf],
        failed: &[PathBuf],
        defaults: &Arc<TopicConfig>,
        boot_id: Option<String>,
        now_ms: i64,
    ) -> DiskResult<(Self, Recovered)> {
        let directory = |path: &PathBuf| Directory {
            path: path.clone(),
            has_failed: failed.contains(path).into(),
            state: Mutex::default(),
        };
        let store = Self {
            resources,
            directories: paths.iter().map(directory).collect(),
            boot_id,
            saving: Mutex::default(),
            giving_up: Mutex::default(),
            next_serial: now_ms.into(),
        };
        let mut all = Vec::new();
        for directory in store.working() {
            match store.read_directory(directory, defaults, now_ms) {
                Ok(found) => all.push((directory, found)),
                Err(error) if error.is_outage() && store.give_up(&directory.path, &error) => {}
                Err(error) => return Err(error),
            }
        }
        let recovered = store.take_stock(all)?;
        store.resources.close_files();
        Ok((store, recovered))
    }

    fn read_directory(
        &self,
        Directory { path, state, .. }: &Directory,
        defaults: &Arc<TopicConfig>,
        now_ms: i64,
    ) -> DiskResult<Found> {
        let disk = &self.resources.disk;
        let saved = checkpoint::load(&**disk, path)?;
        let had_failed =
            self.working().any(|witness| witness.path != *path && saw_outage(&**disk, &witness.path, path));
        let last_life =
            LastLife::take(&**disk, path, self.boot_id.as_deref())?.filter(|_| saved.is_some() && !had_failed);
        let mut found = Found { last_life, logs: Vec::new(), saved: saved.unwrap_or_default() };
        for entry in disk.list(path).during("list", path)? {
            if is_trash(&entry) {
                state.lock().trash.push(path.join(&entry));
            }
            let Some(name) = self.identify_log(path, &entry, &found.saved)? else { continue };
            let mut log = Log::new(&self.resources, path, name, defaults.clone());
            // The last life may have ended in a failed sync, which leaves pages in the cache that the disk never got.
            if last_life.is_none() {
                log.drop_cache()?;
            }
            let condition = log.recover(found.durable_end(log.name()), now_ms)?;
            found.logs.push((log, condition));
        }
        Ok(found)
    }

    /// Holds the directories against each other, and each log against its checkpoint.
    fn take_stock(&self, mut all: Vec<(&Directory, Found)>) -> DiskResult<Recovered> {
        let last_life =
            all.iter().filter_map(|(_, found)| found.last_life).max_by_key(|life| (life.epoch, life.ending));
        let is_in_step = |found: &Found| found.last_life.map(|life| life.epoch) == last_life.map(|life| life.epoch);
        let mut recovered = Recovered {
            last_life,
            may_lack_logs: !all.iter().all(|(_, found)| is_in_step(found)),
            ..Recovered::default()
        };

        // A log is there twice after a crash at the end of its move, or once a directory that had failed is back.
        let mut logs = Vec::new();
        for (at, (_, found)) in all.iter_mut().enumerate() {
            let is_in_step = is_in_step(found);
            logs.extend(found.logs.drain(..).map(|(log, condition)| (is_in_step, log, condition, at)));
        }
        logs.sort_by_key(|(is_in_step, log, ..)| std::cmp::Reverse((*is_in_step, log.end())));
        let mut ends = BTreeMap::new();
        for (is_in_step, log, condition, at) in logs {
            let ((directory, found), name) = (&all[at], log.name().clone());
            if ends.contains_key(&name) {
                let (path, kept) = (log.directory.clone(), self.set_files_aside(log)?);
                tracing::warn!(
                    "{} is a second copy of its log; its files are kept in {}",
                    path.display(),
                    kept.display()
                );
                continue;
            }
            if condition != Condition::Whole || !is_in_step {
                recovered.shortfalls.insert(name.clone(), Shortfall::Torn);
            }
            // A rebuilt log may have a wrong epoch anywhere, and must let its leader cut there.
            let saved = found.saved.get(&name).filter(|_| condition != Condition::Rebuilt).copied().unwrap_or_default();
            let high_watermark = saved.high_watermark.clamp(log.start_offset(), log.end_offset());
            let state = &mut *directory.state.lock();
            state.logs += 1;
            state.checkpoints.insert(name.clone(), Checkpoint { synced_end: log.fully_synced_end(), high_watermark });
            ends.insert(name, log.end_offset());
            recovered.logs.push((log, high_watermark));
        }

        for (directory, found) in &all {
            for name in found.saved.keys() {
                let (expected, found) = (found.durable_end(name), ends.get(name).copied().unwrap_or_default());
                if found < expected {
                    recovered.shortfalls.insert(name.clone(), Shortfall::Lost { expected, found });
                }
            }
            let state = &mut *directory.state.lock();
            state.checkpoints_changed = state.checkpoints != found.saved || found.saved.is_empty();
        }
        Ok(recovered)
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
        let kept = self.rename_as_stray(&path)?;
        tracing::warn!(
            "{} has no {TOPIC_ID_FILE} that can be believed; its files are kept in {}",
            path.display(),
            kept.display()
        );
        Ok(None)
    }
}
