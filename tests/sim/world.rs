//! The entry points of a simulation, and what all its machines share: the random generator, the clock and the trace.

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
/// A run that is still going after this much simulated time fails as stuck.
const MAX_RUN_TIME: Duration = Duration::from_secs(900);

/// The state that all the machines of one run share.
pub struct World {
    /// Everything that any node has logged at the level `INFO` or above.
    pub log: LogLines,
    start: Instant,
    random: Mutex<SmallRng>,
    /// A running hash of every message that was delivered, and when. It shows whether two runs were identical.
    trace: Mutex<DefaultHasher>,
    planted_bugs: Mutex<PlantedBugs>,
    /// Holds the first failure, which ends the run.
    failure: FatalSignal,
}

/// Runs `scenario`, and panics if it fails. Returns its result, and a hash of every byte sent and when.
///
/// Set `RUST_LOG` to see the nodes' logs.
pub fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce(Arc<World>) -> T) -> (T, u64) {
    try_simulate(seed, PlantedBugs::default(), scenario).unwrap_or_else(|failure| panic!("with seed {seed}: {failure}"))
}

/// Runs `scenario` as [`simulate`] does, but with `planted_bugs` armed in every node. If the run fails, returns a
/// message that says which check failed, instead of panicking.
pub fn try_simulate<T>(
    seed: u64,
    planted_bugs: PlantedBugs,
    scenario: impl AsyncFnOnce(Arc<World>) -> T,
) -> Result<(T, u64), String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let world = Arc::new(World {
            log: LogLines::default(),
            start: Instant::now(),
            random: Mutex::new(SmallRng::seed_from_u64(seed)),
            trace: Mutex::default(),
            planted_bugs: Mutex::new(planted_bugs),
            failure: FatalSignal::default(),
        });
        let filter: Targets =
            std::env::var("RUST_LOG").map_or_else(|_| Targets::new(), |directives| directives.parse().unwrap());
        let timestamps = LogTimestampFormat(world.start);
        let format = tracing_subscriber::fmt::layer().with_timer(timestamps).with_target(false).with_test_writer();
        let capture = world.log.clone().with_filter(Targets::new().with_target("floodmark", Level::INFO));
        let _logging = tracing_subscriber::registry().with(format.with_filter(filter)).with(capture).set_default();

        let result = tokio::select! {
            biased;
            failure = world.failure.raised() => Err(failure),
            result = AssertUnwindSafe(scenario(world.clone())).catch_unwind() => {
                result.map_err(|panic| describe_panic(&panic))
            }
            () = tokio::time::sleep(MAX_RUN_TIME) => Err("the run is stuck".to_owned()),
        };
        let trace = world.trace.lock().finish();
        // A failure that was raised in the scenario's last step takes precedence over the scenario's result.
        if let Some(failure) = world.failure.reason() {
            return Err(failure);
        }
        Ok((result?, trace))
    })
}

impl World {
    /// Draws from the run's only random generator. Adding, removing or reordering a call changes what every seed does.
    pub fn random(&self, range: Range<u64>) -> u64 {
        self.random.lock().random_range(range)
    }

    pub fn random_millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random(range))
    }

    /// The true wall clock time. A machine's own clock may be set to differ from it.
    pub fn wall_clock_ms(&self) -> i64 {
        START_OF_WALL_CLOCK_MS + self.start.elapsed().as_millis() as i64
    }

    pub(crate) fn record_in_trace(&self, event: impl Hash) {
        (self.start.elapsed(), event).hash(&mut *self.trace.lock());
    }

    pub fn planted_bugs(&self) -> PlantedBugs {
        *self.planted_bugs.lock()
    }

    /// Replaces the set of armed bugs in every node, with immediate effect.
    pub fn set_planted_bugs(&self, planted_bugs: PlantedBugs) {
        *self.planted_bugs.lock() = planted_bugs;
    }

    /// Ends the run with this failure, unless an earlier one has been raised.
    pub(crate) fn fail(&self, failure: String) {
        tracing::error!("{failure}");
        self.failure.raise(format_args!("at {:.3} s, {failure}", self.start.elapsed().as_secs_f64()));
    }
}

/// Returns the message of a panic.
pub(crate) fn describe_panic(panic: &Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").to_owned()
}

/// Formats the time of a log line as simulated seconds since the start of the run.
struct LogTimestampFormat(Instant);

impl tracing_subscriber::fmt::time::FormatTime for LogTimestampFormat {
    fn format_time(&self, out: &mut Writer<'_>) -> std::fmt::Result {
        write!(out, "{:8.3}", self.0.elapsed().as_secs_f64())
    }
}
