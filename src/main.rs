//! The `floodmark` binary: sets up the allocator and the panic hook, runs a subcommand, and chooses the exit code.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "the command line runs only on a real machine")]

mod cli;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::process::ExitCode;

/// jemalloc returns memory to the system soon after a burst of load, which the system allocator does not.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// The first option leaves large zeroed allocations untouched, so that the 27 MB which sled reserves do not become
/// resident. The second returns freed memory to the system within seconds.
#[allow(unsafe_code, reason = "jemalloc reads its options from this symbol, a pointer to a C string")]
#[unsafe(export_name = "_rjem_malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 52] = b"calloc_madvise_threshold:524288,dirty_decay_ms:4000\0";

fn main() -> ExitCode {
    // A panic means that an invariant is broken. It aborts the whole process, not just its task, because continuing
    // could damage users' data.
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Backtrace::capture();
        let stack_trace =
            if backtrace.status() == BacktraceStatus::Captured { format!("\n{backtrace}") } else { String::new() };
        let thread = std::thread::current();
        // The default hook is not used to print this. It would block on a full pipe, and leave the process running with
        // its invariant broken.
        cli::flush_before_exit(Some(&format!("thread '{}' {panic}{stack_trace}", thread.name().unwrap_or("unnamed"))));
        std::process::abort();
    }));

    let (code, reason) = match cli::Cli::from_arguments().run() {
        Ok(()) => (ExitCode::SUCCESS, None),
        Err(error) => describe_failure(&error),
    };
    cli::flush_before_exit(reason.as_deref());
    code
}

/// Returns the exit code for an error, and the line to print if the command has not printed one.
fn describe_failure(error: &anyhow::Error) -> (ExitCode, Option<String>) {
    if let Some(&cli::CommandExit(code)) = error.downcast_ref() {
        (ExitCode::from(code), None)
    } else if cli::is_closed_output(error) {
        (ExitCode::SUCCESS, None)
    } else if error.is::<cli::NegativeAnswer>() {
        (ExitCode::from(cli::NegativeAnswer::EXIT_CODE), None)
    } else if error.is::<cli::PreformattedError>() {
        (ExitCode::FAILURE, Some(error.to_string()))
    } else {
        (ExitCode::FAILURE, Some(format!("error: {error:#}")))
    }
}
