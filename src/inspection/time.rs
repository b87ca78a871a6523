//! Parsing the points in time that users give to commands and pages, and formatting spans of time.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, Zoned, civil};

const EXPECTED_FORMATS: &str =
    "expected a time such as 2026-03-01T09:30:00Z, Unix seconds or milliseconds, or a span such as 15m";

/// Parses a timestamp, a local date and time, a Unix time, or a duration before now. Returns Unix milliseconds.
/// A local time is in `zone`.
pub fn parse(text: &str, zone: &TimeZone, now_ms: i64) -> Result<i64, String> {
    let text = text.trim();
    if let Ok(number) = text.parse::<i64>() {
        return unix_number_to_millis(number);
    }
    // Check for a time zone in brackets first. Such a time would also parse as a local one, with its zone ignored.
    let time = if text.ends_with(']') {
        text.parse::<Zoned>().map_err(|error| error.to_string())?.timestamp()
    } else if let Ok(exact) = text.parse::<Timestamp>() {
        exact
    } else if let Ok(local) = text.parse::<civil::DateTime>() {
        let time = zone.to_ambiguous_timestamp(local).unambiguous();
        time.map_err(|_| "the clocks change then, so give the offset too, as in 2026-03-29T02:30+01:00")?
    } else {
        let span = text.parse::<SignedDuration>().map_err(|_| EXPECTED_FORMATS)?;
        Timestamp::from_millisecond(now_ms)
            .and_then(|now| now.checked_sub(span.abs()))
            .map_err(|error| error.to_string())?
    };
    Ok(time.as_millisecond())
}

/// Accepts Unix seconds or milliseconds. Every time from 2001 to 2286 has 10 digits in seconds, and 13 in milliseconds.
/// Any other number except 0 is more likely to be a date without its dashes, an offset, or in another unit, so it is
/// rejected.
fn unix_number_to_millis(number: i64) -> Result<i64, String> {
    match number {
        0 | 1_000_000_000_000..10_000_000_000_000 => Ok(number),
        1_000_000_000..10_000_000_000 => Ok(number * 1000),
        _ => Err(format!("a Unix time has 10 digits in seconds, or 13 in milliseconds; otherwise {EXPECTED_FORMATS}")),
    }
}

/// Formats a span of time in its two largest units, as in "0.4 s", "3 min 20 s" or "2 d 5 h".
pub fn format_span(ms: i64) -> String {
    match ms / 1000 {
        _ if ms == 0 => "0 s".to_owned(),
        ..10 => format!("{:.1} s", ms as f64 / 1000.0),
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", seconds / 86_400, seconds / 3600 % 24),
    }
}
