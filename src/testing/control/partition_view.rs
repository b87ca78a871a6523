//! The partition that the page shows beside the nodes.
//!
//! A node's own console cannot see a replica behind a cut link. The supervisor can, so it collects every replica's
//! offsets itself, and has a node draw those.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use floodmark_faults::protocol::{Query, SeenLog};
use floodmark_replication::LogOffsets;
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::chaos::{Chaos, PartitionTarget};

const OFFSETS_TIMEOUT: Duration = Duration::from_millis(500);
/// When `last_seen` has more partitions than this, it is cleared.
const MAX_REMEMBERED_PARTITIONS: usize = 1000;

#[derive(Default)]
pub struct PartitionViews {
    /// The last offsets of each replica of each partition that somebody has viewed, for drawing a node that is down.
    last_seen: Mutex<BTreeMap<String, BTreeMap<NodeId, SeenLog>>>,
}

impl PartitionViews {
    /// Returns HTML.
    pub async fn render_logs(&self, chaos: &Chaos, partition: &PartitionTarget) -> Result<String> {
        let running = chaos.cluster.running();
        let current = join_all(running.iter().map(async |(id, node)| {
            let reply = node.connection.query::<Option<LogOffsets>>(Query::LogOffsets(partition.into()));
            let offsets = timeout(OFFSETS_TIMEOUT, reply).await.ok()?.ok()??;
            Some((
                NodeId((*id).into()),
                SeenLog { offsets, at_ms: floodmark_host::os::current().wall_clock_ms(), is_current: true },
            ))
        }));
        let logs = self.remember(partition, current.await.into_iter().flatten());
        chaos.ask_best_informed(Query::RenderLogs(partition.into(), logs)).await
    }

    /// Returns the `current` logs, with the last seen offsets of the other replicas.
    fn remember(
        &self,
        partition: &PartitionTarget,
        current: impl Iterator<Item = (NodeId, SeenLog)>,
    ) -> BTreeMap<NodeId, SeenLog> {
        let mut last_seen = self.last_seen.lock();
        if last_seen.len() > MAX_REMEMBERED_PARTITIONS {
            last_seen.clear();
        }
        let logs = last_seen.entry(partition.to_string()).or_default();
        for log in logs.values_mut() {
            log.is_current = false;
        }
        logs.extend(current);
        logs.clone()
    }
}

/// Returns HTML.
pub async fn render_timeline(chaos: &Chaos, partition: &PartitionTarget) -> Result<String> {
    chaos.ask_best_informed(Query::RenderTimeline(partition.into())).await
}
