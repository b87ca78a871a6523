//! Confirming that this broker is still a partition's leader, before it gives a response that must not be stale.
//!
//! The leader sends its followers a new check number. A follower that echoes the number was still in the leader's epoch
//! after the check began, so it had not been elected. Where that proves too little or takes too long, the controller is
//! asked instead. A leader lease would depend on clocks, and would delay every failover by its length.

use std::collections::BTreeSet;

use floodmark_metadata::MetadataImage;
use floodmark_wire::{LeaderEpoch, PartitionId};
use futures_util::future::{OptionFuture, join_all};
use tokio::time::{sleep, timeout};

use crate::{Replica, ReplicaManager, Waiter};

/// Starts one replica's check. Returns the epoch in which it leads, and a waiter for its followers' confirmation if
/// that would prove anything. `None` if the replica is not the leader.
fn start_check(replica: &Replica, image: &MetadataImage) -> Option<(LeaderEpoch, Option<Waiter>)> {
    replica.handle_locked(|locked, context| {
        let (leader, local) = locked.state.leader_mut(None).ok()?;
        let milestone = leader.start_leadership_check(local, image, context);
        Some((leader.epoch(), milestone.is_some().then(|| locked.waiting.wait_for(milestone))))
    })
}

impl ReplicaManager {
    /// Checks this broker's leadership of `partitions`, and returns the ones that another broker may have led when this
    /// was called. Gives up after two session timeouts.
    pub async fn unconfirmed_leaderships(
        &self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> BTreeSet<PartitionId> {
        let mut unconfirmed = BTreeSet::from_iter(partitions);
        let replicas = Vec::from_iter(unconfirmed.iter().filter_map(|&id| self.get(id)));
        if replicas.is_empty() {
            return unconfirmed;
        }
        let timeouts = self.context.timeouts();
        let image = self.image();
        let checks: Vec<_> = replicas.iter().map(|replica| start_check(replica, &image)).collect();
        let can_followers_confirm =
            checks.iter().all(|check| check.as_ref().is_none_or(|(_, waiter)| waiter.is_some()));
        let epochs: Vec<_> = checks.iter().map(|check| check.as_ref().map(|&(epoch, _)| epoch)).collect();
        let mut is_confirmed = vec![false; replicas.len()];
        let by_followers = join_all(checks.into_iter().zip(&mut is_confirmed).map(async |(check, is_confirmed)| {
            let Some((_, waiter)) = check else { return };
            match OptionFuture::from(waiter.map(Waiter::wait)).await {
                Some(Ok(())) => *is_confirmed = true,
                // The followers cannot confirm this partition, so only the controller can end the wait.
                _ => std::future::pending().await,
            }
        }));
        let by_controller = async {
            // The followers usually confirm within a tick, which saves the request to the controller.
            if can_followers_confirm {
                sleep(timeouts.tick_interval()).await;
            }
            self.context.controller_client.newest_image(self.watch_image()).await.is_ok()
        };
        // Yields whether the replicas now have all the metadata that was committed before the check.
        let either = async {
            tokio::select! {
                biased;
                _ = by_followers => false,
                is_up_to_date = by_controller => is_up_to_date,
            }
        };
        let is_up_to_date = timeout(2 * timeouts.session_timeout, either).await.unwrap_or(false);
        for ((replica, epoch), is_confirmed) in replicas.iter().zip(epochs).zip(is_confirmed) {
            let is_confirmed_by_controller = is_up_to_date && epoch.is_some() && replica.leading_epoch() == epoch;
            if is_confirmed || is_confirmed_by_controller {
                unconfirmed.remove(&replica.id());
            }
        }
        unconfirmed
    }
}
