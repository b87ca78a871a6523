//! Tests of the checks of the `compaction` workload.

use serde_json::json;

use crate::script::{Script, script_with};

impl Script {
    fn update(self, number: u64, is_tombstone: bool) -> Self {
        self.add("update", json!({"key": 7, "number": number, "is_tombstone": is_tombstone, "offset": number}))
    }

    fn table(self, end: i64, values: &[(u32, u64)]) -> Self {
        self.add("table", json!({"via": 1, "end": end, "records": values.len(), "values": values}))
    }
}

/// A history in which key 7 has been set by update 1.
fn set() -> Script {
    script_with(json!({"workloads": ["compaction"]})).update(1, false)
}

#[test]
fn lost_key() {
    set().table(9, &[]).assert_anomalies("lost-key");
    set().table(9, &[(7, 1)]).assert_legal();
    set().table(1, &[]).assert_legal();
    set().update(2, true).with(json!({"offset": null})).table(9, &[]).assert_legal();
}

#[test]
fn stale_key() {
    set().update(2, false).table(9, &[(7, 1)]).assert_anomalies("stale-key");
    set().update(2, true).table(9, &[(7, 1)]).assert_anomalies("stale-key");
    set().update(2, true).table(9, &[]).assert_legal();
    set().update(2, false).with(json!({"offset": -1001})).table(2, &[(7, 1)]).assert_legal();
    set().update(2, true).table(2, &[(7, 1)]).assert_legal();
    set().update(2, true).after_seconds(3).table(9, &[(7, 1)]).with(json!({"began_us": 0})).assert_legal();
}
