//! Regular expressions, with the meaning that they have in Kafka.
//!
//! Kafka reads the patterns in its settings with `java.util.regex`, and those from clients with RE2/J.

mod dialect;
mod flags;

use std::fmt;

use fancy_regex::{Captures, Regex, RegexBuilder};
use regex_automata::meta;
use regex_automata::nfa::thompson::WhichCaptures;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition};

use dialect::Dialect;

/// The most memory that a client's compiled pattern may take. The time of a match grows with it.
const MAX_RE2_COMPILED_BYTES: usize = 256 << 10;
/// The same for an operator's pattern, which may repeat a Unicode class.
const MAX_JAVA_COMPILED_BYTES: usize = 4 << 20;
const MAX_PATTERN_BYTES: usize = 32 << 10;
/// How often one search with a [`JavaPattern`] may backtrack. That takes a few milliseconds.
const MAX_BACKTRACKS: usize = 100_000;

/// A pattern in RE2/J's syntax, which must match the whole of a text. A match takes linear time.
#[derive(Clone, Debug)]
pub struct Re2Pattern(meta::Regex);

/// A pattern in the syntax of `java.util.regex`. A search that would backtrack for long fails instead.
#[derive(Clone)]
pub struct JavaPattern {
    source: String,
    anywhere: Box<Regex>,
    whole: Box<Regex>,
}

/// A search was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("matching it takes too long")]
pub struct TooSlow;

impl Re2Pattern {
    pub fn new(source: &str) -> Result<Self, String> {
        Self::compile(&Self::parse(source)?)
    }

    /// For texts that are ASCII, such as topics' names. Without the rest of Unicode, far longer patterns fit the limit.
    pub fn for_ascii(source: &str) -> Result<Self, String> {
        Self::compile(&restrict_to_ascii(Self::parse(source)?))
    }

    fn parse(source: &str) -> Result<Hir, String> {
        regex_syntax::parse(&anchored(&translate(source, Dialect::Re2)?)).map_err(last_line)
    }

    fn compile(pattern: &Hir) -> Result<Self, String> {
        let config =
            meta::Config::new().nfa_size_limit(Some(MAX_RE2_COMPILED_BYTES)).which_captures(WhichCaptures::Implicit);
        meta::Builder::new()
            .configure(config)
            .build_from_hir(pattern)
            .map(Self)
            .map_err(|_| "it is too large".to_owned())
    }

    pub fn matches(&self, text: &str) -> bool {
        self.0.is_match(text)
    }
}

impl JavaPattern {
    pub fn new(source: &str) -> Result<Self, String> {
        let translated = translate(source, Dialect::Java)?;
        let build = |text: &str| {
            let mut builder = RegexBuilder::new(text);
            builder
                .backtrack_limit(MAX_BACKTRACKS)
                .delegate_size_limit(MAX_JAVA_COMPILED_BYTES)
                .build()
                .map(Box::new)
                .map_err(last_line)
        };
        Ok(Self { source: source.to_owned(), anywhere: build(&translated)?, whole: build(&anchored(&translated))? })
    }

    /// Whether the pattern matches the whole of `text`.
    pub fn matches(&self, text: &str) -> Result<bool, TooSlow> {
        self.whole.is_match(text).map_err(|_| TooSlow)
    }

    /// Replaces the first match, as Java's `replaceFirst` does.
    pub fn replace_first(&self, text: &str, replacement: &str) -> Result<String, TooSlow> {
        self.replace(text, replacement, 1)
    }

    /// Replaces every match, as Java's `replaceAll` does. In `replacement`, `$1` and `${name}` stand for groups, and a
    /// backslash takes the next character literally.
    pub fn replace_all(&self, text: &str, replacement: &str) -> Result<String, TooSlow> {
        self.replace(text, replacement, usize::MAX)
    }

    /// Unlike the library's own replacement, Java also replaces an empty match that directly follows another match. So
    /// `(.*)` matches twice in any text but the empty one.
    fn replace(&self, text: &str, replacement: &str, max_matches: usize) -> Result<String, TooSlow> {
        let mut result = String::new();
        let mut copied_up_to = 0;
        let mut search_from = Some(0);
        for _ in 0..max_matches {
            let Some(from) = search_from else { break };
            let Some(groups) = self.anywhere.captures_from_pos(text, from).map_err(|_| TooSlow)? else { break };
            let Some(found) = groups.get(0) else { break };
            result.push_str(text.get(copied_up_to..found.start()).unwrap_or_default());
            expand(replacement, &groups, &mut result);
            copied_up_to = found.end();
            search_from = if found.range().is_empty() {
                text[found.end()..].chars().next().map(|next| found.end() + next.len_utf8())
            } else {
                Some(found.end())
            };
        }
        Ok(result + &text[copied_up_to..])
    }
}

impl PartialEq for JavaPattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl fmt::Debug for JavaPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(formatter)
    }
}

fn translate(source: &str, dialect: Dialect) -> Result<String, String> {
    if source.len() > MAX_PATTERN_BYTES {
        return Err(format!("it has more than {MAX_PATTERN_BYTES} bytes"));
    }
    dialect::translate(source, dialect)
}

/// The parser limits the nesting of a pattern, and so the depth of this recursion.
fn restrict_to_ascii(pattern: Hir) -> Hir {
    let restrict_all = |parts: Vec<Hir>| parts.into_iter().map(restrict_to_ascii).collect();
    match pattern.into_kind() {
        HirKind::Class(Class::Unicode(mut class)) => {
            class.intersect(&ClassUnicode::new([ClassUnicodeRange::new('\0', '\x7f')]));
            Hir::class(Class::Unicode(class))
        }
        HirKind::Repetition(Repetition { min, max, greedy, sub }) => {
            Hir::repetition(Repetition { min, max, greedy, sub: Box::new(restrict_to_ascii(*sub)) })
        }
        HirKind::Capture(group) => restrict_to_ascii(*group.sub),
        HirKind::Concat(parts) => Hir::concat(restrict_all(parts)),
        HirKind::Alternation(parts) => Hir::alternation(restrict_all(parts)),
        HirKind::Class(class) => Hir::class(class),
        HirKind::Literal(literal) => Hir::literal(literal.0),
        HirKind::Look(look) => Hir::look(look),
        HirKind::Empty => Hir::empty(),
    }
}

fn anchored(translated: &str) -> String {
    format!(r"\A(?:{translated})\z")
}

/// The libraries' errors first quote the translated pattern, which the user has not written.
fn last_line(error: impl ToString) -> String {
    let message = error.to_string();
    message.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
}

/// Appends `replacement` to `result`, with its references to groups filled in. As in Kafka's mapping rules, a reference
/// to a group that does not exist stays as it is.
fn expand(replacement: &str, groups: &Captures<'_, str>, result: &mut String) {
    let mut rest = replacement;
    while let Some(first) = rest.chars().next() {
        rest = &rest[first.len_utf8()..];
        if first == '\\' {
            let escaped = rest.chars().next();
            result.extend(escaped);
            rest = &rest[escaped.map_or(0, char::len_utf8)..];
        } else if first == '$'
            && let Some((group, length)) = find_group(rest, groups)
        {
            result.push_str(group);
            rest = &rest[length..];
        } else {
            result.push(first);
        }
    }
}

/// Reads the reference that `text` begins with. Returns the text of its group, and the reference's length. A number
/// takes as many digits as still name a group.
fn find_group<'t>(text: &str, groups: &Captures<'t, str>) -> Option<(&'t str, usize)> {
    if let Some((name, _)) = text.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
        return Some((groups.name(name).map_or("", |group| group.as_str()), name.len() + 2));
    }
    let digit_count = text.bytes().take(3).take_while(u8::is_ascii_digit).count();
    (1..=digit_count).rev().find_map(|length| {
        let number = text[..length].parse().ok().filter(|&number| number < groups.len())?;
        Some((groups.get(number).map_or("", |group| group.as_str()), length))
    })
}
