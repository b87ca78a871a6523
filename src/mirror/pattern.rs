//! Choosing topics and groups by name.

use std::fmt;
use std::str::FromStr;

use regex_lite::Regex;

/// Regular expressions separated by commas, as MirrorMaker takes them. One must match all of a name.
#[derive(Clone, Debug)]
pub struct NamePattern(Vec<Regex>, String);

impl NamePattern {
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|each| each.is_match(name))
    }

    /// The parts that match none of `names`.
    pub fn unmatched_parts(&self, names: &[&str]) -> Vec<&str> {
        let parts = floodmark_config::split_list(&self.1).zip(&self.0);
        parts.filter(|(_, regex)| !names.iter().any(|name| regex.is_match(name))).map(|(part, _)| part).collect()
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let compile = |part: &str| {
            let whole = Regex::new(part).and_then(|_| Regex::new(&format!("^(?:{part})$")));
            whole.map_err(|problem| format!("{part:?} is no regular expression ({problem}); .* matches any text"))
        };
        Ok(Self(floodmark_config::split_list(text).map(compile).collect::<Result<_, _>>()?, text.to_owned()))
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.1)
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
