//! The objects that each kind of controller reads.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::{Pointer, PointerReader};
use crate::config::Form;
use crate::model::names;
use crate::util::json::without_nulls;
use crate::util::text::yaml::{self, WriteError};

/// A plugin that prints the token file, since Argo CD has no field for one. The short expiry makes
/// client-go run it again in time.
const PRINT_TOKEN: &str = r#"printf '{"apiVersion":"client.authentication.k8s.io/v1beta1","kind":"ExecCredential","status":{"token":"%s","expirationTimestamp":"%s"}}' "$(cat "$0")" "$(date -u -d '+1 minute' +%FT%TZ)""#;

/// One of the objects of a form.
pub struct PointerKind {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// What follows the pointer's name in the object's.
    pub suffix: &'static str,
}

const SECRET: PointerKind = PointerKind { api_version: "v1", kind: "Secret", suffix: "" };

/// A form's objects, each after those that it refers to.
pub fn kinds(form: Form) -> &'static [PointerKind] {
    match form {
        Form::Argocd | Form::MulticlusterRuntime => &[SECRET],
        Form::Secret => &[PointerKind { suffix: "-kubeconfig", ..SECRET }],
        Form::Flux => &[PointerKind { kind: "ConfigMap", ..SECRET }],
        Form::Sveltos => &[
            PointerKind { suffix: "-sveltos-kubeconfig", ..SECRET },
            PointerKind {
                api_version: "lib.projectsveltos.io/v1beta1",
                kind: "SveltosCluster",
                suffix: "",
            },
        ],
        Form::Clusterprofile => &[PointerKind {
            api_version: "multicluster.x-k8s.io/v1alpha1",
            kind: "ClusterProfile",
            suffix: "",
        }],
    }
}

/// An object for each of [`kinds`]. The last is the one by which a controller selects the cluster.
pub fn render(
    form: Form,
    reader: &PointerReader,
    pointer: &Pointer,
) -> Result<Vec<Value>, WriteError> {
    let kubeconfig = |key: &str| {
        let text = yaml::write(&reader.kubeconfig(std::slice::from_ref(pointer)))?;
        Ok::<_, WriteError>(json!({"stringData": {key: text}}))
    };
    let mut labels = pointer.labels.clone();
    let mut label = |key: &str, value: &str| drop(labels.insert(key.into(), value.into()));
    let mut objects = match form {
        Form::Secret => vec![kubeconfig("value")?],
        Form::Flux => vec![flux(reader, pointer)],
        Form::Sveltos => vec![kubeconfig("kubeconfig")?, sveltos_cluster(pointer)],
        Form::Argocd => {
            label("argocd.argoproj.io/secret-type", "cluster");
            vec![argocd(reader, pointer)]
        }
        Form::MulticlusterRuntime => {
            label("sigs.k8s.io/multicluster-runtime-kubeconfig", "true");
            vec![kubeconfig("kubeconfig")?]
        }
        Form::Clusterprofile => {
            label("x-k8s.io/cluster-manager", "fleetgate");
            vec![cluster_profile(reader, pointer)]
        }
    };
    for (object, kind) in objects.iter_mut().zip(kinds(form)) {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind.kind.into();
        let metadata = &mut object["metadata"];
        metadata["name"] = format!("{}{}", pointer.name, kind.suffix).into();
        metadata["namespace"] = pointer.namespace.clone().into();
        // Without this, fleetgate would serve a cluster that leads back to itself.
        metadata["annotations"][names::IGNORE] = "true".into();
        metadata["annotations"][names::POINTS_AT] = pointer.id.as_str().into();
    }
    if let Some(selected) = objects.last_mut().filter(|_| !labels.is_empty()) {
        selected["metadata"]["labels"] = json!(labels);
    }
    Ok(objects)
}

impl PointerReader {
    pub fn kubeconfig(&self, pointers: &[Pointer]) -> Value {
        let cluster = |pointer: &Pointer| json!({"name": pointer.id.as_str(), "cluster": self.cluster(pointer)});
        let context = |Pointer { id, .. }: &Pointer| json!({"name": id.as_str(), "context": {"cluster": id.as_str(), "user": "fleetgate"}});
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            // Set a current context only for a single cluster. Among several, it would be a guess
            // at where to write.
            "current-context": if let [only] = pointers { only.id.as_str() } else { "" },
            "clusters": Vec::from_iter(pointers.iter().map(cluster)),
            "contexts": Vec::from_iter(pointers.iter().map(context)),
            "users": [{"name": "fleetgate", "user": {"tokenFile": self.token_file}}],
        })
    }

    /// A kubeconfig's `cluster`.
    fn cluster(&self, pointer: &Pointer) -> Value {
        let copy = self.ca.as_ref().filter(|_| self.ca_file.is_none());
        without_nulls(json!({
            "server": pointer.server,
            "tls-server-name": self.tls_server_name,
            "certificate-authority": self.ca_file,
            "certificate-authority-data": copy.map(|ca| STANDARD.encode(ca)),
        }))
    }
}

/// It has no `tokenRequestRenewalOption`, since renewal would replace the kubeconfig.
fn sveltos_cluster(Pointer { name, restrictions, .. }: &Pointer) -> Value {
    let mut cluster = json!({"spec": without_nulls(json!({
        "kubeconfigName": format!("{name}-sveltos-kubeconfig"),
        "kubeconfigKeyName": "kubeconfig",
        "paused": restrictions.paused.then_some(true),
        "activeWindow": restrictions.active_window,
        "readinessChecks": restrictions.readiness_checks,
        "livenessChecks": restrictions.liveness_checks,
        "consecutiveFailureThreshold": restrictions.consecutive_failure_threshold,
    }))});
    cluster["metadata"]["annotations"] = without_nulls(json!({
        names::SVELTOS_SHARD: restrictions.sharding_key,
        names::SVELTOS_AGENT_OVERRIDE: restrictions.agent_override,
        names::SVELTOS_DRIFT_OVERRIDE: restrictions.drift_detection_override,
    }));
    cluster
}

fn flux(reader: &PointerReader, pointer: &Pointer) -> Value {
    json!({"data": without_nulls(json!({
        "provider": "generic",
        "address": pointer.server,
        "ca.crt": reader.ca,
        "audiences": "fleetgate",
        "serviceAccountName": reader.service_account,
    }))})
}

fn argocd(reader: &PointerReader, Pointer { name, server, restrictions, .. }: &Pointer) -> Value {
    let config = json!({
        "tlsClientConfig": without_nulls(json!({
            "caData": reader.ca.as_ref().map(|ca| STANDARD.encode(ca)),
            "serverName": reader.tls_server_name,
        })),
        "execProviderConfig": {
            "apiVersion": "client.authentication.k8s.io/v1beta1",
            "command": "sh",
            "args": ["-c", PRINT_TOKEN, reader.token_file],
        },
    });
    let pause =
        json!({names::ARGOCD_SKIP_RECONCILE: restrictions.skip_reconcile.then_some("true")});
    json!({"metadata": {"annotations": without_nulls(pause)}, "stringData": without_nulls(json!({
        "name": name,
        "server": server,
        "config": format!("{config:#}\n"),
        "project": restrictions.project,
        "namespaces": restrictions.namespaces,
        "clusterResources": restrictions.cluster_resources,
        "shard": restrictions.shard,
    }))})
}

fn cluster_profile(reader: &PointerReader, pointer: &Pointer) -> Value {
    json!({
        "spec": {"displayName": pointer.id.as_str(), "clusterManager": {"name": "fleetgate"}},
        "status": {"accessProviders": [{"name": "fleetgate", "cluster": reader.cluster(pointer)}]},
    })
}
