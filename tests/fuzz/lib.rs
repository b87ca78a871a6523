//! Fuzz targets that feed arbitrary bytes to each of Floodmark's own parsers.
//!
//! A target panics if its parser does, or if the parser accepts something that breaks an invariant. `cargo test` feeds
//! each target a fixed series of seeded mutations, and `tests/fuzz/run` runs it under libFuzzer for a given time.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "some targets use real files")]
#![allow(clippy::unwrap_used, reason = "a target fails by panicking")]

mod batches;
mod bootstrap_users;
mod jaas;
mod jks;
mod node_frames;
mod patterns;
mod properties;
mod recovery;
mod requests;
mod scram;
mod telemetry;
mod write_ahead_log;

/// One parser to fuzz.
pub struct FuzzTarget {
    pub name: &'static str,
    /// Feeds one input to the parser, and returns whether the parser accepted it.
    pub run: fn(&[u8]) -> bool,
    /// Returns valid inputs, from which the mutations start.
    pub samples: fn() -> Vec<Vec<u8>>,
}

/// Defines `TARGETS`, and a test for each `module: number of mutated inputs`.
macro_rules! targets {
    ($($name:ident: $rounds:literal),*) => {
        pub const TARGETS: &[FuzzTarget] = &[$(FuzzTarget { name: stringify!($name), run: $name::run, samples: $name::samples }),*];

        #[cfg(test)]
        mod survives_seeded_mutations {
            $(#[test]
            fn $name() {
                crate::mutations::assert_survives_mutations(crate::$name::run, &crate::$name::samples(), $rounds);
            })*
        }
    };
}

targets!(
    requests: 100_000, batches: 20_000, recovery: 300, node_frames: 30_000, scram: 20_000, properties: 2_000,
    write_ahead_log: 300, bootstrap_users: 5_000, jaas: 5_000, jks: 5_000, patterns: 500, telemetry: 20_000
);

#[cfg(test)]
mod mutations;
