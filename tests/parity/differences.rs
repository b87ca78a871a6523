//! The list of deliberate differences between Floodmark's responses and Kafka's.

use std::collections::BTreeMap;

use regex_lite::Regex;

use crate::comparison::Difference;

/// Each entry is a regular expression and a quotation. The expression is matched against a difference in the form
/// `scenario: step: /path <Kafka's value> -> <our value>`. The quotation must appear in `docs/compatibility.md`, which
/// keeps every difference documented.
const DELIBERATE_DIFFERENCES: &[(&str, &str)] = &[
    (r#"^discovery: versions: /api_keys/(7[6-9]|8[3-7]|9[0-2]) .* -> "absent"$"#, "Share groups"),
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
