//! Measures how long a metrics scrape and the console's pages take.

use std::time::Instant;

use anyhow::Result;
use floodmark_wire::NodeId;

use crate::cluster::BenchCluster;
use crate::console;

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
        let address = console::address(cluster, node)?;
        for path in paths.iter().flat_map(|path| [path; REPEATS]) {
            let began = Instant::now();
            let response = console::get(&address, path).await?;
            slowest = slowest.max(1000.0 * began.elapsed().as_secs_f64());
            longest = std::cmp::max_by_key(longest, response, String::len);
        }
    }
    Ok((slowest, longest))
}
