//! Finds the timestamp of the oldest record that a group has not read, which turns its lag into a time.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use floodmark_replication::Replica;
use floodmark_wire::records::Record;
use floodmark_wire::{LeaderEpoch, Offset, PartitionId};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::Inspector;
use crate::peer_requests::InspectionRequest;
use crate::records::TransactionState;
use crate::records::scan::{RecordVisitor, scan};

/// A leader reads its logs for this long for one request. Whatever is left then stays unknown, unless it is cached.
const READ_TIME: Duration = Duration::from_millis(300);
/// When the cache has grown to this many timestamps, it is cleared.
const MAX_CACHED: usize = 50_000;

/// What comes first at or after an offset, for a consumer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum NextRecord {
    WithTimestamp(i64),
    /// There are only transaction markers and aborted records, if anything.
    None,
    Unknown,
}

/// The timestamps that have been looked up. A group that is stuck asks for the same ones again and again. The leader
/// epoch is that of the offset, which tells a truncated record from its replacement.
pub(crate) type TimestampCache = BTreeMap<(PartitionId, Offset, Option<LeaderEpoch>), i64>;

/// Asks a leader what comes at each of these offsets. The response is in the same order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct NextRecordsRequest(pub Vec<(PartitionId, Offset)>);

#[derive(Default)]
struct FirstTimestamp(Option<i64>);

impl RecordVisitor for FirstTimestamp {
    const FETCH_BYTES: usize = 4 << 10;

    fn visit(&mut self, record: &Record<'_>, state: TransactionState) -> ControlFlow<()> {
        if matches!(state, TransactionState::Marker(_) | TransactionState::Aborted) {
            return ControlFlow::Continue(());
        }
        self.0 = Some(record.timestamp);
        ControlFlow::Break(())
    }
}

impl InspectionRequest for NextRecordsRequest {
    type Response = Vec<NextRecord>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replicas = &inspector.broker.get()?.replicas;
        let deadline = Instant::now() + READ_TIME;
        let mut found = Vec::with_capacity(self.0.len());
        for (id, offset) in self.0 {
            found.push(match replicas.get(id) {
                Some(replica) => find_next_record(inspector, &replica, offset, deadline).await,
                None => NextRecord::Unknown,
            });
        }
        Some(found)
    }
}

async fn find_next_record(inspector: &Inspector, replica: &Replica, offset: Offset, deadline: Instant) -> NextRecord {
    let key = (replica.id(), offset, replica.reader().epoch_at(offset));
    if let Some(&timestamp) = inspector.timestamp_cache.lock().get(&key) {
        return NextRecord::WithTimestamp(timestamp);
    }
    if deadline <= Instant::now() {
        return NextRecord::Unknown;
    }
    let end = replica.reader().high_watermark();
    match scan(inspector, replica, offset..end, deadline, FirstTimestamp::default()).await {
        Ok((FirstTimestamp(Some(timestamp)), _)) => {
            let mut cache = inspector.timestamp_cache.lock();
            if cache.len() >= MAX_CACHED {
                cache.clear();
            }
            cache.insert(key, timestamp);
            NextRecord::WithTimestamp(timestamp)
        }
        Ok((_, next)) if next >= end => NextRecord::None,
        Ok(_) | Err(_) => NextRecord::Unknown,
    }
}
