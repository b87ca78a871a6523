//! Every API in the dispatch table, for a caller who has not logged in and for one who may do nothing.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io::{Read, Write};
use std::net::TcpStream;

use floodmark_wire::encode_request;
use floodmark_wire::guard::{self, Guarded, Visitor};
use kafka_protocol::messages::*;
use regex_lite::Regex;

use super::probes::ProbeTarget;
use super::{acls, quotas, users};
use crate::client::ParityClient;
use crate::harness::{Cluster, PATIENCE};
use crate::requests::*;
use crate::scenarios::settings;
use crate::served_versions;
use crate::transactional_producer::TransactionalProducer;

const LOGIN_APIS: [ApiKey; 3] = [ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate];
/// As in Kafka, these answer any user, with the brokers' addresses or a list of what that user may see.
const NEVER_REFUSED: [ApiKey; 3] = [ApiKey::DescribeCluster, ApiKey::ListGroups, ApiKey::ListTransactions];

fn api_keys(apis: impl IntoIterator<Item = ApiKey>) -> BTreeSet<i16> {
    apis.into_iter().map(|api| api as i16).collect()
}

struct UnauthenticatedClient {
    port: u16,
    sent_versions: BTreeSet<(i16, i16)>,
    answered_apis: BTreeSet<i16>,
}

impl Visitor for UnauthenticatedClient {
    fn visit<R: Guarded<Response: Default + Debug> + Default + Debug>(&mut self) {
        for version in R::VERSIONS.min..=R::VERSIONS.max {
            let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.write_all(&encode_request(&R::default(), version, 1, "c").unwrap().to_bytes().unwrap()).unwrap();
            self.sent_versions.insert((R::KEY, version));
            self.answered_apis.extend((socket.read(&mut [0]).unwrap() > 0).then_some(R::KEY));
        }
    }
}

#[test]
fn before_a_login_every_other_request_closes_the_connection_unanswered() {
    let cluster = Cluster::start(1, &super::settings()[crate::SETTINGS.len()..]);
    let mut stranger =
        UnauthenticatedClient { port: cluster.port, sent_versions: BTreeSet::new(), answered_apis: BTreeSet::new() };
    guard::visit_all(&mut stranger);
    assert_eq!(stranger.sent_versions, served_versions());
    assert_eq!(stranger.answered_apis, api_keys([ApiKey::ApiVersions, ApiKey::SaslHandshake]));
}

#[tokio::test]
async fn a_user_with_no_permission_changes_nothing_and_cannot_tell_what_exists() {
    let cluster = Cluster::start(3, &super::settings());
    let mut talk = ParityClient::new(cluster.port).await;
    talk.log_in(Some("admin")).await;
    let real = ProbeTarget::set_up(&mut talk).await;
    let before = describe_cluster_state(&mut talk, real).await;
    // A topic's id cannot be guessed, so it is no secret that one exists. Its name is.
    let unreal = ProbeTarget {
        topic: TestTopic { name: "absent", ..real.topic },
        producer: TransactionalProducer { transactional_id: "absent", ..real.producer },
        ..real
    };

    let mut replies = Vec::new();
    for target in [real, unreal] {
        let mut intruder = ParityClient::new(cluster.port).await;
        intruder.log_in(Some("nobody")).await;
        target.probe_all(&mut intruder, "nobody").await;
        let unasked = &served_versions() - &intruder.covered_versions();
        assert_eq!(
            BTreeSet::from_iter(unasked.iter().map(|(key, _)| *key)),
            api_keys(LOGIN_APIS),
            "each needs a probe"
        );
        replies.push(intruder.unmasked_responses);
    }
    let (refusal, mut refused) = (Regex::new(r"error_code: (29|30|31|53)\b").unwrap(), BTreeSet::new());
    for ((api, real), (_, unreal)) in replies[0].iter().zip(&replies[1]) {
        assert_eq!(real.replace("hidden", "absent"), *unreal, "{api:?} tells them apart, or names what is hidden");
        refused.extend(refusal.is_match(real).then_some(*api));
    }
    // Before version 3, DescribeLogDirs has no place for an error, and its list is empty.
    refused.extend([1, 2].map(|version| (ApiKey::DescribeLogDirs as i16, version)));
    let mut served = BTreeSet::from_iter((&served_versions() - &refused).iter().map(|(key, _)| *key));
    served.retain(|key| !api_keys(LOGIN_APIS).contains(key));
    assert_eq!(served, api_keys(NEVER_REFUSED));
    assert_eq!(describe_cluster_state(&mut talk, real).await, before);
}

/// All that the probes would change.
async fn describe_cluster_state(
    talk: &mut ParityClient,
    target @ ProbeTarget { topic, .. }: ProbeTarget,
) -> Vec<String> {
    acls::wait_for_acl_count(talk, 1).await;
    talk.connect_to(target.transaction_coordinator).await;
    talk.record_latest("transaction", target.producer.describe()).await;
    talk.connect_to(target.group_coordinator).await;
    talk.record_latest("groups", ListGroupsRequest::default()).await;
    talk.record_latest("offsets", fetch_offsets(topic.name, None, 9)).await;
    talk.connect_to(1).await;
    talk.record_latest("topics", metadata(&[]).with_topics(None)).await;
    talk.record_latest("start", topic.list_offset(EARLIEST)).await;
    talk.record_latest("end", topic.list_offset(LATEST)).await;
    for resource in [(2, topic.name), (32, topic.name), (4, "1"), (8, "1")] {
        talk.record_latest(&format!("{resource:?}"), settings::describe_configs(resource, &[])).await;
    }
    talk.record_latest("ACLs", acls::describe_all_acls()).await;
    talk.record_latest("users", users::describe_credentials(&[])).await;
    talk.record_latest("quotas", quotas::describe_quotas(&[])).await;
    talk.take_recorded();
    talk.unmasked_responses.drain(..).map(|(_, reply)| reply).collect()
}
