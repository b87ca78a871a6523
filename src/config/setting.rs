//! What is known about one setting.

use crate::secret::is_url_with_secret;
use crate::{Mirroring, ThrottledReplicas};

#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    pub kind: SettingKind,
    pub default: Option<&'static str>,
    pub support: Support,
    pub doc: &'static str,
}

/// A type with its range. Numbers carry their least value.
#[derive(Clone, Copy, Debug)]
pub enum SettingKind {
    Bool,
    Short(i16),
    Int(i32),
    IntUpTo(i32, i32),
    Long(i64),
    /// From 0 to 1.
    Ratio,
    Text,
    /// Text that is never shown.
    Password,
    OneOf(&'static [&'static str]),
    List,
    ListOf(&'static [&'static str]),
    /// A [`ReplicaSet`].
    Replicas,
    /// A [`Mirroring`].
    MirrorSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Full,
    /// Checked, stored and reported, but without effect. Setting it earns a notice.
    NoEffect,
    /// Anything but the default would be a promise of safety that is not kept, so it is refused.
    DefaultOnly,
}

impl Setting {
    /// Kafka does not know such a setting. It is shown only where it is set, and as read-only, so that no tool copies it.
    pub fn is_floodmark_only(&self) -> bool {
        self.name.starts_with("floodmark.")
    }

    /// Whether `value` must not be shown.
    pub fn is_sensitive(&self, value: Option<&str>) -> bool {
        matches!(self.kind, SettingKind::Password) || value.is_some_and(|value| is_url_with_secret(self.name, value))
    }

    /// The value in its usual spelling, or what is wrong with it.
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
        let whole = |least: i64, most: i64| match value.parse::<i64>() {
            Ok(number) if (least..=most).contains(&number) => Ok(number.to_string()),
            _ if least == i64::MIN => Err("expected a whole number".to_owned()),
            _ => Err(format!("expected a whole number from {least} to {most}")),
        };
        let one_of = |choices: &[&str], value: &str| match choices.contains(&value) {
            true => Ok(value.to_owned()),
            false => Err(format!("expected one of {}", choices.join(", "))),
        };
        match self {
            Self::Bool => one_of(&["true", "false"], &value.to_ascii_lowercase()),
            Self::Short(least) => whole(least.into(), i16::MAX.into()),
            Self::Int(least) => whole(least.into(), i32::MAX.into()),
            Self::IntUpTo(least, most) => whole(least.into(), most.into()),
            Self::Long(least) => whole(least, i64::MAX),
            Self::Ratio => match value.parse::<f64>() {
                Ok(0.0..=1.0) => Ok(value.to_owned()),
                _ => Err("expected a number from 0 to 1".to_owned()),
            },
            Self::Password => Ok(value.to_owned()),
            Self::OneOf(choices) => one_of(choices, value),
            Self::ListOf(choices) => {
                Ok(split_list(value).map(|item| one_of(choices, item)).collect::<Result<Vec<_>, _>>()?.join(","))
            }
            Self::Replicas => value.parse::<ThrottledReplicas>().map(|_| value.to_owned()),
            Self::MirrorSource => value.parse::<Mirroring>().map(|_| value.to_owned()),
            // Taken literally, either of these would quietly name some other directory or host.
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

pub fn split_list(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// "; did you mean …?" if one of `names` is a likely spelling of `key`, and otherwise nothing.
pub(crate) fn suggestion<'a>(key: &str, names: impl Iterator<Item = &'a str>) -> String {
    closest_name(key, names).map(|name| format!("; did you mean {name}?")).unwrap_or_default()
}

/// The one of `names` that `key` is a likely misspelling of.
pub(crate) fn closest_name<'a>(key: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let key = key.to_ascii_lowercase().replace(['_', '-'], ".");
    let within_reach = names.filter(|name| name.len().abs_diff(key.len()) <= 3);
    let (distance, name) = within_reach.map(|name| (strsim::damerau_levenshtein(&key, name), name)).min()?;
    (distance <= (key.len() / 4).clamp(1, 3)).then_some(name)
}
