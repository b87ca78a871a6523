//! A replica in the leader role: it serves its followers, advances the high watermark, and proposes ISR changes.

use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::DiskResult;
use floodmark_metadata::decide::{BrokerIdAndEpoch, IsrProposal};
use floodmark_metadata::{MetadataImage, Partition, PartitionChangeCause};
use floodmark_storage::{Log, LogName, ReadRange};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, Offset};

use super::divergence::find_mismatch;
use super::transactions::Transactions;
use super::{Effect, EventContext, LocalLog, Milestone, PlannedRead};
use crate::fetch_session::FetchStream;
use crate::leadership::{FollowerProgress, Leadership, LogEnds, ReviewContext};
use crate::protocol::{FetchPosition, LeaderUpdate, LogMismatch, OpenFetchSession};
use crate::throttle::ThrottledSides;

/// A leader's state for one leader epoch.
pub struct Leader {
    pub leadership: Leadership,
    pub transactions: Transactions,
    /// Whether this leader has lost both a follower and the controller. It then refuses writes, so that clients look
    /// for another leader.
    cannot_commit: bool,
}

/// A position that a follower has reported.
#[derive(Clone, Copy)]
pub struct FollowerFetch<'a> {
    pub session: &'a OpenFetchSession,
    pub position: FetchPosition,
    /// Whether the follower's broker is active in the newest metadata. Only then may it join the ISR.
    pub is_active: &'a dyn Fn() -> bool,
}

/// What the fetch session should do about a follower's fetch.
pub enum ServeResult {
    /// This replica does not lead in the follower's epoch, or does not accept that broker as a follower. The fetch
    /// waits for new metadata.
    NotLeading,
    /// Send this mismatch to the follower.
    Mismatch(LogMismatch),
    /// Send the follower a snapshot of the log's start, since its log cannot be continued.
    NeedsLogStart,
    /// Send the follower the checksum of the batch at its last offset.
    NeedsChecksum,
    /// The whole log has been sent, or the stream's window is full. Only the update may be sent.
    Parked(LeaderUpdate),
    /// A throttle lets nothing through for this long.
    Throttled(Duration),
    /// Carry out this read, send the records, and charge them to these throttles.
    Records(LeaderUpdate, PlannedRead, ThrottledSides),
}

impl Leader {
    pub fn new(partition: Arc<Partition>, local: &LocalLog, context: &EventContext) -> Self {
        let log_end = local.log.end_offset();
        if partition.lossy_epoch == Some(partition.leader_epoch) {
            tracing::warn!(
                "{}: this broker leads from epoch {} without proof that it holds every committed record; some \
                 from offset {log_end} on may be lost",
                local.log.name(),
                partition.leader_epoch
            );
        }
        Self {
            leadership: Leadership::new(partition, log_end, context.now, context.planted_bugs),
            transactions: Transactions::default(),
            cannot_commit: false,
        }
    }

    pub fn epoch(&self) -> LeaderEpoch {
        self.leadership.partition.leader_epoch
    }

    pub fn cannot_commit(&self) -> bool {
        self.cannot_commit
    }

    /// Runs `append` on the log with this leader's epoch, and has the followers sent the new records.
    pub fn extend_log<T>(
        &mut self,
        local: &mut LocalLog,
        append: impl FnOnce(&mut Log, LeaderEpoch) -> DiskResult<T>,
        context: &mut EventContext,
    ) -> Result<T, ApiError> {
        self.leadership.before_append(local.log.end_offset(), context.now);
        context.emit(Effect::WakeFollowers);
        context.emit(Effect::RequestReview);
        let written = local.write(|log| append(log, self.epoch()), context)?;
        self.advance(local, context);
        Ok(written)
    }

    /// What a request must wait for, until the records before `offset` are committed. `None` if they already are.
    pub fn commit_milestone(&self, local: &LocalLog, offset: Offset) -> Result<Option<Milestone>, ErrorCode> {
        if offset <= local.high_watermark {
            Ok(None)
        } else if self.leadership.partition.is_under_min_isr() {
            Err(ErrorCode::NotEnoughReplicasAfterAppend)
        } else {
            Ok(Some(Milestone::Committed(offset)))
        }
    }

    /// Acts on whatever has changed in the log, the followers' positions or the settings. It applies retention, updates
    /// the directives, advances the high watermark, and completes the requests that are satisfied.
    pub fn advance(&mut self, local: &mut LocalLog, context: &mut EventContext) {
        let leadership = &mut self.leadership;
        local.delete_before(leadership.expired_by_all(local.expired_end), context);
        let ends = local.ends();
        let cleaned = local.log.flushed_cleaned_offsets();
        let has_new_flush_directive = leadership.update_flush_directive(ends);
        let has_new_cleaning_directive = leadership.update_cleaning_directives(local.log.deleted_end(), cleaned);
        if has_new_flush_directive || has_new_cleaning_directive {
            context.emit(Effect::WakeFollowers);
        }
        context.emit(Effect::Reached(Milestone::Flushed(ends.flushed_end)));
        context.emit(Effect::Reached(Milestone::LogStartStored(leadership.lowest_stored_log_start(cleaned))));
        context.emit(Effect::Reached(Milestone::LeadershipConfirmed(leadership.confirmed_leadership_check())));
        if let Some(offset) = leadership.high_watermark(ends).filter(|&offset| offset > local.high_watermark) {
            local.raise_high_watermark(offset, leadership.partition.leader_epoch, true, context);
            // This comes second, so that no record is acknowledged before its commit point has been written.
            context.emit(Effect::Reached(Milestone::Committed(offset)));
        }
        local.flush_if_directed(leadership.directives, context);
    }

    /// Follows the partition's metadata and settings, and proposes any follower that can now join the ISR.
    ///
    /// A broker that becomes active counts as new metadata too: its replica may already be waiting at the end of the
    /// log, with no reason to fetch again.
    pub fn on_metadata(&mut self, local: &mut LocalLog, image: &MetadataImage, context: &mut EventContext) {
        self.leadership.requires_flush = local.log.config().requires_flush();
        self.leadership.flush_messages = local.log.config().flush_messages;
        if self.leadership.partition.is_under_min_isr() {
            context.emit(Effect::FailCommitWaiters(ErrorCode::NotEnoughReplicasAfterAppend));
            // The replicas that have just left the ISR can still be elected, and have not confirmed the check.
            context.emit(Effect::FailLeadershipChecks(ErrorCode::NotEnoughReplicas));
        }
        self.advance(local, context);
        let ends = local.ends();
        if self.leadership.propose_additions(ends.end, context.now, |broker| broker.is_active(image)) {
            send_proposal(context);
        } else if !self.leadership.needs_no_review(ends) {
            context.emit(Effect::RequestReview);
        }
    }

    /// Makes any ISR proposal that the passing of time calls for, and sends the outstanding one again. It asks for
    /// another review for as long as one might change something.
    pub fn on_review(&mut self, local: &LocalLog, review: &ReviewContext<'_>, context: &mut EventContext) {
        let ends = local.ends();
        self.cannot_commit = self.leadership.cannot_commit(ends, review);
        if self.cannot_commit {
            context.emit(Effect::FailCommitWaiters(ErrorCode::NotLeaderOrFollower));
        }
        let cannot_write = local.cannot_write(context);
        let is_new_proposal = self.leadership.review(ends, local.high_watermark, cannot_write, review).is_some();
        match self.leadership.proposal() {
            Some(proposal) => {
                if is_new_proposal {
                    log_proposal(local.log.name(), proposal, &self.leadership.describe_lags(&proposal.remove, review));
                }
                send_proposal(context);
            }
            None if self.leadership.needs_no_review(ends) => {}
            None => context.emit(Effect::RequestReview),
        }
    }

    /// Counts a follower's position towards the high watermark and the ISR, and returns `None`. That happens only if
    /// the follower's log matches. Otherwise returns what to do instead.
    pub fn on_follower_position(
        &mut self,
        local: &mut LocalLog,
        FollowerFetch { session, position, is_active }: FollowerFetch<'_>,
        context: &mut EventContext,
    ) -> Option<ServeResult> {
        let follower = session.follower;
        let end = position.end.end_offset;
        let log_end = local.log.end_offset();
        let skips_check = context.has_bug(Bug::IgnoresDivergence) && end <= log_end;
        if !skips_check && let Some(result) = find_mismatch(&local.log, &self.leadership, follower.id, position) {
            return Some(result);
        }
        if position.must_compare_last_batch {
            return Some(ServeResult::NeedsChecksum);
        }
        let progress = FollowerProgress {
            broker: follower,
            fetcher: session.fetcher,
            log_ends: LogEnds { end, flushed_end: position.flushed_end.min(end) },
            cleaned: position.cleaned,
            expired_end: position.expired_end,
            leadership_check: position.directives.leadership_check,
        };
        if !self.leadership.record_progress(progress, log_end, context.now) {
            return Some(ServeResult::NotLeading);
        }
        let may_join = |broker: BrokerIdAndEpoch| broker == follower && is_active();
        if self.leadership.propose_additions(local.high_watermark, context.now, may_join) {
            send_proposal(context);
        }
        self.advance(local, context);
        None
    }

    /// Whether acks=all writes cannot commit until this follower has caught up.
    pub fn do_writes_wait_for(&self, follower: NodeId) -> bool {
        self.leadership.is_in_maximal_isr(follower) || self.leadership.partition.is_under_min_isr()
    }

    /// Decides what a stream sends next, once [`Self::on_follower_position`] has accepted its position. `allowance`
    /// gives the bytes that the throttles let through, or else how long to wait.
    pub fn plan_response(
        &self,
        local: &LocalLog,
        session: &OpenFetchSession,
        stream: &FetchStream,
        allowance: impl FnOnce(ThrottledSides) -> Result<usize, Duration>,
        context: &EventContext,
    ) -> ServeResult {
        let update = LeaderUpdate {
            high_watermark: local.high_watermark,
            directives: self.leadership.directives,
            removed_tombstones_end: local.log.removed_tombstones_end(),
        };
        let log_end = local.log.end_offset();
        if stream.next_offset() == log_end || stream.is_window_full() {
            return ServeResult::Parked(update);
        }
        // A follower that the high watermark waits for is never throttled, since that would slow the producers.
        let throttled = if self.leadership.is_in_maximal_isr(session.follower.id) {
            ThrottledSides::default()
        } else {
            let index = local.log.name().id.index;
            ThrottledSides {
                leader: local.log.config().throttled_leaders.contains(index, context.broker),
                follower: local.log.config().throttled_followers.contains(index, session.follower.id),
            }
        };
        let max_bytes = match allowance(throttled) {
            Ok(bytes) => bytes.min(session.max_partition_bytes),
            Err(pause) => return ServeResult::Throttled(pause),
        };
        let range = ReadRange { from: stream.next_offset(), until: log_end, max_bytes, at_least_one: true };
        let read = if stream.position.received_corrupt_batch {
            local.plan_read_into_memory(range)
        } else {
            local.plan_read(range)
        };
        ServeResult::Records(update, read, throttled)
    }

    /// Starts a leadership check (see `leadership_check.rs`), and returns what to wait for.
    ///
    /// `None` if a replica outside the ISR could have been elected, since the ISR's confirmation would then prove
    /// nothing.
    pub fn start_leadership_check(
        &mut self,
        local: &mut LocalLog,
        image: &MetadataImage,
        context: &mut EventContext,
    ) -> Option<Milestone> {
        let partition = &self.leadership.partition;
        let topic = local.log.name().id.topic;
        let has_replicas_outside_isr = partition.in_sync_replicas.len() < partition.replicas.len();
        if has_replicas_outside_isr
            && (partition.is_under_min_isr() || image.allows_unclean_election(topic, &partition.replicas))
        {
            return None;
        }
        self.leadership.directives.leadership_check += 1;
        context.emit(Effect::WakeFollowers);
        self.advance(local, context);
        Some(Milestone::LeadershipConfirmed(self.leadership.directives.leadership_check))
    }

    /// Deletes the records before `offset`, or all committed records if it is `None`. Returns what to wait for, until
    /// no election can bring them back.
    pub fn delete_records(
        &mut self,
        local: &mut LocalLog,
        offset: Option<Offset>,
        context: &mut EventContext,
    ) -> Result<Milestone, ErrorCode> {
        if local.log.config().retention.is_none() {
            return Err(ErrorCode::PolicyViolation);
        }
        let offset = offset.unwrap_or(local.high_watermark);
        if !(Offset(0)..=local.high_watermark).contains(&offset) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        local.delete_before(offset, context);
        self.advance(local, context);
        Ok(Milestone::LogStartStored(offset))
    }
}

/// Has the outstanding proposal sent to the controller, and sent again by each review until it is resolved.
fn send_proposal(context: &mut EventContext) {
    context.emit(Effect::SendProposal);
    context.emit(Effect::RequestReview);
}

fn log_proposal(name: &LogName, IsrProposal { remove, successor, cause, .. }: &IsrProposal, lags: &str) {
    let successor = NodeId::to_wire(*successor);
    match cause {
        PartitionChangeCause::LeaderCannotWrite => {
            tracing::warn!("{name} cannot be written on this broker, so its leadership goes to broker {successor}")
        }
        PartitionChangeCause::NoFollowerResponds => {
            tracing::warn!("no follower of {name} responds, so its leadership goes to broker {successor}")
        }
        PartitionChangeCause::FollowersLag => {
            let late: Vec<_> = remove.iter().map(|id| id.0).collect();
            tracing::warn!("{name}: brokers {late:?} do not keep up, and leave the ISR: {lags}");
        }
        _ => {}
    }
}
