//! `--sort-by`, in kubectl's order.

use std::cmp::Ordering;

use serde_json::Value;

use super::jsonpath::JsonPath;
use crate::cli::Fallible;

const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

#[derive(PartialEq, PartialOrd)]
enum SortKey {
    Missing,
    /// A number, or a quantity such as `500Mi`. It is never NaN.
    Number(f64),
    Text(String),
}

/// Sorts by a field of each item's object. Equal items keep their order.
pub fn by_field<T>(
    items: Vec<T>,
    field: &JsonPath,
    object: impl Fn(&T) -> &Value,
) -> Fallible<Vec<T>> {
    let key = |item: &T| SortKey::of(field.find(object(item)).first().unwrap_or(&&Value::Null));
    let mut keyed = Vec::from_iter(items.into_iter().map(|item| (key(&item), item)));
    if !keyed.is_empty() && keyed.iter().all(|(key, _)| *key == SortKey::Missing) {
        return Err("no object has the field that --sort-by names".into());
    }
    keyed.sort_by(|(a, _), (b, _)| a.partial_cmp(b).unwrap_or(Ordering::Equal));
    Ok(keyed.into_iter().map(|(_, item)| item).collect())
}

impl SortKey {
    fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Missing,
            Value::Number(number) => number.as_f64().map_or(Self::Missing, Self::Number),
            Value::String(text) => {
                quantity(text).map_or_else(|| Self::Text(text.clone()), Self::Number)
            }
            other => Self::Text(other.to_string()),
        }
    }
}

fn quantity(text: &str) -> Option<f64> {
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power =
        |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|at| at as i32);
    let decimal = power(&DECIMAL_SUFFIXES).map(|power| 1000_f64.powi(power - 3));
    let factor = decimal.or_else(|| power(&BINARY_SUFFIXES).map(|power| 1024_f64.powi(power)))?;
    Some(number.parse::<f64>().ok()? * factor)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn numbers_quantities_and_names_are_sorted_in_kubectls_order() {
        let sorted = json!([null, "250m", 2, "1k", "1Ki", "999Mi", "1Gi", "NaN", "a10", "a9", "b"]);
        let sorted = sorted.as_array().unwrap();
        let reversed = Vec::from_iter(sorted.iter().rev().cloned());
        assert_eq!(
            &by_field(reversed, &JsonPath::relaxed(".").unwrap(), |value| value).unwrap(),
            sorted
        );
    }
}
