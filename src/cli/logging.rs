//! A node's log, on standard error.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use floodmark_broker::{LogLevels, Loggers};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, reload};

pub fn start(as_json: bool) -> Result<Loggers> {
    // openraft reports each missed heartbeat as an error. What matters to an operator, we say ourselves.
    let quiet = Targets::new().with_target("floodmark", LevelFilter::INFO);
    let wanted: Targets = match std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.is_empty()) {
        Some(wanted) => wanted.parse().map_err(|error| anyhow!("RUST_LOG={wanted}: {error}"))?,
        None => quiet,
    };
    let mut levels = LogLevels::from_iter(wanted.iter().map(|(target, level)| (target.to_owned(), level)));
    levels.extend(wanted.default_level().map(|level| (String::new(), level)));
    let (filter, handle) = reload::Layer::new(Targets::from_iter(levels.clone()));
    let lines = fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match as_json {
        true => lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
        false => lines.with_target(false).with_ansi(io::stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
    // It fails only once the subscriber is gone, and that lasts as long as the process.
    Ok(Loggers::new(levels, move |levels| drop(handle.reload(Targets::from_iter(levels.clone())))))
}

/// Why a node has ended, as a line of a JSON log. No level turns it off.
pub fn last_words_in_json(error: &anyhow::Error) -> anyhow::Error {
    let (timestamp, message) = (format!("{:.6}", jiff::Timestamp::now()), format!("{error:#}"));
    let line =
        serde_json::json!({ "timestamp": timestamp, "level": "ERROR", "message": message, "target": "floodmark" });
    super::Verbatim(line.to_string()).into()
}
