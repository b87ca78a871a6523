//! Checks the guard's shapes against `kafka-protocol`, at every version of every message.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::alloc::System;
use std::fmt::Debug;

use bytes::{BufMut, Bytes, BytesMut};
use floodmark_wire::guard::{self, Field, FieldKind, Guarded};
use floodmark_wire::{Malformed, PutExt};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Writes a random message of a given shape.
struct MessageGenerator {
    random: SmallRng,
    version: i16,
    flexible: bool,
}

impl MessageGenerator {
    fn fields(&mut self, fields: &[Field], out: &mut Vec<u8>) {
        let present: Vec<_> = fields.iter().filter(|field| field.is_in_version(self.version)).collect();
        for field in present.iter().filter(|field| field.tag.is_none()) {
            self.value(&field.kind, out);
        }
        if self.flexible {
            let mut tags: Vec<_> = present.iter().filter_map(|field| Some((field.tag?, field.kind))).collect();
            tags.push((99, FieldKind::Fixed(3)));
            tags.retain(|_| self.random.random());
            out.put_unsigned_varint(tags.len() as u64);
            for (tag, kind) in tags {
                let mut content = Vec::new();
                self.value(&kind, &mut content);
                out.put_unsigned_varint(tag.into());
                out.put_unsigned_varint(content.len() as u64);
                out.put_slice(&content);
            }
        }
    }

    fn value(&mut self, kind: &FieldKind, out: &mut Vec<u8>) {
        let count = self.random.random_range(0..4);
        match (kind, self.flexible) {
            (FieldKind::String | FieldKind::Bytes | FieldKind::Array(_), true) => out.put_u8(count + 1),
            (FieldKind::String, false) => out.put_i16(count.into()),
            (FieldKind::Bytes | FieldKind::Array(_), false) => out.put_i32(count.into()),
            (FieldKind::Optional(_), _) => out.put_i8(if count == 0 { -1 } else { 1 }),
            _ => {}
        }
        match kind {
            FieldKind::Fixed(len) => out.extend((0..*len).map(|_| self.random.random::<u8>())),
            FieldKind::ErrorCode => out.put_i16(self.random.random()),
            FieldKind::String | FieldKind::Bytes => out.put_bytes(b'x', count.into()),
            FieldKind::Array(element) => {
                for _ in 0..count {
                    self.value(element, out);
                }
            }
            FieldKind::Optional(_) if count == 0 => {}
            FieldKind::Struct(fields) | FieldKind::Optional(fields) => self.fields(fields, out),
        }
    }
}

type GuardCheck = fn(&[u8], i16) -> Result<usize, Malformed>;

/// Checks that the guard reads exactly the bytes that the decoder does, on random messages and on corrupted copies of
/// them, and that what the guard accepts cannot make the decoder allocate much.
fn check_shape<M: Encodable + Decodable + Default + Debug>(
    shape: &[Field],
    check: GuardCheck,
    generator: &mut MessageGenerator,
) {
    let version = generator.version;
    let context = format!("{} v{version}", std::any::type_name::<M>());
    let walks_exactly = |message: &M| {
        let mut encoded = BytesMut::new();
        message.encode(&mut encoded, version).expect(&context);
        assert_eq!(check(&encoded, version), Ok(encoded.len()), "{context}: {message:?}");
    };
    walks_exactly(&M::default());
    for _ in 0..30 {
        let mut body = Vec::new();
        generator.fields(shape, &mut body);
        let mut unread = Bytes::from(body.clone());
        walks_exactly(&M::decode(&mut unread, version).expect(&context));
        assert!(unread.is_empty(), "{context}: the decoder left {unread:?}");

        let mutation_count = if body.is_empty() { 0 } else { 20 };
        for _ in 0..mutation_count {
            let mut mutated = body.clone();
            for _ in 0..generator.random.random_range(1..4) {
                let value = [0, 1, 2, 0x7f, 0x80, 0xff, generator.random.random()][generator.random.random_range(0..7)];
                mutated[generator.random.random_range(0..body.len())] = value;
            }
            let Ok(walked) = check(&mutated, version) else { continue };
            let mut unread = Bytes::from(mutated);
            let region = Region::new(ALLOCATOR);
            if M::decode(&mut unread, version).is_ok() {
                assert_eq!(
                    body.len() - unread.len(),
                    walked,
                    "{context}: the guard and the decoder read different lengths"
                );
            }
            let allocated = region.change().bytes_allocated;
            assert!(allocated <= 256 * body.len() + 65536, "{context}: {allocated} bytes allocated");
        }
    }
}

/// Checks that the guard finds the same error codes as appear in the decoded response's debug output.
fn check_error_codes<R: Guarded<Response: Debug>>(generator: &mut MessageGenerator) {
    let version = generator.version;
    for _ in 0..30 {
        let mut body = Vec::new();
        let mut found = Vec::new();
        generator.fields(R::RESPONSE, &mut body);
        let response = R::Response::decode(&mut Bytes::from(body), version).unwrap();
        let frame = floodmark_wire::encode_response(&response, version, 7).unwrap();
        floodmark_wire::for_each_response_error::<R>(&frame, version, |code| found.push(code));
        let shown = format!("{response:?}");
        let codes =
            shown.split("error_code: ").skip(1).map(|rest| rest.split([',', ' ']).next().unwrap().parse().unwrap());
        let mut expected: Vec<i16> = codes.filter(|&code| code != 0).collect();
        found.sort();
        expected.sort();
        assert_eq!(found, expected, "v{version}: {shown}");
    }
}

struct ShapeChecker;

impl guard::Visitor for ShapeChecker {
    fn visit<R: Guarded<Response: Default + Debug> + Default + Debug>(&mut self) {
        for version in R::VERSIONS.min..=R::VERSIONS.max {
            let random = SmallRng::seed_from_u64(version as u64);
            let mut generator = MessageGenerator { random, version, flexible: R::is_flexible(version) };
            check_shape::<R>(R::REQUEST, guard::check_request::<R>, &mut generator);
            check_shape::<R::Response>(R::RESPONSE, guard::check_response::<R>, &mut generator);
            check_error_codes::<R>(&mut generator);
        }
    }
}

// This must be the only test in the file, because allocations are counted for the whole process.
#[test]
fn the_guard_reads_what_the_decoder_reads_and_bounds_what_it_allocates() {
    guard::visit_all(&mut ShapeChecker);

    assert!(guard::check_request::<MetadataRequest>(&i32::MAX.to_be_bytes(), 1).is_err());
    let accepts_topic_name_of = |len: usize| {
        let topic =
            offset_fetch_request::OffsetFetchRequestTopic::default().with_name(floodmark_wire::text(&"x".repeat(len)));
        let mut body = BytesMut::new();
        OffsetFetchRequest::default()
            .with_topics(Some(vec![topic.with_partition_indexes(vec![0; 100_000])]))
            .encode(&mut body, 1)
            .unwrap();
        guard::check_request::<OffsetFetchRequest>(&body, 1).is_ok()
    };
    assert_eq!([249, 32_000].map(accepts_topic_name_of), [true, false]);
    let honest_but_huge = [&(1i32 << 20).to_be_bytes()[..], &vec![0; 2 << 20]].concat();
    assert!(guard::check_request::<MetadataRequest>(&honest_but_huge, 1).is_err());
}
