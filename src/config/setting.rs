//! The definition of one setting, and the checking of values against it.

use crate::secret::is_url_with_secret;
use crate::{Mirroring, ThrottledReplicas};

/// One row of the table of settings.
#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    pub kind: SettingKind,
    pub default: Option<&'static str>,
    pub support: Support,
    /// The description for users, shown in `docs/settings.md`, in the console and by DescribeConfigs.
    pub doc: &'static str,
}

/// The type of a setting, with its allowed values. Each integer type carries its minimum.
#[derive(Clone, Copy, Debug)]
pub enum SettingKind {
    Bool,
    Short(i16),
    Int(i32),
    /// An `Int` with a minimum and a maximum.
    IntUpTo(i32, i32),
    Long(i64),
    /// A number from 0 to 1.
    Ratio,
    /// A number of at least 1, which may have a fraction or an exponent.
    PositiveDouble,
    Double,
    Text,
    /// The name of a Java class. Only these of Kafka's own are accepted, whose behaviour Floodmark has.
    Class(&'static [&'static str]),
    /// Text that is never shown.
    Password,
    OneOf(&'static [&'static str]),
    List,
    ListOf(&'static [&'static str]),
    /// A value that parses as [`ThrottledReplicas`].
    Replicas,
    /// A value that parses as [`Mirroring`].
    MirrorSource,
}

/// How far Floodmark implements a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Full,
    /// The value is checked, stored and reported, but has no effect. Setting it causes a notice.
    NoEffect,
    /// Only the default is accepted, since any other value would promise a safety that Floodmark does not provide.
    DefaultOnly,
}

impl Setting {
    /// Whether this setting is unknown to Kafka. Such a setting is shown only where it is set, and as read-only, so
    /// that no tool copies it.
    pub fn is_floodmark_only(&self) -> bool {
        self.name.starts_with("floodmark.")
    }

    /// Whether `value` must not be shown.
    pub fn is_sensitive(&self, value: Option<&str>) -> bool {
        matches!(self.kind, SettingKind::Password) || value.is_some_and(|value| is_url_with_secret(self.name, value))
    }

    /// Whether a node judges this setting only if one of its listeners or connections uses it. A file may choose a TLS
    /// version, a mechanism or a class that Floodmark lacks, as long as nothing depends on that choice.
    pub(crate) fn is_judged_only_in_use(&self) -> bool {
        let is_choice = matches!(self.kind, SettingKind::OneOf(_) | SettingKind::ListOf(_) | SettingKind::Class(_));
        is_choice && (self.name.starts_with("ssl.") || self.name.starts_with("sasl."))
    }

    /// Returns the value in its canonical spelling, or says what is wrong with it.
    pub(crate) fn check(&self, value: &str) -> Result<String, String> {
        let value = self.kind.check(value.trim())?;
        match self.default {
            Some(default) if self.support == Support::DefaultOnly && value != default => {
                Err(format!("Floodmark supports only the default, {default}"))
            }
            _ => Ok(value),
        }
    }
}

impl SettingKind {
    fn check(self, value: &str) -> Result<String, String> {
        let whole_number = |min: i64, max: i64| match value.parse::<i64>() {
            Ok(number) if (min..=max).contains(&number) => Ok(number.to_string()),
            _ if min == i64::MIN => Err("expected a whole number".to_owned()),
            _ => Err(format!("expected a whole number from {min} to {max}")),
        };
        let one_of = |choices: &[&str], value: &str| {
            let value = short_name_of_class(value);
            if choices.contains(&value) {
                Ok(value.to_owned())
            } else {
                Err(format!("expected one of {}", choices.join(", ")))
            }
        };
        match self {
            Self::Bool => one_of(&["true", "false"], &value.to_ascii_lowercase()),
            Self::Short(min) => whole_number(min.into(), i16::MAX.into()),
            Self::Int(min) => whole_number(min.into(), i32::MAX.into()),
            Self::IntUpTo(min, max) => whole_number(min.into(), max.into()),
            Self::Long(min) => whole_number(min, i64::MAX),
            Self::Ratio => match value.parse::<f64>() {
                Ok(0.0..=1.0) => Ok(value.to_owned()),
                _ => Err("expected a number from 0 to 1".to_owned()),
            },
            Self::PositiveDouble => match value.parse::<f64>() {
                Ok(1.0..) => Ok(value.to_owned()),
                _ => Err("expected a number of at least 1".to_owned()),
            },
            Self::Double => value.parse::<f64>().map(|_| value.to_owned()).map_err(|_| "expected a number".to_owned()),
            Self::Class(built_in) => {
                let class = value.strip_prefix("org.apache.kafka.").and_then(|path| path.rsplit('.').next());
                if value.is_empty() || class.is_some_and(|class| built_in.contains(&class)) {
                    Ok(value.to_owned())
                } else {
                    Err("Floodmark cannot load Java plugins".to_owned())
                }
            }
            Self::Password => Ok(value.to_owned()),
            Self::OneOf(choices) => one_of(choices, value),
            Self::ListOf(choices) => {
                Ok(split_list(value).map(|item| one_of(choices, item)).collect::<Result<Vec<_>, _>>()?.join(","))
            }
            Self::Replicas => value.parse::<ThrottledReplicas>().map(|_| value.to_owned()),
            Self::MirrorSource => value.parse::<Mirroring>().map(|_| value.to_owned()),
            // A properties file takes quotes and trailing comments literally, which would silently name some other
            // directory or host.
            Self::Text | Self::List if value.starts_with(['"', '\'', '“', '‘']) => {
                Err("quotes would become part of the value; remove them".to_owned())
            }
            Self::Text | Self::List if value.contains(" #") || value.contains("\t#") => {
                Err("a comment must be on a line of its own".to_owned())
            }
            Self::Text | Self::List => Ok(value.to_owned()),
        }
    }
}

/// Kafka's built-in assignors can be named by their class too.
fn short_name_of_class(value: &str) -> &str {
    match value.strip_prefix("org.apache.kafka.coordinator.group.") {
        Some("assignor.UniformAssignor") => "uniform",
        Some("assignor.RangeAssignor") => "range",
        Some("assignor.SimpleAssignor") => "simple",
        Some("streams.assignor.StickyTaskAssignor") => "sticky",
        _ => value,
    }
}

/// Splits a comma-separated value into its trimmed, non-empty items.
pub fn split_list(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Returns "; did you mean …?" if `key` looks like a misspelling of one of `names`, and otherwise an empty string.
pub(crate) fn suggestion<'a>(key: &str, names: impl Iterator<Item = &'a str>) -> String {
    closest_name(key, names).map(|name| format!("; did you mean {name}?")).unwrap_or_default()
}

/// Returns the one of `names` that `key` is most likely a misspelling of, if any is close enough.
pub(crate) fn closest_name<'a>(key: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let key = key.to_ascii_lowercase().replace(['_', '-'], ".");
    let similar_length = names.filter(|name| name.len().abs_diff(key.len()) <= 3);
    let (distance, name) = similar_length.map(|name| (strsim::damerau_levenshtein(&key, name), name)).min()?;
    (distance <= (key.len() / 4).clamp(1, 3)).then_some(name)
}
