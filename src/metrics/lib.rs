//! Histograms that take no lock, and Prometheus's text format.
//!
//! There is no registry. Whatever is measured is a field of its owner, and a scrape writes straight from those fields
//! and from the metadata, with no allocation for each series: there can be one for each of 100,000 partitions.

mod exposition;
mod histogram;

pub use exposition::{Exposition, Labels, MetricFamily};
pub use histogram::Histogram;
