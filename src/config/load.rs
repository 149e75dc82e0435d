//! Loads a configuration file strictly. Anything that is not understood is an error, which says
//! what is wrong and where.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::Error as YamlError;

use super::{Config, PublishConfig};
use crate::util::text::{self, excerpt, yaml};

const MAX_SIZE: usize = 16 << 20;

/// A setting that breaks a rule. The message names its key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSetting(String);

impl<T: Into<String>> From<T> for InvalidSetting {
    fn from(message: T) -> Self {
        Self(message.into())
    }
}

/// A kind of configuration file.
pub trait ConfigFile: DeserializeOwned {
    const KIND: &str;

    /// Checks the rules that deserialization does not, such as those that span several keys.
    fn validate(&self) -> Result<(), InvalidSetting>;

    /// Makes relative paths relative to the file's folder.
    fn anchor_paths(&mut self, folder: &Path);

    fn load(path: &Path) -> Result<Self, Error> {
        parse_with(path, &read(path)?, |file| file.parse())
    }
}

pub enum AnyConfig {
    Proxy(Box<Config>),
    Publish(Box<PublishConfig>),
}

/// A file that is well-formed YAML.
struct File<'a> {
    path: &'a Path,
    text: &'a str,
    documents: Vec<Value>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", path.display())]
pub struct Error {
    path: PathBuf,
    problem: ConfigProblem,
}

#[derive(Debug)]
struct ConfigProblem {
    line: Option<u64>,
    message: String,
}

impl AnyConfig {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(path, &read(path)?)
    }

    /// Errors name `path`, and the configuration's own paths are relative to its folder.
    pub fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        parse_with(path, text, |file| match file.documents.first() {
            // The second test gives the right advice for a file whose kind is misspelt.
            Some(first)
                if first["kind"] == PublishConfig::KIND
                    || (first["kind"] != Config::KIND && first.get("targets").is_some()) =>
            {
                Ok(Self::Publish(file.parse::<PublishConfig>()?.into()))
            }
            _ => Ok(Self::Proxy(file.parse::<Config>()?.into())),
        })
    }
}

impl File<'_> {
    fn parse<T: ConfigFile>(&self) -> Result<T, ConfigProblem> {
        // Check the kind first, because "this is a Seed" says more than "unknown key metadata".
        identify(T::KIND, &self.documents, self.text)?;
        let mut config: T = documents(self.text)?.pop().ok_or_else(|| empty(T::KIND))?;
        config.validate().map_err(|InvalidSetting(why)| ConfigProblem::new(why))?;
        config.anchor_paths(self.path.parent().unwrap_or(Path::new("")));
        Ok(config)
    }
}

fn read(path: &Path) -> Result<String, Error> {
    let fault = |message| Error { path: path.into(), problem: ConfigProblem::new(message) };
    let bytes = text::read_file(path, MAX_SIZE)
        .map_err(|error| fault(format!("cannot read the file: {error}")))?;
    Ok(text::decode(&bytes).map_err(|error| fault(error.to_string()))?.into())
}

fn parse_with<T>(
    path: &Path,
    text: &str,
    parse: impl Fn(&File) -> Result<T, ConfigProblem>,
) -> Result<T, Error> {
    let load = || {
        yaml::check_structure(text).and_then(|()| yaml::check_values(text))?;
        parse(&File { path, text, documents: documents(text)? })
    };
    load().map_err(|problem| Error { path: path.into(), problem })
}

fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, ConfigProblem> {
    serde_saphyr::from_str_multiple_with_options(text, yaml::options(text)).map_err(|error| {
        match yaml::Malformed::new(&error, text) {
            malformed if malformed.is_bad_syntax() || malformed.is_certain() => malformed.into(),
            malformed => ConfigProblem { line: malformed.line, message: describe(&error) },
        }
    })
}

fn identify(wanted: &str, documents: &[Value], text: &str) -> Result<(), ConfigProblem> {
    let first = documents.first().ok_or_else(|| empty(wanted))?;
    let header = header(wanted);
    let field = |name| first[name].as_str().map(|value| excerpt(value, 80));
    let at = |key: &str, message| ConfigProblem {
        line: (text.lines().zip(1..))
            .find(|(line, _)| line.trim_start_matches([' ', '\t', '"']).starts_with(key))
            .map(|(_, number)| number),
        message,
    };
    match (field("kind").as_deref(), field("apiVersion").as_deref()) {
        _ if documents.len() > 1 => Err(ConfigProblem::new(format!(
            "the file holds {} documents ({}), and a configuration is one {wanted}",
            documents.len(),
            kinds(documents),
        ))),
        (Some(kind), Some("fleetgate.dev/v1")) if kind == wanted => Ok(()),
        (Some(kind), Some(version)) if kind == wanted => {
            Err(at("apiVersion", format!("apiVersion {version} is not known; {header}")))
        }
        (Some(kind), None) if kind == wanted => {
            Err(ConfigProblem::new(format!("no apiVersion; {header}")))
        }
        (Some(kind), version) => Err(at(
            "kind",
            format!(
                "this is a {kind} ({}), not a {wanted}; {header}",
                version.unwrap_or("no apiVersion")
            ),
        )),
        (None, _) => Err(ConfigProblem::new(format!("the file has no kind; {header}"))),
    }
}

fn kinds(documents: &[Value]) -> String {
    let kind = |document: &Value| excerpt(document["kind"].as_str().unwrap_or("no kind"), 80);
    Vec::from_iter(documents.iter().take(5).map(kind)).join(", ")
}

fn empty(kind: &str) -> ConfigProblem {
    ConfigProblem::new(format!("the file is empty; {}", header(kind)))
}

fn header(kind: &str) -> String {
    format!("a configuration starts with `apiVersion: fleetgate.dev/v1` and `kind: {kind}`")
}

fn describe(error: &YamlError) -> String {
    match error.without_snippet() {
        YamlError::SerdeUnknownField { field, expected, .. } => unknown("key", field, expected),
        YamlError::SerdeUnknownVariant { variant, expected, .. } => {
            unknown("value", variant, expected)
        }
        YamlError::SerdeMissingField { field, .. } => format!("the key {field:?} is required"),
        YamlError::DuplicateMappingKey { key: Some(key), .. } => {
            format!("duplicate key {:?}", excerpt(key, 80))
        }
        YamlError::Message { msg, .. } if msg.contains("socket address") => {
            "expected an IP address and a port, such as 0.0.0.0:8443".into()
        }
        YamlError::Message { msg, .. } => excerpt(msg, 300),
        YamlError::Unexpected { expected, .. } => match *expected {
            "sequence start" => "expected a list".into(),
            "mapping start" => "expected keys and values".into(),
            "string scalar" => {
                "expected a string (a label selector is written like env=prod,tier!=web, and \
                 \"{namespace}\" in quotes)"
                    .into()
            }
            other => format!("expected {other}"),
        },
        other => excerpt(&other.to_string(), 300),
    }
}

fn unknown(what: &str, found: &str, valid: &[&str]) -> String {
    let found = excerpt(found, 80);
    let distance =
        |valid: &&&str| strsim::damerau_levenshtein(&found.to_lowercase(), &valid.to_lowercase());
    let nearest = valid.iter().min_by_key(distance).unwrap_or(&"");
    let all = valid.join(", ");
    format!("unknown {what} {found:?}; the nearest valid {what} is {nearest:?} (valid here: {all})")
}

impl ConfigProblem {
    fn new(message: String) -> Self {
        Self { line: None, message }
    }
}

impl From<yaml::Malformed> for ConfigProblem {
    fn from(malformed: yaml::Malformed) -> Self {
        Self { line: malformed.line, message: malformed.cause() }
    }
}

impl fmt::Display for ConfigProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, ":{line}: {}", self.message),
            None => write!(f, ": {}", self.message),
        }
    }
}
