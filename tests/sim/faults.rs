//! The things that can be done to a cluster's machines and links.

use std::time::Duration;

use floodmark_host::{Disk, Plane};
use floodmark_wire::NodeId;
use parking_lot::MutexGuard;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::cluster::host_name;
use crate::disk::{Device, SimDisk};
use crate::network::{NetworkFaults, Route};
use crate::{BROKER_PORT, CONTROLLER_PORT, Cluster};

const PORTS: [u16; 2] = [BROKER_PORT, CONTROLLER_PORT];

impl Cluster {
    /// From here on an election that records a possible loss may really lose committed records.
    pub fn allow_data_loss(&self) {
        self.checker.state.lock().may_lose_records = true;
    }

    /// For a test of what nodes do once an invariant has been broken.
    pub fn ignore_violations(&self) {
        self.checker.state.lock().ignores_violations = true;
    }

    /// For a test that damages a stopped node's files by itself.
    pub fn record_data_loss(&self, id: i32) {
        self.checker.record_data_loss(NodeId(id));
    }

    /// Kills a node between two of its next few changes to the disk, even in the middle of a blocking job.
    pub async fn kill_during_disk_write(&mut self, id: i32) {
        self.kill_after_disk_changes(id, self.world.random(0..40), Duration::from_secs(3)).await;
    }

    /// After this many changes, or this long if it makes fewer.
    pub async fn kill_after_disk_changes(&mut self, id: i32, changes: u64, limit: Duration) {
        let (process, (died, death)) =
            (self.nodes[&id].incarnation.as_ref().unwrap().process.clone(), oneshot::channel());
        self.device(id).changes_until_crash = Some(changes);
        self.device(id).on_crash = Some(Box::new(move || {
            process.pause();
            let _ = died.send(());
        }));
        let _ = timeout(limit, death).await;
        self.node_mut(id).incarnation.take().unwrap().process.kill().await;
        let mut device = self.device(id);
        (device.changes_until_crash, device.on_crash) = (None, None);
    }

    /// The machine says nothing more, not even that its connections are closed, until the node is started again.
    pub async fn cut_power(&mut self, id: i32) {
        self.change_network(|faults| faults.powered_off.insert(host_name(id)));
        if self.is_running(id) {
            self.kill(id).await;
        }
        self.record_data_loss(id);
        self.node_mut(id).disk.lose_power();
        *self.node_mut(id).computer.boot_count.lock() += 1;
    }

    /// A node's file system fails and is mounted again. It loses what a power cut would, and the machine keeps running.
    pub async fn remount(&mut self, id: i32) {
        if self.is_running(id) {
            self.kill(id).await;
        }
        self.record_data_loss(id);
        self.node_mut(id).disk.lose_power();
        self.device(id).remounts += 1;
    }

    /// Removes one of a stopped node's files in the folder of a partition such as `orders-0`, if it has any.
    pub fn delete_random_file(&mut self, id: i32, partition: &str) {
        let disk = self.nodes[&id].disk.clone();
        let folder = disk.log_directory(partition);
        let names = Vec::from_iter(disk.files_in(&folder).into_keys());
        if !names.is_empty() {
            let path = folder.join(&names[self.world.random(0..names.len() as u64) as usize]);
            tracing::info!("{} goes missing", path.display());
            self.node_mut(id).has_damaged_files = true;
            self.checker.record_missing_file(NodeId(id));
            disk.remove_file(&path).unwrap();
        }
    }

    /// Gives a stopped node a new, empty disk.
    pub fn wipe_disk(&mut self, id: i32) {
        self.record_data_loss(id);
        self.node_mut(id).disk = SimDisk::new(&self.world);
        self.register_disks_with_checker();
    }

    /// Exchanges a stopped node's disk with that of the same node in `other`.
    pub fn swap_disk(&mut self, id: i32, other: &mut Self) {
        std::mem::swap(&mut self.node_mut(id).disk, &mut other.node_mut(id).disk);
    }

    pub fn device(&self, id: i32) -> MutexGuard<'_, Device> {
        self.nodes[&id].disk.device.lock()
    }

    pub fn fail_next_fsync(&mut self, id: i32) {
        self.device(id).fails_next_fsync = true;
        self.node_mut(id).has_damaged_files = true;
    }

    /// `position` counts through all the segments of a partition, such as `orders-0`.
    pub fn flip_bit(&mut self, id: i32, partition: &str, mut position: usize, bit: u8) {
        self.node_mut(id).has_damaged_files = true;
        let files = self.nodes[&id].disk.files_in(&self.nodes[&id].disk.log_directory(partition));
        for (_, segment) in files.iter().filter(|(name, _)| name.ends_with(".log")) {
            match position.checked_sub(segment.inspect(false, <[u8]>::len)) {
                Some(rest) => position = rest,
                None => return segment.flip_bit(position, bit),
            }
        }
    }

    pub fn stall_disk(&self, id: i32) {
        self.nodes[&id].computer.stuck_disk_plane.send(Some(Plane::Data));
    }

    pub fn stall_metadata_disk(&self, id: i32) {
        self.nodes[&id].computer.stuck_disk_plane.send(Some(Plane::Control));
    }

    /// Makes every sync of a file or a directory take this long.
    pub fn slow_down_disk(&self, id: i32, sync_time: Duration) {
        self.device(id).fsync_time = sync_time;
    }

    /// The node's data threads go on. It lasts until the node is resumed.
    pub fn stall_control_thread(&self, id: i32) {
        self.nodes[&id].incarnation.as_ref().unwrap().process.pause_plane(Plane::Control);
    }

    pub fn resume_disk(&self, id: i32) {
        self.nodes[&id].computer.stuck_disk_plane.send_if_different(None);
    }

    pub fn set_clock_error(&self, id: i32, error_ms: i64) {
        *self.nodes[&id].computer.clock_error_ms.lock() = error_ms;
    }

    pub fn pause(&self, id: i32) {
        self.nodes[&id].incarnation.as_ref().unwrap().process.pause();
    }

    pub fn resume(&self, id: i32) {
        self.nodes[&id].incarnation.iter().for_each(|life| life.process.resume());
    }

    /// Silences, both ways, the connections between two nodes that go to `port`.
    pub fn block(&self, one: i32, other: i32, port: u16) {
        self.block_one_way(one, other, port);
        self.block_one_way(other, one, port);
    }

    pub fn block_one_way(&self, from: i32, to: i32, port: u16) {
        self.change_network(|faults| faults.blocked.insert(Route { from: host_name(from), to: host_name(to), port }));
    }

    pub fn unblock(&self, one: i32, other: i32, port: u16) {
        let ends = [host_name(one), host_name(other)];
        let is_between = |route: &Route| route.port == port && ends.contains(&route.from) && ends.contains(&route.to);
        self.change_network(|faults| faults.blocked.retain(|route| !is_between(route)));
    }

    /// Cuts every link between two nodes.
    pub fn block_all_ports(&self, one: i32, other: i32) {
        PORTS.into_iter().for_each(|port| self.block(one, other, port));
    }

    /// Cuts a node off from the other nodes. Clients still reach it.
    pub fn isolate(&self, id: i32) {
        self.nodes.keys().filter(|&&other| other != id).for_each(|&other| self.block_all_ports(id, other));
    }

    /// Holds up each message to or from a node by up to `ms`.
    pub fn delay_traffic(&self, id: i32, ms: u64) {
        self.change_network(|faults| faults.max_delays_ms.insert(host_name(id), ms));
    }

    /// Makes every name lookup on a node take this long.
    pub fn slow_down_lookups(&self, id: i32, time: Duration) {
        self.change_network(|faults| faults.lookup_times.insert(host_name(id), time));
    }

    /// Makes a lookup of a node's name give the addresses of these nodes. One that the cluster lacks never answers.
    /// With none, the lookup fails.
    pub fn set_addresses(&self, id: i32, addresses: &[i32]) {
        let absent = addresses.iter().copied().filter(|id| !self.nodes.contains_key(id));
        self.change_network(|faults| {
            faults.powered_off.extend(absent.map(host_name));
            faults.addresses.insert(host_name(id), addresses.iter().copied().map(host_name).collect())
        });
    }

    pub fn put_behind_proxy(&self, id: i32) {
        self.change_network(|faults| faults.proxied.insert(host_name(id)));
    }

    pub fn reset_connections(&self, id: i32) {
        self.network.reset_connections(&host_name(id));
    }

    /// Opens every link, mends every disk, and resumes every paused node. It starts none.
    pub fn heal(&self) {
        self.change_network(|faults| {
            *faults = NetworkFaults { powered_off: std::mem::take(&mut faults.powered_off), ..NetworkFaults::default() }
        });
        for id in self.ids() {
            self.resume_disk(id);
            self.slow_down_disk(id, Duration::ZERO);
            self.device(id).free_bytes = None;
            self.device(id).failed_directory = None;
            self.resume(id);
        }
    }

    fn change_network<T>(&self, change: impl FnOnce(&mut NetworkFaults) -> T) {
        self.network.faults.send_if_modified(|faults| {
            change(faults);
            true
        });
    }
}
