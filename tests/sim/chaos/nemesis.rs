//! The nemesis of a chaos run (the term is Jepsen's), which injects random faults and heals them.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::workload::{PARTITIONS, TOPIC};
use super::{RunProfile, cleanup, transactions};
use crate::{BROKER_PORT, CONTROLLER_PORT, Cluster, SECOND_DIRECTORY};

const MIN_RUN_TIME: Duration = Duration::from_secs(30);
const NO_ROOM_FOR_REPLAY: &str = "so that the records in the write-ahead log can be put back";
const MIN_FAULTS: usize = 10;
/// The largest error of a node's clock. It is below the limits on a record's timestamp and on a producer's idle time,
/// which are meant to depend on the clock.
const MAX_CLOCK_ERROR_MS: u64 = 1_800_000;

/// The kinds of fault. [`Nemesis::inject`] shows what each does.
#[derive(Clone, Copy, Debug)]
enum ChaosFault {
    Stop,
    Kill,
    KillDuringDiskWrite,
    KillAll,
    CutPower,
    CutAllPower,
    Remount,
    WipeDisk,
    LoseFile,
    FlipBit,
    FailFsync,
    FailDirectory,
    FillDisk,
    StallDisk,
    SlowDisk,
    SlowAllDisks,
    DamageQuorumFile,
    PutBackOlderDirectory,
    StallControlThread,
    Pause,
    PauseAll,
    Isolate,
    BlockOnePeer,
    BlockOneWay,
    BlockBrokerPort,
    BlockControllerPort,
    DelayTraffic,
    SlowLookups,
    ResetConnections,
    JumpClock,
}

use ChaosFault::*;

/// The faults to pick from. A fault that is listed twice is twice as likely.
const FAULTS: [ChaosFault; 33] = [
    Stop,
    Kill,
    Kill,
    KillDuringDiskWrite,
    KillAll,
    CutPower,
    CutPower,
    CutAllPower,
    Remount,
    WipeDisk,
    LoseFile,
    FlipBit,
    FailFsync,
    FailDirectory,
    FillDisk,
    StallDisk,
    SlowDisk,
    SlowAllDisks,
    DamageQuorumFile,
    PutBackOlderDirectory,
    StallControlThread,
    Pause,
    PauseAll,
    Isolate,
    Isolate,
    BlockOnePeer,
    BlockOneWay,
    BlockBrokerPort,
    BlockControllerPort,
    DelayTraffic,
    SlowLookups,
    ResetConnections,
    JumpClock,
];

/// Injects faults into a cluster, within the limits that the run's profile promises to survive.
pub struct Nemesis<'a> {
    cluster: &'a mut Cluster,
    profile: RunProfile,
    /// Whether the run's one fault that destroys data is still unused. With a min ISR of 2, the cluster survives one
    /// replica losing records that it had acknowledged.
    may_destroy_data: bool,
    /// Whether any disk has been slowed down. Until then, a node that does not exit on SIGTERM fails the run.
    /// Afterwards such a node is killed.
    has_slowed_a_disk: bool,
    /// The nodes with a failed log directory. Healing restarts them, because only a restart puts the directory back in
    /// use.
    nodes_to_restart: BTreeSet<i32>,
}

impl<'a> Nemesis<'a> {
    pub fn new(cluster: &'a mut Cluster, profile: RunProfile) -> Self {
        Self { cluster, profile, may_destroy_data: true, has_slowed_a_disk: false, nodes_to_restart: BTreeSet::new() }
    }

    /// Injects at least `MIN_FAULTS` faults over at least `MIN_RUN_TIME`, then heals them all and starts every node.
    /// Returns how many faults were injected.
    pub async fn run(mut self) -> usize {
        let start = Instant::now();
        let mut faults = 0;
        while faults < MIN_FAULTS || start.elapsed() < MIN_RUN_TIME {
            self.sleep_random_millis(0..1500).await;
            self.collect_refused_starts().await;
            let fault = self.pick(&FAULTS);
            let id = self.pick(&self.cluster.ids());
            if !self.cluster.is_running(id) {
                self.cluster.start(id);
            } else if self.is_allowed(fault) {
                tracing::info!("{fault:?}, aimed at node {id}");
                self.inject(fault, id).await;
                faults += 1;
                // A quarter of these waits are so short that the fault may be healed before any node has reacted to it.
                self.sleep_random_millis(0..self.pick(&[100, 3000, 3000, 4000])).await;
                if self.pick(&[true, true, false]) {
                    self.heal().await;
                }
            }
        }
        self.heal().await;
        faults
    }

    /// Notes which nodes have refused to start, because a full disk has no room for the replay of the write-ahead log.
    async fn collect_refused_starts(&mut self) {
        for id in self.cluster.ids() {
            let is_disk_full = self.cluster.device(id).free_bytes.is_some();
            if is_disk_full && self.cluster.is_running(id) && self.cluster.has_stopped_by_itself(id) {
                let reason = self.cluster.wait_for_failure(id).await;
                assert!(reason.contains(NO_ROOM_FOR_REPLAY), "{reason}");
            }
        }
    }

    /// Whether `fault` may be injected in this run. Allowing a fault that destroys data uses up `may_destroy_data`.
    fn is_allowed(&mut self, fault: ChaosFault) -> bool {
        let may_cut_power = self.profile.is_durable || self.profile.allows_data_loss;
        match fault {
            CutPower | CutAllPower | Remount if may_cut_power => true,
            CutAllPower => false,
            FailDirectory => self.profile.has_two_directories,
            // An unclean election may leave a damaged replica as the only one, and then no client can read past the
            // damage.
            FlipBit | LoseFile if self.profile.allows_data_loss => false,
            // The checker ignores a flipped bit only in the file where it was flipped, and a log directory move would
            // copy it to another file.
            FlipBit if self.profile.has_operator && self.profile.has_two_directories => false,
            CutPower
            | Remount
            | WipeDisk
            | LoseFile
            | FlipBit
            | FailFsync
            | DamageQuorumFile
            | PutBackOlderDirectory => std::mem::take(&mut self.may_destroy_data),
            _ => true,
        }
    }

    async fn inject(&mut self, fault: ChaosFault, id: i32) {
        self.has_slowed_a_disk |= matches!(fault, SlowDisk | SlowAllDisks);
        let others: Vec<_> = self.cluster.ids().into_iter().filter(|&other| other != id).collect();
        let running: Vec<_> = self.cluster.ids().into_iter().filter(|&id| self.cluster.is_running(id)).collect();
        let other = self.pick(&others);
        let world = self.cluster.world.clone();
        let cluster = &mut *self.cluster;
        match fault {
            Stop => {
                cluster.resume_disk(id);
                if self.has_slowed_a_disk {
                    // The final fsyncs can take longer than the clients are willing to wait for this node to return.
                    cluster.stop_within(id, Duration::from_secs(30)).await;
                } else {
                    cluster.stop(id).await;
                }
            }
            Kill => cluster.kill(id).await,
            KillDuringDiskWrite => cluster.kill_during_disk_write(id).await,
            KillAll => {
                for id in running {
                    cluster.kill(id).await;
                }
            }
            CutPower => {
                cluster.kill_during_disk_write(id).await;
                cluster.cut_power(id).await;
            }
            CutAllPower => {
                for id in cluster.ids() {
                    cluster.cut_power(id).await;
                }
            }
            Remount => cluster.remount(id).await,
            LoseFile => {
                cluster.kill(id).await;
                // A file cannot be deleted from a directory that has failed.
                if cluster.device(id).failed_directory.is_none() {
                    let topics = [TOPIC, cleanup::COMPACTED_TOPIC, cleanup::EXPIRING_TOPIC, transactions::TOPIC];
                    let topic = topics[world.random(0..4) as usize];
                    cluster.delete_random_file(id, &format!("{topic}-0"));
                }
            }
            WipeDisk => {
                cluster.kill(id).await;
                cluster.wipe_disk(id);
            }
            FlipBit => {
                let partition = format!("{TOPIC}-{}", world.random(0..PARTITIONS as u64));
                let position = world.random(0..cluster.log_bytes(id, &partition).len() as u64 + 1);
                cluster.flip_bit(id, &partition, position as usize, world.random(0..8) as u8);
            }
            FailFsync => {
                cluster.fail_next_fsync(id);
                sleep(Duration::from_secs(5)).await;
                cluster.device(id).fails_next_fsync = false;
                cluster.resume_disk(id);
                cluster.resume(id);
                sleep(Duration::from_millis(100)).await;
                if cluster.has_stopped_by_itself(id) {
                    let reason = cluster.wait_for_failure(id).await;
                    let causes = ["cannot sync", "holds the quorum's files", NO_ROOM_FOR_REPLAY];
                    assert!(causes.iter().any(|cause| reason.contains(cause)), "{reason}");
                } else if self.profile.has_two_directories || self.has_slowed_a_disk {
                    // The node may be running on without one directory, which only a restart puts back in use. On a slow
                    // disk it may have yet to learn of the failure, and would stop when nothing starts it again.
                    cluster.kill(id).await;
                }
            }
            FailDirectory => {
                cluster.device(id).failed_directory = Some(SECOND_DIRECTORY);
                self.nodes_to_restart.insert(id);
            }
            FillDisk => {
                let mut device = cluster.device(id);
                device.free_bytes = Some(world.random(0..500) as usize);
                device.is_freed_space_taken = world.random(0..2) == 0;
            }
            StallDisk => cluster.stall_disk(id),
            SlowDisk => cluster.slow_down_disk(id, world.random_millis(50..2500)),
            SlowAllDisks => {
                for id in cluster.ids() {
                    cluster.slow_down_disk(id, world.random_millis(50..2500));
                }
            }
            DamageQuorumFile => {
                cluster.kill(id).await;
                self.damage_quorum_file(id);
            }
            PutBackOlderDirectory => self.put_back_older_directory(id).await,
            StallControlThread => cluster.stall_control_thread(id),
            Pause => cluster.pause(id),
            PauseAll => {
                for id in running {
                    cluster.pause(id);
                }
            }
            Isolate => cluster.isolate(id),
            BlockOnePeer => cluster.block_all_ports(id, other),
            BlockOneWay => {
                for port in [BROKER_PORT, CONTROLLER_PORT] {
                    cluster.block_one_way(id, other, port);
                }
            }
            BlockBrokerPort | BlockControllerPort => {
                let port = if matches!(fault, BlockBrokerPort) { BROKER_PORT } else { CONTROLLER_PORT };
                // Half of the time one other node stays reachable.
                let reachable_count = world.random(0..2) as usize;
                for other in others.into_iter().skip(reachable_count) {
                    cluster.block(id, other, port);
                }
            }
            DelayTraffic => cluster.delay_traffic(id, world.random(10..600)),
            SlowLookups => {
                let time = world.random_millis(100..6000);
                for id in cluster.ids() {
                    cluster.slow_down_lookups(id, time);
                }
                // A node looks names up only when it connects, so make it connect. After a restart it also has no
                // cached address to fall back on.
                if world.random(0..2) == 0 {
                    cluster.reset_connections(id);
                } else {
                    cluster.kill(id).await;
                    cluster.start(id);
                }
            }
            ResetConnections => cluster.reset_connections(id),
            JumpClock => {
                cluster.set_clock_error(id, world.random(0..2 * MAX_CLOCK_ERROR_MS) as i64 - MAX_CLOCK_ERROR_MS as i64)
            }
        }
    }

    /// Deletes, truncates or flips a bit in a stopped node's Raft journal or snapshot, if it has that file.
    fn damage_quorum_file(&self, id: i32) {
        let path = self.pick(&["/data/quorum/journal", "/data/quorum/snapshot"]);
        let Ok(Some(bytes)) = self.cluster.disk(id).read(path.as_ref(), u64::MAX) else { return };
        let position = self.cluster.world.random(0..bytes.len() as u64) as usize;
        // Editing the file needs free space.
        self.cluster.device(id).free_bytes = None;
        match self.cluster.world.random(0..3) {
            0 => self.cluster.remove_files(id, path),
            1 => self.cluster.edit_file(id, path, |bytes| bytes.truncate(position)),
            _ => self.cluster.edit_file(id, path, |bytes| bytes[position] ^= 1),
        }
    }

    /// Copies a node's data directory, lets the node run on, and then puts the copy back. The cluster is healed in
    /// between, because the rollback can be detected only by a voter that has heard from the node since the copy.
    async fn put_back_older_directory(&mut self, id: i32) {
        self.cluster.kill(id).await;
        let copy = self.cluster.copy_files(id, "/data");
        self.heal().await;
        self.cluster.wait_until_all_active().await;
        self.sleep_random_millis(500..3000).await;
        self.cluster.kill(id).await;
        self.cluster.record_data_loss(id);
        self.cluster.put_back(id, &copy);
    }

    /// Heals every fault, and starts every stopped node.
    async fn heal(&mut self) {
        self.collect_refused_starts().await;
        tracing::info!("healing");
        self.cluster.heal();
        for id in self.cluster.ids() {
            if self.nodes_to_restart.remove(&id) && self.cluster.is_running(id) {
                self.cluster.kill(id).await;
            }
            if !self.cluster.is_running(id) {
                self.cluster.start(id);
                self.sleep_random_millis(0..self.pick(&[1, 1, 1500])).await;
            }
        }
    }

    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.cluster.world.random(0..choices.len() as u64) as usize]
    }

    async fn sleep_random_millis(&self, ms: std::ops::Range<u64>) {
        sleep(self.cluster.world.random_millis(ms)).await;
    }
}
