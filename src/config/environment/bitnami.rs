//! The variables of Bitnami's Kafka image: `KAFKA_CFG_*` for Kafka's settings, and names of its own for users and TLS.
//!
//! That image's default users and passwords are public, so they are not taken over.

use std::path::Path;

use super::{Variables, key_of};
use crate::properties::{read_file, read_value};
use crate::table::*;
use crate::{ConfigError, Properties, split_list};

const SETTING_PREFIX: &str = "KAFKA_CFG_";
/// The image's own variables. Each can also be given as a file, by a variable with `_FILE` after its name.
const OWN_VARIABLES: [&str; 12] = [
    "KAFKA_KRAFT_CLUSTER_ID",
    "KAFKA_CLIENT_USERS",
    "KAFKA_CLIENT_PASSWORDS",
    "KAFKA_CLIENT_LISTENER_NAME",
    "KAFKA_INTER_BROKER_USER",
    "KAFKA_INTER_BROKER_PASSWORD",
    "KAFKA_CONTROLLER_USER",
    "KAFKA_CONTROLLER_PASSWORD",
    "KAFKA_CERTIFICATE_PASSWORD",
    "KAFKA_TLS_TYPE",
    "KAFKA_TLS_TRUSTSTORE_FILE",
    "KAFKA_TLS_CLIENT_AUTH",
];
/// Where the image looks for key stores and trust stores.
const CERTIFICATE_DIRECTORIES: [&str; 2] = ["/bitnami/kafka/config/certs", "/opt/bitnami/kafka/config/certs"];
const DEFAULT_ORIGIN: &str = "the default of Bitnami's image";

/// Moves the image's variables out of `variables`, and reads those that are given as files.
pub(super) fn take_variables(variables: &mut Variables) -> Result<Variables, ConfigError> {
    let is_bitnami = |name: &String, _: &mut String| {
        name.starts_with(SETTING_PREFIX)
            || OWN_VARIABLES.contains(&name.as_str())
            || listener_of_client_auth(name).is_some()
    };
    let mut taken = Variables::from_iter(variables.extract_if(.., is_bitnami));
    for name in OWN_VARIABLES {
        if let Some(path) = variables.remove(&format!("{name}_FILE")) {
            let value = read_value(Path::new(&path)).map_err(|error| ConfigError(format!("${name}_FILE: {error}")))?;
            taken.insert(name.to_owned(), value);
        }
    }
    taken.retain(|name, value| name.starts_with(SETTING_PREFIX) || !value.is_empty());
    Ok(taken)
}

/// Applies the variables, and the image's defaults if there are any variables.
pub(super) fn apply(variables: &Variables, properties: &mut Properties) -> Result<(), ConfigError> {
    if variables.is_empty() {
        return Ok(());
    }
    for (name, value) in variables {
        let origin = format!("${name}");
        if let Some(setting) = name.strip_prefix(SETTING_PREFIX) {
            // These two listener names and the SCRAM mechanisms are written with single underscores there.
            let key = key_of(setting).replace("sasl.ssl", "sasl_ssl").replace("sasl.plaintext", "sasl_plaintext");
            properties.set_escaped(&key.replace("scram.sha.", "scram-sha-"), value, &origin)?;
        } else if let Some(listener) = listener_of_client_auth(name) {
            properties.set(&listener_key(listener, CLIENT_AUTH.name), value, &origin);
        } else if name == "KAFKA_KRAFT_CLUSTER_ID" {
            properties.set(CLUSTER_ID.name, value, &origin);
        }
    }
    properties.set_default(ENABLED_MECHANISMS.name, "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512", DEFAULT_ORIGIN);
    apply_users(variables, properties)?;
    apply_tls(variables, properties)
}

/// The listener in a name of the form `KAFKA_TLS_LISTENER_CLIENT_AUTH`.
fn listener_of_client_auth(variable: &str) -> Option<&str> {
    variable.strip_prefix("KAFKA_TLS_")?.strip_suffix("_CLIENT_AUTH")
}

fn listener_key(listener: &str, setting: &str) -> String {
    format!("listener.name.{}.{setting}", listener.to_lowercase())
}

/// The clients' users can log in on every broker listener. The controller listener has only its own user.
fn apply_users(variables: &Variables, properties: &mut Properties) -> Result<(), ConfigError> {
    let list = |name: &str| {
        let text = variables.get(name).map_or("", String::as_str);
        Vec::from_iter(text.split([',', ';', ' ']).filter(|item| !item.is_empty()))
    };
    let users = list("KAFKA_CLIENT_USERS");
    let passwords = list("KAFKA_CLIENT_PASSWORDS");
    if users.len() != passwords.len() {
        return Err(ConfigError(format!(
            "$KAFKA_CLIENT_USERS has {} items, and $KAFKA_CLIENT_PASSWORDS has {}",
            users.len(),
            passwords.len()
        )));
    }
    let mut client_options = Vec::new();
    for (user, password) in users.into_iter().zip(passwords) {
        client_options.extend(["user_", "scram_user_"].map(|prefix| jaas_option(&format!("{prefix}{user}"), password)));
    }
    if !client_options.is_empty() {
        properties.set_default(JAAS_CONFIG.name, &login_module(&client_options), "$KAFKA_CLIENT_USERS");
    }

    let inter_broker =
        [&INTER_BROKER_LISTENER_NAME, &INTER_BROKER_PROTOCOL].iter().find_map(|setting| properties.get(setting.name));
    let inter_broker = inter_broker.unwrap_or("INTERNAL").to_owned();
    let controller = split_list(properties.get(CONTROLLER_LISTENER_NAMES.name).unwrap_or_default()).next();
    let controller = controller.unwrap_or("CONTROLLER").to_owned();
    for (role, listener, default_user, mut options) in [
        ("INTER_BROKER", inter_broker, "user", client_options),
        ("CONTROLLER", controller, "controller_user", Vec::new()),
    ] {
        let Some(password) = variables.get(&format!("KAFKA_{role}_PASSWORD")) else { continue };
        let user = variables.get(&format!("KAFKA_{role}_USER")).map_or(default_user, String::as_str);
        options.extend([jaas_option("username", user), jaas_option("password", password)]);
        let origin = format!("$KAFKA_{role}_PASSWORD");
        properties.set_default(&listener_key(&listener, JAAS_CONFIG.name), &login_module(&options), &origin);
    }
    Ok(())
}

fn jaas_option(name: &str, value: &str) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    format!("{}={}", quoted(name), quoted(value))
}

fn login_module(options: &[String]) -> String {
    format!("PlainLoginModule required {};", options.join(" "))
}

/// Uses the stores that are mounted where the image expects them.
fn apply_tls(variables: &Variables, properties: &mut Properties) -> Result<(), ConfigError> {
    let client_auth = variables.get("KAFKA_TLS_CLIENT_AUTH").map_or("required", String::as_str);
    properties.set_default(CLIENT_AUTH.name, client_auth, "$KAFKA_TLS_CLIENT_AUTH");
    let is_pem = match variables.get("KAFKA_TLS_TYPE").map(String::as_str) {
        Some("PEM") => true,
        Some("JKS") | None => false,
        Some(other) => return Err(ConfigError(format!("$KAFKA_TLS_TYPE is {other:?}: expected JKS or PEM"))),
    };
    if let Some(password) = variables.get("KAFKA_CERTIFICATE_PASSWORD") {
        for setting in [KEY_PASSWORD, KEYSTORE_PASSWORD, TRUSTSTORE_PASSWORD] {
            properties.set_default(setting.name, password, "$KAFKA_CERTIFICATE_PASSWORD");
        }
    }
    let truststore = variables.get("KAFKA_TLS_TRUSTSTORE_FILE").cloned();
    if let Some(path) =
        truststore.or_else(|| find_mounted(if is_pem { "kafka.truststore.pem" } else { "kafka.truststore.jks" }))
    {
        properties.set_default(TRUSTSTORE_LOCATION.name, &path, DEFAULT_ORIGIN);
    }
    if is_pem {
        for (setting, name) in [(KEYSTORE_KEY, "kafka.keystore.key"), (KEYSTORE_CHAIN, "kafka.keystore.pem")] {
            if let Some(path) = find_mounted(name) {
                properties.set_default(setting.name, &read_value(Path::new(&path))?, &path);
            }
        }
    } else if let Some(path) = find_mounted("kafka.keystore.jks") {
        properties.set_default(KEYSTORE_LOCATION.name, &path, DEFAULT_ORIGIN);
    }
    Ok(())
}

fn find_mounted(name: &str) -> Option<String> {
    let paths = CERTIFICATE_DIRECTORIES.map(|directory| format!("{directory}/{name}"));
    paths.into_iter().find(|path| read_file(Path::new(path)).is_ok())
}
