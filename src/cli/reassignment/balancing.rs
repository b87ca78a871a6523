//! Balancing a [`ReplicaLayout`], in four passes: spreading each partition over racks, evening out the number of
//! replicas per broker, evening out bytes, and evening out preferred leaders, which needs no copying.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use floodmark_wire::NodeId;

use super::ReplicaLayout;

/// Two brokers count as balanced if their bytes differ by at most the mean divided by this, or by at most
/// [`MIN_TOLERANCE_BYTES`].
const TOLERANCE_DIVISOR: u64 = 10;
const MIN_TOLERANCE_BYTES: u64 = 1 << 20;
/// A move that only evens out bytes may copy at most this many bytes for each byte by which it narrows the gap.
const MAX_BYTES_COPIED_PER_BYTE_GAINED: u64 = 5;

impl ReplicaLayout {
    /// Runs the four passes.
    pub fn balance(&mut self) {
        self.spread_over_racks();
        let replica_count = |layout: &Self, id| layout.load(id).0 as u64;
        self.even_out(replica_count, 1, Self::narrow_replica_count_gap);

        let bytes = |layout: &Self, id| layout.load(id).1;
        let mean_bytes = self.brokers.values().map(|load| load.bytes).sum::<u64>() / self.brokers.len().max(1) as u64;
        let tolerance = MIN_TOLERANCE_BYTES.max(mean_bytes / TOLERANCE_DIVISOR);
        self.even_out(bytes, tolerance, Self::narrow_byte_gap);

        self.even_out_leaders();
    }

    /// Repeatedly calls `narrow` on two brokers whose `measure` differs by more than `tolerance`, starting with the
    /// heaviest and the lightest. `narrow` returns `None` if it cannot help a pair, which is then not tried again.
    fn even_out(
        &mut self,
        measure: fn(&Self, NodeId) -> u64,
        tolerance: u64,
        narrow: fn(&mut Self, NodeId, NodeId) -> Option<()>,
    ) {
        let mut failed_pairs = BTreeSet::new();
        loop {
            let mut ranked = Vec::from_iter(self.brokers.keys().map(|&id| (measure(self, id), id)));
            ranked.sort();
            let mut pairs = ranked.iter().rev().flat_map(|&(heavy_load, heavy)| {
                ranked
                    .iter()
                    .take_while(move |(light_load, _)| light_load + tolerance < heavy_load)
                    .map(move |&(_, light)| (heavy, light))
            });
            let Some((heavy, light)) = pairs.find(|pair| !failed_pairs.contains(pair)) else { return };
            if narrow(self, heavy, light).is_none() {
                failed_pairs.insert((heavy, light));
            }
        }
    }

    /// Moves one replica from `heavy` to `light`, choosing a size that also evens out their bytes.
    fn narrow_replica_count_gap(&mut self, heavy: NodeId, light: NodeId) -> Option<()> {
        let (heavy_count, heavy_bytes) = self.load(heavy);
        let (light_count, light_bytes) = self.load(light);
        let ideal_size = heavy_bytes.saturating_sub(light_bytes) / (heavy_count - light_count) as u64;
        let (_, index) = self.movable_replica_nearest_in_size(heavy, light, ideal_size)?;
        self.replace_replica(index, heavy, light);
        Some(())
    }

    /// Moves one replica from `heavy` to `light`, if that narrows their gap in bytes enough to be worth the copying.
    /// Unless `heavy` has more replicas, it takes the smallest one of `light` in return, to keep the counts even.
    fn narrow_byte_gap(&mut self, heavy: NodeId, light: NodeId) -> Option<()> {
        let (heavy_count, heavy_bytes) = self.load(heavy);
        let (light_count, light_bytes) = self.load(light);
        let returned =
            if heavy_count > light_count { None } else { Some(self.movable_replica_nearest_in_size(light, heavy, 0)?) };
        let returned_bytes = returned.map_or(0, |(bytes, _)| bytes);
        let gap = heavy_bytes - light_bytes;
        let (given_bytes, given_index) =
            self.movable_replica_nearest_in_size(heavy, light, returned_bytes + gap / 2)?;
        // Each byte that changes sides takes two off the gap.
        let net_bytes = given_bytes.checked_sub(returned_bytes)?;
        let new_gap = gap.abs_diff(2 * net_bytes);
        let gain = gap.saturating_sub(new_gap);
        if gain == 0 || given_bytes + returned_bytes > gain * MAX_BYTES_COPIED_PER_BYTE_GAINED {
            return None;
        }
        self.replace_replica(given_index, heavy, light);
        if let Some((_, returned_index)) = returned {
            self.replace_replica(returned_index, light, heavy);
        }
        Some(())
    }

    /// Among the replicas that may move between the two brokers, finds the one whose size is nearest to `bytes`.
    /// Returns its size and its index in `self.partitions`.
    fn movable_replica_nearest_in_size(&self, from: NodeId, to: NodeId, bytes: u64) -> Option<(u64, usize)> {
        let replicas = &self.brokers.get(&from)?.replicas;
        let pivot = (bytes, i32::MIN, 0);
        let may_move = |&&(_, _, index): &&(u64, i32, usize)| self.may_move(index, from, to);
        let neighbours = [replicas.range(pivot..).find(may_move), replicas.range(..pivot).rfind(may_move)];
        neighbours
            .into_iter()
            .flatten()
            .map(|&(size, _, index)| (size, index))
            .min_by_key(|(size, _)| size.abs_diff(bytes))
    }

    /// Reorders replica lists until no broker can pass a preferred leadership on to one that has at least two fewer.
    pub(super) fn even_out_leaders(&mut self) {
        // The indexes of the partitions that each broker is the preferred leader of.
        let mut led_by = BTreeMap::from_iter(self.brokers.keys().map(|&id| (id, BTreeSet::new())));
        for (index, partition) in self.partitions.iter().enumerate() {
            if let Some(indexes) = partition.to.first().and_then(|leader| led_by.get_mut(leader)) {
                indexes.insert(index);
            }
        }
        loop {
            let mut ranked = Vec::from_iter(led_by.keys().copied());
            ranked.sort_by_key(|id| std::cmp::Reverse(led_by[id].len()));
            let Some(chain) = ranked.into_iter().find_map(|overloaded| self.find_handover_chain(&led_by, overloaded))
            else {
                return;
            };
            for (index, from, to) in chain {
                if let Some(indexes) = led_by.get_mut(&from) {
                    indexes.remove(&index);
                }
                led_by.entry(to).or_default().insert(index);
                // Move the new leader to the front. The sort is stable, so the other replicas keep their order.
                self.partitions[index].to.sort_by_key(|&id| id != to);
            }
        }
    }

    /// Finds the shortest chain of leadership handovers from `overloaded` to a broker that leads at least two
    /// partitions fewer, by breadth-first search. Each handover is a partition's index, its old leader and its new
    /// leader. The brokers in between each gain one leadership and lose one.
    fn find_handover_chain(
        &self,
        led_by: &BTreeMap<NodeId, BTreeSet<usize>>,
        overloaded: NodeId,
    ) -> Option<Vec<(usize, NodeId, NodeId)>> {
        let leads_two_fewer = |id: &NodeId| led_by[id].len() + 1 < led_by[&overloaded].len();
        if !led_by.keys().any(leads_two_fewer) {
            return None;
        }
        let mut queue = VecDeque::from([(overloaded, Vec::new())]);
        let mut reached = BTreeSet::from([overloaded]);
        while let Some((from, chain)) = queue.pop_front() {
            for (index, &to) in
                led_by[&from].iter().flat_map(|&index| self.partitions[index].to.iter().map(move |to| (index, to)))
            {
                if led_by.contains_key(&to) && reached.insert(to) {
                    let extended_chain = [&chain[..], &[(index, from, to)]].concat();
                    if leads_two_fewer(&to) {
                        return Some(extended_chain);
                    }
                    queue.push_back((to, extended_chain));
                }
            }
        }
        None
    }
}
