//! Who is taken for a node.

use floodmark_config::{ClientSecurity, Properties};
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use floodmark_wire::{ErrorCode, FormatLevel, FrameWriter, native, text};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, SaslAuthenticateRequest, SaslHandshakeRequest};

use super::assert_contains;
use crate::secured::Secured;
use crate::session::Socket;

const PEER_PROTOCOL_VERSION: u16 = 2;
const CONTROL_CHANNEL: u8 = 0;
const REPLICATION_CHANNEL: u8 = 1;
const TRANSACTION_CHANNEL: u8 = 2;

/// For each kind of connection between nodes, whether a client with these properties is welcomed as one.
async fn is_accepted_on_each_channel(secured: &Secured, properties: &str) -> Vec<bool> {
    let file = std::fs::read_to_string(secured.cluster.data(1).with_extension("properties")).unwrap();
    let controller = file.lines().find_map(|line| line.strip_prefix("controller.quorum.voters=1@")).unwrap();
    let (controller, broker) = (controller.parse().unwrap(), Address::new("127.0.0.1", secured.cluster.port));
    let properties = Properties::parse(properties.as_bytes(), "client").unwrap();
    let (dialer, mut welcomes) =
        (SecureConnector::open(&ClientSecurity::from_client_properties(&properties).unwrap().0).unwrap(), Vec::new());
    for (lane, address) in
        [(CONTROL_CHANNEL, &controller), (REPLICATION_CHANNEL, &broker), (TRANSACTION_CHANNEL, &broker)]
    {
        let (mut dialled, mut hello) = (dialer.connect(&os::current(), address).await.unwrap(), FrameWriter::default());
        hello.fields.extend(native::encode(&(
            *b"\xff\xffFM",
            [FormatLevel::NEWEST; 2],
            None::<u8>,
            lane,
            PEER_PROTOCOL_VERSION,
        )));
        dialled.writer.send(hello.finish()).await.unwrap();
        welcomes.push(dialled.frames.next().await.is_ok_and(|welcome| welcome.starts_with(&[0])));
    }
    welcomes
}

#[tokio::test]
async fn a_client_needs_cluster_action_to_connect_as_a_voter_a_follower_or_a_coordinator() {
    for protocol in ["SASL_PLAINTEXT", "SSL"] {
        let secured = Secured::start(1, protocol, &["allow.everyone.if.no.acl.found=true"]);
        let alice = secured.client("alice", "SCRAM-SHA-256");
        assert_eq!(is_accepted_on_each_channel(&secured, &secured.client("admin", "PLAIN")).await, [true; 3]);
        assert_eq!(is_accepted_on_each_channel(&secured, "").await, [false; 3]);
        assert_eq!(is_accepted_on_each_channel(&secured, &alice).await, [false; 3]);
        assert_contains(&secured.cluster.log(1), "is refused as a node");
        secured.cluster.run("acls allow User:alice cluster-action --cluster");
        assert_eq!(is_accepted_on_each_channel(&secured, &alice).await, [true; 3]);
    }
}

#[test]
fn a_fetch_with_a_replica_id_is_still_subject_to_acls() {
    let secured = Secured::start(1, "SASL_PLAINTEXT", &["allow.everyone.if.no.acl.found=true"]);
    secured.cluster.run("produce t secret");
    secured.cluster.run("acls allow User:bob read --topic t");
    let mut socket = Socket::connect(secured.cluster.port);
    socket.call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1, 1);
    socket.call(&SaslAuthenticateRequest::default().with_auth_bytes("\0alice\0alice-password".into()), 1, 2);
    let topic = FetchTopic::default().with_topic(text("t")).with_partitions(vec![FetchPartition::default()]);
    let reply = socket.call(&FetchRequest::default().with_replica_id(2.into()).with_topics(vec![topic]), 11, 3);
    assert_eq!(reply.responses[0].partitions[0].error_code, ErrorCode::TopicAuthorizationFailed.code());
}

#[test]
fn a_forwarded_request_is_authorized_and_logged_as_the_original_principal() {
    let secured = Secured::start(3, "SASL_SSL", &[]);
    secured.cluster.run("acls allow User:alice create --topic hers- --prefixed");
    let alice = secured.cluster.file("alice.properties", &secured.client("alice", "SCRAM-SHA-512"));
    let mut cluster = secured.cluster;
    cluster.command_config = Some(alice);
    for (id, server) in (1..).zip(cluster.bootstrap().split(',')) {
        cluster.command_at(server, &format!("topics create hers-{id}"), "").output();
        let refusal = cluster.command_at(server, "topics create theirs", "").error_line();
        assert_contains(&refusal, "User:alice at 127.0.0.1 lacks the permission create");
        assert_contains(&cluster.log(id), "User:alice at 127.0.0.1 lacks the permission create");
    }
}
