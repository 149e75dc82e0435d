//! The values of `--output`.

use std::str::FromStr;

use super::jsonpath::{Path, Template};

#[derive(Clone)]
pub enum Format {
    Wide,
    Json,
    Yaml,
    Name,
    JsonPath(Template),
    /// Each column's heading, and where its value is.
    Columns(Vec<(String, Path)>),
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let column = |spec: &str| {
            let (heading, path) =
                spec.split_once(':').ok_or("write each column as HEADING:.path")?;
            Ok::<_, String>((heading.to_owned(), Path::relaxed(path)?))
        };
        match text.split_once('=').unwrap_or((text, "")) {
            ("wide", "") => Ok(Self::Wide),
            ("json", "") => Ok(Self::Json),
            ("yaml", "") => Ok(Self::Yaml),
            ("name", "") => Ok(Self::Name),
            ("jsonpath", template) if !template.is_empty() => template.parse().map(Self::JsonPath),
            ("custom-columns", specs) => specs.split(',').map(column).collect::<Result<_, _>>().map(Self::Columns),
            _ => Err("expected wide, json, yaml, name, jsonpath=TEMPLATE or custom-columns=HEADING:.path,...".into()),
        }
    }
}
