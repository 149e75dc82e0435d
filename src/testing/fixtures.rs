//! Clusters for unit tests, made from Secrets as a source would.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use lab::fixtures::{kubeconfig, labelled_secret, merged, secret};
use serde_json::{Value, json};

use crate::cluster::registry::{Cluster, Coverage, Registry};
use crate::cluster::spec::ClusterSpec;
use crate::config::Config;
use crate::control::source::{Manifests, SourceRules};
use crate::net::budget::{Budget, Capacity};
use crate::net::wire::Via;

/// The defaults, with `patch` merged in.
pub fn config(patch: &Value) -> Config {
    let base = json!({
        "apiVersion": "fleetgate.dev/v1",
        "kind": "ProxyConfig",
        "tls": {"certFile": "", "keyFile": ""},
        "sources": {"secret": [{"namespaces": ["*"], "keys": ["first", "second"]}]},
        "upstream": {"allowLoopback": true},
    });
    serde_json::from_value(merged(base, patch)).unwrap()
}

pub fn budget(config: &Config) -> Arc<Budget> {
    Arc::new(Budget::new(Capacity { memory: 512 << 20, descriptors: 10_000 }, &config.limits))
}

pub fn kubeconfig_of(server: &str, token: &str) -> String {
    static CA: LazyLock<String> = LazyLock::new(|| lab::Authority::new().pem);
    kubeconfig(server, &CA, &json!({"token": token})).to_string()
}

/// The cluster `secret/a/c`, whose Secret has these kubeconfigs, best first.
pub fn spec(kubeconfigs: &[String]) -> ClusterSpec {
    let keys = ["first", "second"].into_iter().zip(kubeconfigs);
    let keys = Vec::from_iter(keys.map(|(key, value)| (key, value as &dyn ToString)));
    let object = merged(labelled_secret("a", "c", &""), &secret("a", "c", &keys));
    let mut manifests = Manifests::default();
    let config = config(&json!({}));
    manifests.add(Path::new("-"), object.to_string().into()).unwrap();
    manifests.specs(&config.sources, &SourceRules::new(&config).with_management(false)).remove(0)
}

pub fn cluster(config: &Config, spec: ClusterSpec) -> Arc<Cluster> {
    let coverage = Coverage::new(config, None);
    let registry =
        Registry::new(config.upstream.clone(), budget(config), Via::new(&[0; 32]), coverage, None);
    Arc::new(Cluster::new(spec, registry.shared))
}
