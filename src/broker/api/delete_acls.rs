//! DeleteAcls, which removes every ACL that matches one of the request's filters.

use std::collections::BTreeSet;

use floodmark_metadata::decide::AccessEdit;
use floodmark_security::{AccessKey, Acl, AclFilter, Named, Operation};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::{DeleteAclsRequest, DeleteAclsResponse};

use super::common::admin::alter_access;
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

/// The most ACLs that the filters of one request may match together, as in Kafka. This also bounds the response.
const MAX_MATCHES: usize = 10_000;

impl Handler for DeleteAclsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DeleteAclsResponse {
        let authorized_image = async {
            context.authorize_acl_request(Operation::Alter)?;
            context.broker.newest_image(admin_deadline(0)).await
        };
        let image = authorized_image.await;
        let mut matches_left = MAX_MATCHES;
        let mut matches_by_filter = Vec::new();
        for requested in &self.filters {
            let matches = image.as_ref().map_err(Clone::clone).and_then(|image| {
                let filter = parse_filter(requested)?;
                let matches =
                    Vec::from_iter(image.access.acls.iter().filter(|acl| filter.matches(acl)).take(matches_left + 1));
                let too_many = || {
                    ApiError::new(
                        ErrorCode::PolicyViolation,
                        format!("One request can remove at most {MAX_MATCHES} ACLs."),
                    )
                };
                matches_left = matches_left.checked_sub(matches.len()).ok_or_else(too_many)?;
                Ok(matches)
            });
            matches_by_filter.push(matches);
            // Each filter scans every ACL, so let other tasks run between filters.
            tokio::task::yield_now().await;
        }
        let to_remove = BTreeSet::from_iter(matches_by_filter.iter().flatten().flatten().copied());
        let edits = Vec::from_iter(to_remove.into_iter().map(|acl| AccessEdit::Remove(AccessKey::Acl(acl.clone()))));
        let removed = alter_access(context, &edits).await;
        let results = matches_by_filter.into_iter().map(|matches| {
            match matches.and_then(|acls| removed.clone().map(|()| acls)) {
                Ok(acls) => DeleteAclsFilterResult::default()
                    .with_error_message(None)
                    .with_matching_acls(acls.into_iter().map(describe_acl).collect()),
                Err(error) => DeleteAclsFilterResult::default()
                    .with_error_code(error.wire_code())
                    .with_error_message(error.wire_message()),
            }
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
