//! Managing the SCRAM credentials of users. A password is salted and hashed here, and is never sent to a broker.

use floodmark_config::{ScramHash, Secret};
use floodmark_security::sasl::scram::SaltedPassword;
use floodmark_wire::{Malformed, text};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest};

use crate::{Client, Result, check_error_with_message, single_entry};

/// What a broker reveals about one stored SCRAM credential.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScramCredentialInfo {
    pub user: String,
    pub hash: ScramHash,
    pub iterations: i32,
}

impl Client {
    /// Lists all stored credentials, sorted by user.
    pub async fn describe_credentials(&self) -> Result<Vec<ScramCredentialInfo>> {
        let response =
            self.call_any_broker(&DescribeUserScramCredentialsRequest::default().with_users(None), 0..=0).await?;
        check_error_with_message(response.error_code, &response.error_message)?;
        let mut credentials = Vec::new();
        for result in &response.results {
            for info in &result.credential_infos {
                let hash =
                    ScramHash::from_wire(info.mechanism).ok_or(Malformed::new("it names an unknown mechanism"))?;
                credentials.push(ScramCredentialInfo {
                    user: result.user.to_string(),
                    hash,
                    iterations: info.iterations,
                });
            }
        }
        credentials.sort();
        Ok(credentials)
    }

    /// Creates or replaces the user's credential for one SCRAM mechanism.
    pub async fn set_password(&self, user: &str, hash: ScramHash, password: &Secret, iterations: u16) -> Result<()> {
        let salt = self.host.random_u128().to_be_bytes();
        let salted = SaltedPassword::new(hash, password, salt.into(), iterations.into());
        let upsertion = ScramCredentialUpsertion::default()
            .with_name(text(user))
            .with_mechanism(hash as i8)
            .with_iterations(iterations.into())
            .with_salt(salted.salt.into())
            .with_salted_password(salted.key.into());
        self.alter_user(AlterUserScramCredentialsRequest::default().with_upsertions(vec![upsertion])).await
    }

    pub async fn delete_credential(&self, user: &str, hash: ScramHash) -> Result<()> {
        let deletion = ScramCredentialDeletion::default().with_name(text(user)).with_mechanism(hash as i8);
        self.alter_user(AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion])).await
    }

    async fn alter_user(&self, request: AlterUserScramCredentialsRequest) -> Result<()> {
        let result = single_entry(self.call_any_broker(&request, 0..=0).await?.results)?;
        check_error_with_message(result.error_code, &result.error_message)
    }
}
