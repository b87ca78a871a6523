//! Works on the nodes' log segments, which both systems keep in Kafka's format: damages them during a run, and reads
//! them all at the end.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::Node;
use crate::history::HistoryEvent;
use crate::run::{Placement, Run, wait_until};

/// The size of the two fields that begin a batch: its base offset, and the length of the rest.
const BATCH_PREFIX: usize = 12;
/// How many bytes on each side of a flipped bit are compared to tell whether the damage is still there.
const MARGIN: usize = 8;

/// What one node's segments hold of a partition at the end of a run.
#[derive(Serialize, Deserialize)]
pub struct ReplicaContents {
    pub partition: String,
    pub node: Node,
    /// How many bits the harness flipped that the node may never have read. They are flipped back before hashing.
    #[serde(default)]
    pub unread_flips: usize,
    /// The base offset of each batch, and a hash of all its bytes. Trailing bytes that are not a whole batch get the
    /// offset -1.
    pub batches: Vec<(i64, u32)>,
}

impl HistoryEvent for ReplicaContents {
    const KIND: &str = "replica";
}

/// A bit that the harness has flipped in a segment, and that the node may not have noticed yet.
pub(super) struct BitFlip {
    pub(super) node: Node,
    partition: String,
    segment: PathBuf,
    position: usize,
    mask: u8,
    /// The bytes around `position`, after the flip.
    surrounding_bytes: Vec<u8>,
}

impl Cluster {
    /// Flips one bit in a segment of one of `partitions`, on a node that is held down. Returns that partition's name,
    /// or `None` if all are empty.
    pub fn corrupt(&self, node: Node, partitions: &[String], rng: &mut Rng) -> Result<Option<String>> {
        let host = self.host(node);
        let _state_lock = host.state.lock();
        let mut candidates = Vec::new();
        for partition in partitions {
            let segments = self.read_segments(node, partition)?.into_iter().filter(|(_, bytes)| !bytes.is_empty());
            candidates.extend(segments.map(|(path, bytes)| (partition.clone(), path, bytes)));
        }
        let Some((partition, segment, mut bytes)) = rng.choice(candidates) else { return Ok(None) };
        let position = rng.usize(..bytes.len());
        let mask = 1 << rng.u8(..8);
        bytes[position] ^= mask;
        File::options().write(true).open(&segment)?.write_all_at(&[bytes[position]], position as u64)?;
        if let Some(disk) = &host.disk {
            disk.persist_damage(&segment, position, bytes[position])?;
        }
        let surrounding_bytes = bytes.into_iter().skip(position.saturating_sub(MARGIN)).take(2 * MARGIN).collect();
        self.bit_flips.lock().push(BitFlip {
            node,
            partition: partition.clone(),
            segment,
            position,
            mask,
            surrounding_bytes,
        });
        Ok(Some(partition))
    }

    /// Deletes one file of one of `partitions`, on a node that is held down. Returns that partition's name, or `None`
    /// if there are no files.
    pub fn lose_file(&self, node: Node, partitions: &[String], rng: &mut Rng) -> Result<Option<String>> {
        let host = self.host(node);
        let _state_lock = host.state.lock();
        // Choose the kind of file first. Otherwise the rare kinds would hardly ever be picked among the many segments.
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for partition in partitions {
            let entries = match fs::read_dir(host.data_dir.join(partition)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries {
                let path = entry?.path();
                if let Some(kind) = path.extension().or(path.file_name()).filter(|_| path.is_file()) {
                    by_kind.entry(kind.to_owned()).or_default().push((partition, path.clone()));
                }
            }
        }
        let Some((partition, path)) = rng.choice(by_kind.values()).and_then(|files| rng.choice(files)) else {
            return Ok(None);
        };
        fs::remove_file(path)?;
        writeln!(&host.log, "--- the harness has deleted {}", path.display())?;
        Ok(Some(partition.to_string()))
    }

    /// Notes that the damaged partition was read in full. The node must then have repaired it, so the final comparison
    /// of the replicas no longer undoes its flipped bits.
    pub fn mark_damage_read(&self, partition: &str) {
        self.bit_flips.lock().retain(|flip| flip.partition != partition);
    }

    /// Reads a replica's segment files in the order of their offsets. A missing directory or file yields none.
    fn read_segments(&self, node: Node, partition: &str) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let read = || {
            let mut paths = fs::read_dir(self.host(node).data_dir.join(partition))?
                .map(|entry| Ok(entry?.path()))
                .collect::<std::io::Result<Vec<_>>>()?;
            paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
            paths.sort();
            paths.into_iter().map(|path| fs::read(&path).map(|bytes| (path, bytes))).collect::<std::io::Result<_>>()
        };
        match read() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            segments => Ok(segments?),
        }
    }

    fn read_replica(&self, node: Node, partition: &str) -> Result<ReplicaContents> {
        let mut replica =
            ReplicaContents { partition: partition.to_owned(), node, unread_flips: 0, batches: Vec::new() };
        for (path, mut bytes) in self.read_segments(node, partition)? {
            for flip in self.bit_flips.lock().iter().rev().filter(|flip| flip.segment == path) {
                replica.unread_flips += usize::from(flip.undo(&mut bytes));
            }
            replica.batches.extend(hash_batches(&bytes));
        }
        Ok(replica)
    }
}

impl BitFlip {
    /// Flips the bit back in `bytes` if the damage is still there, and returns whether it was.
    fn undo(&self, bytes: &mut [u8]) -> bool {
        let is_there = bytes
            .get(self.position.saturating_sub(MARGIN)..)
            .is_some_and(|rest| rest.starts_with(&self.surrounding_bytes));
        if is_there {
            bytes[self.position] ^= self.mask;
        }
        is_there
    }
}

/// Gives the followers time to fetch the last batches, and then records what each replica holds, whether or not they
/// are equal.
pub fn record_replicas(run: &Run) -> Result<()> {
    let read = |Placement { partition, replicas }: &Placement| {
        replicas.iter().map(|node| run.cluster.read_replica(*node, partition)).collect::<Result<Vec<_>>>()
    };
    let are_equal =
        |replicas: &Vec<ReplicaContents>| replicas.iter().all(|replica| replica.batches == replicas[0].batches);
    let placements = run.placements();
    let mut contents = Ok(Vec::new());
    wait_until(run.setup.recovery_timeout(), || {
        contents = placements.iter().map(read).collect::<Result<Vec<_>>>();
        contents.as_ref().map_or(true, |contents| contents.iter().all(are_equal))
    });
    for replica in contents?.iter().flatten() {
        run.history.record(replica);
    }
    Ok(())
}

/// Splits a segment into batches, and returns the base offset and a hash of each.
fn hash_batches(mut bytes: &[u8]) -> impl Iterator<Item = (i64, u32)> {
    fn first_batch(bytes: &[u8]) -> Option<(i64, &[u8])> {
        let (offset, rest) = bytes.split_first_chunk()?;
        let length = u32::from_be_bytes(*rest.first_chunk()?) as usize;
        Some((i64::from_be_bytes(*offset), bytes.get(..BATCH_PREFIX + length)?))
    }
    std::iter::from_fn(move || {
        let (offset, batch) = first_batch(bytes).unwrap_or((-1, bytes));
        let mut hasher = DefaultHasher::new();
        bytes = &bytes[batch.len()..];
        batch.hash(&mut hasher);
        (!batch.is_empty()).then(|| (offset, hasher.finish() as u32))
    })
}
