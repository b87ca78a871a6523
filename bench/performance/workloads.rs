//! The workloads that both systems run, and the figures that one round of each yields.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::PerformancePart;
use super::durability::Durability;
use super::load::{BACKGROUND_FLUSH_DELAY, LoadGenerator, LoadPattern, RECORD_BYTES};
use super::memory::touch_free_memory;
use crate::cluster::BenchCluster;
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::system::System;
use crate::usage::cpu_seconds;

pub struct Workload {
    pub part: PerformancePart,
    name: &'static str,
    pub load: LoadPattern,
}

pub const WORKLOADS: [Workload; 7] = [
    Workload { part: PerformancePart::Large, name: "batches of 1 MiB", load: stream(1 << 20, false) },
    Workload { part: PerformancePart::Zstd, name: "batches of 256 KB, zstd", load: stream(256 << 10, true) },
    Workload { part: PerformancePart::Small, name: "batches of 16 KB", load: stream(16 << 10, false) },
    Workload { part: PerformancePart::Waiting, name: "32 waiting producers", load: LoadPattern::SynchronousProducers },
    Workload {
        part: PerformancePart::Scattered,
        name: "32 waiting, 1,000 partitions",
        load: LoadPattern::ScatteredProducers,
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
    /// With zstd the client is the limit, so that workload is not worth measuring with another durability.
    pub fn runs_with(&self, durability: Durability) -> bool {
        durability == Durability::Default || self.part != PerformancePart::Zstd
    }

    /// Whether a round creates and deletes so many partitions that it may slow down the rounds after it.
    pub fn has_many_partitions(&self) -> bool {
        self.part == PerformancePart::Scattered
    }

    /// Runs one round on a new topic, and adds its results to `figures`.
    pub async fn measure(
        &self,
        cluster: &BenchCluster<'_>,
        generator: &LoadGenerator,
        durability: Durability,
        time: Duration,
        figures: &mut Figures,
    ) -> Result<()> {
        let topic_setting = durability.apply(cluster).await?;
        let topic = generator.new_topic_with_setting(cluster, self.load, topic_setting).await?;
        if let LoadPattern::Stream { .. } = self.load {
            touch_free_memory();
        }
        let cpu_before = cpu_seconds(cluster.pids())?;
        let result = generator.write_and_verify(cluster, &topic, self.load, time).await?;
        if matches!((self.load, cluster.system), (LoadPattern::Stream { .. }, System::Floodmark(_))) {
            // The background flush counts towards the CPU time.
            sleep(BACKGROUND_FLUSH_DELAY).await;
        }
        let cpu_per_record = (cpu_seconds(cluster.pids())? - cpu_before) / result.records as f64;
        cluster.delete_topic_and_files(&topic).await?;

        let bytes = RECORD_BYTES as f64;
        let rate = result.rate();
        let per_record_figures =
            vec![("records a second", Higher, rate), ("broker CPU for each, µs", Lower, 1e6 * cpu_per_record)];
        let measured = match self.load {
            LoadPattern::Stream { .. } => {
                vec![("MB/s", Higher, rate * bytes / 1e6), ("broker CPU, s/GB", Lower, cpu_per_record / bytes * 1e9)]
            }
            LoadPattern::Transactions => [per_record_figures, vec![("commit p99, ms", Lower, result.p99)]].concat(),
            LoadPattern::FixedRate { .. } => {
                vec![("median, ms", Lower, result.median), ("p99, ms", Lower, result.p99)]
            }
            _ => per_record_figures,
        };
        for (figure, better, value) in measured {
            eprintln!("{}: {}: {figure}: {value:.2}", durability.column_heading(cluster.system), self.name);
            figures.add(&format!("{}: {figure}", self.name), better, value);
        }
        Ok(())
    }
}
