//! Waking a consumer's parked fetch only once it could be answered.
//!
//! A fetch with a large `fetch.min.bytes` would otherwise read all of its records again after every write. Instead,
//! each replica tells it at most how many bytes have been committed since its last read, and it sleeps until that could
//! be enough.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use floodmark_wire::{Offset, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// What a fetch session shares with the replicas that it reads.
#[derive(Default)]
pub struct FetchWaker {
    /// The partitions for which another read might give more.
    changed: Mutex<BTreeSet<PartitionId>>,
    /// An upper bound on the bytes that have become readable since [`Self::take_changed`].
    gained_bytes: AtomicU64,
    /// How many must have, before the parked fetch is woken. While the fetch reads it is the maximum, so that no
    /// replica takes it for woken and stops telling it of gains.
    wanted_bytes: AtomicU64,
    has_gained_enough: Notify,
}

impl FetchWaker {
    /// Returns the partitions that have changed. The caller must read each again.
    pub fn take_changed(&self) -> BTreeSet<PartitionId> {
        self.wanted_bytes.store(u64::MAX, SeqCst);
        self.gained_bytes.store(0, SeqCst);
        std::mem::take(&mut self.changed.lock())
    }

    /// Waits until `bytes` more may have become readable, or a partition has changed in some other way.
    pub async fn wait_for(&self, bytes: usize) {
        let wanted = bytes.max(1) as u64;
        self.wanted_bytes.store(wanted, SeqCst);
        while self.gained_bytes.load(SeqCst) < wanted {
            self.has_gained_enough.notified().await;
        }
    }

    /// Adds to the gained bytes, and returns whether that has woken the fetch.
    fn gain(&self, bytes: u64) -> bool {
        let gained = self.gained_bytes.fetch_add(bytes, SeqCst) + bytes;
        let is_enough = gained >= self.wanted_bytes.load(SeqCst);
        if is_enough {
            self.has_gained_enough.notify_one();
        }
        is_enough
    }
}

/// More than any fetch waits for.
const UNKNOWN_BYTES: u64 = u32::MAX as u64;

/// The consumers' fetches that wait for one replica.
///
/// It measures the log by a running total of the bytes appended. That total is known only for the end of the log, and
/// not for the high watermark, so a gain is overestimated by what was not yet committed. That costs at most a needless
/// read.
pub struct ParkedFetches {
    partition: PartitionId,
    fetches: Vec<ParkedFetch>,
    appended_bytes: u64,
    /// The running total at some offset that is not above the high watermark.
    committed_bytes: u64,
    /// An earlier log end offset, and the running total there. It becomes `committed_bytes` once it is committed.
    checkpoint: (Offset, u64),
}

struct ParkedFetch {
    waker: Weak<FetchWaker>,
    /// The running total up to which this fetch has read, or been told of a gain.
    known_bytes: u64,
    /// Whether the partition is among the waker's changed ones.
    is_marked: bool,
}

impl ParkedFetches {
    /// For a log that ends at `log_end`. Nothing is known of the size of its uncommitted part.
    pub fn new(partition: PartitionId, log_end: Offset) -> Self {
        let checkpoint = (log_end, UNKNOWN_BYTES);
        Self { partition, fetches: Vec::new(), appended_bytes: UNKNOWN_BYTES, committed_bytes: 0, checkpoint }
    }

    /// Parks a fetch that is about to read. `reads_to_high_watermark` is false if an open transaction holds it back,
    /// and the end of that transaction could then make any amount readable.
    pub fn park(&mut self, waker: &Arc<FetchWaker>, reads_to_high_watermark: bool) {
        self.fetches.retain(|other| other.waker.strong_count() > 0 && other.waker.as_ptr() != Arc::as_ptr(waker));
        let known_bytes = if reads_to_high_watermark { self.committed_bytes } else { 0 };
        self.fetches.push(ParkedFetch { waker: Arc::downgrade(waker), known_bytes, is_marked: false });
    }

    /// Tells the fetches of their gain. `appended_bytes` is
    /// [`Log::appended_bytes`](floodmark_storage::Log::appended_bytes).
    pub fn on_high_watermark(&mut self, high_watermark: Offset, log_end: Offset, appended_bytes: u64) {
        self.appended_bytes = UNKNOWN_BYTES + appended_bytes;
        let (checkpoint_offset, checkpoint_bytes) = self.checkpoint;
        if high_watermark >= checkpoint_offset.min(log_end) {
            self.committed_bytes = if high_watermark == log_end { self.appended_bytes } else { checkpoint_bytes };
            self.checkpoint = (log_end, self.appended_bytes);
        }
        self.fetches.retain_mut(|fetch| {
            let gain = self.appended_bytes - std::mem::replace(&mut fetch.known_bytes, self.appended_bytes);
            fetch.tell(self.partition, gain)
        });
    }

    /// Wakes every fetch, because the replica's role or its log start offset has changed.
    pub fn wake_all(&mut self) {
        for mut fetch in self.fetches.drain(..) {
            fetch.tell(self.partition, UNKNOWN_BYTES);
        }
    }
}

impl ParkedFetch {
    /// Reports a gain. Returns whether the fetch stays parked. One that is woken parks again when it reads.
    fn tell(&mut self, partition: PartitionId, gain: u64) -> bool {
        let Some(waker) = self.waker.upgrade() else { return false };
        if !std::mem::replace(&mut self.is_marked, true) {
            waker.changed.lock().insert(partition);
        }
        !waker.gain(gain)
    }
}
