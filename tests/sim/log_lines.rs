//! Captures what the nodes log, so that a scenario can check that they report what happened.

use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

/// A tracing layer that stores every field of every log event. Its clones share one list.
#[derive(Clone, Default)]
pub struct LogLines(Arc<Mutex<Vec<String>>>);

impl LogLines {
    /// Whether any captured line contains `text`.
    pub fn contains(&self, text: &str) -> bool {
        self.0.lock().iter().any(|line| line.contains(text))
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

impl<S: Subscriber> Layer<S> for LogLines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn Debug| self.0.lock().push(format!("{value:?}")));
    }
}
