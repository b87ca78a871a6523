//! What clients write to each topic and read from it on this broker: in all, and in the last two minutes.
//!
//! No timer takes samples. Each transfer is added to the slot of its time, so an idle topic costs nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use floodmark_controller::Feed;
use floodmark_host::Host;
use floodmark_wire::TopicId;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub const SLOT_SECONDS: u32 = 2;
pub(crate) const SLOTS: u32 = 60;

pub struct Traffic {
    host: Host,
    feed: Arc<Feed>,
    topics: RwLock<BTreeMap<TopicId, Arc<Mutex<Flow>>>>,
}

#[derive(Default)]
struct Flow {
    total: Volume,
    recent: VecDeque<(u32, Rate)>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Volume {
    pub records_in: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// For each second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub records_in: f32,
    pub bytes_in: f32,
    pub bytes_out: f32,
}

impl Rate {
    pub(crate) fn add(&mut self, other: Self) {
        self.records_in += other.records_in;
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
    }
}

impl Traffic {
    pub(crate) fn new(host: Host, feed: Arc<Feed>) -> Self {
        Self { host, feed, topics: RwLock::default() }
    }

    pub fn note_produced(&self, topic: TopicId, records: u64, bytes: usize) {
        self.note(topic, Volume { records_in: records, bytes_in: bytes as u64, bytes_out: 0 });
    }

    pub fn note_fetched(&self, topic: TopicId, bytes: usize) {
        self.note(topic, Volume { bytes_out: bytes as u64, ..Volume::default() });
    }

    pub(crate) fn totals(&self) -> Vec<(TopicId, Volume)> {
        self.topics.read().iter().map(|(&topic, flow)| (topic, flow.lock().total)).collect()
    }

    fn note(&self, topic: TopicId, volume: Volume) {
        let slot = self.current_slot();
        if let Some(flow) = self.topics.read().get(&topic) {
            return flow.lock().add(slot, volume);
        }
        let (image, topics) = (self.feed.image(), &mut *self.topics.write());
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
    pub(crate) fn rates(&self, topics: impl IntoIterator<Item = TopicId>, end: u32) -> Vec<Rate> {
        let mut rates = vec![Rate::default(); SLOTS as usize];
        for flow in topics.into_iter().filter_map(|topic| self.topics.read().get(&topic).cloned()) {
            for &(slot, rate) in &flow.lock().recent {
                let place = rates.get_mut(slot.wrapping_sub(end.wrapping_sub(SLOTS)) as usize);
                place.into_iter().for_each(|sum| sum.add(rate));
            }
        }
        rates
    }
}

impl Flow {
    fn add(&mut self, slot: u32, Volume { records_in, bytes_in, bytes_out }: Volume) {
        self.total.records_in += records_in;
        self.total.bytes_in += bytes_in;
        self.total.bytes_out += bytes_out;
        let [records_in, bytes_in, bytes_out] =
            [records_in, bytes_in, bytes_out].map(|amount| amount as f32 / SLOT_SECONDS as f32);
        let rate = Rate { records_in, bytes_in, bytes_out };
        match self.recent.back_mut() {
            Some((last, sum)) if *last == slot => sum.add(rate),
            _ => {
                self.recent.retain(|&(old, _)| old < slot && slot - old <= SLOTS);
                self.recent.push_back((slot, rate));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_keeps_its_total_and_only_the_slots_that_a_plot_can_show() {
        let (mut flow, volume) = (Flow::default(), Volume { records_in: 1, bytes_in: 10, bytes_out: 0 });
        (0..1000).chain([999]).for_each(|slot| flow.add(slot, volume));
        assert_eq!((flow.total.bytes_in, flow.recent.len()), (10_010, SLOTS as usize + 1));
        assert_eq!(flow.recent.back(), Some(&(999, Rate { records_in: 1.0, bytes_in: 10.0, bytes_out: 0.0 })));
        flow.add(5, volume);
        assert_eq!(flow.recent.len(), 1, "the clock was set back");
    }
}
