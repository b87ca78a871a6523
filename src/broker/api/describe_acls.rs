//! DescribeAcls.

use floodmark_security::{Acl, AclFilter, Named, Operation};
use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};

use super::{Handler, RequestContext};

impl Handler for DescribeAclsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DescribeAclsResponse {
        let response = DescribeAclsResponse::default();
        match find_matching_acls(call, &self) {
            Ok(resources) => response.with_resources(resources),
            Err(error) => response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        }
    }
}

fn find_matching_acls(
    call: &RequestContext<'_>,
    asked: &DescribeAclsRequest,
) -> Result<Vec<DescribeAclsResource>, ApiError> {
    call.authorize_acl_request(Operation::Describe)?;
    let texts = [&asked.resource_name_filter, &asked.principal_filter, &asked.host_filter].map(Option::as_deref);
    let numbers = [asked.resource_type_filter, asked.pattern_type_filter, asked.operation, asked.permission_type];
    let (filter, image) = (AclFilter::from_wire(texts, numbers)?, call.broker.replicas.image());
    let found = Vec::from_iter(image.access.acls.iter().filter(|acl| filter.matches(acl)));
    let patterns = found
        .chunk_by(|one, next| (one.kind, one.pattern_type, &one.name) == (next.kind, next.pattern_type, &next.name));
    Ok(patterns.map(describe_resource).collect())
}

/// They share a pattern.
fn describe_resource(acls: &[&Acl]) -> DescribeAclsResource {
    let entries = acls.iter().map(|acl| {
        AclDescription::default()
            .with_principal(text(&acl.principal))
            .with_host(text(&acl.host))
            .with_operation(acl.operation.to_wire())
            .with_permission_type(acl.permission())
    });
    DescribeAclsResource::default()
        .with_resource_type(acls[0].kind.to_wire())
        .with_resource_name(text(&acls[0].name))
        .with_pattern_type(acls[0].pattern_type.to_wire())
        .with_acls(entries.collect())
}
