//! A node's settings as text that has been checked against the table, with typed accessors.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::setting::split_list;
use crate::unknown::{self, IgnoredKey};
use crate::{ConfigError, Properties, Property, Setting, SettingKind, Support, table};

const LISTENER_PREFIX: &str = "listener.name.";

/// The settings that the user gave, each checked against the table.
#[derive(Clone, Debug, Default)]
pub struct ConfigValues {
    unscoped: BTreeMap<&'static str, Property>,
    /// The settings with a `listener.name.SCOPE.` prefix, by scope and name. A scope is a listener's name, optionally
    /// followed by a SASL mechanism's.
    scoped: BTreeMap<(String, &'static str), Property>,
}

impl ConfigValues {
    /// Checks every property. Adds a line to `warnings` for each unknown key, and also returns the keys that are known
    /// but have no effect.
    pub(crate) fn check(
        properties: &Properties,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Vec<String>), ConfigError> {
        let mut values = Self::default();
        let mut no_effect_keys = Vec::new();
        for property in properties.iter() {
            let Property { key, value, .. } = property;
            if let Some((name, setting)) = table::node_names().find(|(name, _)| name == key) {
                let is_set = values.set(name, setting, property)?;
                if is_set && setting.support == Support::NoEffect {
                    no_effect_keys.push(key.clone());
                }
            } else if let Some((scope, setting)) = scoped_setting(key) {
                let value = setting.check(value).map_err(|problem| property.error(problem))?;
                values.scoped.insert((scope, setting.name), Property { value, ..property.clone() });
            } else {
                match unknown::check_unknown_key(property)? {
                    IgnoredKey::Silently => {}
                    IgnoredKey::WithoutEffect => no_effect_keys.push(key.clone()),
                    IgnoredKey::WithWarning(warning) => warnings.push(warning),
                }
            }
        }
        Ok((values, no_effect_keys))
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
        let value = setting.check(&property.value).map_err(|problem| property.error(problem))?;
        self.unscoped.insert(name, Property { value, ..property.clone() });
        Ok(true)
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
        let mut settings = table::CHANNEL_SETTINGS.iter().chain([&table::MAX_CONNECTIONS]);
        Some((scope.to_lowercase(), settings.find(|setting| setting.name == name)?))
    })
}
