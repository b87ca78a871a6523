//! A replica and the directory that it is in: losing that, and moving to another.

use std::path::{Path, PathBuf};

use floodmark_host::{DiskError, DiskResult};
use floodmark_storage::Relocation;

use super::{Replica, Role, State};
use crate::LogUsage;

impl Replica {
    /// After a failure that leaves nothing in the directory to be trusted. Without another one, the node stops.
    pub(super) fn give_up_directory(&self, state: &mut State, error: &DiskError) {
        self.change_role(state, Role::Retired);
        if self.shared.store.give_up(state.log.data_directory(), error) {
            self.shared.note_outage();
        } else {
            drop(self.shared.store.unmark_running());
            self.shared.control.fatal.raise(error);
        }
    }

    /// Gives up its directory if `error` is the end of that and the node has another. Returns whether it has.
    pub(super) fn contain_outage(&self, state: &State, error: &DiskError) -> bool {
        let is_contained = error.is_outage() && self.shared.store.give_up(state.log.data_directory(), error);
        if is_contained {
            self.shared.note_outage();
        }
        is_contained
    }

    /// Returns whether its directory has failed.
    pub(crate) fn retire_if_offline(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_offline = self.shared.store.is_offline(&state.log);
        if is_offline {
            self.change_role(state, Role::Retired);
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
    pub(crate) fn begin_relocation(&self, destination: &Path) -> Option<Relocation> {
        let state = &mut *self.state.lock();
        state.is_relocating = true;
        (!state.is_compacting).then(|| self.shared.store.begin_relocation(&state.log, destination))
    }

    /// Returns whether the relocation is still of use.
    pub(crate) fn update_relocation(&self, relocation: &mut Relocation) -> bool {
        let state = self.state.lock();
        relocation.look_at(&state.log) && !matches!(state.role, Role::Retired)
    }

    /// Returns false if the log has been cut since it began. Blocks, and so do the log's writers.
    pub(crate) fn finish_relocation(&self, relocation: &mut Relocation) -> DiskResult<bool> {
        let (_turn, state) = (self.disk_turn.lock(), &mut *self.state.lock());
        if !relocation.look_at(&state.log) || matches!(state.role, Role::Retired) {
            return Ok(false);
        }
        self.shared.store.finish_relocation(&mut state.log, relocation).map(|()| true)
    }

    pub(crate) fn end_relocation(&self) {
        self.state.lock().is_relocating = false;
    }
}
