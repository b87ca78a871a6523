//! This node's copy of the committed metadata, and its delivery to the rest of the node.
//!
//! On a voter, Raft applies each committed batch here. Any other node fetches the batches from the controller.

use std::collections::VecDeque;
use std::sync::Arc;

use floodmark_host::{Host, watch};
use floodmark_metadata::{AppliedMetadata, MetadataChange, MetadataImage};
use floodmark_peer::Peers;
use floodmark_raft::{self as raft, ChangeBatch, MapSubscriber};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::EventObserver;
use crate::protocol::MetadataDelta;

/// How much of the most recent batches is kept. A node outside the quorum that falls further behind is sent a snapshot.
const MAX_RECENT_BYTES: usize = 2 << 20;
const BATCH_OVERHEAD_BYTES: usize = 128;

/// Holds the current metadata image, and publishes each new one to its subscribers.
pub struct MetadataPublisher {
    host: Host,
    peers: Arc<Peers>,
    event_observer: Arc<EventObserver>,
    image: watch::Sender<Arc<MetadataImage>>,
    state: Mutex<PublisherState>,
}

#[derive(Default)]
struct PublisherState {
    /// The batches that led to the current image, oldest first.
    recent_batches: VecDeque<ChangeBatch>,
    recent_bytes: usize,
    listeners: Vec<mpsc::UnboundedSender<MetadataUpdate>>,
    /// The newest metadata that this node, in this or an earlier incarnation, has acted on.
    applied_metadata: Option<AppliedMetadata>,
    /// The newest image that continues from `applied_metadata`. A voter passes through older images while it catches up
    /// from the start, and those are not sent to the listeners.
    accepted_image: Arc<MetadataImage>,
    /// Whether an image has been withheld from the listeners since `accepted_image`.
    has_gap: bool,
}

/// A new metadata image, as subscribers receive it.
#[derive(Clone)]
pub struct MetadataUpdate {
    pub image: Arc<MetadataImage>,
    /// The changes since the subscriber's previous image, or `None` if anything may have changed.
    pub changes: Option<Arc<[MetadataChange]>>,
}

impl MetadataPublisher {
    pub(crate) fn new(host: Host, peers: Arc<Peers>, event_observer: Arc<EventObserver>) -> Self {
        Self { host, peers, event_observer, image: watch::Sender::new(Arc::default()), state: Mutex::default() }
    }

    pub fn image(&self) -> Arc<MetadataImage> {
        self.image.borrow().clone()
    }

    pub fn watch_image(&self) -> watch::Receiver<Arc<MetadataImage>> {
        self.image.subscribe()
    }

    /// The newest metadata that this node has acted on.
    pub fn applied_metadata(&self) -> Option<AppliedMetadata> {
        self.state.lock().applied_metadata
    }

    /// Sets the metadata that this node's earlier incarnations have acted on. Call it before there is any image.
    pub fn resume_from(&self, applied: Option<AppliedMetadata>) {
        self.state.lock().applied_metadata = applied;
    }

    /// Returns the current accepted image, and a channel of every later update in order. No update goes back on an
    /// earlier one. The channel is unbounded, so the control plane never waits for a subscriber.
    pub fn subscribe(&self) -> (Arc<MetadataImage>, mpsc::UnboundedReceiver<MetadataUpdate>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut state = self.state.lock();
        state.listeners.push(sender);
        (state.accepted_image.clone(), receiver)
    }

    /// What a node at `version` needs in order to catch up: the batches since then if they are still kept, or else a
    /// snapshot.
    pub(crate) fn delta_after(&self, version: u64) -> MetadataDelta {
        let state = self.state.lock();
        let image = self.image();
        let behind = image.version.checked_sub(version);
        match behind.and_then(|behind| state.recent_batches.len().checked_sub(behind as usize)) {
            Some(first) => MetadataDelta::Batches(state.recent_batches.range(first..).cloned().collect()),
            None => {
                drop(state);
                self.snapshot()
            }
        }
    }

    pub(crate) fn snapshot(&self) -> MetadataDelta {
        let image = self.image();
        MetadataDelta::Snapshot { version: image.version, records: encode_image(&image) }
    }

    /// Applies what the controller has sent to a node outside the quorum.
    pub(crate) fn apply_delta(&self, delta: MetadataDelta) -> Result<(), String> {
        match delta {
            MetadataDelta::Batches(batches) => {
                for batch in &batches {
                    self.apply(batch)?;
                }
                Ok(())
            }
            MetadataDelta::Snapshot { version, records } => self.reset(version, &records),
        }
    }

    /// Makes `image` the current one, and sends it to the listeners if it continues from what this node has acted on.
    fn publish(
        &self,
        state: &mut PublisherState,
        image: MetadataImage,
        changes: Option<Arc<[MetadataChange]>>,
    ) -> Result<(), String> {
        self.peers.set_format_level(image.format_level)?;
        let image = Arc::new(image);
        self.host.report_to_simulator(&image);
        self.image.send(image.clone());
        if state.applied_metadata.is_some_and(|applied| !image.continues_from(applied)) {
            state.has_gap = true;
            return Ok(());
        }
        state.applied_metadata = image.position().map(AppliedMetadata::Position).or(state.applied_metadata);
        state.accepted_image = image.clone();
        let has_gap = std::mem::take(&mut state.has_gap);
        let update = MetadataUpdate { image, changes: changes.filter(|_| !has_gap) };
        state.listeners.retain(|listener| listener.send(update.clone()).is_ok());
        Ok(())
    }
}

impl MapSubscriber for MetadataPublisher {
    fn reset(&self, version: u64, records: &[raft::KeyChange]) -> Result<(), String> {
        let image = decode_image(version, records)?;
        let mut state = self.state.lock();
        state.recent_batches = VecDeque::new();
        state.recent_bytes = 0;
        self.publish(&mut state, image, None)
    }

    fn apply(&self, batch: &ChangeBatch) -> Result<(), String> {
        let changes: Arc<[MetadataChange]> = batch.changes.iter().map(decode_change).collect::<Result<_, _>>()?;
        let mut image = MetadataImage::clone(&self.image());
        if batch.base_version != image.version {
            return Err(format!("metadata for version {} arrived at version {}", batch.base_version, image.version));
        }
        for change in changes.iter() {
            self.event_observer.observe(&image, change);
            image.apply(change);
        }
        image.version += 1;

        let mut state = self.state.lock();
        state.recent_bytes += batch.size_bytes() + BATCH_OVERHEAD_BYTES;
        state.recent_batches.push_back(batch.clone());
        while state.recent_bytes > MAX_RECENT_BYTES
            && let Some(oldest) = state.recent_batches.pop_front()
        {
            state.recent_bytes -= oldest.size_bytes() + BATCH_OVERHEAD_BYTES;
        }
        self.publish(&mut state, image, Some(changes))
    }

    fn records(&self) -> Vec<raft::KeyChange> {
        encode_image(&self.image())
    }
}

pub(crate) fn decode_image(version: u64, records: &[raft::KeyChange]) -> Result<MetadataImage, String> {
    let mut image = MetadataImage::default();
    image.version = version;
    for record in records {
        image.apply(&decode_change(record)?);
    }
    Ok(image)
}

/// Encodes every record of `image`, in key order.
pub(crate) fn encode_image(image: &MetadataImage) -> Vec<raft::KeyChange> {
    let mut records = Vec::from_iter(image.records().map(|record| encode_change(&MetadataChange::Put(record))));
    records.sort_by(|one, other| one.key.cmp(&other.key));
    records
}

pub(crate) fn encode_change(change: &MetadataChange) -> raft::KeyChange {
    let (key, value) = change.encode();
    raft::KeyChange { key: key.into(), value: value.map(Into::into) }
}

fn decode_change(change: &raft::KeyChange) -> Result<MetadataChange, String> {
    MetadataChange::decode(&change.key, change.value.as_deref()).map_err(|problem| {
        format!("a metadata record cannot be read, perhaps because a newer version wrote it: {problem}")
    })
}
