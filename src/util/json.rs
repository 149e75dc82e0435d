//! Reading JSON whose shape is not known, or that may be long or cut short.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// A string's text. Any other value has none.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array's items. Any other value has none.
pub fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A string bare, null as nothing, and anything else as JSON.
pub fn scalar(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

/// The string under these keys. Nothing after it is read.
pub fn string_at(json: &[u8], keys: &[&str]) -> Option<String> {
    let mut found = None;
    let _ = MemberPath { keys, found: &mut found }
        .deserialize(&mut serde_json::Deserializer::from_slice(json));
    found
}

/// Calls `visit` with the text of each object in `array`, without holding a list of them. Anything
/// but an array of objects gives `malformed`.
pub fn for_each_object<E>(
    array: Option<&RawValue>,
    malformed: impl Fn() -> E,
    mut visit: impl FnMut(&str) -> Result<(), E>,
) -> Result<(), E> {
    let Some(array) = array else { return Ok(()) };
    let mut failure = None;
    let items = ItemVisitor(|item: &str| {
        failure = if item.starts_with('{') { visit(item).err() } else { Some(malformed()) };
        failure.is_none()
    });
    let outcome = serde_json::Deserializer::from_str(array.get()).deserialize_seq(items);
    failure.or_else(|| outcome.err().map(|_| malformed())).map_or(Ok(()), Err)
}

/// Visits an array's items for as long as the function returns true.
struct ItemVisitor<F>(F);

impl<'de, F: FnMut(&str) -> bool> Visitor<'de> for ItemVisitor<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element::<&RawValue>()?.is_some_and(|item| self.0(item.get())) {}
        Ok(())
    }
}

struct MemberPath<'a> {
    keys: &'a [&'a str],
    found: &'a mut Option<String>,
}

/// Whether a key is this one, which is told without copying it.
struct IsKey<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for MemberPath<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        if !self.keys.is_empty() {
            return input.deserialize_map(self);
        }
        *self.found = Some(serde::Deserialize::deserialize(input)?);
        Ok(())
    }
}

impl<'de> Visitor<'de> for MemberPath<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while map.next_key_seed(IsKey(self.keys[0]))? == Some(false) {
            map.next_value::<IgnoredAny>()?;
        }
        map.next_value_seed(MemberPath { keys: &self.keys[1..], found: self.found })
    }
}

impl<'de> DeserializeSeed<'de> for IsKey<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<bool, D::Error> {
        input.deserialize_str(self)
    }
}

impl Visitor<'_> for IsKey<'_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a key")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<bool, E> {
        Ok(key == self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_string_under_those_very_keys_is_found_however_the_text_ends() {
        let name = |json: &str| string_at(json.as_bytes(), &["metadata", "name"]);
        let decoys = r#"{"data": {"metadata": {"name": "x"}}, "name": "y", "metadata": {"labels": {"name": "z"}"#;
        assert_eq!(name(&format!(r#"{decoys}, "name": "a\u002db", "cu"#)).unwrap(), "a-b");
        for end in ["", "}}", r#", "name": "cut"#, r#", "name": 1}}"#, r#"}, "name": "x"}"#] {
            assert_eq!(name(&format!("{decoys}{end}")), None, "{end}");
        }
    }
}
