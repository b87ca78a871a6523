//! Runs the share consumer of each client library as a queue's worker, before and after a broker is killed.
//!
//! A worker's argument is the bootstrap servers. It reads the topic `jobs` in the share group `workers` until it is
//! killed, and prints `job <value> <delivery count>` for each record. It releases the first delivery of a value that
//! ends in 0, and accepts every other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;

use floodmark_wire::text;
use kafka_protocol::messages::DescribeShareGroupOffsetsRequest;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;

use crate::harness::{Cluster, Process, wait_until};
use crate::kafka::java;
use crate::session::Socket;
use crate::tour::{go_program, python_script};

const PARTITIONS: usize = 3;
/// A job's key is its number modulo this.
const KEYS: u32 = 7;
const BEFORE_THE_KILL: Range<u32> = 0..70;
const AFTER_THE_KILL: Range<u32> = 70..140;

/// A job's number, with its delivery count.
type Delivery = (u32, u32);

fn deliveries(worker: &Process) -> Vec<Delivery> {
    let output = worker.stdout();
    let fields = output.lines().filter_map(|line| line.strip_prefix("job ")?.split_once(' '));
    fields.map(|(job, count)| (job.parse().unwrap(), count.parse().unwrap())).collect()
}

fn leader(partition: &serde_json::Value) -> u16 {
    partition["leader"].as_u64().unwrap() as u16
}

/// Whether `node` is the group's coordinator, and says that the group has finished every record.
fn has_no_lag(cluster: &Cluster, node: u16) -> bool {
    let group = DescribeShareGroupOffsetsRequestGroup::default().with_group_id(text("workers")).with_topics(None);
    let request = DescribeShareGroupOffsetsRequest::default().with_groups(vec![group]);
    let response = Socket::connect(cluster.port + node - 1).call(&request, 1, 1);
    let partitions = response.groups[0].topics.iter().flat_map(|topic| &topic.partitions);
    partitions.filter(|partition| partition.lag == 0).count() == PARTITIONS
}

/// Writes the jobs, and waits until the group has finished them. `nodes` are the nodes that are running.
fn finish_jobs(cluster: &Cluster, worker: &Process, jobs: Range<u32>, nodes: &[u16]) {
    let lines = String::from_iter(jobs.clone().map(|job| format!("key{}:{job}\n", job % KEYS)));
    cluster.command("produce jobs --key-separator :", &lines).output();
    wait_until("the worker has begun the jobs", || deliveries(worker).iter().any(|(job, _)| jobs.contains(job)));
    wait_until("the jobs are finished", || nodes.iter().any(|&node| has_no_lag(cluster, node)));
}

/// Runs a worker through the loss of the group's coordinator, which also leads a partition. Returns its deliveries.
fn work_through_a_kill(mut program: Command, ordering: &str) -> Vec<Delivery> {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    cluster.run(&format!(
        "configs set --group workers share.auto.offset.reset=earliest floodmark.share.ordering={ordering}"
    ));
    cluster.create_topic("jobs", &format!("--partitions {PARTITIONS}"));
    let worker = Process::start(program.arg(cluster.bootstrap()));
    let mut nodes = vec![1, 2, 3];
    finish_jobs(&cluster, &worker, BEFORE_THE_KILL, &nodes);

    let victim = leader(&cluster.partitions("__consumer_offsets")[0]);
    assert!(cluster.partitions("jobs").iter().any(|partition| leader(partition) == victim));
    cluster.kill_node(victim);
    nodes.retain(|&node| node != victim);
    finish_jobs(&cluster, &worker, AFTER_THE_KILL, &nodes);

    let deliveries = deliveries(&worker);
    let counts =
        |job| Vec::from_iter(deliveries.iter().filter(|delivery| delivery.0 == job).map(|delivery| delivery.1));
    let expected_counts = |job| if job % 10 == 0 { vec![1, 2] } else { vec![1] };
    for job in BEFORE_THE_KILL {
        assert_eq!(counts(job), expected_counts(job), "the deliveries of job {job}");
    }
    // A client may open its sessions again after the kill, and the records that it held are then delivered again.
    for job in AFTER_THE_KILL {
        assert!(counts(job).len() >= expected_counts(job).len(), "job {job} had the deliveries {:?}", counts(job));
    }
    deliveries
}

/// Without ordering, a released job would return after later jobs of its key.
fn assert_keys_in_order(deliveries: &[Delivery]) {
    let mut jobs_by_key = BTreeMap::<_, Vec<_>>::new();
    for (job, _) in deliveries {
        jobs_by_key.entry(job % KEYS).or_default().push(job);
    }
    assert!(jobs_by_key.values().all(|jobs| jobs.is_sorted()), "{jobs_by_key:?}");
}

/// Defines two tests for each `module: program;`, one of them with ordering by key.
macro_rules! workers {
    ($($client:ident: $program:expr;)*) => {
        $(mod $client {
            use super::*;

            #[test]
            #[ignore = "needs Java, Go, Python and Node"]
            fn finishes_every_job_and_repeats_none_that_was_accepted() {
                work_through_a_kill($program, "none");
            }

            #[test]
            #[ignore = "needs Java, Go, Python and Node"]
            fn gets_the_jobs_of_each_key_in_order() {
                assert_keys_in_order(&work_through_a_kill($program, "key"));
            }
        })*
    };
}

workers! {
    java_client: java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/ShareWorker.java"), "error");
    franz_go: go_program("share-worker");
    confluent_kafka: python_script("share_worker");
}
