//! What happens to a replica when its log directory fails, and when its log moves to another directory.

use std::path::{Path, PathBuf};

use floodmark_host::{DiskError, DiskResult};
use floodmark_storage::LogDirectoryMove;

use super::{Replica, ReplicaRole, ReplicaState};
use crate::LogUsage;

impl Replica {
    /// Retires this replica and takes its directory offline, after an error that leaves nothing there to be trusted. If
    /// the node cannot go on without the directory, it stops.
    pub(super) fn fail_directory(&self, state: &mut ReplicaState, error: &DiskError) {
        self.change_role(state, ReplicaRole::Retired);
        self.context.fail_directory(state.log.data_directory(), error);
    }

    /// Takes this replica's directory offline, if `error` shows that the whole directory has failed and the node has
    /// another. Returns whether it did.
    pub(super) fn try_fail_directory(&self, state: &ReplicaState, error: &DiskError) -> bool {
        let is_taken_offline = error.is_directory_failure()
            && self.context.store.take_directory_offline(state.log.data_directory(), error);
        if is_taken_offline {
            self.context.check_failed_directories();
        }
        is_taken_offline
    }

    /// Retires this replica if its directory has failed, and returns whether the directory has.
    pub(crate) fn retire_if_offline(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_offline = self.context.store.is_offline(&state.log);
        if is_offline {
            self.change_role(state, ReplicaRole::Retired);
        }
        is_offline
    }

    /// The directory that holds the log, and the log's size.
    pub(crate) fn usage(&self) -> (PathBuf, LogUsage) {
        let state = self.state.lock();
        let usage = LogUsage {
            name: self.name.clone(),
            bytes: state.log.size_bytes(),
            end: state.log.end_offset(),
            future_lag: None,
        };
        (state.log.data_directory().to_owned(), usage)
    }

    /// Starts moving the log to `destination`, and keeps new compactions from starting. `None` while a compaction is
    /// still running. In either case the caller must later call [`Self::end_directory_move`].
    pub(crate) fn begin_directory_move(&self, destination: &Path) -> Option<LogDirectoryMove> {
        let state = &mut *self.state.lock();
        state.is_moving_directory = true;
        if state.is_compacting {
            return None;
        }
        Some(self.context.store.begin_directory_move(&state.log, destination))
    }

    /// Tells the move what the log holds now. Returns false if the log has been truncated or the replica retired.
    pub(crate) fn update_directory_move(&self, directory_move: &mut LogDirectoryMove) -> bool {
        let state = self.state.lock();
        directory_move.refresh(&state.log) && !matches!(state.role, ReplicaRole::Retired)
    }

    /// Copies the last bytes and switches the log to its new directory. Returns false if the log has been truncated or
    /// the replica retired since the move began. Only a job of this log may call it. It holds the replica's lock, so
    /// writers wait.
    pub(crate) fn finish_directory_move(&self, directory_move: &mut LogDirectoryMove) -> DiskResult<bool> {
        let state = &mut *self.state.lock();
        if !directory_move.refresh(&state.log) || matches!(state.role, ReplicaRole::Retired) {
            return Ok(false);
        }
        let moved = self.context.store.finish_directory_move(&mut state.log, directory_move);
        state.directory = self.context.directory_of(&state.log);
        match &moved {
            Err(error) if error.is_failed_fsync() && error.path().starts_with(state.log.data_directory()) => {
                self.fail_directory(state, error);
            }
            // The move has flushed the records that were waiting for the old directory's write-ahead log.
            _ => {
                self.publish_progress(state);
                self.start_flush_if_directed(state);
            }
        }
        moved.map(|()| true)
    }

    pub(crate) fn end_directory_move(&self) {
        self.state.lock().is_moving_directory = false;
    }
}
