//! The list of groups.

use floodmark_inspection::time::format_span;
use floodmark_inspection::{AuthorizedView, GroupList, GroupSummary, ListOrder, NameSearch};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::Page;
use super::components::{Tone, chip, group_link, menu, pager, table, text, text_field};
use super::formatting::{format_count, format_number};
use crate::query::{Choice, Query};

pub const ORDERS: [Choice<ListOrder>; 2] =
    [(ListOrder::ByName, "name", "By name"), (ListOrder::ByLag, "lag", "Largest lag first")];

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let search = NameSearch::new(query.text("name"));
    let GroupList { page, total_lag, is_complete } =
        view.groups(search, query.choice("sort", &ORDERS)?, query.number("skip")?).await;
    let is_complete = is_complete && view.has_caught_up();
    let row = |group: &GroupSummary| {
        [
            group_link(&group.id),
            state_chips(group),
            text(group.kind.name()),
            text(group.coordinator.0),
            text(format_number(group.member_count)),
            text(format_number(group.partitions)),
            text(lag_in_records(group)),
            text(lag_in_time(group)),
        ]
    };
    let headings = ["~Group", "State", "Protocol", "#Coordinator", "#Members", "#Partitions", "#Lag", "#Behind"];
    let when_empty =
        if query.filled_name("name").is_some() { "No group matches." } else { "There are no groups to show." };
    let body = html! {
        h1 {
            "Groups "
            small { (format_count(page.total, "group")) ", lag " (at_least(!is_complete, format_number(total_lag))) }
        }
        div { @if !is_complete { p.notice { "Some groups or lags may be missing, since not every broker answers." } } }
        section.card {
            form {
                (text_field(query, "name", "Part of an id")) (menu(query, "sort", "Order", &ORDERS)) button { "Find" }
            }
            (table(headings, page.items.iter().map(row), when_empty))
            (pager(query, "skip", &page))
        }
    };
    Ok(Page::new("Groups", "/groups", body))
}

pub fn state_chips(group: &GroupSummary) -> Markup {
    let tone = match group.state.as_str() {
        "Stable" => Tone::Good,
        "Empty" => Tone::Plain,
        _ => Tone::Warn,
    };
    html! {
        (chip(tone, &group.state))
        @if group.out_of_range > 0 { " " (chip(Tone::Bad, "offsets out of range")) }
        @if group.blocked_queues > 0 { " " (chip(Tone::Bad, "dead letters wait")) }
    }
}

pub fn lag_in_records(group: &GroupSummary) -> String {
    at_least(group.unknown_lags > 0, format_number(group.lag))
}

pub fn lag_in_time(group: &GroupSummary) -> String {
    at_least(group.unknown_lag_times > 0, format_span(group.lag_ms))
}

/// Marks a total as a lower bound if some of its parts are unknown.
fn at_least(is_partial: bool, amount: String) -> String {
    if is_partial { format!("at least {amount}") } else { amount }
}
