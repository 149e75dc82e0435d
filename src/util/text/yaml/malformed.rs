//! Why a text is not read, in fixed words.

use std::fmt;

use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::ErrorKind;
use serde_saphyr::{Error, ExternalMessageSource};

use super::{MAX_ALIASED_BYTES, MAX_ALIASED_EVENTS, MAX_ALIASES, MAX_DEPTH, characters};

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed {
    pub(super) problem: Problem,
    pub line: Option<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Problem {
    #[error("it is not valid YAML or JSON: {0}")]
    Syntax(&'static str),
    #[error("it is not valid YAML or JSON: a value that starts with {0} needs quotes")]
    ReservedStart(char),
    #[error("it has a tab where YAML needs spaces")]
    Tab,
    #[error(
        "it has a no-break space or another invisible character (U+{:04X}), as text from a web page \
         may; type a plain space in its place",
        u32::from(*.0)
    )]
    OddSpace(char),
    #[error("it has the fence of a Markdown code block; remove the fence's lines")]
    Fence,
    #[error(
        "it has a control character (U+{:04X}); remove that, or save the file as UTF-8",
        u32::from(*.0)
    )]
    Control(char),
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
        let problem = Problem::new(error.without_snippet());
        let plain = Self { problem, line: error.location().map(|at| at.line()) };
        match plain.is_bad_syntax() {
            true => characters::behind_error(text, plain.line).unwrap_or(plain),
            false => plain,
        }
    }

    pub fn is_bad_syntax(&self) -> bool {
        matches!(self.problem, Problem::Syntax(_) | Problem::ReservedStart(_) | Problem::Tab)
    }

    /// Whether the cause holds whatever the text was meant to be.
    pub fn is_certain(&self) -> bool {
        !self.is_bad_syntax() && self.problem != Problem::WrongType
    }

    /// The message without its line.
    pub fn cause(&self) -> String {
        self.problem.to_string()
    }
}

impl Problem {
    fn new(error: &Error) -> Self {
        match error {
            Error::AliasError { error, .. } => Self::new(error),
            Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => Self::TooDeep,
            Error::Budget { breach: BudgetBreach::Aliases { .. }, .. } => Self::TooManyAliases,
            Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => Self::TooLarge,
            Error::AliasReplayStackDepthExceeded { .. } => Self::TooDeep,
            Error::ExternalMessage { source, .. } => match &**source {
                ExternalMessageSource::Parser(error) => Self::of_syntax(error.kind()),
                _ => Self::Syntax(UNKNOWN),
            },
            Error::UnknownAnchor { .. } | Error::RecursiveReferencesRequireWeakTypes { .. } => {
                Self::of_syntax(&ErrorKind::UnknownAnchor)
            }
            Error::MergeValueNotMapOrSeqOfMaps { .. } => {
                Self::Syntax("the merge key << needs keys and values to merge")
            }
            Error::Eof { .. } => Self::of_syntax(&ErrorKind::UnexpectedEof),
            Error::FoldedBlockScalarMustIndentContent { .. } | Error::IndentationError { .. } => {
                Self::of_syntax(&ErrorKind::InvalidIndentation)
            }
            _ => Self::WrongType,
        }
    }

    fn of_syntax(kind: &ErrorKind) -> Self {
        use ErrorKind::*;
        Self::Syntax(match kind {
            RecursionLimitExceeded => return Self::TooDeep,
            TabNotAllowed
            | TabInBlockIndentation
            | TabAtBlockScalarStart
            | TabInIndentation
            | TabInPlainScalar
            | InvalidBlockEntryWhitespace
            | InvalidMappingValueWhitespace => {
                return Self::Tab;
            }
            UnexpectedCharacter { character } if character.is_ascii_punctuation() => {
                return Self::ReservedStart(*character);
            }
            BomInsideDocument => return Self::OddSpace('\u{feff}'),
            CommentNotSeparated => "a comment needs a space before its #",
            CommentInterceptedScalar => "a comment interrupts a value that goes on below it",
            UnclosedQuotedScalar | DocumentIndicatorInQuotedScalar | InvalidQuotedScalarIndent => {
                "a quote is not closed"
            }
            InvalidTrailingSingleQuotedScalar | InvalidTrailingDoubleQuotedScalar => {
                "text follows a closing quote"
            }
            UnknownQuotedScalarEscape
            | InvalidQuotedScalarHexEscape
            | InvalidUnicodeEscape
            | InvalidLowSurrogateHexEscape
            | InvalidLowSurrogate
            | MissingLowSurrogate
            | UnpairedLowSurrogate => {
                "a backslash in double quotes starts no valid escape; use single quotes"
            }
            UnexpectedEofFlowSequence
            | UnexpectedEofFlowMapping
            | UnexpectedEofImplicitFlowMapping
            | UnclosedFlowCollection { .. } => "a bracket or a brace is not closed",
            MisplacedFlowCollectionEnd | MismatchedFlowCollectionEnd { .. } => {
                "a bracket or a brace closes nothing"
            }
            ExpectedFlowMappingSeparator | ExpectedFlowSequenceSeparator => {
                "a comma, or a closing bracket or brace, is missing"
            }
            MappingValueNotAllowed
            | MappingKeyNotAllowed
            | InvalidColonPlacement
            | FlowMappingValueAdjacentCollection => {
                "a colon stands where no key can; check the indentation, or quote the value"
            }
            SimpleKeyExpected | InvalidSimpleKey => {
                "a line has no key and colon; a long value may have been wrapped"
            }
            InvalidIndentation
            | InvalidBlockScalarIndent
            | InvalidFlowScalarIndent
            | ExpectedBlockMappingKey
            | ExpectedBlockSequenceEntry => "a line's indentation fits none of the lines above it",
            BlockEntryInFlowCollection
            | BlockSequenceEntryNotAllowed
            | PlainScalarStartsWithDashFlowIndicator => "a dash stands where no list entry can",
            UnknownAnchor | MissingAnchorOrAliasName => {
                "an alias has no anchor; a value that starts with * or & needs quotes"
            }
            UndeclaredTagHandle
            | ExpectedTagBang
            | InvalidGlobalTagCharacter
            | InvalidTagTerminator
            | MissingTagUri
            | UnclosedVerbatimTag
            | InvalidTagEscape => {
                return Self::ReservedStart('!');
            }
            ZeroBlockScalarIndent | InvalidBlockScalarHeader => "text follows a | or a >",
            ExpectedNodeContent => "a value is missing",
            ExpectedDocumentStart | InvalidDocumentEnd => "text follows the end of the document",
            UnexpectedEof | UnexpectedEofBlockSequence | UnexpectedEofBlockMapping => {
                "it ends too soon"
            }
            DuplicateVersionDirective
            | UnsupportedYamlMajorVersion
            | DuplicateTagDirective
            | MissingDocumentEndBeforeDirective
            | InvalidDirectiveTerminator
            | MissingDirectiveName
            | InvalidDirectiveName
            | MissingYamlVersion => "a line that starts with % is not a valid directive",
            _ => UNKNOWN,
        })
    }
}

const UNKNOWN: &str = "a character stands where YAML allows none of its kind";

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{} (line {line})", self.problem),
            None => self.problem.fmt(f),
        }
    }
}
