//! What a hand-over must know of Sveltos.

mod profiles;
mod references;

use serde_json::Value;

use super::ManagerRules;
use super::findings::HandoverFindings;
use super::inventory::{Inventory, ObjectIndex, Stored, WatchedKind};
use super::moving::{ClusterMove, Side};
use crate::model::{Labels, SourceKind};
use crate::util::json::{each, text};

const LIB: &str = "lib.projectsveltos.io";
const CONFIG: &str = "config.projectsveltos.io";

static CAPI_CLUSTER: WatchedKind = WatchedKind::new("Cluster", "cluster.x-k8s.io");
static SVELTOS_CLUSTER: WatchedKind = WatchedKind::new("SveltosCluster", LIB);
static CLUSTER_PROFILE: WatchedKind = WatchedKind::new("ClusterProfile", CONFIG);
static PROFILE: WatchedKind = WatchedKind::new("Profile", CONFIG);
static PROMOTION: WatchedKind = WatchedKind::new("ClusterPromotion", CONFIG);
static SUMMARY: WatchedKind = WatchedKind::new("ClusterSummary", CONFIG);
static EVENT_TRIGGER: WatchedKind = WatchedKind::new("EventTrigger", LIB);
static CLUSTER_SET: WatchedKind = WatchedKind::new("ClusterSet", LIB);
static SET: WatchedKind = WatchedKind::new("Set", LIB);
static HEALTH_CHECK: WatchedKind = WatchedKind::new("ClusterHealthCheck", LIB);
static ROLE_REQUEST: WatchedKind = WatchedKind::new("RoleRequest", LIB);
static CLASSIFIER: WatchedKind = WatchedKind::new("Classifier", LIB);

static BY_CLUSTER: ObjectIndex = ObjectIndex {
    name: "by cluster",
    key_of: |summary| {
        let fields = ["clusterType", "clusterNamespace", "clusterName"];
        Some(fields.map(|field| text(&summary["spec"][field])).join("/"))
    },
};

/// sveltoscluster-manager writes this on every SveltosCluster.
const VERSION_LABEL: &str = "projectsveltos.io/k8s-version";

pub struct SveltosRules;

impl ManagerRules for SveltosRules {
    const NAME: &str = "Sveltos";
    const KINDS: &[&WatchedKind] = &[
        &CAPI_CLUSTER,
        &SVELTOS_CLUSTER,
        &CLUSTER_PROFILE,
        &PROFILE,
        &PROMOTION,
        &SUMMARY,
        &EVENT_TRIGGER,
        &CLUSTER_SET,
        &SET,
        &HEALTH_CHECK,
        &ROLE_REQUEST,
        &CLASSIFIER,
    ];
    const CLUSTER_KINDS: &[(SourceKind, &WatchedKind)] =
        &[(SourceKind::Capi, &CAPI_CLUSTER), (SourceKind::Sveltos, &SVELTOS_CLUSTER)];

    fn own_labels(inventory: &Inventory, labels: &Labels) -> Labels {
        let classifiers = inventory.all(&CLASSIFIER);
        let classified = classifiers.iter().flat_map(|it| each(&it["spec"]["classifierLabels"]));
        let keys = classified.map(|label| text(&label["key"])).chain([VERSION_LABEL]);
        keys.filter_map(|key| Some((key.into(), labels.get(key)?.clone()))).collect()
    }

    fn is_paused(cluster: &Stored) -> bool {
        cluster["spec"]["paused"] == true || cluster.annotation("cluster.x-k8s.io/paused").is_some()
    }

    fn is_ready(cluster: &Stored) -> bool {
        let status = &cluster["status"];
        cluster.kind == &CAPI_CLUSTER
            || (status["ready"] == true && status["connectionStatus"] != "Down")
    }

    async fn check(inventory: &Inventory, cluster: &ClusterMove, findings: &mut HandoverFindings) {
        for (object, spec) in profiles::check(inventory, cluster, findings) {
            references::check(inventory, cluster, &object, spec, findings).await;
        }
    }

    fn deployments(inventory: &Inventory, side: &Side) -> Vec<(Stored, bool)> {
        let is_done = |summary: &Stored| {
            let spec = &summary["spec"]["clusterProfileSpec"];
            let features = ["policyRefs", "helmCharts", "kustomizationRefs"];
            let wanted = features.iter().filter(|it| each(&spec[it]).next().is_some()).count();
            let states = Vec::from_iter(feature_states(summary));
            !summary.is_terminating()
                && states.len() >= wanted
                && states.iter().all(|it| *it == "Provisioned")
        };
        summaries(inventory, side).map(|summary| (summary.clone(), is_done(&summary))).collect()
    }

    fn awaited(inventory: &Inventory, side: &Side) -> Option<Stored> {
        let summaries = Vec::from_iter(summaries(inventory, side));
        let mut profiles =
            inventory.all(&CLUSTER_PROFILE).into_iter().chain(inventory.all(&PROFILE));
        profiles.find(|profile| {
            profiles::deploys_to(inventory, profile, side)
                && !summaries.iter().any(|it| it.is_owned_by(profile))
        })
    }
}

fn summaries(inventory: &Inventory, side: &Side) -> impl Iterator<Item = Stored> {
    let cluster = &side.object;
    let kind = if cluster.kind == &CAPI_CLUSTER { "Capi" } else { "Sveltos" };
    let key = [kind, cluster.namespace(), cluster.name()].join("/");
    inventory.find(&SUMMARY, &BY_CLUSTER, &key).into_iter()
}

fn feature_states(summary: &Stored) -> impl Iterator<Item = &str> {
    each(&summary["status"]["featureSummaries"]).map(|feature| text(&feature["status"]))
}

/// Whether an ObjectReference is to this side. A Profile's or a Set's may leave out their own namespace.
fn is_reference_to(reference: &Value, holder: &Stored, Side { object, .. }: &Side) -> bool {
    let namespace = Some(holder.namespace())
        .filter(|it| !it.is_empty())
        .unwrap_or(text(&reference["namespace"]));
    reference["name"] == object.name()
        && namespace == object.namespace()
        && reference["kind"] == object.kind.kind
}
