//! What clients read from a replica. They see nothing past the high watermark.

use std::sync::Arc;

use bytes::Bytes;
use floodmark_host::Bug;
use floodmark_storage::{AbortedTxn, FetchedRecords, ReadRange, TimestampAndOffset};
use floodmark_wire::records::NO_TIMESTAMP;
use floodmark_wire::{EpochEnd, ErrorCode, LeaderEpoch, NodeId, Offset};

use super::{Replica, ReplicaRole, ReplicaState, register_waker};
use crate::ChangeSet;

const LOAD_CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsolationLevel {
    #[default]
    ReadUncommitted,
    /// Nothing is seen from the last stable offset on.
    ReadCommitted,
}

impl IsolationLevel {
    pub fn from_wire(level: i8) -> Self {
        if level == 1 { Self::ReadCommitted } else { Self::ReadUncommitted }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ConsumerFetch {
    pub offset: Offset,
    pub isolation: IsolationLevel,
    /// The partition's epoch, as the client believes.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The epoch of the last record that the client read.
    pub last_fetched_epoch: Option<LeaderEpoch>,
    pub max_bytes: usize,
    pub at_least_one: bool,
    pub allow_follower: bool,
}

#[derive(Default)]
pub struct ConsumerFetchResult {
    pub fetched: FetchedRecords,
    pub high_watermark: Offset,
    pub last_stable_offset: Offset,
    pub log_start: Offset,
    /// Only with [`Isolation::ReadCommitted`].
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    Earliest,
    Latest,
    /// The end of this replica's log, committed or not, whatever its role. It is for tools.
    LogEnd,
    AtOrAfter(i64),
    MaxTimestamp,
    /// The last offset in tiered storage, of which there is none.
    LatestTiered,
}

impl Replica {
    /// Reads committed records. `waker` is marked when the answer may have changed.
    pub async fn fetch(
        &self,
        mut from: ConsumerFetch,
        waker: &Arc<ChangeSet>,
    ) -> Result<ConsumerFetchResult, ErrorCode> {
        loop {
            match self.fetch_once(from, waker).await? {
                Some(ConsumerFetchResult {
                    fetched: FetchedRecords { has_only_empty_batches: true, has_more: true, end_offset, .. },
                    ..
                }) => from = ConsumerFetch { offset: end_offset, last_fetched_epoch: None, ..from },
                Some(consumed) => return Ok(consumed),
                None => {}
            }
        }
    }

    /// Sends the client to a follower that `is_near` it, if this replica leads and has one (KIP-392).
    pub fn redirect_to_follower(
        &self,
        from: ConsumerFetch,
        is_near: impl Fn(NodeId) -> bool,
    ) -> Option<ConsumerFetchResult> {
        let state = self.state.lock();
        let leadership =
            &state.as_leader(from.leader_epoch).ok().filter(|_| !is_near(self.context.broker.id))?.leadership;
        let nearer = Some(leadership.preferred_read_replica(from.offset, is_near)?);
        Some(ConsumerFetchResult { preferred_read_replica: nearer, ..state.empty_fetch_result() })
    }

    /// `None` if a cleaning or a cut has overtaken the read, so that it is no longer known which of its records were aborted.
    async fn fetch_once(
        &self,
        from: ConsumerFetch,
        waker: &Arc<ChangeSet>,
    ) -> Result<Option<ConsumerFetchResult>, ErrorCode> {
        let (read, history, mut consumed) = {
            let mut state = self.state.lock();
            if from.allow_follower {
                state.check_epoch(from.leader_epoch)?
            } else {
                state.as_leader(from.leader_epoch).map(drop)?
            }
            let (mut consumed, log_start) = (state.empty_fetch_result(), state.log.start_offset());
            if let Some(last_epoch) = from.last_fetched_epoch.filter(|_| from.offset >= log_start) {
                let ours = state.end_of_epoch(last_epoch).ok_or(ErrorCode::OffsetOutOfRange)?;
                if ours.epoch < Some(last_epoch) || ours.end_offset < from.offset {
                    consumed.diverges_at = Some(ours);
                    return Ok(Some(consumed));
                }
            }
            // Past the high watermark is not out of range: an earlier leader may already have shown those records.
            if !(log_start..=state.log.end_offset()).contains(&from.offset) {
                return Err(ErrorCode::OffsetOutOfRange);
            }
            register_waker(&mut state.waiting_fetches, waker);
            let ConsumerFetch { offset, max_bytes, at_least_one, .. } = from;
            let reads_ahead = self.context.host.planted_bugs().has(Bug::ReadsPastHighWatermark);
            let until = if reads_ahead { state.log.end_offset() } else { state.visible_end(from.isolation) };
            let read = state.plan_client_read(ReadRange { from: offset, until, max_bytes, at_least_one });
            (read, state.abort_index_version(), consumed)
        };
        consumed.fetched = self.finish_read(read).await?;
        if from.isolation == IsolationLevel::ReadCommitted && !consumed.fetched.records.is_empty() {
            let end = consumed.fetched.end_offset;
            let lookup = self.state.lock().log.find_aborted_transactions(from.offset..end);
            let aborts =
                if lookup.reads_disk() { self.context.host.blocking(move || lookup.run()).await } else { lookup.run() };
            if self.state.lock().abort_index_version() != history {
                return Ok(None);
            }
            let (_, truncations) = history;
            consumed.aborts = self.check_read(aborts, from.offset, truncations)?;
            if self.context.host.planted_bugs().has(Bug::MissesLaterAborts) {
                consumed.aborts.retain(|abort| abort.marker_offset < end);
            }
        }
        Ok(Some(consumed))
    }

    /// The next batches from `offset`, committed or not, for a coordinator that leads this replica in `epoch`.
    pub async fn read_for_coordinator(&self, offset: Option<Offset>, epoch: LeaderEpoch) -> Result<Bytes, ErrorCode> {
        let read = {
            let state = self.state.lock();
            state.as_leader(Some(epoch))?;
            let (from, until) = (offset.unwrap_or_default().max(state.log.start_offset()), state.log.end_offset());
            state.plan_read_into_memory(ReadRange { from, until, max_bytes: LOAD_CHUNK_BYTES, at_least_one: true })
        };
        self.finish_read(read).await?.records.to_bytes().map_err(|_| ErrorCode::KafkaStorageError)
    }

    pub async fn find_offset(
        &self,
        query: OffsetQuery,
        isolation: IsolationLevel,
        believed: Option<LeaderEpoch>,
    ) -> Result<Option<TimestampAndOffset>, ErrorCode> {
        let (lookup, visible_end, is_behind, truncations) = {
            let state = self.state.lock();
            let untimed =
                |offset, leader_epoch| Ok(Some(TimestampAndOffset { offset, timestamp: NO_TIMESTAMP, leader_epoch }));
            if query == OffsetQuery::LogEnd {
                state.check_epoch(believed)?;
                return untimed(state.log.end_offset(), state.log.end().epoch);
            }
            let leadership = &state.as_leader(believed)?.leadership;
            let (epoch, start) = (leadership.partition.leader_epoch, state.log.start_offset());
            // Until then the last leader may have given out a higher offset, and offsets must not go back (KIP-207).
            let is_behind = state.high_watermark < leadership.epoch_start_offset;
            let timestamp = match query {
                OffsetQuery::Earliest => {
                    let is_own = start >= leadership.epoch_start_offset;
                    return untimed(start, state.log.epoch_at(start).filter(|_| !is_own).or(Some(epoch)));
                }
                OffsetQuery::Latest | OffsetQuery::LogEnd if is_behind => return Err(ErrorCode::OffsetNotAvailable),
                OffsetQuery::Latest | OffsetQuery::LogEnd => return untimed(state.visible_end(isolation), Some(epoch)),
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
                self.check_read(self.context.host.blocking(move || lookup.run()).await, from, truncations)?
            }
            None => None,
        };
        match found.filter(|found| found.offset < visible_end) {
            None if is_behind => Err(ErrorCode::OffsetNotAvailable),
            found => Ok(found),
        }
    }

    /// Where `epoch` ends, or `None` if it has not begun.
    pub fn end_of_epoch(
        &self,
        epoch: LeaderEpoch,
        believed: Option<LeaderEpoch>,
    ) -> Result<Option<EpochEnd>, ErrorCode> {
        let state = self.state.lock();
        state.as_leader(believed)?;
        Ok(state.end_of_epoch(epoch))
    }
}

impl ReplicaState {
    /// Changes whenever a cleaning or a cut may have changed which records count as aborted.
    fn abort_index_version(&self) -> (Offset, u64) {
        (self.log.transactions_resolved_end(), self.log.truncation_count())
    }

    fn visible_end(&self, isolation: IsolationLevel) -> Offset {
        match isolation {
            IsolationLevel::ReadUncommitted => self.high_watermark,
            IsolationLevel::ReadCommitted => self.log.last_stable_offset(self.high_watermark),
        }
    }

    /// An answer with no records.
    fn empty_fetch_result(&self) -> ConsumerFetchResult {
        ConsumerFetchResult {
            high_watermark: self.high_watermark,
            last_stable_offset: self.visible_end(IsolationLevel::ReadCommitted),
            log_start: self.log.start_offset(),
            ..ConsumerFetchResult::default()
        }
    }

    /// As Kafka answers: a leader's own epoch counts even while it is empty, and an epoch from before the log's
    /// first ends where that begins.
    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        let latest = match &self.role {
            ReplicaRole::Leader(leading) => leading.leadership.partition.leader_epoch,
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
