//! Settings from environment variables, named as in Kafka's container image.

use crate::Properties;

const PREFIX: &str = "KAFKA_";
/// Variables that are not settings, without their prefix: those of Kafka's scripts and JVM, and those that Kubernetes
/// sets for a service named `kafka`.
const NOT_SETTINGS: [&str; 5] = ["HOME", "VERSION", "OPTS", "DEBUG", "PORT"];
/// Prefixes of further variables that are not settings.
const NOT_SETTINGS_FAMILIES: [&str; 8] = ["HEAP_", "JMX_", "JVM_", "GC_LOG_", "LOG4J_", "TOOLS_", "PORT_", "SERVICE_"];

impl Properties {
    /// Whether [`Self::set_from_environment`] considers the variable with this name.
    pub fn reads_variable(name: &str) -> bool {
        name.starts_with(PREFIX) || name == "CLUSTER_ID"
    }

    /// Sets a property for each variable that names a setting. Returns the `KAFKA_` variables that were ignored because
    /// they are not settings.
    pub fn set_from_environment(&mut self, variables: impl IntoIterator<Item = (String, String)>) -> Vec<String> {
        let mut ignored = Vec::new();
        for (name, value) in variables.into_iter().filter(|(name, _)| Self::reads_variable(name)) {
            let unprefixed = name.strip_prefix(PREFIX).unwrap_or(&name);
            if is_setting(unprefixed) && !is_service_link(unprefixed, &value) {
                self.set(&key_of(unprefixed), &value, &format!("${name}"));
            } else {
                ignored.push(name);
            }
        }
        ignored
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
