//! The faults of a random run.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::workload::{PARTITIONS, TOPIC};
use super::{RunProfile, cleanup, transactions};
use crate::{BROKER_PORT, CONTROLLER_PORT, Cluster, SECOND_DIRECTORY};

const MIN_RUN_TIME: Duration = Duration::from_secs(30);
const MIN_FAULTS: usize = 10;
/// Less than the limits on a record's timestamp and on a producer's idle time, which rightly depend on the clock.
const MAX_CLOCK_ERROR_MS: u64 = 1_800_000;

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

pub struct Nemesis<'a> {
    cluster: &'a mut Cluster,
    profile: RunProfile,
    /// With a min ISR of 2, one replica may lose what it had acknowledged.
    may_destroy_data: bool,
    /// Until a disk has been slowed, a node that does not stop fails the run.
    has_slowed_a_disk: bool,
    /// A directory that has failed is used again only by the next life.
    nodes_to_restart: BTreeSet<i32>,
}

impl<'a> Nemesis<'a> {
    pub fn new(cluster: &'a mut Cluster, profile: RunProfile) -> Self {
        Self { cluster, profile, may_destroy_data: true, has_slowed_a_disk: false, nodes_to_restart: BTreeSet::new() }
    }

    /// Ends with every fault healed and every node started. Returns how many faults there were.
    pub async fn run(mut self) -> usize {
        let (start, mut faults) = (Instant::now(), 0);
        while faults < MIN_FAULTS || start.elapsed() < MIN_RUN_TIME {
            self.sleep_random_millis(0..1500).await;
            let (fault, id) = (self.pick(&FAULTS), self.pick(&self.cluster.ids()));
            if !self.cluster.is_running(id) {
                self.cluster.start(id);
            } else if self.is_allowed(fault) {
                tracing::info!("{fault:?}, aimed at node {id}");
                self.inject(fault, id).await;
                faults += 1;
                // A quarter are over before anyone can have acted on them.
                self.sleep_random_millis(0..self.pick(&[100, 3000, 3000, 4000])).await;
                if self.pick(&[true, true, false]) {
                    self.heal().await;
                }
            }
        }
        self.heal().await;
        faults
    }

    fn is_allowed(&mut self, fault: ChaosFault) -> bool {
        let may_cut_power = self.profile.is_durable || self.profile.allows_data_loss;
        match fault {
            CutPower | CutAllPower | Remount if may_cut_power => true,
            CutAllPower => false,
            FailDirectory => self.profile.has_two_directories,
            // An unclean election may well make a damaged replica the only one, and then nobody can read past the damage.
            FlipBit | LoseFile if self.profile.allows_data_loss => false,
            // The checker sees past a flipped bit only in the file that got it, and a move between directories copies that.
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
        let (others, running): (Vec<_>, Vec<_>) = (
            self.cluster.ids().into_iter().filter(|&other| other != id).collect(),
            self.cluster.ids().into_iter().filter(|&id| self.cluster.is_running(id)).collect(),
        );
        let (other, world, cluster) = (self.pick(&others), self.cluster.world.clone(), &mut *self.cluster);
        match fault {
            Stop => {
                cluster.resume_disk(id);
                if self.has_slowed_a_disk {
                    // The last syncs can take longer than the clients wait for this node to return.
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
                // A directory that has failed cannot be reached to remove the file.
                if cluster.device(id).failed_directory.is_none() {
                    let topic = [TOPIC, cleanup::COMPACTED_TOPIC, cleanup::EXPIRING_TOPIC, transactions::TOPIC]
                        [world.random(0..4) as usize];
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
                    assert!(reason.contains("cannot sync") || reason.contains("holds the quorum's files"), "{reason}");
                } else if self.profile.has_two_directories {
                    cluster.kill(id).await;
                }
            }
            FailDirectory => {
                cluster.device(id).failed_directory = Some(SECOND_DIRECTORY);
                self.nodes_to_restart.insert(id);
            }
            FillDisk => {
                let mut device = cluster.device(id);
                (device.free_bytes, device.is_freed_space_taken) =
                    (Some(world.random(0..500) as usize), world.random(0..2) == 0);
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
            PauseAll => running.into_iter().for_each(|id| cluster.pause(id)),
            Isolate => cluster.isolate(id),
            BlockOnePeer => cluster.block_all_ports(id, other),
            BlockOneWay => {
                [BROKER_PORT, CONTROLLER_PORT].into_iter().for_each(|port| cluster.block_one_way(id, other, port))
            }
            BlockBrokerPort => others
                .into_iter()
                .skip(world.random(0..2) as usize)
                .for_each(|other| cluster.block(id, other, BROKER_PORT)),
            BlockControllerPort => others
                .into_iter()
                .skip(world.random(0..2) as usize)
                .for_each(|other| cluster.block(id, other, CONTROLLER_PORT)),
            DelayTraffic => cluster.delay_traffic(id, world.random(10..600)),
            SlowLookups => {
                let time = world.random_millis(100..6000);
                for id in cluster.ids() {
                    cluster.slow_down_lookups(id, time);
                }
                // Only a node that dials looks anything up, and one that has just started knows no address.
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

    fn damage_quorum_file(&self, id: i32) {
        let path = self.pick(&["/data/quorum/journal", "/data/quorum/snapshot"]);
        let Ok(Some(bytes)) = self.cluster.disk(id).read(path.as_ref(), u64::MAX) else { return };
        let position = self.cluster.world.random(0..bytes.len() as u64) as usize;
        // The operator's tools need room too.
        self.cluster.device(id).free_bytes = None;
        match self.cluster.world.random(0..3) {
            0 => self.cluster.remove_files(id, path),
            1 => self.cluster.edit_file(id, path, |bytes| bytes.truncate(position)),
            _ => self.cluster.edit_file(id, path, |bytes| bytes[position] ^= 1),
        }
    }

    /// The cluster is healed after the copy is taken, since only a voter that has heard of the time since then can tell.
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

    async fn heal(&mut self) {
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
