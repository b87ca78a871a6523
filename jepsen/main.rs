//! The command line.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use jepsen::checker::{CheckResult, ParsedHistory, RunVerdict, check_history};
use jepsen::history::{self, History};
use jepsen::options::{Arguments, JepsenAction, Options};
use jepsen::programs::BrokerProgram;
use jepsen::report::{self, Availability};
use jepsen::run::{self, RunPlan};
use jepsen::sandbox::{self, Sandbox};

/// Also what clap exits with.
const COULD_NOT_RUN: u8 = 2;

fn main() -> ExitCode {
    let Arguments { action, options } = Arguments::parse();
    let outcome = match action {
        None => run_all(&options).map(RunVerdict::exit_code),
        Some(JepsenAction::Check { runs }) => check_all(&runs).map(RunVerdict::exit_code),
        Some(JepsenAction::Record { plan }) => run::record(&plan).map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        COULD_NOT_RUN
    }))
}

fn run_all(options: &Options) -> Result<RunVerdict> {
    let setups = options.setups()?;
    if !options.loopback {
        sandbox::require_namespaces()?;
    }
    let program = BrokerProgram::prepare(options.system, options.binary.as_deref())?;
    let mut tally = RunResults::default();
    for setup in setups {
        let name = format!("{}-{}-seed-{}", jiff::Zoned::now().strftime("%Y%m%d-%H%M%S"), setup.system, setup.seed);
        let folder = std::path::absolute(options.out.join(name))?;
        fs::create_dir_all(&options.out)
            .and_then(|()| fs::create_dir(&folder))
            .with_context(|| format!("cannot make {}", folder.display()))?;
        println!("{}", setup.command_line());
        let mut sandbox = Sandbox::new()?;
        let recorded = sandbox.record(&RunPlan::new(setup, program.clone(), &folder, sandbox.scratch())?);
        // A broken broker can be why a run breaks off, and then its history shows that.
        match tally.check_history(&folder.join(history::FILE_NAME)) {
            Ok(RunVerdict::Invalid) => sandbox.copy_scratch_to(&folder.join("data"))?,
            checked => recorded.and(checked.map(drop))?,
        }
    }
    Ok(tally.print_summary())
}

fn check_all(runs: &[PathBuf]) -> Result<RunVerdict> {
    let mut tally = RunResults::default();
    for run in runs {
        tally.check_history(&if run.is_dir() { run.join(history::FILE_NAME) } else { run.clone() })?;
    }
    Ok(tally.print_summary())
}

#[derive(Default)]
struct RunResults {
    verdicts: Vec<RunVerdict>,
    availability: Availability,
}

impl RunResults {
    fn check_history(&mut self, file: &Path) -> Result<RunVerdict> {
        let examine = || -> Result<(ParsedHistory, CheckResult)> {
            let case = ParsedHistory::new(History::parse(&fs::read_to_string(file)?)?)?;
            check_history(&case).map(|judgement| (case, judgement))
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
    fn print_summary(mut self) -> RunVerdict {
        self.verdicts.sort();
        if self.verdicts.len() > 1 {
            print!("{}", self.availability);
            self.verdicts.chunk_by(PartialEq::eq).for_each(|same| println!("{:>4} {}", same.len(), same[0]));
        }
        self.verdicts.pop().unwrap_or(RunVerdict::Inconclusive)
    }
}
