//! `fleetgate kubeconfig`. kubectl stands in for the controllers that would read its output.

use lab::fixtures::*;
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
        kubectl.env("HTTPS_PROXY", dns.url());
        kubectl.args(["--kubeconfig", &self.user.home.write("generated", kubeconfig)]).args(flags);
        kubectl.args(["get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}"]);
        run(kubectl, "").await
    }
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

#[tokio::test]
async fn a_name_that_would_replace_a_clusters_own_object_or_secret_is_refused() {
    let setting = Setting::new().await;
    let Setting { tenant, proxy, user, .. } = &setting;
    let ns = &tenant.ns;
    let credential = tenant.fleet.a.admin().kubeconfig();
    for object in [
        capi_cluster(ns, "prod"),
        eks_secret(ns, "prod", &credential),
        sveltos_cluster(ns, "edge", &json!({"kubeconfigName": "odd-kubeconfig"})),
        secret(ns, "odd-kubeconfig", &[("kubeconfig", &credential)]),
        argocd_secret(ns, "argo", "https://api.invalid", &json!({"bearerToken": "t"})),
    ] {
        tenant.apply(&object).await;
    }
    for (source, name) in [("capi", "prod"), ("sveltos", "edge"), ("argocd", "argo")] {
        proxy
            .status_when(&tenant.id(source, name), |status| status["credential"]["key"].is_string())
            .await;
    }
    for (arguments, replaced) in [
        ("prod -o secret --name prod", "Secret prod-kubeconfig"),
        ("prod -o multicluster-runtime --name prod-kubeconfig", "Secret prod-kubeconfig"),
        ("edge -o sveltos --name edge", "Secret edge-sveltos-kubeconfig"),
        ("edge -o secret --name odd", "Secret odd-kubeconfig"),
        ("argo -o argocd --name argo", "Secret argo"),
        ("a -o argocd --name a", "Secret a"),
        // These would replace another cluster's.
        ("a -o secret --name prod", "Secret prod-kubeconfig"),
        ("prod -o sveltos --name edge", "Secret edge-sveltos-kubeconfig"),
    ] {
        let output =
            run_beside(user, &format!("kubeconfig {arguments} --into-namespace {ns}")).await;
        assert_eq!(output.stdout, "");
        assert_contains(output.failed(), &format!("would replace the {replaced},"));
        setting.generate(&format!("{arguments} --into-namespace elsewhere")).await;
    }

    let offline = async |name| {
        let arguments =
            ["kubeconfig", "capi/a/b", "-o", "secret", "-s", "https://127.0.0.1:1", "--name", name];
        fleetgate(&arguments, "").await
    };
    assert_contains(offline("b").await.failed(), "would replace the Secret b-kubeconfig");
    assert_contains(offline("mine").await.ok(), "name: mine-kubeconfig");
}

#[tokio::test]
async fn restrictions_are_carried_over_and_hold_nothing_that_may_be_secret() {
    let setting = Setting::new().await;
    let Setting { tenant, proxy, user, .. } = &setting;
    let ns = &tenant.ns;
    let checks = json!([{"name": "n", "resourceSelectors": [], "condition": "return true"}]);
    let limits = json!({
        "paused": true, "activeWindow": {"from": "0 1 * * *", "to": "0 2 * * *"},
        "readinessChecks": checks, "livenessChecks": checks, "consecutiveFailureThreshold": 7,
    });
    let spec = merged(limits.clone(), &json!({"data": {"password": "hunter2"}}));
    let edge = labelled(sveltos_cluster(ns, "edge", &spec), &json!({"env": "edge"}));
    tenant.apply(&annotated(edge, "sharding.projectsveltos.io/key", "east")).await;
    tenant.apply(&merged(capi_cluster(ns, "prod"), &json!({"spec": {"paused": true}}))).await;
    let scope = [
        ("project", "shop"),
        ("namespaces", "web,db"),
        ("clusterResources", "false"),
        ("shard", "2"),
    ];
    let mut argo = argocd_secret(ns, "argo", "https://api.invalid", &json!({"bearerToken": "t"}));
    scope.iter().for_each(|(key, value)| argo["data"][key] = base64(value).into());
    tenant.apply(&argo).await;
    for (source, name) in [("capi", "prod"), ("sveltos", "edge"), ("argocd", "argo")] {
        let status = proxy.status_when(&tenant.id(source, name), |status| !status.is_null()).await;
        assert!(!status.to_string().contains("hunter2"));
    }

    let copy = setting.store("edge -o sveltos").await["items"][1].take();
    let only_limits = json!({"kubeconfigName": null, "kubeconfigKeyName": null});
    assert_eq!(merged(copy["spec"].clone(), &only_limits), limits);
    assert_eq!(copy["metadata"]["annotations"]["sharding.projectsveltos.io/key"], "east");
    assert_eq!(setting.store("prod -o sveltos").await["items"][1]["spec"]["paused"], true);
    let copy = setting.store(&format!("argo -o argocd --into-namespace {ns}")).await;
    assert_eq!(scope.map(|(key, _)| decoded(&copy, key)), scope.map(|(_, value)| value));

    assert_contains(
        run_beside(user, "kubeconfig edge -o sveltos").await.stderr,
        "labels only once it has fleetgate.dev/handed-over=true",
    );
    let bare = run_beside(user, "kubeconfig edge -o sveltos --without-labels").await;
    assert!(bare.stderr.is_empty() && !bare.stdout.contains("labels:"), "{bare:?}");
}

#[tokio::test]
async fn restrictions_that_are_too_large_or_deep_are_unknown_and_harm_no_list() {
    let setting = Setting::new().await;
    let Setting { tenant, proxy, user, .. } = &setting;
    let deep = (0..120).fold(json!(1), |inner, _| json!([inner]));
    for (name, checks) in [("deep", deep), ("large", json!(["x".repeat(70_000)]))] {
        tenant.apply(&sveltos_cluster(&tenant.ns, name, &json!({"livenessChecks": checks}))).await;
        let status =
            proxy.status_when(&tenant.id("sveltos", name), |status| !status.is_null()).await;
        assert_eq!(status["restrictions"], Value::Null);
        assert_contains(
            run_beside(user, &format!("kubeconfig {name} -o sveltos")).await.failed(),
            "are not known",
        );
        setting.generate("a -o sveltos").await;
    }
}

#[tokio::test]
async fn token_prints_a_file_however_it_was_saved_and_quotes_no_bad_one() {
    let folder = lab::Folder::new();
    let print = async |content: &[u8]| {
        fleetgate(&["token", "--file", &folder.write("token", content)], "").await
    };
    for content in [&b"abc"[..], b"abc\r\n", b"\xef\xbb\xbfabc\n", b"\xff\xfea\0b\0c\0"] {
        let credential: Value = serde_json::from_str(&print(content).await.ok()).unwrap();
        assert_eq!(credential["status"]["token"], "abc");
        let expiry = credential["status"]["expirationTimestamp"].as_str().unwrap();
        assert!(
            expiry.parse::<jiff::Timestamp>().unwrap()
                <= jiff::Timestamp::now() + jiff::SignedDuration::from_mins(1)
        );
    }
    for content in ["", "\n", "Bearer hunter2", "hunter2\nhunter2"] {
        let message = print(content.as_bytes()).await.failed();
        assert!(
            message.contains("must hold one token") && !message.contains("hunter2"),
            "{message}"
        );
    }
}
