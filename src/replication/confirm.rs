//! Making sure that a leader still is one, before it gives an answer that must not be stale.
//!
//! A lease would make that depend on clocks, and would delay every failover by its length.

use std::sync::Arc;

use floodmark_wire::ErrorCode;
use futures_util::future::{OptionFuture, join_all};
use tokio::time::{sleep, timeout};

use crate::{Replica, Replicas};

impl Replicas {
    /// Succeeds for each replica that had no successor when this was called.
    pub async fn confirm_leadership(&self, replicas: &[Arc<Replica>]) -> Vec<Result<(), ErrorCode>> {
        let (timers, image) = (self.shared.timers(), self.image());
        let calls: Vec<_> = replicas.iter().map(|replica| replica.call_roll(&image)).collect();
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
                sleep(timers.tick()).await;
            }
            let Ok(version) = self.shared.link.newest_version().await else { return false };
            self.images().wait_until(|image| image.version >= version).await;
            true
        };
        let either = async {
            tokio::select! {
                biased;
                _ = by_followers => false,
                is_up_to_date = by_controller => is_up_to_date,
            }
        };
        let is_up_to_date = timeout(2 * timers.session_timeout, either).await.unwrap_or(false);
        let outcome = |((replica, epoch), is_confirmed): ((&Arc<Replica>, Option<_>), bool)| {
            let still_leads = is_up_to_date && epoch.is_some() && replica.leading_epoch() == epoch;
            if is_confirmed || still_leads { Ok(()) } else { Err(ErrorCode::NotLeaderOrFollower) }
        };
        replicas.iter().zip(epochs).zip(is_confirmed).map(outcome).collect()
    }
}
