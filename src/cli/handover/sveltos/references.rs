//! Whether a profile deploys the same through either side: its templates, and the objects that it refers to.

use serde_json::json;
use wildmatch::WildMatch;

use super::*;
use crate::cli::handover::findings::set;
use crate::cli::handover::selection::field_name;
use crate::cli::handover::templates::{Differences, renaming_at};
use crate::cluster::kubeconfig::decode_base64;

const FLUX: &str = "source.toolkit.fluxcd.io";
/// The kinds from which Sveltos takes what it deploys.
static CONTENT_KINDS: [WatchedKind; 5] = [
    WatchedKind::new("ConfigMap", ""),
    WatchedKind::new("Secret", ""),
    WatchedKind::new("GitRepository", FLUX),
    WatchedKind::new("OCIRepository", FLUX),
    WatchedKind::new("Bucket", FLUX),
];
/// Where a profile refers to such content. `*` stands for each item of a list.
const CONTENT: [&str; 5] = [
    "policyRefs/*",
    "kustomizationRefs/*",
    "kustomizationRefs/*/valuesFrom/*",
    "helmCharts/*/valuesFrom/*",
    "patchesFrom/*",
];
/// Where it refers to other objects.
const OTHERS: [&str; 5] = [
    "templateResourceRefs/*/resource",
    "helmCharts/*/registryCredentialsConfig/credentials",
    "helmCharts/*/registryCredentialsConfig/ca",
    "policyRefs/*/remoteURL/secretRef",
    "kustomizationRefs/*/remoteURL/secretRef",
];
const TEMPLATE_ANNOTATIONS: [&str; 2] =
    ["projectsveltos.io/template", "projectsveltos.io/instantiate"];
const UNREADABLE: &str = "cannot be read here, so what it uses of the cluster is not known";

pub async fn check(
    inventory: &Inventory,
    cluster: &ClusterMove,
    profile: &Stored,
    spec: &str,
    findings: &mut HandoverFindings,
) {
    let Some((source, destination)) = cluster.sides() else { return };
    let (id, role) = (&cluster.id, destination.role);
    let differences = Differences::between(&parameters(source), &parameters(destination));
    let differs = |used: &str| format!("uses .{used}, which differs on the {role}");
    for (path, used) in differences.used_in(profile.at(spec), spec) {
        let renames = renaming_at(&path);
        findings.add(
            id,
            profile,
            &format!("{}{renames} ({})", differs(&used), field_name(&path)),
            None,
        );
    }

    let home = source.object.namespace();
    for path in CONTENT.iter().chain(&OTHERS).flat_map(|pattern| expand(profile, spec, pattern)) {
        let reference = profile.at(&path);
        let is_beside_cluster =
            reference["name"].is_string() && text(&reference["namespace"]).is_empty();
        if is_beside_cluster
            && profile.namespace().is_empty()
            && home != destination.object.namespace()
        {
            let cause = format!(
                "would look in the {role}'s namespace, since it names none ({})",
                field_name(&path)
            );
            // One namespace is right only if every cluster of the profile is in it.
            let is_only_home =
                each(&profile["status"]["matchingClusters"]).all(|it| it["namespace"] == home);
            let remedy =
                set(profile, &format!("{path}/namespace"), &home.into()).filter(|_| is_only_home);
            findings.add(id, profile, &cause, remedy);
        }
    }

    for path in CONTENT.iter().flat_map(|pattern| expand(profile, spec, pattern)) {
        let reference = profile.at(&path);
        if reference["remoteURL"]["template"] == true {
            findings.add(
                id,
                profile,
                &format!("has a template that {UNREADABLE} ({})", field_name(&path)),
                None,
            );
        }
        let Some(kind) = CONTENT_KINDS.iter().find(|kind| reference["kind"] == kind.kind) else {
            continue;
        };
        let namespaces = [profile.namespace(), text(&reference["namespace"]), home];
        let namespace =
            namespaces.into_iter().find(|it| !it.is_empty()).filter(|it| !it.contains("{{"));
        let candidates = inventory.list_once(kind, namespace.unwrap_or_default()).await;
        let candidates = candidates.unwrap_or_else(|error| {
            findings.add(
                id,
                profile,
                &format!("refers to a {} that cannot be read: {error}", kind.kind),
                None,
            );
            Vec::new()
        });
        let name = any_instance_of(text(&reference["name"]));
        for content in candidates.iter().filter(|it| name.matches(it.name())) {
            if let Some(cause) = use_of_differences(content, &differences, differs) {
                findings.add(id, content, &format!("{cause}; {profile} deploys it"), None);
            }
        }
    }
}

/// What Sveltos gives a template.
fn parameters(side: &Side) -> Value {
    let mut cluster = Value::clone(&side.object);
    cluster["metadata"]["labels"] = json!(side.labels);
    let of_capi = |field: &str| cluster["spec"][field]["name"].clone();
    json!({"InfrastructureProvider": of_capi("infrastructureRef"), "KubeadmControlPlane": of_capi("controlPlaneRef"), "Cluster": cluster})
}

fn use_of_differences(
    content: &Stored,
    differences: &Differences,
    differs: impl Fn(&str) -> String,
) -> Option<String> {
    if !TEMPLATE_ANNOTATIONS.iter().any(|key| content.annotation(key).is_some()) {
        return None;
    }
    if content.kind.group == FLUX || content["binaryData"].is_object() {
        return Some(format!("is a template that {UNREADABLE}"));
    }
    let mut values = content["data"].as_object()?.values().map(text);
    values.find_map(|value| {
        let decoded = (content.kind.kind == "Secret").then(|| decode_base64(value)).flatten();
        match decoded.as_deref().map_or(Ok(value), str::from_utf8) {
            Ok(template) => differences.used_by(template).map(|used| differs(&used)),
            Err(_) => Some(format!("is a template that {UNREADABLE}")),
        }
    })
}

/// The JSON pointers below `path` that a pattern stands for, and at which the object has a value.
fn expand(object: &Stored, path: &str, pattern: &str) -> Vec<String> {
    let (step, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
    let steps = match step {
        "" => return Vec::from_iter((!object.at(path).is_null()).then(|| path.into())),
        "*" => Vec::from_iter((0..each(object.at(path)).count()).map(|at| at.to_string())),
        field => vec![field.into()],
    };
    steps.iter().flat_map(|step| expand(object, &format!("{path}/{step}"), rest)).collect()
}

/// Matches every name that a templated one may become.
fn any_instance_of(name: &str) -> WildMatch {
    match (name.split_once("{{"), name.rsplit_once("}}")) {
        (Some((before, _)), Some((_, after))) => WildMatch::new(&format!("{before}*{after}")),
        _ => WildMatch::new(name),
    }
}
