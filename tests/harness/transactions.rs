//! Open and hanging transactions, for the tools that deal with them.

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::harness::{Cluster, PATIENCE, eventually};

/// Writes its id to partition 0.
pub fn leave_open(cluster: &Cluster, id: &str, topic: &str) -> BaseProducer {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", cluster.bootstrap())
        .set("transactional.id", id)
        .set("transaction.timeout.ms", "900000");
    let producer: BaseProducer = config.create().unwrap();
    producer.init_transactions(PATIENCE).and_then(|()| producer.begin_transaction()).unwrap();
    producer.send(BaseRecord::<(), _>::to(topic).partition(0).payload(id)).unwrap();
    producer.flush(PATIENCE).unwrap();
    producer
}

/// Every open transaction then hangs.
pub fn make_coordinators_forget(cluster: &Cluster) {
    cluster.run("topics delete __transaction_state --yes");
    eventually("no id is left", || (cluster.run("transactions list --json").trim() == "[]").then_some(()));
}
