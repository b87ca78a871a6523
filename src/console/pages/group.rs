//! The page of one group: its lag or its queues, its members and its last rebalances.

use floodmark_inspection::time::format_span;
use floodmark_inspection::{
    AuthorizedView, GroupDetail, GroupKind, GroupMemberView, GroupPosition, GroupSelection, MemberName, PAGE_SIZE,
    Paged, RebalanceView,
};
use floodmark_wire::{ApiError, printable};
use maud::{Markup, html};

use super::components::{
    Tone, chip, chosen_name, dot, key_figure, menu, pager, partition_link, partition_query, table, text, topic_link,
};
use super::formatting::{format_count, format_list, format_number};
use super::groups::{ORDERS, lag_in_records, lag_in_time, state_chips};
use super::queues::queue_table;
use super::{Page, timeline};
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let skipped_positions: usize = query.number("skip")?;
    let skipped_members: usize = query.number("skip_members")?;
    let selection = GroupSelection {
        positions: skipped_positions..skipped_positions.saturating_add(PAGE_SIZE),
        members: skipped_members..skipped_members.saturating_add(PAGE_SIZE),
        order: query.choice("sort", &ORDERS)?,
    };
    let GroupDetail { summary, members, are_members_hidden, topics_problem, positions, rebalances, rebalance_count } =
        view.group(query.text("id"), selection).await?;
    let positions =
        Paged { items: positions, skipped: skipped_positions.min(summary.partitions), total: summary.partitions };
    let members =
        Paged { items: members, skipped: skipped_members.min(summary.member_count), total: summary.member_count };
    let when_empty = |total, otherwise| if total > 0 { "This page is past the end of the list." } else { otherwise };
    let is_share_group = summary.kind == GroupKind::Share;
    let no_positions = when_empty(positions.total, "The group has no offsets, and is assigned no partitions.");
    let body = html! {
        h1 {
            (chosen_name(&summary.id)) " " (state_chips(&summary))
            a.action href=(Query::for_path("/timeline").with("group", &summary.id).href()) { "Timeline" }
        }
        div { @if let Some(problem) = &topics_problem { p.notice { "No tasks can be assigned. " (problem) } } }
        dl.figures.card {
            (key_figure("Lag", Tone::Plain, lag_in_records(&summary)))
            (key_figure("Behind", Tone::Plain, lag_in_time(&summary)))
            (key_figure("Partitions", Tone::Plain, format_number(summary.partitions)))
            (key_figure("Protocol", Tone::Plain, summary.kind.name()))
            (key_figure("Coordinator", Tone::Plain, format!("Broker {}", summary.coordinator)))
        }
        section.card #offsets {
            h2 { (if is_share_group { "Queues" } else { "Offsets" }) }
            form {
                input type="hidden" name="id" value=(summary.id);
                (menu(query, "sort", "Order", &ORDERS))
                button { "Sort" }
            }
            @if is_share_group {
                (queue_table(&positions.items, no_positions))
            } @else {
                (table(
                    ["~Partition", "~Owner", "#Committed", "#High watermark", "#Lag", "#Behind"],
                    positions.items.iter().map(position_row),
                    no_positions,
                ))
            }
            (pager(query, "skip", &positions))
        }
        section.card #members {
            h2 { "Members" }
            @if are_members_hidden {
                p.empty { "The members read a topic that you may not see." }
            } @else {
                (table(
                    ["~Member", "~Client", "Host", "~Partitions"],
                    members.items.iter().map(member_row),
                    when_empty(members.total, "The group has no members."),
                ))
                (pager(query, "skip_members", &members))
            }
        }
        section.card #rebalances {
            h2 {
                "Rebalances "
                small {
                    (format_count(rebalance_count as usize, "rebalance")) " since broker " (summary.coordinator) " became the coordinator · UTC"
                }
            }
            ol.timeline { @for rebalance in &rebalances { (rebalance_item(rebalance, view.now_ms())) } }
        }
    };
    Ok(Page::new(&summary.id, "/groups", body))
}

fn position_row((position, owner): &(GroupPosition, Option<MemberName>)) -> [Markup; 6] {
    let or_unknown = |value: Option<String>| text(value.as_deref().unwrap_or("unknown"));
    [
        partition_link(&position.topic, position.partition.index),
        html! {
            @if let Some(owner) = owner {
                span title=(printable(&owner.id)) { (chosen_name(&owner.client_id)) " at " (printable(&owner.host)) }
            } @else {
                em { (if position.owner.is_some() { "hidden" } else { "none" }) }
            }
        },
        committed_offset(position),
        or_unknown(position.log.map(|log| format_number(log.high_watermark))),
        or_unknown(position.lag().map(format_number)),
        or_unknown(position.lag_ms.map(format_span)),
    ]
}

pub fn committed_offset(position: &GroupPosition) -> Markup {
    let Some(committed) = position.committed else { return chip(Tone::Warn, "no commit yet") };
    let records =
        partition_query("/records", &position.topic, position.partition.index).with("from", format_number(committed));
    html! {
        @if position.missed() > 0 {
            (chip(Tone::Bad, format!("{} deleted unread", format_number(position.missed())))) " "
        }
        @if position.past_the_end() > 0 {
            (chip(Tone::Bad, format!("{} past the end", format_number(position.past_the_end())))) " "
        }
        a href=(records.href()) { (format_number(committed)) }
    }
}

fn member_row(GroupMemberView { name, instance_id, partitions, standby_partitions }: &GroupMemberView) -> [Markup; 4] {
    [
        html! { (printable(&name.id)) @if let Some(id) = instance_id { " " small { "instance " (printable(id)) } } },
        chosen_name(&name.client_id),
        text(printable(&name.host)),
        html! {
            @for (topic, indexes) in partitions { div { (topic_link(topic)) " " (format_list(indexes)) } }
            @for (topic, indexes) in standby_partitions {
                div { (topic_link(topic)) " " (format_list(indexes)) " " small { "standby" } }
            }
        },
    ]
}

fn rebalance_item(rebalance: &RebalanceView, now_ms: i64) -> Markup {
    html! {
        li {
            (timeline::event_time(rebalance.at_ms, now_ms))
            (dot(Tone::Accent))
            span { "Because " (rebalance.description) }
        }
    }
}
