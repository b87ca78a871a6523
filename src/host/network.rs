//! Stream sockets.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;

use crate::{Host, Payload, TaskSet};

/// A socket is driven by the plane on which it was connected, or on which its listener was bound.
#[async_trait]
pub trait Network: Send + Sync {
    /// An empty host means every interface.
    async fn listen(&self, address: &Address) -> io::Result<Box<dyn Listener>>;
    /// The addresses of the host with this name, each as [`Self::connect`] takes it. It may take many seconds.
    async fn look_up(&self, name: &str) -> io::Result<Vec<String>>;
    /// Connects to one address. [`Host::connect`] is for a host that may be given by its name.
    async fn connect(&self, address: &Address) -> io::Result<Socket>;
}

#[async_trait]
pub trait Listener: Send + Sync {
    async fn accept(&mut self) -> io::Result<Socket>;
    fn port(&self) -> u16;
}

pub struct Socket {
    pub reader: SocketReader,
    pub writer: Box<dyn SocketWriter>,
    pub remote: SocketAddr,
}

pub type SocketReader = Box<dyn AsyncRead + Send + Sync + Unpin>;

#[async_trait]
pub trait SocketWriter: Send + Sync {
    /// Sends all of `payload`. After an error or a cancellation the socket is good for nothing more.
    async fn send(&mut self, payload: Payload) -> io::Result<()>;
}

impl Host {
    /// Serves each connection in a task of its own. Dropping this future closes the listener and all of them.
    ///
    /// A connection for which `serve` has no task is closed at once.
    pub async fn serve<F>(&self, mut listener: Box<dyn Listener>, mut serve: impl FnMut(Socket) -> Option<F>)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut connections = TaskSet::default();
        loop {
            match listener.accept().await {
                Ok(socket) => {
                    serve(socket).into_iter().for_each(|task| connections.add(self.spawn(task)));
                    // A connection that was evicted for this one must get to close, however fast others arrive.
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

    /// Whether, to bind to, it stands for every interface.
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
