//! The `floodmark` command.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "the command line runs only on a real machine")]

mod cli;

use std::process::ExitCode;

use clap::Parser;

/// It gives memory back to the system soon after a burst of load, which the system's allocator does not.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> ExitCode {
    // A broken invariant ends the process, not merely its task: we hold people's data.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    match cli::Command::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if cli::is_closed_output(&error) => ExitCode::SUCCESS,
        Err(error) => {
            cli::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
