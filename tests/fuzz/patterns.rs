//! Fuzzes regular expressions in the syntax of Java and of RE2/J. The input's lines are a pattern, a text and a
//! replacement.

use floodmark_config::{JavaPattern, Re2Pattern};

pub fn run(input: &[u8]) -> bool {
    let Ok(input) = str::from_utf8(input) else { return false };
    let mut lines = input.splitn(3, '\n');
    let [pattern, text, replacement] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let by_re2 = Re2Pattern::for_ascii(pattern).map(|pattern| pattern.matches(text));
    let by_java =
        JavaPattern::new(pattern).map(|pattern| (pattern.matches(text), pattern.replace_all(text, replacement)));
    by_re2.is_ok() || by_java.is_ok()
}

pub fn samples() -> Vec<Vec<u8>> {
    let samples = [
        "^CN=(?<name>[\\w-.]+),(?=O)\\Q.*\\E{0,3}\nCN=a-é,O\n${name}$1\\$",
        "(?i)[a-z&&[^\\p{Alpha}\\x{e9}]]*+\\1|(\\u00e9\\012)\\b\nabc\n$0",
        "[[:alpha:]\\pL\\d]{1,20}|a{,\norders\n",
    ];
    samples.map(Vec::from).into()
}
