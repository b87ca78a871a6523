//! The task that makes a broker's time-based replication decisions: it reviews the ISRs that may need to change, and
//! decides whether the broker is isolated from the cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_metadata::BrokerState;
use floodmark_wire::NodeId;
use tokio::time::{Instant, sleep_until};

use crate::ReplicaManager;
use crate::contacts::replication_peers;
use crate::leadership::{LagLimits, ReviewContext};
use crate::recent_delay::RecentDelay;

/// Runs a review several times in each session timeout, for as long as the broker runs.
pub async fn run(replicas: ReplicaManager) {
    let context = &replicas.context;
    let timeouts = context.timeouts();
    let limits = LagLimits::new(context.control.config.replication, timeouts.session_timeout);
    let mut clock = timeouts.pause_aware_clock(Instant::now());
    let period = (2 * timeouts.tick_interval()).min(limits.when_silent / 4).max(Duration::from_millis(1));
    // The result of `replication_peers`, which walks every partition, and the metadata version that it is for.
    let mut cached_peers = None;
    let mut follower_lags = BTreeMap::<NodeId, RecentDelay>::new();
    loop {
        sleep_until(context.host.next_tick(period)).await;
        let now = Instant::now();
        clock.tick(now);
        let recent_lags = BTreeMap::from_iter(follower_lags.iter_mut().map(|(&id, lag)| (id, lag.longest(now))));
        let contacts = context.contacts.lock().clone();
        let image = replicas.image();
        let health = context.control.health.view().clone();
        let review_context = ReviewContext {
            clock: &clock,
            limits,
            session_timeout: timeouts.session_timeout,
            follower_last_seen: &contacts.follower_last_seen,
            is_active: &|id| image.active_broker(id).is_some(),
            has_lost_controller: health.has_lost_controller,
            leader_flush_delay: context.flush_delay.lock().longest(now),
            recent_lags: &recent_lags,
        };
        for replica in replicas.take_marked(&context.needs_review) {
            replica.handle_locked(|locked, context| {
                locked.schedule.is_marked_for_review = false;
                let Ok((leader, local)) = locked.state.leader_mut(None) else { return };
                leader.leadership.sample_lags(local.ends(), now, &review_context, |id, lag| {
                    follower_lags.entry(id).or_insert_with(|| RecentDelay::new(now)).observe(lag, now);
                });
                leader.on_review(local, &review_context, context);
            });
        }

        let is_heard = |id| {
            contacts
                .peer_last_seen
                .get(&id)
                .is_some_and(|&at| clock.observed_time_since(at) <= timeouts.isolation_timeout())
        };
        cached_peers.take_if(|(version, _)| *version != image.version);
        // Silent voters alone do not show isolation: if only the quorum is down, the brokers still hear each other. The
        // cache stays valid meanwhile, since the image cannot change without a controller.
        let is_in_minority = health.is_voter_majority_silent && {
            let (_, peers) =
                cached_peers.get_or_insert_with(|| (image.version, replication_peers(&image, context.broker.id)));
            peers.as_ref().is_some_and(|peers| {
                let heard_count = peers.iter().filter(|&&id| is_heard(id)).count();
                2 * heard_count < peers.len().max(1)
            })
        };
        let is_unregistered =
            context.broker.find_registration(&image).is_ok_and(|broker| broker.state == BrokerState::Unregistered);
        // With a stuck control thread the broker sends no heartbeats, and would not learn that another broker has taken
        // over its partitions.
        let is_control_stuck =
            context.control.watchdog.is_control_stuck(&clock, timeouts) && image.active_brokers().nth(1).is_some();
        let is_fenced_without_controller = health.has_lost_controller && health.inactive.contains(&context.broker);
        let is_isolated = is_unregistered || is_control_stuck || is_in_minority || is_fenced_without_controller;
        let has_changed = context.is_isolated.send_if_different(is_isolated);
        if !has_changed {
            continue;
        }
        if is_unregistered {
            tracing::info!("this broker has been unregistered, and serves no clients until it restarts");
        } else if is_control_stuck {
            tracing::warn!("this broker's control thread is stuck, so it refuses its clients' requests");
        } else if is_isolated {
            tracing::warn!("this broker is isolated from the cluster, and refuses its clients' requests");
        } else {
            tracing::info!("this broker is in contact with the cluster again");
        }
    }
}
