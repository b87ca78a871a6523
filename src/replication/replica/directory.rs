//! A replica and the directory that it is in: losing that, and moving to another.

use std::path::{Path, PathBuf};

use floodmark_host::{DiskError, DiskResult};
use floodmark_storage::LogDirectoryMove;

use super::{Replica, ReplicaRole, ReplicaState};
use crate::LogUsage;

impl Replica {
    /// After a failure that leaves nothing in the directory to be trusted. Without another one, the node stops.
    pub(super) fn fail_directory(&self, state: &mut ReplicaState, error: &DiskError) {
        self.change_role(state, ReplicaRole::Retired);
        if self.context.store.take_directory_offline(state.log.data_directory(), error) {
            self.context.check_failed_directories();
        } else {
            drop(self.context.store.unmark_running());
            self.context.control.fatal.raise(error);
        }
    }

    /// Gives up its directory if `error` is the end of that and the node has another. Returns whether it has.
    pub(super) fn try_fail_directory(&self, state: &ReplicaState, error: &DiskError) -> bool {
        let is_contained = error.is_directory_failure()
            && self.context.store.take_directory_offline(state.log.data_directory(), error);
        if is_contained {
            self.context.check_failed_directories();
        }
        is_contained
    }

    /// Returns whether its directory has failed.
    pub(crate) fn retire_if_offline(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_offline = self.context.store.is_offline(&state.log);
        if is_offline {
            self.change_role(state, ReplicaRole::Retired);
        }
        is_offline
    }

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

    /// `None` while it is being compacted. What it returns must be given to [`Self::end_relocation`].
    pub(crate) fn begin_directory_move(&self, destination: &Path) -> Option<LogDirectoryMove> {
        let state = &mut *self.state.lock();
        state.is_moving_directory = true;
        (!state.is_compacting).then(|| self.context.store.begin_directory_move(&state.log, destination))
    }

    /// Returns whether the relocation is still of use.
    pub(crate) fn update_directory_move(&self, relocation: &mut LogDirectoryMove) -> bool {
        let state = self.state.lock();
        relocation.refresh(&state.log) && !matches!(state.role, ReplicaRole::Retired)
    }

    /// Returns false if the log has been cut since it began. Blocks, and so do the log's writers.
    pub(crate) fn finish_directory_move(&self, relocation: &mut LogDirectoryMove) -> DiskResult<bool> {
        let (_turn, state) = (self.disk_lock.lock(), &mut *self.state.lock());
        if !relocation.refresh(&state.log) || matches!(state.role, ReplicaRole::Retired) {
            return Ok(false);
        }
        self.context.store.finish_directory_move(&mut state.log, relocation).map(|()| true)
    }

    pub(crate) fn end_directory_move(&self) {
        self.state.lock().is_moving_directory = false;
    }
}
