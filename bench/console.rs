//! Requests pages from the HTTP listener of a Floodmark node.

use anyhow::{Context, Result, ensure};
use floodmark_wire::NodeId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::cluster::BenchCluster;

/// The address of the HTTP listener, as the node has logged it.
pub fn address(cluster: &BenchCluster<'_>, node: NodeId) -> Result<String> {
    let log = cluster.log(node)?;
    let address = log.split_once("the console is at http://").and_then(|(_, rest)| rest.split(',').next());
    Ok(address.with_context(|| format!("node {node} has no console"))?.to_owned())
}

/// Returns the whole response, with its headers. Fails unless the status is 200.
pub async fn get(address: &str, path: &str) -> Result<String> {
    let mut socket = TcpStream::connect(address).await?;
    let mut response = String::new();
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await?;
    socket.read_to_string(&mut response).await?;
    ensure!(response.starts_with("HTTP/1.0 200"), "{path} gave {:?}", response.lines().next());
    Ok(response)
}
