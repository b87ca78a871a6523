//! Repeated measurements of one quantity.

/// The measured values in ascending order. There is always at least one.
#[derive(serde::Serialize)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn new(first: f64) -> Self {
        Self(vec![first])
    }

    pub fn add(&mut self, sample: f64) {
        self.0.insert(self.0.partition_point(|&other| other < sample), sample);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn lowest(&self) -> f64 {
        self.0[0]
    }

    pub fn median(&self) -> f64 {
        (self.0[(self.count() - 1) / 2] + self.0[self.count() / 2]) / 2.0
    }

    pub fn highest(&self) -> f64 {
        self.0[self.count() - 1]
    }
}
