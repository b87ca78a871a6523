//! What each system is given to do, and the figures that come of one round.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::PerformancePart;
use super::load::{LoadGenerator, LoadPattern, RECORD_BYTES};
use super::memory::touch_free_memory;
use crate::cluster::BenchCluster;
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::system::System;
use crate::usage::cpu_seconds;

/// Floodmark syncs its indexes up to five seconds behind its writes, and that counts as its work.
const BACKGROUND_FLUSH_DELAY: Duration = Duration::from_millis(5500);

pub struct Workload {
    pub part: PerformancePart,
    name: &'static str,
    pub load: LoadPattern,
}

pub const WORKLOADS: [Workload; 7] = [
    Workload { part: PerformancePart::Large, name: "batches of 1 MiB", load: stream(1 << 20, false) },
    Workload { part: PerformancePart::Zstd, name: "batches of 256 KB, zstd", load: stream(256 << 10, true) },
    Workload { part: PerformancePart::Small, name: "batches of 16 KB", load: stream(16 << 10, false) },
    Workload {
        part: PerformancePart::Waiting,
        name: "32 waiting producers",
        load: LoadPattern::SynchronousProducers { is_durable: false },
    },
    Workload {
        part: PerformancePart::Durable,
        name: "32 waiting, synced",
        load: LoadPattern::SynchronousProducers { is_durable: true },
    },
    Workload {
        part: PerformancePart::Transactions,
        name: "8 transactional producers",
        load: LoadPattern::Transactions,
    },
    Workload {
        part: PerformancePart::Latency,
        name: "500 records a second",
        load: LoadPattern::FixedRate { records_a_second: 500 },
    },
];

const fn stream(batch_bytes: u32, is_compressed: bool) -> LoadPattern {
    LoadPattern::Stream { batch_bytes, is_compressed, max_records: 1_000_000 }
}

impl Workload {
    pub async fn measure(
        &self,
        cluster: &BenchCluster<'_>,
        loader: &LoadGenerator,
        time: Duration,
        figures: &mut Figures,
    ) -> Result<()> {
        let topic = loader.new_topic(cluster, self.load).await?;
        if let LoadPattern::Stream { .. } = self.load {
            touch_free_memory();
        }
        let cpu_before = cpu_seconds(cluster.pids())?;
        let outcome = loader.write_and_verify(cluster, &topic, self.load, time).await?;
        if matches!((self.load, cluster.system), (LoadPattern::Stream { .. }, System::Floodmark(_))) {
            sleep(BACKGROUND_FLUSH_DELAY).await;
        }
        let cpu_for_each = (cpu_seconds(cluster.pids())? - cpu_before) / outcome.records as f64;
        cluster.delete_topic_and_files(&topic).await?;

        let (bytes, rate) = (RECORD_BYTES as f64, outcome.rate());
        let of_records =
            vec![("records a second", Higher, rate), ("broker CPU for each, µs", Lower, 1e6 * cpu_for_each)];
        let measured = match self.load {
            LoadPattern::Stream { .. } | LoadPattern::Backlog { .. } => {
                vec![("MB/s", Higher, rate * bytes / 1e6), ("broker CPU, s/GB", Lower, cpu_for_each / bytes * 1e9)]
            }
            LoadPattern::SynchronousProducers { .. } | LoadPattern::Zeros => of_records,
            LoadPattern::Transactions => [of_records, vec![("commit p99, ms", Lower, outcome.p99)]].concat(),
            LoadPattern::FixedRate { .. } => {
                vec![("median, ms", Lower, outcome.median), ("p99, ms", Lower, outcome.p99)]
            }
        };
        for (figure, better, value) in measured {
            eprintln!("{}: {}: {figure}: {value:.2}", cluster.system, self.name);
            figures.add(&format!("{}: {figure}", self.name), better, value);
        }
        Ok(())
    }
}
