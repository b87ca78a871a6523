//! DescribeAcls, which lists the ACLs that match a filter, grouped by resource pattern.

use floodmark_security::{Acl, AclFilter, Named, Operation};
use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};

use super::{AdminContext, AdminHandler};

impl AdminHandler for DescribeAclsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> DescribeAclsResponse {
        let response = DescribeAclsResponse::default();
        match find_matching_acls(context, &self) {
            Ok(resources) => response.with_resources(resources),
            Err(error) => response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        }
    }
}

fn find_matching_acls(
    context: &AdminContext<'_>,
    requested: &DescribeAclsRequest,
) -> Result<Vec<DescribeAclsResource>, ApiError> {
    context.service.authorize_acl_request(Operation::Describe)?;
    let names =
        [&requested.resource_name_filter, &requested.principal_filter, &requested.host_filter].map(Option::as_deref);
    let codes =
        [requested.resource_type_filter, requested.pattern_type_filter, requested.operation, requested.permission_type];
    let filter = AclFilter::from_wire(names, codes)?;
    let image = context.service.server.image();
    let matching = Vec::from_iter(image.access.acls.iter().filter(|acl| filter.matches(acl)));
    let by_pattern = matching
        .chunk_by(|one, next| (one.kind, one.pattern_type, &one.name) == (next.kind, next.pattern_type, &next.name));
    Ok(by_pattern.map(describe_resource).collect())
}

/// Describes ACLs that all have the same resource pattern. `acls` must not be empty.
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
