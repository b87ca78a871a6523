//! Counts what clients produce to and fetch from each topic on this broker, in total and over the last two minutes.
//!
//! No timer takes samples. Each transfer is added to the time slot in which it happens, so an idle topic costs nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use floodmark_controller::MetadataPublisher;
use floodmark_host::Host;
use floodmark_wire::TopicId;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

/// The length of one time slot, which is one point of a plot.
pub const SLOT_SECONDS: u32 = 2;
/// How many slots a plot shows.
pub(crate) const SLOT_COUNT: u32 = 60;

/// The traffic counters of all topics on this broker.
pub struct Traffic {
    host: Host,
    metadata_publisher: Arc<MetadataPublisher>,
    topics: RwLock<BTreeMap<TopicId, Arc<Mutex<TopicTraffic>>>>,
    /// The slot in which this node started.
    pub(crate) first_slot: u32,
}

/// The traffic counters of one topic.
#[derive(Default)]
struct TopicTraffic {
    total: TrafficVolume,
    /// The number and rate of each recent slot that had traffic, oldest first.
    recent_slots: VecDeque<(u32, TrafficRate)>,
}

/// An amount of traffic. "In" is what clients produce, and "out" what they fetch.
#[derive(Clone, Copy, Default)]
pub(crate) struct TrafficVolume {
    pub records_in: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// Traffic per second, averaged over one slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrafficRate {
    pub records_in: f32,
    pub bytes_in: f32,
    pub bytes_out: f32,
}

impl TrafficRate {
    pub(crate) fn add(&mut self, other: Self) {
        self.records_in += other.records_in;
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
    }
}

impl Traffic {
    pub(crate) fn new(host: Host, metadata_publisher: Arc<MetadataPublisher>) -> Self {
        Self { first_slot: current_slot(&host), host, metadata_publisher, topics: RwLock::default() }
    }

    pub fn record_produced(&self, topic: TopicId, records: u64, bytes: usize) {
        self.record_volume(topic, TrafficVolume { records_in: records, bytes_in: bytes as u64, bytes_out: 0 });
    }

    pub fn record_fetched(&self, topic: TopicId, bytes: usize) {
        self.record_volume(topic, TrafficVolume { bytes_out: bytes as u64, ..TrafficVolume::default() });
    }

    pub(crate) fn totals(&self) -> Vec<(TopicId, TrafficVolume)> {
        self.topics.read().iter().map(|(&topic, traffic)| (topic, traffic.lock().total)).collect()
    }

    fn record_volume(&self, topic: TopicId, volume: TrafficVolume) {
        let slot = self.current_slot();
        if let Some(traffic) = self.topics.read().get(&topic) {
            traffic.lock().add(slot, volume);
            return;
        }
        let image = self.metadata_publisher.image();
        let mut topics = self.topics.write();
        // Forget deleted topics only once they outnumber the live ones, so that the scan is rare.
        if topics.len() > 2 * image.topic_count() {
            topics.retain(|&topic, _| image.topic(topic).is_some());
        }
        topics.entry(topic).or_default().lock().add(slot, volume);
    }

    /// The number of the current slot. It comes from the wall clock, so that all brokers agree on it.
    pub(crate) fn current_slot(&self) -> u32 {
        current_slot(&self.host)
    }

    /// The summed rate of `topics` in each of the [`SLOT_COUNT`] slots before `end_slot`, oldest first.
    pub(crate) fn rates(&self, topics: impl IntoIterator<Item = TopicId>, end_slot: u32) -> Vec<TrafficRate> {
        let mut rates = vec![TrafficRate::default(); SLOT_COUNT as usize];
        let first_slot = end_slot.wrapping_sub(SLOT_COUNT);
        for traffic in topics.into_iter().filter_map(|topic| self.topics.read().get(&topic).cloned()) {
            for &(slot, rate) in &traffic.lock().recent_slots {
                // A slot before `first_slot` wraps around to a huge index, and so is skipped.
                if let Some(sum) = rates.get_mut(slot.wrapping_sub(first_slot) as usize) {
                    sum.add(rate);
                }
            }
        }
        rates
    }
}

fn current_slot(host: &Host) -> u32 {
    (host.wall_clock_ms() / 1000 / i64::from(SLOT_SECONDS)) as u32
}

impl TopicTraffic {
    fn add(&mut self, slot: u32, TrafficVolume { records_in, bytes_in, bytes_out }: TrafficVolume) {
        self.total.records_in += records_in;
        self.total.bytes_in += bytes_in;
        self.total.bytes_out += bytes_out;
        let [records_in, bytes_in, bytes_out] =
            [records_in, bytes_in, bytes_out].map(|amount| amount as f32 / SLOT_SECONDS as f32);
        let rate = TrafficRate { records_in, bytes_in, bytes_out };
        match self.recent_slots.back_mut() {
            Some((last, sum)) if *last == slot => sum.add(rate),
            _ => {
                // Drop the slots that are too old to plot, and any that lie ahead because the clock was set back.
                self.recent_slots.retain(|&(old, _)| old < slot && slot - old <= SLOT_COUNT);
                self.recent_slots.push_back((slot, rate));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topic_traffic_keeps_its_total_and_only_the_slots_that_a_plot_can_show() {
        let mut traffic = TopicTraffic::default();
        let volume = TrafficVolume { records_in: 1, bytes_in: 10, bytes_out: 0 };
        for slot in (0..1000).chain([999]) {
            traffic.add(slot, volume);
        }
        assert_eq!((traffic.total.bytes_in, traffic.recent_slots.len()), (10_010, SLOT_COUNT as usize + 1));
        assert_eq!(
            traffic.recent_slots.back(),
            Some(&(999, TrafficRate { records_in: 1.0, bytes_in: 10.0, bytes_out: 0.0 }))
        );
        traffic.add(5, volume);
        assert_eq!(traffic.recent_slots.len(), 1, "the clock was set back");
    }
}
