//! Bounded parsing of YAML and JSON that may hold credentials.
//!
//! serde and serde-saphyr quote their input in errors. Theirs stop here: a [`Malformed`] has a
//! position and fixed words only.

mod characters;
mod malformed;

use serde::Serialize;
use serde::de::DeserializeOwned;
pub use serde_saphyr::ser::Error as WriteError;
use serde_saphyr::{DuplicateKeyPolicy, Options};

pub use characters::{check_structure, check_values};
pub use malformed::Malformed;

/// The deepest nesting, which is several times that of any Kubernetes object with its managed
/// fields.
const MAX_DEPTH: usize = 64;
const MAX_ALIASES: usize = 1_000;
/// The most parser events in a kubeconfig, which is enough for a thousand contexts.
const MAX_EVENTS: usize = 50_000;
/// What all aliases together may expand to.
const MAX_ALIASED_EVENTS: usize = 50_000;
/// The text that they may expand to, which lets each alias stand for a CA.
const MAX_ALIASED_BYTES: usize = 4 << 20;

pub fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Malformed> {
    check_structure(text)?;
    serde_saphyr::from_str_multiple_with_options(text, lenient(text))
        .map_err(|error| Malformed::new(&error, text))
}

/// Parses the first document that is not empty, and like kubectl ignores what follows.
pub fn first_document<T: DeserializeOwned>(text: &str) -> Result<Option<T>, Malformed> {
    check_structure(text)?;
    let mut bytes = text.as_bytes();
    let mut options = lenient(text);
    options.budget.get_or_insert_default().max_events = MAX_EVENTS;
    let first = serde_saphyr::read_with_options(&mut bytes, options).next();
    first.transpose().map_err(|error| Malformed::new(&error, text))
}

pub fn write(value: &impl Serialize) -> Result<String, WriteError> {
    serde_saphyr::to_string(value)
}

/// Options for input that kubectl accepts. As there, the last of two equal keys wins, and `0644` is
/// octal.
fn lenient(text: &str) -> Options {
    let mut options = options(text);
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    options.legacy_octal_numbers = true;
    options
}

/// Limits under which parsing takes time and memory in proportion to the length of `text`.
pub fn options(text: &str) -> Options {
    let mut options = Options::default();
    options.with_snippet = false;
    options.emit_comments = false;
    options.non_finite_float_policy = serde_saphyr::NonFiniteFloatPolicy::AsString;
    options.alias_limits.max_total_replayed_events = MAX_ALIASED_EVENTS;
    let budget = options.budget.get_or_insert_default();
    budget.max_depth = MAX_DEPTH;
    budget.max_aliases = MAX_ALIASES;
    budget.max_recorded_anchor_events = MAX_ALIASED_EVENTS;
    let proportional = 8 * text.len() + MAX_ALIASED_EVENTS;
    budget.enforce_alias_anchor_ratio = false;
    budget.max_total_scalar_bytes = proportional + MAX_ALIASED_BYTES;
    budget.max_recorded_anchor_bytes = proportional;
    budget.max_anchors = proportional;
    budget.max_merge_keys = proportional;
    budget.max_events = proportional;
    budget.max_nodes = proportional;
    budget.max_documents = proportional;
    options
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::Value;

    use super::malformed::YamlProblem;
    use super::*;

    fn problem(text: &str) -> YamlProblem {
        documents::<Value>(text).unwrap_err().problem
    }

    #[test]
    fn nesting_is_bounded_in_both_styles() {
        assert_eq!(problem(&"[".repeat(100_000)), YamlProblem::TooDeep);
        assert_eq!(problem(&"- ".repeat(100_000)), YamlProblem::TooDeep);
    }

    #[test]
    fn aliases_cannot_multiply_the_input() {
        let mut laughs = String::from("a0: &a0 [x, x]\n");
        for i in 1..30 {
            laughs += &format!("a{i}: &a{i} [*a{0}, *a{0}]\n", i - 1);
        }
        assert!(matches!(problem(&laughs), YamlProblem::TooManyAliases | YamlProblem::TooLarge));
        let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(50));
        assert_eq!(problem(&wide), YamlProblem::TooLarge);
    }

    #[test]
    fn one_kubeconfig_has_a_fixed_budget() {
        let values = "a,".repeat(100_000);
        let anchors: String = (0..50).map(|n| format!("&a{n} [")).collect();
        for text in
            [format!("z: [{values}]"), format!("z: {anchors}{}{}", &values[..9000], "]".repeat(50))]
        {
            assert_eq!(first_document::<Value>(&text).unwrap_err().problem, YamlProblem::TooLarge);
        }
    }

    #[test]
    fn the_stated_number_of_aliases_may_each_stand_for_a_ca() {
        let aliases = |count| format!("a: &a {}\nb: [{}]", "x".repeat(4000), "*a,".repeat(count));
        assert!(first_document::<Value>(&aliases(MAX_ALIASES)).is_ok());
        assert_eq!(problem(&aliases(MAX_ALIASES + 1)), YamlProblem::TooManyAliases);
    }

    #[test]
    fn comments_have_no_limit_of_their_own() {
        let text = format!("a:\n{}- b", "# note\n".repeat(60_000));
        assert!(first_document::<Value>(&text).is_ok());
    }

    #[test]
    fn an_error_names_the_character_or_the_construct_and_quotes_no_value() {
        for (text, cause, line) in [
            ("a:\n\tb: hunter2", "tab", 2),
            ("a:\n  b: c\n\td: hunter2", "tab", 3),
            ("a:\u{a0}hunter2\nb: c", "no-break space", 1),
            ("a:\n  b:\u{a0}hunter2", "no-break space", 2),
            ("a:\n\u{a0}\u{a0}b: hunter2", "no-break space", 2),
            ("a:\n-\u{a0}b: hunter2", "no-break space", 2),
            ("a: 1\n\u{a0}\nb: hunter2", "no-break space", 2),
            ("{\"a\":\n\u{a0}\"hunter2\"}", "no-break space", 2),
            ("a: 1\n\u{200b}b: hunter2", "U+200B", 2),
            ("```yaml\na: hunter2\n```", "Markdown", 1),
            ("a: hunter2\n```\n", "Markdown", 2),
            ("a: \"hunter2\"# note", "separated from other tokens", 1),
            ("a: 1\nb: \"hunter2", "quote", 2),
            ("a: [hunter2", "bracket", 1),
            ("a: hunter2: b", "mapping values", 1),
            ("a: *hunter2", "anchor", 1),
            ("a: \"C:\\hunter2\"", "escape", 1),
            ("a: @hunter2", "@", 1),
            ("a:\n    b: 1\n  c: hunter2", "expected key", 3),
            ("a\0:\0 \0b\0\n\0", "UTF-8", 1),
        ] {
            let errors =
                [documents::<Value>(text).unwrap_err(), first_document::<Value>(text).unwrap_err()];
            for message in errors.map(|error| error.to_string()) {
                assert!(message.contains(cause), "{text:?}: {message}");
                assert!(message.contains(&format!("line {line}")), "{text:?}: {message}");
                assert!(!message.contains("hunter2"), "{message}");
            }
        }
    }

    #[test]
    fn a_no_break_space_inside_a_value_is_text() {
        let text =
            "a: Owner:\u{a0}team\nb: |\n  \u{a0}Note\u{a0}: x\n# \u{a0}\nc: \"\u{a0}\"\nd: x\u{a0}";
        assert!(documents::<Value>(text).is_ok());
        assert_eq!(check_values(text).unwrap_err().line, Some(6));
    }

    #[test]
    fn an_error_gives_the_line_and_never_the_text() {
        let error = documents::<BTreeMap<String, bool>>("a: true\nb: hunter2").unwrap_err();
        assert_eq!(error.to_string(), "a value has the wrong type (line 2)");
    }
}
