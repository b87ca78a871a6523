//! What clients may read from a replica: Fetch, ListOffsets and OffsetForLeaderEpoch. Consumers see nothing at or past
//! the high watermark.

use floodmark_bugs::Bug;
use floodmark_storage::{AbortedTxn, FetchedRecords, ReadRange, TimeLookup, TimestampAndOffset};
use floodmark_wire::records::NO_TIMESTAMP;
use floodmark_wire::{EpochEnd, ErrorCode, LeaderEpoch, NodeId, Offset};

use super::{EventContext, Leader, LocalLog, PlannedRead, ReadGuard, ReplicaState};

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
    /// Whether the caller looks at the records itself, and so cannot use a file range for sendfile.
    pub into_memory: bool,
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
    /// An offset at the edge of tiered storage. Floodmark has no tiered storage, so there never is one.
    Tiered,
}

/// How an [`OffsetQuery`] is answered.
pub enum OffsetSearch {
    /// With this, which is `None` if no visible record matches.
    Answered(Option<TimestampAndOffset>),
    /// By searching the segments.
    ByTime(TimeLookup, ReadGuard, TimeSearch),
}

/// What a client may be told of the result of a search by timestamp.
pub struct TimeSearch {
    visible_end: Offset,
    /// Whether the previous leader may have shown records that this one does not show yet.
    is_behind: bool,
}

impl TimeSearch {
    pub fn answer(&self, found: Option<TimestampAndOffset>) -> Result<Option<TimestampAndOffset>, ErrorCode> {
        match found.filter(|found| found.offset < self.visible_end) {
            None if self.is_behind => Err(ErrorCode::OffsetNotAvailable),
            found => Ok(found),
        }
    }
}

/// A replica as a client with the right leader epoch sees it.
pub struct ConsumerView<'a> {
    local: &'a LocalLog,
    leader: Option<&'a Leader>,
}

impl<'a> ConsumerView<'a> {
    /// Checks the leader epoch that a client has sent, if any, against the replica's (KIP-320).
    pub fn new(state: &'a ReplicaState, client_epoch: Option<LeaderEpoch>) -> Result<Self, ErrorCode> {
        let current = state.leader_epoch().ok_or(ErrorCode::NotLeaderOrFollower)?;
        match client_epoch {
            Some(epoch) if epoch < current => Err(ErrorCode::FencedLeaderEpoch),
            Some(epoch) if epoch > current => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(Self { local: &state.local, leader: state.leader() }),
        }
    }

    pub fn require_leader(&self) -> Result<&'a Leader, ErrorCode> {
        self.leader.ok_or(ErrorCode::NotLeaderOrFollower)
    }

    /// The offset before which a consumer may read.
    pub fn visible_end(&self, isolation: IsolationLevel) -> Offset {
        match isolation {
            IsolationLevel::ReadUncommitted => self.local.high_watermark,
            IsolationLevel::ReadCommitted => self.local.log.last_stable_offset(self.local.high_watermark),
        }
    }

    /// Returns a fetch's result without its records, and the read for those. There is no read if the client's log
    /// diverges.
    pub fn plan_fetch(
        &self,
        request: ConsumerFetch,
        context: &EventContext,
    ) -> Result<(ConsumerFetchResult, Option<PlannedRead>), ErrorCode> {
        if !request.allow_follower {
            self.require_leader()?;
        }
        let log = &self.local.log;
        let result = self.empty_fetch_result();
        if let Some(last_epoch) = request.last_fetched_epoch
            && request.offset >= log.start_offset()
        {
            let epoch_end = self.end_of_epoch(last_epoch).ok_or(ErrorCode::OffsetOutOfRange)?;
            if epoch_end.epoch < Some(last_epoch) || epoch_end.end_offset < request.offset {
                return Ok((ConsumerFetchResult { diverges_at: Some(epoch_end), ..result }, None));
            }
        }
        // An offset past the high watermark is in range: an earlier leader may already have served those records.
        if !(log.start_offset()..=log.end_offset()).contains(&request.offset) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        let reads_ahead = context.has_bug(Bug::ReadsPastHighWatermark);
        let until = if reads_ahead { log.end_offset() } else { self.visible_end(request.isolation) };
        let ConsumerFetch { offset, max_bytes, at_least_one, .. } = request;
        let range = ReadRange { from: offset, until, max_bytes, at_least_one };
        let read = if request.into_memory {
            self.local.plan_read_into_memory(range)
        } else {
            self.local.plan_client_read(range)
        };
        Ok((result, Some(read)))
    }

    /// Redirects a fetch from `offset` to a follower that passes `is_near` (KIP-392). `None` if this replica is not the
    /// leader, or has no such follower.
    pub fn redirect_to_follower(
        &self,
        offset: Offset,
        is_near: impl Fn(NodeId) -> bool,
    ) -> Option<ConsumerFetchResult> {
        let follower = self.leader?.leadership.preferred_read_replica(offset, is_near)?;
        Some(ConsumerFetchResult { preferred_read_replica: Some(follower), ..self.empty_fetch_result() })
    }

    /// A fetch result with the replica's offsets and no records.
    fn empty_fetch_result(&self) -> ConsumerFetchResult {
        ConsumerFetchResult {
            high_watermark: self.local.high_watermark,
            last_stable_offset: self.visible_end(IsolationLevel::ReadCommitted),
            log_start: self.local.log.start_offset(),
            ..ConsumerFetchResult::default()
        }
    }

    /// Answers a ListOffsets request, or plans the search that will.
    pub fn find_offset(&self, query: OffsetQuery, isolation: IsolationLevel) -> Result<OffsetSearch, ErrorCode> {
        let log = &self.local.log;
        let without_timestamp = |offset, leader_epoch| {
            Ok(OffsetSearch::Answered(Some(TimestampAndOffset { offset, timestamp: NO_TIMESTAMP, leader_epoch })))
        };
        if query == OffsetQuery::LogEnd {
            return without_timestamp(log.end_offset(), log.end().epoch);
        }
        let leader = self.require_leader()?;
        let epoch_start = leader.leadership.epoch_start_offset;
        // Until the high watermark reaches the start of this epoch, the previous leader may have returned a higher
        // offset, and offsets must not go back (KIP-207).
        let search =
            TimeSearch { visible_end: self.visible_end(isolation), is_behind: self.local.high_watermark < epoch_start };
        let timestamp = match query {
            OffsetQuery::Earliest => {
                let start = log.start_offset();
                let stored_epoch = if start >= epoch_start { None } else { log.epoch_at(start) };
                return without_timestamp(start, stored_epoch.or(Some(leader.epoch())));
            }
            OffsetQuery::Latest | OffsetQuery::LogEnd if search.is_behind => return Err(ErrorCode::OffsetNotAvailable),
            OffsetQuery::Latest | OffsetQuery::LogEnd => {
                return without_timestamp(search.visible_end, Some(leader.epoch()));
            }
            OffsetQuery::Tiered => return Ok(OffsetSearch::Answered(None)),
            OffsetQuery::AtOrAfter(timestamp) => Some(timestamp),
            OffsetQuery::MaxTimestamp => log.reader().max_timestamp(),
        };
        match timestamp.and_then(|timestamp| log.reader().find_by_time(timestamp)) {
            Some(lookup) => {
                let guard = self.local.read_guard(lookup.base_offset());
                Ok(OffsetSearch::ByTime(lookup, guard, search))
            }
            None => search.answer(None).map(OffsetSearch::Answered),
        }
    }

    /// Finds where `epoch` ends by Kafka's rules: a leader's own epoch counts even while it has no records, and an
    /// epoch older than the log's first one ends where that one begins. `None` if the epoch has not begun.
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        let log = &self.local.log;
        let latest = self.leader.map(Leader::epoch).or(log.end().epoch)?;
        let in_log = log.end_of_epoch(Some(epoch));
        let known = if epoch == latest { None } else { in_log.epoch };
        let end_offset = in_log.end_offset.max(log.start_offset());
        (epoch <= latest).then_some(EpochEnd { epoch: known.or(Some(epoch)), end_offset })
    }
}
