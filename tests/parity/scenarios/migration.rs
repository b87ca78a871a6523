//! A live group going from the classic protocol to the consumer protocol, and back.

use floodmark_wire::text;

use super::{classic_groups, committed_offsets, consumer_groups};
use crate::talk::Talk;

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("migrated", 2, &[]).await;
    talk.turn_to_coordinator().await;
    let (mut old, mut new) =
        (classic_groups::Member::new("moving", topic), consumer_groups::Member::new("moving", "z", topic));
    old.enter(talk, "classic join", 9).await;
    talk.quietly(5, &old.sync(&[0, 1])).await;
    talk.once("heartbeat to a classic group", new.beat().with_member_epoch(1)).await;
    new.say(talk, "upgrade", consumer_groups::Member::join).await;
    talk.once("describe the upgraded", consumer_groups::describe("moving")).await;
    talk.once("classic member is told", old.heartbeat()).await;
    talk.once("classic commit", old.commit()).await;
    talk.once("classic sync too early", old.sync(&[])).await;
    old.enter(talk, "classic join again", 9).await;
    talk.once("classic sync", old.sync(&[])).await;
    talk.once("classic heartbeat", old.heartbeat()).await;
    new.say(talk, "new member gets its share", consumer_groups::Member::beat).await;
    let behind = classic_groups::Member { generation: 1, ..old.clone() };
    talk.once("classic heartbeat of an old generation", behind.heartbeat()).await;
    talk.once("classic join with another type", old.join().with_protocol_type(text("connect"))).await;

    talk.once("downgrade", new.beat().with_member_epoch(-1)).await;
    talk.once("describe the downgraded", committed_offsets::describe("moving")).await;
    talk.once("heartbeat after the downgrade", old.heartbeat()).await;
    old.enter(talk, "join after the downgrade", 9).await;
    talk.quietly(5, &old.leave(5)).await;
    new.say(talk, "an empty classic group changes", consumer_groups::Member::join).await;
    talk.quietly(1, &new.beat().with_member_epoch(-1)).await;
    classic_groups::Member::new("moving", topic).enter(talk, "an empty consumer group changes", 9).await;
    talk.once("offsets have stayed", crate::requests::fetch_offsets("moving", None, 9)).await;

    let worker = consumer_groups::Member::new("workers", "a", topic);
    talk.once("upgrade a group of another type", worker.join()).await;
}
