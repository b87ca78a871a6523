//! The interface to the store that keeps the applied map between runs, which spares startup a replay of the journal.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use bytes::Bytes;

use crate::KeyChange;

/// A cache of the applied map. After a restart it may be empty, or as it was after any earlier `apply`, since the
/// snapshot and the journal supply the rest. Every call may block.
pub trait AppliedStore: Send {
    /// Every key with its value, in order.
    fn records(&self) -> io::Result<Vec<KeyChange>>;
    fn apply(&mut self, changes: &[KeyChange]) -> io::Result<()>;
    /// Saves the store for the next run.
    fn close(self: Box<Self>) -> io::Result<()>;
}

/// Opens the store that lives in the given folder.
pub type OpenStore = Box<dyn Fn(&Path) -> io::Result<Box<dyn AppliedStore>> + Send + Sync>;

/// A store that keeps nothing between runs.
#[derive(Clone, Default)]
pub struct MemoryStore(BTreeMap<Bytes, Bytes>);

impl AppliedStore for MemoryStore {
    fn records(&self) -> io::Result<Vec<KeyChange>> {
        Ok(self.0.iter().map(|(key, value)| KeyChange { key: key.clone(), value: Some(value.clone()) }).collect())
    }

    fn apply(&mut self, changes: &[KeyChange]) -> io::Result<()> {
        for KeyChange { key, value } in changes {
            match value {
                Some(value) => {
                    self.0.insert(key.clone(), value.clone());
                }
                None => self.0.retain(|stored, _| !stored.starts_with(key)),
            }
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        Ok(())
    }
}
