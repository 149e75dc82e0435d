//! kubectl's JSONPath. A library evaluates the standard's paths, and this adds what kubectl has
//! besides: templates, `range`, names with dashes or escaped dots, and unions of whole paths.

use std::str::{Chars, FromStr};

use jsonpath_rust::parser::model::JpQuery;
use jsonpath_rust::parser::parse_json_path;
use jsonpath_rust::query::js_path_process;
use serde_json::Value;

/// Parsing recurses, so the input is bounded.
const MAX_LENGTH: usize = 4096;
const MAX_BRACKETS: usize = 8;
/// Unions multiply, so the paths that they stand for are bounded too.
const MAX_ALTERNATIVES: usize = 64;

/// A query for each alternative of the path's unions.
#[derive(Clone)]
pub struct JsonPath(Vec<JpQuery>);

#[derive(Clone)]
pub struct Template(Vec<Part>);

#[derive(Clone)]
enum Part {
    Text(String),
    Values(JsonPath),
    JsonArray(JsonPath),
    Range(JsonPath, Template),
}

impl JsonPath {
    /// Also takes a path in braces, or without its first dot, as `--sort-by` and columns do.
    pub fn relaxed(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Self::parse(text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).unwrap_or(text))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let path = text.trim().trim_start_matches(['$', '@']);
        let dot = if path.starts_with(['.', '[']) { "" } else { "." };
        let standard = to_standard(&format!("{dot}{path}")).filter(|_| text.len() <= MAX_LENGTH);
        let queries = standard
            .and_then(|paths| paths.iter().map(|path| parse_json_path(path).ok()).collect());
        queries.map(Self).ok_or_else(|| format!("{text:?} is not a JSONPath"))
    }

    pub fn find<'a>(&self, root: &'a Value) -> Vec<&'a Value> {
        let found = self.0.iter().flat_map(|query| js_path_process(query, root)).flatten();
        found.map(|found| found.val()).collect()
    }

    /// The values as kubectl shows them: a string bare, and anything else as JSON.
    pub fn show(&self, root: &Value, separator: &str) -> String {
        let show = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        Vec::from_iter(self.find(root).into_iter().map(show)).join(separator)
    }
}

impl Template {
    /// Has each path show its values as one JSON array.
    pub fn with_json_values(self) -> Self {
        let convert = |part| match part {
            Part::Values(path) => Part::JsonArray(path),
            Part::Range(path, body) => Part::Range(path, body.with_json_values()),
            other => other,
        };
        Self(self.0.into_iter().map(convert).collect())
    }

    pub fn fill(&self, root: &Value) -> String {
        let fill = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Values(path) => path.show(root, " "),
            Part::JsonArray(path) => format!("{:#}\n", serde_json::json!(path.find(root))),
            Part::Range(path, body) => {
                path.find(root).into_iter().map(|item| body.fill(item)).collect()
            }
        };
        self.0.iter().map(fill).collect()
    }

    /// Reads parts up to the end of the text, or of the `range` that they are in.
    fn parse(rest: &mut &str, is_in_range: bool) -> Result<Self, String> {
        let is_path = |path: &&str| path.starts_with([' ', '.', '[', '$', '@']);
        let mut parts = Vec::new();
        while let Some((text, after)) = rest.split_once('{') {
            parts.push(Part::Text(text.into()));
            let action;
            (action, *rest) = split_action(after).ok_or("a { is not closed")?;
            parts.push(match action.trim() {
                "end" if is_in_range => return Ok(Self(parts)),
                "end" => return Err("an {end} has no {range}".into()),
                action if action.starts_with(['"', '\'']) => Part::Text(unquote(action)?),
                action => match action.strip_prefix("range").filter(is_path) {
                    Some(path) => Part::Range(JsonPath::parse(path)?, Self::parse(rest, true)?),
                    None => Part::Values(JsonPath::parse(action)?),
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

/// The standard's paths that together mean what `path` means to kubectl. Every name is quoted, so
/// `.labels.app\.kubernetes\.io/name` becomes `$["labels"]["app.kubernetes.io/name"]`.
fn to_standard(path: &str) -> Option<Vec<String>> {
    // Each result is one of `heads`, which differ in their unions, followed by `tail`.
    let mut heads = vec![String::from("$")];
    let mut tail = String::new();
    // Where the path starts in `tail` that a filter's comparison has on its left.
    let mut operand = None;
    let mut depth = 0_usize;
    let mut chars = path.chars();
    while let Some(c) = chars.next() {
        let rest = chars.as_str();
        let is_in_number = tail.ends_with(|c: char| c.is_ascii_digit());
        match c {
            '[' if !rest.trim_start().starts_with('?') => {
                let (union, after) = rest.split_once(']')?;
                chars = after.chars();
                match &union.split(',').map(subscript).collect::<Option<Vec<_>>>()?[..] {
                    [only] => tail += only,
                    several if several.len() * heads.len() <= MAX_ALTERNATIVES && depth == 0 => {
                        let tail = &std::mem::take(&mut tail);
                        let after_each =
                            |last| heads.iter().map(move |head| format!("{head}{tail}{last}"));
                        heads = several.iter().flat_map(after_each).collect();
                        operand = None;
                    }
                    _ => return None,
                }
                continue;
            }
            '"' | '\'' => tail += &Value::from(quoted(c, &mut chars)?).to_string(),
            '.' if rest.starts_with(is_in_name) && !is_in_number => {
                let descent = if tail.ends_with('.') { "." } else { "" };
                tail += &format!("{descent}{}", name(&mut chars, is_in_name)?);
            }
            // A dot with no name after it stands for the value itself.
            '.' if !tail.ends_with('.') && (rest.is_empty() || rest.starts_with('[')) => {}
            // To the standard a missing field differs from everything, while kubectl skips its object.
            '!' if let Some(start) = operand.take().filter(|_| rest.starts_with('=')) => {
                tail += &format!(" && {}!", &tail[start..]);
            }
            _ => {
                operand = if c == '@' { Some(tail.len()) } else { operand.filter(|_| c == ' ') };
                tail.push(c);
            }
        }
        depth = depth
            .saturating_add_signed(isize::from("[(".contains(c)) - isize::from("])".contains(c)));
        if depth > MAX_BRACKETS {
            return None;
        }
    }
    Some(heads.into_iter().map(|head| head + &tail).collect())
}

/// One member of a union. To kubectl, `['a.b']` is the path `.a.b`, and `[]` is `[0]`.
fn subscript(member: &str) -> Option<String> {
    let member = member.trim();
    let in_quotes = |quote| member.strip_prefix(quote)?.strip_suffix(quote);
    let Some(path) = in_quotes('\'').or_else(|| in_quotes('"')) else {
        return Some(format!("[{}]", if member.is_empty() { "0" } else { member }));
    };
    let mut chars = path.chars();
    let mut names = name(&mut chars, |c| c != '.')?;
    while chars.next().is_some() {
        names += &name(&mut chars, |c| c != '.')?;
    }
    Some(names)
}

/// Reads a name, in which a backslash escapes the next character, and quotes it in brackets.
fn name(chars: &mut Chars, is_in_name: fn(char) -> bool) -> Option<String> {
    let mut name = String::new();
    while chars.as_str().starts_with(is_in_name) {
        name.push(chars.next().filter(|c| *c != '\\').or_else(|| chars.next())?);
    }
    Some(format!("[{}]", Value::from(name)))
}

fn is_in_name(c: char) -> bool {
    !c.is_whitespace() && !".,[]()$@*=!<>&|".contains(c)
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
            (&format!("{{{}}}", "[0,1]".repeat(100)), "is not a JSONPath"),
            (&"{range .a}".repeat(100_000), "longer than"),
        ] {
            let error = template.parse::<Template>().err().unwrap();
            assert!(error.contains(cause), "{error}");
        }
    }
}
