//! CreateAcls. An invalid ACL fails alone, and the valid ones are stored.

use floodmark_metadata::decide::AccessEdit;
use floodmark_security::{AccessEntry, Acl, Operation};
use floodmark_wire::ApiError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::{CreateAclsRequest, CreateAclsResponse};

use super::common::admin::alter_access;
use super::common::errors::code_and_message;
use super::{Handler, RequestContext};

impl Handler for CreateAclsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> CreateAclsResponse {
        let permission = context.authorize_acl_request(Operation::Alter);
        let acls = Vec::from_iter(
            self.creations.iter().map(|requested| permission.clone().and_then(|()| parse_acl(requested))),
        );
        let edits = Vec::from_iter(acls.iter().flatten().map(|acl| AccessEdit::Put(AccessEntry::Acl(acl.clone()))));
        let stored = alter_access(context, &edits).await;
        let results = acls.into_iter().map(|acl| {
            let (code, message) = code_and_message(acl.and_then(|_| stored.clone()));
            // A success carries an empty message, not a null one.
            AclCreationResult::default()
                .with_error_code(code)
                .with_error_message(message.or((code == 0).then(Default::default)))
        });
        CreateAclsResponse::default().with_results(results.collect())
    }
}

fn parse_acl(requested: &AclCreation) -> Result<Acl, ApiError> {
    let codes =
        [requested.resource_type, requested.resource_pattern_type, requested.operation, requested.permission_type];
    Acl::from_wire([&requested.resource_name, &requested.principal, &requested.host], codes)
}
