//! Settings from environment variables, named as in Kafka's container image.

use crate::Properties;

const PREFIX: &str = "KAFKA_";
/// Variables of Kafka's scripts and its JVM, and those that Kubernetes sets for a service named just `kafka`.
const NOT_SETTINGS: [&str; 5] = ["HOME", "VERSION", "OPTS", "DEBUG", "PORT"];
const NOT_SETTINGS_FAMILIES: [&str; 8] = ["HEAP_", "JMX_", "JVM_", "GC_LOG_", "LOG4J_", "TOOLS_", "PORT_", "SERVICE_"];

impl Properties {
    pub fn reads_variable(name: &str) -> bool {
        name.starts_with(PREFIX) || name == "CLUSTER_ID"
    }

    /// Sets what `variables` give. Returns the names of those that are Kafka's, and no setting.
    pub fn set_from_environment(&mut self, variables: impl IntoIterator<Item = (String, String)>) -> Vec<String> {
        let mut passed_over = Vec::new();
        for (name, value) in variables.into_iter().filter(|(name, _)| Self::reads_variable(name)) {
            match name.strip_prefix(PREFIX).unwrap_or(&name) {
                words if is_setting(words) && !is_service_link(words, &value) => {
                    self.set(&key_of(words), &value, &format!("${name}"))
                }
                _ => passed_over.push(name),
            }
        }
        passed_over
    }
}

fn is_setting(name: &str) -> bool {
    !NOT_SETTINGS.contains(&name) && !NOT_SETTINGS_FAMILIES.iter().any(|family| name.starts_with(family))
}

/// Whether Kubernetes has set this for a service such as `kafka-ssl`, whose variables would pass for security settings.
fn is_service_link(name: &str, value: &str) -> bool {
    let names_port = |(_, rest): (&str, &str)| rest.starts_with(|c: char| c.is_ascii_digit());
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || name.split_once("_PORT_").is_some_and(names_port)
        || name.ends_with("_PORT") && value.starts_with("tcp://")
}

/// One underscore stands for a dot, two for an underscore, and three for a dash.
fn key_of(words: &str) -> String {
    let words = words.to_lowercase().replace("___", "-");
    Vec::from_iter(words.split("__").map(|part| part.replace('_', "."))).join("_")
}
