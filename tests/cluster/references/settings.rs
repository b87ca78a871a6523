//! Generates `docs/settings.md` from the table of settings in `floodmark-config`.

use floodmark_config::table::*;
use floodmark_config::{Overridable, Setting, SettingKind, Support, UpdateMode, update_mode};

use super::{assert_page_is_current, escape_markdown, inline_code, markdown_table};

#[test]
fn the_manual_has_every_setting() {
    let rates = RATE_SETTINGS.iter().map(|rate| &rate.setting);
    let sections = [
        "[Configuration](configuration.md) says how they are given, and how those with an entry under \"At run time\" are changed.".to_owned(),
        format!(
            "## Nodes\n\n{}",
            node_settings_table(NODE_SETTINGS.iter().chain(GROUP_COORDINATOR_SETTINGS).chain(rates))
        ),
        format!(
            "## Limits\n\n[Security](security.md#limits) says what happens past each.\n\n{}",
            node_settings_table(LIMIT_SETTINGS)
        ),
        format!("## Security\n\n{}", node_settings_table(ACCESS_SETTINGS)),
        format!(
            "Each of the rest can also be given to [one listener](security.md#listeners).\n\n{}",
            node_settings_table(CHANNEL_SETTINGS)
        ),
        format!("## Topics\n\n{}", overridable_settings_table(TOPIC_SETTINGS)),
        format!("## Groups\n\n{}", overridable_settings_table(GROUP_SETTINGS)),
        format!(
            "## Subscriptions to clients' metrics\n\n{}",
            markdown_table(["Name", "Values", "Default", "Meaning"], SUBSCRIPTION_SETTINGS.iter().map(|entry| setting_row(&entry.setting)))
        ),
        format!(
            "## Kafka's settings without effect\n\nA node accepts these and reports them, but does not act on them.\n\n{}",
            markdown_table(
                ["Name", "At run time"],
                NO_EFFECT_SETTINGS.iter().map(|setting| [inline_code(setting.name), describe_update_mode(setting.name)])
            )
        ),
    ];
    assert_page_is_current("settings.md", "Settings", &sections.map(|section| section.trim().to_owned()).join("\n\n"));
}

fn node_settings_table<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> String {
    let rows = settings.into_iter().map(|setting| {
        let [name, values, default, meaning] = setting_row(setting);
        [name, values, default, describe_update_mode(setting.name), meaning]
    });
    markdown_table(["Name", "Values", "Default", "At run time", "Meaning"], rows)
}

fn describe_update_mode(name: &str) -> String {
    let mode = match update_mode(name) {
        UpdateMode::ReadOnly => "",
        UpdateMode::PerBroker => "broker",
        UpdateMode::ClusterWide => "broker or cluster",
    };
    mode.to_owned()
}

fn overridable_settings_table(settings: &[Overridable]) -> String {
    let rows = settings.iter().map(|overridable| {
        let [name, values, default, meaning] = setting_row(&overridable.setting);
        [name, inline_code(overridable.node_name.unwrap_or_default()), values, default, meaning]
    });
    markdown_table(["Name", "In a node's file", "Values", "Default", "Meaning"], rows)
}

fn setting_row(setting: &Setting) -> [String; 4] {
    let support = match setting.support {
        Support::Full => "",
        Support::NoEffect => " **No effect.**",
        Support::DefaultOnly => " **Default only.**",
    };
    [
        inline_code(setting.name),
        describe_allowed_values(setting.kind),
        inline_code(setting.default.unwrap_or_default()),
        escape_markdown(setting.doc) + support,
    ]
}

fn describe_allowed_values(kind: SettingKind) -> String {
    let code_list = |choices: &[&str]| Vec::from_iter(choices.iter().map(|choice| inline_code(choice))).join(", ");
    match kind {
        SettingKind::Bool => "boolean".to_owned(),
        SettingKind::Short(min) => format!("{min} to {}", i16::MAX),
        SettingKind::IntUpTo(min, max) => format!("{min} to {max}"),
        SettingKind::Int(min) => format!("int ≥ {min}"),
        SettingKind::Long(i64::MIN) => "long".to_owned(),
        SettingKind::Long(min) => format!("long ≥ {min}"),
        SettingKind::Ratio => "0.0 to 1.0".to_owned(),
        SettingKind::PositiveDouble => "double ≥ 1".to_owned(),
        SettingKind::Double => "double".to_owned(),
        SettingKind::Class([]) => "class".to_owned(),
        SettingKind::Class(built_in) => format!("Kafka's {}", code_list(built_in)),
        SettingKind::Text | SettingKind::MirrorSource => "text".to_owned(),
        SettingKind::Password => "secret".to_owned(),
        SettingKind::List | SettingKind::Replicas => "list".to_owned(),
        SettingKind::OneOf(choices) => code_list(choices),
        SettingKind::ListOf(choices) => format!("list of {}", code_list(choices)),
    }
}
