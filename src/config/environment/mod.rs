//! Settings from environment variables, with the names and meanings that they have in Kafka's container images.

mod bitnami;

use std::collections::BTreeMap;

use crate::table::{JAAS_FILE, KERBEROS_CONFIG_FILE};
use crate::{ConfigError, Properties};

const PREFIX: &str = "KAFKA_";
/// The variable that holds the options of Kafka's JVM.
const JVM_OPTIONS: &str = "KAFKA_OPTS";
/// Variables that are not settings, without their prefix: those of Kafka's scripts and JVM, and those that Kubernetes
/// sets for a service named `kafka`.
const NOT_SETTINGS: [&str; 6] = ["HOME", "VERSION", "OPTS", "DEBUG", "PORT", "ENABLE_KRAFT"];
/// Prefixes of further variables that are not settings.
const NOT_SETTINGS_FAMILIES: [&str; 8] = ["HEAP_", "JMX_", "JVM_", "GC_LOG_", "LOG4J_", "TOOLS_", "PORT_", "SERVICE_"];

/// Environment variables, by name.
type Variables = BTreeMap<String, String>;

impl Properties {
    /// Whether [`Self::set_from_environment`] considers the variable with this name.
    pub fn reads_variable(name: &str) -> bool {
        name.starts_with(PREFIX) || name == "CLUSTER_ID"
    }

    /// Sets a property for each variable that names a setting. Returns the `KAFKA_` variables that were ignored because
    /// they are not settings.
    pub fn set_from_environment(
        &mut self,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Vec<String>, ConfigError> {
        let mut variables = Variables::from_iter(variables.into_iter().filter(|(name, _)| Self::reads_variable(name)));
        let bitnami_variables = bitnami::take_variables(&mut variables)?;
        let mut ignored = Vec::new();
        for (name, value) in &variables {
            let unprefixed = name.strip_prefix(PREFIX).unwrap_or(name);
            if is_setting(unprefixed) && !is_service_link(unprefixed, value) {
                // The images write each variable into a properties file, so that format's escapes apply.
                self.set_escaped(&key_of(unprefixed), value, &format!("${name}"))?;
            } else if name != JVM_OPTIONS || !self.set_from_jvm_options(value) {
                ignored.push(name.clone());
            }
        }
        bitnami::apply(&bitnami_variables, self)?;
        Ok(ignored)
    }

    /// Takes over those of Java's system properties that name a file of security settings. Returns whether there were
    /// any.
    fn set_from_jvm_options(&mut self, options: &str) -> bool {
        let system_properties =
            options.split_whitespace().filter_map(|option| option.strip_prefix("-D")?.split_once('='));
        let is_wanted = |(key, _): &(&str, &str)| [JAAS_FILE.name, KERBEROS_CONFIG_FILE.name].contains(key);
        let wanted = Vec::from_iter(system_properties.filter(is_wanted));
        for (key, path) in &wanted {
            // To Java, a second = means that no other JAAS file is read.
            let path = path.trim_start_matches('=').trim_matches(['"', '\'']);
            self.set(key, path.strip_prefix("file:").unwrap_or(path), &format!("${JVM_OPTIONS}"));
        }
        !wanted.is_empty()
    }
}

fn is_setting(name: &str) -> bool {
    !NOT_SETTINGS.contains(&name) && !NOT_SETTINGS_FAMILIES.iter().any(|family| name.starts_with(family))
}

/// Whether Kubernetes set this variable to describe a service. For a service such as `kafka-ssl`, the variables would
/// otherwise be mistaken for unknown security settings, and stop the node.
fn is_service_link(name: &str, value: &str) -> bool {
    let names_port = |(_, rest): (&str, &str)| rest.starts_with(|c: char| c.is_ascii_digit());
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || name.split_once("_PORT_").is_some_and(names_port)
        || name.ends_with("_PORT") && value.starts_with("tcp://")
}

/// Converts a variable's name to a property key. One underscore becomes a dot, two an underscore, and three a dash.
fn key_of(unprefixed: &str) -> String {
    let name = unprefixed.to_lowercase().replace("___", "-");
    Vec::from_iter(name.split("__").map(|part| part.replace('_', "."))).join("_")
}
