//! Changing the settings of a topic, a broker, a group, a subscription or the cluster at run time.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::table::{MIN_INSYNC_REPLICAS, PUSH_INTERVAL_MS};
use floodmark_config::{OverrideScope, Overrides, SettingKind, check_can_be_honoured};
use floodmark_wire::{ApiError, ErrorCode, TopicId};
use serde::{Deserialize, Serialize};

use super::{Decision, DraftBatch};
use crate::{ClusterSettings, MetadataChange, MetadataImage, MetadataRecord, OverridesOwner, Topic};

/// The longest string that every version of DescribeConfigs can carry.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;
/// Every new client is matched against every subscription.
const MAX_SUBSCRIPTIONS: usize = 100;

/// Makes all of the edits or none. Making them a second time changes nothing more, so a retry is safe.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlterSettings {
    pub target: SettingsTarget,
    /// Whether every setting that the edits do not set goes back to its default, as in Kafka's AlterConfigs.
    pub replaces_all: bool,
    pub edits: Vec<(String, SettingEdit)>,
    pub validate_only: bool,
}

/// What the changed settings belong to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SettingsTarget {
    Topic(TopicId),
    Cluster,
    Other(OverridesOwner),
}

/// A change to one setting.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SettingEdit {
    Set(String),
    Delete,
    /// Adds items to a list.
    Append(String),
    /// Removes items from a list.
    Subtract(String),
    /// Sets a limit, unless it is already overridden with a larger one.
    Raise(String),
    /// Sets a list to these items. If it is already overridden, only the items that both have remain.
    Restrict(String),
}

/// Parses a limit such as `retention.ms`. The value -1 means no limit, and gives the largest number.
pub fn parse_limit(value: &str) -> u64 {
    value.parse().unwrap_or(u64::MAX)
}

impl AlterSettings {
    /// Returns the target's overrides as they are in `image`, and as they would be after the edits.
    pub fn preview<'a>(&self, image: &'a MetadataImage) -> Result<(&'a Overrides, Overrides), ApiError> {
        let (scope, old) = match &self.target {
            SettingsTarget::Topic(id) => {
                (OverrideScope::Topic, &image.topic(*id).ok_or(ErrorCode::UnknownTopicOrPartition)?.overrides)
            }
            SettingsTarget::Cluster => (OverrideScope::Cluster, &image.settings.overrides),
            SettingsTarget::Other(owner) => (owner.scope(), image.overrides(owner)),
        };
        let mut new = old.clone();
        // Floodmark's own settings survive `replaces_all`. They are shown as read-only, so a tool that writes back what
        // it has read leaves them out.
        new.retain(|name, _| !self.replaces_all || scope.find(name).is_ok_and(|known| known.is_floodmark_only()));
        for (name, edit) in self.edits.iter().cloned() {
            let code = error_code_for_bad_edit(scope, &name, &edit);
            if let (OverrideScope::Cluster | OverrideScope::Broker, SettingEdit::Set(value)) = (scope, &edit) {
                check_can_be_honoured(&name, value)
                    .map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))?;
            }
            edit.apply(scope, name, &mut new).map_err(|problem| ApiError::new(code, problem))?;
        }
        scope.check_together(&new).map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))?;
        Ok((old, new))
    }
}

/// The error code for a bad name or value depends on the scope and the edit, exactly as in Kafka.
fn error_code_for_bad_edit(scope: OverrideScope, name: &str, edit: &SettingEdit) -> ErrorCode {
    match (scope, edit) {
        (OverrideScope::Broker, _) if name == MIN_INSYNC_REPLICAS.setting.name => ErrorCode::InvalidConfig,
        (OverrideScope::Subscription, SettingEdit::Set(value))
            if name == PUSH_INTERVAL_MS.setting.name && value.parse::<i32>().is_err() =>
        {
            ErrorCode::InvalidConfig
        }
        (OverrideScope::Cluster | OverrideScope::Broker | OverrideScope::Subscription, SettingEdit::Set(_)) => {
            ErrorCode::InvalidRequest
        }
        _ => ErrorCode::InvalidConfig,
    }
}

impl Decision for AlterSettings {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let image = draft.image().clone();
        let (old, overrides) = self.preview(&image)?;
        let mut settings = ClusterSettings::clone(&image.settings);
        if self.validate_only || overrides == *old {
            return Ok(());
        }
        if let SettingsTarget::Other(OverridesOwner::Subscription(_)) = self.target
            && old.is_empty()
            && image.subscriptions().count() >= MAX_SUBSCRIPTIONS
        {
            let problem = format!("A cluster can have {MAX_SUBSCRIPTIONS} subscriptions to clients' metrics.");
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        let min_isr = MIN_INSYNC_REPLICAS.setting.name;
        settings.needs_reconciliation |= overrides.get(min_isr) != old.get(min_isr);
        match self.target {
            SettingsTarget::Topic(id) => {
                let topic = image.topic(id).ok_or(ErrorCode::UnknownTopicOrPartition)?;
                draft.put(MetadataRecord::Topic(Arc::new(Topic { overrides, ..Topic::clone(topic) })));
            }
            SettingsTarget::Cluster => settings.overrides = overrides,
            SettingsTarget::Other(owner) if overrides.is_empty() => draft.push(MetadataChange::RemoveOverrides(owner)),
            SettingsTarget::Other(owner) => draft.put(MetadataRecord::Overrides(owner, Arc::new(overrides))),
        }
        if settings != *image.settings {
            draft.put(MetadataRecord::Settings(Arc::new(settings)));
        }
        Ok(())
    }
}

impl SettingEdit {
    fn apply(self, scope: OverrideScope, name: String, overrides: &mut Overrides) -> Result<(), String> {
        let current_items = || {
            let setting = scope.find(&name).map_err(|error| error.0)?;
            if !matches!(setting.kind, SettingKind::List | SettingKind::ListOf(_) | SettingKind::Replicas) {
                return Err(format!("Items cannot be added to or taken from {name}, which is not a list."));
            }
            Ok(list_items(overrides.get(&name).map(String::as_str).or(setting.default).unwrap_or_default()))
        };
        let value = match self {
            Self::Raise(value) if overrides.get(&name).is_some_and(|old| parse_limit(old) >= parse_limit(&value)) => {
                return Ok(());
            }
            Self::Set(value) | Self::Raise(value) => value,
            Self::Restrict(allowed) => {
                let mut remaining = list_items(&allowed);
                if let Some(old) = overrides.get(&name) {
                    remaining.retain(|item| list_items(old).contains(item));
                }
                remaining.join(",")
            }
            Self::Delete => {
                overrides.remove(&name);
                return Ok(());
            }
            Self::Append(added) => {
                let mut items = [current_items()?, list_items(&added)].concat();
                let mut seen = BTreeSet::new();
                items.retain(|item| seen.insert(item.clone()));
                items.join(",")
            }
            Self::Subtract(taken) => {
                let mut items = current_items()?;
                let taken = BTreeSet::from_iter(list_items(&taken));
                items.retain(|item| !taken.contains(item));
                items.join(",")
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

fn list_items(list: &str) -> Vec<String> {
    floodmark_config::split_list(list).map(str::to_owned).collect()
}
