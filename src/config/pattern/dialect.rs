//! Rewrites a pattern from the syntax of Java or RE2/J into that of Rust's libraries.
//!
//! Groups, alternatives and repetitions are the same in all three. What differs is literal text between `\Q` and `\E`,
//! the shorthand classes, which are ASCII in Java and RE2/J, and which characters are special inside brackets.

use std::fmt::{Display, Write};

use super::flags::JavaFlags;

/// How deeply Java's bracketed classes may be nested.
const MAX_CLASS_DEPTH: usize = 32;
/// The most that RE2/J repeats anything.
const MAX_RE2_REPETITIONS: u32 = 1000;
/// The names that Java's `\p{…}` gives to POSIX's classes.
const POSIX_CLASSES: [&str; 13] = [
    "Lower", "Upper", "ASCII", "Alpha", "Digit", "Alnum", "Punct", "Graph", "Print", "Blank", "Cntrl", "XDigit",
    "Space",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Java,
    Re2,
}

/// What a backslash and the characters after it stand for.
enum Escape {
    Literal(char),
    /// A set of characters, in the libraries' syntax. It is valid inside brackets too.
    Class(String),
    /// An assertion or a back reference, in the libraries' syntax.
    Other(String),
}

struct Translator<'a> {
    rest: &'a str,
    dialect: Dialect,
    flags: JavaFlags,
    output: String,
}

pub fn translate(source: &str, dialect: Dialect) -> Result<String, String> {
    let unquoted = escape_quoted_text(source);
    let mut translator = Translator { rest: &unquoted, dialect, flags: JavaFlags::default(), output: String::new() };
    translator.translate_all()?;
    Ok(translator.output)
}

/// Replaces the text between each `\Q` and `\E` with an escape for each of its characters.
fn escape_quoted_text(source: &str) -> String {
    let mut output = String::new();
    let mut rest = source;
    while let Some((plain, escaped)) = rest.split_once('\\') {
        output.push_str(plain);
        if let Some(quoted) = escaped.strip_prefix('Q') {
            let (literal, after) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            literal.chars().for_each(|character| push_literal(&mut output, character));
            rest = after;
        } else {
            let length = escaped.chars().next().map_or(0, char::len_utf8);
            output.push('\\');
            output.push_str(&escaped[..length]);
            rest = &escaped[length..];
        }
    }
    output + rest
}

/// Writes a character by its code, which is special in no syntax and in no position.
fn push_literal(output: &mut String, character: char) {
    // Writing to a string cannot fail.
    let _ = write!(output, r"\x{{{:x}}}", u32::from(character));
}

impl Translator<'_> {
    fn translate_all(&mut self) -> Result<(), String> {
        // The flags around each open group. The caller wraps the result in a group, which a stray ) must not close.
        let mut open_groups = Vec::new();
        while let Some(character) = self.next() {
            match character {
                '#' if self.flags.has_comments => self.rest = self.rest.split_once('\n').unwrap_or_default().1,
                _ if self.flags.has_comments && character.is_ascii_whitespace() => {}
                '\\' => match self.escape()? {
                    Escape::Literal(literal) => self.literal(literal),
                    Escape::Class(text) | Escape::Other(text) => self.output.push_str(&text),
                },
                '[' => self.class(0)?,
                '{' => self.repetition()?,
                '(' => open_groups.extend(self.group()?),
                ')' => {
                    self.flags = open_groups.pop().ok_or("a ) closes no group")?;
                    self.output.push(')');
                }
                ']' | '}' | 'A'..='Z' | 'a'..='z' => self.literal(character),
                other => self.output.push(other),
            }
        }
        if open_groups.is_empty() { Ok(()) } else { Err("a ( is not closed".to_owned()) }
    }

    fn literal(&mut self, character: char) {
        match String::from_iter(self.flags.other_cases(character, character)) {
            both_cases if both_cases.is_empty() => push_literal(&mut self.output, character),
            both_cases => self.output.push_str(&format!("[{both_cases}]")),
        }
    }

    /// Translates what follows a `(`, up to the group's content. Returns the flags to go back to at the group's end, or
    /// `None` if it has only set flags.
    fn group(&mut self) -> Result<Option<JavaFlags>, String> {
        let outer_flags = self.flags;
        self.output.push('(');
        if !self.skip("?") {
            return Ok(Some(outer_flags));
        }
        self.output.push('?');
        let is_look_behind = self.rest.starts_with("<=") || self.rest.starts_with("<!");
        if !is_look_behind && (self.skip("<") || self.skip("P<")) {
            let name = self.group_name()?;
            self.output.push_str(&name);
            return Ok(Some(outer_flags));
        }
        let length = self.rest.bytes().take_while(|byte| byte.is_ascii_alphabetic() || *byte == b'-').count();
        let (letters, rest) = self.rest.split_at(length);
        self.rest = rest;
        let is_java = self.dialect == Dialect::Java;
        let passed_on = if is_java && length > 0 { self.flags.apply(letters)? } else { letters.to_owned() };
        self.output.push_str(&passed_on);
        if self.skip(")") {
            self.output.push(')');
            return Ok(None);
        }
        Ok(Some(outer_flags))
    }

    /// Takes a group's name and its `>`, and returns the name in angle brackets.
    fn group_name(&mut self) -> Result<String, String> {
        let name = self.take_until(">")?;
        let is_valid = name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
        if is_valid { Ok(format!("<{name}>")) } else { Err(format!("{name:?} cannot be a group's name")) }
    }

    fn next(&mut self) -> Option<char> {
        let first = self.rest.chars().next()?;
        self.rest = &self.rest[first.len_utf8()..];
        Some(first)
    }

    /// Skips `prefix` if it comes next, and returns whether it did.
    fn skip(&mut self, prefix: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(prefix) else { return false };
        self.rest = rest;
        true
    }

    /// Returns the text before the next `end`, and skips both.
    fn take_until(&mut self, end: &str) -> Result<String, String> {
        let (taken, rest) = self.rest.split_once(end).ok_or_else(|| format!("a {end} is missing"))?;
        self.rest = rest;
        Ok(taken.to_owned())
    }

    /// Translates what follows a `{`. In RE2/J, one that begins no count is literal.
    fn repetition(&mut self) -> Result<(), String> {
        let length = self.rest.bytes().take_while(|byte| byte.is_ascii_digit() || *byte == b',').count();
        let counts = &self.rest[..length];
        let is_count = counts.starts_with(|first: char| first.is_ascii_digit())
            && counts.matches(',').count() <= 1
            && self.rest[length..].starts_with('}');
        let is_too_high =
            |count: &str| !count.is_empty() && !count.parse().is_ok_and(|count: u32| count <= MAX_RE2_REPETITIONS);
        match self.dialect {
            Dialect::Java if !is_count => return Err("a { begins no count".to_owned()),
            Dialect::Re2 if !is_count => push_literal(&mut self.output, '{'),
            Dialect::Re2 if counts.split(',').any(is_too_high) => {
                return Err(format!("a count is above {MAX_RE2_REPETITIONS}"));
            }
            _ => {
                self.output.push('{');
                self.output.push_str(&self.rest[..=length]);
                self.rest = &self.rest[length + 1..];
            }
        }
        Ok(())
    }

    /// Translates what follows a `[`, up to its `]`.
    fn class(&mut self, depth: usize) -> Result<(), String> {
        if depth > MAX_CLASS_DEPTH {
            return Err("its brackets are nested too deeply".to_owned());
        }
        let is_java = self.dialect == Dialect::Java;
        let opening = if self.skip("^") { "[^" } else { "[" };
        self.output.push_str(opening);
        // A ] that comes first is literal.
        let mut is_first = true;
        while is_first || !self.skip("]") {
            is_first = false;
            if is_java && self.skip("&&") {
                self.output.push_str("&&");
            } else if is_java && self.skip("[") {
                self.class(depth + 1)?;
            } else if let Some(name) = self.posix_class_in_brackets() {
                self.output.push_str(&format!("[:{name}:]"));
            } else {
                self.class_member()?;
            }
        }
        self.output.push(']');
        Ok(())
    }

    /// Takes a class such as `[:alpha:]` if one comes next, and returns its name.
    fn posix_class_in_brackets(&mut self) -> Option<String> {
        let after_opening = self.rest.strip_prefix("[:")?;
        let length = after_opening.bytes().take_while(|byte| byte.is_ascii_lowercase() || *byte == b'^').count();
        let name = &after_opening[..length];
        self.rest = after_opening[length..].strip_prefix(":]")?;
        Some(name.to_owned())
    }

    /// Translates one character, range or shorthand class inside brackets. A `-` after a shorthand class is literal.
    fn class_member(&mut self) -> Result<(), String> {
        let first = match self.class_atom()? {
            Escape::Literal(first) => first,
            Escape::Class(class) => {
                self.output.push_str(&class);
                return Ok(());
            }
            Escape::Other(other) => return Err(format!("{other} cannot stand inside brackets")),
        };
        let is_last_in_class =
            self.rest.starts_with("-]") || self.dialect == Dialect::Java && self.rest.starts_with("-[");
        let range_end = if !is_last_in_class && self.skip("-") { self.class_atom()? } else { Escape::Literal(first) };
        let Escape::Literal(last) = range_end else { return Err("a range does not end with a character".to_owned()) };
        push_literal(&mut self.output, first);
        self.output.push('-');
        push_literal(&mut self.output, last);
        self.output.extend(self.flags.other_cases(first, last));
        Ok(())
    }

    fn class_atom(&mut self) -> Result<Escape, String> {
        match self.next().ok_or("a [ is not closed")? {
            '\\' => self.escape(),
            plain => Ok(Escape::Literal(plain)),
        }
    }

    /// Translates what follows a backslash.
    fn escape(&mut self) -> Result<Escape, String> {
        let letter = self.next().ok_or("it ends with a backslash")?;
        let is_java = self.dialect == Dialect::Java;
        if let Some(members) = self.shorthand_class(letter.to_ascii_lowercase()) {
            let negation = if letter.is_ascii_uppercase() { "^" } else { "" };
            return Ok(Escape::Class(format!("[{negation}{members}]")));
        }
        Ok(match letter {
            'p' | 'P' => Escape::Class(self.named_class(letter)?),
            'a' => Escape::Literal('\x07'),
            'f' => Escape::Literal('\x0c'),
            'n' => Escape::Literal('\n'),
            'r' => Escape::Literal('\r'),
            't' => Escape::Literal('\t'),
            'v' => Escape::Literal('\x0b'),
            'c' if is_java => Escape::Literal(char::from(self.next().ok_or(r"it ends with \c")? as u8 ^ 0x40)),
            'e' if is_java => Escape::Literal('\x1b'),
            'x' if self.skip("{") => Escape::Literal(character_from_digits(&self.take_until("}")?, 16)?),
            'x' => Escape::Literal(self.coded_character(2, 16)?),
            'u' if is_java => Escape::Literal(self.coded_character(4, 16)?),
            '0' => {
                let digit_count = self
                    .rest
                    .bytes()
                    .take(if is_java { 3 } else { 2 })
                    .take_while(|byte| (b'0'..=b'7').contains(byte))
                    .count();
                Escape::Literal(if digit_count == 0 { '\0' } else { self.coded_character(digit_count, 8)? })
            }
            'A' | 'z' | 'b' | 'B' => Escape::Other(format!(r"\{letter}")),
            'Z' | 'G' | 'R' if is_java => Escape::Other(format!(r"\{letter}")),
            'k' if is_java && self.skip("<") => {
                self.group_name().map(|name| self.back_reference(format_args!("k{name}")))?
            }
            '1'..='9' if is_java => self.back_reference(letter),
            _ if letter.is_ascii_alphanumeric() => return Err(format!(r"\{letter} is not supported")),
            other => Escape::Literal(other),
        })
    }

    fn back_reference(&self, group: impl Display) -> Escape {
        let flag = if self.flags.ignores_ascii_case() { "i" } else { "" };
        Escape::Other(format!(r"(?{flag}:\{group})"))
    }

    /// The members of the class that a backslash and `letter` stand for, if they do.
    fn shorthand_class(&self, letter: char) -> Option<&'static str> {
        match (letter, self.dialect) {
            ('d', _) => Some("0-9"),
            ('w', _) => Some("0-9A-Za-z_"),
            ('s', Dialect::Java) => Some(r"\x20\x09-\x0d"),
            ('s', Dialect::Re2) => Some(r"\x20\x09\x0a\x0c\x0d"),
            ('h', Dialect::Java) => Some(r"\x09\x{180e}\p{Zs}"),
            ('v', Dialect::Java) => Some(r"\x0a-\x0d\x{85}\x{2028}\x{2029}"),
            _ => None,
        }
    }

    /// Translates the name that follows `\p` or `\P`.
    fn named_class(&mut self, letter: char) -> Result<String, String> {
        let name = if self.skip("{") { self.take_until("}")? } else { String::from_iter(self.next()) };
        let (is_negated, name) = match name.strip_prefix('^') {
            Some(name) => (letter == 'p', name),
            None => (letter == 'P', name.as_str()),
        };
        if !name.chars().all(|character| character.is_ascii_alphanumeric() || "_= ".contains(character)) {
            return Err(format!("there is no class named {name:?}"));
        }
        let negation = if is_negated { "^" } else { "" };
        if self.dialect == Dialect::Java && POSIX_CLASSES.contains(&name) {
            let is_any_letter = self.flags.ignores_ascii_case() && ["Lower", "Upper"].contains(&name);
            let name = if is_any_letter { "Alpha" } else { name };
            return Ok(format!("[{negation}[:{}:]]", name.to_ascii_lowercase()));
        }
        Ok(format!(r"[{negation}\p{{{name}}}]"))
    }

    fn coded_character(&mut self, digit_count: usize, radix: u32) -> Result<char, String> {
        let (digits, rest) = self.rest.split_at_checked(digit_count).ok_or("a character's code is cut short")?;
        self.rest = rest;
        character_from_digits(digits, radix)
    }
}

fn character_from_digits(digits: &str, radix: u32) -> Result<char, String> {
    let character = u32::from_str_radix(digits, radix).ok().and_then(char::from_u32);
    character.ok_or_else(|| format!("{digits:?} is not the code of a character"))
}
