//! The list of deliberate differences between Floodmark's responses and Kafka's.

use std::collections::BTreeMap;

use regex_lite::Regex;

use crate::comparison::Difference;

/// Each entry is a regular expression and a quotation. The expression is matched against a difference in the form
/// `scenario: step: /path <Kafka's value> -> <our value>`. The quotation must appear in `docs/compatibility.md`, which
/// keeps every difference documented.
const DELIBERATE_DIFFERENCES: &[(&str, &str)] = &[
    (r#"^discovery: versions: /api_keys/8[3-7] .* -> "absent"$"#, "Stores the state in `__consumer_offsets`"),
    (r"^controllers: another voter: /error_", "Refuses UnregisterController for a voter"),
    (r"^discovery: versions: /(supported|finalized)_features/", "each at one level"),
    (r"^discovery: quorum: .*/replica_directory_id", "DescribeQuorum gives each voter's directory id"),
    (r"^migration: classic join with another type: /member_id", "repeats the member id"),
    (r"^operations: (a voter again|an unknown voter): /error_code 35", "Can add and remove voters"),
    (r"^operations: (the same level|unregister): .*error_message .* -> null", "has its own error messages"),
    (r"^(settings|topics|acls): .*/max.decompressed.message.bytes/value", "to 128 MiB each"),
    (r#"^(settings|topics|acls): .*/write.caching "absent" -> "#, "`write.caching=true`"),
    (r#"^run_time_settings: every key: [^ ]* "absent" -> "#, "Also lists its own settings"),
    (r"^run_time_settings: every key: .*/log.retention.check.interval.ms/read_only", "Lets you change it at run time"),
    (r"^settings: broker: .*/default.replication.factor/synonyms/value", "Defaults to one replica"),
    (r"^(settings|topics|acls): .*/min.insync.replicas/(config_source|synonyms)", "Copies `min.insync.replicas`"),
    (r"^share_acknowledge: sharing an offset.* 121 -> 42$", "Refuses each with `INVALID_REQUEST`"),
    (
        r"^share_dead_letters: copies: the \w+ record: .*/records .* -> .*time, trace=7, __dlq",
        "Also copies its headers",
    ),
    (r"^share_fetch: after the log's start has moved: .*/first_offset 6 -> 7$", "Never acquires a deleted record"),
    (r"^share_fetch: batches of 0: .*/acquired_records", "Returns no empty range"),
    (r"^share_fetch: odd mode: /error_code -1 -> 42$", "Refuses each with `INVALID_REQUEST`"),
    (r"^share_groups: a missed the reply: /assignment null", "Also sends it to a member that has missed a response"),
    (r"^share_groups: state coordinator: ", "Stores the state in `__consumer_offsets`"),
    (r"^share_groups: the first join: /assignment/", "Assigns partitions in the first heartbeat"),
    (r"^share_offsets: (.*after a fetch|lag after .*): .*/start_offset", "Describes the current start offset"),
    (r"^share_offsets: .*after a fetch: .*/lag -1 -> ", "Describes the current start offset"),
    (r"^share_offsets: describe elsewhere: ", "Answers only at the group's coordinator"),
    (r"^share_offsets: describe no (id|partition): ", "Describes them as having no offsets"),
    (r#"^share_offsets: described at .*/partitions/1 "absent""#, "Lists every partition of the group's topics"),
    (r"^share_offsets: described at (100|-5): .*/partitions/0/(lag|start_offset)", "Never reports a negative lag"),
    (r"^share_sessions: \w+: empty group id: ", "Refuses each with `INVALID_REQUEST`"),
    (r"^share_sessions: deleted topic: fetch: .* 3 -> 100$", "Returns `UNKNOWN_TOPIC_ID` for it"),
    (r"^share_sessions: follower: acknowledge: /(node_endpoints|.*/current_leader)", "Returns the cause"),
    (r"^share_sessions: (follower|\w+ group|topic without .*): acknowledge.*error_code 3 -> ", "Returns the cause"),
    (
        r"^share_settings: errors.deadletterqueue.topic.name=(dlq.a b|unprefixed): ",
        "Refuses such a name when it is set",
    ),
    (r"^share_settings: share.assignment.interval.ms=15001: ", "`share.assignment.interval.ms` has no effect"),
    (r"^share_topics: alice: alter offsets: /responses/topic_id", "Returns no id for such a topic"),
    (r"^share_transactions: [^/]*/responses/partitions/0/(acquired_)?records", "Never acquires a transaction marker"),
];

/// Requires every difference to match an entry of [`DELIBERATE_DIFFERENCES`], and every entry to match some difference.
pub fn assert_all_deliberate(differences: &[Difference]) {
    let mut unexplained = BTreeMap::<String, Vec<i16>>::new();
    for Difference { location: place, version, kafka, ours } in differences {
        unexplained.entry(format!("{place} {kafka} -> {ours}")).or_default().push(*version);
    }
    let mut unused_patterns = Vec::<&&str>::new();
    for (pattern, quotation) in DELIBERATE_DIFFERENCES {
        assert!(
            include_str!("../../docs/compatibility.md").contains(quotation),
            "docs/compatibility.md does not contain {quotation:?}"
        );
        let regex = Regex::new(pattern).unwrap();
        let matches = unexplained.extract_if(.., |difference, _| regex.is_match(difference)).count();
        if matches == 0 {
            unused_patterns.push(pattern);
        }
    }
    for (difference, versions) in &unexplained {
        println!("{difference:.300} at {versions:?}");
    }
    assert!(unexplained.is_empty(), "{} fields differ from Kafka's", unexplained.len());
    assert!(
        unused_patterns.is_empty(),
        "these patterns match no difference, and should be removed: {unused_patterns:?}"
    );
}
