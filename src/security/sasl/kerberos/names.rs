//! Mapping a Kerberos principal to a user name, by `sasl.kerberos.principal.to.local.rules`.

use floodmark_config::{JavaPattern, TooSlow};
use regex_lite::Regex;

use crate::tls::names::{LetterCase, letter_case};

/// The rules, of which the first that applies to a principal gives its user name.
pub struct NameRules {
    rules: Vec<NameRule>,
    default_realm: String,
}

enum NameRule {
    /// A principal of the default realm is known by its first component.
    Default,
    Rewrite(Box<Rewrite>),
}

/// A rule of the form `RULE:[COUNT:FORMAT](FILTER)s/PATTERN/REPLACEMENT/g/L`. All that follows `]` is optional.
struct Rewrite {
    /// The rule applies only to principals with this many components.
    component_count: usize,
    /// The text that the rest of the rule works on, in which `$0` is the realm and `$1` the first component.
    format: String,
    filter: Option<JavaPattern>,
    substitution: Option<(JavaPattern, String)>,
    replaces_all: bool,
    case: LetterCase,
}

impl NameRules {
    pub fn parse(rules: &[String], default_realm: String) -> Result<Self, String> {
        let parse = |rule: &String| {
            NameRule::parse(rule)
                .map_err(|problem| format!("sasl.kerberos.principal.to.local.rules: {rule:?} {problem}"))
        };
        Ok(Self { rules: rules.iter().map(parse).collect::<Result<_, _>>()?, default_realm })
    }

    /// `principal` has the form `NAME@REALM` or `NAME/HOST@REALM`.
    pub fn apply(&self, principal: &str) -> Result<String, String> {
        let (name, realm) = principal.rsplit_once('@').ok_or_else(|| format!("{principal:?} has no realm"))?;
        let components = Vec::from_iter(name.split('/'));
        for rule in &self.rules {
            let user = match rule {
                NameRule::Default => {
                    (realm == self.default_realm && components.len() <= 2).then(|| components[0].to_owned())
                }
                NameRule::Rewrite(rule) => rule
                    .apply(realm, &components)
                    .map_err(|error| format!("a rule cannot be applied to {principal:?}: {error}"))?,
            };
            match user {
                Some(user) if user.contains(['/', '@']) => {
                    return Err(format!("a rule maps {principal:?} to {user:?}, which has a / or an @"));
                }
                Some(user) => return Ok(user),
                None => {}
            }
        }
        Err(format!("none of sasl.kerberos.principal.to.local.rules applies to {principal:?}"))
    }
}

impl NameRule {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "DEFAULT" {
            return Ok(Self::Default);
        }
        let syntax = Regex::new(r"^RULE:\[(\d{1,2}):([^\]]*)\](?:\(([^)]*)\))?(?:s/([^/]*)/([^/]*)/(g)?)?/?([LU])?$");
        let found = syntax.expect("the expression is valid").captures(text);
        let found = found.ok_or("is neither DEFAULT nor RULE:[COUNT:FORMAT](FILTER)s/PATTERN/REPLACEMENT/")?;
        let part = |index: usize| found.get(index).map(|part| part.as_str());
        let pattern =
            |index| part(index).map(JavaPattern::new).transpose().map_err(|problem| format!("is refused ({problem})"));
        Ok(Self::Rewrite(Box::new(Rewrite {
            component_count: found[1].parse().unwrap_or_default(),
            format: found[2].to_owned(),
            filter: pattern(3)?,
            substitution: pattern(4)?.zip(part(5).map(str::to_owned)),
            replaces_all: part(6).is_some(),
            case: letter_case(part(7).unwrap_or_default()),
        })))
    }
}

impl Rewrite {
    /// Returns `None` if the rule does not apply.
    fn apply(&self, realm: &str, components: &[&str]) -> Result<Option<String>, TooSlow> {
        if components.len() != self.component_count {
            return Ok(None);
        }
        let Some(text) = fill_in(&self.format, &[&[realm], components].concat()) else { return Ok(None) };
        if let Some(filter) = &self.filter
            && !filter.matches(&text)?
        {
            return Ok(None);
        }
        let text = match &self.substitution {
            Some((pattern, replacement)) if self.replaces_all => pattern.replace_all(&text, replacement)?,
            Some((pattern, replacement)) => pattern.replace_first(&text, replacement)?,
            None => text,
        };
        Ok(Some((self.case)(&text)))
    }
}

/// Replaces each `$` and number with that one of `values`. Returns `None` if there is no such value.
fn fill_in(format: &str, values: &[&str]) -> Option<String> {
    let mut parts = format.split('$');
    let mut text = parts.next()?.to_owned();
    for part in parts {
        let (number, rest) = part.split_at(part.bytes().take_while(u8::is_ascii_digit).count());
        text = text + values.get(number.parse::<usize>().ok()?)? + rest;
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_applies_names_the_user() {
        let rules = [
            r"RULE:[1:$1@$0](.*@PARTNER\.COM)s/@.*//L",
            "RULE:[2:$1-$2](app-.*)s/[.]/_/g",
            "RULE:[1:$1@$0](raw@.*)",
            "DEFAULT",
        ];
        let rules = NameRules::parse(&rules.map(str::to_owned), "HOME.COM".to_owned()).unwrap();
        for (principal, user) in [
            ("Ann@PARTNER.COM", Some("ann")),
            ("app/a.b.c@OTHER.COM", Some("app-a_b_c")),
            ("kafka/host@HOME.COM", Some("kafka")),
            ("bob@OTHER.COM", None),
            ("raw@HOME.COM", None),
        ] {
            assert_eq!(rules.apply(principal).ok().as_deref(), user, "{principal}");
        }
        assert!(NameRules::parse(&["RULE:$1".to_owned()], String::new()).is_err());
    }
}
