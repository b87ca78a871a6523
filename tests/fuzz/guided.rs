//! Runs libFuzzer on the target that `FUZZ_TARGET` names, after writing the target's samples to the directory
//! `FUZZ_CORPUS`.

#![no_main]
#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "the fuzzer runs on the real machine")]

use std::sync::LazyLock;

use floodmark_fuzz::{FuzzTarget, TARGETS};

static TARGET: LazyLock<&FuzzTarget> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let names = Vec::from_iter(TARGETS.iter().map(|target| target.name));
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| panic!("{name:?} is not among {names:?}"))
});

fn write_samples() {
    let Ok(corpus) = std::env::var("FUZZ_CORPUS") else { return };
    for (number, sample) in (TARGET.samples)().iter().enumerate() {
        std::fs::write(format!("{corpus}/sample-{number}"), sample).expect("cannot write to the corpus");
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |input: &[u8]| {
    (TARGET.run)(input);
});
