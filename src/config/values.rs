//! A node's settings as checked text.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::setting::split_list;
use crate::unknown::{self, IgnoredKey};
use crate::{ConfigError, Properties, Property, Setting, SettingKind, Support, table};

const LISTENER_PREFIX: &str = "listener.name.";

/// What the user set, each value checked against the table.
#[derive(Clone, Debug, Default)]
pub struct ConfigValues {
    unscoped: BTreeMap<&'static str, Property>,
    /// By what stands between `listener.name.` and the setting: a listener's name, and perhaps a mechanism's.
    scoped: BTreeMap<(String, &'static str), Property>,
}

impl ConfigValues {
    /// Adds to `warnings` a line for each unknown key, and returns the known keys that have no effect.
    pub(crate) fn check(
        properties: &Properties,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Vec<String>), ConfigError> {
        let (mut values, mut without_effect) = (Self::default(), Vec::new());
        for property in properties.iter() {
            let Property { key, value, .. } = property;
            if let Some((name, setting)) = table::node_names().find(|(name, _)| name == key) {
                if values.set(name, setting, property)? && setting.support == Support::NoEffect {
                    without_effect.push(key.clone());
                }
            } else if let Some((scope, setting)) = scoped_setting(key) {
                let value = setting.check(value).map_err(|problem| property.error(problem))?;
                values.scoped.insert((scope, setting.name), Property { value, ..property.clone() });
            } else {
                match unknown::check_unknown_key(property)? {
                    IgnoredKey::Silently => {}
                    IgnoredKey::WithoutEffect => without_effect.push(key.clone()),
                    IgnoredKey::WithWarning(warning) => warnings.push(warning),
                }
            }
        }
        Ok((values, without_effect))
    }

    /// Returns whether it is now set.
    pub(crate) fn set(
        &mut self,
        name: &'static str,
        setting: &Setting,
        property: &Property,
    ) -> Result<bool, ConfigError> {
        // An empty value means unset, except where that would put the data somewhere unexpected.
        let is_directory = [table::LOG_DIRS.name, table::LOG_DIR.name].contains(&name);
        if property.value.is_empty()
            && !is_directory
            && (setting.default.is_none() || matches!(setting.kind, SettingKind::List))
        {
            return Ok(false);
        }
        let value = setting.check(&property.value).map_err(|problem| property.error(problem))?;
        self.unscoped.insert(name, Property { value, ..property.clone() });
        Ok(true)
    }

    /// These values, with those that have the prefix `listener.name.SCOPE.` laid over them.
    pub(crate) fn for_scope(&self, scope: &str) -> Self {
        let mut values = self.clone();
        for ((_, name), property) in self.scoped.iter().filter(|((each, _), _)| each.eq_ignore_ascii_case(scope)) {
            // As without a prefix, an empty value means unset.
            match property.value.is_empty() && *name != table::ENDPOINT_IDENTIFICATION.name {
                true => values.unscoped.remove(name),
                false => values.unscoped.insert(name, property.clone()),
            };
        }
        values
    }

    /// Whether `setting` has its value from a listener's prefix.
    pub(crate) fn is_scoped(&self, setting: &Setting) -> bool {
        self.unscoped.get(setting.name).is_some_and(|property| property.key != setting.name)
    }

    /// Each key that has a listener's prefix, with its scope in lower case.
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

    pub(crate) fn text(&self, setting: &Setting) -> Option<&str> {
        self.explicit(setting.name).or(setting.default)
    }

    pub(crate) fn list(&self, setting: &Setting) -> impl Iterator<Item = &str> + use<'_> {
        split_list(self.text(setting).unwrap_or_default())
    }

    pub(crate) fn get<T: FromStr>(&self, setting: &Setting) -> T {
        let parsed = self.text(setting).and_then(|text| text.parse().ok());
        parsed.unwrap_or_else(|| panic!("{} is read as a type that its range does not fit", setting.name))
    }

    /// The value that the user gave, for a setting whose default depends on the cluster.
    pub(crate) fn get_if_set<T: FromStr>(&self, setting: &Setting) -> Option<T> {
        self.is_set(setting).then(|| self.get(setting))
    }

    /// Capped at a length that is as good as never, and that any instant can safely have added to it.
    pub(crate) fn millis(&self, setting: &Setting) -> Duration {
        const TEN_YEARS_MS: u64 = 10 * 365 * 24 * 3_600_000;
        Duration::from_millis(u64::try_from(self.get::<i64>(setting)).map_or(TEN_YEARS_MS, |ms| ms.min(TEN_YEARS_MS)))
    }

    /// An error that points at where `setting` was set.
    pub(crate) fn error(&self, setting: &Setting, problem: impl Display) -> ConfigError {
        match self.unscoped.get(setting.name) {
            Some(property) => property.error(problem),
            None => ConfigError(format!("{} is not set: {problem}", setting.name)),
        }
    }
}

/// `key` itself and, if it has a listener's prefix, each way of cutting it into a scope and a name.
pub(crate) fn scope_name_splits(key: &str) -> impl Iterator<Item = (&str, &str)> {
    let rest = key.strip_prefix(LISTENER_PREFIX).unwrap_or_default();
    [("", key)].into_iter().chain(rest.match_indices('.').take(3).map(|(at, _)| (&rest[..at], &rest[at + 1..])))
}

fn scoped_setting(key: &str) -> Option<(String, &'static Setting)> {
    scope_name_splits(key).skip(1).find_map(|(scope, name)| {
        let mut settings = table::CHANNEL_SETTINGS.iter().chain([&table::MAX_CONNECTIONS]);
        Some((scope.to_lowercase(), settings.find(|setting| setting.name == name)?))
    })
}
