//! Tables and sentences for people, and JSON for scripts.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{Table, presets};

/// Whether the reader of our output has gone, as `head` does. That is no failure.
pub fn is_closed_output(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// A line on standard error, if anybody is still reading that.
pub fn note(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A line on standard output.
pub fn print(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}

/// Joined by commas, or a dash if there are none.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    if items.is_empty() { "-".to_owned() } else { items.join(",") }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

const UNITS: [&str; 5] = ["B", "KB", "MB", "GB", "TB"];

pub fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog10() as usize / 3).min(UNITS.len() - 1) {
        0 => format!("{bytes} B"),
        unit => format!("{:.1} {}", bytes as f64 / 1000f64.powi(unit as i32), UNITS[unit]),
    }
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power =
        if unit.is_empty() { Some(0) } else { UNITS.iter().position(|known| known.eq_ignore_ascii_case(unit.trim())) };
    let bytes =
        digits.parse::<u64>().ok().zip(power).and_then(|(number, power)| number.checked_mul(1000u64.pow(power as u32)));
    bytes
        .filter(|bytes| (1..i64::MAX as u64).contains(bytes))
        .ok_or_else(|| "expected a whole number of bytes above 0, such as 50MB or 800KB".to_owned())
}
