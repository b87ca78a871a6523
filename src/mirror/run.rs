//! A running mirror. Each round looks at both clusters, and sets going the partitions that are not being copied.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_client::{ClientError, Place};
use floodmark_config::Mirroring;
use floodmark_wire::{ErrorCode, TopicId};
use futures_util::future::join_all;
use futures_util::{TryStreamExt, stream};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::Trouble::{Conflict, Source, Target};
use crate::flow::{Flows, Route};
use crate::groups::Copied;
use crate::lane::Lanes;
use crate::seam::Pair;
use crate::staleness::{MISSED_TOMBSTONES, note_missed_tombstones};
use crate::topics::{Standing, Twins, mark};
use crate::{CONCURRENCY, Mirror, Result, Trouble};

const FIRST_PAUSE: Duration = Duration::from_millis(20);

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
pub enum Event {
    Mirroring { topic: String, partitions: usize },
    Promoted { topic: String },
    Stopped { topic: String, reason: String },
    Warning { topic: String, message: String },
    Progress(Progress),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Progress {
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

struct Run<'a> {
    mirror: &'a Mirror,
    options: RunOptions,
    report: &'a dyn Fn(Event),
    flows: Flows,
    /// These topics stay stopped for as long as they have these ids. Later writes or a compaction could hide the evidence.
    conflicts: RefCell<BTreeMap<String, [TopicId; 2]>>,
    /// What has been said of each topic as it stands.
    said: RefCell<BTreeMap<String, BTreeSet<Event>>>,
    /// The topics that may have missed tombstones, until their copies' settings say so.
    missed_tombstones: RefCell<BTreeSet<String>>,
    /// Those of the last round, and of the last copy of offsets.
    problems: [RefCell<Option<String>>; 2],
}

/// What one round has found.
#[derive(Default)]
struct Round {
    mirrored: BTreeMap<String, Twins>,
    problem: Option<String>,
    /// Whether it has left work for the next.
    is_unfinished: bool,
}

impl Mirror {
    /// Dropping this at any point does no harm.
    pub async fn run(&self, options: RunOptions, report: &dyn Fn(Event)) -> ! {
        let run = Run {
            mirror: self,
            options,
            report,
            flows: Flows::default(),
            conflicts: RefCell::default(),
            said: RefCell::default(),
            missed_tombstones: RefCell::default(),
            problems: Default::default(),
        };
        let on_missed_tombstones = &|topic: &str| run.warn_of_missed_tombstones(topic);
        let lanes = Lanes { mirror: self, flows: &run.flows, fetch_bytes: options.fetch_bytes, on_missed_tombstones };
        tokio::join!(biased; run.hold_rounds(), run.follow_groups(), run.report_progress(), lanes.run()).0
    }
}

impl Run<'_> {
    async fn hold_rounds(&self) -> ! {
        let mut pause = FIRST_PAUSE;
        loop {
            let mut round = Round::default();
            match self.mirror.survey().await {
                Ok(topics) => self.hold(&mut round, topics).await,
                Err(trouble) => round.fail(trouble),
            }
            self.problems[0].replace(round.problem);
            if !round.is_unfinished && timeout(self.options.interval, self.flows.has_trouble.notified()).await.is_err()
            {
                pause = FIRST_PAUSE;
                continue;
            }
            sleep(pause).await;
            pause = self.options.interval.min(2 * pause);
        }
    }

    async fn hold(&self, round: &mut Round, topics: BTreeMap<String, Standing>) {
        self.said.borrow_mut().retain(|name, _| topics.contains_key(name));
        for (name, standing) in topics {
            if let Err(trouble) = self.prepare(round, &name, standing).await {
                round.fail(format_args!("{name}: {trouble}"));
            }
        }
        let by_route = self.idle_partitions(round);
        for (place, trouble) in join_all(by_route.into_values().map(|pairs| self.resume_all(pairs))).await.concat() {
            self.note(round, &place, trouble);
        }
        let is_mirrored = |place: &Place| round.mirrored.contains_key(&place.topic);
        self.flows.all.borrow_mut().retain(|place, _| is_mirrored(place));
    }

    async fn prepare(&self, round: &mut Round, name: &str, standing: Standing) -> Result<()> {
        let (mirror, topic) = (self.mirror, name.to_owned());
        match standing {
            Standing::Promoted => self.announce(name, Event::Promoted { topic }),
            Standing::Stopped(reason) => self.announce(name, Event::Stopped { topic, reason }),
            Standing::Mirrored(twins) if self.is_in_conflict(name, &twins) => {}
            Standing::Missing(source) => {
                self.missed_tombstones.borrow_mut().remove(name);
                round.is_unfinished = true;
                mirror.create(&source, self.options.replication_factor).await?;
            }
            Standing::Unclaimed(twins) => match mirror.require_empty(&twins.target).await {
                // It is not held against the topic, since another mirror may have claimed that meanwhile.
                Err(Conflict(reason)) => self.announce(name, Event::Stopped { topic, reason }),
                empty => {
                    round.is_unfinished = true;
                    empty?;
                    mark(&mirror.target, name, Mirroring::From(twins.source.info.id)).await?;
                }
            },
            Standing::Mirrored(twins) => {
                self.announce(name, Event::Mirroring { topic, partitions: twins.source.info.partitions.len() });
                twins
                    .source
                    .settings
                    .refusals()
                    .for_each(|why| self.warn(name, format!("a setting is left out: {why}")));
                if self.missed_tombstones.borrow().contains(name) {
                    if !twins.target.settings.has_missed_tombstones() {
                        note_missed_tombstones(&mirror.target, name).await?;
                    }
                    self.missed_tombstones.borrow_mut().remove(name);
                }
                round.is_unfinished |= mirror.align(&twins).await?;
                round.mirrored.insert(name.to_owned(), twins);
            }
        }
        Ok(())
    }

    /// Those that have not begun, have met trouble, or have a new leader.
    fn idle_partitions(&self, round: &mut Round) -> BTreeMap<Route, Vec<Pair>> {
        let (mut idle, mut troubles) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (name, twins) in &round.mirrored {
            for place in twins.indexes().map(|index| Place::new(name, index)) {
                let flow = self.flows.get(&place);
                let trouble = flow.as_ref().and_then(|flow| flow.trouble.get().cloned());
                match twins.pair(place.partition) {
                    Ok(pair) if trouble.is_none() && flow.is_some_and(|flow| flow.pair == pair) => {}
                    Ok(pair) => idle.entry(pair.route()).or_default().push(pair),
                    Err(trouble) => troubles.push((place.clone(), trouble)),
                }
                troubles.extend(trouble.map(|trouble| (place, trouble)));
            }
        }
        troubles.into_iter().for_each(|(place, trouble)| self.note(round, &place, trouble));
        idle.values_mut().for_each(|pairs| pairs.retain(|pair| round.mirrored.contains_key(&pair.source.place.topic)));
        idle
    }

    /// It gives up at a broker that does not answer, since each of the rest would wait as long.
    async fn resume_all(&self, pairs: Vec<Pair>) -> Vec<(Place, Trouble)> {
        let troubles = RefCell::new(Vec::new());
        let resume = async |pair: Pair| {
            let place = pair.source.place.clone();
            let Err(trouble) = self.resume(pair).await else { return Ok(()) };
            let is_silent =
                matches!(trouble, Source(ClientError::Unreachable { .. }) | Target(ClientError::Unreachable { .. }));
            troubles.borrow_mut().push((place, trouble));
            if is_silent { Err(()) } else { Ok(()) }
        };
        let _ = stream::iter(pairs.into_iter().map(Ok)).try_for_each_concurrent(CONCURRENCY, resume).await;
        troubles.into_inner()
    }

    async fn resume(&self, pair: Pair) -> Result<()> {
        let seam = self.mirror.examine(&pair).await?;
        let now_ms = self.mirror.source.wall_clock_ms();
        if let Some(loss) = seam.loss(&pair) {
            self.warn(&pair.source.place.topic, loss);
        }
        self.flows.begin(pair, seam, now_ms);
        Ok(())
    }

    fn note(&self, round: &mut Round, place: &Place, trouble: Trouble) {
        match trouble {
            Source(error) if error.code() == Some(ErrorCode::UnsupportedForMessageFormat) => {
                self.note(round, place, Conflict(format!("in {place}, {error}")))
            }
            Conflict(reason) => {
                round.mirrored.remove(&place.topic).inspect(|twins| self.stop(&place.topic, twins, reason));
            }
            Target(error) if error.code() == Some(ErrorCode::OffsetOutOfRange) => {
                round.fail(format_args!("{place}: its copy has grown unexpectedly; is another mirror running?"))
            }
            trouble => round.fail(format_args!("{place}: {trouble}")),
        }
    }

    fn stop(&self, name: &str, twins: &Twins, reason: String) {
        self.conflicts.borrow_mut().insert(name.to_owned(), twins.ids());
        self.announce(name, Event::Stopped { topic: name.to_owned(), reason });
    }

    fn is_in_conflict(&self, name: &str, twins: &Twins) -> bool {
        self.conflicts.borrow().get(name) == Some(&twins.ids())
    }

    /// Says how a topic stands, if that is news.
    fn announce(&self, name: &str, standing: Event) {
        if !self.said.borrow().get(name).is_some_and(|said| said.contains(&standing)) {
            self.said.borrow_mut().insert(name.to_owned(), BTreeSet::from([standing.clone()]));
            (self.report)(standing);
        }
    }

    fn warn(&self, name: &str, message: String) {
        let warning = Event::Warning { topic: name.to_owned(), message };
        if self.said.borrow_mut().entry(name.to_owned()).or_default().insert(warning.clone()) {
            (self.report)(warning);
        }
    }

    fn warn_of_missed_tombstones(&self, name: &str) {
        self.warn(name, MISSED_TOMBSTONES.to_owned());
        self.missed_tombstones.borrow_mut().insert(name.to_owned());
        // The next round notes it at the target, and should not wait until the copy has caught up and been promoted.
        self.flows.has_trouble.notify_one();
    }

    async fn follow_groups(&self) -> ! {
        let copied = Copied::default();
        loop {
            sleep(self.options.interval).await;
            let ends = self.flows.ends();
            let outcome = if ends.is_empty() { Ok(()) } else { self.mirror.copy_offsets(&ends, &copied).await };
            self.problems[1].replace(outcome.err().map(|trouble| format!("the offsets of groups: {trouble}")));
        }
    }

    async fn report_progress(&self) -> ! {
        let mut last = None;
        loop {
            sleep(self.options.interval).await;
            let progress = self.progress();
            if last.replace(progress.clone()).as_ref() != Some(&progress) {
                (self.report)(Event::Progress(progress));
            }
        }
    }

    fn progress(&self) -> Progress {
        let (flows, said) = (self.flows.all.borrow(), self.said.borrow());
        Progress {
            partitions: flows.values().filter(|flow| flow.trouble.get().is_none()).count(),
            stopped_topics: said.values().flatten().filter(|event| matches!(event, Event::Stopped { .. })).count(),
            records: self.flows.copied_records.get(),
            bytes: self.flows.copied_bytes.get(),
            lag: flows.values().map(|flow| flow.seam.get().lag()).sum(),
            problem: self.problems.iter().find_map(|problem| problem.borrow().clone()),
        }
    }
}

impl Round {
    fn fail(&mut self, problem: impl ToString) {
        self.problem.get_or_insert_with(|| problem.to_string());
        self.is_unfinished = true;
    }
}
