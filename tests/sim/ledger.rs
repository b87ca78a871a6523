//! All that has been committed to one partition, byte for byte, to hold each replica's files against.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use floodmark_wire::records::BatchHeader;
use floodmark_wire::{Offset, PartitionId};

use crate::cluster::DATA_DIRECTORY;
use crate::disk::{SimDisk, SimFile};

pub struct Ledger {
    bytes: Vec<u8>,
    /// Where each batch begins, and where the last one ends.
    positions: BTreeMap<Offset, usize>,
}

/// One replica's segments, by base offset.
pub struct Segments(Vec<(Offset, Arc<SimFile>)>);

impl Segments {
    /// Empty if the directory is that of an earlier topic with the same name.
    pub fn on(disk: &SimDisk, topic: &str, id: PartitionId) -> Self {
        let files = disk.files_in(&Path::new(DATA_DIRECTORY).join(format!("{topic}-{}", id.index)));
        let names_topic = |content: &[u8]| content.ends_with(id.topic.to_string().as_bytes());
        let is_ours = files.get("partition.metadata").is_some_and(|file| file.inspect(false, names_topic));
        let segment = |(name, file): (String, _)| Some((Offset(name.strip_suffix(".log")?.parse().ok()?), file));
        Self(files.into_iter().filter(|_| is_ours).filter_map(segment).collect())
    }
}

impl Ledger {
    pub fn new() -> Self {
        Self { bytes: Vec::new(), positions: [(Offset(0), 0)].into() }
    }

    pub fn end(&self) -> Offset {
        *self.positions.keys().next_back().unwrap()
    }

    /// How far `log` is the same as the ledger, from wherever it starts.
    pub fn agreement(&self, log: &Segments, is_durable: bool) -> Offset {
        let mut agreed = log.0.first().and_then(|(base, _)| self.positions.get(base).copied()).unwrap_or(0);
        for (base, file) in &log.0 {
            if self.positions.get(base) != Some(&agreed) {
                break;
            }
            agreed += file.inspect(is_durable, |bytes| common_prefix(bytes, &self.bytes[agreed..]));
        }
        *self.positions.iter().rev().find(|&(_, &position)| position <= agreed).unwrap().0
    }

    /// Takes the batches of `log`, which agrees with the ledger so far, up to `end`.
    pub fn extend(&mut self, log: &Segments, end: Offset) {
        while self.end() < end {
            let (base, file) = log.0.iter().rfind(|(base, _)| *base <= self.end()).unwrap();
            file.inspect(false, |bytes| {
                let rest = &bytes[self.bytes.len() - self.positions[base]..];
                let header = BatchHeader::parse(rest).unwrap();
                self.bytes.extend_from_slice(&rest[..header.size]);
                self.positions.insert(header.end_offset(), self.bytes.len());
            });
        }
    }

    pub fn truncate(&mut self, end: Offset) {
        self.positions.retain(|&offset, _| offset <= end);
        self.bytes.truncate(self.positions[&end]);
    }
}

fn common_prefix(one: &[u8], other: &[u8]) -> usize {
    let len = one.len().min(other.len());
    if one[..len] == other[..len] { len } else { one.iter().zip(other).take_while(|(one, other)| one == other).count() }
}
