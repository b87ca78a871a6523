//! Tests idempotence across failover: sends an acknowledged batch again to each partition's next leader, as a producer
//! does when the response was lost.
//!
//! librdkafka's producers retry too, but there is no way to tell from outside whether the broker already had their
//! batch.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::probe::Probe;
use crate::Node;
use crate::history::HistoryEvent;
use crate::run::Run;
use crate::workloads::WorkloadTopic;

const INTERVAL: Duration = Duration::from_millis(25);

/// A node acknowledged the retry of a value that another node had acknowledged before.
#[derive(Serialize, Deserialize)]
pub struct Retry {
    pub via: Node,
    pub partition: String,
    pub value: u64,
    pub offset: i64,
}

impl HistoryEvent for Retry {
    const KIND: &str = "retry";
}

/// A batch that is kept to be sent again once the node `via` no longer leads.
struct AcknowledgedBatch {
    via: Node,
    value: u64,
    batch: Bytes,
}

/// For each partition, writes one batch under a new producer id, resends it when the leader changes, and starts over.
pub fn retry_after_elections(run: &Run, topic: &WorkloadTopic) -> Result<()> {
    let mut written = BTreeMap::<i32, AcknowledgedBatch>::new();
    for index in (0..topic.partitions).cycle().take_while(|_| run.is_under_load()) {
        sleep(INTERVAL);
        let partition = topic.partition_name(index);
        let Some(via) = run.observed.lock().leader(&partition) else { continue };
        let mut probe = Probe::new(run, via, topic);
        if let Some(original) = written.get(&index) {
            if original.via != via
                && let Ok(offset) = probe.produce(index, original.batch.clone())
            {
                run.history.record(&Retry { via, partition, value: original.value, offset });
                written.remove(&index);
            }
        } else if let Some(id) = probe.new_producer_id()
            && let Some((value, batch)) = probe.write_as(&format!("retrier.{id}"), id, index)?
        {
            written.insert(index, AcknowledgedBatch { via, value, batch });
        }
    }
    Ok(())
}
