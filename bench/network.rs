//! Where the nodes listen: all on loopback, or each in its own network namespace, where it can be isolated from the
//! others.
//!
//! With namespaces, this program first moves into a namespace of its own, which holds the clients and routes between
//! the nodes. The host's network is never changed. The namespaces have no names, so each disappears with its last
//! process.

use std::ffi::OsStr;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use floodmark_host::Address;
use floodmark_wire::NodeId;
use jepsen::process::output_of;

use crate::cluster::{NODES, node_index, other_nodes};
use crate::process::ChildProcess;

/// The environment variable that tells this program, after it has re-executed itself, which namespace it came from.
const OUTER_NAMESPACE: &str = "FLOODMARK_BENCH_OUTER_NAMESPACE";
/// A script that tries every tool and kernel feature that this module needs.
const PROBE: &str = "set -e; ip link add name near type veth peer name far; ip rule add blackhole; \
    echo 1 >/proc/sys/net/ipv4/ip_forward; unshare --net true; nsenter --net=/proc/self/ns/net true";

pub enum Network {
    Loopback,
    /// One idle process for each node, which keeps the node's namespace alive while the node is down.
    Namespaces(Vec<ChildProcess>),
}

/// The addresses of one node.
pub struct Listeners {
    pub broker: Address,
    pub controller: Address,
    /// The listener for other brokers, which is used only if their traffic is delayed.
    pub inter_broker: Address,
    /// Where the proxy in front of `inter_broker` listens.
    pub delay_proxy: Address,
}

impl Network {
    /// Re-executes this program in a new network namespace, where the same call then sets up the nodes' namespaces and
    /// returns. Nothing can be downloaded from there, so the new process is given the `floodmark` binary already built.
    /// If the machine cannot create namespaces, prints why and falls back to loopback.
    pub fn namespaces_if_possible(floodmark: &Path) -> Result<Self> {
        let current = fs::read_link("/proc/self/ns/net")?;
        if env::var_os(OUTER_NAMESPACE).is_some_and(|outer| outer != current) {
            fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
            run_script(Command::new("sh"), "ip link set lo up")?;
            return Ok(Self::Namespaces(NODES.into_iter().map(attach_namespace).collect::<Result<_>>()?));
        }
        if let Err(error) = output_of(in_new_namespace().args(["sh", "-c", PROBE])) {
            eprintln!(
                "No node can be isolated here. That takes ip, unshare and nsenter, a kernel with veth and policy \
                 routing, and root or user namespaces: {error:#}"
            );
            return Ok(Self::Loopback);
        }
        let mut reexec = in_new_namespace();
        reexec.arg(env::current_exe()?).args(env::args_os().skip(1)).arg("--binary").arg(floodmark);
        Err(reexec.env(OUTER_NAMESPACE, current).exec()).context("cannot move to a network namespace")
    }

    /// Chooses the addresses of each node, in the order of [`NODES`].
    pub fn listeners(&self) -> Result<Vec<Listeners>> {
        // Keep every port bound until all are chosen, so that none is chosen twice.
        let mut reserved = Vec::new();
        let mut address = |node, usual_port| -> Result<Address> {
            if self.can_isolate() {
                return Ok(Address::new(host_of(node), usual_port));
            }
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let port = listener.local_addr()?.port();
            reserved.push(listener);
            Ok(Address::new("127.0.0.1", port))
        };
        let listeners = |node| {
            Ok(Listeners {
                broker: address(node, 9092)?,
                controller: address(node, 9093)?,
                inter_broker: address(node, 9094)?,
                delay_proxy: address(node, 9095)?,
            })
        };
        NODES.into_iter().map(listeners).collect()
    }

    /// Makes `command` run in the namespace of `node`. nsenter replaces itself with the program, so signals to the
    /// child reach the program itself.
    pub fn command_on_node(&self, node: NodeId, command: Command) -> Command {
        let Self::Namespaces(holders) = self else { return command };
        let mut wrapped = in_namespace_of(&holders[node_index(node)], command.get_program());
        wrapped.args(command.get_args());
        wrapped
    }

    pub fn can_isolate(&self) -> bool {
        matches!(self, Self::Namespaces(_))
    }

    /// Drops all packets between `node` and the other nodes, without a reset or an ICMP error. Clients can still reach
    /// the node.
    pub fn isolate(&self, node: NodeId) -> Result<()> {
        self.change_black_holes("add", node)
    }

    pub fn reconnect(&self, node: NodeId) -> Result<()> {
        self.change_black_holes("delete", node)
    }

    fn change_black_holes(&self, change: &str, node: NodeId) -> Result<()> {
        assert!(self.can_isolate(), "outside a namespace, this would change the host's routing rules");
        let rules = other_nodes(node)
            .into_iter()
            .flat_map(|other| [(node, other), (other, node)])
            .map(|(from, to)| format!("rule {change} from {} to {} blackhole\n", host_of(from), host_of(to)));
        run_script(Command::new("sh"), &format!("ip -batch - <<END\n{}END", rules.collect::<String>()))
    }
}

fn host_of(node: NodeId) -> String {
    format!("10.0.{node}.2")
}

/// Creates a namespace for `node`, linked to this program's namespace by a veth pair. Returns the process that keeps it
/// alive.
fn attach_namespace(node: NodeId) -> Result<ChildProcess> {
    let mut command = Command::new("unshare");
    let (holder, _, mut output) =
        ChildProcess::start_with_pipes(command.args(["--net", "sh", "-c", "echo; exec sleep infinity"]))?;
    // The holder prints a newline once it is inside the new namespace.
    output.read_exact(&mut [0]).context("cannot make a network namespace")?;
    let link = format!("node{node}");
    let router = format!("10.0.{node}.1");
    let host = host_of(node);
    let router_script = format!(
        "ip link add name {link} type veth peer name uplink netns {}
         ip address add {router}/24 dev {link}
         ip link set {link} up",
        holder.id()
    );
    let node_script = format!(
        "ip link set lo up
         ip address add {host}/24 dev uplink
         ip link set uplink up
         ip route add default via {router}"
    );
    run_script(Command::new("sh"), &router_script)?;
    run_script(in_namespace_of(&holder, "sh"), &node_script)?;
    Ok(holder)
}

fn in_new_namespace() -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    // Debian leaves ip's directory out of an ordinary user's path.
    command.arg("--net").env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default()));
    command
}

fn in_namespace_of(holder: &ChildProcess, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/proc/{}/ns/net", holder.id())).arg(program);
    command
}

fn run_script(mut sh: Command, script: &str) -> Result<()> {
    output_of(sh.args(["-ec", script]))?;
    Ok(())
}
