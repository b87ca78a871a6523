//! Who may name a share group's dead-letter topic, and creating that topic on their behalf.

use std::sync::Arc;

use floodmark_config::table::{DEAD_LETTER_COPIES_RECORD, DEAD_LETTER_OWNER, DEAD_LETTER_TOPIC, DEAD_LETTERS_ENABLE};
use floodmark_config::{Overridable, Overrides, ShareGroupSettings};
use floodmark_metadata::decide::{AlterSettings, SettingEdit, check_topic_name};
use floodmark_security::{Operation, Resource};
use floodmark_share::{TopicCreator, format_owner};
use floodmark_wire::{ApiError, ErrorCode};
use tokio::time::Instant;

use super::{NewTopic, NewTopicLayout, Service};
use crate::server::{CONTROLLER_TIMEOUT, Server};

/// The name under which the timeline shows the creation of a dead-letter topic.
const CREATOR_CLIENT_ID: &str = "dead letters";

/// The value of `floodmark.dead.letters.owner` with which a caller becomes the owner without changing anything else.
const CALLER_AS_OWNER: &str = "me";
/// The settings that decide which records go where, and so take the owner's permissions.
const OWNED_SETTINGS: [&Overridable; 2] = [&DEAD_LETTER_TOPIC, &DEAD_LETTER_COPIES_RECORD];

impl Service<'_> {
    /// If `decision` changes a group's dead-letter settings, checks that the caller may write the topic, and adds an
    /// edit that makes the caller the owner of the group's dead letters.
    pub(super) fn take_ownership_of_dead_letters(&self, decision: &mut AlterSettings) -> Result<(), ApiError> {
        let invalid = |problem: String| ApiError::new(ErrorCode::InvalidConfig, problem);
        let owner_key = DEAD_LETTER_OWNER.setting.name;
        let image = self.server.image();
        let (current, _) = decision.preview(&image)?;
        let mut asks_for_ownership = false;
        for (_, edit) in decision.edits.extract_if(.., |(name, _)| name == owner_key) {
            match edit {
                SettingEdit::Set(value) if value == CALLER_AS_OWNER => asks_for_ownership = true,
                // A tool that writes back all the settings that it has read also sends the owner.
                SettingEdit::Set(value) if current.get(owner_key) == Some(&value) => {}
                _ => return Err(invalid(format!("{owner_key} can only be set to {CALLER_AS_OWNER:?}."))),
            }
        }
        let (_, overrides) = decision.preview(&image)?;
        let names = OWNED_SETTINGS.map(|owned| owned.setting.name);
        let mut edits = decision.edits.iter();
        let sets_any = edits.any(|(name, edit)| names.contains(&name.as_str()) && !matches!(edit, SettingEdit::Delete));
        let changes_any = names.iter().any(|&name| current.get(name) != overrides.get(name));
        // Otherwise an administrator who applies the settings again would lend the owner every permission.
        if sets_any && !changes_any && !asks_for_ownership && current.contains_key(owner_key) {
            keep_ownership(decision, current);
            return Ok(());
        }
        let takes_ownership = sets_any || asks_for_ownership;
        let sources = image.setting_sources(&overrides, self.server.id, &self.server.config.values);
        match ShareGroupSettings::new(sources).dead_letters {
            Some(settings) if takes_ownership => {
                check_topic_name(&settings.topic).map_err(|error| invalid(error.message.unwrap_or_default()))?;
                settings.check_topic_name().map_err(|error| invalid(error.0))?;
                self.authorize_with_reason(Operation::Write, Resource::Topic(&settings.topic))?;
                decision.edits.push((owner_key.to_owned(), SettingEdit::Set(format_owner(self.caller))));
            }
            None if asks_for_ownership => return Err(invalid("The group has no dead-letter topic.".to_owned())),
            // The edit also keeps a change that races with the naming of a topic from using that namer's permissions.
            None if takes_ownership || overrides.contains_key(owner_key) => {
                decision.edits.push((owner_key.to_owned(), SettingEdit::Delete));
            }
            _ => {}
        }
        Ok(())
    }
}

/// Has `decision` write the owner and all the owned settings as they are in `current`. If that is out of date, one
/// user's settings then cannot end up with another's permissions.
fn keep_ownership(decision: &mut AlterSettings, current: &Overrides) {
    for kept in OWNED_SETTINGS.into_iter().chain([&DEAD_LETTER_OWNER]) {
        let name = kept.setting.name;
        decision.edits.retain(|(edited, _)| edited != name);
        decision
            .edits
            .push((name.to_owned(), current.get(name).cloned().map_or(SettingEdit::Delete, SettingEdit::Set)));
    }
}

/// Creates dead-letter topics with default settings, with the permissions of their owner.
pub fn dead_letter_topic_creator(server: &Arc<Server>) -> TopicCreator {
    // The server's inspector refers to the queues, so a strong reference would be a cycle.
    let server = Arc::downgrade(server);
    Box::new(move |caller, name| {
        let server = server.upgrade();
        Box::pin(async move {
            let server = server.ok_or(ErrorCode::BrokerNotAvailable)?;
            let service = Service {
                server: &server,
                caller: &caller,
                client_id: CREATOR_CLIENT_ID,
                has_logged_in_with_token: false,
                injected_error: None,
            };
            let layout = NewTopicLayout::Spread { partitions: None, replication_factor: None };
            let overrides = Overrides::from([(DEAD_LETTERS_ENABLE.setting.name.to_owned(), true.to_string())]);
            let topic = NewTopic { name, layout, overrides, validate_only: false };
            service.create_topic(topic, None, Instant::now() + CONTROLLER_TIMEOUT).await.map(drop)
        })
    })
}
