//! A small mutation fuzzer with a fixed seed, so that `cargo test` tries the same inputs in every run.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

/// Runs a target on `rounds` mutated samples. Requires it never to panic, and to accept some of the inputs but not all.
pub fn assert_survives_mutations(run: fn(&[u8]) -> bool, samples: &[Vec<u8>], rounds: usize) {
    for sample in samples {
        assert!(run(sample), "the sample {} is refused", sample.escape_ascii());
    }
    let mut random = SmallRng::seed_from_u64(0);
    let mut accepted = 0;
    for _ in 0..rounds {
        let mut input = samples.choose(&mut random).unwrap().clone();
        for _ in 0..random.random_range(1..4) {
            mutate(&mut input, samples.choose(&mut random).unwrap(), &mut random);
        }
        let outcome = std::panic::catch_unwind(|| run(&input));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("with the input {}", input.escape_ascii())));
    }
    assert!(
        (1..rounds).contains(&accepted),
        "{accepted} of {rounds} inputs were accepted, so either success or failure is never tested"
    );
}

/// Replaces up to four bytes of `input` with nothing, a piece of `other`, a boundary value, or random bytes.
fn mutate(input: &mut Vec<u8>, other: &[u8], random: &mut SmallRng) {
    let start = random.random_range(0..=input.len());
    let end = input.len().min(start + random.random_range(0..5));
    let replacement = match random.random_range(0..5) {
        0 => Vec::new(),
        1 => other.iter().copied().skip(random.random_range(0..=other.len())).take(12).collect(),
        2 => vec![*[0, 1, 0x7f, 0x80, 0xff].choose(random).unwrap(); end - start],
        _ => (start..end).map(|_| random.random()).collect(),
    };
    input.splice(start..end, replacement);
}
