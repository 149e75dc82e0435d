//! What each kind of controller needs in order to reach a cluster through the proxy.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Uri;
use serde_json::{Value, json};

use crate::model::{ClusterId, Labels, names};
use crate::util::text::yaml::{self, WriteError};

/// A plugin that prints the token file, since Argo CD has no field for one. The short expiry makes
/// client-go run it again in time.
const PRINT_TOKEN: &str = r#"printf '{"apiVersion":"client.authentication.k8s.io/v1beta1","kind":"ExecCredential","status":{"token":"%s","expirationTimestamp":"%s"}}' "$(cat "$0")" "$(date -u -d '+1 minute' +%FT%TZ)""#;

/// The settings that are the same for every cluster.
pub struct Shared {
    pub address: Uri,
    pub tls_server_name: Option<String>,
    pub ca: Option<String>,
    pub ca_file: Option<String>,
    pub token_file: String,
}

/// One cluster, and the objects that will point at it.
pub struct Pointer {
    pub id: ClusterId,
    pub server: String,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
}

impl Shared {
    pub fn kubeconfig(&self, pointers: &[Pointer]) -> Value {
        let cluster = |pointer: &Pointer| {
            let copy = self.ca.as_ref().filter(|_| self.ca_file.is_none());
            let fields = without_nulls(json!({
                "server": pointer.server,
                "tls-server-name": self.tls_server_name,
                "certificate-authority": self.ca_file,
                "certificate-authority-data": copy.map(|ca| STANDARD.encode(ca)),
            }));
            json!({"name": pointer.id.as_str(), "cluster": fields})
        };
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

    pub fn secret(&self, pointer: &Pointer) -> Result<Value, WriteError> {
        self.kubeconfig_secret(pointer, &format!("{}-kubeconfig", pointer.name), "value")
    }

    /// A SveltosCluster and its Secret. It has no `tokenRequestRenewalOption`, since renewal would
    /// replace the kubeconfig.
    pub fn sveltos(&self, pointer: &Pointer) -> Result<[Value; 2], WriteError> {
        let secret = format!("{}-sveltos-kubeconfig", pointer.name);
        let mut cluster =
            pointer.object("lib.projectsveltos.io/v1beta1", "SveltosCluster", &pointer.name);
        cluster["metadata"]["labels"] = json!(pointer.labels);
        cluster["spec"] = json!({"kubeconfigName": secret, "kubeconfigKeyName": "kubeconfig"});
        Ok([self.kubeconfig_secret(pointer, &secret, "kubeconfig")?, cluster])
    }

    pub fn flux(&self, pointer: &Pointer, service_account: &str) -> Value {
        let mut config_map = pointer.object("v1", "ConfigMap", &pointer.name);
        config_map["data"] = without_nulls(json!({
            "provider": "generic",
            "address": pointer.server,
            "ca.crt": self.ca,
            "audiences": "fleetgate",
            "serviceAccountName": service_account,
        }));
        config_map
    }

    pub fn argocd(&self, pointer: &Pointer) -> Value {
        let config = json!({
            "tlsClientConfig": without_nulls(json!({
                "caData": self.ca.as_ref().map(|ca| STANDARD.encode(ca)),
                "serverName": self.tls_server_name,
            })),
            "execProviderConfig": {
                "apiVersion": "client.authentication.k8s.io/v1beta1",
                "command": "sh",
                "args": ["-c", PRINT_TOKEN, self.token_file],
            },
        });
        let mut secret = pointer.object("v1", "Secret", &pointer.name);
        secret["metadata"]["labels"] = json!(pointer.labels);
        secret["metadata"]["labels"]["argocd.argoproj.io/secret-type"] = "cluster".into();
        secret["stringData"] = json!({"name": pointer.name, "server": pointer.server, "config": format!("{config:#}\n")});
        secret
    }

    fn kubeconfig_secret(
        &self,
        pointer: &Pointer,
        name: &str,
        key: &str,
    ) -> Result<Value, WriteError> {
        let mut secret = pointer.object("v1", "Secret", name);
        secret["stringData"] =
            json!({key: yaml::write(&self.kubeconfig(std::slice::from_ref(pointer)))?});
        Ok(secret)
    }
}

impl Pointer {
    /// An empty object that is marked as ignored, so that fleetgate does not serve a cluster that
    /// leads back to itself.
    fn object(&self, api_version: &str, kind: &str, name: &str) -> Value {
        let annotations = json!({names::IGNORE: "true", names::POINTS_AT: self.id.as_str()});
        let metadata =
            json!({"name": name, "namespace": self.namespace, "annotations": annotations});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
    }
}

/// Removes the labels by which another controller would take the copy for its own.
pub fn portable(mut labels: Labels) -> Labels {
    const OWNERS: [&str; 6] = [
        "fleetgate.dev",
        "app.kubernetes.io",
        "argocd.argoproj.io",
        "toolkit.fluxcd.io",
        "cluster.x-k8s.io",
        "helm.sh",
    ];
    let is_owned = |prefix: &str| OWNERS.iter().any(|owner| prefix.ends_with(owner));
    labels.retain(|key, _| !key.split_once('/').is_some_and(|(prefix, _)| is_owned(prefix)));
    labels
}

fn without_nulls(mut object: Value) -> Value {
    object
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}
