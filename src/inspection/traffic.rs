//! What clients write to each topic and read from it on this broker: in all, and in the last two minutes.
//!
//! No timer takes samples. Each transfer is added to the slot of its time, so an idle topic costs nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use floodmark_host::Host;
use floodmark_metadata::Image;
use floodmark_security::Caller;
use floodmark_wire::TopicId;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::{Inspector, Sight, TopicView};

pub const SLOT_SECONDS: u32 = 2;
const SLOTS: u32 = 60;

pub struct Traffic {
    host: Host,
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
    fn add(&mut self, other: Self) {
        self.records_in += other.records_in;
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
    }
}

impl Traffic {
    pub(crate) fn new(host: Host) -> Self {
        Self { host, topics: RwLock::default() }
    }

    pub fn note_produced(&self, image: &Image, topic: TopicId, records: u64, bytes: usize) {
        self.note(image, topic, Volume { records_in: records, bytes_in: bytes as u64, bytes_out: 0 });
    }

    pub fn note_fetched(&self, image: &Image, topic: TopicId, bytes: usize) {
        self.note(image, topic, Volume { bytes_out: bytes as u64, ..Volume::default() });
    }

    pub(crate) fn totals(&self) -> Vec<(TopicId, Volume)> {
        self.topics.read().iter().map(|(&topic, flow)| (topic, flow.lock().total)).collect()
    }

    fn note(&self, image: &Image, topic: TopicId, volume: Volume) {
        let slot = self.current_slot();
        if let Some(flow) = self.topics.read().get(&topic) {
            return flow.lock().add(slot, volume);
        }
        let topics = &mut *self.topics.write();
        if topics.len() > 2 * image.topic_count() {
            topics.retain(|&topic, _| image.topic(topic).is_some());
        }
        topics.entry(topic).or_default().lock().add(slot, volume);
    }

    /// By the wall clock, so that all brokers agree on it.
    fn current_slot(&self) -> u32 {
        (self.host.wall_clock_ms() / 1000 / i64::from(SLOT_SECONDS)) as u32
    }

    /// The sum of `topics`, for each slot before `end`.
    fn rates(&self, topics: impl IntoIterator<Item = TopicId>, end: u32) -> Vec<Rate> {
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

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Throughput {
    caller: Caller,
    /// `None` asks for one sum of all that the caller may describe.
    topics: Option<Vec<TopicId>>,
    end: u32,
}

impl Question for Throughput {
    type Answer = Vec<Vec<Rate>>;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let Self { caller, topics, end } = self;
        let sum = move |sight: &Sight| match topics {
            Some(topics) => topics.into_iter().map(|topic| sight.inspector.traffic.rates([topic], end)).collect(),
            None => vec![sight.inspector.traffic.rates(sight.topics_seen().map(|topic| topic.id), end)],
        };
        Some(inspector.sight(caller).walk(sum).await)
    }
}

impl Sight {
    /// Of all the topics that the caller may describe, oldest first. A broker that is down takes its share along.
    pub async fn total_throughput(&self) -> Vec<Rate> {
        self.sum_over_brokers(None).await.concat()
    }

    /// The same for each of `topics`.
    pub async fn throughput(&self, topics: &[TopicView]) -> Vec<Vec<Rate>> {
        self.sum_over_brokers(Some(topics.iter().map(|view| view.topic.id).collect())).await
    }

    async fn sum_over_brokers(&self, topics: Option<Vec<TopicId>>) -> Vec<Vec<Rate>> {
        let mut sums = vec![vec![Rate::default(); SLOTS as usize]; topics.as_ref().map_or(1, Vec::len)];
        let question = Throughput { caller: self.caller.clone(), topics, end: self.inspector.traffic.current_slot() };
        for answer in self.inspector.ask_all(question).await.into_iter().filter_map(|(_, answer)| answer) {
            sums.iter_mut().flatten().zip(answer.into_iter().flatten()).for_each(|(sum, rate)| sum.add(rate));
        }
        sums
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
