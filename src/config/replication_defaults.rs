//! How many replicas a partition gets, and how many must be in sync, where no setting says.

/// With three replicas and two in sync, one broker can fail without costing a record or stopping writes.
pub const FULL_REPLICATION_FACTOR: usize = 3;

/// The default replication factor in a cluster that has this many brokers, up or down.
pub fn default_replication_factor(brokers: usize) -> usize {
    brokers.clamp(1, FULL_REPLICATION_FACTOR)
}

/// The default `min.insync.replicas` of a partition that has this many replicas.
///
/// Two replicas get a minimum of 1, since with 2 the failure of either broker would stop writes.
pub fn default_min_isr(replicas: usize) -> u32 {
    if replicas >= FULL_REPLICATION_FACTOR { 2 } else { 1 }
}
