//! SCRAM (RFC 5802). As in Kafka, a password is used as it is, without SASLprep.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use floodmark_config::{ScramHash, Secret};
use floodmark_wire::Malformed;
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::{check_authorization_id, split_gs2_header, unescape, utf8};

/// Kafka's bounds.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;
/// What a server can make a client do.
const MAX_CLIENT_ITERATIONS: u32 = 1 << 20;
const GS2_HEADER: &str = "n,,";

/// What a server keeps in place of a password.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScramCredential {
    pub iterations: u32,
    salt: Vec<u8>,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

/// A password after its slow hash. A client that has it can log in.
#[derive(Clone)]
pub struct SaltedPassword {
    pub hash: ScramHash,
    pub iterations: u32,
    pub salt: Vec<u8>,
    pub key: Vec<u8>,
}

impl fmt::Debug for ScramCredential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("[hidden]")
    }
}

impl SaltedPassword {
    /// Takes milliseconds.
    pub fn new(hash: ScramHash, password: &Secret, salt: Vec<u8>, iterations: u32) -> Self {
        let algorithm = if hash == ScramHash::Sha256 { pbkdf2::PBKDF2_HMAC_SHA256 } else { pbkdf2::PBKDF2_HMAC_SHA512 };
        let (mut key, count) = (vec![0; key_bytes(hash)], NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN));
        pbkdf2::derive(algorithm, count, &salt, password.expose().as_bytes(), &mut key);
        Self { hash, iterations, salt, key }
    }

    pub fn credential(&self) -> ScramCredential {
        let (stored_key, server_key) =
            (digest_of(self.hash, &self.client_key()), sign(self.hash, &self.key, "Server Key"));
        ScramCredential { iterations: self.iterations, salt: self.salt.clone(), stored_key, server_key }
    }

    fn client_key(&self) -> Vec<u8> {
        sign(self.hash, &self.key, "Client Key")
    }
}

impl ScramCredential {
    /// One that no password fits, so that a user who does not exist looks like one who does.
    pub(crate) fn decoy(salt: Vec<u8>) -> Self {
        Self { iterations: *ITERATIONS.start(), salt, stored_key: Vec::new(), server_key: Vec::new() }
    }

    /// Takes milliseconds.
    pub(crate) fn matches_password(&self, hash: ScramHash, password: &Secret) -> bool {
        SaltedPassword::new(hash, password, self.salt.clone(), self.iterations)
            .credential()
            .stored_key
            .ct_eq(&self.stored_key)
            .into()
    }
}

/// A client's first message, as a server reads it.
pub struct ClientFirstMessage {
    pub user: String,
    header: String,
    bare: String,
    nonce: String,
}

/// A server that waits for the client's proof.
pub struct ScramChallenge {
    pub user: String,
    hash: ScramHash,
    credential: ScramCredential,
    header: String,
    nonce: String,
    transcript: String,
}

impl ClientFirstMessage {
    pub fn parse(message: &[u8]) -> Result<Self, Malformed> {
        let (header, acts_as, bare) = split_gs2_header(utf8(message)?)?;
        let [user, nonce] = fields(bare, ["n=", "r="])?;
        if bare.split(',').any(|extension| extension == "tokenauth=true") {
            return Err(Malformed::new("Floodmark has no delegation tokens"));
        }
        let user = unescape(user)?;
        check_authorization_id(&user, acts_as.as_deref())?;
        Ok(Self { user, header: header.to_owned(), bare: bare.to_owned(), nonce: nonce.to_owned() })
    }

    /// Also returns the server's first message.
    pub fn challenge(self, hash: ScramHash, credential: ScramCredential, own_nonce: &str) -> (ScramChallenge, Vec<u8>) {
        let (Self { user, header, bare, nonce }, salt) = (self, BASE64.encode(&credential.salt));
        let nonce = nonce + own_nonce;
        let message = format!("r={nonce},s={salt},i={}", credential.iterations);
        (
            ScramChallenge { user, hash, credential, header, nonce, transcript: format!("{bare},{message}") },
            message.into(),
        )
    }
}

impl ScramChallenge {
    /// The server's last message, or `None` if the proof is wrong.
    pub fn verify(&self, message: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let (signed, proof) = utf8(message)?.rsplit_once(",p=").ok_or(Malformed::new("the message has no proof"))?;
        let [binding, nonce] = fields(signed, ["c=", "r="])?;
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        if decode(binding)? != self.header.as_bytes() || !nonce.ends_with(&self.nonce) {
            return Err(Malformed::new("the message does not answer the challenge"));
        }
        let (ScramCredential { stored_key, server_key, .. }, transcript) =
            (&self.credential, format!("{},{signed}", self.transcript));
        let (proof, signature) = (decode(proof)?, sign(self.hash, stored_key, &transcript));
        let is_right = digest_of(self.hash, &xor(&proof, &signature)).ct_eq(stored_key);
        Ok((bool::from(is_right) && proof.len() == signature.len())
            .then(|| format!("v={}", BASE64.encode(sign(self.hash, server_key, &transcript))).into()))
    }
}

/// A client that has begun.
pub struct ScramClient {
    bare: String,
    nonce: String,
}

/// A server's first message, as a client reads it.
pub struct ServerFirstMessage {
    pub salt: Vec<u8>,
    pub iterations: u32,
    client_final_without_proof: String,
    transcript: String,
}

impl ScramClient {
    /// Also returns the client's first message.
    pub fn begin(user: &str, nonce: &str) -> (Self, Vec<u8>) {
        let bare = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
        let message = format!("{GS2_HEADER}{bare}");
        (Self { bare, nonce: nonce.to_owned() }, message.into())
    }

    pub fn read_server_first(&self, message: &[u8]) -> Result<ServerFirstMessage, Malformed> {
        let message = utf8(message)?;
        let [nonce, salt, iterations] = fields(message, ["r=", "s=", "i="])?;
        let iterations =
            iterations.parse().ok().filter(|count| (*ITERATIONS.start()..=MAX_CLIENT_ITERATIONS).contains(count));
        let iterations = iterations.filter(|_| nonce.starts_with(&self.nonce));
        let iterations =
            iterations.ok_or(Malformed::new("the challenge has a wrong nonce, or too few or too many iterations"))?;
        let signed = format!("c={},r={nonce}", BASE64.encode(GS2_HEADER));
        Ok(ServerFirstMessage {
            salt: decode(salt)?,
            iterations,
            transcript: format!("{},{message},{signed}", self.bare),
            client_final_without_proof: signed,
        })
    }
}

impl ServerFirstMessage {
    pub fn client_final_message(&self, salted: &SaltedPassword) -> Vec<u8> {
        let signature = sign(salted.hash, &salted.credential().stored_key, &self.transcript);
        format!("{},p={}", self.client_final_without_proof, BASE64.encode(xor(&salted.client_key(), &signature))).into()
    }

    /// Requires the server's last message to show that it knows the user.
    pub fn verify_server_final(&self, salted: &SaltedPassword, message: &[u8]) -> Result<(), Malformed> {
        let [signature] = fields(utf8(message)?, ["v="])?;
        match decode(signature)?.ct_eq(&sign(salted.hash, &salted.credential().server_key, &self.transcript)).into() {
            true => Ok(()),
            false => Err(Malformed::new("the server does not know the password")),
        }
    }
}

pub fn key_bytes(hash: ScramHash) -> usize {
    algorithm(hash).digest_algorithm().output_len()
}

/// The values of a message's first attributes. Any after them are extensions.
fn fields<'a, const N: usize>(message: &'a str, names: [&str; N]) -> Result<[&'a str; N], Malformed> {
    let mut parts = message.split(',');
    let values = names.map(|name| parts.next().and_then(|part| part.strip_prefix(name)).unwrap_or_default());
    match values.iter().position(|value| value.is_empty()) {
        Some(missing) => Err(Malformed::new(format!("the message lacks {}", names[missing]))),
        None => Ok(values),
    }
}

fn decode(text: &str) -> Result<Vec<u8>, Malformed> {
    BASE64.decode(text).map_err(|_| Malformed::new("a part of the message is not base64"))
}

fn algorithm(hash: ScramHash) -> hmac::Algorithm {
    if hash == ScramHash::Sha256 { hmac::HMAC_SHA256 } else { hmac::HMAC_SHA512 }
}

pub(crate) fn sign(hash: ScramHash, key: &[u8], text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm(hash), key), text.as_bytes()).as_ref().to_vec()
}

pub(crate) fn digest_of(hash: ScramHash, bytes: &[u8]) -> Vec<u8> {
    digest::digest(algorithm(hash).digest_algorithm(), bytes).as_ref().to_vec()
}

fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(one, other)| one ^ other).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example of RFC 7677, section 3.
    #[test]
    fn both_ends_match_the_example_in_the_rfc() {
        let salt = decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let salted = SaltedPassword::new(ScramHash::Sha256, &"pencil".into(), salt, 4096);
        let (attempt, first) = ScramClient::begin("user", "rOprNGfwEbeRWgbNEkqO");
        let opening = ClientFirstMessage::parse(&first).unwrap();
        let (challenge, second) = opening.challenge(salted.hash, salted.credential(), "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let proof = attempt.read_server_first(&second).unwrap().client_final_message(&salted);
        assert!(proof.ends_with(b",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(challenge.verify(&proof).unwrap().unwrap(), b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");

        let (later, _) =
            ClientFirstMessage::parse(&first).unwrap().challenge(salted.hash, salted.credential(), "other");
        assert!(later.verify(&proof).is_err(), "a proof can be replayed");
    }
}
