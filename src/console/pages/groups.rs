//! Consumer groups, and how far behind they are.

use floodmark_inspection::{GroupDetail, GroupSummary, MemberView, PAGE, Sight};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::Page;
use super::parts::{Tone, chip, figure, of_partition, pager, partition_link, table};
use super::words::{number, visible};
use crate::query::Query;

pub async fn list(query: &Query, sight: &Sight) -> Page {
    let (page, is_complete) =
        sight.groups(query.text("name").to_owned(), query.optional("after").map(str::to_owned)).await;
    let rows = html! {
        @for group in &page.items {
            tr {
                td.text { a href=(Query::to("/group").with("id", &group.id).href()) { (name(&group.id)) } }
                td { (state(group)) }
                td { (protocol(group)) }
                td.n { (group.coordinator) }
                td.n { (number(group.partitions)) }
                td.n { (lag(group)) }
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

pub async fn render(query: &Query, sight: &Sight) -> Result<Page, ApiError> {
    let skipped: usize = query.number("skip")?;
    let GroupDetail { summary, members, positions } = sight.group(query.text("id"), skipped).await?;
    let position_rows = html! {
        @for position in &positions.items {
            @let next = of_partition("/records", &position.topic, position.partition.index).with("from", position.committed);
            tr {
                td { (partition_link(&position.topic, position.partition.index)) }
                td.n { a href=(next.href()) { (number(position.committed)) } }
                td.n { (position.high_watermark.map_or("unknown".to_owned(), number)) }
                td.n { (position.lag().map_or("unknown".to_owned(), number)) }
            }
        }
    };
    let body = html! {
        h1 { (name(&summary.id)) " " (state(&summary)) }
        dl.figures.card {
            (figure("Lag", Tone::Plain, lag(&summary)))
            (figure("Partitions", Tone::Plain, number(summary.partitions)))
            (figure("Protocol", Tone::Plain, protocol(&summary)))
            (figure("Coordinator", Tone::Plain, format!("Broker {}", summary.coordinator)))
        }
        section.card {
            h2 { "Offsets" }
            (table(&["Partition", "#Committed", "#High watermark", "#Lag"], position_rows, "It has committed none."))
            (pager(query, "skip", positions.has_more.then(|| skipped + PAGE)))
        }
        section.card {
            h2 { "Members " @if members.as_ref().is_some_and(|all| all.has_more) { small { "the first " (PAGE) } } }
            @match &members {
                Some(all) => (table(&["Member", "Client", "Host"], member_rows(&all.items), "It has none.")),
                None => p.empty { "They read a topic that you may not see." },
            }
        }
    };
    Ok(Page::new(&summary.id, "/groups", body))
}

fn member_rows(members: &[MemberView]) -> Markup {
    html! {
        @for MemberView { id, client_id, client_host } in members {
            tr { @for field in [id, client_id, client_host] { td.text { (visible(field)) } } }
        }
    }
}

fn name(id: &str) -> Markup {
    html! { @if id.is_empty() { em { "the empty id" } } @else { (visible(id)) } }
}

fn state(group: &GroupSummary) -> Markup {
    let tone = match group.state.as_str() {
        "Stable" => Tone::Good,
        "Empty" => Tone::Plain,
        _ => Tone::Warn,
    };
    chip(tone, &group.state)
}

fn protocol(group: &GroupSummary) -> &'static str {
    if group.is_classic { "classic" } else { "consumer" }
}

fn lag(group: &GroupSummary) -> String {
    format!("{}{}", if group.unknown > 0 { "at least " } else { "" }, number(group.lag))
}
