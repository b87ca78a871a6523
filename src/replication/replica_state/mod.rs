//! One broker's copy of one partition, as a state machine: events go in, and [`Effect`]s come out.
//!
//! Nothing here reads a clock, takes a lock, wakes a task or starts a job. The time comes with each event, in its
//! [`EventContext`], and [`Replica`](crate::Replica) carries out the effects. The only I/O is that of the
//! [`Log`](floodmark_storage::Log).
//!
//! | Type | Its job |
//! |---|---|
//! | [`ReplicaState`] | Changes of role, and the events that mean something different in each role |
//! | [`LocalLog`] | The log and its high watermark, which outlast every role |
//! | [`Leader`] | Advancing the high watermark, and keeping the ISR |
//! | [`Appender`] | A leader's checks on what clients write |
//! | [`Follower`] | Reporting to the leader, and appending what it sends |
//! | [`Cleaner`] | Retention and compaction |
//! | [`ConsumerView`] | What clients may read |

mod appender;
mod cleaner;
mod consumer_view;
mod divergence;
mod effects;
mod follower;
mod leader;
mod local_log;
mod repair;
#[cfg(test)]
mod tests;
mod transactions;

use std::path::PathBuf;
use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_config::TopicConfig;
use floodmark_host::DiskResult;
use floodmark_metadata::{MetadataImage, Partition};
use floodmark_storage::{CompletedFlush, FlushDepth, FlushJob, ReplicaCompleteness, take_replaced_files};
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset};
use tokio::time::Instant;

pub use appender::{AppendOptions, Appended, Appender};
pub use cleaner::{Cleaner, CompactionPass};
pub use consumer_view::{ConsumerFetch, ConsumerFetchResult, ConsumerView, IsolationLevel, OffsetQuery, OffsetSearch};
use divergence::Truncation;
pub use divergence::UnflushedTruncation;
pub use effects::{Effect, EventContext, Milestone, ReplicaEvent};
pub use follower::{AfterResponse, FetchedAt, Follower, parse_and_check_batches};
pub use leader::{FollowerFetch, Leader, ServeResult};
pub use local_log::{LocalLog, PlannedRead, ReadGuard};
pub use transactions::{CoordinatorRevision, VerificationGuard};

use crate::protocol::{LeaderDirectives, LogMismatch};
use crate::replicas::FoundLog;

/// All that a broker knows about its copy of a partition.
pub struct ReplicaState {
    pub local: LocalLog,
    pub cleaner: Cleaner,
    role: Role,
}

/// What a replica does for its partition, with the state that only that role has.
enum Role {
    Leader(Box<Leader>),
    Follower(Follower),
    /// The replica has not had any partition metadata yet.
    Unassigned,
    /// The replica is deleted, stopped, or in a directory that has failed. It never leaves this role.
    Retired,
}

/// A flush of the log's segments that is under way.
pub struct StartedFlush {
    depth: FlushDepth,
    began: Instant,
    /// Whether the replica was in the ISR when the flush began.
    was_in_sync: bool,
}

impl ReplicaState {
    pub fn new(found: FoundLog) -> Self {
        Self { local: LocalLog::new(found), cleaner: Cleaner::default(), role: Role::Unassigned }
    }

    /// The partition's newest metadata, whether this replica leads or follows.
    pub fn partition(&self) -> Option<&Partition> {
        match &self.role {
            Role::Leader(leader) => Some(&leader.leadership.partition),
            Role::Follower(follower) => Some(&follower.partition),
            Role::Unassigned | Role::Retired => None,
        }
    }

    pub fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.partition().map(|partition| partition.leader_epoch)
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.role, Role::Retired)
    }

    pub fn leader(&self) -> Option<&Leader> {
        if let Role::Leader(leader) = &self.role { Some(leader) } else { None }
    }

    /// The leader and its log, if this replica leads, and does so in `epoch` when one is given.
    pub fn leader_mut(&mut self, epoch: Option<LeaderEpoch>) -> Result<(&mut Leader, &mut LocalLog), ErrorCode> {
        match &mut self.role {
            Role::Leader(leader) if epoch.is_none_or(|epoch| epoch == leader.epoch()) => Ok((leader, &mut self.local)),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    pub fn follower_mut(&mut self) -> Option<(&mut Follower, &mut LocalLog)> {
        if let Role::Follower(follower) = &mut self.role { Some((follower, &mut self.local)) } else { None }
    }

    /// The last directives that this replica has given as the leader, or received as a follower.
    fn directives(&self) -> LeaderDirectives {
        match &self.role {
            Role::Leader(leader) => leader.leadership.directives,
            Role::Follower(follower) => follower.directives,
            Role::Unassigned | Role::Retired => LeaderDirectives::default(),
        }
    }

    /// Takes on the role that `partition` gives this broker. A new leader epoch always starts a new role, even with the
    /// same leader: leadership may have moved away and back since the last record that this broker saw.
    pub fn on_metadata(
        &mut self,
        partition: &Arc<Partition>,
        config: Arc<TopicConfig>,
        image: &MetadataImage,
        context: &mut EventContext,
    ) {
        if self.is_retired() {
            return;
        }
        self.local.set_config(config);
        self.local.repair.on_metadata(&self.local.log, partition, context);
        let may_lead = partition.leader == Some(context.broker) && self.local.repair.is_log_usable();
        match &mut self.role {
            Role::Leader(leader) if leader.epoch() == partition.leader_epoch => {
                leader.leadership.update(partition.clone(), self.local.log.end_offset(), context.now);
            }
            Role::Follower(follower) if follower.partition.leader_epoch == partition.leader_epoch => {
                follower.partition = partition.clone();
            }
            _ if may_lead => {
                let leader = Leader::new(partition.clone(), &self.local, context);
                self.change_role(Role::Leader(Box::new(leader)), context);
            }
            _ => {
                let follower = Follower::new(partition.clone(), &self.local, image, context);
                self.change_role(Role::Follower(follower), context);
            }
        }
        if let Role::Leader(leader) = &mut self.role {
            leader.on_metadata(&mut self.local, image, context);
        }
        // Recovery may have left something to flush. Quarantined files may have been waiting for this replica to join
        // the ISR, and a flush is what deletes them.
        if self.local.log.has_unflushed_state() || self.local.log.quarantined_files().next().is_some() {
            context.emit(Effect::MarkDirty);
        }
    }

    /// Acts on a broker having become active, which need not change the partition: a broker that was only silent may
    /// have stayed in the ISR.
    pub fn on_broker_activated(&mut self, image: &MetadataImage, context: &mut EventContext) {
        if self.is_retired() {
            return;
        }
        self.local.repair.request_if_damaged(context);
        if let Role::Leader(leader) = &mut self.role {
            leader.on_metadata(&mut self.local, image, context);
        }
    }

    /// Takes this replica out of service for good.
    pub fn retire(&mut self, context: &mut EventContext) {
        self.change_role(Role::Retired, context);
    }

    /// Replaces the role. The old epoch's waiters fail with this event, before the offsets that they wait for can be
    /// truncated or overwritten with another leader's records.
    fn change_role(&mut self, role: Role, context: &mut EventContext) {
        if context.has_bug(Bug::AcknowledgesWhenDeposed) {
            context.emit(Effect::Reached(Milestone::Committed(self.local.log.end_offset())));
        }
        self.role = role;
        self.cleaner.has_role = !self.is_retired();
        context.emit(Effect::RoleChanged);
    }

    /// Makes this replica's progress count: a follower sends it to the leader, and a leader acts on it directly.
    fn publish_progress(&mut self, context: &mut EventContext) {
        match &mut self.role {
            Role::Leader(leader) => leader.advance(&mut self.local, context),
            Role::Follower(_) => context.emit(Effect::ReportProgress),
            Role::Unassigned | Role::Retired => {}
        }
    }

    /// Counts the records that a commit of the write-ahead log has flushed.
    pub fn on_wal_commit(&mut self, context: &mut EventContext) {
        let flushed_before = self.local.log.flushed_records_end();
        self.local.log.collect_wal_commits();
        self.after_records_flushed(flushed_before, context.now, context);
        // The commit may have failed.
        self.flush_if_directed(context);
    }

    /// Whether the leader's directives call for a flush that no commit of the write-ahead log will provide.
    pub fn owes_segment_flush(&self) -> bool {
        self.local.owes_segment_flush(self.directives())
    }

    pub fn flush_if_directed(&self, context: &mut EventContext) {
        self.local.flush_if_directed(self.directives(), context);
    }

    /// Starts a flush of the segments, and returns its job if it has any work. The caller must pass the outcome to
    /// [`Self::on_flush_finished`] or [`LocalLog::on_flush_failed`].
    pub fn begin_flush(
        &mut self,
        depth: FlushDepth,
        context: &mut EventContext,
    ) -> DiskResult<(StartedFlush, Option<FlushJob>)> {
        if depth > FlushDepth::Records {
            self.local.log.clear_tail_cache();
        }
        let was_in_sync =
            self.partition().is_some_and(|partition| partition.in_sync_replicas.contains(&context.broker));
        let job = FlushJob::plan(&mut self.local.log, depth, self.local.high_watermark, context.now_ms)?;
        Ok((StartedFlush { depth, began: context.now, was_in_sync }, job))
    }

    /// Records and publishes a flush. Returns the quarantined files that are no longer needed.
    pub fn on_flush_finished(
        &mut self,
        flush: StartedFlush,
        completed: Option<CompletedFlush>,
        context: &mut EventContext,
    ) -> Vec<PathBuf> {
        let flushed_before = self.local.log.flushed_records_end();
        let cleaned_before = self.local.log.flushed_cleaned_offsets();
        if let Some(completed) = completed {
            completed.apply(&mut self.local.log);
        }
        if flush.depth > FlushDepth::Records {
            context.emit(Effect::UpdateCheckpoint);
        }
        self.after_records_flushed(flushed_before, flush.began, context);
        if cleaned_before != self.local.log.flushed_cleaned_offsets() {
            self.publish_progress(context);
        }
        let Some(partition) = self.partition().filter(|_| self.local.repair.damage().is_none()) else {
            return Vec::new();
        };
        let completeness = ReplicaCompleteness {
            high_watermark: self.local.high_watermark,
            has_all_committed: flush.was_in_sync,
            lossy_epoch: partition.lossy_epoch,
        };
        take_replaced_files(&mut self.local.log, completeness)
    }

    /// Publishes how far the records are flushed, now that this may have risen from `flushed_before`. Any record that
    /// is still unflushed counts as written at `began`.
    fn after_records_flushed(&mut self, flushed_before: Offset, began: Instant, context: &mut EventContext) {
        self.local.on_records_flushed(flushed_before, began, context);
        let flushed_end = self.local.log.flushed_records_end();
        let has_progress = match &self.role {
            Role::Follower(follower) => follower.must_report_flush(flushed_before..flushed_end, context),
            _ => flushed_before < flushed_end,
        };
        if has_progress {
            self.publish_progress(context);
        }
    }

    /// Acts on the end of a move to another directory, which has flushed the records that were waiting for the old
    /// directory's write-ahead log.
    pub fn on_directory_move_finished(&mut self, context: &mut EventContext) {
        self.publish_progress(context);
        self.flush_if_directed(context);
    }

    pub fn check_retention(&mut self, context: &mut EventContext) {
        let has_progress = self.cleaner.check_retention(&mut self.local, context);
        if has_progress {
            self.publish_progress(context);
        }
    }

    pub fn on_segment_deleted(&mut self, context: &mut EventContext) {
        self.cleaner.on_segment_deleted(&mut self.local, context);
        self.publish_progress(context);
    }

    /// Starts a compaction pass if one is due. The caller must give the pass to [`Cleaner::end_compaction`].
    pub fn begin_compaction(&mut self, context: &mut EventContext) -> Option<CompactionPass> {
        let compacted_by_all = self.directives().compacted_by_all;
        self.cleaner.begin_compaction(&mut self.local, compacted_by_all, context)
    }

    /// Takes one step towards a log that matches the leader's. The next fetch shows whether another step is needed.
    /// Does nothing if the replica's epoch or log end is no longer `fetched_at`.
    ///
    /// `own_checksum` is that of the log's last batch, if the leader has sent its own.
    pub fn on_mismatch(
        &mut self,
        fetched_at: FetchedAt,
        mismatch: LogMismatch,
        own_checksum: Option<u32>,
        context: &mut EventContext,
    ) -> Option<UnflushedTruncation> {
        let (follower, local) = self.follower_mut().filter(|(follower, local)| follower.is_at(local, fetched_at))?;
        let truncation = follower.on_mismatch(local, mismatch, own_checksum, context)?;
        self.truncate(truncation, context)
    }

    /// Quarantines the log from its damage on, so that the fetcher copies that part again. The controller must have
    /// made this replica unelectable.
    pub fn on_repair_allowed(&mut self, context: &mut EventContext) -> Option<UnflushedTruncation> {
        let (follower, local) = self.follower_mut()?;
        let damaged_from = local.repair.take_repairable_damage(&follower.partition, context)?;
        self.truncate(Truncation::QuarantineDamage(damaged_from), context)
    }

    fn truncate(&mut self, truncation: Truncation, context: &mut EventContext) -> Option<UnflushedTruncation> {
        let truncated = truncation.apply(&mut self.local.log, context);
        self.cleaner.on_truncation(&self.local);
        self.local.on_truncation(truncated, context)
    }
}
