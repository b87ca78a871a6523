//! `floodmark events`: prints the cluster's timeline of administrative changes, elections and truncations.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use floodmark_client::{Client, ClientError};
use floodmark_inspection::{EventCursor, EventFilter, EventPage, EventView, OperatorQuery};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::connect::ConnectionArgs;
use super::operator_query::ask_floodmark;
use super::output::{format_json, print_or_fail_if_closed};
use super::signals::stop_requested;
use super::{print_stderr, time};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// How many past events `--follow` begins with.
const EVENTS_BEFORE_FOLLOWING: usize = 10;

/// Show who changed what, and the elections and truncations in between, oldest first.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark events --topic orders\n  floodmark events --principal alice --from-time 2h\n  \
    floodmark events --follow"
)]
pub struct EventsCommand {
    /// Only the events of this topic, which may have been deleted
    #[arg(long, short)]
    topic: Option<String>,
    /// Only the changes to this group
    #[arg(long, short)]
    group: Option<String>,
    /// Only the changes that this principal made, such as alice or User:alice
    #[arg(long)]
    principal: Option<String>,
    /// Only administrative changes
    #[arg(long)]
    admin: bool,
    /// Only events from this time: 2026-03-01T09:30:00Z, a local date and time, Unix seconds or milliseconds, or a
    /// duration ago, such as 15m
    #[arg(long, visible_alias = "since", value_name = "TIME", value_parser = time::parse)]
    from_time: Option<i64>,
    /// Only events before this time
    #[arg(long, visible_alias = "until", value_name = "TIME", value_parser = time::parse, conflicts_with = "follow")]
    to_time: Option<i64>,
    /// Only this many of the newest events [default: all, or 10 with --follow and no --from-time]
    #[arg(long, short = 'n', value_name = "COUNT")]
    last: Option<usize>,
    /// Go on printing new events until Ctrl-C
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl EventsCommand {
    pub async fn run(self) -> Result<()> {
        time::require_in_order(self.from_time, self.to_time)?;
        let client = self.connection.connect().await?;
        let default_count = (self.follow && self.from_time.is_none()).then_some(EVENTS_BEFORE_FOLLOWING);
        let (events, newest_serial) =
            self.fetch_newest(&client, self.last.or(default_count).unwrap_or(usize::MAX)).await?;
        self.print(&events)?;
        if self.follow {
            return tokio::select! {
                () = stop_requested()? => Ok(()),
                failure = self.print_new_events(&client, newest_serial) => failure,
            };
        }
        if events.is_empty() && !self.connection.json {
            print_stderr(format_args!("No event matches, of those that the cluster has kept and that you may see."));
        }
        Ok(())
    }

    /// Returns the newest `count` events, oldest first, and the serial number that the timeline had reached.
    async fn fetch_newest(&self, client: &Client, count: usize) -> Result<(Vec<EventView>, u64)> {
        let EventPage { mut events, mut has_more, newest_serial, may_be_stale } =
            self.fetch(client, EventCursor::NEWEST, count).await?;
        if may_be_stale {
            print_stderr(format_args!(
                "warning: the broker hears no controller, so recent events may be missing; see `floodmark health`"
            ));
        }
        while let Some(oldest) = events.last().filter(|_| has_more && events.len() < count) {
            let page = self.fetch(client, EventCursor::Before(oldest.serial), count - events.len()).await?;
            has_more = page.has_more;
            events.extend(page.events);
        }
        events.reverse();
        Ok((events, newest_serial))
    }

    /// Prints the events after `serial` as they come. It outlasts an outage of the cluster.
    async fn print_new_events(&self, client: &Client, mut serial: u64) -> Result<()> {
        loop {
            match self.fetch(client, EventCursor::After(serial), usize::MAX).await {
                Ok(page) => {
                    self.print(&page.events)?;
                    if let Some(last) = page.events.last().filter(|_| page.has_more) {
                        serial = last.serial;
                        continue;
                    }
                    // The broker that has answered may be behind the one that answered before.
                    serial = serial.max(page.newest_serial);
                }
                Err(error) if error.downcast_ref().is_some_and(ClientError::is_retriable) => {
                    print_stderr(format_args!("warning: {error}; trying again"));
                }
                Err(error) => return Err(error),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn fetch(&self, client: &Client, cursor: EventCursor, limit: usize) -> Result<EventPage> {
        let filter = EventFilter {
            from_ms: self.from_time,
            to_ms: self.to_time,
            topic: self.topic.clone(),
            group: self.group.clone(),
            principal: self.principal.clone(),
            only_administrative: self.admin,
            ..EventFilter::default()
        };
        ask_floodmark(client, &OperatorQuery::Events { filter, cursor, limit }).await
    }

    fn print(&self, events: &[EventView]) -> Result<()> {
        for event in events {
            if self.connection.json {
                print_or_fail_if_closed(format_json(&event_to_json(event))?)?;
            } else {
                print_or_fail_if_closed(format_args!("{}  {}", time::format(event.at_ms), event.sentence))?;
            }
        }
        Ok(())
    }
}

fn event_to_json(event: &EventView) -> Value {
    let partitions =
        event.partitions.iter().map(|(topic, partition)| json!({ "topic": topic, "partition": partition }));
    json!({
        "serial": event.serial,
        "timestamp": event.at_ms,
        "kind": event.kind,
        "message": event.sentence.to_string(),
        "principal": event.principal,
        "address": event.address,
        "client_id": event.client_id,
        "topic": event.topic,
        "group": event.group,
        "node": event.node,
        "values": event.values,
        "partitions": Vec::from_iter(partitions),
    })
}
