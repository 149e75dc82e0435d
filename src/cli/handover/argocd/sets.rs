//! The checks of an ApplicationSet.

use super::*;
use crate::cli::handover::findings::{replace, set as set_field};
use crate::cli::handover::selection::{Selecting, field_name};
use crate::cli::handover::templates::{Differences, renaming_at};

const PRESERVES: &str = "/spec/syncPolicy/preserveResourcesOnDeletion";
/// The parts of a template that are meant to follow the cluster's name and server.
const MAY_DIFFER: [&str; 5] = [
    "/template/metadata/name",
    "/template/metadata/labels/",
    "/template/metadata/annotations/",
    "/template/spec/destination/name",
    "/template/spec/destination/server",
];

pub fn check(cluster: &ClusterMove, set: &Stored, findings: &mut HandoverFindings) {
    let selectors = cluster_selectors(set);
    if selectors.iter().any(|selector| selector.selects_either(cluster)) {
        check_deletion(cluster, set, findings);
        check_templates(cluster, set, findings);
    }
    selectors.iter().for_each(|selector| selector.check(cluster, findings));
}

/// The selectors of its cluster generators, however deeply they are nested.
pub fn cluster_selectors(set: &Stored) -> Vec<Selecting<'_>> {
    let of_clusters =
        generators(set, "/spec").into_iter().filter(|path| set.at(path)["clusters"].is_object());
    let selecting = |path| Selecting {
        object: set,
        path: format!("{path}/clusters/selector"),
        namespace: "",
        empty_matches: true,
    };
    of_clusters.map(selecting).collect()
}

pub fn selects(set: &Stored, side: &Side) -> bool {
    cluster_selectors(set).iter().any(|selector| selector.selects(side))
}

pub fn preserves_resources(set: &Stored) -> bool {
    set.at(PRESERVES) == true
}

/// A generator that is combined or filtered may give a cluster that it selects no Application.
pub fn surely_deploys_to(set: &Stored, side: &Side) -> bool {
    let is_plain = |generator: &Value| {
        generator["selector"].is_null()
            && generator["clusters"].is_object()
            && generator["clusters"]["flatList"] != true
    };
    let destination = set.at("/spec/template/spec/destination");
    each(&set["spec"]["generators"]).all(is_plain)
        && ["server", "name"].iter().any(|field| text(&destination[field]).contains("{{"))
        && selects(set, side)
}

/// What differs between the parameters that a cluster generator gives for the two sides.
pub fn differences(one: &Side, other: &Side) -> Differences {
    let parameters = |side: &Side| {
        let metadata =
            json!({"labels": side.labels, "annotations": side.object["metadata"]["annotations"]});
        let [name, server, project] = ["name", "server", "project"].map(|it| key(side, it));
        // With `flatList`, all the clusters come in `clusters`.
        json!({"name": name, "nameNormalized": name, "clusters": name, "server": server, "project": project, "metadata": metadata})
    };
    Differences::between(&parameters(one), &parameters(other))
}

fn generators(set: &Stored, parent: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for at in 0..each(&set.at(parent)["generators"]).count() {
        let path = format!("{parent}/generators/{at}");
        paths.extend(
            ["matrix", "merge"].iter().flat_map(|kind| generators(set, &format!("{path}/{kind}"))),
        );
        paths.push(path);
    }
    paths
}

fn check_deletion(cluster: &ClusterMove, set: &Stored, findings: &mut HandoverFindings) {
    let mut find = |cause: &str, remedy| findings.add(&cluster.id, set, cause, remedy);
    if !preserves_resources(set) {
        let cause = "would delete what it has deployed, since it lacks preserveResourcesOnDeletion";
        find(cause, set_field(set, PRESERVES, &true.into()));
    }
    let path = "/spec/template/metadata/finalizers";
    if each(set.at(path)).any(is_deleting_finalizer) {
        let others =
            json!(Vec::from_iter(each(set.at(path)).filter(|it| !is_deleting_finalizer(it))));
        find(
            "would delete what it has deployed, since its template has a finalizer",
            replace(set, path, &others),
        );
    }
    let policy = "/spec/syncPolicy/applicationsSync";
    if matches!(text(set.at(policy)), "create-only" | "create-update") {
        let cause = "would not let go of the cluster, since it deletes no Application";
        find(cause, replace(set, policy, &"sync".into()));
    }
}

fn check_templates(cluster: &ClusterMove, set: &Stored, findings: &mut HandoverFindings) {
    let Some((source, destination)) = cluster.sides() else { return };
    let differences = differences(source, destination);
    let mut uses = differences.used_in(&set["spec"], "/spec");
    let names_the_cluster = |used: &str| matches!(used, "name" | "nameNormalized" | "server");
    uses.retain(|(path, used)| {
        let is_expected =
            |part: &&str| path.ends_with(part) || (part.ends_with('/') && path.contains(part));
        !(names_the_cluster(used) && MAY_DIFFER.iter().any(is_expected))
    });
    for path in generators(set, "/spec") {
        let generator = set.at(&path);
        let plain =
            generator["selector"]["matchLabels"].as_object().into_iter().flat_map(|it| it.keys());
        let filters = each(&generator["selector"]["matchExpressions"]).map(|it| &it["key"]);
        let keys = filters
            .chain(each(&generator["merge"]["mergeKeys"]))
            .map(text)
            .chain(plain.map(String::as_str));
        uses.extend(
            keys.filter(|key| differences.includes(key)).map(|key| (path.clone(), key.into())),
        );
    }
    for (path, used) in uses {
        let renames = renaming_at(&path);
        let cause = format!(
            "uses {used}, which differs on the {}{renames} ({})",
            destination.role,
            field_name(&path)
        );
        findings.add(&cluster.id, set, &cause, None);
    }
}
