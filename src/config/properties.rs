//! Java properties files, as people really save them.

use std::fmt;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use java_properties::{LineContent, PropertiesIter};

use crate::ConfigError;
use crate::secret::is_url_with_secret;

const PEM_START: &str = "-----BEGIN";

/// Keys and values in the order given. Of two with the same key, the later wins.
#[derive(Clone, Debug, Default)]
pub struct Properties(Vec<Property>);

#[derive(Clone)]
pub struct Property {
    pub key: String,
    pub value: String,
    /// Where the user wrote it, such as `server.properties:12`.
    pub origin: String,
}

impl Property {
    /// One line that says where this was set, and to what unless that may be a secret.
    pub fn error(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError(format!("{self:?}: {problem}"))
    }

    /// By its name, so that it also holds for keys that are misspelt or not ours.
    fn may_be_secret(&self) -> bool {
        let key = self.key.to_ascii_lowercase();
        ["password", "secret", "jaas", "store.key", "store.cert"].iter().any(|word| key.contains(word))
            || is_url_with_secret(&key, &self.value)
    }
}

impl fmt::Debug for Property {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, origin } = self;
        match self.may_be_secret() || value.contains(PEM_START) {
            true => write!(formatter, "{origin}: {key}"),
            false => write!(formatter, "{origin}: {key}={}", value.replace(char::is_control, " ")),
        }
    }
}

impl Properties {
    pub fn parse(content: &[u8], file_name: &str) -> Result<Self, ConfigError> {
        // A byte order mark decides the encoding. Without one it is UTF-8 if it can be, and otherwise Java's Latin-1.
        let guess = if str::from_utf8(content).is_ok() { UTF_8 } else { WINDOWS_1252 };
        let (text, ..) = Encoding::decode(guess, content);
        if text.contains('\0') {
            return Err(ConfigError(format!("{file_name} is not a text file; save it as UTF-8")));
        }
        // Trimming keeps a space after a final backslash from ending a continued line.
        let lines: Vec<&str> = text.lines().flat_map(|line| line.split('\r')).map(str::trim).collect();
        let text = lines.join("\n");

        let mut properties = Self::default();
        for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
            let line = line.map_err(|error| ConfigError(format!("{file_name}: {error}")))?;
            let origin = format!("{file_name}:{}", line.line_number());
            if let LineContent::KVPair(key, value) = line.consume_content() {
                // The lines of a private key would otherwise be reported one by one, as unknown settings.
                let blocks = |mark| value.matches(mark).count() + key.matches(mark).count();
                if blocks(PEM_START) > blocks("-----END") {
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

    /// A file that reads back as these properties.
    pub fn to_file_text(&self) -> String {
        let escape = |text: &str| text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r");
        let line = |property: &Property| {
            let key = escape(&property.key).replace(' ', r"\ ").replace(':', r"\:").replace('=', r"\=");
            format!("{key}={}\n", escape(&property.value))
        };
        self.iter().map(line).collect()
    }
}
