//! Reading from a replica.
//!
//! A read is planned under the replica's lock and carried out without it, so a slow disk does not block appends. The
//! log may be truncated in between, so every result is checked afterwards.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_bugs::Bug;
use floodmark_host::DiskResult;
use floodmark_storage::{
    AbortedTxn, DiskRead, FetchedRecords, Log, LogRead, ProducerState, ReadMode, ReadRange, TimestampAndOffset,
};
use floodmark_wire::{EpochEnd, ErrorCode, LeaderEpoch, NodeId, Offset, ProducerId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{LockedReplica, Replica};
use crate::FetchWaker;
use crate::disk_scheduler::JobClass;
use crate::replica_state::{
    ConsumerFetch, ConsumerFetchResult, ConsumerView, IsolationLevel, OffsetQuery, OffsetSearch, PlannedRead, ReadGuard,
};

/// The most that one [`ReplicaReader::read_for_coordinator`] call returns, unless a single batch is larger.
const LOAD_CHUNK_BYTES: usize = 1 << 20;
/// How many of the newest leader epochs a [`LogOffsets`] lists.
const MAX_EPOCHS: usize = 16;

/// The operations on a replica that change none of its records.
#[derive(Clone, Copy)]
pub struct ReplicaReader<'a>(pub(super) &'a Replica);

/// A snapshot of one replica's offsets and size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogOffsets {
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
    pub bytes: u64,
    /// The last few leader epochs, each with its first offset.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
}

/// What consumers may read from a leader at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadableOffsets {
    pub log_start: Offset,
    pub last_stable_offset: Offset,
    pub high_watermark: Offset,
}

/// A read that has missed the page cache.
pub(crate) struct ColdRead {
    read: Box<DiskRead>,
    guard: ReadGuard,
}

/// A value that changes whenever cleaning or truncation may have changed which records count as aborted.
fn abort_index_version(log: &Log) -> (Offset, u64) {
    (log.transactions_resolved_end(), log.truncation_count())
}

impl ReplicaReader<'_> {
    /// Reads committed records. `waker` is told when another fetch might give more.
    pub async fn fetch(
        self,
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

    /// `None` means try again: the log was cleaned or truncated during the read, so it is no longer known which of the
    /// records were aborted.
    async fn fetch_once(
        self,
        request: ConsumerFetch,
        waker: &Arc<FetchWaker>,
    ) -> Result<Option<ConsumerFetchResult>, ErrorCode> {
        let (mut result, read, index_version) =
            self.0.handle_locked(|LockedReplica { state, waiting, .. }, context| {
                let view = ConsumerView::new(state, request.leader_epoch)?;
                let (result, read) = view.plan_fetch(request, context)?;
                waiting.fetches.park(waker, view.visible_end(request.isolation) == result.high_watermark);
                Ok::<_, ErrorCode>((result, read, abort_index_version(&state.local.log)))
            })?;
        let Some(read) = read else { return Ok(Some(result)) };
        let guard = read.guard;
        result.fetched = self.read(read).await?;
        if request.isolation == IsolationLevel::ReadCommitted && !result.fetched.records.is_empty() {
            let aborts = self.find_aborts(request.offset, result.fetched.end_offset).await;
            if self.0.inspect_log(abort_index_version) != index_version {
                return Ok(None);
            }
            result.aborts = self.check(aborts, guard)?;
        }
        Ok(Some(result))
    }

    /// Returns what may be read now, and tells `waker` when that changes. Fails unless this replica leads in `epoch`.
    pub fn watch_readable(self, epoch: LeaderEpoch, waker: &Arc<FetchWaker>) -> Result<ReadableOffsets, ErrorCode> {
        let LockedReplica { state, waiting, .. } = &mut *self.0.lock();
        let view = ConsumerView::new(state, Some(epoch))?;
        view.require_leader()?;
        let last_stable_offset = view.visible_end(IsolationLevel::ReadCommitted);
        let high_watermark = state.local.high_watermark;
        waiting.fetches.park(waker, last_stable_offset == high_watermark);
        Ok(ReadableOffsets { log_start: state.local.log.start_offset(), last_stable_offset, high_watermark })
    }

    /// Finds the aborted transactions that have a record between `from` and `end`.
    async fn find_aborts(self, from: Offset, end: Offset) -> DiskResult<Vec<AbortedTxn>> {
        let lookup = self.0.inspect_log(|log| log.reader().find_aborted_transactions(from..end));
        let mut aborts = if lookup.reads_disk() {
            self.0.run_on_disk(JobClass::Read, async move { lookup.run() }).await?
        } else {
            lookup.run()?
        };
        if self.0.context.host.planted_bugs().has(Bug::MissesLaterAborts) {
            aborts.retain(|abort| abort.marker_offset < end);
        }
        Ok(aborts)
    }

    /// Redirects the client to a follower that passes `is_near` (KIP-392). `None` if this replica is not the leader, is
    /// near the client itself, or has no such follower.
    pub fn redirect_to_follower(
        self,
        request: ConsumerFetch,
        is_near: impl Fn(NodeId) -> bool,
    ) -> Option<ConsumerFetchResult> {
        if is_near(self.0.context.broker.id) {
            return None;
        }
        self.0.inspect(|state| {
            ConsumerView::new(state, request.leader_epoch).ok()?.redirect_to_follower(request.offset, is_near)
        })
    }

    /// Reads the next batches from `offset`, or from the log's start, whether or not they are committed. A coordinator
    /// loads its state with this. Fails unless this replica leads in `epoch`.
    pub async fn read_for_coordinator(self, offset: Option<Offset>, epoch: LeaderEpoch) -> Result<Bytes, ErrorCode> {
        let read = self.0.inspect(|state| {
            ConsumerView::new(state, Some(epoch))?.require_leader()?;
            let from = offset.unwrap_or_default().max(state.local.log.start_offset());
            let until = state.local.log.end_offset();
            let range = ReadRange { from, until, max_bytes: LOAD_CHUNK_BYTES, at_least_one: true };
            Ok::<_, ErrorCode>(state.local.plan_read_into_memory(range))
        })?;
        self.read(read).await?.records.to_bytes().map_err(|_| ErrorCode::KafkaStorageError)
    }

    /// Finds the offset for a ListOffsets request. `None` if no visible record matches `query`.
    pub async fn find_offset(
        self,
        query: OffsetQuery,
        isolation: IsolationLevel,
        client_epoch: Option<LeaderEpoch>,
    ) -> Result<Option<TimestampAndOffset>, ErrorCode> {
        match self.0.inspect(|state| ConsumerView::new(state, client_epoch)?.find_offset(query, isolation))? {
            OffsetSearch::Answered(found) => Ok(found),
            OffsetSearch::ByTime(lookup, guard, search) => {
                let found = self.0.run_on_disk(JobClass::Read, async move { lookup.run() }).await;
                search.answer(self.check(found, guard)?)
            }
        }
    }

    /// Finds where `epoch` ends, for an OffsetForLeaderEpoch request. `None` if the epoch has not begun.
    pub fn end_of_epoch(
        self,
        epoch: LeaderEpoch,
        client_epoch: Option<LeaderEpoch>,
    ) -> Result<Option<EpochEnd>, ErrorCode> {
        self.0.inspect(|state| {
            let view = ConsumerView::new(state, client_epoch)?;
            view.require_leader()?;
            Ok(view.end_of_epoch(epoch))
        })
    }

    /// If `producer` has no transaction open here, its next transactional write needs a
    /// [`VerificationGuard`](crate::VerificationGuard). Returns the leader epoch for that guard. `None` if no guard is
    /// needed, or this replica is not the leader.
    pub fn needs_verification(self, producer: ProducerIdAndEpoch) -> Option<LeaderEpoch> {
        self.0.inspect(|state| {
            let leader = state.leader()?;
            leader.transactions.needs_verification(&state.local.log, producer).then(|| leader.epoch())
        })
    }

    pub fn producer(self, id: ProducerId) -> Option<ProducerState> {
        self.0.inspect_log(|log| log.producer(id).cloned())
    }

    pub fn producers(self) -> Vec<(ProducerId, ProducerState)> {
        self.0.inspect_log(|log| log.producers().map(|(id, producer)| (id, producer.clone())).collect())
    }

    /// The leader epoch in which the record at `offset` was written.
    pub fn epoch_at(self, offset: Offset) -> Option<LeaderEpoch> {
        self.0.inspect(|state| state.local.log.epoch_at(offset))
    }

    pub fn log_start(self) -> Offset {
        self.0.inspect_log(Log::start_offset)
    }

    pub fn high_watermark(self) -> Offset {
        self.0.inspect(|state| state.local.high_watermark)
    }

    /// The log start offset and the high watermark, at one moment.
    pub fn readable_range(self) -> (Offset, Offset) {
        self.0.inspect(|state| (state.local.log.start_offset(), state.local.high_watermark))
    }

    pub fn log_offsets(self) -> LogOffsets {
        self.0.inspect(|state| {
            let log = &state.local.log;
            let epochs = log.epoch_starts();
            LogOffsets {
                start: log.start_offset(),
                high_watermark: state.local.high_watermark,
                end: log.end_offset(),
                bytes: log.size_bytes(),
                epochs: epochs[epochs.len().saturating_sub(MAX_EPOCHS)..].to_vec(),
            }
        })
    }

    /// Carries out a planned read: on this thread if the data is in the page cache, and otherwise as a disk job.
    async fn read(self, planned: PlannedRead) -> Result<FetchedRecords, ErrorCode> {
        match self.read_cached(planned) {
            Ok(result) => result,
            Err(cold) => self.read_cold(cold).await.map(|(fetched, _)| fetched),
        }
    }

    /// Carries out a planned read if that needs no wait for the disk.
    pub(crate) fn read_cached(self, planned: PlannedRead) -> Result<Result<FetchedRecords, ErrorCode>, ColdRead> {
        let PlannedRead { read, guard } = planned;
        let read = match read {
            LogRead::Ready(fetched) => return Ok(Ok(fetched)),
            LogRead::FromDisk(read) => read,
        };
        match read.run(ReadMode::CachedOnly) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ColdRead { read, guard }),
            result => Ok(self.check(result, guard)),
        }
    }

    /// Carries out a read as a disk job. Also returns the time that the job itself has taken.
    pub(crate) async fn read_cold(
        self,
        ColdRead { read, guard }: ColdRead,
    ) -> Result<(FetchedRecords, Duration), ErrorCode> {
        let timed_read = async move {
            let began = Instant::now();
            read.run(ReadMode::Blocking).map(|fetched| (fetched, began.elapsed()))
        };
        self.check(self.0.run_on_disk(JobClass::Read, timed_read).await, guard)
    }

    /// The checksum of the batch that holds `offset`, or `None` if the log has no such batch. Blocks on the disk.
    pub(crate) fn checksum_at(self, offset: Offset) -> Result<Option<u32>, ErrorCode> {
        let (lookup, guard) =
            self.0.inspect(|state| (state.local.log.reader().find_checksum(offset), state.local.read_guard(offset)));
        self.check(lookup.map(|lookup| lookup.run()).transpose(), guard)
    }

    fn check<T>(self, result: DiskResult<T>, guard: ReadGuard) -> Result<T, ErrorCode> {
        self.0.handle(|state, context| state.local.check_read(result, guard, context))
    }
}
