//! DeleteAcls.

use std::collections::BTreeSet;

use floodmark_metadata::decide::AccessEdit;
use floodmark_security::{AccessKey, Acl, AclFilter, Named, Operation};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::{DeleteAclsRequest, DeleteAclsResponse};

use super::shared::{admin_deadline, alter_access};
use super::{Handler, RequestContext};

/// For all the filters of one request, as in Kafka. It also bounds the reply.
const MAX_MATCHES: usize = 10_000;

impl Handler for DeleteAclsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DeleteAclsResponse {
        let newest = async {
            call.authorize_acl_request(Operation::Alter)?;
            call.broker.newest_image(admin_deadline(0)).await
        };
        let (image, mut room, mut found) = (newest.await, MAX_MATCHES, Vec::new());
        for asked in &self.filters {
            let matches = image.as_ref().map_err(Clone::clone).and_then(|image| {
                let filter = parse_filter(asked)?;
                let matches = Vec::from_iter(image.access.acls.iter().filter(|acl| filter.matches(acl)).take(room + 1));
                let too_many =
                    || ApiError::new(ErrorCode::PolicyViolation, format!("One request can remove {MAX_MATCHES} ACLs."));
                room = room.checked_sub(matches.len()).ok_or_else(too_many)?;
                Ok(matches)
            });
            found.push(matches);
            // Each filter looks at every ACL.
            tokio::task::yield_now().await;
        }
        let doomed = BTreeSet::from_iter(found.iter().flatten().flatten().copied());
        let edits = Vec::from_iter(doomed.into_iter().map(|acl| AccessEdit::Remove(AccessKey::Acl(acl.clone()))));
        let removed = alter_access(call, &edits).await;
        let results = found.into_iter().map(|matches| match matches.and_then(|all| removed.clone().map(|()| all)) {
            Ok(all) => DeleteAclsFilterResult::default()
                .with_error_message(None)
                .with_matching_acls(all.into_iter().map(describe_acl).collect()),
            Err(error) => DeleteAclsFilterResult::default()
                .with_error_code(error.wire_code())
                .with_error_message(error.wire_message()),
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }
}

fn parse_filter(asked: &DeleteAclsFilter) -> Result<AclFilter, ApiError> {
    let texts = [&asked.resource_name_filter, &asked.principal_filter, &asked.host_filter].map(Option::as_deref);
    AclFilter::from_wire(
        texts,
        [asked.resource_type_filter, asked.pattern_type_filter, asked.operation, asked.permission_type],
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
