//! Generates `docs/commands.md` from what the binary prints for `-h`.

use super::{assert_page_is_current, escape_markdown, inline_code, markdown_table};
use crate::harness::floodmark;

/// The flags that the page lists once at the top, instead of under every command.
const SHARED_FLAGS: [&str; 3] = ["--bootstrap-server <", "--command-config <", "--json"];

/// The output of `-h` for one command.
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

/// The Markdown section for `floodmark <command>`, followed by the sections of its subcommands.
fn command_section(command: &str, shared: &[[String; 2]]) -> String {
    let help = HelpText::for_command(command);
    let mut arguments = [help.entries("Arguments:"), help.entries("Options:")].concat();
    if shared.iter().all(|flag| arguments.contains(flag)) {
        arguments.retain(|flag| !shared.contains(flag));
    }
    let unexplained = arguments.iter().find(|[_, meaning]| meaning.is_empty() || meaning.starts_with('['));
    assert_eq!(unexplained, None, "an argument of `floodmark {command}` has no help text");
    let usage = Vec::from_iter(help.paragraph("Usage:").trim_start_matches("Usage:").lines().map(str::trim)).join("\n");
    let examples =
        String::from_iter(help.paragraph("Example").lines().skip(1).map(|line| format!("{}\n", line.trim())));
    let level = "#".repeat(1 + command.split(' ').count());
    let about = escape_markdown(help.paragraph("").trim_end_matches('.'));
    let mut parts = vec![format!("{level} floodmark {command}\n"), format!("{about}.\n")];
    if help.subcommands().is_empty() || !arguments.is_empty() {
        parts.push(format!("```text\n{usage}\n```\n"));
        if !arguments.is_empty() {
            parts.push(flag_table(&arguments));
        }
        parts.push(format!("```sh\n{examples}```\n"));
    }
    let nested = help.subcommands().into_iter().map(|name| command_section(&format!("{command} {name}"), shared));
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
    fn for_command(command: &str) -> Self {
        Self(
            String::from_utf8(floodmark().args(command.split_whitespace()).arg("-h").output().unwrap().stdout).unwrap(),
        )
    }

    /// The first paragraph that begins with `start`, or an empty string if there is none.
    fn paragraph(&self, start: &str) -> &str {
        self.0.split("\n\n").find(|paragraph| paragraph.starts_with(start)).unwrap_or_default()
    }

    /// The name and the description of each entry under `heading`. clap puts a long description on a further indented
    /// line of its own, so such lines are joined first.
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
