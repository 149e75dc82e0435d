//! What a hand-over must know of Argo CD.

mod applications;
mod sets;

use serde_json::{Value, json};

use super::ManagerRules;
use super::findings::HandoverFindings;
use super::inventory::{Inventory, ObjectIndex, Stored, WatchedKind};
use super::moving::{ClusterMove, Side};
use crate::cluster::kubeconfig::decode_base64;
use crate::model::{SourceKind, names};
use crate::util::json::{each, text};

const GROUP: &str = "argoproj.io";

static CLUSTER_SECRET: WatchedKind = WatchedKind {
    selector: "argocd.argoproj.io/secret-type=cluster",
    ..WatchedKind::new("Secret", "")
};
static SETTINGS: WatchedKind = WatchedKind {
    selector: "app.kubernetes.io/part-of=argocd",
    ..WatchedKind::new("ConfigMap", "")
};
static APPLICATION: WatchedKind = WatchedKind::new("Application", GROUP);
static APPLICATION_SET: WatchedKind = WatchedKind::new("ApplicationSet", GROUP);
static PROJECT: WatchedKind = WatchedKind::new("AppProject", GROUP);

static BY_DESTINATION: ObjectIndex = ObjectIndex {
    name: "by destination",
    key_of: |application| Some(destination_key(&application["spec"]["destination"])),
};
/// The Applications whose deletion would reach a cluster, all under one empty key.
static FINALIZED: ObjectIndex = ObjectIndex {
    name: "finalized",
    key_of: |it| each(&it["metadata"]["finalizers"]).any(is_deleting_finalizer).then(String::new),
};

pub struct ArgocdRules;

impl ManagerRules for ArgocdRules {
    const NAME: &str = "Argo CD";
    const KINDS: &[&WatchedKind] =
        &[&CLUSTER_SECRET, &SETTINGS, &APPLICATION, &APPLICATION_SET, &PROJECT];
    const CLUSTER_KINDS: &[(SourceKind, &WatchedKind)] = &[(SourceKind::Argocd, &CLUSTER_SECRET)];
    const POINTER_LABELS: &[(&str, &str)] = &[("argocd.argoproj.io/secret-type", "cluster")];

    fn is_paused(cluster: &Stored) -> bool {
        cluster
            .annotation(names::ARGOCD_SKIP_RECONCILE)
            .is_some_and(|it| it.starts_with(['1', 't', 'T']))
    }

    async fn check(inventory: &Inventory, cluster: &ClusterMove, findings: &mut HandoverFindings) {
        let home = cluster.original.object.namespace();
        if let Some(pointer) = cluster.pointer.as_ref().filter(|it| it.object.namespace() != home) {
            let cause =
                format!("is not in {home}, so the Argo CD that has the original would not see it");
            return findings.add(&cluster.id, &pointer.object, &cause, None);
        }
        let sets = in_installation(inventory, inventory.all(&APPLICATION_SET), &cluster.original);
        sets.iter().for_each(|set| sets::check(cluster, set, findings));
        // A set that does not preserve resources has just been reported, and its finalizers go with that.
        let preserving = sets.iter().filter(|it| sets::preserves_resources(it));
        let finalized = inventory.find(&APPLICATION, &FINALIZED, "");
        for set in preserving.filter(|set| sets::selects(set, cluster.source())) {
            for application in finalized.iter().filter(|it| it.is_owned_by(set)) {
                applications::check_finalizers(cluster, application, findings);
            }
        }
        for application in applications_on(inventory, cluster.source()) {
            let set = sets.iter().find(|set| application.is_owned_by(set));
            applications::check(inventory, cluster, &application, set, findings);
        }
    }

    fn deployments(inventory: &Inventory, side: &Side) -> Vec<(Stored, bool)> {
        let is_done = |application: &Stored| {
            let (spec, sync) = (&application["spec"], &application["status"]["sync"]);
            let automated = &spec["syncPolicy"]["automated"];
            let waits_for_a_person = automated.is_null() || automated["enabled"] == false;
            !application.is_terminating()
                && application["operation"].is_null()
                && is_destination(&sync["comparedTo"]["destination"], side)
                && (sync["status"] == "Synced"
                    || (waits_for_a_person && sync["status"] == "OutOfSync"))
        };
        applications_on(inventory, side).into_iter().map(|it| (it.clone(), is_done(&it))).collect()
    }

    fn awaited(inventory: &Inventory, side: &Side) -> Option<Stored> {
        let applications = applications_on(inventory, side);
        let mut sets =
            in_installation(inventory, inventory.all(&APPLICATION_SET), side).into_iter();
        sets.find(|set| {
            sets::surely_deploys_to(set, side) && !applications.iter().any(|it| it.is_owned_by(set))
        })
    }
}

/// The objects that the Argo CD which has this cluster may act on. A namespace with settings of its
/// own is another installation's.
fn in_installation(inventory: &Inventory, mut objects: Vec<Stored>, side: &Side) -> Vec<Stored> {
    objects.retain(|it| {
        it.namespace() == side.object.namespace()
            || inventory.get(&SETTINGS, it.namespace(), "argocd-cm").is_none()
    });
    objects
}

fn applications_on(inventory: &Inventory, side: &Side) -> Vec<Stored> {
    let found =
        destination_keys(side).map(|key| inventory.find(&APPLICATION, &BY_DESTINATION, &key));
    in_installation(inventory, found.concat(), side)
}

fn is_destination(destination: &Value, side: &Side) -> bool {
    destination_keys(side).contains(&destination_key(destination))
}

/// A destination's server counts if it has one, and otherwise its name.
fn destination_key(destination: &Value) -> String {
    match text(&destination["server"]).trim_end_matches('/') {
        "" => format!("name {}", text(&destination["name"])),
        server => format!("server {server}"),
    }
}

/// The keys of the two destinations that lead to a side.
fn destination_keys(side: &Side) -> [String; 2] {
    ["server", "name"].map(|field| destination_key(&json!({field: key(side, field)})))
}

/// The text under one key of a cluster's Secret.
fn key(side: &Side, key: &str) -> String {
    let bytes = decode_base64(text(&side.object["data"][key])).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into()
}

/// A finalizer that makes Argo CD delete an Application's resources, or run its deletion hooks.
fn is_deleting_finalizer(finalizer: &Value) -> bool {
    text(finalizer).contains("-finalizer.argocd.argoproj.io")
}
