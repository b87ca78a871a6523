//! Gathering a node's settings from its file, its environment and its command line, and `floodmark serve --check`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use floodmark_broker::{apply_local_copy, check_credentials};
use floodmark_config::table::KERBEROS_CONFIG_FILE;
use floodmark_config::{Findings, NodeConfig, Properties, read_file};
use floodmark_host::os;

use super::output::print;
use super::settings::{KeyValue, apply_environment, apply_overrides, parse_key_value};
use super::{NegativeAnswer, run_on_one_thread};

// Where a node's settings come from.
#[derive(Args)]
pub struct NodeConfigArgs {
    /// A Kafka server.properties file. Without one, the node is a single-node cluster on localhost:9092
    file: Option<PathBuf>,
    /// A setting that overrides the file. May be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    overrides: Vec<KeyValue>,
}

impl NodeConfigArgs {
    pub fn of_file(file: PathBuf) -> Self {
        Self { file: Some(file), overrides: Vec::new() }
    }

    pub fn read_config(&self) -> Result<NodeConfig> {
        let (properties, _unused_variables) = self.read_properties(true)?;
        Ok(NodeConfig::new(&properties)?)
    }

    /// Combines the file, the environment and the `--override` flags. Also returns the names of the `KAFKA_` variables
    /// that do not correspond to a setting.
    pub fn read_properties(&self, with_environment: bool) -> Result<(Properties, Vec<String>)> {
        let mut properties = self.file.as_deref().map(Properties::read).transpose()?.unwrap_or_default();
        let unused_variables = if with_environment { apply_environment(&mut properties)? } else { Vec::new() };
        self.apply_flags_and_defaults(&mut properties);
        Ok((properties, unused_variables))
    }

    /// Prints every problem and remark, and fails if there is a problem.
    pub fn check(&self) -> Result<()> {
        let mut findings = Findings::default();
        let mut properties = Properties::default();
        if let Some(path) = &self.file {
            (properties, findings.errors) = Properties::parse_leniently(&read_file(path)?, &path.display().to_string());
        }
        let mut errors = Vec::new();
        match apply_environment(&mut properties) {
            Ok(unused_variables) => findings.no_effect_keys = unused_variables,
            Err(error) => errors.push(error.to_string()),
        }
        self.apply_flags_and_defaults(&mut properties);
        let config = NodeConfig::check(&properties, &mut findings).map(Arc::new);
        errors.extend(findings.errors.iter().map(ToString::to_string));
        if let Some(config) = &config {
            errors.extend(config.log_dirs.iter().chain([&config.metadata_dir]).find_map(|path| find_obstacle(path)));
            use_kerberos_config(&properties);
            run_on_one_thread(async {
                let host = os::current();
                match apply_local_copy(&host, config) {
                    Ok(config) => errors.extend(check_credentials(&host, &config)),
                    Err(problem) => errors.push(problem),
                }
                Ok(())
            })?;
        }

        let mut lines = Vec::from_iter(errors.iter().map(|error| format!("error: {error}")));
        lines.extend(findings.warnings.iter().map(|warning| format!("warning: {warning}")));
        if !findings.no_effect_keys.is_empty() {
            let keys = findings.no_effect_keys.join(", ");
            lines.push(format!("note: these Kafka settings have no effect in Floodmark: {}", keys.escape_debug()));
        }
        lines.push(match (errors.len(), &config) {
            (0, _) => "A node can start with these settings.".to_owned(),
            (count, Some(_)) => format!("Errors: {count}."),
            (count, None) => format!("Errors: {count}. Key stores and certificates are checked once these are mended."),
        });
        print(lines.join("\n"))?;
        if errors.is_empty() { Ok(()) } else { Err(NegativeAnswer.into()) }
    }

    fn apply_flags_and_defaults(&self, properties: &mut Properties) {
        apply_overrides(properties, &self.overrides);
        if self.file.is_some() {
            return;
        }
        if properties.get("listeners").is_none() {
            properties.set("listeners", "PLAINTEXT://localhost:9092", "the default");
        }
        let sets_identity =
            |key: &str| ["node.id", "broker.id"].contains(&key) || key.starts_with("controller.quorum.");
        if !properties.iter().any(|property| sets_identity(&property.key)) {
            properties.set("node.id", "1", "the default");
        }
    }
}

/// Says which file keeps `path` from being a directory, if one does.
fn find_obstacle(path: &Path) -> Option<String> {
    let file = path.ancestors().find(|ancestor| ancestor.exists()).filter(|existing| !existing.is_dir())?;
    Some(format!("{} cannot be a data directory, because {} is a file", path.display(), file.display()))
}

/// Points the Kerberos library to the node's `krb5.conf`, if it names one. Call this before anything is run
/// on a runtime's other threads.
#[allow(unsafe_code, reason = "the library takes the file's name only from the environment")]
pub fn use_kerberos_config(properties: &Properties) {
    if let Some(path) = properties.get(KERBEROS_CONFIG_FILE.name).filter(|path| !path.contains('\0')) {
        // SAFETY: The only other threads write lines of output and free memory, and never read the environment.
        unsafe { std::env::set_var("KRB5_CONFIG", path) };
    }
}
