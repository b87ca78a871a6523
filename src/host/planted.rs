//! The switches by which a test enables deliberate bugs in a node. This crate knows a bug only by its number;
//! `floodmark-bugs` says what each one does.

/// A set of bugs, each numbered from 0 to 63. It is empty by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlantedBugs(u64);

impl PlantedBugs {
    #[must_use]
    pub fn with(self, bug: impl Into<u8>) -> Self {
        Self(self.0 | 1 << bug.into())
    }

    pub fn has(self, bug: impl Into<u8>) -> bool {
        self.with(bug) == self
    }
}
