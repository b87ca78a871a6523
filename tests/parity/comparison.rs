//! Turns a response into JSON, masks the fields that differ from one cluster to the next, and compares Floodmark's
//! responses with Kafka's. Also reads and writes the recordings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use serde_json::{Map, Value, json};

/// Masked responses, each with its step label and version, in the order in which the requests were sent.
pub type RecordedResponses = Vec<((String, i16), Value)>;

/// The fields whose values differ from one cluster to the next. Their values are replaced by `*`, unless they are in
/// [`UNSET_VALUES`].
const MASKED_FIELDS: &str = "host port cluster_id topic_id member_id leader controller_id session_id producer_id
    log_append_time_ms finalized_features_epoch documentation replica_directory_id last_fetch_timestamp
    last_caught_up_timestamp batch_index_error_message transaction_start_time_ms last_timestamp log_dir total_bytes usable_bytes
    token_id hmac issue_timestamp issue_timestamp_ms expiry_timestamp expiry_timestamp_ms max_timestamp max_timestamp_ms
    subscription_id status_detail";
/// Values that mean "not set". They are never masked, so that a missing value still counts as a difference.
const UNSET_VALUES: [&str; 5] = ["", "null", "0", "-1", "00000000-0000-0000-0000-000000000000"];
/// The fields that can identify a struct within a list, in order of preference. See [`list_to_json`].
const LIST_KEY_FIELDS: [&str; 7] = ["name", "api_key", "group_id", "resource_name", "partition_index", "index", "key"];

/// One field in which Floodmark's response differs from Kafka's.
pub struct Difference {
    /// The scenario, the step, and the path to the field.
    pub location: String,
    pub version: i16,
    pub kafka: Value,
    pub ours: Value,
}

/// Converts a response to JSON by parsing its pretty `Debug` output, which works alike for every API.
pub fn to_masked_json(response: &impl Debug) -> Value {
    let text = format!("{response:#?}");
    let mut lines = text.lines().map(|line| line.trim().trim_end_matches(','));
    parse_debug_value(lines.next().unwrap(), &mut lines)
}

/// Parses one value of pretty `Debug` output. `head` is the value's first line, and any further lines are taken from
/// `lines`.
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
    // Floodmark words its error messages differently from Kafka, so only the error codes are compared.
    for (code, message) in [("error_code", "error_message"), ("acknowledge_error_code", "acknowledge_error_message")] {
        if fields.get(code).is_some_and(|code| code != 0) {
            fields.remove(message);
        }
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

/// Makes a list of structs independent of its order. The list becomes an object keyed by the first of
/// [`LIST_KEY_FIELDS`] that the structs have, if that field is unique among them, and is sorted otherwise. A list of
/// plain values keeps its order.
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

/// Renders a recording as JSON lines of `[step, versions, response]`. The versions that gave the same response to a
/// step share a line.
pub fn render_recording(responses: &RecordedResponses) -> String {
    let mut steps = Vec::<(&String, Vec<i16>, &Value)>::new();
    for ((step, version), response) in responses {
        match steps
            .iter_mut()
            .find(|(known_step, _, known_response)| *known_step == step && *known_response == response)
        {
            Some((_, versions, _)) => versions.push(*version),
            None => steps.push((step, vec![*version], response)),
        }
    }
    steps.into_iter().map(|line| format!("{}\n", json!(line))).collect()
}

/// Parses what [`render_recording`] wrote.
pub fn parse_recording(text: &str) -> RecordedResponses {
    let lines = text.lines().map(|line| serde_json::from_str::<(String, Vec<i16>, Value)>(line).unwrap());
    lines
        .flat_map(|(step, versions, response)| {
            versions.into_iter().map(move |version| ((step.clone(), version), response.clone()))
        })
        .collect()
}

/// Returns every differing field. Panics if the two sides do not have the same steps and versions.
pub fn compare(scenario: &str, kafka: &RecordedResponses, ours: &RecordedResponses) -> Vec<Difference> {
    let [kafka, ours] = [kafka, ours].map(|responses| BTreeMap::from_iter(responses.iter().cloned()));
    assert!(kafka.keys().eq(ours.keys()), "the scenario {scenario} has changed, and must be recorded again");
    let mut differences = Vec::new();
    for (((step, version), kafka), ours) in kafka.iter().zip(ours.values()) {
        collect_differences(format!("{scenario}: {step}: "), *version, kafka, ours, &mut differences);
    }
    differences
}

fn collect_differences(location: String, version: i16, kafka: &Value, ours: &Value, differences: &mut Vec<Difference>) {
    match (kafka, ours) {
        (Value::Object(one), Value::Object(other)) => {
            for name in BTreeSet::from_iter(one.keys().chain(other.keys())) {
                let [kafka, ours] = [one, other].map(|fields| fields.get(name).cloned().unwrap_or("absent".into()));
                collect_differences(format!("{location}/{name}"), version, &kafka, &ours, differences);
            }
        }
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => {
            for (kafka, ours) in one.iter().zip(other) {
                collect_differences(location.clone(), version, kafka, ours, differences);
            }
        }
        _ if kafka == ours => {}
        _ => differences.push(Difference { location, version, kafka: kafka.clone(), ours: ours.clone() }),
    }
}
