//! Loggers, features, voters, and unregistering a broker, which is why this runs last.

use floodmark_wire::text;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::settings::{APPEND, DELETE, SET, describe, edit};
use crate::talk::Talk;

const LOGGERS: (i8, &str) = (8, "1");
const REQUESTS: &str = "kafka.request.logger";

pub async fn run(talk: &mut Talk) {
    talk.turn_to(1).await;
    loggers(talk).await;
    features(talk).await;
    voters(talk).await;
    let unregister = |id| UnregisterBrokerRequest::default().with_broker_id(BrokerId(id));
    talk.once("unknown broker", unregister(9)).await;
    talk.once("unregister", unregister(3)).await;
}

async fn loggers(talk: &mut Talk) {
    talk.once("unknown logger", edit(LOGGERS, &[(SET, "absent", Some("INFO"))])).await;
    talk.once("unknown level", edit(LOGGERS, &[(SET, REQUESTS, Some("LOUD"))])).await;
    talk.once("level as a list", edit(LOGGERS, &[(APPEND, REQUESTS, Some("INFO"))])).await;
    talk.once("another broker's logger", edit((8, "2"), &[(DELETE, REQUESTS, None)])).await;
    talk.once("another broker's loggers", describe((8, "2"), &[])).await;
    talk.once("nobody's loggers", describe((8, ""), &[])).await;
}

async fn features(talk: &mut Talk) {
    let update = |name, level| {
        UpdateFeaturesRequest::default().with_feature_updates(vec![
            FeatureUpdateKey::default().with_feature(text(name)).with_max_version_level(level),
        ])
    };
    talk.each("the same level", |_| update("group.version", 1)).await;
    talk.each("too high a level", |_| update("group.version", 99)).await;
    talk.once("a lower level", update("transaction.version", 1)).await;
    talk.once("a negative level", update("group.version", -1)).await;
    talk.once("an unknown feature", update("absent", 1)).await;
    talk.once("no feature", UpdateFeaturesRequest::default()).await;
}

async fn voters(talk: &mut Talk) {
    let listener = add_raft_voter_request::Listener::default()
        .with_name(text("CONTROLLER"))
        .with_host(text("127.0.0.1"))
        .with_port(1);
    let add = AddRaftVoterRequest::default()
        .with_cluster_id(None)
        .with_voter_directory_id(Uuid::from_u128(7))
        .with_listeners(vec![listener])
        .with_timeout_ms(5000);
    let remove = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_directory_id(Uuid::from_u128(7));
    talk.once("a voter of another cluster", add.clone().with_cluster_id(Some(text("other")))).await;
    talk.once("a negative voter", add.clone().with_voter_id(-1)).await;
    talk.once("a voter again", add.with_voter_id(2)).await;
    talk.once("no voter of another cluster", remove.clone().with_cluster_id(Some(text("other")))).await;
    talk.once("no negative voter", remove.clone().with_voter_id(-1)).await;
    talk.once("an unknown voter", remove.with_voter_id(9)).await;
}
