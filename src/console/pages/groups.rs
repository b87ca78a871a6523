//! The list of consumer groups, and the page of one group with its lag and members.

use floodmark_inspection::{AuthorizedView, GroupDetail, GroupMemberView, GroupSummary, PAGE_SIZE};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::Page;
use super::components::{Tone, chip, key_figure, pager, partition_link, partition_query, table};
use super::formatting::{escape_invisible, format_number};
use crate::query::Query;

/// Renders the list of groups.
pub async fn render_list(query: &Query, view: &AuthorizedView) -> Page {
    let (page, is_complete) =
        view.groups(query.text("name").to_owned(), query.optional("after").map(str::to_owned)).await;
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
    let headings = ["Group", "State", "Protocol", "#Coordinator", "#Partitions", "#Lag"];
    let body = html! {
        h1 { "Groups" }
        div { @if !is_complete { p.notice { "Some groups may be missing, since not every coordinator answers." } } }
        section.card {
            form {
                input type="search" name="name" value=(query.text("name"))
                    placeholder="Part of an id" aria-label="Part of an id";
                button { "Find" }
            }
            (table(&headings, rows, "There is no such group."))
            (pager(query, "after", page.items.last().filter(|_| page.has_more).map(|last| &last.id)))
        }
    };
    Page::new("Groups", "/groups", body)
}

/// Renders the page of one group.
pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let skipped: usize = query.number("skip")?;
    let GroupDetail { summary, members, positions } = view.group(query.text("id"), skipped).await?;
    let position_rows = html! {
        @for position in &positions.items {
            @let records_query = partition_query("/records", &position.topic, position.partition.index)
                .with("from", position.committed);
            tr {
                td { (partition_link(&position.topic, position.partition.index)) }
                td.n { a href=(records_query.href()) { (format_number(position.committed)) } }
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
            (table(
                &["Partition", "#Committed", "#High watermark", "#Lag"],
                position_rows,
                "The group has committed no offsets.",
            ))
            (pager(query, "skip", positions.has_more.then(|| skipped + PAGE_SIZE)))
        }
        section.card {
            h2 {
                "Members " @if members.as_ref().is_some_and(|page| page.has_more) { small { "the first " (PAGE_SIZE) } }
            }
            @match &members {
                Some(page) => (table(
                    &["Member", "Client", "Host"],
                    member_rows(&page.items),
                    "The group has no members.",
                )),
                None => p.empty { "The members read a topic that you may not see." },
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

/// The group's total lag, which is only a lower bound if the lag of some partitions is unknown.
fn lag_text(group: &GroupSummary) -> String {
    format!("{}{}", if group.unknown > 0 { "at least " } else { "" }, format_number(group.lag))
}
