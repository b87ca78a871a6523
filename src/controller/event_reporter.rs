//! Sends the controller the timeline events that only this node knows of: its truncations, the administrative changes
//! that touch no metadata, and a lost quorum. They wait in memory for as long as there is no controller.

use std::collections::VecDeque;
use std::time::Duration;

use floodmark_host::{Host, watch};
use floodmark_metadata::decide::RecordEvents;
use floodmark_metadata::timeline::{AffectedPartition, Event, EventDetail, PartitionEvent, group_partition_events};
use floodmark_wire::NodeId;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{ControlPlane, ControllerClient};

const MAX_QUEUED_EVENTS: usize = 2000;
const MAX_QUEUED_TRUNCATIONS: usize = 10_000;
const MAX_EVENTS_PER_REQUEST: usize = 100;
/// A failover causes many truncations in a row. Gathering them for this long makes one event and one commit of them.
const TRUNCATION_LINGER: Duration = Duration::from_millis(100);

pub struct EventReporter {
    host: Host,
    queue: watch::Sender<EventQueue>,
    /// When this node last had a controller, by the wall clock, if it has none now.
    controller_lost_at_ms: Mutex<Option<i64>>,
}

#[derive(Default)]
struct EventQueue {
    events: VecDeque<Event>,
    /// How many events have left the queue.
    sent_count: usize,
    truncations: Vec<(PartitionEvent, AffectedPartition)>,
    first_truncation_at_ms: i64,
}

impl EventReporter {
    pub(crate) fn new(host: Host) -> Self {
        Self { host, queue: watch::Sender::new(EventQueue::default()), controller_lost_at_ms: Mutex::default() }
    }

    /// Queues `events`, and waits up to `limit` until they are committed. If they are not, they are logged, because they
    /// would be lost with this process.
    pub async fn report(&self, events: &[Event], limit: Duration) {
        let committed = async {
            let Some(sent_count) = self.enqueue(events) else { return false };
            timeout(limit, self.queue.subscribe().wait_until(|queue| queue.sent_count >= sent_count)).await.is_ok()
        };
        if !events.is_empty() && !committed.await {
            for event in events {
                tracing::warn!("the timeline does not have this yet: {}", event.detail.sentence());
            }
        }
    }

    pub fn report_truncation(&self, broker: NodeId, partition: AffectedPartition) {
        self.queue.send_if_modified(|queue| {
            if queue.truncations.is_empty() {
                queue.first_truncation_at_ms = self.host.wall_clock_ms();
            }
            if queue.truncations.len() < MAX_QUEUED_TRUNCATIONS {
                queue.truncations.push((PartitionEvent::Truncated(broker), partition));
            }
            queue.truncations.len() == 1
        });
    }

    pub fn controller_lost_at_ms(&self) -> Option<i64> {
        *self.controller_lost_at_ms.lock()
    }

    /// Returns the `sent_count` at which the events will have been committed, or `None` if the queue is full.
    fn enqueue(&self, events: &[Event]) -> Option<usize> {
        let mut sent_count = None;
        self.queue.send_if_modified(|queue| {
            if queue.events.len() < MAX_QUEUED_EVENTS {
                queue.events.extend(events.iter().cloned());
                sent_count = Some(queue.sent_count + queue.events.len());
            }
            sent_count.is_some()
        });
        sent_count
    }

    /// Never returns.
    pub(crate) async fn run(&self, control: &ControlPlane, client: &ControllerClient, voter: Option<NodeId>) {
        tokio::join!(biased; self.send_events(client), self.gather_truncations(), self.watch_quorum(control, voter));
    }

    async fn send_events(&self, client: &ControllerClient) {
        let mut queue = self.queue.subscribe();
        loop {
            let next_events = |queue: &EventQueue| {
                let events = Vec::from_iter(queue.events.iter().take(MAX_EVENTS_PER_REQUEST).cloned());
                (!events.is_empty()).then_some(events)
            };
            let events = queue.wait_for(next_events).await;
            let count = events.len();
            if let Err(error) = client.submit(RecordEvents(events)).await {
                tracing::warn!("{count} events are missing from the timeline: {error}");
            }
            self.queue.send_if_modified(|queue| {
                queue.events.drain(..count);
                queue.sent_count += count;
                true
            });
        }
    }

    async fn gather_truncations(&self) {
        let mut queue = self.queue.subscribe();
        loop {
            queue.wait_until(|queue| !queue.truncations.is_empty() && queue.events.len() < MAX_QUEUED_EVENTS).await;
            sleep(TRUNCATION_LINGER).await;
            self.queue.send_if_modified(|queue| {
                let at_ms = queue.first_truncation_at_ms;
                let grouped = group_partition_events(std::mem::take(&mut queue.truncations));
                queue.events.extend(grouped.map(|detail| Event { at_ms, detail }));
                true
            });
        }
    }

    /// Notes when the controller is lost. If this node is a voter, it reports each loss that has outlasted a failover.
    async fn watch_quorum(&self, control: &ControlPlane, voter: Option<NodeId>) {
        let mut health = control.health.watch_view();
        // A controller counts as lost only after it has been silent for this long.
        let silence = control.timeouts.session_timeout;
        loop {
            health.wait_until(|view| view.hears_controller()).await;
            health.wait_until(|view| view.has_lost_controller).await;
            let noticed_at = Instant::now();
            *self.controller_lost_at_ms.lock() = Some(self.host.wall_clock_ms() - silence.as_millis() as i64);
            health.wait_until(|view| !view.has_lost_controller).await;
            *self.controller_lost_at_ms.lock() = None;
            if let Some(node) = voter
                && noticed_at.elapsed() > silence
            {
                let lost_for_ms = (silence + noticed_at.elapsed()).as_millis() as u64;
                let detail = EventDetail::QuorumRegained { node, lost_for_ms };
                self.enqueue(&[Event { at_ms: self.host.wall_clock_ms(), detail }]);
            }
        }
    }
}
