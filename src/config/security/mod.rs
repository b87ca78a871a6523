//! Typed security settings: TLS and SASL for each end of a connection, and authorization.

mod jaas;
mod kerberos;
mod sasl;
mod tls;

use std::collections::BTreeSet;
use std::time::Duration;

pub use jaas::{JaasFile, LoginModule};
pub use kerberos::{KerberosLogin, KerberosService};
pub use sasl::{Login, MechanismConfig, SaslConfig, SaslMechanism, ScramHash, TokenRules, TokenSource};
pub use tls::{ClientAuth, TlsConfig, TlsStore, TlsStoreSource};

use crate::table::*;
use crate::{ConfigError, ConfigValues, Findings, Properties, Property, Secret, Setting, providers};

/// One of Kafka's four security protocols. The default is PLAINTEXT.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SecurityProtocol {
    pub has_tls: bool,
    pub has_sasl: bool,
}

/// The security settings of a listener.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerSecurity {
    pub tls: Option<TlsConfig>,
    pub sasl: Option<SaslConfig>,
    /// How long the TLS handshake and the SASL login may take together.
    pub setup_timeout: Duration,
}

/// The security settings for outgoing connections, of a client or of a node that connects to another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientSecurity {
    pub tls: Option<TlsConfig>,
    pub login: Option<Login>,
}

/// The settings of authorization.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct AccessConfig {
    pub enforces_acls: bool,
    /// The principals that bypass ACLs, each in the form `User:NAME`.
    pub super_users: BTreeSet<String>,
    /// The value of `allow.everyone.if.no.acl.found`.
    pub allows_without_acl: bool,
    /// `None` if there are no delegation tokens.
    pub delegation_tokens: Option<DelegationTokenConfig>,
}

/// The settings of delegation tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DelegationTokenConfig {
    pub secret_key: Secret,
    pub expiry_ms: i64,
    pub max_lifetime_ms: i64,
    pub check_interval: Duration,
}

impl SecurityProtocol {
    pub(crate) const NAMES: &str = "PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL";

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        let (has_tls, has_sasl) = match name.to_ascii_uppercase().as_str() {
            "PLAINTEXT" => (false, false),
            "SSL" => (true, false),
            "SASL_PLAINTEXT" => (false, true),
            "SASL_SSL" => (true, true),
            _ => return None,
        };
        Some(Self { has_tls, has_sasl })
    }
}

impl ServerSecurity {
    /// `values` are those of the listener.
    pub(crate) fn read(
        values: &ConfigValues,
        listener: &str,
        protocol: SecurityProtocol,
        findings: &mut Findings,
    ) -> Option<Self> {
        let tls = findings
            .keep_error(protocol.has_tls.then(|| TlsConfig::for_listener(values, listener, protocol)).transpose());
        let sasl = findings.keep_error(protocol.has_sasl.then(|| SaslConfig::read(values, listener)).transpose());
        Some(Self { tls: tls?, sasl: sasl?, setup_timeout: values.millis(&SETUP_TIMEOUT_MS) })
    }

    pub fn protocol(&self) -> SecurityProtocol {
        SecurityProtocol { has_tls: self.tls.is_some(), has_sasl: self.sasl.is_some() }
    }

    /// Whether every client must authenticate, by SASL or with a certificate.
    pub fn authenticates(&self) -> bool {
        self.sasl.is_some() || self.tls.as_ref().is_some_and(|tls| tls.client_auth == ClientAuth::Required)
    }
}

impl ClientSecurity {
    /// Reads the settings with which this node connects to the listener of this name on other nodes.
    pub(crate) fn for_node(
        values: &ConfigValues,
        listener: &str,
        protocol: SecurityProtocol,
        mechanism_setting: &Setting,
    ) -> Result<Self, ConfigError> {
        let values = values.for_scope(listener);
        Ok(Self {
            tls: protocol.has_tls.then(|| TlsConfig::read(&values, protocol)).transpose()?,
            login: protocol.has_sasl.then(|| Login::for_node(&values, listener, mechanism_setting)).transpose()?,
        })
    }

    /// Reads a Kafka client's properties. Also returns the properties that were not used.
    pub fn from_client_properties(properties: &Properties) -> Result<(Self, Vec<Property>), ConfigError> {
        let mut properties = properties.clone();
        if let Some(problem) = providers::fill_in_references(&mut properties).into_iter().next() {
            return Err(problem);
        }
        let mut values = ConfigValues::default();
        let mut protocol = SecurityProtocol::default();
        let mut mechanism = None;
        let mut unused = Vec::new();
        for property in properties.iter() {
            let key = property.key.as_str();
            let value = property.value.as_str();
            if key == "security.protocol" {
                let unknown = || property.error(format_args!("expected {}", SecurityProtocol::NAMES));
                protocol = SecurityProtocol::from_name(value).ok_or_else(unknown)?;
            } else if key == "sasl.mechanism" {
                mechanism = Some(property);
            } else if let Some(setting) = CHANNEL_SETTINGS.iter().find(|known| known.name == key && is_for_clients(key))
            {
                values.set(setting.name, setting, property)?;
            } else if !key.starts_with(CONFIG_PROVIDERS.name) {
                unused.push(property);
            }
        }
        let security = Self {
            tls: protocol.has_tls.then(|| TlsConfig::read(&values, protocol)).transpose()?,
            login: protocol.has_sasl.then(|| Login::for_client(&values, mechanism)).transpose()?,
        };
        // TLS and SASL settings also count as unused if `security.protocol` does not include that layer.
        let is_unused =
            |key: &str| key.starts_with("ssl.") && !protocol.has_tls || key.starts_with("sasl.") && !protocol.has_sasl;
        unused.retain(|property| !is_unused(&property.key));
        unused.extend(properties.iter().filter(|property| is_unused(&property.key)));
        Ok((security, unused.into_iter().cloned().collect()))
    }
}

/// Whether a TLS or SASL setting applies to the connecting end.
fn is_for_clients(key: &str) -> bool {
    let login_settings =
        [JAAS_CONFIG, TOKEN_URL, OAUTH_CLIENT_ID, OAUTH_CLIENT_SECRET, OAUTH_SCOPE, KERBEROS_SERVICE_NAME];
    key.starts_with("ssl.") && ![CLIENT_AUTH.name, MAPPING_RULES.name].contains(&key)
        || login_settings.iter().chain(&sasl::LOGIN_CLASSES).any(|setting| setting.name == key)
}

impl AccessConfig {
    pub(crate) fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        let listed = values.text(&SUPER_USERS).unwrap_or_default().split(';').map(str::trim);
        let super_users = BTreeSet::from_iter(listed.filter(|name| !name.is_empty()).map(str::to_owned));
        if let Some(invalid) = super_users.iter().find(|name| !name.starts_with("User:") || name.contains(",User:")) {
            return Err(values.error(&SUPER_USERS, format!("{invalid:?} is not User:NAME; semicolons separate them")));
        }
        Ok(Self {
            enforces_acls: values.is_set(&AUTHORIZER),
            super_users,
            allows_without_acl: values.get(&ALLOW_WITHOUT_ACL),
            delegation_tokens: DelegationTokenConfig::read(values),
        })
    }
}

impl DelegationTokenConfig {
    fn read(values: &ConfigValues) -> Option<Self> {
        Some(Self {
            secret_key: values.text(&TOKEN_SECRET_KEY)?.into(),
            expiry_ms: values.get(&TOKEN_EXPIRY_MS),
            max_lifetime_ms: values.get(&TOKEN_MAX_LIFETIME_MS),
            check_interval: values.millis(&TOKEN_CHECK_INTERVAL_MS),
        })
    }
}
