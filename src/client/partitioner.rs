//! Which partition a record goes to.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Partitioner {
    /// By the hash of its key, as Java's producer does. Records without a key stay together for one batch.
    #[default]
    Key,
    RoundRobin,
    Random,
    Fixed(i32),
}

/// The partition that Java's producer picks for `key`: MurmurHash2, with Kafka's seed.
pub(crate) fn partition_for_key(key: &[u8], partitions: u32) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, &word| {
        let mixed = u32::from_le_bytes(word).wrapping_mul(MULTIPLIER);
        hash.wrapping_mul(MULTIPLIER) ^ (mixed ^ mixed >> 24).wrapping_mul(MULTIPLIER)
    });
    if !tail.is_empty() {
        hash = (hash ^ tail.iter().rev().fold(0, |rest, &byte| rest << 8 | u32::from(byte))).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MULTIPLIER);
    ((hash ^ hash >> 15) & 0x7fff_ffff) % partitions
}
