//! A replica's reads, which happen outside its lock, and what follows from a read or a write that fails.

use std::io::ErrorKind;

use floodmark_host::DiskResult;
use floodmark_metadata::MetadataImage;
use floodmark_storage::{FetchedRecords, LogRead, ReadMode, ReadRange};
use floodmark_wire::{ApiError, ErrorCode, Offset};
use tokio::time::Instant;

use super::{Replica, ReplicaRole, ReplicaState};
use crate::reason_to_quarantine;

pub(crate) struct PlannedRead {
    read: LogRead,
    from: Offset,
    truncations: u64,
}

impl ReplicaState {
    pub(super) fn plan_read(&self, range: ReadRange) -> PlannedRead {
        self.planned_read(range, self.log.read(range, self.high_watermark))
    }

    pub(super) fn plan_client_read(&self, range: ReadRange) -> PlannedRead {
        self.planned_read(range, self.log.read_for_client(range, self.high_watermark))
    }

    pub(super) fn plan_read_into_memory(&self, range: ReadRange) -> PlannedRead {
        self.planned_read(range, self.log.read(range, Offset(0)))
    }

    fn planned_read(&self, range: ReadRange, read: LogRead) -> PlannedRead {
        PlannedRead { read, from: range.from, truncations: self.log.truncation_count() }
    }
}

impl Replica {
    /// Reads on this thread what is cached, and as a blocking job what is not.
    pub(crate) async fn finish_read(
        &self,
        PlannedRead { read, from, truncations }: PlannedRead,
    ) -> Result<FetchedRecords, ErrorCode> {
        let read = match read {
            LogRead::Ready(fetched) => return Ok(fetched),
            LogRead::FromDisk(read) => read,
        };
        let result = match read.run(ReadMode::CachedOnly) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.context.host.blocking(move || read.run(ReadMode::Blocking)).await
            }
            result => result,
        };
        self.check_read(result, from, truncations)
    }

    /// The checksum of the batch that holds `offset`, or `None` if the log has no such batch. Blocks.
    pub(crate) fn checksum_at(&self, offset: Offset) -> Result<Option<u32>, ErrorCode> {
        let state = self.state.lock();
        let lookup = state.log.find_checksum(offset);
        let truncations = state.log.truncation_count();
        drop(state);
        self.check_read(lookup.map(|lookup| lookup.run()).transpose(), offset, truncations)
    }

    /// Voids what was read while the log was being cut, and takes note of damage at or after `from`.
    pub(super) fn check_read<T>(&self, result: DiskResult<T>, from: Offset, truncations: u64) -> Result<T, ErrorCode> {
        let state = &mut *self.state.lock();
        if state.log.truncation_count() != truncations {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        result.map_err(|error| {
            match error.is_damage() {
                true => self.record_read_damage(state, from, &error),
                false => tracing::error!("{error}"),
            }
            ErrorCode::KafkaStorageError
        })
    }

    pub(super) fn after_write<T>(&self, state: &mut ReplicaState, result: DiskResult<T>) -> Result<T, ApiError> {
        self.mark_dirty(state);
        self.start_flush_timer(state);
        state.has_write_failed = result.is_err();
        if result.is_ok() {
            state.unflushed_since.get_or_insert_with(Instant::now);
        }
        result.map_err(|error| {
            if error.is_failed_fsync() {
                self.fail_directory(state, &error);
            } else if !self.try_fail_directory(state, &error) {
                self.record_write_damage(state, &error);
                if self.context.is_disk_full.send_if_different(true) {
                    tracing::error!("{error}");
                }
            }
            ApiError::new(ErrorCode::KafkaStorageError, format!("{} cannot be written: {}", self.name, error.kind()))
        })
    }

    pub(super) fn cannot_write(&self, state: &ReplicaState) -> bool {
        state.has_write_failed && *self.context.is_disk_full.borrow()
    }

    /// Whether a clean stop has anything to do here.
    pub(crate) fn has_data(&self) -> bool {
        self.state.lock().log.has_directory()
    }

    /// Ends this replica, for which `image` has no place. Its log is deleted only if `image` gives grounds. Blocks.
    pub(crate) fn remove(&self, image: &MetadataImage, predates_restore: bool) -> DiskResult<()> {
        let _turn = self.disk_lock.lock();
        let mut state = self.state.lock();
        self.change_role(&mut state, ReplicaRole::Retired);
        state.high_watermark = Offset(0);
        match reason_to_quarantine(image, &state.log, self.context.broker.id, predates_restore) {
            Some(reason) => self.context.store.quarantine_log(&mut state.log, reason),
            None => self.context.store.delete(&mut state.log),
        }
    }
}
