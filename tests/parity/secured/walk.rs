//! Every API in the dispatch table, for a caller who has not logged in and for one who may do nothing.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io::{Read, Write};
use std::net::TcpStream;

use floodmark_wire::encode_request;
use floodmark_wire::guard::{self, Guarded, Visitor};
use kafka_protocol::messages::*;
use regex_lite::Regex;

use super::probes::Target;
use super::{acls, quotas, users};
use crate::harness::{Cluster, PATIENCE};
use crate::requests::*;
use crate::scenarios::settings;
use crate::served_versions;
use crate::talk::Talk;
use crate::transactor::Transactor;

const OF_LOGINS: [ApiKey; 3] = [ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate];
/// As in Kafka, these answer any user, with the brokers' addresses or a list of what that user may see.
const NEVER_REFUSED: [ApiKey; 3] = [ApiKey::DescribeCluster, ApiKey::ListGroups, ApiKey::ListTransactions];

fn keys(apis: impl IntoIterator<Item = ApiKey>) -> BTreeSet<i16> {
    apis.into_iter().map(|api| api as i16).collect()
}

struct Stranger {
    port: u16,
    asked: BTreeSet<(i16, i16)>,
    answered: BTreeSet<i16>,
}

impl Visitor for Stranger {
    fn visit<R: Guarded<Response: Default + Debug> + Default + Debug>(&mut self) {
        for version in R::VERSIONS.min..=R::VERSIONS.max {
            let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.write_all(&encode_request(&R::default(), version, 1, "c").unwrap().to_bytes().unwrap()).unwrap();
            self.asked.insert((R::KEY, version));
            self.answered.extend((socket.read(&mut [0]).unwrap() > 0).then_some(R::KEY));
        }
    }
}

#[test]
fn before_a_login_every_other_request_closes_the_connection_unanswered() {
    let cluster = Cluster::start(1, &super::settings()[crate::SETTINGS.len()..]);
    let mut stranger = Stranger { port: cluster.port, asked: BTreeSet::new(), answered: BTreeSet::new() };
    guard::visit_all(&mut stranger);
    assert_eq!(stranger.asked, served_versions());
    assert_eq!(stranger.answered, keys([ApiKey::ApiVersions, ApiKey::SaslHandshake]));
}

#[tokio::test]
async fn a_user_with_no_permission_changes_nothing_and_cannot_tell_what_exists() {
    let cluster = Cluster::start(3, &super::settings());
    let mut talk = Talk::new(cluster.port).await;
    talk.log_in(Some("admin")).await;
    let real = Target::set_up(&mut talk).await;
    let before = survey(&mut talk, real).await;
    // A topic's id cannot be guessed, so it is no secret that one exists. Its name is.
    let unreal = Target {
        topic: Topic { name: "absent", ..real.topic },
        producer: Transactor { id: "absent", ..real.producer },
        ..real
    };

    let mut replies = Vec::new();
    for target in [real, unreal] {
        let mut intruder = Talk::new(cluster.port).await;
        intruder.log_in(Some("nobody")).await;
        target.probe_all(&mut intruder, "nobody").await;
        let unasked = &served_versions() - &intruder.covered();
        assert_eq!(BTreeSet::from_iter(unasked.iter().map(|(key, _)| *key)), keys(OF_LOGINS), "each needs a probe");
        replies.push(intruder.verbatim);
    }
    let (refusal, mut refused) = (Regex::new(r"error_code: (29|30|31|53)\b").unwrap(), BTreeSet::new());
    for ((api, real), (_, unreal)) in replies[0].iter().zip(&replies[1]) {
        assert_eq!(real.replace("hidden", "absent"), *unreal, "{api:?} tells them apart, or names what is hidden");
        refused.extend(refusal.is_match(real).then_some(*api));
    }
    // Before version 3, DescribeLogDirs has no place for an error, and its list is empty.
    refused.extend([1, 2].map(|version| (ApiKey::DescribeLogDirs as i16, version)));
    let mut served = BTreeSet::from_iter((&served_versions() - &refused).iter().map(|(key, _)| *key));
    served.retain(|key| !keys(OF_LOGINS).contains(key));
    assert_eq!(served, keys(NEVER_REFUSED));
    assert_eq!(survey(&mut talk, real).await, before);
}

/// All that the probes would change.
async fn survey(talk: &mut Talk, target @ Target { topic, .. }: Target) -> Vec<String> {
    acls::until_count(talk, 1).await;
    talk.turn_to(target.transaction_coordinator).await;
    talk.once("transaction", target.producer.describe()).await;
    talk.turn_to(target.group_coordinator).await;
    talk.once("groups", ListGroupsRequest::default()).await;
    talk.once("offsets", fetch_offsets(topic.name, None, 9)).await;
    talk.turn_to(1).await;
    talk.once("topics", metadata(&[]).with_topics(None)).await;
    talk.once("start", topic.list_offset(EARLIEST)).await;
    talk.once("end", topic.list_offset(LATEST)).await;
    for resource in [(2, topic.name), (32, topic.name), (4, "1"), (8, "1")] {
        talk.once(&format!("{resource:?}"), settings::describe(resource, &[])).await;
    }
    talk.once("ACLs", acls::find_all()).await;
    talk.once("users", users::describe(&[])).await;
    talk.once("quotas", quotas::find(&[])).await;
    talk.take_replies();
    talk.verbatim.drain(..).map(|(_, reply)| reply).collect()
}
