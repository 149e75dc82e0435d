//! `fleetgate kubeconfig`. kubectl stands in for the controllers that would read its output.

use lab::fixtures::{kubeconfig, labelled_secret};
use lab::{ForwardProxy, Kubectl, Output, Proxy, run};
use serde_json::{Value, json};

use crate::support::*;

struct Setting {
    tenant: Tenant,
    proxy: Proxy,
    /// A kubectl whose context points at the proxy. The file `token` in its home holds the caller's
    /// token.
    user: Kubectl,
    token: String,
}

impl Setting {
    async fn new() -> Self {
        let tenant = Tenant::new().await;
        for (name, cluster) in [("a", &tenant.fleet.a), ("b", &tenant.fleet.b)] {
            let labels = json!({"env": name, "app.kubernetes.io/instance": "fleet"});
            tenant
                .apply(&labelled(
                    labelled_secret(&tenant.ns, name, &cluster.admin().kubeconfig()),
                    &labels,
                ))
                .await;
        }
        let proxy = tenant.proxy().with(&host_routing()).start().await;
        let token = tenant.caller("app", &everything()).await;
        let user = Kubectl::new(&proxy.client(&token, &tenant.id("secret", "a")));
        user.home.write("token", &token);
        Self { tenant, proxy, user, token }
    }

    async fn generate(&self, arguments: &str) -> String {
        let token_file = self.user.home.join("token");
        let arguments = format!("kubeconfig {arguments} --token-file {}", token_file.display());
        let output = run_beside(&self.user, &arguments).await.ok();
        assert!(!output.contains(&self.token), "a credential was printed");
        output
    }

    /// Applies the output of `fleetgate kubeconfig` to the management cluster, and returns the
    /// stored objects.
    async fn store(&self, arguments: &str) -> Value {
        let kubectl = Kubectl::new(&self.tenant.fleet.management.admin());
        let stored = kubectl.feed("apply -o json -f -", self.generate(arguments).await).await.ok();
        serde_json::from_str(&stored).unwrap()
    }

    /// Runs kubectl with `kubeconfig` to print the UID of the cluster that it reaches. A forward
    /// proxy takes the place of wildcard DNS.
    async fn reaches(&self, kubeconfig: &str, flags: &[&str]) -> Output {
        let dns = ForwardProxy::to(self.proxy.address, None).await;
        let mut kubectl = self.user.command("kubectl");
        kubectl.env(
            "HTTPS_PROXY",
            format!("http://{}@{}", ForwardProxy::LOGIN.replace('@', "%40"), dns.address),
        );
        kubectl.args(["--kubeconfig", &self.user.home.write("generated", kubeconfig)]).args(flags);
        kubectl.args(["get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}"]);
        run(kubectl, "").await
    }
}

fn decoded(secret: &Value, key: &str) -> String {
    use base64::Engine;
    let bytes =
        base64::engine::general_purpose::STANDARD.decode(secret["data"][key].as_str().unwrap());
    String::from_utf8(bytes.unwrap()).unwrap()
}

#[tokio::test]
async fn a_generated_kubeconfig_works_in_kubectl_by_path_and_by_host() {
    let setting = Setting::new().await;
    let id = setting.tenant.id("secret", "b");
    let uid = setting.tenant.fleet.b.uid().await;
    let by_path = setting.generate(&id).await;
    assert_contains(&by_path, &format!("/clusters/{id}"));
    assert_eq!(setting.reaches(&by_path, &[]).await.ok(), uid);

    let by_host = setting.generate("b --by-host").await;
    assert!(by_host.contains(".clusters.test:") && !by_host.contains("/clusters/"), "{by_host}");
    assert_eq!(setting.reaches(&by_host, &[]).await.ok(), uid);
    assert_eq!(setting.generate(&format!("{id} --host-domain {}", Proxy::DOMAIN)).await, by_host);
}

#[tokio::test]
async fn all_that_match_get_a_context_each_and_none_is_the_default() {
    let setting = Setting::new().await;
    let tenant = &setting.tenant;
    let all = setting.generate("--all").await;
    for (name, cluster) in [("a", &tenant.fleet.a), ("b", &tenant.fleet.b)] {
        let reached = setting.reaches(&all, &["--context", &tenant.id("secret", name)]).await;
        assert_eq!(reached.ok(), cluster.uid().await);
    }
    let parsed = async |arguments| {
        serde_json::from_str::<Value>(&setting.generate(arguments).await).unwrap()
    };
    assert_eq!(parsed("--all -o json").await["current-context"], "");
    assert_eq!(parsed("--all -l env=b -o json").await["current-context"], tenant.id("secret", "b"));
    assert_contains(
        run_beside(&setting.user, "kubeconfig --all -l env=c").await.failed(),
        "no cluster",
    );
}

#[tokio::test]
async fn one_cluster_needs_no_running_proxy() {
    let arguments =
        "kubeconfig capi/a/b -o json --server fleetgate.invalid:8443 --ca-file /etc/ca.crt";
    let output = fleetgate(&Vec::from_iter(arguments.split(' ')), "").await.ok();
    let config: Value = serde_json::from_str(&output).unwrap();
    let server = "https://fleetgate.invalid:8443/clusters/capi/a/b";
    assert_eq!(
        config["clusters"][0]["cluster"],
        json!({"server": server, "certificate-authority": "/etc/ca.crt"})
    );
    assert_eq!(
        config["users"][0]["user"],
        json!({"tokenFile": "/var/run/secrets/kubernetes.io/serviceaccount/token"})
    );
}

#[tokio::test]
async fn each_controllers_form_reaches_the_cluster_and_is_not_served_itself() {
    let setting = Setting::new().await;
    let tenant = &setting.tenant;
    let uid = setting.tenant.fleet.a.uid().await;

    let secret = setting.store("a -o secret --name mine").await;
    assert_eq!(secret["metadata"]["name"], "mine-kubeconfig");
    assert_eq!(setting.reaches(&decoded(&secret, "value"), &[]).await.ok(), uid);

    let sveltos = setting.store("a -o sveltos").await;
    let secret = &sveltos["items"][0];
    let cluster = &sveltos["items"][1];
    assert_eq!(cluster["metadata"]["labels"], json!({"env": "a"}));
    assert_eq!(cluster["spec"]["kubeconfigName"], secret["metadata"]["name"]);
    let key = cluster["spec"]["kubeconfigKeyName"].as_str().unwrap();
    assert_eq!(setting.reaches(&decoded(secret, key), &[]).await.ok(), uid);

    let argo = setting.store(&format!("a -o argocd --into-namespace {}", tenant.ns)).await;
    assert_eq!(
        argo["metadata"]["labels"],
        json!({"env": "a", "argocd.argoproj.io/secret-type": "cluster"})
    );
    let config: Value = serde_json::from_str(&decoded(&argo, "config")).unwrap();
    let mut as_argo =
        kubeconfig(&decoded(&argo, "server"), "", &json!({"exec": config["execProviderConfig"]}));
    as_argo["clusters"][0]["cluster"]["certificate-authority-data"] =
        config["tlsClientConfig"]["caData"].clone();
    assert_eq!(setting.reaches(&as_argo.to_string(), &[]).await.ok(), uid);

    let flux = &setting.store("a -o flux --service-account app").await["data"];
    let field = |name: &str| flux[name].as_str().unwrap();
    let audiences = json!({"audiences": [field("audiences")]});
    let token =
        tenant.fleet.management.token(&tenant.ns, field("serviceAccountName"), &audiences).await;
    let as_flux = kubeconfig(field("address"), field("ca.crt"), &json!({"token": token}));
    assert_eq!((field("provider"), field("address").matches('/').count()), ("generic", 2));
    assert_eq!(setting.reaches(&as_flux.to_string(), &[]).await.ok(), uid);
    assert_contains(
        run_beside(&setting.user, "kubeconfig a -o flux").await.stderr,
        "--service-account",
    );

    let fresh = setting.proxy.replica().await;
    assert_eq!(fresh.admin("/health").await.json()["items"].as_array().unwrap().len(), 2);
}
