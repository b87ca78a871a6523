//! Histograms that take no lock, and Prometheus's text format.
//!
//! There is no registry. Each measurement is a field of the struct that owns it, and a scrape writes straight from
//! those fields and from the metadata. Nothing is allocated per series, since there can be one for each of 100,000
//! partitions.

mod exposition;
mod histogram;

pub use exposition::{Exposition, Labels, MetricFamily};
pub use histogram::Histogram;
