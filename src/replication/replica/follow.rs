//! A replica in the follower role: reporting its position to the leader, and appending what the leader sends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use floodmark_bugs::Bug;
use floodmark_metadata::decide::LogReport;
use floodmark_storage::Log;
use floodmark_wire::records::Batch;
use floodmark_wire::{EpochEnd, LeaderEpoch, Malformed, NodeId, PartitionId};

use super::{FollowerState, Replica, ReplicaRole, ReplicaState};
use crate::fetcher::FetcherOutbox;
use crate::protocol::{FetchPosition, LeaderDirectives, LeaderUpdate, PartitionRequest};

/// The leader epoch of a stream, and the log end that its next response continues from. The response is valid only
/// while the follower still has both.
pub(crate) type FetchedAt = (LeaderEpoch, EpochEnd);

/// What the fetcher must do once a replica has taken a response.
pub(crate) enum AfterResponse {
    /// The stream goes on from `end`. Unless `needs_report`, the leader would learn nothing from a report now that it
    /// can act on.
    Continue { end: EpochEnd, needs_report: bool },
    /// The replica is no longer where the stream is, and needs a new one.
    Restart,
}

impl Replica {
    /// Builds this replica's part of the next request to `leader`: its position, or the reason why it does not fetch.
    /// The replica remembers `outbox`, and marks itself there when it has more to send.
    pub(crate) fn partition_request(&self, leader: NodeId, outbox: &Arc<FetcherOutbox>) -> PartitionRequest {
        let state = &mut *self.state.lock();
        let cannot_write = self.cannot_write(state);
        let ReplicaRole::Follower(follower) = &mut state.role else { return PartitionRequest::Withdraw };
        if follower.partition.leader != Some(leader) || follower.is_halted {
            return PartitionRequest::Withdraw;
        }
        follower.outbox = Arc::downgrade(outbox);
        // An empty log has nothing to compare.
        follower.must_compare_last_batch &= state.log.first_offset() < state.log.end_offset();
        if state.damage.is_some() || state.is_truncating {
            PartitionRequest::Withdraw
        } else if cannot_write {
            PartitionRequest::CannotWrite(follower.partition.leader_epoch)
        } else {
            PartitionRequest::Progress(FetchPosition {
                leader_epoch: follower.partition.leader_epoch,
                end: state.log.end(),
                flushed_end: state.log.flushed_records_end(),
                high_watermark: state.high_watermark,
                cleaned: state.log.flushed_cleaned_offsets(),
                expired_end: state.expired_end,
                directives: follower.directives,
                received_corrupt_batch: follower.received_corrupt_batch,
                must_compare_last_batch: follower.must_compare_last_batch,
            })
        }
    }

    /// Reports where the log ends, for the controller to compare with the other replicas' logs. `None` if the partition
    /// has a leader, or the log is unusable.
    pub(crate) fn log_report(&self) -> Option<(PartitionId, LogReport)> {
        let state = self.state.lock();
        let ReplicaRole::Follower(FollowerState { partition, .. }) = &state.role else { return None };
        // A damaged log that the controller has made unelectable is reported as empty. It must not win by its length,
        // because no follower could copy all of it.
        let has_forfeited = state.damage.is_some() && !partition.last_known_replicas.contains(&self.context.broker.id);
        let end = if has_forfeited { EpochEnd::default() } else { state.log.end() };
        let high_watermark = state.high_watermark.min(end.end_offset);
        let log = LogReport { leader_epoch: partition.leader_epoch, end, high_watermark };
        (partition.leader.is_none() && state.is_usable()).then(|| (self.id(), log))
    }

    /// Appends the records of a leader's response, and applies its high watermark and directives. Does nothing if the
    /// replica's epoch or log end is no longer `fetched_at`. Fails if a batch is corrupt or out of order.
    pub(crate) fn append_from_leader(
        &self,
        fetched_at: FetchedAt,
        records: Bytes,
        update: LeaderUpdate,
    ) -> Result<AfterResponse, Malformed> {
        self.context.metrics.replicated_bytes.fetch_add(records.len() as u64, Relaxed);
        // Checksums are verified before the lock is taken.
        let batches = parse_and_check_batches(fetched_at, records);
        let now_ms = self.context.host.wall_clock_ms();
        let state = &mut *self.state.lock();
        if state.follower_at(fetched_at).is_some() && state.must_check_tombstones {
            state.must_check_tombstones = false;
            self.check_for_missed_tombstones(state, update.removed_tombstones_end);
        }
        let Some(follower) = state.follower_at(fetched_at) else { return Ok(AfterResponse::Restart) };
        if let Err(problem) = &batches
            && !follower.received_corrupt_batch
        {
            let (_, end) = fetched_at;
            tracing::warn!("{}: the leader sent a bad batch after offset {}: {problem}", self.name, end.end_offset);
        }
        follower.received_corrupt_batch = batches.is_err();
        let batches = batches?;
        let is_being_added = follower.is_being_added(self.context.broker.id)
            && !self.context.host.planted_bugs().has(Bug::JoinsBeforeFlushingCopy);
        // The leader waits for an echo of any new directive, except that it waits for the flush itself.
        let must_echo =
            update.directives != LeaderDirectives { flush_end: update.directives.flush_end, ..follower.directives };
        let asks_for_flush = update.directives.flush_end > follower.directives.flush_end;
        follower.directives = update.directives;
        let mut is_appended = true;
        if !batches.is_empty() {
            let appended = state.log.append_replicated(&batches, now_ms);
            is_appended = self.after_write(state, appended).is_ok();
        }
        self.raise_high_watermark(state, update.high_watermark.min(state.log.end_offset()));
        self.delete_before(state, update.directives.log_start.min(state.high_watermark));
        self.start_flush_if_directed(state);
        // A replica that a reassignment is adding may join the ISR only once it has flushed its copy.
        if is_being_added && state.log.end_offset() >= update.high_watermark {
            self.schedule_flush(state, Duration::ZERO);
        }
        if !is_appended {
            // The next request tells the leader that this replica cannot write.
            return Ok(AfterResponse::Restart);
        }
        // Records that are waiting for a flush do not count yet, and the end of that flush is reported anyway. A
        // flush that ended before the leader asked for it was not.
        let awaits_flush = state.owes_flush() && !self.context.host.planted_bugs().has(Bug::CommitsBeforeFlush);
        let needs_report = must_echo || ((asks_for_flush || !batches.is_empty()) && !awaits_flush);
        Ok(AfterResponse::Continue { end: state.log.end(), needs_report })
    }
}

impl ReplicaState {
    /// The follower state, if the replica is still where it was when it sent a fetch, and may act on the response.
    pub(super) fn follower_at(&mut self, fetched_at: FetchedAt) -> Option<&mut FollowerState> {
        if self.damage.is_some() || self.is_truncating {
            return None;
        }
        match &mut self.role {
            ReplicaRole::Follower(follower) if (follower.partition.leader_epoch, self.log.end()) == fetched_at => {
                Some(follower)
            }
            _ => None,
        }
    }
}

/// Splits `records` into batches, and checks that each is intact and continues the log in offset and epoch.
fn parse_and_check_batches((leader_epoch, mut end): FetchedAt, mut records: Bytes) -> Result<Vec<Batch>, Malformed> {
    let mut batches = Vec::new();
    while !records.is_empty() {
        let mut batch = Batch::take(&mut records)?;
        let header = *batch.header();
        // The leader has compacted a range into one empty batch, and this log ends inside that range. Only the rest of
        // the range is appended.
        if header.is_empty() && header.base_offset < end.end_offset && end.end_offset < header.end_offset() {
            batch = Batch::empty(end.end_offset..header.end_offset(), header.leader_epoch);
        }
        let header = batch.header();
        if !Log::may_follow(end, header) || header.leader_epoch > leader_epoch {
            return Err(Malformed::new(format!("{header:?} cannot follow {end:?}")));
        }
        end = EpochEnd { epoch: Some(header.leader_epoch), end_offset: header.end_offset() };
        batches.push(batch);
    }
    Ok(batches)
}
