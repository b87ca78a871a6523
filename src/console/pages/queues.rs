//! The parts of a share group's page that show its queues.

use floodmark_inspection::time::format_span;
use floodmark_inspection::{GroupPosition, MemberName, QueueView, RecordHolder};
use floodmark_wire::printable;
use maud::{Markup, html};

use super::components::{Tone, chip, chosen_name, partition_link, table, text};
use super::formatting::format_number;
use super::group::committed_offset;

/// How many of a queue's holders are named. They are those with the most records.
const MAX_HOLDERS_SHOWN: usize = 10;

pub fn queue_table(positions: &[(GroupPosition, Option<MemberName>)], when_empty: &str) -> Markup {
    let headings = ["~Partition", "#Start", "#Waiting", "#In flight", "~Held by", "#Redelivered", "#Dead", "#Oldest"];
    let queues = || positions.iter().filter_map(|(position, _)| Some((position, position.queue.as_deref()?)));
    html! {
        div {
            @for (position, queue) in queues() {
                @if let Some(problem) = &queue.dead_letter_problem {
                    p.notice.bad {
                        "Dead letters of " (partition_link(&position.topic, position.partition.index))
                        " wait " (problem) "."
                    }
                }
            }
        }
        (table(headings, queues().map(queue_row), when_empty))
    }
}

fn queue_row((position, queue): (&GroupPosition, &QueueView)) -> [Markup; 8] {
    let or_unknown = |value: Option<String>| value.unwrap_or_else(|| "unknown".to_owned());
    [
        partition_link(&position.topic, position.partition.index),
        if position.committed.is_some() { committed_offset(position) } else { chip(Tone::Plain, "not read yet") },
        with_parts(or_unknown(queue.waiting.map(format_number)), queue.waiting_parts()),
        text(or_unknown(queue.in_flight.map(format_number))),
        holder_list(&queue.holders),
        text(format_number(queue.redelivered)),
        with_parts(format_number(queue.dead), queue.dead_parts()),
        text(or_unknown(position.lag_ms.map(format_span))),
    ]
}

fn with_parts(total: String, parts: Vec<(i64, &str)>) -> Markup {
    html! { (total) @for (count, state) in parts { div { small { (format_number(count)) " " (state) } } } }
}

fn holder_list(holders: &[RecordHolder]) -> Markup {
    html! {
        @for RecordHolder { member, records } in holders.iter().take(MAX_HOLDERS_SHOWN) {
            div title=(printable(&member.id)) {
                (format_number(records)) " with "
                @if member.host.is_empty() {
                    em { "a former member" }
                } @else {
                    (chosen_name(&member.client_id)) " at " (printable(&member.host))
                }
            }
        }
        @if holders.len() > MAX_HOLDERS_SHOWN {
            small { "and " (format_number(holders.len() - MAX_HOLDERS_SHOWN)) " more" }
        }
    }
}
