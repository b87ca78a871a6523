//! Tests of the evidence in reports, and of the errors for a malformed history.

use jepsen::checker::{ParsedHistory, check_history};
use jepsen::history::History;
use jepsen::report::{page, summary};
use serde_json::json;

use crate::script::script;

#[test]
fn the_evidence_is_the_lines_that_conflict_and_no_others() {
    let (parsed, result) = script().written(20).poll(&[(7, 9)]).check();
    let found = result.anomalies.iter().find(|found| found.anomaly.name == "inconsistent-offsets").unwrap();
    let evidence = Vec::from_iter(found.examples[0].lines.iter().map(|line| parsed.history.text(*line)));
    assert!(
        evidence.len() == 2 && evidence[0].contains(r#""value":8"#) && evidence[1].contains("[[7,9]]"),
        "{evidence:?}"
    );
    assert!(page(&parsed, &result).contains("offset 7 of queue-0 holds both 8 and 9"));
}

#[test]
fn a_long_line_of_evidence_is_abridged_to_the_records_in_question() {
    let mut records = Vec::from_iter((100..130).zip(1..));
    records.swap(14, 15);
    let (parsed, result) = (1..=30).fold(script(), |script, value| script.unknown(value)).poll(&records).check();
    assert!(page(&parsed, &result).contains(":[…,[115,16],[114,15],…]"));
}

#[test]
fn text_from_a_history_stays_text() {
    let hostile = "<script>alert(1)</script>\u{1b}[2J";
    let fatal = script().add("fatal", json!({"client": hostile, "error": hostile}));
    let (parsed, result) = fatal.add("leader", json!({"of": hostile, "epoch": 1, "leader": 1})).check();
    let page = page(&parsed, &result);
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script"));
    assert!(!summary(&parsed, &result).contains('\u{1b}'));
}

#[test]
fn a_damaged_history_is_refused_with_its_line() {
    let text = script().written(2).text();
    let refusal = |text: &str| {
        let judged = History::parse(text).and_then(ParsedHistory::new).and_then(|parsed| check_history(&parsed));
        format!("{:#}", judged.err().unwrap())
    };
    assert!(refusal(&text[..text.len() - 5]).starts_with("line 4 is unreadable"));
    assert!(refusal(&text.replace(r#""value":2"#, r#""value":"2""#)).starts_with("line 4 is not a valid send"));
    assert!(refusal(&text.replace(r#""value":2"#, r#""value":1"#)).starts_with("line 4 sends 1 again"));
    assert!(refusal(&text.replace(r#""at_us":4000"#, r#""at_us":1"#)).starts_with("line 4 is at 1 us"));
    assert!(refusal("").contains("no setup line"));
}
