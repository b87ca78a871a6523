//! Tests that the cluster says what has happened, who did it, and who is using it.

mod clients;
mod events;
mod groups;
mod versions;

use serde_json::Value;

/// The values of a command's output that has one on each line.
fn json_lines(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
