//! The users that one mechanism of a listener can authenticate: those in the metadata, and those in the node's file.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{MechanismConfig, SaslMechanism, ScramHash, Secret};
use floodmark_host::Host;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::scram::{ITERATIONS, SaltedPassword, ScramCredential, digest_of, sign};
use crate::{AccessMetadata, TokenHmac};

/// The same salt length as `floodmark users set` uses, so that a decoy credential cannot be told from a real one.
const SALT_BYTES: usize = 16;

/// Checks passwords against the users in the node's file, which it holds, and those in the metadata.
pub struct SaslUsers {
    /// The file's users, for PLAIN. Digests are compared, so that timing does not reveal even a password's length.
    password_digests: BTreeMap<String, Vec<u8>>,
    /// The file's users, for SCRAM.
    credentials: BTreeMap<String, ScramCredential>,
    delegation_key: Option<Secret>,
    /// The secret from which the salts of the file's users and of decoy credentials are derived.
    salt_seed: [u8; 16],
    /// Allows one slow hash at a time. Any unauthenticated client can cause one, and they must not take up every core.
    hashing_permits: Arc<Semaphore>,
}

impl SaslUsers {
    /// Loads the file's users. For SCRAM this takes milliseconds of CPU for each user.
    pub fn new(host: &Host, config: &MechanismConfig) -> Self {
        let mut users = Self {
            password_digests: BTreeMap::new(),
            credentials: BTreeMap::new(),
            delegation_key: config.delegation_key.clone(),
            salt_seed: host.random_u128().to_be_bytes(),
            hashing_permits: Semaphore::new(1).into(),
        };
        for (name, password) in &config.users {
            if let SaslMechanism::Scram(hash) = config.mechanism {
                let salted = SaltedPassword::new(hash, password, users.salt(name), *ITERATIONS.start());
                users.credentials.insert(name.clone(), salted.credential());
            } else {
                users.password_digests.insert(name.clone(), digest(password));
            }
        }
        users
    }

    pub fn knows(&self, access: &AccessMetadata, user: &str) -> bool {
        self.is_in_file(user) || stored_credentials(access, user).next().is_some()
    }

    pub fn is_in_file(&self, user: &str) -> bool {
        self.password_digests.contains_key(user) || self.credentials.contains_key(user)
    }

    /// Returns a user's SCRAM credential, or a decoy if the user is unknown. The metadata takes precedence over the
    /// file, so that the bootstrap user's password can be changed like any other.
    pub fn credential(&self, access: &AccessMetadata, user: &str, hash: ScramHash) -> ScramCredential {
        let known = access.credential(user, hash).map(|found| &**found).or_else(|| self.credentials.get(user));
        known.cloned().unwrap_or(ScramCredential::decoy(self.salt(user)))
    }

    /// Derives the credential of a delegation token, or returns a decoy if there is no such token.
    pub async fn token_credential(
        &self,
        host: &Host,
        access: &AccessMetadata,
        id: &str,
        hash: ScramHash,
    ) -> ScramCredential {
        let salt = self.salt(id);
        let Some(key) = self.delegation_key.as_ref().filter(|_| access.token(id).is_some()) else {
            return ScramCredential::decoy(salt);
        };
        let password = TokenHmac::new(key, id).password();
        let derive = move || SaltedPassword::new(hash, &password, salt, *ITERATIONS.start()).credential();
        host.blocking_with_permit(&self.hashing_permits, derive).await
    }

    /// Checks a PLAIN password against the file, and then against the user's stored SCRAM credentials.
    ///
    /// Every refusal takes the time of a slow hash, so timing does not reveal whether the user exists. The password
    /// must match every stored credential, or an old password would keep working after it was changed for only one
    /// hash.
    pub async fn verify_password(&self, host: &Host, access: &AccessMetadata, user: &str, password: Secret) -> bool {
        let given = digest(&password);
        if self.password_digests.get(user).is_some_and(|known| known.ct_eq(&given).into()) {
            return true;
        }
        let mut credentials = Vec::from_iter(stored_credentials(access, user));
        if credentials.is_empty() {
            credentials.push((ScramHash::Sha256, ScramCredential::decoy(self.salt(user))));
        }
        self.matches_all_credentials(host, credentials, password).await
    }

    pub async fn matches_all_credentials(
        &self,
        host: &Host,
        credentials: Vec<(ScramHash, ScramCredential)>,
        password: Secret,
    ) -> bool {
        let all_match =
            move || credentials.iter().all(|(hash, credential)| credential.matches_password(*hash, &password));
        host.blocking_with_permit(&self.hashing_permits, all_match).await
    }

    /// Derives a salt that is always the same for one user name, as a real user's salt is.
    fn salt(&self, user: &str) -> Vec<u8> {
        sign(ScramHash::Sha256, &self.salt_seed, user)[..SALT_BYTES].to_vec()
    }
}

fn stored_credentials(access: &AccessMetadata, user: &str) -> impl Iterator<Item = (ScramHash, ScramCredential)> {
    ScramHash::ALL
        .into_iter()
        .filter_map(move |hash| Some((hash, ScramCredential::clone(access.credential(user, hash)?))))
}

fn digest(password: &Secret) -> Vec<u8> {
    digest_of(ScramHash::Sha256, password.expose().as_bytes())
}
