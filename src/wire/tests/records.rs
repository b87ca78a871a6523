//! Building, validating and reading batches.

use bytes::Bytes;
use floodmark_wire::records::*;
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset};
use kafka_protocol::records::RecordBatchDecoder;
use proptest::prelude::*;

const NOW: i64 = 1_000_000;
const RULES: ProduceRules = ProduceRules {
    max_batch_bytes: 1 << 20,
    max_decompressed_bytes: 1 << 20,
    require_keys: false,
    codec: None,
    levels: CompressionLevels { gzip: -1, zstd: 3 },
    timestamp_type: TimestampType::CreateTime,
    max_past_ms: i64::MAX,
    max_future_ms: 1000,
};

fn validate(bytes: Bytes, rules: &ProduceRules, now_ms: i64) -> Result<Batch, BatchRejection> {
    floodmark_wire::records::validate(bytes, rules, &mut ValidationBudget::for_request(0), now_ms)
}

fn sample_batch(codec: Codec) -> Bytes {
    let mut builder = BatchBuilder::default();
    builder.push_with_headers(100, None, Some(b""), &[(b"a", None), (b"", Some(b""))]);
    builder.push(400, Some(b""), None).push(200, Some(b"key"), Some(b"value")).finish(codec, None).to_bytes()
}

/// Changes a batch and gives it a matching checksum, as a faulty client would.
fn edited(batch: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut batch = batch.to_vec();
    edit(&mut batch);
    let crc = checksum(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch.into()
}

fn rejection_code(bytes: Bytes, rules: &ProduceRules) -> ErrorCode {
    validate(bytes, rules, NOW).expect_err("the batch should be refused").error.code()
}

#[test]
fn timestamps_headers_and_null_against_empty_survive_every_codec() {
    for codec in Codec::ALL {
        let records = validate(sample_batch(codec), &RULES, NOW).unwrap().records(1000).unwrap();
        let records: Vec<_> = records.iter().map(Result::unwrap).collect();
        let fields: Vec<_> = records.iter().map(|record| (record.timestamp, record.key, record.value)).collect();
        let empty = Some(&b""[..]);
        let key = Some(&b"key"[..]);
        let value = Some(&b"value"[..]);
        assert_eq!(fields, [(100, None, empty), (400, empty, None), (200, key, value)]);
        assert_eq!(records[0].headers().collect::<Vec<_>>(), [(&b"a"[..], None), (&b""[..], empty)]);
    }
}

#[test]
fn assigning_an_offset_leaves_the_records_in_their_frame_and_the_checksum_valid() {
    let frame = sample_batch(Codec::None);
    let mut batch = validate(frame.clone(), &RULES, NOW).unwrap();
    batch.assign_offset_and_epoch(Offset(70), LeaderEpoch(3));
    assert_eq!(batch.parts()[1].as_ptr(), frame[HEADER_BYTES..].as_ptr());
    let decoded = RecordBatchDecoder::decode(&mut batch.to_bytes()).unwrap().records;
    let offsets_and_epochs: Vec<_> =
        decoded.iter().map(|record| (record.offset, record.partition_leader_epoch)).collect();
    assert_eq!(offsets_and_epochs, [(70, 3), (71, 3), (72, 3)]);
}

#[test]
fn every_codec_stops_at_the_decompressed_bound() {
    for codec in &Codec::ALL[1..] {
        let bomb = BatchBuilder::default().push(1, None, Some(&vec![0; 2 << 20])).finish(*codec, None);
        let error = bomb.records(1 << 20).err().unwrap();
        assert!(error.to_string().contains("more than 1048576 bytes"), "{error}");
    }
}

#[test]
fn as_in_kafka_the_setting_limits_each_compressed_record_and_the_refusal_is_final() {
    let check = |sizes: &[usize], codec| {
        let mut batch = BatchBuilder::default();
        for &size in sizes {
            batch.push(1, None, Some(&vec![0; size]));
        }
        let rules = ProduceRules { max_decompressed_bytes: 1000, ..RULES };
        validate(batch.finish(codec, None).to_bytes(), &rules, NOW).err().map(|rejection| rejection.error.code())
    };
    assert_eq!([check(&[600, 993], Codec::Zstd), check(&[1500], Codec::None)], [None; 2]);
    assert_eq!(check(&[994], Codec::Zstd), Some(ErrorCode::InvalidRecord));
}

#[test]
fn a_wrong_largest_timestamp_is_corrected() {
    let unset = edited(&sample_batch(Codec::Lz4), |batch| batch[35..43].fill(0xff));
    let mut stored = validate(unset, &RULES, NOW).unwrap().to_bytes();
    assert_eq!(Batch::take(&mut stored).unwrap().header().max_timestamp, 400);
}

#[test]
fn log_append_time_replaces_every_timestamp() {
    let rules = ProduceRules { timestamp_type: TimestampType::LogAppendTime, ..RULES };
    let mut stored = validate(sample_batch(Codec::Gzip), &rules, NOW).unwrap().to_bytes();
    let records = Batch::take(&mut stored).unwrap().records(1000).unwrap();
    assert_eq!(records.iter().map(|record| record.unwrap().timestamp).collect::<Vec<_>>(), [NOW; 3]);
}

#[test]
fn each_fault_gets_its_own_error() {
    let good = sample_batch(Codec::None);
    let mut flipped = good.to_vec();
    flipped[70] ^= 1;
    assert_eq!(rejection_code(flipped.into(), &RULES), ErrorCode::CorruptMessage);
    assert_eq!(rejection_code(Bytes::new(), &RULES), ErrorCode::InvalidRecord);
    assert_eq!(rejection_code([&good[..], &good].concat().into(), &RULES), ErrorCode::InvalidRecord);
    assert_eq!(rejection_code(edited(&good, |batch| batch[22] |= 0x20), &RULES), ErrorCode::InvalidRecord);
    assert_eq!(
        rejection_code(edited(&good, |batch| (batch[26], batch[60]) = (3, 4)), &RULES),
        ErrorCode::InvalidRecord
    );
    assert_eq!(
        rejection_code(good.clone(), &ProduceRules { max_batch_bytes: 70, ..RULES }),
        ErrorCode::MessageTooLarge
    );
    assert_eq!(rejection_code(good.clone(), &ProduceRules { max_past_ms: 10, ..RULES }), ErrorCode::InvalidTimestamp);
    let keyless = validate(good, &ProduceRules { require_keys: true, ..RULES }, NOW).unwrap_err();
    assert_eq!(
        (keyless.error.code(), keyless.record_errors.len(), keyless.record_errors[0].0),
        (ErrorCode::InvalidRecord, 1, 0)
    );
}

#[test]
fn a_wrong_offset_delta_cannot_hide_behind_a_huge_base_offset() {
    let one = BatchBuilder::default().push(1, None, None).finish(Codec::None, None).to_bytes();
    let hidden = edited(&one, |batch| {
        batch[..8].copy_from_slice(&i64::MAX.to_be_bytes());
        batch[HEADER_BYTES + 3] = 40;
    });
    assert_eq!(rejection_code(hidden, &RULES), ErrorCode::InvalidRecord);
}

#[test]
fn the_batches_of_one_request_share_one_validation_budget() {
    let rules = ProduceRules { max_decompressed_bytes: 128 << 20, max_past_ms: 0, ..RULES };
    let bomb = BatchBuilder::default().push(NOW, None, Some(&vec![0; 100 << 20])).finish(Codec::Zstd, None).to_bytes();
    let mut budget = ValidationBudget::for_request(3 * bomb.len());
    let mut check = |bytes: &Bytes| floodmark_wire::records::validate(bytes.clone(), &rules, &mut budget, NOW);
    assert_eq!([(); 3].map(|()| check(&bomb).is_ok()), [true, true, false]);
    let stale = sample_batch(Codec::None);
    assert_eq!((0..1000).map(|_| check(&stale).unwrap_err().record_errors.len()).sum::<usize>(), 1000);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn whatever_is_accepted_reads_back_whole(
        codec in prop::sample::select(&Codec::ALL[..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mutated = edited(&sample_batch(codec), |batch| {
            for (index, byte) in &edits {
                *index.get_mut(batch) = *byte;
            }
        });
        if let Ok(batch) = validate(mutated, &RULES, NOW) {
            let stored = Batch::take(&mut batch.to_bytes()).unwrap();
            let readable = stored.records(1 << 20).unwrap().iter().map(Result::unwrap).count();
            prop_assert_eq!(readable as i32, stored.header().record_count);
        }
    }
}

#[test]
fn mirrored_batches_may_have_gaps_only_inside_a_batch_and_must_match_their_headers() {
    let at = |offset, mut bytes: Bytes| {
        let mut batch = Batch::take(&mut bytes).unwrap();
        batch.assign_offset_and_epoch(Offset(offset), LeaderEpoch(0));
        batch
    };
    let check = |batches: &[&Batch]| {
        let bytes = Vec::from_iter(batches.iter().flat_map(|batch| batch.to_bytes()));
        let copies = validate_mirrored_batches(bytes.into(), &RULES, &mut ValidationBudget::for_request(0));
        copies.map(|copies| copies.len()).map_err(|rejection| rejection.error.code())
    };
    let empty_batch = |from, until| Batch::empty(Offset(from)..Offset(until), LeaderEpoch(0));
    let compacted = at(5, sample_batch(Codec::Zstd)).retain(1000, RULES.levels, |record| record.key.is_some()).unwrap();
    assert_eq!(check(&[&compacted, &empty_batch(8, 20), &at(20, sample_batch(Codec::None))]), Ok(3));
    assert_eq!(check(&[]), Err(ErrorCode::CorruptMessage));

    let miscounted = at(0, edited(&sample_batch(Codec::None), |bytes| bytes[60] = 2));
    let too_short = at(0, edited(&sample_batch(Codec::None), |bytes| bytes[26] = 1));
    let with_producer = at(0, edited(&sample_batch(Codec::None), |bytes| bytes[43..57].fill(0)));
    let half = MAX_MIRRORED_OFFSETS / 2;
    let first_half = empty_batch(0, half);
    let too_long = empty_batch(half, 2 * half + 1);
    let refused: [&[&Batch]; 5] = [
        &[&compacted, &empty_batch(9, 20)],
        &[&miscounted],
        &[&too_short],
        &[&with_producer],
        &[&first_half, &too_long],
    ];
    assert_eq!(refused.map(check), [Err(ErrorCode::InvalidRecord); 5]);
}
