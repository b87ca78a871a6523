//! The methods of [`Cluster`] that inject faults into its processes, disks and network, and that heal them.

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
    /// From now on, an election that records a possible loss may really lose committed records without failing the run.
    pub fn allow_data_loss(&self) {
        self.checker.state.lock().may_lose_records = true;
    }

    /// Stops broken invariants from failing the run, for a test of what the nodes do once an invariant is broken.
    pub fn ignore_violations(&self) {
        self.checker.state.lock().ignores_violations = true;
    }

    /// Tells the invariant checker that a node has lost data. A test calls this when it damages a stopped node's files
    /// directly.
    pub fn record_data_loss(&self, id: i32) {
        self.checker.record_data_loss(NodeId(id));
    }

    /// Kills a node between two of its next few changes to the disk, even in the middle of a blocking job.
    pub async fn kill_during_disk_write(&mut self, id: i32) {
        self.kill_after_disk_changes(id, self.world.random(0..40), Duration::from_secs(3)).await;
    }

    /// Kills a node once it has made `changes` more changes to its disk and attempts another, or after `limit` if that
    /// comes first.
    pub async fn kill_after_disk_changes(&mut self, id: i32, changes: u64, limit: Duration) {
        let process = self.nodes[&id].incarnation.as_ref().unwrap().process.clone();
        let (crash_sender, crashed) = oneshot::channel();
        self.device(id).changes_until_crash = Some(changes);
        self.device(id).on_crash = Some(Box::new(move || {
            process.pause();
            // The receiver is gone only if the time limit has passed, and then the node is being killed anyway.
            let _ = crash_sender.send(());
        }));
        // The node is killed whether it has crashed or the time has run out.
        let _ = timeout(limit, crashed).await;
        self.node_mut(id).incarnation.take().unwrap().process.kill().await;
        let mut device = self.device(id);
        device.changes_until_crash = None;
        device.on_crash = None;
    }

    /// Cuts a machine's power, which loses unflushed data. Until the node is started again the machine sends nothing,
    /// so its peers do not even see its connections close.
    pub async fn cut_power(&mut self, id: i32) {
        self.change_network(|faults| faults.powered_off.insert(host_name(id)));
        if self.is_running(id) {
            self.kill(id).await;
        }
        self.record_data_loss(id);
        self.node_mut(id).disk.lose_power();
        *self.node_mut(id).computer.boot_count.lock() += 1;
    }

    /// Kills a node, and simulates its file system failing and being mounted again. That loses the same data as a power
    /// cut, but the machine does not reboot.
    pub async fn remount(&mut self, id: i32) {
        if self.is_running(id) {
            self.kill(id).await;
        }
        self.record_data_loss(id);
        self.node_mut(id).disk.lose_power();
        self.device(id).remounts += 1;
    }

    /// Deletes a random file from the folder of a partition such as `orders-0` on a stopped node, if it has any.
    pub fn delete_random_file(&mut self, id: i32, partition: &str) {
        let disk = self.nodes[&id].disk.clone();
        let folder = disk.log_directory(partition);
        let names = Vec::from_iter(disk.files_in(&folder).into_keys());
        if !names.is_empty() {
            let path = folder.join(&names[self.world.random(0..names.len() as u64) as usize]);
            tracing::info!("deleting {}", path.display());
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

    /// Locks a node's disk device, to arm faults or read counters. Drop the guard before the node runs again.
    pub fn device(&self, id: i32) -> MutexGuard<'_, Device> {
        self.nodes[&id].disk.device.lock()
    }

    /// Makes the node's next fsync of a file with unflushed data fail.
    pub fn fail_next_fsync(&mut self, id: i32) {
        self.device(id).fails_next_fsync = true;
        self.node_mut(id).has_damaged_files = true;
    }

    /// Flips a bit in the log of a partition such as `orders-0`. `position` counts bytes through all its segments. Does
    /// nothing if `position` is past the end.
    pub fn flip_bit(&mut self, id: i32, partition: &str, mut position: usize, bit: u8) {
        self.node_mut(id).has_damaged_files = true;
        let files = self.nodes[&id].disk.files_in(&self.nodes[&id].disk.log_directory(partition));
        for (_, segment) in files.iter().filter(|(name, _)| name.ends_with(".log")) {
            match position.checked_sub(segment.inspect(false, <[u8]>::len)) {
                Some(rest) => position = rest,
                None => {
                    segment.flip_bit(position, bit);
                    return;
                }
            }
        }
    }

    /// Makes the node's blocking jobs for partition data hang, until [`Self::resume_disk`].
    pub fn stall_disk(&self, id: i32) {
        self.nodes[&id].computer.stuck_disk_plane.send(Some(Plane::Data));
    }

    /// Makes the blocking jobs of the node's control plane hang, until [`Self::resume_disk`].
    pub fn stall_metadata_disk(&self, id: i32) {
        self.nodes[&id].computer.stuck_disk_plane.send(Some(Plane::Control));
    }

    /// Makes every fsync of a file or a directory on the node take this long.
    pub fn slow_down_disk(&self, id: i32, fsync_time: Duration) {
        self.device(id).fsync_time = fsync_time;
    }

    /// Pauses the node's control thread until [`Self::resume`]. Its data threads keep running.
    pub fn stall_control_thread(&self, id: i32) {
        self.nodes[&id].incarnation.as_ref().unwrap().process.pause_plane(Plane::Control);
    }

    pub fn resume_disk(&self, id: i32) {
        self.nodes[&id].computer.stuck_disk_plane.send_if_different(None);
    }

    /// Sets the node's wall clock this far ahead of the true time, or behind it if negative.
    pub fn set_clock_error(&self, id: i32, error_ms: i64) {
        *self.nodes[&id].computer.clock_error_ms.lock() = error_ms;
    }

    /// Freezes a node's process, as SIGSTOP does. Its connections stay open.
    pub fn pause(&self, id: i32) {
        self.nodes[&id].incarnation.as_ref().unwrap().process.pause();
    }

    /// Undoes [`Self::pause`] and [`Self::stall_control_thread`]. Does nothing if the node is stopped.
    pub fn resume(&self, id: i32) {
        if let Some(running) = &self.nodes[&id].incarnation {
            running.process.resume();
        }
    }

    /// Holds back all traffic, in both directions, on the connections between two nodes whose server port is `port`.
    pub fn block(&self, one: i32, other: i32, port: u16) {
        self.block_one_way(one, other, port);
        self.block_one_way(other, one, port);
    }

    /// Holds back the traffic from one node to another on the connections whose server port is `port`.
    pub fn block_one_way(&self, from: i32, to: i32, port: u16) {
        self.change_network(|faults| faults.blocked.insert(Route { from: host_name(from), to: host_name(to), port }));
    }

    /// Drops every packet from one node to another until [`Self::heal`], as a firewall does. Unlike with
    /// [`Self::block_one_way`], each connection soon stalls in the other direction too.
    pub fn drop_packets(&self, from: i32, to: i32) {
        for port in PORTS {
            self.block_one_way(from, to, port);
            let route = Route { from: host_name(from), to: host_name(to), port };
            self.change_network(|faults| faults.without_acknowledgements.insert(route));
        }
    }

    /// Unblocks `port` between two nodes in both directions. The traffic that was held back is then delivered.
    pub fn unblock(&self, one: i32, other: i32, port: u16) {
        let hosts = [host_name(one), host_name(other)];
        let is_between = |route: &Route| route.port == port && hosts.contains(&route.from) && hosts.contains(&route.to);
        self.change_network(|faults| faults.blocked.retain(|route| !is_between(route)));
    }

    /// Blocks both the broker port and the controller port between two nodes.
    pub fn block_all_ports(&self, one: i32, other: i32) {
        for port in PORTS {
            self.block(one, other, port);
        }
    }

    /// Blocks all traffic between a node and the other nodes. Clients still reach it.
    pub fn isolate(&self, id: i32) {
        for &other in self.nodes.keys().filter(|&&other| other != id) {
            self.block_all_ports(id, other);
        }
    }

    /// Delays each message to or from a node by a random time of up to `ms` milliseconds.
    pub fn delay_traffic(&self, id: i32, ms: u64) {
        self.change_network(|faults| faults.max_delays_ms.insert(host_name(id), ms));
    }

    /// Makes every name lookup on a node take this long.
    pub fn slow_down_lookups(&self, id: i32, time: Duration) {
        self.change_network(|faults| faults.lookup_times.insert(host_name(id), time));
    }

    /// Makes the name of node `id` resolve to the addresses of the given nodes. The address of a node that is not in
    /// the cluster never responds. With an empty list, the lookup fails.
    pub fn set_addresses(&self, id: i32, addresses: &[i32]) {
        let absent = addresses.iter().copied().filter(|id| !self.nodes.contains_key(id));
        self.change_network(|faults| {
            faults.powered_off.extend(absent.map(host_name));
            faults.addresses.insert(host_name(id), addresses.iter().copied().map(host_name).collect())
        });
    }

    /// While the node is down, connections to it are accepted and then closed instead of refused, as behind a proxy.
    pub fn put_behind_proxy(&self, id: i32) {
        self.change_network(|faults| faults.proxied.insert(host_name(id)));
    }

    /// Breaks every connection to or from a node, and drops the data in flight on them.
    pub fn reset_connections(&self, id: i32) {
        self.network.reset_connections(&host_name(id));
    }

    /// Removes the network faults, undoes stalled, slow and full disks and failed directories, and resumes every paused
    /// node. It starts no node, and powers on no machine.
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

    /// Changes the network faults, and wakes the connections that are waiting for a route to open.
    fn change_network<T>(&self, change: impl FnOnce(&mut NetworkFaults) -> T) {
        self.network.faults.send_if_modified(|faults| {
            change(faults);
            true
        });
    }
}
