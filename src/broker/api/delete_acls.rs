//! DeleteAcls, which removes every ACL that matches one of the request's filters.

use floodmark_security::{Acl, AclFilter, Named};
use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::{DeleteAclsRequest, DeleteAclsResponse};

use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for DeleteAclsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> DeleteAclsResponse {
        let filters = self.filters.iter().map(parse_filter).collect();
        let results =
            context.service.delete_acls(filters, admin_deadline(0)).await.into_iter().map(|deleted| match deleted {
                Ok(acls) => DeleteAclsFilterResult::default()
                    .with_error_message(None)
                    .with_matching_acls(acls.iter().map(describe_acl).collect()),
                Err(error) => DeleteAclsFilterResult::default()
                    .with_error_code(error.wire_code())
                    .with_error_message(error.wire_message()),
            });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }
}

fn parse_filter(requested: &DeleteAclsFilter) -> Result<AclFilter, ApiError> {
    let names =
        [&requested.resource_name_filter, &requested.principal_filter, &requested.host_filter].map(Option::as_deref);
    AclFilter::from_wire(
        names,
        [requested.resource_type_filter, requested.pattern_type_filter, requested.operation, requested.permission_type],
    )
}

fn describe_acl(acl: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.kind.to_wire())
        .with_resource_name(text(&acl.name))
        .with_pattern_type(acl.pattern_type.to_wire())
        .with_principal(text(&acl.principal))
        .with_host(text(&acl.host))
        .with_operation(acl.operation.to_wire())
        .with_permission_type(acl.permission())
}
