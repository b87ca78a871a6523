//! A replica as the rest of the broker uses it: its [state machine](crate::replica_state) behind a lock, with the
//! requests that wait on it and the disk jobs that work for it.

pub(crate) mod cleaning_jobs;
mod effect_runner;
pub(crate) mod flush_jobs;
mod reader;
pub(crate) mod truncation_jobs;
mod waiting;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use floodmark_config::TopicConfig;
use floodmark_host::lock_without_stalling_runtime;
use floodmark_storage::{AppendInfo, Log, LogName};
use floodmark_wire::records::{Batch, TransactionMarker};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, Offset, PartitionId, TopicId};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use effect_runner::{EffectRunner, Schedule};
pub use reader::{LogOffsets, ReadableOffsets, ReplicaReader};
pub use waiting::Waiter;
use waiting::Waiting;

use crate::disk_scheduler::{JobClass, LogJobs};
use crate::replica_state::{AppendOptions, Appended, Appender, EventContext, Leader, ReplicaState, VerificationGuard};
use crate::replicas::{FoundLog, ReplicaContext};

/// More than an append emits, so that the queue of effects is allocated once.
const USUAL_EFFECTS: usize = 16;

/// A partition's log on this broker, with its role and the requests that wait on it.
pub struct Replica {
    name: LogName,
    pub(crate) context: Arc<ReplicaContext>,
    /// Gives the background jobs that this replica starts a handle to it.
    weak_self: Weak<Self>,
    locked: Mutex<LockedReplica>,
    /// Keeps the disk jobs that flush, truncate, clean, move or delete the log from overlapping. Such a job is called a
    /// job of this log.
    jobs: Arc<LogJobs>,
}

/// Everything that a replica's lock protects.
pub(crate) struct LockedReplica {
    pub state: ReplicaState,
    pub waiting: Waiting,
    pub schedule: Schedule,
}

/// The outcome of a successful append.
pub struct AppendResult {
    /// Where the batch is in the log. For a retried batch, this is where it went the first time.
    pub written: AppendInfo,
    pub is_retry: bool,
    pub log_start: Offset,
    /// Completes when the write may be acknowledged.
    pub commit: Waiter,
}

impl Replica {
    pub(crate) fn new(context: Arc<ReplicaContext>, found: FoundLog) -> Arc<Self> {
        let name = found.log.name().clone();
        let locked = Mutex::new(LockedReplica {
            waiting: Waiting::new(name.id, found.log.end_offset()),
            schedule: Schedule::new(context.directory_of(&found.log)),
            state: ReplicaState::new(found),
        });
        Arc::new_cyclic(|this| Self { name, context, weak_self: this.clone(), locked, jobs: Arc::default() })
    }

    pub fn id(&self) -> PartitionId {
        self.name.id
    }

    pub fn name(&self) -> &LogName {
        &self.name
    }

    pub fn config(&self) -> Arc<TopicConfig> {
        self.inspect_log(|log| log.config().clone())
    }

    /// The epoch in which this replica leads, if it does.
    pub fn leading_epoch(&self) -> Option<LeaderEpoch> {
        self.inspect(|state| state.leader().map(Leader::epoch))
    }

    pub fn reader(&self) -> ReplicaReader<'_> {
        ReplicaReader(self)
    }

    /// Appends a batch that has been validated. A batch that an idempotent producer has retried is not written again,
    /// but its acknowledgement still waits for the original to be committed.
    pub fn append(&self, batch: Batch, options: AppendOptions) -> Result<AppendResult, ApiError> {
        self.append_with(options, |appender| appender.append(batch))
    }

    /// Appends validated batches that a mirror has copied from the topic `source`. They keep their offsets, so the log
    /// must end exactly where they begin.
    pub fn append_mirrored(&self, source: TopicId, batches: Vec<Batch>) -> Result<AppendResult, ApiError> {
        let options = AppendOptions { needs_commit: true, ..AppendOptions::default() };
        self.append_with(options, |appender| appender.append_mirrored(source, batches))
    }

    fn append_with(
        &self,
        options: AppendOptions,
        append: impl FnOnce(Appender<'_>) -> Result<Appended, ApiError>,
    ) -> Result<AppendResult, ApiError> {
        self.handle_locked(|LockedReplica { state, waiting, .. }, context| {
            let bytes_before = state.local.log.appended_bytes();
            let Appended { written, is_retry, milestone } = append(Appender::new(state, options, context)?)?;
            self.context.bulk_pacer.record_write(state.local.log.appended_bytes() - bytes_before);
            let log_start = state.local.log.start_offset();
            Ok(AppendResult { written, is_retry, log_start, commit: waiting.wait_for(milestone) })
        })
    }

    /// Appends the marker that commits or aborts a transaction, unless it is out of date. A marker with no `guard`
    /// comes from an operator. `leader_epoch` means the same as in [`AppendOptions`].
    pub fn append_marker(
        &self,
        marker: TransactionMarker,
        leader_epoch: Option<LeaderEpoch>,
        guard: Option<VerificationGuard>,
    ) -> Result<Waiter, ErrorCode> {
        let options =
            AppendOptions { needs_commit: true, leader_epoch, verification_guard: guard, sequence_if_unknown: None };
        self.handle_locked(|LockedReplica { state, waiting, .. }, context| {
            let appended = Appender::new(state, options, context).and_then(|appender| appender.append_marker(marker));
            Ok(waiting.wait_for(appended.map_err(|error| error.code())?))
        })
    }

    /// Returns a waiter that completes when the records before `end` are committed in `epoch`. `None` stands for all
    /// that the log holds now.
    pub fn commit_waiter(&self, epoch: LeaderEpoch, end: Option<Offset>) -> Result<Waiter, ErrorCode> {
        let LockedReplica { state, waiting, .. } = &mut *self.lock();
        let (leader, local) = state.leader_mut(Some(epoch))?;
        Ok(waiting.wait_for(leader.commit_milestone(local, end.unwrap_or(local.log.end_offset()))?))
    }

    /// Deletes the records before `offset`, or all committed records if it is `None`. Returns the new log start offset,
    /// and a waiter that completes once every electable replica has stored that offset.
    pub fn delete_records(&self, offset: Option<Offset>) -> Result<(Offset, Waiter), ErrorCode> {
        self.handle_locked(|LockedReplica { state, waiting, .. }, context| {
            let (leader, local) = state.leader_mut(None)?;
            let milestone = leader.delete_records(local, offset, context)?;
            Ok((local.log.start_offset(), waiting.wait_for(Some(milestone))))
        })
    }

    /// The log directory that holds this replica.
    pub fn data_directory(&self) -> std::path::PathBuf {
        self.inspect_log(|log| log.data_directory().to_owned())
    }

    /// Looks at the state under the replica's lock.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&ReplicaState) -> T) -> T {
        look(&self.lock().state)
    }

    pub(crate) fn inspect_log<T>(&self, look: impl FnOnce(&Log) -> T) -> T {
        self.inspect(|state| look(&state.local.log))
    }

    /// Gives the state machine one event, and carries out its effects before any other event.
    pub(crate) fn handle<T>(&self, event: impl FnOnce(&mut ReplicaState, &mut EventContext) -> T) -> T {
        self.handle_locked(|locked, context| event(&mut locked.state, context))
    }

    /// Like [`Self::handle`], for an event that also starts to wait on the replica. It does so before the event's own
    /// effects, and so misses none of them.
    pub(crate) fn handle_locked<T>(&self, event: impl FnOnce(&mut LockedReplica, &mut EventContext) -> T) -> T {
        self.handle_with_guard(self.lock(), event)
    }

    /// Like [`Self::handle`], but returns `None` instead of waiting for the replica's lock for longer than `limit`.
    pub(crate) fn try_handle<T>(
        &self,
        limit: Duration,
        event: impl FnOnce(&mut ReplicaState, &mut EventContext) -> T,
    ) -> Option<T> {
        let guard = self.locked.try_lock_for(limit)?;
        Some(self.handle_with_guard(guard, |locked, context| event(&mut locked.state, context)))
    }

    /// A truncation or a move holds the lock while it waits for the device.
    fn lock(&self) -> MutexGuard<'_, LockedReplica> {
        lock_without_stalling_runtime(&self.locked)
    }

    fn handle_with_guard<T>(
        &self,
        mut locked: MutexGuard<'_, LockedReplica>,
        event: impl FnOnce(&mut LockedReplica, &mut EventContext) -> T,
    ) -> T {
        let host = &self.context.host;
        let mut context = EventContext {
            broker: self.context.broker.id,
            now: Instant::now(),
            now_ms: host.wall_clock_ms(),
            is_disk_full: *self.context.is_disk_full.borrow(),
            planted_bugs: host.planted_bugs(),
            effects: VecDeque::with_capacity(USUAL_EFFECTS),
        };
        let result = event(&mut locked, &mut context);
        EffectRunner { replica: self, locked: &mut locked, event: context }.run();
        result
    }

    /// Queues a disk job that leaves the log's files as they are, in the scheduler of the log's directory. It runs to
    /// its end even if nobody awaits the result.
    pub(crate) fn run_on_disk<T, F>(&self, class: JobClass, job: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        self.lock().schedule.directory.scheduler.run(class, None, job)
    }

    /// Like [`Self::run_on_disk`], but for a job of this log, which overlaps no other. `job` is given the replica.
    pub(crate) fn run_log_job<T, F, J>(
        self: &Arc<Self>,
        class: JobClass,
        job: J,
    ) -> impl Future<Output = T> + Send + use<T, F, J>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
        J: FnOnce(Arc<Self>) -> F,
    {
        let job = job(self.clone());
        self.lock().schedule.directory.scheduler.run(class, Some(&self.jobs), job)
    }
}
