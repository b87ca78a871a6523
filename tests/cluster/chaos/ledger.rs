//! Counting the acknowledged records that were truncated.

use floodmark_client::NewTopic;
use floodmark_testing::{ClusterOptions, Fault, Launcher, Supervisor};

use super::*;

#[tokio::test]
async fn acknowledged_records_count_as_truncated_even_if_others_have_taken_their_offsets() {
    let program = env!("CARGO_BIN_EXE_floodmark").into();
    let options = ClusterOptions {
        node_count: 3,
        first_port: 0,
        data_dir: None,
        settings: Default::default(),
        launcher: Launcher::ChildProcesses { program, has_own_process_group: false },
        tracks_writes: true,
    };
    let supervisor = Supervisor::new(options).await.unwrap();
    supervisor.start(&[]).await.unwrap();
    let new_client = |client_id: &str| {
        let addresses = supervisor.cluster.nodes().iter().map(|node| node.address.clone()).collect();
        Client::new(os::current(), ClientOptions { client_id: client_id.to_owned(), ..ClientOptions::new(addresses) })
    };
    let write = async |client_id, acks, count| {
        let options = ProducerOptions { acks, ..ProducerOptions::default() };
        let mut producer = Producer::new(new_client(client_id), "t", options).await.unwrap();
        for _ in 0..count {
            producer.push(ProducerRecord::default());
            producer.flush().await.unwrap();
        }
    };
    let topic = NewTopic { name: "t".to_owned(), assignment: vec![vec![NodeId(1), NodeId(2)]], ..NewTopic::default() };
    new_client("admin").create_topic(&topic).await.unwrap();

    write("careless", Acks::Leader, 1).await;
    write("careful", Acks::All, 2).await;
    supervisor.apply(Fault::Stop { node: 2.into() }).await.unwrap();
    write("careless", Acks::Leader, 3).await;
    supervisor.apply(Fault::Kill { node: 1.into() }).await.unwrap();
    supervisor.apply(Fault::Start { node: 2 }).await.unwrap();
    write("careless", Acks::Leader, 5).await;

    let risks = supervisor.assess_producers().await.unwrap();
    let counts = risks.iter().map(|risk| (&*risk.client_id, risk.acknowledged_records, risk.truncated_records));
    assert_eq!(Vec::from_iter(counts), [("careful", 2, 0), ("careless", 9, 3)]);
    supervisor.stop().await.unwrap();
}
