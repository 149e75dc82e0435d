//! The checks of an Application that deploys through the side which is to be let go.

use wildmatch::WildMatch;

use super::*;
use crate::cli::handover::findings::{replace, set as set_field};

/// `set` is the ApplicationSet that has generated it.
pub fn check(
    inventory: &Inventory,
    cluster: &ClusterMove,
    application: &Stored,
    set: Option<&Stored>,
    findings: &mut HandoverFindings,
) {
    let (id, source) = (&cluster.id, cluster.source());
    let sides = cluster.sides();
    if let Some((source, destination)) = sides {
        check_project(inventory, cluster, application, (source, destination), findings);
    }
    let Some(set) = set.filter(|set| sets::selects(set, source)) else {
        let Some((_, destination)) = sides else { return };
        let cause = format!("names the {}, and so would not let go of it", source.role);
        let field = if text(application.at("/spec/destination/server")).is_empty() {
            "name"
        } else {
            "server"
        };
        let remedy = replace(
            application,
            &format!("/spec/destination/{field}"),
            &key(destination, field).into(),
        );
        return match set {
            Some(set) => findings.add(
                id,
                set,
                &format!("{cause}; change the generator of {application}"),
                None,
            ),
            None => findings.add(id, application, &cause, remedy),
        };
    };

    let Some((source, destination)) = sides else { return };
    let is_renamed = sets::differences(source, destination)
        .used_by(text(set.at("/spec/template/metadata/name")));
    if let Some(cause) = is_renamed.and_then(|_| renamed_release(application)) {
        findings.add(id, set, cause, None);
    }
}

/// Checks any Application of a set that selects the cluster, since one that deploys elsewhere may be
/// deleted too.
pub fn check_finalizers(
    cluster: &ClusterMove,
    application: &Stored,
    findings: &mut HandoverFindings,
) {
    for finalizer in
        each(&application["metadata"]["finalizers"]).filter(|it| is_deleting_finalizer(it))
    {
        let cause = format!(
            "has the finalizer {}, so its deletion would reach the cluster",
            text(finalizer)
        );
        findings.add(&cluster.id, application, &cause, None);
    }
}

/// A release with no name of its own has its Application's.
fn renamed_release(application: &Stored) -> Option<&'static str> {
    let (spec, status) = (&application["spec"], &application["status"]);
    let sources = match each(&spec["sources"]).count() {
        0 => vec![(&spec["source"], &status["sourceType"])],
        count => {
            Vec::from_iter((0..count).map(|at| (&spec["sources"][at], &status["sourceTypes"][at])))
        }
    };
    let mut unnamed =
        sources.into_iter().filter(|(source, _)| text(&source["helm"]["releaseName"]).is_empty());
    unnamed.find_map(|(source, kind)| match text(kind) {
        _ if kind == "Helm" || source["chart"].is_string() || source["helm"].is_object() => Some(
            "would rename a Helm release, which is named after its Application; set helm.releaseName to \
             the present name, from a copied label if need be",
        ),
        "" if source["path"].is_string() => Some("has an Application whose kind of source is not known yet, and may be a Helm chart"),
        _ => None,
    })
}

fn check_project(
    inventory: &Inventory,
    cluster: &ClusterMove,
    application: &Stored,
    (source, destination): (&Side, &Side),
    findings: &mut HandoverFindings,
) {
    let Some(project) =
        inventory.get(&PROJECT, source.object.namespace(), text(application.at("/spec/project")))
    else {
        return;
    };
    let namespace = text(application.at("/spec/destination/namespace"));
    if allows(&project, source, namespace) && !allows(&project, destination, namespace) {
        let entry = json!({"server": key(destination, "server"), "namespace": namespace});
        let cause = format!("does not allow the {} as a destination", destination.role);
        findings.add(
            &cluster.id,
            &project,
            &cause,
            set_field(&project, "/spec/destinations/-", &entry),
        );
    }
}

fn allows(project: &Stored, side: &Side, namespace: &str) -> bool {
    let matches = |pattern: &Value, value: &str| match text(pattern).strip_prefix('!') {
        Some(denied) => !WildMatch::new(denied).matches(value),
        None => WildMatch::new(text(pattern)).matches(value),
    };
    let own = ["server", "name"].map(|field| (field, key(side, field)));
    let entries = each(&project["spec"]["destinations"]);
    let entries = Vec::from_iter(entries.filter(|entry| matches(&entry["namespace"], namespace)));
    let admits = |entry: &&Value| own.iter().any(|(field, value)| matches(&entry[field], value));
    let denies = |entry: &&Value| {
        !admits(entry) && own.iter().any(|(field, _)| text(&entry[field]).starts_with('!'))
    };
    entries.iter().any(admits) && !entries.iter().any(denies)
}
