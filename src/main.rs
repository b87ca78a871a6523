//! The `floodmark` command.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "the command line runs only on a real machine")]

mod cli;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::process::ExitCode;

use clap::Parser;

/// It gives memory back to the system soon after a burst of load, which the system's allocator does not.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Large zeroed blocks, of which sled reserves 27 MB, stay untouched; and freed memory is given back within seconds.
#[allow(unsafe_code, reason = "jemalloc reads its options from this symbol, a pointer to a C string")]
#[unsafe(export_name = "_rjem_malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 52] = b"calloc_madvise_threshold:524288,dirty_decay_ms:4000\0";

fn main() -> ExitCode {
    // A broken invariant ends the process, not merely its task: we hold people's data.
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Backtrace::capture();
        let calls =
            if backtrace.status() == BacktraceStatus::Captured { format!("\n{backtrace}") } else { String::new() };
        let thread = std::thread::current();
        // Not by the usual hook, which would wait on a full pipe, and leave the process running with its invariant broken.
        cli::flush_before_exit(Some(&format!("thread '{}' {panic}{calls}", thread.name().unwrap_or("unnamed"))));
        std::process::abort();
    }));

    let (code, reason) = match cli::Command::parse().run() {
        Ok(()) => (ExitCode::SUCCESS, None),
        Err(error) if cli::is_closed_output(&error) => (ExitCode::SUCCESS, None),
        Err(error) if error.is::<cli::NegativeAnswer>() => (ExitCode::from(cli::NegativeAnswer::EXIT_CODE), None),
        Err(error) if error.is::<cli::PreformattedError>() => (ExitCode::FAILURE, Some(error.to_string())),
        Err(error) => (ExitCode::FAILURE, Some(format!("error: {error:#}"))),
    };
    cli::flush_before_exit(reason.as_deref());
    code
}
