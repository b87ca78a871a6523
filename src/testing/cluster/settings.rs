//! Building the properties of each node of a local cluster.

use anyhow::{Result, bail};
use floodmark_config::{NodeConfig, Properties};

use super::directory::ClusterDirectory;
use super::ports::ReservedPorts;

/// The origin that an error message gives for a setting which the cluster has made.
const ORIGIN: &str = "floodmark cluster";
/// The settings that the cluster makes for each node, and that the user therefore cannot override. The one exception is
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

/// Builds and validates the properties of every node, in order of node id. Also returns the warnings for the user.
pub fn build_node_properties(
    user_properties: &Properties,
    ports: &mut ReservedPorts,
    directory: &ClusterDirectory,
) -> Result<(Vec<Properties>, Vec<String>)> {
    refuse_per_node_settings(user_properties)?;
    let mut all_properties = Vec::new();
    let mut notes = Vec::new();
    for id in 1..=ports.clients.len() as u16 {
        let mut properties = base_properties(id, ports, directory);
        for property in user_properties.iter() {
            properties.set(&property.key, &property.value, &property.origin);
        }
        let config = NodeConfig::new(&properties)?;
        if let Some(http) = &config.http {
            properties.set("http.listener", &ports.reserve_for_console(http.bind.port)?.to_string(), ORIGIN);
        }
        // All nodes have the same warnings.
        if id == 1 {
            notes.extend(config.warnings.iter().map(|warning| format!("warning: {warning}")));
            notes.extend(config.no_effect_keys.iter().map(|key| no_effect_note(key)));
        }
        all_properties.push(properties);
    }
    Ok((all_properties, notes))
}

/// What the user is told about a setting or a variable that Floodmark accepts and does not use.
pub fn no_effect_note(name: &str) -> String {
    format!("note: {} has no effect in Floodmark", name.escape_debug())
}

fn refuse_per_node_settings(user_properties: &Properties) -> Result<()> {
    let is_per_node =
        |key: &str, value: &str| PER_NODE_SETTINGS.contains(&key) && (key, value) != ("http.listener", "off");
    if let Some(property) = user_properties.iter().find(|property| is_per_node(&property.key, &property.value)) {
        bail!("{} {}: each node needs its own, so use --port, --nodes or --data-dir", property.origin, property.key);
    }
    Ok(())
}

/// A node's properties before the user's settings are applied.
fn base_properties(id: u16, ports: &ReservedPorts, directory: &ClusterDirectory) -> Properties {
    let index = usize::from(id - 1);
    let voters: Vec<_> = (1..).zip(&ports.controllers).map(|(id, address)| format!("{id}@{address}")).collect();
    let controller = ports.controllers.get(index).map(|address| format!(",CONTROLLER://{address}"));
    let replication_factor = ports.clients.len().min(3);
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
