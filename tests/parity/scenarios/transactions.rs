//! The transaction coordinator, under both protocols.

use floodmark_wire::text;
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;
use crate::transactor::{Transactor, init};

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("transacted", 2, &[]).await;
    ids(talk, topic).await;
    older_protocol(talk, topic).await;
    newer_protocol(talk, topic).await;
    timeouts(talk, topic).await;
    listing(talk, topic).await;
}

async fn ids(talk: &mut Talk, topic: Topic) {
    let first = talk.transactor("id", 60_000).await;
    talk.once("describe a new id", first.describe()).await;
    talk.each("init again", |_| init("id")).await;
    let current = first.in_epoch(6);
    talk.each_of("renew, and retry that", 3..=5, |_| current.renew()).await;
    talk.each_of("renew an old epoch", 3..=5, |_| first.renew()).await;
    talk.once("renew as a stranger", current.stranger().renew()).await;
    talk.once("renew an unknown id", Transactor { id: "unknown", ..current }.renew()).await;
    for timeout_ms in [0, 900_001] {
        talk.once(&format!("a timeout of {timeout_ms}"), init("id").with_transaction_timeout_ms(timeout_ms)).await;
    }
    let nobody = Transactor { id: "nobody", ..first };
    for (who, of) in [
        ("nobody", nobody),
        ("no id", Transactor { id: "", ..first }),
        ("a stranger", first.stranger()),
        ("an old epoch", first),
    ] {
        talk.each(&format!("add as {who}"), |version| of.add(&[(topic, &[0])], version)).await;
        talk.each(&format!("add offsets as {who}"), |_| of.add_offsets("g")).await;
        talk.each(&format!("end as {who}"), |_| of.end(true)).await;
        talk.once(&format!("describe {who}"), of.describe()).await;
    }
    talk.turn_to(talk.node % 3 + 1).await;
    talk.each("init elsewhere", |_| init("id")).await;
    talk.each("add elsewhere", |version| current.add(&[(topic, &[0])], version)).await;
    talk.once("add offsets elsewhere", current.add_offsets("g")).await;
    talk.each("end elsewhere", |_| current.end(true)).await;
    talk.once("describe elsewhere", current.describe()).await;
    talk.once("list elsewhere", ListTransactionsRequest::default()).await;
}

async fn older_protocol(talk: &mut Talk, topic: Topic) {
    let producer = talk.transactor("older", 60_000).await;
    for commits in [true, false] {
        talk.each_of(&format!("end nothing, {commits}"), 0..=4, |_| producer.end(commits)).await;
    }
    talk.each("add what is missing", |version| producer.add(&[(topic, &[0, 9]), (MISSING, &[0])], version)).await;
    talk.each("add", |version| producer.add(&[(topic, &[0])], version)).await;
    talk.each("add offsets", |_| producer.add_offsets("g")).await;
    let verify = |version| {
        let mut request = producer.add(&[(topic, &[0, 1])], version);
        request.transactions[0].verify_only = true;
        request
    };
    talk.each_of("verify", 4..=5, verify).await;
    talk.once("describe an open one", producer.describe()).await;
    talk.ask("commit", 3, producer.end(true)).await;
    talk.until_complete(producer).await;
    talk.once("describe a committed one", producer.describe()).await;
    talk.each_of("commit again", 0..=4, |_| producer.end(true)).await;
    talk.each_of("abort what has committed", 0..=4, |_| producer.end(false)).await;

    talk.quietly(3, &producer.add(&[(topic, &[1])], 3)).await;
    let successor = talk.transactor("older", 60_000).await;
    talk.once("describe after a fence", successor.describe()).await;
    talk.each("commit after a fence", |_| producer.end(true)).await;
    talk.once("renew after a fence", producer.renew()).await;

    talk.quietly(3, &successor.add(&[(topic, &[1])], 3)).await;
    let renewed = talk.until(5, &successor.renew(), |reply| reply.error_code == 0).await;
    talk.note::<InitProducerIdRequest>("renew in mid-transaction", 5, &renewed);
}

async fn newer_protocol(talk: &mut Talk, topic: Topic) {
    let first = talk.transactor("newer", 60_000).await;
    talk.once("commit nothing", first.end(true)).await;
    talk.once("abort nothing", first.end(false)).await;
    talk.until_complete(first).await;
    for (epoch, commits) in [(1, true), (2, false)] {
        let (producer, step) = (first.in_epoch(epoch), |what| format!("{what}, {commits}"));
        talk.quietly(5, &producer.add(&[(topic, &[0])], 5)).await;
        talk.once(&step("end an open one in the epoch before"), first.in_epoch(epoch - 1).end(false)).await;
        talk.once(&step("end"), producer.end(commits)).await;
        talk.until_complete(producer).await;
        talk.once(&step("describe what has ended"), producer.describe()).await;
        talk.once(&step("end again"), producer.end(commits)).await;
        talk.once(&step("end again the other way"), producer.end(!commits)).await;
        talk.once(&step("commit in the next epoch"), first.in_epoch(epoch + 1).end(true)).await;
    }
    talk.once("renew with no word of the new epoch", first.in_epoch(2).renew()).await;
    talk.once("abort in the epoch before a renewal", first.in_epoch(2).end(false)).await;
}

async fn timeouts(talk: &mut Talk, topic: Topic) {
    let producer = talk.transactor("slow", 100).await;
    talk.quietly(3, &producer.add(&[(topic, &[0])], 3)).await;
    talk.until_complete(producer).await;
    talk.once("describe after a timeout", producer.describe()).await;
    talk.ask("add after a timeout", 3, producer.add(&[(topic, &[0])], 3)).await;
    talk.each("commit after a timeout", |_| producer.end(true)).await;
    talk.each("abort after a timeout", |_| producer.end(false)).await;
    talk.once("renew after a timeout", producer.renew()).await;
}

async fn listing(talk: &mut Talk, topic: Topic) {
    let (open, all) = (talk.transactor("open", 60_000).await, ListTransactionsRequest::default);
    talk.quietly(3, &open.add(&[(topic, &[1])], 3)).await;
    talk.each("list", |_| all()).await;
    talk.once("list by state", all().with_state_filters(["Ongoing", "Dead", "ongoing"].map(text).into())).await;
    talk.once("list by an unknown state", all().with_state_filters(vec![text("Nope")])).await;
    talk.once("list by producer", all().with_producer_id_filters(vec![open.producer.into()])).await;
    talk.once("list by age", all().with_duration_filter(3_600_000)).await;
    for pattern in ["o.*", "o", "", "("] {
        talk.once(&format!("list like {pattern:?}"), all().with_transactional_id_pattern(Some(text(pattern)))).await;
    }
    talk.finish(open, false).await;
}
