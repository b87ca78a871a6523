//! The users that one mechanism of a listener knows: those in the metadata, and those in the node's file.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{MechanismConfig, SaslMechanism, ScramHash, Secret};
use floodmark_host::Host;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::scram::{ITERATIONS, SaltedPassword, ScramCredential, digest_of, sign};
use crate::AccessMetadata;

/// As many as `floodmark users set` takes, so that a decoy's look the same.
const SALT_BYTES: usize = 16;

pub struct SaslUsers {
    /// For PLAIN. Digests are compared, so that not even the length of a password shows.
    password_digests: BTreeMap<String, Vec<u8>>,
    /// For SCRAM.
    credentials: BTreeMap<String, ScramCredential>,
    /// What the salts of both these and of decoys are made from.
    salt_seed: [u8; 16],
    /// Anybody can ask for a slow hash, so they take turns, and leave the other cores alone.
    hashing_permits: Arc<Semaphore>,
}

impl SaslUsers {
    /// Takes milliseconds.
    pub fn new(host: &Host, config: &MechanismConfig) -> Self {
        let (digests, credentials, seed) = (BTreeMap::new(), BTreeMap::new(), host.random_u128().to_be_bytes());
        let mut users =
            Self { password_digests: digests, credentials, salt_seed: seed, hashing_permits: Semaphore::new(1).into() };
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

    /// The metadata wins over the file, so that the first user's password can be changed like any other.
    pub fn credential(&self, access: &AccessMetadata, user: &str, hash: ScramHash) -> ScramCredential {
        let known = access.credential(user, hash).map(|found| &**found).or_else(|| self.credentials.get(user));
        known.cloned().unwrap_or(ScramCredential::decoy(self.salt(user)))
    }

    /// Every refusal takes the time of a slow hash, whether or not the user exists. A password must fit each stored
    /// credential, or an old one would outlive a change that was made for one mechanism.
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
        let fit = move || credentials.iter().all(|(hash, credential)| credential.matches_password(*hash, &password));
        host.blocking_with_permit(&self.hashing_permits, fit).await
    }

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
