//! Telling whether one version of the metadata descends from another.
//!
//! Version numbers alone cannot tell: a quorum that starts empty, or from an older copy, issues the same numbers again.
//! So each controller commits a random epoch id with its first batch, and a version is identified by its number
//! together with that id.

use floodmark_wire::{BrokerEpoch, NodeId};
use serde::{Deserialize, Serialize};

use crate::MetadataImage;

/// How many controller epochs are kept. A broker that has been away for more changes of controller than this is checked
/// against the first epoch's id alone.
const MAX_EPOCHS: usize = 256;

/// The controllers that have decided the metadata. This type is stored, so its layout must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControllerHistory {
    /// The id of the cluster's first epoch, which is kept even after that epoch has left `epochs`.
    first_epoch_id: u64,
    /// When the metadata was last restored from a backup, in Unix milliseconds, or 0.
    restored_ms: i64,
    /// The most recent epochs, oldest first. Metadata of data format 1 has none until its next change.
    epochs: Vec<ControllerEpoch>,
}

/// The versions that one controller has decided in one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct ControllerEpoch {
    id: u64,
    first_version: u64,
}

/// One version of the metadata in one history. This type is stored, so its layout must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MetadataPosition {
    pub restored_ms: i64,
    pub version: u64,
    first_epoch_id: u64,
    epoch_id: u64,
}

/// What a node knows of the newest metadata that it has acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AppliedMetadata {
    Position(MetadataPosition),
    /// The broker has no stored position, and knows only that it was registered with this epoch or a later one.
    Registration(NodeId, BrokerEpoch),
}

impl ControllerHistory {
    pub fn restored_ms(&self) -> i64 {
        self.restored_ms
    }

    pub fn newest_epoch_id(&self) -> Option<u64> {
        self.epochs.last().map(|epoch| epoch.id)
    }

    /// The history after the controller with the random `id` has decided `first_version`.
    #[must_use]
    pub fn with_epoch(&self, id: u64, first_version: u64) -> Self {
        let first_epoch_id = if self.epochs.is_empty() { id } else { self.first_epoch_id };
        let evicted_count = (self.epochs.len() + 1).saturating_sub(MAX_EPOCHS);
        let mut epochs = self.epochs[evicted_count..].to_vec();
        epochs.push(ControllerEpoch { id, first_version });
        Self { first_epoch_id, restored_ms: self.restored_ms, epochs }
    }

    /// The history of metadata that is restored at `now_ms` from a backup, which lacks the versions from
    /// `first_version` on.
    #[must_use]
    pub(crate) fn restored(&self, id: u64, first_version: u64, now_ms: i64) -> Self {
        let restored_ms = now_ms.max(self.restored_ms.saturating_add(1));
        Self { restored_ms, ..self.with_epoch(id, first_version) }
    }

    /// Whether `position` is part of this history, which has reached `newest_version`.
    fn contains(&self, position: MetadataPosition, newest_version: u64) -> bool {
        let Some(oldest) = self.epochs.first().filter(|_| position.first_epoch_id == self.first_epoch_id) else {
            return false;
        };
        match self.epochs.iter().position(|epoch| epoch.id == position.epoch_id) {
            Some(index) => match self.epochs.get(index + 1) {
                Some(next) => position.version < next.first_version,
                None => position.version <= newest_version,
            },
            // An unknown epoch is accepted only if it could be one that has been evicted.
            None => oldest.id != self.first_epoch_id && position.version < oldest.first_version,
        }
    }
}

impl MetadataPosition {
    /// Whether both positions descend from the same bootstrap of a quorum.
    pub fn has_same_first_epoch(self, other: Self) -> bool {
        self.first_epoch_id == other.first_epoch_id
    }
}

impl MetadataImage {
    /// This image's place in its history. `None` until a controller has added an epoch to that history.
    pub fn position(&self) -> Option<MetadataPosition> {
        Some(MetadataPosition {
            restored_ms: self.controller_history.restored_ms,
            version: self.version,
            first_epoch_id: self.controller_history.first_epoch_id,
            epoch_id: self.controller_history.newest_epoch_id()?,
        })
    }

    /// Whether an operator has restored this metadata since `position`.
    pub fn is_restored_since(&self, position: MetadataPosition) -> bool {
        self.controller_history.restored_ms > position.restored_ms
    }

    /// Whether this metadata has every change up to `position`.
    pub fn descends_from(&self, position: MetadataPosition) -> bool {
        self.controller_history.contains(position, self.version)
    }

    /// Whether a node that has acted on `applied` may act on this image: the image descends from that metadata, or was
    /// restored since.
    pub fn continues_from(&self, applied: AppliedMetadata) -> bool {
        match applied {
            AppliedMetadata::Position(position) => self.is_restored_since(position) || self.descends_from(position),
            // A broker's epoch is the version at which it registered.
            AppliedMetadata::Registration(id, epoch) => {
                let is_restored_since = u64::try_from(epoch.0).is_ok_and(|version| self.restored_at_version > version);
                is_restored_since || self.broker(id).is_some_and(|broker| broker.epoch >= epoch)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The image after the controller `id` has decided `count` more versions.
    fn after_versions(image: &MetadataImage, id: u64, count: u64) -> MetadataImage {
        let mut next = image.clone();
        next.controller_history = image.controller_history.with_epoch(id, image.version + 1).into();
        next.version += count;
        next
    }

    fn continues(later: &MetadataImage, earlier: &MetadataImage) -> bool {
        later.continues_from(AppliedMetadata::Position(earlier.position().unwrap()))
    }

    #[test]
    fn a_branch_from_an_older_copy_does_not_continue_what_was_decided_since_the_copy() {
        let copy = after_versions(&MetadataImage::default(), 1, 5);
        let original = after_versions(&MetadataImage::default(), 1, 6);
        let branch = after_versions(&copy, 2, 100);
        assert!(continues(&original, &copy) && continues(&branch, &copy));
        assert!(!continues(&copy, &original) && !continues(&branch, &original));
        assert!(!continues(&branch, &after_versions(&copy, 3, 1)));
    }

    #[test]
    fn a_position_from_before_the_kept_history_is_judged_by_its_first_epoch() {
        let first = after_versions(&MetadataImage::default(), 1, 5);
        let newest = (2..1000).fold(first.clone(), |image, id| after_versions(&image, id, 1));
        assert_eq!(newest.controller_history.epochs.len(), MAX_EPOCHS);
        assert!(continues(&newest, &first));
        assert!(!continues(&newest, &after_versions(&MetadataImage::default(), 5000, 5)));
    }

    #[test]
    fn a_restore_continues_everything_before_it_and_nothing_continues_it_but_its_own_history() {
        let backup = after_versions(&MetadataImage::default(), 1, 5);
        let survivor = after_versions(&backup, 2, 100);
        let restored = backup.restored(1_800_000_000_000, 3);
        assert!(continues(&restored, &survivor) && !continues(&survivor, &restored));
        let restored_again = backup.restored(1_800_000_000_001, 4);
        assert!(continues(&restored_again, &restored) && !continues(&restored, &restored_again));
    }

    #[test]
    fn the_stored_bytes_never_change() {
        let image = after_versions(&MetadataImage::default(), 7, 5);
        assert_eq!(floodmark_wire::native::encode(&image.controller_history), [7, 0, 1, 7, 1]);
        assert_eq!(floodmark_wire::native::encode(&image.position().unwrap()), [0, 5, 7, 7]);
    }
}
