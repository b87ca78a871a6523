//! Each node's settings, with ports that are free.

use std::net::TcpListener;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::Address;

use super::ClusterCommand;
use crate::cli::print_stderr;
use crate::cli::settings::{apply_environment, apply_overrides};

const HOST: &str = "127.0.0.1";
/// More voters than this only slow the quorum down. Further nodes are brokers alone.
const MAX_VOTERS: u16 = 5;
/// What tells the nodes apart, and so cannot be set for all of them. HTTP can only be turned off.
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

    /// Each node's file, checked.
    pub(super) fn build_node_properties(&self, directory: &Path) -> Result<Vec<Properties>> {
        let Self { nodes, port, .. } = *self;
        ensure!(port.checked_add(nodes - 1).is_some(), "--port {port} leaves no room for {nodes} nodes");
        let is_plain = directory.to_str().is_some_and(|path| !path.contains(','));
        ensure!(is_plain, "{} must be UTF-8 and have no comma", directory.display());
        let given = self.user_properties()?;

        // All are held at once, so that they differ from each other.
        let bind = |port| {
            TcpListener::bind((HOST, port))
                .with_context(|| format!("cannot listen on {HOST}:{port}; try another --port"))
        };
        let mut held = (1..=nodes).map(|id| bind(self.client_address(id).port)).collect::<Result<Vec<_>>>()?;
        let mut reserve = |wanted: u16| -> Result<Address> {
            let listener = bind(wanted).or_else(|_| bind(0))?;
            let address = Address::new(HOST, listener.local_addr()?.port());
            held.push(listener);
            Ok(address)
        };
        let controllers = (0..nodes.min(MAX_VOTERS)).map(|_| reserve(0)).collect::<Result<Vec<_>>>()?;
        let settings_of = |id: u16| {
            let mut properties = self.base_properties(id, &controllers, directory);
            given.iter().for_each(|given| properties.set(&given.key, &given.value, &given.origin));
            let config = NodeConfig::new(&properties)?;
            if let Some(http) = &config.http {
                properties.set("http.listener", &reserve(http.bind.port)?.to_string(), "floodmark cluster");
            }
            if id == 1 {
                config.warnings.iter().for_each(|warning| print_stderr(format_args!("warning: {warning}")));
                config.no_effect_keys.iter().for_each(|key| print_no_effect_note(key));
            }
            Ok(properties)
        };
        (1..=nodes).map(settings_of).collect()
    }

    /// What the user wants for every node.
    fn user_properties(&self) -> Result<Properties> {
        let mut given = Properties::default();
        apply_environment(&mut given)?.iter().for_each(|name| print_no_effect_note(name));
        apply_overrides(&mut given, &self.overrides);
        let is_own =
            |key: &str, value: &str| PER_NODE_SETTINGS.contains(&key) && (key, value) != ("http.listener", "off");
        if let Some(own) = given.iter().find(|each| is_own(&each.key, &each.value)) {
            bail!("{} {}: each node needs its own, so use --port, --nodes or --data-dir", own.origin, own.key);
        }
        Ok(given)
    }

    fn base_properties(&self, id: u16, controllers: &[Address], directory: &Path) -> Properties {
        let voters: Vec<_> = (1..).zip(controllers).map(|(id, address)| format!("{id}@{address}")).collect();
        let controller = controllers.get(usize::from(id - 1)).map(|address| format!(",CONTROLLER://{address}"));
        let (mut properties, copies) = (Properties::default(), self.nodes.min(3));
        let mut set = |key: &str, value: &dyn ToString| properties.set(key, &value.to_string(), "floodmark cluster");
        set("node.id", &id);
        set("process.roles", &if controller.is_some() { "broker,controller" } else { "broker" });
        set("listeners", &format!("PLAINTEXT://{}{}", self.client_address(id), controller.unwrap_or_default()));
        set("controller.listener.names", &"CONTROLLER");
        set("controller.quorum.voters", &voters.join(","));
        set("log.dirs", &directory.join(format!("node-{id}")).display());
        set("default.replication.factor", &copies);
        set("offsets.topic.replication.factor", &copies);
        set("transaction.state.log.replication.factor", &copies);
        set("min.insync.replicas", &(copies / 2 + 1));
        properties
    }
}

fn print_no_effect_note(name: &str) {
    print_stderr(format_args!("note: {} has no effect in Floodmark", name.escape_debug()));
}
