//! Creates open and hanging transactions, to test the tools that find and abort them.

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::harness::{Cluster, WAIT_TIMEOUT, wait_until};

/// Begins a transaction with the transactional id `id`, writes that id as a record to partition 0 of `topic`, and
/// leaves the transaction open.
pub fn begin_open_transaction(cluster: &Cluster, id: &str, topic: &str) -> BaseProducer {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", cluster.bootstrap())
        .set("transactional.id", id)
        .set("transaction.timeout.ms", "900000");
    let producer: BaseProducer = config.create().unwrap();
    producer.init_transactions(WAIT_TIMEOUT).unwrap();
    producer.begin_transaction().unwrap();
    producer.send(BaseRecord::<(), _>::to(topic).partition(0).payload(id)).unwrap();
    producer.flush(WAIT_TIMEOUT).unwrap();
    producer
}

/// Deletes `__transaction_state`. Every open transaction then hangs, because no coordinator knows of it.
pub fn delete_transaction_state(cluster: &Cluster) {
    cluster.run("topics delete __transaction_state --yes");
    wait_until("no transactional id is left", || cluster.run("transactions list --json").trim() == "[]");
}
