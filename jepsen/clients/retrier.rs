//! Sends an acknowledged batch again to each partition's next leader, as a producer does whose answer was lost.
//!
//! librdkafka's producers retry too, but nothing shows from outside whether a broker had their batch already.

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

/// A node's acknowledgement of a value that another had acknowledged before.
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

struct AcknowledgedBatch {
    via: Node,
    value: u64,
    batch: Bytes,
}

pub fn retry_after_elections(run: &Run, topic: &WorkloadTopic) -> Result<()> {
    let mut written = BTreeMap::<i32, AcknowledgedBatch>::new();
    for index in (0..topic.partitions).cycle().take_while(|_| run.is_under_load()) {
        sleep(INTERVAL);
        let partition = topic.partition_name(index);
        let Some(via) = run.observed.lock().leader(&partition) else { continue };
        let mut probe = Probe::new(run, via, topic);
        if let Some(first) = written.get(&index) {
            if first.via != via
                && let Ok(offset) = probe.produce(index, first.batch.clone())
            {
                run.history.record(&Retry { via, partition, value: first.value, offset });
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
