//! The metrics of share groups' queues. A group's coordinator reports its figures, added up by topic. The leader of a
//! partition reports why its dead letters wait.

use std::collections::BTreeMap;

use floodmark_metrics::{Exposition, MetricFamily};

use super::groups::by_topic;
use crate::clients::shorten;
use crate::groups::lag::GroupLag;
use crate::{AuthorizedView, QueueView};

/// How many series a share group has here for each of its topics, without those of its clients.
pub(super) const SERIES_PER_TOPIC: usize = 7;

/// Takes one figure from a queue. `None` if it is not known.
type Figure = fn(&QueueView) -> Option<i64>;

pub(super) fn expose_queues(out: &mut Exposition, groups: &[&GroupLag]) {
    let gauges: [(&str, &str, Figure); 5] = [
        (
            "floodmark_share_waiting_records",
            "The offsets that a share group has yet to deliver in a topic, on the group's coordinator.",
            |queue| queue.waiting,
        ),
        (
            "floodmark_share_backing_off_records",
            "The waiting records that back off before their next delivery.",
            |queue| queue.backing_off,
        ),
        (
            "floodmark_share_behind_key_records",
            "The waiting records that the leaders have read, and hold back behind an earlier record of their key.",
            |queue| queue.behind_key,
        ),
        ("floodmark_share_in_flight_records", "The records that a share group's consumers hold.", |queue| {
            queue.in_flight
        }),
        (
            "floodmark_share_unwritten_dead_letters",
            "The dead records that are not yet in their dead-letter topic.",
            |queue| Some(queue.unwritten_dead_letters),
        ),
    ];
    for (name, help, figure) in gauges {
        add_topic_totals(out.gauge(name, help), groups, figure);
    }
    let help = "The deliveries that were not their record's first, since the share group was last reset.";
    add_topic_totals(out.counter("floodmark_share_redeliveries_total", help), groups, |queue| {
        Some(queue.redelivered as i64)
    });
    let help = "The records that were rejected or have run out of attempts, since the share group was last reset.";
    add_topic_totals(out.counter("floodmark_share_dead_records_total", help), groups, |queue| Some(queue.dead as i64));

    let help = "The records in flight in a share group, by the client that holds them.";
    let mut family = out.gauge("floodmark_share_held_records", help);
    for group in groups {
        for ((client_id, host), records) in count_by_client(group) {
            family.add(&[("group", &group.listing.id), ("client_id", &client_id), ("host", &host)], records);
        }
    }
}

/// Member ids are no labels, because each start of a consumer has a new one.
pub(super) fn count_by_client(group: &GroupLag) -> BTreeMap<(&str, &str), i64> {
    let mut counts = BTreeMap::new();
    for holder in group.positions.iter().filter_map(|position| position.queue.as_ref()).flat_map(|queue| &queue.holders)
    {
        *counts.entry((shorten(&holder.member.client_id), &*holder.member.host)).or_default() += holder.records;
    }
    counts
}

/// A total leaves out the partitions whose figure is not known, and has no series if that is all of them.
fn add_topic_totals(mut family: MetricFamily<'_>, groups: &[&GroupLag], figure: Figure) {
    for group in groups {
        for positions in by_topic(group) {
            let known = positions.iter().filter_map(|position| figure(position.queue.as_ref()?));
            if let Some(total) = known.reduce(i64::saturating_add) {
                family.add(&[("group", &group.listing.id), ("topic", &positions[0].topic)], total);
            }
        }
    }
}

impl AuthorizedView {
    pub(super) fn expose_dead_letter_problems(&self, out: &mut Exposition) {
        let mut earliest = BTreeMap::new();
        for problem in self.inspector.dead_letter_problems() {
            if self.may_see_queue_of(&problem) {
                let since_ms =
                    earliest.entry((problem.group, problem.topic, problem.obstacle.name())).or_insert(i64::MAX);
                *since_ms = problem.since_ms.min(*since_ms);
            }
        }
        let help = "How long this broker has failed to write a group's dead letters from a topic, and why.";
        let mut family = out.gauge("floodmark_share_dead_letters_blocked_seconds", help);
        for ((group, topic, reason), since_ms) in earliest {
            let seconds = (self.now_ms() - since_ms).max(0) as f64 / 1000.0;
            family.add(&[("group", &group), ("topic", &topic), ("reason", &reason)], seconds);
        }
    }
}
