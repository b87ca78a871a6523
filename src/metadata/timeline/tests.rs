use std::net::Ipv4Addr;

use floodmark_security::{Caller, Principal};
use floodmark_wire::NodeId;

use super::*;
use crate::decide::{DraftBatch, LogReports};
use crate::{BrokerState, MetadataImage, PartitionChangeCause};

fn alice() -> Actor {
    Actor::new(Caller { principal: Principal::user("a"), address: Ipv4Addr::LOCALHOST.into() }, "c")
}

fn image_with(events: impl IntoIterator<Item = Event>) -> MetadataImage {
    let mut reports = LogReports::default();
    let mut draft = DraftBatch::new(MetadataImage::default(), &mut reports, 0, Default::default());
    for event in events {
        draft.record_event(event);
    }
    draft.image().clone()
}

#[test]
fn each_category_is_bounded_and_none_pushes_out_another() {
    let deletion = AdminChange::of_topic(AdminAction::DeleteTopic, "t").into_events(None, 0);
    let purge = AdminChange::of_topic(AdminAction::DeleteRecords, "t").into_events(None, 0);
    let flapping =
        (0..20_000).map(|at_ms| Event { at_ms, detail: EventDetail::Broker(NodeId(1), BrokerState::Silent) });
    let reset = AdminChange::of_group(AdminAction::SetOffsets, &"g".repeat(30_000)).into_events(None, 0);
    let image =
        image_with(deletion.iter().cloned().chain(flapping).chain(purge).chain(reset.into_iter().cycle().take(200)));

    let count = |kind| image.timeline.range(..).filter(|(_, event)| event.detail.kind() == kind).count();
    assert_eq!(
        ["topic_deleted", "broker_state_changed", "records_deleted", "offsets_set"].map(count),
        [1, MAX_EVENTS, 1, 69]
    );
    assert_eq!(image.timeline.range(..).nth(1).unwrap().1.at_ms, 10_000);
    let mut rebuilt = MetadataImage::default();
    for record in image.records() {
        rebuilt.apply(&MetadataChange::Put(record));
    }
    assert_eq!(rebuilt, image);
}

#[test]
fn a_large_change_is_split_and_loses_no_value() {
    let values = (0..250).map(|index| ValueChange::of_partition(index, Some(1), Some("é".repeat(5000))));
    let events = AdminChange::of_topic(AdminAction::Reassign, "t").with_values(values).into_events(None, 0);
    let lines = Vec::from_iter(events.iter().map(|event| event.detail.sentence().to_string()));
    assert_eq!(Vec::from_iter(lines.iter().map(|line| line.matches("é…").count())), [100, 100, 50]);
}

#[test]
fn what_a_client_has_chosen_stays_on_one_line() {
    let evil = "x\n\u{1b}[2J\u{202e}";
    let actor = Actor::new(Caller { principal: Principal::user(evil), ..alice().caller }, evil);
    let change = AdminChange::of_group(AdminAction::ChangeSettings, evil).with_values([ValueChange::added(evil, evil)]);
    let line = change.into_events(Some(&actor), 0)[0].detail.sentence().to_string();
    assert_eq!(line.matches(r"x\n\u{1b}[2J\u{202e}").count(), 5, "{line}");
}

#[test]
fn the_stored_bytes_never_change() {
    let change = AdminChange {
        action: AdminAction::RaiseFormatLevel,
        actor: Some(alice()),
        topic: Some("t".into()),
        group: Some("g".into()),
        node: Some(NodeId(1)),
        values: vec![ValueChange::new("n", Some("o"), Some("w"))],
    };
    let partitions = vec![AffectedPartition { topic: "t".into(), index: 1, old: 2, new: 3 }];
    let event = PartitionEvent::Elected(NodeId(1), PartitionChangeCause::Restore);
    let pinned: [(EventDetail, &[u8]); 5] = [
        (
            EventDetail::Admin(change),
            b"\x00\x14\x01\x06User:a\x00\x7f\x00\x00\x01\x01c\x01\x01t\x01\x01g\x01\x02\x01\x01n\x01\x01o\x01\x01w",
        ),
        (EventDetail::Broker(NodeId(1), BrokerState::Silent), &[1, 2, 3]),
        (EventDetail::NewController { node: NodeId(1), term: 4 }, &[2, 2, 4]),
        (EventDetail::QuorumRegained { node: NodeId(1), lost_for_ms: 4 }, &[3, 2, 4]),
        (EventDetail::Partitions { event, partitions, omitted: 5 }, b"\x04\x03\x02\x0e\x01\x01t\x02\x04\x06\x05"),
    ];
    for (detail, bytes) in pinned {
        let change = MetadataChange::Put(MetadataRecord::Event(7, Event { at_ms: 4, detail }.into()));
        assert_eq!(change.encode(), (vec![13, 0, 0, 0, 0, 0, 0, 0, 7], Some([&[14, 7, 8], bytes].concat())));
    }
    let (key, _) = MetadataChange::RemoveEvent(7).encode();
    assert_eq!(MetadataChange::decode(&key, None), Ok(MetadataChange::RemoveEvent(7)));
}
