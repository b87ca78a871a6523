//! Fuzzes log recovery. However a log's files are damaged, the log must open, serve only complete batches, and accept
//! appends.
//!
//! The first byte of an input is the recovery point. Each following group of five bytes is one edit: the file's number,
//! the kind of edit, a two-byte position and a value.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use floodmark_config::TopicConfig;
use floodmark_host::os::OsDisk;
use floodmark_storage::*;
use floodmark_wire::records::{
    Batch, BatchBuilder, BatchHeader, BatchProducer, Batches, Codec, TransactionMarker, TransactionResult,
};
use floodmark_wire::{LeaderEpoch, Offset, PartitionId, ProducerIdAndEpoch, TopicId};
use tempfile::TempDir;

use crate::batches::fix_length_and_checksum;

const BATCHES: u8 = 15;
const PARTITION: &str = "t-0";

/// The name and content of each file of an undamaged log, sorted by name. A transactional producer wrote it across
/// several segments and leader epochs.
static INTACT_FILES: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let directory = TempDir::new().unwrap();
    let producer = ProducerIdAndEpoch::new(7, 0);
    let mut log = open_log(directory.path());
    for number in 0..i32::from(BATCHES) {
        let epoch = LeaderEpoch(number / 4);
        let base_sequence = number - number / 3;
        let batch = match number % 3 {
            2 => TransactionMarker {
                producer,
                result: TransactionResult::new(number % 2 == 0),
                coordinator_epoch: epoch,
            }
            .to_batch(0),
            _ => one_record(number.into())
                .finish_in_transaction(BatchProducer { base_sequence, ..BatchProducer::without_sequence(producer) }),
        };
        log.append(batch, epoch, 0).unwrap();
    }
    let high_watermark = log.end_offset();
    FlushJob::plan(&mut log, FlushDepth::Closing, high_watermark, 0).unwrap().unwrap().run().unwrap();
    let paths = fs::read_dir(directory.path().join(PARTITION)).unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(paths.map(|path| (path.file_name().unwrap().into(), fs::read(&path).unwrap())));
    files.sort();
    files
});

pub fn run(input: &[u8]) -> bool {
    let Some((&recovery_point, edits)) = input.split_first() else { return false };
    let directory = TempDir::new().unwrap();
    let recovery_point = Offset((recovery_point % (BATCHES + 1)).into());
    let mut files = Vec::from_iter(INTACT_FILES.iter().map(|(name, content)| (name, Some(content.clone()))));
    for &[file, kind, high, low, value] in edits.as_chunks().0.iter().take(16) {
        let (_, content) = &mut files[usize::from(file) % INTACT_FILES.len()];
        damage_file(content, kind, u16::from_be_bytes([high, low]).into(), value);
    }
    fs::create_dir(directory.path().join(PARTITION)).unwrap();
    for (name, content) in files.into_iter().filter_map(|(name, content)| Some((name, content?))) {
        fs::write(directory.path().join(PARTITION).join(name), content).unwrap();
    }

    let mut log = open_log(directory.path());
    recover_log(&mut log, recovery_point, 0).unwrap();
    let end = log.end_offset();
    let is_fully_readable = read_all(&mut log) == end;
    assert!(
        is_fully_readable || recovery_point > Offset(0),
        "recovery checked the whole log, yet part of it is unreadable"
    );
    // A lookup in a damaged log may fail, but must not panic.
    let _ = log.reader().find_by_time(7).map(|lookup| lookup.run());
    let epoch = log.end().epoch.unwrap_or(LeaderEpoch(0));
    log.append(one_record(99).finish(Codec::None, None), epoch, 0).unwrap();
    assert_eq!(log.end_offset(), end + 1);
    is_fully_readable && end == Offset(BATCHES.into())
}

/// Applies one edit to a file's content. `None` stands for a deleted file.
fn damage_file(file: &mut Option<Vec<u8>>, kind: u8, position: usize, value: u8) {
    let Some(content) = file.as_mut().filter(|content| !content.is_empty()) else { return };
    let position = position % content.len();
    match kind % 8 {
        0 => *file = None,
        1 => content.truncate(position),
        2 => content.extend_from_within(position..),
        3 => {
            let end = content.len().min(position + 8);
            content[position..end].fill(value);
        }
        4 => content[position] = value,
        _ => {
            // Change one byte and then fix every batch's checksum, so that the damage gets past the CRC check.
            let mut start = 0;
            content[position] = value;
            while let Some(size) = content.get(start..).and_then(|rest| Some(BatchHeader::parse(rest).ok()?.size)) {
                if let Some(batch) = content.get_mut(start..start + size) {
                    fix_length_and_checksum(batch);
                }
                start += size;
            }
        }
    }
}

/// Reads the log from its start, and returns the offset at which reading stops. Damage that the log itself reports is
/// skipped, by advancing the log start offset past it.
fn read_all(log: &mut Log) -> Offset {
    let mut from = log.first_offset();
    let until = log.end_offset();
    while from < until {
        let fetched = match log.reader().read(ReadRange { from, until, max_bytes: 300, at_least_one: true }, Offset(0))
        {
            LogRead::Ready(fetched) => Ok(fetched),
            LogRead::FromDisk(read) => read.run(ReadMode::Blocking),
        };
        let Ok(fetched) = fetched else {
            let Some(damaged) = log.first_damage().filter(|damaged| damaged.offsets.contains(&from)) else { break };
            from = damaged.offsets.end;
            log.advance_start_offset(from);
            continue;
        };
        let batches = Vec::from_iter(Batches(fetched.records.to_bytes().unwrap()).map(Result::unwrap));
        let Some(next) = batches.last().map(|last: &Batch| last.header().end_offset()) else { break };
        assert!(next > from, "a read at {from} makes no progress");
        from = next;
    }
    from
}

fn open_log(directory: &Path) -> Log {
    let config = TopicConfig { segment_bytes: 500, index_interval_bytes: 100, ..TopicConfig::default() };
    let name = LogName { id: PartitionId::new(TopicId(1), 0), topic: "t".into() };
    std::fs::write(directory.join("meta.properties"), "").unwrap();
    Log::new(&LogResources::new(Arc::new(OsDisk)), directory, name, Arc::new(config))
}

fn one_record(timestamp: i64) -> BatchBuilder {
    let mut builder = BatchBuilder::default();
    builder.push(timestamp, Some(b"key"), Some(b"value"));
    builder
}

/// Each sample deletes one of the files that recovery can rebuild, which is any file but a segment.
pub fn samples() -> Vec<Vec<u8>> {
    let derived = (0..).zip(&*INTACT_FILES).filter(|(_, (name, _))| name.extension().is_none_or(|kind| kind != "log"));
    derived.flat_map(|(file, _)| [0, BATCHES].map(|recovery_point| vec![recovery_point, file, 0, 0, 0, 0])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const REMOVE: u8 = 0;
    const SET_BYTE_AND_FIX_CHECKSUM: u8 = 5;
    const EPOCH_LOW_BYTE: u8 = 15;
    const LAST_OFFSET_DELTA_HIGH_BYTE: u8 = 23;

    /// The number by which an edit refers to the `.log` file of segment `index`.
    fn segment_file_number(index: usize) -> u8 {
        let mut logs =
            (0..).zip(&*INTACT_FILES).filter(|(_, (name, _))| name.extension().is_some_and(|kind| kind == "log"));
        logs.nth(index).unwrap().0
    }

    #[test]
    fn a_flushed_batch_with_a_negative_last_offset_delta_does_not_send_a_reader_backwards() {
        assert!(!run(&[
            BATCHES,
            segment_file_number(0),
            SET_BYTE_AND_FIX_CHECKSUM,
            0,
            LAST_OFFSET_DELTA_HIGH_BYTE,
            0xf5
        ]));
    }

    #[test]
    fn a_first_batch_with_an_older_epoch_than_the_leader_epoch_checkpoint_can_be_read() {
        let edits = [
            [segment_file_number(0), REMOVE, 0, 0, 0],
            [segment_file_number(1), SET_BYTE_AND_FIX_CHECKSUM, 0, EPOCH_LOW_BYTE, 0],
        ];
        assert!(run(&[&[0], edits.as_flattened()].concat()));
    }
}
