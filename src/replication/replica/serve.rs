//! How a leader serves one follower's fetch: it checks the follower's position against its own log, counts it towards
//! the high watermark, and decides what to send.

use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::DiskResult;
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_storage::{Log, LogStartLookup, LogStartSnapshot, ReadRange};
use floodmark_wire::{EpochEnd, LeaderEpoch, NodeId, Offset};
use tokio::time::Instant;

use super::disk::PlannedRead;
use super::{Replica, ReplicaState};
use crate::fetch_session::SessionWakers;
use crate::fetch_stream::FetchStream;
use crate::leadership::{FollowerProgress, Leadership, LogEnds};
use crate::protocol::{FetchPosition, LeaderUpdate, LogMismatch, OpenFetchSession};
use crate::throttle::{SessionThrottle, ThrottledSides};

/// What the fetch session should do about a follower's fetch.
pub(crate) enum ServeResult {
    /// This replica does not lead in the follower's epoch, or does not accept that broker as a follower. The fetch
    /// waits for new metadata.
    NotLeading,
    /// Send this mismatch to the follower.
    Mismatch(LogMismatch),
    /// Send the follower [`Replica::log_start_snapshot`], since its log cannot be continued.
    NeedsLogStart,
    /// Send the follower the result of [`Replica::checksum_at`] for its last offset.
    NeedsChecksum,
    /// The whole log has been sent, or the stream's window is full. Only the update may be sent.
    Parked(LeaderUpdate),
    /// A throttle lets nothing through for this long.
    Throttled(Duration),
    /// Carry out this read, send the records, and charge them to these throttles.
    Records(LeaderUpdate, PlannedRead, ThrottledSides),
}

impl Replica {
    /// Records a follower's position, and decides what its stream sends next. Does no disk I/O for the read itself.
    pub(crate) fn serve_fetch(
        &self,
        session: &OpenFetchSession,
        stream: &FetchStream,
        wakers: &Arc<SessionWakers>,
        throttle: &mut SessionThrottle<'_>,
    ) -> ServeResult {
        let OpenFetchSession { follower, max_partition_bytes: max_bytes, .. } = *session;
        let position = stream.position;
        let state = &mut *self.state.lock();
        if let Some(result) = self.check_and_record_position(state, session, position) {
            return result;
        }
        let Ok(leader) = state.role.as_leader_mut(None) else { return ServeResult::NotLeading };
        let update = LeaderUpdate {
            high_watermark: state.high_watermark,
            directives: leader.leadership.directives,
            removed_tombstones_end: state.log.removed_tombstones_end(),
        };
        // Wakers are kept by session, not by follower, so that a dying session cannot displace its successor.
        leader.park_session(wakers);
        let mut range =
            ReadRange { from: stream.next_offset(), until: state.log.end_offset(), max_bytes, at_least_one: true };
        if range.from == range.until || stream.is_window_full() {
            return ServeResult::Parked(update);
        }
        let config = state.log.config();
        let index = self.id().index;
        // A follower that the high watermark waits for is never throttled, since that would slow the producers.
        let throttled = if leader.leadership.is_in_maximal_isr(follower.id) {
            ThrottledSides::default()
        } else {
            ThrottledSides {
                leader: config.throttled_leaders.contains(index, self.context.broker.id),
                follower: config.throttled_followers.contains(index, follower.id),
            }
        };
        match throttle.allowance(throttled) {
            Ok(bytes) => range.max_bytes = max_bytes.min(bytes),
            Err(pause) => return ServeResult::Throttled(pause),
        }
        let read =
            if position.received_corrupt_batch { state.plan_read_into_memory(range) } else { state.plan_read(range) };
        ServeResult::Records(update, read, throttled)
    }

    /// Records a position that the follower has reported.
    pub(crate) fn record_follower_progress(&self, session: &OpenFetchSession, position: FetchPosition) {
        self.check_and_record_position(&mut self.state.lock(), session, position);
    }

    /// What a follower needs in order to start its log where this one begins. Only a job of this log may call it.
    pub(crate) fn log_start_snapshot(&self) -> DiskResult<LogStartSnapshot> {
        let lookup = self.state.lock().log.plan_log_start_snapshot();
        self.look_up_log_start_snapshot(lookup)
    }

    /// Runs `lookup`, and falls back on the producer state in memory if the files are damaged. Only a job of this
    /// log may call it.
    pub(super) fn look_up_log_start_snapshot(&self, lookup: LogStartLookup) -> DiskResult<LogStartSnapshot> {
        match lookup.run(self.context.host.wall_clock_ms()) {
            Err(error) if error.is_damage() => {
                tracing::warn!(
                    "{}: cannot read the producer state at the log start offset, so the state in memory is used: \
                     {error}",
                    self.name
                );
                Ok(self.state.lock().log.log_start_snapshot_from_memory())
            }
            found => found,
        }
    }

    pub(crate) fn mark_follower_cannot_write(&self, follower: NodeId, epoch: LeaderEpoch) {
        if let Ok(leader) = self.state.lock().role.as_leader_mut(Some(epoch)) {
            leader.leadership.mark_cannot_write(follower);
        }
    }

    /// Counts a follower's position towards the high watermark and the ISR, and returns `None`. That happens only if
    /// the position is in this leader epoch and the follower's log matches. Otherwise returns what to do instead.
    fn check_and_record_position(
        &self,
        state: &mut ReplicaState,
        session: &OpenFetchSession,
        position: FetchPosition,
    ) -> Option<ServeResult> {
        let follower = session.follower;
        let Ok(leader) = state.role.as_leader_mut(Some(position.leader_epoch)) else {
            return Some(ServeResult::NotLeading);
        };
        let end = position.end.end_offset;
        let log_end = state.log.end_offset();
        let now = Instant::now();
        let skips_check = self.context.host.planted_bugs().has(Bug::IgnoresDivergence) && end <= log_end;
        if !skips_check && let Some(result) = find_mismatch(&state.log, &leader.leadership, follower.id, position) {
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
        if !leader.leadership.record_progress(progress, log_end, now) {
            return Some(ServeResult::NotLeading);
        }
        let may_join = |broker: BrokerIdAndEpoch| broker == follower && broker.is_active(&self.context.image.borrow());
        if leader.leadership.propose_additions(state.high_watermark, now, may_join) {
            self.queue_proposal(leader);
        }
        self.advance_leader(state);
        None
    }
}

/// Compares the end of a follower's log with the leader's `log`, by leader epoch. `None` if the follower's log is a
/// prefix of the leader's.
fn find_mismatch(log: &Log, leadership: &Leadership, follower: NodeId, position: FetchPosition) -> Option<ServeResult> {
    let start = log.first_offset();
    let follower_end = position.end;
    // The leader's largest epoch that is not above the follower's last one, and where it ends.
    let leader_end = log.end_of_epoch(follower_end.epoch);
    let diverges = |end| ServeResult::Mismatch(LogMismatch::Diverges(end));
    let is_empty_past_start = follower_end.epoch.is_none() && follower_end.end_offset > start && start > Offset(0);
    if follower_end.end_offset < start || is_empty_past_start {
        return Some(ServeResult::NeedsLogStart);
    }
    // The usual case: the leader's history reaches back to the follower's last epoch.
    if leader_end.epoch.is_some() || start == Offset(0) {
        return (leader_end.epoch < follower_end.epoch || leader_end.end_offset < follower_end.end_offset)
            .then_some(diverges(leader_end));
    }
    // Retention has deleted every epoch that the leader shared with the follower. Those records were committed, so an
    // electable follower holds them, and must not truncate them to a high watermark that may lag.
    if !leadership.may_be_elected(follower) {
        if follower_end.end_offset > position.high_watermark {
            return Some(ServeResult::Mismatch(LogMismatch::EpochTooOld));
        }
        // An election has lost records since the follower's last epoch, so even its committed ones may be wrong.
        if follower_end.epoch.is_some() && leadership.partition.lossy_epoch > follower_end.epoch {
            return Some(ServeResult::NeedsLogStart);
        }
    }
    (follower_end.end_offset > start).then_some(diverges(EpochEnd { epoch: follower_end.epoch, end_offset: start }))
}
