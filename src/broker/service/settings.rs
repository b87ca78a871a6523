//! Changing the settings of topics, groups, nodes, loggers and subscriptions to clients' metrics.

use floodmark_config::{NodeConfig, Overrides, check_group_overrides};
use floodmark_metadata::OverridesOwner;
use floodmark_metadata::decide::{AlterSettings, FindTopic, SettingEdit, SettingsTarget, check_topic_name};
use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};
use floodmark_security::{Operation, Resource, check_trusts_itself};
use floodmark_wire::{ApiError, ErrorCode, NodeId};
use tokio::time::Instant;

use super::duplicates::find_duplicates;
use super::{Service, invalid_request};
use crate::run_time_settings::{check_credentials, is_per_broker};
use crate::server::EndpointType;

/// Something that has settings. A node is named by its id as text, and the empty name stands for every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConfigResource<'a> {
    Topic(&'a str),
    Node(&'a str),
    Loggers(&'a str),
    Group(&'a str),
    Subscription(&'a str),
}

/// The changes to one resource's settings.
pub struct SettingsChange {
    pub edits: Vec<(String, SettingEdit)>,
    /// Whether overrides that `edits` does not mention are removed.
    pub replaces_all: bool,
    pub validate_only: bool,
}

impl<'a> ConfigResource<'a> {
    /// The resource whose ACLs control access to these settings.
    pub fn acl_resource(self) -> Resource<'a> {
        match self {
            Self::Topic(name) => Resource::Topic(name),
            Self::Group(id) => Resource::Group(id),
            Self::Node(_) | Self::Loggers(_) | Self::Subscription(_) => Resource::Cluster,
        }
    }
}

impl Service<'_> {
    /// Makes all of the edits or none. `change` is an error if it could not be parsed, which only a caller with the
    /// permission is told.
    pub async fn alter_settings(
        &self,
        resource: ConfigResource<'_>,
        change: Result<SettingsChange, ApiError>,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::AlterConfigs, resource.acl_resource())?;
        let SettingsChange { edits, replaces_all, validate_only } = change?;
        if let Some(name) = find_duplicates(edits.iter().map(|(name, _)| name)).first() {
            return Err(invalid_request(format!("Error due to duplicate config keys: {name}")));
        }
        let server = self.server;
        let target = match resource {
            ConfigResource::Topic("") | ConfigResource::Group("") | ConfigResource::Subscription("") => {
                return Err(invalid_request("Only brokers have a default resource."));
            }
            ConfigResource::Topic(name) => {
                check_topic_name(name)?;
                SettingsTarget::Topic(self.forward_to_controller(FindTopic::Named(name.to_owned()), deadline).await?.id)
            }
            ConfigResource::Node("") => SettingsTarget::Cluster,
            // A controller takes the settings of any node, so that one which cannot start with them can be mended.
            ConfigResource::Node(id) if server.endpoint_type == EndpointType::Controller => {
                let number = id.parse().ok().and_then(NodeId::from_wire);
                let id = number.ok_or_else(|| invalid_request(format!("{id:?} is not a node's id.")))?;
                let is_other_broker = id != server.id && server.image().broker(id).is_some();
                if let Some((key, _)) = edits.iter().find(|edit| is_other_broker && depends_on_node(edit)) {
                    return Err(invalid_request(format!(
                        "Only broker {id} can check {key}, so set it through a broker."
                    )));
                }
                SettingsTarget::Other(OverridesOwner::Broker(id))
            }
            ConfigResource::Node(id) => {
                self.check_is_this_node(id)?;
                SettingsTarget::Other(OverridesOwner::Broker(server.id))
            }
            ConfigResource::Loggers(_) if replaces_all => {
                return Err(invalid_request("Loggers are changed by IncrementalAlterConfigs."));
            }
            ConfigResource::Loggers(id) => {
                self.check_is_this_node(id)?;
                let changes = edits.iter().map(log_level_change).collect::<Result<Vec<_>, _>>()?;
                return self.alter_loggers(&changes, validate_only).await;
            }
            ConfigResource::Group(id) => SettingsTarget::Other(OverridesOwner::Group(id.into())),
            ConfigResource::Subscription(name) => SettingsTarget::Other(OverridesOwner::Subscription(name.into())),
        };
        let mut decision = AlterSettings { target, replaces_all, edits, validate_only };
        if let ConfigResource::Group(_) = resource {
            self.take_ownership_of_dead_letters(&mut decision)?;
        }
        if !self.is_step_in_a_repair(&decision).await {
            self.check_against_own_file(&decision).await?;
        }
        self.forward_to_controller(decision, deadline).await
    }

    /// Whether `decision` only deletes settings of a node that cannot run with those that it has. With two bad settings,
    /// neither could otherwise be deleted first.
    async fn is_step_in_a_repair(&self, decision: &AlterSettings) -> bool {
        let image = self.server.image();
        let own_id = OverridesOwner::Broker(self.server.id);
        matches!(&decision.target, SettingsTarget::Other(owner) if *owner == own_id)
            && decision.edits.iter().all(|(_, edit)| matches!(edit, SettingEdit::Delete))
            && self.check_node_settings(&image.settings.overrides, image.overrides(&own_id)).await.is_err()
    }

    /// Checks what depends on this node's properties file, which the controller cannot see.
    async fn check_against_own_file(&self, decision: &AlterSettings) -> Result<(), ApiError> {
        let server = self.server;
        let image = server.image();
        let own_id = OverridesOwner::Broker(server.id);
        match &decision.target {
            SettingsTarget::Cluster => {
                self.check_node_settings(&decision.preview(&image)?.1, image.overrides(&own_id)).await
            }
            SettingsTarget::Other(owner) if *owner == own_id => {
                self.check_node_settings(&image.settings.overrides, &decision.preview(&image)?.1).await
            }
            SettingsTarget::Other(OverridesOwner::Group(_)) => {
                let (_, overrides) = decision.preview(&image)?;
                check_group_overrides(image.setting_sources(&overrides, server.id, &server.config.values))
                    .map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))
            }
            SettingsTarget::Topic(_) | SettingsTarget::Other(_) => Ok(()),
        }
    }

    /// Checks that this node could run with these overrides.
    async fn check_node_settings(&self, cluster: &Overrides, broker: &Overrides) -> Result<(), ApiError> {
        let server = self.server;
        let new = server.config.with_overrides(cluster, broker).map_err(|error| invalid_request(error.0))?;
        let old = server.live_config.borrow().clone();
        if shuts_out_every_client(&new) && !shuts_out_every_client(&old) {
            return Err(invalid_request("With these limits no client could connect, not even to change them back."));
        }
        let is_bound = |bind: &_| old.listeners.all().any(|endpoint| endpoint.bind == *bind);
        for endpoint in new.listeners.broker.iter().filter(|endpoint| !is_bound(&endpoint.bind)) {
            let refuse =
                |cause| invalid_request(format!("Listener {} cannot use {}: {cause}", endpoint.name, endpoint.bind));
            drop(server.host.network.listen(&endpoint.bind).await.map_err(refuse)?);
        }
        if new.listeners == old.listeners && new.connections == old.connections {
            return Ok(());
        }
        let host = server.host.clone();
        let find_problems = move || {
            let mut problems = check_credentials(&host, &new);
            problems.extend(find_loss_of_trust(&old, &new, host.wall_clock_ms()).filter(|_| problems.is_empty()));
            problems
        };
        let problems = server.host.blocking(find_problems).await;
        if problems.is_empty() { Ok(()) } else { Err(invalid_request(problems.join("; "))) }
    }

    async fn alter_loggers(&self, changes: &[(&str, Option<&str>)], validate_only: bool) -> Result<(), ApiError> {
        let loggers = &self.server.loggers;
        let before = loggers.describe();
        loggers.alter(changes, validate_only)?;
        let changed = before.into_iter().zip(loggers.describe()).filter(|(old, new)| old != new);
        let values = changed.map(|((name, old), (_, new))| ValueChange::new(name, Some(old), Some(new)));
        let change = AdminChange::of_node(AdminAction::ChangeLogLevels, self.server.id).with_values(values);
        self.record_changes(change.unless_without_values()).await;
        Ok(())
    }

    pub(super) fn check_is_this_node(&self, id: &str) -> Result<(), ApiError> {
        let own_id = self.server.id;
        if id.parse() == Ok(own_id.0) {
            Ok(())
        } else {
            Err(invalid_request(format!("This is node {own_id}, and not {id:?}.")))
        }
    }
}

/// Says why nodes with the settings `new` would not trust each other's certificates, if they do with `old`. Open
/// connections stay open, so that would otherwise show only at the next restart. This blocks.
fn find_loss_of_trust(old: &NodeConfig, new: &NodeConfig, now_ms: i64) -> Option<String> {
    let pairs = [
        (&old.listeners.to_brokers, &new.listeners.to_brokers),
        (&old.listeners.to_controllers, &new.listeners.to_controllers),
    ];
    pairs.into_iter().find_map(|(old, new)| {
        check_trusts_itself(old.tls.as_ref()?, now_ms).ok()?;
        let cause = check_trusts_itself(new.tls.as_ref()?, now_ms).err()?;
        Some(format!(
            "Nodes would not trust this node's certificate ({cause}). Add its issuer to the trust stores first."
        ))
    })
}

/// Whether only the node itself can tell that it could run with this edit, because it names files or ports.
fn depends_on_node((key, edit): &(String, SettingEdit)) -> bool {
    is_per_broker(key) && !matches!(edit, SettingEdit::Delete)
}

fn shuts_out_every_client(NodeConfig { connections, listeners, .. }: &NodeConfig) -> bool {
    let is_closed =
        |max_connections: usize, max_per_second: Option<u32>| max_connections == 0 || max_per_second == Some(0);
    let admits_no_address =
        connections.max_per_address == 0 && connections.host_overrides.values().all(|&max| max == 0);
    admits_no_address
        || is_closed(connections.max_connections, connections.max_per_second)
        || listeners.broker.iter().all(|listener| is_closed(listener.max_connections, listener.max_per_second))
}

/// Converts an edit to a logger's name and its new level, where `None` resets the level.
fn log_level_change((name, edit): &(String, SettingEdit)) -> Result<(&str, Option<&str>), ApiError> {
    match edit {
        SettingEdit::Set(level) | SettingEdit::Raise(level) => Ok((name, Some(level))),
        SettingEdit::Delete => Ok((name, None)),
        SettingEdit::Append(_) | SettingEdit::Subtract(_) | SettingEdit::Restrict(_) => {
            Err(invalid_request(format!("The level of {name} is not a list.")))
        }
    }
}
