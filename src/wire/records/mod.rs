//! Record batches in Kafka's format (magic 2), the same on the wire and on disk.
//!
//! A batch is checked once, when it is produced. After that only its header is read, unless it is compacted.

mod batch;
mod builder;
mod compression;
mod copies;
mod header;
mod lz4;
mod marker;
mod record;
mod rewrite;
mod validate;

pub use batch::{Batch, Batches};
pub use builder::BatchBuilder;
pub use compression::{Codec, Levels};
pub use copies::{COPIES_TAG, MAX_COPIED_OFFSETS, validate_copies};
pub use header::{BatchHeader, HEADER_BYTES, Sequenced};
pub use marker::{Marker, Verdict};
pub use record::{Record, RecordReader};
pub use validate::{Allowance, ProduceRules, Refusal, TimestampType, validate};

/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;

/// CRC-32C, on the processor's own instructions where it has them.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
