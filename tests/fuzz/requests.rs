//! Fuzzes the request guard. `kafka-protocol` must decode whatever the guard lets through without panicking and without
//! allocating much memory.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::LazyLock;

use bytes::Bytes;
use floodmark_wire::guard::{self, Guarded, Visitor};
use floodmark_wire::{RequestHead, decode_request, encode_request};

/// Returns whether a request body decodes at the given version.
type Decoder = fn(Bytes, i16) -> bool;

/// A decoder and a sample request for every API key and version.
#[derive(Default)]
struct ApiDecoders {
    decoders: BTreeMap<(i16, i16), Decoder>,
    samples: Vec<Vec<u8>>,
}

static APIS: LazyLock<ApiDecoders> = LazyLock::new(|| {
    let mut apis = ApiDecoders::default();
    guard::visit_all(&mut apis);
    apis
});

impl Visitor for ApiDecoders {
    fn visit<R: Guarded<Response: Default + Debug> + Default + Debug>(&mut self) {
        for version in R::VERSIONS.min..=R::VERSIONS.max {
            self.decoders.insert((R::KEY, version), |body, version| decode_request::<R>(body, version).is_ok());
            self.samples.push(encode_request(&R::default(), version, 1, "c").unwrap().to_bytes().unwrap()[4..].into());
        }
    }
}

pub fn run(input: &[u8]) -> bool {
    let mut frame = Bytes::copy_from_slice(input);
    let Ok(RequestHead { api_key, version, .. }) = RequestHead::take(&mut frame) else { return false };
    APIS.decoders.get(&(api_key, version)).is_some_and(|decode| decode(frame, version))
}

pub fn samples() -> Vec<Vec<u8>> {
    APIS.samples.clone()
}
