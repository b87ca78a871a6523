//! A record's bytes as text, as JSON or in hex.

use floodmark_wire::ApiError;
use serde::de::IgnoredAny;

use super::formatting::escape_invisible;
use crate::query::invalid_request;

/// Or a few kilobytes of brackets would become megabytes of spaces.
const MAX_INDENT_DEPTH: usize = 12;
const HEX_LINE_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordFormat {
    Text,
    Json,
    Hex,
}

impl RecordFormat {
    pub const ALL: [(Self, &str, &str); 3] =
        [(Self::Text, "text", "Text"), (Self::Json, "json", "JSON"), (Self::Hex, "hex", "Hex")];

    pub fn from_name(name: &str) -> Result<Self, ApiError> {
        let found = Self::ALL.into_iter().find(|(_, known, _)| name.is_empty() || *known == name);
        found
            .map(|(form, ..)| form)
            .ok_or_else(|| invalid_request(format!("Records are shown as text, json or hex, and not as {name:?}.")))
    }

    /// What is not JSON stays text.
    pub fn render(self, bytes: &[u8]) -> String {
        let text = String::from_utf8_lossy(bytes);
        match self {
            Self::Hex => hex_dump(bytes),
            Self::Json if serde_json::from_slice::<IgnoredAny>(bytes).is_ok() => escape_invisible(&indent_json(&text)),
            Self::Json | Self::Text => escape_invisible(&text),
        }
    }
}

/// Changes only white space. Parsing would reorder keys, drop repeated ones and round long numbers.
fn indent_json(json: &str) -> String {
    let (mut shown, mut depth, mut is_quoted, mut previous) = (String::new(), 0usize, false, ' ');
    for c in json.chars() {
        if !is_quoted {
            if c.is_ascii_whitespace() {
                continue;
            }
            let (follows_opening, closes) = (matches!(previous, '{' | '['), matches!(c, '}' | ']'));
            depth = depth.saturating_sub(closes.into());
            if follows_opening != closes || previous == ',' {
                shown.extend(["\n", &"  ".repeat(depth.min(MAX_INDENT_DEPTH))]);
            } else if previous == ':' {
                shown.push(' ');
            }
            depth += usize::from(matches!(c, '{' | '['));
        }
        shown.push(c);
        let is_escaped = is_quoted && previous == '\\';
        is_quoted ^= c == '"' && !is_escaped;
        previous = if is_escaped { ' ' } else { c };
    }
    shown
}

fn hex_dump(bytes: &[u8]) -> String {
    let line = |(number, some): (usize, &[u8])| {
        let digits = String::from_iter(some.iter().map(|byte| format!("{byte:02x} ")));
        let letters =
            String::from_iter(some.iter().map(|&byte| if byte.is_ascii_graphic() { char::from(byte) } else { '·' }));
        format!("{:04x}  {digits:width$} {letters}", number * HEX_LINE_BYTES, width = 3 * HEX_LINE_BYTES)
    };
    Vec::from_iter(bytes.chunks(HEX_LINE_BYTES).enumerate().map(line)).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_indented_and_otherwise_left_as_it_was_written() {
        let json = br#"{"z": 12345678901234567890123, "a\\":["x\", {",{}] ,"z":[]}"#;
        let expected =
            "{\n  \"z\": 12345678901234567890123,\n  \"a\\\\\": [\n    \"x\\\", {\",\n    {}\n  ],\n  \"z\": []\n}";
        assert_eq!(RecordFormat::Json.render(json), expected);
        assert_eq!(RecordFormat::Json.render(b"{ not json"), "{ not json");
        let deep = ["[".repeat(8000), "]".repeat(8000)].concat();
        assert!(RecordFormat::Json.render(deep.as_bytes()).len() < 30 * deep.len());
    }

    #[test]
    fn hex_has_offsets_and_letters() {
        assert!(
            RecordFormat::Hex
                .render(b"0123456789abcdef\xffA")
                .ends_with(&format!("cdef\n0010  ff 41{}·A", " ".repeat(44)))
        );
    }
}
