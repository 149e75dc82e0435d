//! Kubermatic: user clusters, and the Seeds that host their control planes.

use super::{CustomResource, Enrolment, SecretReader, UntypedObject};
use crate::cluster::spec::Resolution;
use crate::config::{Kubermatic, Sources};
use crate::control::source::choice::{KeyPlan, choose};
use crate::control::source::rules::Validator;
use crate::control::source::secret::Secret;
use crate::model::SourceKind;

pub static CLUSTER: CustomResource = CustomResource {
    source: SourceKind::Kubermatic,
    group: "kubermatic.k8c.io",
    kind: "Cluster",
    plural: "clusters",
    namespaced: false,
    scope: |sources| sources.kubermatic.as_ref().map(Kubermatic::scope),
    enrol: enrol_cluster,
};

pub static SEED: CustomResource = CustomResource {
    source: SourceKind::KubermaticSeed,
    kind: "Seed",
    plural: "seeds",
    namespaced: true,
    enrol: enrol_seed,
    ..CLUSTER
};

const DEFAULT_KEY: &str = "kubeconfig";

struct KubeconfigKey(String);

fn enrol_cluster(cluster: &UntypedObject, sources: &Sources) -> Option<Enrolment> {
    // A new cluster has no namespace yet, and so no id.
    let namespace = cluster.text("/status/namespaceName")?;
    let mut secrets = ["internal-admin-kubeconfig", "admin-kubeconfig"];
    if sources.kubermatic.as_ref()?.prefer_admin_kubeconfig {
        secrets.reverse();
    }
    let enrolment = Enrolment::new(CLUSTER.source, namespace, cluster)?;
    Some(enrolment.with_secrets(namespace, &secrets, KubeconfigKey(DEFAULT_KEY.into())))
}

fn enrol_seed(seed: &UntypedObject, sources: &Sources) -> Option<Enrolment> {
    let enrolment = Enrolment::new(SEED.source, &seed.namespace, seed)?;
    let field = |name| seed.text(&format!("/spec/kubeconfig/{name}"));
    let Some(name) = field("name") else { return Some(enrolment) };
    let namespace = field("namespace").unwrap_or(&seed.namespace);
    let shared = &sources.kubermatic.as_ref()?.seed_secret_namespaces;
    if namespace != seed.namespace && !shared.iter().any(|allowed| allowed == namespace) {
        let why = "the Seed names a Secret in another namespace; list that namespace under \
                   sources.kubermatic.seedSecretNamespaces to allow it";
        return Some(enrolment.invalid(why));
    }
    let key = KubeconfigKey(field("fieldPath").unwrap_or(DEFAULT_KEY).into());
    Some(enrolment.with_secrets(namespace, &[name], key))
}

impl SecretReader for KubeconfigKey {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution {
        let plan = KeyPlan {
            keys: vec![&self.0],
            why: "Kubermatic keeps the kubeconfig there",
            ..KeyPlan::default()
        };
        choose(secret, plan, validator)
    }
}
