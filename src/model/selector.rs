//! Label selectors in kubectl's notation. kube can match one but not parse one.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::str::FromStr;

use kube::core::{Expression, SelectorExt};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use super::Labels;

/// A label selector. The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, derive_more::Display)]
#[serde(try_from = "String", into = "String")]
pub struct Selector(kube::core::Selector);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a label requirement such as env=prod, env!=dev, env in (a,b), env or !env")]
pub struct InvalidSelector(String);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.matches(labels)
    }

    pub fn selects_all(&self) -> bool {
        self.0.selects_all()
    }

    /// Whether this repeats every requirement of `other`, and so selects nothing that `other` does
    /// not.
    pub fn narrows(&self, other: &Self) -> bool {
        let own = Vec::from_iter(self.0.clone());
        other.0.clone().into_iter().all(|requirement| own.contains(&requirement))
    }
}

impl FromStr for Selector {
    type Err = InvalidSelector;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let parts = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        parts
            .map(|part| expression(part.trim()).ok_or_else(|| InvalidSelector(part.into())))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

fn expression(text: &str) -> Option<Expression> {
    if let Some((head, values)) = text.strip_suffix(')').and_then(|t| t.split_once('(')) {
        let values: BTreeSet<_> = values.split(',').map(value).collect::<Option<_>>()?;
        return match head.trim_end().rsplit_once(' ')? {
            (name, "in") => Some(Expression::In(key(name)?, values)),
            (name, "notin") => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, other)) = text.split_once("!=") {
        return Some(Expression::NotEqual(key(name)?, value(other)?));
    }
    if let Some((name, same)) = text.split_once("==").or_else(|| text.split_once('=')) {
        return Some(Expression::Equal(key(name)?, value(same)?));
    }
    match text.strip_prefix('!') {
        Some(name) => key(name).map(Expression::DoesNotExist),
        None => key(text).map(Expression::Exists),
    }
}

pub fn is_label_key(text: &str) -> bool {
    text.splitn(2, '/').all(|part| !part.is_empty() && is_word(part))
}

fn key(text: &str) -> Option<String> {
    is_label_key(text.trim()).then(|| text.trim().into())
}

fn value(text: &str) -> Option<String> {
    is_word(text.trim()).then(|| text.trim().into())
}

fn is_word(text: &str) -> bool {
    text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

impl TryFrom<String> for Selector {
    type Error = InvalidSelector;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.to_string()
    }
}

impl JsonSchema for Selector {
    fn schema_name() -> Cow<'static, str> {
        "LabelSelector".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_matches_as_in_kubectl() {
        let labels = Labels::from([("env".into(), "prod".into()), ("a.io/b".into(), "".into())]);
        for (text, matches) in [
            ("", true),
            ("env=prod", true),
            ("env == prod , a.io/b", true),
            ("env!=prod", false),
            ("tier!=web", true),
            ("env in (dev, prod),!tier", true),
            ("env notin (dev,prod)", false),
            ("a.io/b=", true),
            ("tier", false),
        ] {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.matches(&labels), matches, "{text}");
        }
    }

    #[test]
    fn a_selector_narrows_one_whose_requirements_it_repeats() {
        let set: Selector = "env=prod,tier in (a,b)".parse().unwrap();
        let narrows = |text: &str| text.parse::<Selector>().unwrap().narrows(&set);
        assert!(narrows("tier in (b, a), region=eu, env==prod"));
        assert!(!narrows("env=prod") && !narrows("") && !narrows("env=dev,tier in (a,b)"));
    }

    #[test]
    fn a_malformed_selector_is_an_error_and_not_a_match_for_everything() {
        for text in ["env: prod", "=prod", "a=b,", "a in b", "a of (b)", "a/b/c", "!"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
