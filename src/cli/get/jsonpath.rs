//! kubectl's JSONPath. A library evaluates the standard's paths, and this adds what kubectl has
//! besides: templates, `range`, and names with dashes or escaped dots.

use std::str::{Chars, FromStr};

use jsonpath_rust::parser::model::JpQuery;
use jsonpath_rust::parser::parse_json_path;
use jsonpath_rust::query::js_path_process;
use serde_json::Value;

/// Parsing recurses, so the input is bounded.
const MAX_LENGTH: usize = 4096;
const MAX_BRACKETS: usize = 8;

#[derive(Clone)]
pub struct Path(JpQuery);

#[derive(Clone)]
pub struct Template(Vec<Part>);

#[derive(Clone)]
enum Part {
    Text(String),
    Values(Path),
    Range(Path, Template),
}

impl Path {
    /// Also takes a path in braces, or without its first dot, as `--sort-by` and columns do.
    pub fn relaxed(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Self::parse(text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).unwrap_or(text))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let path = text.trim().trim_start_matches(['$', '@']);
        let dot = if path.starts_with(['.', '[']) { "" } else { "." };
        let standard = to_standard(&format!("{dot}{path}")).filter(|_| text.len() <= MAX_LENGTH);
        let query = standard.and_then(|standard| parse_json_path(&standard).ok());
        query.map(Self).ok_or_else(|| format!("{text:?} is not a JSONPath"))
    }

    pub fn find<'a>(&self, root: &'a Value) -> Vec<&'a Value> {
        js_path_process(&self.0, root).into_iter().flatten().map(|found| found.val()).collect()
    }

    /// The values as kubectl shows them: a string bare, and anything else as JSON.
    pub fn show(&self, root: &Value, separator: &str) -> String {
        let show = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        Vec::from_iter(self.find(root).into_iter().map(show)).join(separator)
    }
}

impl Template {
    pub fn fill(&self, root: &Value) -> String {
        let fill = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Values(path) => path.show(root, " "),
            Part::Range(path, body) => {
                path.find(root).into_iter().map(|item| body.fill(item)).collect()
            }
        };
        self.0.iter().map(fill).collect()
    }

    /// Reads parts up to the end of the text, or of the `range` that they are in.
    fn parse(rest: &mut &str, is_in_range: bool) -> Result<Self, String> {
        let mut parts = Vec::new();
        while let Some((text, after)) = rest.split_once('{') {
            parts.push(Part::Text(text.into()));
            let action;
            (action, *rest) = split_action(after).ok_or("a { is not closed")?;
            parts.push(match action.trim() {
                "end" if is_in_range => return Ok(Self(parts)),
                "end" => return Err("an {end} has no {range}".into()),
                action if action.starts_with(['"', '\'']) => Part::Text(unquote(action)?),
                action => match action.strip_prefix("range ") {
                    Some(path) => Part::Range(Path::parse(path)?, Self::parse(rest, true)?),
                    None => Part::Values(Path::parse(action)?),
                },
            });
        }
        // As in kubectl, a range with no end runs to the end of the template.
        parts.push(Part::Text(std::mem::take(rest).into()));
        Ok(Self(parts))
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(mut text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("the template is longer than {MAX_LENGTH} bytes"));
        }
        Self::parse(&mut text, false)
    }
}

/// Splits the text after a `{` at its `}`.
fn split_action(text: &str) -> Option<(&str, &str)> {
    let mut chars = text.chars();
    loop {
        let rest = chars.as_str();
        match chars.next()? {
            '}' => return Some((&text[..text.len() - rest.len()], chars.as_str())),
            quote @ ('"' | '\'') => drop(quoted(quote, &mut chars)?),
            _ => {}
        }
    }
}

fn unquote(literal: &str) -> Result<String, String> {
    let mut chars = literal.chars();
    let text = chars.next().and_then(|quote| quoted(quote, &mut chars));
    text.filter(|_| chars.as_str().is_empty()).ok_or_else(|| format!("{literal} is not one string"))
}

/// Reads a string up to its closing quote.
fn quoted(quote: char, chars: &mut Chars) -> Option<String> {
    let mut text = String::new();
    loop {
        text.push(match chars.next()? {
            c if c == quote => return Some(text),
            '\\' => match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                other => other,
            },
            c => c,
        });
    }
}

/// Quotes every name, so that `.labels.app\.kubernetes\.io/name` becomes
/// `$["labels"]["app.kubernetes.io/name"]`.
fn to_standard(path: &str) -> Option<String> {
    let is_in_name = |c: char| !c.is_whitespace() && !".,[]()$@*=!<>&|".contains(c);
    let mut standard = String::from("$");
    let mut depth = 0_usize;
    let mut chars = path.chars();
    while let Some(c) = chars.next() {
        let is_in_number = standard.ends_with(|c: char| c.is_ascii_digit());
        match c {
            '"' | '\'' => standard += &Value::from(quoted(c, &mut chars)?).to_string(),
            '.' if chars.as_str().starts_with(is_in_name) && !is_in_number => {
                let mut name = String::new();
                while chars.as_str().starts_with(is_in_name) {
                    name.push(chars.next().filter(|c| *c != '\\').or_else(|| chars.next())?);
                }
                let descent = if standard.ends_with('.') { "." } else { "" };
                standard += &format!("{descent}[{}]", Value::from(name));
            }
            // A dot with no name after it stands for the value itself.
            '.' if !standard.ends_with('.')
                && (chars.as_str().is_empty() || chars.as_str().starts_with('[')) => {}
            _ => standard.push(c),
        }
        depth = depth
            .saturating_add_signed(isize::from("[(".contains(c)) - isize::from("])".contains(c)));
        if depth > MAX_BRACKETS {
            return None;
        }
    }
    Some(standard)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The integration tests compare valid templates with kubectl.
    #[test]
    fn a_mistake_is_named() {
        let nested = format!("{{.a[?{}@.b{}]}}", "(".repeat(500), ")".repeat(500));
        for (template, cause) in [
            ("{.a", "not closed"),
            ("{\"a}", "not closed"),
            ("{end}", "has no {range}"),
            ("{.a[}", "is not a JSONPath"),
            ("{.a\\}", "is not a JSONPath"),
            ("{'a' 'b'}", "is not one string"),
            (&nested, "is not a JSONPath"),
            (&"{range .a}".repeat(100_000), "longer than"),
        ] {
            let error = template.parse::<Template>().err().unwrap();
            assert!(error.contains(cause), "{error}");
        }
    }
}
