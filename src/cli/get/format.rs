//! The values of `--output`.

use std::str::FromStr;

use super::jsonpath::{JsonPath, Template};
use crate::util::text;

const MAX_FILE: usize = 64 << 10;

#[derive(Clone)]
pub enum GetFormat {
    Wide,
    Json,
    Yaml,
    Name,
    JsonPath(Template),
    /// Each column's heading, and where its value is.
    Columns(Vec<(String, JsonPath)>),
}

impl FromStr for GetFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let column = |spec: &str| {
            let (heading, path) =
                spec.split_once(':').ok_or("write each column as HEADING:.path")?;
            Ok::<_, String>((heading.to_owned(), JsonPath::relaxed(path)?))
        };
        match text.split_once('=').unwrap_or((text, "")) {
            ("wide", "") => Ok(Self::Wide),
            ("json", "") => Ok(Self::Json),
            ("yaml", "") => Ok(Self::Yaml),
            ("name", "") => Ok(Self::Name),
            ("jsonpath", template) if !template.is_empty() => template.parse().map(Self::JsonPath),
            ("jsonpath-as-json", template) if !template.is_empty() => template.parse().map(Template::with_json_values).map(Self::JsonPath),
            ("jsonpath-file", path) => read(path)?.parse().map(Self::JsonPath),
            ("custom-columns-file", path) => columns_of_file(&read(path)?).map(Self::Columns),
            ("custom-columns", specs) => specs.split(',').map(column).collect::<Result<_, _>>().map(Self::Columns),
            _ => Err("expected wide, json, yaml, name, jsonpath=TEMPLATE or custom-columns=HEADING:.path,...".into()),
        }
    }
}

fn read(path: &str) -> Result<String, String> {
    let bytes = text::read_file(path.as_ref(), MAX_FILE).map_err(|error| error.to_string())?;
    Ok(text::decode(&bytes).map_err(|error| error.to_string())?.replace("\r\n", "\n"))
}

fn columns_of_file(content: &str) -> Result<Vec<(String, JsonPath)>, String> {
    let lines = content.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    match &Vec::from_iter(lines.filter(|words| !words.is_empty()))[..] {
        [headings, paths] if headings.len() == paths.len() => {
            let column =
                |(heading, path): (&&str, &&str)| Ok(((*heading).into(), JsonPath::relaxed(path)?));
            headings.iter().zip(paths).map(column).collect()
        }
        _ => Err("the file needs a line of headings, and a line with a path for each".into()),
    }
}
