//! Writes a small record to every one of many partitions, over and over.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use floodmark_client::{NewTopic, Partitioner, Producer, ProducerOptions, ProducerRecord};
use futures_util::future::try_join_all;
use tokio::time::{MissedTickBehavior, interval};
use tokio::try_join;

use crate::cluster::BenchCluster;

const PARTITIONS_PER_TOPIC: u32 = 1000;
/// Each partition gets a record at this interval, or as often as the cluster allows if that is less. The limit bounds
/// the disk space: ten minutes with 20,000 partitions take 3 GB.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
const VALUE: &[u8] = &[b'x'; 16];

pub struct ManyPartitionsLoad<'a> {
    cluster: &'a BenchCluster<'a>,
    topics: Vec<LoadTopic>,
    is_ending: Cell<bool>,
}

/// A topic with its own producer, which writes in passes of one record to each partition.
struct LoadTopic {
    name: String,
    partitions: u32,
    passes: Cell<u64>,
    /// The time until the last acknowledgement of the first pass.
    first_pass: Cell<Option<Duration>>,
    slowest_later_pass: Cell<Duration>,
}

impl<'a> ManyPartitionsLoad<'a> {
    /// Creates the topics, and waits until all their replicas are in sync.
    pub async fn create(cluster: &'a BenchCluster<'a>, total_partitions: u32) -> Result<Self> {
        let mut topics = Vec::new();
        for first in (0..total_partitions).step_by(PARTITIONS_PER_TOPIC as usize) {
            let name = format!("many{}", topics.len());
            let partitions = PARTITIONS_PER_TOPIC.min(total_partitions - first);
            let topic = NewTopic { name: name.clone(), partitions: Some(partitions as i32), ..NewTopic::default() };
            cluster.create_topic(&topic).await?;
            cluster.wait_until_replicated(&name, 0).await?;
            topics.push(LoadTopic {
                name,
                partitions,
                passes: Cell::default(),
                first_pass: Cell::default(),
                slowest_later_pass: Cell::default(),
            });
        }
        Ok(Self { cluster, topics, is_ending: Cell::new(false) })
    }

    /// Writes the first record to every partition, and then goes on writing until `work` has finished. Fails unless
    /// every replica ends up with every record.
    pub async fn run_during(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let options = ProducerOptions { partitioner: Partitioner::RoundRobin, ..ProducerOptions::default() };
        let mut writers = Vec::new();
        for topic in &self.topics {
            writers.push((topic, Producer::new(self.cluster.client.clone(), &topic.name, options).await?));
        }
        try_join_all(writers.iter_mut().map(|(topic, producer)| topic.write_pass(producer))).await?;

        let work = async {
            work.await?;
            self.is_ending.set(true);
            anyhow::Ok(())
        };
        let writing = try_join_all(writers.iter_mut().map(|(topic, producer)| self.keep_writing(topic, producer)));
        try_join!(work, writing)?;
        for topic in &self.topics {
            self.cluster.wait_until_replicated(&topic.name, topic.records_written()).await?;
        }
        Ok(())
    }

    async fn keep_writing(&self, topic: &LoadTopic, producer: &mut Producer) -> Result<()> {
        let mut ticker = interval(WRITE_INTERVAL);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_ending.get() {
            ticker.tick().await;
            topic.write_pass(producer).await?;
        }
        Ok(())
    }

    /// The number of records written to each topic so far.
    pub fn records_written(&self) -> Vec<u64> {
        self.topics.iter().map(LoadTopic::records_written).collect()
    }

    /// How long each partition's first record took, in ascending order. A record counts as taking until its whole pass
    /// was acknowledged.
    pub fn first_record_times(&self) -> Vec<Duration> {
        let mut times = Vec::new();
        for topic in &self.topics {
            if let Some(time) = topic.first_pass.get() {
                times.extend(vec![time; topic.partitions as usize]);
            }
        }
        times.sort();
        times
    }

    /// The longest time that any later record took, including those that waited for a pause to end.
    pub fn slowest_later_record(&self) -> Duration {
        self.topics.iter().map(|topic| topic.slowest_later_pass.get()).max().unwrap_or_default()
    }

    /// The sum of all partitions' leader epochs. A partition starts in epoch 0.
    pub async fn leader_elections(&self) -> Result<u64> {
        let client = &self.cluster.client;
        let mut epochs = 0;
        for topic in &self.topics {
            let metadata = client.backoff().retry(|| client.fetch_topic_metadata(&topic.name)).await?;
            epochs += metadata.partitions.values().map(|partition| partition.leader_epoch).sum::<i32>();
        }
        Ok(u64::try_from(epochs)?)
    }
}

impl LoadTopic {
    async fn write_pass(&self, producer: &mut Producer) -> Result<()> {
        for _ in 0..self.partitions {
            producer.push(ProducerRecord { value: Some(VALUE), ..ProducerRecord::default() });
        }
        let began = Instant::now();
        let batches = producer.flush().await?;
        let time = began.elapsed();
        ensure!(batches.len() == self.partitions as usize, "a partition of {} was left out", self.name);
        match self.first_pass.get() {
            None => self.first_pass.set(Some(time)),
            Some(_) => self.slowest_later_pass.update(|slowest| slowest.max(time)),
        }
        self.passes.update(|passes| passes + 1);
        Ok(())
    }

    fn records_written(&self) -> u64 {
        self.passes.get() * u64::from(self.partitions)
    }
}
