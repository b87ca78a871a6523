//! The `jepsen` program: runs the tests, or checks saved histories, and exits with the code of the worst verdict.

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

/// The exit code when the harness itself fails. clap uses the same code for a bad flag.
const COULD_NOT_RUN: u8 = 2;

fn main() -> ExitCode {
    let Arguments { action, options } = Arguments::parse();
    let outcome = match action {
        None => run_all(&options).map(RunVerdict::exit_code),
        Some(JepsenAction::Check { runs }) => check_all(&runs).map(RunVerdict::exit_code),
        Some(JepsenAction::Record { plan }) => run::record(&plan).map(|()| 0),
    };
    match outcome {
        Ok(code) => ExitCode::from(code),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(COULD_NOT_RUN)
        }
    }
}

/// Records and checks each run that `options` ask for, and returns the worst verdict.
fn run_all(options: &Options) -> Result<RunVerdict> {
    let setups = options.setups()?;
    if !options.loopback {
        sandbox::require_namespaces()?;
    }
    let program = BrokerProgram::prepare(options.system, options.binary.as_deref())?;
    let mut results = RunResults::default();
    for setup in setups {
        let name = format!("{}-{}-seed-{}", jiff::Zoned::now().strftime("%Y%m%d-%H%M%S"), setup.system, setup.seed);
        let folder = std::path::absolute(options.out.join(name))?;
        fs::create_dir_all(&options.out)
            .and_then(|()| fs::create_dir(&folder))
            .with_context(|| format!("cannot create {}", folder.display()))?;
        println!("{}", setup.command_line());
        let mut sandbox = Sandbox::new()?;
        let recorded = sandbox.record(&RunPlan::new(setup, program.clone(), &folder, sandbox.scratch())?);
        // Check the history even if the recording failed: a broken broker can be why a run ends early, and then the
        // history shows it.
        let checked = results.check_history(&folder.join(history::FILE_NAME));
        if matches!(checked, Ok(RunVerdict::Invalid)) {
            sandbox.copy_scratch_to(&folder.join("data"))?;
        } else {
            recorded?;
            checked?;
        }
    }
    Ok(results.print_summary())
}

/// Checks saved histories, each given as a run's folder or as the file itself, and returns the worst verdict.
fn check_all(runs: &[PathBuf]) -> Result<RunVerdict> {
    let mut results = RunResults::default();
    for run in runs {
        let file = if run.is_dir() { run.join(history::FILE_NAME) } else { run.clone() };
        results.check_history(&file)?;
    }
    Ok(results.print_summary())
}

/// The results of all the runs of one invocation, for the final summary.
#[derive(Default)]
struct RunResults {
    verdicts: Vec<RunVerdict>,
    availability: Availability,
}

impl RunResults {
    /// Checks one history file, writes `report.html` beside it, and prints a summary.
    fn check_history(&mut self, file: &Path) -> Result<RunVerdict> {
        let parse_and_check = || -> Result<(ParsedHistory, CheckResult)> {
            let parsed = ParsedHistory::new(History::parse(&fs::read_to_string(file)?)?)?;
            let result = check_history(&parsed)?;
            Ok((parsed, result))
        };
        let (parsed, result) = parse_and_check().with_context(|| format!("cannot check {}", file.display()))?;
        let page = file.with_file_name("report.html");
        fs::write(&page, report::page(&parsed, &result)).with_context(|| format!("cannot write {}", page.display()))?;
        println!("\n{}Report: {}\n", report::summary(&parsed, &result), page.display());
        self.availability.add(&parsed);
        self.verdicts.push(result.verdict);
        Ok(result.verdict)
    }

    /// Prints the totals if there were several runs, and returns the worst verdict.
    fn print_summary(mut self) -> RunVerdict {
        self.verdicts.sort();
        if self.verdicts.len() > 1 {
            print!("{}", self.availability);
            for equal_verdicts in self.verdicts.chunk_by(PartialEq::eq) {
                println!("{:>4} {}", equal_verdicts.len(), equal_verdicts[0]);
            }
        }
        self.verdicts.pop().unwrap_or(RunVerdict::Inconclusive)
    }
}
