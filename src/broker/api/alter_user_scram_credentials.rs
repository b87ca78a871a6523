//! AlterUserScramCredentials. As in Kafka, a request can make only one change to each user.

use floodmark_config::{SaslMechanism, ScramHash};
use floodmark_metadata::decide::AccessEdit;
use floodmark_security::sasl::scram::{ITERATIONS, SaltedPassword, key_bytes};
use floodmark_security::{AccessEntry, AccessKey, AccessMetadata, Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse};

use super::common::admin::alter_access;
use super::common::duplicates::{deduplicate, find_duplicates};
use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

const MAX_NAME_OR_SALT_BYTES: usize = 4096;

impl Handler for AlterUserScramCredentialsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AlterUserScramCredentialsResponse {
        let authorized_image = async {
            context.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
            context.broker.newest_image(admin_deadline(0)).await
        };
        let image = authorized_image.await;
        let deletions = self.deletions.iter().map(|requested| {
            (&requested.name, image.clone().and_then(|image| deletion_edit(requested, &image.access)))
        });
        let upsertions = self
            .upsertions
            .iter()
            .map(|requested| (&requested.name, image.clone().and_then(|_| upsertion_edit(requested))));
        let edits = Vec::from_iter(deletions.chain(upsertions));
        let duplicates = find_duplicates(edits.iter().map(|(name, _)| *name));
        let mut edits = deduplicate(edits, |(name, _)| *name);
        for (name, edit) in edits.iter_mut().filter(|(name, _)| image.is_ok() && duplicates.contains(name)) {
            *edit =
                Err(ApiError::new(ErrorCode::DuplicateResource, format!("One request cannot change {name:?} twice.")));
        }
        let stored =
            alter_access(context, &Vec::from_iter(edits.iter().filter_map(|(_, edit)| edit.clone().ok()))).await;
        let results = edits.into_iter().map(|(name, edit)| {
            let (code, message) = code_and_message(edit.and_then(|_| stored.clone()));
            AlterUserScramCredentialsResult::default()
                .with_user(name.clone())
                .with_error_code(code)
                .with_error_message(message)
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }
}

fn deletion_edit(requested: &ScramCredentialDeletion, access: &AccessMetadata) -> Result<AccessEdit, ApiError> {
    let name = requested.name.as_str();
    let hash = validate_name_and_mechanism(&requested.name, requested.mechanism)?;
    let not_found = || {
        ApiError::new(
            ErrorCode::ResourceNotFound,
            format!("{name:?} has no {} credential.", SaslMechanism::Scram(hash).name()),
        )
    };
    access
        .credential(name, hash)
        .map(|_| AccessEdit::Remove(AccessKey::User(name.to_owned(), hash)))
        .ok_or_else(not_found)
}

fn upsertion_edit(requested: &ScramCredentialUpsertion) -> Result<AccessEdit, ApiError> {
    let hash = validate_name_and_mechanism(&requested.name, requested.mechanism)?;
    let iterations = requested.iterations as u32;
    if !ITERATIONS.contains(&iterations) {
        let problem = format!("{} iterations are not within {ITERATIONS:?}.", requested.iterations);
        return Err(unacceptable_credential(problem));
    } else if !(1..=MAX_NAME_OR_SALT_BYTES).contains(&requested.salt.len())
        || requested.salted_password.len() != key_bytes(hash)
    {
        return Err(unacceptable_credential(format!(
            "The salt must have from 1 to {MAX_NAME_OR_SALT_BYTES} bytes, and the salted password {} bytes.",
            key_bytes(hash)
        )));
    }
    let salted =
        SaltedPassword { hash, iterations, salt: requested.salt.to_vec(), key: requested.salted_password.to_vec() };
    Ok(AccessEdit::Put(AccessEntry::User(requested.name.to_string(), hash, salted.credential().into())))
}

fn validate_name_and_mechanism(name: &str, mechanism: i8) -> Result<ScramHash, ApiError> {
    if !(1..=MAX_NAME_OR_SALT_BYTES).contains(&name.len()) {
        return Err(unacceptable_credential(format!(
            "A user name must have from 1 to {MAX_NAME_OR_SALT_BYTES} bytes."
        )));
    }
    let unknown =
        || ApiError::new(ErrorCode::UnsupportedSaslMechanism, format!("There is no SCRAM mechanism {mechanism}."));
    ScramHash::from_wire(mechanism).ok_or_else(unknown)
}

fn unacceptable_credential(problem: String) -> ApiError {
    ApiError::new(ErrorCode::UnacceptableCredential, problem)
}
