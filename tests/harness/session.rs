//! A minimal blocking Kafka client made of a socket and `kafka-protocol`, and a short scripted client session that uses
//! it.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use bytes::{Bytes, BytesMut};
use floodmark_wire::records::{BatchBuilder, Codec};
use floodmark_wire::text;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use kafka_protocol::records::RecordBatchDecoder;

use crate::harness::{WAIT_TIMEOUT, wait_until};

/// A plaintext connection to a broker on 127.0.0.1.
pub struct Socket(pub TcpStream);

impl Socket {
    pub fn connect(port: u16) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        Self(stream)
    }

    /// Connects and sends ApiVersions. Returns `None` if the broker closes the connection instead of responding.
    pub fn connect_if_served(port: u16) -> Option<Self> {
        let mut socket = Self::connect(port);
        socket.is_served().then_some(socket)
    }

    pub fn send_frame(&mut self, frame: &[u8]) {
        self.0.write_all(&[&(frame.len() as i32).to_be_bytes(), frame].concat()).unwrap();
    }

    pub fn read_frame(&mut self) -> Bytes {
        let mut size = [0; 4];
        self.0.read_exact(&mut size).unwrap();
        let mut frame = vec![0; i32::from_be_bytes(size) as usize];
        self.0.read_exact(&mut frame).unwrap();
        frame.into()
    }

    /// Sends ApiVersions, and returns whether the broker responds. If it does not, it has closed the connection.
    pub fn is_served(&mut self) -> bool {
        // A write fails only on a closed connection, which the next line detects.
        let _ = self.0.write_all(&[0, 0, 0, 10, 0, 18, 0, 0, 0, 0, 0, 1, 0xff, 0xff]);
        !self.is_closed() && !self.read_frame().is_empty()
    }

    /// Waits until the broker either closes the connection or sends something, and returns whether it closed it.
    pub fn is_closed(&self) -> bool {
        match self.0.peek(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => true,
            outcome => outcome.unwrap() == 0,
        }
    }

    /// Sends a request and returns its response. Requires the response to echo `correlation_id`, and to have no
    /// trailing bytes.
    pub fn call<R: Request>(&mut self, request: &R, version: i16, correlation_id: i32) -> R::Response {
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let header = header.with_correlation_id(correlation_id).with_client_id(Some(text("test")));
        let mut frame = BytesMut::new();
        header.encode(&mut frame, R::header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        self.send_frame(&frame);
        let mut response_frame = self.read_frame();
        assert_eq!(
            ResponseHeader::decode(&mut response_frame, R::Response::header_version(version)).unwrap().correlation_id,
            correlation_id
        );
        let response = R::Response::decode(&mut response_frame, version).unwrap();
        assert!(response_frame.is_empty());
        response
    }
}

/// The API key, version and correlation id of the main requests that [`run`] sends. The tshark test looks for each in
/// its capture.
pub const MAIN_REQUESTS: [(i16, i16, i32); 5] = [(3, 9, 1001), (0, 8, 7), (1, 11, i32::MAX), (12, 4, 0), (8, 8, 42)];

/// Sends Metadata v9, Produce v8, Fetch v11, Heartbeat v4 and OffsetCommit v8, plus the requests that it takes to join
/// a group, and requires each to succeed.
pub fn run(port: u16) {
    let [metadata, produce, fetch, heartbeat, commit] = MAIN_REQUESTS;
    let mut socket = Socket::connect(port);
    let topics = vec![MetadataRequestTopic::default().with_name(Some(text("session")))];
    let request = MetadataRequest::default().with_topics(Some(topics));
    assert_eq!(socket.call(&request, metadata.1, metadata.2).topics[0].error_code, 0);

    let batch = BatchBuilder::default().push(1, Some(b"key"), Some(b"value")).finish(Codec::None, None).to_bytes();
    let topic = TopicProduceData::default()
        .with_name(text("session"))
        .with_partition_data(vec![PartitionProduceData::default().with_records(Some(batch))]);
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic]);
    assert_eq!(socket.call(&request, produce.1, produce.2).responses[0].partition_responses[0].error_code, 0);

    let topic = FetchTopic::default()
        .with_topic(text("session"))
        .with_partitions(vec![FetchPartition::default().with_partition_max_bytes(1 << 20)]);
    let response = socket.call(&FetchRequest::default().with_topics(vec![topic]), fetch.1, fetch.2);
    let mut records = response.responses[0].partitions[0].records.clone().unwrap();
    assert_eq!(RecordBatchDecoder::decode(&mut records).unwrap().records[0].value, Some("value".into()));

    wait_until("there is a coordinator", || {
        socket.call(&FindCoordinatorRequest::default().with_key(text("g")), 2, 50).error_code == 0
    });
    let join = JoinGroupRequest::default()
        .with_group_id(text("g"))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000);
    let protocols =
        vec![JoinGroupRequestProtocol::default().with_name(text("range")).with_metadata(vec![0; 10].into())];
    // JoinGroup and SyncGroup use flexible versions, because Wireshark 4.0 misreads their older requests and responses.
    let join = join.with_protocol_type(text("consumer")).with_protocols(protocols);
    let member = socket.call(&join, 6, 51).member_id;
    assert_eq!(socket.call(&join.with_member_id(member.clone()), 6, 52).error_code, 0);
    let sync =
        SyncGroupRequest::default().with_group_id(text("g")).with_generation_id(1).with_member_id(member.clone());
    assert_eq!(socket.call(&sync, 4, 53).error_code, 0);

    let request =
        HeartbeatRequest::default().with_group_id(text("g")).with_generation_id(1).with_member_id(member.clone());
    assert_eq!(socket.call(&request, heartbeat.1, heartbeat.2).error_code, 0);

    let topic = OffsetCommitRequestTopic::default()
        .with_name(text("session"))
        .with_partitions(vec![OffsetCommitRequestPartition::default().with_committed_offset(1)]);
    let request = OffsetCommitRequest::default()
        .with_group_id(text("g"))
        .with_generation_id_or_member_epoch(1)
        .with_member_id(member);
    assert_eq!(
        socket.call(&request.with_topics(vec![topic]), commit.1, commit.2).topics[0].partitions[0].error_code,
        0
    );
}
