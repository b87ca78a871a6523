//! Consumer groups, and how far behind they are.

use floodmark_inspection::{AuthorizedView, GroupDetail, GroupMemberView, GroupSummary, PAGE_SIZE};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::Page;
use super::components::{Tone, chip, key_figure, pager, partition_link, partition_query, table};
use super::formatting::{escape_invisible, format_number};
use crate::query::Query;

pub async fn render_list(query: &Query, sight: &AuthorizedView) -> Page {
    let (page, is_complete) =
        sight.groups(query.text("name").to_owned(), query.optional("after").map(str::to_owned)).await;
    let rows = html! {
        @for group in &page.items {
            tr {
                td.text { a href=(Query::for_path("/group").with("id", &group.id).href()) { (group_name(&group.id)) } }
                td { (state_chip(group)) }
                td { (protocol_name(group)) }
                td.n { (group.coordinator) }
                td.n { (format_number(group.partitions)) }
                td.n { (lag_text(group)) }
            }
        }
    };
    let body = html! {
        h1 { "Groups" }
        div { @if !is_complete { p.notice { "Some groups may be missing, since not every coordinator answers." } } }
        section.card {
            form {
                input type="search" name="name" value=(query.text("name")) placeholder="Part of an id" aria-label="Part of an id";
                button { "Find" }
            }
            (table(&["Group", "State", "Protocol", "#Coordinator", "#Partitions", "#Lag"], rows, "There is no such group."))
            (pager(query, "after", page.items.last().filter(|_| page.has_more).map(|last| &last.id)))
        }
    };
    Page::new("Groups", "/groups", body)
}

pub async fn render(query: &Query, sight: &AuthorizedView) -> Result<Page, ApiError> {
    let skipped: usize = query.number("skip")?;
    let GroupDetail { summary, members, positions } = sight.group(query.text("id"), skipped).await?;
    let position_rows = html! {
        @for position in &positions.items {
            @let next = partition_query("/records", &position.topic, position.partition.index).with("from", position.committed);
            tr {
                td { (partition_link(&position.topic, position.partition.index)) }
                td.n { a href=(next.href()) { (format_number(position.committed)) } }
                td.n { (position.high_watermark.map_or("unknown".to_owned(), format_number)) }
                td.n { (position.lag().map_or("unknown".to_owned(), format_number)) }
            }
        }
    };
    let body = html! {
        h1 { (group_name(&summary.id)) " " (state_chip(&summary)) }
        dl.figures.card {
            (key_figure("Lag", Tone::Plain, lag_text(&summary)))
            (key_figure("Partitions", Tone::Plain, format_number(summary.partitions)))
            (key_figure("Protocol", Tone::Plain, protocol_name(&summary)))
            (key_figure("Coordinator", Tone::Plain, format!("Broker {}", summary.coordinator)))
        }
        section.card {
            h2 { "Offsets" }
            (table(&["Partition", "#Committed", "#High watermark", "#Lag"], position_rows, "It has committed none."))
            (pager(query, "skip", positions.has_more.then(|| skipped + PAGE_SIZE)))
        }
        section.card {
            h2 { "Members " @if members.as_ref().is_some_and(|all| all.has_more) { small { "the first " (PAGE_SIZE) } } }
            @match &members {
                Some(all) => (table(&["Member", "Client", "Host"], member_rows(&all.items), "It has none.")),
                None => p.empty { "They read a topic that you may not see." },
            }
        }
    };
    Ok(Page::new(&summary.id, "/groups", body))
}

fn member_rows(members: &[GroupMemberView]) -> Markup {
    html! {
        @for GroupMemberView { id, client_id, client_host } in members {
            tr { @for field in [id, client_id, client_host] { td.text { (escape_invisible(field)) } } }
        }
    }
}

fn group_name(id: &str) -> Markup {
    html! { @if id.is_empty() { em { "the empty id" } } @else { (escape_invisible(id)) } }
}

fn state_chip(group: &GroupSummary) -> Markup {
    let tone = match group.state.as_str() {
        "Stable" => Tone::Good,
        "Empty" => Tone::Plain,
        _ => Tone::Warn,
    };
    chip(tone, &group.state)
}

fn protocol_name(group: &GroupSummary) -> &'static str {
    if group.is_classic { "classic" } else { "consumer" }
}

fn lag_text(group: &GroupSummary) -> String {
    format!("{}{}", if group.unknown > 0 { "at least " } else { "" }, format_number(group.lag))
}
