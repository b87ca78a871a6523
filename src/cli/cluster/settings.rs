//! Building the properties of each node of `floodmark cluster`, and finding free ports for them.

use std::net::TcpListener;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::Address;

use super::ClusterCommand;
use crate::cli::print_stderr;
use crate::cli::settings::{apply_environment, apply_overrides};

const HOST: &str = "127.0.0.1";
/// More voters than this would only slow the quorum down. Any further nodes have only the broker role.
const MAX_VOTERS: u16 = 5;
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
    pub(super) fn client_address(&self, id: u16) -> Address {
        Address::new(HOST, self.port + (id - 1))
    }

    /// Builds and validates the properties of every node, in order of node id.
    pub(super) fn build_node_properties(&self, directory: &Path) -> Result<Vec<Properties>> {
        let Self { nodes, port, .. } = *self;
        ensure!(
            port.checked_add(nodes - 1).is_some(),
            "--port {port} is too high: {nodes} nodes would need ports above 65535"
        );
        let is_plain = directory.to_str().is_some_and(|path| !path.contains(','));
        ensure!(is_plain, "{} must be UTF-8 and have no comma", directory.display());
        let user_properties = self.user_properties()?;

        // Every port stays bound until this function returns, so that no port is chosen twice.
        let bind = |port| {
            TcpListener::bind((HOST, port)).map_err(|error| {
                anyhow!(
                    "cannot listen on {HOST}:{port}: {error}; if a cluster is running already, stop it, or pass \
                     another --port and --data-dir"
                )
            })
        };
        let mut held_listeners =
            (1..=nodes).map(|id| bind(self.client_address(id).port)).collect::<Result<Vec<_>>>()?;
        // Takes the wanted port if it is free, and otherwise any free port. 0 also means any port.
        let mut reserve = |wanted: u16| -> Result<Address> {
            let listener = bind(wanted).or_else(|_| bind(0))?;
            let address = Address::new(HOST, listener.local_addr()?.port());
            held_listeners.push(listener);
            Ok(address)
        };
        let controllers = (0..nodes.min(MAX_VOTERS)).map(|_| reserve(0)).collect::<Result<Vec<_>>>()?;
        let settings_of = |id: u16| {
            let mut properties = self.base_properties(id, &controllers, directory);
            for property in user_properties.iter() {
                properties.set(&property.key, &property.value, &property.origin);
            }
            let config = NodeConfig::new(&properties)?;
            if let Some(http) = &config.http {
                properties.set("http.listener", &reserve(http.bind.port)?.to_string(), "floodmark cluster");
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
            Ok(properties)
        };
        (1..=nodes).map(settings_of).collect()
    }

    /// The settings that the user has given for all nodes, in the environment or with `--override`.
    fn user_properties(&self) -> Result<Properties> {
        let mut user_properties = Properties::default();
        for name in apply_environment(&mut user_properties)? {
            print_no_effect_note(&name);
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
    fn base_properties(&self, id: u16, controllers: &[Address], directory: &Path) -> Properties {
        let voters: Vec<_> = (1..).zip(controllers).map(|(id, address)| format!("{id}@{address}")).collect();
        let controller = controllers.get(usize::from(id - 1)).map(|address| format!(",CONTROLLER://{address}"));
        let replication_factor = self.nodes.min(3);
        let mut properties = Properties::default();
        let mut set = |key: &str, value: &dyn ToString| properties.set(key, &value.to_string(), "floodmark cluster");
        set("node.id", &id);
        set("process.roles", &if controller.is_some() { "broker,controller" } else { "broker" });
        set("listeners", &format!("PLAINTEXT://{}{}", self.client_address(id), controller.unwrap_or_default()));
        set("controller.listener.names", &"CONTROLLER");
        set("controller.quorum.voters", &voters.join(","));
        set("log.dirs", &directory.join(format!("node-{id}")).display());
        set("default.replication.factor", &replication_factor);
        set("offsets.topic.replication.factor", &replication_factor);
        set("transaction.state.log.replication.factor", &replication_factor);
        set("min.insync.replicas", &(replication_factor / 2 + 1));
        properties
    }
}

fn print_no_effect_note(name: &str) {
    print_stderr(format_args!("note: {} has no effect in Floodmark", name.escape_debug()));
}
