//! Reading from a replica for clients: Fetch, ListOffsets and OffsetForLeaderEpoch. Consumers see nothing at or past
//! the high watermark.

use std::sync::Arc;

use bytes::Bytes;
use floodmark_bugs::Bug;
use floodmark_storage::{AbortedTxn, FetchedRecords, ReadRange, TimestampAndOffset};
use floodmark_wire::records::NO_TIMESTAMP;
use floodmark_wire::{EpochEnd, ErrorCode, LeaderEpoch, NodeId, Offset};

use super::{Replica, ReplicaRole, ReplicaState};
use crate::FetchWaker;
use crate::disk_scheduler::JobClass;

/// The most that one [`Replica::read_for_coordinator`] call returns, unless a single batch is larger.
const LOAD_CHUNK_BYTES: usize = 1 << 20;

/// A consumer's `isolation.level`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsolationLevel {
    #[default]
    ReadUncommitted,
    /// The consumer sees nothing from the last stable offset on.
    ReadCommitted,
}

impl IsolationLevel {
    pub fn from_wire(level: i8) -> Self {
        if level == 1 { Self::ReadCommitted } else { Self::ReadUncommitted }
    }
}

/// One partition of a consumer's Fetch request.
#[derive(Clone, Copy, Debug)]
pub struct ConsumerFetch {
    pub offset: Offset,
    pub isolation: IsolationLevel,
    /// The partition's current leader epoch, as the client knows it.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The epoch of the last record that the client read.
    pub last_fetched_epoch: Option<LeaderEpoch>,
    pub max_bytes: usize,
    /// Whether to return the first batch even if it is larger than `max_bytes`.
    pub at_least_one: bool,
    /// Whether a follower may serve the fetch (KIP-392).
    pub allow_follower: bool,
}

/// One partition of the response to a consumer's Fetch request.
#[derive(Default)]
pub struct ConsumerFetchResult {
    pub fetched: FetchedRecords,
    pub high_watermark: Offset,
    pub last_stable_offset: Offset,
    pub log_start: Offset,
    /// The aborted transactions among the records. Filled in only for [`IsolationLevel::ReadCommitted`].
    pub aborts: Vec<AbortedTxn>,
    /// Set if the client has read records that the log no longer holds.
    pub diverges_at: Option<EpochEnd>,
    /// Set if the client should read from this follower instead.
    pub preferred_read_replica: Option<NodeId>,
}

impl ConsumerFetchResult {
    /// Whether the client has to go to another offset or another broker.
    pub fn redirects_client(&self) -> bool {
        self.diverges_at.is_some() || self.preferred_read_replica.is_some()
    }
}

/// The offset that a ListOffsets request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    Earliest,
    Latest,
    /// The end of this replica's log, committed or not, whatever its role. Tools ask for this.
    LogEnd,
    /// The first record with this timestamp or a later one.
    AtOrAfter(i64),
    MaxTimestamp,
    /// The last offset in tiered storage. Floodmark has no tiered storage, so there never is one.
    LatestTiered,
}

impl Replica {
    /// Reads committed records. `waker` is told when another fetch might give more.
    pub async fn fetch(
        &self,
        mut request: ConsumerFetch,
        waker: &Arc<FetchWaker>,
    ) -> Result<ConsumerFetchResult, ErrorCode> {
        loop {
            let Some(result) = self.fetch_once(request, waker).await? else { continue };
            if !(result.fetched.has_only_empty_batches && result.fetched.has_more) {
                return Ok(result);
            }
            // The range holds no records, as after compaction, so read on from its end.
            request = ConsumerFetch { offset: result.fetched.end_offset, last_fetched_epoch: None, ..request };
        }
    }

    /// Redirects the client to a follower that passes `is_near` (KIP-392). `None` if this replica is not the leader, is
    /// near the client itself, or has no such follower.
    pub fn redirect_to_follower(
        &self,
        request: ConsumerFetch,
        is_near: impl Fn(NodeId) -> bool,
    ) -> Option<ConsumerFetchResult> {
        let state = self.state.lock();
        let leader = state.as_leader(request.leader_epoch).ok()?;
        if is_near(self.context.broker.id) {
            return None;
        }
        let follower = leader.leadership.preferred_read_replica(request.offset, is_near)?;
        Some(ConsumerFetchResult { preferred_read_replica: Some(follower), ..state.empty_fetch_result() })
    }

    /// Plans a read under the replica's lock, and carries it out without the lock. `None` means try again: the log was
    /// cleaned or truncated meanwhile, so it is no longer known which of the records were aborted.
    async fn fetch_once(
        &self,
        request: ConsumerFetch,
        waker: &Arc<FetchWaker>,
    ) -> Result<Option<ConsumerFetchResult>, ErrorCode> {
        let (read, index_version, mut result) = {
            let mut state = self.state.lock();
            if request.allow_follower {
                state.check_epoch(request.leader_epoch)?;
            } else {
                state.as_leader(request.leader_epoch)?;
            }
            let mut result = state.empty_fetch_result();
            let log_start = state.log.start_offset();
            if let Some(last_epoch) = request.last_fetched_epoch
                && request.offset >= log_start
            {
                let epoch_end = state.end_of_epoch(last_epoch).ok_or(ErrorCode::OffsetOutOfRange)?;
                if epoch_end.epoch < Some(last_epoch) || epoch_end.end_offset < request.offset {
                    result.diverges_at = Some(epoch_end);
                    return Ok(Some(result));
                }
            }
            // An offset past the high watermark is in range: an earlier leader may already have served those records.
            if !(log_start..=state.log.end_offset()).contains(&request.offset) {
                return Err(ErrorCode::OffsetOutOfRange);
            }
            let reads_to_high_watermark = state.visible_end(request.isolation) == state.high_watermark;
            state.parked_fetches.park(waker, reads_to_high_watermark);
            let ConsumerFetch { offset, max_bytes, at_least_one, .. } = request;
            let reads_ahead = self.context.host.planted_bugs().has(Bug::ReadsPastHighWatermark);
            let until = if reads_ahead { state.log.end_offset() } else { state.visible_end(request.isolation) };
            let read = state.plan_client_read(ReadRange { from: offset, until, max_bytes, at_least_one });
            (read, state.abort_index_version(), result)
        };
        result.fetched = self.finish_read(read).await?;
        if request.isolation == IsolationLevel::ReadCommitted && !result.fetched.records.is_empty() {
            let end = result.fetched.end_offset;
            let lookup = self.state.lock().log.find_aborted_transactions(request.offset..end);
            let aborts = if lookup.reads_disk() {
                self.run_on_disk(JobClass::Read, async move { lookup.run() }).await
            } else {
                lookup.run()
            };
            if self.state.lock().abort_index_version() != index_version {
                return Ok(None);
            }
            let (_, truncations) = index_version;
            result.aborts = self.check_read(aborts, request.offset, truncations)?;
            if self.context.host.planted_bugs().has(Bug::MissesLaterAborts) {
                result.aborts.retain(|abort| abort.marker_offset < end);
            }
        }
        Ok(Some(result))
    }

    /// Reads the next batches from `offset`, or from the log's start, whether or not they are committed. A coordinator
    /// loads its state with this. Fails unless this replica leads in `epoch`.
    pub async fn read_for_coordinator(&self, offset: Option<Offset>, epoch: LeaderEpoch) -> Result<Bytes, ErrorCode> {
        let read = {
            let state = self.state.lock();
            state.as_leader(Some(epoch))?;
            let from = offset.unwrap_or_default().max(state.log.start_offset());
            let until = state.log.end_offset();
            state.plan_read_into_memory(ReadRange { from, until, max_bytes: LOAD_CHUNK_BYTES, at_least_one: true })
        };
        self.finish_read(read).await?.records.to_bytes().map_err(|_| ErrorCode::KafkaStorageError)
    }

    /// Finds the offset for a ListOffsets request. `None` if no visible record matches `query`.
    pub async fn find_offset(
        &self,
        query: OffsetQuery,
        isolation: IsolationLevel,
        client_epoch: Option<LeaderEpoch>,
    ) -> Result<Option<TimestampAndOffset>, ErrorCode> {
        let (lookup, visible_end, is_behind, truncations) = {
            let state = self.state.lock();
            let without_timestamp =
                |offset, leader_epoch| Ok(Some(TimestampAndOffset { offset, timestamp: NO_TIMESTAMP, leader_epoch }));
            if query == OffsetQuery::LogEnd {
                state.check_epoch(client_epoch)?;
                return without_timestamp(state.log.end_offset(), state.log.end().epoch);
            }
            let leadership = &state.as_leader(client_epoch)?.leadership;
            let epoch = leadership.partition.leader_epoch;
            let start = state.log.start_offset();
            // Until the high watermark reaches the start of this epoch, the previous leader may have returned a higher
            // offset, and offsets must not go back (KIP-207).
            let is_behind = state.high_watermark < leadership.epoch_start_offset;
            let timestamp = match query {
                OffsetQuery::Earliest => {
                    let is_in_current_epoch = start >= leadership.epoch_start_offset;
                    let stored_epoch = if is_in_current_epoch { None } else { state.log.epoch_at(start) };
                    return without_timestamp(start, stored_epoch.or(Some(epoch)));
                }
                OffsetQuery::Latest | OffsetQuery::LogEnd if is_behind => return Err(ErrorCode::OffsetNotAvailable),
                OffsetQuery::Latest | OffsetQuery::LogEnd => {
                    return without_timestamp(state.visible_end(isolation), Some(epoch));
                }
                OffsetQuery::LatestTiered => return Ok(None),
                OffsetQuery::AtOrAfter(timestamp) => Some(timestamp),
                OffsetQuery::MaxTimestamp => state.log.max_timestamp(),
            };
            let lookup = timestamp.and_then(|timestamp| state.log.find_by_time(timestamp));
            (lookup, state.visible_end(isolation), is_behind, state.log.truncation_count())
        };
        let found = match lookup {
            Some(lookup) => {
                let from = lookup.base_offset();
                let found = self.run_on_disk(JobClass::Read, async move { lookup.run() }).await;
                self.check_read(found, from, truncations)?
            }
            None => None,
        };
        match found.filter(|found| found.offset < visible_end) {
            None if is_behind => Err(ErrorCode::OffsetNotAvailable),
            found => Ok(found),
        }
    }

    /// Finds where `epoch` ends, for an OffsetForLeaderEpoch request. `None` if the epoch has not begun.
    pub fn end_of_epoch(
        &self,
        epoch: LeaderEpoch,
        client_epoch: Option<LeaderEpoch>,
    ) -> Result<Option<EpochEnd>, ErrorCode> {
        let state = self.state.lock();
        state.as_leader(client_epoch)?;
        Ok(state.end_of_epoch(epoch))
    }
}

impl ReplicaState {
    /// A value that changes whenever cleaning or truncation may have changed which records count as aborted.
    fn abort_index_version(&self) -> (Offset, u64) {
        (self.log.transactions_resolved_end(), self.log.truncation_count())
    }

    /// The offset before which a consumer may read.
    fn visible_end(&self, isolation: IsolationLevel) -> Offset {
        match isolation {
            IsolationLevel::ReadUncommitted => self.high_watermark,
            IsolationLevel::ReadCommitted => self.log.last_stable_offset(self.high_watermark),
        }
    }

    /// A fetch result with the replica's offsets and no records.
    fn empty_fetch_result(&self) -> ConsumerFetchResult {
        ConsumerFetchResult {
            high_watermark: self.high_watermark,
            last_stable_offset: self.visible_end(IsolationLevel::ReadCommitted),
            log_start: self.log.start_offset(),
            ..ConsumerFetchResult::default()
        }
    }

    /// Finds where `epoch` ends by Kafka's rules: a leader's own epoch counts even while it has no records, and an
    /// epoch older than the log's first one ends where that one begins.
    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        let latest = match &self.role {
            ReplicaRole::Leader(leader) => leader.leadership.partition.leader_epoch,
            _ => self.log.end().epoch?,
        };
        let in_log = self.log.end_of_epoch(Some(epoch));
        let known = if epoch == latest { None } else { in_log.epoch };
        (epoch <= latest).then_some(EpochEnd {
            epoch: known.or(Some(epoch)),
            end_offset: in_log.end_offset.max(self.log.start_offset()),
        })
    }
}
