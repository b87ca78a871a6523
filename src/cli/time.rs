//! The points in time that users pass to commands, and how times are printed.

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Returns Unix milliseconds. A time without a zone is local.
pub fn parse(text: &str) -> Result<i64, String> {
    floodmark_inspection::time::parse(text, &TimeZone::system(), Timestamp::now().as_millisecond())
}

/// Formats a parsed time, so that the user can see how it was understood.
pub fn describe(unix_ms: i64) -> String {
    let Ok(time) = Timestamp::from_millisecond(unix_ms) else { return format!("Unix millisecond {unix_ms}") };
    if time > Timestamp::now() { format!("{time}, which is in the future") } else { time.to_string() }
}

/// Formats a time in UTC, with milliseconds. A record can carry any timestamp, so one out of range stays a number.
pub fn format(unix_ms: i64) -> String {
    Timestamp::from_millisecond(unix_ms).map_or_else(|_| unix_ms.to_string(), |time| format!("{time:.3}"))
}

/// Refuses a range that can hold nothing. Durations count backwards, so its two ends are easily swapped.
pub fn require_in_order(from_ms: Option<i64>, to_ms: Option<i64>) -> anyhow::Result<()> {
    if let Some((from_ms, to_ms)) = from_ms.zip(to_ms) {
        anyhow::ensure!(
            from_ms <= to_ms,
            "--from-time is {}, which is after --to-time, {}",
            format(from_ms),
            format(to_ms)
        );
    }
    Ok(())
}
