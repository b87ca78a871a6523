//! Networks in which some links are cut and others work, each direction by itself.
//!
//! Wherever a majority of the voters can talk both ways and holds `min.insync.replicas` of a partition's ISR, writes
//! must resume soon, and leadership must settle. On every network, no acknowledged record may be lost.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use floodmark_client::{Client, Consumer, NewTopic, Producer, ProducerOptions, ProducerRecord, StartAt};
use floodmark_sim::{Cluster, eventually, try_simulate};
use floodmark_wire::{NodeId, PartitionId};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::helpers::*;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_OUTAGE: Duration = Duration::from_millis(2500);
/// Longer than every timeout of failure detection, and than the wait for a preferred leader's return.
const LONG_CUT: Duration = Duration::from_secs(45);
/// Longer than the nine seconds for which another voter's report can delay a broker's fencing.
const SHORT_CUT: Duration = Duration::from_secs(12);

/// One run: a cluster in which every node is a voter, and the links that are cut.
#[derive(Debug)]
struct Case {
    node_count: i32,
    controller: i32,
    /// Each pair is the node that sends, and the node that hears nothing of it.
    cuts: BTreeSet<(i32, i32)>,
    duration: Duration,
}

impl Case {
    /// Each bit of `pattern` says whether one direction of one link is cut.
    fn new(node_count: i32, controller: i32, pattern: u64, duration: Duration) -> Self {
        let links = (1..=node_count).flat_map(|from| (1..=node_count).map(move |to| (from, to)));
        let links = links.filter(|(from, to)| from != to).enumerate();
        let cuts = links.filter(|(bit, _)| pattern >> bit & 1 == 1).map(|(_, link)| link).collect();
        Self { node_count, controller, cuts, duration }
    }

    /// Whether some majority of the nodes can all talk to each other, and holds two of `replicas`.
    fn must_take_writes(&self, replicas: &[i32]) -> bool {
        (0..1_u32 << self.node_count).any(|members| {
            let is_member = |id: i32| members >> (id - 1) & 1 == 1;
            2 * members.count_ones() > self.node_count as u32
                && !self.cuts.iter().any(|&(from, to)| is_member(from) && is_member(to))
                && replicas.iter().filter(|&&id| is_member(id)).count() >= 2
        })
    }
}

/// A topic of one partition, and what its producer has been told.
struct Workload {
    topic: String,
    replicas: Vec<i32>,
    /// When each record was acknowledged. A record's value is its index here.
    acknowledged_at: RefCell<Vec<Instant>>,
}

impl Workload {
    async fn create(cluster: &Cluster, leader: i32) -> Self {
        let node_count = cluster.ids().len() as i32;
        let replicas = Vec::from_iter((0..3).map(|step| (leader - 1 + step) % node_count + 1));
        let topic = format!("led-by-{leader}");
        let assignment = vec![replicas.iter().copied().map(NodeId).collect()];
        cluster
            .client()
            .create_topic(&NewTopic { name: topic.clone(), assignment, ..NewTopic::default() })
            .await
            .unwrap();
        Self { topic, replicas, acknowledged_at: RefCell::default() }
    }

    async fn write_until(&self, client: Client, is_done: &Cell<bool>) {
        let mut producer = Producer::new(client, &self.topic, ProducerOptions::default()).await.unwrap();
        while !is_done.get() {
            let value = self.acknowledged_at.borrow().len().to_string();
            producer.push(ProducerRecord { value: Some(value.as_bytes()), ..ProducerRecord::default() });
            producer.flush().await.unwrap();
            self.acknowledged_at.borrow_mut().push(Instant::now());
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// The longest time without an acknowledgement between `start` and `end`.
    fn longest_outage(&self, start: Instant, end: Instant) -> Duration {
        let mut times = vec![start];
        times.extend(self.acknowledged_at.borrow().iter().filter(|at| (start..end).contains(at)));
        times.push(end);
        times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
    }

    fn leader_epoch(&self, cluster: &Cluster) -> i32 {
        let image = cluster.image();
        image.partition(PartitionId::new(image.topic_named(&self.topic).unwrap().id, 0)).unwrap().leader_epoch.0
    }

    async fn assert_nothing_is_lost(&self, cluster: &Cluster) {
        let expected = Vec::from_iter((0..self.acknowledged_at.borrow().len()).map(|index| index.to_string()));
        let end = cluster.client().resolve_offsets(&self.topic, &[0], StartAt::Latest).await.unwrap()[&0];
        let mut consumer = Consumer::new(cluster.client(), &self.topic, Some(&[0]), StartAt::Earliest).await.unwrap();
        let mut values = Vec::new();
        while consumer.positions()[&0] < end {
            let records = consumer.poll().await.unwrap();
            values.extend(records.into_iter().map(|record| String::from_utf8(record.value.unwrap().into()).unwrap()));
        }
        assert_eq!(values, expected, "the records of {}", self.topic);
    }
}

/// Makes `wanted` the controller of a new cluster, whose first controller is node 1.
async fn move_controller_to(cluster: &mut Cluster, wanted: i32) {
    let current = async |cluster: &Cluster| {
        eventually("there is a controller", async || cluster.client().describe_quorum().await.ok()).await.leader.0
    };
    while current(cluster).await != wanted {
        let controller = current(cluster).await;
        // A controller that dies is usually followed by the voter with the lowest id. One that stops hands over to the
        // running voter with the highest id.
        let mut stopped = vec![controller];
        if wanted <= 2 {
            cluster.kill(controller).await;
        } else {
            let higher = cluster.ids().into_iter().find(|&id| id > wanted && id != controller);
            stopped.splice(0..0, higher);
            for &id in &stopped {
                cluster.stop(id).await;
            }
        }
        sleep(SETTLE_TIME / 4).await;
        cluster.start_each(stopped);
        cluster.wait_until_all_active().await;
    }
}

/// Cuts the links while every node leads a busy partition. Returns the longest outage among the partitions that must
/// take writes.
async fn run_case(cluster: &mut Cluster, case: &Case) -> Duration {
    move_controller_to(cluster, case.controller).await;
    let cluster = &*cluster;
    let mut workloads = Vec::new();
    for leader in cluster.ids() {
        workloads.push(Workload::create(cluster, leader).await);
    }
    let leader_epochs = || Vec::from_iter(workloads.iter().map(|workload| workload.leader_epoch(cluster)));
    let is_done = Cell::new(false);
    let writers =
        workloads.iter().map(|workload| workload.write_until(cluster.client_with_timeout(CLIENT_TIMEOUT), &is_done));
    let cut_and_heal = async {
        sleep(Duration::from_secs(1) + cluster.world.random_millis(0..100)).await;
        tracing::info!("cutting {:?}", case.cuts);
        let start = Instant::now();
        for &(from, to) in &case.cuts {
            cluster.drop_packets(from, to);
        }
        sleep(MAX_OUTAGE).await;
        let settled_epochs = leader_epochs();
        sleep(case.duration - MAX_OUTAGE).await;
        let mut longest = Duration::ZERO;
        for (workload, settled_epoch) in workloads.iter().zip(settled_epochs) {
            if case.must_take_writes(&workload.replicas) {
                let outage = workload.longest_outage(start, Instant::now());
                assert!(outage <= MAX_OUTAGE, "{} took no write for {outage:?}", workload.topic);
                assert_eq!(workload.leader_epoch(cluster), settled_epoch, "{} changed leaders again", workload.topic);
                longest = longest.max(outage);
            }
        }
        cluster.heal();
        is_done.set(true);
        longest
    };
    let (_, longest) = tokio::join!(biased; join_all(writers), cut_and_heal);
    cluster.wait_until_all_active().await;
    for workload in &workloads {
        workload.assert_nothing_is_lost(cluster).await;
    }
    longest
}

/// Runs each case with its seed, and fails with a list of all those that have failed.
fn run_cases(cases: impl Iterator<Item = (u64, Case)>) {
    let mut outages = Vec::new();
    let mut failures = Vec::new();
    for (seed, case) in cases {
        let run = async |world| run_case(&mut Cluster::started_as_voters(&world, case.node_count).await, &case).await;
        match try_simulate(seed, Default::default(), run) {
            Ok((outage, _)) => outages.push(outage),
            Err(failure) => failures.push(format!("seed {seed}, {case:?}: {failure}")),
        }
    }
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
    outages.retain(|outage| !outage.is_zero());
    outages.sort();
    let (median, longest) = (outages[outages.len() / 2], outages[outages.len() - 1]);
    println!("{} cases had to take writes; their median outage is {median:?}, the longest {longest:?}", outages.len());
}

/// A network of five nodes on which each direction of each link is cut with a chance of one in four.
fn five_node_case(seed: u64, duration: Duration) -> (u64, Case) {
    let mut random = fastrand::Rng::with_seed(seed);
    (seed, Case::new(5, random.i32(1..=5), random.u64(..) & random.u64(..), duration))
}

#[test]
fn a_cut_between_any_two_of_three_nodes_stalls_no_partition() {
    // The first two patterns cut one direction between nodes 1 and 2, and the third cuts both.
    let cases = (1..=3).flat_map(|controller| [0b001, 0b100, 0b101].map(|pattern| (controller, pattern)));
    run_cases(cases.map(|(controller, pattern)| (pattern, Case::new(3, controller, pattern, SHORT_CUT))));
}

#[test]
fn a_bridge_between_two_pairs_of_five_nodes_stalls_no_partition() {
    let cuts = BTreeSet::from([(1, 3), (1, 4), (2, 3), (2, 4), (3, 1), (4, 1), (3, 2), (4, 2)]);
    let case = |controller| Case { node_count: 5, controller, cuts: cuts.clone(), duration: SHORT_CUT };
    run_cases([1, 5].into_iter().map(|controller| (1, case(controller))));
}

#[test]
#[ignore = "takes minutes; CI runs it"]
fn every_pattern_of_cut_links_among_three_nodes() {
    let cases = (1..=3).flat_map(|controller| (0..64).map(move |pattern| (controller, pattern)));
    // The nodes are alike but for their ids, so one controller is enough for what only a long cut shows.
    let duration = |controller| if controller == 1 { LONG_CUT } else { SHORT_CUT };
    run_cases(cases.map(|(controller, pattern)| (pattern, Case::new(3, controller, pattern, duration(controller)))));
}

/// `PATTERNS=100..600` runs that range of seeds instead of the usual few.
#[test]
#[ignore = "takes minutes; CI runs it"]
fn random_patterns_of_cut_links_among_five_nodes() {
    let range = std::env::var("PATTERNS").unwrap_or_else(|_| "0..30".to_owned());
    let (first, end) = range.split_once("..").unwrap();
    run_cases((first.parse().unwrap()..end.parse().unwrap()).map(|seed| five_node_case(seed, SHORT_CUT)));
}
