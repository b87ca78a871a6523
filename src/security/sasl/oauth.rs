//! OAUTHBEARER (RFC 7628), with tokens that are signed by a key of a JWKS (KIP-768).

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{Secret, TlsStore, TokenRules};
use floodmark_host::Host;
use floodmark_wire::Malformed;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use serde_json::Value;

use super::tokens::OAuthEndpoint;
use super::{check_authorization_id, split_gs2_header, utf8};
use crate::reloadable::{FILE_CHECK_INTERVAL, RawContent, Reloadable};

/// Anybody can name a key that is not known, and so have the keys fetched. It happens no more often than this.
const UNKNOWN_KEY_REFETCH_INTERVAL: Duration = Duration::from_secs(1);
const UNKNOWN_KEY_FETCH_TIMEOUT: Duration = Duration::from_secs(3);
/// Keys that are merely old are waited for only this long.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(100);

/// Each with its id.
type SigningKeys = Vec<(Option<String>, DecodingKey)>;

pub struct TokenValidator {
    rules: TokenRules,
    keys: Arc<Reloadable<SigningKeys>>,
}

pub struct VerifiedToken {
    pub user: String,
    pub time_left: Duration,
}

pub fn message(token: &Secret) -> Vec<u8> {
    format!("n,,\x01auth=Bearer {}\x01\x01", token.expose()).into()
}

/// The token, and the name to act as. Extensions are passed over.
pub fn parse(message: &[u8]) -> Result<(Secret, Option<String>), Malformed> {
    let (_, acts_as, pairs) = split_gs2_header(utf8(message)?)?;
    match pairs.split('\x01').find_map(|pair| pair.strip_prefix("auth=")?.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok((token.trim().into(), acts_as)),
        _ => Err(Malformed::new("the message holds no bearer token")),
    }
}

impl TokenValidator {
    /// Blocks. A file must be there, and a server may be down for now.
    pub fn open(rules: &TokenRules, truststore: Option<&TlsStore>) -> Result<Self, String> {
        let (location, mut rules) = (OAuthEndpoint::new(&rules.keys_url, truststore)?, rules.clone());
        let (is_file, name) = (location.is_file(), location.to_string());
        let parse = move |content: &RawContent| parse_keys(&content[0]).map_err(|problem| format!("{name}: {problem}"));
        let keys = Reloadable::new("the keys that sign tokens".to_owned(), move || Ok(vec![location.fetch()?]), parse);
        match keys.load() {
            Err(problem) if is_file => return Err(problem),
            Err(problem) => tracing::warn!("no token is accepted until there are keys to check it with: {problem}"),
            Ok(_) if is_file => rules.refresh_interval = FILE_CHECK_INTERVAL,
            Ok(_) => {}
        }
        Ok(Self { rules, keys })
    }

    /// No error quotes the token.
    pub async fn check(&self, host: &Host, token: &Secret, acts_as: Option<&str>) -> Result<VerifiedToken, String> {
        let header = jsonwebtoken::decode_header(token.expose()).map_err(|_| "it is not a signed JWT")?;
        let is_named =
            |(id, _): &&(Option<String>, DecodingKey)| header.kid.is_none() || id.is_none() || *id == header.kid;
        let mut keys = self
            .keys
            .reload_if_older_than(self.rules.refresh_interval, REFRESH_TIMEOUT, host)
            .await
            .unwrap_or_default();
        if !keys.iter().any(|key| is_named(&key)) {
            keys = self
                .keys
                .reload_if_older_than(UNKNOWN_KEY_REFETCH_INTERVAL, UNKNOWN_KEY_FETCH_TIMEOUT, host)
                .await
                .unwrap_or_default();
        }
        let mut outcome = Err("its key is not among those of sasl.oauthbearer.jwks.endpoint.url".to_owned());
        for (_, key) in keys.iter().filter(is_named) {
            let decoded = || jsonwebtoken::decode::<Value>(token.expose(), key, &self.validation(header.alg));
            outcome = outcome.or_else(|_| decoded().map_err(|error| describe(error.kind())));
        }
        let (claims, claim) = (outcome?.claims, &self.rules.subject_claim);
        let user = claims[claim].as_str().map(str::trim).filter(|name| !name.is_empty());
        let user = user.ok_or_else(|| format!("it has no claim {claim:?}"))?.to_owned();
        check_authorization_id(&user, acts_as).map_err(|problem| problem.to_string())?;
        let seconds_left = claims["exp"].as_f64().unwrap_or_default() - host.wall_clock_ms() as f64 / 1000.0;
        // One that only the allowance for clocks lets in still gets a moment.
        Ok(VerifiedToken { user, time_left: Duration::from_secs_f64(seconds_left.clamp(1.0, 1e9)) })
    }

    fn validation(&self, algorithm: jsonwebtoken::Algorithm) -> Validation {
        let (TokenRules { audiences, issuer, clock_skew_seconds, .. }, mut validation) =
            (&self.rules, Validation::new(algorithm));
        (validation.leeway, validation.validate_nbf) = (*clock_skew_seconds, true);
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
        MissingRequiredClaim(claim) => format!("it has no claim {claim:?}"),
        _ => "its signature or its form is wrong".to_owned(),
    }
}

/// Those of a kind that is not known are passed over, and so are shared secrets, which a JWKS would give away.
fn parse_keys(content: &[u8]) -> Result<SigningKeys, String> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    let set: Value = serde_json::from_slice(content).map_err(|error| format!("it is not JSON: {error}"))?;
    let keys =
        set["keys"].as_array().into_iter().flatten().filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
    let signs = |key: &Jwk| {
        !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
            && key.common.public_key_use != Some(PublicKeyUse::Encryption)
    };
    let keys = SigningKeys::from_iter(
        keys.filter(signs).filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))),
    );
    if keys.is_empty() { Err("it lists no public key for signatures under \"keys\"".to_owned()) } else { Ok(keys) }
}
