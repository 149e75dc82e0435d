//! Which of Kubernetes' own resources are outside every namespace.

use crate::util::text::split_at_first;

/// Whether a resource, as a Role names it, is a built-in one that is cluster-scoped.
///
/// A path such as `/api/v1/namespaces/web/nodes` gets 404 from the cluster in any case, as it does
/// for a custom resource. This list keeps `kubectl auth can-i`, which always names a namespace, from
/// saying yes.
pub fn is_cluster_scoped(resource: &str) -> bool {
    let (name, group) = split_at_first(resource, b'.').unwrap_or((resource, ""));
    match group {
        "" => matches!(name, "componentstatuses" | "namespaces" | "nodes" | "persistentvolumes"),
        "admissionregistration.k8s.io"
        | "apiextensions.k8s.io"
        | "apiregistration.k8s.io"
        | "authentication.k8s.io"
        | "flowcontrol.apiserver.k8s.io"
        | "internal.apiserver.k8s.io"
        | "node.k8s.io"
        | "storagemigration.k8s.io" => true,
        "authorization.k8s.io" => name != "localsubjectaccessreviews",
        "certificates.k8s.io" => name != "podcertificaterequests",
        "metrics.k8s.io" => name == "nodes",
        "networking.k8s.io" => matches!(name, "ingressclasses" | "ipaddresses" | "servicecidrs"),
        "rbac.authorization.k8s.io" => matches!(name, "clusterroles" | "clusterrolebindings"),
        "resource.k8s.io" => !matches!(name, "resourceclaims" | "resourceclaimtemplates"),
        "scheduling.k8s.io" => name == "priorityclasses",
        "storage.k8s.io" => name != "csistoragecapacities",
        _ => false,
    }
}
