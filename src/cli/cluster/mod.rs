//! `floodmark cluster`: runs a whole cluster on this machine, with each node in a child process.

mod node;
mod settings;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use floodmark_client::{Client, ClientOptions};
use floodmark_config::NodeConfig;
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use node::{ChildNode, lock_file, settings_file, wait_for_next_exit};

use super::line_queue::describe_dropped;
use super::output::{queue_standard_error, queue_standard_output};
use super::settings::{KeyValue, parse_key_value};
use super::signals::stop_requested;
use super::{print, print_stderr};

/// If the cluster is not ready after this long, the user is told where the nodes' logs are.
const SLOW_START_THRESHOLD: Duration = Duration::from_secs(10);

/// Run a local cluster, with each node as a child process, until SIGTERM or Ctrl-C.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark cluster --port 19092 --override num.partitions=6")]
pub struct ClusterCommand {
    /// The number of nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    nodes: u16,
    /// The first node's client port. The other nodes use the following ports, and each console's port is 1000 lower
    #[arg(long, default_value_t = 9092, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Where the nodes keep their settings, logs and data. A second run reuses it
    #[arg(long, value_name = "DIR", default_value = "floodmark-data/cluster")]
    data_dir: PathBuf,
    /// A setting for every node. May be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    overrides: Vec<KeyValue>,
}

impl ClusterCommand {
    pub async fn run(self) -> Result<()> {
        let mut stop = std::pin::pin!(stop_requested()?);
        queue_standard_output(describe_dropped)?;
        queue_standard_error(describe_dropped)?;
        let directory = std::path::absolute(&self.data_dir)?;
        let node_properties = self.build_node_properties(&directory)?;
        // The readiness check connects with the nodes' own inter-broker security settings.
        let connector = SecureConnector::open(&NodeConfig::new(&node_properties[0])?.listeners.to_brokers);
        let connector = Arc::new(connector.map_err(|problem| anyhow!(problem))?);
        let _lock = self.lock_data_directory(&directory)?;
        let mut nodes = Vec::new();
        for (id, properties) in (1..).zip(&node_properties) {
            nodes.push(ChildNode::start(id, self.client_address(id), &directory, properties)?);
        }
        let outcome = tokio::select! {
            () = &mut stop => Ok(()),
            failed = supervise(&mut nodes, &connector) => failed,
        };
        for node in &nodes {
            node.request_stop();
        }
        for process in nodes.iter_mut().filter_map(|node| node.process.as_mut()) {
            process.wait().await?;
        }
        outcome
    }

    /// Takes the lock file that the nodes watch. They stop when it is released, so none outlives this process. Also
    /// checks that the directory does not hold a cluster of a different size.
    fn lock_data_directory(&self, directory: &Path) -> Result<File> {
        let cannot_use = || format!("cannot use the data directory {}", directory.display());
        fs::create_dir_all(directory).with_context(cannot_use)?;
        let lock = File::create(lock_file(directory)).with_context(cannot_use)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "the data directory {} is in use by another cluster; stop it, or pass another --data-dir",
                    directory.display()
                )
            }
            locked => locked.with_context(cannot_use)?,
        }
        let existing = (1..).take_while(|&id| settings_file(directory, id).exists()).count();
        ensure!(
            existing == 0 || existing == usize::from(self.nodes),
            "the data directory {} holds a cluster of {existing} nodes; use --nodes {existing}, or another --data-dir",
            directory.display()
        );
        Ok(lock)
    }
}

/// Waits until the cluster is ready, and then reports each node that exits. Returns only with an error, such as a node
/// failing to start.
async fn supervise(nodes: &mut [ChildNode], connector: &Arc<SecureConnector>) -> Result<()> {
    let addresses: Vec<_> = nodes.iter().map(|node| node.address.clone()).collect();
    let logs = nodes[0].log_path.with_file_name("node-*.log");
    let ready = async {
        if timeout(SLOW_START_THRESHOLD, wait_until_writable(&addresses, connector)).await.is_err() {
            print_stderr(format_args!("still starting; {} say what the nodes are waiting for", logs.display()));
            wait_until_writable(&addresses, connector).await;
        }
    };
    tokio::select! {
        () = ready => {}
        (node, _) = wait_for_next_exit(nodes) => bail!("node {} did not start: {}", node.id, node.exit_reason()),
    }
    print_ready(nodes)?;
    loop {
        let (node, status) = wait_for_next_exit(nodes).await;
        let has_reported_error = status.code().is_some_and(|code| code != 0);
        let reason = if has_reported_error { format!(": {}", node.exit_reason()) } else { String::new() };
        print(format!("node {} is down ({status}){reason}. To bring it back:\n  {}", node.id, node.shell_command()))?;
    }
}

fn print_ready(nodes: &[ChildNode]) -> Result<()> {
    let servers: Vec<_> = nodes.iter().map(|node| node.address.to_string()).collect();
    let mut lines = vec![format!("bootstrap.servers={}", servers.join(","))];
    for ChildNode { id, address, console_url, log_path, process, .. } in nodes {
        let pid = process.as_ref().and_then(Child::id).unwrap_or_default();
        let console = console_url.as_ref().map(|url| format!("  console {url}")).unwrap_or_default();
        lines.push(format!("node {id}  pid {pid}  {address}{console}  log {}", log_path.display()));
    }
    print(format!("{}\nThe cluster is ready. Ctrl-C stops it.", lines.join("\n")))
}

/// Waits until every node knows all brokers, and sees a leader and a majority in sync for every partition. The wait for
/// partitions is limited to about two seconds per node, because some may never get there.
async fn wait_until_writable(addresses: &[Address], connector: &Arc<SecureConnector>) {
    for address in addresses {
        let options = ClientOptions { connector: connector.clone(), ..ClientOptions::new(vec![address.clone()]) };
        let client = Client::new(os::current(), options);
        let mut retries_left = 100;
        let mut pause = Duration::from_millis(5);
        loop {
            // An error only means that the node is not up yet.
            if let Ok(cluster) = client.fetch_metadata(None, false).await
                && cluster.brokers.len() >= addresses.len()
            {
                let mut partitions = cluster.topics.iter().flat_map(|topic| topic.partitions.values());
                let is_writable = partitions
                    .all(|info| info.leader.is_some() && 2 * info.in_sync_replicas.len() > info.replicas.len());
                if is_writable || retries_left == 0 {
                    break;
                }
                retries_left -= 1;
                pause = Duration::from_millis(20);
            }
            sleep(pause).await;
        }
    }
}
