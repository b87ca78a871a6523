//! What clients write to each topic and read from it on this broker: in all, and in the last two minutes.
//!
//! No timer takes samples. Each transfer is added to the slot of its time, so an idle topic costs nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use floodmark_controller::MetadataPublisher;
use floodmark_host::Host;
use floodmark_wire::TopicId;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub const SLOT_SECONDS: u32 = 2;
pub(crate) const SLOT_COUNT: u32 = 60;

pub struct Traffic {
    host: Host,
    metadata_publisher: Arc<MetadataPublisher>,
    topics: RwLock<BTreeMap<TopicId, Arc<Mutex<TopicTraffic>>>>,
}

#[derive(Default)]
struct TopicTraffic {
    total: TrafficVolume,
    recent_slots: VecDeque<(u32, TrafficRate)>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct TrafficVolume {
    pub records_in: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// For each second.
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
    pub(crate) fn new(host: Host, feed: Arc<MetadataPublisher>) -> Self {
        Self { host, metadata_publisher: feed, topics: RwLock::default() }
    }

    pub fn record_produced(&self, topic: TopicId, records: u64, bytes: usize) {
        self.record_volume(topic, TrafficVolume { records_in: records, bytes_in: bytes as u64, bytes_out: 0 });
    }

    pub fn record_fetched(&self, topic: TopicId, bytes: usize) {
        self.record_volume(topic, TrafficVolume { bytes_out: bytes as u64, ..TrafficVolume::default() });
    }

    pub(crate) fn totals(&self) -> Vec<(TopicId, TrafficVolume)> {
        self.topics.read().iter().map(|(&topic, flow)| (topic, flow.lock().total)).collect()
    }

    fn record_volume(&self, topic: TopicId, volume: TrafficVolume) {
        let slot = self.current_slot();
        if let Some(flow) = self.topics.read().get(&topic) {
            return flow.lock().add(slot, volume);
        }
        let (image, topics) = (self.metadata_publisher.image(), &mut *self.topics.write());
        if topics.len() > 2 * image.topic_count() {
            topics.retain(|&topic, _| image.topic(topic).is_some());
        }
        topics.entry(topic).or_default().lock().add(slot, volume);
    }

    /// By the wall clock, so that all brokers agree on it.
    pub(crate) fn current_slot(&self) -> u32 {
        (self.host.wall_clock_ms() / 1000 / i64::from(SLOT_SECONDS)) as u32
    }

    /// The sum of `topics`, for each slot before `end`.
    pub(crate) fn rates(&self, topics: impl IntoIterator<Item = TopicId>, end: u32) -> Vec<TrafficRate> {
        let mut rates = vec![TrafficRate::default(); SLOT_COUNT as usize];
        for flow in topics.into_iter().filter_map(|topic| self.topics.read().get(&topic).cloned()) {
            for &(slot, rate) in &flow.lock().recent_slots {
                let place = rates.get_mut(slot.wrapping_sub(end.wrapping_sub(SLOT_COUNT)) as usize);
                place.into_iter().for_each(|sum| sum.add(rate));
            }
        }
        rates
    }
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
        let (mut flow, volume) = (TopicTraffic::default(), TrafficVolume { records_in: 1, bytes_in: 10, bytes_out: 0 });
        (0..1000).chain([999]).for_each(|slot| flow.add(slot, volume));
        assert_eq!((flow.total.bytes_in, flow.recent_slots.len()), (10_010, SLOT_COUNT as usize + 1));
        assert_eq!(
            flow.recent_slots.back(),
            Some(&(999, TrafficRate { records_in: 1.0, bytes_in: 10.0, bytes_out: 0.0 }))
        );
        flow.add(5, volume);
        assert_eq!(flow.recent_slots.len(), 1, "the clock was set back");
    }
}
