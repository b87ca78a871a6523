//! A node's settings as checked text.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::setting::{split_list, suggestion};
use crate::{ConfigError, Kind, Properties, Property, Setting, Support, foreign, table};

/// What the user set, each value checked against the table.
#[derive(Clone, Debug, Default)]
pub struct Values(BTreeMap<&'static str, Property>);

impl Values {
    /// Adds to `warnings` a line for each unknown key, and returns the known keys that have no effect.
    pub(crate) fn check(
        properties: &Properties,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Vec<String>), ConfigError> {
        let (mut values, mut without_effect) = (Self::default(), Vec::new());
        for property in properties.iter() {
            let Property { key, value, origin } = property;
            if let Some((name, setting)) = table::node_names().find(|(name, _)| name == key) {
                // An empty value means unset, except where that would put the data somewhere unexpected.
                let is_directory = [table::LOG_DIRS.name, table::LOG_DIR.name].contains(&name);
                if value.is_empty()
                    && !is_directory
                    && (setting.default.is_none() || matches!(setting.kind, Kind::List))
                {
                    continue;
                }
                let value = setting.check(value).map_err(|problem| describe(property, problem))?;
                if setting.support == Support::NoEffect {
                    without_effect.push(key.clone());
                }
                values.0.insert(name, Property { value, ..property.clone() });
            } else if let Some(problem) = foreign::refusal(key) {
                if !value.is_empty() {
                    return Err(describe(property, problem));
                }
            } else {
                let hint = suggestion(key, table::node_names().map(|(name, _)| name).chain(foreign::names()));
                if foreign::is_kafka_setting(key) || hint.is_empty() && foreign::is_in_kafka_family(key) {
                    without_effect.push(key.clone());
                } else {
                    warnings.push(format!("{origin}: unknown setting {key:?} is ignored{hint}"));
                }
            }
        }
        Ok((values, without_effect))
    }

    /// The value that the user gave for `name`.
    pub fn explicit(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|property| property.value.as_str())
    }

    pub(crate) fn is_set(&self, setting: &Setting) -> bool {
        self.0.contains_key(setting.name)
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

    /// Capped at a length that is as good as never, and that any instant can safely have added to it.
    pub(crate) fn millis(&self, setting: &Setting) -> Duration {
        const TEN_YEARS_MS: u64 = 10 * 365 * 24 * 3_600_000;
        Duration::from_millis(u64::try_from(self.get::<i64>(setting)).map_or(TEN_YEARS_MS, |ms| ms.min(TEN_YEARS_MS)))
    }

    /// An error that points at where `setting` was set.
    pub(crate) fn error(&self, setting: &Setting, problem: impl Display) -> ConfigError {
        match self.0.get(setting.name) {
            Some(property) => describe(property, problem),
            None => ConfigError(format!("{} is not set: {problem}", setting.name)),
        }
    }
}

fn describe(Property { key, value, origin }: &Property, problem: impl Display) -> ConfigError {
    ConfigError(format!("{origin}: {key}={}: {problem}", value.replace(char::is_control, " ")))
}
