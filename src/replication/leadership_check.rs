//! Making sure that a leader still is one, before it gives an answer that must not be stale.
//!
//! A lease would make that depend on clocks, and would delay every failover by its length.

use std::collections::BTreeSet;

use floodmark_wire::PartitionId;
use futures_util::future::{OptionFuture, join_all};
use tokio::time::{sleep, timeout};

use crate::ReplicaManager;

impl ReplicaManager {
    /// Those of `partitions` that another broker may have led when this was called.
    pub async fn unconfirmed_leaderships(
        &self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> BTreeSet<PartitionId> {
        let mut unconfirmed = BTreeSet::from_iter(partitions);
        let replicas = Vec::from_iter(unconfirmed.iter().filter_map(|&id| self.get(id)));
        if replicas.is_empty() {
            return unconfirmed;
        }
        let (timers, image) = (self.context.timers(), self.image());
        let calls: Vec<_> = replicas.iter().map(|replica| replica.start_leadership_check(&image)).collect();
        let has_witnesses = calls.iter().all(|call| call.as_ref().is_none_or(|(_, answer)| answer.is_some()));
        let epochs: Vec<_> = calls.iter().map(|call| call.as_ref().map(|&(epoch, _)| epoch)).collect();
        let mut is_confirmed = vec![false; replicas.len()];
        let by_followers = join_all(calls.into_iter().zip(&mut is_confirmed).map(async |(call, is_confirmed)| {
            let Some((_, answer)) = call else { return };
            match OptionFuture::from(answer).await {
                Some(Ok(())) => *is_confirmed = true,
                _ => std::future::pending().await,
            }
        }));
        let by_controller = async {
            if has_witnesses {
                sleep(timers.tick_interval()).await;
            }
            self.context.controller_client.newest_image(self.watch_image()).await.is_ok()
        };
        let either = async {
            tokio::select! {
                biased;
                _ = by_followers => false,
                is_up_to_date = by_controller => is_up_to_date,
            }
        };
        let is_up_to_date = timeout(2 * timers.session_timeout, either).await.unwrap_or(false);
        for ((replica, epoch), is_confirmed) in replicas.iter().zip(epochs).zip(is_confirmed) {
            if is_confirmed || (is_up_to_date && epoch.is_some() && replica.leading_epoch() == epoch) {
                unconfirmed.remove(&replica.id());
            }
        }
        unconfirmed
    }
}
