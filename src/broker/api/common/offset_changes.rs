//! Describes changes to a group's offsets for the timeline.

use floodmark_coordinator::OffsetChange;
use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};

/// One change for each topic. `offsets` must be sorted by topic.
pub fn describe_offset_changes(action: AdminAction, group: &str, offsets: &[OffsetChange]) -> Vec<AdminChange> {
    let describe = |offsets: &[OffsetChange]| {
        let values =
            offsets.iter().map(|offset| ValueChange::of_partition(offset.partition.index, offset.old, offset.new));
        let topic = Some(offsets[0].partition.topic.as_str().into());
        AdminChange { topic, ..AdminChange::of_group(action, group) }.with_values(values)
    };
    offsets.chunk_by(|one, next| one.partition.topic == next.partition.topic).map(describe).collect()
}
