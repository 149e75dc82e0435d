//! Manifests and kubeconfigs on disk, put through the same managers as live objects.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::contexts::cluster_names;
use super::file::resolve_loose;
use super::manager::generic::Generic;
use super::manager::{self, CUSTOM_RESOURCES, CustomResource, Enrolment, UntypedObject};
use super::rules::SourceRules;
use super::secret::{Secret, SecretRef};
use crate::cluster::kubeconfig::{self, Kubeconfig, decode_base64};
use crate::cluster::spec::{ClusterSpec, Fault};
use crate::config::{Config, ConfigFile, PublishConfig, Sources};
use crate::model::{Labels, WarningReason};
use crate::util::json::{self, scalar};
use crate::util::text::{self, excerpt, yaml};

/// Everything that `check` was given. Objects and their Secrets may come from different files.
#[derive(Default)]
pub struct Manifests {
    objects: Vec<(&'static CustomResource, UntypedObject)>,
    secrets: BTreeMap<SecretRef, (UntypedObject, Result<Secret, Fault>)>,
    kubeconfigs: Vec<LooseKubeconfig>,
    /// The inputs that are fleetgate's own configurations, each with its path.
    pub configurations: Vec<(PathBuf, String)>,
    /// The configurations in a rendered chart, each with a name for its ConfigMap and key.
    pub in_config_maps: Vec<(PathBuf, String)>,
    /// Whether each context of a kubeconfig is a cluster, and not only the current one.
    pub all_contexts: bool,
    /// The kinds of the objects that were left out, since they enrol no cluster.
    other_kinds: BTreeSet<String>,
    /// Messages about input that was left out.
    pub notes: Vec<String>,
}

struct LooseKubeconfig {
    path: PathBuf,
    bytes: Vec<u8>,
}

/// Why a file is none that `check` reads.
#[derive(Debug, thiserror::Error)]
pub enum Unrecognised {
    #[error(transparent)]
    NotText(#[from] text::NotText),
    #[error(transparent)]
    Malformed(#[from] yaml::Malformed),
    #[error("it is empty")]
    Empty,
    #[error("it is neither a kubeconfig nor a Kubernetes manifest")]
    OtherKind,
}

impl Manifests {
    pub fn add(&mut self, path: &Path, bytes: Vec<u8>) -> Result<(), Unrecognised> {
        let text = text::decode(&bytes)?;
        let documents = documents(&text)?;
        let is_kubeconfig =
            |document: &Value| document["kind"] == "Config" || document.get("clusters").is_some();
        let is_encoded = matches!(Kubeconfig::parse(&bytes), Err(kubeconfig::Error::EncodedTwice));
        let mut documents = documents.into_iter().peekable();
        match documents.peek() {
            None => return Err(Unrecognised::Empty),
            Some(first) if is_encoded || is_kubeconfig(first) => {
                documents.next();
                self.kubeconfigs.push(LooseKubeconfig { path: path.into(), bytes });
            }
            Some(first) if is_configuration(first) => {
                self.configurations.push((path.into(), text.into_owned()));
                return Ok(());
            }
            Some(first) if !first["kind"].is_string() => return Err(Unrecognised::OtherKind),
            Some(_) => yaml::check_values(&text)?,
        }
        for document in documents {
            match is_kubeconfig(&document) {
                true => self.notes.push("a kubeconfig that is not its file's first document is left out, as kubectl would".into()),
                false => self.add_document(document),
            }
        }
        Ok(())
    }

    pub fn specs(&mut self, sources: &Sources, rules: &SourceRules) -> Vec<ClusterSpec> {
        let mut enrolments = Vec::new();
        for (resource, object) in &self.objects {
            match resource.enrol(object, sources) {
                Some(enrolment) => enrolments.push(enrolment.under(rules)),
                None => self.notes.push(left_out(resource.kind, object)),
            }
        }
        let own = |(object, _): &(UntypedObject, _)| manager::enrol_secret(object, sources);
        enrolments.extend(self.secrets.values().flat_map(own));

        let resolve = |enrolment: &Enrolment| enrolment.resolve(rules, |name| self.secret(name));
        let mut specs: Vec<_> = enrolments.iter().map(resolve).collect();

        // Check a Secret that no object refers to as well, since a user may pipe in a Secret alone.
        let referred: BTreeSet<_> = enrolments.iter().flat_map(|e| &e.secrets).collect();
        let mut notes = Vec::new();
        for (_, (object, secret)) in
            self.secrets.iter().filter(|(name, _)| !referred.contains(name))
        {
            let is_alone = self.secrets.len() == 1 && self.in_config_maps.is_empty();
            let is_telling = is_alone || secret.as_ref().is_ok_and(has_kubeconfig);
            let is_wanted = self.objects.is_empty() && !object.is_ignored() && is_telling;
            match Generic::default().enrol(object).filter(|_| is_wanted) {
                Some(enrolment) => {
                    let mut spec = resolve(&enrolment);
                    spec.notes.push(WarningReason::NotSelected.because(
                        "no source selects this Secret and no object here refers to it; add its \
                         cluster's object to the input, or label it fleetgate.dev/cluster=true",
                    ));
                    specs.push(spec);
                }
                None => notes.push(left_out("Secret", object)),
            }
        }
        // A rendered chart is checked for its configuration, so its other objects need no mention.
        if self.in_config_maps.is_empty() {
            let other = |kind| format!("{kind} is not something that enrols a cluster");
            self.notes.extend(notes.into_iter().chain(self.other_kinds.iter().map(other)));
        }

        for kubeconfig in &self.kubeconfigs {
            specs.extend(kubeconfig.specs(self.all_contexts, rules, &mut self.notes));
        }
        specs
    }

    fn secret(&self, name: &SecretRef) -> Result<&Secret, Fault> {
        match self.secrets.get(name) {
            Some((_, secret)) => secret.as_ref().map_err(Fault::clone),
            None => Err(Fault::withdrawn(format!("Secret {name} is not in the input"))),
        }
    }

    fn add_document(&mut self, mut document: Value) {
        let kind = json::text(&document["kind"]).to_owned();
        let api_version = json::text(&document["apiVersion"]).to_owned();
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(Value::Array(items)) = document.get_mut("items").map(Value::take)
        {
            for mut item in items {
                // Fill in `apiVersion` and `kind`, which the API server leaves out of a list's
                // items.
                if let Some(fields) = item.as_object_mut() {
                    fields.entry("kind").or_insert(item_kind.into());
                    fields.entry("apiVersion").or_insert(api_version.as_str().into());
                }
                self.add_document(item);
            }
            return;
        }
        let metadata = &document["metadata"];
        let object = UntypedObject {
            namespace: metadata["namespace"].as_str().unwrap_or("default").into(),
            name: scalar(&metadata["name"]),
            labels: strings(&metadata["labels"]),
            annotations: strings(&metadata["annotations"]),
            body: document,
            ..UntypedObject::default()
        };
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        let is_it = |resource: &&CustomResource| resource.group == group && resource.kind == kind;
        if let Some(resource) = CUSTOM_RESOURCES.into_iter().find(is_it) {
            self.objects.push((resource, object));
        } else if (group, kind.as_str()) == ("", "Secret") {
            match SecretRef::new(&object.namespace, &object.name) {
                Some(name) => {
                    let secret = secret(&name, &object);
                    self.secrets.insert(name, (object, secret));
                }
                None => self.notes.push(format!(
                    "Secret {} is left out: its name or namespace is not valid",
                    excerpt(&object.name, 253)
                )),
            }
        } else {
            if (group, kind.as_str()) == ("", "ConfigMap") {
                self.add_configurations_of(&object);
            }
            let kind = if kind.is_empty() { "a document with no kind" } else { &kind };
            self.other_kinds.insert(excerpt(kind, 80));
        }
    }

    fn add_configurations_of(&mut self, config_map: &UntypedObject) {
        let name = config_map.labels.get("app.kubernetes.io/name");
        let is_the_charts = name.is_some_and(|name| name.starts_with("fleetgate"));
        for (key, text) in strings(&config_map.body["data"]) {
            // The chart's keys are taken even if their text is too broken to say what it is.
            let first = yaml::first_document::<Value>(&text).ok().flatten();
            if (is_the_charts && matches!(&*key, "fleetgate.yaml" | "publish.yaml"))
                || first.is_some_and(|first| is_configuration(&first))
            {
                let (name, key) = (excerpt(&config_map.name, 253), excerpt(&key, 253));
                self.in_config_maps.push((format!("ConfigMap {name}, key {key}").into(), text));
            }
        }
    }
}

impl LooseKubeconfig {
    /// A cluster for each context, named after it, or else one for the current context, named after
    /// the file.
    fn specs(
        &self,
        all_contexts: bool,
        rules: &SourceRules,
        notes: &mut Vec<String>,
    ) -> Vec<ClusterSpec> {
        let resolve =
            |name: &str, context| resolve_loose(&self.path, &self.bytes, name, context, rules);
        let parsed = Kubeconfig::parse(&self.bytes).ok();
        let contexts =
            Vec::from_iter(parsed.iter().flat_map(Kubeconfig::contexts).map(|(name, _)| name));
        if all_contexts && !contexts.is_empty() {
            let named = cluster_names(&contexts).into_iter().zip(contexts);
            return named.filter_map(|(name, context)| resolve(&name, Some(context))).collect();
        }
        let current = parsed.as_ref().and_then(Kubeconfig::current_context);
        let skipped = contexts.iter().filter(|name| Some(**name) != current).count();
        if contexts.len() > 1 {
            notes.push(format!(
                "{}: skipped {skipped} of its {} contexts; --all-contexts checks each",
                self.path.display(),
                contexts.len()
            ));
        }
        let stem = self.path.file_stem().unwrap_or_default().to_string_lossy();
        Vec::from_iter(resolve(&text::slug(&stem), None))
    }
}

fn is_configuration(document: &Value) -> bool {
    document["kind"] == Config::KIND || document["kind"] == PublishConfig::KIND
}

fn secret(name: &SecretRef, object: &UntypedObject) -> Result<Secret, Fault> {
    let mut data = Vec::new();
    for (key, value) in strings(&object.body["data"]) {
        let Some(bytes) = decode_base64(&value) else {
            return Err(Fault::unusable(format!(
                "key \"{}\" of Secret {name} is not base64; plain text belongs under stringData",
                excerpt(&key, 253)
            )));
        };
        data.push((key, bytes));
    }
    let plain = strings(&object.body["stringData"]).into_iter();
    data.extend(plain.map(|(key, value)| (key, value.into_bytes())));
    let kind = object.body["type"].as_str().unwrap_or_default();
    let secret = Secret::new(name.to_string(), &object.annotations, data);
    Ok(secret.typed(kind, name, "", &object.annotations))
}

fn has_kubeconfig(secret: &Secret) -> bool {
    let mut values = secret.keys().filter_map(|key| secret.get(key));
    values.any(|bytes| Kubeconfig::parse(bytes).is_ok())
}

fn left_out(kind: &str, object: &UntypedObject) -> String {
    let why = match object.is_ignored() {
        true => "it is annotated fleetgate.dev/ignore",
        false => "no source selects it or refers to it",
    };
    format!("{kind} {} is left out: {why}", excerpt(&object.name, 253))
}

fn strings(map: &Value) -> Labels {
    let entries = map.as_object().into_iter().flatten();
    entries.map(|(key, value)| (key.clone(), scalar(value))).collect()
}

/// Parses YAML documents, or JSON objects one after another, as several `kubectl get -o json` print.
fn documents(text: &str) -> Result<Vec<Value>, yaml::Malformed> {
    match yaml::documents(text) {
        Err(malformed) if malformed.is_bad_syntax() => {
            let values = serde_json::Deserializer::from_str(text).into_iter();
            values.collect::<Result<_, _>>().map_err(|_| malformed)
        }
        outcome => outcome,
    }
}
