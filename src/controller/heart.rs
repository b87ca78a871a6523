//! A node's end of the heartbeats: it beats to every voter, and passes their views on to its [`Pulse`](crate::Pulse).

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use floodmark_host::{Address, Task, watch};
use floodmark_peer::{Lane, PeerError, message_frame};
use floodmark_wire::native;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::protocol::{Beat, Introduction, Request, View, shared_interval};
use crate::{Control, Link, Voter};

#[derive(Clone)]
pub struct Heart {
    pub control: Control,
    pub link: Link,
    pub voter: Option<Arc<Voter>>,
    pub introduction: Introduction,
}

impl Heart {
    /// Beats to every voter that it knows of.
    pub async fn run(self) {
        let (Control { config, pulse, host, .. }, mut tasks) = (&self.control, BTreeMap::<Address, Task>::new());

        loop {
            let seeds = config.seeds.iter().map(|seed| seed.address.clone());
            let own = self.voter.as_ref().map(|voter| voter.address.clone());
            let known = seeds.chain(own).chain(self.link.believed_controller()).collect();
            let wanted = pulse.expect_voters(known, self.introduction.voter);
            tasks.retain(|address, _| wanted.contains(address));
            for address in wanted {
                tasks.entry(address.clone()).or_insert_with(|| host.spawn(self.clone().beat_to(address)));
            }
            pulse.reconsider(&self.control);
            sleep_until(host.next_beat(2 * config.timers.tick())).await;
        }
    }

    async fn beat_to(self, address: Address) {
        let Control { config, pulse, host, .. } = &self.control;
        if let Some(voter) = self.voter.as_ref().filter(|voter| voter.address == address) {
            let mut views = voter.monitor.view.subscribe();
            loop {
                let liveness_check = views.borrow().liveness_check;
                if let Some(beat) = self.beat(liveness_check) {
                    voter.monitor.hear(self.introduction.process, beat);
                }
                let view = views.borrow_and_update().clone();
                pulse.note(&self.control, &address, Some(view));
                let _ = timeout_at(host.next_beat(config.timers.heartbeat_interval), views.next_change()).await;
            }
        }
        loop {
            let started = Instant::now();
            let Err(error) = self.converse(&address).await;
            if error.is_connection_refused() {
                pulse.note(&self.control, &address, None);
            }
            sleep_until(started + config.timers.tick()).await;
        }
    }

    async fn converse(&self, address: &Address) -> Result<Infallible, PeerError> {
        let Control { config, peers, pulse, host, .. } = &self.control;
        let (session_timeout, interval) =
            (config.timers.session_timeout, watch::Sender::new(config.timers.heartbeat_interval));
        let mut connection = peers.dial_within(address, Lane::Control, session_timeout).await?;
        connection.send(&Request::Heartbeats(self.introduction.clone())).await?;
        let (frames, writer) = (&mut connection.frames, &mut connection.writer);
        let liveness_check = AtomicU64::new(0);
        let listen = async {
            loop {
                let frame = timeout(2 * session_timeout, frames.next()).await.map_err(io::Error::from)??;
                let view: View = native::decode(&frame)?;
                interval.send_if_different(shared_interval(config.timers, view.heartbeat_interval));
                liveness_check.store(view.liveness_check, Relaxed);
                pulse.note(&self.control, address, Some(view));
            }
        };
        let beat = async {
            loop {
                if let Some(beat) = self.beat(liveness_check.load(Relaxed)) {
                    writer.send(message_frame(&beat).finish()).await?;
                }
                let (mut changes, pause) = (interval.subscribe(), *interval.borrow());
                let _ = timeout_at(host.next_beat(pause), changes.next_change()).await;
            }
        };
        tokio::select! {
            biased;
            ended = listen => ended,
            ended = beat => ended,
        }
    }

    /// A node whose disk or data threads are stuck keeps silent, and is fenced like a frozen one.
    fn beat(&self, liveness_check: u64) -> Option<Beat> {
        let vitals = &self.control.vitals;
        (!vitals.is_stuck()).then(|| Beat { applied_version: vitals.applied_version(), liveness_check })
    }
}
