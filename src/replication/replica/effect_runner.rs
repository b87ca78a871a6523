//! Carrying out the effects of one event, while the replica's lock is still held.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use floodmark_host::DiskError;
use floodmark_metadata::timeline::AffectedPartition;
use floodmark_wire::{LeaderEpoch, Offset};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::{LockedReplica, Replica, cleaning_jobs, flush_jobs};
use crate::disk_scheduler::Chore;
use crate::log_directory::LogDirectory;
use crate::replica_state::{Effect, EventContext, ReplicaEvent};
use crate::replicas::ReplicaContext;

/// Where a replica's background work runs, and which of it is already arranged, so that it is not arranged again.
pub struct Schedule {
    /// The directory that holds the log.
    pub directory: Arc<LogDirectory>,
    /// Since when the replica has been marked in [`ReplicaContext::dirty`], if it is.
    pub dirty_since: Option<Instant>,
    /// Whether the replica is marked in [`ReplicaContext::needs_review`].
    pub is_marked_for_review: bool,
    /// Whether a timer will start a flush, as for `flush.ms` or a retry.
    has_flush_timer: bool,
}

impl Schedule {
    pub fn new(directory: Arc<LogDirectory>) -> Self {
        Self { directory, dirty_since: None, is_marked_for_review: false, has_flush_timer: false }
    }
}

/// Carries out the effects of `event`.
pub struct EffectRunner<'a> {
    pub replica: &'a Replica,
    pub locked: &'a mut LockedReplica,
    pub event: EventContext,
}

impl EffectRunner<'_> {
    /// An effect that handles a disk error may add further effects, which are carried out too.
    pub fn run(&mut self) {
        while let Some(effect) = self.event.effects.pop_front() {
            self.carry_out(effect);
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        let context = &self.replica.context;
        let id = self.replica.id();
        let LockedReplica { state, waiting, schedule } = &mut *self.locked;
        match effect {
            Effect::MarkDirty => {
                if schedule.dirty_since.is_none() {
                    schedule.dirty_since = Some(self.event.now);
                    context.dirty.mark(id);
                }
            }
            Effect::CommitWal => schedule.directory.request_commit(context, id, &self.replica.weak_self),
            Effect::Queue(chore) => self.queue_chore(chore),
            Effect::FlushAfter(delay) => self.start_flush_timer(delay),
            Effect::StoreCommitPoint => context.store.update_commit_point(&state.local.log, state.local.high_watermark),
            Effect::UpdateCheckpoint => context.store.update_checkpoint(&state.local.log, state.local.high_watermark),
            Effect::WriteFailed(error) => self.handle_write_error(&error),
            Effect::FailDirectory(error) => self.fail_directory(&error),
            Effect::RequestRepair => context.damaged.mark(id),
            Effect::RequestReview => {
                if !std::mem::replace(&mut schedule.is_marked_for_review, true) {
                    context.needs_review.mark(id);
                }
            }
            Effect::SendProposal => context.pending_proposals.mark(id),
            Effect::WakeFollowers => waiting.wake_followers(),
            Effect::WakeConsumers => waiting.fetches.wake_all(),
            Effect::ReportProgress => waiting.report_progress(),
            Effect::RestartFetch => waiting.restart_fetch(),
            Effect::HighWatermarkRose { end, leader_epoch, is_leader } => {
                self.publish_high_watermark(end, leader_epoch, is_leader)
            }
            Effect::Reached(milestone) => waiting.release(milestone),
            Effect::FailCommitWaiters(error) => waiting.fail_commit_waiters(error),
            Effect::FailLeadershipChecks(error) => waiting.fail_leadership_checks(error),
            Effect::RoleChanged => waiting.on_role_change(),
            Effect::Truncated { from, to } => self.record_truncation(from, to),
            Effect::Report(event) => context.host.report_to_simulator(&event),
        }
    }

    fn publish_high_watermark(&mut self, end: Offset, leader_epoch: LeaderEpoch, is_leader: bool) {
        let ReplicaContext { host, broker, store, .. } = &*self.replica.context;
        let log = &self.locked.state.local.log;
        let partition = self.replica.id();
        host.report_to_simulator(&ReplicaEvent::Committed { node: broker.id, partition, leader_epoch, is_leader, end });
        store.update_commit_point(log, end);
        self.locked.waiting.on_high_watermark(end, log);
    }

    /// Queues a job of this log, unless the same chore is still waiting to start.
    fn queue_chore(&self, chore: Chore) {
        let Some(replica) = self.replica.weak_self.upgrade() else { return };
        if replica.context.store.is_offline(&self.locked.state.local.log) {
            return;
        }
        let job = || match chore {
            Chore::DirectedFlush => flush_jobs::flush_as_directed(replica, self.event.now).boxed(),
            Chore::TimedFlush => flush_jobs::flush_on_timer(replica).boxed(),
            Chore::StoreLogStart => cleaning_jobs::store_log_start(replica).boxed(),
            Chore::DeleteFirstSegment => cleaning_jobs::delete_first_segment(replica).boxed(),
        };
        self.locked.schedule.directory.scheduler.queue_chore(&self.replica.jobs, chore, job);
    }

    fn start_flush_timer(&mut self, delay: Duration) {
        if std::mem::replace(&mut self.locked.schedule.has_flush_timer, true) {
            return;
        }
        let replica = self.replica.weak_self.clone();
        let timer = async move {
            sleep(delay).await;
            let Some(replica) = replica.upgrade() else { return };
            replica.handle_locked(|locked, context| {
                locked.schedule.has_flush_timer = false;
                context.emit(Effect::Queue(Chore::TimedFlush));
            });
        };
        self.replica.context.host.spawn(timer).detach();
    }

    /// Handles a failed append. Unless the whole directory has failed, the disk counts as full until a probe succeeds.
    fn handle_write_error(&mut self, error: &DiskError) {
        let context = &self.replica.context;
        let local = &mut self.locked.state.local;
        if error.is_failed_fsync() {
            self.fail_directory(error);
        } else if !context.try_fail_directory(local.log.data_directory(), error) {
            local.repair.on_write_error(&local.log, error, &mut self.event);
            let is_first_failure = context.is_disk_full.send_if_different(true);
            if is_first_failure {
                tracing::error!("{error}");
            }
        }
    }

    fn fail_directory(&mut self, error: &DiskError) {
        let state = &mut self.locked.state;
        state.retire(&mut self.event);
        self.replica.context.fail_directory(state.local.log.data_directory(), error);
    }

    fn record_truncation(&self, from: Offset, to: Offset) {
        let ReplicaContext { host, broker, control, metrics, .. } = &*self.replica.context;
        host.report_to_simulator(&ReplicaEvent::Truncated);
        metrics.truncations.fetch_add(1, Relaxed);
        metrics.truncated_offsets.fetch_add((from - to).max(0) as u64, Relaxed);
        let id = self.replica.id();
        if let Some(topic) = control.metadata.image().topic(id.topic) {
            let partition = AffectedPartition { topic: topic.name.clone(), index: id.index, old: from.0, new: to.0 };
            control.event_reporter.report_truncation(broker.id, partition);
        }
    }
}
