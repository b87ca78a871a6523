//! Printing to standard output and standard error, and formatting tables, lists, counts and sizes.

use std::fmt::{Display, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};

use super::line_queue::LineQueue;

/// Whether the error means that the reader of the output has exited, as `head` does. That is not treated as a failure.
pub fn is_closed_output(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

// These queues are set only by commands that run until they are stopped, and must keep running even if nobody reads
// their output.
static STANDARD_OUTPUT_QUEUE: OnceLock<LineQueue> = OnceLock::new();
static STANDARD_ERROR_QUEUE: OnceLock<LineQueue> = OnceLock::new();

/// Sends standard output through a [`LineQueue`], so that [`print`] never blocks. `describe_dropped` builds the line
/// that replaces lines which did not fit into the queue.
pub fn queue_standard_output(describe_dropped: impl Fn(u64) -> String + Send + 'static) -> Result<()> {
    let queue = start_queue(io::stdout(), describe_dropped)?;
    STANDARD_OUTPUT_QUEUE.get_or_init(|| queue);
    Ok(())
}

/// Sends standard error through a [`LineQueue`], so that [`print_stderr`] never blocks. `describe_dropped` builds the
/// line that replaces lines which did not fit into the queue.
pub fn queue_standard_error(describe_dropped: impl Fn(u64) -> String + Send + 'static) -> Result<LineQueue> {
    let queue = start_queue(io::stderr(), describe_dropped)?;
    Ok(STANDARD_ERROR_QUEUE.get_or_init(|| queue).clone())
}

fn start_queue(stream: impl AsFd, describe_dropped: impl Fn(u64) -> String + Send + 'static) -> Result<LineQueue> {
    // Write to a duplicate of the descriptor, so that a blocked writer does not hold the standard library's lock on the
    // stream.
    let start = |descriptor| LineQueue::start(File::from(descriptor), describe_dropped);
    stream.as_fd().try_clone_to_owned().and_then(start).context("cannot start writing the output")
}

/// Prints why the process is exiting, if a reason is given, and waits briefly for queued lines to be written.
pub fn flush_before_exit(reason: Option<&str>) {
    match (reason, STANDARD_ERROR_QUEUE.get()) {
        (Some(reason), Some(queue)) => queue.push_last(reason),
        (Some(reason), None) => print_stderr(format_args!("{reason}")),
        (None, _) => {}
    }
    flush_queued_lines();
}

/// Waits briefly for queued lines to be written.
pub fn flush_queued_lines() {
    for queue in [&STANDARD_OUTPUT_QUEUE, &STANDARD_ERROR_QUEUE].into_iter().filter_map(OnceLock::get) {
        queue.flush();
    }
}

/// Prints a line to standard error.
pub fn print_stderr(line: std::fmt::Arguments<'_>) {
    match STANDARD_ERROR_QUEUE.get() {
        Some(queue) => queue.push(line),
        None => {
            // If standard error cannot be written, there is nowhere left to report that.
            let _ = writeln!(io::stderr(), "{line}");
        }
    }
}

/// Prints a line to standard output. A closed pipe is ignored, so that the command still finishes its work and returns
/// its own exit code.
pub fn print(line: impl Display) -> Result<()> {
    if let Some(queue) = STANDARD_OUTPUT_QUEUE.get() {
        queue.push(line);
        return Ok(());
    }
    match print_or_fail_if_closed(line) {
        Err(error) if is_closed_output(&error) => Ok(()),
        result => result,
    }
}

/// Prints a line to standard output, and fails on a closed pipe. This suits a command that only prints, and so should
/// stop when its reader exits.
pub fn print_or_fail_if_closed(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(format_json(value)?)
}

/// Formats one line of JSON without any control character. serde_json leaves those from U+007F to U+009F as they are,
/// and a terminal may act on them.
pub fn format_json(value: &impl serde::Serialize) -> Result<String> {
    let json = serde_json::to_string(value)?;
    let mut escaped = String::with_capacity(json.len());
    let mut copied_to = 0;
    for (position, control) in json.char_indices().filter(|(_, character)| character.is_control()) {
        write!(escaped, "{}\\u{:04x}", &json[copied_to..position], u32::from(control))?;
        copied_to = position + control.len_utf8();
    }
    Ok(escaped + &json[copied_to..])
}

pub fn format_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}

/// Joins the items with commas, or returns a dash if there are none.
pub fn format_list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    if items.is_empty() { "-".to_owned() } else { items.join(",") }
}

/// Formats a count with its noun, such as `1 topic` or `3 topics`.
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

const SIZE_UNITS: [&str; 5] = ["B", "KB", "MB", "GB", "TB"];

/// Formats a size in decimal units, such as `1.5 MB`.
pub fn format_size(bytes: u64) -> String {
    match (bytes.max(1).ilog10() as usize / 3).min(SIZE_UNITS.len() - 1) {
        0 => format!("{bytes} B"),
        unit => format!("{:.1} {}", bytes as f64 / 1000f64.powi(unit as i32), SIZE_UNITS[unit]),
    }
}

/// Parses a positive size with an optional decimal unit, such as `50MB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = if unit.is_empty() {
        Some(0)
    } else {
        SIZE_UNITS.iter().position(|known| known.eq_ignore_ascii_case(unit.trim()))
    };
    let bytes =
        digits.parse::<u64>().ok().zip(power).and_then(|(number, power)| number.checked_mul(1000u64.pow(power as u32)));
    bytes
        .filter(|bytes| (1..i64::MAX as u64).contains(bytes))
        .ok_or_else(|| "expected a whole number of bytes above 0, such as 50MB or 800KB".to_owned())
}
