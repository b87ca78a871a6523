//! Record batches: whatever a producer gets accepted can be read back and compacted.

use bytes::Bytes;
use floodmark_wire::records::*;

const MAX_BYTES: usize = 1 << 20;
const LEVELS: CompressionLevels = CompressionLevels { gzip: 1, zstd: 1 };

/// The first byte chooses the topic's settings.
pub fn run(input: &[u8]) -> bool {
    let Some((&choice, batch)) = input.split_first() else { return false };
    let rules = ProduceRules {
        max_batch_bytes: MAX_BYTES,
        max_decompressed_bytes: MAX_BYTES,
        require_keys: choice & 1 != 0,
        codec: Codec::ALL.get(usize::from(!choice >> 5)).copied(),
        levels: LEVELS,
        timestamp_type: if choice & 2 == 0 { TimestampType::CreateTime } else { TimestampType::LogAppendTime },
        max_past_ms: i64::MAX,
        max_future_ms: if choice & 4 == 0 { 1000 } else { i64::MAX },
    };
    let mut batch = batch.to_vec();
    fix_length_and_checksum(&mut batch);
    let batch = Bytes::from(batch);
    // As a follower or a consumer reads it, with no validation.
    if let Ok(unchecked) = Batch::take(&mut batch.clone()) {
        let _ = (unchecked.marker(), unchecked.retain(MAX_BYTES, LEVELS, |record| record.headers().count() > 0));
    }
    for copy in
        validate_mirrored_batches(batch.clone(), &rules, &mut ValidationBudget::for_request(0)).unwrap_or_default()
    {
        assert_eq!(count_records(&copy, |_| true), copy.header().record_count as usize);
        copy.retain(MAX_BYTES, LEVELS, |record| record.key.is_some()).unwrap();
    }
    let Ok(accepted) = validate(batch, &rules, &mut ValidationBudget::for_request(0), 1_000_000) else { return false };
    let stored = Batch::take(&mut accepted.to_bytes()).unwrap();
    let keyed = count_records(&stored, |record| record.key.is_some());
    assert_eq!(count_records(&stored, |_| true), stored.header().record_count as usize);
    assert_eq!(
        count_records(&stored.retain(MAX_BYTES, LEVELS, |record| record.key.is_some()).unwrap(), |_| true),
        keyed
    );
    true
}

fn count_records(batch: &Batch, counts: impl Fn(&Record<'_>) -> bool) -> usize {
    batch.records(MAX_BYTES).unwrap().iter().map(Result::unwrap).filter(counts).count()
}

/// Gives a batch the size and the checksum of what it holds, which no search would hit upon.
pub fn fix_length_and_checksum(batch: &mut [u8]) {
    if batch.len() >= HEADER_BYTES {
        let (size, sum) = (batch.len() as u32 - 12, checksum(&batch[21..]));
        batch[8..12].copy_from_slice(&size.to_be_bytes());
        batch[17..21].copy_from_slice(&sum.to_be_bytes());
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
