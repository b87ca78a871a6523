//! A few committed records of one partition, read and decompressed by its leader.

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

const MAX_FIELD_BYTES: usize = 16 << 10;
const MAX_HEADER_BYTES: usize = 256;
const MAX_HEADERS: usize = 32;
const FETCH_BYTES: usize = 1 << 20;
const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RecordsStart {
    Newest,
    /// One that has been deleted stands for the log's start.
    Offset(Offset),
    /// In milliseconds since the Unix epoch.
    Time(i64),
}

#[derive(Serialize, Deserialize)]
pub struct RecordWindow {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub from: Offset,
    /// Where the next window begins.
    pub next: Offset,
    pub records: Vec<RecordView>,
}

#[derive(Serialize, Deserialize)]
pub struct RecordView {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<RecordField>,
    pub value: Option<RecordField>,
    pub headers: Vec<(RecordField, Option<RecordField>)>,
    pub header_count: usize,
    pub is_transactional: bool,
    /// For the marker that ends a transaction.
    pub verdict: Option<TransactionResult>,
}

#[derive(Serialize, Deserialize)]
pub struct RecordField {
    /// All of it, unless it is long.
    pub head: Bytes,
    pub len: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadRecordsRequest(PartitionId, RecordsStart);

impl RecordWindow {
    pub const MAX_RECORDS: usize = 20;

    /// Blocks.
    fn add_batches(&mut self, records: Bytes) -> Result<(), Malformed> {
        for batch in Batches(records) {
            if self.records.len() < Self::MAX_RECORDS {
                self.add_batch(&batch?)?;
            }
        }
        Ok(())
    }

    fn add_batch(&mut self, batch: &Batch) -> Result<(), Malformed> {
        let cut = |most: usize| {
            move |bytes: &[u8]| RecordField {
                head: Bytes::copy_from_slice(&bytes[..bytes.len().min(most)]),
                len: bytes.len(),
            }
        };
        let (field, header) = (cut(MAX_FIELD_BYTES), cut(MAX_HEADER_BYTES));
        for record in batch.records(MAX_DECOMPRESSED_BYTES)?.iter() {
            let record = record?;
            if self.records.len() == Self::MAX_RECORDS {
                self.next = record.offset;
                return Ok(());
            }
            self.records.extend((record.offset >= self.from).then(|| RecordView {
                offset: record.offset,
                timestamp: record.timestamp,
                key: record.key.map(field),
                value: record.value.map(field),
                headers:
                    record.headers().take(MAX_HEADERS).map(|(name, value)| (header(name), value.map(header))).collect(),
                header_count: record.headers().count(),
                is_transactional: batch.header().is_transactional(),
                verdict: batch.marker().map(|marker| marker.result),
            }));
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
    let (isolation, extent) = (IsolationLevel::ReadUncommitted, replica.log_offsets());
    let (log_start, high_watermark) = (extent.start, extent.high_watermark);
    let wanted = match start {
        RecordsStart::Newest => high_watermark + -(RecordWindow::MAX_RECORDS as i64),
        RecordsStart::Offset(offset) => offset,
        RecordsStart::Time(ms) => {
            let found = replica.find_offset(OffsetQuery::AtOrAfter(ms.max(0)), isolation, None).await?;
            found.map_or(high_watermark, |found| found.offset)
        }
    };
    let from = wanted.min(high_watermark).max(log_start);
    let mut window = RecordWindow { log_start, high_watermark, from, next: from, records: Vec::new() };
    while window.records.len() < RecordWindow::MAX_RECORDS && window.next < high_watermark {
        let (offset, max_bytes) = (window.next, FETCH_BYTES);
        let from = ConsumerFetch {
            offset,
            isolation,
            leader_epoch: None,
            last_fetched_epoch: None,
            max_bytes,
            at_least_one: true,
            allow_follower: false,
        };
        let records = replica.fetch(from, &Arc::default()).await?.fetched.records;
        let take = move || window.add_batches(records.to_bytes().map_err(Malformed::from_error)?).map(|()| window);
        let unreadable =
            |problem| ApiError::new(ErrorCode::CorruptMessage, format!("Offset {offset} cannot be shown: {problem}."));
        window = inspector.run_blocking(take).await.map_err(unreadable)?;
        if window.next <= offset {
            break;
        }
    }
    Ok(window)
}

impl AuthorizedView {
    /// What a `read_uncommitted` consumer would get, and the markers of transactions.
    pub async fn records(&self, name: &str, index: i32, start: RecordsStart) -> Result<RecordWindow, ApiError> {
        self.require_permission(Operation::Read, Resource::Topic(name))?;
        let topic = self.topic(name)?;
        let leader = self.partition_record(&topic, index)?.leader;
        let leader = leader.ok_or(ApiError::new(ErrorCode::LeaderNotAvailable, "The partition has no leader."))?;
        let question = ReadRecordsRequest(PartitionId::new(topic.id, index), start);
        self.inspector.request_from(leader, question).await.ok_or_else(|| no_response_error(leader))?
    }
}
