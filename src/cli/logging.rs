//! Setting up a node's log, which goes to standard error as text or as JSON.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use floodmark_broker::{LogLevels, Loggers};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, reload};

use super::line_queue::describe_dropped;
use super::output::queue_standard_error;

/// Installs the global `tracing` subscriber, and returns the handle through which log levels are changed at run time.
pub fn start(as_json: bool) -> Result<Loggers> {
    let queue = queue_standard_error(move |count| {
        if as_json {
            json_line("WARN", &describe_dropped(count))
        } else {
            format!("{:.6}  WARN {}", jiff::Timestamp::now(), describe_dropped(count))
        }
    })?;
    // Libraries are silent by default, because openraft logs each missed heartbeat as an error. Floodmark itself logs
    // what matters to an operator.
    let default_filter = Targets::new().with_target("floodmark", root_level()?);
    let wanted: Targets = match std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.is_empty()) {
        Some(wanted) => wanted.parse().map_err(|error| anyhow!("RUST_LOG={wanted}: {error}"))?,
        None => default_filter,
    };
    let mut levels = LogLevels::from_iter(wanted.iter().map(|(target, level)| (target.to_owned(), level)));
    if let Some(level) = wanted.default_level() {
        levels.insert(String::new(), level);
    }
    let (filter, handle) = reload::Layer::new(Targets::from_iter(levels.clone()));
    let layer = fmt::layer().with_writer(move || queue.clone()).log_internal_errors(false);
    let layer = if as_json {
        layer.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
    } else {
        layer.with_target(false).with_ansi(io::stderr().is_terminal()).boxed()
    };
    tracing_subscriber::registry().with(filter).with(layer).init();
    Ok(Loggers::new(levels, move |levels| {
        // Reloading fails only once the subscriber is gone, and the subscriber lasts as long as the process.
        let _ = handle.reload(Targets::from_iter(levels.clone()));
    }))
}

/// The level that Kafka's container images take from a variable, or else INFO.
fn root_level() -> Result<LevelFilter> {
    const VARIABLE: &str = "KAFKA_LOG4J_ROOT_LOGLEVEL";
    match std::env::var(VARIABLE).unwrap_or_default().trim().to_uppercase().as_str() {
        "" => Ok(LevelFilter::INFO),
        "FATAL" => Ok(LevelFilter::ERROR),
        "ALL" => Ok(LevelFilter::TRACE),
        level => level.parse().map_err(|error| anyhow!("{VARIABLE}={level}: {error}")),
    }
}

/// Formats a JSON log line by hand, for messages that must appear whatever the log levels are.
pub fn json_line(level: &str, message: &str) -> String {
    let timestamp = format!("{:.6}", jiff::Timestamp::now());
    serde_json::json!({ "timestamp": timestamp, "level": level, "message": message, "target": "floodmark" }).to_string()
}
