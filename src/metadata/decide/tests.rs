//! Tests of the controller's decisions, above all of which replica is elected after each kind of failure.

use std::collections::BTreeMap;

use floodmark_wire::*;

use super::*;
use crate::{BrokerState, MetadataChange, PossibleLoss, PossibleLosses};

const FIRST_PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 0 };

/// A controller with no quorum: each batch commits at once.
#[derive(Default)]
struct TestCluster {
    image: MetadataImage,
    reports: LogReports,
    incarnation_count: u128,
    topic_count: u128,
    largest_batch_bytes: usize,
}

/// How a broker's previous incarnation ended.
enum TestShutdown {
    Clean,
    Killed,
    PowerCut,
    Wiped,
}

fn ids(nodes: &[NodeId]) -> Vec<i32> {
    nodes.iter().map(|id| id.0).collect()
}

impl TestCluster {
    fn with_brokers(count: i32) -> Self {
        let mut cluster = Self::default();
        for id in 1..=count {
            cluster.restart(id, TestShutdown::Clean);
        }
        cluster
    }

    /// Brokers 1, 2 and 3 hold one partition, whose min ISR is 2.
    fn with_partition() -> Self {
        let mut cluster = Self::with_brokers(3);
        cluster.create("t", 1, 3).unwrap();
        cluster
    }

    fn commit<T>(&mut self, work: impl FnOnce(&mut DraftBatch<'_>) -> T) -> T {
        let mut draft = DraftBatch::new(self.image.clone(), &mut self.reports, usize::MAX, Default::default());
        let response = work(&mut draft);
        reconcile_partitions(&mut draft);
        self.largest_batch_bytes = self.largest_batch_bytes.max(draft.size_bytes);
        for change in draft.into_changes() {
            self.image.apply(&change);
        }
        self.image.version += 1;
        response
    }

    fn decide<D: Decision>(&mut self, decision: D) -> Result<D::Response, ErrorCode> {
        self.commit(|draft| decision.decide(draft)).map_err(|error| error.code())
    }

    fn id_and_epoch(&self, id: i32) -> BrokerIdAndEpoch {
        self.image.broker(NodeId(id)).unwrap().id_and_epoch()
    }

    fn registration(&mut self, id: i32, stop: TestShutdown) -> Register {
        self.incarnation_count += 1;
        let previous = self.image.broker(NodeId(id));
        let directories =
            previous.filter(|_| !matches!(stop, TestShutdown::Wiped)).map(|broker| broker.directories.clone());
        let loss = match stop {
            TestShutdown::Clean => None,
            TestShutdown::Killed => Some(PossibleLoss::Unlikely),
            TestShutdown::PowerCut | TestShutdown::Wiped => Some(PossibleLoss::Unflushed),
        };
        Register {
            newest_format: floodmark_wire::FormatLevel::NEWEST,
            id: NodeId(id),
            incarnation: IncarnationId(self.incarnation_count),
            directories: directories.unwrap_or(vec![DirectoryId(self.incarnation_count)]),
            endpoints: BTreeMap::new(),
            rack: None,
            default_min_isr: 2,
            allows_unclean_election: false,
            previous_epoch: previous.map(|broker| broker.epoch),
            losses: PossibleLosses { all_logs: loss, ..PossibleLosses::default() },
        }
    }

    fn restart(&mut self, id: i32, stop: TestShutdown) {
        let registration = self.registration(id, stop);
        self.decide(registration).unwrap();
        self.set_state(id, BrokerState::Active);
    }

    fn set_state(&mut self, id: i32, state: BrokerState) {
        self.decide(SetBrokerState { broker: self.id_and_epoch(id), state }).unwrap();
    }

    fn fence(&mut self, brokers: &[i32]) {
        for &id in brokers {
            self.set_state(id, BrokerState::Fenced);
        }
    }

    fn create(&mut self, name: &str, partitions: i32, replication_factor: i16) -> Result<(), ErrorCode> {
        self.topic_count += 1;
        let id = TopicId(self.topic_count);
        let layout = TopicLayout::Spread { partitions, replication_factor };
        // With write caching, a power cut can take committed records, which gives elections the most to decide.
        let overrides = [("write.caching".to_owned(), "true".to_owned())].into();
        self.decide(CreateTopic { id, name: name.into(), layout, overrides, validate_only: false }).map(drop)
    }

    fn partition(&self) -> &Partition {
        self.image.partition(FIRST_PARTITION).unwrap()
    }

    /// The partition's leader (-1 for none), its ISR and its eligible replicas.
    fn leader_isr_and_eligible(&self) -> (i32, Vec<i32>, Vec<i32>) {
        let partition = self.partition();
        (NodeId::to_wire(partition.leader), ids(&partition.in_sync_replicas), ids(&partition.eligible_replicas))
    }

    fn proposal(&self, add: &[i32], remove: &[i32]) -> AlterIsr {
        let Partition { leader, leader_epoch, partition_epoch, .. } = *self.partition();
        let add = add.iter().map(|&id| self.id_and_epoch(id)).collect();
        let remove = remove.iter().copied().map(NodeId).collect();
        let proposal = IsrProposal { leader_epoch, partition_epoch, add, remove, ..IsrProposal::default() };
        AlterIsr { leader: self.id_and_epoch(leader.unwrap().0), proposals: vec![(FIRST_PARTITION, proposal)] }
    }

    fn report(&mut self, id: i32, end_offset: i64) {
        self.report_in_epoch(id, 0, end_offset);
    }

    fn report_in_epoch(&mut self, id: i32, epoch: i32, end_offset: i64) {
        self.report_end(id, EpochEnd { epoch: Some(LeaderEpoch(epoch)), end_offset: Offset(end_offset) });
    }

    fn report_end(&mut self, id: i32, end: EpochEnd) {
        let log = LogReport { leader_epoch: self.partition().leader_epoch, end, high_watermark: Offset(0) };
        self.decide(ReportLogs { broker: self.id_and_epoch(id), logs: vec![(FIRST_PARTITION, log)] }).unwrap();
    }
}

#[test]
fn the_first_eligible_replica_in_assignment_order_is_elected() {
    let mut cluster = TestCluster::with_brokers(4);
    let layout = TopicLayout::Assigned(vec![[2, 4, 3, 1].map(NodeId).into()]);
    cluster
        .decide(CreateTopic {
            id: FIRST_PARTITION.topic,
            name: "t".into(),
            layout,
            overrides: [].into(),
            validate_only: false,
        })
        .unwrap();
    cluster.fence(&[4]);
    assert_eq!(cluster.partition().leader_epoch, LeaderEpoch(0));
    cluster.set_state(4, BrokerState::Active);
    cluster.fence(&[2]);
    assert_eq!(
        (cluster.leader_isr_and_eligible(), cluster.partition().leader_epoch),
        ((3, vec![3, 1], vec![]), LeaderEpoch(1))
    );
}

#[test]
fn leaders_and_replicas_spread_evenly_across_small_topics() {
    let mut cluster = TestCluster::with_brokers(5);
    for topic in 0..20 {
        cluster.create(&format!("t{topic}"), 2, 3).unwrap();
    }
    let count = |cluster: &TestCluster, test: &dyn Fn(&Partition) -> bool| {
        cluster.image.partitions().filter(|(_, partition)| test(partition)).count()
    };
    for id in (1..=5).map(NodeId) {
        assert_eq!(count(&cluster, &|partition| partition.leader == Some(id)), 8);
        assert_eq!(count(&cluster, &|partition| partition.replicas.contains(&id)), 24);
    }
    cluster.fence(&[1]);
    for id in (2..=5).map(NodeId) {
        assert_eq!(count(&cluster, &|partition| partition.leader == Some(id)), 10);
    }
}

#[test]
fn a_fenced_broker_makes_up_the_replication_factor_but_not_the_isr() {
    let mut cluster = TestCluster::with_brokers(3);
    cluster.fence(&[1]);
    assert_eq!(cluster.create("t", 1, 3), Ok(()));
    assert_eq!(cluster.create("u", 1, 4), Err(ErrorCode::InvalidReplicationFactor));
    assert_eq!(
        (ids(&cluster.partition().replicas), cluster.leader_isr_and_eligible()),
        (vec![2, 3, 1], (2, vec![2, 3], vec![]))
    );
}

#[test]
fn a_new_incarnation_ends_the_old_ones_leadership_and_a_retry_keeps_its_epoch() {
    let mut cluster = TestCluster::with_partition();
    let old = cluster.id_and_epoch(1);
    let registration = cluster.registration(1, TestShutdown::Killed);
    let epoch = cluster.decide(registration.clone()).unwrap();
    assert!(epoch > old.epoch);
    assert_eq!(cluster.decide(registration), Ok(epoch));
    assert_eq!(cluster.leader_isr_and_eligible(), (2, vec![2, 3], vec![]));
    assert_eq!(
        cluster.decide(SetBrokerState { broker: old, state: BrokerState::Active }),
        Err(ErrorCode::StaleBrokerEpoch)
    );
}

#[test]
fn a_second_broker_cannot_take_a_live_ones_id() {
    let mut cluster = TestCluster::with_brokers(1);
    let duplicate = cluster.registration(1, TestShutdown::Wiped);
    assert_eq!(cluster.decide(duplicate), Err(ErrorCode::DuplicateBrokerRegistration));
}

#[test]
fn a_deposed_leaders_delayed_shrink_is_ignored() {
    let mut cluster = TestCluster::with_partition();
    let delayed = cluster.proposal(&[], &[2, 3]);
    cluster.fence(&[1]);
    cluster.decide(delayed).unwrap();
    assert_eq!(cluster.leader_isr_and_eligible(), (2, vec![2, 3], vec![]));
}

#[test]
fn a_refused_proposal_cannot_land_later() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3]);
    let add = cluster.proposal(&[3], &[]);
    cluster.decide(add.clone()).unwrap();
    cluster.set_state(3, BrokerState::Active);
    cluster.decide(add).unwrap();
    assert_eq!(cluster.leader_isr_and_eligible(), (1, vec![1, 2], vec![]));
    cluster.decide(cluster.proposal(&[3], &[])).unwrap();
    assert_eq!(cluster.leader_isr_and_eligible(), (1, vec![1, 2, 3], vec![]));
}

#[test]
fn a_replica_that_restarted_after_catching_up_is_not_admitted() {
    let mut cluster = TestCluster::with_partition();
    cluster.decide(cluster.proposal(&[], &[3])).unwrap();
    let add = cluster.proposal(&[3], &[]);
    cluster.restart(3, TestShutdown::Killed);
    cluster.decide(add).unwrap();
    assert_eq!(cluster.leader_isr_and_eligible(), (1, vec![1, 2], vec![]));
}

#[test]
fn the_last_in_sync_replica_does_not_lead_after_losing_its_page_cache() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3, 2, 1]);
    assert_eq!(cluster.leader_isr_and_eligible(), (-1, vec![], vec![2, 1]));
    cluster.restart(1, TestShutdown::PowerCut);
    cluster.restart(3, TestShutdown::Clean);
    cluster.report(1, 5);
    cluster.report(3, 5);
    assert_eq!(cluster.leader_isr_and_eligible(), (-1, vec![], vec![2]));
    cluster.restart(2, TestShutdown::Clean);
    assert_eq!((cluster.leader_isr_and_eligible(), cluster.partition().lossy_epoch), ((2, vec![2], vec![]), None));
}

#[test]
fn with_nobody_eligible_the_longest_log_leads_once_all_have_reported() {
    let mut cluster = TestCluster::with_partition();
    for id in 1..=3 {
        cluster.restart(id, TestShutdown::PowerCut);
    }
    cluster.report(1, 90);
    cluster.report(3, 95);
    assert_eq!(cluster.leader_isr_and_eligible().0, -1);
    cluster.report(2, 100);
    assert_eq!(cluster.leader_isr_and_eligible(), (2, vec![2], vec![]));
    assert_eq!(cluster.partition().lossy_epoch, Some(cluster.partition().leader_epoch));
}

#[test]
fn a_dead_branch_in_a_later_epoch_does_not_win_the_comparison() {
    let mut cluster = TestCluster::with_partition();
    for id in [2, 1, 3] {
        cluster.restart(id, TestShutdown::Killed);
    }
    cluster.report_in_epoch(2, 2, 11);
    cluster.report_in_epoch(1, 1, 11);
    cluster.report_in_epoch(3, 1, 11);
    assert_eq!(cluster.leader_isr_and_eligible().0, 1);
}

#[test]
fn a_later_epoch_in_a_log_that_lost_its_tail_does_not_beat_an_intact_log() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3, 2, 1]);
    cluster.restart(1, TestShutdown::PowerCut);
    cluster.restart(2, TestShutdown::Killed);
    cluster.report_in_epoch(1, 3, 51);
    cluster.report_in_epoch(2, 2, 100);
    assert_eq!(cluster.leader_isr_and_eligible().0, 2);
}

#[test]
fn an_intact_log_that_is_empty_does_not_beat_one_that_lost_only_its_tail() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3, 2, 1]);
    cluster.restart(1, TestShutdown::PowerCut);
    cluster.restart(2, TestShutdown::Killed);
    cluster.report(1, 2);
    cluster.report_end(2, EpochEnd::default());
    assert_eq!(cluster.leader_isr_and_eligible().0, 1);
}

#[test]
fn records_that_an_unclean_election_gave_up_do_not_win_a_later_comparison() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3, 2, 1]);
    cluster.set_state(3, BrokerState::Active);
    cluster.report(3, 5);
    cluster.decide(ElectLeaders { is_unclean: true, partitions: vec![FIRST_PARTITION] }).unwrap();
    cluster.restart(3, TestShutdown::Killed);
    cluster.restart(1, TestShutdown::Killed);
    cluster.report(1, 100);
    cluster.report(3, 5);
    assert_eq!(cluster.leader_isr_and_eligible().0, 3);
}

#[test]
fn a_page_cache_counts_only_with_a_majority_and_not_if_an_earlier_incarnation_lost_one() {
    for (first_stop, leader) in [(TestShutdown::Killed, 2), (TestShutdown::PowerCut, -1)] {
        let mut cluster = TestCluster::with_partition();
        cluster.fence(&[1, 2, 3]);
        cluster.restart(2, first_stop);
        cluster.restart(2, TestShutdown::Killed);
        cluster.report(2, 100);
        assert_eq!(cluster.leader_isr_and_eligible().0, -1);
        cluster.restart(1, TestShutdown::Killed);
        cluster.report(1, 90);
        assert_eq!((cluster.leader_isr_and_eligible().0, cluster.partition().lossy_epoch), (leader, None));
    }
}

#[test]
fn a_flushed_log_is_compared_with_a_second_before_it_leads() {
    let mut cluster = TestCluster::with_partition();
    let mut make_durable = cluster.proposal(&[], &[]);
    make_durable.proposals[0].1.is_durable = true;
    cluster.decide(make_durable).unwrap();
    cluster.fence(&[1, 2, 3]);
    cluster.restart(2, TestShutdown::Killed);
    // Broker 2 should have 100 records, and does not know that its file was shortened.
    cluster.report(2, 95);
    assert_eq!(cluster.leader_isr_and_eligible().0, -1);
    cluster.restart(3, TestShutdown::PowerCut);
    cluster.report(3, 100);
    assert_eq!((cluster.leader_isr_and_eligible().0, cluster.partition().lossy_epoch), (3, None));
}

#[test]
fn a_broker_that_cannot_name_its_previous_epoch_is_not_trusted() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[1, 2, 3]);
    let registration =
        Register { previous_epoch: Some(BrokerEpoch(0)), ..cluster.registration(2, TestShutdown::Clean) };
    cluster.decide(registration).unwrap();
    assert_eq!(
        (ids(&cluster.partition().last_known_replicas), ids(&cluster.partition().intact_replicas)),
        (vec![2], vec![])
    );
}

#[test]
fn an_unclean_election_takes_the_best_live_log_and_ends_all_eligibility() {
    let mut cluster = TestCluster::with_brokers(4);
    cluster.create("t", 1, 4).unwrap();
    cluster.fence(&[3, 4, 2, 1]);
    let elect = ElectLeaders { is_unclean: true, partitions: vec![FIRST_PARTITION] };
    let refusal = cluster.decide(elect.clone()).unwrap().remove(0).unwrap().unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::EligibleLeadersNotAvailable);
    cluster.set_state(3, BrokerState::Active);
    cluster.set_state(4, BrokerState::Active);
    cluster.report(3, 5);
    assert_eq!(cluster.decide(elect.clone()), Ok(vec![None]));
    cluster.report(4, 7);
    assert_eq!(cluster.leader_isr_and_eligible(), (-1, vec![], vec![2, 1]));
    assert_eq!(cluster.decide(elect), Ok(vec![Some(Ok(()))]));
    assert_eq!(cluster.leader_isr_and_eligible(), (4, vec![4], vec![]));
    assert_eq!(cluster.partition().lossy_epoch, Some(cluster.partition().leader_epoch));
}

#[test]
fn lowering_min_isr_ends_the_eligibility_that_rested_on_it() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3, 2]);
    let before = cluster.partition().clone();
    assert_eq!(cluster.leader_isr_and_eligible(), (1, vec![1], vec![2]));
    let edits = vec![("min.insync.replicas".to_owned(), SettingEdit::Set("1".to_owned()))];
    cluster
        .decide(AlterSettings { target: SettingsTarget::Cluster, replaces_all: false, edits, validate_only: false })
        .unwrap();
    assert_eq!((cluster.leader_isr_and_eligible(), cluster.partition().min_isr), ((1, vec![1], vec![]), 1));
    assert!(cluster.partition().partition_epoch > before.partition_epoch && !cluster.image.needs_reconciliation());
}

#[test]
fn a_broker_that_is_fenced_or_stopping_in_the_same_batch_is_not_admitted() {
    for state in [BrokerState::Fenced, BrokerState::Silent, BrokerState::Stopped] {
        let mut cluster = TestCluster::with_partition();
        cluster.decide(cluster.proposal(&[], &[3])).unwrap();
        let add = cluster.proposal(&[3], &[]);
        let leave = SetBrokerState { broker: cluster.id_and_epoch(3), state };
        cluster.commit(|draft| leave.decide(draft).and_then(|()| add.decide(draft))).unwrap();
        assert_eq!(cluster.leader_isr_and_eligible(), (1, vec![1, 2], vec![]));
    }
}

#[test]
fn a_damaged_replica_forfeits_its_place_unless_it_is_the_last_that_is_complete() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3]);
    let forfeit = |cluster: &mut TestCluster, id| {
        cluster.decide(ForfeitLogs { broker: cluster.id_and_epoch(id), logs: vec![(FIRST_PARTITION, true)] })
    };
    assert_eq!(forfeit(&mut cluster, 1), Ok(vec![FIRST_PARTITION]));
    assert_eq!(cluster.leader_isr_and_eligible(), (2, vec![2], vec![]));
    assert_eq!(forfeit(&mut cluster, 2), Ok(vec![]));
    assert_eq!(cluster.leader_isr_and_eligible(), (2, vec![2], vec![]));
}

#[test]
fn a_repeated_delete_or_growth_succeeds_and_spares_a_re_created_topic() {
    let mut cluster = TestCluster::with_partition();
    let seen = cluster.decide(FindTopic::Named("t".into())).unwrap();
    let grow = CreatePartitions { topic: seen.clone(), count: 2, assignment: None, validate_only: false };
    assert_eq!([cluster.decide(grow.clone()), cluster.decide(grow)], [Ok(()), Ok(())]);
    cluster.decide(DeleteTopic(seen.id)).unwrap();
    cluster.create("other", 1, 1).unwrap();
    cluster.create("t", 1, 1).unwrap();
    cluster.decide(DeleteTopic(seen.id)).unwrap();
    assert_eq!(cluster.image.topics().count(), 2);
}

#[test]
fn a_stale_replica_does_not_lead_when_the_complete_ones_were_wiped() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3, 2, 1]);
    cluster.restart(1, TestShutdown::Wiped);
    cluster.restart(2, TestShutdown::Wiped);
    cluster.restart(3, TestShutdown::Clean);
    for id in 1..=3 {
        cluster.report(id, 0);
    }
    assert_eq!(cluster.leader_isr_and_eligible().0, -1);
}

#[test]
fn a_large_reconciliation_goes_in_chunks_and_the_broker_returns_only_after_it() {
    let mut cluster = TestCluster::with_brokers(3);
    for topic in 0..3 {
        cluster.create(&format!("t{topic}"), 8000, 3).unwrap();
    }
    cluster.fence(&[1]);
    assert!(!cluster.image.broker(NodeId(1)).unwrap().is_reconciled);
    cluster.set_state(1, BrokerState::Active);
    assert!(cluster.image.active_broker(NodeId(1)).is_none());
    while !cluster.image.broker(NodeId(1)).unwrap().is_reconciled {
        cluster.commit(|_| ());
    }
    assert!(cluster.image.partitions().all(|(_, partition)| !partition.in_sync_replicas.contains(&NodeId(1))));
    assert!(cluster.largest_batch_bytes < 1 << 20);
}

#[test]
fn topic_names_are_checked_as_kafka_checks_them() {
    let mut cluster = TestCluster::with_brokers(1);
    cluster.create("a.b", 1, 1).unwrap();
    assert_eq!(cluster.create("a.b", 1, 1), Err(ErrorCode::TopicAlreadyExists));
    for name in ["", "..", "../x", "a b", "a_b", &"x".repeat(250)] {
        assert_eq!(cluster.create(name, 1, 1), Err(ErrorCode::InvalidTopicException), "{name}");
    }
    assert_eq!(cluster.create("huge", i32::MAX, 1), Err(ErrorCode::PolicyViolation));
}

#[test]
fn generated_ids_and_producer_ids_are_never_given_twice() {
    let mut cluster = TestCluster::with_brokers(1);
    let mut generate =
        |directory| cluster.decide(GenerateNodeId { directory: DirectoryId(directory), above: NodeId(1000) });
    assert_eq!([generate(7), generate(8), generate(7)], [1001, 1002, 1001].map(NodeId).map(Ok));
    assert_eq!(
        [cluster.decide(AllocateProducerIds), cluster.decide(AllocateProducerIds)],
        [Ok(0..1000), Ok(1000..2000)]
    );
}

#[test]
fn an_image_is_rebuilt_from_its_records() {
    let mut cluster = TestCluster::with_partition();
    cluster.create("gone", 4, 1).unwrap();
    cluster.decide(DeleteTopic(TopicId(2))).unwrap();
    let mut rebuilt = MetadataImage::default();
    rebuilt.version = cluster.image.version;
    for record in cluster.image.records() {
        rebuilt.apply(&MetadataChange::Put(record));
    }
    assert_eq!((rebuilt.partition_count(), &rebuilt), (1, &cluster.image));
}

#[test]
fn an_unclean_election_that_also_ends_a_reassignment_is_recorded_as_unclean() {
    let mut cluster = TestCluster::with_partition();
    cluster.fence(&[3, 2, 1]);
    let reassignment = crate::Reassignment { original: cluster.partition().replicas.clone(), target: vec![NodeId(3)] };
    let record = Partition { reassignment: Some(reassignment), ..Partition::clone(cluster.partition()) };
    cluster.commit(|draft| draft.put(MetadataRecord::Partition(FIRST_PARTITION, record.into())));
    cluster.set_state(3, BrokerState::Active);
    cluster.report(3, 5);
    cluster.decide(ElectLeaders { is_unclean: true, partitions: vec![FIRST_PARTITION] }).unwrap();
    assert_eq!(
        (ids(&cluster.partition().replicas), cluster.partition().cause),
        (vec![3], PartitionChangeCause::UncleanElection)
    );
}

#[test]
fn the_metadata_cannot_outgrow_what_a_voter_can_read_and_deleting_makes_room() {
    let mut cluster = TestCluster::with_partition();
    let mut edit = |number: usize, edit: SettingEdit| {
        let target =
            SettingsTarget::Other(crate::OverridesOwner::Group(format!("{number}{}", "x".repeat(32_000)).into()));
        let edits = vec![("consumer.session.timeout.ms".to_owned(), edit)];
        let command = Command::from(AlterSettings { target, replaces_all: false, edits, validate_only: false });
        cluster.commit(|draft| command.decide(draft)).err().map(|error| error.code())
    };
    let set = || SettingEdit::Set("50000".to_owned());
    let refused = (0..4000).find(|&number| edit(number, set()).is_some()).unwrap();
    assert_eq!(edit(refused, set()), Some(ErrorCode::PolicyViolation));
    assert_eq!([edit(1, set()), edit(0, SettingEdit::Delete), edit(refused, set())], [None; 3]);
    cluster.fence(&[1]);
    assert_eq!(cluster.leader_isr_and_eligible().0, 2);
}
