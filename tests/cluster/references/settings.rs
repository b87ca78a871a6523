//! `docs/settings.md`, from the table of settings.

use floodmark_config::table::*;
use floodmark_config::{Kind, Overridable, Setting, Support};

use super::{check, code, prose, table};

#[test]
fn the_manual_has_every_setting() {
    let rates = RATE_SETTINGS.iter().map(|rate| &rate.setting);
    let sections = [
        "[Configuration](configuration.md) says how they are given, and which can change while a node runs.".to_owned(),
        format!("## Nodes\n\n{}", of_nodes(NODE_SETTINGS.iter().chain(rates))),
        format!(
            "## Limits\n\n[Security](security.md#limits) says what happens past each.\n\n{}",
            of_nodes(LIMIT_SETTINGS)
        ),
        format!("## Security\n\n{}", of_nodes(ACCESS_SETTINGS)),
        format!(
            "Each of the rest can also be given to [one listener](security.md#listeners).\n\n{}",
            of_nodes(CHANNEL_SETTINGS)
        ),
        format!("## Topics\n\n{}", overridable(TOPIC_SETTINGS)),
        format!("## Groups\n\n{}", overridable(GROUP_SETTINGS)),
    ];
    check("settings.md", "Settings", &sections.map(|section| section.trim().to_owned()).join("\n\n"));
}

fn of_nodes<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> String {
    table(["Name", "Values", "Default", "Meaning"], settings.into_iter().map(row))
}

fn overridable(settings: &[Overridable]) -> String {
    let rows = settings.iter().map(|each| {
        let [name, values, default, meaning] = row(&each.setting);
        [name, code(each.node_name.unwrap_or_default()), values, default, meaning]
    });
    table(["Name", "In a node's file", "Values", "Default", "Meaning"], rows)
}

fn row(setting: &Setting) -> [String; 4] {
    let support = match setting.support {
        Support::Full => "",
        Support::NoEffect => " **No effect.**",
        Support::DefaultOnly => " **Default only.**",
    };
    [code(setting.name), values(setting.kind), code(setting.default.unwrap_or_default()), prose(setting.doc) + support]
}

fn values(kind: Kind) -> String {
    let all = |choices: &[&str]| Vec::from_iter(choices.iter().map(|choice| code(choice))).join(", ");
    match kind {
        Kind::Bool => "boolean".to_owned(),
        Kind::Short(least) => format!("{least} to {}", i16::MAX),
        Kind::IntUpTo(least, most) => format!("{least} to {most}"),
        Kind::Int(least) => format!("int ≥ {least}"),
        Kind::Long(i64::MIN) => "long".to_owned(),
        Kind::Long(least) => format!("long ≥ {least}"),
        Kind::Ratio => "0.0 to 1.0".to_owned(),
        Kind::Text | Kind::MirrorSource => "text".to_owned(),
        Kind::Password => "secret".to_owned(),
        Kind::List | Kind::Replicas => "list".to_owned(),
        Kind::OneOf(choices) => all(choices),
        Kind::ListOf(choices) => format!("list of {}", all(choices)),
    }
}
