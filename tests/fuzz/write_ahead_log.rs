//! Fuzzes the reader and the replay of the write-ahead log. Whatever a file holds, the directory must open, and nothing
//! may be written outside it.
//!
//! If the first byte of an input is odd, the rest is the content of one frame, which is given valid checksums.
//! Otherwise the rest is a whole file.

use std::fs;
use std::sync::Arc;

use floodmark_host::os::OsDisk;
use floodmark_storage::{LogResources, LogStore, WalContents};
use floodmark_wire::records::checksum;
use tempfile::TempDir;

const SAMPLE: &[u8] = include_bytes!("../data/format-3.wal");
const FRAME_HEADER_BYTES: usize = 20;

pub fn run(input: &[u8]) -> bool {
    let Some((&mode, rest)) = input.split_first() else { return false };
    let file = if mode % 2 == 1 { first_frame(rest) } else { rest.to_vec() };
    let mut contents = WalContents::default();
    contents.add_file(&file);
    let writes = contents.logs.values().flat_map(|(_, writes)| writes);
    assert!(writes.map(|write| write.bytes.len()).sum::<usize>() <= file.len());
    if contents.logs.is_empty() {
        return false;
    }

    let parent = TempDir::new().unwrap();
    let directory = parent.path().join("data");
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("meta.properties"), "").unwrap();
    fs::write(directory.join("00000000000000000001.wal"), file).unwrap();
    LogStore::open(LogResources::new(Arc::new(OsDisk)), &[directory], &[], &Arc::default(), None, 0).unwrap();
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
    true
}

fn first_frame(content: &[u8]) -> Vec<u8> {
    let fields =
        [&(content.len() as u32).to_be_bytes()[..], &0_u64.to_be_bytes(), &checksum(content).to_be_bytes()].concat();
    let position = 0_u64.to_be_bytes();
    let header_checksum = checksum(&[&fields[..], &position].concat());
    [&fields[..], &header_checksum.to_be_bytes(), content].concat()
}

pub fn samples() -> Vec<Vec<u8>> {
    let mut entries = vec![1];
    let mut rest = SAMPLE;
    while let Some(length) = rest.first_chunk() {
        let (content, later_frames) = rest[FRAME_HEADER_BYTES..].split_at(u32::from_be_bytes(*length) as usize);
        entries.extend_from_slice(content);
        rest = later_frames;
    }
    vec![[&[0], SAMPLE].concat(), entries]
}
