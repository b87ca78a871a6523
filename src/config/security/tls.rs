//! The settings of TLS, typed.

use std::path::PathBuf;

use super::SecurityProtocol;
use crate::table::*;
use crate::{ConfigError, ConfigValues, Secret, Setting};

#[derive(Clone, Debug)]
pub struct TlsConfig {
    pub keystore: Option<TlsStore>,
    pub key_password: Option<Secret>,
    pub truststore: Option<TlsStore>,
    pub client_auth: ClientAuth,
    pub mapping_rules: String,
    pub allows_tls_1_2: bool,
    pub allows_tls_1_3: bool,
    /// Empty for all.
    pub cipher_suites: Vec<String>,
    pub verifies_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

#[derive(Clone, Debug)]
pub struct TlsStore {
    pub source: TlsStoreSource,
    /// Whether it was said to be PEM, or said to be PKCS#12.
    pub is_pem: Option<bool>,
    pub password: Option<Secret>,
}

#[derive(Clone, Debug)]
pub enum TlsStoreSource {
    File(PathBuf),
    /// With the name of the setting that holds it.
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
        // With the system's authorities, anybody who can buy a certificate would be let in.
        if config.client_auth != ClientAuth::None && config.truststore.is_none() {
            return Err(values.error(&TRUSTSTORE_LOCATION, format!("listener {listener} checks clients' certificates")));
        }
        Ok(config)
    }

    pub(super) fn read(values: &ConfigValues, protocol: SecurityProtocol) -> Result<Self, ConfigError> {
        let allows = |version| values.list(&TLS_VERSIONS).any(|listed| listed == version);
        if !allows("TLSv1.2") && !allows("TLSv1.3") {
            return Err(values.error(&TLS_VERSIONS, "expected TLSv1.2, TLSv1.3 or both"));
        }
        let asks = values.text(&CLIENT_AUTH).filter(|_| !protocol.has_sasl || values.is_scoped(&CLIENT_AUTH));
        let keystore = [&KEYSTORE_LOCATION, &KEYSTORE_TYPE, &KEYSTORE_PASSWORD];
        let truststore = [&TRUSTSTORE_LOCATION, &TRUSTSTORE_TYPE, &TRUSTSTORE_PASSWORD];
        Ok(Self {
            keystore: TlsStore::read(values, keystore, &[&KEYSTORE_KEY, &KEYSTORE_CHAIN])?,
            key_password: values.text(&KEY_PASSWORD).map(Secret::from),
            truststore: TlsStore::read(values, truststore, &[&TRUSTSTORE_CERTIFICATES])?,
            client_auth: match asks.map(str::to_ascii_lowercase).as_deref() {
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
    fn read(
        values: &ConfigValues,
        [location, kind, password]: [&Setting; 3],
        texts: &[&Setting],
    ) -> Result<Option<Self>, ConfigError> {
        let given = texts.iter().find(|text| values.is_set(text));
        // What is set for one listener wins over what is set in the other way for all.
        let source = match (values.text(location), given) {
            (None, None) => return Ok(None),
            (Some(_), Some(text)) if values.is_scoped(location) == values.is_scoped(text) => {
                return Err(values.error(location, format!("{} is set too, and only one of them can be", text.name)));
            }
            (Some(path), _) if given.is_none() || values.is_scoped(location) => TlsStoreSource::File(path.into()),
            _ => {
                let part = |text: &&Setting| {
                    values
                        .text(text)
                        .ok_or_else(|| values.error(text, "a key needs its certificate, and a certificate its key"))
                };
                TlsStoreSource::Text(
                    texts[0].name,
                    texts.iter().map(part).collect::<Result<Vec<_>, _>>()?.join("\n").into(),
                )
            }
        };
        // Java opens PKCS#12 under the name JKS too, which is Kafka's default.
        let named = values.text(kind).filter(|name| !name.eq_ignore_ascii_case("JKS"));
        let is_pem = named.map(|name| name.eq_ignore_ascii_case("PEM"));
        Ok(Some(Self { source, is_pem, password: values.text(password).map(Secret::from) }))
    }
}
