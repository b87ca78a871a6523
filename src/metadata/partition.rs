//! Queries on a partition's metadata, and the rules that move replicas between its sets of election candidates.

use floodmark_wire::NodeId;

use crate::Partition;

impl Partition {
    pub fn is_under_min_isr(&self) -> bool {
        self.in_sync_replicas.len() < self.min_isr as usize
    }

    /// Whether the ISR is smaller than the replication factor. As in Kafka, a replica that a reassignment is adding
    /// does not count as missing.
    pub fn is_under_replicated(&self) -> bool {
        self.in_sync_replicas.len() < self.original_replicas().len()
    }

    /// Whether `id` could be elected without comparing logs, and so must hold every committed record.
    pub fn is_electable(&self, id: NodeId) -> bool {
        self.in_sync_replicas.contains(&id) || self.eligible_replicas.contains(&id)
    }

    /// Whether `id` could win an election that is not unclean, with or without comparing logs.
    pub fn is_clean_election_candidate(&self, id: NodeId) -> bool {
        self.is_electable(id) || self.last_known_replicas.contains(&id)
    }

    /// The replicas as they were before the current reassignment. Without one, these are the replicas.
    pub fn original_replicas(&self) -> &[NodeId] {
        self.reassignment.as_ref().map_or(&self.replicas, |reassignment| &reassignment.original)
    }

    /// The replicas as they will be after the current reassignment. Without one, these are the replicas.
    pub fn target_replicas(&self) -> &[NodeId] {
        self.reassignment.as_ref().map_or(&self.replicas, |reassignment| &reassignment.target)
    }

    /// Whether `id` is a replica only because of a reassignment that has not finished.
    pub fn is_adding_replica(&self, id: NodeId) -> bool {
        self.replicas.contains(&id) && !self.original_replicas().contains(&id)
    }

    pub fn adding_replicas(&self) -> Vec<NodeId> {
        self.target_replicas().iter().copied().filter(|&id| self.is_adding_replica(id)).collect()
    }

    pub fn removing_replicas(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|id| !self.target_replicas().contains(id)).collect()
    }

    /// Says what a partition with no leader is waiting for, in words that complete "it waits …".
    pub fn describe_wait_for_leader(&self) -> String {
        let list = |ids: &[NodeId], separator| ids.iter().map(NodeId::to_string).collect::<Vec<_>>().join(separator);
        match (&self.eligible_replicas[..], &self.last_known_replicas[..]) {
            ([], []) => "for an unclean election, since every complete replica has lost data".to_owned(),
            ([], last_known) => format!("for a report of the log end from broker {}", list(last_known, " and ")),
            (eligible, _) => format!("for broker {}", list(eligible, " or ")),
        }
    }

    /// Sets the ISR. While it is smaller than `min_isr` the high watermark stands still, so the replicas that leave it
    /// stay eligible (KIP-966). Once it is large enough, no replica outside it is a candidate any more.
    pub(crate) fn set_in_sync_replicas(&mut self, members: Vec<NodeId>) {
        let former = std::mem::replace(&mut self.in_sync_replicas, members);
        self.eligible_replicas.extend(former);
        let is_high_watermark_frozen = self.is_under_min_isr();
        for candidates in [&mut self.eligible_replicas, &mut self.last_known_replicas, &mut self.intact_replicas] {
            candidates.retain(|id| is_high_watermark_frozen && !self.in_sync_replicas.contains(id));
        }
    }

    /// Removes `id` from the leadership and from every set of candidates, because it is known to lack committed
    /// records.
    pub(crate) fn disqualify(&mut self, id: NodeId) {
        if self.leader == Some(id) {
            self.leader = None;
        }
        for members in self.candidate_sets() {
            members.retain(|member| *member != id);
        }
    }

    /// Forgets every candidate outside the ISR, because none can be assumed to hold every committed record any more.
    pub(crate) fn clear_candidates_outside_isr(&mut self) {
        self.eligible_replicas.clear();
        self.last_known_replicas.clear();
        self.intact_replicas.clear();
    }

    fn candidate_sets(&mut self) -> [&mut Vec<NodeId>; 4] {
        [
            &mut self.in_sync_replicas,
            &mut self.eligible_replicas,
            &mut self.last_known_replicas,
            &mut self.intact_replicas,
        ]
    }
}
