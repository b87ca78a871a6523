//! Record batches in Kafka's format (magic 2), the same on the wire and on disk.
//!
//! A batch is checked once, when it is produced. After that only its header is read, unless it is compacted.

mod batch;
mod builder;
mod compression;
mod filter;
mod header;
mod indexed;
mod lz4;
mod marker;
mod mirrored;
mod record;
mod rewrite;
mod validate;

pub use batch::{Batch, Batches};
pub use builder::BatchBuilder;
pub use compression::{Codec, CompressionLevels};
pub use filter::{RecordFilter, RecordMatcher};
pub use header::{BatchHeader, BatchProducer, HEADER_BYTES};
pub use indexed::IndexedBatch;
pub use marker::{TransactionMarker, TransactionResult};
pub use mirrored::{MAX_MIRRORED_OFFSETS, MIRRORED_BATCHES_TAG, validate_mirrored_batches};
pub use record::{Record, RecordReader};
pub use validate::{BatchRejection, ProduceRules, TimestampType, ValidationBudget, validate};

/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;

/// Computes a CRC-32C, with hardware instructions where the processor has them.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
