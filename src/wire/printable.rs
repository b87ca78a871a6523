//! Making a client's text safe to show.

/// Escapes the characters that would break a line, control a terminal, be invisible, or reorder the text around them.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let is_invisible = matches!(character, '\u{200b}' | '\u{feff}' | '\u{2028}' | '\u{2029}');
        let sets_direction = matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        );
        if character.is_control() || is_invisible || sets_direction {
            escaped.extend(character.escape_debug());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
