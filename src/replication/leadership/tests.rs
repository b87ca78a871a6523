//! Tests of a leader's high watermark and ISR proposals, with made-up follower positions and times.

use std::collections::BTreeMap;
use std::time::Duration;

use super::LagLimits;
use floodmark_host::PauseAwareClock;
use floodmark_wire::{BrokerEpoch, PartitionEpoch};

use super::*;

const LEADER_END: Offset = Offset(10);
const LEADER_ENDS: LogEnds = log_ends(10, 0);

const fn log_ends(end: i64, flushed_end: i64) -> LogEnds {
    LogEnds { end: Offset(end), flushed_end: Offset(flushed_end) }
}

fn progress_of(id: i32, ends: LogEnds) -> FollowerProgress {
    FollowerProgress {
        broker: BrokerIdAndEpoch { id: NodeId(id), epoch: BrokerEpoch(5) },
        fetcher: FetcherId::InSync(0),
        log_ends: ends,
        cleaned: CleanedOffsets::default(),
        expired_end: Offset(0),
        leadership_check: 0,
    }
}

/// Broker 1 leads 1, 2 and 3, with a min ISR of 2.
fn partition_record(partition_epoch: i32, in_sync: &[i32]) -> Arc<Partition> {
    Arc::new(Partition {
        replicas: [1, 2, 3].map(NodeId).into(),
        leader: Some(NodeId(1)),
        partition_epoch: PartitionEpoch(partition_epoch),
        in_sync_replicas: in_sync.iter().copied().map(NodeId).collect(),
        min_isr: 2,
        ..Partition::default()
    })
}

fn leadership_with(in_sync: &[i32], ends: [i64; 2], now: Instant) -> Leadership {
    let mut leadership = Leadership::new(partition_record(0, in_sync), Offset(0), now, PlantedBugs::default());
    for (id, end) in (2..).zip(ends) {
        leadership.record_progress(progress_of(id, log_ends(end, 0)), LEADER_END, now);
    }
    leadership
}

/// Runs a review `seconds` after `start`. The followers in `heard` have just sent a request, and the others have been
/// silent since `start`.
fn review(
    leadership: &mut Leadership,
    leader_ends: LogEnds,
    start: Instant,
    seconds: f64,
    heard: &[i32],
) -> Option<PartitionChangeCause> {
    review_under_load(leadership, leader_ends, start, seconds, heard, &RecentDelays::default())
}

/// The delays that the leader's broker has lately seen, in any partition.
#[derive(Default)]
struct RecentDelays {
    leader_flush: Duration,
    follower_lags: BTreeMap<NodeId, Duration>,
}

fn review_under_load(
    leadership: &mut Leadership,
    leader_ends: LogEnds,
    start: Instant,
    seconds: f64,
    heard: &[i32],
    recent: &RecentDelays,
) -> Option<PartitionChangeCause> {
    let now = start + Duration::from_secs_f64(seconds);
    let mut clock = PauseAwareClock::new(Duration::MAX, start);
    clock.tick(now);
    let [silent, slow, longest] = [1, 10, 30].map(Duration::from_secs);
    let context = ReviewContext {
        clock: &clock,
        limits: LagLimits {
            when_silent: silent,
            when_silent_after_handover: silent / 3,
            when_silent_under_load: 5 * silent,
            when_slow: slow,
            when_needed_in_isr: longest,
        },
        session_timeout: silent,
        follower_last_seen: &BTreeMap::from_iter(heard.iter().map(|&id| ((NodeId(id), FetcherId::InSync(0)), now))),
        is_active: &|_| true,
        has_lost_controller: false,
        leader_flush_delay: recent.leader_flush,
        recent_lags: &recent.follower_lags,
    };
    leadership.review(leader_ends, Offset(0), false, &context)
}

#[test]
fn a_replica_counts_from_its_proposal_until_its_removal_commits() {
    let now = Instant::now();
    let mut leadership = leadership_with(&[1, 2], [10, 4], now);
    assert_eq!(leadership.high_watermark(LEADER_ENDS), Some(LEADER_END));
    assert!(leadership.propose_additions(Offset(4), now, |_| true));
    assert_eq!(leadership.high_watermark(LEADER_ENDS), Some(Offset(4)));

    leadership.update(partition_record(1, &[1, 2, 3]), Offset(0), Instant::now());
    assert_eq!(review(&mut leadership, LEADER_ENDS, now, 60.0, &[2]), Some(PartitionChangeCause::FollowersLag));
    leadership.update(partition_record(1, &[1, 2, 3]), Offset(0), Instant::now());
    assert_eq!(leadership.high_watermark(LEADER_ENDS), Some(Offset(4)));
    leadership.update(partition_record(2, &[1, 2]), Offset(0), Instant::now());
    assert_eq!(leadership.high_watermark(LEADER_ENDS), Some(LEADER_END));
}

#[test]
fn the_high_watermark_stands_still_under_the_minimum_whatever_is_proposed() {
    let now = Instant::now();
    let mut leadership = leadership_with(&[1], [10, 10], now);
    assert!(leadership.propose_additions(LEADER_END, now, |_| true));
    assert_eq!(leadership.high_watermark(LEADER_ENDS), None);
}

#[test]
fn a_follower_joins_only_from_the_start_of_the_epoch() {
    let now = Instant::now();
    let mut leadership = Leadership::new(partition_record(0, &[1, 2]), LEADER_END, now, PlantedBugs::default());
    leadership.record_progress(progress_of(3, log_ends(5, 0)), LEADER_END, now);
    assert!(!leadership.propose_additions(Offset(5), now, |_| true));
    leadership.record_progress(progress_of(3, LEADER_ENDS), LEADER_END, now);
    assert!(leadership.propose_additions(Offset(5), now, |_| true));
}

#[test]
fn an_earlier_broker_epoch_or_an_old_connection_changes_nothing() {
    let now = Instant::now();
    let mut leadership = leadership_with(&[1, 2, 3], [10, 3], now);
    let earlier = FollowerProgress {
        broker: BrokerIdAndEpoch { id: NodeId(3), epoch: BrokerEpoch(4) },
        ..progress_of(3, LEADER_ENDS)
    };
    assert!(!leadership.record_progress(earlier, LEADER_END, now));
    leadership.record_progress(progress_of(3, log_ends(1, 0)), LEADER_END, now);
    assert_eq!(leadership.high_watermark(LEADER_ENDS), Some(Offset(3)));
}

#[test]
fn lag_is_counted_from_when_data_began_to_wait() {
    let start = Instant::now();
    let mut leadership = leadership_with(&[1, 2, 3], [10, 10], start);
    let append = start + Duration::from_secs(100);
    let leader_ends = log_ends(11, 0);
    assert!(leadership.needs_no_review(LEADER_ENDS));
    leadership.before_append(LEADER_END, append);
    leadership.record_progress(progress_of(2, leader_ends), leader_ends.end, append);
    assert_eq!(review(&mut leadership, leader_ends, start, 100.9, &[2]), None);
    assert_eq!(review(&mut leadership, leader_ends, start, 101.1, &[2]), Some(PartitionChangeCause::FollowersLag));
    assert_eq!(leadership.proposal().unwrap().remove, [NodeId(3)]);
}

#[test]
fn a_silent_follower_gets_one_second_a_slow_one_ten_and_the_last_one_thirty() {
    let now = Instant::now();
    let seconds_until_dropped = |in_sync: &[i32], heard: &[i32]| {
        let mut leadership = leadership_with(in_sync, [0, 0], now);
        leadership.record_progress(
            progress_of(3, if in_sync.contains(&3) { LEADER_ENDS } else { log_ends(0, 0) }),
            LEADER_END,
            now,
        );
        (0..).find(|&seconds| review(&mut leadership, LEADER_ENDS, now, f64::from(seconds) + 0.1, heard).is_some())
    };
    assert_eq!(seconds_until_dropped(&[1, 2, 3], &[3]), Some(1));
    assert_eq!(seconds_until_dropped(&[1, 2, 3], &[2, 3]), Some(10));
    assert_eq!(seconds_until_dropped(&[1, 2], &[3]), Some(30));
}

#[test]
fn in_durable_mode_only_what_is_flushed_everywhere_commits_and_the_leader_counts_too() {
    let now = Instant::now();
    let mut leadership = leadership_with(&[1, 2], [10, 10], now);
    leadership.requires_flush = true;
    assert!(leadership.update_flush_directive(LEADER_ENDS));
    leadership.record_progress(progress_of(2, log_ends(10, 7)), LEADER_END, now);
    assert_eq!([5, 10].map(|flushed| leadership.high_watermark(log_ends(10, flushed))), [5, 7].map(Offset).map(Some));
    leadership.record_progress(progress_of(3, log_ends(10, 6)), LEADER_END, now);
    assert!(!leadership.propose_additions(Offset(7), now, |_| true));
}

#[test]
fn other_values_of_flush_messages_hold_back_only_the_write_that_reaches_them() {
    let mut leadership = leadership_with(&[1, 2, 3], [10, 10], Instant::now());
    leadership.flush_messages = 11;
    assert!(!leadership.update_flush_directive(LEADER_ENDS));
    assert_eq!(leadership.high_watermark(LEADER_ENDS), Some(LEADER_END));
    assert!(leadership.update_flush_directive(log_ends(11, 0)));
    assert_eq!(leadership.high_watermark(log_ends(11, 11)), Some(Offset(0)));
}

#[test]
fn a_follower_that_is_only_as_slow_as_its_leader_stays_in_the_isr() {
    let start = Instant::now();
    let seconds_until_dropped = |leader_ends: LogEnds, leader_flush_seconds| {
        let mut leadership = leadership_with(&[1, 2, 3], [0, 0], start);
        leadership.partition = Arc::new(Partition { is_durable: true, ..Partition::clone(&leadership.partition) });
        leadership.requires_flush = true;
        leadership.update_flush_directive(leader_ends);
        let recent = RecentDelays { leader_flush: Duration::from_secs(leader_flush_seconds), ..Default::default() };
        (0..100).find(|&seconds| {
            let seconds = f64::from(seconds) + 0.1;
            review_under_load(&mut leadership, leader_ends, start, seconds, &[2, 3], &recent).is_some()
        })
    };
    assert_eq!(seconds_until_dropped(log_ends(10, 10), 0), Some(10));
    assert_eq!(seconds_until_dropped(log_ends(10, 10), 12), Some(58));
    assert_eq!(seconds_until_dropped(log_ends(10, 0), 0), None, "the leader has not flushed either");
}

#[test]
fn a_follower_gets_as_much_more_time_as_the_other_follower_has_lately_needed() {
    let start = Instant::now();
    let seconds_until_dropped = |lagging: i32, lag_seconds, heard: &[i32]| {
        let mut leadership = leadership_with(&[1, 2, 3], [0, 10], start);
        let follower_lags = [(NodeId(lagging), Duration::from_secs(lag_seconds))].into();
        let recent = RecentDelays { follower_lags, ..Default::default() };
        (0..100).find(|&seconds| {
            review_under_load(&mut leadership, LEADER_ENDS, start, f64::from(seconds) + 0.1, heard, &recent).is_some()
        })
    };
    assert_eq!(seconds_until_dropped(3, 8, &[2, 3]), Some(18));
    assert_eq!(seconds_until_dropped(3, 2, &[3]), Some(3));
    assert_eq!(seconds_until_dropped(3, 8, &[3]), Some(5));
    assert_eq!(seconds_until_dropped(3, 25, &[2, 3]), Some(30));
    assert_eq!(seconds_until_dropped(2, 8, &[2, 3]), Some(10), "its own lag is no excuse");
}
