//! Bounded parsing of YAML and JSON that may hold credentials.
//!
//! serde and serde-saphyr quote their input in errors. Theirs stop here: a [`Malformed`] has a
//! position and fixed words only.

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_saphyr::budget::BudgetBreach;
pub use serde_saphyr::ser::Error as WriteError;
use serde_saphyr::{DuplicateKeyPolicy, Error, Options};

/// The deepest nesting, which is several times that of any Kubernetes object with its managed
/// fields.
const MAX_DEPTH: usize = 64;
const MAX_ALIASES: usize = 1_000;
/// The most parser events in a kubeconfig, which is enough for a thousand contexts.
const MAX_EVENTS: usize = 50_000;
/// What all aliases together may expand to.
const MAX_ALIASED_EVENTS: usize = 50_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed {
    problem: Problem,
    line: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
enum Problem {
    Syntax,
    WrongType,
    TooDeep,
    TooManyAliases,
    TooLarge,
}

pub fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Malformed> {
    serde_saphyr::from_str_multiple_with_options(text, lenient(text))
        .map_err(|error| Malformed::new(&error))
}

/// Parses the first document that is not empty, and like kubectl ignores what follows.
pub fn first_document<T: DeserializeOwned>(text: &str) -> Result<Option<T>, Malformed> {
    let mut bytes = text.as_bytes();
    let mut options = lenient(text);
    options.budget.get_or_insert_default().max_events = MAX_EVENTS;
    let first = serde_saphyr::read_with_options(&mut bytes, options).next();
    first.transpose().map_err(|error| Malformed::new(&error))
}

pub fn write(value: &impl Serialize) -> Result<String, WriteError> {
    serde_saphyr::to_string(value)
}

/// Options for input that kubectl accepts. As there, the last of two equal keys wins.
fn lenient(text: &str) -> Options {
    let mut options = options(text);
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    options
}

/// Limits under which parsing takes time and memory in proportion to the length of `text`.
pub fn options(text: &str) -> Options {
    let mut options = Options::default();
    options.with_snippet = false;
    options.non_finite_float_policy = serde_saphyr::NonFiniteFloatPolicy::AsString;
    options.alias_limits.max_total_replayed_events = MAX_ALIASED_EVENTS;
    let budget = options.budget.get_or_insert_default();
    budget.max_depth = MAX_DEPTH;
    budget.max_aliases = MAX_ALIASES;
    budget.max_recorded_anchor_events = MAX_ALIASED_EVENTS;
    let proportional = 8 * text.len() + MAX_ALIASED_EVENTS;
    budget.max_total_scalar_bytes = proportional;
    budget.max_recorded_anchor_bytes = proportional;
    budget.max_events = proportional;
    budget.max_nodes = proportional;
    budget.max_documents = proportional;
    options
}

impl Malformed {
    pub fn new(error: &Error) -> Self {
        Self {
            problem: Problem::new(error.without_snippet()),
            line: error.location().map(|at| at.line()),
        }
    }

    pub fn is_bad_syntax(&self) -> bool {
        self.problem == Problem::Syntax
    }

    pub fn exceeds_a_limit(&self) -> bool {
        !matches!(self.problem, Problem::Syntax | Problem::WrongType)
    }
}

impl Problem {
    fn new(error: &Error) -> Self {
        match error {
            Error::AliasError { error, .. } => Self::new(error),
            Error::Budget { breach, .. } => match breach {
                BudgetBreach::Depth { .. } => Self::TooDeep,
                BudgetBreach::Aliases { .. } | BudgetBreach::AliasAnchorRatio { .. } => {
                    Self::TooManyAliases
                }
                _ => Self::TooLarge,
            },
            Error::AliasReplayLimitExceeded { .. } => Self::TooManyAliases,
            // The scanner meets its own limit on brackets before the budget sees them.
            Error::ExternalMessage { msg, .. } if msg.contains("recursion limit") => Self::TooDeep,
            Error::Unexpected { .. }
            | Error::InvalidScalar { .. }
            | Error::NullIntoString { .. }
            | Error::SerdeInvalidType { .. }
            | Error::SerdeInvalidValue { .. } => Self::WrongType,
            _ => Self::Syntax,
        }
    }
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.problem {
            Problem::Syntax => write!(f, "it is not valid YAML or JSON"),
            Problem::WrongType => write!(f, "a value has the wrong type"),
            Problem::TooDeep => write!(f, "it is nested more than {MAX_DEPTH} levels deep"),
            Problem::TooManyAliases => write!(f, "it has too many YAML aliases"),
            Problem::TooLarge => {
                write!(f, "it has too many values, or YAML aliases that expand to too much")
            }
        }?;
        match self.line {
            Some(line) => write!(f, " (line {line})"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::Value;

    use super::*;

    fn problem(text: &str) -> Problem {
        documents::<Value>(text).unwrap_err().problem
    }

    #[test]
    fn nesting_is_bounded_in_both_styles() {
        assert_eq!(problem(&"[".repeat(100_000)), Problem::TooDeep);
        assert_eq!(problem(&"- ".repeat(100_000)), Problem::TooDeep);
    }

    #[test]
    fn aliases_cannot_multiply_the_input() {
        let mut laughs = String::from("a0: &a0 [x, x]\n");
        for i in 1..30 {
            laughs += &format!("a{i}: &a{i} [*a{0}, *a{0}]\n", i - 1);
        }
        assert!(matches!(problem(&laughs), Problem::TooManyAliases | Problem::TooLarge));
        let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(50));
        assert_eq!(problem(&wide), Problem::TooLarge);
    }

    #[test]
    fn one_kubeconfig_has_a_fixed_budget() {
        let values = "a,".repeat(100_000);
        let anchors: String = (0..50).map(|n| format!("&a{n} [")).collect();
        for text in
            [format!("z: [{values}]"), format!("z: {anchors}{}{}", &values[..9000], "]".repeat(50))]
        {
            assert_eq!(first_document::<Value>(&text).unwrap_err().problem, Problem::TooLarge);
        }
    }

    #[test]
    fn an_error_gives_the_line_and_never_the_text() {
        let error = documents::<BTreeMap<String, bool>>("a: true\nb: hunter2").unwrap_err();
        assert_eq!(error.to_string(), "a value has the wrong type (line 2)");
    }
}
