//! Writes and reads as fast as the cluster allows, within a bounded amount of disk space.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use anyhow::{Result, ensure};
use floodmark_client::{Consumer, NewTopic, Partitioner, Producer, ProducerOptions, ProducerRecord, StartAt};
use futures_util::future::try_join_all;
use tokio::try_join;

use crate::cluster::BenchCluster;
use crate::wait::WAIT_TIMEOUT;

/// Each worker fills and reads one topic, deletes it, and goes on to a new one. With three replicas, all workers'
/// topics together take up to 2.4 GB.
const WORKERS: u32 = 4;
const RECORDS_PER_TOPIC: u64 = 200_000;
const RECORDS_PER_FLUSH: u64 = 1000;
const PARTITIONS: i32 = 6;
const VALUE: &[u8] = &[b'x'; 1000];

pub struct SaturatingLoad<'a> {
    cluster: &'a BenchCluster<'a>,
    totals: RefCell<LoadTotals>,
    is_ending: Cell<bool>,
}

#[derive(Clone, Copy, Default)]
pub struct LoadTotals {
    pub records_written: u64,
    pub records_read: u64,
    /// The sum of all partitions' leader epochs when their topics were deleted. A partition starts in epoch 0.
    pub leader_elections: u64,
}

impl<'a> SaturatingLoad<'a> {
    pub fn new(cluster: &'a BenchCluster<'a>) -> Self {
        Self { cluster, totals: RefCell::default(), is_ending: Cell::new(false) }
    }

    pub fn totals(&self) -> LoadTotals {
        *self.totals.borrow()
    }

    /// Runs the load until `work` has finished, and then until everything that was written has been read.
    pub async fn run_during(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let work = async {
            work.await?;
            self.is_ending.set(true);
            anyhow::Ok(())
        };
        let workers = try_join_all((1..=WORKERS).map(|worker| self.run_worker(worker)));
        try_join!(work, workers)?;
        Ok(())
    }

    async fn run_worker(&self, worker: u32) -> Result<()> {
        let client = &self.cluster.client;
        for round in (1..).take_while(|_| !self.is_ending.get()) {
            let name = format!("round{round}-worker{worker}");
            let topic = NewTopic { name: name.clone(), partitions: Some(PARTITIONS), ..NewTopic::default() };
            self.cluster.create_topic(&topic).await?;
            self.cluster.wait_until_replicated(&name, 0).await?;
            let final_count = Cell::new(None);
            try_join!(self.write(&name, &final_count), self.read(&name, &final_count))?;
            let partitions = client.backoff().retry(|| client.fetch_topic_metadata(&name)).await?.partitions;
            let epochs: i32 = partitions.values().map(|partition| partition.leader_epoch).sum();
            self.totals.borrow_mut().leader_elections += u64::try_from(epochs)?;
            self.cluster.delete_topic(&name).await?;
            self.cluster.wait_until_files_are_gone(&name).await?;
        }
        Ok(())
    }

    /// Fills `topic`, and then sets `final_count` to the number of records written.
    async fn write(&self, topic: &str, final_count: &Cell<Option<u64>>) -> Result<()> {
        let options = ProducerOptions { partitioner: Partitioner::RoundRobin, ..ProducerOptions::default() };
        let mut producer = Producer::new(self.cluster.client.clone(), topic, options).await?;
        let mut written = 0;
        while written < RECORDS_PER_TOPIC && !self.is_ending.get() {
            for _ in 0..RECORDS_PER_FLUSH {
                producer.push(ProducerRecord { value: Some(VALUE), ..ProducerRecord::default() });
            }
            producer.flush().await?;
            written += RECORDS_PER_FLUSH;
            self.totals.borrow_mut().records_written += RECORDS_PER_FLUSH;
        }
        final_count.set(Some(written));
        Ok(())
    }

    /// Reads `topic` until `final_count` is set and exactly that many records have arrived.
    async fn read(&self, topic: &str, final_count: &Cell<Option<u64>>) -> Result<()> {
        let client = &self.cluster.client;
        let mut consumer =
            client.backoff().retry(|| Consumer::new(client.clone(), topic, None, StartAt::Earliest)).await?;
        let mut read = 0;
        let mut last_progress = Instant::now();
        while final_count.get().is_none_or(|written| read < written) {
            let records = consumer.poll().await?.len() as u64;
            if records > 0 {
                last_progress = Instant::now();
            }
            ensure!(last_progress.elapsed() < WAIT_TIMEOUT, "only {read} records of {topic} could be read");
            read += records;
            self.totals.borrow_mut().records_read += records;
        }
        ensure!(final_count.get() == Some(read), "more records were read from {topic} than were written");
        Ok(())
    }
}

impl LoadTotals {
    pub fn megabytes_written(self) -> f64 {
        self.records_written as f64 * VALUE.len() as f64 / 1e6
    }
}
