//! Durations and sizes as operators write them.

use std::borrow::Cow;
use std::time::Duration;

use crate::model::InvalidValue;
use jiff::SignedDuration;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A duration that must not be zero.
pub type Timeout = Span<1>;
/// A duration for which zero means "not at all".
pub type Grace = Span<0>;

/// A duration such as `500ms`, `30s` or `1h30m`. It is at most 720 hours, so that adding it to the
/// current time cannot overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span<const MIN_MILLIS: u64>(Duration);

/// A number of bytes, such as `4096`, `64Ki` or `3MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size<const MAX_GIB: usize = 2>(usize);

impl<const MIN_MILLIS: u64> Span<MIN_MILLIS> {
    const MAX: Duration = Duration::from_hours(720);

    pub const fn secs(secs: u64) -> Self {
        Self(Duration::from_secs(secs))
    }

    pub const fn millis(millis: u64) -> Self {
        Self(Duration::from_millis(millis))
    }

    pub fn get(self) -> Duration {
        self.0
    }
}

impl<const MIN_MILLIS: u64> TryFrom<String> for Span<MIN_MILLIS> {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        let parsed = match text.as_str() {
            "0" => SignedDuration::ZERO,
            text => text
                .parse()
                .map_err(|_| InvalidValue::new(text, "a duration such as 500ms, 30s or 1h30m"))?,
        };
        Duration::try_from(parsed)
            .ok()
            .filter(|span| (Duration::from_millis(MIN_MILLIS)..=Self::MAX).contains(span))
            .map(Self)
            .ok_or_else(|| InvalidValue::new(&text, format!("between {MIN_MILLIS}ms and 720h")))
    }
}

impl<const MIN_MILLIS: u64> From<Span<MIN_MILLIS>> for String {
    fn from(span: Span<MIN_MILLIS>) -> Self {
        let span = SignedDuration::try_from(span.0).unwrap_or(SignedDuration::MAX);
        format!("{span:#}").replace(' ', "")
    }
}

impl<const MIN_MILLIS: u64> JsonSchema for Span<MIN_MILLIS> {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "string", "examples": ["30s", "1h30m"]}, {"const": 0}]})
    }
}

const SIZE_UNITS: [(&str, usize); 3] = [("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)];

impl<const MAX_GIB: usize> Size<MAX_GIB> {
    pub const fn kib(count: usize) -> Self {
        Self(count << 10)
    }

    pub const fn mib(count: usize) -> Self {
        Self(count << 20)
    }

    pub fn get(self) -> usize {
        self.0
    }
}

impl<const MAX_GIB: usize> TryFrom<String> for Size<MAX_GIB> {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        let bare = text.strip_suffix('B').unwrap_or(&text);
        let (count, unit) = SIZE_UNITS
            .iter()
            .find_map(|(suffix, unit)| Some((bare.strip_suffix(suffix)?, *unit)))
            .unwrap_or((bare, 1));
        let bytes = count.trim().parse().ok().and_then(|n| unit.checked_mul(n));
        bytes.filter(|bytes| (1..=MAX_GIB << 30).contains(bytes)).map(Self).ok_or_else(|| {
            InvalidValue::new(&text, format!("a size from 1 to {MAX_GIB}Gi, such as 4096 or 3Mi"))
        })
    }
}

impl<const MAX_GIB: usize> From<Size<MAX_GIB>> for String {
    fn from(Size(bytes): Size<MAX_GIB>) -> Self {
        match SIZE_UNITS.iter().find(|(_, unit)| bytes % unit == 0) {
            Some((suffix, unit)) => format!("{}{suffix}", bytes / unit),
            None => bytes.to_string(),
        }
    }
}

impl<const MAX_GIB: usize> JsonSchema for Size<MAX_GIB> {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "integer"], "examples": ["64Ki", "3Mi", 4096]})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_stay_in_range() {
        let timeout = |text: &str| Timeout::try_from(text.to_owned()).ok();
        assert_eq!(timeout("1m30s"), Some(Timeout::secs(90)));
        assert_eq!(String::from(Timeout::secs(90)), "1m30s");
        for text in ["30", "0", "0s", "-1s", "721h", "soon"] {
            assert_eq!(timeout(text), None, "{text}");
        }
        assert_eq!(Grace::try_from("0".to_owned()), Ok(Grace::secs(0)));
    }

    #[test]
    fn sizes_take_binary_units() {
        let size = |text: &str| <Size>::try_from(text.to_owned()).ok();
        assert_eq!(size("3MiB"), Some(Size::mib(3)));
        assert_eq!(size("4096"), Some(Size::kib(4)));
        assert_eq!(String::from(<Size>::kib(2048)), "2Mi");
        for text in ["0", "3M", "3Gi", "99999999999999999999Ki", ""] {
            assert_eq!(size(text), None, "{text}");
        }
    }
}
