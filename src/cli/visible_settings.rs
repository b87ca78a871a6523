//! A topic's settings, for commands that can do their work without them.

use std::str::FromStr;

use floodmark_client::{Client, ConfigResource, SettingDescription};

/// Empty if the settings cannot be fetched, as for a user who may not describe them.
pub struct VisibleTopicSettings(Vec<SettingDescription>);

impl VisibleTopicSettings {
    pub async fn fetch(client: &Client, topic: &str) -> Self {
        Self(client.describe_settings(ConfigResource::Topic(topic)).await.unwrap_or_default())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|setting| setting.name == name)?.value.as_deref()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    /// Whether `cleanup.policy` includes `policy`, or `None` if that is unknown.
    pub fn has_cleanup_policy(&self, policy: &str) -> Option<bool> {
        Some(self.text("cleanup.policy")?.contains(policy))
    }
}
