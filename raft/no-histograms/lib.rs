//! Turns off openraft's internal statistics, by standing in for the crate that holds them.
//!
//! openraft always makes a few histograms of its batch sizes, and the first one makes `base2histogram` fill 26 MB of
//! lookup tables: more than the rest of an idle node. Nothing in Floodmark reads those statistics, so these types have
//! the names that openraft uses, and keep nothing. Remove the patch once either crate can do without the tables.

use std::fmt;
use std::marker::PhantomData;

/// A histogram that records nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram<T = ()>(PhantomData<T>);

/// Percentiles, all of which stay zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PercentileStats {
    pub samples: u64,
    pub p0_1: u64,
    pub p1: u64,
    pub p5: u64,
    pub p10: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
}

/// A chart that draws nothing.
#[derive(Clone, Debug, Default)]
pub struct AsciiChart;

const NOT_KEPT: &str = "not kept";

impl<T> Histogram<T> {
    pub fn new() -> Self {
        Self(PhantomData)
    }

    pub fn record(&mut self, _value: u64) {}

    pub fn record_n(&mut self, _value: u64, _times: u64) {}

    pub fn percentile_stats(&self) -> PercentileStats {
        PercentileStats::default()
    }
}

impl AsciiChart {
    pub fn new() -> Self {
        Self
    }

    pub fn add(self, _name: &str, _histogram: Histogram) -> Self {
        self
    }

    pub fn detailed(&self) -> &'static str {
        NOT_KEPT
    }
}

impl fmt::Display for PercentileStats {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(NOT_KEPT)
    }
}
