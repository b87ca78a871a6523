//! AlterUserScramCredentials. As in Kafka, a request can make one change to each user.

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

use super::shared::{admin_deadline, alter_access, code_and_message, deduplicate, find_duplicates};
use super::{Handler, RequestContext};

/// For a name, and for a salt.
const MAX_NAME_OR_SALT_BYTES: usize = 4096;

impl Handler for AlterUserScramCredentialsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> AlterUserScramCredentialsResponse {
        let newest = async {
            call.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
            call.broker.newest_image(admin_deadline(0)).await
        };
        let image = newest.await;
        let deletions = self
            .deletions
            .iter()
            .map(|asked| (&asked.name, image.clone().and_then(|image| deletion_edit(asked, &image.access))));
        let upsertions =
            self.upsertions.iter().map(|asked| (&asked.name, image.clone().and_then(|_| upsertion_edit(asked))));
        let all = Vec::from_iter(deletions.chain(upsertions));
        let repeated = find_duplicates(all.iter().map(|(name, _)| *name));
        let mut all = deduplicate(all, |(name, _)| *name);
        for (name, edit) in all.iter_mut().filter(|(name, _)| image.is_ok() && repeated.contains(name)) {
            *edit =
                Err(ApiError::new(ErrorCode::DuplicateResource, format!("One request cannot change {name:?} twice.")));
        }
        let stored = alter_access(call, &Vec::from_iter(all.iter().filter_map(|(_, edit)| edit.clone().ok()))).await;
        let results = all.into_iter().map(|(name, edit)| {
            let (code, message) = code_and_message(edit.and_then(|_| stored.clone()));
            AlterUserScramCredentialsResult::default()
                .with_user(name.clone())
                .with_error_code(code)
                .with_error_message(message)
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }
}

fn deletion_edit(asked: &ScramCredentialDeletion, access: &AccessMetadata) -> Result<AccessEdit, ApiError> {
    let (name, hash) = (asked.name.as_str(), validate_name_and_mechanism(&asked.name, asked.mechanism)?);
    let absent = || {
        ApiError::new(
            ErrorCode::ResourceNotFound,
            format!("{name:?} has no {} credential.", SaslMechanism::Scram(hash).name()),
        )
    };
    access.credential(name, hash).map(|_| AccessEdit::Remove(AccessKey::User(name.to_owned(), hash))).ok_or_else(absent)
}

fn upsertion_edit(asked: &ScramCredentialUpsertion) -> Result<AccessEdit, ApiError> {
    let (hash, iterations) = (validate_name_and_mechanism(&asked.name, asked.mechanism)?, asked.iterations as u32);
    if !ITERATIONS.contains(&iterations) {
        return Err(unacceptable_credential(format!("{} iterations are not within {ITERATIONS:?}.", asked.iterations)));
    } else if !(1..=MAX_NAME_OR_SALT_BYTES).contains(&asked.salt.len())
        || asked.salted_password.len() != key_bytes(hash)
    {
        return Err(unacceptable_credential(format!(
            "A salt has from 1 to {MAX_NAME_OR_SALT_BYTES} bytes, and a salted password {}.",
            key_bytes(hash)
        )));
    }
    let salted = SaltedPassword { hash, iterations, salt: asked.salt.to_vec(), key: asked.salted_password.to_vec() };
    Ok(AccessEdit::Put(AccessEntry::User(asked.name.to_string(), hash, salted.credential().into())))
}

fn validate_name_and_mechanism(name: &str, mechanism: i8) -> Result<ScramHash, ApiError> {
    if !(1..=MAX_NAME_OR_SALT_BYTES).contains(&name.len()) {
        return Err(unacceptable_credential(format!("A user's name has from 1 to {MAX_NAME_OR_SALT_BYTES} bytes.")));
    }
    let unknown =
        || ApiError::new(ErrorCode::UnsupportedSaslMechanism, format!("There is no SCRAM mechanism {mechanism}."));
    ScramHash::from_wire(mechanism).ok_or_else(unknown)
}

fn unacceptable_credential(problem: String) -> ApiError {
    ApiError::new(ErrorCode::UnacceptableCredential, problem)
}
