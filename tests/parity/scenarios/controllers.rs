//! Kafka's protocol on the active controller's listener, as `--bootstrap-controller` uses it (KIP-919).

use floodmark_wire::text;
use kafka_protocol::messages::*;

use super::discovery::describe_quorum_of;
use super::reassignment::list_reassignments;
use super::settings::{BROKER_RESOURCE, DELETE, SET, TOPIC_RESOURCE, describe_configs, incremental_alter_configs};
use crate::client::ParityClient;
use crate::requests::*;

const CONTROLLER_ENDPOINTS: i8 = 2;
/// The APIs that only Kafka's nodes send to a controller.
const APIS_BETWEEN_NODES: [i16; 14] = [1, 52, 53, 54, 56, 58, 59, 62, 63, 67, 70, 73, 82, 87];

pub async fn run(client: &mut ParityClient) {
    client.connect_to(1).await;
    let quorum = client.call_unrecorded(2, &describe_quorum_of("__cluster_metadata")).await;
    let leader = quorum.topics[0].partitions[0].leader_id;
    let node = quorum.nodes.iter().find(|node| node.node_id == leader).unwrap();
    client.connect_to_port(node.listeners[0].port).await;

    let mut versions = client.call_unrecorded(0, &ApiVersionsRequest::default()).await;
    versions.api_keys.retain(|api| !APIS_BETWEEN_NODES.contains(&api.api_key));
    client.record_response::<ApiVersionsRequest>("versions", 0, &versions);
    let cluster = DescribeClusterRequest::default;
    client.record_versions("controllers", 1..=2, |_| cluster().with_endpoint_type(CONTROLLER_ENDPOINTS)).await;
    client.record_all_versions("brokers", |_| cluster()).await;
    client.record_latest("odd endpoints", cluster().with_endpoint_type(9)).await;
    client.record_latest("reassignments", list_reassignments(None)).await;
    topics(client).await;
    let unregister = |id| UnregisterControllerRequest::default().with_controller_id(id);
    client.record_latest("an unknown controller", unregister(9)).await;
    client.record_latest("the active controller", unregister(leader.0)).await;
    client.record_latest("another voter", unregister(leader.0 % 3 + 1)).await;
    client.connect_to(1).await;
    client.record_latest("an unknown controller, through a broker", unregister(9)).await;
}

async fn topics(client: &mut ParityClient) {
    const NAME: &str = "controlled";
    let request = create_topics(vec![new_topic(NAME, &[&[1, 2]], &[])]).with_timeout_ms(30_000);
    client.record_at("create", 4, request).await;
    let topic = (TOPIC_RESOURCE, NAME);
    client.record_latest("edit", incremental_alter_configs(topic, &[(SET, "segment.ms", Some("70000"))])).await;
    let cluster = (BROKER_RESOURCE, "");
    let key = "log.roll.ms";
    client.record_latest("set a default", incremental_alter_configs(cluster, &[(SET, key, Some("80000"))])).await;
    client.retry_until(4, &describe_configs(cluster, &[key]), |response| !response.results[0].configs.is_empty()).await;
    client.record_latest("the default", describe_configs(cluster, &[key])).await;
    client.record_latest("delete the default", incremental_alter_configs(cluster, &[(DELETE, key, None)])).await;
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![text(NAME)]).with_timeout_ms(30_000);
    client.record_at("delete", 5, delete).await;
}
