//! How each end of a connection secures it, and who may then do what.

mod jaas;
mod sasl;
mod tls;

use std::collections::BTreeSet;
use std::time::Duration;

pub use sasl::{Login, MechanismConfig, SaslConfig, SaslMechanism, ScramHash, TokenRules, TokenSource};
pub use tls::{ClientAuth, TlsConfig, TlsStore, TlsStoreSource};

use crate::table::*;
use crate::{ConfigError, ConfigValues, Properties, Property, Setting, kafka_only};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SecurityProtocol {
    pub has_tls: bool,
    pub has_sasl: bool,
}

/// The listening end.
#[derive(Clone, Debug)]
pub struct ServerSecurity {
    pub tls: Option<TlsConfig>,
    pub sasl: Option<SaslConfig>,
    pub setup_timeout: Duration,
}

/// The dialling end: a client, or a node that reaches another.
#[derive(Clone, Debug, Default)]
pub struct ClientSecurity {
    pub tls: Option<TlsConfig>,
    pub login: Option<Login>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct AccessConfig {
    pub enforces_acls: bool,
    /// Each is `User:` and a name.
    pub super_users: BTreeSet<String>,
    pub allows_without_acl: bool,
}

impl SecurityProtocol {
    pub(crate) const NAMES: &str = "PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL";

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        let index = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
            .iter()
            .position(|each| each.eq_ignore_ascii_case(name))?;
        Some(Self { has_tls: index % 2 == 1, has_sasl: index >= 2 })
    }
}

impl ServerSecurity {
    pub(crate) fn read(values: &ConfigValues, listener: &str, protocol: SecurityProtocol) -> Result<Self, ConfigError> {
        let values = values.for_scope(listener);
        Ok(Self {
            tls: protocol.has_tls.then(|| TlsConfig::for_listener(&values, listener, protocol)).transpose()?,
            sasl: protocol.has_sasl.then(|| SaslConfig::read(&values, listener)).transpose()?,
            setup_timeout: values.millis(&SETUP_TIMEOUT_MS),
        })
    }

    /// Whether nobody gets in without showing who they are.
    pub fn authenticates(&self) -> bool {
        self.sasl.is_some() || self.tls.as_ref().is_some_and(|tls| tls.client_auth == ClientAuth::Required)
    }
}

impl ClientSecurity {
    /// For dialling the listener of this name on other nodes. `choice` is the setting that names the mechanism.
    pub(crate) fn for_node(
        values: &ConfigValues,
        listener: &str,
        protocol: SecurityProtocol,
        choice: &Setting,
    ) -> Result<Self, ConfigError> {
        let values = values.for_scope(listener);
        Ok(Self {
            tls: protocol.has_tls.then(|| TlsConfig::read(&values, protocol)).transpose()?,
            login: protocol.has_sasl.then(|| Login::for_node(&values, listener, choice)).transpose()?,
        })
    }

    /// Reads a Kafka client's properties, and returns those that are not about security.
    pub fn from_client_properties(properties: &Properties) -> Result<(Self, Vec<&Property>), ConfigError> {
        let (mut values, mut protocol, mut mechanism, mut others) =
            (ConfigValues::default(), SecurityProtocol::default(), None, vec![]);
        for property in properties.iter() {
            let (key, value) = (property.key.as_str(), property.value.as_str());
            if key == "security.protocol" {
                let unknown = || property.error(format_args!("expected {}", SecurityProtocol::NAMES));
                protocol = SecurityProtocol::from_name(value).ok_or_else(unknown)?;
            } else if key == "sasl.mechanism" {
                mechanism = Some(property);
            } else if let Some(setting) = CHANNEL_SETTINGS.iter().find(|each| each.name == key && is_for_clients(key)) {
                values.set(setting.name, setting, property)?;
            } else if let Some(problem) = kafka_only::unsupported_reason(key, value) {
                return Err(property.error(problem));
            } else if !kafka_only::is_built_in_class(value) {
                others.push(property);
            }
        }
        let security = Self {
            tls: protocol.has_tls.then(|| TlsConfig::read(&values, protocol)).transpose()?,
            login: protocol.has_sasl.then(|| Login::for_client(&values, mechanism)).transpose()?,
        };
        let is_unused =
            |key: &str| key.starts_with("ssl.") && !protocol.has_tls || key.starts_with("sasl.") && !protocol.has_sasl;
        others.retain(|property| !is_unused(&property.key));
        others.extend(properties.iter().filter(|property| is_unused(&property.key)));
        Ok((security, others))
    }
}

fn is_for_clients(key: &str) -> bool {
    let of_logins = [JAAS_CONFIG, TOKEN_URL, OAUTH_CLIENT_ID, OAUTH_CLIENT_SECRET, OAUTH_SCOPE];
    key.starts_with("ssl.") && ![CLIENT_AUTH.name, MAPPING_RULES.name].contains(&key)
        || of_logins.iter().any(|setting| setting.name == key)
}

impl AccessConfig {
    pub(crate) fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        let listed = values.text(&SUPER_USERS).unwrap_or_default().split(';').map(str::trim);
        let super_users = BTreeSet::from_iter(listed.filter(|name| !name.is_empty()).map(str::to_owned));
        if let Some(odd) = super_users.iter().find(|name| !name.starts_with("User:") || name.contains(",User:")) {
            return Err(values.error(&SUPER_USERS, format!("{odd:?} is not User:NAME; semicolons separate them")));
        }
        Ok(Self {
            enforces_acls: values.is_set(&AUTHORIZER),
            super_users,
            allows_without_acl: values.get(&ALLOW_WITHOUT_ACL),
        })
    }
}
