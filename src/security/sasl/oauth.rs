//! OAUTHBEARER (RFC 7628), with JWTs that are verified against a JSON Web Key Set (KIP-768).

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{Secret, TlsStore, TokenRules};
use floodmark_host::Host;
use floodmark_wire::Malformed;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use serde_json::Value;

use super::tokens::OAuthEndpoint;
use super::{check_authorization_id, jwt_signatures, split_gs2_header, utf8};
use crate::reloadable::{FILE_CHECK_INTERVAL, RawContent, Reloadable};

/// The minimum time between fetches caused by an unknown key id, since any unauthenticated client can send one.
const UNKNOWN_KEY_REFETCH_INTERVAL: Duration = Duration::from_secs(1);
const UNKNOWN_KEY_FETCH_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a login waits for a routine refresh of the keys before it uses the old ones.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(100);

/// The public keys that verify tokens, each with its key id.
type SigningKeys = Vec<(Option<String>, DecodingKey)>;

/// Validates the tokens of one listener.
pub struct TokenValidator {
    rules: TokenRules,
    keys: Arc<Reloadable<SigningKeys>>,
}

/// The user that a valid token names, and how long the token remains valid.
pub struct VerifiedToken {
    pub user: String,
    pub time_left: Duration,
}

/// Builds the client's first message.
pub fn message(token: &Secret) -> Vec<u8> {
    format!("n,,\x01auth=Bearer {}\x01\x01", token.expose()).into()
}

/// Parses the client's first message into its token and authorization id. Extensions are ignored.
pub fn parse(message: &[u8]) -> Result<(Secret, Option<String>), Malformed> {
    let (_, authorization_id, pairs) = split_gs2_header(utf8(message)?)?;
    match pairs.split('\x01').find_map(|pair| pair.strip_prefix("auth=")?.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok((token.trim().into(), authorization_id)),
        _ => Err(Malformed::new("the message holds no bearer token")),
    }
}

impl TokenValidator {
    /// Loads the signing keys, blocking. A key file must be readable now, but a key server may be down and is retried
    /// later.
    pub fn open(rules: &TokenRules, truststore: Option<&TlsStore>) -> Result<Self, String> {
        jwt_signatures::install_provider();
        let endpoint = OAuthEndpoint::new(&rules.keys_url, truststore)?;
        let mut rules = rules.clone();
        let is_file = endpoint.is_file();
        let name = endpoint.to_string();
        let parse = move |content: &RawContent| parse_keys(&content[0]).map_err(|problem| format!("{name}: {problem}"));
        let keys = Reloadable::new("the keys that sign tokens".to_owned(), move || Ok(vec![endpoint.fetch()?]), parse);
        match keys.load() {
            Err(problem) if is_file => return Err(problem),
            Err(problem) => tracing::warn!("no token is accepted until the signing keys can be fetched: {problem}"),
            Ok(_) if is_file => rules.refresh_interval = FILE_CHECK_INTERVAL,
            Ok(_) => {}
        }
        Ok(Self { rules, keys })
    }

    /// Verifies a token's signature and claims. No error message quotes the token.
    pub async fn check(
        &self,
        host: &Host,
        token: &Secret,
        authorization_id: Option<&str>,
    ) -> Result<VerifiedToken, String> {
        let header = jsonwebtoken::decode_header(token.expose()).map_err(|_| "it is not a signed JWT")?;
        let is_candidate =
            |(id, _): &&(Option<String>, DecodingKey)| header.kid.is_none() || id.is_none() || *id == header.kid;
        let mut keys = self
            .keys
            .reload_if_older_than(self.rules.refresh_interval, REFRESH_TIMEOUT, host)
            .await
            .unwrap_or_default();
        if !keys.iter().any(|key| is_candidate(&key)) {
            keys = self
                .keys
                .reload_if_older_than(UNKNOWN_KEY_REFETCH_INTERVAL, UNKNOWN_KEY_FETCH_TIMEOUT, host)
                .await
                .unwrap_or_default();
        }
        let mut decoded = Err("its key is not among those of sasl.oauthbearer.jwks.endpoint.url".to_owned());
        for (_, key) in keys.iter().filter(is_candidate) {
            decoded = jsonwebtoken::decode::<Value>(token.expose(), key, &self.validation(header.alg))
                .map_err(|error| describe(error.kind()));
            if decoded.is_ok() {
                break;
            }
        }
        let claims = decoded?.claims;
        let claim = &self.rules.subject_claim;
        let user = claims[claim].as_str().map(str::trim).filter(|name| !name.is_empty());
        let user = user.ok_or_else(|| format!("it has no claim {claim:?}"))?.to_owned();
        check_authorization_id(&user, authorization_id).map_err(|problem| problem.to_string())?;
        let seconds_left = claims["exp"].as_f64().unwrap_or_default() - host.wall_clock_ms() as f64 / 1000.0;
        // A token that has expired, but is within the allowed clock skew, still gets a session of one second.
        Ok(VerifiedToken { user, time_left: Duration::from_secs_f64(seconds_left.clamp(1.0, 1e9)) })
    }

    fn validation(&self, algorithm: jsonwebtoken::Algorithm) -> Validation {
        let TokenRules { audiences, issuer, clock_skew_seconds, .. } = &self.rules;
        let mut validation = Validation::new(algorithm);
        validation.leeway = *clock_skew_seconds;
        validation.validate_nbf = true;
        validation.validate_aud = !audiences.is_empty();
        if !audiences.is_empty() {
            validation.set_audience(audiences);
            validation.required_spec_claims.insert("aud".to_owned());
        }
        if let Some(issuer) = issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".to_owned());
        }
        validation
    }
}

fn describe(error: &jsonwebtoken::errors::ErrorKind) -> String {
    use jsonwebtoken::errors::ErrorKind::*;
    match error {
        ExpiredSignature => "it has expired".to_owned(),
        ImmatureSignature => "it is not valid yet".to_owned(),
        InvalidAudience => "its audience is not in sasl.oauthbearer.expected.audience".to_owned(),
        InvalidIssuer => "its issuer is not sasl.oauthbearer.expected.issuer".to_owned(),
        InvalidRsaKey(problem) => format!("the issuer's RSA key {problem}"),
        MissingRequiredClaim(claim) => format!("it has no claim {claim:?}"),
        _ => "its signature or its form is wrong".to_owned(),
    }
}

/// Parses a JSON Web Key Set. Keys of unknown types are skipped. So are symmetric keys, since anyone who can read the
/// set could sign tokens with them.
fn parse_keys(content: &[u8]) -> Result<SigningKeys, String> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    let set: Value = serde_json::from_slice(content).map_err(|error| format!("it is not JSON: {error}"))?;
    let keys =
        set["keys"].as_array().into_iter().flatten().filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
    let is_signing_key = |key: &Jwk| {
        !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
            && key.common.public_key_use != Some(PublicKeyUse::Encryption)
    };
    let keys = SigningKeys::from_iter(
        keys.filter(is_signing_key)
            .filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))),
    );
    if keys.is_empty() { Err("it lists no public key for signatures under \"keys\"".to_owned()) } else { Ok(keys) }
}
