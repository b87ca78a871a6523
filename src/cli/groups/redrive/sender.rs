//! The second pass of a redrive, which sends the records and saves how far it has got.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, bail, ensure};
use floodmark_client::{Client, ConsumerRecord, Producer, ProducerOptions, ProducerRecord, TopicPartition};
use floodmark_wire::records::Codec;
use futures_util::FutureExt;

use super::dead_letter::{Classification, classify, original_headers};
use super::key_order::KeyOrder;
use super::plan::{RangeReader, RedrivePlan};
use super::progress::RedriveProgress;
use crate::cli::output::format_count;
use crate::cli::progress_line::ProgressLine;
use crate::cli::signals::StopSignal;

/// The records are sent, and the progress is saved, whenever there are this many bytes of them or [`FLUSH_RECORDS`]. A
/// redrive that is killed repeats about that much.
const FLUSH_BYTES: usize = 900 << 10;
const FLUSH_RECORDS: usize = 1000;

/// The partition and the offset of a dead letter in the dead-letter topic.
type LetterPosition = (i32, i64);

pub struct RedriveSender<'a> {
    client: &'a Client,
    group: &'a str,
    progress: RedriveProgress<'a>,
    key_order: KeyOrder,
    /// The offset after the last record that has been handled, by partition of the dead-letter topic.
    read_up_to: BTreeMap<i32, i64>,
    producers: BTreeMap<String, Producer>,
    /// The dead letters that a producer has been given and has not written, in order, by destination.
    unwritten: BTreeMap<TopicPartition, VecDeque<LetterPosition>>,
    unwritten_bytes: usize,
    unwritten_count: usize,
    sent_count: usize,
}

/// Carries out `plan`, and returns how many records it has sent.
pub async fn send(client: &Client, group: &str, plan: RedrivePlan, progress: RedriveProgress<'_>) -> Result<usize> {
    let RedrivePlan { ranges, origins, .. } = plan;
    let total = origins.len();
    let mut reader = RangeReader::open(client, progress.topic, &ranges).await?;
    let mut sender = RedriveSender {
        client,
        group,
        progress,
        key_order: KeyOrder::new(origins),
        read_up_to: ranges.iter().map(|(&index, range)| (index, range.start)).collect(),
        producers: BTreeMap::new(),
        unwritten: BTreeMap::new(),
        unwritten_bytes: 0,
        unwritten_count: 0,
        sent_count: 0,
    };
    // This sends nothing. It fails for a caller who may not save the progress, whose every redrive would start over.
    sender.flush().await?;
    let outcome = async {
        sender.send_all(&mut reader).await?;
        // The ranges may end with offsets that have no record.
        sender.read_up_to = ranges.iter().map(|(&index, range)| (index, range.end)).collect();
        sender.flush().await?;
        let missing = sender.key_order.unreleased_count();
        ensure!(missing == 0, "dead letters were removed from {} during the redrive", sender.progress.topic);
        Ok(())
    };
    let outcome: Result<()> = outcome.await;
    let sent = sender.sent_count;
    outcome.with_context(|| format!("stopped after sending {sent} of {}", format_count(total, "record")))?;
    Ok(sent)
}

impl RedriveSender<'_> {
    async fn send_all(&mut self, reader: &mut RangeReader) -> Result<()> {
        let mut stop = StopSignal::listen()?;
        let mut progress_line = ProgressLine::new();
        loop {
            let Some(records) = stop.run_with_grace_period(reader.read()).await else { return self.interrupt().await };
            let Some(records) = records? else { return Ok(()) };
            for record in records {
                // The saved offsets cannot pass a dead letter that is held, so stopping while there is one would make
                // the next redrive repeat what follows it.
                if stop.has_arrived && self.key_order.held().next().is_none() {
                    return self.interrupt().await;
                }
                self.handle(record).await?;
                if self.unwritten_bytes >= FLUSH_BYTES || self.unwritten_count >= FLUSH_RECORDS {
                    self.flush().await?;
                    progress_line.update(format_args!("{} sent", format_count(self.sent_count, "record")));
                    // Notice a signal that has arrived during the flush.
                    stop.wait().now_or_never();
                }
            }
        }
    }

    async fn interrupt(&mut self) -> Result<()> {
        self.flush().await?;
        bail!("interrupted; the same command sends the rest")
    }

    async fn handle(&mut self, record: ConsumerRecord) -> Result<()> {
        self.read_up_to.insert(record.partition, record.offset + 1);
        if let Classification::Copy(origin) = classify(&record, self.group) {
            for (origin, letter) in self.key_order.offer(origin, record) {
                self.push(origin.topic_partition, &letter).await?;
            }
        }
        Ok(())
    }

    async fn push(&mut self, destination: TopicPartition, letter: &ConsumerRecord) -> Result<()> {
        let producer = match self.producers.entry(destination.topic.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // A record may have fitted into its topic only because it was compressed.
                let options = ProducerOptions { fallback_codec: Some(Codec::Zstd), ..ProducerOptions::default() };
                entry.insert(Producer::new(self.client.clone(), &destination.topic, options).await?)
            }
        };
        let headers = original_headers(letter);
        let record = ProducerRecord { key: letter.key.as_deref(), value: letter.value.as_deref(), headers: &headers };
        // The record gets the present time, because retention might delete it at once with an old timestamp.
        producer.push_to(destination.partition, self.client.wall_clock_ms(), record);
        self.unwritten.entry(destination).or_default().push_back((letter.partition, letter.offset));
        self.unwritten_bytes += record.max_size();
        self.unwritten_count += 1;
        Ok(())
    }

    /// Writes the records that have been pushed, and then saves the progress, even if only some were written.
    async fn flush(&mut self) -> Result<()> {
        self.progress.require_unchanged().await?;
        let written = self.write_records().await;
        self.progress.save(self.first_unsent_offsets()).await?;
        written
    }

    async fn write_records(&mut self) -> Result<()> {
        for (topic, producer) in &mut self.producers {
            let mut deliveries = Vec::new();
            let outcome = producer.flush_into(&mut deliveries).await;
            for delivery in deliveries {
                let count = delivery.records as usize;
                if let Some(letters) = self.unwritten.get_mut(&TopicPartition::new(topic, delivery.partition)) {
                    letters.drain(..count);
                }
                self.sent_count += count;
            }
            outcome.with_context(|| format!("cannot write to {topic}"))?;
        }
        self.unwritten_bytes = 0;
        self.unwritten_count = 0;
        Ok(())
    }

    /// Where the next redrive must begin in each partition of the dead-letter topic, so that it misses nothing.
    fn first_unsent_offsets(&self) -> BTreeMap<i32, i64> {
        let mut offsets = self.read_up_to.clone();
        let held = self.key_order.held().map(|letter| (letter.partition, letter.offset));
        for (index, offset) in held.chain(self.unwritten.values().flatten().copied()) {
            offsets.entry(index).and_modify(|first| *first = offset.min(*first));
        }
        offsets
    }
}
