//! A node's settings as text that has been checked against the table, with typed accessors.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::providers::is_provider_key;
use crate::security::JaasFile;
use crate::setting::split_list;
use crate::unknown::{self, IgnoredKey};
use crate::{ConfigError, Findings, Properties, Property, Setting, SettingKind, Support, table};

const LISTENER_PREFIX: &str = "listener.name.";

/// The settings that the user gave, each checked against the table.
#[derive(Clone, Debug, Default)]
pub struct ConfigValues {
    unscoped: BTreeMap<&'static str, Property>,
    /// The settings with a `listener.name.SCOPE.` prefix, by scope and name. A scope is a listener's name, optionally
    /// followed by a SASL mechanism's.
    scoped: BTreeMap<(String, &'static str), Property>,
    /// The file that `java.security.auth.login.config` names, or why it cannot be used. `None` if that is unset.
    pub(crate) jaas_file: Option<Arc<Result<JaasFile, ConfigError>>>,
}

impl ConfigValues {
    /// Checks every property, and keeps the valid ones.
    pub(crate) fn check(properties: &Properties, findings: &mut Findings) -> Self {
        let mut values = Self::default();
        for property in properties.iter() {
            let checked = values.check_and_set(property, findings);
            findings.keep_error(checked);
        }
        values
    }

    fn check_and_set(&mut self, property: &Property, findings: &mut Findings) -> Result<(), ConfigError> {
        let key = &property.key;
        if let Some((name, setting)) = table::node_names().find(|(name, _)| name == key) {
            let is_set = self.set(name, setting, property)?;
            if is_set && setting.support == Support::NoEffect {
                findings.no_effect_keys.push(key.clone());
            }
        } else if let Some((scope, setting)) = scoped_setting(key) {
            self.scoped.insert((scope, setting.name), checked_unless_judged_in_use(setting, property)?);
        } else if !is_provider_key(key) {
            match unknown::check_unknown_key(property)? {
                IgnoredKey::WithoutEffect => findings.no_effect_keys.push(key.clone()),
                IgnoredKey::WithWarning(warning) => findings.warnings.push(warning),
            }
        }
        Ok(())
    }

    /// Checks and stores a value. Returns false if the value is empty and counts as unset.
    pub(crate) fn set(
        &mut self,
        name: &'static str,
        setting: &Setting,
        property: &Property,
    ) -> Result<bool, ConfigError> {
        // An empty value means unset, except for the log directories: falling back on their default would put the data
        // somewhere unexpected.
        let is_directory = [table::LOG_DIRS.name, table::LOG_DIR.name].contains(&name);
        let may_be_unset = !is_directory && (setting.default.is_none() || matches!(setting.kind, SettingKind::List));
        if property.value.is_empty() && may_be_unset {
            return Ok(false);
        }
        self.unscoped.insert(name, checked_unless_judged_in_use(setting, property)?);
        Ok(true)
    }

    /// Checks the values of `settings`, which are about to be used. See [`Setting::is_judged_only_in_use`].
    pub(crate) fn judge<'s>(&self, settings: impl IntoIterator<Item = &'s Setting>) -> Result<(), ConfigError> {
        for setting in settings {
            if let Some(property) = self.unscoped.get(setting.name) {
                setting.check(&property.value).map_err(|problem| property.error(problem))?;
            }
        }
        Ok(())
    }

    /// Returns a copy in which the settings with the prefix `listener.name.SCOPE.` replace the unprefixed ones.
    pub(crate) fn for_scope(&self, scope: &str) -> Self {
        let mut values = self.clone();
        for ((_, name), property) in self.scoped.iter().filter(|((known, _), _)| known.eq_ignore_ascii_case(scope)) {
            // An empty value means unset, except for endpoint identification, where it turns the check off.
            if property.value.is_empty() && *name != table::ENDPOINT_IDENTIFICATION.name {
                values.unscoped.remove(name);
            } else {
                values.unscoped.insert(name, property.clone());
            }
        }
        values
    }

    /// Whether the value of `setting` came from a prefixed key, through [`Self::for_scope`].
    pub(crate) fn is_scoped(&self, setting: &Setting) -> bool {
        self.unscoped.get(setting.name).is_some_and(|property| property.key != setting.name)
    }

    /// Returns each property that has a listener's prefix, with its scope in lower case.
    pub(crate) fn scoped(&self) -> impl Iterator<Item = (&str, &Property)> {
        self.scoped.iter().map(|((scope, _), property)| (scope.as_str(), property))
    }

    /// The value that the user gave for `name`.
    pub fn explicit(&self, name: &str) -> Option<&str> {
        self.unscoped.get(name).map(|property| property.value.as_str())
    }

    pub(crate) fn is_set(&self, setting: &Setting) -> bool {
        self.unscoped.contains_key(setting.name)
    }

    /// Returns the user's value for `setting`, or else its default.
    pub(crate) fn text(&self, setting: &Setting) -> Option<&str> {
        self.explicit(setting.name).or(setting.default)
    }

    pub(crate) fn list(&self, setting: &Setting) -> impl Iterator<Item = &str> + use<'_> {
        split_list(self.text(setting).unwrap_or_default())
    }

    /// Parses the value of `setting`. Panics if it has no value that fits `T`, which is a bug in the caller or the
    /// table.
    pub(crate) fn get<T: FromStr>(&self, setting: &Setting) -> T {
        let parsed = self.text(setting).and_then(|text| text.parse().ok());
        parsed.unwrap_or_else(|| panic!("{} is read as a type that its range does not fit", setting.name))
    }

    /// The value that the user gave, for a setting whose default depends on the cluster.
    pub(crate) fn get_if_set<T: FromStr>(&self, setting: &Setting) -> Option<T> {
        self.is_set(setting).then(|| self.get(setting))
    }

    /// Reads a duration in milliseconds. Negative and huge values become ten years, which is as good as never, and can
    /// be added to any instant without overflow.
    pub(crate) fn millis(&self, setting: &Setting) -> Duration {
        const TEN_YEARS_MS: u64 = 10 * 365 * 24 * 3_600_000;
        Duration::from_millis(u64::try_from(self.get::<i64>(setting)).map_or(TEN_YEARS_MS, |ms| ms.min(TEN_YEARS_MS)))
    }

    /// Builds an error that says where `setting` was set, or that it is not set.
    pub(crate) fn error(&self, setting: &Setting, problem: impl Display) -> ConfigError {
        match self.unscoped.get(setting.name) {
            Some(property) => property.error(problem),
            None => ConfigError(format!("{} is not set: {problem}", setting.name)),
        }
    }
}

/// Returns `property` with its value in the canonical spelling.
fn checked_unless_judged_in_use(setting: &Setting, property: &Property) -> Result<Property, ConfigError> {
    if setting.is_judged_only_in_use() {
        return Ok(property.clone());
    }
    let value = setting.check(&property.value).map_err(|problem| property.error(problem))?;
    Ok(Property { value, ..property.clone() })
}

/// Returns the ways to read `key` as a scope and a setting's name: first the whole key with an empty scope, and then,
/// if it has a listener's prefix, the splits at each of the next three dots.
pub(crate) fn scope_name_splits(key: &str) -> impl Iterator<Item = (&str, &str)> {
    let rest = key.strip_prefix(LISTENER_PREFIX).unwrap_or_default();
    let splits = rest.match_indices('.').take(3).map(|(dot, _)| (&rest[..dot], &rest[dot + 1..]));
    [("", key)].into_iter().chain(splits)
}

/// Parses a key with a listener's prefix into its scope and a setting that can be set per listener.
fn scoped_setting(key: &str) -> Option<(String, &'static Setting)> {
    scope_name_splits(key).skip(1).find_map(|(scope, name)| {
        let mut settings = table::CHANNEL_SETTINGS.iter().chain([&table::MAX_CONNECTIONS, &table::MAX_CONNECTION_RATE]);
        Some((scope.to_lowercase(), settings.find(|setting| setting.name == name)?))
    })
}
