//! Formats numbers, times and lists for display.

use std::fmt::Display;

use jiff::Timestamp;

/// Formats an integer with commas between the thousands.
pub fn format_number(integer: impl Display) -> String {
    let mut text = integer.to_string();
    let first_digit = usize::from(text.starts_with('-'));
    for position in (first_digit + 1..text.len().saturating_sub(2)).rev().step_by(3) {
        text.insert(position, ',');
    }
    text
}

/// Formats an amount with its noun, as in "1 partition" or "2 partitions".
pub fn format_count(amount: usize, noun: &str) -> String {
    format!("{} {noun}{}", format_number(amount), if amount == 1 { "" } else { "s" })
}

/// Formats `amount` to about three digits, with the decimal prefix of `unit` that suits it.
pub fn format_scaled(mut amount: f64, unit: &str) -> String {
    let mut prefixes = ["", "k", "M", "G", "T", "P"].as_slice();
    while amount >= 999.5 && prefixes.len() > 1 {
        amount /= 1000.0;
        prefixes = &prefixes[1..];
    }
    let decimals = usize::from(amount < 99.95 && amount.fract() != 0.0);
    format!("{amount:.decimals$} {}{unit}", prefixes[0])
}

pub fn format_bytes(amount: u64) -> String {
    format_scaled(amount as f64, "B")
}

/// Formats a time in UTC. A record can carry any timestamp, so one that is negative or out of range is shown as a
/// number.
pub fn format_time(ms: i64, format: &str) -> String {
    match Timestamp::from_millisecond(ms) {
        Ok(time) if ms >= 0 => time.strftime(format).to_string(),
        _ => ms.to_string(),
    }
}

pub fn format_list(items: &[impl ToString]) -> String {
    if items.is_empty() { "none".to_owned() } else { Vec::from_iter(items.iter().map(ToString::to_string)).join(", ") }
}

/// Formats ids as "Broker 2" or "Brokers 1, 3", for places where a bare id could be mistaken for a count.
pub fn format_brokers(ids: &[impl ToString]) -> String {
    match ids.len() {
        0 => format_list(ids),
        1 => format!("Broker {}", format_list(ids)),
        _ => format!("Brokers {}", format_list(ids)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well_at_every_size() {
        assert_eq!(
            [0, 999, 1000, -123, -1234, 1_234_567].map(format_number),
            ["0", "999", "1,000", "-123", "-1,234", "1,234,567"]
        );
        assert_eq!(
            [0, 999, 1500, 999_999, 250_400_000].map(format_bytes),
            ["0 B", "999 B", "1.5 kB", "1.0 MB", "250 MB"]
        );
        assert_eq!([1000, -1, i64::MAX].map(|ms| format_time(ms, "%T")), ["00:00:01", "-1", "9223372036854775807"]);
        assert_eq!([&[][..], &[2], &[1, 3]].map(format_brokers), ["none", "Broker 2", "Brokers 1, 3"]);
    }
}
