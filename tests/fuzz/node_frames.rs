//! What nodes send each other: a stream is cut into frames, and each is read as every kind of message.

use std::io::Cursor;
use std::time::Duration;

use floodmark_controller::protocol::{Beat, Introduction, News, QuorumReport, Reply, Request, Standing, View};
use floodmark_host::Address;
use floodmark_metadata::{Change, Record};
use floodmark_raft::Envelope;
use floodmark_replication::protocol::{Answer, Open, Statement, Statements};
use floodmark_wire::{FrameReader, PartitionId, TopicId, native};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MESSAGES: &[fn(&[u8]) -> bool] = &[
    reads_as::<Request>,
    reads_as::<Reply>,
    reads_as::<Envelope>,
    reads_as::<Standing>,
    reads_as::<News>,
    reads_as::<Introduction>,
    reads_as::<Beat>,
    reads_as::<View>,
    reads_as::<QuorumReport>,
    reads_as::<Record>,
    reads_as::<Open>,
    reads_as::<Statements>,
    reads_as::<(u64, Vec<Answer>)>,
    |key| Change::decode(key, None).is_ok(),
];

pub fn run(input: &[u8]) -> bool {
    let (mut frames, mut is_taken) = (FrameReader::new(Box::new(Cursor::new(input.to_vec())), 1 << 16), false);
    while let Ok(frame) = futures_executor::block_on(frames.next()) {
        is_taken |= MESSAGES.iter().filter(|reads| reads(&frame)).count() > 0;
    }
    is_taken
}

/// What is read means the same when it is passed on.
fn reads_as<T: Serialize + DeserializeOwned>(frame: &[u8]) -> bool {
    let Ok(passed_on) = native::decode::<T>(frame).map(|message| native::encode(&message)) else { return false };
    assert_eq!(native::encode(&native::decode::<T>(&passed_on).unwrap()), passed_on);
    true
}

pub fn samples() -> Vec<Vec<u8>> {
    let (address, partitions) =
        (Address::new("n1", 9093), vec![(PartitionId::new(TopicId(5), 1), Statement::Withdraw)]);
    let view = View { voters: vec![address.clone()], heartbeat_interval: Duration::from_millis(50), ..View::default() };
    let messages = [
        native::encode(&Request::Raft("message".into())),
        native::encode(&Reply::NotController(Some(address))),
        native::encode(&view),
        native::encode(&Statements { ping: 300, throttled_rate: Some(1 << 40), partitions }),
    ];
    messages.map(|message| [&(message.len() as u32).to_be_bytes()[..], &message].concat()).into()
}
