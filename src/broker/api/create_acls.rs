//! CreateAcls. An invalid ACL fails alone, and the valid ones are stored.

use floodmark_security::Acl;
use floodmark_wire::ApiError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::{CreateAclsRequest, CreateAclsResponse};

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for CreateAclsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> CreateAclsResponse {
        let acls = self.creations.iter().map(parse_acl).collect();
        let results = context.service.create_acls(acls, admin_deadline(0)).await.into_iter().map(|outcome| {
            let (code, message) = code_and_message(outcome);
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
