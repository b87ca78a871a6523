//! `floodmark serve`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use floodmark_broker::{Node, NodeOptions, ReadyNode};
use floodmark_config::table::LOGGING_FORMAT;
use floodmark_config::{NodeConfig, Properties};
use floodmark_console::Console;
use floodmark_host::os::{self, Runtimes};
use floodmark_raft::SledStore;
use tokio::sync::oneshot;

use super::settings::{KeyValue, apply_environment, apply_overrides, parse_key_value, read_properties};
use super::signals::stop_requested;
use super::{PreformattedError, logging};

/// Run one node in the foreground, until SIGTERM, SIGHUP or Ctrl-C.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark serve config/single-node.properties --override num.partitions=6\n\n\
    Variables such as KAFKA_NUM_PARTITIONS win over the file. RUST_LOG=floodmark=debug logs more.")]
pub struct ServeCommand {
    #[command(flatten)]
    node: NodeConfigArgs,
    /// Be a node of the `floodmark cluster` that holds this lock file: stop with it, and read no KAFKA_ variables
    #[arg(long, value_name = "FILE")]
    stop_with: Option<PathBuf>,
}

#[derive(Args)]
pub struct NodeConfigArgs {
    /// A Kafka server.properties. Without one, this is a single node on localhost:9092
    file: Option<PathBuf>,
    /// A setting that wins over the file's. May be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    overrides: Vec<KeyValue>,
}

impl ServeCommand {
    pub fn run(self) -> Result<()> {
        let (properties, passed_over) = self.node.read_properties(self.stop_with.is_none())?;
        let as_json = properties.get(LOGGING_FORMAT.name) == Some("json");
        let outcome = self.run_node(&properties, passed_over, as_json);
        outcome.map_err(|error| match as_json {
            true => PreformattedError(logging::json_line("ERROR", &format!("{error:#}"))).into(),
            false => error,
        })
    }

    fn run_node(&self, properties: &Properties, mut without_effect: Vec<String>, as_json: bool) -> Result<()> {
        let (loggers, config) = (logging::start(as_json)?, NodeConfig::new(properties)?);
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        without_effect.extend_from_slice(&config.no_effect_keys);
        Runtimes::start().context("cannot start threads")?.run(async |host| {
            let (signalled, orphaned) =
                (stop_requested()?, self.stop_with.as_deref().map(watch_for_lock_release).transpose()?);
            let stop = async {
                tokio::select! {
                    () = signalled => {}
                    Some(_) = async { Some(orphaned?.await) } => {}
                }
            };
            let node = Node::new(NodeOptions { loggers, ..NodeOptions::new(host, config, Box::new(SledStore::open)) })?;
            let console = Console::start(node.inspector.clone()).await.map_err(|problem| anyhow!(problem))?;
            node.run(|ready| log_ready(ready, console.as_ref(), &without_effect), stop).await?;
            tracing::info!("stopped");
            Ok(())
        })
    }
}

impl NodeConfigArgs {
    pub fn read_config(&self) -> Result<NodeConfig> {
        Ok(NodeConfig::new(&self.read_properties(true)?.0)?)
    }

    /// Also returns the variables that are Kafka's, and no setting.
    fn read_properties(&self, with_environment: bool) -> Result<(Properties, Vec<String>)> {
        let mut properties = self.file.as_deref().map(read_properties).transpose()?.unwrap_or_default();
        let passed_over = if with_environment { apply_environment(&mut properties)? } else { Vec::new() };
        apply_overrides(&mut properties, &self.overrides);
        if self.file.is_none() {
            if properties.get("listeners").is_none() {
                properties.set("listeners", "PLAINTEXT://localhost:9092", "the default");
            }
            let concerns_identity =
                |key: &str| ["node.id", "broker.id"].contains(&key) || key.starts_with("controller.quorum.");
            if !properties.iter().any(|property| concerns_identity(&property.key)) {
                properties.set("node.id", "1", "the default");
            }
        }
        Ok((properties, passed_over))
    }
}

fn log_ready(ReadyNode { id, cluster, endpoints }: ReadyNode, console: Option<&Console>, without_effect: &[String]) {
    if !without_effect.is_empty() {
        tracing::info!(
            "these Kafka settings have no effect in Floodmark: {}",
            without_effect.join(", ").escape_debug()
        );
    }
    if let Some(Console { url, warning, .. }) = console {
        warning.inspect(|warning| tracing::warn!("{warning}"));
        tracing::info!("the console is at {url}, and the metrics are at {url}/metrics");
    }
    let endpoints: Vec<_> = endpoints.iter().map(|(name, address)| format!("{name}://{address}")).collect();
    tracing::info!("node {id} of cluster {cluster} is ready on {}", endpoints.join(", "));
}

/// Ends when nobody holds the lock on `path`. The kernel lets go of a lock however its holder dies.
fn watch_for_lock_release(path: &Path) -> Result<oneshot::Receiver<()>> {
    os::resume_when_parent_dies()?;
    let file = std::fs::File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let (held, released) = oneshot::channel();
    std::thread::spawn(move || drop((file.lock_shared(), held)));
    Ok(released)
}
