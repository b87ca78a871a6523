//! What all the machines of one run share: the seed's randomness, the clock, and the trace.

use std::any::Any;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{FatalSignal, PlantedBugs};
use futures_util::FutureExt;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

use crate::LogLines;

const START_OF_WALL_CLOCK_MS: i64 = 1_800_000_000_000;
/// A run that is still going after this much simulated time is stuck.
const MAX_RUN_TIME: Duration = Duration::from_secs(900);

pub struct World {
    /// All that any node has logged at the default level.
    pub log: LogLines,
    start: Instant,
    random: Mutex<SmallRng>,
    trace: Mutex<DefaultHasher>,
    planted_bugs: Mutex<PlantedBugs>,
    /// The first thing to go wrong, which ends the run.
    failure: FatalSignal,
}

/// Runs `scenario`, and returns its result with a digest of every byte sent and when. `RUST_LOG` shows the nodes' logs.
pub fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce(Arc<World>) -> T) -> (T, u64) {
    try_simulate(seed, PlantedBugs::default(), scenario).unwrap_or_else(|failure| panic!("with seed {seed}: {failure}"))
}

/// The same with bugs planted in every node. An error says which check failed.
pub fn try_simulate<T>(
    seed: u64,
    planted: PlantedBugs,
    scenario: impl AsyncFnOnce(Arc<World>) -> T,
) -> Result<(T, u64), String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let (random, planted) = (Mutex::new(SmallRng::seed_from_u64(seed)), Mutex::new(planted));
        let world = Arc::new(World {
            log: LogLines::default(),
            start: Instant::now(),
            random,
            trace: Mutex::default(),
            planted_bugs: planted,
            failure: FatalSignal::default(),
        });
        let filter: Targets =
            std::env::var("RUST_LOG").map_or_else(|_| Targets::new(), |wanted| wanted.parse().unwrap());
        let format =
            tracing_subscriber::fmt::layer().with_timer(LogTimestampFormat(world.start)).with_target(false).with_test_writer();
        let kept = world.log.clone().with_filter(Targets::new().with_target("floodmark", Level::INFO));
        let _logging = tracing_subscriber::registry().with(format.with_filter(filter)).with(kept).set_default();

        let result = tokio::select! {
            biased;
            failure = world.failure.raised() => Err(failure),
            result = AssertUnwindSafe(scenario(world.clone())).catch_unwind() => result.map_err(|panic| describe_panic(&panic)),
            () = tokio::time::sleep(MAX_RUN_TIME) => Err("the run is stuck".to_owned()),
        };
        let trace = world.trace.lock().finish();
        world.failure.reason().map_or(result, Err).map(|result| (result, trace))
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

    pub(crate) fn record_in_trace(&self, event: impl Hash) {
        (self.start.elapsed(), event).hash(&mut *self.trace.lock());
    }

    pub fn planted_bugs(&self) -> PlantedBugs {
        *self.planted_bugs.lock()
    }

    pub fn set_planted_bugs(&self, planted: PlantedBugs) {
        *self.planted_bugs.lock() = planted;
    }

    pub(crate) fn fail(&self, failure: String) {
        tracing::error!("{failure}");
        self.failure.raise(format_args!("at {:.3} s, {failure}", self.start.elapsed().as_secs_f64()));
    }
}

pub(crate) fn describe_panic(panic: &Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").to_owned()
}

struct LogTimestampFormat(Instant);

impl tracing_subscriber::fmt::time::FormatTime for LogTimestampFormat {
    fn format_time(&self, out: &mut Writer<'_>) -> std::fmt::Result {
        write!(out, "{:8.3}", self.0.elapsed().as_secs_f64())
    }
}
