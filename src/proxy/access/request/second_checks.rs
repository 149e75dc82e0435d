//! The rights that the API server asks for again, in its handlers and its admission, once it has
//! let a write in. It asks them of the stored credential, so the proxy must ask them of the caller.
//!
//! The API server looks at the object, and asks only about the role or signer that it names. The
//! proxy reads no object, so it asks about them all. `proxy::write_checks` has the two checks that
//! depend on more than the path.

use super::{ApiRequest, Right};
use crate::model::Verb;

const ROLES: &str = "roles.rbac.authorization.k8s.io";
const CLUSTER_ROLES: &str = "clusterroles.rbac.authorization.k8s.io";
const SIGNERS: &str = "signers.certificates.k8s.io";
const NODE_CERTIFICATES: &str = "certificatesigningrequests.certificates.k8s.io/nodeclient";
const CLAIM_BINDINGS: &str = "resourceclaims.resource.k8s.io/binding";
const CLAIM_DRIVERS: &str = "resourceclaims.resource.k8s.io/driver";

impl ApiRequest {
    /// The further rights that a write needs while the cluster does not see its caller.
    /// `by_namespace` says whether grants may name a namespace.
    pub fn second_checks(&self, by_namespace: bool) -> impl Iterator<Item = Right<'_>> {
        let writes = matches!(self.verb, Verb::Create | Verb::Update | Verb::Patch);
        let rights = if writes { of_write(self.verb, &self.resource) } else { &[] };
        rights.iter().map(move |&(verb, resource)| {
            // A RoleBinding can give the first two, but the others are asked of the whole cluster.
            let is_namespaced = by_namespace && matches!(resource, ROLES | CLUSTER_ROLES);
            let namespace = if is_namespaced { self.confining_namespace() } else { None };
            Right { namespace, ..Right::new(verb, resource) }
        })
    }
}

fn of_write(verb: Verb, resource: &str) -> &'static [(Verb, &'static str)] {
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let (name, group) = resource.split_once('.').unwrap_or((resource, ""));
    match (group, name, subresource) {
        // OpenShift serves the same objects under a group of its own.
        ("rbac.authorization.k8s.io" | "authorization.openshift.io", _, _) => match name {
            "roles" => &[(Verb::Escalate, ROLES)],
            "clusterroles" => &[(Verb::Escalate, CLUSTER_ROLES)],
            "rolebindings" => &[(Verb::Bind, ROLES), (Verb::Bind, CLUSTER_ROLES)],
            "clusterrolebindings" => &[(Verb::Bind, CLUSTER_ROLES)],
            _ => &[],
        },
        // A request for a node's certificate is approved at once if its author has this right.
        ("certificates.k8s.io", "certificatesigningrequests", "") if verb == Verb::Create => {
            &[(Verb::Create, NODE_CERTIFICATES)]
        }
        ("certificates.k8s.io", _, "approval") => &[(Verb::Approve, SIGNERS)],
        ("certificates.k8s.io", _, "status") => &[(Verb::Sign, SIGNERS)],
        ("certificates.k8s.io", "clustertrustbundles", _) => &[(Verb::Attest, SIGNERS)],
        // A policy can read any object as its parameter, and quote it in a message.
        ("admissionregistration.k8s.io", _, "") if name.contains("admissionpolic") => {
            &[(Verb::Get, "*")]
        }
        ("resource.k8s.io", "resourceclaims", "status") if verb == Verb::Patch => {
            &[(Verb::Patch, CLAIM_BINDINGS), (Verb::PatchFromAnyNode, CLAIM_DRIVERS)]
        }
        ("resource.k8s.io", "resourceclaims", "status") => {
            &[(Verb::Update, CLAIM_BINDINGS), (Verb::UpdateFromAnyNode, CLAIM_DRIVERS)]
        }
        _ => &[],
    }
}
