//! Reads a cluster's version, UID, revision and APIs. A credential that may not read them is not a fault.

use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use serde_json::{Value, json};

use super::call::Call;
use crate::cluster::credential::Impersonation;
use crate::cluster::registry::{Cluster, UidCheck};
use crate::model::{Api, Identity};

pub async fn read_version(cluster: &Cluster, call: &Call<'_>) {
    if let Ok(answer) = call.get("/version").await {
        let version = answer.text("/gitVersion", 64).filter(|_| answer.code == StatusCode::OK);
        cluster.health.set_version(version);
    }
}

pub async fn read_identity(cluster: &Cluster, call: &Call<'_>) {
    let uid_check = match call.get("/api/v1/namespaces/kube-system").await {
        Ok(answer) => match answer.code.as_u16() {
            200 => answer.text("/metadata/uid", 64).map_or(UidCheck::Unreadable, UidCheck::Uid),
            403 => return cluster.record_uid_forbidden(call.generation).await,
            401 => return cluster.report_401(call.generation),
            code @ 400..500 if !matches!(code, 408 | 429) => UidCheck::Unreadable,
            code => UidCheck::Unanswered(format!("it answered {code} to the check of its UID")),
        },
        Err((_, cause)) => UidCheck::Unanswered(cause),
    };
    cluster.record_uid_check(call.generation, uid_check).await;
}

/// Only a list gives the cluster's revision, so this asks for one that reads a single key.
pub async fn read_revision(call: &Call<'_>) -> Option<u64> {
    let answer = call.get("/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system").await;
    answer.ok()?.text("/metadata/resourceVersion", 32)?.parse().ok()
}

/// `required` is sorted, so each group and version is asked for once.
pub async fn read_apis(cluster: &Cluster, call: &Call<'_>, required: &[Api]) {
    let mut missing = Vec::new();
    for group in required.chunk_by(|a, b| a.version == b.version) {
        let served = match call.get(&group[0].discovery_path()).await {
            Ok(answer) if answer.code == StatusCode::NOT_FOUND => Some(APIResourceList::default()),
            Ok(answer) if answer.code == StatusCode::OK => {
                serde_json::from_slice(&answer.body).ok()
            }
            Ok(_) => None,
            Err(_) => return,
        };
        let is_missing = |api: &&Api| match &served {
            // Skip subresources. They have a kind too, such as Scale, but cannot be asked for by
            // it.
            Some(list) => {
                !list.resources.iter().any(|r| r.kind == api.kind && !r.name.contains('/'))
            }
            None => cluster.health.is_api_missing(api),
        };
        missing.extend(group.iter().filter(is_missing).cloned());
    }
    cluster.health.set_missing_apis(missing);
}

/// Checks that the credential may impersonate the last caller that met a 403, or else a test user.
pub async fn try_impersonation(cluster: &Cluster, call: Call<'_>) {
    let stand_in = Impersonation::of_caller(&Identity {
        user: "health".into(),
        groups: vec!["system:authenticated".into()],
        ..Identity::default()
    });
    let caller = cluster.health.forbidden_caller();
    let acts_as = caller.as_deref().or(stand_in.as_ref());
    let Ok(answer) = (Call { acts_as, ..call }).get("/version").await else {
        return;
    };
    let message = answer.text("/message", 400).filter(|_| answer.code == StatusCode::FORBIDDEN);
    let mut refusal = message.filter(|text| text.contains("impersonate"));
    if refusal.is_some() {
        match may_impersonate_with_constraints(&call, acts_as.and_then(Impersonation::user)).await {
            Some(false) => {}
            Some(true) => refusal = None,
            None => return,
        }
    }
    cluster.health.set_impersonation_refusal(refusal);
}

/// Constrained impersonation is granted for each kind of request, so a refusal of `/version` does
/// not show that it is missing. `None` if the cluster does not say.
async fn may_impersonate_with_constraints(call: &Call<'_>, user: Option<String>) -> Option<bool> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": {
            "group": "authentication.k8s.io",
            "resource": "users",
            "name": user,
            "verb": "impersonate:user-info",
        }},
    });
    let answer = call.post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review).await;
    let answer: Value = serde_json::from_slice(&answer.ok()?.body).ok()?;
    answer["status"]["allowed"].as_bool()
}
