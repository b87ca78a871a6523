//! A subscription to clients' metrics (KIP-714), typed.

use std::time::Duration;

use crate::table::{PUSH_INTERVAL_MS, SUBSCRIBED_CLIENTS, SUBSCRIBED_METRICS};
use crate::{ConfigError, ConfigSources, ConfigValues, JavaPattern, Overrides, split_list};

/// The names by which `match` refers to the parts of a [`ClientIdentity`], in the same order.
const SELECTORS: [&str; 6] = [
    "client_id",
    "client_instance_id",
    "client_software_name",
    "client_software_version",
    "client_source_address",
    "client_source_port",
];

/// A client's id, its instance id, its software's name and version, and its address and port.
pub type ClientIdentity = [String; SELECTORS.len()];

/// Which metrics some clients are asked to push, and how often.
#[derive(Clone, Debug, PartialEq)]
pub struct MetricsSubscription {
    /// Prefixes of the metrics' names. `*` stands for all metrics.
    pub metrics: Vec<String>,
    pub push_interval: Duration,
    /// Each pattern, with the position in a [`ClientIdentity`] of what it must match.
    patterns: Vec<(usize, JavaPattern)>,
}

impl MetricsSubscription {
    pub fn new(overrides: &Overrides) -> Result<Self, ConfigError> {
        let node = ConfigValues::default();
        let sources = ConfigSources { resource: overrides, ..ConfigSources::of_node(&node) };
        let patterns = sources.parse::<String>(&SUBSCRIBED_CLIENTS);
        Ok(Self {
            metrics: split_list(&sources.parse::<String>(&SUBSCRIBED_METRICS)).map(str::to_owned).collect(),
            push_interval: Duration::from_millis(sources.parse(&PUSH_INTERVAL_MS)),
            patterns: split_list(&patterns).map(parse_match).collect::<Result<_, _>>()?,
        })
    }

    pub fn applies_to(&self, client: &ClientIdentity) -> bool {
        self.patterns.iter().all(|(position, pattern)| pattern.matches(&client[*position]) == Ok(true))
    }
}

fn parse_match(item: &str) -> Result<(usize, JavaPattern), ConfigError> {
    let refuse = |problem: String| ConfigError(format!("Invalid value {item} for configuration match: {problem}"));
    let (selector, pattern) = item.split_once('=').ok_or_else(|| refuse("expected SELECTOR=PATTERN".to_owned()))?;
    let position = SELECTORS.iter().position(|known| *known == selector.trim());
    let position = position.ok_or_else(|| refuse(format!("the selector must be one of {}", SELECTORS.join(", "))))?;
    Ok((position, JavaPattern::new(pattern.trim()).map_err(refuse)?))
}
