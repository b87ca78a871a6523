//! A voter's judgement of which processes are alive. Every voter keeps one all the time, so a new controller acts on
//! evidence that it already has. A wrong verdict costs an election, and never a record.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_config::FailureTimeouts;
use floodmark_host::{Address, PauseAwareClock};
use floodmark_wire::IncarnationId;
use tokio::time::Instant;

/// A raised limit is halved again after this many session timeouts without cause.
const LIMIT_DECAY_SESSIONS: u32 = 60;

pub struct LivenessTracker {
    timers: FailureTimeouts,
    clock: PauseAwareClock,
    processes: BTreeMap<IncarnationId, TrackedProcess>,
}

struct TrackedProcess {
    address: Option<Address>,
    last_heartbeat_at: Instant,
    connection: HeartbeatConnection,
    /// The silence that it is allowed, and when that last changed.
    silence_limit: (Duration, Instant),
    applied_version: u64,
    /// The newest liveness check that it has answered.
    liveness_check: u64,
    /// When it was last level with this voter, or came closer.
    last_progress_at: Instant,
}

/// What has happened to a process's connection since it was last heard.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HeartbeatConnection {
    Open,
    /// That is only a hint: a proxy may have dropped it.
    Closed,
    Refused,
    /// It is open, and another process claims the same address. That may be a restart, or a copy with the same settings.
    Contested,
}

/// Whether a process is running right now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessPresence {
    Running,
    Gone,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LivenessStatus {
    Alive,
    Suspected,
    Silent,
    Gone,
}

impl LivenessTracker {
    pub fn new(timers: FailureTimeouts, now: Instant) -> Self {
        Self { timers, clock: timers.pause_aware_clock(now), processes: BTreeMap::new() }
    }

    /// Verdicts are as of the last tick. It forgets the processes that are long gone and no longer `is_registered`.
    pub fn tick(&mut self, now: Instant, is_registered: impl Fn(IncarnationId) -> bool) {
        self.clock.tick(now);
        let FailureTimeouts { session_timeout, extended_session_timeout: longest_silence, .. } = self.timers;
        self.processes.retain(|&id, process| now - process.last_heartbeat_at <= longest_silence || is_registered(id));
        for TrackedProcess { silence_limit: (limit, changed), .. } in self.processes.values_mut() {
            if now - *changed > LIMIT_DECAY_SESSIONS * session_timeout {
                (*limit, *changed) = (session_timeout.max(*limit / 2), now);
            }
        }
    }

    /// One process at a time listens on an address, so any other that did is dead, unless it goes on beating.
    pub fn record_connection(&mut self, id: IncarnationId, address: &Address, now: Instant) {
        let others = self.processes.iter_mut().filter(|(other, _)| **other != id).map(|(_, process)| process);
        for other in others.filter(|other| other.address.as_ref() == Some(address)) {
            other.connection = if matches!(other.connection, HeartbeatConnection::Open | HeartbeatConnection::Contested)
            {
                HeartbeatConnection::Contested
            } else {
                HeartbeatConnection::Refused
            };
        }
        self.process(id, now).address = Some(address.clone());
    }

    pub fn record_heartbeat(&mut self, id: IncarnationId, applied_version: u64, now: Instant) {
        let (heard, longest) = (self.process(id, now).last_heartbeat_at, self.timers.extended_session_timeout);
        let (silence, process) = (self.clock.observed_time_since(heard), self.process(id, now));
        // A little more patience would have spared it. A longer silence was a real outage, and teaches nothing.
        let (limit, _) = process.silence_limit;
        if limit < silence && silence <= 2 * limit {
            process.silence_limit = (longest.min(2 * limit), now);
        }
        (process.last_heartbeat_at, process.connection) = (now, HeartbeatConnection::Open);
        if applied_version > process.applied_version {
            (process.applied_version, process.last_progress_at) = (applied_version, now);
        }
    }

    /// For a voter that hears too few of the others to tell their silence from its own deafness.
    pub fn reset_silences(&mut self, now: Instant) {
        self.clock.reset(now);
    }

    /// Whether a process has long been stuck short of `version`. It could be given a partition and never know.
    pub fn is_stale(&mut self, id: IncarnationId, version: u64, now: Instant) -> bool {
        let process = self.process(id, now);
        if process.applied_version >= version {
            process.last_progress_at = now;
        }
        let progressed = process.last_progress_at;
        self.clock.observed_time_since(progressed) > self.timers.stall_timeout()
    }

    pub fn record_connection_closed(&mut self, id: IncarnationId) {
        self.change_connection_state(id, HeartbeatConnection::Open, HeartbeatConnection::Closed);
        self.change_connection_state(id, HeartbeatConnection::Contested, HeartbeatConnection::Refused);
    }

    /// Returns false if the process has been heard since its connection closed.
    pub fn record_connection_refused(&mut self, id: IncarnationId) -> bool {
        self.change_connection_state(id, HeartbeatConnection::Closed, HeartbeatConnection::Refused)
    }

    /// A process that another voter still hears is vouched for, and gets the longest silence.
    pub fn assess(&mut self, id: IncarnationId, is_vouched_for: bool, now: Instant) -> LivenessStatus {
        let FailureTimeouts { session_timeout, extended_session_timeout: longest_silence, heartbeat_interval, .. } =
            self.timers;
        let TrackedProcess { last_heartbeat_at: heard, connection: line, silence_limit: (limit, _), .. } =
            *self.process(id, now);
        let silence = self.clock.observed_time_since(heard);
        let is_replaced = line == HeartbeatConnection::Contested && silence > 3 * heartbeat_interval;
        if line == HeartbeatConnection::Refused || is_replaced || silence > longest_silence {
            LivenessStatus::Gone
        } else if silence > limit && !is_vouched_for {
            LivenessStatus::Silent
        } else if line == HeartbeatConnection::Closed || silence > (session_timeout + heartbeat_interval) / 2 {
            LivenessStatus::Suspected
        } else {
            LivenessStatus::Alive
        }
    }

    pub fn record_liveness_check(&mut self, id: IncarnationId, liveness_check: u64, now: Instant) {
        let process = self.process(id, now);
        process.liveness_check = process.liveness_check.max(liveness_check);
    }

    /// Whether this voter has ever had a connection from the process, or is it.
    pub fn has_seen(&self, id: IncarnationId) -> bool {
        self.processes.get(&id).is_some_and(|process| process.address.is_some() || process.applied_version > 0)
    }

    /// Only an answer to `liveness_check` proves that a process runs, since other beats may have been long on the way.
    pub fn presence(
        &mut self,
        id: IncarnationId,
        liveness_check: u64,
        is_vouched_for: bool,
        now: Instant,
    ) -> ProcessPresence {
        let verdict = self.assess(id, is_vouched_for, now);
        let process = self.process(id, now);
        if process.liveness_check >= liveness_check {
            ProcessPresence::Running
        } else if process.connection == HeartbeatConnection::Closed || verdict >= LivenessStatus::Silent {
            ProcessPresence::Gone
        } else {
            ProcessPresence::Unknown
        }
    }

    /// The metadata version that it gave, and when.
    pub fn last_heartbeat(&self, id: IncarnationId) -> Option<(u64, Instant)> {
        self.processes.get(&id).map(|process| (process.applied_version, process.last_heartbeat_at))
    }

    fn change_connection_state(
        &mut self,
        id: IncarnationId,
        from: HeartbeatConnection,
        to: HeartbeatConnection,
    ) -> bool {
        self.processes
            .get_mut(&id)
            .filter(|process| process.connection == from)
            .map(|process| process.connection = to)
            .is_some()
    }

    /// The clock of one that has never been heard starts when it is first asked about.
    fn process(&mut self, id: IncarnationId, now: Instant) -> &mut TrackedProcess {
        let limit = (self.timers.session_timeout, now);
        self.processes.entry(id).or_insert(TrackedProcess {
            address: None,
            last_heartbeat_at: now,
            connection: HeartbeatConnection::Open,
            silence_limit: limit,
            applied_version: 0,
            liveness_check: 0,
            last_progress_at: now,
        })
    }
}

#[cfg(test)]
mod tests {
    use floodmark_config::{NodeConfig, Properties};

    use super::*;

    const PROCESS: IncarnationId = IncarnationId(1);

    struct TestTracker(LivenessTracker, Instant);

    impl TestTracker {
        fn new() -> Self {
            let (timers, now) = (NodeConfig::new(&Properties::default()).unwrap().timeouts, Instant::now());
            Self(LivenessTracker::new(timers, now), now)
        }

        fn wait(&mut self, ms: u64) {
            self.1 += Duration::from_millis(ms);
            self.0.tick(self.1, |_| true);
        }

        /// The milliseconds from a heartbeat to `verdict`.
        fn time_to(&mut self, verdict: LivenessStatus, is_vouched_for: bool) -> u64 {
            self.0.record_heartbeat(PROCESS, 0, self.1);
            let mut has_come = |_: &u64| {
                self.wait(50);
                self.0.assess(PROCESS, is_vouched_for, self.1) >= verdict
            };
            (50..).step_by(50).find(&mut has_come).unwrap()
        }
    }

    #[test]
    fn silence_counts_only_while_the_voter_was_listening() {
        let mut watch = TestTracker::new();
        watch.0.record_heartbeat(PROCESS, 0, watch.1);
        watch.wait(60_000);
        assert_eq!(watch.0.assess(PROCESS, false, watch.1), LivenessStatus::Alive);
        assert_eq!(watch.time_to(LivenessStatus::Silent, false), 1050);
    }

    #[test]
    fn an_indirect_liveness_report_extends_the_limit_to_kafkas_timeout() {
        assert_eq!(TestTracker::new().time_to(LivenessStatus::Silent, true), 9050);
    }

    #[test]
    fn the_limit_doubles_after_each_false_suspicion_and_decays() {
        let mut watch = TestTracker::new();
        assert_eq!([(); 4].map(|()| watch.time_to(LivenessStatus::Silent, false)), [1050, 2050, 4050, 8050]);
        for _ in 0..3000 {
            watch.0.record_heartbeat(PROCESS, 0, watch.1);
            watch.wait(100);
        }
        assert_eq!(watch.time_to(LivenessStatus::Silent, false), 1050);
    }

    #[test]
    fn a_close_is_a_hint_and_a_refusal_or_a_successor_proves_death() {
        let TestTracker(mut liveness, now) = TestTracker::new();
        let address = Address::new("n1", 1);
        liveness.record_connection(PROCESS, &address, now);
        liveness.record_connection_closed(PROCESS);
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Suspected);
        assert!(liveness.record_connection_refused(PROCESS));
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Gone);
        liveness.record_heartbeat(PROCESS, 0, now);
        assert!(!liveness.record_connection_refused(PROCESS));
        liveness.record_connection(IncarnationId(2), &address, now);
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Alive);
        liveness.record_connection_closed(PROCESS);
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Gone);
    }
}
