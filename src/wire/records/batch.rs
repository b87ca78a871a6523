//! A whole batch whose checksum has been verified.

use bytes::{Buf, Bytes};
use crc_fast::{CrcAlgorithm, Digest};

use super::header::CHECKSUMMED_FROM;
use super::{BatchHeader, HEADER_BYTES, RecordReader, checksum};
use crate::{LeaderEpoch, Malformed, Offset};

/// The header and the records are separate buffers, so that a leader can stamp the one while the other stays a slice
/// of the frame that it arrived in.
#[derive(Clone, Debug)]
pub struct Batch {
    header: BatchHeader,
    encoded_header: Bytes,
    body: Bytes,
}

impl BatchHeader {
    /// Checks the batch that has this header, and that `bytes` start with, against its checksum.
    pub fn verify(&self, bytes: &[u8]) -> Result<(), Malformed> {
        let Some(whole) = bytes.get(..self.size) else {
            return Err(Malformed::new(format!("a batch of {} bytes is cut off at {}", self.size, bytes.len())));
        };
        match (self.checksum, checksum(&whole[CHECKSUMMED_FROM..])) {
            (stored, computed) if stored == computed => Ok(()),
            (stored, computed) => {
                Err(Malformed::new(format!("a batch is corrupt (stored crc = {stored}, computed crc = {computed})")))
            }
        }
    }
}

impl Batch {
    /// Takes one batch off the front of `bytes`.
    pub fn take(bytes: &mut Bytes) -> Result<Self, Malformed> {
        let header = BatchHeader::parse(bytes)?;
        header.verify(bytes)?;
        let (encoded_header, body) = (bytes.slice(..HEADER_BYTES), bytes.slice(HEADER_BYTES..header.size));
        bytes.advance(header.size);
        Ok(Self { header, encoded_header, body })
    }

    /// A batch of `body` under a new or changed header, whose size and checksum are worked out here.
    pub(super) fn with_checksum(mut header: BatchHeader, body: Bytes) -> Self {
        header.size = HEADER_BYTES + body.len();
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(&header.encode()[CHECKSUMMED_FROM..]);
        digest.update(&body);
        header.checksum = digest.finalize() as u32;
        Self { header, encoded_header: Bytes::copy_from_slice(&header.encode()), body }
    }

    /// Gives the batch its place in a log. The checksum covers neither field.
    pub fn assign_offset_and_epoch(&mut self, base_offset: Offset, leader_epoch: LeaderEpoch) {
        self.header = BatchHeader { base_offset, leader_epoch, ..self.header };
        let stamped = self.header.encode();
        self.encoded_header = [&stamped[..CHECKSUMMED_FROM], &self.encoded_header[CHECKSUMMED_FROM..]].concat().into();
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// The bytes of the batch, in order.
    pub fn parts(&self) -> [&Bytes; 2] {
        [&self.encoded_header, &self.body]
    }

    /// A copy of the batch in one buffer.
    pub fn to_bytes(&self) -> Bytes {
        [&self.encoded_header[..], &self.body].concat().into()
    }

    /// The same batch in buffers of its own.
    pub fn into_own_buffer(self) -> Self {
        let mut encoded_header = self.to_bytes();
        Self { header: self.header, body: encoded_header.split_off(HEADER_BYTES), encoded_header }
    }

    /// Decompresses the records, unless they come to more than `max_bytes`.
    pub fn records(&self, max_bytes: usize) -> Result<RecordReader, Malformed> {
        Ok(RecordReader::new(self.header, self.header.codec()?.decompress(&self.body, max_bytes)?))
    }
}

/// The batches in a buffer. A fetch may end in part of a batch, which is left out.
pub struct Batches(pub Bytes);

impl Iterator for Batches {
    type Item = Result<Batch, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        let cut_off = || BatchHeader::parse(&self.0).is_ok_and(|header| header.size > self.0.len());
        if self.0.len() < HEADER_BYTES || cut_off() {
            return None;
        }
        Some(Batch::take(&mut self.0).inspect_err(|_| self.0.clear()))
    }
}
