//! Where Floodmark's replies differ from Kafka's on purpose.

use std::collections::BTreeMap;

use regex_lite::Regex;

use crate::comparison::Difference;

/// A pattern for `scenario: step: /path Kafka's -> ours`, and words of its row in `docs/compatibility.md`.
const DELIBERATE_DIFFERENCES: &[(&str, &str)] = &[
    (r#"^discovery: versions: /api_keys/\d+ .* -> "absent"$"#, "advertises no others"),
    (r"^discovery: versions: /api_keys/(2|8|9|18|27|28|35|42|80)/max_version", "at the versions of Kafka 4.1"),
    (r"^discovery: versions: /(supported|finalized)_features/", "each at one level"),
    (r"^discovery: quorum: .*/replica_directory_id", "DescribeQuorum gives each voter's directory id"),
    (r"^migration: classic join with another type: /member_id", "repeats the member id"),
    (r"^operations: (a voter again|an unknown voter): /error_code 35", "cannot change. | It can."),
    (r"^operations: (the same level|unregister): .*error_message .* -> null", "Error messages are our own"),
    (r"^(settings|topics|acls): .*/max.decompressed.message.bytes/value", "To 128 MiB"),
    (r#"^(settings|topics|acls): .*/write.caching "absent" -> "#, "`write.caching=true`"),
    (r"^settings: broker: .*/default.replication.factor/synonyms/value", "Defaults to one replica"),
    (r"^(settings|topics|acls): .*/min.insync.replicas/(config_source|synonyms)", "Copies `min.insync.replicas`"),
];

pub fn assert_all_deliberate(found: &[Difference]) {
    let mut left = BTreeMap::<String, Vec<i16>>::new();
    for Difference { location: place, version, kafka, ours } in found {
        left.entry(format!("{place} {kafka} -> {ours}")).or_default().push(*version);
    }
    let mut stale = Vec::<&&str>::new();
    for (pattern, words) in DELIBERATE_DIFFERENCES {
        assert!(include_str!("../../docs/compatibility.md").contains(words), "the manual does not say {words:?}");
        let regex = Regex::new(pattern).unwrap();
        stale.extend((left.extract_if(.., |difference, _| regex.is_match(difference)).count() == 0).then_some(pattern));
    }
    left.iter().for_each(|(difference, versions)| println!("{difference:.300} at {versions:?}"));
    assert!(left.is_empty(), "{} fields differ from Kafka's", left.len());
    assert!(stale.is_empty(), "nothing differs any more at {stale:?}");
}
