//! Who may lead a partition, and how that set changes.

use floodmark_wire::NodeId;

use crate::Partition;

impl Partition {
    pub fn is_under_min_isr(&self) -> bool {
        self.in_sync_replicas.len() < self.min_isr as usize
    }

    /// As in Kafka, a replica that a reassignment is adding is not missed.
    pub fn is_under_replicated(&self) -> bool {
        self.in_sync_replicas.len() < self.original_replicas().len()
    }

    /// Whether `id` could be elected without further proof, and so must hold every committed record.
    pub fn is_electable(&self, id: NodeId) -> bool {
        self.in_sync_replicas.contains(&id) || self.eligible_replicas.contains(&id)
    }

    /// Whether `id` counts for anything in an election that is not unclean.
    pub fn is_clean_election_candidate(&self, id: NodeId) -> bool {
        self.is_electable(id) || self.last_known_replicas.contains(&id)
    }

    /// The replicas as they were before the reassignment, if there is one.
    pub fn original_replicas(&self) -> &[NodeId] {
        self.reassignment.as_ref().map_or(&self.replicas, |moving| &moving.original)
    }

    /// The replicas as they will be after it.
    pub fn target_replicas(&self) -> &[NodeId] {
        self.reassignment.as_ref().map_or(&self.replicas, |moving| &moving.target)
    }

    /// Whether a reassignment has made `id` a replica, and has not finished.
    pub fn is_adding_replica(&self, id: NodeId) -> bool {
        self.replicas.contains(&id) && !self.original_replicas().contains(&id)
    }

    pub fn adding_replicas(&self) -> Vec<NodeId> {
        self.target_replicas().iter().copied().filter(|&id| self.is_adding_replica(id)).collect()
    }

    pub fn removing_replicas(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|id| !self.target_replicas().contains(id)).collect()
    }

    /// For a partition with no leader: completes "it waits …".
    pub fn describe_wait_for_leader(&self) -> String {
        let list = |ids: &[NodeId], joint| ids.iter().map(NodeId::to_string).collect::<Vec<_>>().join(joint);
        match (&self.eligible_replicas[..], &self.last_known_replicas[..]) {
            ([], []) => "for an unclean election, since every complete replica has lost data".to_owned(),
            ([], last_known) => format!("for the log of broker {}", list(last_known, " and ")),
            (eligible, _) => format!("for broker {}", list(eligible, " or ")),
        }
    }

    /// Those that leave stay eligible for as long as the high watermark stands still (KIP-966).
    pub(crate) fn set_in_sync_replicas(&mut self, members: Vec<NodeId>) {
        let former = std::mem::replace(&mut self.in_sync_replicas, members);
        self.eligible_replicas.extend(former);
        let is_frozen = self.is_under_min_isr();
        for outsiders in [&mut self.eligible_replicas, &mut self.last_known_replicas, &mut self.intact_replicas] {
            outsiders.retain(|id| is_frozen && !self.in_sync_replicas.contains(id));
        }
    }

    /// For when `id` is known to lack committed records.
    pub(crate) fn disqualify(&mut self, id: NodeId) {
        self.leader.take_if(|leader| *leader == id);
        for members in self.candidate_sets() {
            members.retain(|member| *member != id);
        }
    }

    /// For when the replicas outside the ISR can no longer be assumed to hold every committed record.
    pub(crate) fn clear_candidates_outside_isr(&mut self) {
        self.candidate_sets().into_iter().skip(1).for_each(Vec::clear);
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
