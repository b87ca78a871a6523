//! The settings of TLS, typed.

use std::path::PathBuf;

use super::SecurityProtocol;
use crate::table::*;
use crate::{ConfigError, ConfigValues, Secret, Setting};

/// The TLS settings of a listener, or of outgoing connections.
#[derive(Clone, Debug, PartialEq)]
pub struct TlsConfig {
    pub keystore: Option<TlsStore>,
    pub key_password: Option<Secret>,
    pub truststore: Option<TlsStore>,
    pub client_auth: ClientAuth,
    pub mapping_rules: String,
    pub allows_tls_1_2: bool,
    pub allows_tls_1_3: bool,
    /// The allowed cipher suites. Empty means all supported ones.
    pub cipher_suites: Vec<String>,
    /// Whether a server's certificate must name the host that was connected to.
    pub verifies_host: bool,
}

/// Whether a listener asks for a client certificate (`ssl.client.auth`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

/// A key store or trust store.
#[derive(Clone, Debug, PartialEq)]
pub struct TlsStore {
    pub source: TlsStoreSource,
    /// Whether the configured type is PEM or PKCS#12. With `None`, the content decides.
    pub is_pem: Option<bool>,
    pub password: Option<Secret>,
}

/// Where the content of a [`TlsStore`] comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum TlsStoreSource {
    File(PathBuf),
    /// PEM text given in the configuration, with the name of the setting for use in error messages.
    Text(&'static str, Secret),
}

impl TlsConfig {
    pub(super) fn for_listener(
        values: &ConfigValues,
        listener: &str,
        protocol: SecurityProtocol,
    ) -> Result<Self, ConfigError> {
        let config = Self::read(values, protocol)?;
        if config.keystore.is_none() {
            return Err(values.error(&KEYSTORE_LOCATION, format!("listener {listener} needs a key and a certificate")));
        }
        // Falling back on the system's certificate authorities would admit anyone who can buy a certificate.
        if config.client_auth != ClientAuth::None && config.truststore.is_none() {
            return Err(values.error(
                &TRUSTSTORE_LOCATION,
                format!("listener {listener} checks clients' certificates, so it needs a trust store"),
            ));
        }
        Ok(config)
    }

    pub(super) fn read(values: &ConfigValues, protocol: SecurityProtocol) -> Result<Self, ConfigError> {
        values.judge(CHANNEL_SETTINGS.iter().filter(|setting| setting.name.starts_with("ssl.")))?;
        let allows = |version| values.list(&TLS_VERSIONS).any(|listed| listed == version);
        if !allows("TLSv1.2") && !allows("TLSv1.3") {
            return Err(values.error(&TLS_VERSIONS, "expected TLSv1.2, TLSv1.3 or both"));
        }
        // As in Kafka, `ssl.client.auth` applies to a SASL_SSL listener only if it is set with that listener's prefix.
        let client_auth = values.text(&CLIENT_AUTH).filter(|_| !protocol.has_sasl || values.is_scoped(&CLIENT_AUTH));
        let keystore = [&KEYSTORE_LOCATION, &KEYSTORE_TYPE, &KEYSTORE_PASSWORD];
        let truststore = [&TRUSTSTORE_LOCATION, &TRUSTSTORE_TYPE, &TRUSTSTORE_PASSWORD];
        Ok(Self {
            keystore: TlsStore::read(values, keystore, &[&KEYSTORE_KEY, &KEYSTORE_CHAIN])?,
            key_password: values.text(&KEY_PASSWORD).map(Secret::from),
            truststore: TlsStore::read(values, truststore, &[&TRUSTSTORE_CERTIFICATES])?,
            client_auth: match client_auth.map(str::to_ascii_lowercase).as_deref() {
                Some("required") => ClientAuth::Required,
                Some("requested") => ClientAuth::Requested,
                _ => ClientAuth::None,
            },
            mapping_rules: values.get(&MAPPING_RULES),
            allows_tls_1_2: allows("TLSv1.2"),
            allows_tls_1_3: allows("TLSv1.3"),
            cipher_suites: values.list(&CIPHER_SUITES).map(str::to_owned).collect(),
            verifies_host: values.text(&ENDPOINT_IDENTIFICATION) != Some(""),
        })
    }
}

impl TlsStore {
    /// Reads a store that is given either as a file, by `location`, or as text, by all of `pem_settings`.
    fn read(
        values: &ConfigValues,
        [location, kind, password]: [&Setting; 3],
        pem_settings: &[&Setting],
    ) -> Result<Option<Self>, ConfigError> {
        let pem_setting = pem_settings.iter().find(|text| values.is_set(text));
        // If both forms are set, the one with a listener's prefix wins over the one without.
        let source = match (values.text(location), pem_setting) {
            (None, None) => return Ok(None),
            (Some(_), Some(text)) if values.is_scoped(location) == values.is_scoped(text) => {
                return Err(values.error(location, format!("{} is set too, and only one of them can be", text.name)));
            }
            (Some(path), _) if pem_setting.is_none() || values.is_scoped(location) => TlsStoreSource::File(path.into()),
            _ => {
                let part = |text: &&Setting| {
                    values
                        .text(text)
                        .ok_or_else(|| values.error(text, "a key needs its certificate, and a certificate its key"))
                };
                TlsStoreSource::Text(
                    pem_settings[0].name,
                    pem_settings.iter().map(part).collect::<Result<Vec<_>, _>>()?.join("\n").into(),
                )
            }
        };
        // Treat JKS, which is Kafka's default, as unset: Java also opens PKCS#12 files under that type.
        let store_type = values.text(kind).filter(|name| !name.eq_ignore_ascii_case("JKS"));
        let is_pem = store_type.map(|name| name.eq_ignore_ascii_case("PEM"));
        Ok(Some(Self { source, is_pem, password: values.text(password).map(Secret::from) }))
    }
}
