//! Why a text is not read, in fixed words.

use std::fmt;

use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::ErrorKind;
use serde_saphyr::{Error, ExternalMessageSource};

use super::{MAX_ALIASED_BYTES, MAX_ALIASED_EVENTS, MAX_ALIASES, MAX_DEPTH};
use crate::util::text::is_odd_space;

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed {
    pub(super) problem: YamlProblem,
    pub line: Option<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum YamlProblem {
    #[error("it is not valid YAML or JSON: {0}")]
    Syntax(String),
    #[error(
        "it has a no-break space or another invisible character (U+{:04X}), as text from a web page \
         may; type a plain space in its place",
        u32::from(*.0)
    )]
    OddSpace(char),
    #[error("a value has the wrong type")]
    WrongType,
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("it has too many YAML aliases; the limit is {MAX_ALIASES}")]
    TooManyAliases,
    #[error(
        "it has too many values, or YAML aliases that expand to too much; the limits are \
         {MAX_ALIASED_EVENTS} values and {} MiB",
        MAX_ALIASED_BYTES >> 20
    )]
    TooLarge,
}

impl Malformed {
    pub fn new(error: &Error, text: &str) -> Self {
        let mut problem = YamlProblem::new(error.without_snippet());
        let line = error.location().map(|at| at.line());
        if let YamlProblem::Syntax(words) = &mut problem {
            words.extend(nearest_unseen_character(text, line.unwrap_or(1)));
        }
        Self { problem, line }
    }

    pub fn is_bad_syntax(&self) -> bool {
        matches!(self.problem, YamlProblem::Syntax(_))
    }

    /// Whether the cause holds whatever the text was meant to be.
    pub fn is_certain(&self) -> bool {
        !self.is_bad_syntax() && self.problem != YamlProblem::WrongType
    }

    /// The message without its line.
    pub fn cause(&self) -> String {
        self.problem.to_string()
    }
}

impl YamlProblem {
    fn new(error: &Error) -> Self {
        match error {
            Error::AliasError { error, .. } => Self::new(error),
            Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => Self::TooDeep,
            Error::Budget { breach: BudgetBreach::Aliases { .. }, .. } => Self::TooManyAliases,
            Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => Self::TooLarge,
            Error::AliasReplayStackDepthExceeded { .. } => Self::TooDeep,
            Error::ExternalMessage { source, .. } => match &**source {
                ExternalMessageSource::Parser(error) => Self::of_syntax(error.kind()),
                _ => Self::of_syntax(&ErrorKind::UnexpectedCharacter { character: ' ' }),
            },
            Error::UnknownAnchor { .. } | Error::RecursiveReferencesRequireWeakTypes { .. } => {
                Self::of_syntax(&ErrorKind::UnknownAnchor)
            }
            Error::MergeValueNotMapOrSeqOfMaps { .. } => {
                Self::Syntax("the merge key << needs keys and values to merge".into())
            }
            Error::Eof { .. } => Self::of_syntax(&ErrorKind::UnexpectedEof),
            Error::FoldedBlockScalarMustIndentContent { .. } | Error::IndentationError { .. } => {
                Self::of_syntax(&ErrorKind::InvalidIndentation)
            }
            _ => Self::WrongType,
        }
    }

    /// The parser's own words. Only those for an unexpected character quote the text.
    fn of_syntax(kind: &ErrorKind) -> Self {
        Self::Syntax(match kind {
            ErrorKind::RecursionLimitExceeded => return Self::TooDeep,
            ErrorKind::UnexpectedCharacter { character: '`' } => {
                "a backtick starts a value; quote it, or remove the fence of a Markdown block"
                    .into()
            }
            ErrorKind::UnexpectedCharacter { character } if !character.is_ascii_punctuation() => {
                "unexpected character".into()
            }
            kind => kind.to_string(),
        })
    }
}

/// Names a character that an editor does not show, since the parser's words leave the reader looking
/// at a line that seems right.
fn nearest_unseen_character(text: &str, error_line: u64) -> Option<String> {
    let name = |c: char| match c {
        '\t' => Some("a tab"),
        _ if c.is_ascii_control() && !c.is_whitespace() => {
            Some("a control character, so remove that or save the file as UTF-8")
        }
        _ => is_odd_space(c).then_some("a no-break space or another invisible character"),
    };
    let found =
        text.lines().zip(1u64..).filter_map(|(line, at)| Some((line.chars().find_map(name)?, at)));
    let (name, at) = found.min_by_key(|(_, at)| at.abs_diff(error_line))?;
    Some(format!(", and line {at} has {name}"))
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{} (line {line})", self.problem),
            None => self.problem.fmt(f),
        }
    }
}

impl std::error::Error for Malformed {}
