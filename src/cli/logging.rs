//! A node's log, on standard error.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use floodmark_broker::{LogLevels, Loggers};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, reload};

use super::line_queue::describe_dropped;
use super::output::queue_standard_error;

pub fn start(as_json: bool) -> Result<Loggers> {
    let queue = queue_standard_error(move |count| match as_json {
        true => json_line("WARN", &describe_dropped(count)),
        false => format!("{:.6}  WARN {}", jiff::Timestamp::now(), describe_dropped(count)),
    })?;
    // openraft reports each missed heartbeat as an error. What matters to an operator, we say ourselves.
    let quiet = Targets::new().with_target("floodmark", LevelFilter::INFO);
    let wanted: Targets = match std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.is_empty()) {
        Some(wanted) => wanted.parse().map_err(|error| anyhow!("RUST_LOG={wanted}: {error}"))?,
        None => quiet,
    };
    let mut levels = LogLevels::from_iter(wanted.iter().map(|(target, level)| (target.to_owned(), level)));
    levels.extend(wanted.default_level().map(|level| (String::new(), level)));
    let (filter, handle) = reload::Layer::new(Targets::from_iter(levels.clone()));
    let lines = fmt::layer().with_writer(move || queue.clone()).log_internal_errors(false);
    let lines = match as_json {
        true => lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
        false => lines.with_target(false).with_ansi(io::stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
    // It fails only once the subscriber is gone, and that lasts as long as the process.
    Ok(Loggers::new(levels, move |levels| drop(handle.reload(Targets::from_iter(levels.clone())))))
}

/// A line of a JSON log that no level turns off.
pub fn json_line(level: &str, message: &str) -> String {
    let timestamp = format!("{:.6}", jiff::Timestamp::now());
    serde_json::json!({ "timestamp": timestamp, "level": level, "message": message, "target": "floodmark" }).to_string()
}
