//! A record as one line of JSON. A key, a value or a part of a header is a string if it is UTF-8, `null` if it is null,
//! and otherwise `{"base64": …}`.

use anyhow::{Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use floodmark_client::ConsumerRecord;
use floodmark_wire::printable;
use serde::Deserialize;
use serde_json::{Value, json};

/// A record that has been read from a line.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ParsedRecord {
    pub partition: Option<i32>,
    /// Where the record was. A topic gives each record that it takes the next offset.
    #[serde(rename = "offset")]
    _offset: Option<i64>,
    pub timestamp: Option<i64>,
    pub key: Option<Field>,
    /// Only a line that says `null` makes a tombstone. One without a value is refused.
    #[serde(deserialize_with = "Option::deserialize")]
    pub value: Option<Field>,
    pub headers: Option<Vec<ParsedHeader>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ParsedHeader {
    pub name: Field,
    pub value: Option<Field>,
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Field(pub Vec<u8>);

pub fn record_to_json(record: &ConsumerRecord) -> Value {
    let field = |bytes: Option<&Bytes>| {
        bytes.map(|bytes| {
            str::from_utf8(bytes).map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Value::from)
        })
    };
    let headers =
        record.headers.iter().map(|(name, value)| json!({ "name": field(Some(name)), "value": field(value.as_ref()) }));
    json!({
        "partition": record.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "key": field(record.key.as_ref()),
        "value": field(record.value.as_ref()),
        "headers": headers.collect::<Vec<_>>(),
    })
}

impl ParsedRecord {
    pub fn from_line(line: &[u8]) -> Result<Self> {
        // Without this check, serde would take an array's items for the fields.
        ensure!(
            line.trim_ascii_start().starts_with(b"{"),
            "it is not a JSON object; each line must be one whole record"
        );
        serde_json::from_slice(line).map_err(|error| {
            let message = printable(&error.to_string());
            let position = format!(" at line {} column {}", error.line(), error.column());
            anyhow!("{}, at column {}", message.trim_end_matches(&position), error.column())
        })
    }
}

impl TryFrom<Value> for Field {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if let Value::String(text) = value {
            return Ok(Self(text.into_bytes()));
        }
        let encoded =
            value.as_object().filter(|object| object.len() == 1).and_then(|object| object.get("base64")?.as_str());
        let encoded = encoded.ok_or(r#"a key, a value or a header must be a string, null or {"base64": "…"}"#)?;
        BASE64_STANDARD.decode(encoded).map(Self).map_err(|error| format!("bad base64 ({error})"))
    }
}
