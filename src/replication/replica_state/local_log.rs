//! The part of a replica that outlasts its roles: the log, how much of it is committed, and whether it can be written.

use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_config::TopicConfig;
use floodmark_host::{DiskError, DiskResult};
use floodmark_storage::{FlushJob, Log, LogRead, ReadRange, leave_wal};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, Offset};
use tokio::time::Instant;

use super::repair::{LogDamage, Repair};
use super::{Effect, EventContext, UnflushedTruncation};
use crate::disk_scheduler::Chore;
use crate::leadership::LogEnds;
use crate::log_flusher::FLUSH_INTERVAL;
use crate::protocol::LeaderDirectives;
use crate::replicas::FoundLog;

/// A log, with what replication knows about it.
pub struct LocalLog {
    pub log: Log,
    /// The records before this offset are committed. A follower's value lags behind its leader's.
    pub high_watermark: Offset,
    /// At its last check, this replica's own retention would have deleted the records before this offset.
    pub expired_end: Offset,
    pub repair: Repair,
    /// When the oldest unflushed write was made. If that was during a flush, this is when the flush began.
    unflushed_since: Option<Instant>,
    /// Whether the last append failed.
    has_write_failed: bool,
    /// True from a truncation until it is flushed. Nothing may be appended in place of the removed records before then.
    is_truncating: bool,
}

/// A read that has been planned under the replica's lock, and is carried out without it.
pub struct PlannedRead {
    pub read: LogRead,
    pub guard: ReadGuard,
}

/// What [`LocalLog::check_read`] needs to know about the moment when a read was planned.
#[derive(Clone, Copy)]
pub struct ReadGuard {
    from: Offset,
    truncations: u64,
}

impl LocalLog {
    pub fn new(FoundLog { log, high_watermark, may_be_older_copy }: FoundLog) -> Self {
        Self {
            repair: Repair::new(&log, may_be_older_copy),
            log,
            high_watermark,
            expired_end: Offset(0),
            unflushed_since: None,
            has_write_failed: false,
            is_truncating: false,
        }
    }

    pub fn set_config(&mut self, config: Arc<TopicConfig>) {
        if config.retention != self.log.config().retention {
            self.expired_end = Offset(0);
        }
        self.log.set_config(config);
    }

    pub fn ends(&self) -> LogEnds {
        LogEnds { end: self.log.end_offset(), flushed_end: self.log.flushed_records_end() }
    }

    pub fn unflushed_since(&self) -> Option<Instant> {
        self.unflushed_since
    }

    /// Whether the last write failed, and the disk has not been found to have free space since.
    pub fn cannot_write(&self, context: &EventContext) -> bool {
        self.has_write_failed && context.is_disk_full
    }

    /// False while the log waits for a repair, or for the flush of a truncation.
    pub fn may_fetch(&self) -> bool {
        self.repair.damage().is_none() && !self.is_truncating
    }

    /// Runs `append`, and arranges for its records to be flushed. Every write goes through here, in either role.
    pub fn write<T>(
        &mut self,
        append: impl FnOnce(&mut Log) -> DiskResult<T>,
        context: &mut EventContext,
    ) -> Result<T, ApiError> {
        let appended = append(&mut self.log);
        // Even an append that fails may have written some of its batches.
        context.emit(Effect::MarkDirty);
        if self.log.awaits_wal_commit() {
            context.emit(Effect::CommitWal);
            if context.has_bug(Bug::AcknowledgesBeforeWalFlush) {
                self.log.collect_wal_commits();
            }
        }
        let flush_delay = Duration::from_millis(self.log.config().flush_ms);
        if flush_delay < FLUSH_INTERVAL && !self.log.is_flushed_or_in_wal(self.log.end_offset()) {
            context.emit(Effect::FlushAfter(flush_delay));
        }
        self.has_write_failed = appended.is_err();
        match appended {
            Ok(value) => {
                self.unflushed_since.get_or_insert(context.now);
                Ok(value)
            }
            Err(error) => {
                let problem = format!("{} cannot be written: {}", self.log.name(), error.kind());
                context.emit(Effect::WriteFailed(error));
                Err(ApiError::new(ErrorCode::KafkaStorageError, problem))
            }
        }
    }

    /// Raises the high watermark to `end`, if that is higher.
    pub fn raise_high_watermark(
        &mut self,
        end: Offset,
        leader_epoch: LeaderEpoch,
        is_leader: bool,
        context: &mut EventContext,
    ) {
        if end <= self.high_watermark {
            return;
        }
        assert!(end <= self.log.end_offset(), "{}: the high watermark {end} is past the log", self.log.name());
        self.high_watermark = end;
        self.log.on_high_watermark_advanced(end);
        context.emit(Effect::HighWatermarkRose { end, leader_epoch, is_leader });
        context.emit(Effect::MarkDirty);
    }

    /// Advances the log start offset to `offset`, if that is higher, and has the segments before it deleted.
    pub fn delete_before(&mut self, offset: Offset, context: &mut EventContext) {
        if self.log.advance_start_offset(offset) {
            self.repair.forget_deleted_damage(&self.log);
            context.emit(Effect::WakeConsumers);
            context.emit(Effect::MarkDirty);
            context.emit(Effect::Queue(Chore::StoreLogStart));
        }
    }

    /// Whether the log holds records that `directives` require to be flushed, and that are not.
    pub fn owes_flush(&self, directives: LeaderDirectives) -> bool {
        self.log.flushed_records_end() < directives.flush_end.min(self.log.end_offset())
    }

    /// Whether it owes a flush that no commit of the write-ahead log will provide.
    pub fn owes_segment_flush(&self, directives: LeaderDirectives) -> bool {
        !self.log.is_flushed_or_in_wal(directives.flush_end.min(self.log.end_offset()))
    }

    pub fn flush_if_directed(&self, directives: LeaderDirectives, context: &mut EventContext) {
        if self.owes_segment_flush(directives) {
            context.emit(Effect::Queue(Chore::DirectedFlush));
        }
    }

    /// Notes that the flushed end may have risen from `flushed_before`, by a flush that began at `began`.
    pub fn on_records_flushed(&mut self, flushed_before: Offset, began: Instant, context: &mut EventContext) {
        let LogEnds { end, flushed_end } = self.ends();
        if flushed_end == end {
            self.unflushed_since = None;
        } else if flushed_end > flushed_before {
            self.unflushed_since = Some(began);
        }
        context.emit(Effect::StoreCommitPoint);
    }

    /// Handles a flush that could not write or find a file, so that the next one tries again. A failed fsync must fail
    /// the directory instead.
    pub fn on_flush_failed(&mut self, error: &DiskError, context: &mut EventContext) {
        FlushJob::abandon(&mut self.log);
        self.repair.on_write_error(&self.log, error, context);
        context.emit(Effect::MarkDirty);
        // A log that has lost a file can never be flushed, and must not keep the write-ahead log from shrinking. After
        // any error but a failed fsync, the next flush tries this again.
        if error.is_missing_or_replaced()
            && let Err(error) = leave_wal(&mut self.log)
            && error.is_failed_fsync()
        {
            context.emit(Effect::FailDirectory(error));
        }
    }

    /// Does what must follow any operation that removed the end of the log. Unless that failed, the replica fetches
    /// nothing until [`Self::on_truncation_flushed`].
    pub fn on_truncation(
        &mut self,
        truncated: DiskResult<()>,
        context: &mut EventContext,
    ) -> Option<UnflushedTruncation> {
        let end = self.log.end_offset();
        let has_removed_committed = end < self.high_watermark;
        self.high_watermark = self.high_watermark.clamp(self.log.start_offset(), end);
        self.expired_end = Offset(0);
        if let Err(error) = truncated {
            // The truncation may be half done, so none of the log can be trusted.
            if !error.is_failed_fsync() && (error.is_damage() || error.is_full()) {
                self.repair.record(&self.log, LogDamage { from: Offset(0), is_usable: false }, &error, context);
            } else {
                context.emit(Effect::FailDirectory(error));
            }
            return None;
        }
        self.is_truncating = true;
        Some(UnflushedTruncation { has_removed_committed })
    }

    pub fn on_truncation_flushed(&mut self, context: &mut EventContext) {
        self.is_truncating = false;
        context.emit(Effect::RestartFetch);
    }

    /// Plans a read for a follower. Only the records below the high watermark may be sent with sendfile.
    pub fn plan_read(&self, range: ReadRange) -> PlannedRead {
        PlannedRead { read: self.log.reader().read(range, self.high_watermark), guard: self.read_guard(range.from) }
    }

    pub fn plan_client_read(&self, range: ReadRange) -> PlannedRead {
        PlannedRead {
            read: self.log.reader().read_for_client(range, self.high_watermark),
            guard: self.read_guard(range.from),
        }
    }

    /// Plans a read that never uses sendfile.
    pub fn plan_read_into_memory(&self, range: ReadRange) -> PlannedRead {
        PlannedRead { read: self.log.reader().read(range, Offset(0)), guard: self.read_guard(range.from) }
    }

    /// The guard for a read that is planned now, and begins at `from`.
    pub fn read_guard(&self, from: Offset) -> ReadGuard {
        ReadGuard { from, truncations: self.log.truncation_count() }
    }

    /// Checks the result of a read. Rejects it if the log has been truncated since the read was planned, and records
    /// any damage that it found.
    pub fn check_read<T>(
        &mut self,
        result: DiskResult<T>,
        guard: ReadGuard,
        context: &mut EventContext,
    ) -> Result<T, ErrorCode> {
        if self.log.truncation_count() != guard.truncations {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        result.map_err(|error| {
            if error.is_damage() {
                self.repair.on_read_error(&mut self.log, guard.from, &error, context);
            } else {
                tracing::error!("{error}");
            }
            ErrorCode::KafkaStorageError
        })
    }
}
