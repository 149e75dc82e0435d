//! Objects as the fleet managers write them.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Map, Value, json};

use crate::pki::Issued;

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// The text under one key of a stored Secret.
pub fn decoded(secret: &Value, key: &str) -> String {
    String::from_utf8(STANDARD.decode(secret["data"][key].as_str().unwrap()).unwrap()).unwrap()
}

pub fn kubeconfig(server: &str, ca: &str, user: &Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority-data": base64(ca)}}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    })
}

pub fn certificate_user(issued: &Issued) -> Value {
    json!({"client-certificate-data": base64(&issued.certificate), "client-key-data": base64(&issued.key)})
}

/// An unsigned token that claims to expire at this Unix time.
pub fn jwt(subject: &str, expires: i64) -> String {
    format!("e30.{}.c2ln", base64url(json!({"sub": subject, "exp": expires}).to_string()))
}

pub fn secret(namespace: &str, name: &str, keys: &[(&str, &dyn ToString)]) -> Value {
    let encode =
        |(key, value): &(&str, &dyn ToString)| ((*key).into(), base64(value.to_string()).into());
    let data: Map<_, _> = keys.iter().map(encode).collect();
    merged(object("v1", "Secret", namespace, name), &json!({"data": data}))
}

/// A Secret that the `secret` source selects by default.
pub fn labelled_secret(namespace: &str, name: &str, kubeconfig: &dyn ToString) -> Value {
    let label = json!({"metadata": {"labels": {"fleetgate.dev/cluster": "true"}}});
    merged(secret(namespace, name, &[("value", kubeconfig)]), &label)
}

pub fn capi_cluster(namespace: &str, name: &str) -> Value {
    let cluster = object("cluster.x-k8s.io/v1beta2", "Cluster", namespace, name);
    merged(cluster, &json!({"spec": {"paused": false}}))
}

/// The three keys that Cluster API's AWS provider writes for EKS.
pub fn eks_secret(namespace: &str, cluster: &str, inline: &Value) -> Value {
    let token = inline["users"][0]["user"]["token"].as_str().unwrap();
    let mut relative = inline.clone();
    relative["users"][0]["user"] = json!({"tokenFile": "./token-file"});
    let keys: [(_, &dyn ToString); 3] =
        [("value", inline), ("relative", &relative), ("token-file", &token)];
    secret(namespace, &format!("{cluster}-kubeconfig"), &keys)
}

pub fn sveltos_cluster(namespace: &str, name: &str, spec: &Value) -> Value {
    let cluster = object("lib.projectsveltos.io/v1beta1", "SveltosCluster", namespace, name);
    merged(cluster, &json!({"spec": spec}))
}

pub fn sveltos_secret(namespace: &str, cluster: &str, keys: &[(&str, &dyn ToString)]) -> Value {
    secret(namespace, &format!("{cluster}-sveltos-kubeconfig"), keys)
}

pub fn kubermatic_seed(namespace: &str, name: &str, kubeconfig: &Value) -> Value {
    let seed = object("kubermatic.k8c.io/v1", "Seed", namespace, name);
    merged(seed, &json!({"spec": {"kubeconfig": kubeconfig}}))
}

pub fn kubermatic_cluster(name: &str, control_plane_namespace: &str) -> Value {
    let blocks = |block: &str| json!({"cidrBlocks": [block]});
    json!({
        "apiVersion": "kubermatic.k8c.io/v1",
        "kind": "Cluster",
        "metadata": {"name": name},
        "spec": {
            "humanReadableName": name,
            "version": "1.34.0",
            "exposeStrategy": "NodePort",
            "cloud": {"dc": "lab", "providerName": "bringyourown"},
            "clusterNetwork": {
                "dnsDomain": "cluster.local",
                "proxyMode": "iptables",
                "pods": blocks("192.0.2.0/24"),
                "services": blocks("198.51.100.0/24"),
            },
        },
        "status": {"namespaceName": control_plane_namespace},
    })
}

pub fn argocd_secret(namespace: &str, name: &str, server: &str, config: &Value) -> Value {
    let secret =
        secret(namespace, name, &[("name", &"Free Text"), ("server", &server), ("config", config)]);
    merged(secret, &json!({"metadata": {"labels": {"argocd.argoproj.io/secret-type": "cluster"}}}))
}

/// A Lock whose reason is `INC-42`, unless `spec` has another.
pub fn lock(namespace: &str, name: &str, spec: &Value) -> Value {
    let spec = merged(json!({"reason": "INC-42"}), spec);
    merged(object("fleetgate.dev/v1", "Lock", namespace, name), &json!({"spec": spec}))
}

pub fn deletion_budget(namespace: &str, name: &str, spec: &Value) -> Value {
    merged(object("fleetgate.dev/v1", "DeletionBudget", namespace, name), &json!({"spec": spec}))
}

pub fn config_map(namespace: &str, name: &str) -> Value {
    object("v1", "ConfigMap", namespace, name)
}

/// Returns an object with only its type and name. An empty `namespace` makes it cluster-scoped.
pub fn object(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    if !namespace.is_empty() {
        object["metadata"]["namespace"] = namespace.into();
    }
    object
}

/// A selector as the guides to a hand-over have it.
pub fn production() -> Value {
    json!({"matchLabels": {"env": "prod"}, "matchExpressions": [{"key": "fleetgate.dev/handed-over", "operator": "DoesNotExist"}]})
}

pub fn owned_by(object: Value, owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]});
    merged(object, &json!({"metadata": {"ownerReferences": [reference]}}))
}

pub fn annotated(object: Value, name: &str, value: &str) -> Value {
    merged(object, &json!({"metadata": {"annotations": {name: value}}}))
}

/// A CRD that accepts any fields. `name` is `group/version/Kind`.
pub fn crd(name: &str, scope: &str) -> Value {
    let [group, version, kind] = name.split('/').collect::<Vec<_>>()[..] else {
        panic!("{name} is not group/version/Kind");
    };
    let plural = plural(kind);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": group,
        "scope": scope,
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
    });
    let crd = object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "",
        &format!("{plural}.{group}"),
    );
    merged(crd, &json!({"spec": spec}))
}

pub fn plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"))
}

pub fn cluster_profile_crd() -> Value {
    let mut crd = crd("multicluster.x-k8s.io/v1alpha1/ClusterProfile", "Namespaced");
    crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    crd
}

pub fn fleet_crds() -> [Value; 4] {
    [
        crd("cluster.x-k8s.io/v1beta2/Cluster", "Namespaced"),
        crd("lib.projectsveltos.io/v1beta1/SveltosCluster", "Namespaced"),
        crd("kubermatic.k8c.io/v1/Cluster", "Cluster"),
        crd("kubermatic.k8c.io/v1/Seed", "Namespaced"),
    ]
}

/// Applies a JSON merge patch: maps are merged, null removes, and anything else replaces.
pub fn merged(base: Value, patch: &Value) -> Value {
    let Value::Object(changes) = patch else {
        return patch.clone();
    };
    let mut fields = match base {
        Value::Object(fields) => fields,
        _ => Map::new(),
    };
    for (key, change) in changes {
        let old = fields.remove(key).unwrap_or_default();
        if !change.is_null() {
            fields.insert(key.clone(), merged(old, change));
        }
    }
    fields.into()
}
