//! Tests that give a replica's state machine events by hand, and look at its effects. They need no runtime.

#![allow(clippy::unwrap_used, clippy::disallowed_methods, reason = "these tests keep their logs in real files")]

use floodmark_host::PlantedBugs;
use floodmark_host::os::OsDisk;
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_storage::{Log, LogName, LogResources};
use floodmark_wire::records::{Batch, BatchBuilder, BatchProducer, Codec};
use floodmark_wire::{BrokerEpoch, EpochEnd, NodeId, PartitionEpoch, PartitionId, ProducerEpoch, ProducerId, TopicId};
use tempfile::TempDir;

use super::*;
use crate::disk_scheduler::Chore;
use crate::protocol::{FetchPosition, FetcherId, LeaderUpdate, OpenFetchSession, PartitionRequest};

const ACKS_ALL: AppendOptions =
    AppendOptions { needs_commit: true, leader_epoch: None, sequence_if_unknown: None, verification_guard: None };

/// One broker's replica of a partition that brokers 1 and 2 hold, and the effects of its last event.
struct TestReplica {
    state: ReplicaState,
    context: EventContext,
    _directory: TempDir,
}

fn led_by(leader: i32, epoch: i32) -> Partition {
    Partition {
        replicas: [1, 2].map(NodeId).into(),
        in_sync_replicas: [1, 2].map(NodeId).into(),
        leader: Some(NodeId(leader)),
        leader_epoch: LeaderEpoch(epoch),
        min_isr: 2,
        ..Partition::default()
    }
}

/// One record from an idempotent producer.
fn batch(sequence: i32) -> Batch {
    let mut builder = BatchBuilder::default();
    builder.push(0, None, Some(b"value"));
    let producer = BatchProducer { id: ProducerId(7), epoch: ProducerEpoch(0), base_sequence: sequence };
    builder.finish(Codec::None, Some(producer))
}

impl TestReplica {
    fn new(broker: i32, partition: Partition) -> Self {
        let directory = TempDir::new().unwrap();
        std::fs::write(directory.path().join("meta.properties"), "").unwrap();
        let name = LogName { id: PartitionId::new(TopicId(1), 0), topic: "t".into() };
        let log = Log::new(&LogResources::new(Arc::new(OsDisk)), directory.path(), name, Arc::default());
        let context = EventContext {
            broker: NodeId(broker),
            now: Instant::now(),
            now_ms: 0,
            is_disk_full: false,
            planted_bugs: PlantedBugs::default(),
            effects: Default::default(),
        };
        let mut replica = Self { state: ReplicaState::new(log.into()), context, _directory: directory };
        replica.apply_metadata(partition);
        replica
    }

    fn handle<T>(&mut self, event: impl FnOnce(&mut ReplicaState, &mut EventContext) -> T) -> T {
        self.context.effects.clear();
        event(&mut self.state, &mut self.context)
    }

    /// Where the first effect of the last event that passes `is_wanted` stands among the others.
    fn effect_index(&self, is_wanted: impl Fn(&Effect) -> bool) -> Option<usize> {
        self.context.effects.iter().position(is_wanted)
    }

    fn has_acknowledged(&self) -> bool {
        self.effect_index(|effect| matches!(effect, Effect::Reached(Milestone::Committed(_)))).is_some()
    }

    fn apply_metadata(&mut self, partition: Partition) {
        let image = MetadataImage::default();
        self.handle(|state, context| state.on_metadata(&Arc::new(partition), Arc::default(), &image, context));
    }

    fn append(&mut self, sequence: i32) -> Result<Appended, ErrorCode> {
        let appended = self.handle(|state, context| Appender::new(state, ACKS_ALL, context)?.append(batch(sequence)));
        appended.map_err(|error| error.code())
    }

    fn begin_flush(&mut self) -> (StartedFlush, Option<CompletedFlush>) {
        let (started, job) = self.handle(|state, context| state.begin_flush(FlushDepth::Records, context)).unwrap();
        (started, job.map(|job| job.run().unwrap()))
    }

    fn finish_flush(&mut self, (started, completed): (StartedFlush, Option<CompletedFlush>)) {
        self.handle(|state, context| state.on_flush_finished(started, completed, context));
    }

    fn flush(&mut self) {
        let flush = self.begin_flush();
        self.finish_flush(flush);
    }

    fn request(&mut self) -> PartitionRequest {
        let (follower, local) = self.state.follower_mut().unwrap();
        follower.request(local, &self.context)
    }

    fn position(&mut self) -> FetchPosition {
        let PartitionRequest::Progress(position) = self.request() else { panic!("the follower does not fetch") };
        position
    }

    /// As the leader, takes the position of `follower`. Returns the mismatch, if their logs have one.
    fn hear_from(&mut self, follower: &mut Self) -> Option<LogMismatch> {
        let session = &OpenFetchSession {
            follower: BrokerIdAndEpoch { id: follower.context.broker, epoch: BrokerEpoch(1) },
            fetcher: FetcherId::InSync(0),
            max_partition_bytes: 1 << 20,
            max_response_bytes: 1 << 20,
            window_bytes: 1 << 20,
        };
        let fetch = FollowerFetch { session, position: follower.position(), is_active: &|| true };
        let result = self.handle(|state, context| {
            let (leader, local) = state.leader_mut(Some(fetch.position.leader_epoch)).unwrap();
            leader.on_follower_position(local, fetch, context)
        });
        result.map(|result| if let ServeResult::Mismatch(mismatch) = result { mismatch } else { panic!("no mismatch") })
    }

    /// As a follower, takes the next record from `leader`, with its high watermark and directives.
    fn copy_from(&mut self, leader: &Self) -> AfterResponse {
        let position = self.position();
        let mut batch = batch(position.end.end_offset.0 as i32);
        batch.assign_offset_and_epoch(position.end.end_offset, position.leader_epoch);
        let update = LeaderUpdate {
            high_watermark: leader.state.local.high_watermark,
            directives: leader.state.directives(),
            removed_tombstones_end: Offset(0),
        };
        self.handle(|state, context| {
            let (follower, local) = state.follower_mut().unwrap();
            follower.on_response(local, (position.leader_epoch, position.end), Ok(vec![batch]), update, context)
        })
    }

    fn resolve(&mut self, mismatch: LogMismatch) -> Option<UnflushedTruncation> {
        let position = self.position();
        self.handle(|state, context| state.on_mismatch((position.leader_epoch, position.end), mismatch, None, context))
    }
}

/// A leader and a follower in epoch 0, with one record that both have flushed and the leader has committed.
fn pair_with_committed_record() -> (TestReplica, TestReplica) {
    let mut leader = TestReplica::new(1, led_by(1, 0));
    let mut follower = TestReplica::new(2, led_by(1, 0));
    leader.append(0).unwrap();
    leader.flush();
    follower.copy_from(&leader);
    follower.flush();
    leader.hear_from(&mut follower);
    assert_eq!(leader.state.local.high_watermark, Offset(1));
    (leader, follower)
}

#[test]
fn a_write_is_acknowledged_only_once_both_replicas_have_flushed_and_the_commit_point_is_stored() {
    let mut leader = TestReplica::new(1, led_by(1, 0));
    let mut follower = TestReplica::new(2, led_by(1, 0));
    assert_eq!(leader.append(0).unwrap().milestone, Some(Milestone::Committed(Offset(1))));
    assert!(leader.effect_index(|effect| matches!(effect, Effect::WakeFollowers)).is_some());
    assert!(leader.effect_index(|effect| matches!(effect, Effect::Queue(Chore::DirectedFlush))).is_some());

    let end = EpochEnd { epoch: Some(LeaderEpoch(0)), end_offset: Offset(1) };
    assert_eq!(follower.copy_from(&leader), AfterResponse::Continue { end, needs_report: false });
    leader.hear_from(&mut follower);
    assert!(!leader.has_acknowledged());

    follower.flush();
    assert!(follower.effect_index(|effect| matches!(effect, Effect::ReportProgress)).is_some());
    leader.hear_from(&mut follower);
    assert!(!leader.has_acknowledged());

    leader.flush();
    let stored = leader.effect_index(|effect| matches!(effect, Effect::HighWatermarkRose { .. })).unwrap();
    let acknowledged =
        leader.effect_index(|effect| matches!(effect, Effect::Reached(Milestone::Committed(_)))).unwrap();
    assert!(stored < acknowledged);
}

#[test]
fn a_flush_does_not_cover_what_was_appended_while_it_ran() {
    let (mut leader, mut follower) = pair_with_committed_record();
    leader.append(1).unwrap();
    let flush = leader.begin_flush();
    leader.append(2).unwrap();
    follower.copy_from(&leader);
    follower.copy_from(&leader);
    follower.flush();
    leader.hear_from(&mut follower);

    leader.finish_flush(flush);
    assert_eq!(leader.state.local.high_watermark, Offset(2));
    assert!(leader.effect_index(|effect| matches!(effect, Effect::Queue(Chore::DirectedFlush))).is_some());
}

#[test]
fn a_retry_is_not_written_again_and_waits_for_the_original() {
    let (mut leader, _) = pair_with_committed_record();
    leader.append(1).unwrap();

    let retry = leader.append(1).unwrap();
    assert!(retry.is_retry);
    assert_eq!(retry.milestone, Some(Milestone::Committed(Offset(2))));
    assert_eq!(leader.append(0).unwrap().milestone, None);
    assert_eq!(leader.state.local.log.end_offset(), Offset(2));
}

#[test]
fn an_isr_below_its_minimum_fails_the_waiting_writes_and_refuses_new_ones() {
    let (mut leader, _) = pair_with_committed_record();
    leader.append(1).unwrap();
    leader.flush();

    let alone = [NodeId(1)].into();
    leader.apply_metadata(Partition { in_sync_replicas: alone, partition_epoch: PartitionEpoch(1), ..led_by(1, 0) });
    let fails_writes =
        |effect: &Effect| matches!(effect, Effect::FailCommitWaiters(ErrorCode::NotEnoughReplicasAfterAppend));
    assert!(leader.effect_index(fails_writes).is_some());
    assert!(!leader.has_acknowledged());
    assert_eq!(leader.append(2).err(), Some(ErrorCode::NotEnoughReplicas));
}

#[test]
fn a_deposed_leader_truncates_its_uncommitted_record_and_fetches_nothing_until_that_is_flushed() {
    let (mut old_leader, mut new_leader) = pair_with_committed_record();
    old_leader.append(1).unwrap();
    new_leader.apply_metadata(led_by(2, 1));
    old_leader.apply_metadata(led_by(2, 1));
    assert!(old_leader.effect_index(|effect| matches!(effect, Effect::RoleChanged)).is_some());
    assert!(!old_leader.has_acknowledged());

    let mismatch = new_leader.hear_from(&mut old_leader).unwrap();
    assert!(!old_leader.resolve(mismatch).unwrap().has_removed_committed);
    assert_eq!(old_leader.state.local.log.end_offset(), Offset(1));
    assert!(matches!(old_leader.request(), PartitionRequest::Withdraw));

    old_leader.handle(|state, context| state.local.on_truncation_flushed(context));
    assert!(new_leader.hear_from(&mut old_leader).is_none());
}

#[test]
fn committed_records_are_truncated_only_after_a_lossy_election() {
    for lossy_epoch in [None, Some(LeaderEpoch(1))] {
        let (mut old_leader, _) = pair_with_committed_record();
        let partition = Partition { lossy_epoch, ..led_by(2, 1) };
        let mut emptied_leader = TestReplica::new(2, partition.clone());
        old_leader.apply_metadata(partition);

        let mismatch = emptied_leader.hear_from(&mut old_leader).unwrap();
        let is_truncated = old_leader.resolve(mismatch).is_some();
        assert_eq!(is_truncated, lossy_epoch.is_some());
        let (follower, local) = old_leader.state.follower_mut().unwrap();
        assert_eq!(follower.follows(NodeId(2)), is_truncated);
        assert_eq!(local.log.end_offset(), Offset(if is_truncated { 0 } else { 1 }));
        assert_eq!(local.log.quarantined_files().count(), usize::from(is_truncated));
    }
}

#[test]
fn a_retired_replica_takes_no_role_again() {
    let (mut leader, _) = pair_with_committed_record();
    leader.handle(ReplicaState::retire);
    leader.apply_metadata(led_by(1, 1));
    assert_eq!(leader.append(1).err(), Some(ErrorCode::NotLeaderOrFollower));
}
