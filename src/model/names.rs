//! The headers, labels and annotations that fleetgate defines. Users depend on each of them.

use http::HeaderName;

/// The `User-Agent` of the proxy's own calls.
pub const AGENT: &str = concat!("fleetgate/", env!("CARGO_PKG_VERSION"));

pub const CLUSTER_HEADER: HeaderName = HeaderName::from_static("fleetgate-cluster");
pub const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
pub const ERROR_HEADER: HeaderName = HeaderName::from_static("fleetgate-error");

/// `clusterctl move` takes an object with this label to the new management cluster.
pub const CLUSTERCTL_MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
/// With the value `true`, the `secret` source selects a Secret by default.
pub const CLUSTER_LABEL: &str = "fleetgate.dev/cluster";

// Annotations on a cluster's object.
pub const IGNORE: &str = "fleetgate.dev/ignore";
pub const AGENT_TOKENS: &str = "fleetgate.dev/agent";
pub const EXPECTED_UID: &str = "fleetgate.dev/expected-uid";
pub const REQUIRED_APIS: &str = "fleetgate.dev/required-apis";

// Annotations on a cluster's Secret.
pub const KEY: &str = "fleetgate.dev/key";
pub const CONTEXT: &str = "fleetgate.dev/context";
pub const SERVER: &str = "fleetgate.dev/server";
pub const TLS_SERVER_NAME: &str = "fleetgate.dev/tls-server-name";

/// The type of a Secret that `fleetgate register` made. A Secret's type cannot be changed, so no
/// other Secret can become a registered one.
pub const REGISTERED_TYPE: &str = "fleetgate.dev/registered";

// Annotations on such a Secret.
pub const SERVICE_ACCOUNT: &str = "fleetgate.dev/service-account";
pub const TOKEN_SECONDS: &str = "fleetgate.dev/token-seconds";
pub const REGISTERED_SERVER: &str = "fleetgate.dev/registered-server";

/// The annotation that names the cluster of an object that `fleetgate get` prints, and of an
/// agent's Secret.
pub const CLUSTER_ID: &str = "fleetgate.dev/cluster-id";
/// The annotation that names the cluster of a pointer.
pub const POINTS_AT: &str = "fleetgate.dev/points-at";

/// The label that names the target for which `fleetgate publish` keeps a pointer.
pub const TARGET: &str = "fleetgate.dev/target";
/// The annotation that lists the fields which `fleetgate publish` has set on a pointer.
pub const FIELDS: &str = "fleetgate.dev/fields";
/// As a cluster's label with the value `true`, it says that managers no longer act on the original.
/// As a pointer's annotation, it says that the pointer has its labels for that reason.
pub const HANDED_OVER: &str = "fleetgate.dev/handed-over";
/// The annotation of a pointer that needs a hand-over. It lists the keys of the labels that the
/// pointer then gets, so that `fleetgate handover` can tell what will match it.
pub const COPY_LABELS: &str = "fleetgate.dev/copy-labels";
/// The annotation of a published SveltosCluster that has the UID of the cluster it was made for.
pub const CLUSTER_UID: &str = "fleetgate.dev/cluster-uid";
/// The annotation of the publisher's Lease that lists every place where it has published.
pub const PUBLISHED_INTO: &str = "fleetgate.dev/published-into";
/// The annotation of the publisher's Lease that holds the times at which it last pruned.
pub const PRUNED_AT: &str = "fleetgate.dev/pruned-at";

/// The label of a Lock that a DeletionBudget made. It has that budget's name.
pub const BUDGET: &str = "fleetgate.dev/budget";

/// Sveltos's annotation that gives a cluster to one shard of its controllers.
pub const SVELTOS_SHARD: &str = "sharding.projectsveltos.io/key";
/// Sveltos's annotations that name a ConfigMap of patches for the agents in one cluster.
pub const SVELTOS_AGENT_OVERRIDE: &str = "sveltosagent.projectsveltos.io/config-override-ref";
pub const SVELTOS_DRIFT_OVERRIDE: &str = "driftdetection.projectsveltos.io/config-override-ref";
/// Argo CD's annotation that pauses every Application of a cluster.
pub const ARGOCD_SKIP_RECONCILE: &str = "argocd.argoproj.io/skip-reconcile";
/// The managers' annotations that a pointer repeats from its original.
pub const REPEATED: [&str; 4] =
    [SVELTOS_SHARD, SVELTOS_AGENT_OVERRIDE, SVELTOS_DRIFT_OVERRIDE, ARGOCD_SKIP_RECONCILE];

/// Where a pod finds its ServiceAccount's token.
pub const POD_TOKEN_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
