//! TCP sockets, as traits that both the real network and the simulator implement.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;

use crate::{Host, Payload, TaskSet};

/// A machine's network. A socket's I/O is driven by the [`Plane`](crate::Plane) on which it was connected, or on which
/// its listener was bound.
#[async_trait]
pub trait Network: Send + Sync {
    /// Binds a listener. An empty host means every interface.
    async fn listen(&self, address: &Address) -> io::Result<Box<dyn Listener>>;
    /// Resolves a host name to IP addresses, in the form that [`Self::connect`] takes. This may take many seconds.
    async fn look_up(&self, name: &str) -> io::Result<Vec<String>>;
    /// Connects to one IP address. Use [`Host::connect`] if the host may be a name.
    async fn connect(&self, address: &Address) -> io::Result<Socket>;
}

/// A bound socket that accepts connections.
#[async_trait]
pub trait Listener: Send + Sync {
    async fn accept(&mut self) -> io::Result<Socket>;
    fn port(&self) -> u16;
}

/// An open connection, split into halves that can be used at the same time.
pub struct Socket {
    pub reader: SocketReader,
    pub writer: Box<dyn SocketWriter>,
    pub remote: SocketAddr,
}

pub type SocketReader = Box<dyn AsyncRead + Send + Sync + Unpin>;

/// The writing half of a [`Socket`].
#[async_trait]
pub trait SocketWriter: Send + Sync {
    /// Sends all of `payload`. After an error or a cancellation, part of it may have been sent, so the socket must not
    /// be used again.
    async fn send(&mut self, payload: Payload) -> io::Result<()>;

    /// Makes the connection end with a TCP reset, once its reader has been dropped too. Data that is still unsent is
    /// discarded. A socket that is not real TCP just closes.
    fn reset(self: Box<Self>) {}
}

impl Host {
    /// Accepts connections, and runs the future that `serve` returns for each in a task of its own. If `serve` returns
    /// `None`, the connection is closed at once.
    ///
    /// Dropping this future closes the listener and all of its connections.
    pub async fn serve<F>(&self, mut listener: Box<dyn Listener>, mut serve: impl FnMut(Socket) -> Option<F>)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut connections = TaskSet::default();
        loop {
            match listener.accept().await {
                Ok(socket) => {
                    if let Some(connection) = serve(socket) {
                        connections.add(self.spawn(connection));
                    }
                    // Yield, so that a connection evicted in favour of this one gets to close however fast new ones
                    // arrive.
                    tokio::task::yield_now().await;
                }
                // Usually the process is out of file descriptors, and trying again at once would only spin.
                Err(error) => {
                    tracing::warn!("cannot accept a connection on port {}: {error}", listener.port());
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }
}

/// A host name or IP address, and a port.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port }
    }

    /// Whether binding to this address listens on every interface.
    pub fn is_wildcard(&self) -> bool {
        self.host.is_empty() || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = text.rsplit_once(':').ok_or_else(|| format!("{text:?} is not HOST:PORT"))?;
        let port = port.parse().map_err(|_| format!("the port of {text:?} is not a number from 0 to 65535"))?;
        let host = host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(host);
        if !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:%".contains(c)) {
            return Err(format!("{host:?} is not a host name or an IP address"));
        }
        Ok(Self::new(host, port))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(formatter, "[{host}]:{port}") } else { write!(formatter, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_print_as_they_were_written() {
        for text in ["localhost:9092", "[::1]:1", ":9092"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in ["localhost", "a:70000", "a b:1", "http://a:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
