//! The nodes' namespaces, and the rules that drop packets between them.
//!
//! The harness's own namespace holds the clients, and routes between the nodes. So the clients can still reach every
//! node during a network partition, and can test whether a minority wrongly serves them.

use std::fs;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};

use crate::Node;
use crate::process::output_of;
use crate::run::RunPlan;
use crate::setup::{Setup, join};

/// The script of a namespace's holder process. `$0` is the file that the node will see as the kernel's boot id. The
/// `echo` signals that the mount is done.
const HOLDER_SCRIPT: &str = r#"mount --bind "$0" /proc/sys/kernel/random/boot_id; echo; exec sleep infinity"#;

/// The network between the nodes and the clients.
pub struct Network {
    /// One namespace for each node, or none with `--loopback`.
    namespaces: Vec<Namespace>,
    /// Numbers the nftables tables, so that each has a unique name.
    tables_made: AtomicUsize,
}

/// One node's network and mount namespaces.
struct Namespace {
    /// An idle process that keeps the namespaces alive while the node is down.
    holder: Child,
    boot_id: PathBuf,
}

/// The addresses that one node listens on.
#[derive(Clone, Copy)]
pub struct Listeners {
    pub broker: SocketAddr,
    pub controller: SocketAddr,
}

/// Which packets to drop.
pub enum DropRule<'a> {
    /// All packets from the first set of nodes to the second.
    OneWay(&'a [Node], &'a [Node]),
    /// This percentage of the packets to and from these nodes, including the clients' packets.
    Percentage(&'a [Node], u8),
}

/// Drop rules that are in force. Each set has an nftables table of its own, so that faults can overlap.
#[must_use]
pub struct ActiveRules {
    table: String,
}

pub fn current_namespace() -> Result<PathBuf> {
    fs::read_link("/proc/self/ns/net").context("cannot tell which network namespace this is")
}

impl Network {
    /// Creates a namespace for each node, unless the run is on loopback. It refuses to run outside the sandbox, where
    /// it would change the host's network.
    pub fn new(plan: &RunPlan) -> Result<Self> {
        let mut network = Self { namespaces: Vec::new(), tables_made: AtomicUsize::new(0) };
        let Some(host_namespace) = &plan.host_network_namespace else { return Ok(network) };
        let is_sandboxed = std::process::id() == 1 && current_namespace()? != *host_namespace;
        ensure!(is_sandboxed, "this is not a sandbox, so its network is left alone");
        fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
        output_of(Command::new("ip").args(["link", "set", "lo", "up"]))?;
        for node in plan.setup.node_ids() {
            network.namespaces.push(Namespace::attach(node, &plan.scratch.join(format!("node-{node}.boot-id")))?);
        }
        Ok(network)
    }

    /// Chooses the addresses of every node.
    pub(super) fn listeners(&self, setup: &Setup) -> Result<Vec<Listeners>> {
        // Each chosen port stays bound until all are chosen, so that none is chosen twice.
        let mut reserved = Vec::new();
        let mut address = |node, usual_port| -> Result<SocketAddr> {
            if !self.namespaces.is_empty() {
                return Ok((node_ip(node), usual_port).into());
            }
            // Stay below the kernel's ephemeral ports, since a client could be given one of those while the node is
            // down.
            let mut attempts =
                (0..1000).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, fastrand::u16(30_001..32_768))));
            reserved.push(attempts.find_map(Result::ok).context("no port is free")?);
            Ok(reserved[reserved.len() - 1].local_addr()?)
        };
        setup
            .node_ids()
            .map(|node| Ok(Listeners { broker: address(node, 9092)?, controller: address(node, 9093)? }))
            .collect()
    }

    /// Wraps `command` to run in the node's namespaces. `nsenter` replaces itself with the program, so signals to the
    /// child process reach the node directly.
    pub(super) fn in_namespace_of(&self, node: Node, command: Command) -> Command {
        self.namespaces.get(node as usize - 1).map(|namespace| namespace.enter(&command)).unwrap_or(command)
    }

    pub(super) fn change_boot_id(&self, node: Node) -> Result<()> {
        let namespace = self.namespaces.get(node as usize - 1).context("a node on loopback has the host's boot id")?;
        write_new_id(&namespace.boot_id)
    }

    /// Installs `rules`, which all take effect at the same moment.
    pub fn drop_packets(&self, rules: &[DropRule<'_>]) -> Result<ActiveRules> {
        ensure!(!self.namespaces.is_empty(), "packets cannot be dropped with --loopback");
        let address_set = |nodes: &[Node]| join(nodes.iter().copied().map(node_ip), ", ");
        let mut arriving = String::new();
        let mut leaving = String::new();
        for rule in rules {
            match *rule {
                DropRule::OneWay(from, to) => {
                    arriving += &format!(
                        "ip saddr {{ {} }} ip daddr {{ {} }} counter drop; ",
                        address_set(from),
                        address_set(to)
                    )
                }
                DropRule::Percentage(nodes, percent) => {
                    let random_drop =
                        format!("{{ {} }} numgen random mod 100 <= {} counter drop; ", address_set(nodes), percent - 1);
                    arriving += &format!("ip saddr {random_drop}");
                    leaving += &format!("ip daddr {random_drop}");
                }
            }
        }
        let table = format!("fault{}", self.tables_made.fetch_add(1, Relaxed));
        let chain = |hook, rules| format!("chain {hook} {{ type filter hook {hook} priority 0; {rules} }};");
        nft(&format!("table ip {table} {{ {} {} }}", chain("prerouting", arriving), chain("postrouting", leaving)))?;
        Ok(ActiveRules { table })
    }
}

impl ActiveRules {
    /// Removes the rules, and returns how many packets they dropped.
    pub fn heal(self) -> Result<u64> {
        let listing = nft(&format!("list table ip {}", self.table))?;
        nft(&format!("delete table ip {}", self.table))?;
        Ok(listing.split("packets ").skip(1).filter_map(|rest| rest.split(' ').next()?.parse::<u64>().ok()).sum())
    }
}

impl Namespace {
    /// Creates a node's namespaces, and connects them to the harness's namespace with a veth pair.
    fn attach(node: Node, boot_id: &Path) -> Result<Self> {
        write_new_id(boot_id)?;
        let mut unshare = Command::new("unshare");
        let mut holder = unshare
            .args(["--net", "--mount", "sh", "-ec", HOLDER_SCRIPT])
            .arg(boot_id)
            .stdout(Stdio::piped())
            .spawn()?;
        let is_ready = holder.stdout.take().is_some_and(|mut output| output.read_exact(&mut [0]).is_ok());
        ensure!(is_ready, "cannot make a namespace for node {node}");
        let router = Ipv4Addr::new(10, 0, node as u8, 1);
        let host = node_ip(node);
        let holder_id = holder.id();
        let namespace = Self { holder, boot_id: boot_id.to_owned() };
        output_of(&mut script(&[
            format!("ip link add name node{node} type veth peer name uplink netns {holder_id}"),
            format!("ip address add {router}/24 dev node{node}"),
            format!("ip link set node{node} up"),
        ]))?;
        output_of(&mut namespace.enter(&script(&[
            format!("ip address add {host}/24 dev uplink"),
            "ip link set lo up; ip link set uplink up".to_owned(),
            format!("ip route add default via {router}"),
        ])))?;
        Ok(namespace)
    }

    fn enter(&self, command: &Command) -> Command {
        let mut entered = Command::new("nsenter");
        entered.args(["--net", "--mount", "--target", &self.holder.id().to_string()]);
        entered.arg(command.get_program()).args(command.get_args());
        entered
    }
}

fn node_ip(node: Node) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, node as u8, 2)
}

/// Writes a new random boot id. It overwrites the file in place, since the bind mount refers to the file and not to its
/// name.
fn write_new_id(file: &Path) -> Result<()> {
    Ok(fs::write(file, fs::read("/proc/sys/kernel/random/uuid")?)?)
}

fn script(lines: &[String]) -> Command {
    let mut shell = Command::new("sh");
    shell.arg("-ec").arg(lines.join("\n"));
    shell
}

fn nft(command: &str) -> Result<String> {
    output_of(Command::new("nft").arg(command))
}
