//! The `shares` workload: two share groups consume the same topic as a queue. One group is plain, and the other has
//! ordering by key and back-off. Both read only committed records, and have a dead-letter topic.

mod checks;
mod drain;
mod group_history;
mod locks;
mod ordering;
mod worker;

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::{Workload, WorkloadTopic};
use crate::clients::transactor::{run_transactions, wait_for_open_transactions};
use crate::clients::{admin, producer, share_member};
use crate::run::{Run, wait_until};
use crate::setup::{Setup, System};

pub const WORKLOAD: Workload =
    Workload { name: "shares", topics: &[TOPIC], start, settle, finish: drain::finish, check: checks::check };
pub(super) const TOPIC: WorkloadTopic = WorkloadTopic { name: "shares", partitions: 2, settings: &[] };
/// This is not among the workload's topics, since the common checks expect a client to have sent every record.
const DEAD_LETTER_TOPIC: WorkloadTopic =
    WorkloadTopic { name: "dlq.shares", partitions: 2, settings: &[("errors.deadletterqueue.group.enable", "true")] };

const PLAIN: ShareGroup = ShareGroup { name: "plain", is_ordered: false };
const ORDERED: ShareGroup = ShareGroup { name: "ordered", is_ordered: true };

const COMMON_SETTINGS: [(&str, &str); 6] = [
    ("share.auto.offset.reset", "earliest"),
    ("share.isolation.level", "read_committed"),
    ("share.record.lock.duration.ms", "1000"),
    ("share.delivery.count.limit", "3"),
    ("errors.deadletterqueue.topic.name", DEAD_LETTER_TOPIC.name),
    ("errors.deadletterqueue.copy.record.enable", "true"),
];
const ORDERED_SETTINGS: [(&str, &str); 3] = [
    ("floodmark.share.ordering", "key"),
    ("floodmark.share.backoff.ms", "50"),
    ("floodmark.share.backoff.max.ms", "500"),
];

/// A group has this many workers on each partition, so that they compete for its records.
const WORKERS_PER_PARTITION: usize = 2;
/// Few enough that a key often has several records waiting.
const KEYS: u8 = 32;
/// How long a transaction stays open after its writes.
const TRANSACTION_TIME: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
struct ShareGroup {
    name: &'static str,
    is_ordered: bool,
}

/// The groups of a run. Kafka has neither ordering by key nor back-off.
fn groups(setup: &Setup) -> &'static [ShareGroup] {
    if setup.system == System::Kafka { &[PLAIN] } else { &[PLAIN, ORDERED] }
}

fn start(run: &Arc<Run>) {
    run.spawn_client("share-admin", set_up);
    // The groups should be acknowledging when the first fault begins. If they never do, the checker reports that.
    for group in groups(&run.setup) {
        wait_until(run.setup.recovery_timeout(), || run.observed.lock().has_acknowledged_since(group.name, 0));
    }
}

/// Configures the groups, and then starts the clients.
fn set_up(run: &Arc<Run>) -> Result<()> {
    admin::create_topic(run, &DEAD_LETTER_TOPIC)?;
    for group in groups(&run.setup) {
        let mut settings = COMMON_SETTINGS.to_vec();
        if group.is_ordered {
            settings.extend(ORDERED_SETTINGS);
        }
        admin::configure_group(run, group.name, &settings)?;
        start_consumers(run, group.name);
    }
    run.spawn_client("share-writer", |run| producer::write_with_keys(run, "share-writer", &TOPIC, pick_key));
    run.spawn_client("share-transactor", |run| {
        run_transactions(run, "share-transactor", &TOPIC, pick_key, |_| sleep(TRANSACTION_TIME))
    });
    Ok(())
}

fn start_consumers(run: &Arc<Run>, group: &'static str) {
    run.spawn_client(&format!("{group}-subscriber"), move |run| {
        share_member::stay_subscribed(run, group, &TOPIC);
        Ok(())
    });
    for index in 0..TOPIC.partitions {
        for number in 1..=WORKERS_PER_PARTITION {
            let name = format!("{group}-{index}-{number}");
            run.spawn_client(&name.clone(), move |run| {
                worker::work(run, &name, group, index);
                Ok(())
            });
        }
    }
}

/// One record in ten has no key, and so is not ordered.
fn pick_key() -> Option<u8> {
    (fastrand::u8(0..10) > 0).then(|| fastrand::u8(0..KEYS))
}

/// A transaction that stays open hides the records after it, which the checker then reports as `unseen`.
fn settle(run: &Run) {
    for index in 0..TOPIC.partitions {
        wait_for_open_transactions(run, &TOPIC, index);
    }
}
