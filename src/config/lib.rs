//! Node, topic and group settings, under Kafka's names: one table of them, and the properties files that set them.
//!
//! Values are checked against the table once, as text, on their way into [`ConfigValues`]. The typed [`NodeConfig`] and
//! [`TopicConfig`] are read from there. This crate knows nothing of how a setting is used.

mod environment;
mod findings;
mod group;
mod http;
mod kafka_only;
mod limits;
mod listeners;
mod mirroring;
mod node;
mod overrides;
mod pattern;
mod properties;
mod providers;
mod quorum;
mod replication_defaults;
mod run_time;
mod secret;
mod security;
mod setting;
mod share_group;
mod streams_group;
mod subscription;
pub mod table;
mod throttle;
mod topic;
mod transaction;
mod unknown;
mod values;

pub use findings::Findings;
pub use group::{Assignor, ConsumerProtocolConfig, GroupConfig, MemberTimers, check_group_overrides};
pub use http::HttpConfig;
pub use limits::{ConnectionLimits, QuotaWindows};
pub use listeners::{Endpoint, Listeners};
pub use mirroring::Mirroring;
pub use node::{CleaningConfig, NodeConfig, ReplicationConfig, SessionConfig};
pub use overrides::{ConfigSource, ConfigSources, ConfigSynonym, Overridable, OverrideScope, Overrides};
pub use pattern::{JavaPattern, Re2Pattern, TooSlow};
pub use properties::{Properties, Property, read_file};
pub use quorum::{InitialVoter, ProcessRoles};
pub use replication_defaults::{FULL_REPLICATION_FACTOR, default_min_isr, default_replication_factor};
pub use run_time::{UpdateMode, check_can_be_honoured, find_node_setting, update_mode};
pub use secret::Secret;
pub use security::*;
pub use setting::{Setting, SettingKind, Support, split_list};
pub use share_group::{
    Backoff, DeadLetterSettings, DeliverySettings, ShareGroupSettings, ShareProtocolConfig, StartPosition,
};
pub use streams_group::{MAX_CLIENT_TAGS, StandbySettings, StreamsGroupSettings, StreamsProtocolConfig};
pub use subscription::{ClientIdentity, MetricsSubscription};
pub use throttle::*;
pub use topic::{CompactionRules, InternalTopicConfig, RetentionLimits, TopicConfig};
pub use transaction::TransactionConfig;
pub use values::ConfigValues;

/// An invalid configuration, described in one line that names the setting, its value and what is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);
