//! Loads the configuration file strictly. Anything that is not understood is an error, which says
//! what is wrong and where.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use serde_saphyr::Error as YamlError;

use super::{Config, Limits, Upstream};
use crate::model::{ClusterId, SourceKind};
use crate::util::text::{self, excerpt, yaml};

const MAX_SIZE: usize = 16 << 20;
const HEADER: &str = "a configuration starts with `apiVersion: fleetgate.dev/v1` and \
                      `kind: ProxyConfig`";

#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", path.display())]
pub struct Error {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug)]
struct Problem {
    line: Option<u64>,
    message: String,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut config = text::read_file(path, MAX_SIZE)
            .map_err(|error| Problem::new(format!("cannot read the file: {error}")))
            .and_then(|bytes| parse(&bytes))
            .map_err(|problem| Error { path: path.into(), problem })?;
        config.anchor_paths(path.parent().unwrap_or(Path::new("")));
        Ok(config)
    }

    fn anchor_paths(&mut self, folder: &Path) {
        let audit = self.audit.as_mut().map(|audit| &mut audit.path);
        let plugins = self.credentials.allow.iter_mut().filter_map(|entry| entry.exec.as_mut());
        let commands = plugins.map(|plugin| &mut plugin.command);
        let optional = [
            self.tls.client_ca_file.as_mut(),
            self.management.kubeconfig.as_mut(),
            self.authentication.token_file.as_mut(),
            audit.filter(|path| *path != Path::new("-")),
        ];
        let paths = [&mut self.tls.cert_file, &mut self.tls.key_file]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .chain(self.sources.file.iter_mut().map(|file| &mut file.path))
            .chain(commands.filter(|command| command.components().count() > 1));
        for path in paths {
            *path = folder.join(&path);
        }
    }
}

fn parse(bytes: &[u8]) -> Result<Config, Problem> {
    let text = text::decode(bytes).map_err(|error| Problem::new(error.to_string()))?;
    yaml::check_structure(&text).and_then(|()| yaml::check_values(&text))?;
    // Check the kind first, because "this is a Seed" says more than "unknown key metadata".
    identify(&documents(&text)?, &text)?;
    let config = documents(&text)?.pop().ok_or_else(empty)?;
    validate(&config).map_err(Problem::new)?;
    Ok(config)
}

fn documents<T: serde::de::DeserializeOwned>(text: &str) -> Result<Vec<T>, Problem> {
    serde_saphyr::from_str_multiple_with_options(text, yaml::options(text)).map_err(|error| {
        match yaml::Malformed::new(&error, text) {
            malformed if malformed.is_bad_syntax() || malformed.is_certain() => malformed.into(),
            malformed => Problem { line: malformed.line, message: describe(&error) },
        }
    })
}

fn identify(documents: &[Value], text: &str) -> Result<(), Problem> {
    let first = documents.first().ok_or_else(empty)?;
    let field = |name| first[name].as_str().map(|value| excerpt(value, 80));
    let at = |key: &str, message| Problem {
        line: (text.lines().zip(1..))
            .find(|(line, _)| line.trim_start_matches([' ', '\t', '"']).starts_with(key))
            .map(|(_, number)| number),
        message,
    };
    match (field("kind").as_deref(), field("apiVersion").as_deref()) {
        (Some("ProxyConfig"), Some("fleetgate.dev/v1")) if documents.len() == 1 => Ok(()),
        _ if documents.len() > 1 => Err(Problem::new(format!(
            "the file holds {} documents ({}), and a configuration is one ProxyConfig",
            documents.len(),
            kinds(documents),
        ))),
        (Some("ProxyConfig"), Some(version)) => {
            Err(at("apiVersion", format!("apiVersion {version} is not known; {HEADER}")))
        }
        (Some("ProxyConfig"), None) => Err(Problem::new(format!("no apiVersion; {HEADER}"))),
        (Some(kind), version) => Err(at(
            "kind",
            format!(
                "this is a {kind} ({}), not a ProxyConfig; {HEADER}",
                version.unwrap_or("no apiVersion")
            ),
        )),
        (None, _) => Err(Problem::new(format!("the file has no kind; {HEADER}"))),
    }
}

fn kinds(documents: &[Value]) -> String {
    let kind = |document: &Value| excerpt(document["kind"].as_str().unwrap_or("no kind"), 80);
    let kinds: Vec<_> = documents.iter().take(5).map(kind).collect();
    kinds.join(", ")
}

fn empty() -> Problem {
    Problem::new(format!("the file is empty; {HEADER}"))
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
                "expected a string (a label selector is written like env=prod,tier!=web)".into()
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

/// Checks the rules that deserialization does not, such as those that span several keys.
fn validate(config: &Config) -> Result<(), String> {
    let sources = &config.sources;
    if !sources.reads_secrets() && sources.file.is_empty() {
        return Err("sources lists no source, so there would be no cluster to serve".into());
    }
    let overridden = config.identity.overrides.iter().map(|o| &o.namespaces);
    let allowed = config.credentials.allow.iter().flat_map(|entry| &entry.namespaces);
    let listed = sources.namespace_lists().chain(overridden).flatten();
    for (entry, number) in config.credentials.allow.iter().zip(1..) {
        entry.validate().map_err(|why| format!("entry {number} of credentials.allow {why}"))?;
    }
    for namespace in listed.chain(allowed.filter(|namespace| *namespace != "*")) {
        ClusterId::new(SourceKind::Secret, namespace, "any")
            .map_err(|error| format!("namespace {namespace:?}: {error}"))?;
    }
    for template in
        sources.secret.iter().flat_map(|entry| [&entry.server, &entry.tls_server_name]).flatten()
    {
        if template.replace("{name}", "").replace("{namespace}", "").contains(['{', '}']) {
            return Err(format!(
                "{template:?} has a placeholder other than {{name}} and {{namespace}}"
            ));
        }
    }
    config.authorization.validate()?;
    for (entry, number) in config.limits.overrides.iter().zip(1..) {
        if entry.users.is_empty() && entry.groups.is_empty() {
            return Err(format!("entry {number} of limits.overrides names no users and no groups"));
        }
    }
    let mut ids = BTreeSet::new();
    if let Some(file) = sources.file.iter().find(|file| !ids.insert(&file.id)) {
        return Err(format!("sources.file lists {} twice", file.id));
    }
    if config.shutdown.drain.get() > config.shutdown.timeout.get() {
        return Err("shutdown.drain is longer than shutdown.timeout".into());
    }
    if config.limits.memory_budget.is_some_and(|size| size.get() < Limits::MIN_MEMORY_BUDGET) {
        return Err("limits.memoryBudget is under 16Mi; write it with a unit, such as 512Mi".into());
    }
    if config.upstream.max_reply_header_size.get() > Upstream::LARGEST_REPLY_HEADER_SIZE {
        return Err("upstream.maxReplyHeaderSize is over 256Ki".into());
    }
    if config.management.context.is_some() && config.management.kubeconfig.is_none() {
        return Err("management.context needs management.kubeconfig".into());
    }
    Ok(())
}

impl Problem {
    fn new(message: String) -> Self {
        Self { line: None, message }
    }
}

impl From<yaml::Malformed> for Problem {
    fn from(malformed: yaml::Malformed) -> Self {
        Self { line: malformed.line, message: malformed.cause() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, ":{line}: {}", self.message),
            None => write!(f, ": {}", self.message),
        }
    }
}
