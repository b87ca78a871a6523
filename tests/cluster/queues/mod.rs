//! Tests of the tools for share groups: `consume --share`, `groups`, the console, the metrics and health. Each step
//! uses topics and groups of its own, so that the steps can share a cluster.

mod consuming;
mod figures;
mod permissions;
mod redrive;

use floodmark_client::{Client, ClientOptions, ShareConsumer};
use floodmark_host::{Address, os};
use serde_json::Value;
use tokio::runtime::Runtime;

pub use redrive::dead_letter_settings;

use crate::harness::{Cluster, eventually, wait_until};

#[test]
fn a_queue_is_consumed_watched_administered_and_redriven() {
    // With three nodes, a group's coordinator, the partitions' leaders and the node that is asked are not all the same.
    let cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    std::thread::scope(|scope| {
        scope.spawn(|| consuming::takes_only_what_it_prints(&cluster));
        scope.spawn(|| consuming::offsets_are_reset_and_deleted(&cluster));
        scope.spawn(|| figures::every_view_shows_who_holds_what(&cluster));
        scope.spawn(|| redrive::dead_letters_wait_for_their_topic_and_are_sent_back_once(&cluster));
        scope.spawn(|| redrive::keys_keep_their_order_and_nothing_is_left_out_silently(&cluster));
        scope.spawn(|| redrive::a_failed_redrive_goes_on_where_it_stopped(&cluster));
        scope.spawn(|| redrive::a_record_that_fits_only_when_compressed_is_sent(&cluster));
    });
}

/// A member of a share group that acquires records, and never accepts them.
pub struct Worker {
    consumer: ShareConsumer,
    runtime: Runtime,
}

impl Worker {
    pub fn join(cluster: &Cluster, group: &str, topic: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let options = ClientOptions::new(vec![Address::new("127.0.0.1", cluster.port)]);
        let options = ClientOptions { client_id: "<worker>".to_owned(), ..options };
        let join = async { ShareConsumer::new(Client::new(os::current(), options), group, topic).await };
        Self { consumer: runtime.block_on(join).unwrap(), runtime }
    }

    /// Releases the records that the worker holds, and returns the offsets of the next ones.
    pub fn acquire(&mut self, limit: u64) -> Vec<i64> {
        eventually("the worker gets records", || {
            let records = self.runtime.block_on(self.consumer.poll(Some(limit))).unwrap();
            (!records.is_empty()).then(|| records.iter().map(|record| record.offset).collect())
        })
    }

    fn leave(self) {
        self.runtime.block_on(self.consumer.close());
    }
}

/// Changes a group's settings, and waits until every broker has them.
fn configure_group(cluster: &Cluster, group: &str, settings: &str) {
    cluster.run(&format!("configs set --group {group} {settings}"));
    let (name, _) = settings.split_once('=').unwrap();
    for server in cluster.bootstrap().split(',') {
        let describe = || cluster.command_at(server, &format!("configs describe --group {group}"), "").output();
        wait_until("the settings are known", || describe().contains(name));
    }
}

/// Waits until `field` has `value` in the queue of the group's first partition, and returns that partition.
fn wait_for_queue(cluster: &Cluster, group: &str, field: &str, value: i64) -> Value {
    eventually(&format!("{field} is {value} in {group}"), || {
        let partition = cluster.json(&format!("groups lag {group}"))[0].take();
        (partition["queue"][field] == value).then_some(partition)
    })
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
