//! A signal by which any part of a node can stop the whole node after an unrecoverable error.

use std::fmt::Display;

use crate::watch;

/// Holds the reason why the node must stop, once there is one. Clones share the same state.
#[derive(Clone)]
pub struct FatalSignal(watch::Sender<Option<String>>);

impl Default for FatalSignal {
    fn default() -> Self {
        Self(watch::Sender::new(None))
    }
}

impl FatalSignal {
    /// Tells the node to stop. Only the first reason is kept.
    pub fn raise(&self, reason: impl Display) {
        self.0.send_if_modified(|stored| {
            let is_first = stored.is_none();
            if is_first {
                *stored = Some(reason.to_string());
            }
            is_first
        });
    }

    pub fn reason(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    /// Waits until the signal is raised, and returns the reason.
    pub async fn raised(&self) -> String {
        self.0.subscribe().wait_for(Option::clone).await
    }
}
