//! Generates a node's properties file. Floodmark and Kafka get the same settings, except for write caching.

use std::path::Path;

use anyhow::{Result, ensure};

use super::network::Listeners;
use crate::Node;
use crate::setup::Setup;

const PER_NODE_KEYS: [&str; 4] = ["node.id", "listeners", "controller.quorum.voters", "log.dirs"];
const WRITE_CACHING: &str = "log.write.caching";
/// Settings that make segments small, groups quick to form, and short record locks possible. `--set` may override them.
const TUNING: &str = "log.roll.ms=5000
log.index.size.max.bytes=65536
log.segment.delete.delay.ms=1000
log.cleaner.backoff.ms=1000
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
group.share.min.record.lock.duration.ms=1000
";

/// The settings that the harness or the checker relies on, which `--set` may not override.
fn fixed_settings(setup: &Setup) -> Vec<(&'static str, String)> {
    let mut settings = vec![
        ("process.roles", "broker,controller".to_owned()),
        ("controller.listener.names", "CONTROLLER".to_owned()),
        ("auto.create.topics.enable", false.to_string()),
        ("default.replication.factor", setup.replicas.to_string()),
        ("offsets.topic.replication.factor", setup.replicas.to_string()),
        ("offsets.topic.num.partitions", 1.to_string()),
        ("transaction.state.log.replication.factor", setup.replicas.to_string()),
        ("transaction.state.log.min.isr", setup.min_isr().to_string()),
        ("transaction.state.log.num.partitions", 2.to_string()),
        ("min.insync.replicas", setup.min_isr().to_string()),
        ("unclean.leader.election.enable", setup.unclean.to_string()),
        ("log.flush.interval.messages", if setup.durable { 1 } else { i64::MAX }.to_string()),
    ];
    // Without the flag the setting is left out, so that the run tests the default.
    if setup.write_caching {
        settings.push((WRITE_CACHING, true.to_string()));
    }
    settings
}

/// Refuses a `--set` that is malformed, or that would break an assumption of the harness.
pub fn check_user_settings(setup: &Setup) -> Result<()> {
    for setting in &setup.settings {
        ensure!(
            setting.contains('=') && !setting.contains(['\n', '\r']),
            "--set {setting:?} is not one line of the form KEY=VALUE"
        );
        let key = key_of(setting);
        let is_reserved = PER_NODE_KEYS.contains(&key)
            || key == WRITE_CACHING
            || fixed_settings(setup).iter().any(|(fixed_key, _)| *fixed_key == key);
        ensure!(!is_reserved, "--set cannot change {key}: the harness sets it from its other flags");
        let deletes_records = ["log.retention.", "log.cleanup."].iter().any(|prefix| key.starts_with(prefix));
        ensure!(!deletes_records, "--set cannot change {key}: the checker expects every record to stay");
    }
    Ok(())
}

pub(super) fn properties_file(setup: &Setup, node: Node, all_listeners: &[Listeners], data_dir: &Path) -> String {
    let Listeners { broker, controller } = all_listeners[node as usize - 1];
    let voters: Vec<_> =
        setup.node_ids().zip(all_listeners).map(|(id, listeners)| format!("{id}@{}", listeners.controller)).collect();
    // These are in the order of `PER_NODE_KEYS`.
    let per_node_values = [
        node.to_string(),
        format!("PLAINTEXT://{broker},CONTROLLER://{controller}"),
        voters.join(","),
        data_dir.display().to_string(),
    ];
    let is_replaced = |line: &&str| setup.settings.iter().any(|added| key_of(added) == key_of(line));
    let lines = PER_NODE_KEYS
        .into_iter()
        .zip(per_node_values)
        .chain(fixed_settings(setup))
        .map(|(key, value)| format!("{key}={value}"));
    let tuning = TUNING.lines().filter(|line| !is_replaced(line)).map(str::to_owned);
    lines.chain(tuning).chain(setup.settings.clone()).map(|line| line + "\n").collect()
}

fn key_of(line: &str) -> &str {
    line.split_once('=').map_or(line, |(key, _)| key).trim()
}
