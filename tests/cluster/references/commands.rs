//! `docs/commands.md`, from what the binary prints for `-h`.

use super::{assert_page_is_current, escape_markdown, inline_code, markdown_table};
use crate::harness::floodmark;

/// They are listed once, and not with each command.
const SHARED_FLAGS: [&str; 3] = ["--bootstrap-server <", "--command-config <", "--json"];

struct HelpText(String);

#[test]
fn the_manual_has_every_command() {
    let mut shared = HelpText::for_command("health").entries("Options:");
    shared.retain(is_shared_flag);
    let sections =
        String::from_iter(HelpText::for_command("").subcommands().iter().map(|name| command_section(name, &shared)));
    let body = format!(
        "[Command line](command-line.md) says what they print. Those that talk to a cluster share these flags:\n\n{}\n{sections}",
        flag_table(&shared)
    );
    assert_page_is_current("commands.md", "Commands", &body);
}

fn command_section(words: &str, shared: &[[String; 2]]) -> String {
    let help = HelpText::for_command(words);
    let mut own = [help.entries("Arguments:"), help.entries("Options:")].concat();
    if shared.iter().all(|flag| own.contains(flag)) {
        own.retain(|flag| !shared.contains(flag));
    }
    let unexplained = own.iter().find(|[_, meaning]| meaning.is_empty() || meaning.starts_with('['));
    assert_eq!(unexplained, None, "in floodmark {words}");
    let usage = Vec::from_iter(help.paragraph("Usage:").trim_start_matches("Usage:").lines().map(str::trim)).join("\n");
    let examples =
        String::from_iter(help.paragraph("Example").lines().skip(1).map(|line| format!("{}\n", line.trim())));
    let (level, about) =
        ("#".repeat(1 + words.split(' ').count()), escape_markdown(help.paragraph("").trim_end_matches('.')));
    let mut parts = vec![format!("{level} floodmark {words}\n"), format!("{about}.\n")];
    if help.subcommands().is_empty() || !own.is_empty() {
        parts.push(format!("```text\n{usage}\n```\n"));
        parts.extend((!own.is_empty()).then(|| flag_table(&own)));
        parts.push(format!("```sh\n{examples}```\n"));
    }
    let nested = help.subcommands().into_iter().map(|name| command_section(&format!("{words} {name}"), shared));
    parts.join("\n") + "\n" + &String::from_iter(nested)
}

fn is_shared_flag([flag, _]: &[String; 2]) -> bool {
    SHARED_FLAGS.iter().any(|shared| flag.contains(shared))
}

fn flag_table(entries: &[[String; 2]]) -> String {
    markdown_table(
        ["Argument", "Meaning"],
        entries.iter().map(|[flag, meaning]| [inline_code(flag), escape_markdown(meaning)]),
    )
}

impl HelpText {
    fn for_command(words: &str) -> Self {
        Self(String::from_utf8(floodmark().args(words.split_whitespace()).arg("-h").output().unwrap().stdout).unwrap())
    }

    fn paragraph(&self, start: &str) -> &str {
        self.0.split("\n\n").find(|paragraph| paragraph.starts_with(start)).unwrap_or_default()
    }

    /// A long meaning is on a line of its own, further in.
    fn entries(&self, heading: &str) -> Vec<[String; 2]> {
        let joined = self.paragraph(heading).replace("\n          ", "  ");
        let entries = joined.lines().skip(1).map(|line| line.trim().split_once("  ").unwrap_or((line.trim(), "")));
        let entries = entries.filter(|(name, _)| !["help", "-h, --help"].contains(name));
        entries.map(|(name, meaning)| [name.to_owned(), meaning.trim().to_owned()]).collect()
    }

    fn subcommands(&self) -> Vec<String> {
        self.entries("Commands:").into_iter().map(|[name, _]| name).collect()
    }
}
