//! Which brokers have gone silent. This is soft state: a new controller starts everyone's clock afresh.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_metadata::decide::BrokerLife;
use floodmark_wire::NodeId;
use tokio::time::Instant;

pub struct Liveness {
    session_timeout: Duration,
    last_check: Instant,
    last_heard: BTreeMap<NodeId, Instant>,
}

impl Liveness {
    pub fn new(session_timeout: Duration, now: Instant) -> Self {
        Self { session_timeout, last_check: now, last_heard: BTreeMap::new() }
    }

    /// How often [`Self::silent`] expects to be called.
    pub fn check_interval(&self) -> Duration {
        self.session_timeout / 10
    }

    pub fn hear(&mut self, broker: NodeId, now: Instant) {
        self.last_heard.insert(broker, now);
    }

    /// Those of the `active` brokers whose session has run out.
    pub fn silent(&mut self, active: impl Iterator<Item = BrokerLife>, now: Instant) -> Vec<BrokerLife> {
        // A controller that was itself paused heard nobody, and must not fence the whole cluster for it.
        let deaf = (now - self.last_check).saturating_sub(2 * self.check_interval());
        self.last_check = now;
        let has_expired = |broker: &BrokerLife| {
            let heard = self.last_heard.entry(broker.id).or_insert(now);
            *heard = now.min(*heard + deaf);
            now - *heard > self.session_timeout
        };
        active.filter(has_expired).collect()
    }
}

#[cfg(test)]
mod tests {
    use floodmark_wire::BrokerEpoch;

    use super::*;

    const BROKER: BrokerLife = BrokerLife { id: NodeId(1), epoch: BrokerEpoch(1) };

    #[test]
    fn silence_counts_only_while_the_controller_was_listening() {
        let start = Instant::now();
        let mut liveness = Liveness::new(Duration::from_secs(1), start);
        liveness.hear(BROKER.id, start);
        let mut is_silent_at =
            |ms| !liveness.silent([BROKER].into_iter(), start + Duration::from_millis(ms)).is_empty();
        assert!(!is_silent_at(60_000));
        assert_eq!((60_100..62_000).step_by(100).find(|&ms| is_silent_at(ms)), Some(60_900));
    }
}
