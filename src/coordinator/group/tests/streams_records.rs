//! Tests of loading a streams group from records that have been damaged.

use proptest::prelude::*;
use proptest::sample::Index;

use super::streams::TestThread;
use super::*;

proptest! {
    /// A record either fails the load, or gives a group that can be described, served and, once empty, deleted.
    #[test]
    fn a_damaged_record_never_causes_a_panic(
        damage in prop::collection::vec(any::<(Index, Index, Option<u8>)>(), 1..4),
    ) {
        let mut coordinator = GroupFixture::for_streams();
        let mut thread = TestThread::new("a", "p");
        coordinator.settle(&mut [&mut thread, &mut TestThread::new("b", "q")]);
        let mut records = coordinator.journal.records.clone();
        for (record, position, byte) in damage {
            let (_, value) = record.get_mut(&mut records);
            let Some(value) = value.as_mut().filter(|value| !value.is_empty()) else { continue };
            match byte {
                Some(byte) => *position.get_mut(value) = byte,
                None => value.truncate(position.index(value.len())),
            }
        }
        if coordinator.load(&records).is_err() {
            return Ok(());
        }
        let description = coordinator.group.describe(&coordinator.image).unwrap();
        let (listing, members) = description.into_assigned_members(&coordinator.image);
        prop_assert_eq!((listing.kind, members.len()), (GroupKind::Streams, 2));
        // Either heartbeat may be refused.
        let _ = thread.heartbeat(&mut coordinator);
        let _ = TestThread::new("c", "r").heartbeat(&mut coordinator);
        coordinator.advance_time(WEEK);
        prop_assert_eq!(coordinator.step(Group::delete), Ok(()));
    }
}
