//! A few committed records of one partition, read and decompressed by its leader.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_replication::{FetchFrom, Isolation, OffsetQuery, Replica};
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{Batch, Batches, Verdict};
use floodmark_wire::{ApiError, ErrorCode, Malformed, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::sight::no_answer;
use crate::{Inspector, Sight};

const MAX_FIELD_BYTES: usize = 16 << 10;
const MAX_HEADER_BYTES: usize = 256;
const MAX_HEADERS: usize = 32;
const FETCH_BYTES: usize = 1 << 20;
const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Start {
    Newest,
    /// One that has been deleted stands for the log's start.
    Offset(Offset),
    /// In milliseconds since the Unix epoch.
    Time(i64),
}

#[derive(Serialize, Deserialize)]
pub struct Window {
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
    pub key: Option<Field>,
    pub value: Option<Field>,
    pub headers: Vec<(Field, Option<Field>)>,
    pub header_count: usize,
    pub is_transactional: bool,
    /// For the marker that ends a transaction.
    pub verdict: Option<Verdict>,
}

#[derive(Serialize, Deserialize)]
pub struct Field {
    /// All of it, unless it is long.
    pub head: Bytes,
    pub len: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadRecords(PartitionId, Start);

impl Window {
    pub const RECORDS: usize = 20;

    /// Blocks.
    fn take(&mut self, records: Bytes) -> Result<(), Malformed> {
        for batch in Batches(records) {
            if self.records.len() < Self::RECORDS {
                self.take_batch(&batch?)?;
            }
        }
        Ok(())
    }

    fn take_batch(&mut self, batch: &Batch) -> Result<(), Malformed> {
        let cut = |most: usize| {
            move |bytes: &[u8]| Field {
                head: Bytes::copy_from_slice(&bytes[..bytes.len().min(most)]),
                len: bytes.len(),
            }
        };
        let (field, header) = (cut(MAX_FIELD_BYTES), cut(MAX_HEADER_BYTES));
        for record in batch.records(MAX_DECOMPRESSED_BYTES)?.iter() {
            let record = record?;
            if self.records.len() == Self::RECORDS {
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
                verdict: batch.marker().map(|marker| marker.verdict),
            }));
        }
        self.next = batch.header().end_offset();
        Ok(())
    }
}

impl Question for ReadRecords {
    type Answer = Result<Window, ApiError>;
    const PATIENCE: Duration = Duration::from_secs(4);

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let replica = inspector.broker.get()?.replicas.get(self.0)?;
        Some(read(inspector, &replica, self.1).await)
    }
}

async fn read(inspector: &Inspector, replica: &Replica, start: Start) -> Result<Window, ApiError> {
    let (isolation, extent) = (Isolation::ReadUncommitted, replica.extent());
    let (log_start, high_watermark) = (extent.start, extent.high_watermark);
    let wanted = match start {
        Start::Newest => high_watermark + -(Window::RECORDS as i64),
        Start::Offset(offset) => offset,
        Start::Time(ms) => {
            let found = replica.find_offset(OffsetQuery::AtOrAfter(ms.max(0)), isolation, None).await?;
            found.map_or(high_watermark, |found| found.offset)
        }
    };
    let from = wanted.min(high_watermark).max(log_start);
    let mut window = Window { log_start, high_watermark, from, next: from, records: Vec::new() };
    while window.records.len() < Window::RECORDS && window.next < high_watermark {
        let (offset, max_bytes) = (window.next, FETCH_BYTES);
        let from = FetchFrom {
            offset,
            isolation,
            leader_epoch: None,
            last_epoch: None,
            max_bytes,
            at_least_one: true,
            allow_follower: false,
        };
        let records = replica.fetch(from, &Arc::default()).await?.fetched.records;
        let take = move || window.take(records.to_bytes().map_err(Malformed::from_error)?).map(|()| window);
        let unreadable =
            |problem| ApiError::new(ErrorCode::CorruptMessage, format!("Offset {offset} cannot be shown: {problem}."));
        window = inspector.offload(take).await.map_err(unreadable)?;
        if window.next <= offset {
            break;
        }
    }
    Ok(window)
}

impl Sight {
    /// What a `read_uncommitted` consumer would get, and the markers of transactions.
    pub async fn records(&self, name: &str, index: i32, start: Start) -> Result<Window, ApiError> {
        self.require(Operation::Read, Resource::Topic(name))?;
        let topic = self.topic(name)?;
        let leader = self.partition_record(&topic, index)?.leader;
        let leader = leader.ok_or(ApiError::new(ErrorCode::LeaderNotAvailable, "The partition has no leader."))?;
        let question = ReadRecords(PartitionId::new(topic.id, index), start);
        self.inspector.ask(leader, question).await.ok_or_else(|| no_answer(leader))?
    }
}
