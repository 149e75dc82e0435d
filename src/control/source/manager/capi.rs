//! Cluster API: Secret `{name}-kubeconfig`, key `value`.

use super::{CustomResource, Enrolment, Object, SecretReader};
use crate::cluster::spec::Resolution;
use crate::config::Sources;
use crate::control::source::choice::{Plan, choose};
use crate::control::source::rules::Validator;
use crate::control::source::secret::{Secret, SecretRef};
use crate::model::SourceKind;

pub static CLUSTER: CustomResource = CustomResource {
    source: SourceKind::Capi,
    group: "cluster.x-k8s.io",
    kind: "Cluster",
    plural: "clusters",
    namespaced: true,
    scope: |sources| sources.capi.clone(),
    enrol,
};

/// On EKS, `relative` is `value` with its token moved to a third key, `token-file`.
pub const KEYS: [&str; 2] = ["value", "relative"];

struct Capi {
    paused: bool,
}

// Enrols a Cluster, even a paused or terminating one, since its clean-up needs access.
fn enrol(cluster: &Object, _: &Sources) -> Option<Enrolment> {
    let paused =
        cluster.flag("/spec/paused") || cluster.annotations.contains_key("cluster.x-k8s.io/paused");
    let secret = format!("{}-kubeconfig", cluster.name);
    let enrolment = Enrolment::new(CLUSTER.source, &cluster.namespace, cluster)?;
    // On EKS, mint a standby token, since the one in `value` is not renewed while the cluster is
    // paused.
    let eks_standby =
        SecretRef::new(&cluster.namespace, &format!("{}-user-kubeconfig", cluster.name));
    Some(Enrolment {
        eks_standby,
        ..enrolment.with_secrets(&cluster.namespace, &[&secret], Capi { paused })
    })
}

impl SecretReader for Capi {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution {
        let plan = Plan {
            keys: KEYS.into(),
            why: "Cluster API keeps the kubeconfig there",
            wanted: Some(KEYS[0]),
            ..Plan::default()
        };
        Resolution { renewal_paused: self.paused, ..choose(secret, plan, validator) }
    }
}
