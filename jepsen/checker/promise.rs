//! Where a run has gone beyond what its settings promise. Each excuse covers only certain anomalies, and only for the
//! time in which it could have caused them, so that the rest of the run is still held to everything.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::{Anomaly, Case, Cause, Finding};
use crate::Node;
use crate::clients::Sent;
use crate::history::{Entry, Event, Micros, seconds};
use crate::nemesis::Blow;
use crate::setup::{Acks, System, list};
use crate::workloads::is_transactional;

/// With write caching, Floodmark syncs every five seconds, and the syncs get as long again. Kafka leaves it all to the kernel.
const FLOODMARK_UNSYNCED_US: Micros = 10_000_000;
const UNCLEAN: &str = "an unclean election gives up what its winner lacks";
const ALWAYS: RangeInclusive<Micros> = 0..=Micros::MAX;

pub struct Excuses<'a> {
    case: &'a Case,
    all: Vec<Excuse>,
}

struct Excuse {
    why: String,
    scope: Scope,
    /// Some line of a finding's evidence must be from this time.
    during: RangeInclusive<Micros>,
}

enum Scope {
    /// What follows from an acknowledgement being no commit. All that a consumer has seen must still stay.
    EarlyAcknowledgement,
    StaleAnswers,
    Loss,
    /// A marker or a decision that is lost leaves a transaction open for good, or to share the fate of the next.
    Transactions,
    Everything,
}

impl<'a> Excuses<'a> {
    pub fn new(case: &'a Case) -> Self {
        let setup = &case.setup;
        let of_settings = [
            (
                setup.acks == Acks::Leader,
                Scope::EarlyAcknowledgement,
                "acks=1 is answered before a record is replicated",
            ),
            (setup.unclean, Scope::Loss, UNCLEAN),
            (setup.unclean, Scope::Transactions, UNCLEAN),
            (
                setup.system == System::Kafka,
                Scope::StaleAnswers,
                "Kafka lets a deposed leader answer until it learns better",
            ),
        ];
        let of_settings = of_settings.into_iter().filter(|(applies, ..)| *applies);
        let mut all =
            Vec::from_iter(of_settings.map(|(_, scope, why)| Excuse { why: why.to_owned(), scope, during: ALWAYS }));
        let harmful = Vec::from_iter(
            case.blows.iter().filter(|blow| blow.fault.loses_data(setup) && (blow.hits > 0 || blow.fault.cuts_power())),
        );
        let rounds = harmful.chunk_by(|one, other| case.share_a_round(one, other));
        all.extend(rounds.flat_map(|round| excuses_for(case, round)));
        Self { case, all }
    }

    pub fn of(&self, anomaly: &Anomaly, finding: &Finding) -> Option<&str> {
        let history = &self.case.history;
        let rests_on_send = || finding.lines.first().is_some_and(|line| history.kind(*line) == Sent::KIND);
        let covers = |scope: &Scope| match scope {
            Scope::EarlyAcknowledgement => {
                let is_premature = anomaly.cause == Cause::Loss || anomaly.name == super::MINORITY_ACKNOWLEDGEMENT.name;
                anomaly.cause == Cause::Retry || is_premature && rests_on_send()
            }
            Scope::StaleAnswers => anomaly.cause == Cause::StaleLeader,
            Scope::Loss => anomaly.cause != Cause::Bug,
            Scope::Transactions => {
                finding.lines.iter().filter_map(|line| history.partition(*line)).any(is_transactional)
            }
            Scope::Everything => true,
        };
        let is_timely = |Excuse { during, .. }: &&Excuse| {
            let mut spans = finding.lines.iter().map(|line| history.span(*line));
            spans.any(|span| span.start() <= during.end() && during.start() <= span.end())
        };
        self.all.iter().filter(is_timely).find(|excuse| covers(&excuse.scope)).map(|excuse| excuse.why.as_str())
    }
}

/// A committed record survives as long as fewer nodes than the minimum ISR lose data before all have caught up again.
fn excuses_for(case: &Case, round: &[&Entry<Blow>]) -> Vec<Excuse> {
    let (setup, began) = (&case.setup, round[0].began_us);
    let nodes = |is_meant: fn(&Blow) -> bool| -> BTreeSet<Node> {
        round.iter().filter(|blow| is_meant(blow)).flat_map(|blow| blow.nodes.iter().copied()).collect()
    };
    let (harmed, lost_synced_data) = (nodes(|_| true), nodes(|blow| !blow.fault.cuts_power()));
    let (faults, when) = (list(round.iter().map(|blow| blow.fault), " and "), seconds(began));
    let why = format!(
        "{faults} at {when:.1} s cost {} nodes data, with min.insync.replicas={}",
        harmed.len(),
        setup.min_isr()
    );
    let excuse = |why: &str, scope, during| Excuse { why: why.to_owned(), scope, during };
    let for_good =
        |why: &str| vec![excuse(why, Scope::Loss, ALWAYS), excuse(why, Scope::Everything, began..=Micros::MAX)];
    if round.iter().any(|blow| !blow.fault.cuts_power() && blow.fault.exceeds_promise(setup)) {
        for_good("Kafka does not repair a damaged replica")
    } else if lost_synced_data.len() >= setup.min_isr() {
        for_good(&why)
    } else if harmed.len() >= setup.min_isr() {
        let from = if setup.system == System::Floodmark { began.saturating_sub(FLOODMARK_UNSYNCED_US) } else { 0 };
        let until = case.settled_after(began).unwrap_or(Micros::MAX);
        vec![excuse(&why, Scope::Loss, from..=until), excuse(&why, Scope::Transactions, from..=Micros::MAX)]
    } else {
        Vec::new()
    }
}
