//! How any part of a node says that the node cannot go on.

use std::fmt::Display;

use crate::watch;

/// Clones share one state. The first reason is the one that is kept.
#[derive(Clone)]
pub struct FatalSignal(watch::Sender<Option<String>>);

impl Default for FatalSignal {
    fn default() -> Self {
        Self(watch::Sender::new(None))
    }
}

impl FatalSignal {
    pub fn raise(&self, reason: impl Display) {
        self.0.send_if_modified(|first| first.is_none() && first.replace(reason.to_string()).is_none());
    }

    pub fn reason(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    pub async fn raised(&self) -> String {
        self.0.subscribe().wait_for(Option::clone).await
    }
}
