//! A replica's dealings with the disk that happen outside its lock.

use std::io::ErrorKind;

use floodmark_host::DiskResult;
use floodmark_storage::{Access, Fetched, Read, ReadRange};
use floodmark_wire::{ApiError, ErrorCode, Offset};

use super::{Replica, Role, State};

pub(crate) struct PlannedRead {
    read: Read,
    truncations: u64,
}

impl State {
    pub(super) fn plan_read(&self, range: ReadRange) -> PlannedRead {
        PlannedRead { read: self.log.read(range, self.high_watermark), truncations: self.log.truncations() }
    }

    /// A read whose result is all in memory.
    pub(super) fn plan_copy(&self, range: ReadRange) -> PlannedRead {
        PlannedRead { read: self.log.read(range, Offset(0)), truncations: self.log.truncations() }
    }
}

impl Replica {
    /// Reads on this thread what is cached, and as a blocking job what is not.
    pub(crate) async fn finish_read(
        &self,
        PlannedRead { read, truncations }: PlannedRead,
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
        self.checked(result, truncations)
    }

    /// Voids what was read while the log was being cut.
    pub(super) fn checked<T>(&self, result: DiskResult<T>, truncations: u64) -> Result<T, ErrorCode> {
        if self.state.lock().log.truncations() != truncations {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        result.map_err(|error| {
            tracing::error!("{error}");
            ErrorCode::KafkaStorageError
        })
    }

    pub(super) fn after_write<T>(&self, state: &mut State, result: DiskResult<T>) -> Result<T, ApiError> {
        self.mark_unsaved(state);
        let was_failing = std::mem::replace(&mut state.is_failing, result.is_err());
        result.map_err(|error| {
            if !was_failing {
                tracing::error!("{error}");
            }
            ApiError::new(ErrorCode::KafkaStorageError, format!("{} cannot be written: {}", self.name, error.kind()))
        })
    }

    /// Syncs the log, and notes it for the next checkpoint. Blocks.
    pub(crate) fn sync(&self, closing: bool) -> DiskResult<()> {
        let _turn = self.disk_turn.lock();
        self.sync_in_turn(closing)
    }

    pub(super) fn sync_in_turn(&self, closing: bool) -> DiskResult<()> {
        let job = {
            let state = &mut *self.state.lock();
            state.is_unsaved = false;
            state.log.drop_tail();
            state.log.begin_sync(state.high_watermark, closing, self.shared.host.wall_clock_ms())?
        };
        let synced_end = job.map(|job| job.run()).transpose()?;
        let mut state = self.state.lock();
        if let Some(synced_end) = synced_end {
            state.log.finish_sync(synced_end);
        }
        self.shared.store.note_checkpoint(&state.log, state.high_watermark);
        Ok(())
    }

    /// Whether a clean stop has anything to do here.
    pub(crate) fn has_data(&self) -> bool {
        self.state.lock().log.has_directory()
    }

    /// Blocks.
    pub(crate) fn delete(&self) -> DiskResult<()> {
        let _turn = self.disk_turn.lock();
        let mut state = self.state.lock();
        self.change_role(&mut state, Role::Retired);
        state.high_watermark = Offset(0);
        self.shared.store.delete(&mut state.log)
    }
}
