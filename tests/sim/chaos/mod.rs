//! One run of random faults under load, and the checks at its end.

mod cleanup;
mod group_members;
mod nemesis;
mod operator;
mod transactions;
mod workload;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use floodmark_client::{NewTopic, TopicInfo};
use floodmark_host::Bug;
use floodmark_wire::PartitionId;
use futures_util::future::OptionFuture;
use tokio::time::Instant;

use crate::{Cluster, EventCounts, World, eventually, file_kinds};
use cleanup::CleanupWorkload;
use group_members::GroupMembersWorkload;
use nemesis::Nemesis;
use operator::Operator;
use transactions::TransactionWorkload;
use workload::{PARTITIONS, ProduceConsumeWorkload, TOPIC};

const REPLICAS: usize = 3;

/// What the seed has chosen to set up.
#[derive(Clone, Copy, Debug)]
struct RunProfile {
    node_count: i32,
    /// No write caching, so that any number of machines may lose power.
    is_durable: bool,
    /// Unclean elections, and faults that go beyond every promise. Offsets may go back, and a producer may be refused.
    allows_data_loss: bool,
    suspects_at_random: bool,
    /// Whether partitions move and, on five nodes, voters come and go.
    has_operator: bool,
    has_two_directories: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChaosReport {
    pub faults: usize,
    /// From the first fault to the last healing.
    pub duration: Duration,
    pub acknowledged_records: usize,
    /// How often a member of the consumer protocol was given a partition.
    pub partition_assignments: usize,
    pub committed_transactions: usize,
    pub voter_changes: usize,
    pub counts: EventCounts,
}

/// Writes and reads through random faults, heals the cluster, and panics unless every promise was kept.
pub async fn run_chaos(world: Arc<World>) -> ChaosReport {
    let one_in = |count| world.random(0..count) == 0;
    let profile = RunProfile {
        node_count: if one_in(3) { 5 } else { 3 },
        is_durable: !one_in(3),
        allows_data_loss: one_in(6),
        suspects_at_random: one_in(5),
        has_operator: one_in(2),
        has_two_directories: one_in(3),
    };
    tracing::info!("{profile:?}");
    let mut cluster = set_up(&world, profile).await;
    let chores = Operator::new(&cluster, profile);
    OptionFuture::from(profile.has_operator.then(|| chores.set_up())).await;
    let (planted, start) = (world.planted_bugs(), Instant::now());
    if profile.suspects_at_random {
        world.set_planted_bugs(planted.with(Bug::AccusesAtRandom));
    }

    let (workload, members, cleaning) = (
        ProduceConsumeWorkload::new(&cluster, profile),
        GroupMembersWorkload::new(&cluster),
        CleanupWorkload::new(&cluster),
    );
    let transactions = TransactionWorkload::new(&cluster);
    let trouble = async {
        let faults = tokio::select! {
            biased;
            faults = Nemesis::new(&mut cluster, profile).run() => faults,
            () = chores.run(), if profile.has_operator => unreachable!(),
        };
        let duration = start.elapsed();
        world.set_planted_bugs(planted);
        cluster.wait_until_all_active().await;
        OptionFuture::from(profile.has_operator.then(|| chores.finish())).await;
        workload.wind_down();
        members.wind_down();
        transactions.wind_down();
        (faults, duration)
    };
    // Members, transactions and cleaning hold the cluster to promises that a reckless run does not make.
    let demanding = async { tokio::join!(biased; members.run(), transactions.run()) };
    let demanding = OptionFuture::from((!profile.allows_data_loss).then_some(demanding));
    let work = async { tokio::join!(biased; trouble, workload.run(), demanding).0 };
    let (faults, duration) = tokio::select! {
        biased;
        done = work => done,
        never = cleaning.run(), if !profile.allows_data_loss => match never {},
    };

    let acknowledged = check_final_logs(&cluster, &workload).await;
    cleaning.check(&cluster).await;
    let transactions = if profile.allows_data_loss { 0 } else { transactions.check(&cluster).await };
    for id in cluster.ids() {
        cluster.stop(id).await;
        let unknown = cluster.device(id).created_kinds.iter().find(|kind| !file_kinds::is_known(kind)).cloned();
        assert_eq!(unknown, None, "node {id} has stored a kind of file that no test damages");
    }
    ChaosReport {
        faults,
        duration,
        acknowledged_records: acknowledged,
        partition_assignments: members.partition_assignments.get(),
        committed_transactions: transactions,
        voter_changes: chores.voter_changes.get(),
        counts: cluster.counts(),
    }
}

async fn set_up(world: &Arc<World>, profile: RunProfile) -> Cluster {
    let mut settings = vec![
        ("metadata.log.max.record.bytes.between.snapshots", "3000"),
        ("log.roll.ms", "3000"),
        ("log.index.interval.bytes", "300"),
        ("leader.imbalance.check.interval.seconds", "4"),
        ("group.initial.rebalance.delay.ms", "0"),
        ("log.retention.check.interval.ms", "900"),
        ("log.cleaner.backoff.ms", "900"),
        ("log.cleaner.dedupe.buffer.size", "1024"),
        ("replica.high.watermark.checkpoint.interval.ms", ["1000", "5000"][world.random(0..2) as usize]),
    ];
    settings.extend((world.random(0..2) == 0).then_some(("replica.lag.time.max.ms", "2000")));
    settings.extend((!profile.is_durable).then_some(("log.write.caching", "true")));
    settings.extend(profile.allows_data_loss.then_some(("unclean.leader.election.enable", "true")));
    // What a loss takes from the ledger may be all that justified a compaction.
    settings.extend(profile.allows_data_loss.then_some(("log.cleaner.enable", "false")));
    settings.extend(profile.has_two_directories.then_some(("log.dirs", "/data,/more")));
    let mut cluster = Cluster::new(world, profile.node_count, &settings);
    (4..=profile.node_count).filter(|_| profile.has_operator).for_each(|id| cluster.give_controller_role(id));
    (1..=profile.node_count).for_each(|id| cluster.start(id));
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
    cluster
}

/// Returns how many records were acknowledged.
async fn check_final_logs(cluster: &Cluster, workload: &ProduceConsumeWorkload) -> usize {
    let client = cluster.client();
    let is_in_sync = |topic: &TopicInfo| topic.partitions.values().all(|each| each.in_sync_replicas.len() == REPLICAS);
    let in_sync = async |name| {
        eventually("every replica is in sync", async || client.fetch_topic_metadata(name).await.ok().filter(is_in_sync))
            .await
    };
    for name in [TOPIC, cleanup::COMPACTED_TOPIC, cleanup::EXPIRING_TOPIC, transactions::TOPIC] {
        in_sync(name).await;
    }
    let (log, topic) = (workload::read_all(&client).await, in_sync(TOPIC).await);
    let bereaved = cluster.checker.state.lock().partitions_with_loss.clone();
    let (acknowledged, shown) = (workload.acknowledged.borrow(), workload.consumed.borrow());
    let is_promised = |&(index, _): &(i32, i64)| !bereaved.contains(&PartitionId::new(topic.id, index));
    for (value, place) in acknowledged.iter().chain(shown.iter().map(|(place, value)| (value, place))) {
        assert!(
            !is_promised(place) || log.get(place) == Some(value),
            "a record is gone that was acknowledged or shown at {place:?}"
        );
    }
    assert_eq!(log.values().collect::<BTreeSet<_>>().len(), log.len(), "a record was written twice");
    acknowledged.len()
}
