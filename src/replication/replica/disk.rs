//! A replica's reads, which happen outside its lock, and what follows from a read or a write that fails.

use std::io::ErrorKind;

use floodmark_host::DiskResult;
use floodmark_metadata::Image;
use floodmark_storage::{Access, Fetched, Read, ReadRange};
use floodmark_wire::{ApiError, ErrorCode, Offset};
use tokio::time::Instant;

use super::{Replica, Role, State};
use crate::reason_to_keep;

pub(crate) struct PlannedRead {
    read: Read,
    from: Offset,
    truncations: u64,
}

impl State {
    pub(super) fn plan_read(&self, range: ReadRange) -> PlannedRead {
        self.planned(range, self.log.read(range, self.high_watermark))
    }

    pub(super) fn plan_client_read(&self, range: ReadRange) -> PlannedRead {
        self.planned(range, self.log.read_for_client(range, self.high_watermark))
    }

    pub(super) fn plan_read_into_memory(&self, range: ReadRange) -> PlannedRead {
        self.planned(range, self.log.read(range, Offset(0)))
    }

    fn planned(&self, range: ReadRange, read: Read) -> PlannedRead {
        PlannedRead { read, from: range.from, truncations: self.log.truncations() }
    }
}

impl Replica {
    /// Reads on this thread what is cached, and as a blocking job what is not.
    pub(crate) async fn finish_read(
        &self,
        PlannedRead { read, from, truncations }: PlannedRead,
    ) -> Result<Fetched, ErrorCode> {
        let read = match read {
            Read::Ready(fetched) => return Ok(fetched),
            Read::FromDisk(read) => read,
        };
        let result = match read.run(Access::CachedOnly) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.shared.host.blocking(move || read.run(Access::Blocking)).await
            }
            result => result,
        };
        self.checked(result, from, truncations)
    }

    /// The checksum of the batch that holds `offset`, or `None` if the log has no such batch. Blocks.
    pub(crate) fn checksum_at(&self, offset: Offset) -> Result<Option<u32>, ErrorCode> {
        let state = self.state.lock();
        let lookup = state.log.find_checksum(offset);
        let truncations = state.log.truncations();
        drop(state);
        self.checked(lookup.map(|lookup| lookup.run()).transpose(), offset, truncations)
    }

    /// Voids what was read while the log was being cut, and takes note of damage at or after `from`.
    pub(super) fn checked<T>(&self, result: DiskResult<T>, from: Offset, truncations: u64) -> Result<T, ErrorCode> {
        let state = &mut *self.state.lock();
        if state.log.truncations() != truncations {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        result.map_err(|error| {
            match error.is_damage() {
                true => self.note_unreadable(state, from, &error),
                false => tracing::error!("{error}"),
            }
            ErrorCode::KafkaStorageError
        })
    }

    pub(super) fn after_write<T>(&self, state: &mut State, result: DiskResult<T>) -> Result<T, ApiError> {
        self.mark_unsaved(state);
        self.start_flush_timer(state);
        state.has_write_failed = result.is_err();
        if result.is_ok() {
            state.unsynced_since.get_or_insert_with(Instant::now);
        }
        result.map_err(|error| {
            if error.is_failed_sync() {
                self.give_up_directory(state, &error);
            } else if !self.contain_outage(state, &error) {
                self.note_unwritable(state, &error);
                if self.shared.lacks_room.send_if_different(true) {
                    tracing::error!("{error}");
                }
            }
            ApiError::new(ErrorCode::KafkaStorageError, format!("{} cannot be written: {}", self.name, error.kind()))
        })
    }

    pub(super) fn cannot_write(&self, state: &State) -> bool {
        state.has_write_failed && *self.shared.lacks_room.borrow()
    }

    /// Whether a clean stop has anything to do here.
    pub(crate) fn has_data(&self) -> bool {
        self.state.lock().log.has_directory()
    }

    /// Ends this replica, for which `image` has no place. Its log is deleted only if `image` gives grounds. Blocks.
    pub(crate) fn remove(&self, image: &Image, predates_restore: bool) -> DiskResult<()> {
        let _turn = self.disk_turn.lock();
        let mut state = self.state.lock();
        self.change_role(&mut state, Role::Retired);
        state.high_watermark = Offset(0);
        match reason_to_keep(image, &state.log, self.shared.broker.id, predates_restore) {
            Some(reason) => self.shared.store.set_aside(&mut state.log, reason),
            None => self.shared.store.delete(&mut state.log),
        }
    }
}
