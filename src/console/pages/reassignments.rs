//! The partitions that are on their way to other brokers.

use floodmark_inspection::{AuthorizedView, PAGE_SIZE, PartitionView};
use floodmark_wire::{ApiError, NodeId};
use maud::{Markup, html};

use super::Page;
use super::components::{pager, partition_link, table};
use super::formatting::{format_list, format_number};
use crate::query::Query;

pub async fn render(query: &Query, sight: &AuthorizedView) -> Result<Page, ApiError> {
    let skipped: usize = query.number("skip")?;
    let page = sight.reassignments(skipped).await?;
    let rows = html! {
        @for (view, moving) in page.items.iter().filter_map(|view| Some((view, view.reassignment.as_ref()?))) {
            tr {
                td { (partition_link(&view.topic, view.index)) }
                td { (format_list(&moving.original)) }
                td { (format_list(&moving.target)) }
                td { (copy_progress(view, &moving.original)) }
            }
        }
    };
    let body = html! {
        h1 { "Reassignments" }
        section.card {
            (table(&["Partition", "From", "To", "Copied"], rows, "No partition is moving."))
            (pager(query, "skip", page.has_more.then(|| skipped + PAGE_SIZE)))
        }
    };
    Ok(Page::new("Reassignments", "/reassignments", body))
}

fn copy_progress(view: &PartitionView, original: &[NodeId]) -> Markup {
    html! {
        @for replica in view.replicas.iter().filter(|replica| !original.contains(&replica.broker)) {
            div.copy {
                "Broker " (replica.broker)
                @match (view.leader_offsets(), replica.offsets.as_ref().filter(|_| replica.has_responded)) {
                    (Some(leaders), Some(log)) => {
                        @let (copied, all) = ((log.end - leaders.start).max(0), leaders.end - leaders.start);
                        progress value=(copied) max=(all.max(1)) {}
                        small { (format_number(copied)) " of " (format_number(all)) " offsets" }
                    }
                    (None, _) => small { "waits for the leader" },
                    (_, None) => small { "does not answer" },
                }
            }
        }
    }
}
