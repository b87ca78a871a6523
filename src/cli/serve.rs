//! `floodmark serve`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use floodmark_broker::{LogLevels, Loggers, NodeOptions, Ready};
use floodmark_config::NodeConfig;
use floodmark_host::os::Runtimes;
use floodmark_raft::SledStore;
use tokio::sync::oneshot;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::reload;

use super::settings::{KeyValue, apply_overrides, parse_key_value, read_properties};
use super::signals::stop_requested;

/// Run one node in the foreground, until SIGTERM or Ctrl-C.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark serve config/single-node.properties --override num.partitions=6\n\n\
    RUST_LOG=floodmark=debug logs more.")]
pub struct Serve {
    #[command(flatten)]
    node: NodeFile,
    /// Also stop when the `floodmark cluster` that holds this lock file does
    #[arg(long, value_name = "FILE")]
    stop_with: Option<PathBuf>,
}

#[derive(Args)]
pub struct NodeFile {
    /// A Kafka server.properties. Without one, this is a single node on localhost:9092
    file: Option<PathBuf>,
    /// A setting that wins over the file's. May be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    overrides: Vec<KeyValue>,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let loggers = start_logging()?;
        let mut config = self.node.read()?;
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let without_effect = std::mem::take(&mut config.without_effect);
        let on_ready = |Ready { id, cluster_id, endpoints }| {
            if !without_effect.is_empty() {
                tracing::info!(
                    "these Kafka settings have no effect in Floodmark: {}",
                    without_effect.join(", ").escape_debug()
                );
            }
            let endpoints: Vec<_> = endpoints.iter().map(|(name, address)| format!("{name}://{address}")).collect();
            tracing::info!("node {id} of cluster {cluster_id} is ready on {}", endpoints.join(", "));
        };
        Runtimes::start().context("cannot start threads")?.run(async |host| {
            let (signalled, orphaned) = (stop_requested()?, self.stop_with.as_deref().map(lock_released).transpose()?);
            let stop = async {
                tokio::select! {
                    () = signalled => {}
                    Some(_) = async { Some(orphaned?.await) } => {}
                }
            };
            let options = NodeOptions { loggers, ..NodeOptions::new(host, config, Box::new(SledStore::open)) };
            floodmark_broker::run(options, on_ready, stop).await?;
            tracing::info!("stopped");
            Ok(())
        })
    }
}

impl NodeFile {
    pub fn read(&self) -> Result<NodeConfig> {
        let mut properties = self.file.as_deref().map(read_properties).transpose()?.unwrap_or_default();
        if self.file.is_none() {
            properties.set("listeners", "PLAINTEXT://localhost:9092", "the default");
            let concerns_identity = |key: &str| key == "broker.id" || key.starts_with("controller.quorum.");
            if !self.overrides.iter().any(|(key, _)| concerns_identity(key)) {
                properties.set("node.id", "1", "the default");
            }
        }
        apply_overrides(&mut properties, &self.overrides);
        Ok(NodeConfig::new(&properties)?)
    }
}

fn start_logging() -> Result<Loggers> {
    // openraft reports each missed heartbeat as an error. What matters to an operator, we say ourselves.
    let quiet = Targets::new().with_target("floodmark", LevelFilter::INFO);
    let wanted: Targets = match std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.is_empty()) {
        Some(wanted) => wanted.parse().map_err(|error| anyhow!("RUST_LOG={wanted}: {error}"))?,
        None => quiet,
    };
    let mut levels = LogLevels::from_iter(wanted.iter().map(|(target, level)| (target.to_owned(), level)));
    levels.extend(wanted.default_level().map(|level| (String::new(), level)));
    let (filter, handle) = reload::Layer::new(Targets::from_iter(levels.clone()));
    let format = tracing_subscriber::fmt::layer().with_target(false).with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry()
        .with(filter)
        .with(format.with_writer(std::io::stderr).log_internal_errors(false))
        .init();
    // It fails only once the subscriber is gone, and that lasts as long as the process.
    Ok(Loggers::new(levels, move |levels| drop(handle.reload(Targets::from_iter(levels.clone())))))
}

/// Ends when nobody holds the lock on `path`. The kernel lets go of a lock however its holder dies.
fn lock_released(path: &Path) -> Result<oneshot::Receiver<()>> {
    // A node that is paused when its parent dies must wake up to notice.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::CONT))?;
    let file = std::fs::File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let (held, released) = oneshot::channel();
    std::thread::spawn(move || drop((file.lock_shared(), held)));
    Ok(released)
}
