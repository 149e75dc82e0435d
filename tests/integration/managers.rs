//! Where a fleet manager's own reading of its Secrets matters.

use lab::fixtures::*;
use lab::{Authority, Folder, Scripted, repository};
use serde_json::{Value, json};

use crate::support::{Tenant, assert_contains, everything, fleetgate};

const SERVER: &str = "https://api.example";

/// The statuses that `check` gives the objects under these settings.
async fn check(settings: &Value, objects: &[Value]) -> Value {
    let config = json!({"apiVersion": "fleetgate.dev/v1", "kind": "ProxyConfig", "tls": {"certFile": "a", "keyFile": "b"}});
    let folder = Folder::new();
    check_with(&folder.write("config", merged(config, settings).to_string()), objects).await
}

async fn check_with(config: &str, objects: &[Value]) -> Value {
    let list = json!({"kind": "List", "items": objects}).to_string();
    let output = fleetgate(&["check", "-o", "json", "--config", config, "-"], list).await;
    let answer: Value =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    answer["items"].clone()
}

fn with_token(server: &str) -> Value {
    kubeconfig(server, &Authority::new().pem, &json!({"token": "t"}))
}

#[tokio::test]
async fn an_annotation_redirects_an_argo_cd_token_only_where_a_ca_or_a_setting_allows_it() {
    let pinned = json!({"caData": base64(Authority::new().pem)});
    for (tls, is_allowed, is_obeyed) in [
        (json!({}), false, false),
        (json!({"caData": ""}), false, false),
        (json!({"insecure": true}), false, false),
        (pinned, false, true),
        (json!({}), true, true),
    ] {
        let settings = json!({
            "sources": {"argocd": {"namespaces": ["*"], "allowServerAnnotations": is_allowed}},
            "upstream": {"allowInsecureTLS": true},
        });
        let secret =
            argocd_secret("ns", "c", SERVER, &json!({"bearerToken": "t", "tlsClientConfig": tls}));
        let redirected = annotated(secret.clone(), "fleetgate.dev/server", "https://other.example");
        let status = &check(&settings, &[redirected]).await[0];
        assert_eq!(status["server"], if is_obeyed { "https://other.example" } else { SERVER });
        assert_eq!(status["warnings"].to_string().contains("allowServerAnnotations"), !is_obeyed);

        // A name that is not valid shows whether the annotation was read.
        let renamed = annotated(secret, "fleetgate.dev/tls-server-name", "not a name");
        assert_eq!(check(&settings, &[renamed]).await[0]["state"] == "invalid", is_obeyed);
    }
}

#[tokio::test]
async fn in_argo_cd_a_certificate_beats_a_plugin_and_a_plugin_beats_a_token() {
    let settings = json!({"sources": {"argocd": {"namespaces": ["*"]}}});
    let issued = Authority::new().client("u", "g");
    let tls = json!({"certData": base64(issued.certificate), "keyData": base64(issued.key)});
    for plugin in [
        json!({"execProviderConfig": {"command": "unlisted"}}),
        json!({"awsAuthConfig": {"clusterName": "c"}}),
    ] {
        let with_token = merged(plugin, &json!({"bearerToken": "t"}));
        let status = &check(&settings, &[argocd_secret("ns", "c", SERVER, &with_token)]).await[0];
        assert_contains(&status["message"], "credentials.allow");
        let with_both = merged(with_token, &json!({"tlsClientConfig": tls}));
        let status = &check(&settings, &[argocd_secret("ns", "c", SERVER, &with_both)]).await[0];
        assert_eq!(status["credential"]["kind"], "certificate");
    }
}

#[tokio::test]
async fn a_plugin_gets_the_clusters_config_only_if_its_entry_says_so_and_may_give_a_zero_expiry() {
    const V1: &str = "client.authentication.k8s.io/v1";
    let server = Scripted::plain().await;
    let url = server.client().url();
    let status = json!({"token": Scripted::TOKEN, "expirationTimestamp": "0001-01-01T00:00:00Z"});
    let answer = json!({"apiVersion": V1, "kind": "ExecCredential", "status": status});
    let config = json!({"clusterName": "prod-1"});
    for (source, passes) in
        [("argocd", true), ("argocd", false), ("secret", true), ("secret", false)]
    {
        let tenant = Tenant::new().await;
        let builder = tenant.proxy();
        let info = builder.folder.join("info");
        let args = json!([
            "-c",
            r#"printf %s "$KUBERNETES_EXEC_INFO" > "$0"; printf %s "$1""#,
            info,
            answer.to_string()
        ]);
        let exec =
            json!({"apiVersion": V1, "command": "sh", "args": args, "provideClusterInfo": true});
        if source == "argocd" {
            let exec = merged(exec, &json!({"config": config}));
            let fields = json!({"execProviderConfig": exec, "tlsClientConfig": {"caData": base64(&server.ca.pem)}});
            tenant.apply(&argocd_secret(&tenant.ns, "c", &url, &fields)).await;
        } else {
            let mut kubeconfig = kubeconfig(&url, &server.ca.pem, &json!({"exec": exec}));
            kubeconfig["clusters"][0]["cluster"]["extensions"] =
                json!([{"name": "client.authentication.k8s.io/exec", "extension": config}]);
            tenant.enrol("c", &kubeconfig).await;
        }
        let fixed = json!({"command": "sh", "args": args, "passClusterConfig": passes});
        let allow = json!([{"namespaces": ["*"], "servers": [url], "exec": fixed}]);
        let proxy = builder.with(&json!({"credentials": {"allow": allow}})).start().await;
        assert_eq!(
            proxy.healthy(&tenant.id(source, "c")).await["credential"]["expiresAt"],
            Value::Null
        );

        let info: Value = serde_json::from_slice(&std::fs::read(info).unwrap()).unwrap();
        assert_eq!(info["spec"]["cluster"]["server"], url);
        assert_eq!(info["spec"]["cluster"].get("config"), passes.then_some(&config));
    }
}

#[tokio::test]
async fn kubermatic_prefers_the_outer_address_only_with_the_setting() {
    let objects = [
        kubermatic_cluster("c", "cluster-c"),
        secret(
            "cluster-c",
            "internal-admin-kubeconfig",
            &[("kubeconfig", &with_token("https://inner.example"))],
        ),
        secret("cluster-c", "admin-kubeconfig", &[("kubeconfig", &with_token(SERVER))]),
    ];
    for (prefers, server) in [(false, "https://inner.example"), (true, SERVER)] {
        let settings = json!({"sources": {"kubermatic": {"preferAdminKubeconfig": prefers}}});
        let status = &check(&settings, &objects).await[0];
        assert_eq!((&status["server"], &status["warnings"]), (&json!(server), &json!([])));
    }
}

#[tokio::test]
async fn the_example_leaves_out_hypershifts_inner_secret_and_takes_k0smotrons_tunnels() {
    let config = with_token(SERVER);
    let objects = [
        secret("team-a", "service-network-admin-kubeconfig", &[("kubeconfig", &config)]),
        secret("team-a", "a-tunneled-kubeconfig", &[("value", &config)]),
        secret("team-a", "b-proxied-kubeconfig", &[("value", &config)]),
    ];
    let example = repository().join("config/other-managers.yaml");
    let statuses = check_with(example.to_str().unwrap(), &objects).await;
    let selected =
        statuses.as_array().unwrap().iter().filter(|status| status["warnings"] == json!([]));
    assert_eq!(
        Vec::from_iter(selected.map(|status| &status["id"])),
        ["secret/team-a/a-tunneled-kubeconfig", "secret/team-a/b-proxied-kubeconfig"]
    );
}

#[tokio::test]
async fn a_cluster_whose_uid_cannot_be_checked_is_refused_with_the_cause() {
    let tenant = Tenant::new().await;
    let closed = tenant.fleet.a.admin().via(lab::free_address()).kubeconfig();
    let id = tenant.enrol("closed", &closed).await;
    let proxy = tenant.proxy().start().await;

    let refusal = proxy.operator(&id).get("/api").await;
    assert_contains(refusal.refused(503, "Unreachable"), "Connection refused");
}

#[tokio::test]
async fn by_default_no_request_reaches_the_management_cluster() {
    let tenant = Tenant::new().await;
    let management = &tenant.fleet.management;
    let itself = labelled_secret(&tenant.ns, "itself", &management.admin().kubeconfig());
    // A tenant writes this annotation, so it cannot overrule the operator.
    tenant.apply(&annotated(itself, "fleetgate.dev/expected-uid", &management.uid().await)).await;
    let moving = tenant.enrol("moving", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;

    let refusal = proxy.operator(&tenant.id("secret", "itself")).get("/api/v1/secrets").await;
    assert_contains(refusal.refused(503, "WrongCluster"), "serveManagementCluster: true");

    let uid = async || proxy.operator(&moving).get("/api/v1/namespaces/kube-system").await;
    let managed = tenant.fleet.a.uid().await;
    assert_eq!(uid().await.ok().json()["metadata"]["uid"], managed);
    tenant.enrol("moving", &management.admin().kubeconfig()).await;
    lab::until("the new Secret to be refused", async || {
        let answer = uid().await;
        assert!(answer.code != 200 || answer.json()["metadata"]["uid"] == managed);
        answer.is_refusal(503, "WrongCluster")
    })
    .await;
}

#[tokio::test]
async fn a_cluster_that_was_down_when_it_was_enrolled_is_served_as_soon_as_it_is_back() {
    let tenant = Tenant::new().await;
    let link = lab::Relay::to(tenant.fleet.a.address).await;
    link.cut();
    let id = tenant.enrol("c", &tenant.fleet.a.admin().via(link.address).kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    proxy.in_state(&id, "unhealthy").await;
    link.mend();
    proxy.operator(&id).get("/api").await.ok();
}

#[tokio::test]
async fn a_replica_that_may_not_read_its_own_clusters_uid_is_not_ready() {
    let tenant = Tenant::new().await;
    let management = &tenant.fleet.management;
    let own = management.anonymous().with_token(&tenant.caller("own", &everything()).await);
    let builder = tenant.proxy().with(&json!({"sources": {"kubermatic": null}}));
    builder.folder.write("management", own.kubeconfig().to_string());
    let proxy = builder.spawn();
    proxy.answers("/livez").await;
    lab::until("the cause", async || proxy.admin("/readyz").await.text().contains("kube-system"))
        .await;
    management.grant("kube-system", &tenant.user("own"), &everything()).await;
    proxy.answers("/readyz").await;
}
