//! DescribeCluster. v1 says whether broker or controller endpoints are wanted, and v2 can include fenced brokers.
//!
//! With a tagged field, Floodmark's command line asks an operator query instead.

use floodmark_controller::QuorumMember;
use floodmark_metadata::BrokerState;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId, OPERATOR_QUERY_TAG};
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::common::endpoints::BrokerEndpoint;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::server::{EndpointType, with_controller_deadline};
use crate::service::duplicates::deduplicate;

/// The controller's id, and the nodes that a response lists.
type Nodes = (NodeId, Vec<DescribeClusterBroker>);

impl AdminHandler for DescribeClusterRequest {
    async fn handle(self, context: &AdminContext<'_>) -> DescribeClusterResponse {
        let service = &context.service;
        let server = service.server;
        if let Some(query) = self.unknown_tagged_fields.get(&OPERATOR_QUERY_TAG) {
            let view = server.inspector.authorized_view(context.client.caller.clone());
            let answer = Box::pin(view.answer(query)).await;
            return DescribeClusterResponse::default().with_unknown_tagged_field(OPERATOR_QUERY_TAG, answer.into());
        }
        let response = DescribeClusterResponse::default();
        match list_nodes(context, &self).await {
            Ok((controller, nodes)) => response
                .with_endpoint_type(self.endpoint_type)
                .with_cluster_id(server.image().cluster_name().unwrap_or_default().into())
                .with_controller_id(BrokerId(controller.0))
                .with_brokers(nodes)
                .with_cluster_authorized_operations(
                    service.authorized_operations(Resource::Cluster, self.include_cluster_authorized_operations),
                ),
            Err(error) => response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        }
    }
}

async fn list_nodes(context: &AdminContext<'_>, request: &DescribeClusterRequest) -> Result<Nodes, ApiError> {
    let own_type = context.service.server.endpoint_type;
    if own_type == EndpointType::Controller {
        context.service.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
    }
    let wanted = request.endpoint_type;
    if wanted != own_type as i8 {
        let is_known = [EndpointType::Broker as i8, EndpointType::Controller as i8].contains(&wanted);
        let code = match is_known {
            _ if context.header.version == 0 => ErrorCode::InvalidRequest,
            true => ErrorCode::MismatchedEndpointType,
            false => ErrorCode::UnsupportedEndpointType,
        };
        let problem = format!("The endpoint type is {wanted}, and this endpoint has the type {own_type:?}.");
        return Err(ApiError::new(code, problem));
    }
    match own_type {
        EndpointType::Broker => Ok(list_brokers(context, request.include_fenced_brokers)),
        EndpointType::Controller => list_controllers(context).await,
    }
}

fn list_brokers(context: &AdminContext<'_>, includes_fenced: bool) -> Nodes {
    let server = context.service.server;
    let image = server.image();
    let listed = image.registered_brokers().filter(|broker| includes_fenced || broker.state == BrokerState::Active);
    let endpoints = listed.filter_map(|broker| BrokerEndpoint::on_listener(broker, &context.client.listener));
    let brokers = endpoints.map(|endpoint| {
        DescribeClusterBroker::default()
            .with_broker_id(endpoint.id())
            .with_host(endpoint.host())
            .with_port(endpoint.port())
            .with_rack(endpoint.rack())
            .with_is_fenced(endpoint.broker.state != BrokerState::Active)
    });
    (server.controller_for_clients(&image), brokers.collect())
}

/// Lists every node that has the controller role, at the address that the quorum has for it.
async fn list_controllers(context: &AdminContext<'_>) -> Result<Nodes, ApiError> {
    let describe = context.service.server.controller_client.describe_quorum();
    let report = with_controller_deadline(admin_deadline(0), describe).await?;
    let describe_member = |member: &QuorumMember| {
        let address = member.address.as_ref()?;
        let node = DescribeClusterBroker::default().with_broker_id(BrokerId(member.id.0));
        Some(node.with_host(address.host.clone().into()).with_port(address.port.into()))
    };
    let members = report.voters.iter().chain(&report.observers).filter_map(describe_member);
    // A node whose disk was replaced is listed twice by the quorum, until its new identity has replaced the old.
    Ok((report.leader, deduplicate(members.collect(), |node| node.broker_id)))
}
