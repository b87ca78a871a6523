//! Choosing the partition that a record is written to.

/// How a producer chooses each record's partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Partitioner {
    /// By the hash of the record's key, as Kafka's Java producer does. Records without a key go to one partition until
    /// the next flush.
    #[default]
    Key,
    RoundRobin,
    Random,
    /// Always the partition with this index.
    Fixed(i32),
}

/// Returns the partition that Kafka's Java producer picks for `key`, using MurmurHash2 with Kafka's seed.
pub(crate) fn partition_for_key(key: &[u8], partitions: u32) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, &word| {
        let mixed = u32::from_le_bytes(word).wrapping_mul(MULTIPLIER);
        hash.wrapping_mul(MULTIPLIER) ^ (mixed ^ mixed >> 24).wrapping_mul(MULTIPLIER)
    });
    if !tail.is_empty() {
        let tail_word = tail.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
        hash = (hash ^ tail_word).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MULTIPLIER);
    ((hash ^ hash >> 15) & 0x7fff_ffff) % partitions
}
