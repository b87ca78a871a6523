//! Building the properties of each node of `floodmark cluster`.

use anyhow::{Result, bail};
use floodmark_config::{NodeConfig, Properties};

use super::ClusterCommand;
use super::directory::ClusterDirectory;
use super::ports::ReservedPorts;
use crate::cli::print_stderr;
use crate::cli::settings::{apply_environment, apply_overrides};

/// The origin that an error message gives for a setting which this command has set.
const ORIGIN: &str = "floodmark cluster";
/// The settings that this command sets for each node, and that the user therefore cannot override. The one exception is
/// `http.listener=off`.
const PER_NODE_SETTINGS: [&str; 12] = [
    "process.roles",
    "advertised.listeners",
    "metadata.log.dir",
    "controller.quorum.bootstrap.servers",
    "node.id",
    "broker.id",
    "listeners",
    "http.listener",
    "http.advertised.url",
    "log.dirs",
    "log.dir",
    "controller.quorum.voters",
];

impl ClusterCommand {
    /// Builds and validates the properties of every node, in order of node id.
    pub(super) fn build_node_properties(
        &self,
        ports: &mut ReservedPorts,
        directory: &ClusterDirectory,
    ) -> Result<Vec<Properties>> {
        let user_properties = self.user_properties()?;
        let mut all_properties = Vec::new();
        for id in 1..=self.nodes {
            let mut properties = self.base_properties(id, ports, directory);
            for property in user_properties.iter() {
                properties.set(&property.key, &property.value, &property.origin);
            }
            let config = NodeConfig::new(&properties)?;
            if let Some(http) = &config.http {
                properties.set("http.listener", &ports.reserve_for_console(http.bind.port)?.to_string(), ORIGIN);
            }
            // All nodes have the same warnings, so print them once.
            if id == 1 {
                for warning in &config.warnings {
                    print_stderr(format_args!("warning: {warning}"));
                }
                for key in &config.no_effect_keys {
                    print_no_effect_note(key);
                }
            }
            all_properties.push(properties);
        }
        Ok(all_properties)
    }

    /// The settings that the user has given for all nodes, in the environment or with `--override`.
    fn user_properties(&self) -> Result<Properties> {
        let mut user_properties = Properties::default();
        // In a test suite, variables such as `KAFKA_COMPRESSION_TYPE` are meant for the application's client.
        let is_for_tests = self.temp || !self.command.is_empty();
        if !is_for_tests {
            for name in apply_environment(&mut user_properties)? {
                print_no_effect_note(&name);
            }
        }
        apply_overrides(&mut user_properties, &self.overrides);
        let is_per_node =
            |key: &str, value: &str| PER_NODE_SETTINGS.contains(&key) && (key, value) != ("http.listener", "off");
        if let Some(property) = user_properties.iter().find(|property| is_per_node(&property.key, &property.value)) {
            bail!(
                "{} {}: each node needs its own, so use --port, --nodes or --data-dir",
                property.origin,
                property.key
            );
        }
        Ok(user_properties)
    }

    /// A node's properties before the user's settings are applied.
    fn base_properties(&self, id: u16, ports: &ReservedPorts, directory: &ClusterDirectory) -> Properties {
        let index = usize::from(id - 1);
        let voters: Vec<_> = (1..).zip(&ports.controllers).map(|(id, address)| format!("{id}@{address}")).collect();
        let controller = ports.controllers.get(index).map(|address| format!(",CONTROLLER://{address}"));
        let replication_factor = self.nodes.min(3);
        let mut properties = Properties::default();
        let mut set = |key: &str, value: &dyn ToString| properties.set(key, &value.to_string(), ORIGIN);
        set("node.id", &id);
        set("process.roles", &if controller.is_some() { "broker,controller" } else { "broker" });
        set("listeners", &format!("PLAINTEXT://{}{}", ports.clients[index], controller.unwrap_or_default()));
        set("controller.listener.names", &"CONTROLLER");
        set("controller.quorum.voters", &voters.join(","));
        set("log.dirs", &directory.data_directory(id).display());
        set("default.replication.factor", &replication_factor);
        set("offsets.topic.replication.factor", &replication_factor);
        set("transaction.state.log.replication.factor", &replication_factor);
        set("min.insync.replicas", &(replication_factor / 2 + 1));
        // The usual three seconds spare a large group some rebalances, but would hold up every test that consumes.
        set("group.initial.rebalance.delay.ms", &0);
        properties
    }
}

fn print_no_effect_note(name: &str) {
    print_stderr(format_args!("note: {} has no effect in Floodmark", name.escape_debug()));
}
