//! Renders a record's bytes as text, as indented JSON, or as a hex dump.

use floodmark_wire::printable;
use serde::de::IgnoredAny;

use crate::query::Choice;

/// Without this limit, a few kilobytes of nested brackets would become megabytes of indentation.
const MAX_INDENT_DEPTH: usize = 12;
const HEX_LINE_BYTES: usize = 16;

/// How the record browser shows a record's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordFormat {
    Text,
    Json,
    Hex,
}

impl RecordFormat {
    pub const CHOICES: [Choice<Self>; 3] =
        [(Self::Text, "text", "Text"), (Self::Json, "json", "JSON"), (Self::Hex, "hex", "Hex")];

    /// Renders `bytes` in this format. If JSON is asked for and they are not valid JSON, they are shown as text.
    pub fn render(self, bytes: &[u8]) -> String {
        let text = String::from_utf8_lossy(bytes);
        match self {
            Self::Hex => hex_dump(bytes),
            Self::Json if serde_json::from_slice::<IgnoredAny>(bytes).is_ok() => printable_lines(&indent_json(&text)),
            Self::Json | Self::Text => printable_lines(&text),
        }
    }
}

/// Like [`printable`], but keeps line breaks and tabs.
fn printable_lines(text: &str) -> String {
    let escape_line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Vec::from_iter(text.split('\n').map(escape_line)).join("\n")
}

/// Indents valid JSON, changing only its white space. Parsing and printing it would reorder keys, drop repeated keys
/// and round long numbers.
fn indent_json(json: &str) -> String {
    let mut indented = String::new();
    let mut depth = 0usize;
    let mut is_quoted = false;
    let mut previous = ' ';
    for c in json.chars() {
        if !is_quoted {
            if c.is_ascii_whitespace() {
                continue;
            }
            let follows_opening = matches!(previous, '{' | '[');
            let closes = matches!(c, '}' | ']');
            depth = depth.saturating_sub(closes.into());
            // Break the line after an opening bracket and before a closing one, but keep `{}` and `[]` together.
            if follows_opening != closes || previous == ',' {
                indented.extend(["\n", &"  ".repeat(depth.min(MAX_INDENT_DEPTH))]);
            } else if previous == ':' {
                indented.push(' ');
            }
            depth += usize::from(matches!(c, '{' | '['));
        }
        indented.push(c);
        let is_escaped = is_quoted && previous == '\\';
        is_quoted ^= c == '"' && !is_escaped;
        // An escaped backslash must not escape the character after it.
        previous = if is_escaped { ' ' } else { c };
    }
    indented
}

fn hex_dump(bytes: &[u8]) -> String {
    let line = |(line_index, chunk): (usize, &[u8])| {
        let digits = String::from_iter(chunk.iter().map(|byte| format!("{byte:02x} ")));
        let letters =
            String::from_iter(chunk.iter().map(|&byte| if byte.is_ascii_graphic() { char::from(byte) } else { '·' }));
        format!("{:04x}  {digits:width$} {letters}", line_index * HEX_LINE_BYTES, width = 3 * HEX_LINE_BYTES)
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
    fn invisible_and_direction_changing_characters_are_escaped() {
        assert_eq!(RecordFormat::Text.render("é\0\u{202e}\u{1b}\t\n".as_bytes()), "é\\0\\u{202e}\\u{1b}\t\n");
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
