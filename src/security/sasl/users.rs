//! The users that one mechanism of a listener knows: those in the metadata, and those in the node's file.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{Mechanism, MechanismConfig, ScramHash, Secret};
use floodmark_host::Host;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::scram::{Credential, ITERATIONS, Salted, digest_of, sign};
use crate::Access;

/// As many as `floodmark users set` takes, so that a decoy's look the same.
const SALT_BYTES: usize = 16;

pub struct Users {
    /// For PLAIN. Digests are compared, so that not even the length of a password shows.
    digests: BTreeMap<String, Vec<u8>>,
    /// For SCRAM.
    credentials: BTreeMap<String, Credential>,
    /// What the salts of both these and of decoys are made from.
    seed: [u8; 16],
    /// Anybody can ask for a slow hash, so they take turns, and leave the other cores alone.
    hashing: Arc<Semaphore>,
}

impl Users {
    /// Takes milliseconds.
    pub fn new(host: &Host, config: &MechanismConfig) -> Self {
        let (digests, credentials, seed) = (BTreeMap::new(), BTreeMap::new(), host.random_u128().to_be_bytes());
        let mut users = Self { digests, credentials, seed, hashing: Semaphore::new(1).into() };
        for (name, password) in &config.users {
            if let Mechanism::Scram(hash) = config.mechanism {
                let salted = Salted::new(hash, password, users.salt(name), *ITERATIONS.start());
                users.credentials.insert(name.clone(), salted.credential());
            } else {
                users.digests.insert(name.clone(), digest(password));
            }
        }
        users
    }

    pub fn knows(&self, access: &Access, user: &str) -> bool {
        self.is_in_file(user) || stored(access, user).next().is_some()
    }

    pub fn is_in_file(&self, user: &str) -> bool {
        self.digests.contains_key(user) || self.credentials.contains_key(user)
    }

    /// The metadata wins over the file, so that the first user's password can be changed like any other.
    pub fn credential(&self, access: &Access, user: &str, hash: ScramHash) -> Credential {
        let known = access.credential(user, hash).map(|found| &**found).or_else(|| self.credentials.get(user));
        known.cloned().unwrap_or(Credential::decoy(self.salt(user)))
    }

    /// Every refusal takes the time of a slow hash, whether or not the user exists. A password must fit each stored
    /// credential, or an old one would outlive a change that was made for one mechanism.
    pub async fn has_password(&self, host: &Host, access: &Access, user: &str, password: Secret) -> bool {
        let given = digest(&password);
        if self.digests.get(user).is_some_and(|known| known.ct_eq(&given).into()) {
            return true;
        }
        let mut credentials = Vec::from_iter(stored(access, user));
        if credentials.is_empty() {
            credentials.push((ScramHash::Sha256, Credential::decoy(self.salt(user))));
        }
        self.all_fit(host, credentials, password).await
    }

    pub async fn all_fit(&self, host: &Host, credentials: Vec<(ScramHash, Credential)>, password: Secret) -> bool {
        let fit = move || credentials.iter().all(|(hash, credential)| credential.fits(*hash, &password));
        host.blocking_in_turn(&self.hashing, fit).await
    }

    fn salt(&self, user: &str) -> Vec<u8> {
        sign(ScramHash::Sha256, &self.seed, user)[..SALT_BYTES].to_vec()
    }
}

fn stored(access: &Access, user: &str) -> impl Iterator<Item = (ScramHash, Credential)> {
    ScramHash::ALL.into_iter().filter_map(move |hash| Some((hash, Credential::clone(access.credential(user, hash)?))))
}

fn digest(password: &Secret) -> Vec<u8> {
    digest_of(ScramHash::Sha256, password.expose().as_bytes())
}
