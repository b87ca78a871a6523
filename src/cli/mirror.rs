//! `floodmark mirror`: runs a mirror, shows its status, and promotes its copies. The work is done by
//! `floodmark_mirror`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use floodmark_client::Client;
use floodmark_host::{Address, os};
use floodmark_mirror::{
    GroupStatus, MISSED_TOMBSTONES_WARNING, Mirror, MirrorEvent, MirrorProgress, MirrorState, MirrorStatus,
    NamePattern, PromotionRefusal, RunOptions, TopicStatus, find_topics_with_missed_tombstones, promote_by_force,
};
use serde_json::json;

use super::connect::client_options;
use super::line_queue::describe_dropped;
use super::output::{format_count, format_size, format_table, parse_size, queue_standard_output};
use super::signals::stop_requested;
use super::{Confirmation, NegativeAnswer, print, print_json, print_stderr};

const MAX_FETCH_BYTES: u64 = 50_000_000;

/// Copy topics and their groups' offsets from Kafka or Floodmark to Floodmark, keeping every offset, until Ctrl-C.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark mirror --from kafka:9092 --to localhost:9092 --topics orders,payments-.*"
)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct MirrorCommand {
    #[command(subcommand)]
    action: Option<MirrorAction>,
    #[command(flatten)]
    args: MirrorArgs,
    /// The replication factor of the topics that the mirror creates [default: the target's default.replication.factor]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// How often to check the topics, copy the groups' offsets, and print progress
    #[arg(long, value_name = "MS", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(50..))]
    interval_ms: u32,
    /// The size of one fetch, for each pair of source and target leaders. Raise it if the source is far away
    #[arg(long, value_name = "SIZE", default_value = "1MB", value_parser = parse_size)]
    fetch_size: u64,
}

#[derive(Subcommand)]
enum MirrorAction {
    /// Show each topic's lag and each group's offsets. Exits with 0 if everything has been copied, and 3 if not.
    #[command(after_help = "Example:\n  floodmark mirror status --from kafka:9092 --to localhost:9092 --topics orders")]
    Status {
        #[command(flatten)]
        args: MirrorArgs,
        /// Check only whether this group can move: exit with 0 if it has no members at the source, and the same offsets
        /// on both sides
        #[arg(long, value_name = "GROUP")]
        may_move: Option<String>,
    },
    /// Open the copies to producers, if all have caught up and nothing is writing to their sources. Exits with 3 if
    /// not.
    #[command(
        after_help = "Example:\n  floodmark mirror promote --from kafka:9092 --to localhost:9092 --topics orders"
    )]
    Promote {
        #[command(flatten)]
        args: MirrorArgs,
        /// Promote without checking the source, which may be gone. Records that have not been copied never will be
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

// The two clusters, and what to copy between them.
#[derive(Args)]
struct MirrorArgs {
    /// The source's brokers, separated by commas
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    from: Vec<Address>,
    /// The target's brokers, separated by commas
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', required = true)]
    to: Vec<Address>,
    /// The topics to copy, as regular expressions separated by commas. One of them must match the whole name
    #[arg(long, value_name = "PATTERN", required = true)]
    topics: Option<NamePattern>,
    /// The groups whose offsets are copied, in the same form as --topics. An empty pattern selects none
    #[arg(long, value_name = "PATTERN", default_value = ".*")]
    groups: NamePattern,
    /// A Kafka client's properties file for the source, for TLS and SASL
    #[arg(long, value_name = "FILE")]
    from_config: Option<PathBuf>,
    /// A Kafka client's properties file for the target, for TLS and SASL
    #[arg(long, value_name = "FILE")]
    to_config: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

impl MirrorCommand {
    pub async fn run(self) -> Result<()> {
        match self.action {
            Some(MirrorAction::Status { args, may_move }) => args.print_status(may_move.as_deref()).await,
            Some(MirrorAction::Promote { args, force: false, .. }) => args.promote().await,
            Some(MirrorAction::Promote { args, force: true, confirmation }) => {
                args.promote_by_force(confirmation).await
            }
            None => self.copy().await,
        }
    }

    async fn copy(self) -> Result<()> {
        let Self { args, replication_factor, interval_ms, fetch_size, .. } = self;
        let limit = format_size(MAX_FETCH_BYTES);
        ensure!(fetch_size <= MAX_FETCH_BYTES, "--fetch-size is {}, and the most is {limit}", format_size(fetch_size));
        let interval = Duration::from_millis(interval_ms.into());
        let options = RunOptions { interval, fetch_bytes: fetch_size as i32, replication_factor };
        let stop = stop_requested()?;
        let mirror = args.connect().await?;
        // Queue the output, so that copying continues even if nobody reads it.
        let as_json = args.json;
        queue_standard_output(move |count| {
            if as_json { json!({ "event": "dropped", "lines": count }).to_string() } else { describe_dropped(count) }
        })?;
        let on_event = |event| {
            // Printing to the queue cannot fail, and nor can serializing an event.
            let _ = if as_json { print_json(&event) } else { print(describe_event(event)) };
        };
        tokio::select! {
            () = stop => Ok(()),
            never = mirror.run(options, &on_event) => match never {},
        }
    }
}

impl MirrorArgs {
    async fn connect(&self) -> Result<Mirror> {
        ensure!(!self.from.is_empty(), "--from must name the source's brokers");
        let (source, source_id) =
            connect_to_cluster(&self.from, self.from_config.as_deref()).await.context("at the source")?;
        let (target, target_id) = self.connect_to_target().await?;
        ensure!(source_id.is_none() || source_id != target_id, "--from and --to are the same cluster");
        self.warn_of_unmatched_parts(&source).await?;
        Ok(Mirror { source, target, topics: self.topic_pattern()?.clone(), groups: self.groups.clone() })
    }

    /// Warns about each expression in `--topics` that matches no topic. Otherwise one misspelt name among several would
    /// leave its topic behind unnoticed.
    async fn warn_of_unmatched_parts(&self, source: &Client) -> Result<()> {
        let pattern = self.topic_pattern()?;
        let topics = source.fetch_metadata(None, false).await.context("at the source")?.topics;
        let names = Vec::from_iter(topics.iter().map(|topic| &*topic.name));
        // If no part matches, `status` and `promote` fail with an error of their own.
        if names.iter().any(|name| pattern.matches(name)) {
            for part in pattern.unmatched_parts(&names) {
                print_stderr(format_args!("warning: no topic of the source matches {part:?}"));
            }
        }
        Ok(())
    }

    /// Connects to the target and checks that it is Floodmark. Returns the client and the cluster id.
    async fn connect_to_target(&self) -> Result<(Client, Option<String>)> {
        let (target, id) = connect_to_cluster(&self.to, self.to_config.as_deref()).await.context("at the target")?;
        let is_floodmark = target.fetch_format_levels().await?.is_some();
        ensure!(is_floodmark, "the target, {}, is not Floodmark, and cannot keep offsets", self.to[0]);
        Ok((target, id))
    }

    fn topic_pattern(&self) -> Result<&NamePattern> {
        self.topics.as_ref().context("--topics must choose the topics")
    }

    /// Prints the status. Ends with [`NegativeAnswer`] unless everything has been copied or, if `group` is given, that
    /// group may move.
    async fn print_status(&self, group: Option<&str>) -> Result<()> {
        let status @ MirrorStatus { topics, groups, .. } = &self.connect().await?.status().await?;
        ensure!(!topics.is_empty(), "no topic of the source matches {}", self.topic_pattern()?);
        let is_done = match group {
            None => {
                topics.iter().all(TopicStatus::has_caught_up) && groups.iter().all(|group| group.partitions_behind == 0)
            }
            Some(name) => match groups.iter().find(|group| group.group == name) {
                Some(group) => {
                    let is_copied =
                        |topic: &TopicStatus| matches!(topic.state, MirrorState::Mirrored | MirrorState::Promoted);
                    group.may_move() && topics.iter().all(is_copied)
                }
                // The group's offsets may be in a topic that is not mirrored yet.
                None if topics.iter().any(|topic| topic.state == MirrorState::Pending) => false,
                None => bail!("the source has no chosen group {name:?} with offsets in a mirrored topic"),
            },
        };
        if self.json {
            print_json(status)?;
        } else if groups.is_empty() {
            print(format_topic_table(topics))?;
        } else {
            print(format_args!("{}\n\n{}", format_topic_table(topics), format_group_table(groups)))?;
        }
        if is_done { Ok(()) } else { bail!(NegativeAnswer) }
    }

    async fn promote(&self) -> Result<()> {
        let mirror = self.connect().await?;
        let (reason, behind) = match mirror.promote().await? {
            Ok(topics) => return self.print_promoted(&mirror.target, &topics).await,
            Err(PromotionRefusal::SourceStillWritten(topic)) => {
                (format!("{topic} is still being written to at the source"), Vec::new())
            }
            Err(PromotionRefusal::Behind(topics)) => ("not every topic has caught up".to_owned(), topics),
        };
        if self.json {
            print_json(&json!({"promoted": [], "reason": reason, "behind": behind}))?;
        } else if behind.is_empty() {
            print(format_args!("Nothing is promoted: {reason}."))?;
        } else {
            print(format_args!("Nothing is promoted: {reason}.\n{}", format_topic_table(&behind)))?;
        }
        bail!(NegativeAnswer)
    }

    async fn promote_by_force(&self, confirmation: Confirmation) -> Result<()> {
        let (target, _) = self.connect_to_target().await?;
        let topics = self.topic_pattern()?;
        confirmation
            .require(&format!("Promote the copies that match {topics}, and give up the records not yet copied?"))?;
        self.print_promoted(&target, &promote_by_force(&target, topics).await?).await
    }

    async fn print_promoted(&self, target: &Client, topics: &[String]) -> Result<()> {
        ensure!(!topics.is_empty(), "no mirrored topic matches {}", self.topic_pattern()?);
        for topic in find_topics_with_missed_tombstones(target, topics).await? {
            print_stderr(format_args!("warning: {topic}: {MISSED_TOMBSTONES_WARNING}"));
        }
        if self.json {
            print_json(&json!({"promoted": topics}))
        } else {
            print(format_args!("Promoted, and open to producers: {}.", topics.join(", ")))
        }
    }
}

/// Returns a client and its cluster's id. A wrong address or password fails here, without retries.
async fn connect_to_cluster(servers: &[Address], file: Option<&Path>) -> Result<(Client, Option<String>)> {
    let client = Client::new(os::current(), client_options(servers, file)?);
    let id = client.fetch_metadata(Some(&[]), false).await?.id;
    Ok((client, id))
}

fn describe_event(event: MirrorEvent) -> String {
    match event {
        MirrorEvent::Mirroring { topic, partitions } => {
            format!("{topic}: mirroring {}", format_count(partitions, "partition"))
        }
        MirrorEvent::Promoted { topic } => format!("{topic}: promoted, and no longer mirrored"),
        MirrorEvent::Stopped { topic, reason } => format!("{topic}: STOPPED: {reason}"),
        MirrorEvent::Warning { topic, message } => format!("{topic}: warning: {}", message.escape_debug()),
        MirrorEvent::Progress(MirrorProgress { partitions, stopped_topics, records, bytes, lag, problem }) => {
            let partitions = format_count(partitions, "partition");
            let records = format_count(records as usize, "record");
            let mut notes = String::new();
            if stopped_topics > 0 {
                notes += &format!("; {} stopped", format_count(stopped_topics, "topic"));
            }
            if let Some(problem) = problem {
                notes += &format!("; retrying: {problem}");
            }
            format!("{partitions}: {records} and {} copied, lag {lag}{notes}", format_size(bytes))
        }
    }
}

fn format_topic_table(topics: &[TopicStatus]) -> String {
    let row = |TopicStatus { topic, state, lag, reason }: &TopicStatus| {
        [topic.clone(), format!("{state:?}").to_lowercase(), lag.to_string(), reason.clone().unwrap_or_default()]
    };
    format_table(["TOPIC", "STATE", "LAG", "REASON"], topics.iter().map(row))
}

fn format_group_table(groups: &[GroupStatus]) -> String {
    let row = |GroupStatus { group, has_members, partitions_behind, partitions_ahead }: &GroupStatus| {
        let members = if *has_members { "yes" } else { "no" }.to_owned();
        [group.escape_debug().to_string(), members, partitions_behind.to_string(), partitions_ahead.to_string()]
    };
    format_table(["GROUP", "MEMBERS AT THE SOURCE", "PARTITIONS BEHIND", "AHEAD"], groups.iter().map(row))
}
