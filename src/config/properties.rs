//! Parsing Java properties files, in the encodings and line endings that editors really produce.

use std::fmt;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use java_properties::{LineContent, PropertiesIter};

use crate::ConfigError;
use crate::secret::is_url_with_secret;

const PEM_START: &str = "-----BEGIN";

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

    /// Guesses from the key whether the value is a secret. Not using the table means that this also works for misspelt
    /// and unknown keys.
    fn may_be_secret(&self) -> bool {
        let key = self.key.to_ascii_lowercase();
        ["password", "secret", "jaas", "store.key", "store.cert"].iter().any(|word| key.contains(word))
            || is_url_with_secret(&key, &self.value)
    }
}

impl fmt::Debug for Property {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, origin } = self;
        if self.may_be_secret() || value.contains(PEM_START) {
            write!(formatter, "{origin}: {key}")
        } else {
            write!(formatter, "{origin}: {key}={}", value.replace(char::is_control, " "))
        }
    }
}

impl Properties {
    pub fn parse(content: &[u8], file_name: &str) -> Result<Self, ConfigError> {
        // A byte order mark decides the encoding. Without one, use UTF-8 if it is valid, and otherwise Latin-1 as Java
        // does.
        let guess = if str::from_utf8(content).is_ok() { UTF_8 } else { WINDOWS_1252 };
        let (text, ..) = Encoding::decode(guess, content);
        if text.contains('\0') {
            return Err(ConfigError(format!("{file_name} is not a text file; save it as UTF-8")));
        }
        // Trim each line, so that a space after a final backslash does not stop the line from being continued.
        let lines: Vec<&str> = text.lines().flat_map(|line| line.split('\r')).map(str::trim).collect();
        let text = lines.join("\n");

        let mut properties = Self::default();
        for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
            let line = line.map_err(|error| ConfigError(format!("{file_name}: {error}")))?;
            let origin = format!("{file_name}:{}", line.line_number());
            if let LineContent::KVPair(key, value) = line.consume_content() {
                // Catch unterminated PEM text here, or the lines of a private key would be logged as unknown settings.
                let count_of = |mark| value.matches(mark).count() + key.matches(mark).count();
                if count_of(PEM_START) > count_of("-----END") {
                    return Err(ConfigError(format!("{origin}: each line of PEM text but the last must end with \\")));
                }
                properties.set(&key, &value, &origin);
            }
        }
        Ok(properties)
    }

    pub fn set(&mut self, key: &str, value: &str, origin: &str) {
        let key = key.trim();
        self.0.retain(|earlier| earlier.key != key);
        self.0.push(Property { key: key.to_owned(), value: value.trim().to_owned(), origin: origin.to_owned() });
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
