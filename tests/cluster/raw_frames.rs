//! Tests that write raw bytes to a broker's socket, both well-formed and malformed.

use std::io::{ErrorKind, Read, Write};

use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};
use kafka_protocol::protocol::Decodable;

use crate::harness::Cluster;
use crate::session::{self, Socket};

/// A request without its size prefix: a header with correlation id 9 and a null client id, followed by `body`.
fn request(key: i16, version: i16, body: &[u8]) -> Vec<u8> {
    [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 9, 0xff, 0xff], body].concat()
}

#[test]
fn a_session_of_metadata_produce_fetch_heartbeat_and_offset_commit_echoes_its_correlation_ids() {
    session::run(Cluster::start(1, &[]).port);
}

#[test]
fn a_malformed_or_oversized_frame_closes_that_connection_and_nothing_else() {
    let cluster = Cluster::start(1, &["socket.request.max.bytes=5000000"]);
    let mut bystander = Socket::connect(cluster.port);
    let framed = |frame: Vec<u8>| [&(frame.len() as i32).to_be_bytes()[..], &frame].concat();
    let a_million_empty_names = [&1_000_000i32.to_be_bytes()[..], &vec![0; 2_000_000]].concat();
    let bad_inputs = [
        ("a negative size", vec![0xff; 4]),
        ("a size over the limit", 5_000_001i32.to_be_bytes().into()),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".into()),
        ("an empty frame", framed(vec![])),
        ("half a header", framed(vec![0, 3, 0])),
        ("an unknown API", framed(request(999, 0, &[]))),
        ("Produce v2", framed(request(0, 2, &[]))),
        ("two billion topics", framed(request(3, 1, &i32::MAX.to_be_bytes()))),
        ("four billion topics", framed(request(3, 9, &[0, 0xff, 0xff, 0xff, 0xff, 0x0f]))),
        ("a million topics that are really there", framed(request(3, 1, &a_million_empty_names))),
        ("a name that is not UTF-8", framed(request(3, 1, &[0, 0, 0, 1, 0, 1, 0xff]))),
        ("half of a handshake between nodes", framed(b"\xff\xffFM".into())),
    ];
    for (description, bytes) in bad_inputs {
        let mut socket = Socket::connect(cluster.port);
        socket.0.write_all(&bytes).unwrap();
        let read_result = socket.0.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(read_result, Ok(0) | Err(ErrorKind::ConnectionReset)), "{description}: {read_result:?}");
        assert_eq!(bystander.call(&ApiVersionsRequest::default(), 0, 1).error_code, 0, "after {description}");
    }
    assert!(cluster.log(1).contains("a frame claims -1 bytes"), "{}", cluster.log(1));
}

#[test]
fn a_newer_api_versions_is_answered_in_the_oldest_layout_and_the_connection_stays() {
    let cluster = Cluster::start(1, &[]);
    let mut socket = Socket::connect(cluster.port);
    socket.send_frame(&request(18, 99, b"whatever the future holds"));
    let mut frame = socket.read_frame();
    assert_eq!(frame.split_to(4)[..], [0, 0, 0, 9]);
    let response = ApiVersionsResponse::decode(&mut frame, 0).unwrap();
    let ranges: Vec<_> = response.api_keys.iter().map(|api| (api.api_key, api.min_version, api.max_version)).collect();
    assert_eq!((response.error_code, ranges), (35, vec![(18, 0, 5)]));
    assert_eq!(socket.call(&ApiVersionsRequest::default(), 2, 10).error_code, 0);
}
