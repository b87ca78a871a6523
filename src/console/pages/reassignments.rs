//! The page that lists the reassignments in progress.

use floodmark_inspection::{AuthorizedView, PAGE_SIZE, PartitionView};
use floodmark_wire::{ApiError, NodeId};
use maud::{Markup, html};

use super::Page;
use super::components::{pager, partition_link, table};
use super::formatting::{format_list, format_number};
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let skipped: usize = query.number("skip")?;
    let page = view.reassignments(skipped).await?;
    let reassignments = page.items.iter().filter_map(|partition| Some((partition, partition.reassignment.as_ref()?)));
    let rows = html! {
        @for (partition, reassignment) in reassignments {
            tr {
                td { (partition_link(&partition.topic, partition.index)) }
                td { (format_list(&reassignment.original)) }
                td { (format_list(&reassignment.target)) }
                td { (copy_progress(partition, &reassignment.original)) }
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

/// A progress bar for each replica that is being added, which is each one that is not among the `original` replicas.
fn copy_progress(partition: &PartitionView, original: &[NodeId]) -> Markup {
    html! {
        @for replica in partition.replicas.iter().filter(|replica| !original.contains(&replica.broker)) {
            div.copy {
                "Broker " (replica.broker)
                @match (partition.leader_offsets(), replica.offsets.as_ref().filter(|_| replica.has_responded)) {
                    (Some(leader_log), Some(log)) => {
                        @let copied = (log.end - leader_log.start).max(0);
                        @let total = leader_log.end - leader_log.start;
                        progress value=(copied) max=(total.max(1)) {}
                        small { (format_number(copied)) " of " (format_number(total)) " offsets" }
                    }
                    (None, _) => small { "waits for the leader" },
                    (_, None) => small { "does not answer" },
                }
            }
        }
    }
}
