//! Arbitrary bytes for each of Floodmark's own parsers.
//!
//! A target panics if a parser does, or if what it accepts breaks a rule. The tests here feed it seeded mutations, and
//! `tests/fuzz/run` has libFuzzer search for as long as it is asked to.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it damages real files")]
#![allow(clippy::unwrap_used, reason = "a target fails by panicking")]

mod batches;
mod node_frames;
mod properties;
mod recovery;
mod requests;
mod scram;

pub struct FuzzTarget {
    pub name: &'static str,
    /// Returns whether the parser took the input.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that it takes.
    pub samples: fn() -> Vec<Vec<u8>>,
}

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

targets!(requests: 100_000, batches: 20_000, recovery: 300, node_frames: 30_000, scram: 20_000, properties: 2_000);

#[cfg(test)]
mod mutations;
