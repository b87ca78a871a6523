//! A replica as follower: stating its position, and copying what the leader sends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use floodmark_host::Bug;
use floodmark_metadata::decide::LogReport;
use floodmark_storage::Log;
use floodmark_wire::records::Batch;
use floodmark_wire::{EpochEnd, LeaderEpoch, Malformed, NodeId, PartitionId};

use super::{FollowerState, Replica, ReplicaRole, ReplicaState};
use crate::fetcher::FetcherOutbox;
use crate::protocol::{FetchPosition, LeaderUpdate, PartitionRequest};

/// The epoch and the log end that an answer is for.
pub(super) type FetchedAt = (LeaderEpoch, EpochEnd);

impl Replica {
    /// What this replica has to say to `leader`. It will use `outbox` when it has more.
    pub(crate) fn partition_request(&self, leader: NodeId, outbox: &Arc<FetcherOutbox>) -> PartitionRequest {
        let state = &mut *self.state.lock();
        let cannot_write = self.cannot_write(state);
        let ReplicaRole::Follower(following) = &mut state.role else { return PartitionRequest::Withdraw };
        if following.partition.leader != Some(leader) || following.is_halted {
            return PartitionRequest::Withdraw;
        }
        following.outbox = Arc::downgrade(outbox);
        // An empty log has nothing to compare.
        following.must_compare_last_batch &= state.log.first_offset() < state.log.end_offset();
        let FollowerState {
            directives: demands, received_corrupt_batch: doubts_leader, must_compare_last_batch, ..
        } = *following;
        let (leader_epoch, end, durable_end) =
            (following.partition.leader_epoch, state.log.end(), state.log.flushed_records_end());
        let (high_watermark, cleaned) = (state.high_watermark, state.log.flushed_cleaned_offsets());
        if state.damage.is_some() || state.is_truncating {
            PartitionRequest::Withdraw
        } else if cannot_write {
            PartitionRequest::CannotWrite(leader_epoch)
        } else {
            PartitionRequest::Fetch(FetchPosition {
                leader_epoch,
                end,
                flushed_end: durable_end,
                high_watermark,
                cleaned,
                expired_end: state.expired_end,
                directives: demands,
                received_corrupt_batch: doubts_leader,
                must_compare_last_batch,
            })
        }
    }

    /// Where the log ends, if the partition has no leader.
    pub(crate) fn log_report(&self) -> Option<(PartitionId, LogReport)> {
        let state = self.state.lock();
        let ReplicaRole::Follower(FollowerState { partition, .. }) = &state.role else { return None };
        // A damaged log that has given way to another must not win again by its length: nobody can copy all of it.
        let has_given_way = state.damage.is_some() && !partition.last_known_replicas.contains(&self.context.broker.id);
        let end = if has_given_way { EpochEnd::default() } else { state.log.end() };
        let high_watermark = state.high_watermark.min(end.end_offset);
        let log = LogReport { leader_epoch: partition.leader_epoch, end, high_watermark };
        (partition.leader.is_none() && state.is_usable()).then(|| (self.id(), log))
    }

    /// Appends the leader's answer, unless the replica has moved since it asked.
    pub(crate) fn append_from_leader(
        &self,
        asked: FetchedAt,
        records: Bytes,
        notice: LeaderUpdate,
    ) -> Result<(), Malformed> {
        self.context.metrics.replicated_bytes.fetch_add(records.len() as u64, Relaxed);
        let (batches, now_ms) = (parse_and_check_batches(asked, records), self.context.host.wall_clock_ms());
        let state = &mut *self.state.lock();
        if state.follower_at(asked).is_some() && std::mem::take(&mut state.must_check_tombstones) {
            self.check_for_missed_tombstones(state, notice.removed_tombstones_end);
        }
        let Some(following) = state.follower_at(asked) else { return Ok(()) };
        if let (false, Err(problem)) =
            (std::mem::replace(&mut following.received_corrupt_batch, batches.is_err()), &batches)
        {
            tracing::warn!("{}: the leader sent a bad batch after offset {}: {problem}", self.name, asked.1.end_offset);
        }
        let (batches, outbox) = (batches?, following.outbox.upgrade());
        let is_moving_in = following.is_being_added(self.context.broker.id)
            && !self.context.host.planted_bugs().has(Bug::JoinsBeforeSyncingCopy);
        let has_new_demands = std::mem::replace(&mut following.directives, notice.directives) != notice.directives;
        if !batches.is_empty() {
            let appended = state.log.append_replicated(&batches, now_ms);
            // After a failure its next statement says so.
            drop(self.after_write(state, appended));
            outbox.inspect(|outbox| outbox.new_position.mark(self.id()));
        } else if has_new_demands {
            outbox.inspect(|outbox| outbox.new_progress.mark(self.id()));
        }
        self.raise_high_watermark(state, notice.high_watermark.min(state.log.end_offset()));
        self.delete_before(state, notice.directives.log_start.min(state.high_watermark));
        self.start_flush_if_directed(state);
        if is_moving_in && state.log.end_offset() >= notice.high_watermark {
            self.schedule_flush(state, Duration::ZERO);
        }
        Ok(())
    }
}

impl ReplicaState {
    pub(super) fn follower_at(&mut self, asked: FetchedAt) -> Option<&mut FollowerState> {
        match &mut self.role {
            ReplicaRole::Follower(following) if (following.partition.leader_epoch, self.log.end()) == asked => {
                Some(following)
            }
            _ => None,
        }
        .filter(|_| self.damage.is_none() && !self.is_truncating)
    }
}

fn parse_and_check_batches((leader_epoch, mut end): FetchedAt, mut records: Bytes) -> Result<Vec<Batch>, Malformed> {
    let mut batches = Vec::new();
    while !records.is_empty() {
        let mut batch = Batch::take(&mut records)?;
        let header = *batch.header();
        // The leader has compacted away records of which this log has the first few.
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
