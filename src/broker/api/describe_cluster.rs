//! DescribeCluster. v1 says whether broker or controller endpoints are wanted, and v2 can include fenced brokers.
//!
//! With a tagged field, Floodmark's command line asks an operator query instead.

use floodmark_metadata::BrokerState;
use floodmark_security::Resource;
use floodmark_wire::{ErrorCode, OPERATOR_QUERY_TAG};
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::common::endpoints::BrokerEndpoint;
use super::{Handler, RequestContext};

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

impl Handler for DescribeClusterRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeClusterResponse {
        if let Some(query) = self.unknown_tagged_fields.get(&OPERATOR_QUERY_TAG) {
            let view = context.broker.inspector.authorized_view(context.client.caller.clone());
            let answer = Box::pin(view.answer(query)).await;
            return DescribeClusterResponse::default().with_unknown_tagged_field(OPERATOR_QUERY_TAG, answer.into());
        }
        if self.endpoint_type != BROKER_ENDPOINTS {
            let is_known = self.endpoint_type == CONTROLLER_ENDPOINTS;
            let error = if is_known { ErrorCode::MismatchedEndpointType } else { ErrorCode::UnsupportedEndpointType };
            let problem = format!("The endpoint type is {}, and this is a broker's endpoint.", self.endpoint_type);
            return DescribeClusterResponse::default()
                .with_error_code(error.code())
                .with_error_message(Some(problem.into()));
        }
        let image = context.broker.replicas.image();
        let listed = image
            .registered_brokers()
            .filter(|broker| self.include_fenced_brokers || broker.state == BrokerState::Active);
        let brokers =
            listed.filter_map(|broker| BrokerEndpoint::on_listener(broker, &context.client.listener)).map(|endpoint| {
                DescribeClusterBroker::default()
                    .with_broker_id(endpoint.id())
                    .with_host(endpoint.host())
                    .with_port(endpoint.port())
                    .with_rack(endpoint.rack())
                    .with_is_fenced(endpoint.broker.state != BrokerState::Active)
            });
        DescribeClusterResponse::default()
            .with_cluster_id(image.cluster_name().unwrap_or_default().into())
            .with_controller_id(BrokerId(context.broker.controller_for_clients(&image).0))
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(
                context.authorized_operations(Resource::Cluster, self.include_cluster_authorized_operations),
            )
    }
}
