//! Compares the meaning of regular expressions with what Java and RE2/J themselves make of them.

use floodmark_config::{JavaPattern, Re2Pattern};

use crate::harness::Process;
use crate::kafka::java;

const PATTERNS: &str = r"
    orders.* orders[\w-.]* \d{1,1000} \d{1001} [\w-.]{1,249} .{1,1000} (.*) (.*?) a* a|ab \w+ \W \s \S+ \D \bo \B ^o s$ \Ao s\z s\Z
    \p{Alpha}+ \p{Alnum} \P{Lower} \p{Punct} \p{L}+ \pL \p{Lu} \p{Greek} \p{IsGreek} \p{IsAlphabetic}
    [[:alpha:]]+ [[:^digit:]] [a-z&&[^aeiou]]+ [a-z&&def] [^a-z&&[^b]] [a[0-9]]+ [^a[0-9]] []a] [^]a] [a-] [-a] [a\-z] [a~~b]
    [a--b] [\d-z] [z-a] [\Q]\E] [\x41-\x5a]+ \Qa.b\E \Qa.b \Q\E a\.b \- \_ \é \x{e9} \u00e9 \0101 \cA \h \y
    (?i)ORDERS.* (?i)É (?iu)É (?i:A)b (?i)[^a] (?i)k (?s). (?x)a#b (?m)^a
    (?i)[a-c]+ (?i)\p{Lower} (?i)(a)\1 ((?i)a)b (?i)a(?-i)b (?i)(?<Name>a)
    o(?=r) o(?!r) (?<=o)r (?<!o)r (?<name>a)\k<name> (?P<name>a) (a)\1 (?>a*)a a*+a a++ a*? a?? a** a{2} a{2,} a{,2} a{2,1}
    a{ a} a] { (a a) [a * + ? () (|a) a|| (?:) \ CN=([^,]*).*
";
const TEXTS: [&str; 18] = [
    "",
    "a",
    "aa",
    "ab",
    "A",
    "Ab",
    "b",
    "a.b",
    "a{",
    "]",
    "-",
    "é",
    "αβ",
    "\u{212a}",
    "2024",
    "orders",
    "orders-eu.v1",
    "CN=ann lee,O=x",
];

/// What `Patterns.java` prints for a pattern and a text.
fn our_results(pattern: &str, text: &str) -> [String; 2] {
    let ascii = text.replace(|character: char| !character.is_ascii(), "");
    let by_re2 = Re2Pattern::for_ascii(pattern).map(|pattern| pattern.matches(&ascii).to_string());
    let by_java = JavaPattern::new(pattern)
        .map(|pattern| format!("{} {}", pattern.matches(text).unwrap(), pattern.replace_all(text, "<$0>").unwrap()));
    [by_re2, by_java].map(|result| result.unwrap_or_else(|_| "invalid".to_owned()))
}

#[test]
#[ignore = "needs Java and Maven"]
fn patterns_mean_what_they_do_in_java_and_re2j() {
    let cases = Vec::from_iter(PATTERNS.split_whitespace().flat_map(|pattern| TEXTS.map(|text| (pattern, text))));
    let input = String::from_iter(cases.iter().map(|(pattern, text)| format!("{pattern}\t{text}\n")));
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/Patterns.java");
    let output = Process::with_input(&mut java(program, "error"), &input).output();
    assert_eq!(output.lines().count(), cases.len());
    let mut differences = Vec::new();
    for ((pattern, text), theirs) in cases.into_iter().zip(output.lines()) {
        let ours = our_results(pattern, text);
        // A pattern that Kafka refuses has no meaning to keep.
        if theirs.splitn(2, ' ').zip(&ours).any(|(theirs, ours)| theirs != "invalid" && theirs != ours) {
            differences.push((pattern, format!("{pattern} on {text:?}: {theirs}, but we give {ours:?}\n")));
        }
    }
    differences.dedup_by_key(|(pattern, _)| *pattern);
    assert!(differences.is_empty(), "{}", String::from_iter(differences.into_iter().map(|(_, line)| line)));
}
