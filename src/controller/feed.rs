//! This node's view of the committed metadata, and those who want to hear when it changes.

use std::collections::VecDeque;
use std::sync::Arc;

use floodmark_host::{Host, watch};
use floodmark_metadata::{ActedOn, Change, Image};
use floodmark_peer::Peers;
use floodmark_raft::{self as raft, Batch, Subscriber};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::protocol::News;
use crate::timeline::Timeline;

/// A node outside the quorum that falls further behind than this is sent the whole image.
const MAX_RECENT_BYTES: usize = 2 << 20;
const BATCH_OVERHEAD_BYTES: usize = 128;

pub struct Feed {
    host: Host,
    peers: Arc<Peers>,
    timeline: Arc<Timeline>,
    image: watch::Sender<Arc<Image>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    recent: VecDeque<Batch>,
    recent_bytes: usize,
    listeners: Vec<mpsc::UnboundedSender<Update>>,
    acted_on: Option<ActedOn>,
    /// The newest image that continues `acted_on`. A voter has older ones while it catches up from the start.
    accepted: Arc<Image>,
    /// Whether an image has been kept from the listeners since `accepted`.
    has_gap: bool,
}

#[derive(Clone)]
pub struct Update {
    pub image: Arc<Image>,
    /// What led here from the image before, or `None` if anything may have changed.
    pub changes: Option<Arc<[Change]>>,
}

impl Feed {
    pub(crate) fn new(host: Host, peers: Arc<Peers>, timeline: Arc<Timeline>) -> Self {
        Self { host, peers, timeline, image: watch::Sender::new(Arc::default()), state: Mutex::default() }
    }

    pub fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.image.subscribe()
    }

    /// The newest metadata that this node has acted on.
    pub fn acted_on(&self) -> Option<ActedOn> {
        self.state.lock().acted_on
    }

    /// Says what this node's earlier lives have acted on, before there is any image.
    pub fn resume_from(&self, acted_on: Option<ActedOn>) {
        self.state.lock().acted_on = acted_on;
    }

    /// The current image, and then every update in order, but none that goes back on an earlier one. The control plane
    /// never waits for the listener.
    pub fn updates(&self) -> (Arc<Image>, mpsc::UnboundedReceiver<Update>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut state = self.state.lock();
        state.listeners.push(sender);
        (state.accepted.clone(), receiver)
    }

    pub(crate) fn news_after(&self, version: u64) -> News {
        let (state, image) = (self.state.lock(), self.image());
        let behind = image.version.checked_sub(version);
        match behind.and_then(|behind| state.recent.len().checked_sub(behind as usize)) {
            Some(first) => News::Batches(state.recent.range(first..).cloned().collect()),
            None => {
                drop(state);
                self.everything()
            }
        }
    }

    pub(crate) fn everything(&self) -> News {
        let image = self.image();
        News::Everything { version: image.version, records: encode_all(&image) }
    }

    pub(crate) fn take_news(&self, news: News) -> Result<(), String> {
        match news {
            News::Batches(batches) => batches.iter().try_for_each(|batch| self.apply(batch)),
            News::Everything { version, records } => self.reset(version, &records),
        }
    }

    fn publish(&self, state: &mut State, image: Image, changes: Option<Arc<[Change]>>) -> Result<(), String> {
        self.peers.use_format(image.format_level)?;
        let image = Arc::new(image);
        self.host.witness(&image);
        self.image.send(image.clone());
        if state.acted_on.is_some_and(|acted_on| !image.continues(acted_on)) {
            state.has_gap = true;
            return Ok(());
        }
        state.acted_on = image.position().map(ActedOn::Position).or(state.acted_on);
        state.accepted = image.clone();
        let has_gap = std::mem::take(&mut state.has_gap);
        let update = Update { image, changes: changes.filter(|_| !has_gap) };
        state.listeners.retain(|listener| listener.send(update.clone()).is_ok());
        Ok(())
    }
}

impl Subscriber for Feed {
    fn reset(&self, version: u64, records: &[raft::Change]) -> Result<(), String> {
        let image = decode_all(version, records)?;
        let mut state = self.state.lock();
        (state.recent, state.recent_bytes) = (VecDeque::new(), 0);
        self.publish(&mut state, image, None)
    }

    fn apply(&self, batch: &Batch) -> Result<(), String> {
        let changes: Arc<[Change]> = batch.changes.iter().map(decode).collect::<Result<_, _>>()?;
        let mut image = Image::clone(&self.image());
        if batch.based_on != image.version {
            return Err(format!("metadata for version {} arrived at version {}", batch.based_on, image.version));
        }
        for change in changes.iter() {
            self.timeline.note_change(&image, change);
            image.apply(change);
        }
        image.version += 1;

        let mut state = self.state.lock();
        state.recent_bytes += batch.size_bytes() + BATCH_OVERHEAD_BYTES;
        state.recent.push_back(batch.clone());
        while state.recent_bytes > MAX_RECENT_BYTES
            && let Some(oldest) = state.recent.pop_front()
        {
            state.recent_bytes -= oldest.size_bytes() + BATCH_OVERHEAD_BYTES;
        }
        self.publish(&mut state, image, Some(changes))
    }

    fn records(&self) -> Vec<raft::Change> {
        encode_all(&self.image())
    }
}

pub(crate) fn decode_all(version: u64, records: &[raft::Change]) -> Result<Image, String> {
    let mut image = Image::default();
    image.version = version;
    for record in records {
        image.apply(&decode(record)?);
    }
    Ok(image)
}

pub(crate) fn encode_all(image: &Image) -> Vec<raft::Change> {
    let mut records = Vec::from_iter(image.records().map(|record| encode(&Change::Put(record))));
    records.sort_by(|one, other| one.key.cmp(&other.key));
    records
}

pub(crate) fn encode(change: &Change) -> raft::Change {
    let (key, value) = change.encode();
    raft::Change { key: key.into(), value: value.map(Into::into) }
}

fn decode(change: &raft::Change) -> Result<Change, String> {
    Change::decode(&change.key, change.value.as_deref()).map_err(|problem| {
        format!("a metadata record cannot be read, perhaps because a newer version wrote it: {problem}")
    })
}
