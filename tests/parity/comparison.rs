//! A reply as a tree of fields, without what differs from one cluster to the next, and how two of them differ.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use serde_json::{Map, Value, json};

/// By step and version, in the order in which they were asked.
pub type RecordedResponses = Vec<((String, i16), Value)>;

/// Any value of these is as good as another, unless it is one that stands for none.
const MASKED_FIELDS: &str = "host port cluster_id topic_id member_id leader controller_id session_id producer_id
    log_append_time_ms finalized_features_epoch documentation replica_directory_id last_fetch_timestamp
    last_caught_up_timestamp batch_index_error_message transaction_start_time_ms last_timestamp log_dir total_bytes usable_bytes";
const UNSET_VALUES: [&str; 5] = ["", "null", "0", "-1", "00000000-0000-0000-0000-000000000000"];
/// A list of structs is in no order, and is shown by the first of these that its items have, if that tells them apart.
const LIST_KEY_FIELDS: [&str; 7] = ["name", "api_key", "group_id", "resource_name", "partition_index", "index", "key"];

pub struct Difference {
    /// The scenario, the step, and the path to the field.
    pub location: String,
    pub version: i16,
    pub kafka: Value,
    pub ours: Value,
}

pub fn to_masked_json(response: &impl Debug) -> Value {
    let text = format!("{response:#?}");
    let mut lines = text.lines().map(|line| line.trim().trim_end_matches(','));
    parse_debug_value(lines.next().unwrap(), &mut lines)
}

/// Reads one value of pretty `Debug` output, which begins with `head`.
fn parse_debug_value<'a>(head: &'a str, lines: &mut dyn Iterator<Item = &'a str>) -> Value {
    let mut items = Vec::new();
    while head.ends_with(['{', '[', '('])
        && let Some(line) = lines.next().filter(|line| !["}", "]", ")"].contains(line))
    {
        let (name, rest) = line.split_once(": ").filter(|_| head.ends_with('{')).unwrap_or(("", line));
        items.push((name, parse_debug_value(rest, lines)));
    }
    match head.chars().last() {
        Some('{') => struct_to_json(items),
        Some('[') => list_to_json(items.into_iter().map(|(_, item)| item).collect()),
        Some('(') => items.remove(0).1,
        _ if head == "None" => Value::Null,
        _ => serde_json::from_str(head).unwrap_or_else(|_| head.into()),
    }
}

fn struct_to_json(fields: Vec<(&str, Value)>) -> Value {
    let mut fields = Map::from_iter(fields.into_iter().map(|(name, value)| (name.to_owned(), value)));
    // An error's words are each broker's own.
    if fields.get("error_code").is_some_and(|code| code != 0) {
        fields.remove("error_message");
    }
    fields.retain(|name, value| !(name == "unknown_tagged_fields" || name == "throttle_time_ms" && value == 0));
    for (name, value) in &mut fields {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if MASKED_FIELDS.split_whitespace().any(|masked| masked == name) && !UNSET_VALUES.contains(&&*text) {
            *value = "*".into();
        }
    }
    fields.into()
}

fn list_to_json(mut items: Vec<Value>) -> Value {
    let Some(first) = items.first().and_then(Value::as_object) else { return items.into() };
    let key = LIST_KEY_FIELDS.into_iter().find(|key| first.contains_key(*key)).unwrap_or_default();
    let keyed = Map::from_iter(items.iter().map(|item| (item[key].to_string().replace('"', ""), item.clone())));
    if !key.is_empty() && keyed.len() == items.len() {
        return keyed.into();
    }
    items.sort_by_key(Value::to_string);
    items.into()
}

/// A line for each run of versions that gave the same reply to a step.
pub fn render_recording(replies: &RecordedResponses) -> String {
    let mut steps = Vec::<(&String, Vec<i16>, &Value)>::new();
    for ((step, version), reply) in replies {
        match steps.iter_mut().find(|(known, _, same)| *known == step && *same == reply) {
            Some((_, versions, _)) => versions.push(*version),
            None => steps.push((step, vec![*version], reply)),
        }
    }
    steps.into_iter().map(|line| format!("{}\n", json!(line))).collect()
}

pub fn parse_recording(text: &str) -> RecordedResponses {
    let lines = text.lines().map(|line| serde_json::from_str::<(String, Vec<i16>, Value)>(line).unwrap());
    lines
        .flat_map(|(step, versions, reply)| {
            versions.into_iter().map(move |version| ((step.clone(), version), reply.clone()))
        })
        .collect()
}

pub fn compare(scenario: &str, kafka: &RecordedResponses, ours: &RecordedResponses) -> Vec<Difference> {
    let [kafka, ours] = [kafka, ours].map(|replies| BTreeMap::from_iter(replies.iter().cloned()));
    assert!(kafka.keys().eq(ours.keys()), "the scenario {scenario} has changed, and must be recorded again");
    let mut found = Vec::new();
    for (((step, version), kafka), ours) in kafka.iter().zip(ours.values()) {
        collect_differences(format!("{scenario}: {step}: "), *version, kafka, ours, &mut found);
    }
    found
}

fn collect_differences(place: String, version: i16, kafka: &Value, ours: &Value, found: &mut Vec<Difference>) {
    match (kafka, ours) {
        (Value::Object(one), Value::Object(other)) => {
            for name in BTreeSet::from_iter(one.keys().chain(other.keys())) {
                let [kafka, ours] = [one, other].map(|fields| fields.get(name).cloned().unwrap_or("absent".into()));
                collect_differences(format!("{place}/{name}"), version, &kafka, &ours, found);
            }
        }
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => {
            one.iter()
                .zip(other)
                .for_each(|(kafka, ours)| collect_differences(place.clone(), version, kafka, ours, found));
        }
        _ if kafka == ours => {}
        _ => found.push(Difference { location: place, version, kafka: kafka.clone(), ours: ours.clone() }),
    }
}
