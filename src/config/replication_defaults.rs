//! The default replication factor and `min.insync.replicas`, which depend on the size of the cluster.

/// The default replication factor in a large enough cluster. With three replicas and a minimum ISR of two, one broker
/// can fail without losing a record or stopping writes.
pub const FULL_REPLICATION_FACTOR: usize = 3;

/// The default replication factor in a cluster that has this many brokers, counting those that are down.
pub fn default_replication_factor(brokers: usize) -> usize {
    brokers.clamp(1, FULL_REPLICATION_FACTOR)
}

/// The default `min.insync.replicas` of a partition that has this many replicas.
///
/// Two replicas get a minimum of 1, since with 2 the failure of either broker would stop writes.
pub fn default_min_isr(replicas: usize) -> u32 {
    if replicas >= FULL_REPLICATION_FACTOR { 2 } else { 1 }
}
