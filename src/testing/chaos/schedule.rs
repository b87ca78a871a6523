//! The seeded schedule of `floodmark cluster --chaos`: one fault at a time, each healed before the next.
//!
//! It has only faults that cost no record which was written with acks=all, and that a client gets over by retrying.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::{Chaos, Fault, LinkEnd, RequestFaults};

/// How long the cluster is left alone before each fault.
const QUIET_MS: Range<u64> = 300..1500;
/// How long each fault lasts. It is always long enough for the cluster to notice a silent node.
const FAULT_MS: Range<u64> = 1500..4000;

pub async fn run_schedule(chaos: &Chaos, seed: u64) -> Infallible {
    let mut random = Rng::with_seed(seed);
    loop {
        for fault in shuffled_faults(&mut random, chaos.cluster.nodes().len() as u16) {
            // Both are drawn first, so that what happens in the cluster cannot change the rest of the schedule.
            let quiet = Duration::from_millis(random.u64(QUIET_MS));
            let duration = Duration::from_millis(random.u64(FAULT_MS));
            sleep(quiet).await;
            if let Err(error) = chaos.apply(fault).await {
                chaos.timeline.lock().record(format!("skipped a fault: {error:#}"));
                continue;
            }
            sleep(duration).await;
            // Another fault on top of this one could lose records.
            while let Err(error) = chaos.apply(Fault::Heal {}).await {
                chaos.timeline.lock().record(format!("{error:#}"));
                sleep(duration).await;
            }
        }
    }
}

/// One fault of each kind.
fn shuffled_faults(random: &mut Rng, node_count: u16) -> Vec<Fault> {
    let requests = |api: &str, probability: f64| RequestFaults {
        api: Some(api.to_owned()),
        probability: Some(probability),
        ..RequestFaults::default()
    };
    let with_error = |api, error: &str| RequestFaults { error: Some(error.to_owned()), ..requests(api, 0.5) };
    let delay_ms = random.u32(20..200);
    let mut node = || random.u16(1..=node_count);
    let mut faults = vec![
        Fault::Kill { node: node().into() },
        Fault::Stop { node: node().into() },
        Fault::Pause { node: node().into() },
        Fault::Cut { from: node().into(), to: LinkEnd::Clients, one_way: false },
        Fault::Delay { from: node().into(), to: Some(LinkEnd::Clients), ms: delay_ms },
        Fault::SlowDisk { node: node().into(), ms: delay_ms },
        Fault::FillDisk { node: node().into() },
        Fault::Requests(RequestFaults { drop_reply: true, ..requests("Produce", 0.2) }),
        Fault::Requests(RequestFaults { close: true, ..requests("Fetch", 0.2) }),
        Fault::Requests(with_error("Produce", "NOT_ENOUGH_REPLICAS")),
        Fault::Requests(with_error("OffsetCommit", "NOT_COORDINATOR")),
        Fault::Rebalance { group: None },
    ];
    if node_count > 1 {
        faults.push(Fault::Isolate { node: node().into() });
        for one_way in [false, true] {
            let from = random.u16(1..=node_count);
            let to = (from - 1 + random.u16(1..node_count)) % node_count + 1;
            faults.push(Fault::Cut { from: from.into(), to: to.into(), one_way });
        }
    }
    random.shuffle(&mut faults);
    faults
}
