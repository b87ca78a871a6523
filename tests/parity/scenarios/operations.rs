//! Broker loggers, UpdateFeatures, adding and removing voters, and UnregisterBroker. This scenario runs last, because
//! it unregisters a broker.

use floodmark_wire::text;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::settings::{APPEND, DELETE, LOGGER_RESOURCE, SET, describe_configs, incremental_alter_configs};
use crate::client::ParityClient;

/// The config resource of broker 1's loggers.
const LOGGERS: (i8, &str) = (LOGGER_RESOURCE, "1");
const REQUEST_LOGGER: &str = "kafka.request.logger";

pub async fn run(client: &mut ParityClient) {
    client.connect_to(1).await;
    loggers(client).await;
    features(client).await;
    voters(client).await;
    let unregister = |id| UnregisterBrokerRequest::default().with_broker_id(BrokerId(id));
    client.record_latest("unknown broker", unregister(9)).await;
    client.record_latest("unregister", unregister(3)).await;
}

async fn loggers(client: &mut ParityClient) {
    client.record_latest("unknown logger", incremental_alter_configs(LOGGERS, &[(SET, "absent", Some("INFO"))])).await;
    let request = incremental_alter_configs(LOGGERS, &[(SET, REQUEST_LOGGER, Some("LOUD"))]);
    client.record_latest("unknown level", request).await;
    let request = incremental_alter_configs(LOGGERS, &[(APPEND, REQUEST_LOGGER, Some("INFO"))]);
    client.record_latest("level as a list", request).await;
    let request = incremental_alter_configs((LOGGER_RESOURCE, "2"), &[(DELETE, REQUEST_LOGGER, None)]);
    client.record_latest("another broker's logger", request).await;
    client.record_latest("another broker's loggers", describe_configs((LOGGER_RESOURCE, "2"), &[])).await;
    client.record_latest("nobody's loggers", describe_configs((LOGGER_RESOURCE, ""), &[])).await;
}

async fn features(client: &mut ParityClient) {
    let update = |name, level| {
        UpdateFeaturesRequest::default().with_feature_updates(vec![
            FeatureUpdateKey::default().with_feature(text(name)).with_max_version_level(level),
        ])
    };
    client.record_all_versions("the same level", |_| update("group.version", 1)).await;
    client.record_all_versions("too high a level", |_| update("group.version", 99)).await;
    client.record_latest("a lower level", update("transaction.version", 1)).await;
    client.record_latest("a negative level", update("group.version", -1)).await;
    client.record_latest("an unknown feature", update("absent", 1)).await;
    client.record_latest("no feature", UpdateFeaturesRequest::default()).await;
}

async fn voters(client: &mut ParityClient) {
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
    client.record_latest("a voter of another cluster", add.clone().with_cluster_id(Some(text("other")))).await;
    client.record_latest("a negative voter", add.clone().with_voter_id(-1)).await;
    client.record_all_versions("a voter again", |_| add.clone().with_voter_id(2)).await;
    client.record_latest("no voter of another cluster", remove.clone().with_cluster_id(Some(text("other")))).await;
    client.record_latest("no negative voter", remove.clone().with_voter_id(-1)).await;
    client.record_latest("an unknown voter", remove.with_voter_id(9)).await;
}
