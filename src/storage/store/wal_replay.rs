//! Replays a directory's write-ahead log at startup, into the folders that its writes belong to.
//!
//! An operator may have moved a folder to another directory since, and the writes follow it there. Writes whose folder
//! is nowhere are quarantined, and replayed by the first startup that finds it again.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use floodmark_bugs::Bug;
use floodmark_host::{Disk, DiskError, DiskResult, IoContext, try_map_in_parallel};
use floodmark_wire::{Offset, TopicId};

use super::previous_run::PreviousRun;
use super::strays::is_stray_name;
use super::{LogStore, StrayReason};
use crate::checkpoint::MAX_FILE_BYTES;
use crate::directory::create_folder;
use crate::files::LazyFile;
use crate::folder::{TOPIC_ID_FILE, parse_topic_id, render_topic_id};
use crate::wal::{SegmentPosition, WalWrite, encode_file, replay_writes};
use crate::{LogName, WalContents};

/// The file in a stray folder that holds quarantined writes.
const QUARANTINED_WRITES_FILE: &str = "writes.wal";

/// A log, and its writes in the order in which they were made.
type LogWrites = (LogName, Vec<WalWrite>);

/// The replay of the write-ahead log that `run` has left.
pub(super) struct WalReplay<'a> {
    pub store: &'a LogStore,
    pub run: &'a PreviousRun<'a>,
    /// The same for every online directory, `run` included.
    pub all_runs: &'a [PreviousRun<'a>],
}

/// What a look for a log's folder has found.
enum FolderClaim {
    Topic(TopicId),
    /// There is no folder, or its `partition.metadata` is missing or damaged.
    Unclaimed,
    NotAFolder,
}

impl WalReplay<'_> {
    /// Replays the writes, and then removes the write-ahead log.
    pub fn run(&self) -> DiskResult<()> {
        let replayed = self.replay_quarantined_writes().and_then(|()| self.replay_own_writes());
        replayed.map_err(advise_if_full)?;
        self.run.wal_files.remove(self.disk(), &self.run.directory.path)
    }

    fn disk(&self) -> &(dyn Disk + 'static) {
        &*self.store.resources.disk
    }

    fn replay_own_writes(&self) -> DiskResult<()> {
        // Two logs have the same folder if a topic was deleted and created again, and one thread must replay both.
        let mut logs_by_folder = BTreeMap::<_, Vec<_>>::new();
        for log @ (name, _) in self.run.wal.logs.values().filter(|(_, writes)| !writes.is_empty()) {
            logs_by_folder.entry(name.to_string()).or_default().push(log);
        }
        if logs_by_folder.is_empty() {
            return Ok(());
        }
        let replay = |logs| self.replay_logs(logs, Self::find_or_create_folder);
        let without_folder =
            try_map_in_parallel(logs_by_folder.into_values().collect(), self.store.recovery_threads(), replay)?;
        let directory = &self.run.directory.path;
        self.disk().fsync_dir(directory).during_fsync(directory)?;
        self.quarantine(without_folder.concat())
    }

    /// Replays each of `logs` into the folder that `find_folder` gives it. Returns those that get none.
    fn replay_logs<'w>(
        &self,
        logs: Vec<&'w LogWrites>,
        find_folder: fn(&Self, &LogWrites) -> DiskResult<Option<PathBuf>>,
    ) -> DiskResult<Vec<&'w LogWrites>> {
        let mut without_folder = Vec::new();
        for log @ (_, writes) in logs {
            let Some(folder) = find_folder(self, log)? else {
                without_folder.push(log);
                continue;
            };
            replay_writes(&self.store.resources, &folder, writes)?;
            self.disk().fsync_dir(&folder).during_fsync(&folder)?;
        }
        Ok(without_folder)
    }

    /// The folder for writes from this directory's own write-ahead log, with its `partition.metadata` flushed.
    fn find_or_create_folder(&self, log @ (name, writes): &LogWrites) -> DiskResult<Option<PathBuf>> {
        let folder = self.run.directory.path.join(name.to_string());
        let claimed = match self.read_claim(&folder)? {
            FolderClaim::Topic(claimed) => Some(claimed),
            FolderClaim::Unclaimed => None,
            FolderClaim::NotAFolder => return self.find_folder_placed_by_hand(log),
        };
        let owner = self.run.known.resolve_topic_id(&name.topic, name.id.index, claimed);
        let is_own_folder = claimed == Some(name.id.topic)
            || owner == Ok(name.id.topic)
            || self.store.resources.planted_bugs.has(Bug::ReplaysIntoRecreatedTopic);
        if is_own_folder && claimed.is_some() {
            LazyFile::new(&self.store.resources, folder.join(TOPIC_ID_FILE)).flush()?;
            return Ok(Some(folder));
        }
        if let Some(moved) = self.find_folder_placed_by_hand(log)? {
            return Ok(Some(moved));
        }
        let begins_log =
            writes.first().is_some_and(|first| first.at == SegmentPosition { segment: Offset(0), position: 0 });
        if claimed.is_none() && begins_log {
            // The log is so new that its folder was never flushed.
            create_folder(self.disk(), &folder)?;
            self.disk().replace(&folder.join(TOPIC_ID_FILE), render_topic_id(name.id.topic).as_bytes())?;
            return Ok(Some(folder));
        }
        let exists = self.disk().list(&folder).is_ok();
        Ok((is_own_folder && exists).then_some(folder))
    }

    /// The folder for quarantined writes. If the broker has had the log in use since, then it has fetched the log anew,
    /// and the writes have nothing to do with its folder.
    fn find_returned_folder(&self, log @ (name, _): &LogWrites) -> DiskResult<Option<PathBuf>> {
        if self.all_runs.iter().any(|run| run.has_used(name.id)) {
            Ok(None)
        } else {
            self.find_folder_placed_by_hand(log)
        }
    }

    /// The log's folder in a directory where the broker did not keep it.
    fn find_folder_placed_by_hand(&self, (name, _): &LogWrites) -> DiskResult<Option<PathBuf>> {
        let folder_name = name.to_string();
        for run in self.all_runs {
            if run.has_used(name.id) || run.entries.binary_search(&folder_name).is_err() {
                continue;
            }
            let folder = run.directory.path.join(&folder_name);
            if matches!(self.read_claim(&folder)?, FolderClaim::Topic(claimed) if claimed == name.id.topic) {
                return Ok(Some(folder));
            }
        }
        Ok(None)
    }

    fn read_claim(&self, folder: &Path) -> DiskResult<FolderClaim> {
        let content = match self.disk().read(&folder.join(TOPIC_ID_FILE), 1 << 16) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Ok(FolderClaim::NotAFolder),
            content => content?,
        };
        Ok(content.and_then(|content| parse_topic_id(&content)).map_or(FolderClaim::Unclaimed, FolderClaim::Topic))
    }

    /// Keeps those of the writes that may be the only copy of acknowledged records.
    fn quarantine(&self, mut logs: Vec<&LogWrites>) -> DiskResult<()> {
        let deleted = self.run.deleted_logs();
        logs.retain(|(name, _)| self.run.expected_state(name).flushed_end > Offset(0) && !deleted.contains(&name.id));
        let Some((first_name, _)) = logs.first().filter(|_| self.run.may_have_lost_page_cache()) else { return Ok(()) };
        let path = self.store.create_stray(
            self.run.directory,
            "the write-ahead log",
            StrayReason::MissingFolders,
            QUARANTINED_WRITES_FILE,
            &encode_file(&logs),
        )?;
        tracing::warn!(
            "the folders of {} logs are missing, such as {first_name}; their newest records are kept in {}, and are \
             restored if the folders are put back",
            logs.len(),
            path.display()
        );
        Ok(())
    }

    /// Replays the writes that earlier startups have quarantined, for the logs whose folders are back.
    fn replay_quarantined_writes(&self) -> DiskResult<()> {
        for entry in self.run.entries.iter().filter(|entry| is_stray_name(entry)) {
            let stray = self.run.directory.path.join(entry);
            let path = stray.join(QUARANTINED_WRITES_FILE);
            let file = match self.disk().read(&path, MAX_FILE_BYTES) {
                Ok(file) => file.unwrap_or_default(),
                // The stray is still reported, and an unreadable one must not stop the broker.
                Err(error) if error.kind() == ErrorKind::NotADirectory || error.is_damage() => continue,
                Err(error) => return Err(error),
            };
            let mut contents = WalContents::default();
            contents.add_file(&file);
            let remaining = self.replay_logs(contents.logs.values().collect(), Self::find_returned_folder)?;
            if remaining.len() == contents.logs.len() {
                continue;
            }
            tracing::info!(
                "the records of {} logs were restored from {}",
                contents.logs.len() - remaining.len(),
                path.display()
            );
            if remaining.is_empty() && !contents.is_damaged {
                self.disk().remove_dir_all(&stray).during("remove", &stray)?;
            } else {
                self.disk().replace(&path, &encode_file(&remaining))?;
            }
        }
        Ok(())
    }
}

fn advise_if_full(error: DiskError) -> DiskError {
    if error.is_full() {
        error.with_advice("free some space, so that the records in the write-ahead log can be put back")
    } else {
        error
    }
}
