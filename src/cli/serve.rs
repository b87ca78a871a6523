//! `floodmark serve`: runs one node in the foreground.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use floodmark_broker::{Node, NodeOptions, ReadyNode};
use floodmark_config::table::LOGGING_FORMAT;
use floodmark_config::{NodeConfig, Properties};
use floodmark_console::Console;
use floodmark_faults::FaultAgent;
use floodmark_host::Host;
use floodmark_host::os::{self, Runtimes};
use floodmark_raft::SledStore;
use floodmark_wire::RELEASE;
use tokio::sync::oneshot;

use super::node_config::{NodeConfigArgs, use_kerberos_config};
use super::output::print;
use super::signals::stop_requested;
use super::{PreformattedError, logging};

/// Run one node in the foreground, until SIGTERM, SIGHUP or Ctrl-C.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark serve config/single-node.properties --override num.partitions=6\n\n\
    Environment variables such as KAFKA_NUM_PARTITIONS override the file. RUST_LOG=floodmark=debug logs more.")]
pub struct ServeCommand {
    #[command(flatten)]
    node: NodeConfigArgs,
    /// Run as a node of the `floodmark cluster` that holds this lock file: stop when it stops, and ignore KAFKA_
    /// variables
    #[arg(long, value_name = "FILE")]
    stop_with: Option<PathBuf>,
    /// List every problem with the settings and the files that they name, and start nothing. Exits with 3 if the node
    /// would not start
    #[arg(long)]
    check: bool,
    /// Print this line on standard output once the node is ready, for a program that waits for it
    #[arg(long, value_name = "TEXT")]
    ready_line: Option<String>,
    /// Ignore the listeners, credentials and limits that were set at run time, so that a bad one can be deleted
    #[arg(long, conflicts_with = "check")]
    without_run_time_settings: bool,
}

impl ServeCommand {
    pub fn run(self) -> Result<()> {
        if self.check { self.node.check() } else { self.run_with_supervisor(None) }
    }

    /// Runs a node into which `floodmark cluster` can inject faults, through the socket on standard input.
    pub fn run_as_cluster_node(self) -> Result<()> {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        socket.peer_addr().context("only `floodmark cluster` can start this command; use `floodmark serve`")?;
        self.run_with_supervisor(Some(socket))
    }

    fn run_with_supervisor(self, supervisor: Option<UnixStream>) -> Result<()> {
        let (properties, unused_variables) = self.node.read_properties(self.stop_with.is_none())?;
        let as_json = properties.get(LOGGING_FORMAT.name) == Some("json");
        match self.run_node(&properties, unused_variables, as_json, supervisor) {
            // In a JSON log, the final error must be a JSON line too.
            Err(error) if as_json => Err(PreformattedError(logging::json_line("ERROR", &format!("{error:#}"))).into()),
            result => result,
        }
    }

    fn run_node(
        &self,
        properties: &Properties,
        mut no_effect_keys: Vec<String>,
        as_json: bool,
        supervisor: Option<UnixStream>,
    ) -> Result<()> {
        let loggers = logging::start(as_json)?;
        let config = NodeConfig::new(properties)?;
        use_kerberos_config(properties);
        tracing::info!("starting Floodmark {RELEASE}");
        for warning in &config.warnings {
            tracing::warn!("{warning}");
        }
        no_effect_keys.extend_from_slice(&config.no_effect_keys);
        Runtimes::start().context("cannot start threads")?.run(async |host| {
            let signalled = stop_requested()?;
            let lock_released = self.stop_with.as_deref().map(watch_for_lock_release).transpose()?;
            let stop = async {
                tokio::select! {
                    () = signalled => {}
                    Some(_) = async { Some(lock_released?.await) } => {
                        tracing::info!("stopping, because no `floodmark cluster` holds the lock file of --stop-with");
                    }
                }
            };
            let run_on = async |host: Host, agent: Option<&Arc<FaultAgent>>| {
                let fault_hooks = agent.map(FaultAgent::broker_hooks);
                let options = NodeOptions::new(host, config, Box::new(SledStore::open));
                let ignores_run_time_settings = self.without_run_time_settings;
                let node = Node::new(NodeOptions { loggers, fault_hooks, ignores_run_time_settings, ..options })?;
                if let Some(agent) = agent {
                    agent.attach(&node.inspector);
                }
                let console = Console::start(node.inspector.clone()).await.map_err(|problem| anyhow!(problem))?;
                let on_ready = |ready| {
                    log_ready(ready, console.as_ref(), &no_effect_keys);
                    if let Some(Err(error)) = self.ready_line.as_ref().map(print) {
                        tracing::warn!("cannot print the text of --ready-line: {error}");
                    }
                };
                anyhow::Ok(node.run(Box::new(on_ready), Box::pin(stop)).await?)
            };
            match supervisor {
                None => run_on(host, None).await?,
                Some(socket) => {
                    let agent = FaultAgent::start(host, socket).context("cannot hear from `floodmark cluster`")?;
                    agent.run_as_node(run_on(agent.host(), Some(&agent))).await?;
                }
            }
            tracing::info!("stopped");
            Ok(())
        })
    }
}

fn log_ready(ReadyNode { id, cluster, endpoints }: ReadyNode, console: Option<&Console>, no_effect_keys: &[String]) {
    if !no_effect_keys.is_empty() {
        tracing::info!(
            "these Kafka settings have no effect in Floodmark: {}",
            no_effect_keys.join(", ").escape_debug()
        );
    }
    if let Some(Console { url, warning, .. }) = console {
        if let Some(warning) = warning {
            tracing::warn!("{warning}");
        }
        tracing::info!("the console is at {url}, and the metrics are at {url}/metrics");
    }
    let endpoints: Vec<_> = endpoints.iter().map(|(name, address)| format!("{name}://{address}")).collect();
    tracing::info!("node {id} of cluster {cluster} is ready on {}", endpoints.join(", "));
}

/// Returns a future that completes when no process holds the exclusive lock on `path`. The kernel releases a lock
/// however its holder dies, even by SIGKILL.
fn watch_for_lock_release(path: &Path) -> Result<oneshot::Receiver<()>> {
    os::resume_when_parent_dies()?;
    let file = std::fs::File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let (sender, released) = oneshot::channel();
    std::thread::spawn(move || {
        // This blocks until the lock is free. An error is treated the same way, since the lock then cannot be watched.
        let _ = file.lock_shared();
        // Dropping the sender completes the receiver.
        drop(sender);
    });
    Ok(released)
}
