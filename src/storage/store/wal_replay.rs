//! Replays a directory's write-ahead log at startup, into the folders that its writes belong to.
//!
//! An operator may have moved a folder to another directory since, and the writes follow it there. Writes that find no
//! folder, or only part of one, are quarantined (`quarantined_writes.rs`).

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use floodmark_bugs::Bug;
use floodmark_host::{Disk, DiskError, DiskResult, IoContext, try_map_in_parallel};
use floodmark_wire::{Offset, TopicId};

use super::LogStore;
use super::previous_incarnation::PreviousIncarnation;
use super::quarantined_writes::{quarantine_writes, restore_quarantined_writes};
use crate::directory::create_folder;
use crate::files::LazyFile;
use crate::folder::{TOPIC_ID_FILE, parse_topic_id, render_topic_id};
use crate::wal::{LogWrites, SegmentPosition, WalWrite, replay_writes};

/// The replay of the write-ahead log that `previous` has left.
pub(super) struct WalReplay<'a> {
    pub store: &'a LogStore,
    pub previous: &'a PreviousIncarnation<'a>,
    /// What the previous incarnation has left in every online directory, including that of `previous`.
    pub all_previous: &'a [PreviousIncarnation<'a>],
}

/// What has become of one log's writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplayOutcome {
    Replayed,
    /// The folder lacks a segment or part of one, or cannot be written.
    IncompleteFolder,
    NoFolder,
}

/// The topic id that a folder's `partition.metadata` claims.
enum FolderClaim {
    Topic(TopicId),
    /// There is no folder, or its `partition.metadata` is missing or damaged.
    Unclaimed,
    NotAFolder,
}

impl WalReplay<'_> {
    /// Replays the writes, and then removes the write-ahead log.
    pub fn run(&self) -> DiskResult<()> {
        let replayed = restore_quarantined_writes(self).and_then(|()| self.replay_logs());
        replayed.map_err(advise_if_full)?;
        self.previous.wal_files.remove(self.disk(), &self.previous.directory.path)
    }

    pub fn disk(&self) -> &(dyn Disk + 'static) {
        &*self.store.resources.disk
    }

    fn replay_logs(&self) -> DiskResult<()> {
        // Two logs have the same folder if a topic was deleted and created again, and one thread must replay both.
        let mut logs_by_folder = BTreeMap::<_, Vec<_>>::new();
        for log @ (name, _) in self.previous.wal.logs.values().filter(|(_, writes)| !writes.is_empty()) {
            logs_by_folder.entry(name.to_string()).or_default().push(log);
        }
        if logs_by_folder.is_empty() {
            return Ok(());
        }
        let replay_folder = |logs: Vec<_>| {
            let mut left_over = Vec::new();
            for log in logs {
                if self.replay_log(log)? != ReplayOutcome::Replayed {
                    left_over.push(log);
                }
            }
            Ok::<_, DiskError>(left_over)
        };
        let left_over =
            try_map_in_parallel(logs_by_folder.into_values().collect(), self.store.recovery_threads(), replay_folder)?;
        let directory = &self.previous.directory.path;
        self.disk().fsync_dir(directory).during_fsync(directory)?;
        quarantine_writes(self, left_over.concat())
    }

    fn replay_log(&self, log @ (name, writes): &LogWrites) -> DiskResult<ReplayOutcome> {
        let folder = self.previous.directory.path.join(name.to_string());
        let topic_id_file = folder.join(TOPIC_ID_FILE);
        let replay_if_moved = || self.replay_where_placed(log, |previous| !previous.has_used(name.id));
        let claimed = match self.read_claim(&folder)? {
            FolderClaim::Topic(claimed) => Some(claimed),
            FolderClaim::Unclaimed => None,
            FolderClaim::NotAFolder => return replay_if_moved(),
        };
        let is_own_folder = claimed == Some(name.id.topic)
            || self.previous.known.resolve_topic_id(&name.topic, name.id.index, claimed) == Ok(name.id.topic)
            || self.store.resources.planted_bugs.has(Bug::ReplaysIntoRecreatedTopic);
        if is_own_folder && claimed.is_some() {
            LazyFile::new(&self.store.resources, topic_id_file).flush()?;
        } else {
            let outcome = replay_if_moved()?;
            if outcome != ReplayOutcome::NoFolder {
                return Ok(outcome);
            }
            let has_all_flushed_records = unbroken_end(writes) >= Some(self.previous.expected_state(name).flushed_end);
            if claimed.is_none() && has_all_flushed_records {
                // The log may be so new that its folder was never flushed.
                create_folder(self.disk(), &folder)?;
                self.disk().replace(&topic_id_file, render_topic_id(name.id.topic).as_bytes())?;
            } else if !is_own_folder || self.disk().list(&folder).is_err() {
                return Ok(ReplayOutcome::NoFolder);
            }
        }
        // If this folder is incomplete, either a large append was torn, or recovery reports the damage.
        self.replay_into(&folder, writes)?;
        Ok(ReplayOutcome::Replayed)
    }

    /// Replays into a folder of the log that an operator has put in one of the directories that `may_hold` it.
    pub fn replay_where_placed(
        &self,
        (name, writes): &LogWrites,
        may_hold: impl Fn(&PreviousIncarnation<'_>) -> bool,
    ) -> DiskResult<ReplayOutcome> {
        let folder_name = name.to_string();
        let has_folder = |previous: &&PreviousIncarnation<'_>| previous.entries.binary_search(&folder_name).is_ok();
        for previous in self
            .all_previous
            .iter()
            .filter(has_folder)
            .filter(|previous| may_hold(previous) && !previous.directory.has_failed())
        {
            let directory = &previous.directory.path;
            let folder = directory.join(&folder_name);
            let replayed = self.read_claim(&folder).and_then(|claim| match claim {
                FolderClaim::Topic(claimed) if claimed == name.id.topic => self.replay_into(&folder, writes),
                _ => Ok(ReplayOutcome::NoFolder),
            });
            let is_other_directory = *directory != self.previous.directory.path;
            match replayed {
                Ok(ReplayOutcome::NoFolder) => {}
                Err(error)
                    if is_other_directory
                        && error.is_directory_failure()
                        && self.store.take_directory_offline(directory, &error) =>
                {
                    return Ok(ReplayOutcome::IncompleteFolder);
                }
                outcome => return outcome,
            }
        }
        Ok(ReplayOutcome::NoFolder)
    }

    fn replay_into(&self, folder: &Path, writes: &[WalWrite]) -> DiskResult<ReplayOutcome> {
        let has_replayed_all = replay_writes(&self.store.resources, folder, writes)?;
        self.disk().fsync_dir(folder).during_fsync(folder)?;
        Ok(if has_replayed_all { ReplayOutcome::Replayed } else { ReplayOutcome::IncompleteFolder })
    }

    fn read_claim(&self, folder: &Path) -> DiskResult<FolderClaim> {
        let content = match self.disk().read(&folder.join(TOPIC_ID_FILE), 1 << 16) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Ok(FolderClaim::NotAFolder),
            content => content?,
        };
        Ok(content.and_then(|content| parse_topic_id(&content)).map_or(FolderClaim::Unclaimed, FolderClaim::Topic))
    }
}

/// How far `writes` alone can rebuild their log from offset 0. `None` if they do not begin there.
fn unbroken_end(writes: &[WalWrite]) -> Option<Offset> {
    let mut end = None;
    // Consecutive appends to one segment are a single write, so each further write must begin a segment.
    for write in writes {
        if write.at != (SegmentPosition { segment: end.unwrap_or_default(), position: 0 }) {
            break;
        }
        end = Some(write.end_offset);
    }
    end
}

fn advise_if_full(error: DiskError) -> DiskError {
    if error.is_full() {
        error.with_advice("free some space, so that the records in the write-ahead log can be put back")
    } else {
        error
    }
}
