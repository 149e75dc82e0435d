//! The fleet managers, a file each.
//!
//! A manager is two pure functions. Its `enrol` says which Secrets an object refers to, and the
//! [`SecretReader`] that it returns turns those Secrets into candidates.

mod argocd;
mod capi;
pub mod generic;
mod kubermatic;
mod sveltos;
mod workload;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::Value;

use super::rules::{SourceRules, Validator};
use super::secret::{Secret, SecretRef};
use crate::cluster::credential::Mint;
use crate::cluster::spec::{Candidate, ClusterMeta, ClusterSpec, Fault, Resolution};
use crate::config::{Allowance, SourceScope, Sources};
use crate::model::{AgentTokens, ClusterId, Expectations, Labels, Restrictions, SourceKind, names};
use crate::net::management::Origin;

pub static CUSTOM_RESOURCES: [&CustomResource; 4] =
    [&capi::CLUSTER, &sveltos::CLUSTER, &kubermatic::CLUSTER, &kubermatic::SEED];

/// A kind of object that stands for a cluster.
pub struct CustomResource {
    pub source: SourceKind,
    pub group: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    pub namespaced: bool,
    /// The source's namespaces and selector, or `None` if the source is off.
    pub scope: fn(&Sources) -> Option<SourceScope>,
    enrol: fn(&UntypedObject, &Sources) -> Option<Enrolment>,
}

/// Any object, untyped, so that no odd field can fail the list that it came in.
#[derive(Default)]
pub struct UntypedObject {
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub annotations: Labels,
    /// The object to write Events on. It is empty for `check`.
    pub reference: ObjectReference,
    /// Holds `spec` and `status`.
    pub body: Value,
}

/// One cluster as its object describes it: its id, its Secrets, and how to read them.
pub struct Enrolment {
    pub id: ClusterId,
    meta: ClusterMeta,
    /// The object that it was made from, if that came from a watch.
    pub origin: Option<Origin>,
    /// The Secrets to read, best first.
    pub secrets: Vec<SecretRef>,
    standbys: Vec<Standby>,
    reader: Result<Arc<dyn SecretReader>, Fault>,
}

/// A further Secret, whose cloud identity is a fallback for the others' credentials.
struct Standby {
    secret: SecretRef,
    /// Whether an entry of the allow-list is for the cloud that this Secret would name.
    is_usable_under: fn(&Allowance) -> bool,
}

pub trait SecretReader: Send + Sync {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution;

    /// For a manager that keeps a cluster's restrictions in its Secret.
    fn restrictions(&self, _: &Secret) -> Option<Restrictions> {
        None
    }
}

impl CustomResource {
    pub fn enrol(&self, object: &UntypedObject, sources: &Sources) -> Option<Enrolment> {
        let enrolment = (self.enrol)(object, sources).filter(|_| !object.is_ignored())?;
        let covered = (self.scope)(sources)?.covers(enrolment.id.namespace(), &object.labels);
        covered.then_some(enrolment)
    }
}

/// The clusters that a Secret stands for by itself, decided from its metadata alone.
pub fn enrol_secret(secret: &UntypedObject, sources: &Sources) -> Vec<Enrolment> {
    let enrolments = [argocd::enrol(secret, sources), generic::enrol(secret, sources)];
    let wanted = |_: &Enrolment| !secret.is_ignored();
    enrolments.into_iter().flatten().filter(wanted).collect()
}

impl UntypedObject {
    /// The non-empty string at a JSON pointer.
    fn text(&self, pointer: &str) -> Option<&str> {
        self.body.pointer(pointer)?.as_str().filter(|text| !text.is_empty())
    }

    fn flag(&self, pointer: &str) -> bool {
        self.body.pointer(pointer) == Some(&Value::Bool(true))
    }

    /// The restrictions that Sveltos reads from any kind of cluster.
    fn restrictions(&self, paused: bool) -> Restrictions {
        let sharding_key = self.annotations.get(names::SVELTOS_SHARD).cloned();
        // Sveltos looks for a ConfigMap with no namespace beside the cluster, which a pointer is not.
        let config_map = |annotation| {
            let named = self.annotations.get(annotation).filter(|named| !named.is_empty())?;
            let name = named.strip_prefix('/').unwrap_or(named);
            let is_qualified = name.contains('/');
            Some(if is_qualified { named.clone() } else { format!("{}/{name}", self.namespace) })
        };
        Restrictions {
            paused,
            sharding_key,
            agent_override: config_map(names::SVELTOS_AGENT_OVERRIDE),
            drift_detection_override: config_map(names::SVELTOS_DRIFT_OVERRIDE),
            ..Restrictions::default()
        }
    }

    pub fn is_ignored(&self) -> bool {
        let value = self.annotations.get(names::IGNORE);
        value.is_some_and(|value| !value.eq_ignore_ascii_case("false"))
    }
}

impl Enrolment {
    /// The cluster `{source}/{namespace}/{the object's name}`, whose Secrets are yet to be named.
    fn new(source: SourceKind, namespace: &str, object: &UntypedObject) -> Option<Self> {
        Some(Self {
            id: ClusterId::new(source, namespace, &object.name).ok()?,
            meta: ClusterMeta {
                labels: object.labels.clone(),
                expectations: Expectations::annotated(&object.annotations),
                agent: AgentTokens::annotated(&object.annotations),
                restrictions: Some(Arc::default()),
                object: Some(object.reference.clone()),
            },
            origin: None,
            secrets: Vec::new(),
            standbys: Vec::new(),
            reader: Err(Fault::withdrawn("the cluster's object names no Secret")),
        })
    }

    fn with_secrets(
        self,
        namespace: &str,
        names: &[&str],
        reader: impl SecretReader + 'static,
    ) -> Self {
        match names.iter().map(|name| SecretRef::new(namespace, name)).collect() {
            Some(secrets) => Self { secrets, reader: Ok(Arc::new(reader)), ..self },
            None => self.invalid("the cluster's object names a Secret whose name is not valid"),
        }
    }

    fn restricted(mut self, restrictions: Option<Restrictions>) -> Self {
        self.meta.restrictions = restrictions.and_then(Restrictions::within_limits).map(Arc::new);
        self
    }

    fn invalid(self, why: &str) -> Self {
        Self { reader: Err(Fault::withdrawn(why)), ..self }
    }

    /// Adds each standby Secret to those that are read, but only if the rules allow its cloud.
    pub fn under(mut self, rules: &SourceRules) -> Self {
        let allowed = rules.allowed(&self.id);
        self.standbys.retain(|standby| allowed.has(standby.is_usable_under));
        self.secrets.extend(self.standbys.iter().map(|standby| standby.secret.clone()));
        self
    }

    /// Makes the cluster's spec. `find` gives each of [`Self::secrets`], or why it cannot be read.
    pub fn resolve<'a>(
        &self,
        rules: &SourceRules,
        find: impl Fn(&SecretRef) -> Result<&'a Secret, Fault>,
    ) -> ClusterSpec {
        let mut meta = self.meta.clone();
        meta.restrictions = meta.restrictions.or_else(|| {
            let secret = find(self.secrets.first()?).ok()?;
            self.reader.as_ref().ok()?.restrictions(secret)?.within_limits().map(Arc::new)
        });
        rules.spec(&self.id, meta, |validator| {
            let reader = match &self.reader {
                Ok(reader) => reader,
                Err(fault) => return Resolution::new(None, Err(fault.clone())),
            };
            let resolve = |name: &SecretRef| match find(name) {
                Ok(secret) => reader.resolve(secret, validator),
                Err(fault) => Resolution::new(Some(&name.to_string()), Err(fault)),
            };
            let standbys = self.standbys.iter().map(|standby| &standby.secret);
            let own =
                self.secrets.iter().filter(|name| standbys.clone().all(|other| other != *name));
            let resolution =
                own.map(resolve).reduce(|first, second| merge(first, second, validator.now));
            let Some(resolution) = resolution else {
                return reader.resolve(&Secret::default(), validator);
            };
            standbys.fold(resolution, |all, name| add_standby(all, resolve(name), validator.now))
        })
    }
}

/// Adds the standby's cloud identity if it is for the same server. It never replaces a missing
/// Secret.
fn add_standby(mut first: Resolution, standby: Resolution, now: Timestamp) -> Resolution {
    // The last good version of an unusable Secret includes its standby, unless that was withdrawn.
    if !first.unusable.is_empty() {
        first.unusable.extend(standby.unusable);
        first.unusable.extend(standby.secret.filter(|_| standby.candidates.is_ok()));
    }
    let mut minted = standby.candidates.unwrap_or_default();
    minted.retain(|theirs| {
        let is_for = |ours: &Candidate| ours.endpoint.server.is_same(&theirs.endpoint.server);
        matches!(theirs.mint.as_deref(), Some(Mint::Eks(_) | Mint::Aks(_) | Mint::Gke))
            && first.candidates.iter().flatten().any(is_for)
    });
    if minted.is_empty() { first } else { merge(first, Resolution::new(None, Ok(minted)), now) }
}

/// Ranks the second Secret's candidates after the first's, except that expired ones go last.
fn merge(mut first: Resolution, second: Resolution, now: Timestamp) -> Resolution {
    first.passed_over.extend(second.passed_over);
    first.unusable.extend(second.unusable);
    first.candidates = match (first.candidates, second.candidates) {
        (Ok(mut all), Ok(theirs)) => {
            all.extend(theirs);
            all.sort_by_key(|candidate| candidate.credential.is_expired(now));
            Ok(all)
        }
        (Ok(only), Err(_)) | (Err(_), Ok(only)) => Ok(only),
        (Err(mut ours), Err(theirs)) => {
            ours.message += &format!("; {}", theirs.message);
            Err(ours)
        }
    };
    first
}
