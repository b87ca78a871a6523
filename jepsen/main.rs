//! The command line.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use jepsen::checker::{Case, Judgement, Verdict, judge};
use jepsen::history::{self, History};
use jepsen::options::{Action, Arguments, Options};
use jepsen::programs::Program;
use jepsen::report::{self, Availability};
use jepsen::run::{self, Plan};
use jepsen::sandbox::{self, Sandbox};

/// Also what clap exits with.
const COULD_NOT_RUN: u8 = 2;

fn main() -> ExitCode {
    let Arguments { action, options } = Arguments::parse();
    let outcome = match action {
        None => run_all(&options).map(Verdict::exit_code),
        Some(Action::Check { runs }) => check_all(&runs).map(Verdict::exit_code),
        Some(Action::Record { plan }) => run::record(&plan).map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        COULD_NOT_RUN
    }))
}

fn run_all(options: &Options) -> Result<Verdict> {
    let setups = options.setups()?;
    if !options.loopback {
        sandbox::require_namespaces()?;
    }
    let program = Program::prepare(options.system, options.binary.as_deref())?;
    let mut tally = Tally::default();
    for setup in setups {
        let name = format!("{}-{}-seed-{}", jiff::Zoned::now().strftime("%Y%m%d-%H%M%S"), setup.system, setup.seed);
        let folder = std::path::absolute(options.out.join(name))?;
        fs::create_dir_all(&options.out)
            .and_then(|()| fs::create_dir(&folder))
            .with_context(|| format!("cannot make {}", folder.display()))?;
        println!("{}", setup.command());
        let mut sandbox = Sandbox::new()?;
        let recorded = sandbox.record(&Plan::new(setup, program.clone(), &folder, sandbox.scratch())?);
        // A broken broker can be why a run breaks off, and then its history shows that.
        match tally.check(&folder.join(history::FILE)) {
            Ok(Verdict::Invalid) => sandbox.copy_scratch_to(&folder.join("data"))?,
            checked => recorded.and(checked.map(drop))?,
        }
    }
    Ok(tally.close())
}

fn check_all(runs: &[PathBuf]) -> Result<Verdict> {
    let mut tally = Tally::default();
    for run in runs {
        tally.check(&if run.is_dir() { run.join(history::FILE) } else { run.clone() })?;
    }
    Ok(tally.close())
}

#[derive(Default)]
struct Tally {
    verdicts: Vec<Verdict>,
    availability: Availability,
}

impl Tally {
    fn check(&mut self, file: &Path) -> Result<Verdict> {
        let examine = || -> Result<(Case, Judgement)> {
            let case = Case::new(History::parse(&fs::read_to_string(file)?)?)?;
            judge(&case).map(|judgement| (case, judgement))
        };
        let (case, judgement) = examine().with_context(|| format!("cannot check {}", file.display()))?;
        let page = file.with_file_name("report.html");
        fs::write(&page, report::page(&case, &judgement))
            .with_context(|| format!("cannot write {}", page.display()))?;
        println!("\n{}Report: {}\n", report::summary(&case, &judgement), page.display());
        self.availability.add(&case);
        self.verdicts.push(judgement.verdict);
        Ok(judgement.verdict)
    }

    /// The worst verdict.
    fn close(mut self) -> Verdict {
        self.verdicts.sort();
        if self.verdicts.len() > 1 {
            print!("{}", self.availability);
            self.verdicts.chunk_by(PartialEq::eq).for_each(|same| println!("{:>4} {}", same.len(), same[0]));
        }
        self.verdicts.pop().unwrap_or(Verdict::Inconclusive)
    }
}
