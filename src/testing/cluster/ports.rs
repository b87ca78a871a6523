//! Choosing the ports of a local cluster, and keeping other programs off them.

use std::io;
use std::net::Ipv4Addr;

use anyhow::{Result, anyhow, ensure};
use floodmark_host::Address;
use tokio::net::TcpSocket;

const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// More voters than this would only slow the quorum down. Any further nodes have only the broker role.
const MAX_VOTERS: u16 = 5;
/// Binding this port makes the kernel choose a free one.
const ANY_PORT: u16 = 0;

/// The nodes' ports, each held by a socket that is bound but does not listen.
///
/// Linux lets a node listen on such a port, because both sockets have `SO_REUSEADDR`. But it gives the port neither to
/// a program that asks for a free one, nor to an outgoing connection. So the port cannot be taken before its node has
/// started or while the node is down, and connections to it are refused in the meantime.
pub struct ReservedPorts {
    /// Each node's address for clients, in order of node id.
    pub clients: Vec<Address>,
    /// Each voter's address for the quorum, in order of node id.
    pub controllers: Vec<Address>,
    are_all_chosen_freely: bool,
    sockets: Vec<(u16, TcpSocket)>,
}

impl ReservedPorts {
    /// Reserves consecutive client ports from `first_port`, or any free ones if that is 0.
    pub fn for_nodes(node_count: u16, first_port: u16) -> Result<Self> {
        ensure!(
            first_port.checked_add(node_count - 1).is_some(),
            "--port {first_port} is too high: {node_count} nodes would need ports above 65535"
        );
        let are_all_chosen_freely = first_port == ANY_PORT;
        let mut ports =
            Self { clients: Vec::new(), controllers: Vec::new(), are_all_chosen_freely, sockets: Vec::new() };
        for index in 0..node_count {
            let address =
                if are_all_chosen_freely { ports.reserve_any()? } else { ports.reserve_exactly(first_port + index)? };
            ports.clients.push(address);
        }
        for _ in 0..node_count.min(MAX_VOTERS) {
            let address = ports.reserve_any()?;
            ports.controllers.push(address);
        }
        Ok(ports)
    }

    /// Reserves a port for a console: its usual one if the cluster has fixed ports and that one is free.
    pub fn reserve_for_console(&mut self, usual_port: u16) -> Result<Address> {
        let is_reserved = self.sockets.iter().any(|&(port, _)| port == usual_port);
        if self.are_all_chosen_freely || is_reserved {
            return self.reserve_any();
        }
        self.reserve(usual_port).or_else(|_| self.reserve_any())
    }

    /// Lets the nodes bind their ports. Systems other than Linux refuse that while the reserving sockets are open.
    pub fn hand_over_to_nodes(&mut self) {
        if !cfg!(target_os = "linux") {
            self.sockets.clear();
        }
    }

    fn reserve_exactly(&mut self, port: u16) -> Result<Address> {
        self.reserve(port).map_err(|error| {
            anyhow!(
                "cannot listen on {HOST}:{port}: {error}; if a cluster is running already, stop it, or pass another \
                 --port and --data-dir"
            )
        })
    }

    fn reserve_any(&mut self) -> Result<Address> {
        self.reserve(ANY_PORT).map_err(|error| anyhow!("cannot find a free port on {HOST}: {error}"))
    }

    fn reserve(&mut self, port: u16) -> io::Result<Address> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((HOST, port).into())?;
        let bound_port = socket.local_addr()?.port();
        self.sockets.push((bound_port, socket));
        Ok(Address::new(HOST.to_string(), bound_port))
    }
}

#[cfg(all(test, target_os = "linux"))]
#[allow(clippy::unwrap_used, reason = "a test fails by panicking")]
mod tests {
    use std::collections::BTreeSet;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn no_two_clusters_get_the_same_port() {
        // Among 600 ports that were not held, the kernel would almost certainly choose one twice.
        let mut clusters = Vec::new();
        for _ in 0..100 {
            let mut ports = ReservedPorts::for_nodes(3, 0).unwrap();
            ports.hand_over_to_nodes();
            clusters.push(ports);
        }
        let addresses = clusters.iter().flat_map(|ports| ports.clients.iter().chain(&ports.controllers));
        assert_eq!(BTreeSet::from_iter(addresses.map(|address| address.port)).len(), 600);
    }

    #[test]
    fn a_reserved_port_refuses_connections_unless_its_node_listens() {
        let ports = ReservedPorts::for_nodes(1, 0).unwrap();
        let address = (HOST, ports.clients[0].port);
        assert_eq!(TcpStream::connect(address).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
        let _node = TcpListener::bind(address).unwrap();
        TcpStream::connect(address).unwrap();
    }
}
