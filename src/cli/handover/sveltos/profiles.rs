//! The checks of each object of Sveltos's that selects or names clusters.

use serde_json::json;

use super::*;
use crate::cli::handover::findings::{replace, set};
use crate::cli::handover::moving::Stand;
use crate::cli::handover::selection::{Selecting, field_name};
use crate::model::names;

const LEAVE: &str = "LeavePolicies";
const WITHDRAWS: &str =
    "would uninstall its add-ons, since its stopMatchingBehavior is not LeavePolicies";
const COPIED_BEHAVIOUR: &str = "/spec/clusterProfileSpec/stopMatchingBehavior";
/// The label of a profile that an EventTrigger has made for one cluster, and makes again for the other side.
const MADE_BY_TRIGGER: &str = "eventtrigger.lib.projectsveltos.io/eventtriggername";
/// The label of a tenant's profile, which is deployed with the credential of a RoleRequest.
const TENANT: &str = "projectsveltos.io/serviceaccount-name";

/// Returns each object that deploys to the cluster, with the JSON pointer of what it deploys.
pub fn check(
    inventory: &Inventory,
    cluster: &ClusterMove,
    findings: &mut HandoverFindings,
) -> Vec<(Stored, &'static str)> {
    let mut deploying = Vec::new();
    // What keeps add-ons in place is checked first, so that its remedies are printed first.
    for (kind, spec) in [
        (&PROMOTION, "/spec/profileSpec"),
        (&EVENT_TRIGGER, "/spec"),
        (&CLUSTER_PROFILE, "/spec"),
        (&PROFILE, "/spec"),
    ] {
        for object in inventory.all(kind) {
            let mut sides = [&cluster.original].into_iter().chain(&cluster.pointer);
            let has_deployed =
                summaries(inventory, cluster.source()).any(|it| it.is_owned_by(&object));
            if has_deployed || sides.any(|side| deploys_to(inventory, &object, side)) {
                check_deploying(inventory, cluster, &object, spec, findings);
                deploying.push((object, spec));
            }
        }
    }
    for kind in
        [&PROMOTION, &EVENT_TRIGGER, &CLUSTER_PROFILE, &PROFILE, &CLUSTER_SET, &SET, &HEALTH_CHECK]
    {
        for object in inventory.all(kind).iter().filter(|it| it.label(MADE_BY_TRIGGER).is_none()) {
            selectors(object).iter().for_each(|selector| selector.check(cluster, findings));
            check_names(inventory, cluster, object, findings);
            check_failover(cluster, object, findings);
        }
    }
    for request in inventory.all(&ROLE_REQUEST) {
        check_role_request(cluster, &request, findings);
    }
    deploying.retain(|(object, _)| object.label(MADE_BY_TRIGGER).is_none());
    deploying
}

/// Whether the object selects this side or names it, or has it from a set.
pub fn deploys_to(inventory: &Inventory, object: &Stored, side: &Side) -> bool {
    let kind = if object.kind == &PROFILE { &SET } else { &CLUSTER_SET };
    let sets = each(&object["spec"]["setRefs"]).chain(each(&object["spec"]["clusterSetRefs"]));
    let mut sets = sets.filter_map(|name| inventory.get(kind, object.namespace(), text(name)));
    selectors(object).iter().any(|selector| selector.selects(side))
        || !references_to(object, side).is_empty()
        || sets.any(|set| has_chosen(&set, side))
}

fn selectors(object: &Stored) -> Vec<Selecting<'_>> {
    let stages = (0..each(&object["spec"]["stages"]).count())
        .map(|at| format!("/spec/stages/{at}/clusterSelector"));
    let others = ["clusterSelector", "sourceClusterSelector", "destinationClusterSelector"];
    let paths = others.into_iter().map(|field| format!("/spec/{field}")).chain(stages);
    let selecting =
        |path| Selecting { object, path, namespace: object.namespace(), empty_matches: false };
    paths.filter(|path| !object.at(path).is_null()).map(selecting).collect()
}

/// The JSON pointers of the references by which the object names this side.
fn references_to(object: &Stored, side: &Side) -> Vec<String> {
    let listed = (0..each(&object["spec"]["clusterRefs"]).count())
        .map(|at| format!("/spec/clusterRefs/{at}"));
    let paths = listed.chain(["/spec/destinationCluster".into()]);
    paths.filter(|path| is_reference_to(object.at(path), object, side)).collect()
}

fn has_chosen(set: &Stored, side: &Side) -> bool {
    each(&set["status"]["selectedClusterRefs"]).any(|it| is_reference_to(it, set, side))
}

fn check_deploying(
    inventory: &Inventory,
    cluster: &ClusterMove,
    object: &Stored,
    spec: &str,
    findings: &mut HandoverFindings,
) {
    let id = &cluster.id;
    let behaviour = format!("{spec}/stopMatchingBehavior");
    if object.at(&behaviour) != LEAVE {
        findings.add(id, object, WITHDRAWS, set(object, &behaviour, &LEAVE.into()));
    }
    if object.label(TENANT).is_some() && !cluster.is_back {
        findings.add(
            id,
            object,
            "is a tenant's, and its RoleRequest cannot work through a pointer",
            None,
        );
    }
    let mode = text(object.at(&format!("{spec}/syncMode")));
    if mode == "DryRun" {
        findings.add(
            id,
            object,
            "has the syncMode DryRun, in which Sveltos lets go of no cluster",
            None,
        );
    }
    let summary = summaries(inventory, cluster.source()).find(|it| it.is_owned_by(object));
    let is_profile = object.kind == &CLUSTER_PROFILE || object.kind == &PROFILE;
    let is_starting = !cluster.is_back && cluster.stand == Stand::OnOriginal;
    match summary {
        // Sveltos acts on the summary's copy, which a OneTime profile never updates, and which
        // `maxUpdate` may hold back.
        Some(summary)
            if withdraws(&summary) && (mode == "OneTime" || object.at(&behaviour) == LEAVE) =>
        {
            findings.add(id, &summary, WITHDRAWS, set(&summary, COPIED_BEHAVIOUR, &LEAVE.into()));
        }
        Some(summary)
            if is_starting && feature_states(&summary).any(|it| it.starts_with("Failed")) =>
        {
            findings.add(
                id,
                &summary,
                "is failing, so nothing would show that the pointer works",
                None,
            );
        }
        None if is_profile && is_starting && deploys_to(inventory, object, &cluster.original) => {
            findings.add(
                id,
                object,
                "has not deployed to the original, and so would deploy something new",
                None,
            );
        }
        _ => {}
    }
}

fn withdraws(summary: &Stored) -> bool {
    summary.at(COPIED_BEHAVIOUR) != LEAVE
}

fn check_names(
    inventory: &Inventory,
    cluster: &ClusterMove,
    object: &Stored,
    findings: &mut HandoverFindings,
) {
    let Some((source, Side { object: to, .. })) = cluster.sides() else { return };
    let other = json!({"apiVersion": to["apiVersion"], "kind": to.kind.kind, "namespace": to.namespace(), "name": to.name()});
    let can_name_it = object.namespace().is_empty() || object.namespace() == to.namespace();
    // Changing the reference lets go of the cluster, so that patch waits until it would do no harm.
    let would_withdraw =
        summaries(inventory, source).any(|it| it.is_owned_by(object) && withdraws(&it));
    for path in references_to(object, source) {
        let cause = format!(
            "names the {}, and so would not let go of it ({})",
            source.role,
            field_name(&path)
        );
        findings.add(
            &cluster.id,
            object,
            &cause,
            replace(object, &path, &other).filter(|_| can_name_it && !would_withdraw),
        );
    }
}

/// A set that loses a cluster takes any other that matches, and its profiles then deploy there.
fn check_failover(cluster: &ClusterMove, set: &Stored, findings: &mut HandoverFindings) {
    let count = |field| each(&set["status"][field]).count();
    if has_chosen(set, cluster.source())
        && count("matchingClusterRefs") > count("selectedClusterRefs")
    {
        let cause = "would choose another cluster in this one's place; narrow its selector to those that it has chosen";
        findings.add(&cluster.id, set, cause, None);
    }
}

/// A RoleRequest has no LeavePolicies, and its tokens are not valid at the proxy. So it must stay with the original.
fn check_role_request(cluster: &ClusterMove, request: &Stored, findings: &mut HandoverFindings) {
    for selector in selectors(request) {
        if selector.selects(&cluster.original) && selector.keeps_original(cluster).contains(&false)
        {
            let cause = format!(
                "would remove its roles from the cluster; take {} out of its selector",
                names::HANDED_OVER
            );
            findings.add(&cluster.id, request, &cause, None);
        }
        if selector.selects_bare_pointer(cluster)
            || cluster.pointer.iter().any(|it| selector.selects(it))
        {
            let cause = "would match the pointer, through which it cannot work";
            findings.add(&cluster.id, request, cause, selector.excluding(names::TARGET));
        }
    }
}
