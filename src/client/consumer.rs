//! Reading chosen partitions of one topic.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use floodmark_wire::records::Batch;
use floodmark_wire::{ApiError, ErrorCode, NodeId, text};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::time::Instant;

use crate::{Client, Result, Stretch, TopicInfo, check, wait_out};

const MAX_WAIT: Duration = Duration::from_millis(500);
const REFRESH_INTERVAL: Duration = Duration::from_secs(3);
const PARTITION_FETCH_BYTES: i32 = 1 << 20;
const MAX_DECOMPRESSED_BYTES: usize = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartAt {
    Earliest,
    Latest,
    Offset(i64),
    /// The first record at or after this many milliseconds since the Unix epoch.
    Time(i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}

/// The next offset to read, by partition.
pub(crate) type Positions = BTreeMap<i32, i64>;

pub struct Consumer {
    client: Client,
    topic: TopicInfo,
    positions: Positions,
    /// At most one for each leader, so that a quiet one never holds up a busy one.
    fetches: FuturesUnordered<BoxFuture<'static, (Positions, Result<FetchResponse>)>>,
    being_fetched: BTreeSet<i32>,
    /// Whether partitions that are added later are read too.
    reads_all: bool,
    next_refresh: Instant,
    /// The most that one fetch brings, unless a single batch is larger.
    pub max_fetch_bytes: i32,
}

impl Consumer {
    /// Reads `partitions`, or all of them if that is `None`.
    pub async fn new(client: Client, topic: &str, partitions: Option<&[i32]>, start: StartAt) -> Result<Self> {
        let topic = client.topic(topic).await?;
        let chosen = partitions.map_or_else(|| topic.partitions.keys().copied().collect(), <[i32]>::to_vec);
        let positions = client.offsets(&topic.name, &chosen, start).await?;
        Ok(Self { reads_all: partitions.is_none(), ..Self::at(client, topic, positions) })
    }

    pub(crate) fn at(client: Client, topic: TopicInfo, positions: Positions) -> Self {
        Self {
            client,
            topic,
            positions,
            fetches: FuturesUnordered::new(),
            being_fetched: BTreeSet::new(),
            reads_all: false,
            next_refresh: Instant::now() + REFRESH_INTERVAL,
            max_fetch_bytes: i32::MAX,
        }
    }

    pub fn positions(&self) -> &BTreeMap<i32, i64> {
        &self.positions
    }

    /// The next records, or none after half a second of quiet. Nothing is lost if this is cancelled.
    pub async fn poll(&mut self) -> Result<Vec<Record>> {
        let mut backoff = self.client.backoff();
        loop {
            if self.next_refresh <= Instant::now()
                && let Err(error) = self.refresh().await
            {
                backoff.after(error).await?;
            }
            self.start_fetches()?;
            let Some((asked, response)) = self.fetches.next().await else {
                tokio::time::sleep(MAX_WAIT).await;
                return Ok(Vec::new());
            };
            self.being_fetched.retain(|partition| !asked.contains_key(partition));
            match response.and_then(|response| self.take(&asked, response)) {
                Ok(records) => return Ok(records),
                Err(error)
                    if error.code() == Some(ErrorCode::OffsetOutOfRange) && self.skip_deleted(&asked).await? => {}
                Err(error) => backoff.after(error).await?,
            }
            self.next_refresh = Instant::now();
        }
    }

    pub(crate) fn partition_count(&self) -> usize {
        self.topic.partitions.len()
    }

    /// Moves on the partitions that retention has overtaken, and returns whether there were any.
    async fn skip_deleted(&mut self, asked: &Positions) -> Result<bool> {
        let partitions = Vec::from_iter(asked.keys().copied());
        let mut starts = self.client.offsets(&self.topic.name, &partitions, StartAt::Earliest).await?;
        starts.retain(|partition, start| *start > asked[partition]);
        for (partition, start) in &starts {
            tracing::warn!(
                "{}-{partition} has lost offsets {} to {} to deletion",
                self.topic.name,
                asked[partition],
                start - 1
            );
        }
        self.positions.extend(&starts);
        Ok(!starts.is_empty())
    }

    async fn refresh(&mut self) -> Result<()> {
        self.topic = self.client.topic(&self.topic.name).await?;
        self.next_refresh = Instant::now() + REFRESH_INTERVAL;
        for &partition in self.topic.partitions.keys().filter(|_| self.reads_all) {
            self.positions.entry(partition).or_insert(0);
        }
        Ok(())
    }

    fn start_fetches(&mut self) -> Result<()> {
        let mut by_leader: BTreeMap<Option<NodeId>, Positions> = BTreeMap::new();
        for (&partition, &offset) in &self.positions {
            if self.being_fetched.insert(partition) {
                by_leader.entry(self.topic.partition(partition)?.leader).or_default().insert(partition, offset);
            }
        }
        for (leader, asked) in by_leader {
            let (client, request) =
                (self.client.clone(), fetch_request(&self.topic.name, &asked, MAX_WAIT.as_millis() as i32));
            let request = request
                .with_isolation_level(client.options.reads_committed.into())
                .with_max_bytes(self.max_fetch_bytes);
            // Before v11 only a leader answers, so a broker that has stopped leading says so.
            let fetch = async move {
                let response = client.call_slow(&client.address_of(leader)?, &request, 4..=10, MAX_WAIT).await?;
                wait_out(response.throttle_time_ms).await;
                Ok(response)
            };
            self.fetches.push(Box::pin(async move { (asked, fetch.await) }));
        }
        Ok(())
    }

    /// A partition's error is reported once no other partition in the reply has records.
    fn take(&mut self, asked: &Positions, response: FetchResponse) -> Result<Vec<Record>> {
        let (mut records, mut outcome) = (Vec::new(), check(response.error_code));
        for data in response.responses.into_iter().flat_map(|topic| topic.partitions) {
            let Some(&from) = asked.get(&data.partition_index) else { continue };
            let problem = format!("cannot read {}-{} at offset {from}", self.topic.name, data.partition_index);
            outcome = outcome.and(ApiError::check(data.error_code, Some(&problem)).map_err(Into::into));
            self.positions.insert(data.partition_index, decode(&data, from, &mut records)?);
        }
        if records.is_empty() { outcome.map(|()| records) } else { Ok(records) }
    }
}

impl Record {
    pub fn all_in(batch: &Batch, partition: i32) -> Result<Vec<Self>> {
        let reader = batch.records(MAX_DECOMPRESSED_BYTES)?;
        let records = reader.iter().map(|record| {
            let (record, share) = (record?, |bytes| reader.share(bytes));
            let headers = record.headers().map(|(name, value)| (share(name), value.map(share))).collect();
            let (key, value) = (record.key.map(share), record.value.map(share));
            Ok(Self { partition, offset: record.offset.0, timestamp: record.timestamp, key, value, headers })
        });
        records.collect()
    }
}

/// Adds the records from `next` on to `records`, and returns the offset after them.
fn decode(data: &PartitionData, next: i64, records: &mut Vec<Record>) -> Result<i64> {
    let Stretch { batches, end, .. } = Stretch::read(data)?;
    for batch in &batches {
        records.extend(Record::all_in(batch, data.partition_index)?.into_iter().filter(|record| record.offset >= next));
    }
    Ok(next.max(end.unwrap_or(next)))
}

pub(crate) fn fetch_request(topic: &str, positions: &Positions, max_wait_ms: i32) -> FetchRequest {
    let partitions = positions.iter().map(|(&partition, &offset)| {
        FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(PARTITION_FETCH_BYTES)
    });
    let topic = FetchTopic::default().with_topic(text(topic)).with_partitions(partitions.collect());
    FetchRequest::default().with_max_wait_ms(max_wait_ms).with_min_bytes(1).with_topics(vec![topic])
}
