//! Reading and replaying a stored write-ahead log.

use super::*;

/// A node wrote this file. It holds the records `a`, `b` and `c` of `t-0`, each in a frame of its own, and between `b`
/// and `c` a record of a topic that was then deleted.
const SAMPLE: &[u8] = include_bytes!("../../../../tests/data/format-3.wal");

/// Opens a directory that holds nothing but `file` as its write-ahead log, and returns each log's name and end offset.
fn replay(file: &[u8]) -> Vec<(String, i64)> {
    let dir = TestDir::new(|_| ());
    let path = dir.directory.path().join("00000000000000000001.wal");
    fs::write(&path, file).unwrap();
    let (_, recovered) = dir.store();
    assert!(!path.exists());
    recovered.logs.iter().map(|(log, _)| (log.name().to_string(), log.end_offset().0)).collect()
}

fn is_damaged(file: &[u8]) -> bool {
    let mut contents = WalContents::default();
    contents.add_file(&[file, &[0; 2000]].concat());
    contents.is_damaged
}

#[test]
fn a_stored_write_ahead_log_is_replayed_without_its_deleted_topic() {
    assert_eq!(replay(SAMPLE), [("t-0".to_owned(), 3)]);
    assert_eq!(replay(&SAMPLE[..SAMPLE.len() - 5]), [("t-0".to_owned(), 2)]);
}

#[test]
fn a_flipped_bit_in_any_frame_but_the_last_is_damage_and_a_torn_tail_never_is() {
    let frame_bytes = |start: usize| 20 + u32::from_be_bytes(*SAMPLE[start..].first_chunk().unwrap()) as usize;
    let frame_starts =
        std::iter::successors(Some(0), |&start| Some(start + frame_bytes(start)).filter(|&next| next < SAMPLE.len()));
    let last_frame = frame_starts.last().unwrap();
    for position in 0..SAMPLE.len() {
        let mut flipped = SAMPLE.to_vec();
        flipped[position] ^= 1;
        assert_eq!(is_damaged(&flipped), position < last_frame, "a flip at {position}");
        assert!(!is_damaged(&SAMPLE[..position]), "a tear at {position}");
    }
}
