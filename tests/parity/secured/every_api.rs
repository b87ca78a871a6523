//! Tests every API in the broker's dispatch table, both before a login and as a user without permissions. These tests
//! run against Floodmark alone, and fail if a new API has no probe.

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
use crate::harness::{Cluster, WAIT_TIMEOUT};
use crate::requests::*;
use crate::scenarios::settings::{self, BROKER_RESOURCE, GROUP_RESOURCE, LOGGER_RESOURCE, TOPIC_RESOURCE};
use crate::served_versions;
use crate::transactional_producer::TransactionalProducer;

/// The APIs that need no permission, since they concern only the caller: its login, its own tokens and its metrics.
const OWN_APIS: [ApiKey; 9] = [
    ApiKey::ApiVersions,
    ApiKey::SaslHandshake,
    ApiKey::SaslAuthenticate,
    ApiKey::CreateDelegationToken,
    ApiKey::RenewDelegationToken,
    ApiKey::ExpireDelegationToken,
    ApiKey::DescribeDelegationToken,
    ApiKey::GetTelemetrySubscriptions,
    ApiKey::PushTelemetry,
];
/// As in Kafka, these APIs respond to any user, with the brokers' addresses or with a list of only what that user may
/// see.
const NEVER_REFUSED: [ApiKey; 3] = [ApiKey::DescribeCluster, ApiKey::ListGroups, ApiKey::ListTransactions];

fn api_keys(apis: impl IntoIterator<Item = ApiKey>) -> BTreeSet<i16> {
    apis.into_iter().map(|api| api as i16).collect()
}

/// Sends a default request of every API and version, each on a new connection, and notes which APIs respond.
struct UnauthenticatedClient {
    port: u16,
    sent_versions: BTreeSet<(i16, i16)>,
    answered_apis: BTreeSet<i16>,
}

impl Visitor for UnauthenticatedClient {
    fn visit<R: Guarded<Response: Default + Debug> + Default + Debug>(&mut self) {
        for version in R::VERSIONS.min..=R::VERSIONS.max {
            let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
            socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
            socket.write_all(&encode_request(&R::default(), version, 1, "c").unwrap().to_bytes().unwrap()).unwrap();
            self.sent_versions.insert((R::KEY, version));
            let got_response = socket.read(&mut [0]).unwrap() > 0;
            if got_response {
                self.answered_apis.insert(R::KEY);
            }
        }
    }
}

#[test]
fn before_a_login_every_other_request_closes_the_connection_unanswered() {
    let cluster = Cluster::start(1, &super::settings()[crate::SETTINGS.len()..]);
    let mut unauthenticated =
        UnauthenticatedClient { port: cluster.port, sent_versions: BTreeSet::new(), answered_apis: BTreeSet::new() };
    guard::visit_all(&mut unauthenticated);
    assert!(unauthenticated.sent_versions.is_superset(&served_versions()));
    assert_eq!(unauthenticated.answered_apis, api_keys([ApiKey::ApiVersions, ApiKey::SaslHandshake]));
}

#[tokio::test]
async fn a_user_with_no_permission_changes_nothing_and_cannot_tell_what_exists() {
    let cluster = Cluster::start(3, &super::settings());
    let mut client = ParityClient::new(cluster.port).await;
    client.log_in(Some("admin")).await;
    let existing = ProbeTarget::set_up(&mut client).await;
    let before = describe_cluster_state(&mut client, existing).await;
    // Keep the real topic id. An id cannot be guessed, so its existence is no secret, whereas a name's is.
    let absent = ProbeTarget {
        topic: TestTopic { name: "absent", ..existing.topic },
        producer: TransactionalProducer { transactional_id: "absent", ..existing.producer },
        ..existing
    };

    let mut responses = Vec::new();
    for target in [existing, absent] {
        let mut unprivileged = ParityClient::new(cluster.port).await;
        unprivileged.log_in(Some("nobody")).await;
        target.probe_all(&mut unprivileged, "nobody").await;
        let unprobed = &served_versions() - &unprivileged.covered_versions();
        assert_eq!(
            BTreeSet::from_iter(unprobed.iter().map(|(key, _)| *key)),
            api_keys(OWN_APIS),
            "every API needs a probe"
        );
        responses.push(unprivileged.unmasked_responses);
    }
    // These are the codes for a failed topic, group, cluster and transactional id authorization.
    let authorization_error = Regex::new(r"error_code: (29|30|31|53)\b").unwrap();
    let mut refused = BTreeSet::new();
    for ((api, existing), (_, absent)) in responses[0].iter().zip(&responses[1]) {
        assert_eq!(
            existing.replace("hidden", "absent"),
            *absent,
            "{api:?} reveals whether a resource exists, or its name"
        );
        if authorization_error.is_match(existing) {
            refused.insert(*api);
        }
    }
    // Before version 3, DescribeLogDirs has no top-level error code, and refuses with an empty list.
    refused.extend([1, 2].map(|version| (ApiKey::DescribeLogDirs as i16, version)));
    let mut served = BTreeSet::from_iter((&served_versions() - &refused).iter().map(|(key, _)| *key));
    served.retain(|key| !api_keys(OWN_APIS).contains(key));
    assert_eq!(served, api_keys(NEVER_REFUSED));
    assert_eq!(describe_cluster_state(&mut client, existing).await, before);
}

/// Describes everything that the probes would change if they were allowed.
async fn describe_cluster_state(
    client: &mut ParityClient,
    target @ ProbeTarget { topic, .. }: ProbeTarget,
) -> Vec<String> {
    acls::wait_for_acl_count(client, 1).await;
    client.connect_to(target.transaction_coordinator).await;
    client.record_latest("transaction", target.producer.describe()).await;
    client.connect_to(target.group_coordinator).await;
    client.record_latest("groups", ListGroupsRequest::default()).await;
    client.record_latest("offsets", fetch_offsets(topic.name, None, 9)).await;
    client.connect_to(1).await;
    client.record_latest("topics", metadata(&[]).with_topics(None)).await;
    client.record_latest("start", topic.list_offset(EARLIEST)).await;
    client.record_latest("end", topic.list_offset(LATEST)).await;
    for resource in
        [(TOPIC_RESOURCE, topic.name), (GROUP_RESOURCE, topic.name), (BROKER_RESOURCE, "1"), (LOGGER_RESOURCE, "1")]
    {
        client.record_latest(&format!("{resource:?}"), settings::describe_configs(resource, &[])).await;
    }
    client.record_latest("ACLs", acls::describe_all_acls()).await;
    client.record_latest("users", users::describe_credentials(&[])).await;
    client.record_latest("quotas", quotas::describe_quotas(&[])).await;
    // Discard the masked copies, so that the next call can use the same step labels.
    client.take_recorded();
    client.unmasked_responses.drain(..).map(|(_, response)| response).collect()
}
