//! Forced rebalances and timed-out transactions, as librdkafka sees them.

use std::sync::Mutex;

use floodmark_testing::TestCluster;
use rdkafka::consumer::{BaseConsumer, Consumer as _, ConsumerContext, Rebalance};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};
use rdkafka::{ClientConfig, ClientContext};
use serde_json::json;

use super::*;
use crate::harness::wait_until;

/// How many partitions each rebalance has assigned, or as a negative number, revoked.
#[derive(Default)]
struct Rebalances(Mutex<Vec<i32>>);

impl ClientContext for Rebalances {}

impl ConsumerContext for Rebalances {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        match rebalance {
            Rebalance::Assign(partitions) if partitions.count() == 0 => {}
            Rebalance::Assign(partitions) => self.0.lock().unwrap().push(partitions.count() as i32),
            Rebalance::Revoke(partitions) => self.0.lock().unwrap().push(-(partitions.count() as i32)),
            Rebalance::Error(error) => panic!("{error}"),
        }
    }
}

fn config(cluster: &RunningCluster) -> ClientConfig {
    ClientConfig::new().set("bootstrap.servers", cluster.bootstrap_servers()).clone()
}

#[test]
fn a_forced_rebalance_revokes_and_assigns_the_partitions_under_either_protocol() {
    let cluster = TestCluster::new().topic("t", 2).setting("group.consumer.min.heartbeat.interval.ms", "100");
    cluster.setting("group.consumer.heartbeat.interval.ms", "100").run(async |cluster| {
        for protocol in ["classic", "consumer"] {
            let mut config = config(&cluster);
            config.set("group.id", protocol).set("group.protocol", protocol);
            if protocol == "classic" {
                config.set("heartbeat.interval.ms", "100");
            }
            let consumer: BaseConsumer<_> = config.create_with_context(Rebalances::default()).unwrap();
            let wait_for_rebalances = |count| {
                wait_until("the consumer has rebalanced", || {
                    consumer.poll(Duration::from_millis(10));
                    consumer.context().0.lock().unwrap().len() >= count
                });
            };
            consumer.subscribe(&["t"]).unwrap();
            wait_for_rebalances(1);
            apply(&cluster, json!({"fault": "rebalance", "group": protocol})).await;
            wait_for_rebalances(3);
            assert_eq!(*consumer.context().0.lock().unwrap(), [2, -2, 2], "{protocol}");
        }
    });
}

#[test]
fn a_transaction_that_was_timed_out_cannot_commit_and_the_others_can() {
    TestCluster::new().topic("t", 1).run(async |cluster| {
        let [victim, bystander] = ["victim", "bystander"].map(|id| {
            let producer: BaseProducer = config(&cluster).set("transactional.id", id).create().unwrap();
            producer.init_transactions(WAIT_TIMEOUT).unwrap();
            producer.begin_transaction().unwrap();
            producer.send(BaseRecord::<(), _>::to("t").payload(id)).unwrap();
            producer.flush(WAIT_TIMEOUT).unwrap();
            producer
        });
        apply(&cluster, json!({"fault": "time-out-transaction", "id": "victim"})).await;
        assert!(victim.commit_transaction(WAIT_TIMEOUT).is_err());
        bystander.commit_transaction(WAIT_TIMEOUT).unwrap();

        let options = ClientOptions { reads_committed: true, ..ClientOptions::new(addresses(&cluster)) };
        let mut reader =
            Consumer::new(Client::new(os::current(), options), "t", None, StartAt::Earliest).await.unwrap();
        let first = eventually("a record is committed", async || reader.poll().await.unwrap().into_iter().next()).await;
        assert_eq!(first.value.unwrap(), "bystander");
    });
}
