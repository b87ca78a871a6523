//! Describing the quorum as its leader sees it, for DescribeQuorum and the console.

use floodmark_raft::{QuorumProgress, QuorumStatus, VoterId};
use floodmark_wire::{DirectoryId, NodeId};

use crate::{QuorumMember, QuorumReport, Voter};

impl Voter {
    pub(crate) fn describe(&self) -> QuorumReport {
        let QuorumStatus { term, addresses, .. } = self.quorum.status().borrow().clone();
        let me = self.quorum.voter();
        let QuorumProgress { committed_end, log_ends, time_since_response } = self.quorum.progress();
        let image = self.control.metadata.image();
        let member = |(voter, address): (&VoterId, &String)| QuorumMember {
            id: NodeId(voter.node),
            directory: DirectoryId(voter.directory),
            address: if *voter == me { Some(self.address.clone()) } else { self.control.address_of(*voter, address) },
            log_end: log_ends.get(voter).copied(),
            silence: if *voter == me { Some(Default::default()) } else { time_since_response.get(voter).copied() },
            release: self.releases.lock().get(&NodeId(voter.node)).cloned(),
        };
        let voters = self.quorum.stable_voters();
        let (voting, learners): (Vec<_>, Vec<_>) = addresses.iter().partition(|(id, _)| voters.contains(id));
        // A broker outside the quorum has no Raft log. It is shown as many entries behind as it is metadata versions.
        let non_members =
            image.registered_brokers().filter(|broker| addresses.keys().all(|voter| voter.node != broker.id.0));
        let non_members = non_members.map(|broker| {
            let (version, silence) = self.failure_detector.last_heartbeat(broker.incarnation).unzip();
            let log_end = version.map(|version| committed_end.saturating_sub(image.version.saturating_sub(version)));
            let directory = broker.directories.first().copied().unwrap_or_default();
            QuorumMember { id: broker.id, directory, address: None, log_end, silence, release: None }
        });
        let voters = voting.into_iter().map(member).collect();
        let observers = learners.into_iter().map(member).chain(non_members).collect();
        let listener_name =
            self.control.config.listeners.controller.first().map(|first| first.name.clone()).unwrap_or_default();
        QuorumReport { leader: NodeId(me.node), term, committed_end, listener_name, voters, observers }
    }
}
