//! Kafka's built-in config providers (KIP-421), which fill values in from files and environment variables.
//!
//! With `config.providers=vault`, a value may hold `${vault:PATH:KEY}` or `${vault:KEY}`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::properties::read_value;
use crate::table::CONFIG_PROVIDERS;
use crate::{ConfigError, JavaPattern, Properties, find_node_setting, split_list};

const PACKAGE: &str = "org.apache.kafka.common.config.provider.";

/// One entry of `config.providers`.
enum Provider {
    /// Takes a key's value from a properties file.
    File {
        allowed_paths: Vec<PathBuf>,
    },
    /// Takes the content of the file that has the key's name, in a directory.
    Directory {
        allowed_paths: Vec<PathBuf>,
    },
    Variable {
        allowed_names: Option<JavaPattern>,
    },
}

/// Whether `key` sets up a provider.
pub(crate) fn is_provider_key(key: &str) -> bool {
    key.strip_prefix(CONFIG_PROVIDERS.name).is_some_and(|rest| rest.starts_with('.'))
}

/// Whether `value` looks like it refers to a provider.
pub(crate) fn has_reference(value: &str) -> bool {
    value.split("${").skip(1).any(|rest| rest.split_once('}').is_some_and(|(reference, _)| reference.contains(':')))
}

/// Replaces every reference to a provider with its value. Returns the problems.
pub(crate) fn fill_in_references(properties: &mut Properties) -> Vec<ConfigError> {
    let mut problems = Vec::new();
    let mut providers = BTreeMap::new();
    for name in split_list(properties.get(CONFIG_PROVIDERS.name).unwrap_or_default()) {
        match Provider::read(properties, name) {
            Ok(provider) => drop(providers.insert(name.to_owned(), provider)),
            Err(problem) => problems.push(problem),
        }
    }
    for property in properties.iter_mut() {
        let is_secret =
            find_node_setting(&property.key).is_some_and(|(_, known)| known.is_sensitive(Some(&property.value)));
        match fill_in(&property.value, &providers, is_secret) {
            Ok(value) => property.value = value,
            Err(problem) => problems.push(property.error(problem)),
        }
    }
    problems
}

/// A reference that cannot be filled in is an error. Kafka leaves it in the value, where it could become a password.
/// Outside a secret, what names no provider is ordinary text.
fn fill_in(value: &str, providers: &BTreeMap<String, Provider>, is_secret: bool) -> Result<String, String> {
    let mut parts = value.split("${");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let reference = part.split_once('}').and_then(|(reference, after)| Some((reference.split_once(':')?, after)));
        match reference.map(|((name, location), after)| (providers.get(name), location, after)) {
            Some((Some(provider), location, after)) => filled = filled + &provider.look_up(location)? + after,
            Some((None, ..)) if is_secret => {
                return Err("it refers to a provider that is not in config.providers".to_owned());
            }
            _ => filled = filled + "${" + part,
        }
    }
    Ok(filled)
}

impl Provider {
    fn read(properties: &Properties, name: &str) -> Result<Self, ConfigError> {
        let prefix = format!("{}.{name}", CONFIG_PROVIDERS.name);
        let parameter = |name: &str| properties.get(&format!("{prefix}.param.{name}"));
        let allowed_paths = split_list(parameter("allowed.paths").unwrap_or_default()).map(PathBuf::from).collect();
        let class = properties.get(&format!("{prefix}.class"));
        match class.and_then(|class| class.strip_prefix(PACKAGE)) {
            Some("FileConfigProvider") => Ok(Self::File { allowed_paths }),
            Some("DirectoryConfigProvider") => Ok(Self::Directory { allowed_paths }),
            Some("EnvVarConfigProvider") => {
                let pattern = parameter("allowlist.pattern").map(JavaPattern::new).transpose();
                let refuse = |problem| ConfigError(format!("{prefix}.param.allowlist.pattern: {problem}"));
                Ok(Self::Variable { allowed_names: pattern.map_err(refuse)? })
            }
            _ => Err(ConfigError(format!(
                "{prefix}.class is {}: Floodmark cannot load Java plugins, and has only Kafka's FileConfigProvider, \
                 DirectoryConfigProvider and EnvVarConfigProvider",
                class.unwrap_or("not set").escape_debug()
            ))),
        }
    }

    /// `location` is what follows the provider's name in a reference.
    fn look_up(&self, location: &str) -> Result<String, String> {
        let (path, key) = location.split_once(':').unwrap_or(("", location));
        match self {
            Self::File { allowed_paths } => {
                let file = Properties::read(check_path(Path::new(path), allowed_paths)?).map_err(|error| error.0)?;
                file.get(key).map(str::to_owned).ok_or_else(|| format!("{path} has no key {key:?}"))
            }
            Self::Directory { allowed_paths } => {
                read_value(check_path(&Path::new(path).join(key), allowed_paths)?).map_err(|error| error.0)
            }
            Self::Variable { allowed_names: Some(pattern) } if pattern.matches(key) != Ok(true) => {
                Err(format!("the provider's allowlist.pattern does not allow the variable {key:?}"))
            }
            Self::Variable { .. } => std::env::var(key).map_err(|error| format!("${key}: {error}")),
        }
    }
}

/// An empty list allows every path.
fn check_path<'a>(path: &'a Path, allowed_paths: &[PathBuf]) -> Result<&'a Path, String> {
    let climbs = path.components().any(|component| component == std::path::Component::ParentDir);
    if allowed_paths.is_empty() || !climbs && allowed_paths.iter().any(|allowed| path.starts_with(allowed)) {
        return Ok(path);
    }
    Err(format!("the provider's allowed.paths do not include {}", path.display()))
}
