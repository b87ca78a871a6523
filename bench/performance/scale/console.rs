//! Measures how long a metrics scrape and the console's pages take.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use floodmark_wire::NodeId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::cluster::BenchCluster;

const REPEATS: usize = 10;

/// Requests each of `paths` from each of `nodes` several times. Returns the slowest time in milliseconds, and the
/// longest response.
pub async fn time_slowest_request(
    cluster: &BenchCluster<'_>,
    nodes: &[NodeId],
    paths: &[&str],
) -> Result<(f64, String)> {
    let mut slowest = 0.0f64;
    let mut longest = String::new();
    for &node in nodes {
        let log = cluster.log(node)?;
        let address = log.split_once("the console is at http://").and_then(|(_, rest)| rest.split(',').next());
        let address = address.with_context(|| format!("node {node} has no console"))?;
        for path in paths.iter().flat_map(|path| [path; REPEATS]) {
            let began = Instant::now();
            let mut socket = TcpStream::connect(address).await?;
            let mut response = String::new();
            socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await?;
            socket.read_to_string(&mut response).await?;
            slowest = slowest.max(1000.0 * began.elapsed().as_secs_f64());
            ensure!(response.starts_with("HTTP/1.1 200"), "{path} gave {:?}", response.lines().next());
            longest = std::cmp::max_by_key(longest, response, String::len);
        }
    }
    Ok((slowest, longest))
}
