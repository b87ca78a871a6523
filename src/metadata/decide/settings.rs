//! Changing settings at run time.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::table::MIN_INSYNC_REPLICAS;
use floodmark_config::{Kind, Overrides, Scope};
use floodmark_wire::{ApiError, ErrorCode, TopicId};
use serde::{Deserialize, Serialize};

use super::{Decision, Draft};
use crate::{Change, Image, Owner, Record, Settings, Topic};

/// The longest string that every version of DescribeConfigs can carry.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

/// Makes all of the edits or none. Making them twice changes nothing more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlterSettings {
    pub subject: Subject,
    /// Whether all that the edits do not set goes back to its default.
    pub replaces_all: bool,
    pub edits: Vec<(String, Edit)>,
    pub validate_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subject {
    Topic(TopicId),
    Cluster,
    Other(Owner),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    Set(String),
    Delete,
    /// Adds items to a list.
    Append(String),
    Subtract(String),
    /// Sets a limit, unless it is overridden with a larger one.
    Raise(String),
    /// Sets a list to these items. If it is already overridden, only the items that both have remain.
    Restrict(String),
}

/// The value of a limit such as `retention.ms`, in which -1 stands for none.
pub fn as_limit(value: &str) -> u64 {
    value.parse().unwrap_or(u64::MAX)
}

impl AlterSettings {
    /// The subject's overrides as they are in `image`, and as they would be.
    pub fn preview<'a>(&self, image: &'a Image) -> Result<(&'a Overrides, Overrides), ApiError> {
        let (scope, old) = match &self.subject {
            Subject::Topic(id) => {
                (Scope::Topic, &image.topic(*id).ok_or(ErrorCode::UnknownTopicOrPartition)?.overrides)
            }
            Subject::Cluster => (Scope::Cluster, &image.settings.overrides),
            Subject::Other(owner @ Owner::Broker(_)) => (Scope::Broker, image.overrides(owner)),
            Subject::Other(owner @ Owner::Group(_)) => (Scope::Group, image.overrides(owner)),
        };
        let mut new = old.clone();
        // A tool that writes back what it has read leaves out what is shown as read-only.
        new.retain(|name, _| {
            !self.replaces_all || scope.find(name).is_ok_and(|known| known.setting.is_floodmarks_own())
        });
        for (name, edit) in self.edits.iter().cloned() {
            // Kafka's codes.
            let is_cluster_wide = scope == Scope::Broker && name == MIN_INSYNC_REPLICAS.setting.name;
            let is_request_blamed =
                !is_cluster_wide && matches!((scope, &edit), (Scope::Cluster | Scope::Broker, Edit::Set(_)));
            let code = if is_request_blamed { ErrorCode::InvalidRequest } else { ErrorCode::InvalidConfig };
            edit.apply(scope, name, &mut new).map_err(|problem| ApiError::new(code, problem))?;
        }
        scope.check_together(&new).map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))?;
        Ok((old, new))
    }
}

impl Decision for AlterSettings {
    type Reply = ();

    fn decide(self, draft: &mut Draft<'_>) -> Result<(), ApiError> {
        let image = draft.image().clone();
        let ((old, overrides), mut settings) = (self.preview(&image)?, Settings::clone(&image.settings));
        if self.validate_only || overrides == *old {
            return Ok(());
        }
        let min_isr = MIN_INSYNC_REPLICAS.setting.name;
        settings.needs_sweep |= overrides.get(min_isr) != old.get(min_isr);
        match self.subject {
            Subject::Topic(id) => {
                let topic = image.topic(id).ok_or(ErrorCode::UnknownTopicOrPartition)?;
                draft.put(Record::Topic(Arc::new(Topic { overrides, ..Topic::clone(topic) })));
            }
            Subject::Cluster => settings.overrides = overrides,
            Subject::Other(owner) if overrides.is_empty() => draft.push(Change::RemoveOverrides(owner)),
            Subject::Other(owner) => draft.put(Record::Overrides(owner, Arc::new(overrides))),
        }
        if settings != *image.settings {
            draft.put(Record::Settings(Arc::new(settings)));
        }
        Ok(())
    }
}

impl Edit {
    fn apply(self, scope: Scope, name: String, overrides: &mut Overrides) -> Result<(), String> {
        let current_items = || {
            let setting = &scope.find(&name).map_err(|error| error.0)?.setting;
            if !matches!(setting.kind, Kind::List | Kind::ListOf(_) | Kind::Replicas) {
                return Err(format!("Items cannot be added to or taken from {name}, which is not a list."));
            }
            Ok(items(overrides.get(&name).map(String::as_str).or(setting.default).unwrap_or_default()))
        };
        let value = match self {
            Self::Raise(value) if overrides.get(&name).is_some_and(|old| as_limit(old) >= as_limit(&value)) => {
                return Ok(());
            }
            Self::Set(value) | Self::Raise(value) => value,
            Self::Restrict(allowed) => {
                let mut remaining = items(&allowed);
                if let Some(old) = overrides.get(&name) {
                    remaining.retain(|item| items(old).contains(item));
                }
                remaining.join(",")
            }
            Self::Delete => {
                overrides.remove(&name);
                return Ok(());
            }
            Self::Append(added) => {
                let (mut all, mut seen) = ([current_items()?, items(&added)].concat(), BTreeSet::new());
                all.retain(|item| seen.insert(item.clone()));
                all.join(",")
            }
            Self::Subtract(taken) => {
                let (mut all, taken) = (current_items()?, BTreeSet::from_iter(items(&taken)));
                all.retain(|item| !taken.contains(item));
                all.join(",")
            }
        };
        if value.len() > MAX_VALUE_BYTES {
            return Err(format!(
                "The value of {name} would have {} bytes, and the limit is {MAX_VALUE_BYTES}.",
                value.len()
            ));
        }
        let value = scope.check(&name, &value).map_err(|error| error.0)?;
        overrides.insert(name, value);
        Ok(())
    }
}

fn items(list: &str) -> Vec<String> {
    floodmark_config::split_list(list).map(str::to_owned).collect()
}
