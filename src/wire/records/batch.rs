//! A whole record batch, and iteration over the batches in a buffer.

use bytes::{Buf, Bytes};
use crc_fast::{CrcAlgorithm, Digest};

use super::header::CHECKSUMMED_FROM;
use super::{BatchHeader, HEADER_BYTES, RecordReader, checksum};
use crate::{LeaderEpoch, Malformed, Offset};

/// A record batch whose checksum has been verified.
///
/// The header and the records are separate buffers, so that a leader can write the offset and epoch into the header
/// while the records stay an uncopied slice of the request frame.
#[derive(Clone, Debug)]
pub struct Batch {
    header: BatchHeader,
    encoded_header: Bytes,
    body: Bytes,
}

impl BatchHeader {
    /// Verifies the checksum of the batch at the start of `bytes`, from which this header was parsed.
    pub fn verify(&self, bytes: &[u8]) -> Result<(), Malformed> {
        let Some(whole) = bytes.get(..self.size) else {
            return Err(Malformed::new(format!("a batch of {} bytes is cut off at {}", self.size, bytes.len())));
        };
        let stored = self.checksum;
        let computed = checksum(&whole[CHECKSUMMED_FROM..]);
        if stored != computed {
            return Err(Malformed::new(format!(
                "a batch is corrupt (stored crc = {stored}, computed crc = {computed})"
            )));
        }
        Ok(())
    }
}

impl Batch {
    /// Parses and verifies one batch, and removes it from the front of `bytes`.
    pub fn take(bytes: &mut Bytes) -> Result<Self, Malformed> {
        let header = BatchHeader::parse(bytes)?;
        header.verify(bytes)?;
        let encoded_header = bytes.slice(..HEADER_BYTES);
        let body = bytes.slice(HEADER_BYTES..header.size);
        bytes.advance(header.size);
        Ok(Self { header, encoded_header, body })
    }

    /// Builds a batch from a new or changed header and its encoded records, computing the header's size and checksum.
    pub(super) fn with_checksum(mut header: BatchHeader, body: Bytes) -> Self {
        header.size = HEADER_BYTES + body.len();
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(&header.encode()[CHECKSUMMED_FROM..]);
        digest.update(&body);
        header.checksum = digest.finalize() as u32;
        Self { header, encoded_header: Bytes::copy_from_slice(&header.encode()), body }
    }

    /// Sets the base offset and leader epoch. The checksum covers neither field, so it stays valid.
    pub fn assign_offset_and_epoch(&mut self, base_offset: Offset, leader_epoch: LeaderEpoch) {
        self.header = BatchHeader { base_offset, leader_epoch, ..self.header };
        let updated = self.header.encode();
        self.encoded_header = [&updated[..CHECKSUMMED_FROM], &self.encoded_header[CHECKSUMMED_FROM..]].concat().into();
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// Returns the encoded header and the encoded records, which together are the bytes of the batch.
    pub fn parts(&self) -> [&Bytes; 2] {
        [&self.encoded_header, &self.body]
    }

    /// Copies the batch into one buffer.
    pub fn to_bytes(&self) -> Bytes {
        [&self.encoded_header[..], &self.body].concat().into()
    }

    /// Copies the batch into a buffer of its own, so that it no longer keeps a larger frame in memory.
    pub fn into_own_buffer(self) -> Self {
        let mut encoded_header = self.to_bytes();
        let body = encoded_header.split_off(HEADER_BYTES);
        Self { header: self.header, encoded_header, body }
    }

    /// Returns the records, decompressing them if necessary. Fails if they decompress to more than `max_bytes`.
    pub fn records(&self, max_bytes: usize) -> Result<RecordReader, Malformed> {
        Ok(RecordReader::new(self.header, self.header.codec()?.decompress(&self.body, max_bytes)?))
    }
}

/// Iterates over the batches in a buffer, stopping after the first error. A fetch response may end with a partial
/// batch, which is skipped.
pub struct Batches(pub Bytes);

impl Iterator for Batches {
    type Item = Result<Batch, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        let is_partial = || BatchHeader::parse(&self.0).is_ok_and(|header| header.size > self.0.len());
        if self.0.len() < HEADER_BYTES || is_partial() {
            return None;
        }
        let batch = Batch::take(&mut self.0);
        if batch.is_err() {
            self.0.clear();
        }
        Some(batch)
    }
}
