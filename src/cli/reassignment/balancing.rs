//! Evening out a layout: racks first, then the number of replicas, then bytes, and then leaders, which costs no copying.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use floodmark_wire::NodeId;

use super::ReplicaLayout;

/// Brokers count as even if their bytes differ by less than this share of the mean, or by less than the least.
const TOLERANCE_DIVISOR: u64 = 10;
const MIN_TOLERANCE_BYTES: u64 = 1 << 20;
/// For bytes alone, at most this many are copied for each that it takes off the difference.
const MAX_BYTES_COPIED_PER_BYTE_GAINED: u64 = 5;

impl ReplicaLayout {
    pub fn balance(&mut self) {
        self.spread_over_racks();
        self.even_out(|layout, id| layout.load(id).0 as u64, 1, Self::narrow_replica_count_gap);
        let mean = self.brokers.values().map(|holdings| holdings.bytes).sum::<u64>() / self.brokers.len().max(1) as u64;
        self.even_out(
            |layout, id| layout.load(id).1,
            MIN_TOLERANCE_BYTES.max(mean / TOLERANCE_DIVISOR),
            Self::narrow_byte_gap,
        );
        self.even_out_leaders();
    }

    /// Has the two brokers that differ most by `measure` narrow that, until no two that differ by more than `tolerance` can.
    fn even_out(
        &mut self,
        measure: fn(&Self, NodeId) -> u64,
        tolerance: u64,
        narrow: fn(&mut Self, NodeId, NodeId) -> Option<()>,
    ) {
        let mut stuck = BTreeSet::new();
        loop {
            let mut ranked = Vec::from_iter(self.brokers.keys().map(|&id| (measure(self, id), id)));
            ranked.sort();
            let mut pairs = ranked.iter().rev().flat_map(|&(most, heavy)| {
                ranked
                    .iter()
                    .take_while(move |(least, _)| least + tolerance < most)
                    .map(move |&(_, light)| (heavy, light))
            });
            let Some((heavy, light)) = pairs.find(|pair| !stuck.contains(pair)) else { return };
            if narrow(self, heavy, light).is_none() {
                stuck.insert((heavy, light));
            }
        }
    }

    /// It picks a size that evens out the bytes along the way.
    fn narrow_replica_count_gap(&mut self, heavy: NodeId, light: NodeId) -> Option<()> {
        let ((more, more_bytes), (fewer, fewer_bytes)) = (self.load(heavy), self.load(light));
        let (_, at) = self.movable_replica_nearest_in_size(
            heavy,
            light,
            more_bytes.saturating_sub(fewer_bytes) / (more - fewer) as u64,
        )?;
        self.replace_replica(at, heavy, light);
        Some(())
    }

    /// Unless `heavy` has a replica to spare, it gets the other's smallest in return.
    fn narrow_byte_gap(&mut self, heavy: NodeId, light: NodeId) -> Option<()> {
        let ((count, bytes), (other_count, other_bytes)) = (self.load(heavy), self.load(light));
        let back =
            if count > other_count { None } else { Some(self.movable_replica_nearest_in_size(light, heavy, 0)?) };
        let (gap, returned) = (bytes - other_bytes, back.map_or(0, |(bytes, _)| bytes));
        let (given, at) = self.movable_replica_nearest_in_size(heavy, light, returned + gap / 2)?;
        let gain = gap.checked_sub(gap.abs_diff(2 * given.checked_sub(returned)?)).filter(|&gain| gain > 0)?;
        (gain * MAX_BYTES_COPIED_PER_BYTE_GAINED >= given + returned).then(|| {
            self.replace_replica(at, heavy, light);
            back.into_iter().for_each(|(_, at)| self.replace_replica(at, light, heavy));
        })
    }

    /// Of the replicas that may go from `old` to `new`, the one nearest in size to `bytes`.
    fn movable_replica_nearest_in_size(&self, old: NodeId, new: NodeId, bytes: u64) -> Option<(u64, usize)> {
        let (held, middle) = (&self.brokers.get(&old)?.replicas, (bytes, i32::MIN, 0));
        let may_move = |&&(_, _, at): &&(u64, i32, usize)| self.may_move(at, old, new);
        let around = [held.range(middle..).find(may_move), held.range(..middle).rfind(may_move)];
        around.into_iter().flatten().map(|&(size, _, at)| (size, at)).min_by_key(|(size, _)| size.abs_diff(bytes))
    }

    pub(super) fn even_out_leaders(&mut self) {
        let mut led = BTreeMap::from_iter(self.brokers.keys().map(|&id| (id, BTreeSet::new())));
        for (at, partition) in self.partitions.iter().enumerate() {
            partition.to.first().and_then(|leader| led.get_mut(leader)).map(|all| all.insert(at));
        }
        loop {
            let mut ranked = Vec::from_iter(led.keys().copied());
            ranked.sort_by_key(|id| std::cmp::Reverse(led[id].len()));
            let Some(chain) = ranked.into_iter().find_map(|busy| self.find_handover_chain(&led, busy)) else { return };
            for (at, old, new) in chain {
                led.get_mut(&old).map(|all| all.remove(&at));
                led.entry(new).or_default().insert(at);
                self.partitions[at].to.sort_by_key(|&id| id != new);
            }
        }
    }

    /// The fewest handovers that take a leadership from `busy` and end at a broker with at least two fewer.
    fn find_handover_chain(
        &self,
        led: &BTreeMap<NodeId, BTreeSet<usize>>,
        busy: NodeId,
    ) -> Option<Vec<(usize, NodeId, NodeId)>> {
        let is_idle = |id: &NodeId| led[id].len() + 1 < led[&busy].len();
        let (mut queue, mut reached) = (VecDeque::from([(busy, Vec::new())]), BTreeSet::from([busy]));
        led.keys().find(|id| is_idle(id))?;
        while let Some((old, chain)) = queue.pop_front() {
            for (at, &new) in led[&old].iter().flat_map(|&at| self.partitions[at].to.iter().map(move |new| (at, new))) {
                if led.contains_key(&new) && reached.insert(new) {
                    let longer = [&chain[..], &[(at, old, new)]].concat();
                    if is_idle(&new) {
                        return Some(longer);
                    }
                    queue.push_back((new, longer));
                }
            }
        }
        None
    }
}
