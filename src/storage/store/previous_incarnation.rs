//! What a broker's previous incarnation has left in one data directory, apart from the logs themselves.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::{Offset, PartitionId};

use super::directory_list::StoredList;
use super::identify::KnownLogs;
use super::{LogStore, StoreDirectory, TRASH_SUFFIX, parse_temporary_folder_name};
use crate::checkpoint::{self, Checkpoints};
use crate::last_shutdown::{LastShutdown, ShutdownKind, is_recorded_as_failed};
use crate::wal::LeftoverFiles;
use crate::{ExpectedLogState, LogName, WalContents, parse_log_directory};

/// One directory's shutdown marker, checkpoints, commit points and write-ahead log.
pub(super) struct PreviousIncarnation<'a> {
    pub directory: &'a StoreDirectory,
    /// The directory's entries, before the write-ahead log is replayed.
    pub entries: Vec<String>,
    pub last_shutdown: Option<LastShutdown>,
    pub directory_list: StoredList,
    pub checkpoints: Checkpoints,
    commit_points: BTreeMap<PartitionId, Offset>,
    pub known: KnownLogs,
    pub wal_files: LeftoverFiles,
    /// The writes that may be missing from their segments.
    pub wal: WalContents,
    /// Whether the write-ahead log is damaged, and the page cache lost. Any log may then lack records that were
    /// flushed.
    pub has_lost_wal_writes: bool,
}

impl<'a> PreviousIncarnation<'a> {
    pub fn load(store: &LogStore, directory: &'a StoreDirectory) -> DiskResult<Self> {
        let disk = &*store.resources.disk;
        let path = &directory.path;
        let checkpoints = checkpoint::load(disk, path)?;
        let had_failed = store
            .online_directories()
            .any(|other| other.path != *path && is_recorded_as_failed(disk, &other.path, path));
        // A marker cannot be trusted without the checkpoints that go with it, or in a directory that had failed.
        let last_shutdown =
            LastShutdown::read(disk, path, store.boot_id.as_deref())?.filter(|_| checkpoints.is_some() && !had_failed);
        let checkpoints = checkpoints.unwrap_or_default();
        let commit_points = directory.commit_points.load(disk)?;

        let entries = disk.list(path).during("list", path)?;
        let wal_files = LeftoverFiles::find(disk, path, &entries)?;
        let mut wal = wal_files.read(disk, path)?;
        for (name, writes) in wal.logs.values_mut() {
            let recovery_point = checkpoints.get(name).map(|checkpoint| checkpoint.recovery_point());
            writes.retain(|write| Some(write.end_offset) > recovery_point);
        }
        // A running broker has a manifest unless its disk is full.
        let has_rebooted = last_shutdown.is_some_and(|shutdown| shutdown.kind == ShutdownKind::Rebooted);
        let is_wal_damaged = wal.is_damaged || (has_rebooted && !wal_files.has_manifest());
        if is_wal_damaged {
            tracing::error!("the write-ahead log in {} is damaged, or one of its files is missing", path.display());
        }
        let mut previous = Self {
            directory,
            entries,
            last_shutdown,
            directory_list: StoredList::load(disk, path)?,
            known: KnownLogs::new(&checkpoints, &commit_points),
            checkpoints,
            commit_points: commit_points.iter().map(|point| (point.id, point.offset)).collect(),
            wal_files,
            wal,
            has_lost_wal_writes: false,
        };
        previous.has_lost_wal_writes = is_wal_damaged && previous.may_have_lost_page_cache();
        Ok(previous)
    }

    /// Whether unflushed writes may have been lost. If not, the segments have everything that the write-ahead log has.
    pub fn may_have_lost_page_cache(&self) -> bool {
        self.last_shutdown.is_none_or(|shutdown| shutdown.kind == ShutdownKind::Rebooted)
    }

    /// Whether this directory's checkpoints, commit points or write-ahead log mention the log.
    pub fn has_used(&self, id: PartitionId) -> bool {
        self.known.contains(id) || self.wal.logs.contains_key(&id)
    }

    /// The partition folders that this directory's checkpoints, commit points and write-ahead log do not mention.
    pub fn unknown_folders(&self) -> impl Iterator<Item = &String> {
        let in_wal = BTreeSet::from_iter(self.wal.logs.values().map(|(name, _)| name.to_string()));
        self.entries.iter().filter(move |entry| {
            let is_unknown = |(topic, index)| !self.known.has_folder(topic, index) && !in_wal.contains(*entry);
            parse_log_directory(entry).is_some_and(is_unknown)
        })
    }

    /// The logs whose folders are in the trash.
    pub fn deleted_logs(&self) -> BTreeSet<PartitionId> {
        self.entries.iter().filter_map(|entry| parse_temporary_folder_name(entry, TRASH_SUFFIX)).collect()
    }

    /// What the directory's checkpoint and commit point say that the log should hold.
    pub fn expected_state(&self, name: &LogName) -> ExpectedLogState {
        let checkpoint = self.checkpoints.get(name).copied();
        let saved = checkpoint.unwrap_or_default();
        let has_stopped_cleanly = self.last_shutdown.is_some_and(|shutdown| shutdown.kind == ShutdownKind::Clean);
        let recovery_point = if has_stopped_cleanly { saved.flushed_end } else { saved.recovery_point() };
        ExpectedLogState { recovery_point, flushed_end: recovery_point.max(self.commit_point(name.id)), checkpoint }
    }

    pub fn commit_point(&self, id: PartitionId) -> Offset {
        self.commit_points.get(&id).copied().unwrap_or_default()
    }

    /// How far each log is known to have been flushed, whether it is found or not.
    pub fn flushed_ends(&self) -> impl Iterator<Item = (PartitionId, Offset)> {
        let checkpointed = self.checkpoints.keys().map(|name| (name.id, self.expected_state(name).flushed_end));
        self.commit_points.iter().map(|(&id, &offset)| (id, offset)).chain(checkpointed)
    }
}
