//! Showing a long command's progress on standard error.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use super::print_stderr;

const TERMINAL_INTERVAL: Duration = Duration::from_millis(100);
/// The time between lines when standard error is not a terminal, where one line cannot be rewritten in place.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// A line that is rewritten in place. Dropping it erases it, so that the command's last words stand alone.
pub struct ProgressLine {
    is_terminal: bool,
    shown_at: Option<Instant>,
}

impl ProgressLine {
    pub fn new() -> Self {
        Self { is_terminal: io::stderr().is_terminal(), shown_at: None }
    }

    /// Shows `line`, unless another was shown only just now.
    pub fn update(&mut self, line: std::fmt::Arguments<'_>) {
        let interval = if self.is_terminal { TERMINAL_INTERVAL } else { LINE_INTERVAL };
        if self.shown_at.is_some_and(|at| at.elapsed() < interval) {
            return;
        }
        self.shown_at = Some(Instant::now());
        if self.is_terminal {
            rewrite(line);
        } else {
            print_stderr(line);
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.is_terminal && self.shown_at.is_some() {
            rewrite(format_args!(""));
        }
    }
}

fn rewrite(line: std::fmt::Arguments<'_>) {
    // A failure to show progress must not stop the work.
    let _ = write!(io::stderr(), "\r{line}\x1b[K");
}
