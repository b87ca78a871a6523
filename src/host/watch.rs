//! A watch channel: a shared value whose changes can be awaited.
//!
//! tokio's `watch` spreads its waiters over several queues at random, so the order in which they wake cannot be
//! replayed. This one wakes them in the order in which they began to wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use parking_lot::RwLock;
use tokio::sync::Notify;

pub type Ref<'a, T> = parking_lot::RwLockReadGuard<'a, T>;

/// The writing side of a watch channel. Clones write to the same value.
pub struct Sender<T>(Arc<WatchState<T>>);

/// The reading side of a watch channel. It remembers which version of the value it has seen.
pub struct Receiver<T> {
    shared: Arc<WatchState<T>>,
    seen_version: u64,
}

/// The error for a channel whose senders are all gone, so that its value will not change again.
#[derive(Debug, PartialEq, Eq)]
pub struct Closed;

struct WatchState<T> {
    value: RwLock<T>,
    version: AtomicU64,
    senders: AtomicUsize,
    changed: Notify,
}

impl<T> Sender<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(WatchState {
            value: RwLock::new(value),
            version: AtomicU64::new(0),
            senders: AtomicUsize::new(1),
            changed: Notify::new(),
        }))
    }

    pub fn send(&self, value: T) {
        self.send_if_modified(|current| {
            *current = value;
            true
        });
    }

    /// Lets `modify` edit the value in place, and wakes the receivers if it returns true.
    pub fn send_if_modified(&self, modify: impl FnOnce(&mut T) -> bool) -> bool {
        let mut value = self.0.value.write();
        let modified = modify(&mut value);
        if modified {
            self.0.version.fetch_add(1, SeqCst);
            drop(value);
            self.0.changed.notify_waiters();
        }
        modified
    }

    /// Stores `value`, and wakes the receivers only if it differs from the previous one.
    pub fn send_if_different(&self, value: T) -> bool
    where
        T: PartialEq,
    {
        self.send_if_modified(|current| {
            let different = *current != value;
            *current = value;
            different
        })
    }

    pub fn borrow(&self) -> Ref<'_, T> {
        self.0.value.read()
    }

    /// Returns a receiver that treats the current value as already seen.
    pub fn subscribe(&self) -> Receiver<T> {
        Receiver { shared: self.0.clone(), seen_version: self.0.version.load(SeqCst) }
    }

    pub fn has_receivers(&self) -> bool {
        Arc::strong_count(&self.0) > self.0.senders.load(SeqCst)
    }
}

impl<T> Receiver<T> {
    pub fn borrow(&self) -> Ref<'_, T> {
        self.shared.value.read()
    }

    /// Returns the current value, and marks it as seen.
    pub fn borrow_and_update(&mut self) -> Ref<'_, T> {
        let value = self.shared.value.read();
        self.seen_version = self.shared.version.load(SeqCst);
        value
    }

    /// Waits for a value that this receiver has not seen.
    pub async fn changed(&mut self) -> Result<(), Closed> {
        loop {
            // Register for the wake-up before checking, so that a change in between is not missed. Read `closed` before
            // the version, so that the last value is seen before the close.
            let notified = self.shared.changed.notified();
            let closed = self.shared.senders.load(SeqCst) == 0;
            let version = self.shared.version.load(SeqCst);
            if version != self.seen_version {
                self.seen_version = version;
                return Ok(());
            }
            if closed {
                return Err(Closed);
            }
            notified.await;
        }
    }

    /// Like [`Self::changed`], but waits for ever once the senders are gone.
    pub async fn next_change(&mut self) {
        if self.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Waits until `find` returns `Some` for the current value. This waits for ever if the senders are gone first.
    pub async fn wait_for<R>(&mut self, mut find: impl FnMut(&T) -> Option<R>) -> R {
        loop {
            if let Some(found) = find(&self.borrow_and_update()) {
                return found;
            }
            self.next_change().await;
        }
    }

    pub async fn wait_until(&mut self, mut condition: impl FnMut(&T) -> bool) {
        self.wait_for(|value| condition(value).then_some(())).await;
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.senders.fetch_add(1, SeqCst);
        Self(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if self.0.senders.fetch_sub(1, SeqCst) == 1 {
            self.0.changed.notify_waiters();
        }
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), seen_version: self.seen_version }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_last_value_is_seen_before_the_close() {
        let sender = Sender::new(1);
        let mut receiver = sender.subscribe();
        assert_eq!(receiver.changed().now_or_never(), None);
        assert!(!sender.send_if_different(1));
        assert_eq!(receiver.changed().now_or_never(), None);
        sender.send(2);
        drop(sender);
        assert_eq!(receiver.changed().now_or_never(), Some(Ok(())));
        assert_eq!(*receiver.borrow(), 2);
        assert_eq!(receiver.changed().now_or_never(), Some(Err(Closed)));
    }
}
