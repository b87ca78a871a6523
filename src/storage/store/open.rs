//! Finding and recovering a broker's logs at start.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::{BrokerEpoch, Offset, PartitionId};
use parking_lot::Mutex;

use super::commit_points::CommitPoints;
use super::identify::{FolderIdentity, KnownLogs};
use super::{FUTURE_SUFFIX, LogStore, StoreDirectory, StrayReason, TRASH_SUFFIX};
use crate::checkpoint::{self, Checkpoints};
use crate::last_shutdown::{LastShutdown, ShutdownKind, is_recorded_as_failed};
use crate::{ExpectedLogState, Log, LogName, LogResources, RecoveryOutcome};

#[derive(Default)]
pub struct RecoveredLogs {
    /// Each log that has a directory, with its checkpointed high watermark.
    pub logs: Vec<(Log, Offset)>,
    pub last_shutdown: Option<LastShutdown>,
    /// The broker's epoch in each directory that has a marker of its last life.
    pub broker_epochs_by_directory: BTreeMap<PathBuf, BrokerEpoch>,
    pub losses: BTreeMap<PartitionId, RecoveryLoss>,
    /// Whether a log that was not found may have existed: some directory cannot say how that life ended, or has a folder
    /// that cannot be identified.
    pub may_lack_logs: bool,
}

/// How a log came back shorter than it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryLoss {
    /// Something was wrong with it, and it still reaches as far as is known to have been synced.
    Torn,
    /// It ends at `found`, or is gone, and was synced up to `expected`.
    Lost { expected: Offset, found: Offset },
}

/// What one directory holds.
struct DirectoryContents {
    last_shutdown: Option<LastShutdown>,
    logs: Vec<(Log, RecoveryOutcome)>,
    checkpoints: Checkpoints,
    commit_points: BTreeMap<PartitionId, Offset>,
    /// The copies that were on their way here from another directory.
    future_logs: Vec<(PartitionId, PathBuf)>,
    /// Whether a partition's folder was set aside because nothing says whose it is.
    has_unidentified_log: bool,
}

impl DirectoryContents {
    fn expected_state(&self, name: &LogName) -> ExpectedLogState {
        let checkpoint = self.checkpoints.get(name).copied();
        let saved = checkpoint.unwrap_or_default();
        let has_stopped_cleanly = self.last_shutdown.is_some_and(|life| life.kind == ShutdownKind::Clean);
        let recovery_point = if has_stopped_cleanly { saved.flushed_end } else { saved.recovery_point() };
        ExpectedLogState { recovery_point, flushed_end: recovery_point.max(self.commit_point(name.id)), checkpoint }
    }

    fn commit_point(&self, id: PartitionId) -> Offset {
        self.commit_points.get(&id).copied().unwrap_or_default()
    }

    /// How far each log is known to have been synced, whether it was found or not.
    fn flushed_ends(&self) -> impl Iterator<Item = (PartitionId, Offset)> {
        let checkpointed = self.checkpoints.keys().map(|name| (name.id, self.expected_state(name).flushed_end));
        self.commit_points.iter().map(|(&id, &offset)| (id, offset)).chain(checkpointed)
    }
}

/// The partition of a folder named `<topic id>.<n>.<serial>` and then `suffix`.
fn parse_temporary_folder_name(name: &str, suffix: &str) -> Option<PartitionId> {
    let [topic, index, serial] = Vec::from_iter(name.strip_suffix(suffix)?.split('.')).try_into().ok()?;
    str::parse::<i64>(serial).ok()?;
    Some(PartitionId::new(str::parse(topic).ok()?, str::parse(index).ok()?))
}

impl LogStore {
    /// Recovers every log under `paths`, but for those of them that have `failed`. Indexes are rebuilt as `defaults`
    /// says, since no topic is known yet.
    pub fn open(
        resources: Arc<LogResources>,
        paths: &[PathBuf],
        failed: &[PathBuf],
        defaults: &Arc<TopicConfig>,
        boot_id: Option<String>,
        now_ms: i64,
    ) -> DiskResult<(Self, RecoveredLogs)> {
        let directory = |path: &PathBuf| StoreDirectory {
            path: path.clone(),
            has_failed: failed.contains(path).into(),
            state: Mutex::default(),
            commit_points: CommitPoints::new(path),
        };
        let store = Self {
            resources,
            directories: paths.iter().map(directory).collect(),
            boot_id,
            checkpoint_lock: Mutex::default(),
            failure_lock: Mutex::default(),
            next_serial: now_ms.into(),
        };
        let mut all = Vec::new();
        for directory in store.online_directories() {
            match store.read_directory(directory, defaults, now_ms) {
                Ok(found) => all.push((directory, found)),
                Err(error) if error.is_directory_failure() && store.take_directory_offline(&directory.path, &error) => {
                }
                Err(error) => return Err(error),
            }
        }
        let recovered = store.merge_directories(all)?;
        store.resources.close_files();
        Ok((store, recovered))
    }

    fn read_directory(
        &self,
        directory: &StoreDirectory,
        defaults: &Arc<TopicConfig>,
        now_ms: i64,
    ) -> DiskResult<DirectoryContents> {
        let disk = &*self.resources.disk;
        let path = &directory.path;
        let saved = checkpoint::load(disk, path)?;
        let had_failed = self
            .online_directories()
            .any(|witness| witness.path != *path && is_recorded_as_failed(disk, &witness.path, path));
        let last_life = LastShutdown::read_and_remove_markers(disk, path, self.boot_id.as_deref())?
            .filter(|_| saved.is_some() && !had_failed);
        let saved = saved.unwrap_or_default();
        let commit_points = directory.commit_points.load(disk)?;
        let known = KnownLogs::new(&saved, &commit_points);
        let commit_points = commit_points.iter().map(|point| (point.id, point.offset)).collect();
        let mut found = DirectoryContents {
            last_shutdown: last_life,
            logs: Vec::new(),
            checkpoints: saved,
            commit_points,
            future_logs: Vec::new(),
            has_unidentified_log: false,
        };
        for entry in disk.list(path).during("list", path)? {
            if parse_temporary_folder_name(&entry, TRASH_SUFFIX).is_some() {
                directory.state.lock().trash.push(path.join(&entry));
            }
            found
                .future_logs
                .extend(parse_temporary_folder_name(&entry, FUTURE_SUFFIX).map(|id| (id, path.join(&entry))));
            self.load_stray(directory, &entry)?;
            let name = match self.identify_log(directory, &entry, &known)? {
                FolderIdentity::Log(name) => name,
                FolderIdentity::Stray => {
                    found.has_unidentified_log = true;
                    continue;
                }
                FolderIdentity::NoLog => continue,
            };
            let mut log = Log::new(&self.resources, path, name, defaults.clone());
            // The last life may have ended in a failed sync, which leaves pages in the cache that the disk never got.
            if last_life.is_none() {
                log.drop_page_cache()?;
            }
            let condition = log.recover(found.expected_state(log.name()), now_ms)?;
            found.logs.push((log, condition));
        }
        Ok(found)
    }

    /// Holds the directories against each other, and each log against its checkpoint and its commit point.
    fn merge_directories(&self, mut all: Vec<(&StoreDirectory, DirectoryContents)>) -> DiskResult<RecoveredLogs> {
        let last_life =
            all.iter().filter_map(|(_, found)| found.last_shutdown).max_by_key(|life| (life.epoch, life.kind));
        let is_in_step =
            |found: &DirectoryContents| found.last_shutdown.map(|life| life.epoch) == last_life.map(|life| life.epoch);
        let marked_epoch = |(directory, found): &(&StoreDirectory, DirectoryContents)| {
            Some((directory.path.clone(), found.last_shutdown?.epoch))
        };
        let mut recovered = RecoveredLogs {
            last_shutdown: last_life,
            broker_epochs_by_directory: all.iter().filter_map(marked_epoch).collect(),
            may_lack_logs: all.iter().any(|(_, found)| !is_in_step(found) || found.has_unidentified_log),
            ..RecoveredLogs::default()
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
            let (directory, found) = &all[at];
            let id = log.name.id;
            if ends.contains_key(&id) {
                self.quarantine_folder(directory, &log.directory, Some(id), StrayReason::SecondCopy)?;
                continue;
            }
            if condition != RecoveryOutcome::Intact || !is_in_step {
                recovered.losses.insert(id, RecoveryLoss::Torn);
            }
            // A rebuilt log may have a wrong epoch anywhere, and must let its leader cut there.
            let mut high_watermark = log.start_offset();
            if condition != RecoveryOutcome::EpochsRebuilt {
                let checkpointed =
                    found.checkpoints.get(&log.name).map(|saved| saved.high_watermark).unwrap_or_default();
                high_watermark = checkpointed.max(found.commit_point(id)).clamp(log.start_offset(), log.end_offset());
            }
            directory.commit_points.raise(&log.name, high_watermark.min(found.expected_state(&log.name).flushed_end));
            let state = &mut *directory.state.lock();
            state.log_count += 1;
            state.checkpoints.insert(log.name.clone(), log.checkpoint(high_watermark));
            ends.insert(id, log.end_offset());
            recovered.logs.push((log, high_watermark));
        }

        for (directory, found) in &all {
            for (id, expected) in found.flushed_ends() {
                let found = ends.get(&id).copied().unwrap_or_default();
                if found < expected {
                    recovered.losses.insert(id, RecoveryLoss::Lost { expected, found });
                }
            }
            let state = &mut *directory.state.lock();
            state.checkpoints_changed = state.checkpoints != found.checkpoints || found.checkpoints.is_empty();
        }
        for (directory, found) in &all {
            self.clean_up_future_logs(directory, &found.future_logs, &recovered)?;
        }
        Ok(recovered)
    }

    /// An unfinished copy goes only if the log that it was made from is there, and has lost nothing.
    fn clean_up_future_logs(
        &self,
        directory: &StoreDirectory,
        futures: &[(PartitionId, PathBuf)],
        recovered: &RecoveredLogs,
    ) -> DiskResult<()> {
        for (id, path) in futures {
            let original = recovered.logs.iter().map(|(log, _)| log).find(|log| log.name.id == *id);
            let has_lost_records = matches!(recovered.losses.get(id), Some(RecoveryLoss::Lost { .. }));
            if original.is_some_and(|log| log.first_damage().is_none()) && !has_lost_records {
                directory.state.lock().trash.push(path.clone());
            } else {
                self.quarantine_folder(directory, path, Some(*id), StrayReason::UnfinishedMove)?;
            }
        }
        Ok(())
    }
}
