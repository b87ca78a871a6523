//! The chaos scenarios: several workloads run while random faults are injected. The cluster is then healed, and its data
//! is checked against what the clients were told.

mod cleanup;
mod group_members;
mod nemesis;
mod operator;
mod queues;
mod transactions;
mod workload;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_client::{NewTopic, TopicInfo};
use floodmark_wire::PartitionId;
use futures_util::future::OptionFuture;
use tokio::time::Instant;

use crate::{Cluster, EventCounts, World, eventually, file_kinds};
use cleanup::CleanupWorkload;
use group_members::GroupMembersWorkload;
use nemesis::Nemesis;
use operator::Operator;
use queues::{QueueCounts, QueueWorkload};
use transactions::TransactionWorkload;
use workload::{PARTITIONS, ProduceConsumeWorkload, TOPIC};

/// The replication factor of the workloads' topics.
const REPLICAS: usize = 3;

/// The configuration of one run, chosen at random from its seed.
#[derive(Clone, Copy, Debug)]
struct RunProfile {
    node_count: i32,
    /// Whether write caching is off, so that any number of machines may lose power without losing records.
    is_durable: bool,
    /// Whether unclean elections are on, and faults may exceed what the cluster promises to survive. Offsets may then
    /// go back, and a producer's write may fail.
    allows_data_loss: bool,
    /// Whether the controller fences healthy brokers at random, which must never lose a record.
    suspects_at_random: bool,
    /// Whether an [`Operator`] reassigns partitions and, on five nodes, adds and removes voters.
    has_operator: bool,
    has_two_directories: bool,
}

/// What happened in a chaos run that passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChaosReport {
    pub faults: usize,
    /// The simulated time for which faults were being injected.
    pub duration: Duration,
    pub acknowledged_records: usize,
    /// How often a member of the KIP-848 consumer group was assigned a partition.
    pub partition_assignments: usize,
    pub committed_transactions: usize,
    pub voter_changes: usize,
    pub counts: EventCounts,
}

/// What happened in a chaos run of share groups that passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueChaosReport {
    pub faults: usize,
    pub queues: QueueCounts,
    pub counts: EventCounts,
}

impl RunProfile {
    fn random(world: &World) -> Self {
        let one_in = |count| world.random(0..count) == 0;
        Self {
            node_count: if one_in(3) { 5 } else { 3 },
            is_durable: !one_in(3),
            allows_data_loss: one_in(6),
            suspects_at_random: one_in(5),
            has_operator: one_in(2),
            has_two_directories: one_in(3),
        }
    }
}

/// Runs share groups under random faults, heals the cluster, and panics if any guarantee was broken.
pub async fn run_queue_chaos(world: Arc<World>) -> QueueChaosReport {
    let profile = RunProfile { allows_data_loss: false, ..RunProfile::random(&world) };
    let (mut cluster, operator) = set_up(&world, profile, &queues::NODE_SETTINGS).await;
    let workload = QueueWorkload::set_up(&cluster).await;
    let inject_and_wind_down = async {
        let (faults, _) = inject_and_heal(&mut cluster, &operator, profile).await;
        workload.wind_down();
        faults
    };
    let (faults, ()) = tokio::join!(biased; inject_and_wind_down, workload.run());
    QueueChaosReport { faults, queues: workload.check().await, counts: cluster.counts() }
}

/// Produces and consumes under random faults, heals the cluster, and panics if any guarantee was broken.
pub async fn run_chaos(world: Arc<World>) -> ChaosReport {
    let profile = RunProfile::random(&world);
    let (mut cluster, operator) = set_up(&world, profile, &[]).await;
    let workload = ProduceConsumeWorkload::new(&cluster, profile);
    let members = GroupMembersWorkload::new(&cluster);
    let cleanup_workload = CleanupWorkload::new(&cluster);
    let transactions = TransactionWorkload::new(&cluster);
    let inject_and_wind_down = async {
        let faults_and_duration = inject_and_heal(&mut cluster, &operator, profile).await;
        workload.wind_down();
        members.wind_down();
        transactions.wind_down();
        faults_and_duration
    };
    // The group member, transaction and cleanup workloads check guarantees that do not hold if data may be lost.
    let lossless_workloads = async { tokio::join!(biased; members.run(), transactions.run()) };
    let lossless_workloads = OptionFuture::from((!profile.allows_data_loss).then_some(lossless_workloads));
    let work = async {
        let (faults_and_duration, (), _) =
            tokio::join!(biased; inject_and_wind_down, workload.run(), lossless_workloads);
        faults_and_duration
    };
    let (faults, duration) = tokio::select! {
        biased;
        done = work => done,
        never = cleanup_workload.run(), if !profile.allows_data_loss => match never {},
    };

    let acknowledged_records = check_final_logs(&cluster, &workload).await;
    cleanup_workload.check(&cluster).await;
    let committed_transactions = if profile.allows_data_loss { 0 } else { transactions.check(&cluster).await };
    for id in cluster.ids() {
        cluster.stop(id).await;
        let unknown_kind = cluster.device(id).created_kinds.iter().find(|kind| !file_kinds::is_known(kind)).cloned();
        assert_eq!(unknown_kind, None, "node {id} has created a kind of file that file_kinds.rs does not list");
    }
    ChaosReport {
        faults,
        duration,
        acknowledged_records,
        partition_assignments: members.partition_assignments.get(),
        committed_transactions,
        voter_changes: operator.voter_changes.get(),
        counts: cluster.counts(),
    }
}

/// Injects faults, and then heals the cluster. Returns how many there were, and for how long.
async fn inject_and_heal(cluster: &mut Cluster, operator: &Operator, profile: RunProfile) -> (usize, Duration) {
    let world = cluster.world.clone();
    let planted_bugs = world.planted_bugs();
    let start = Instant::now();
    if profile.suspects_at_random {
        world.set_planted_bugs(planted_bugs.with(Bug::FencesAtRandom));
    }
    let faults = tokio::select! {
        biased;
        faults = Nemesis::new(cluster, profile).run() => faults,
        () = operator.run(), if profile.has_operator => unreachable!(),
    };
    let duration = start.elapsed();
    world.set_planted_bugs(planted_bugs);
    cluster.wait_until_all_active().await;
    if profile.has_operator {
        operator.finish().await;
    }
    (faults, duration)
}

/// Starts a cluster for `profile`, and creates the workloads' topics.
async fn set_up(world: &Arc<World>, profile: RunProfile, workload_settings: &[(&str, &str)]) -> (Cluster, Operator) {
    tracing::info!("{profile:?}");
    // Short intervals and small sizes make snapshots, segment rolls, retention and compaction happen within a run.
    let mut settings = vec![
        ("metadata.log.max.record.bytes.between.snapshots", "3000"),
        ("log.roll.ms", "3000"),
        ("log.index.interval.bytes", "300"),
        ("leader.imbalance.check.interval.seconds", "4"),
        ("group.initial.rebalance.delay.ms", "0"),
        ("log.retention.check.interval.ms", "900"),
        ("log.cleaner.backoff.ms", "900"),
        ("log.cleaner.dedupe.buffer.size", "1024"),
        // This makes a pass stop and resume after every 5 KB.
        ("log.cleaner.io.max.bytes.per.second", "50000"),
        ("replica.high.watermark.checkpoint.interval.ms", ["1000", "5000"][world.random(0..2) as usize]),
        ("num.replica.fetchers", ["1", "1", "3"][world.random(0..3) as usize]),
        // With the small size, a log keeps changing between the write-ahead log and flushing its own segments.
        ("log.wal.max.partition.bytes", ["160", "131072"][world.random(0..2) as usize]),
        // The small size makes one batch a response, and fills the window after a few.
        ("replica.fetch.max.bytes", ["40", "1048576"][world.random(0..2) as usize]),
    ];
    settings.extend(workload_settings);
    if world.random(0..2) == 0 {
        settings.push(("replica.lag.time.max.ms", "2000"));
    }
    if !profile.is_durable {
        settings.push(("log.write.caching", "true"));
    }
    if profile.allows_data_loss {
        settings.push(("unclean.leader.election.enable", "true"));
        // An unclean election may lose the record that made an older one removable. The checker would then take a
        // correct compaction for a lost record.
        settings.push(("log.cleaner.enable", "false"));
    }
    if profile.has_two_directories {
        settings.push(("log.dirs", "/data,/more"));
    }
    let mut cluster = Cluster::new(world, profile.node_count, &settings);
    if profile.has_operator {
        for id in 4..=profile.node_count {
            cluster.give_controller_role(id);
        }
    }
    cluster.start_each(1..=profile.node_count);
    cluster.wait_until_all_active().await;
    if profile.allows_data_loss {
        cluster.allow_data_loss();
    }
    let topic = NewTopic { name: TOPIC.to_owned(), partitions: Some(PARTITIONS), ..NewTopic::default() };
    for topic in cleanup::topics().iter().chain([&topic, &transactions::topic()]) {
        cluster.client().create_topic(topic).await.unwrap();
    }
    for id in cluster.ids() {
        eventually("the topic is known", async || cluster.client_via(&[id]).fetch_topic_metadata(TOPIC).await.ok())
            .await;
    }
    let operator = Operator::new(&cluster, profile);
    if profile.has_operator {
        operator.set_up().await;
    }
    (cluster, operator)
}

/// Waits for every ISR to be full. Then checks that every record that was acknowledged or consumed is still at its
/// offset, except in partitions that were allowed to lose records, and that no record is there twice. Returns how many
/// records were acknowledged.
async fn check_final_logs(cluster: &Cluster, workload: &ProduceConsumeWorkload) -> usize {
    let client = cluster.client();
    let has_full_isr =
        |topic: &TopicInfo| topic.partitions.values().all(|partition| partition.in_sync_replicas.len() == REPLICAS);
    let wait_for_full_isr = async |name| {
        eventually("every replica is in sync", async || {
            client.fetch_topic_metadata(name).await.ok().filter(has_full_isr)
        })
        .await
    };
    for name in [TOPIC, cleanup::COMPACTED_TOPIC, cleanup::EXPIRING_TOPIC, transactions::TOPIC] {
        wait_for_full_isr(name).await;
    }
    let log = workload::read_all(&client).await;
    let topic = wait_for_full_isr(TOPIC).await;
    let partitions_with_loss = cluster.checker.state.lock().partitions_with_loss.clone();
    let acknowledged = workload.acknowledged.borrow();
    let consumed = workload.consumed.borrow();
    let must_survive = |&(index, _): &(i32, i64)| !partitions_with_loss.contains(&PartitionId::new(topic.id, index));
    for (value, position) in acknowledged.iter().chain(consumed.iter().map(|(position, value)| (value, position))) {
        assert!(
            !must_survive(position) || log.get(position) == Some(value),
            "the record that was acknowledged or consumed at {position:?} is gone"
        );
    }
    assert_eq!(log.values().collect::<BTreeSet<_>>().len(), log.len(), "a record was written twice");
    acknowledged.len()
}
