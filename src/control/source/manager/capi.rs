//! Cluster API: Secret `{name}-kubeconfig`, key `value`.

use super::{CustomResource, Enrolment, SecretReader, Standby, UntypedObject};
use crate::cluster::spec::Resolution;
use crate::config::{Allowance, Sources};
use crate::control::source::choice::{KeyPlan, choose};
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
fn enrol(cluster: &UntypedObject, _: &Sources) -> Option<Enrolment> {
    let paused =
        cluster.flag("/spec/paused") || cluster.annotations.contains_key("cluster.x-k8s.io/paused");
    let secret = format!("{}-kubeconfig", cluster.name);
    let enrolment = Enrolment::new(CLUSTER.source, &cluster.namespace, cluster)?
        .restricted(Some(cluster.restrictions(paused)));
    // The providers of EKS, GKE and AKS do not renew the token in `value` while the cluster is paused.
    // Each also writes a kubeconfig for users, whose cloud identity can stand in.
    let standby = |suffix, is_usable_under: fn(&Allowance) -> bool| {
        let secret = SecretRef::new(&cluster.namespace, &format!("{}-{suffix}", cluster.name))?;
        Some(Standby { secret, is_usable_under })
    };
    let standbys = [
        standby("user-kubeconfig", |entry| entry.aws.is_some() || entry.gcp.is_some()),
        standby("kubeconfig-user", |entry| entry.azure.is_some()),
    ];
    Some(Enrolment {
        standbys: standbys.into_iter().flatten().collect(),
        ..enrolment.with_secrets(&cluster.namespace, &[&secret], Capi { paused })
    })
}

impl SecretReader for Capi {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution {
        let plan = KeyPlan {
            keys: KEYS.into(),
            why: "Cluster API keeps the kubeconfig there",
            wanted: Some(KEYS[0]),
            ..KeyPlan::default()
        };
        Resolution { renewal_paused: self.paused, ..choose(secret, plan, validator) }
    }
}
