//! AlterUserScramCredentials. As in Kafka, a request can make only one change to each user.

use floodmark_config::ScramHash;
use floodmark_security::sasl::scram::SaltedPassword;
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse};

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::CredentialChange;

impl AdminHandler for AlterUserScramCredentialsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> AlterUserScramCredentialsResponse {
        let deletions = self.deletions.iter().map(|requested| {
            (requested.name.as_str(), parse_mechanism(requested.mechanism).map(CredentialChange::Delete))
        });
        let upsertions = self.upsertions.iter().map(|requested| (requested.name.as_str(), parse_upsertion(requested)));
        let outcomes = context.service.alter_users(deletions.chain(upsertions).collect(), admin_deadline(0)).await;
        let results = outcomes.into_iter().map(|(name, outcome)| {
            let (code, message) = code_and_message(outcome);
            AlterUserScramCredentialsResult::default()
                .with_user(text(name))
                .with_error_code(code)
                .with_error_message(message)
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }
}

fn parse_upsertion(requested: &ScramCredentialUpsertion) -> Result<CredentialChange, ApiError> {
    Ok(CredentialChange::Set(SaltedPassword {
        hash: parse_mechanism(requested.mechanism)?,
        iterations: requested.iterations as u32,
        salt: requested.salt.to_vec(),
        key: requested.salted_password.to_vec(),
    }))
}

fn parse_mechanism(mechanism: i8) -> Result<ScramHash, ApiError> {
    let unknown =
        || ApiError::new(ErrorCode::UnsupportedSaslMechanism, format!("There is no SCRAM mechanism {mechanism}."));
    ScramHash::from_wire(mechanism).ok_or_else(unknown)
}
