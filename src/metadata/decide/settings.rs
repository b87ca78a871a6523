//! Changing settings at run time.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::table::MIN_INSYNC_REPLICAS;
use floodmark_config::{Kind, Overrides, Scope};
use floodmark_wire::{ApiError, ErrorCode, TopicId};
use serde::{Deserialize, Serialize};

use super::{Decision, Draft};
use crate::{Record, Settings, Topic};

/// The longest string that every version of DescribeConfigs can carry.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

/// Makes all of the edits or none. Making them twice changes nothing more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlterSettings {
    /// `None` for the whole cluster.
    pub topic: Option<TopicId>,
    pub edits: Vec<(String, Edit)>,
    pub validate_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    Set(String),
    Delete,
    /// Adds items to a list.
    Append(String),
    Subtract(String),
}

impl Decision for AlterSettings {
    type Reply = ();

    fn decide(self, draft: &mut Draft<'_>) -> Result<(), ApiError> {
        let topic = self.topic.map(|id| draft.image().topic(id).cloned().ok_or(ErrorCode::UnknownTopicOrPartition));
        let (topic, mut settings) = (topic.transpose()?, Settings::clone(&draft.image().settings));
        let (scope, old) =
            topic.as_ref().map_or((Scope::Cluster, &settings.overrides), |topic| (Scope::Topic, &topic.overrides));
        let mut overrides = old.clone();
        for (name, edit) in self.edits {
            // Kafka's codes.
            let is_request_blamed = scope == Scope::Cluster && matches!(edit, Edit::Set(_));
            let code = if is_request_blamed { ErrorCode::InvalidRequest } else { ErrorCode::InvalidConfig };
            edit.apply(scope, name, &mut overrides).map_err(|problem| ApiError::new(code, problem))?;
        }
        if self.validate_only || overrides == *old {
            return Ok(());
        }
        let min_isr = MIN_INSYNC_REPLICAS.setting.name;
        settings.needs_sweep |= overrides.get(min_isr) != old.get(min_isr);
        match topic {
            Some(topic) => draft.put(Record::Topic(Arc::new(Topic { overrides, ..Topic::clone(&topic) }))),
            None => settings.overrides = overrides,
        }
        if settings != *draft.image().settings {
            draft.put(Record::Settings(Arc::new(settings)));
        }
        Ok(())
    }
}

impl Edit {
    fn apply(self, scope: Scope, name: String, overrides: &mut Overrides) -> Result<(), String> {
        let current_items = || {
            let setting = &scope.find(&name).map_err(|error| error.0)?.setting;
            if !matches!(setting.kind, Kind::List | Kind::ListOf(_)) {
                return Err(format!("Items cannot be added to or taken from {name}, which is not a list."));
            }
            Ok(items(overrides.get(&name).map(String::as_str).or(setting.default).unwrap_or_default()))
        };
        let value = match self {
            Self::Set(value) => value,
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
