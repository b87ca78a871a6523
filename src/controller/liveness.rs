//! A voter's judgement of which processes are alive. Every voter keeps one all the time, so a new controller acts on
//! evidence that it already has. A wrong verdict costs an election, and never a record.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_config::Timers;
use floodmark_host::{Address, Attention};
use floodmark_wire::IncarnationId;
use tokio::time::Instant;

/// A raised limit is halved again after this many session timeouts without cause.
const CALM_SESSIONS: u32 = 60;

pub struct Liveness {
    timers: Timers,
    attention: Attention,
    processes: BTreeMap<IncarnationId, Process>,
}

struct Process {
    address: Option<Address>,
    heard: Instant,
    line: Line,
    /// The silence that it is allowed, and when that last changed.
    limit: (Duration, Instant),
    applied_version: u64,
    /// The newest liveness check that it has answered.
    liveness_check: u64,
    /// When it was last level with this voter, or came closer.
    progressed: Instant,
}

/// What has happened to a process's connection since it was last heard.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Line {
    Open,
    /// That is only a hint: a proxy may have dropped it.
    Closed,
    Refused,
    /// It is open, and another process claims the same address. That may be a restart, or a copy with the same settings.
    Contested,
}

/// Whether a process is running right now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Running,
    Gone,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Alive,
    Suspected,
    Silent,
    Gone,
}

impl Liveness {
    pub fn new(timers: Timers, now: Instant) -> Self {
        Self { timers, attention: timers.attention(now), processes: BTreeMap::new() }
    }

    /// Verdicts are as of the last tick. It forgets the processes that are long gone and no longer `is_registered`.
    pub fn tick(&mut self, now: Instant, is_registered: impl Fn(IncarnationId) -> bool) {
        self.attention.tick(now);
        let Timers { session_timeout, longest_silence, .. } = self.timers;
        self.processes.retain(|&id, process| now - process.heard <= longest_silence || is_registered(id));
        for Process { limit: (limit, changed), .. } in self.processes.values_mut() {
            if now - *changed > CALM_SESSIONS * session_timeout {
                (*limit, *changed) = (session_timeout.max(*limit / 2), now);
            }
        }
    }

    /// One process at a time listens on an address, so any other that did is dead, unless it goes on beating.
    pub fn meet(&mut self, id: IncarnationId, address: &Address, now: Instant) {
        let others = self.processes.iter_mut().filter(|(other, _)| **other != id).map(|(_, process)| process);
        for other in others.filter(|other| other.address.as_ref() == Some(address)) {
            other.line =
                if matches!(other.line, Line::Open | Line::Contested) { Line::Contested } else { Line::Refused };
        }
        self.process(id, now).address = Some(address.clone());
    }

    pub fn hear(&mut self, id: IncarnationId, applied_version: u64, now: Instant) {
        let (heard, longest) = (self.process(id, now).heard, self.timers.longest_silence);
        let (silence, process) = (self.attention.since(heard), self.process(id, now));
        // A little more patience would have spared it. A longer silence was a real outage, and teaches nothing.
        let (limit, _) = process.limit;
        if limit < silence && silence <= 2 * limit {
            process.limit = (longest.min(2 * limit), now);
        }
        (process.heard, process.line) = (now, Line::Open);
        if applied_version > process.applied_version {
            (process.applied_version, process.progressed) = (applied_version, now);
        }
    }

    /// For a voter that hears too few of the others to tell their silence from its own deafness.
    pub fn start_over(&mut self, now: Instant) {
        self.attention.start_over(now);
    }

    /// Whether a process has long been stuck short of `version`. It could be given a partition and never know.
    pub fn is_stale(&mut self, id: IncarnationId, version: u64, now: Instant) -> bool {
        let process = self.process(id, now);
        if process.applied_version >= version {
            process.progressed = now;
        }
        let progressed = process.progressed;
        self.attention.since(progressed) > self.timers.longest_stall()
    }

    pub fn note_close(&mut self, id: IncarnationId) {
        self.advance_line(id, Line::Open, Line::Closed);
        self.advance_line(id, Line::Contested, Line::Refused);
    }

    /// Returns false if the process has been heard since its connection closed.
    pub fn note_refusal(&mut self, id: IncarnationId) -> bool {
        self.advance_line(id, Line::Closed, Line::Refused)
    }

    /// A process that another voter still hears is vouched for, and gets the longest silence.
    pub fn judge(&mut self, id: IncarnationId, is_vouched_for: bool, now: Instant) -> Verdict {
        let Timers { session_timeout, longest_silence, heartbeat_interval, .. } = self.timers;
        let Process { heard, line, limit: (limit, _), .. } = *self.process(id, now);
        let silence = self.attention.since(heard);
        let is_replaced = line == Line::Contested && silence > 3 * heartbeat_interval;
        if line == Line::Refused || is_replaced || silence > longest_silence {
            Verdict::Gone
        } else if silence > limit && !is_vouched_for {
            Verdict::Silent
        } else if line == Line::Closed || silence > (session_timeout + heartbeat_interval) / 2 {
            Verdict::Suspected
        } else {
            Verdict::Alive
        }
    }

    pub fn note_answer(&mut self, id: IncarnationId, liveness_check: u64, now: Instant) {
        let process = self.process(id, now);
        process.liveness_check = process.liveness_check.max(liveness_check);
    }

    /// Whether this voter has ever had a connection from the process, or is it.
    pub fn has_met(&self, id: IncarnationId) -> bool {
        self.processes.get(&id).is_some_and(|process| process.address.is_some() || process.applied_version > 0)
    }

    /// Only an answer to `liveness_check` proves that a process runs, since other beats may have been long on the way.
    pub fn presence(&mut self, id: IncarnationId, liveness_check: u64, is_vouched_for: bool, now: Instant) -> Presence {
        let verdict = self.judge(id, is_vouched_for, now);
        let process = self.process(id, now);
        if process.liveness_check >= liveness_check {
            Presence::Running
        } else if process.line == Line::Closed || verdict >= Verdict::Silent {
            Presence::Gone
        } else {
            Presence::Unknown
        }
    }

    /// The metadata version that it gave, and when.
    pub fn last_beat(&self, id: IncarnationId) -> Option<(u64, Instant)> {
        self.processes.get(&id).map(|process| (process.applied_version, process.heard))
    }

    fn advance_line(&mut self, id: IncarnationId, from: Line, to: Line) -> bool {
        self.processes.get_mut(&id).filter(|process| process.line == from).map(|process| process.line = to).is_some()
    }

    /// The clock of one that has never been heard starts when it is first asked about.
    fn process(&mut self, id: IncarnationId, now: Instant) -> &mut Process {
        let limit = (self.timers.session_timeout, now);
        self.processes.entry(id).or_insert(Process {
            address: None,
            heard: now,
            line: Line::Open,
            limit,
            applied_version: 0,
            liveness_check: 0,
            progressed: now,
        })
    }
}

#[cfg(test)]
mod tests {
    use floodmark_config::{NodeConfig, Properties};

    use super::*;

    const PROCESS: IncarnationId = IncarnationId(1);

    struct Watch(Liveness, Instant);

    impl Watch {
        fn new() -> Self {
            let (timers, now) = (NodeConfig::new(&Properties::default()).unwrap().timers, Instant::now());
            Self(Liveness::new(timers, now), now)
        }

        fn wait(&mut self, ms: u64) {
            self.1 += Duration::from_millis(ms);
            self.0.tick(self.1, |_| true);
        }

        /// The milliseconds from a heartbeat to `verdict`.
        fn time_to(&mut self, verdict: Verdict, is_vouched_for: bool) -> u64 {
            self.0.hear(PROCESS, 0, self.1);
            let mut has_come = |_: &u64| {
                self.wait(50);
                self.0.judge(PROCESS, is_vouched_for, self.1) >= verdict
            };
            (50..).step_by(50).find(&mut has_come).unwrap()
        }
    }

    #[test]
    fn silence_counts_only_while_the_voter_was_listening() {
        let mut watch = Watch::new();
        watch.0.hear(PROCESS, 0, watch.1);
        watch.wait(60_000);
        assert_eq!(watch.0.judge(PROCESS, false, watch.1), Verdict::Alive);
        assert_eq!(watch.time_to(Verdict::Silent, false), 1050);
    }

    #[test]
    fn a_second_opinion_buys_kafkas_timeout() {
        assert_eq!(Watch::new().time_to(Verdict::Silent, true), 9050);
    }

    #[test]
    fn the_limit_doubles_after_each_false_accusation_and_decays() {
        let mut watch = Watch::new();
        assert_eq!([(); 4].map(|()| watch.time_to(Verdict::Silent, false)), [1050, 2050, 4050, 8050]);
        for _ in 0..3000 {
            watch.0.hear(PROCESS, 0, watch.1);
            watch.wait(100);
        }
        assert_eq!(watch.time_to(Verdict::Silent, false), 1050);
    }

    #[test]
    fn a_close_is_a_hint_and_a_refusal_or_a_successor_is_the_verdict() {
        let Watch(mut liveness, now) = Watch::new();
        let address = Address::new("n1", 1);
        liveness.meet(PROCESS, &address, now);
        liveness.note_close(PROCESS);
        assert_eq!(liveness.judge(PROCESS, true, now), Verdict::Suspected);
        assert!(liveness.note_refusal(PROCESS));
        assert_eq!(liveness.judge(PROCESS, true, now), Verdict::Gone);
        liveness.hear(PROCESS, 0, now);
        assert!(!liveness.note_refusal(PROCESS));
        liveness.meet(IncarnationId(2), &address, now);
        assert_eq!(liveness.judge(PROCESS, true, now), Verdict::Alive);
        liveness.note_close(PROCESS);
        assert_eq!(liveness.judge(PROCESS, true, now), Verdict::Gone);
    }
}
