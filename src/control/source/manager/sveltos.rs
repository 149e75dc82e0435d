//! Sveltos.
//!
//! Renewal writes `re-kubeconfig`, leaves `kubeconfig`, and names the new key afterwards.
//! Registering again replaces both with `kubeconfig`, and leaves the name. So the named key is a
//! preference, and no fixed order is right.

use super::workload::WorkloadIdentity;
use super::{CustomResource, Enrolment, SecretReader, UntypedObject, capi};
use crate::cluster::spec::Resolution;
use crate::config::Sources;
use crate::control::source::choice::{KeyPlan, choose};
use crate::control::source::rules::Validator;
use crate::control::source::secret::Secret;
use crate::model::{Restrictions, SourceKind};

pub static CLUSTER: CustomResource = CustomResource {
    source: SourceKind::Sveltos,
    group: "lib.projectsveltos.io",
    kind: "SveltosCluster",
    plural: "sveltosclusters",
    namespaced: true,
    scope: |sources| sources.sveltos.clone(),
    enrol,
};

const REGISTERED: &str = "kubeconfig";
const RENEWED: &str = "re-kubeconfig";

struct Sveltos {
    named_key: Option<String>,
    renewal_key: String,
    renews: bool,
}

fn enrol(cluster: &UntypedObject, _: &Sources) -> Option<Enrolment> {
    let spec = &cluster.body["spec"];
    let restrictions = Restrictions {
        active_window: spec["activeWindow"].clone(),
        readiness_checks: spec["readinessChecks"].clone(),
        liveness_checks: spec["livenessChecks"].clone(),
        consecutive_failure_threshold: spec["consecutiveFailureThreshold"].as_i64(),
        ..cluster.restrictions(cluster.flag("/spec/paused"))
    };
    let enrolment =
        Enrolment::new(CLUSTER.source, &cluster.namespace, cluster)?.restricted(Some(restrictions));
    if cluster.flag("/spec/pullMode") {
        let why = "the SveltosCluster is in pull mode, so the management cluster has no \
                   credential for it";
        return Some(enrolment.invalid(why));
    }
    if spec["workloadIdentity"].is_object() {
        return Some(WorkloadIdentity::enrol(cluster, enrolment));
    }
    let default_secret = format!("{}-sveltos-kubeconfig", cluster.name);
    let secret = cluster.text("/spec/kubeconfigName").unwrap_or(&default_secret);
    let renewal_key = cluster.text("/spec/tokenRequestRenewalOption/kubeconfigKeyName");
    let reader = Sveltos {
        named_key: cluster.text("/spec/kubeconfigKeyName").map(Into::into),
        renewal_key: renewal_key.unwrap_or(RENEWED).into(),
        renews: spec["tokenRequestRenewalOption"].is_object(),
    };
    Some(enrolment.with_secrets(&cluster.namespace, &[secret], reader))
}

impl SecretReader for Sveltos {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution {
        let own_keys = [self.renewal_key.as_str(), RENEWED, REGISTERED];
        let (keys, why) = match self.named_key.as_deref() {
            Some(named) => {
                (named_keys(named, &own_keys, secret, validator), "the SveltosCluster names it")
            }
            None => unnamed_keys(&own_keys, secret),
        };
        let plan = KeyPlan {
            by_expiry: self.named_key.is_none() && keys == own_keys,
            keys,
            why,
            wanted: self.named_key.as_deref(),
            // Renewal drops tls-server-name and proxy-url, and may write an empty CA.
            template: Some(REGISTERED),
            ..KeyPlan::default()
        };
        let lacks_key = self.named_key.as_deref().is_some_and(|named| !secret.has(named));
        Resolution {
            renewal_lacks_key: self.renews && lacks_key,
            ..choose(secret, plan, validator)
        }
    }
}

fn named_keys<'a>(
    named: &'a str,
    own_keys: &[&'a str],
    secret: &'a Secret,
    validator: &Validator,
) -> Vec<&'a str> {
    // Several clusters may share a Secret, so another key may be another cluster's. It is a
    // fallback only if it is Sveltos's own counterpart of the named key, or if the named key shows
    // which server is meant.
    let names_a_server = |bytes| validator.parse(bytes).is_ok_and(|k| k.server(None).is_some());
    let fallbacks = match own_keys.contains(&named) || secret.get(named).is_some_and(names_a_server)
    {
        true if is_from_capi(own_keys, secret) => capi::KEYS.into(),
        true => own_keys.into(),
        false => Vec::new(),
    };
    [vec![named], fallbacks].concat()
}

fn unnamed_keys<'a>(own_keys: &[&'a str], secret: &'a Secret) -> (Vec<&'a str>, &'static str) {
    if secret.keys().len() == 1 {
        (secret.keys().collect(), "it is the Secret's only key")
    } else if is_from_capi(own_keys, secret) {
        (capi::KEYS.into(), "Cluster API keeps the kubeconfig there")
    } else {
        (own_keys.into(), "no key is named, and its credential lasts longest")
    }
}

fn is_from_capi(own_keys: &[&str], secret: &Secret) -> bool {
    secret.has(capi::KEYS[0]) && !own_keys.iter().any(|key| secret.has(key))
}
