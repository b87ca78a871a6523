//! Finds and recovers a broker's logs at startup, and works out what they have lost.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskError, DiskResult, IoContext, try_map_in_parallel};
use floodmark_wire::{BrokerEpoch, Offset, PartitionId};
use parking_lot::Mutex;

use super::commit_points::CommitPoints;
use super::identify::FolderIdentity;
use super::previous_incarnation::PreviousIncarnation;
use super::wal_replay::WalReplay;
use super::{FUTURE_SUFFIX, LogStore, StoreDirectory, StrayReason, TRASH_SUFFIX, parse_temporary_folder_name};
use crate::last_shutdown::{LastShutdown, remove_markers};
use crate::recovery::drop_page_cache;
use crate::{Log, LogCheckpoint, LogResources, RecoveryOutcome, WriteAheadLog, recover_log};

/// What [`LogStore::open`] found.
#[derive(Default)]
pub struct RecoveredLogs {
    /// Each log that has a directory, with its checkpointed high watermark.
    pub logs: Vec<(Log, Offset)>,
    /// How the broker last stopped, going by the highest broker epoch and then the least safe marker.
    pub last_shutdown: Option<LastShutdown>,
    /// The broker epoch in each directory that has a valid shutdown marker.
    pub broker_epochs_by_directory: BTreeMap<PathBuf, BrokerEpoch>,
    pub losses: BTreeMap<PartitionId, RecoveryLoss>,
    /// The logs that were found in a directory that has no record of them, as when an operator has moved their folders.
    pub moved_logs: BTreeSet<PartitionId>,
    /// Whether a log that was not found may have existed. That is so if the directories disagree about the last broker
    /// epoch, or one has a partition folder that cannot be identified or a damaged write-ahead log.
    pub may_lack_logs: bool,
}

/// What a log may have lost since the broker last ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryLoss {
    /// The log was truncated or rebuilt, or its directory lacks the latest shutdown marker or part of its write-ahead
    /// log. It still reaches as far as is known to have been flushed.
    Torn,
    /// The log was flushed up to `expected`, but ends at `found`. That is offset 0 if the log is gone.
    Lost { expected: Offset, found: Offset },
}

/// What recovery found in one directory.
struct DirectoryContents<'a> {
    previous: PreviousIncarnation<'a>,
    logs: Vec<(Log, RecoveryOutcome)>,
    /// The unfinished copies of logs that were moving here from another directory.
    future_logs: Vec<(PartitionId, PathBuf)>,
    /// Whether a partition folder was quarantined because it could not be identified.
    has_unidentified_log: bool,
}

impl LogStore {
    /// Recovers every log in the directories `paths`, except in those that have `failed`. Indexes are rebuilt with the
    /// settings in `defaults`, since no topic's own are known yet.
    pub fn open(
        resources: Arc<LogResources>,
        paths: &[PathBuf],
        failed: &[PathBuf],
        defaults: &Arc<TopicConfig>,
        boot_id: Option<String>,
        now_ms: i64,
    ) -> DiskResult<(Self, RecoveredLogs)> {
        let disk = resources.disk.clone();
        let directory = |path: &PathBuf| StoreDirectory {
            path: path.clone(),
            has_failed: failed.contains(path).into(),
            state: Mutex::default(),
            commit_points: CommitPoints::new(path),
            // Serials that rise from one start to the next keep an old copy of a file from passing for a current one.
            wal: WriteAheadLog::new(&disk, path, now_ms.max(0)),
        };
        let store = Self {
            resources,
            directories: paths.iter().map(directory).collect(),
            boot_id,
            checkpoint_lock: Mutex::default(),
            failure_lock: Mutex::default(),
            next_serial: now_ms.into(),
        };
        // Each step ends in every directory before the next begins, since a replay may write into another directory.
        let load = |directory| PreviousIncarnation::load(&store, directory);
        let mut all_previous =
            store.map_directories(store.online_directories().collect(), |directory| directory, load)?;
        store.refuse_folders_without_their_wal(&all_previous)?;
        let unmark = |previous: &PreviousIncarnation<'_>| remove_markers(&*disk, &previous.directory.path);
        store.map_directories(all_previous.iter().collect(), |previous| previous.directory, unmark)?;
        all_previous.retain(|previous| !previous.directory.has_failed());
        let replay = |previous| WalReplay { store: &store, previous, all_previous: &all_previous }.run();
        store.map_directories(all_previous.iter().collect(), |previous| previous.directory, replay)?;
        all_previous.retain(|previous| !previous.directory.has_failed());
        let recover = |previous| store.recover_directory(previous, defaults, now_ms);
        let directories = store.map_directories(all_previous, |previous| previous.directory, recover)?;
        let recovered = store.merge_directories(directories)?;
        store.resources.close_files();
        Ok((store, recovered))
    }

    /// Runs `step` on every one of `items` at once. A directory that fails is taken offline, and gives no result.
    fn map_directories<'a, T: Send, R: Send>(
        &self,
        items: Vec<T>,
        directory_of: fn(&T) -> &'a StoreDirectory,
        step: impl Fn(T) -> DiskResult<R> + Sync,
    ) -> DiskResult<Vec<R>> {
        let run_step = |item| Ok::<_, DiskError>((directory_of(&item), step(item)));
        let mut results = Vec::new();
        for (directory, result) in try_map_in_parallel(items, self.resources.disk.parallelism(), run_step)? {
            match result {
                Ok(result) => results.push(result),
                Err(error) if error.is_directory_failure() && self.take_directory_offline(&directory.path, &error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(results)
    }

    /// How many threads recover the logs of one directory. Each has a few files open, besides the cached ones.
    pub(super) fn recovery_threads(&self) -> usize {
        const DESCRIPTORS_PER_THREAD: usize = 16;
        let disk = &self.resources.disk;
        disk.parallelism().min(disk.max_descriptors() / DESCRIPTORS_PER_THREAD / self.directories.len())
    }

    /// Recovers the logs in one directory, and finds its trash, future logs and strays.
    fn recover_directory<'a>(
        &self,
        mut previous: PreviousIncarnation<'a>,
        defaults: &Arc<TopicConfig>,
        now_ms: i64,
    ) -> DiskResult<DirectoryContents<'a>> {
        // The writes have been replayed, and may take much memory.
        previous.wal.logs.values_mut().for_each(|(_, writes)| writes.clear());
        let disk = &*self.resources.disk;
        let directory = previous.directory;
        let path = &directory.path;
        let mut contents =
            DirectoryContents { previous, logs: Vec::new(), future_logs: Vec::new(), has_unidentified_log: false };
        let mut names = Vec::new();
        for entry in disk.list(path).during("list", path)? {
            if parse_temporary_folder_name(&entry, TRASH_SUFFIX).is_some() {
                directory.state.lock().trash.push(path.join(&entry));
            }
            contents
                .future_logs
                .extend(parse_temporary_folder_name(&entry, FUTURE_SUFFIX).map(|id| (id, path.join(&entry))));
            self.load_stray(directory, &entry)?;
            match self.identify_log(directory, &entry, &contents.previous.known)? {
                FolderIdentity::Log(name) => names.push(name),
                FolderIdentity::Stray => contents.has_unidentified_log = true,
                FolderIdentity::NoLog => {}
            }
        }
        let recover = |name| {
            let mut log = self.new_log(directory, name, defaults.clone());
            // Without a marker, the broker may have stopped after a failed fsync. That leaves pages in the cache that
            // never reached the disk, and recovery must not see them.
            if contents.previous.last_shutdown.is_none() {
                drop_page_cache(&log)?;
            }
            let expected = contents.previous.expected_state(log.name());
            let outcome = recover_log(&mut log, expected, now_ms)?;
            Ok::<_, DiskError>((log, outcome))
        };
        contents.logs = try_map_in_parallel(names, self.recovery_threads(), recover)?;
        Ok(contents)
    }

    /// Combines the directories' contents. Picks one copy of each log, and compares the log with its checkpoint and its
    /// commit point to find what it has lost.
    fn merge_directories(&self, mut directories: Vec<DirectoryContents>) -> DiskResult<RecoveredLogs> {
        let last_shutdown = directories
            .iter()
            .filter_map(|contents| contents.previous.last_shutdown)
            .max_by_key(|shutdown| (shutdown.epoch, shutdown.kind));
        let has_latest_marker = |contents: &DirectoryContents| {
            contents.previous.last_shutdown.map(|shutdown| shutdown.epoch)
                == last_shutdown.map(|shutdown| shutdown.epoch)
        };
        let marked_epoch = |contents: &DirectoryContents| {
            Some((contents.previous.directory.path.clone(), contents.previous.last_shutdown?.epoch))
        };
        let mut recovered = RecoveredLogs {
            last_shutdown,
            broker_epochs_by_directory: directories.iter().filter_map(marked_epoch).collect(),
            may_lack_logs: directories.iter().any(|contents| {
                !has_latest_marker(contents) || contents.has_unidentified_log || contents.previous.has_lost_wal_writes
            }),
            ..RecoveredLogs::default()
        };

        // A log exists twice after a crash at the end of a directory move, or when a failed directory comes back.
        // Prefer the copy whose directory has the latest marker, and then the one with the later epoch and end offset.
        let mut logs = Vec::new();
        for (directory_index, contents) in directories.iter_mut().enumerate() {
            let has_latest_marker = has_latest_marker(contents);
            logs.extend(
                contents.logs.drain(..).map(|(log, outcome)| (has_latest_marker, log, outcome, directory_index)),
            );
        }
        logs.sort_by_key(|(has_latest_marker, log, ..)| std::cmp::Reverse((*has_latest_marker, log.end())));
        let mut end_offsets = BTreeMap::new();
        for (has_latest_marker, log, outcome, directory_index) in logs {
            let contents = &directories[directory_index];
            let directory = contents.previous.directory;
            let id = log.name.id;
            if end_offsets.contains_key(&id) {
                self.quarantine_folder(directory, &log.folder.path, Some(id), StrayReason::SecondCopy)?;
                continue;
            }
            if outcome != RecoveryOutcome::Intact || !has_latest_marker || contents.previous.has_lost_wal_writes {
                recovered.losses.insert(id, RecoveryLoss::Torn);
            }
            if !contents.previous.has_used(id) {
                recovered.moved_logs.insert(id);
            }
            // A log whose epochs were rebuilt may have a wrong epoch anywhere. Its high watermark stays at the log
            // start, so that it can be truncated wherever it differs from its leader's.
            let mut high_watermark = log.start_offset();
            if outcome != RecoveryOutcome::EpochsRebuilt {
                let checkpointed =
                    contents.previous.checkpoints.get(&log.name).map(|saved| saved.high_watermark).unwrap_or_default();
                high_watermark =
                    checkpointed.max(contents.previous.commit_point(id)).clamp(log.start_offset(), log.end_offset());
            }
            directory
                .commit_points
                .raise(&log.name, high_watermark.min(contents.previous.expected_state(&log.name).flushed_end));
            let state = &mut *directory.state.lock();
            state.log_count += 1;
            state.checkpoints.insert(log.name.clone(), LogCheckpoint::describe(&log, high_watermark));
            end_offsets.insert(id, log.end_offset());
            recovered.logs.push((log, high_watermark));
        }

        for contents in &directories {
            for (id, expected) in contents.previous.flushed_ends() {
                let found_end = end_offsets.get(&id).copied().unwrap_or_default();
                if found_end < expected {
                    recovered.losses.insert(id, RecoveryLoss::Lost { expected, found: found_end });
                }
            }
            let state = &mut *contents.previous.directory.state.lock();
            state.checkpoints_changed =
                state.checkpoints != contents.previous.checkpoints || contents.previous.checkpoints.is_empty();
        }
        for contents in &directories {
            self.clean_up_future_logs(contents.previous.directory, &contents.future_logs, &recovered)?;
        }
        Ok(recovered)
    }

    /// Deletes each unfinished copy whose original exists, is undamaged and has lost nothing. Quarantines the others.
    fn clean_up_future_logs(
        &self,
        directory: &StoreDirectory,
        future_logs: &[(PartitionId, PathBuf)],
        recovered: &RecoveredLogs,
    ) -> DiskResult<()> {
        for (id, path) in future_logs {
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
