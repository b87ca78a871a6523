//! The settings of SASL, typed.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::kerberos::KERBEROS_MODULE;
use super::{KerberosLogin, KerberosService, LoginModule};
use crate::table::*;
use crate::{ConfigError, ConfigValues, Property, Secret, Setting};

/// The settings that name the classes with which Kafka logs in.
pub(super) const LOGIN_CLASSES: [Setting; 4] =
    [LOGIN_CLASS, LOGIN_HANDLER_CLASS, CLIENT_HANDLER_CLASS, TOKEN_RETRIEVER_CLASS];

/// A SASL mechanism that Floodmark supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SaslMechanism {
    Plain,
    Scram(ScramHash),
    OAuthBearer,
    Gssapi,
}

/// The hash function of a SCRAM mechanism, numbered as on the wire. This is stored in a positional encoding, so add
/// variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ScramHash {
    Sha256 = 1,
    Sha512 = 2,
}

/// The SASL settings of one listener.
#[derive(Clone, Debug, PartialEq)]
pub struct SaslConfig {
    /// The enabled mechanisms. There is always at least one.
    pub mechanisms: Vec<MechanismConfig>,
    /// The largest frame that is accepted before the client has logged in.
    pub max_frame_bytes: usize,
    /// How long the response to a failed login is delayed.
    pub failure_delay: Duration,
}

/// The settings of one mechanism on one listener.
#[derive(Clone, Debug, PartialEq)]
pub struct MechanismConfig {
    pub mechanism: SaslMechanism,
    /// The users and passwords given in the login module.
    pub users: BTreeMap<String, Secret>,
    /// How long a login lasts before the client must reauthenticate. `None` means no limit.
    pub max_session: Option<Duration>,
    /// How tokens are validated. This is set only for OAUTHBEARER.
    pub tokens: Option<TokenRules>,
    /// The key of the delegation tokens that can log in. Only SCRAM uses it.
    pub delegation_key: Option<Secret>,
    /// This is set only for GSSAPI.
    pub kerberos: Option<KerberosService>,
}

/// How a listener validates OAUTHBEARER tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenRules {
    /// The URL of the JSON Web Key Set that holds the signing keys.
    pub keys_url: String,
    pub refresh_interval: Duration,
    /// Empty if any audience is accepted.
    pub audiences: Vec<String>,
    /// `None` if any issuer is accepted.
    pub issuer: Option<String>,
    pub subject_claim: String,
    pub clock_skew_seconds: u64,
}

/// The credentials with which a client or node logs in.
#[derive(Clone, Debug, PartialEq)]
pub enum Login {
    Plain {
        user: String,
        password: Secret,
    },
    /// With `is_token`, the user is a delegation token's id, and the password its HMAC in base64.
    Scram {
        hash: ScramHash,
        user: String,
        password: Secret,
        is_token: bool,
    },
    Token(TokenSource),
    Kerberos(KerberosLogin),
}

/// Where a client or node gets its OAUTHBEARER token.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenSource {
    pub url: String,
    /// The OAuth client id and secret. A `file:` URL needs none.
    pub client: Option<(String, Secret)>,
    pub scope: Option<String>,
}

impl ScramHash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn from_wire(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|&hash| hash as i8 == code)
    }
}

impl SaslMechanism {
    const ALL: [Self; 5] =
        [Self::Plain, Self::Scram(ScramHash::Sha256), Self::Scram(ScramHash::Sha512), Self::OAuthBearer, Self::Gssapi];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(ScramHash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(ScramHash::Sha512) => "SCRAM-SHA-512",
            Self::OAuthBearer => "OAUTHBEARER",
            Self::Gssapi => "GSSAPI",
        }
    }

    /// The class of the login module that holds this mechanism's options.
    fn module_class(self) -> &'static str {
        match self {
            Self::Plain => "PlainLoginModule",
            Self::Scram(_) => "ScramLoginModule",
            Self::OAuthBearer => "OAuthBearerLoginModule",
            Self::Gssapi => KERBEROS_MODULE,
        }
    }

    /// Applies the settings with the prefix `listener.name.LISTENER.MECHANISM.` on top of the listener's values.
    fn scoped_values(self, listener_values: &ConfigValues, listener: &str) -> ConfigValues {
        listener_values.for_scope(&format!("{listener}.{}", self.name()))
    }
}

impl SaslConfig {
    pub(super) fn read(values: &ConfigValues, listener: &str) -> Result<Self, ConfigError> {
        let mechanisms = enabled_mechanisms(values, listener)?.into_iter();
        let mechanisms = mechanisms.map(|mechanism| MechanismConfig::read(mechanism, values, listener));
        let mechanisms = mechanisms.collect::<Result<Vec<_>, _>>()?;
        if mechanisms.is_empty() {
            return Err(values.error(&ENABLED_MECHANISMS, format!("listener {listener} needs at least one mechanism")));
        }
        Ok(Self {
            mechanisms,
            max_frame_bytes: values.get(&SASL_MAX_BYTES),
            failure_delay: values.millis(&FAILED_LOGIN_DELAY_MS),
        })
    }
}

fn enabled_mechanisms(values: &ConfigValues, listener: &str) -> Result<Vec<SaslMechanism>, ConfigError> {
    values.judge([&ENABLED_MECHANISMS])?;
    if values.is_set(&ENABLED_MECHANISMS) {
        return Ok(values.list(&ENABLED_MECHANISMS).filter_map(SaslMechanism::from_name).collect());
    }
    // Kafka's default is GSSAPI.
    let kerberos = SaslMechanism::Gssapi;
    let module = login_module(&kerberos.scoped_values(values, listener), Some(listener), kerberos)?;
    Ok(Vec::from_iter((module.class == KERBEROS_MODULE).then_some(kerberos)))
}

impl MechanismConfig {
    fn read(mechanism: SaslMechanism, listener_values: &ConfigValues, listener: &str) -> Result<Self, ConfigError> {
        let values = &mechanism.scoped_values(listener_values, listener);
        values.judge([&SERVER_HANDLER_CLASS])?;
        let module = login_module(values, Some(listener), mechanism)?;
        // Kafka ignores `user_NAME` in a SCRAM module, so SCRAM's users have a prefix that only Floodmark knows.
        let user_prefix = if mechanism == SaslMechanism::Plain { "user_" } else { "scram_user_" };
        let listed = module.options.iter();
        let listed =
            listed.filter_map(|(name, password)| Some((name.strip_prefix(user_prefix)?.to_owned(), password.clone())));
        Ok(Self {
            mechanism,
            users: own_user(&module).into_iter().chain(listed).collect(),
            delegation_key: values.text(&TOKEN_SECRET_KEY).map(Secret::from),
            kerberos: (mechanism == SaslMechanism::Gssapi)
                .then(|| KerberosService::read(values, &module))
                .transpose()?,
            max_session: Some(values.millis(&MAX_REAUTH_MS)).filter(|lifetime| !lifetime.is_zero()),
            tokens: (mechanism == SaslMechanism::OAuthBearer).then(|| TokenRules::read(values)).transpose()?,
        })
    }
}

impl TokenRules {
    fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        values.judge([&TOKEN_VALIDATOR_CLASS])?;
        let keys_url = url(values, &JWKS_URL, "OAUTHBEARER needs it, since unsigned tokens are never accepted")?;
        // Identity providers sign the tokens of many tenants and services with the same keys, so a valid signature
        // alone proves little. Require an expected issuer and audience, unless the operator waives them.
        for (expected, waiver, tokens) in [
            (&EXPECTED_ISSUER, &ALLOW_UNVERIFIED_ISSUER, "from any issuer"),
            (&EXPECTED_AUDIENCE, &ALLOW_UNVERIFIED_AUDIENCE, "for any audience"),
        ] {
            if values.list(expected).next().is_none() && !values.get::<bool>(waiver) {
                let problem = format!("OAUTHBEARER needs it, or else {}=true to accept tokens {tokens}", waiver.name);
                return Err(values.error(expected, problem));
            }
        }
        Ok(Self {
            keys_url,
            refresh_interval: values.millis(&JWKS_REFRESH_MS),
            audiences: values.list(&EXPECTED_AUDIENCE).map(str::to_owned).collect(),
            issuer: values.text(&EXPECTED_ISSUER).map(str::to_owned),
            subject_claim: values.get(&SUBJECT_CLAIM),
            clock_skew_seconds: values.get(&CLOCK_SKEW_SECONDS),
        })
    }
}

impl Login {
    pub fn mechanism(&self) -> SaslMechanism {
        match self {
            Self::Plain { .. } => SaslMechanism::Plain,
            Self::Scram { hash, .. } => SaslMechanism::Scram(*hash),
            Self::Token(_) => SaslMechanism::OAuthBearer,
            Self::Kerberos(_) => SaslMechanism::Gssapi,
        }
    }

    pub(super) fn for_node(
        values: &ConfigValues,
        listener: &str,
        mechanism_setting: &Setting,
    ) -> Result<Self, ConfigError> {
        values.judge([mechanism_setting])?;
        let chosen = match values.text(mechanism_setting) {
            Some(name) => SaslMechanism::from_name(name),
            None => enabled_mechanisms(values, listener)?.first().copied(),
        };
        let chosen =
            chosen.ok_or_else(|| values.error(mechanism_setting, format!("this node must log in to {listener}")))?;
        Self::read(chosen, &chosen.scoped_values(values, listener), Some(listener))
    }

    pub(super) fn for_client(values: &ConfigValues, mechanism: Option<&Property>) -> Result<Self, ConfigError> {
        const EXPECTED: &str = "expected PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or GSSAPI";
        let mechanism = mechanism.ok_or_else(|| ConfigError(format!("sasl.mechanism is not set: {EXPECTED}")))?;
        Self::read(SaslMechanism::from_name(&mechanism.value).ok_or_else(|| mechanism.error(EXPECTED))?, values, None)
    }

    /// `listener` is the one that a node logs in to, and `None` for a client.
    fn read(mechanism: SaslMechanism, values: &ConfigValues, listener: Option<&str>) -> Result<Self, ConfigError> {
        values.judge(&LOGIN_CLASSES)?;
        let module = login_module(values, listener, mechanism)?;
        let own_user = || {
            let problem = format!("logging in by {} requires a username and a password", mechanism.name());
            own_user(&module).ok_or_else(|| values.error(&JAAS_CONFIG, problem))
        };
        match mechanism {
            SaslMechanism::Plain => own_user().map(|(user, password)| Self::Plain { user, password }),
            SaslMechanism::Scram(hash) => {
                let is_token = module.option("tokenauth") == Some("true");
                own_user().map(|(user, password)| Self::Scram { hash, user, password, is_token })
            }
            SaslMechanism::OAuthBearer => TokenSource::read(values, &module).map(Self::Token),
            SaslMechanism::Gssapi => KerberosLogin::read(values, &module).map(Self::Kerberos),
        }
    }
}

impl TokenSource {
    fn read(values: &ConfigValues, module: &LoginModule) -> Result<Self, ConfigError> {
        let url = url(values, &TOKEN_URL, "logging in by OAUTHBEARER requires a source of tokens")?;
        let setting_or_option = |setting, option| values.text(setting).or_else(|| module.option(option));
        let client = setting_or_option(&OAUTH_CLIENT_ID, "clientId")
            .zip(setting_or_option(&OAUTH_CLIENT_SECRET, "clientSecret"));
        if client.is_none() && !url.starts_with("file:") {
            return Err(values.error(&TOKEN_URL, "a token endpoint requires a client id and a client secret"));
        }
        let client = client.map(|(id, secret)| (id.to_owned(), secret.into()));
        Ok(Self { url, client, scope: setting_or_option(&OAUTH_SCOPE, "scope").map(str::to_owned) })
    }
}

/// Finds the login module for a mechanism: in a `sasl.jaas.config` with a listener's prefix, or else in the JAAS file, or
/// else in a `sasl.jaas.config` without a prefix.
fn login_module(
    values: &ConfigValues,
    listener: Option<&str>,
    mechanism: SaslMechanism,
) -> Result<LoginModule, ConfigError> {
    const EXPECTED: &str =
        "expected Kafka's PlainLoginModule, ScramLoginModule or OAuthBearerLoginModule, or Krb5LoginModule";
    let is_known = |module: &LoginModule| SaslMechanism::ALL.iter().any(|known| known.module_class() == module.class);
    if !values.is_scoped(&JAAS_CONFIG)
        && let Some((file, listener)) = values.jaas_file.as_deref().zip(listener)
        && let Some(modules) = file.as_ref().map_err(Clone::clone)?.for_listener(listener)
    {
        // Kafka's password modules stand in for each other, so a section may have only one of them.
        let of_mechanism = modules.iter().find(|module| module.class == mechanism.module_class());
        let module = of_mechanism.or_else(|| modules.iter().find(|module| is_known(module)));
        return module.cloned().ok_or_else(|| values.error(&JAAS_FILE, format!("for listener {listener}, {EXPECTED}")));
    }
    let Some(text) = values.text(&JAAS_CONFIG) else { return Ok(LoginModule::default()) };
    let module = LoginModule::parse(text).map_err(|problem| values.error(&JAAS_CONFIG, problem))?;
    if is_known(&module) { Ok(module) } else { Err(values.error(&JAAS_CONFIG, EXPECTED)) }
}

/// Returns the `username` and `password` options, with which this node or client logs in.
fn own_user(module: &LoginModule) -> Option<(String, Secret)> {
    Some((module.options.get("username")?.expose().to_owned(), module.options.get("password")?.clone()))
}

/// Reads a required URL.
fn url(values: &ConfigValues, setting: &Setting, missing_message: &str) -> Result<String, ConfigError> {
    let url = values.text(setting).ok_or_else(|| values.error(setting, missing_message))?;
    if !["file:", "http://", "https://"].iter().any(|scheme| url.starts_with(scheme)) {
        return Err(values.error(setting, "expected a file:, http: or https: URL"));
    }
    Ok(url.to_owned())
}
