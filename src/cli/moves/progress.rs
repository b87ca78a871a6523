//! Following moves to their end.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use floodmark_client::Client;
use jiff::SignedDuration;
use tokio::time::sleep;

use super::Move;
use crate::cli::output::{list, size};
use crate::cli::survey::{Relocation, Survey};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Between lines, where there is no terminal to rewrite one on.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

struct Progress {
    unfinished: usize,
    copied: u64,
    total: u64,
}

/// Fails if a partition ends up somewhere else, as it does when its move is cancelled.
pub async fn follow(client: &Client, plan: &[Move]) -> Result<()> {
    let (mut start, mut last_line, mut pause) = (None, None::<Instant>, FIRST_PAUSE);
    loop {
        let survey = Survey::take(client).await?;
        let progress = Progress::of(plan, &survey);
        let (began, copied_before) = *start.get_or_insert((Instant::now(), progress.copied));
        let line = progress.describe(plan.len(), progress.copied.saturating_sub(copied_before), began.elapsed())
            + &obstacle(&survey);
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r{line}\x1b[K{}", if progress.unfinished == 0 { "\n" } else { "" });
        } else if progress.unfinished == 0 || last_line.is_none_or(|at| at.elapsed() >= LINE_INTERVAL) {
            crate::cli::note(format_args!("{line}"));
            last_line = Some(Instant::now());
        }
        if progress.unfinished == 0 {
            let astray =
                plan.iter().find_map(|each| Some((each, survey.target(&each.place).filter(|now| *now != each.to)?)));
            let Some((each, now)) = astray else { return Ok(()) };
            bail!(
                "{} is on {}, and not on {}: its move was cancelled or replaced",
                each.place,
                list(now),
                list(&each.to)
            );
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

fn obstacle(survey: &Survey) -> String {
    let awaited = survey.moving.values().flat_map(|each| &each.adding).find(|&&id| survey.is_down(id));
    match (awaited, survey.moving.keys().find(|place| survey.is_leaderless(place))) {
        (Some(id), _) => format!("; waiting for broker {id}, which is down"),
        (None, Some(place)) => format!("; {place} has no leader to copy from"),
        (None, None) => String::new(),
    }
}

impl Progress {
    fn of(plan: &[Move], survey: &Survey) -> Self {
        let mut progress = Self { unfinished: 0, copied: 0, total: 0 };
        let is_planned = |found: &&Relocation| plan.iter().any(|each| each.place == found.place);
        for Relocation { place, copied, .. } in survey.relocations.iter().filter(is_planned) {
            progress.unfinished += usize::from(!survey.moving.contains_key(place));
            progress.add(*copied, survey.size(place));
        }
        for each in plan {
            let is_moving = survey.moving.contains_key(&each.place);
            let (whole, sizes) = (survey.size(&each.place), survey.sizes.get(&each.place));
            progress.unfinished += usize::from(is_moving);
            for id in each.added() {
                progress.add(
                    if is_moving { sizes.and_then(|sizes| sizes.get(&id).copied()).unwrap_or(0) } else { whole },
                    whole,
                );
            }
        }
        progress
    }

    fn add(&mut self, copied: u64, whole: u64) {
        self.copied += copied.min(whole);
        self.total += whole;
    }

    fn describe(&self, partitions: usize, copied_lately: u64, elapsed: Duration) -> String {
        let (done, rate) = (partitions.saturating_sub(self.unfinished), copied_lately as f64 / elapsed.as_secs_f64());
        let so_far =
            format!("{done} of {partitions} partitions moved, {} of {} copied", size(self.copied), size(self.total));
        if self.unfinished == 0 || copied_lately == 0 {
            return so_far;
        }
        let left = SignedDuration::from_secs(((self.total - self.copied) as f64 / rate).ceil() as i64);
        format!("{so_far}, {}/s, {left:#} left", size(rate as u64))
    }
}
