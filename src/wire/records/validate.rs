//! What a leader checks before it appends a client's batch.

use bytes::Bytes;

use super::header::{LOG_APPEND_TIME, MAGIC, MAGIC_POSITION};
use super::{Batch, BatchHeader, Codec, CompressionLevels, NO_TIMESTAMP, Record, RecordReader};
use crate::{ApiError, ErrorCode, Malformed};

/// For a whole batch, unless its topic allows a single record to be larger.
const DEFAULT_MAX_DECOMPRESSED_BATCH_BYTES: usize = 128 << 20;

/// What the batches of one request may cost together, so that the work stays in proportion to the bytes that were sent.
pub struct ValidationBudget {
    decompressed_bytes: usize,
    /// How many more bad records may be named in the reply.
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
    /// For each record of a compressed batch.
    pub max_decompressed_bytes: usize,
    pub require_keys: bool,
    /// `None` keeps the producer's.
    pub codec: Option<Codec>,
    pub levels: CompressionLevels,
    pub timestamp_type: TimestampType,
    pub max_past_ms: i64,
    pub max_future_ms: i64,
}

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

/// Checks one partition's records from a Produce request. Unless the topic has another codec, the result shares
/// them with `bytes`.
pub fn validate(
    mut bytes: Bytes,
    rules: &ProduceRules,
    allowance: &mut ValidationBudget,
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
    let records = decompress(&batch, rules, allowance)?;
    let max_timestamp = check_records(&header, &records, rules, allowance, now_ms)?;
    // Some clients leave the largest timestamp unset, and lookups by time depend on it.
    let settled = match rules.timestamp_type {
        TimestampType::CreateTime => BatchHeader { max_timestamp, ..header },
        TimestampType::LogAppendTime => {
            BatchHeader { max_timestamp: now_ms, attributes: header.attributes | LOG_APPEND_TIME, ..header }
        }
    };
    if let Some(codec) = rules.codec.filter(|&codec| header.codec() != Ok(codec)) {
        let batch = Batch::recompressed(settled, records, codec, rules.levels);
        return check_size(batch.header().size, rules).map(|()| batch);
    }
    Ok(if settled == header { batch } else { Batch::with_checksum(settled, batch.parts()[1].clone()) })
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

pub(super) fn decompress(
    batch: &Batch,
    rules: &ProduceRules,
    allowance: &mut ValidationBudget,
) -> Result<RecordReader, BatchRejection> {
    let limit =
        rules.max_decompressed_bytes.max(DEFAULT_MAX_DECOMPRESSED_BATCH_BYTES).min(allowance.decompressed_bytes);
    let records = batch.records(limit);
    allowance.decompressed_bytes -= records.as_ref().map_or(limit, |records| records.size().min(limit));
    // Its checksum is right, so sending it again would not help.
    let records = records.map_err(|problem| invalid(problem.to_string()))?;
    let most = rules.max_decompressed_bytes;
    if batch.header().codec() != Ok(Codec::None)
        && records.size() > most
        && let Some(size) = records.iter().map_while(Result::ok).map(|record| record.size).find(|&size| size > most)
    {
        return Err(invalid(format!("A record has {size} bytes, and max.decompressed.message.bytes is {most}.")));
    }
    Ok(records)
}

/// Returns the largest timestamp.
fn check_records(
    header: &BatchHeader,
    records: &RecordReader,
    rules: &ProduceRules,
    allowance: &mut ValidationBudget,
    now_ms: i64,
) -> Result<i64, BatchRejection> {
    let (mut count, mut max_timestamp) = (0, NO_TIMESTAMP);
    let mut refusal: Option<BatchRejection> = None;
    for record in records.iter() {
        let record = record.map_err(|problem| invalid(format!("Record {count} is malformed: {problem}.")))?;
        if record.offset_delta != count {
            return Err(invalid(format!("Record {count} has the offset delta {}.", record.offset_delta)));
        }
        if let Err((code, problem)) = check_record(&record, rules, now_ms) {
            let summary = || ApiError::new(code, format!("Record {count} was refused: {problem}")).into();
            let refusal = refusal.get_or_insert_with(summary);
            if allowance.record_errors == 0 {
                break;
            }
            allowance.record_errors -= 1;
            refusal.record_errors.push((count, problem));
        }
        max_timestamp = max_timestamp.max(record.timestamp);
        count += 1;
    }
    match refusal {
        Some(refusal) => Err(refusal),
        None if count == header.record_count => Ok(max_timestamp),
        None => Err(invalid(format!("The batch claims {} records and holds {count}.", header.record_count))),
    }
}

#[inline]
fn check_record(record: &Record<'_>, rules: &ProduceRules, now_ms: i64) -> Result<(), (ErrorCode, String)> {
    if rules.require_keys && record.key.is_none() {
        return Err((ErrorCode::InvalidRecord, "Compacted topic cannot accept message without key.".to_owned()));
    }
    let (earliest, latest) = (now_ms.saturating_sub(rules.max_past_ms), now_ms.saturating_add(rules.max_future_ms));
    let checked = rules.timestamp_type == TimestampType::CreateTime && record.timestamp != NO_TIMESTAMP;
    if checked && !(earliest..=latest).contains(&record.timestamp) {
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
