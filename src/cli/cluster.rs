//! `floodmark cluster`.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use floodmark_client::{Client, ClientOptions};
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::{Address, os};
use floodmark_security::Dialer;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::settings::{KeyValue, apply_overrides, parse_key_value};
use super::signals::stop_requested;
use super::{note, print};

const HOST: &str = "127.0.0.1";
/// More voters than this only slow the quorum down. Further nodes are brokers alone.
const MAX_VOTERS: u16 = 5;
const SLOW_START: Duration = Duration::from_secs(10);
/// What tells the nodes apart, and so cannot be set for all of them.
const OWN_SETTINGS: [&str; 10] = [
    "process.roles",
    "advertised.listeners",
    "metadata.log.dir",
    "controller.quorum.bootstrap.servers",
    "node.id",
    "broker.id",
    "listeners",
    "log.dirs",
    "log.dir",
    "controller.quorum.voters",
];

/// Run a local quorum as child processes, until SIGTERM or Ctrl-C.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark cluster --port 19092 --override num.partitions=6")]
pub struct Cluster {
    /// How many nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    nodes: u16,
    /// The first node's port for clients. The others follow it
    #[arg(long, default_value_t = 9092, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Where the nodes keep their settings, logs and data. A second run reuses it
    #[arg(long, value_name = "DIR", default_value = "floodmark-data/cluster")]
    data_dir: PathBuf,
    /// A setting for every node. May be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    overrides: Vec<KeyValue>,
}

struct Node {
    id: u16,
    address: Address,
    log: PathBuf,
    /// The program and its arguments.
    command: Vec<PathBuf>,
    process: Option<Child>,
}

impl Cluster {
    pub async fn run(self) -> Result<()> {
        let mut stop = std::pin::pin!(stop_requested()?);
        let directory = std::path::absolute(&self.data_dir)?;
        let files = self.settings(&directory)?;
        // It asks whether the nodes are ready as one of them would.
        let dialer = Dialer::open(&NodeConfig::new(&files[0])?.listeners.to_brokers);
        let dialer = Arc::new(dialer.map_err(|problem| anyhow!(problem))?);
        let _lock = self.claim(&directory)?;
        let mut nodes = Vec::new();
        for (id, properties) in (1..).zip(files) {
            nodes.push(Node::start(id, self.client_address(id), &directory, &properties)?);
        }
        let outcome = tokio::select! {
            () = &mut stop => Ok(()),
            failed = supervise(&mut nodes, &dialer) => failed,
        };
        nodes.iter().for_each(Node::ask_to_stop);
        for process in nodes.iter_mut().filter_map(|node| node.process.as_mut()) {
            process.wait().await?;
        }
        outcome
    }

    fn client_address(&self, id: u16) -> Address {
        Address::new(HOST, self.port + (id - 1))
    }

    /// Each node's file, checked.
    fn settings(&self, directory: &Path) -> Result<Vec<Properties>> {
        ensure!(
            self.port.checked_add(self.nodes - 1).is_some(),
            "--port {} leaves no room for {} nodes",
            self.port,
            self.nodes
        );
        ensure!(
            !directory.to_str().is_none_or(|path| path.contains(',')),
            "{} must be UTF-8 and have no comma",
            directory.display()
        );
        if let Some((key, _)) = self.overrides.iter().find(|(key, _)| OWN_SETTINGS.contains(&key.trim())) {
            bail!("--override {key}: each node needs its own, so use --port, --nodes or --data-dir");
        }
        // All are held at once, so that they differ from each other and from the clients' ports.
        let bind = |port| {
            TcpListener::bind((HOST, port))
                .with_context(|| format!("cannot listen on {HOST}:{port}; try another --port"))
        };
        let _client_ports =
            (1..=self.nodes).map(|id| bind(self.client_address(id).port)).collect::<Result<Vec<_>>>()?;
        let controller_ports = (0..self.nodes.min(MAX_VOTERS)).map(|_| bind(0)).collect::<Result<Vec<_>>>()?;
        let controllers = controller_ports.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
        let voters: Vec<_> = (1..).zip(&controllers).map(|(id, address)| format!("{id}@{address}")).collect();

        let copies = self.nodes.min(3);
        let settings_of = |id: u16| {
            let controller = controllers.get(usize::from(id - 1)).map(|address| format!(",CONTROLLER://{address}"));
            let mut properties = Properties::default();
            let mut set =
                |key: &str, value: &dyn ToString| properties.set(key, &value.to_string(), "floodmark cluster");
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
            apply_overrides(&mut properties, &self.overrides);
            let config = NodeConfig::new(&properties)?;
            if id == 1 {
                config.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
                config
                    .without_effect
                    .iter()
                    .for_each(|key| note(format_args!("note: {key} has no effect in Floodmark")));
            }
            Ok(properties)
        };
        (1..=self.nodes).map(settings_of).collect()
    }

    /// Takes the lock that the nodes watch, so that none outlives this process.
    fn claim(&self, directory: &Path) -> Result<File> {
        let cannot_use = || format!("cannot use the data directory {}", directory.display());
        fs::create_dir_all(directory).with_context(cannot_use)?;
        let lock = File::create(lock_file(directory)).with_context(cannot_use)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("the data directory {} is in use by another cluster", directory.display())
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

fn lock_file(directory: &Path) -> PathBuf {
    directory.join("cluster.lock")
}

fn settings_file(directory: &Path, id: u16) -> PathBuf {
    directory.join(format!("node-{id}.properties"))
}

/// Settings may hold passwords.
fn write_privately(path: &Path, content: &str) -> std::io::Result<()> {
    let mut file = File::options().create(true).write(true).truncate(true).mode(0o600).open(path)?;
    file.set_permissions(fs::Permissions::from_mode(0o600))?;
    file.write_all(content.as_bytes())
}

/// Ends only if a node fails to start.
async fn supervise(nodes: &mut [Node], dialer: &Arc<Dialer>) -> Result<()> {
    let addresses: Vec<_> = nodes.iter().map(|node| node.address.clone()).collect();
    let logs = nodes[0].log.with_file_name("node-*.log");
    let ready = async {
        if timeout(SLOW_START, accepts_writes(&addresses, dialer)).await.is_err() {
            note(format_args!("still starting; {} say what the nodes are waiting for", logs.display()));
            accepts_writes(&addresses, dialer).await;
        }
    };
    tokio::select! {
        () = ready => {}
        (node, _) = next_exit(nodes) => bail!("node {} did not start: {}", node.id, node.last_words()),
    }
    // The cluster runs on whether or not anybody reads this.
    let _ = announce(nodes);
    loop {
        let (node, status) = next_exit(nodes).await;
        let _ = print(format!("node {} is down ({status}). To bring it back:\n  {}", node.id, node.shell_command()));
    }
}

fn announce(nodes: &[Node]) -> Result<()> {
    let servers: Vec<_> = nodes.iter().map(|node| node.address.to_string()).collect();
    let mut lines = vec![format!("bootstrap.servers={}", servers.join(","))];
    for Node { id, address, log, process, .. } in nodes {
        let pid = process.as_ref().and_then(Child::id).unwrap_or_default();
        lines.push(format!("node {id}  pid {pid}  {address}  log {}", log.display()));
    }
    print(format!("{}\nThe cluster is ready. Ctrl-C stops it.", lines.join("\n")))
}

/// Waits until every node knows every other, and every partition that can have a leader has one.
async fn accepts_writes(addresses: &[Address], dialer: &Arc<Dialer>) {
    for address in addresses {
        let options = ClientOptions { dialer: dialer.clone(), ..ClientOptions::new(vec![address.clone()]) };
        let client = Client::new(os::current(), options);
        let (mut patience, mut pause) = (100, Duration::from_millis(5));
        loop {
            if let Some(cluster) =
                client.cluster(None, false).await.ok().filter(|cluster| cluster.brokers.len() >= addresses.len())
            {
                let mut partitions = cluster.topics.iter().flat_map(|topic| topic.partitions.values());
                if patience == 0
                    || partitions
                        .all(|each| each.leader.is_some() && 2 * each.in_sync_replicas.len() > each.replicas.len())
                {
                    break;
                }
                (patience, pause) = (patience - 1, Duration::from_millis(20));
            }
            sleep(pause).await;
        }
    }
}

async fn next_exit(nodes: &mut [Node]) -> (&Node, ExitStatus) {
    let (index, status) = std::future::poll_fn(|context| {
        let mut running =
            nodes.iter_mut().enumerate().filter_map(|(index, node)| Some((index, node.process.as_mut()?)));
        let exited = running.find_map(|(index, process)| match std::pin::pin!(process.wait()).poll(context) {
            std::task::Poll::Ready(status) => Some((index, status.unwrap_or_default())),
            std::task::Poll::Pending => None,
        });
        exited.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
    })
    .await;
    nodes[index].process = None;
    (&nodes[index], status)
}

impl Node {
    fn start(id: u16, address: Address, directory: &Path, properties: &Properties) -> Result<Self> {
        let (file, log) = (settings_file(directory, id), directory.join(format!("node-{id}.log")));
        write_privately(&file, &properties.render()).with_context(|| format!("cannot write {}", file.display()))?;
        let output = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .with_context(|| format!("cannot write {}", log.display()))?;
        let command = vec![std::env::current_exe()?, "serve".into(), file, "--stop-with".into(), lock_file(directory)];
        let process = Command::new(&command[0])
            .args(&command[1..])
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn();
        Ok(Self {
            id,
            address,
            log,
            process: Some(process.with_context(|| format!("cannot start node {id}"))?),
            command,
        })
    }

    fn ask_to_stop(&self) {
        if let Some(pid) = self.process.as_ref().and_then(|process| Pid::from_raw(process.id()? as i32)) {
            // A node that has already gone needs no asking, and a paused one must wake up to hear.
            let _ = kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT));
        }
    }

    fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        log.lines()
            .last()
            .and_then(|line| line.strip_prefix("error: "))
            .map_or_else(|| format!("see {}", self.log.display()), str::to_owned)
    }

    fn shell_command(&self) -> String {
        let quote = |word: &PathBuf| match word.display().to_string() {
            plain if plain.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) => plain,
            other => format!("'{}'", other.replace('\'', r"'\''")),
        };
        self.command.iter().map(quote).collect::<Vec<_>>().join(" ")
    }
}
