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

/// The hashes by which client libraries map a key to a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyHash {
    /// The default of Java, franz-go and KafkaJS.
    Murmur2,
    /// The default of librdkafka.
    Crc32,
    /// The default of Sarama.
    Fnv1a,
}

impl KeyHash {
    pub fn partition_for(self, key: &[u8], partitions: u32) -> u32 {
        let hash = match self {
            Self::Murmur2 => murmur2(key) & 0x7fff_ffff,
            Self::Crc32 => crc_fast::crc32_iso_hdlc(key),
            Self::Fnv1a => fnv1a(key).cast_signed().unsigned_abs(),
        };
        hash % partitions
    }
}

fn fnv1a(key: &[u8]) -> u32 {
    const OFFSET_BASIS: u32 = 0x811c_9dc5;
    const PRIME: u32 = 0x0100_0193;
    key.iter().fold(OFFSET_BASIS, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(PRIME))
}

/// MurmurHash2 with Kafka's seed.
fn murmur2(key: &[u8]) -> u32 {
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
    hash ^ hash >> 15
}
