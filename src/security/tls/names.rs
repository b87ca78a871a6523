//! Deriving a principal from a certificate: its subject is formatted as Java does, and then mapped by
//! `ssl.principal.mapping.rules` (KIP-371).

use floodmark_config::JavaPattern;
use regex_lite::Regex;
use x509_parser::asn1_rs::{Tag, ToDer};
use x509_parser::x509::AttributeTypeAndValue;

use crate::Principal;

/// The attribute types that RFC 2253 has names for, by object id. All others are written as the id itself.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

/// Formats a certificate's subject as an RFC 2253 distinguished name.
pub fn subject(certificate: &[u8]) -> Result<String, String> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).map_err(|error| error.to_string())?;
    let mut parts =
        Vec::from_iter(parsed.subject().iter().map(|part| Vec::from_iter(part.iter().map(attribute)).join("+")));
    parts.reverse();
    Ok(parts.join(","))
}

/// Formats one attribute as `TYPE=value`. The value is written in hex if the type is unknown or the value is not text.
fn attribute(attribute: &AttributeTypeAndValue<'_>) -> String {
    let id = attribute.attr_type().to_id_string();
    let value = attribute.attr_value();
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == id).map(|(_, keyword)| *keyword);
    let text = match value.tag() {
        Tag::BmpString => {
            String::from_utf16(&Vec::from_iter(value.data.as_chunks().0.iter().map(|&unit| u16::from_be_bytes(unit))))
                .ok()
        }
        Tag::TeletexString => Some(value.data.iter().copied().map(char::from).collect()),
        _ => attribute.as_str().ok().map(str::to_owned),
    };
    match keyword.zip(text) {
        Some((keyword, text)) => format!("{keyword}={}", escaped(&text)),
        None => {
            let hex =
                String::from_iter(value.to_der_vec().unwrap_or_default().iter().map(|byte| format!("{byte:02x}")));
            format!("{}=#{hex}", keyword.unwrap_or(&id))
        }
    }
}

/// Escapes the special characters of an attribute value, and its leading and trailing spaces.
fn escaped(text: &str) -> String {
    let without_outer_spaces = text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
    let escape = |(index, c): (usize, char)| match c {
        '\0' => r"\00".to_owned(),
        _ if r#",=+<>#;"\"#.contains(c) || !without_outer_spaces.contains(&index) => format!(r"\{c}"),
        _ => c.to_string(),
    };
    text.char_indices().map(escape).collect()
}

/// The parsed `ssl.principal.mapping.rules`. The first rule that matches the whole of a subject gives the user name.
pub struct MappingRules(Vec<MappingRule>);

enum MappingRule {
    /// The subject is the user name.
    Default,
    Replace {
        pattern: JavaPattern,
        replacement: String,
        case: LetterCase,
    },
}

/// A change of case that a rule asks for.
pub type LetterCase = fn(&str) -> String;

/// The function for the `L` or `U` at the end of a rule.
pub fn letter_case(flag: &str) -> LetterCase {
    match flag {
        "L" => str::to_lowercase,
        "U" => str::to_uppercase,
        _ => str::to_owned,
    }
}

impl MappingRules {
    pub fn parse(text: &str) -> Result<Self, String> {
        let refuse = |problem: String| format!("ssl.principal.mapping.rules={text}: {problem}");
        let syntax = Regex::new(r"^\s*(?:DEFAULT|RULE:((?:\\.|[^\\/])*)/((?:\\.|[^\\/])*)/([LU]?))\s*(?:,\s*|$)");
        let syntax = syntax.expect("the expression is valid");
        let mut rules = Vec::new();
        let mut rest = if text.is_empty() { "DEFAULT" } else { text };
        while !rest.is_empty() {
            let found = syntax
                .captures(rest)
                .ok_or_else(|| refuse(format!("{rest:?} is neither DEFAULT nor RULE:PATTERN/REPLACEMENT/[LU]")))?;
            rules.push(match found.get(1).map(|pattern| pattern.as_str()) {
                None => MappingRule::Default,
                Some(pattern) => MappingRule::Replace {
                    pattern: JavaPattern::new(pattern)
                        .map_err(|error| refuse(format!("{pattern} is refused ({error})")))?,
                    replacement: found[2].to_owned(),
                    case: letter_case(&found[3]),
                },
            });
            rest = &rest[found[0].len()..];
        }
        Ok(Self(rules))
    }

    /// A rule that takes too long is an error, since the next rule could give another user.
    pub fn apply(&self, subject: &str) -> Result<Principal, String> {
        let too_slow = |error| format!("ssl.principal.mapping.rules cannot be applied to {subject:?}: {error}");
        for rule in &self.0 {
            let MappingRule::Replace { pattern, replacement, case } = rule else { return Ok(Principal::user(subject)) };
            if pattern.matches(subject).map_err(too_slow)? {
                return Ok(Principal::user(&case(&pattern.replace_all(subject, replacement).map_err(too_slow)?)));
            }
        }
        Err(format!("none of ssl.principal.mapping.rules matches {subject:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_all_of_a_subject_names_it() {
        let rules =
            r"RULE:^CN=(.*?),OU=Services.*$/$1/, RULE:CN=(\w+),O=(a\/b)/$1_at\/$2/U,RULE:CN=([a-zA-Z]*)/$1/L, DEFAULT";
        let rules = MappingRules::parse(rules).unwrap();
        for (subject, name) in [
            ("CN=Billing,OU=Services,O=x", "Billing"),
            ("CN=ann,O=a/b", "ANN_AT/A/B"),
            ("CN=Bob", "bob"),
            ("CN=Bob,O=$1", "CN=Bob,O=$1"),
        ] {
            assert_eq!(rules.apply(subject).unwrap().name(), name);
        }
        assert!(MappingRules::parse("RULE:CN=a/b/").unwrap().apply("CN=ab").is_err());
        for wrong in ["default", "RULE:a/b", "RULE:a)|(b/c/", "RULE:a/b/X", "DEFAULT DEFAULT"] {
            assert!(MappingRules::parse(wrong).is_err(), "{wrong}");
        }
    }
}
