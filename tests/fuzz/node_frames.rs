//! Fuzzes the protocol between nodes. The input is split into frames, and each frame is decoded as every kind of
//! message.

use std::io::Cursor;
use std::time::Duration;

use floodmark_controller::protocol::{
    ControlRequest, ControlResponse, HeartbeatHello, MetadataDelta, NodeHeartbeat, ProbeResponse, QuorumReport,
    VoterView,
};
use floodmark_host::Address;
use floodmark_metadata::{MetadataChange, MetadataRecord};
use floodmark_raft::RaftEnvelope;
use floodmark_replication::protocol::{OpenFetchSession, PartitionRequest, PartitionResponse, ReplicaFetchRequest};
use floodmark_wire::{FrameReader, PartitionId, TopicId, native};
use serde::Serialize;
use serde::de::DeserializeOwned;

const DECODERS: &[fn(&[u8]) -> bool] = &[
    decodes_as::<ControlRequest>,
    decodes_as::<ControlResponse>,
    decodes_as::<RaftEnvelope>,
    decodes_as::<ProbeResponse>,
    decodes_as::<MetadataDelta>,
    decodes_as::<HeartbeatHello>,
    decodes_as::<NodeHeartbeat>,
    decodes_as::<VoterView>,
    decodes_as::<QuorumReport>,
    decodes_as::<MetadataRecord>,
    decodes_as::<OpenFetchSession>,
    decodes_as::<ReplicaFetchRequest>,
    decodes_as::<(u64, Vec<PartitionResponse>)>,
    |key| MetadataChange::decode(key, None).is_ok(),
];

pub fn run(input: &[u8]) -> bool {
    let mut frames = FrameReader::new(Box::new(Cursor::new(input.to_vec())), 1 << 16);
    let mut is_accepted = false;
    while let Ok(frame) = futures_executor::block_on(frames.next()) {
        // Count rather than stop at the first success, so that every decoder sees the frame.
        is_accepted |= DECODERS.iter().filter(|decodes| decodes(&frame)).count() > 0;
    }
    is_accepted
}

/// Returns whether `frame` decodes as a `T`. If it does, requires the message to survive being encoded and decoded
/// again.
fn decodes_as<T: Serialize + DeserializeOwned>(frame: &[u8]) -> bool {
    let Ok(reencoded) = native::decode::<T>(frame).map(|message| native::encode(&message)) else { return false };
    assert_eq!(native::encode(&native::decode::<T>(&reencoded).unwrap()), reencoded);
    true
}

pub fn samples() -> Vec<Vec<u8>> {
    let address = Address::new("n1", 9093);
    let partitions = vec![(PartitionId::new(TopicId(5), 1), PartitionRequest::Withdraw)];
    let view = VoterView {
        voters: vec![address.clone()],
        heartbeat_interval: Duration::from_millis(50),
        ..VoterView::default()
    };
    let messages = [
        native::encode(&ControlRequest::Raft("message".into())),
        native::encode(&ControlResponse::NotController(Some(address))),
        native::encode(&view),
        native::encode(&ReplicaFetchRequest { ping: 300, throttled_rate: Some(1 << 40), partitions }),
    ];
    messages.map(|message| [&(message.len() as u32).to_be_bytes()[..], &message].concat()).into()
}
