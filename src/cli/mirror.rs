//! `floodmark mirror`.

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

/// Copy topics and their groups' offsets from Kafka or Floodmark to Floodmark, with every offset kept, until Ctrl-C.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark mirror --from kafka:9092 --to localhost:9092 --topics orders,payments-.*"
)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct MirrorCommand {
    #[command(subcommand)]
    action: Option<MirrorAction>,
    #[command(flatten)]
    choice: MirrorArgs,
    /// For the topics that it creates [default: the target's default.replication.factor]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// The time between looks at the topics, copies of the groups' offsets, and lines of progress
    #[arg(long, value_name = "MS", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(50..))]
    interval_ms: u32,
    /// The most to read at a time for each pair of leaders. A distant source is faster with more
    #[arg(long, value_name = "SIZE", default_value = "1MB", value_parser = parse_size)]
    fetch_size: u64,
}

#[derive(Subcommand)]
enum MirrorAction {
    /// Show each topic's lag and each group's offsets. Exits with 0 if all has been copied, and 3 if not.
    #[command(after_help = "Example:\n  floodmark mirror status --from kafka:9092 --to localhost:9092 --topics orders")]
    Status {
        #[command(flatten)]
        choice: MirrorArgs,
        /// Exit with 0 as soon as this group has no members at the source, and the same offsets on both sides
        #[arg(long, value_name = "GROUP")]
        may_move: Option<String>,
    },
    /// Open the copies to producers, if all have caught up and their sources are quiet. Exits with 3 if not.
    #[command(
        after_help = "Example:\n  floodmark mirror promote --from kafka:9092 --to localhost:9092 --topics orders"
    )]
    Promote {
        #[command(flatten)]
        choice: MirrorArgs,
        /// Do not ask the source, which may be gone. What has not been copied never will be
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Confirmation,
    },
}

#[derive(Args)]
struct MirrorArgs {
    /// The source's brokers, separated by commas
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    from: Vec<Address>,
    /// The target's brokers
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', required = true)]
    to: Vec<Address>,
    /// Regular expressions, separated by commas, of which one must match all of a name
    #[arg(long, value_name = "PATTERN", required = true)]
    topics: Option<NamePattern>,
    /// The groups whose offsets are copied, in the same form. An empty pattern chooses none
    #[arg(long, value_name = "PATTERN", default_value = ".*")]
    groups: NamePattern,
    /// A Kafka client's properties file for the source, for TLS and SASL
    #[arg(long, value_name = "FILE")]
    from_config: Option<PathBuf>,
    /// The same for the target
    #[arg(long, value_name = "FILE")]
    to_config: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

impl MirrorCommand {
    pub async fn run(self) -> Result<()> {
        match self.action {
            Some(MirrorAction::Status { choice, may_move }) => choice.print_status(may_move.as_deref()).await,
            Some(MirrorAction::Promote { choice, force: false, .. }) => choice.promote().await,
            Some(MirrorAction::Promote { choice, force: true, consent }) => choice.promote_by_force(consent).await,
            None => self.copy().await,
        }
    }

    async fn copy(self) -> Result<()> {
        let Self { choice, replication_factor, interval_ms, fetch_size, .. } = self;
        let (most, interval) = (format_size(MAX_FETCH_BYTES), Duration::from_millis(interval_ms.into()));
        ensure!(fetch_size <= MAX_FETCH_BYTES, "--fetch-size is {}, and the most is {most}", format_size(fetch_size));
        let (stop, mirror) = (stop_requested()?, choice.connect().await?);
        // Copying goes on when nobody reads of it.
        let as_json = choice.json;
        queue_standard_output(move |count| match as_json {
            true => json!({ "event": "dropped", "lines": count }).to_string(),
            false => describe_dropped(count),
        })?;
        let report = |event| drop(if choice.json { print_json(&event) } else { print(describe_event(event)) });
        tokio::select! {
            () = stop => Ok(()),
            never = mirror.run(RunOptions { interval, fetch_bytes: fetch_size as i32, replication_factor }, &report) => never,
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

    /// A misspelt name among several would otherwise leave its topic behind unnoticed.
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

    async fn connect_to_target(&self) -> Result<(Client, Option<String>)> {
        let (target, id) = connect_to_cluster(&self.to, self.to_config.as_deref()).await.context("at the target")?;
        let is_floodmark = target.fetch_format_levels().await?.is_some();
        ensure!(is_floodmark, "the target, {}, is not Floodmark, and cannot keep offsets", self.to[0]);
        Ok((target, id))
    }

    fn topic_pattern(&self) -> Result<&NamePattern> {
        self.topics.as_ref().context("--topics must choose the topics")
    }

    async fn print_status(&self, group: Option<&str>) -> Result<()> {
        let status @ MirrorStatus { topics, groups, .. } = &self.connect().await?.status().await?;
        ensure!(!topics.is_empty(), "no topic of the source matches {}", self.topic_pattern()?);
        let is_done = match group.map(|name| (name, groups.iter().find(|each| each.group == name))) {
            None => {
                topics.iter().all(TopicStatus::has_caught_up) && groups.iter().all(|each| each.partitions_behind == 0)
            }
            Some((_, Some(group))) => {
                group.may_move()
                    && topics.iter().all(|each| matches!(each.state, MirrorState::Mirrored | MirrorState::Promoted))
            }
            Some(_) if topics.iter().any(|each| each.state == MirrorState::Pending) => false,
            Some((name, None)) => bail!("the source has no chosen group {name:?} with offsets in a mirrored topic"),
        };
        match self.json {
            true => print_json(status)?,
            false if groups.is_empty() => print(format_topic_table(topics))?,
            false => print(format_args!("{}\n\n{}", format_topic_table(topics), format_group_table(groups)))?,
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
        match self.json {
            true => print_json(&json!({"promoted": [], "reason": reason, "behind": behind}))?,
            false if behind.is_empty() => print(format_args!("Nothing is promoted: {reason}."))?,
            false => print(format_args!("Nothing is promoted: {reason}.\n{}", format_topic_table(&behind)))?,
        }
        bail!(NegativeAnswer)
    }

    async fn promote_by_force(&self, consent: Confirmation) -> Result<()> {
        let ((target, _), topics) = (self.connect_to_target().await?, self.topic_pattern()?);
        consent.require(&format!("Promote the copies that match {topics}, and give up what they lack?"))?;
        self.print_promoted(&target, &promote_by_force(&target, topics).await?).await
    }

    async fn print_promoted(&self, target: &Client, topics: &[String]) -> Result<()> {
        ensure!(!topics.is_empty(), "no mirrored topic matches {}", self.topic_pattern()?);
        for topic in find_topics_with_missed_tombstones(target, topics).await? {
            print_stderr(format_args!("warning: {topic}: {MISSED_TOMBSTONES_WARNING}"));
        }
        match self.json {
            true => print_json(&json!({"promoted": topics})),
            false => print(format_args!("Promoted, and open to producers: {}.", topics.join(", "))),
        }
    }
}

/// A client, and its cluster's id. A wrong address or password fails here, at once.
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
            let (partitions, records) =
                (format_count(partitions, "partition"), format_count(records as usize, "record"));
            let stopped = (stopped_topics > 0).then(|| format!("; {} stopped", format_count(stopped_topics, "topic")));
            let notes = String::from_iter(stopped.into_iter().chain(problem.map(|it| format!("; retrying: {it}"))));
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
