//! What a leader checks before it appends a client's batch.

use bytes::Bytes;

use super::header::{LOG_APPEND_TIME, MAGIC, MAGIC_POSITION};
use super::{Batch, BatchHeader, Codec, CompressionLevels, NO_TIMESTAMP, Record, RecordReader};
use crate::{ApiError, ErrorCode, Malformed};

/// The most that a whole batch may decompress to, unless its topic allows a single record to be larger than this.
const DEFAULT_MAX_DECOMPRESSED_BATCH_BYTES: usize = 128 << 20;

/// Limits the work of validating all the batches of one request, so that it stays in proportion to the bytes sent.
pub struct ValidationBudget {
    /// How many more bytes may be decompressed.
    decompressed_bytes: usize,
    /// How many more invalid records may be listed in the response.
    record_errors: usize,
}

impl ValidationBudget {
    pub fn for_request(request_bytes: usize) -> Self {
        Self { decompressed_bytes: (256 << 20) + 200 * request_bytes, record_errors: 1000 }
    }
}

/// A topic's settings for what may be written to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProduceRules {
    pub max_batch_bytes: usize,
    /// The limit on the decompressed size of each record in a compressed batch.
    pub max_decompressed_bytes: usize,
    pub require_keys: bool,
    /// The codec to store batches with. `None` keeps the producer's codec.
    pub codec: Option<Codec>,
    pub levels: CompressionLevels,
    pub timestamp_type: TimestampType,
    /// How far behind the broker's clock a record's timestamp may be.
    pub max_past_ms: i64,
    /// How far ahead of the broker's clock a record's timestamp may be.
    pub max_future_ms: i64,
}

/// Whether records keep the producer's timestamp or get the broker's (`message.timestamp.type`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampType {
    CreateTime,
    LogAppendTime,
}

/// Why a batch was refused.
#[derive(Debug)]
pub struct BatchRejection {
    pub error: ApiError,
    /// The index of each record at fault, and what is wrong with it (KIP-467).
    pub record_errors: Vec<(i32, String)>,
}

impl<E: Into<ApiError>> From<E> for BatchRejection {
    fn from(error: E) -> Self {
        Self { error: error.into(), record_errors: Vec::new() }
    }
}

/// Validates one partition's batch from a Produce request, and returns it ready to append. The result shares its
/// records with `bytes`, unless the topic's codec requires recompressing them.
pub fn validate(
    mut bytes: Bytes,
    rules: &ProduceRules,
    budget: &mut ValidationBudget,
    now_ms: i64,
) -> Result<Batch, BatchRejection> {
    if bytes.get(MAGIC_POSITION).is_none_or(|&magic| magic as i8 != MAGIC) {
        return Err(invalid(format!("A produce request must hold a record batch with magic version {MAGIC}.")));
    }
    let size = BatchHeader::parse(&bytes).map_err(corrupt)?.size;
    if size != bytes.len() {
        return Err(invalid("A produce request must hold exactly one whole record batch for each partition."));
    }
    check_size(size, rules)?;
    let batch = Batch::take(&mut bytes).map_err(corrupt)?;
    let header = *batch.header();
    check_header(&header)?;
    let records = decompress(&batch, rules, budget)?;
    let max_timestamp = check_records(&header, &records, rules, budget, now_ms)?;
    // Always set the max timestamp: some clients leave it unset, and lookups by time depend on it.
    let final_header = match rules.timestamp_type {
        TimestampType::CreateTime => BatchHeader { max_timestamp, ..header },
        TimestampType::LogAppendTime => {
            BatchHeader { max_timestamp: now_ms, attributes: header.attributes | LOG_APPEND_TIME, ..header }
        }
    };
    if let Some(codec) = rules.codec.filter(|&codec| header.codec() != Ok(codec)) {
        let batch = Batch::recompressed(final_header, records, codec, rules.levels);
        check_size(batch.header().size, rules)?;
        return Ok(batch);
    }
    Ok(if final_header == header { batch } else { Batch::with_checksum(final_header, batch.parts()[1].clone()) })
}

fn check_size(size: usize, rules: &ProduceRules) -> Result<(), BatchRejection> {
    if size > rules.max_batch_bytes {
        let problem = format!("The batch has {size} bytes, and max.message.bytes is {}.", rules.max_batch_bytes);
        return Err(ApiError::new(ErrorCode::MessageTooLarge, problem).into());
    }
    Ok(())
}

fn check_header(header: &BatchHeader) -> Result<(), BatchRejection> {
    let BatchHeader { record_count, last_offset_delta, .. } = *header;
    if record_count <= 0 || last_offset_delta != record_count - 1 {
        return Err(invalid(format!("The batch claims {record_count} records, the last at {last_offset_delta}.")));
    }
    if header.is_control() {
        return Err(invalid("Clients may not write control records."));
    }
    if header.is_transactional() && header.producer.is_none() {
        return Err(invalid("The batch is transactional, and names no producer."));
    }
    if let Some(producer) = header.producer.filter(|producer| !producer.has_sequence()) {
        return Err(invalid(format!("Producer {} sent the sequence {}.", producer.id, producer.base_sequence)));
    }
    if header.has_log_append_time() {
        return Err(ApiError::new(ErrorCode::InvalidTimestamp, "A producer may not set LogAppendTime.").into());
    }
    Ok(())
}

/// Decompresses a batch's records within the topic's limits, and charges them to the request's budget.
pub(super) fn decompress(
    batch: &Batch,
    rules: &ProduceRules,
    budget: &mut ValidationBudget,
) -> Result<RecordReader, BatchRejection> {
    let limit = rules.max_decompressed_bytes.max(DEFAULT_MAX_DECOMPRESSED_BATCH_BYTES).min(budget.decompressed_bytes);
    let records = batch.records(limit);
    // A failure is charged the whole limit, since that much work may have been done.
    budget.decompressed_bytes -= records.as_ref().map_or(limit, |records| records.size().min(limit));
    // The checksum was right, so resending would not help. Hence INVALID_RECORD, and not the retriable CORRUPT_MESSAGE.
    let records = records.map_err(|problem| invalid(problem.to_string()))?;
    let max_record_bytes = rules.max_decompressed_bytes;
    if batch.header().codec() != Ok(Codec::None)
        && records.size() > max_record_bytes
        && let Some(size) =
            records.iter().map_while(Result::ok).map(|record| record.size).find(|&size| size > max_record_bytes)
    {
        return Err(invalid(format!(
            "A record has {size} bytes, and max.decompressed.message.bytes is {max_record_bytes}."
        )));
    }
    Ok(records)
}

/// Checks each record against the header and the topic's rules, and returns the largest timestamp.
fn check_records(
    header: &BatchHeader,
    records: &RecordReader,
    rules: &ProduceRules,
    budget: &mut ValidationBudget,
    now_ms: i64,
) -> Result<i64, BatchRejection> {
    let mut count = 0;
    let mut max_timestamp = NO_TIMESTAMP;
    let mut rejection: Option<BatchRejection> = None;
    for record in records.iter() {
        let record = record.map_err(|problem| invalid(format!("Record {count} is malformed: {problem}.")))?;
        if record.offset_delta != count {
            return Err(invalid(format!("Record {count} has the offset delta {}.", record.offset_delta)));
        }
        if let Err((code, problem)) = check_record(&record, rules, now_ms) {
            let summary = || ApiError::new(code, format!("Record {count} was refused: {problem}")).into();
            let rejection = rejection.get_or_insert_with(summary);
            if budget.record_errors == 0 {
                break;
            }
            budget.record_errors -= 1;
            rejection.record_errors.push((count, problem));
        }
        max_timestamp = max_timestamp.max(record.timestamp);
        count += 1;
    }
    match rejection {
        Some(rejection) => Err(rejection),
        None if count == header.record_count => Ok(max_timestamp),
        None => Err(invalid(format!("The batch claims {} records and holds {count}.", header.record_count))),
    }
}

#[inline]
fn check_record(record: &Record<'_>, rules: &ProduceRules, now_ms: i64) -> Result<(), (ErrorCode, String)> {
    if rules.require_keys && record.key.is_none() {
        return Err((ErrorCode::InvalidRecord, "Compacted topic cannot accept message without key.".to_owned()));
    }
    let earliest = now_ms.saturating_sub(rules.max_past_ms);
    let latest = now_ms.saturating_add(rules.max_future_ms);
    let is_checked = rules.timestamp_type == TimestampType::CreateTime && record.timestamp != NO_TIMESTAMP;
    if is_checked && !(earliest..=latest).contains(&record.timestamp) {
        let problem =
            format!("Timestamp {} is out of range; it should be within [{earliest}, {latest}].", record.timestamp);
        return Err((ErrorCode::InvalidTimestamp, problem));
    }
    Ok(())
}

pub(super) fn invalid(problem: impl Into<String>) -> BatchRejection {
    ApiError::new(ErrorCode::InvalidRecord, problem).into()
}

pub(super) fn corrupt(problem: Malformed) -> BatchRejection {
    ApiError::new(ErrorCode::CorruptMessage, problem.to_string()).into()
}
