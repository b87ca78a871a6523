//! DescribeUserScramCredentials. A null or empty user list means every user.

use floodmark_config::ScramHash;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse};

use super::common::errors::code_and_message;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::{deduplicate, find_duplicates};

impl AdminHandler for DescribeUserScramCredentialsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> DescribeUserScramCredentialsResponse {
        let permission = context.service.authorize_with_reason(Operation::Describe, Resource::Cluster);
        let image = context.service.server.image();
        let mut names = Vec::from_iter(self.users.iter().flatten().map(|user| user.name.as_str()));
        let duplicates = find_duplicates(names.iter().copied());
        if names.is_empty() && permission.is_ok() {
            names.extend(image.access.user_names());
        }
        let describe = |name: &str| {
            permission.clone()?;
            let credentials = Vec::from_iter(ScramHash::ALL.into_iter().filter_map(|hash| {
                let iterations = image.access.credential(name, hash)?.iterations as i32;
                Some(CredentialInfo::default().with_mechanism(hash as i8).with_iterations(iterations))
            }));
            if duplicates.contains(name) {
                Err(ApiError::new(ErrorCode::DuplicateResource, format!("{name:?} is asked for twice.")))
            } else if credentials.is_empty() {
                Err(ApiError::new(ErrorCode::ResourceNotFound, format!("There is no user {name:?}.")))
            } else {
                Ok(credentials)
            }
        };
        let results = deduplicate(names, |&name| name).into_iter().map(|name| {
            let shown_name = if permission.is_ok() { name } else { "" };
            let result = DescribeUserScramCredentialsResult::default().with_user(text(shown_name));
            match describe(name) {
                Ok(credentials) => result.with_credential_infos(credentials),
                Err(error) => result.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        });
        let response = DescribeUserScramCredentialsResponse::default().with_results(results.collect());
        match code_and_message(permission) {
            (0, _) => response,
            (code, message) => response.with_error_code(code).with_error_message(message),
        }
    }
}
