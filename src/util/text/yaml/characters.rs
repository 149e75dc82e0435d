//! Characters that look right in an editor and mean something else to YAML.
//!
//! A no-break space is a letter to the parser. So a line that is indented with them can be valid, and
//! put its key in another place with no error.

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::malformed::{Malformed, YamlProblem};
use crate::util::text::is_odd_space;

/// Where an unquoted scalar stands.
enum Position {
    Key,
    /// It is a value on its key's line.
    BesideKey,
    /// It is a value on a line of its own, which may have been meant as a key and its value.
    Alone,
}

/// Refuses an odd space in a key, or in place of the space after a key's colon or a list's dash.
pub fn check_structure(text: &str) -> Result<(), Malformed> {
    check_unquoted(text, |scalar, position| match position {
        Position::Key => scalar.chars().find(|c| is_odd_space(*c)),
        Position::BesideKey => before_quote(scalar),
        Position::Alone => {
            after_indicator(scalar.trim_start_matches(is_odd_space)).or(before_quote(scalar))
        }
    })
}

/// Refuses an odd space at either end of an unquoted value.
pub fn check_values(text: &str) -> Result<(), Malformed> {
    check_unquoted(text, |scalar, _| {
        scalar.chars().next().into_iter().chain(scalar.chars().last()).find(|c| is_odd_space(*c))
    })
}

/// An odd space that follows a leading `-` or `word:`.
fn after_indicator(text: &str) -> Option<char> {
    let (head, _) = text.split_once(|c| c == ' ' || is_odd_space(c))?;
    let space = text[head.len()..].chars().next().filter(|c| is_odd_space(*c))?;
    (head == "-" || head.ends_with(':')).then_some(space)
}

/// An odd space before an opening quote, which makes the quotes part of the value.
fn before_quote(scalar: &str) -> Option<char> {
    let is_quoted = scalar.trim_start_matches(is_odd_space).starts_with(['"', '\'']);
    scalar.chars().next().filter(|c| is_quoted && is_odd_space(*c))
}

/// Gives `find` each unquoted scalar. A syntax error is left to the caller.
fn check_unquoted(
    text: &str,
    find: impl Fn(&str, Position) -> Option<char>,
) -> Result<(), Malformed> {
    if text.is_ascii() || !text.contains(is_odd_space) {
        return Ok(());
    }
    // For each open collection, whether a key comes next. A list has `None`.
    let mut open: Vec<Option<bool>> = Vec::new();
    let mut key_line = None;
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let is_key = open.last() == Some(&Some(true));
        let line = span.start.line();
        let position = match is_key {
            true => Position::Key,
            false if key_line == Some(line) => Position::BesideKey,
            false => Position::Alone,
        };
        if is_key {
            key_line = Some(line);
        }
        match &event {
            Event::Scalar(scalar, ScalarStyle::Plain, ..) => {
                if let Some(odd) = find(scalar, position) {
                    let line = line.try_into().ok();
                    return Err(Malformed { problem: YamlProblem::OddSpace(odd), line });
                }
            }
            Event::Scalar(..) | Event::Alias(_) => {}
            Event::MappingStart(..) => {
                open.push(Some(true));
                continue;
            }
            Event::SequenceStart(..) => {
                open.push(None);
                continue;
            }
            Event::MappingEnd | Event::SequenceEnd => open.truncate(open.len().saturating_sub(1)),
            _ => continue,
        }
        if let Some(Some(key_is_next)) = open.last_mut() {
            *key_is_next = !*key_is_next;
        }
    }
    Ok(())
}
