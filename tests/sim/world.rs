//! What all the machines of one run share: the seed's randomness, the clock, and the trace.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

const START_OF_WALL_CLOCK_MS: i64 = 1_800_000_000_000;
/// A run that is still going after this much simulated time is stuck.
const LONGEST_RUN: Duration = Duration::from_secs(900);

pub struct World {
    start: Instant,
    random: Mutex<SmallRng>,
    trace: Mutex<DefaultHasher>,
    has_panicked: Mutex<bool>,
}

/// Runs `scenario`, and returns its result with a digest of every byte sent and when. `RUST_LOG` shows the nodes' logs.
pub fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce(Arc<World>) -> T) -> (T, u64) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let random = Mutex::new(SmallRng::seed_from_u64(seed));
        let world =
            Arc::new(World { start: Instant::now(), random, trace: Mutex::default(), has_panicked: Mutex::new(false) });
        let filter: Targets =
            std::env::var("RUST_LOG").map_or_else(|_| Targets::new(), |wanted| wanted.parse().unwrap());
        let format =
            tracing_subscriber::fmt::layer().with_timer(Clock(world.start)).with_target(false).with_test_writer();
        let _logging = tracing_subscriber::registry().with(format).with(filter).set_default();

        let result = tokio::time::timeout(LONGEST_RUN, scenario(world.clone())).await;
        assert!(!*world.has_panicked.lock(), "a node panicked with seed {seed}");
        let trace = world.trace.lock().finish();
        (result.unwrap_or_else(|_| panic!("the run with seed {seed} is stuck")), trace)
    })
}

impl World {
    pub fn random(&self, range: Range<u64>) -> u64 {
        self.random.lock().random_range(range)
    }

    pub fn random_millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random(range))
    }

    pub fn wall_clock_ms(&self) -> i64 {
        START_OF_WALL_CLOCK_MS + self.start.elapsed().as_millis() as i64
    }

    pub(crate) fn trace(&self, event: impl Hash) {
        (self.start.elapsed(), event).hash(&mut *self.trace.lock());
    }

    pub(crate) fn note_panic(&self) {
        *self.has_panicked.lock() = true;
    }
}

struct Clock(Instant);

impl tracing_subscriber::fmt::time::FormatTime for Clock {
    fn format_time(&self, out: &mut Writer<'_>) -> std::fmt::Result {
        write!(out, "{:8.3}", self.0.elapsed().as_secs_f64())
    }
}
