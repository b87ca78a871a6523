//! Reads a few committed records of one partition for the record browser. The leader reads and decompresses them.

pub(crate) mod scan;
mod search;
mod view;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::Topic;
use floodmark_replication::{IsolationLevel, LogOffsets, OffsetQuery, Replica};
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::Record;
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub use scan::TransactionState;
use scan::{RecordVisitor, scan};
pub(crate) use search::SearchRequest;
pub use search::{RecordSearch, SearchCursor, SearchStep};
pub use view::{RecordField, RecordView};

use crate::authorized_view::no_response_error;
use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

const MAX_RECORDS: usize = 20;
/// A window may have fewer records if finding them takes longer than this.
const WINDOW_TIME: Duration = Duration::from_secs(2);
/// The timeout for a request that reads records, perhaps from a slow disk.
const READ_TIMEOUT: Duration = Duration::from_secs(4);

/// A place in a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogPosition {
    Offset(Offset),
    /// The first record at or after this time, in milliseconds since the Unix epoch.
    Time(i64),
}

/// Which records a window holds. A position outside the log means its nearest end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RecordsStart {
    From(LogPosition),
    /// The last records before this offset.
    Before(Offset),
}

/// A run of consecutive records, with the bounds of the log that they are from.
#[derive(Serialize, Deserialize)]
pub struct RecordWindow {
    pub log_start: Offset,
    pub high_watermark: Offset,
    /// The offset at which this window begins.
    pub from: Offset,
    /// The offset at which the next window begins.
    pub next: Offset,
    pub records: Vec<RecordView>,
}

/// Asks a partition's leader for a window of records.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadRecordsRequest(PartitionId, RecordsStart);

/// Collects records until it has a window's worth.
#[derive(Default)]
struct FirstRecords(Vec<RecordView>);

/// Keeps the last window's worth of the records that it is shown.
#[derive(Default)]
struct LastRecords(VecDeque<RecordView>);

impl RecordsStart {
    pub const NEWEST: Self = Self::Before(Offset(i64::MAX));
}

impl RecordVisitor for FirstRecords {
    fn visit(&mut self, record: &Record<'_>, state: TransactionState) -> ControlFlow<()> {
        if self.0.len() == MAX_RECORDS {
            return ControlFlow::Break(());
        }
        self.0.push(RecordView::new(record, state));
        ControlFlow::Continue(())
    }
}

impl RecordVisitor for LastRecords {
    fn visit(&mut self, record: &Record<'_>, state: TransactionState) -> ControlFlow<()> {
        if self.0.len() == MAX_RECORDS {
            self.0.pop_front();
        }
        self.0.push_back(RecordView::new(record, state));
        ControlFlow::Continue(())
    }
}

impl InspectionRequest for ReadRecordsRequest {
    type Response = Result<RecordWindow, ApiError>;
    const TIMEOUT: Duration = READ_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replica = inspector.broker.get()?.replicas.get(self.0)?;
        Some(read_window(inspector, &replica, self.1).await)
    }
}

impl LogPosition {
    /// The offset of this position, which is never outside the committed part of the log.
    async fn resolve(self, replica: &Replica) -> Result<Offset, ApiError> {
        let log = replica.reader().log_offsets();
        let offset = match self {
            Self::Offset(offset) => offset,
            Self::Time(ms) => {
                let query = OffsetQuery::AtOrAfter(ms.max(0));
                let found = replica.reader().find_offset(query, IsolationLevel::ReadUncommitted, None).await?;
                found.map_or(log.high_watermark, |found| found.offset)
            }
        };
        Ok(offset.min(log.high_watermark).max(log.start))
    }
}

async fn read_window(inspector: &Inspector, replica: &Replica, start: RecordsStart) -> Result<RecordWindow, ApiError> {
    let position = match start {
        RecordsStart::From(position) => position,
        RecordsStart::Before(offset) => LogPosition::Offset(offset),
    };
    let anchor = position.resolve(replica).await?;
    let deadline = Instant::now() + WINDOW_TIME;
    let LogOffsets { start: log_start, high_watermark, .. } = replica.reader().log_offsets();
    let mut window = RecordWindow { log_start, high_watermark, from: anchor, next: anchor, records: Vec::new() };
    if let RecordsStart::From(_) = start {
        let (first, next) = scan(inspector, replica, anchor..high_watermark, deadline, FirstRecords::default()).await?;
        return Ok(RecordWindow { next, records: first.0, ..window });
    }
    // A compacted log has gaps of any size, so each step reaches further back than the last.
    let mut span = MAX_RECORDS as i64;
    while window.records.len() < MAX_RECORDS && window.from > log_start {
        let from = log_start.max(window.from + -span);
        let (last, next) = scan(inspector, replica, from..window.from, deadline, LastRecords::default()).await?;
        if next < window.from {
            break;
        }
        window.records.splice(..0, last.0);
        window.from = from;
        span = span.saturating_mul(4);
    }
    if let Some(excess) = window.records.len().checked_sub(MAX_RECORDS) {
        window.records.drain(..excess);
        window.from = window.records[0].offset;
    }
    Ok(window)
}

impl AuthorizedView {
    /// The records that a `read_uncommitted` consumer would get, along with the transaction markers.
    pub async fn records(&self, name: &str, index: i32, start: RecordsStart) -> Result<RecordWindow, ApiError> {
        let topic = self.readable_topic(name)?;
        self.request_from_leader(&topic, index, |id| ReadRecordsRequest(id, start)).await
    }

    fn readable_topic(&self, name: &str) -> Result<Arc<Topic>, ApiError> {
        self.require_permission(Operation::Read, Resource::Topic(name))?;
        self.topic(name)
    }

    async fn request_from_leader<T, Q: InspectionRequest<Response = Result<T, ApiError>>>(
        &self,
        topic: &Topic,
        index: i32,
        request: impl FnOnce(PartitionId) -> Q,
    ) -> Result<T, ApiError> {
        let leader = self.partition_record(topic, index)?.leader;
        let leader = leader.ok_or(ApiError::new(ErrorCode::LeaderNotAvailable, "The partition has no leader."))?;
        let request = request(PartitionId::new(topic.id, index));
        self.inspector.request_from(leader, request).await.ok_or_else(|| no_response_error(leader))?
    }
}
