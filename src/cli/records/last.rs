//! Finds where the last records of a topic begin. Offsets cannot tell, because compaction, transactions and filters all
//! leave gaps between them.

use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::ops::Range;

use anyhow::{Result, bail};
use floodmark_client::{Client, Consumer, ConsumerGap};
use floodmark_wire::records::RecordMatcher;

use super::reader::is_match;

/// Each window of offsets is this many times as long as the one after it.
const WINDOW_GROWTH: i64 = 4;

/// The timestamps and offsets of each partition's last matching records, oldest first.
type Matches = BTreeMap<i32, VecDeque<(i64, i64)>>;

pub struct LastRecordsSearch<'a> {
    pub client: &'a Client,
    pub topic: &'a str,
    pub matcher: &'a RecordMatcher,
    pub count: usize,
}

impl LastRecordsSearch<'_> {
    /// Returns the offsets from which `ranges` hold the newest `count` matching records.
    pub async fn find_starts(&self, ranges: BTreeMap<i32, Range<i64>>) -> Result<BTreeMap<i32, i64>> {
        let mut starts = BTreeMap::from_iter(ranges.iter().map(|(&partition, range)| (partition, range.end)));
        let mut matches = self.read_backwards(ranges).await?;
        let mut pop_newest = |partition| Some((matches.get_mut(&partition)?.pop_back()?, partition));
        let mut newest = BinaryHeap::from_iter(starts.keys().filter_map(|&partition| pop_newest(partition)));
        for _ in 0..self.count {
            let Some(((_, offset), partition)) = newest.pop() else { break };
            starts.insert(partition, offset);
            newest.extend(pop_newest(partition));
        }
        Ok(starts)
    }

    /// Reads ever longer windows from the end of each partition, until it has `count` matches or no more records.
    async fn read_backwards(&self, mut unread: BTreeMap<i32, Range<i64>>) -> Result<Matches> {
        let mut matches = Matches::new();
        let mut window_length = i64::try_from(self.count).unwrap_or(i64::MAX);
        loop {
            let found_count = |partition: &i32| matches.get(partition).map_or(0, VecDeque::len);
            unread.retain(|partition, range| !range.is_empty() && found_count(partition) < self.count);
            if unread.is_empty() {
                return Ok(matches);
            }
            let mut windows = BTreeMap::new();
            for (&partition, range) in &mut unread {
                let window = range.start.max(range.end - window_length)..range.end;
                range.end = window.start;
                windows.insert(partition, window);
            }
            for (partition, mut earlier) in self.read(&windows).await? {
                earlier.extend(matches.remove(&partition).into_iter().flatten());
                matches.insert(partition, earlier);
            }
            window_length = window_length.saturating_mul(WINDOW_GROWTH);
        }
    }

    async fn read(&self, windows: &BTreeMap<i32, Range<i64>>) -> Result<Matches> {
        let starts = windows.iter().map(|(&partition, window)| (partition, window.start)).collect();
        let mut consumer = Consumer::at_offsets(self.client.clone(), self.topic, starts).await?;
        consumer.end_offsets = windows.iter().map(|(&partition, window)| (partition, window.end)).collect();
        let mut matches = Matches::new();
        while consumer.positions().iter().any(|(partition, position)| *position < windows[partition].end) {
            for record in consumer.poll().await? {
                if windows[&record.partition].contains(&record.offset) && is_match(self.matcher, &record) {
                    let found = matches.entry(record.partition).or_default();
                    found.push_back((record.timestamp, record.offset));
                    if found.len() > self.count {
                        found.pop_front();
                    }
                }
            }
            // Records that retention has just deleted are not among the last.
            if let Some(gap) = consumer.take_gaps().iter().find(|gap| !matches!(gap, ConsumerGap::Deleted { .. })) {
                bail!("{gap}");
            }
        }
        Ok(matches)
    }
}
