//! The page of the heaviest clients, principals or topics.

use floodmark_inspection::{
    AuthorizedView, ClientGrouping, ClientQuery, ClientReport, ClientRow, MAX_CLIENT_ROWS, Paged, UsageMeasure,
};
use floodmark_wire::{ApiError, printable};
use maud::{Markup, html};

use super::Page;
use super::components::{chosen_name, menu, pager, table, text, text_field};
use super::formatting::{format_brokers, format_list, format_number, format_scaled};
use crate::query::{Choice, Query};

const GROUPINGS: [Choice<ClientGrouping>; 3] = [
    (ClientGrouping::Client, "client", "By client"),
    (ClientGrouping::Principal, "principal", "By principal"),
    (ClientGrouping::Topic, "topic", "By topic"),
];
const MEASURES: [Choice<UsageMeasure>; 6] = [
    (UsageMeasure::Requests, "requests", "Most requests"),
    (UsageMeasure::BytesIn, "bytes-in", "Most bytes in"),
    (UsageMeasure::BytesOut, "bytes-out", "Most bytes out"),
    (UsageMeasure::Errors, "errors", "Most errors"),
    (UsageMeasure::Throttled, "throttled", "Most throttled"),
    (UsageMeasure::Connections, "connections", "Most connections"),
];

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let client_query = ClientQuery {
        group_by: query.choice("by", &GROUPINGS)?,
        sort_by: query.choice("sort", &MEASURES)?,
        topic: query.filled_name("topic"),
        principal: query.filled_name("principal"),
    };
    let skipped = query.number("skip")?;
    let form = html! {
        form {
            (menu(query, "by", "Rows", &GROUPINGS))
            (menu(query, "sort", "Order", &MEASURES))
            (text_field(query, "topic", "Topic"))
            (text_field(query, "principal", "Principal"))
            button { "Show" }
        }
    };
    let results = view.clients(client_query).await.map(|report| client_table(query, report, skipped));
    let heading = html! { h1 { "Clients " small { "rates over the last ten seconds" } } };
    Ok(Page::with_form("Clients", "/clients", heading, form, results))
}

fn client_table(query: &Query, ClientReport { rows, missing_brokers }: ClientReport, skipped: usize) -> Markup {
    let page = Paged::of(rows, skipped);
    let headings = ["~Name", "#Requests", "#In", "#Out", "#Errors", "#Throttled", "#Connections", "~Software", "~From"];
    html! {
        div {
            @if !missing_brokers.is_empty() {
                p.notice {
                    "There is no answer from " (format_brokers(&missing_brokers).to_lowercase()) ", whose clients are not counted."
                }
            }
        }
        (table(headings, page.items.iter().map(client_row), "No client matches."))
        (pager(query, "skip", &page))
        @if page.total == MAX_CLIENT_ROWS {
            p.empty { "Only the heaviest " (format_number(MAX_CLIENT_ROWS)) " are listed." }
        }
    }
}

fn client_row(row: &ClientRow) -> [Markup; 9] {
    let rate = row.per_second;
    let with_total = |rate: String, total: String| html! { span title={ (total) " in total" } { (rate) } };
    let count = |rate, total: f64| with_total(format_scaled(rate, "/s"), format_number(total as u64));
    let bytes = |rate, total| with_total(format_scaled(rate, "B/s"), format_scaled(total, "B"));
    let software = row.software.iter().map(|software| printable(&format!("{} {}", software.name, software.version)));
    [
        row_name(row),
        count(rate.requests, row.total.requests),
        bytes(rate.bytes_in, row.total.bytes_in),
        bytes(rate.bytes_out, row.total.bytes_out),
        count(rate.errors, row.total.errors),
        with_total(
            format!("{:.0} ms/s", rate.throttled_seconds * 1000.0),
            format!("{:.1} s", row.total.throttled_seconds),
        ),
        text(format_number(row.connections)),
        html! { @for name in software { div { (name) } } },
        text(format_list(&row.addresses)),
    ]
}

/// A principal or a topic links to its clients.
fn row_name(row: &ClientRow) -> Markup {
    let link =
        |key, name: &str| html! { a href=(Query::for_path("/clients").with(key, name).href()) { (printable(name)) } };
    match (&row.client_id, &row.principal, &row.topic) {
        (Some(client_id), Some(principal), _) => {
            html! { (chosen_name(client_id)) " " small { (link("principal", principal.as_str())) } }
        }
        (_, Some(principal), _) => link("principal", principal.as_str()),
        (_, _, topic) => link("topic", topic.as_deref().unwrap_or_default()),
    }
}
