//! Tests that a client cannot get the privileges of a node.

use floodmark_config::{ClientSecurity, Properties};
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use floodmark_wire::{ErrorCode, FormatLevel, FrameWriter, native, text};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, SaslAuthenticateRequest, SaslHandshakeRequest};

use super::assert_contains;
use crate::secured::SecuredCluster;
use crate::session::Socket;

const PEER_PROTOCOL_VERSION: u16 = 7;
const CONTROL_CHANNEL: u8 = 0;
const REPLICATION_CHANNEL: u8 = 1;
const TRANSACTION_CHANNEL: u8 = 2;
const SHARE_CHANNEL: u8 = 5;

/// Attempts the handshake between nodes on each channel, as a client with these properties. Returns whether each
/// handshake was accepted.
async fn is_accepted_on_each_channel(secured: &SecuredCluster, properties: &str) -> Vec<bool> {
    let file = std::fs::read_to_string(secured.cluster.data_directory(1).with_extension("properties")).unwrap();
    let controller = file.lines().find_map(|line| line.strip_prefix("controller.quorum.voters=1@")).unwrap();
    let controller = controller.parse().unwrap();
    let broker = Address::new("127.0.0.1", secured.cluster.port);
    let properties = Properties::parse(properties.as_bytes(), "client").unwrap();
    let connector = SecureConnector::open(&ClientSecurity::from_client_properties(&properties).unwrap().0).unwrap();
    let mut accepted = Vec::new();
    for (channel, address) in [
        (CONTROL_CHANNEL, &controller),
        (REPLICATION_CHANNEL, &broker),
        (TRANSACTION_CHANNEL, &broker),
        (SHARE_CHANNEL, &broker),
    ] {
        let mut connection = connector.connect(&os::current(), address).await.unwrap();
        let mut hello = FrameWriter::default();
        hello.fields.extend(native::encode(&(
            *b"\xff\xffFM",
            [FormatLevel::NEWEST; 2],
            None::<u8>,
            channel,
            PEER_PROTOCOL_VERSION,
        )));
        connection.writer.send(hello.finish()).await.unwrap();
        accepted.push(connection.frames.next().await.is_ok_and(|response| response.starts_with(&[0])));
    }
    accepted
}

#[tokio::test]
async fn a_client_needs_cluster_action_to_connect_as_a_voter_a_follower_or_a_coordinator() {
    for protocol in ["SASL_PLAINTEXT", "SSL"] {
        let secured = SecuredCluster::start(1, protocol, &["allow.everyone.if.no.acl.found=true"]);
        let alice = secured.client_properties("alice", "SCRAM-SHA-256");
        assert_eq!(
            is_accepted_on_each_channel(&secured, &secured.client_properties("admin", "PLAIN")).await,
            [true; 4]
        );
        assert_eq!(is_accepted_on_each_channel(&secured, "").await, [false; 4]);
        assert_eq!(is_accepted_on_each_channel(&secured, &alice).await, [false; 4]);
        assert_contains(&secured.cluster.log(1), "is refused as a node");
        secured.cluster.run("acls allow User:alice cluster-action --cluster");
        assert_eq!(is_accepted_on_each_channel(&secured, &alice).await, [true; 4]);
    }
}

#[test]
fn a_fetch_with_a_replica_id_is_still_subject_to_acls() {
    let secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &["allow.everyone.if.no.acl.found=true"]);
    secured.cluster.run("produce t secret");
    secured.cluster.run("acls allow User:bob read --topic t");
    let mut socket = Socket::connect(secured.cluster.port);
    socket.call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1, 1);
    socket.call(&SaslAuthenticateRequest::default().with_auth_bytes("\0alice\0alice-password".into()), 1, 2);
    let topic = FetchTopic::default().with_topic(text("t")).with_partitions(vec![FetchPartition::default()]);
    let response = socket.call(&FetchRequest::default().with_replica_id(2.into()).with_topics(vec![topic]), 11, 3);
    assert_eq!(response.responses[0].partitions[0].error_code, ErrorCode::TopicAuthorizationFailed.code());
}

#[test]
fn a_forwarded_request_is_authorized_and_logged_as_the_original_principal() {
    let secured = SecuredCluster::start(3, "SASL_SSL", &[]);
    secured.cluster.run("acls allow User:alice create --topic hers- --prefixed");
    let alice = secured.cluster.write_file("alice.properties", &secured.client_properties("alice", "SCRAM-SHA-512"));
    let mut cluster = secured.cluster;
    cluster.command_config = Some(alice);
    for (id, server) in (1..).zip(cluster.bootstrap().split(',')) {
        cluster.command_at(server, &format!("topics create hers-{id}"), "").output();
        let refusal = cluster.command_at(server, "topics create theirs", "").error_line();
        assert_contains(&refusal, "User:alice at 127.0.0.1 lacks the permission create");
        assert_contains(&cluster.log(id), "User:alice at 127.0.0.1 lacks the permission create");
    }
}
