//! Parsing Java properties files, in the encodings and line endings that editors really produce.

use std::fmt;
use std::io::Read;
use std::path::Path;

use encoding_rs::UTF_8;
use java_properties::{Line, LineContent, PropertiesIter};

use crate::ConfigError;
use crate::secret::may_be_secret;

/// The largest file of settings that is read.
const MAX_FILE_BYTES: u64 = 4 << 20;
const PEM_START: &str = "-----BEGIN";
/// What [`decode_text`] puts in the place of bytes that are not text.
pub(crate) const UNDECODABLE: &str = "\u{fffd}";
pub(crate) const NOT_UTF_8: &str = "this line has bytes that are not UTF-8; save the file as UTF-8";

/// Keys and values, in the order given. If a key is set twice, the later value wins.
#[derive(Clone, Debug, Default)]
pub struct Properties(Vec<Property>);

/// One key and its value. The `Debug` output leaves the value out if it may be a secret.
#[derive(Clone)]
pub struct Property {
    pub key: String,
    pub value: String,
    /// Where the user wrote it, such as `server.properties:12`.
    pub origin: String,
}

impl Property {
    /// Builds an error that says where this property was set, and its value unless that may be a secret.
    pub fn error(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError(format!("{self:?}: {problem}"))
    }
}

impl fmt::Debug for Property {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, origin } = self;
        if may_be_secret(key, value) || value.contains(PEM_START) {
            write!(formatter, "{origin}: {key}")
        } else {
            write!(formatter, "{origin}: {key}={}", value.replace(char::is_control, " "))
        }
    }
}

impl Properties {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&read_file(path)?, &path.display().to_string())
    }

    pub fn parse(content: &[u8], file_name: &str) -> Result<Self, ConfigError> {
        let (properties, problems) = Self::parse_leniently(content, file_name);
        problems.into_iter().next().map_or(Ok(properties), Err)
    }

    /// Returns the properties that can be read, and an error for each one that cannot.
    pub fn parse_leniently(content: &[u8], file_name: &str) -> (Self, Vec<ConfigError>) {
        let mut properties = Self::default();
        let text = decode_text(content);
        if text.contains('\0') {
            return (properties, vec![ConfigError(format!("{file_name} is not a text file; save it as UTF-8"))]);
        }
        let mut problems = Vec::new();
        let text = Vec::from_iter(trimmed_lines(&text)).join("\n");
        for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
            let line = match line {
                Ok(line) => line,
                Err(error) => {
                    problems.push(ConfigError(format!("{file_name}: {error}")));
                    continue;
                }
            };
            let origin = format!("{file_name}:{}", line.line_number());
            let LineContent::KVPair(key, value) = line.consume_content() else { continue };
            let count_of = |mark| value.matches(mark).count() + key.matches(mark).count();
            if count_of(PEM_START) > count_of("-----END") {
                problems.push(ConfigError(format!("{origin}: each line of PEM text but the last must end with \\")));
                // The lines that follow may be those of a private key, which must not be reported as unknown settings.
                break;
            } else if count_of(UNDECODABLE) > 0 {
                problems.push(ConfigError(format!("{origin}: {NOT_UTF_8}")));
            } else {
                properties.set(&key, &value, &origin);
            }
        }
        (properties, problems)
    }

    /// Sets `key` to what `text` would mean after its `=` in a file: a backslash continues a line, or begins an escape.
    /// A line break with no backslash, which a file cannot have inside a value, stays in the value.
    pub(crate) fn set_escaped(&mut self, key: &str, text: &str, origin: &str) -> Result<(), ConfigError> {
        let mut line = "key=".to_owned();
        for part in trimmed_lines(text) {
            let final_backslashes = part.len() - part.trim_end_matches('\\').len();
            line += part;
            line += if final_backslashes % 2 == 1 { "\n" } else { r"\n" };
        }
        let parsed = PropertiesIter::new_with_encoding(line.as_bytes(), UTF_8).next().transpose();
        match parsed.map_err(|error| ConfigError(format!("{origin}: {error}")))?.map(Line::consume_content) {
            Some(LineContent::KVPair(_, value)) => self.set(key, &value, origin),
            _ => self.set(key, "", origin),
        }
        Ok(())
    }

    pub fn set(&mut self, key: &str, value: &str, origin: &str) {
        let key = key.trim();
        self.0.retain(|earlier| earlier.key != key);
        self.0.push(Property { key: key.to_owned(), value: value.trim().to_owned(), origin: origin.to_owned() });
    }

    pub(crate) fn set_default(&mut self, key: &str, value: &str, origin: &str) {
        if self.get(key).is_none() {
            self.set(key, value, origin);
        }
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Property> {
        self.0.iter_mut()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|property| property.key == key).map(|property| property.value.as_str())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Property> {
        self.0.iter()
    }

    /// Returns the text of a properties file that parses back to these properties.
    pub fn to_file_text(&self) -> String {
        let escape = |text: &str| text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r");
        let line = |property: &Property| {
            let key = escape(&property.key).replace(' ', r"\ ").replace(':', r"\:").replace('=', r"\=");
            format!("{key}={}\n", escape(&property.value))
        };
        self.iter().map(line).collect()
    }
}

/// Reads a file of settings or secrets from the real file system.
#[allow(clippy::disallowed_types, reason = "settings are no part of a simulated disk")]
pub fn read_file(path: &Path) -> Result<Vec<u8>, ConfigError> {
    let mut content = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)) {
        Ok(size) if size as u64 > MAX_FILE_BYTES => {
            Err(ConfigError(format!("{} is too large to be a file of settings", path.display())))
        }
        Ok(_) => Ok(content),
        Err(error) => Err(ConfigError(format!("cannot read {}: {error}", path.display()))),
    }
}

/// Decodes UTF-8, or the encoding that a byte order mark names.
pub(crate) fn decode_text(content: &[u8]) -> String {
    UTF_8.decode(content).0.into_owned()
}

/// Reads a file whose whole content is one value.
pub(crate) fn read_value(path: &Path) -> Result<String, ConfigError> {
    let text = decode_text(&read_file(path)?);
    if text.contains(UNDECODABLE) {
        return Err(ConfigError(format!("{} has bytes that are not UTF-8", path.display())));
    }
    Ok(text.trim().to_owned())
}

/// Each line is trimmed, so that a space after a final backslash does not stop the line from being continued.
pub(crate) fn trimmed_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.split('\r')).map(str::trim)
}
