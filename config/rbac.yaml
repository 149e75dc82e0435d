# What fleetgate itself needs in the management cluster. Drop the rules of sources that are off.
# If every source lists `namespaces`, bind fleetgate-sources with a RoleBinding in each instead
# (and in each of seedSecretNamespaces). Kubermatic's clusters always need a cluster-wide binding.
apiVersion: v1
kind: Namespace
metadata: {name: fleetgate}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: fleetgate, namespace: fleetgate}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: fleetgate-sources}
rules:
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch]
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [list, watch]
- apiGroups: [lib.projectsveltos.io]
  resources: [sveltosclusters]
  verbs: [list, watch]
- apiGroups: [kubermatic.k8c.io]
  resources: [clusters, seeds]
  verbs: [list, watch]
# For `locks`, which also needs these in fleetgate's own namespace.
- apiGroups: [fleetgate.dev]
  resources: [locks]
  verbs: [list, watch, create]
- apiGroups: [fleetgate.dev]
  resources: [deletionbudgets]
  verbs: [get, list, watch]
- apiGroups: [fleetgate.dev]
  resources: [deletionbudgets/status]
  verbs: [patch]
# Optional: Events on clusters' objects, and a warning when a cluster is this one.
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fleetgate-sources}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fleetgate-sources}
subjects: [{kind: ServiceAccount, name: fleetgate, namespace: fleetgate}]
---
# TokenReview and SubjectAccessReview.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fleetgate-reviews}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects: [{kind: ServiceAccount, name: fleetgate, namespace: fleetgate}]
