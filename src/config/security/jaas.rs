//! Parsing `sasl.jaas.config`, which holds a login module's class, a flag, options, and a semicolon.
//!
//! No error message quotes any of the text, since a misplaced quote can put a password in any position.

use std::collections::BTreeMap;

use crate::Secret;

/// A parsed `sasl.jaas.config`.
#[derive(Default)]
pub struct LoginModule {
    /// The class name, without its package.
    pub class: String,
    pub options: BTreeMap<String, Secret>,
}

enum JaasToken {
    Word(String),
    Equals,
    End,
}

impl LoginModule {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let tokens = tokenize(text)?;
        let [JaasToken::Word(class), JaasToken::Word(flag), rest @ ..] = &tokens[..] else {
            return Err("expected a login module, then \"required\", then its options");
        };
        if !["required", "requisite", "sufficient", "optional"].contains(&flag.to_ascii_lowercase().as_str()) {
            return Err("the login module must be followed by \"required\"");
        }
        let [options @ .., JaasToken::End] = rest else {
            return Err("it must end with a semicolon, and each of its lines but the last with \\");
        };
        let options = options.chunks(3).map(|option| match option {
            [JaasToken::Word(name), JaasToken::Equals, JaasToken::Word(value)] => {
                Ok((name.clone(), Secret::from(value)))
            }
            _ => Err("expected one login module, whose options are each NAME=\"VALUE\""),
        });
        let class = class.rsplit('.').next().unwrap_or_default().to_owned();
        Ok(Self { class, options: options.collect::<Result<_, _>>()? })
    }
}

fn tokenize(text: &str) -> Result<Vec<JaasToken>, &'static str> {
    let mut rest = text.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(first) = rest.next() {
        let mut word = String::new();
        let token = match first {
            _ if first.is_whitespace() => continue,
            '=' => JaasToken::Equals,
            ';' => JaasToken::End,
            '“' | '”' | '‘' | '’' => return Err("it contains curly quotes; replace them with straight quotes"),
            '"' | '\'' => loop {
                match rest.next().ok_or("a quote is not closed")? {
                    quote if quote == first => break JaasToken::Word(word),
                    '\\' => word.extend(rest.next().map(|escaped| match escaped {
                        'n' => '\n',
                        'r' => '\r',
                        't' => '\t',
                        other => other,
                    })),
                    other => word.push(other),
                }
            },
            _ => {
                word.push(first);
                word.extend(std::iter::from_fn(|| rest.next_if(|&c| !c.is_whitespace() && !"=;\"'".contains(c))));
                JaasToken::Word(word)
            }
        };
        tokens.push(token);
    }
    Ok(tokens)
}
