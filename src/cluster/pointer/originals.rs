//! The objects that enrol a cluster or hold its credential, which no pointer may replace.

use serde_json::Value;

use crate::model::{ClusterId, SourceKind, Status};

const CAPI_SUFFIXES: [&str; 7] =
    ["-kubeconfig", "-user-kubeconfig", "-kubeconfig-user", "-ca", "-etcd", "-proxy", "-sa"];

/// Whether applying `object` would replace the cluster's own object or one of its Secrets.
///
/// A status with nothing but an id is enough for the names that its manager gives by default.
pub fn replaced_by(object: &Value, status: &Status) -> bool {
    let Ok(id) = ClusterId::parse(&status.id) else { return false };
    let text = |field: &str| object["metadata"][field].as_str().unwrap_or_default();
    let (name, is_beside) = (text("name"), text("namespace") == id.namespace());
    match object["kind"].as_str() {
        Some("SveltosCluster") => {
            is_beside && id.source() == SourceKind::Sveltos && name == id.name()
        }
        Some("Secret") => {
            let mut read =
                status.keys.iter().map(|key| &key.secret).chain(&status.credential.secret);
            (is_beside && is_usual_secret(name, &id))
                || read.any(|secret| secret.split_once('/') == Some((text("namespace"), name)))
        }
        _ => false,
    }
}

fn is_usual_secret(name: &str, id: &ClusterId) -> bool {
    let suffix = name.strip_prefix(id.name());
    match id.source() {
        SourceKind::Capi => suffix.is_some_and(|suffix| CAPI_SUFFIXES.contains(&suffix)),
        SourceKind::Sveltos => suffix == Some("-sveltos-kubeconfig"),
        SourceKind::Argocd | SourceKind::Secret => suffix == Some(""),
        SourceKind::Kubermatic => matches!(name, "admin-kubeconfig" | "internal-admin-kubeconfig"),
        SourceKind::KubermaticSeed | SourceKind::File => false,
    }
}
