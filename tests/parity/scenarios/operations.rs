//! Loggers, features, voters, and unregistering a broker, which is why this runs last.

use floodmark_wire::text;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::settings::{APPEND, DELETE, SET, describe_configs, incremental_alter_configs};
use crate::client::ParityClient;

const LOGGERS: (i8, &str) = (8, "1");
const REQUEST_LOGGER: &str = "kafka.request.logger";

pub async fn run(talk: &mut ParityClient) {
    talk.connect_to(1).await;
    loggers(talk).await;
    features(talk).await;
    voters(talk).await;
    let unregister = |id| UnregisterBrokerRequest::default().with_broker_id(BrokerId(id));
    talk.record_latest("unknown broker", unregister(9)).await;
    talk.record_latest("unregister", unregister(3)).await;
}

async fn loggers(talk: &mut ParityClient) {
    talk.record_latest("unknown logger", incremental_alter_configs(LOGGERS, &[(SET, "absent", Some("INFO"))])).await;
    talk.record_latest("unknown level", incremental_alter_configs(LOGGERS, &[(SET, REQUEST_LOGGER, Some("LOUD"))]))
        .await;
    talk.record_latest(
        "level as a list",
        incremental_alter_configs(LOGGERS, &[(APPEND, REQUEST_LOGGER, Some("INFO"))]),
    )
    .await;
    talk.record_latest(
        "another broker's logger",
        incremental_alter_configs((8, "2"), &[(DELETE, REQUEST_LOGGER, None)]),
    )
    .await;
    talk.record_latest("another broker's loggers", describe_configs((8, "2"), &[])).await;
    talk.record_latest("nobody's loggers", describe_configs((8, ""), &[])).await;
}

async fn features(talk: &mut ParityClient) {
    let update = |name, level| {
        UpdateFeaturesRequest::default().with_feature_updates(vec![
            FeatureUpdateKey::default().with_feature(text(name)).with_max_version_level(level),
        ])
    };
    talk.record_all_versions("the same level", |_| update("group.version", 1)).await;
    talk.record_all_versions("too high a level", |_| update("group.version", 99)).await;
    talk.record_latest("a lower level", update("transaction.version", 1)).await;
    talk.record_latest("a negative level", update("group.version", -1)).await;
    talk.record_latest("an unknown feature", update("absent", 1)).await;
    talk.record_latest("no feature", UpdateFeaturesRequest::default()).await;
}

async fn voters(talk: &mut ParityClient) {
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
    talk.record_latest("a voter of another cluster", add.clone().with_cluster_id(Some(text("other")))).await;
    talk.record_latest("a negative voter", add.clone().with_voter_id(-1)).await;
    talk.record_latest("a voter again", add.with_voter_id(2)).await;
    talk.record_latest("no voter of another cluster", remove.clone().with_cluster_id(Some(text("other")))).await;
    talk.record_latest("no negative voter", remove.clone().with_voter_id(-1)).await;
    talk.record_latest("an unknown voter", remove.with_voter_id(9)).await;
}
