//! The metrics of the groups that this broker coordinates: their lag, their members and their rebalances.

use floodmark_metrics::Exposition;

use super::queues;
use crate::GroupPosition;
use crate::groups::lag::GroupLag;

/// The most bytes of series for single partitions and topics in one scrape. Each line repeats a group's id, which a
/// client chooses and can make very long. A group that does not fit is left out of those.
const MAX_LAG_BYTES: usize = 32 << 20;
/// The estimated size of one line, without the group's id and the topic's name.
const LINE_BYTES: usize = 64;

pub(super) fn expose_groups(out: &mut Exposition, groups: &[GroupLag]) {
    let mut bytes_left = MAX_LAG_BYTES;
    let fits = |group: &GroupLag| bytes_left.checked_sub(estimate_bytes(group)).map(|left| bytes_left = left).is_some();
    let fitting = Vec::from_iter(groups.iter().map(fits));
    let shown = || groups.iter().zip(&fitting).filter_map(|(group, fits)| fits.then_some(group));

    let help = "The offsets that a group has yet to read in a partition, on the group's coordinator.";
    let mut family = out.gauge("floodmark_group_lag", help);
    family.reserve(MAX_LAG_BYTES - bytes_left);
    for GroupLag { listing, positions, .. } in shown() {
        for (position, lag) in positions.iter().filter_map(|position| Some((position, position.lag()?))) {
            let GroupPosition { topic, partition, .. } = position;
            family.add(&[("group", &listing.id), ("topic", topic), ("partition", &partition.index)], lag);
        }
    }
    let help = "The age of the oldest record that a group has yet to read in a topic, by the record's timestamp.";
    let mut family = out.gauge("floodmark_group_lag_seconds", help);
    for group in shown() {
        for positions in by_topic(group) {
            let longest = positions.iter().filter_map(|position| position.lag_ms).max();
            // A zero would say that the group has caught up.
            let is_known = longest > Some(0) || positions.iter().all(|position| position.lag_ms.is_some());
            if let Some(ms) = longest.filter(|_| is_known) {
                family.add(&[("group", &group.listing.id), ("topic", &positions[0].topic)], ms as f64 / 1000.0);
            }
        }
    }

    queues::expose_queues(out, &Vec::from_iter(shown().filter(|group| group.is_share_group())));

    let mut count_partitions = |name, help, is_counted: fn(&GroupPosition, bool) -> bool| {
        let mut family = out.gauge(name, help);
        for (group, &fits) in groups.iter().zip(&fitting) {
            let count = group.positions.iter().filter(|position| is_counted(position, fits)).count();
            family.add(&[("group", &group.listing.id)], count);
        }
    };
    count_partitions(
        "floodmark_group_unknown_lag_partitions",
        "The partitions whose lag is missing: no leader has responded, the group does not fit in the scrape, or a share \
         group has not started there.",
        |position, fits| !fits || position.lag().is_none(),
    );
    count_partitions(
        "floodmark_group_unknown_lag_seconds_partitions",
        "The partitions that floodmark_group_lag_seconds leaves out, because the age of a record was not found in time.",
        |position, fits| !fits || position.lag_ms.is_none(),
    );
    count_partitions(
        "floodmark_group_out_of_range_partitions",
        "The partitions in which a group's committed offset is before the start of the log, or past its end.",
        |position, _| position.is_out_of_range(),
    );

    let mut family = out.gauge("floodmark_group_members", "The members of a group.");
    for group in groups {
        family.add(&[("group", &group.listing.id)], group.members.len());
    }
    let mut family = out.counter("floodmark_group_rebalances_total", "The rebalances of a group, by their reason.");
    for group in groups {
        for (reason, count) in &group.rebalances.counts {
            family.add(&[("group", &group.listing.id), ("reason", &reason.name())], count);
        }
    }
}

/// The size of the group's series for single partitions, topics and clients.
fn estimate_bytes(group: &GroupLag) -> usize {
    let line_bytes = |label: &str| LINE_BYTES + group.listing.id.len() + label.len();
    let lines_per_topic = if group.is_share_group() { 1 + queues::SERIES_PER_TOPIC } else { 1 };
    let of_partitions: usize = group.positions.iter().map(|position| line_bytes(&position.topic)).sum();
    let of_topics: usize = by_topic(group).map(|positions| lines_per_topic * line_bytes(&positions[0].topic)).sum();
    let of_clients: usize = queues::count_by_client(group).keys().map(|(client_id, _)| line_bytes(client_id)).sum();
    of_partitions + of_topics + of_clients
}

pub(super) fn by_topic(group: &GroupLag) -> impl Iterator<Item = &[GroupPosition]> {
    group.positions.chunk_by(|one, next| one.partition.topic == next.partition.topic)
}

#[cfg(test)]
mod tests {
    use floodmark_coordinator::{GroupKind, GroupListing};
    use floodmark_wire::{Offset, PartitionId, TopicId};

    use super::*;
    use crate::LogBounds;

    #[test]
    fn a_group_with_a_huge_id_is_counted_and_does_not_crowd_out_the_others() {
        let group_lag = |id: String| GroupLag {
            listing: GroupListing { id, kind: GroupKind::Classic, protocol_type: String::new(), state: "Empty" },
            members: Vec::new(),
            are_members_hidden: false,
            topics_problem: None,
            rebalances: Default::default(),
            positions: Vec::from_iter((0..2000).map(|index| GroupPosition {
                topic: "t".into(),
                partition: PartitionId::new(TopicId(1), index),
                committed: Some(Offset(1)),
                log: Some(LogBounds { start: Offset(0), high_watermark: Offset(3) }),
                lag_ms: None,
                owner: None,
                queue: None,
            })),
        };
        let mut out = Exposition::default();
        expose_groups(&mut out, &[group_lag("a".repeat(32_000)), group_lag("b".to_owned())]);
        let text = out.finish();
        assert!(text.len() < 1 << 20 && text.contains("aaa\"} 2000\n") && text.contains("partition=\"1999\"} 2\n"));
    }
}
