//! Reads a few committed records of one partition for the record browser. The leader reads and decompresses them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_replication::{ConsumerFetch, IsolationLevel, OffsetQuery, Replica};
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{Batch, Batches, TransactionResult};
use floodmark_wire::{ApiError, ErrorCode, Malformed, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::authorized_view::no_response_error;
use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

/// A longer key or value is clipped to this size.
const MAX_FIELD_BYTES: usize = 16 << 10;
/// A longer header name or value is clipped to this size.
const MAX_HEADER_BYTES: usize = 256;
const MAX_HEADERS: usize = 32;
const FETCH_BYTES: usize = 1 << 20;
const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;

/// Where to start reading.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RecordsStart {
    /// The last [`RecordWindow::MAX_RECORDS`] offsets before the high watermark.
    Newest,
    /// This offset, or the nearest end of the log if it is out of range.
    Offset(Offset),
    /// The first record at or after this time, in milliseconds since the Unix epoch.
    Time(i64),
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

/// One record, with long fields clipped.
#[derive(Serialize, Deserialize)]
pub struct RecordView {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<RecordField>,
    pub value: Option<RecordField>,
    pub headers: Vec<(RecordField, Option<RecordField>)>,
    /// How many headers the record has, which may be more than `headers` holds.
    pub header_count: usize,
    pub is_transactional: bool,
    /// Whether the transaction committed or aborted, if this record is a transaction marker.
    pub verdict: Option<TransactionResult>,
}

/// A key, a value, or the name or value of a header.
#[derive(Serialize, Deserialize)]
pub struct RecordField {
    /// The start of the field, which is all of it unless it is long.
    pub head: Bytes,
    /// The length of the whole field.
    pub len: usize,
}

/// Asks a partition's leader for a window of records.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadRecordsRequest(PartitionId, RecordsStart);

impl RecordWindow {
    pub const MAX_RECORDS: usize = 20;

    /// Adds fetched records until the window is full. Decompressing them can be slow, so run this in the blocking pool.
    fn add_batches(&mut self, records: Bytes) -> Result<(), Malformed> {
        for batch in Batches(records) {
            if self.records.len() < Self::MAX_RECORDS {
                self.add_batch(&batch?)?;
            }
        }
        Ok(())
    }

    fn add_batch(&mut self, batch: &Batch) -> Result<(), Malformed> {
        let clip_to = |max_bytes: usize| {
            move |bytes: &[u8]| RecordField {
                head: Bytes::copy_from_slice(&bytes[..bytes.len().min(max_bytes)]),
                len: bytes.len(),
            }
        };
        let clip_field = clip_to(MAX_FIELD_BYTES);
        let clip_header = clip_to(MAX_HEADER_BYTES);
        for record in batch.records(MAX_DECOMPRESSED_BYTES)?.iter() {
            let record = record?;
            if self.records.len() == Self::MAX_RECORDS {
                self.next = record.offset;
                return Ok(());
            }
            // A fetch returns whole batches, so the first may begin before the window.
            if record.offset < self.from {
                continue;
            }
            let headers = record.headers().take(MAX_HEADERS);
            self.records.push(RecordView {
                offset: record.offset,
                timestamp: record.timestamp,
                key: record.key.map(clip_field),
                value: record.value.map(clip_field),
                headers: headers.map(|(name, value)| (clip_header(name), value.map(clip_header))).collect(),
                header_count: record.headers().count(),
                is_transactional: batch.header().is_transactional(),
                verdict: batch.marker().map(|marker| marker.result),
            });
        }
        self.next = batch.header().end_offset();
        Ok(())
    }
}

impl InspectionRequest for ReadRecordsRequest {
    type Response = Result<RecordWindow, ApiError>;
    const TIMEOUT: Duration = Duration::from_secs(4);

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replica = inspector.broker.get()?.replicas.get(self.0)?;
        Some(read_window(inspector, &replica, self.1).await)
    }
}

async fn read_window(inspector: &Inspector, replica: &Replica, start: RecordsStart) -> Result<RecordWindow, ApiError> {
    let isolation = IsolationLevel::ReadUncommitted;
    let offsets = replica.reader().log_offsets();
    let log_start = offsets.start;
    let high_watermark = offsets.high_watermark;
    let wanted = match start {
        RecordsStart::Newest => high_watermark + -(RecordWindow::MAX_RECORDS as i64),
        RecordsStart::Offset(offset) => offset,
        RecordsStart::Time(ms) => {
            let found = replica.reader().find_offset(OffsetQuery::AtOrAfter(ms.max(0)), isolation, None).await?;
            found.map_or(high_watermark, |found| found.offset)
        }
    };
    let from = wanted.min(high_watermark).max(log_start);
    let mut window = RecordWindow { log_start, high_watermark, from, next: from, records: Vec::new() };
    while window.records.len() < RecordWindow::MAX_RECORDS && window.next < high_watermark {
        let offset = window.next;
        let fetch = ConsumerFetch {
            offset,
            isolation,
            leader_epoch: None,
            last_fetched_epoch: None,
            max_bytes: FETCH_BYTES,
            at_least_one: true,
            allow_follower: false,
        };
        let records = replica.reader().fetch(fetch, &Arc::default()).await?.fetched.records;
        let add_to_window = move || {
            let bytes = records.to_bytes().map_err(Malformed::from_error)?;
            window.add_batches(bytes)?;
            Ok::<_, Malformed>(window)
        };
        let unreadable =
            |problem| ApiError::new(ErrorCode::CorruptMessage, format!("Offset {offset} cannot be shown: {problem}."));
        window = inspector.run_blocking(add_to_window).await.map_err(unreadable)?;
        // Stop if the fetch made no progress, which would otherwise repeat for ever.
        if window.next <= offset {
            break;
        }
    }
    Ok(window)
}

impl AuthorizedView {
    /// The records that a `read_uncommitted` consumer would get, along with the transaction markers.
    pub async fn records(&self, name: &str, index: i32, start: RecordsStart) -> Result<RecordWindow, ApiError> {
        self.require_permission(Operation::Read, Resource::Topic(name))?;
        let topic = self.topic(name)?;
        let leader = self.partition_record(&topic, index)?.leader;
        let leader = leader.ok_or(ApiError::new(ErrorCode::LeaderNotAvailable, "The partition has no leader."))?;
        let request = ReadRecordsRequest(PartitionId::new(topic.id, index), start);
        self.inspector.request_from(leader, request).await.ok_or_else(|| no_response_error(leader))?
    }
}
