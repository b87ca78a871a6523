//! A running mirror. It has four loops, which run concurrently in one task:
//!
//! Rounds compare the two clusters, create and update the target's topics, and start copying each partition that is not
//! being copied. The [`RecordCopier`] moves the records. The other two loops copy group offsets and report progress.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use floodmark_client::{ClientError, TopicPartition};
use floodmark_config::Mirroring;
use floodmark_wire::{ErrorCode, TopicId};
use futures_util::future::LocalBoxFuture;
use futures_util::future::join_all;
use futures_util::{TryStreamExt, stream};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::MirrorError::{Conflict, Source, Target};
use crate::copier::RecordCopier;
use crate::groups::CopiedGroupOffsets;
use crate::partition_copy::{LeaderRoute, PartitionCopies};
use crate::position::PartitionPair;
use crate::staleness::{MISSED_TOMBSTONES_WARNING, record_missed_tombstones};
use crate::topics::{TopicPair, TopicPairing, set_mirror_source};
use crate::{MAX_CONCURRENT_LOOKUPS, Mirror, MirrorError, Result};

const INITIAL_BACKOFF: Duration = Duration::from_millis(20);

/// The settings of [`Mirror::run`].
#[derive(Clone, Copy, Debug)]
pub struct RunOptions {
    /// The time between rounds, between copies of the group offsets, and between progress reports.
    pub interval: Duration,
    /// The size limit of one fetch from the source.
    pub fetch_bytes: i32,
    /// The replication factor of the topics that the mirror creates. `None` means the target's default.
    pub replication_factor: Option<i16>,
}

/// Something that a running mirror reports to its user. `--json` prints each event in its serialized form.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum MirrorEvent {
    Mirroring { topic: String, partitions: usize },
    Promoted { topic: String },
    Stopped { topic: String, reason: String },
    Warning { topic: String, message: String },
    Progress(MirrorProgress),
}

/// A periodic summary of a running mirror.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct MirrorProgress {
    /// The number of partitions that are being copied at the moment.
    pub partitions: usize,
    pub stopped_topics: usize,
    /// The number of records copied since this process started.
    pub records: u64,
    /// The number of bytes copied since this process started.
    pub bytes: u64,
    /// The number of offsets still to copy, as of each partition's last fetch.
    pub lag: i64,
    /// A recent failure that is being retried.
    pub problem: Option<String>,
}

/// The state that the loops of [`Mirror::run`] share.
struct RunningMirror<'a> {
    mirror: &'a Mirror,
    options: RunOptions,
    on_event: &'a dyn Fn(MirrorEvent),
    copies: PartitionCopies,
    /// The topics that were stopped by a conflict, with the source's and the target's topic id. A topic stays stopped
    /// while it has these ids, because later writes or compaction could hide the difference from a new comparison.
    conflicts: RefCell<BTreeMap<String, [TopicId; 2]>>,
    /// For each topic, its last reported state and the warnings reported since. These are not reported again.
    reported_events: RefCell<BTreeMap<String, BTreeSet<MirrorEvent>>>,
    /// The topics that may have missed tombstones, until a round has recorded that in the copy's settings.
    missed_tombstones: RefCell<BTreeSet<String>>,
    /// The first failure of the last round.
    round_problem: RefCell<Option<String>>,
    /// The failure of the last attempt to copy group offsets.
    group_offsets_problem: RefCell<Option<String>>,
}

/// What one round has found.
#[derive(Default)]
struct MirrorRound {
    mirrored_topics: BTreeMap<String, TopicPair>,
    first_problem: Option<String>,
    /// Whether the round has left work undone, so that the next one should not wait a whole interval.
    is_unfinished: bool,
}

impl Mirror {
    /// Mirrors forever. To stop, drop the future, which is safe at any point.
    ///
    /// The future is boxed so that it is compiled here, with this crate's optimization level and not the caller's.
    pub fn run<'a>(&'a self, options: RunOptions, on_event: &'a dyn Fn(MirrorEvent)) -> LocalBoxFuture<'a, Infallible> {
        Box::pin(self.run_forever(options, on_event))
    }

    async fn run_forever(&self, options: RunOptions, on_event: &dyn Fn(MirrorEvent)) -> Infallible {
        let run = RunningMirror {
            mirror: self,
            options,
            on_event,
            copies: PartitionCopies::default(),
            conflicts: RefCell::default(),
            reported_events: RefCell::default(),
            missed_tombstones: RefCell::default(),
            round_problem: RefCell::default(),
            group_offsets_problem: RefCell::default(),
        };
        let on_missed_tombstones = &|topic: &str| run.warn_of_missed_tombstones(topic);
        let copier =
            RecordCopier { mirror: self, copies: &run.copies, fetch_bytes: options.fetch_bytes, on_missed_tombstones };
        let (never, ..) = tokio::join!(
            biased;
            run.run_rounds(),
            run.copy_group_offsets_periodically(),
            run.report_progress_periodically(),
            copier.run(),
        );
        never
    }
}

impl RunningMirror<'_> {
    /// Runs a round every interval. After an unfinished round or a failed partition, the next round comes sooner, with
    /// exponential backoff.
    async fn run_rounds(&self) -> ! {
        let mut backoff = INITIAL_BACKOFF;
        loop {
            let mut round = MirrorRound::default();
            match self.mirror.pair_topics().await {
                Ok(topics) => self.run_round(&mut round, topics).await,
                Err(error) => round.record_problem(error),
            }
            self.round_problem.replace(round.first_problem);
            let is_needed_early = round.is_unfinished
                || timeout(self.options.interval, self.copies.round_needed.notified()).await.is_ok();
            if is_needed_early {
                sleep(backoff).await;
                backoff = self.options.interval.min(2 * backoff);
            } else {
                backoff = INITIAL_BACKOFF;
            }
        }
    }

    /// Prepares each topic, starts its idle partitions, and stops copying the topics that are no longer mirrored.
    async fn run_round(&self, round: &mut MirrorRound, topics: BTreeMap<String, TopicPairing>) {
        self.reported_events.borrow_mut().retain(|name, _| topics.contains_key(name));
        for (name, pairing) in topics {
            if let Err(error) = self.prepare_topic(round, &name, pairing).await {
                round.record_problem(format_args!("{name}: {error}"));
            }
        }
        let by_route = self.find_idle_partitions(round);
        let errors_by_route = join_all(by_route.into_values().map(|pairs| self.resume_partitions(pairs))).await;
        for (topic_partition, error) in errors_by_route.into_iter().flatten() {
            self.handle_partition_error(round, &topic_partition, error);
        }
        let is_mirrored = |topic_partition: &TopicPartition| round.mirrored_topics.contains_key(&topic_partition.topic);
        self.copies.by_partition.borrow_mut().retain(|topic_partition, _| is_mirrored(topic_partition));
    }

    /// Takes the next step towards mirroring one topic. A topic that is ready is added to `round.mirrored_topics`.
    async fn prepare_topic(&self, round: &mut MirrorRound, name: &str, pairing: TopicPairing) -> Result<()> {
        let mirror = self.mirror;
        let topic = name.to_owned();
        match pairing {
            TopicPairing::Promoted => self.report_topic_state(name, MirrorEvent::Promoted { topic }),
            TopicPairing::Stopped(reason) => self.report_topic_state(name, MirrorEvent::Stopped { topic, reason }),
            TopicPairing::Mirrored(topic_pair) if self.is_in_conflict(name, &topic_pair) => {}
            TopicPairing::Missing(source) => {
                self.missed_tombstones.borrow_mut().remove(name);
                round.is_unfinished = true;
                mirror.create_target_topic(&source, self.options.replication_factor).await?;
            }
            TopicPairing::Unclaimed(topic_pair) => match mirror.require_empty(&topic_pair.target).await {
                // This is not recorded in `conflicts`: another mirror may have claimed the topic and written to it
                // since the round began.
                Err(Conflict(reason)) => self.report_topic_state(name, MirrorEvent::Stopped { topic, reason }),
                result => {
                    round.is_unfinished = true;
                    result?;
                    set_mirror_source(&mirror.target, name, Mirroring::From(topic_pair.source.info.id)).await?;
                }
            },
            TopicPairing::Mirrored(topic_pair) => {
                let partitions = topic_pair.source.info.partitions.len();
                self.report_topic_state(name, MirrorEvent::Mirroring { topic, partitions });
                for reason in topic_pair.source.settings.uncopyable_reasons() {
                    self.warn_once(name, format!("a topic setting was not copied: {reason}"));
                }
                if self.missed_tombstones.borrow().contains(name) {
                    if !topic_pair.target.settings.has_missed_tombstones() {
                        record_missed_tombstones(&mirror.target, name).await?;
                    }
                    self.missed_tombstones.borrow_mut().remove(name);
                }
                round.is_unfinished |= mirror.update_target_topic(&topic_pair).await?;
                round.mirrored_topics.insert(name.to_owned(), topic_pair);
            }
        }
        Ok(())
    }

    /// Returns the partitions that need to be started: those that were never started, have failed, or whose leaders or
    /// settings have changed. Also handles the errors of the failed ones.
    fn find_idle_partitions(&self, round: &mut MirrorRound) -> BTreeMap<LeaderRoute, Vec<PartitionPair>> {
        let mut idle = BTreeMap::<_, Vec<_>>::new();
        let mut errors = Vec::new();
        for (name, topic_pair) in &round.mirrored_topics {
            for topic_partition in topic_pair.partition_indexes().map(|index| TopicPartition::new(name, index)) {
                let copy = self.copies.get(&topic_partition);
                let error = copy.as_ref().and_then(|copy| copy.error.get().cloned());
                match topic_pair.partition_pair(topic_partition.partition) {
                    Ok(pair) if error.is_none() && copy.is_some_and(|copy| copy.pair == pair) => {}
                    Ok(pair) => idle.entry(pair.route()).or_default().push(pair),
                    Err(error) => errors.push((topic_partition.clone(), error)),
                }
                if let Some(error) = error {
                    errors.push((topic_partition, error));
                }
            }
        }
        for (topic_partition, error) in errors {
            self.handle_partition_error(round, &topic_partition, error);
        }
        // A conflict in one partition has stopped its whole topic.
        for pairs in idle.values_mut() {
            pairs.retain(|pair| round.mirrored_topics.contains_key(&pair.source.topic_partition.topic));
        }
        idle
    }

    /// Starts copying the partitions of one route, and returns their errors. Gives up as soon as a broker is
    /// unreachable, because each remaining partition would wait for the same timeout.
    async fn resume_partitions(&self, pairs: Vec<PartitionPair>) -> Vec<(TopicPartition, MirrorError)> {
        let errors = RefCell::new(Vec::new());
        let resume = async |pair: PartitionPair| {
            let topic_partition = pair.source.topic_partition.clone();
            let Err(error) = self.resume_partition(pair).await else { return Ok(()) };
            let is_unreachable =
                matches!(error, Source(ClientError::Unreachable { .. }) | Target(ClientError::Unreachable { .. }));
            errors.borrow_mut().push((topic_partition, error));
            if is_unreachable { Err(()) } else { Ok(()) }
        };
        // The result only says whether the loop ended early. The errors themselves are in `errors`.
        let _ = stream::iter(pairs.into_iter().map(Ok)).try_for_each_concurrent(MAX_CONCURRENT_LOOKUPS, resume).await;
        errors.into_inner()
    }

    async fn resume_partition(&self, pair: PartitionPair) -> Result<()> {
        let position = self.mirror.find_copy_position(&pair).await?;
        let now_ms = self.mirror.source.wall_clock_ms();
        if let Some(loss) = position.describe_loss(&pair) {
            self.warn_once(&pair.source.topic_partition.topic, loss);
        }
        self.copies.start(pair, position, now_ms);
        Ok(())
    }

    /// Stops the partition's topic if the error is permanent, and otherwise records the error so that the next round
    /// retries.
    fn handle_partition_error(&self, round: &mut MirrorRound, topic_partition: &TopicPartition, error: MirrorError) {
        match error {
            Source(error) if error.code() == Some(ErrorCode::UnsupportedForMessageFormat) => {
                self.handle_partition_error(round, topic_partition, Conflict(format!("in {topic_partition}, {error}")))
            }
            Conflict(reason) => {
                if let Some(topic_pair) = round.mirrored_topics.remove(&topic_partition.topic) {
                    self.stop_topic(&topic_partition.topic, &topic_pair, reason);
                }
            }
            Target(error) if error.code() == Some(ErrorCode::OffsetOutOfRange) => round.record_problem(format_args!(
                "{topic_partition}: its copy has grown unexpectedly; is another mirror running?"
            )),
            error => round.record_problem(format_args!("{topic_partition}: {error}")),
        }
    }

    fn stop_topic(&self, name: &str, topic_pair: &TopicPair, reason: String) {
        self.conflicts.borrow_mut().insert(name.to_owned(), topic_pair.topic_ids());
        self.report_topic_state(name, MirrorEvent::Stopped { topic: name.to_owned(), reason });
    }

    fn is_in_conflict(&self, name: &str, topic_pair: &TopicPair) -> bool {
        self.conflicts.borrow().get(name) == Some(&topic_pair.topic_ids())
    }

    /// Reports a topic's state, unless it is the one last reported. A new state lets the topic's warnings be reported
    /// again.
    fn report_topic_state(&self, name: &str, state: MirrorEvent) {
        let is_already_reported = self.reported_events.borrow().get(name).is_some_and(|events| events.contains(&state));
        if !is_already_reported {
            self.reported_events.borrow_mut().insert(name.to_owned(), BTreeSet::from([state.clone()]));
            (self.on_event)(state);
        }
    }

    fn warn_once(&self, name: &str, message: String) {
        let warning = MirrorEvent::Warning { topic: name.to_owned(), message };
        let is_new = self.reported_events.borrow_mut().entry(name.to_owned()).or_default().insert(warning.clone());
        if is_new {
            (self.on_event)(warning);
        }
    }

    fn warn_of_missed_tombstones(&self, name: &str) {
        self.warn_once(name, MISSED_TOMBSTONES_WARNING.to_owned());
        self.missed_tombstones.borrow_mut().insert(name.to_owned());
        // The next round records this at the target. Start it now, before the copy can catch up and be promoted without
        // the warning.
        self.copies.round_needed.notify_one();
    }

    async fn copy_group_offsets_periodically(&self) -> ! {
        let copied = CopiedGroupOffsets::default();
        loop {
            sleep(self.options.interval).await;
            let target_ends = self.copies.target_ends();
            let outcome = if target_ends.is_empty() {
                Ok(())
            } else {
                self.mirror.copy_all_group_offsets(&target_ends, &copied).await
            };
            self.group_offsets_problem
                .replace(outcome.err().map(|error| format!("cannot copy the groups' offsets: {error}")));
        }
    }

    /// Reports the progress every interval, if it has changed.
    async fn report_progress_periodically(&self) -> ! {
        let mut last_reported = None;
        loop {
            sleep(self.options.interval).await;
            let progress = self.progress();
            if last_reported.as_ref() != Some(&progress) {
                last_reported = Some(progress.clone());
                (self.on_event)(MirrorEvent::Progress(progress));
            }
        }
    }

    fn progress(&self) -> MirrorProgress {
        let copies = self.copies.by_partition.borrow();
        let reported = self.reported_events.borrow();
        let stop_events = reported.values().flatten().filter(|event| matches!(event, MirrorEvent::Stopped { .. }));
        MirrorProgress {
            partitions: copies.values().filter(|copy| copy.error.get().is_none()).count(),
            stopped_topics: stop_events.count(),
            records: self.copies.copied_records.get(),
            bytes: self.copies.copied_bytes.get(),
            lag: copies.values().map(|copy| copy.position.get().lag()).sum(),
            problem: self.round_problem.borrow().clone().or_else(|| self.group_offsets_problem.borrow().clone()),
        }
    }
}

impl MirrorRound {
    fn record_problem(&mut self, problem: impl ToString) {
        self.first_problem.get_or_insert_with(|| problem.to_string());
        self.is_unfinished = true;
    }
}
