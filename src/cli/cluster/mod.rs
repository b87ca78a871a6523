//! `floodmark cluster`: runs a whole cluster on this machine, with each node in a child process.

mod directory;
mod node;
mod ports;
mod readiness;
mod report;
mod settings;
mod user_command;

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;
use tokio::time::timeout;

use directory::ClusterDirectory;
use node::{ChildNode, wait_for_next_exit};
use ports::ReservedPorts;
use readiness::{ReadinessCheck, WantedTopic};
use report::Reporter;
use user_command::UserCommand;

use super::line_queue::describe_dropped;
use super::output::{flush_queued_lines, queue_standard_error, queue_standard_output};
use super::print_stderr;
use super::settings::{KeyValue, parse_key_value};
use super::signals::stop_requested;

pub use user_command::CommandExit;

/// If the cluster is not ready after this long, the user is told where the nodes' logs are.
const SLOW_START_THRESHOLD: Duration = Duration::from_secs(10);

/// Run a local cluster until SIGTERM or Ctrl-C, or for as long as a command runs.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark cluster --port 19092 --override num.partitions=6\n  \
    floodmark cluster --port 0 --temp --topic orders:3 -- pytest")]
pub struct ClusterCommand {
    /// The number of nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    nodes: u16,
    /// The first node's client port. The other nodes use the following ports, and each console's port is 1000 lower.
    /// With 0, every port is a free one
    #[arg(long, default_value_t = 9092)]
    port: u16,
    /// Where the nodes keep their settings, logs and data. A second run reuses it
    #[arg(long, value_name = "DIR", default_value = "floodmark-data/cluster")]
    data_dir: PathBuf,
    /// Keep everything in a new temporary directory, and remove that at the end
    #[arg(long, conflicts_with = "data_dir")]
    temp: bool,
    /// A topic to create before the cluster counts as ready. May be repeated
    #[arg(long = "topic", value_name = "NAME[:PARTITIONS]")]
    topics: Vec<WantedTopic>,
    /// A setting for every node. May be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    overrides: Vec<KeyValue>,
    /// Print one line of JSON when the cluster is ready
    #[arg(long)]
    json: bool,
    /// A command to run once the cluster is ready, with KAFKA_BOOTSTRAP_SERVERS set. The cluster then stops, and exits
    /// with the command's code
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl ClusterCommand {
    pub async fn run(self) -> Result<()> {
        let stop = stop_requested()?;
        queue_standard_output(describe_dropped)?;
        queue_standard_error(describe_dropped)?;
        let ports = ReservedPorts::for_nodes(self.nodes, self.port)?;
        let directory = if self.temp {
            ClusterDirectory::create_temporary()?
        } else {
            ClusterDirectory::open(&self.data_dir, self.nodes)?
        };
        let mut cluster = LocalCluster { nodes: Vec::new(), ports, directory };
        let outcome = self.run_cluster(&mut cluster, stop).await;
        let stopped = cluster.stop().await;
        outcome.and(stopped)
    }

    async fn run_cluster(&self, cluster: &mut LocalCluster, stop: impl Future<Output = ()>) -> Result<()> {
        let mut stop = std::pin::pin!(stop);
        let has_command = !self.command.is_empty();
        tokio::select! {
            biased;
            () = &mut stop => {
                // Exit code 0 would say that the command has succeeded.
                ensure!(!has_command, "stopped by a signal before the command was started");
                return Ok(());
            }
            started = self.start(cluster) => started?,
        }
        let reporter = Reporter { is_json: self.json, has_command };
        reporter.report_ready(cluster)?;

        let servers = cluster.bootstrap_servers();
        let until_done = async {
            let Some((program, arguments)) = self.command.split_first() else {
                stop.await;
                return Ok(());
            };
            // The command shares the output, and the report must come before anything that it prints.
            flush_queued_lines();
            UserCommand::start(program, arguments, &servers)?.wait().await
        };
        tokio::select! {
            outcome = until_done => outcome,
            Err(error) = cluster.report_exits(&reporter) => Err(error),
        }
    }

    /// Starts the nodes, and waits until the cluster takes writes.
    async fn start(&self, cluster: &mut LocalCluster) -> Result<()> {
        let node_properties = self.build_node_properties(&mut cluster.ports, &cluster.directory)?;
        let check = ReadinessCheck::new(&cluster.ports.clients, &node_properties[0])?;
        cluster.ports.hand_over_to_nodes();
        // Ctrl-C goes to every process in the terminal's foreground group. A command that handles it may need the
        // cluster while it cleans up, so the nodes stay out of that group.
        let has_own_process_group = !self.command.is_empty();
        for (id, properties) in (1..).zip(&node_properties) {
            cluster.nodes.push(ChildNode::start(id, &cluster.directory, properties, has_own_process_group)?);
        }
        let ready = async {
            let mut ready = std::pin::pin!(check.wait_until_ready(&self.topics));
            if let Ok(outcome) = timeout(SLOW_START_THRESHOLD, &mut ready).await {
                return outcome;
            }
            let logs = cluster.directory.path().join("node-*.log");
            print_stderr(format_args!("still starting; {} say what the nodes are waiting for", logs.display()));
            ready.await
        };
        tokio::select! {
            outcome = ready => outcome,
            (node, _) = wait_for_next_exit(&mut cluster.nodes) => {
                bail!("node {} did not start: {}", node.id, node.exit_reason())
            }
        }
    }
}

/// The processes of a cluster, and what is held for them until they have stopped.
struct LocalCluster {
    nodes: Vec<ChildNode>,
    ports: ReservedPorts,
    directory: ClusterDirectory,
}

impl LocalCluster {
    /// The brokers' addresses, as a value for `bootstrap.servers`.
    fn bootstrap_servers(&self) -> String {
        Vec::from_iter(self.ports.clients.iter().map(ToString::to_string)).join(",")
    }

    /// Reports each node that exits.
    async fn report_exits(&mut self, reporter: &Reporter) -> Result<Infallible> {
        loop {
            let (node, status) = wait_for_next_exit(&mut self.nodes).await;
            reporter.report_exit(node, status)?;
        }
    }

    async fn stop(mut self) -> Result<()> {
        for node in &self.nodes {
            if self.directory.is_temporary() {
                // A clean shutdown would only take time to save what is about to be removed.
                node.kill();
            } else {
                node.request_stop();
            }
        }
        for process in self.nodes.iter_mut().filter_map(|node| node.process.as_mut()) {
            process.wait().await?;
        }
        self.directory.close()
    }
}
