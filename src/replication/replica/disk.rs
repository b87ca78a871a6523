//! A replica's disk jobs and reads, and its handling of reads and writes that fail.
//!
//! A read is planned under the replica's lock and carried out without it, so a slow disk does not block appends. The
//! log may be truncated in between, so every result is checked afterwards.

use std::io::ErrorKind;
use std::sync::Arc;

use floodmark_host::DiskResult;
use floodmark_metadata::MetadataImage;
use floodmark_storage::{FetchedRecords, LogRead, ReadMode, ReadRange};
use floodmark_wire::{ApiError, ErrorCode, Offset};
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{Replica, ReplicaRole, ReplicaState};
use crate::disk_scheduler::{Chore, JobClass};
use crate::reason_to_quarantine;

/// A read that has been planned under the replica's lock, for [`Replica::finish_read`] to carry out.
pub(crate) struct PlannedRead {
    read: LogRead,
    from: Offset,
    /// The log's truncation count when the read was planned.
    truncations: u64,
}

impl ReplicaState {
    /// Plans a read for a follower. Only the records below the high watermark may be sent with sendfile.
    pub(super) fn plan_read(&self, range: ReadRange) -> PlannedRead {
        self.planned_read(range, self.log.read(range, self.high_watermark))
    }

    /// Plans a read for a consumer.
    pub(super) fn plan_client_read(&self, range: ReadRange) -> PlannedRead {
        self.planned_read(range, self.log.read_for_client(range, self.high_watermark))
    }

    /// Plans a read that never uses sendfile.
    pub(super) fn plan_read_into_memory(&self, range: ReadRange) -> PlannedRead {
        self.planned_read(range, self.log.read(range, Offset(0)))
    }

    fn planned_read(&self, range: ReadRange, read: LogRead) -> PlannedRead {
        PlannedRead { read, from: range.from, truncations: self.log.truncation_count() }
    }
}

impl Replica {
    /// Queues a disk job that leaves the log's files as they are, in the scheduler of the log's directory. It runs to
    /// its end even if nobody awaits the result.
    pub(crate) fn run_on_disk<T, F>(&self, class: JobClass, job: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        self.state.lock().directory.scheduler.run(class, None, job)
    }

    /// Like [`Self::run_on_disk`], but for a job of this log, which overlaps no other.
    pub(crate) fn run_log_job<T, F>(&self, class: JobClass, job: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        self.state.lock().directory.scheduler.run(class, Some(&self.jobs), job)
    }

    /// Queues a job of this log, unless the same chore is still waiting to start.
    pub(super) fn queue_chore(
        &self,
        state: &ReplicaState,
        chore: Chore,
        job: impl FnOnce(Arc<Self>) -> BoxFuture<'static, ()>,
    ) {
        if let Some(this) = self.weak_self.upgrade() {
            state.directory.scheduler.queue_chore(&self.jobs, chore, || job(this));
        }
    }

    /// Carries out a planned read: on this thread if the data is in the page cache, and otherwise as a disk job.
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
                self.run_on_disk(JobClass::Read, async move { read.run(ReadMode::Blocking) }).await
            }
            result => result,
        };
        self.check_read(result, from, truncations)
    }

    /// The checksum of the batch that holds `offset`, or `None` if the log has no such batch. Does blocking I/O.
    pub(crate) fn checksum_at(&self, offset: Offset) -> Result<Option<u32>, ErrorCode> {
        let state = self.state.lock();
        let lookup = state.log.find_checksum(offset);
        let truncations = state.log.truncation_count();
        drop(state);
        self.check_read(lookup.map(|lookup| lookup.run()).transpose(), offset, truncations)
    }

    /// Checks the result of a read that began at `from`, when the log's truncation count was `truncations`. Rejects it
    /// if the log has been truncated since, and records any damage that the read found.
    pub(super) fn check_read<T>(&self, result: DiskResult<T>, from: Offset, truncations: u64) -> Result<T, ErrorCode> {
        let state = &mut *self.state.lock();
        if state.log.truncation_count() != truncations {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        let error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        if error.is_damage() {
            self.record_read_damage(state, from, &error);
        } else {
            tracing::error!("{error}");
        }
        Err(ErrorCode::KafkaStorageError)
    }

    /// Does what must follow every append, on a leader or a follower: arranges for a flush, and handles a disk error.
    pub(super) fn after_write<T>(&self, state: &mut ReplicaState, result: DiskResult<T>) -> Result<T, ApiError> {
        self.mark_dirty(state);
        self.request_wal_commit(state);
        self.start_flush_timer(state);
        state.has_write_failed = result.is_err();
        let error = match result {
            Ok(value) => {
                state.unflushed_since.get_or_insert_with(Instant::now);
                return Ok(value);
            }
            Err(error) => error,
        };
        if error.is_failed_fsync() {
            self.fail_directory(state, &error);
        } else if !self.try_fail_directory(state, &error) {
            self.record_write_damage(state, &error);
            let is_first_failure = self.context.is_disk_full.send_if_different(true);
            if is_first_failure {
                tracing::error!("{error}");
            }
        }
        Err(ApiError::new(ErrorCode::KafkaStorageError, format!("{} cannot be written: {}", self.name, error.kind())))
    }

    /// Whether this replica's last write failed, and the disk has not been found to have free space since.
    pub(super) fn cannot_write(&self, state: &ReplicaState) -> bool {
        state.has_write_failed && *self.context.is_disk_full.borrow()
    }

    /// Whether the log has a directory on disk, which it gets with its first write.
    pub(crate) fn has_data(&self) -> bool {
        self.state.lock().log.has_directory()
    }

    /// Retires a replica that `image` no longer assigns to this broker. Its log is deleted if `image` proves that it
    /// should be, and is otherwise quarantined. Only a job of this log may call it.
    pub(crate) fn remove(&self, image: &MetadataImage, predates_restore: bool) -> DiskResult<()> {
        let mut state = self.state.lock();
        self.change_role(&mut state, ReplicaRole::Retired);
        state.high_watermark = Offset(0);
        match reason_to_quarantine(image, &state.log, self.context.broker.id, predates_restore) {
            Some(reason) => self.context.store.quarantine_log(&mut state.log, reason),
            None => self.context.store.delete(&mut state.log),
        }
    }
}
