//! Deciding whether a log that the metadata does not assign to this broker may be deleted, or must be quarantined.

use floodmark_metadata::{MetadataImage, UnassignedLog};
use floodmark_storage::{Log, StrayReason};
use floodmark_wire::NodeId;

/// Why `log` must be quarantined. `None` if it is assigned to `broker`, holds nothing, or is proved by `image` to have
/// been deleted.
///
/// `predates_restore` is whether the metadata may have been restored since it last assigned the log to this broker.
pub fn reason_to_quarantine(
    image: &MetadataImage,
    log: &Log,
    broker: NodeId,
    predates_restore: bool,
) -> Option<StrayReason> {
    let id = log.name().id;
    let topic = image.topic(id.topic);
    if !log.has_directory() {
        return None;
    }
    if topic.is_some_and(|topic| topic.name != log.name().topic) {
        return Some(StrayReason::SecondCopy);
    }
    let is_assigned = image.partition(id).is_some_and(|partition| partition.replicas.contains(&broker));
    if is_assigned || image.has_deleted(UnassignedLog { id, broker, last_epoch: log.end().epoch, predates_restore }) {
        return None;
    }
    Some(match topic {
        Some(_) => StrayReason::NotAssigned { restored_at: image.restored_at_version },
        None => StrayReason::UnknownTopic,
    })
}
