//! Reading settings from environment variables and `KEY=VALUE` flags.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use floodmark_config::{OverrideScope, Properties};

use super::output::print_stderr;

pub type KeyValue = (String, String);

pub fn parse_key_value(text: &str) -> Result<KeyValue, String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Reads a whole file of at most `max_bytes`. `what` describes the expected contents, for the error message.
pub fn read_file(path: &Path, max_bytes: u64, what: &str) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut content));
    let size = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= max_bytes, "{} is too large to be {what}", path.display());
    Ok(content)
}

/// Applies the environment variables that configure a node. Returns the names of the `KAFKA_` variables that do not
/// correspond to a setting.
pub fn apply_environment(properties: &mut Properties) -> Result<Vec<String>> {
    // A variable whose name is not UTF-8 cannot be one of Floodmark's.
    let all_variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let decode = |(name, value): (String, OsString)| match value.into_string() {
        Ok(value) => Ok((name, value)),
        Err(_) => bail!("${name} is not UTF-8"),
    };
    let variables = all_variables
        .filter(|(name, _)| Properties::reads_variable(name))
        .map(decode)
        .collect::<Result<BTreeMap<_, _>>>()?;
    Ok(properties.set_from_environment(variables)?)
}

pub fn apply_overrides(properties: &mut Properties, overrides: &[KeyValue]) {
    for (key, value) in overrides {
        properties.set(key, value, "--override");
    }
}

/// Says on standard error which of `keys` are stored in `scope` without being acted on.
pub fn note_keys_without_effect<'a>(scope: OverrideScope, keys: impl IntoIterator<Item = &'a KeyValue>) {
    for (key, _) in keys.into_iter().filter(|(key, _)| scope.is_without_effect(key)) {
        print_stderr(format_args!("note: {} is stored, but has no effect in Floodmark", key.escape_debug()));
    }
}
