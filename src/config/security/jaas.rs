//! Parsing JAAS: the one login module of `sasl.jaas.config`, and the files that hold sections of modules.
//!
//! A module is its class, a flag, options, and a semicolon. No error message quotes any of the text, since a misplaced
//! quote can put a password in any position.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use crate::properties::{NOT_UTF_8, UNDECODABLE, decode_text, read_file};
use crate::{ConfigError, Secret};

/// One login module.
#[derive(Clone, Debug, Default)]
pub struct LoginModule {
    /// The class name, without its package.
    pub class: String,
    pub options: BTreeMap<String, Secret>,
}

/// The login modules of a JAAS file, by the name of their section.
#[derive(Clone, Debug, Default)]
pub struct JaasFile(BTreeMap<String, Vec<LoginModule>>);

#[derive(PartialEq)]
enum Token {
    Word(String),
    /// One of `=`, `;`, `{` and `}`.
    Mark(char),
}

struct Tokenizer<'a> {
    rest: Peekable<Chars<'a>>,
    line: usize,
}

type Problem = &'static str;

impl LoginModule {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let mut tokens = Tokenizer::new(text);
        let module = Self::parse_after(tokens.next()?, &mut tokens)?;
        if tokens.next()?.is_some() {
            return Err("expected one login module, whose options are each NAME=\"VALUE\"");
        }
        Ok(module)
    }

    /// Parses the module that begins with the token `first`, up to its semicolon.
    fn parse_after(first: Option<Token>, tokens: &mut Tokenizer<'_>) -> Result<Self, Problem> {
        let (Some(Token::Word(class)), Some(Token::Word(flag))) = (first, tokens.next()?) else {
            return Err("expected a login module, then \"required\", then its options");
        };
        if !["required", "requisite", "sufficient", "optional"].contains(&flag.to_ascii_lowercase().as_str()) {
            return Err("the login module must be followed by \"required\"");
        }
        let mut options = BTreeMap::new();
        loop {
            let name = match tokens.next()? {
                Some(Token::Mark(';')) => break,
                Some(Token::Word(name)) => name,
                None => return Err("it must end with a semicolon, and each of its lines but the last with \\"),
                Some(Token::Mark(_)) => return Err("a login module must end with a semicolon"),
            };
            let (Some(Token::Mark('=')), Some(Token::Word(value))) = (tokens.next()?, tokens.next()?) else {
                return Err("expected options that are each NAME=\"VALUE\", and then a semicolon");
            };
            options.insert(name, Secret::from(value));
        }
        Ok(Self { class: class.rsplit('.').next().unwrap_or_default().to_owned(), options })
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(Secret::expose)
    }
}

impl JaasFile {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&read_file(path)?, &path.display().to_string())
    }

    pub fn parse(content: &[u8], file_name: &str) -> Result<Self, ConfigError> {
        let text = decode_text(content).replace("\r\n", "\n").replace('\r', "\n");
        let mut tokens = Tokenizer::new(&text);
        Self::parse_sections(&mut tokens)
            .map_err(|problem| ConfigError(format!("{file_name}:{}: {problem}", tokens.line)))
    }

    fn parse_sections(tokens: &mut Tokenizer<'_>) -> Result<Self, Problem> {
        let mut sections = BTreeMap::new();
        while let Some(first) = tokens.next()? {
            let (Token::Word(name), Some(Token::Mark('{'))) = (first, tokens.next()?) else {
                return Err("expected the name of a section, such as KafkaServer, and then {");
            };
            let mut modules = Vec::new();
            loop {
                match tokens.next()? {
                    Some(Token::Mark('}')) => break,
                    None => return Err("a section is not closed"),
                    first => modules.push(LoginModule::parse_after(first, tokens)?),
                }
            }
            if tokens.next()? != Some(Token::Mark(';')) {
                return Err("a section must end with };");
            }
            if sections.insert(name, modules).is_some() {
                return Err("two sections have the same name");
            }
        }
        Ok(Self(sections))
    }

    /// The modules of a listener: those in its own section, or else in the one for all listeners.
    pub fn for_listener(&self, listener: &str) -> Option<&[LoginModule]> {
        let own_section = self.0.get(&format!("{}.KafkaServer", listener.to_lowercase()));
        own_section.or_else(|| self.0.get("KafkaServer")).map(Vec::as_slice)
    }
}

impl<'a> Tokenizer<'a> {
    fn new(text: &'a str) -> Self {
        Self { rest: text.chars().peekable(), line: 1 }
    }

    fn next(&mut self) -> Result<Option<Token>, Problem> {
        while let Some(first) = self.next_character() {
            let word = match first {
                _ if first.is_whitespace() => continue,
                '#' | '/' if first == '#' || self.rest.next_if_eq(&'/').is_some() => {
                    while self.rest.next_if(|&next| next != '\n').is_some() {}
                    continue;
                }
                '/' if self.rest.next_if_eq(&'*').is_some() => {
                    self.skip_block_comment()?;
                    continue;
                }
                '=' | ';' | '{' | '}' => return Ok(Some(Token::Mark(first))),
                '“' | '”' | '‘' | '’' => {
                    return Err("it contains curly quotes; replace them with straight quotes");
                }
                '"' | '\'' => self.quoted_word(first)?,
                _ => {
                    let is_in_word = |&next: &char| !next.is_whitespace() && !"=;{}\"'".contains(next);
                    std::iter::once(first).chain(std::iter::from_fn(|| self.rest.next_if(is_in_word))).collect()
                }
            };
            return if word.contains(UNDECODABLE) { Err(NOT_UTF_8) } else { Ok(Some(Token::Word(word))) };
        }
        Ok(None)
    }

    fn next_character(&mut self) -> Option<char> {
        let next = self.rest.next();
        self.line += usize::from(next == Some('\n'));
        next
    }

    fn skip_block_comment(&mut self) -> Result<(), Problem> {
        while self.next_character().ok_or("a comment is not closed")? != '*' || self.rest.next_if_eq(&'/').is_none() {}
        Ok(())
    }

    /// Reads up to the closing `quote`, which must be on the same line.
    fn quoted_word(&mut self, quote: char) -> Result<String, Problem> {
        let mut word = String::new();
        loop {
            match self.rest.next().filter(|&next| next != '\n').ok_or("a quote is not closed")? {
                closing if closing == quote => return Ok(word),
                '\\' => word.extend(self.rest.next().map(|escaped| match escaped {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    other => other,
                })),
                other => word.push(other),
            }
        }
    }
}
