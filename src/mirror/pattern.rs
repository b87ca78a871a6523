//! Selecting topics and groups by name.

use std::fmt;
use std::str::FromStr;

use floodmark_config::JavaPattern;

/// Regular expressions separated by commas, as MirrorMaker takes them. A name is selected if one of them matches the
/// whole name.
#[derive(Clone, Debug)]
pub struct NamePattern {
    /// One expression for each comma-separated part of `text`.
    regexes: Vec<JavaPattern>,
    text: String,
}

impl NamePattern {
    pub fn matches(&self, name: &str) -> bool {
        self.regexes.iter().any(|regex| regex.matches(name) == Ok(true))
    }

    /// Returns the expressions that match none of `names`.
    pub fn unmatched_parts(&self, names: &[&str]) -> Vec<&str> {
        let parts = floodmark_config::split_list(&self.text).zip(&self.regexes);
        parts
            .filter(|(_, regex)| !names.iter().any(|name| regex.matches(name) == Ok(true)))
            .map(|(part, _)| part)
            .collect()
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let compile = |part: &str| {
            JavaPattern::new(part)
                .map_err(|problem| format!("{part:?} is not a regular expression ({problem}); .* matches any text"))
        };
        let regexes = floodmark_config::split_list(text).map(compile).collect::<Result<_, _>>()?;
        Ok(Self { regexes, text: text.to_owned() })
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_must_match_all_of_a_name() {
        let pattern: NamePattern = "orders, pay.*|log".parse().unwrap();
        let names = ["orders", "payments", "log", "orders2", "my-payments", "logs"];
        assert_eq!(names.map(|name| pattern.matches(name)), [true, true, true, false, false, false]);
        assert!(!"".parse::<NamePattern>().unwrap().matches("orders"));
        assert!("*".parse::<NamePattern>().unwrap_err().contains(".* matches any text"));
    }
}
