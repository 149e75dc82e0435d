//! Settings about where clusters come from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::InvalidSetting;
use crate::model::InvalidValue;
use crate::model::{AgentTokens, ClusterId, Expectations, Labels, Selector, SourceKind, names};

/// A source that is listed is on.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sources {
    /// Cluster API's Clusters.
    #[serde(deserialize_with = "listed")]
    pub capi: Option<SourceScope>,
    /// SveltosClusters.
    #[serde(deserialize_with = "listed")]
    pub sveltos: Option<SourceScope>,
    /// Kubermatic's user clusters and Seeds.
    #[serde(deserialize_with = "listed")]
    pub kubermatic: Option<Kubermatic>,
    /// Argo CD's cluster Secrets.
    #[serde(deserialize_with = "listed")]
    pub argocd: Option<Argocd>,
    /// Any other Secrets. The first entry that matches a Secret wins.
    #[serde(deserialize_with = "listed_entries")]
    pub secret: Vec<SecretSource>,
    /// Kubeconfig files and mounted Secrets.
    #[schemars(with = "Vec<FileEntry>")]
    pub file: Vec<FileSource>,
}

/// Which of a source's objects to serve.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SourceScope {
    /// The default is every namespace.
    pub namespaces: Namespaces,
    /// In kubectl's notation. The default is every object.
    pub label_selector: Selector,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Kubermatic {
    /// Namespaces of Seeds, and control-plane namespaces of user clusters. The default is all.
    pub namespaces: Namespaces,
    /// In kubectl's notation. The default is every object.
    pub label_selector: Selector,
    /// Namespaces besides its own in which a Seed may name its Secret.
    pub seed_secret_namespaces: Vec<String>,
    /// Try `admin-kubeconfig` before `internal-admin-kubeconfig`, which works only inside the seed.
    pub prefer_admin_kubeconfig: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Argocd {
    /// Required, since whoever can create a Secret in one of them can add a cluster.
    pub namespaces: Namespaces,
    /// In kubectl's notation. The default is every object.
    pub label_selector: Selector,
    /// Obey `fleetgate.dev/server` and `fleetgate.dev/tls-server-name` on a Secret with no `caData`.
    /// Whoever may update the cluster in Argo CD can then send its token anywhere.
    pub allow_server_annotations: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SecretSource {
    /// Required, since whoever can create a Secret in one of them can add a cluster.
    pub namespaces: Namespaces,
    /// The default is `fleetgate.dev/cluster=true`, unless there is a `namePattern`.
    pub label_selector: Option<Selector>,
    /// A Secret's name, in which one `*` or `{name}` stands for any text.
    pub name_pattern: Option<NamePattern>,
    /// Secrets with such a name are left out.
    pub exclude_name_pattern: Option<NamePattern>,
    /// Keys that hold a kubeconfig, best first. The default is the well-known ones.
    pub keys: Vec<String>,
    /// The kubeconfig context to use in place of the current one.
    pub context: Option<String>,
    /// Replaces the kubeconfig's server. `{namespace}` is the Secret's. `{name}` is what the
    /// wildcard of `namePattern` matched, or else the Secret's name.
    pub server: Option<String>,
    /// Replaces the name that the server's certificate must have. Takes the same placeholders.
    pub tls_server_name: Option<String>,
}

/// Names of namespaces, or `["*"]` for all.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Namespaces(Vec<String>);

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct NamePattern(String);

/// One cluster on disk.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "FileEntry")]
pub struct FileSource {
    pub id: ClusterId,
    pub path: PathBuf,
    /// For `serve --local`: all the files of `KUBECONFIG`, of which `path` is one.
    pub merged_from: Vec<PathBuf>,
    pub context: Option<String>,
    pub labels: Labels,
    pub expectations: Expectations,
    pub agent: Option<AgentTokens>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct FileEntry {
    /// The cluster's id is `file/{namespace}/{name}`.
    name: String,
    #[serde(default = "default_namespace")]
    namespace: String,
    /// A kubeconfig, or the folder of a mounted Secret.
    path: PathBuf,
    /// The kubeconfig context to use in place of the current one.
    context: Option<String>,
    /// Labels to show in the cluster's status.
    #[serde(default)]
    labels: Labels,
    /// As the annotation `fleetgate.dev/expected-uid`.
    #[serde(default)]
    expected_uid: String,
    /// As the annotation `fleetgate.dev/required-apis`.
    #[serde(default)]
    required_apis: Vec<String>,
    /// As the annotation `fleetgate.dev/agent`.
    agent: Option<String>,
}

impl Sources {
    /// Turns on every source that reads Secrets, each with its defaults.
    pub fn all() -> Self {
        Self {
            capi: Some(SourceScope::default()),
            sveltos: Some(SourceScope::default()),
            kubermatic: Some(Kubermatic::default()),
            argocd: Some(Argocd::default()),
            secret: vec![SecretSource::default()],
            file: Vec::new(),
        }
    }

    pub fn reads_secrets(&self) -> bool {
        self.namespace_lists().next().is_some()
    }

    /// The namespaces that hold every Secret which a source may need. Empty means all.
    pub fn secret_namespaces(&self) -> Vec<String> {
        if self.namespace_lists().any(|(_, namespaces)| namespaces.is_all()) {
            return Vec::new();
        }
        let seeds = self.kubermatic.iter().flat_map(|k| &k.seed_secret_namespaces);
        BTreeSet::from_iter(self.named_namespaces().chain(seeds)).into_iter().cloned().collect()
    }

    /// Returns a pair for each namespace of each source that reads Secrets. An empty namespace
    /// stands for all namespaces.
    pub fn scopes(&self) -> Vec<(SourceKind, String)> {
        let mut scopes = Vec::new();
        for (source, namespaces) in self.namespace_lists() {
            match namespaces.named() {
                [] => scopes.push((source, String::new())),
                named => scopes.extend(named.iter().map(|one| (source, one.clone()))),
            }
        }
        scopes.sort();
        // Drop duplicates. A source's scope for all namespaces sorts first and covers its other
        // scopes, so drop those too.
        scopes.dedup_by(|next, kept| next.0 == kept.0 && (kept.1.is_empty() || next.1 == kept.1));
        scopes
    }

    /// A cluster of the other sources needs a custom resource, which few users may create.
    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        let argocd = self.argocd.iter().map(|it| ("sources.argocd".to_owned(), &it.namespaces));
        let entries = self.secret.iter().zip(1..);
        let entries =
            entries.map(|(it, n)| (format!("entry {n} of sources.secret"), &it.namespaces));
        match argocd.chain(entries).find(|(_, namespaces)| namespaces.0.is_empty()) {
            Some((source, _)) => Err(format!(
                "{source} needs namespaces, since whoever can create a Secret in one can add a \
                 cluster to the fleet; list those that you trust, or write namespaces: [\"*\"] for all"
            ).into()),
            None => Ok(()),
        }
    }

    pub(super) fn named_namespaces(&self) -> impl Iterator<Item = &String> {
        self.namespace_lists().flat_map(|(_, namespaces)| namespaces.named())
    }

    fn namespace_lists(&self) -> impl Iterator<Item = (SourceKind, &Namespaces)> {
        let kubermatic = self.kubermatic.as_ref().map(|source| &source.namespaces);
        let single = [
            (SourceKind::Capi, self.capi.as_ref().map(|scope| &scope.namespaces)),
            (SourceKind::Sveltos, self.sveltos.as_ref().map(|scope| &scope.namespaces)),
            (SourceKind::Argocd, self.argocd.as_ref().map(|scope| &scope.namespaces)),
            (SourceKind::Kubermatic, kubermatic),
            (SourceKind::KubermaticSeed, kubermatic),
        ];
        let entries = self.secret.iter().map(|entry| (SourceKind::Secret, &entry.namespaces));
        single.into_iter().filter_map(|(source, listed)| Some((source, listed?))).chain(entries)
    }
}

impl SourceScope {
    pub fn covers(&self, namespace: &str, labels: &Labels) -> bool {
        self.namespaces.includes(namespace) && self.label_selector.matches(labels)
    }
}

impl Kubermatic {
    pub fn scope(&self) -> SourceScope {
        SourceScope {
            namespaces: self.namespaces.clone(),
            label_selector: self.label_selector.clone(),
        }
    }
}

impl SecretSource {
    /// Returns the value of the `{name}` placeholder if this entry selects the Secret.
    pub fn select<'a>(&self, namespace: &str, name: &'a str, labels: &Labels) -> Option<&'a str> {
        let labelled = match (&self.label_selector, &self.name_pattern) {
            (Some(selector), _) => selector.matches(labels),
            (None, Some(_)) => true,
            (None, None) => labels.get(names::CLUSTER_LABEL).is_some_and(|v| v == "true"),
        };
        let excluded = self.exclude_name_pattern.iter().any(|p| p.capture(name).is_some());
        if !labelled || excluded || !self.namespaces.includes(namespace) {
            return None;
        }
        self.name_pattern.as_ref().map_or(Some(name), |pattern| pattern.capture(name))
    }
}

impl NamePattern {
    fn capture<'a>(&self, name: &'a str) -> Option<&'a str> {
        match self.0.split_once('*') {
            Some((prefix, suffix)) => name.strip_prefix(prefix)?.strip_suffix(suffix),
            None => (self.0 == name).then_some(name),
        }
    }
}

impl TryFrom<String> for NamePattern {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        let pattern = text.replace("{name}", "*");
        match ClusterId::new(SourceKind::Secret, "any", &pattern.replacen('*', "any", 1)) {
            Ok(_) => Ok(Self(pattern)),
            Err(_) => Err(InvalidValue::new(&text, "a Secret's name with at most one *")),
        }
    }
}

impl TryFrom<FileEntry> for FileSource {
    type Error = InvalidSetting;

    fn try_from(entry: FileEntry) -> Result<Self, InvalidSetting> {
        let id = ClusterId::new(SourceKind::File, &entry.namespace, &entry.name);
        let apis = entry.required_apis.iter().map(String::as_str);
        let expectations = Expectations::new(&entry.expected_uid, apis);
        if let Some(flaw) = &expectations.flaw {
            return Err(format!("requiredApis: {flaw}").into());
        }
        let agent = entry.agent.as_deref().map(AgentTokens::parse);
        if let Some(flaw) = agent.as_ref().and_then(AgentTokens::flaw) {
            return Err(format!("agent: {flaw}").into());
        }
        Ok(Self {
            expectations,
            agent,
            id: id.map_err(|error| format!("file source {:?}: {error}", entry.name))?,
            path: entry.path,
            merged_from: Vec::new(),
            context: entry.context,
            labels: entry.labels,
        })
    }
}

impl Namespaces {
    /// Empty if it stands for all.
    pub fn named(&self) -> &[String] {
        if self.0.iter().any(|listed| listed == "*") { &[] } else { &self.0 }
    }

    fn is_all(&self) -> bool {
        self.named().is_empty()
    }

    pub fn includes(&self, namespace: &str) -> bool {
        self.is_all() || self.0.iter().any(|listed| listed == namespace)
    }
}

/// Deserializes a key that is on whenever it is present. A bare `capi:` is null in YAML, and turns
/// the source on with its defaults.
pub(super) fn listed<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    super::section(deserializer).map(Some)
}

fn listed_entries<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<SecretSource>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_else(|| vec![SecretSource::default()]))
}

fn default_namespace() -> String {
    "default".into()
}
