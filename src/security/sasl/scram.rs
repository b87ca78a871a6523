//! SCRAM (RFC 5802), for both the client and the server. As in Kafka, a password is used as it is, without SASLprep.
//!
//! A login takes four messages: client-first, server-first (the challenge), client-final (the proof), and server-final.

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

/// The iteration counts that a stored credential may have, as in Kafka.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;
/// The most iterations that a client performs, so that a hostile server cannot keep it busy indefinitely.
const MAX_CLIENT_ITERATIONS: u32 = 1 << 20;
/// The header that a client sends: no channel binding, and no authorization id.
const GS2_HEADER: &str = "n,,";
/// What a client adds to its first message to log in with a delegation token.
const TOKEN_EXTENSION: &str = "tokenauth=true";

/// What a server stores in place of a password.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScramCredential {
    pub iterations: u32,
    pub salt: Vec<u8>,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

/// A password after PBKDF2. This is as secret as the password, since a client that has it can log in.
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
    /// Hashes a password. This takes milliseconds of CPU, so run it as a blocking job.
    pub fn new(hash: ScramHash, password: &Secret, salt: Vec<u8>, iterations: u32) -> Self {
        let algorithm = if hash == ScramHash::Sha256 { pbkdf2::PBKDF2_HMAC_SHA256 } else { pbkdf2::PBKDF2_HMAC_SHA512 };
        let mut key = vec![0; key_bytes(hash)];
        let count = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(algorithm, count, &salt, password.expose().as_bytes(), &mut key);
        Self { hash, iterations, salt, key }
    }

    pub fn credential(&self) -> ScramCredential {
        let stored_key = digest_of(self.hash, &self.client_key());
        let server_key = sign(self.hash, &self.key, "Server Key");
        ScramCredential { iterations: self.iterations, salt: self.salt.clone(), stored_key, server_key }
    }

    fn client_key(&self) -> Vec<u8> {
        sign(self.hash, &self.key, "Client Key")
    }
}

impl ScramCredential {
    /// Returns a credential that no password matches, so that an unknown user looks like a real one to the client.
    pub(crate) fn decoy(salt: Vec<u8>) -> Self {
        Self { iterations: *ITERATIONS.start(), salt, stored_key: Vec::new(), server_key: Vec::new() }
    }

    /// Whether `password` is right. This takes milliseconds of CPU, so run it as a blocking job.
    pub(crate) fn matches_password(&self, hash: ScramHash, password: &Secret) -> bool {
        SaltedPassword::new(hash, password, self.salt.clone(), self.iterations)
            .credential()
            .stored_key
            .ct_eq(&self.stored_key)
            .into()
    }
}

/// A client's first message, as parsed by the server.
pub struct ClientFirstMessage {
    pub user: String,
    /// Whether `user` is the id of a delegation token.
    pub is_token: bool,
    header: String,
    /// The message without its GS2 header.
    bare: String,
    nonce: String,
}

/// The server's state while it waits for the client's proof.
pub struct ScramChallenge {
    pub user: String,
    pub is_token: bool,
    hash: ScramHash,
    credential: ScramCredential,
    header: String,
    nonce: String,
    /// The messages so far, which begin the RFC's `AuthMessage`.
    transcript: String,
}

impl ClientFirstMessage {
    pub fn parse(message: &[u8]) -> Result<Self, Malformed> {
        let (header, authorization_id, bare) = split_gs2_header(utf8(message)?)?;
        let [user, nonce] = fields(bare, ["n=", "r="])?;
        let is_token = bare.split(',').any(|extension| extension == TOKEN_EXTENSION);
        let user = unescape(user)?;
        check_authorization_id(&user, authorization_id.as_deref())?;
        Ok(Self { user, is_token, header: header.to_owned(), bare: bare.to_owned(), nonce: nonce.to_owned() })
    }

    /// Returns the server's state, and the server-first message to send.
    pub fn challenge(
        self,
        hash: ScramHash,
        credential: ScramCredential,
        server_nonce: &str,
    ) -> (ScramChallenge, Vec<u8>) {
        let Self { user, is_token, header, bare, nonce } = self;
        let salt = BASE64.encode(&credential.salt);
        let nonce = nonce + server_nonce;
        let message = format!("r={nonce},s={salt},i={}", credential.iterations);
        (
            ScramChallenge { user, is_token, hash, credential, header, nonce, transcript: format!("{bare},{message}") },
            message.into(),
        )
    }
}

impl ScramChallenge {
    /// Checks the client's proof. Returns the server-final message, or `None` if the proof is wrong.
    pub fn verify(&self, message: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let (without_proof, proof) =
            utf8(message)?.rsplit_once(",p=").ok_or(Malformed::new("the message has no proof"))?;
        let [binding, nonce] = fields(without_proof, ["c=", "r="])?;
        // Compare only the end of the nonce: librdkafka before 2.6.1 prepends its own nonce a second time.
        if decode(binding)? != self.header.as_bytes() || !nonce.ends_with(&self.nonce) {
            return Err(Malformed::new("the message does not answer the challenge"));
        }
        let ScramCredential { stored_key, server_key, .. } = &self.credential;
        let transcript = format!("{},{without_proof}", self.transcript);
        let proof = decode(proof)?;
        let client_signature = sign(self.hash, stored_key, &transcript);
        let client_key = xor(&proof, &client_signature);
        let key_matches = bool::from(digest_of(self.hash, &client_key).ct_eq(stored_key));
        if !key_matches || proof.len() != client_signature.len() {
            return Ok(None);
        }
        let server_signature = sign(self.hash, server_key, &transcript);
        Ok(Some(format!("v={}", BASE64.encode(server_signature)).into()))
    }
}

/// The client's state after it has sent its first message.
pub struct ScramClient {
    bare: String,
    nonce: String,
}

/// A server's first message, as parsed by the client.
pub struct ServerFirstMessage {
    pub salt: Vec<u8>,
    pub iterations: u32,
    client_final_without_proof: String,
    /// The RFC's `AuthMessage`, which both sides sign.
    transcript: String,
}

impl ScramClient {
    /// Returns the client's state, and the client-first message to send.
    pub fn begin(user: &str, nonce: &str, is_token: bool) -> (Self, Vec<u8>) {
        let extension = if is_token { format!(",{TOKEN_EXTENSION}") } else { String::new() };
        let bare = format!("n={},r={nonce}{extension}", user.replace('=', "=3D").replace(',', "=2C"));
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
        let without_proof = format!("c={},r={nonce}", BASE64.encode(GS2_HEADER));
        Ok(ServerFirstMessage {
            salt: decode(salt)?,
            iterations,
            transcript: format!("{},{message},{without_proof}", self.bare),
            client_final_without_proof: without_proof,
        })
    }
}

impl ServerFirstMessage {
    pub fn client_final_message(&self, salted: &SaltedPassword) -> Vec<u8> {
        let signature = sign(salted.hash, &salted.credential().stored_key, &self.transcript);
        format!("{},p={}", self.client_final_without_proof, BASE64.encode(xor(&salted.client_key(), &signature))).into()
    }

    /// Checks that the server's final message proves that it holds the user's credential.
    pub fn verify_server_final(&self, salted: &SaltedPassword, message: &[u8]) -> Result<(), Malformed> {
        let [signature] = fields(utf8(message)?, ["v="])?;
        let expected = sign(salted.hash, &salted.credential().server_key, &self.transcript);
        if bool::from(decode(signature)?.ct_eq(&expected)) {
            Ok(())
        } else {
            Err(Malformed::new("the server does not know the password"))
        }
    }
}

/// The length of a salted password, and of each key derived from it.
pub fn key_bytes(hash: ScramHash) -> usize {
    algorithm(hash).digest_algorithm().output_len()
}

/// Returns the values of a message's leading attributes, which must have these names in this order. Any further
/// attributes are extensions, and are ignored.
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

/// Computes the HMAC of `text`.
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
        let (client, first) = ScramClient::begin("user", "rOprNGfwEbeRWgbNEkqO", false);
        let client_first = ClientFirstMessage::parse(&first).unwrap();
        let (challenge, second) =
            client_first.challenge(salted.hash, salted.credential(), "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let proof = client.read_server_first(&second).unwrap().client_final_message(&salted);
        assert!(proof.ends_with(b",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(challenge.verify(&proof).unwrap().unwrap(), b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");

        let (later, _) =
            ClientFirstMessage::parse(&first).unwrap().challenge(salted.hash, salted.credential(), "other");
        assert!(later.verify(&proof).is_err(), "a replayed proof must be refused");
    }
}
