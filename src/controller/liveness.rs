//! The rules by which a voter decides which processes are alive. The caller passes in the time, and nothing here does
//! I/O.
//!
//! Every voter tracks liveness all the time, so a new controller acts on evidence that it already has. A wrong
//! conclusion costs an election, and never a record.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::FailureTimeouts;
use floodmark_host::{Address, PauseAwareClock};
use floodmark_wire::IncarnationId;
use tokio::time::Instant;

/// A raised silence limit is halved after this many session timeouts in which it has not changed.
const LIMIT_DECAY_SESSIONS: u32 = 60;

/// What one voter has seen of each process that sends it heartbeats.
pub struct LivenessTracker {
    timeouts: FailureTimeouts,
    clock: PauseAwareClock,
    processes: BTreeMap<IncarnationId, TrackedProcess>,
}

/// One incarnation of a node.
struct TrackedProcess {
    /// The address that the process listens on. `None` until it has connected.
    address: Option<Address>,
    last_heartbeat_at: Instant,
    connection: HeartbeatConnection,
    /// How long the process may be silent, and when that limit last changed. It starts at the session timeout.
    silence_limit: (Duration, Instant),
    /// The highest metadata version that the process has reported having applied.
    applied_version: u64,
    /// The newest liveness check that the process has echoed.
    liveness_check: u64,
    /// Whether the last heartbeat came through another voter.
    is_relayed: bool,
    /// When the process last had all the metadata that this voter has, or applied a newer version.
    last_progress_at: Instant,
}

/// What has happened to a process's heartbeat connection since its last heartbeat.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HeartbeatConnection {
    Open,
    /// The connection has closed. That is only a hint of death, since a proxy may have dropped it.
    Closed,
    /// The connection has closed, and the process no longer listens on its address. It is dead.
    Refused,
    /// The connection is open, and another process claims the same address. That may be a restart, or a copy of the
    /// node with the same settings.
    Contested,
}

/// Whether a process is running right now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessPresence {
    Running,
    NotRunning,
    Unknown,
}

/// A voter's assessment of a process, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LivenessStatus {
    Alive,
    /// The process's connection has closed or its heartbeats are late. It is not fenced for that.
    Suspected,
    /// The process has been silent for longer than its limit, and no other voter reports it alive.
    Silent,
    /// The process is known to be dead, or has been silent for the extended session timeout.
    Dead,
}

impl LivenessTracker {
    pub fn new(timeouts: FailureTimeouts, now: Instant) -> Self {
        Self { timeouts, clock: timeouts.pause_aware_clock(now), processes: BTreeMap::new() }
    }

    /// Advances the clock, which every assessment measures silence by. Also lowers the silence limits that are due for
    /// it, and forgets the processes that are long gone and fail `is_registered`.
    pub fn tick(&mut self, now: Instant, is_registered: impl Fn(IncarnationId) -> bool) {
        self.clock.tick(now);
        let FailureTimeouts { session_timeout, extended_session_timeout, .. } = self.timeouts;
        self.processes
            .retain(|&id, process| now - process.last_heartbeat_at <= extended_session_timeout || is_registered(id));
        for TrackedProcess { silence_limit: (limit, changed_at), .. } in self.processes.values_mut() {
            if now - *changed_at > LIMIT_DECAY_SESSIONS * session_timeout {
                *limit = session_timeout.max(*limit / 2);
                *changed_at = now;
            }
        }
    }

    /// Records a new heartbeat connection. Only one process at a time can listen on an address, so any other process
    /// with this address is dead, unless its heartbeats go on.
    pub fn record_connection(&mut self, id: IncarnationId, address: &Address, now: Instant) {
        let others = self.processes.iter_mut().filter(|(other, _)| **other != id).map(|(_, process)| process);
        for other in others.filter(|other| other.address.as_ref() == Some(address)) {
            other.connection = match other.connection {
                HeartbeatConnection::Open | HeartbeatConnection::Contested => HeartbeatConnection::Contested,
                HeartbeatConnection::Closed | HeartbeatConnection::Refused => HeartbeatConnection::Refused,
            };
        }
        self.process(id, now).address = Some(address.clone());
    }

    pub fn record_heartbeat(&mut self, id: IncarnationId, applied_version: u64, now: Instant) {
        let last_heartbeat_at = self.process(id, now).last_heartbeat_at;
        let max_limit = self.timeouts.extended_session_timeout;
        let silence = self.clock.observed_time_since(last_heartbeat_at);
        let process = self.process(id, now);
        // If twice the limit would have avoided a false alarm, double it, so that a process with pauses is not fenced
        // again and again. A longer silence was a real outage, and leaves the limit alone.
        let (limit, _) = process.silence_limit;
        if limit < silence && silence <= 2 * limit {
            process.silence_limit = (max_limit.min(2 * limit), now);
        }
        process.last_heartbeat_at = now;
        process.connection = HeartbeatConnection::Open;
        if applied_version > process.applied_version {
            process.applied_version = applied_version;
            process.last_progress_at = now;
        }
    }

    /// Starts measuring every silence from now, for a voter that cannot tell the others' silence from its own isolation.
    pub fn reset_silences(&mut self, now: Instant) {
        self.clock.reset(now);
    }

    /// Whether a process has long been stuck short of the metadata `version`. Such a broker could be made a leader and
    /// never find out.
    pub fn is_stale(&mut self, id: IncarnationId, version: u64, now: Instant) -> bool {
        let process = self.process(id, now);
        if process.applied_version >= version {
            process.last_progress_at = now;
        }
        let last_progress_at = process.last_progress_at;
        self.clock.observed_time_since(last_progress_at) > self.timeouts.stall_timeout()
    }

    pub fn record_connection_closed(&mut self, id: IncarnationId) {
        self.change_connection_state(id, HeartbeatConnection::Open, HeartbeatConnection::Closed);
        self.change_connection_state(id, HeartbeatConnection::Contested, HeartbeatConnection::Refused);
    }

    /// Records that the process's address refuses connections. Returns false, and changes nothing, if the process has
    /// sent a heartbeat since its connection closed.
    pub fn record_connection_refused(&mut self, id: IncarnationId) -> bool {
        self.change_connection_state(id, HeartbeatConnection::Closed, HeartbeatConnection::Refused)
    }

    /// Assesses a process. One that another voter still hears (`is_reported_alive`) may be silent until the extended
    /// session timeout.
    pub fn assess(&mut self, id: IncarnationId, is_reported_alive: bool, now: Instant) -> LivenessStatus {
        let FailureTimeouts { extended_session_timeout, heartbeat_interval, .. } = self.timeouts;
        let TrackedProcess { last_heartbeat_at, connection, silence_limit: (limit, _), .. } = *self.process(id, now);
        let silence = self.clock.observed_time_since(last_heartbeat_at);
        let is_replaced = connection == HeartbeatConnection::Contested && silence > 3 * heartbeat_interval;
        if connection == HeartbeatConnection::Refused || is_replaced || silence > extended_session_timeout {
            LivenessStatus::Dead
        } else if silence > limit && !is_reported_alive {
            LivenessStatus::Silent
        } else if connection == HeartbeatConnection::Closed || silence > self.timeouts.suspicion_timeout() {
            LivenessStatus::Suspected
        } else {
            LivenessStatus::Alive
        }
    }

    pub fn record_liveness_check(&mut self, id: IncarnationId, liveness_check: u64, now: Instant) {
        let process = self.process(id, now);
        process.liveness_check = process.liveness_check.max(liveness_check);
    }

    pub fn set_relayed(&mut self, id: IncarnationId, is_relayed: bool, now: Instant) {
        self.process(id, now).is_relayed = is_relayed;
    }

    /// Whether the process's last heartbeat came through another voter.
    pub fn is_relayed(&self, id: IncarnationId) -> bool {
        self.processes.get(&id).is_some_and(|process| process.is_relayed)
    }

    /// Whether this voter has ever had a connection from the process, or is that process itself.
    pub fn has_seen(&self, id: IncarnationId) -> bool {
        self.processes.get(&id).is_some_and(|process| process.address.is_some() || process.applied_version > 0)
    }

    /// Whether a process is running right now. Only an echo of `liveness_check` proves that, since any other heartbeat
    /// may have been delayed on its way.
    pub fn presence(
        &mut self,
        id: IncarnationId,
        liveness_check: u64,
        is_reported_alive: bool,
        now: Instant,
    ) -> ProcessPresence {
        let status = self.assess(id, is_reported_alive, now);
        let process = self.process(id, now);
        if process.liveness_check >= liveness_check {
            ProcessPresence::Running
        } else if process.connection == HeartbeatConnection::Closed || status >= LivenessStatus::Silent {
            ProcessPresence::NotRunning
        } else {
            ProcessPresence::Unknown
        }
    }

    /// The metadata version that the process has applied, and when its last heartbeat arrived.
    pub fn last_heartbeat(&self, id: IncarnationId) -> Option<(u64, Instant)> {
        self.processes.get(&id).map(|process| (process.applied_version, process.last_heartbeat_at))
    }

    /// Changes the connection's state to `to` if it is `from`, and returns whether it was.
    fn change_connection_state(
        &mut self,
        id: IncarnationId,
        from: HeartbeatConnection,
        to: HeartbeatConnection,
    ) -> bool {
        match self.processes.get_mut(&id) {
            Some(process) if process.connection == from => {
                process.connection = to;
                true
            }
            _ => false,
        }
    }

    /// Finds or adds a process. The silence of one that has never sent a heartbeat counts from this first lookup.
    fn process(&mut self, id: IncarnationId, now: Instant) -> &mut TrackedProcess {
        let limit = (self.timeouts.session_timeout, now);
        self.processes.entry(id).or_insert(TrackedProcess {
            address: None,
            last_heartbeat_at: now,
            connection: HeartbeatConnection::Open,
            silence_limit: limit,
            applied_version: 0,
            liveness_check: 0,
            is_relayed: false,
            last_progress_at: now,
        })
    }
}

#[cfg(test)]
mod tests {
    use floodmark_config::{NodeConfig, Properties};

    use super::*;

    const PROCESS: IncarnationId = IncarnationId(1);

    /// A tracker with the default timeouts, and the time that the test has reached.
    struct TestTracker {
        liveness: LivenessTracker,
        now: Instant,
    }

    impl TestTracker {
        fn new() -> Self {
            let timeouts = FailureTimeouts::new(NodeConfig::new(&Properties::default()).unwrap().session);
            let now = Instant::now();
            Self { liveness: LivenessTracker::new(timeouts, now), now }
        }

        fn wait(&mut self, ms: u64) {
            self.now += Duration::from_millis(ms);
            self.liveness.tick(self.now, |_| true);
        }

        /// Records a heartbeat, and returns how many milliseconds of silence it then takes to reach `status`.
        fn time_to(&mut self, status: LivenessStatus, is_reported_alive: bool) -> u64 {
            self.liveness.record_heartbeat(PROCESS, 0, self.now);
            let mut elapsed_ms = 0;
            loop {
                self.wait(50);
                elapsed_ms += 50;
                if self.liveness.assess(PROCESS, is_reported_alive, self.now) >= status {
                    return elapsed_ms;
                }
            }
        }
    }

    #[test]
    fn silence_counts_only_while_the_voter_was_listening() {
        let mut tracker = TestTracker::new();
        tracker.liveness.record_heartbeat(PROCESS, 0, tracker.now);
        tracker.wait(60_000);
        assert_eq!(tracker.liveness.assess(PROCESS, false, tracker.now), LivenessStatus::Alive);
        assert_eq!(tracker.time_to(LivenessStatus::Silent, false), 1050);
    }

    #[test]
    fn an_indirect_liveness_report_extends_the_limit_to_kafkas_timeout() {
        assert_eq!(TestTracker::new().time_to(LivenessStatus::Silent, true), 9050);
    }

    #[test]
    fn the_limit_doubles_after_each_false_suspicion_and_decays() {
        let mut tracker = TestTracker::new();
        for expected_ms in [1050, 2050, 4050, 8050] {
            assert_eq!(tracker.time_to(LivenessStatus::Silent, false), expected_ms);
        }
        for _ in 0..3000 {
            tracker.liveness.record_heartbeat(PROCESS, 0, tracker.now);
            tracker.wait(100);
        }
        assert_eq!(tracker.time_to(LivenessStatus::Silent, false), 1050);
    }

    #[test]
    fn a_close_is_a_hint_and_a_refusal_or_a_successor_proves_death() {
        let TestTracker { mut liveness, now } = TestTracker::new();
        let address = Address::new("n1", 1);
        liveness.record_connection(PROCESS, &address, now);
        liveness.record_connection_closed(PROCESS);
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Suspected);
        assert!(liveness.record_connection_refused(PROCESS));
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Dead);
        liveness.record_heartbeat(PROCESS, 0, now);
        assert!(!liveness.record_connection_refused(PROCESS));
        liveness.record_connection(IncarnationId(2), &address, now);
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Alive);
        liveness.record_connection_closed(PROCESS);
        assert_eq!(liveness.assess(PROCESS, true, now), LivenessStatus::Dead);
    }
}
