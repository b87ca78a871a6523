//! A worker of a share group, which does at random everything that a consumer can do with its records.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::TOPIC;
use crate::clients::share_session::{AcknowledgeType, ShareSession};
use crate::run::Run;

/// The pause between one session and the next.
const RECONNECT_DELAY: Duration = Duration::from_millis(50);
const MAX_RECORDS: i32 = 24;
/// A value that this divides is always released, so that its record reaches the delivery limit.
const POISON_DIVISOR: u64 = 97;

/// What a worker does with one delivery.
enum Behaviour {
    /// Acknowledges after a short while, in a request of its own.
    Acknowledge,
    /// Acknowledges after a short while, in its next fetch.
    AcknowledgeInFetch,
    /// Renews the locks once, and acknowledges when the first locks would have expired.
    Renew,
    /// Acknowledges only after the locks have expired.
    Overstay,
    CloseSession,
    DropConnection,
}

/// Consumes one partition in one session after another, for as long as the run is under load.
pub fn work(run: &Run, name: &str, group: &str, index: i32) {
    while run.is_under_load() {
        // Faults end sessions all the time. The history has every error that matters, on its acknowledgement.
        let _ = ShareSession::open(run, name, group, &TOPIC, index).and_then(|session| consume(run, session));
        sleep(RECONNECT_DELAY);
    }
}

fn consume(run: &Run, mut session: ShareSession<'_>) -> Result<()> {
    let mut unsent = None;
    while run.is_under_load() {
        let delivery = session.fetch(fastrand::i32(1..=MAX_RECORDS), unsent.take())?;
        if delivery.records.is_empty() {
            continue;
        }
        let lock = Duration::from_millis(delivery.lock_ms.into());
        let decisions = delivery.decide(decide);
        sleep(Duration::from_millis(fastrand::u64(30..130)));
        match pick_behaviour() {
            Behaviour::Acknowledge => {
                session.acknowledge(decisions)?;
            }
            Behaviour::AcknowledgeInFetch => unsent = Some(decisions),
            Behaviour::Renew => {
                sleep(lock / 2);
                session.acknowledge(delivery.decide(|_| AcknowledgeType::Renew))?;
                sleep(lock * 2 / 3);
                session.acknowledge(decisions)?;
            }
            Behaviour::Overstay => {
                sleep(lock * 6 / 5);
                session.acknowledge(decisions)?;
            }
            Behaviour::CloseSession => break,
            Behaviour::DropConnection => return Ok(()),
        }
    }
    session.close()
}

fn pick_behaviour() -> Behaviour {
    match fastrand::u8(0..100) {
        0..3 => Behaviour::Renew,
        3..6 => Behaviour::Overstay,
        6..8 => Behaviour::CloseSession,
        8..11 => Behaviour::DropConnection,
        11..55 => Behaviour::AcknowledgeInFetch,
        _ => Behaviour::Acknowledge,
    }
}

fn decide(value: u64) -> AcknowledgeType {
    if value.is_multiple_of(POISON_DIVISOR) {
        return AcknowledgeType::Release;
    }
    match fastrand::u8(0..100) {
        0..3 => AcknowledgeType::Reject,
        3..11 => AcknowledgeType::Release,
        _ => AcknowledgeType::Accept,
    }
}
