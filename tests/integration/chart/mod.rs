//! The Helm chart on a real API server. No pod runs here: `tests/node/pod.rs` covers that.

mod agents;
mod defaults;
mod guides;
mod proxy;
mod publish;
mod released;
mod values;

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use lab::fixtures::merged;
use lab::{Kubectl, Management, Output, Proxy, ProxyBuilder, Publisher, eventually, repository};
use serde_json::{Value, json};

use crate::support::{Tenant, config_maps, fleet, proxy};

/// A release named after its namespace, so that its ClusterRoles are its own.
struct Release<'a> {
    management: &'a Management,
    name: String,
    tools: Kubectl,
}

impl<'a> Release<'a> {
    async fn new(tenant: &Tenant) -> Self {
        let management = &tenant.fleet.management;
        Self::named(management, management.namespace("fleetgate").await)
    }

    fn named(management: &'a Management, name: String) -> Self {
        let tools = Kubectl::new(&management.admin());
        std::os::unix::fs::symlink(repository().join("deploy"), tools.home.join("deploy")).unwrap();
        Self { management, name, tools }
    }

    /// Installs a release that serves only the tenant's namespace and puts the CA bundle there.
    async fn confined(tenant: &Tenant, values: &Value) -> Self {
        let release = Self::new(tenant).await;
        let confined = json!({
            "namespaces": [tenant.ns],
            "caBundle": {"namespaces": [tenant.ns]},
            "config": {"upstream": {"allowLoopback": true}},
        });
        release.chart("install", &merged(confined, values)).await.ok();
        release
    }

    /// Runs Helm with these values, for all namespaces unless they say otherwise.
    async fn chart(&self, command: &str, values: &Value) -> Output {
        let is_whole = !command.contains("--reuse-values");
        let values = if is_whole { &with_namespaces(values) } else { values };
        self.tools.home.write("values.json", values.to_string());
        self.helm(command, "deploy/helm/fleetgate -f values.json").await
    }

    async fn helm(&self, command: &str, arguments: &str) -> Output {
        self.tools.helm(&format!("{command} {0} -n {0} {arguments}", self.name)).await
    }

    async fn get(&self, api: &str, kind: &str, name: &str) -> Value {
        let path = format!("{api}/namespaces/{}/{kind}/{name}", self.name);
        self.management.admin().get(&path).await.ok().json()
    }

    async fn pod(&self) -> Value {
        self.get("/apis/apps/v1", "deployments", &self.name).await["spec"]["template"].take()
    }

    async fn secret(&self, suffix: &str) -> Value {
        self.get("/api/v1", "secrets", &format!("{}{suffix}", self.name)).await["data"].take()
    }

    async fn bundle(&self, namespace: &str) -> String {
        let path = format!("{}/{}-ca", config_maps(namespace), self.name);
        text(&self.management.admin().get(&path).await.ok().json()["data"]["ca.crt"]).into()
    }

    /// The files that the kubelet would show to the pod.
    async fn mounted(&self) -> Vec<(String, String)> {
        let spec = self.pod().await["spec"].take();
        let mut files = Vec::new();
        for mount in list(&spec["containers"][0]["volumeMounts"]) {
            let volume = list(&spec["volumes"]).find(|it| it["name"] == mount["name"]).unwrap();
            let path = |name: &str| format!("{}/{name}", text(&mount["mountPath"]));
            if let Some(name) = volume["configMap"]["name"].as_str() {
                let map = self.get("/api/v1", "configmaps", name).await;
                let data = map["data"].as_object().unwrap();
                files.extend(data.iter().map(|(key, value)| (path(key), text(value).into())));
                continue;
            }
            let held = self.get("/api/v1", "secrets", text(&volume["secret"]["secretName"])).await;
            for (key, value) in held["data"].as_object().unwrap() {
                let name = match volume["secret"]["items"].as_array() {
                    Some(items) => {
                        items.iter().find(|it| it["key"] == *key).map(|it| text(&it["path"]))
                    }
                    None => Some(key.as_str()),
                };
                files.extend(name.map(|name| (path(name), decoded(value))));
            }
        }
        files
    }

    /// Runs the binary on the pod's files and ServiceAccount. Only ports and folders differ.
    async fn serve(&self) -> Proxy {
        self.configured().await.start().await
    }

    async fn configured(&self) -> ProxyBuilder {
        let spec = self.pod().await["spec"].take();
        let variables = spec["containers"][0]["env"].as_array().into_iter().flatten();
        let builder = variables
            .fold(proxy(), |builder, it| builder.env(text(&it["name"]), text(&it["value"])));
        let mut config = Value::Null;
        for (path, content) in self.mounted().await {
            builder.folder.write(&format!(".{path}"), &content);
            if path == spec["containers"][0]["args"][2] {
                config = serde_saphyr::from_str(&content.replace(": /etc/", ": etc/")).unwrap();
            }
        }
        let account = text(&spec["serviceAccountName"]);
        let token = self.management.token(&self.name, account, &json!({})).await;
        let own = self.management.anonymous().with_token(&token).kubeconfig();
        builder.folder.write("own", own.to_string());
        let outside_a_pod = json!({
            "threads": null, "authentication": null, "authorization": null, "upstream": null,
            "management": {"kubeconfig": "own"},
        });
        builder.with(&outside_a_pod).with(&config)
    }

    /// The publisher with its pod's file, tokens and CA.
    async fn publisher(&self, proxy: &Proxy) -> Publisher {
        let account = format!("{}-publish", self.name);
        let deployment = self.get("/apis/apps/v1", "deployments", &account).await;
        let source =
            &deployment["spec"]["template"]["spec"]["volumes"][2]["projected"]["sources"][0];
        let audiences = json!({"audiences": [source["serviceAccountToken"]["audience"]]});
        let for_proxy = self.management.token(&self.name, &account, &audiences).await;
        let for_management = self.management.token(&self.name, &account, &json!({})).await;
        let management = self.management.anonymous().with_token(&for_management);
        let mut publisher = Publisher::new(proxy, &for_proxy, &management, "unused");
        publisher.folder.write("ca.crt", self.bundle(&self.name).await);
        let file = self.get("/api/v1", "configmaps", &account).await["data"]["publish.yaml"].take();
        publisher
            .set(&merged(serde_saphyr::from_str(text(&file)).unwrap(), &json!({"proxy": null})));
        publisher
    }

    /// Binds one of the chart's ClusterRoles to a caller in the tenant's namespace, and returns the
    /// caller's token.
    async fn caller(&self, tenant: &Tenant, role: &str) -> String {
        let ns = &tenant.ns;
        let name = &self.name;
        let binding = format!("--clusterrole {name}-{role} --serviceaccount {ns}:{role}");
        self.tools.run(&format!("-n {ns} create rolebinding {role} {binding}")).await.ok();
        let using = json!({"namespace": ns, "group": "secret.fleetgate.dev", "resource": "clusters", "verb": "use"});
        self.management.allowed(&tenant.user(role), &using).await;
        self.management.token(ns, role, &json!({"audiences": ["fleetgate"]})).await
    }

    /// Waits until the release's ServiceAccount has exactly `expected` and [`ALWAYS`] in
    /// `namespace`, not counting the rights that every ServiceAccount has.
    async fn has_rights(&self, namespace: &str, expected: &[&str]) {
        let each = expected.iter().chain(&ALWAYS).flat_map(|rules| rules.split(", "));
        let expected: BTreeSet<_> = each.map(String::from).collect();
        let everyone = self.rights("nobody", namespace).await;
        eventually(&format!("{expected:#?} in {namespace}"), async || {
            let own = &self.rights(&self.name, namespace).await - &everyone;
            if own == expected { Ok(()) } else { Err(own) }
        })
        .await;
    }

    async fn rights(&self, account: &str, namespace: &str) -> BTreeSet<String> {
        let path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";
        let call = self.management.admin().post(path, &json!({"spec": {"namespace": namespace}}));
        let user = format!("system:serviceaccount:{}:{account}", self.name);
        let review = call.header("impersonate-user", &user).await.ok().json();
        let describe = |rule: &Value| {
            let parts = ["verbs", "resources", "resourceNames", "apiGroups"];
            let words = parts.iter().filter_map(|part| rule[part].as_array()).flatten();
            words.map(text).collect::<Vec<_>>().join(" ").trim().into()
        };
        list(&review["status"]["resourceRules"]).map(describe).collect()
    }
}

const ALWAYS: [&str; 3] = [
    "create tokenreviews authentication.k8s.io",
    "create subjectaccessreviews authorization.k8s.io",
    "get namespaces kube-system",
];
const SECRETS: &str = "get list watch secrets";
const EVENTS: &str = "create events";
const LOCKS: &str = "list watch create locks fleetgate.dev, get list watch deletionbudgets fleetgate.dev, \
                     patch deletionbudgets/status fleetgate.dev";
const CAPI: &str = "list watch clusters cluster.x-k8s.io";
const SVELTOS: &str = "list watch sveltosclusters lib.projectsveltos.io";
const KUBERMATIC: &str = "list watch clusters kubermatic.k8c.io";
const SEEDS: &str = "list watch seeds kubermatic.k8c.io";

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn list(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().unwrap().iter()
}

fn decoded(value: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(text(value)).unwrap()).unwrap()
}

/// Runs a Helm command on the chart without a cluster. Unless the values say otherwise, it is for all
/// namespaces and has a certificate of its own.
async fn offline(command: &str, values: &Value) -> Output {
    let mut values = with_namespaces(values);
    if values["tls"]["mode"].is_null() {
        values["tls"]["mode"] = "existingSecret".into();
        values["tls"]["existingSecret"] = "serving".into();
        let bundle = json!({"pem": lab::Authority::new().pem});
        values.as_object_mut().unwrap().entry("caBundle").or_insert(bundle);
    }
    offline_on("fleetgate", command, &values).await
}

/// Unlike a merge, this keeps a null, which takes one of the chart's defaults away.
fn with_namespaces(values: &Value) -> Value {
    let mut values = values.clone();
    values.as_object_mut().unwrap().entry("namespaces").or_insert(json!(["*"]));
    values
}

/// Runs a Helm command on a chart with these values, without a cluster.
async fn offline_on(chart: &str, command: &str, values: &Value) -> Output {
    let home = lab::Folder::new();
    let mut helm = std::process::Command::new(lab::tool("helm"));
    helm.env_clear().env("HOME", home.path()).args(command.split(' '));
    helm.arg(repository().join("deploy/helm").join(chart));
    helm.args(["--kube-version=1.34.0", "-f", &home.write("values.json", values.to_string())]);
    lab::run(helm, "").await
}

/// Renders the chart as a release called `fleetgate`, and returns its objects.
pub async fn rendered(values: &Value) -> Vec<Value> {
    let manifests = offline("template fleetgate -n proxies", values).await.ok();
    serde_saphyr::from_str_multiple(&manifests).unwrap()
}

#[track_caller]
pub fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("no {kind} {name}"))
}
