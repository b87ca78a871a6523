//! A running mirror. Each round looks at both clusters, and sets going the partitions that are not being copied.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_client::{ClientError, TopicPartition};
use floodmark_config::Mirroring;
use floodmark_wire::{ErrorCode, TopicId};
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

#[derive(Clone, Copy, Debug)]
pub struct RunOptions {
    /// Between looks at the topics, copies of the groups' offsets, and reports.
    pub interval: Duration,
    pub fetch_bytes: i32,
    /// For the topics that it creates. With none, the target's default.
    pub replication_factor: Option<i16>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum MirrorEvent {
    Mirroring { topic: String, partitions: usize },
    Promoted { topic: String },
    Stopped { topic: String, reason: String },
    Warning { topic: String, message: String },
    Progress(MirrorProgress),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct MirrorProgress {
    /// Those that are being copied at this moment.
    pub partitions: usize,
    pub stopped_topics: usize,
    /// Since this process began.
    pub records: u64,
    pub bytes: u64,
    /// In offsets, as of the last fetch.
    pub lag: i64,
    /// Something that has failed lately, and is being tried again.
    pub problem: Option<String>,
}

struct RunningMirror<'a> {
    mirror: &'a Mirror,
    options: RunOptions,
    on_event: &'a dyn Fn(MirrorEvent),
    copies: PartitionCopies,
    /// These topics stay stopped for as long as they have these ids. Later writes or a compaction could hide the evidence.
    conflicts: RefCell<BTreeMap<String, [TopicId; 2]>>,
    /// What has been said of each topic as it stands.
    reported_events: RefCell<BTreeMap<String, BTreeSet<MirrorEvent>>>,
    /// The topics that may have missed tombstones, until their copies' settings say so.
    missed_tombstones: RefCell<BTreeSet<String>>,
    /// Those of the last round, and of the last copy of offsets.
    problems: [RefCell<Option<String>>; 2],
}

/// What one round has found.
#[derive(Default)]
struct MirrorRound {
    mirrored_topics: BTreeMap<String, TopicPair>,
    first_problem: Option<String>,
    /// Whether it has left work for the next.
    is_unfinished: bool,
}

impl Mirror {
    /// Dropping this at any point does no harm.
    pub async fn run(&self, options: RunOptions, report: &dyn Fn(MirrorEvent)) -> ! {
        let run = RunningMirror {
            mirror: self,
            options,
            on_event: report,
            copies: PartitionCopies::default(),
            conflicts: RefCell::default(),
            reported_events: RefCell::default(),
            missed_tombstones: RefCell::default(),
            problems: Default::default(),
        };
        let on_missed_tombstones = &|topic: &str| run.warn_of_missed_tombstones(topic);
        let lanes =
            RecordCopier { mirror: self, copies: &run.copies, fetch_bytes: options.fetch_bytes, on_missed_tombstones };
        tokio::join!(biased; run.run_rounds(), run.copy_group_offsets_periodically(), run.report_progress_periodically(), lanes.run()).0
    }
}

impl RunningMirror<'_> {
    async fn run_rounds(&self) -> ! {
        let mut pause = INITIAL_BACKOFF;
        loop {
            let mut round = MirrorRound::default();
            match self.mirror.pair_topics().await {
                Ok(topics) => self.run_round(&mut round, topics).await,
                Err(trouble) => round.record_problem(trouble),
            }
            self.problems[0].replace(round.first_problem);
            if !round.is_unfinished
                && timeout(self.options.interval, self.copies.round_needed.notified()).await.is_err()
            {
                pause = INITIAL_BACKOFF;
                continue;
            }
            sleep(pause).await;
            pause = self.options.interval.min(2 * pause);
        }
    }

    async fn run_round(&self, round: &mut MirrorRound, topics: BTreeMap<String, TopicPairing>) {
        self.reported_events.borrow_mut().retain(|name, _| topics.contains_key(name));
        for (name, standing) in topics {
            if let Err(trouble) = self.prepare_topic(round, &name, standing).await {
                round.record_problem(format_args!("{name}: {trouble}"));
            }
        }
        let by_route = self.find_idle_partitions(round);
        for (place, trouble) in
            join_all(by_route.into_values().map(|pairs| self.resume_partitions(pairs))).await.concat()
        {
            self.handle_partition_error(round, &place, trouble);
        }
        let is_mirrored = |place: &TopicPartition| round.mirrored_topics.contains_key(&place.topic);
        self.copies.by_partition.borrow_mut().retain(|place, _| is_mirrored(place));
    }

    async fn prepare_topic(&self, round: &mut MirrorRound, name: &str, standing: TopicPairing) -> Result<()> {
        let (mirror, topic) = (self.mirror, name.to_owned());
        match standing {
            TopicPairing::Promoted => self.report_topic_state(name, MirrorEvent::Promoted { topic }),
            TopicPairing::Stopped(reason) => self.report_topic_state(name, MirrorEvent::Stopped { topic, reason }),
            TopicPairing::Mirrored(twins) if self.is_in_conflict(name, &twins) => {}
            TopicPairing::Missing(source) => {
                self.missed_tombstones.borrow_mut().remove(name);
                round.is_unfinished = true;
                mirror.create_target_topic(&source, self.options.replication_factor).await?;
            }
            TopicPairing::Unclaimed(twins) => match mirror.require_empty(&twins.target).await {
                // It is not held against the topic, since another mirror may have claimed that meanwhile.
                Err(Conflict(reason)) => self.report_topic_state(name, MirrorEvent::Stopped { topic, reason }),
                empty => {
                    round.is_unfinished = true;
                    empty?;
                    set_mirror_source(&mirror.target, name, Mirroring::From(twins.source.info.id)).await?;
                }
            },
            TopicPairing::Mirrored(twins) => {
                self.report_topic_state(
                    name,
                    MirrorEvent::Mirroring { topic, partitions: twins.source.info.partitions.len() },
                );
                twins
                    .source
                    .settings
                    .uncopyable_reasons()
                    .for_each(|why| self.warn_once(name, format!("a setting is left out: {why}")));
                if self.missed_tombstones.borrow().contains(name) {
                    if !twins.target.settings.has_missed_tombstones() {
                        record_missed_tombstones(&mirror.target, name).await?;
                    }
                    self.missed_tombstones.borrow_mut().remove(name);
                }
                round.is_unfinished |= mirror.update_target_topic(&twins).await?;
                round.mirrored_topics.insert(name.to_owned(), twins);
            }
        }
        Ok(())
    }

    /// Those that have not begun, have met trouble, or have a new leader.
    fn find_idle_partitions(&self, round: &mut MirrorRound) -> BTreeMap<LeaderRoute, Vec<PartitionPair>> {
        let (mut idle, mut troubles) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (name, twins) in &round.mirrored_topics {
            for place in twins.partition_indexes().map(|index| TopicPartition::new(name, index)) {
                let flow = self.copies.get(&place);
                let trouble = flow.as_ref().and_then(|flow| flow.error.get().cloned());
                match twins.partition_pair(place.partition) {
                    Ok(pair) if trouble.is_none() && flow.is_some_and(|flow| flow.pair == pair) => {}
                    Ok(pair) => idle.entry(pair.route()).or_default().push(pair),
                    Err(trouble) => troubles.push((place.clone(), trouble)),
                }
                troubles.extend(trouble.map(|trouble| (place, trouble)));
            }
        }
        troubles.into_iter().for_each(|(place, trouble)| self.handle_partition_error(round, &place, trouble));
        idle.values_mut().for_each(|pairs| {
            pairs.retain(|pair| round.mirrored_topics.contains_key(&pair.source.topic_partition.topic))
        });
        idle
    }

    /// It gives up at a broker that does not answer, since each of the rest would wait as long.
    async fn resume_partitions(&self, pairs: Vec<PartitionPair>) -> Vec<(TopicPartition, MirrorError)> {
        let troubles = RefCell::new(Vec::new());
        let resume = async |pair: PartitionPair| {
            let place = pair.source.topic_partition.clone();
            let Err(trouble) = self.resume_partition(pair).await else { return Ok(()) };
            let is_silent =
                matches!(trouble, Source(ClientError::Unreachable { .. }) | Target(ClientError::Unreachable { .. }));
            troubles.borrow_mut().push((place, trouble));
            if is_silent { Err(()) } else { Ok(()) }
        };
        let _ = stream::iter(pairs.into_iter().map(Ok)).try_for_each_concurrent(MAX_CONCURRENT_LOOKUPS, resume).await;
        troubles.into_inner()
    }

    async fn resume_partition(&self, pair: PartitionPair) -> Result<()> {
        let seam = self.mirror.find_copy_position(&pair).await?;
        let now_ms = self.mirror.source.wall_clock_ms();
        if let Some(loss) = seam.describe_loss(&pair) {
            self.warn_once(&pair.source.topic_partition.topic, loss);
        }
        self.copies.start(pair, seam, now_ms);
        Ok(())
    }

    fn handle_partition_error(&self, round: &mut MirrorRound, place: &TopicPartition, trouble: MirrorError) {
        match trouble {
            Source(error) if error.code() == Some(ErrorCode::UnsupportedForMessageFormat) => {
                self.handle_partition_error(round, place, Conflict(format!("in {place}, {error}")))
            }
            Conflict(reason) => {
                round
                    .mirrored_topics
                    .remove(&place.topic)
                    .inspect(|twins| self.stop_topic(&place.topic, twins, reason));
            }
            Target(error) if error.code() == Some(ErrorCode::OffsetOutOfRange) => round
                .record_problem(format_args!("{place}: its copy has grown unexpectedly; is another mirror running?")),
            trouble => round.record_problem(format_args!("{place}: {trouble}")),
        }
    }

    fn stop_topic(&self, name: &str, twins: &TopicPair, reason: String) {
        self.conflicts.borrow_mut().insert(name.to_owned(), twins.topic_ids());
        self.report_topic_state(name, MirrorEvent::Stopped { topic: name.to_owned(), reason });
    }

    fn is_in_conflict(&self, name: &str, twins: &TopicPair) -> bool {
        self.conflicts.borrow().get(name) == Some(&twins.topic_ids())
    }

    /// Says how a topic stands, if that is news.
    fn report_topic_state(&self, name: &str, standing: MirrorEvent) {
        if !self.reported_events.borrow().get(name).is_some_and(|said| said.contains(&standing)) {
            self.reported_events.borrow_mut().insert(name.to_owned(), BTreeSet::from([standing.clone()]));
            (self.on_event)(standing);
        }
    }

    fn warn_once(&self, name: &str, message: String) {
        let warning = MirrorEvent::Warning { topic: name.to_owned(), message };
        if self.reported_events.borrow_mut().entry(name.to_owned()).or_default().insert(warning.clone()) {
            (self.on_event)(warning);
        }
    }

    fn warn_of_missed_tombstones(&self, name: &str) {
        self.warn_once(name, MISSED_TOMBSTONES_WARNING.to_owned());
        self.missed_tombstones.borrow_mut().insert(name.to_owned());
        // The next round notes it at the target, and should not wait until the copy has caught up and been promoted.
        self.copies.round_needed.notify_one();
    }

    async fn copy_group_offsets_periodically(&self) -> ! {
        let copied = CopiedGroupOffsets::default();
        loop {
            sleep(self.options.interval).await;
            let ends = self.copies.target_ends();
            let outcome =
                if ends.is_empty() { Ok(()) } else { self.mirror.copy_all_group_offsets(&ends, &copied).await };
            self.problems[1].replace(outcome.err().map(|trouble| format!("the offsets of groups: {trouble}")));
        }
    }

    async fn report_progress_periodically(&self) -> ! {
        let mut last = None;
        loop {
            sleep(self.options.interval).await;
            let progress = self.progress();
            if last.replace(progress.clone()).as_ref() != Some(&progress) {
                (self.on_event)(MirrorEvent::Progress(progress));
            }
        }
    }

    fn progress(&self) -> MirrorProgress {
        let (flows, said) = (self.copies.by_partition.borrow(), self.reported_events.borrow());
        MirrorProgress {
            partitions: flows.values().filter(|flow| flow.error.get().is_none()).count(),
            stopped_topics: said
                .values()
                .flatten()
                .filter(|event| matches!(event, MirrorEvent::Stopped { .. }))
                .count(),
            records: self.copies.copied_records.get(),
            bytes: self.copies.copied_bytes.get(),
            lag: flows.values().map(|flow| flow.position.get().lag()).sum(),
            problem: self.problems.iter().find_map(|problem| problem.borrow().clone()),
        }
    }
}

impl MirrorRound {
    fn record_problem(&mut self, problem: impl ToString) {
        self.first_problem.get_or_insert_with(|| problem.to_string());
        self.is_unfinished = true;
    }
}
