//! Fuzzes record batch validation. Any batch that is accepted from a producer must be readable and compactable
//! afterwards.

use bytes::Bytes;
use floodmark_wire::records::*;

const MAX_BYTES: usize = 1 << 20;
const LEVELS: CompressionLevels = CompressionLevels { gzip: 1, zstd: 1 };

/// The first byte of `input` chooses the topic's settings, and the rest is the batch.
pub fn run(input: &[u8]) -> bool {
    let Some((&settings_byte, batch)) = input.split_first() else { return false };
    let rules = ProduceRules {
        max_batch_bytes: MAX_BYTES,
        max_decompressed_bytes: MAX_BYTES,
        require_keys: settings_byte & 1 != 0,
        codec: Codec::ALL.get(usize::from(!settings_byte >> 5)).copied(),
        levels: LEVELS,
        timestamp_type: if settings_byte & 2 == 0 { TimestampType::CreateTime } else { TimestampType::LogAppendTime },
        max_past_ms: i64::MAX,
        max_future_ms: if settings_byte & 4 == 0 { 1000 } else { i64::MAX },
    };
    let mut batch = batch.to_vec();
    fix_length_and_checksum(&mut batch);
    let batch = Bytes::from(batch);
    // Read the batch without validation, as a follower or a consumer does. Errors are fine here; only a panic is a
    // failure.
    if let Ok(unchecked) = Batch::take(&mut batch.clone()) {
        let _ = unchecked.marker();
        let _ = unchecked.retain(MAX_BYTES, LEVELS, |record| record.headers().count() > 0);
    }
    // A mirror's batches are validated by other rules. If they are refused, there is nothing to check.
    let mirrored_batches = validate_mirrored_batches(batch.clone(), &rules, &mut ValidationBudget::for_request(0));
    for mirrored in mirrored_batches.unwrap_or_default() {
        assert_eq!(count_records(&mirrored, |_| true), mirrored.header().record_count as usize);
        mirrored.retain(MAX_BYTES, LEVELS, |record| record.key.is_some()).unwrap();
    }
    let Ok(accepted) = validate(batch, &rules, &mut ValidationBudget::for_request(0), 1_000_000) else { return false };
    let stored = Batch::take(&mut accepted.to_bytes()).unwrap();
    let keyed = count_records(&stored, |record| record.key.is_some());
    assert_eq!(count_records(&stored, |_| true), stored.header().record_count as usize);
    let compacted = stored.retain(MAX_BYTES, LEVELS, |record| record.key.is_some()).unwrap();
    assert_eq!(count_records(&compacted, |_| true), keyed);
    true
}

fn count_records(batch: &Batch, filter: impl Fn(&Record<'_>) -> bool) -> usize {
    batch.records(MAX_BYTES).unwrap().iter().map(Result::unwrap).filter(filter).count()
}

/// Sets a batch's length and CRC to match its content. A fuzzer would practically never guess them, and so would never
/// get past the first check.
pub fn fix_length_and_checksum(batch: &mut [u8]) {
    if batch.len() >= HEADER_BYTES {
        let size = batch.len() as u32 - 12;
        let crc = checksum(&batch[21..]);
        batch[8..12].copy_from_slice(&size.to_be_bytes());
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
    }
}

pub fn samples() -> Vec<Vec<u8>> {
    let sample = |codec| {
        let mut builder = BatchBuilder::default();
        builder.push_with_headers(100, None, Some(&[b'v'; 40]), &[(b"a", None), (b"", Some(b"b"))]);
        [&[0], &builder.push(400, Some(b"key"), None).finish(codec, None).to_bytes()[..]].concat()
    };
    Codec::ALL.map(sample).into()
}
