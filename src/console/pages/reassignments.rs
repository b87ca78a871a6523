//! The page that lists the reassignments in progress.

use floodmark_inspection::{AuthorizedView, PartitionView};
use floodmark_wire::{ApiError, NodeId};
use maud::{Markup, html};

use super::Page;
use super::components::{pager, partition_link, table, text};
use super::formatting::{format_list, format_number};
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let skipped: usize = query.number("skip")?;
    let page = view.reassignments(skipped).await?;
    let reassignments = page.items.iter().filter_map(|partition| Some((partition, partition.reassignment.as_ref()?)));
    let rows = reassignments.map(|(partition, reassignment)| {
        [
            partition_link(&partition.topic, partition.index),
            text(format_list(&reassignment.original)),
            text(format_list(&reassignment.target)),
            copy_progress(partition, &reassignment.original),
        ]
    });
    let when_empty =
        if view.has_caught_up() { "No partition is moving." } else { "This node cannot tell yet what is moving." };
    let body = html! {
        h1 { "Reassignments" }
        section.card { (table(["~Partition", "From", "To", "Copied"], rows, when_empty)) (pager(query, "skip", &page)) }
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
