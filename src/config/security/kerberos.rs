//! The settings of Kerberos (SASL's GSSAPI mechanism), typed.

use std::path::PathBuf;

use super::LoginModule;
use crate::table::*;
use crate::{ConfigError, ConfigValues};

pub(super) const KERBEROS_MODULE: &str = "Krb5LoginModule";

/// How a listener accepts Kerberos logins.
#[derive(Clone, Debug, PartialEq)]
pub struct KerberosService {
    /// The listener's own principal, such as `kafka/broker1.example.com@EXAMPLE.COM`.
    pub principal: String,
    /// The file with that principal's keys. `None` for the system's default.
    pub keytab: Option<PathBuf>,
    /// The items of `sasl.kerberos.principal.to.local.rules`.
    pub name_rules: Vec<String>,
}

/// How a client or node logs in with Kerberos.
#[derive(Clone, Debug, PartialEq)]
pub struct KerberosLogin {
    /// The first part of the brokers' principals.
    pub service_name: String,
    /// `None` for whoever the ticket cache belongs to.
    pub principal: Option<String>,
    /// The file with the principal's keys. `None` to use the tickets that `kinit` has got.
    pub keytab: Option<PathBuf>,
    /// The rules by which a listener with the same settings maps `principal` to a user.
    pub name_rules: Vec<String>,
}

impl KerberosService {
    pub(super) fn read(values: &ConfigValues, module: &LoginModule) -> Result<Self, ConfigError> {
        let principal = module.option("principal").filter(|_| module.class == KERBEROS_MODULE);
        let missing = || values.error(&JAAS_CONFIG, "GSSAPI needs a Krb5LoginModule with a principal and a keyTab");
        Ok(Self {
            principal: principal.ok_or_else(missing)?.to_owned(),
            keytab: keytab(module),
            name_rules: values.list(&KERBEROS_NAME_RULES).map(str::to_owned).collect(),
        })
    }
}

impl KerberosLogin {
    pub(super) fn read(values: &ConfigValues, module: &LoginModule) -> Result<Self, ConfigError> {
        let service_name = values.text(&KERBEROS_SERVICE_NAME).or(module.option("serviceName"));
        let missing = || values.error(&KERBEROS_SERVICE_NAME, "logging in by GSSAPI requires it");
        Ok(Self {
            service_name: service_name.ok_or_else(missing)?.to_owned(),
            principal: module.option("principal").map(str::to_owned),
            keytab: keytab(module),
            name_rules: values.list(&KERBEROS_NAME_RULES).map(str::to_owned).collect(),
        })
    }
}

fn keytab(module: &LoginModule) -> Option<PathBuf> {
    module.option("keyTab").map(|path| path.strip_prefix("file:").unwrap_or(path).into())
}
