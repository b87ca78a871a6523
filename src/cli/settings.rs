//! Settings from files and from flags.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use floodmark_config::Properties;

const MAX_FILE_BYTES: u64 = 4 << 20;

pub type KeyValue = (String, String);

pub fn parse_key_value(text: &str) -> Result<KeyValue, String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

pub fn read_properties(path: &Path) -> Result<Properties> {
    Ok(Properties::parse(&read_file(path, MAX_FILE_BYTES, "a properties file")?, &path.display().to_string())?)
}

pub fn read_file(path: &Path, max_bytes: u64, what: &str) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut content));
    let size = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= max_bytes, "{} is too large to be {what}", path.display());
    Ok(content)
}

pub fn apply_overrides(properties: &mut Properties, overrides: &[KeyValue]) {
    overrides.iter().for_each(|(key, value)| properties.set(key, value, "--override"));
}
