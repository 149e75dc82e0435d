//! Clusters appear, change and vanish without a restart.

use lab::fixtures::*;
use lab::{Management, Relay, Scripted, eventually, until};
use serde_json::{Value, json};

use crate::support::{Tenant, assert_contains, labelled, proxy};

#[tokio::test]
async fn the_three_key_eks_secret_works_on_every_start() {
    let tenant = Tenant::new().await;
    let id = tenant.id("capi", "eks");
    let kubeconfig = tenant.fleet.a.admin().kubeconfig();
    tenant.apply(&capi_cluster(&tenant.ns, "eks")).await;
    tenant.apply(&eks_secret(&tenant.ns, "eks", &kubeconfig)).await;
    for _ in 0..10 {
        let proxy = tenant.proxy().start().await;
        let answer = proxy.operator(&id).get("/api/v1/namespaces/default").await.ok();
        assert_eq!(answer.header("fleetgate-cluster"), Some(&*id));
        let status = proxy.healthy(&id).await;
        assert_eq!(
            (&status["credential"]["key"], &status["warnings"]),
            (&json!("value"), &json!([]))
        );
    }
}

#[tokio::test]
async fn a_sveltos_cluster_that_names_a_missing_key_works_with_a_warning() {
    let tenant = Tenant::new().await;
    let id = tenant.id("sveltos", "edge");
    let kubeconfig = tenant.fleet.a.admin().kubeconfig();
    tenant
        .apply(&sveltos_cluster(&tenant.ns, "edge", &json!({"kubeconfigKeyName": "re-kubeconfig"})))
        .await;
    tenant.apply(&sveltos_secret(&tenant.ns, "edge", &[("kubeconfig", &kubeconfig)])).await;
    let proxy = tenant.proxy().start().await;

    proxy.operator(&id).get("/api/v1/namespaces").await.ok();
    proxy.healthy(&id).await;
    let warning = proxy.warning(&id, "FallbackKey").await;
    assert_contains(&warning, "using key \"kubeconfig\"");
    assert_contains(&warning, "in place of \"re-kubeconfig\"");
    let series = format!("fleetgate_cluster_warning{{cluster=\"{id}\",reason=\"FallbackKey\"}}");
    assert_eq!(proxy.metric(&series).await, 1.0);
}

#[tokio::test]
async fn a_renewal_that_sveltos_has_stopped_is_named_with_the_time_left_and_a_command_that_mends_it()
 {
    let tenant = Tenant::new().await;
    let (id, cluster) = (tenant.id("sveltos", "edge"), &tenant.fleet.a);
    let kubeconfig = cluster.admin_account().await.0.kubeconfig();
    let spec = json!({"kubeconfigKeyName": "re-kubeconfig", "tokenRequestRenewalOption": {"renewTokenRequestInterval": "1h"}});
    tenant.apply(&sveltos_cluster(&tenant.ns, "edge", &spec)).await;
    tenant.apply(&sveltos_secret(&tenant.ns, "edge", &[("kubeconfig", &kubeconfig)])).await;
    let proxy = tenant.proxy().start().await;

    let warning = proxy.warning(&id, "RenewalStopped").await;
    assert_contains(&warning, "is missing; it expires in 5");
    let command = warning.split_once("run kubectl ").unwrap().1.replace('\'', "");
    lab::Kubectl::new(&tenant.fleet.management.admin()).run(&command).await.ok();
    proxy.status_when(&id, |status| status["warnings"] == json!([])).await;
}

#[tokio::test]
async fn a_pointer_in_a_sources_secret_is_not_told_to_inline_its_token() {
    let tenant = Tenant::new().await;
    let proxy = tenant.proxy().start().await;
    let print = "kubeconfig capi/team-a/prod-1 --server https://fleetgate.example:8443";
    for (name, flags) in [("by-path", ""), ("by-host", " --host-domain clusters.example")] {
        let arguments = format!("{print}{flags}");
        let pointer =
            crate::support::fleetgate(&Vec::from_iter(arguments.split(' ')), "").await.ok();
        let status = proxy.in_state(&tenant.enrol(name, &pointer).await, "invalid").await;
        assert_contains(&status["message"], "it points at fleetgate, and not at the cluster");
    }
}

#[tokio::test]
async fn a_cluster_follows_its_object_and_its_secret() {
    let tenant = Tenant::new().await;
    let id = tenant.id("capi", "live");
    let fleet = tenant.fleet;
    let proxy = tenant.proxy().start().await;
    let client = proxy.operator(&id);
    let cluster = capi_cluster(&tenant.ns, "live");
    let secret_for =
        |target: &lab::Cluster| eks_secret(&tenant.ns, "live", &target.admin().kubeconfig());

    tenant.apply(&cluster).await;
    assert_contains(
        &proxy.in_state(&id, "invalid").await["message"],
        "live-kubeconfig does not exist",
    );
    for target in [&fleet.a, &fleet.b] {
        tenant.apply(&secret_for(target)).await;
        let system = "/api/v1/namespaces/kube-system";
        let uid = target.admin().get(system).await.json()["metadata"]["uid"].clone();
        proxy.status_when(&id, |status| status["uid"] == uid).await;
        assert_eq!(client.get(system).await.json()["metadata"]["uid"], uid);
    }

    tenant.apply(&annotated(cluster.clone(), "fleetgate.dev/ignore", "true")).await;
    proxy.status_when(&id, Value::is_null).await;
    tenant.apply(&cluster).await;
    proxy.healthy(&id).await;

    tenant.delete(&secret_for(&fleet.b)).await;
    proxy.in_state(&id, "invalid").await;
    client.get("/api").await.refused(503, "InvalidCluster");
    tenant.delete(&cluster).await;
    proxy.status_when(&id, Value::is_null).await;
    client.get("/api").await.refused(503, "UnknownCluster");
    assert!(
        !proxy.admin("/metrics").await.text().contains(&id),
        "a removed cluster's series remain"
    );
}

#[tokio::test]
async fn kubermatic_argocd_and_plain_secrets_reach_their_clusters() {
    let tenant = Tenant::new().await;
    let ns = &tenant.ns;
    let a = &tenant.fleet.a;
    let (admin, certificate) = (a.admin(), a.ca.client("admin", "system:masters"));
    let token = admin.token.clone().unwrap();
    let argo = json!({"tlsClientConfig": {
        "caData": base64(&a.ca.pem), "certData": base64(&certificate.certificate), "keyData": base64(&certificate.key),
    }});
    let plain =
        secret(ns, "plain", &[("server", &admin.url()), ("token", &token), ("ca.crt", &a.ca.pem)]);
    for object in [
        kubermatic_cluster(ns, ns),
        secret(ns, "admin-kubeconfig", &[("kubeconfig", &admin.kubeconfig())]),
        kubermatic_seed(ns, "seed", &json!({"name": "seed-secret", "fieldPath": "a.key"})),
        secret(ns, "seed-secret", &[("a.key", &admin.kubeconfig())]),
        argocd_secret(ns, "argo", &admin.url(), &argo),
        merged(plain, &json!({"metadata": {"labels": {"fleetgate.dev/cluster": "true"}}})),
    ] {
        tenant.apply(&object).await;
    }
    let proxy = tenant.proxy().start().await;
    for (source, name) in [
        ("kubermatic", &**ns),
        ("kubermatic-seed", "seed"),
        ("argocd", "argo"),
        ("secret", "plain"),
    ] {
        proxy.operator(&tenant.id(source, name)).get("/api/v1/namespaces").await.ok();
    }
}

#[tokio::test]
async fn only_selected_clusters_are_served_and_only_their_secrets_are_read() {
    let tenant = Tenant::new().await;
    let other = Tenant::new().await;
    let kubeconfig = tenant.fleet.a.admin().kubeconfig();
    for (owner, name, env) in
        [(&tenant, "in", "prod"), (&tenant, "out", "dev"), (&other, "in", "prod")]
    {
        let labels = json!({"metadata": {"labels": {"env": env}}});
        owner.apply(&merged(capi_cluster(&owner.ns, name), &labels)).await;
        owner.apply(&eks_secret(&owner.ns, name, &kubeconfig)).await;
    }
    let selector = json!({"sources": {"capi": {"labelSelector": "env in (prod)"}}});
    let proxy = tenant.proxy().with(&selector).start().await;

    let items = proxy.admin("/health").await.json()["items"].clone();
    assert_eq!(items.as_array().unwrap().len(), 1);
    assert_eq!(
        (&items[0]["id"], &items[0]["labels"]),
        (&json!(tenant.id("capi", "in")), &json!({"env": "prod"}))
    );
    until("the read to be audited", async || tenant.secret_reads() > 0).await;
    assert_eq!((tenant.secret_reads(), other.secret_reads()), (1, 0));
}

#[tokio::test]
async fn files_and_mounted_secrets_are_followed() {
    let first = Scripted::plain().await;
    let second = Scripted::plain().await;
    let relative = |server: &Scripted| {
        kubeconfig(&server.client().url(), &server.ca.pem, &json!({"tokenFile": "token"}))
            .to_string()
    };
    let builder = proxy().file("plain", &relative(&first)).path("mounted");
    builder.folder.write("token", Scripted::TOKEN);
    builder.folder.mount("mounted", &[("value", &relative(&first)), ("token", Scripted::TOKEN)]);
    let proxy = builder.start().await;
    let served_with = async |name, server: &Scripted, token: &str| {
        let path = format!("/{name}/{token}");
        until("the change to be in use", async || {
            proxy.operator(&format!("file/default/{name}")).get(&path).await.ok();
            let arrived = server.requests().pop().filter(|request| request.target == path);
            arrived.is_some_and(|request| {
                request.values("authorization") == [format!("Bearer {token}")]
            })
        })
        .await;
    };
    served_with("plain", &first, Scripted::TOKEN).await;
    served_with("mounted", &first, Scripted::TOKEN).await;

    first.accept("referred");
    proxy.folder().write("token", "referred\n");
    served_with("plain", &first, "referred").await;
    second.accept("swapped");
    proxy.folder().mount("mounted", &[("value", &relative(&second)), ("token", "swapped")]);
    served_with("mounted", &second, "swapped").await;

    proxy.folder().write("plain", &relative(&first)[..200]);
    proxy.warning("file/default/plain", "LastGoodSecret").await;
    served_with("plain", &first, "referred").await;
    std::fs::remove_file(proxy.folder().join("plain")).unwrap();
    assert_contains(
        &proxy.in_state("file/default/plain", "invalid").await["message"],
        "does not exist",
    );
}

#[tokio::test]
async fn a_crd_is_picked_up_when_it_appears_and_again_after_it_has_gone() {
    let management = Management::without_crds().await;
    let server = Scripted::plain().await;
    let proxy =
        proxy().managed_by(&management).with(&json!({"sources": {"capi": {}}})).start().await;
    management.apply(&eks_secret("default", "late", &server.kubeconfig())).await;

    for version in ["v1beta1", "v1beta2"] {
        let api_version = format!("cluster.x-k8s.io/{version}");
        let definition = crd(&format!("{api_version}/Cluster"), "Namespaced");
        management.install(&definition).await;
        management.apply(&object(&api_version, "Cluster", "default", "late")).await;
        proxy.healthy("capi/default/late").await;

        management.delete(&definition).await;
        proxy.status_when("capi/default/late", Value::is_null).await;
        let path =
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusters.cluster.x-k8s.io";
        until("the CRD to go", async || management.admin().get(path).await.code == 404).await;
    }
}

#[tokio::test]
async fn it_is_not_ready_until_it_has_synced_and_misses_nothing_while_cut_off() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let management = &tenant.fleet.management;
    let id = tenant.enrol("first", &server.kubeconfig()).await;
    let link = Relay::to(management.address).await;
    let mut kubeconfig = management.kubeconfig.clone();
    kubeconfig["clusters"][0]["cluster"]["server"] = format!("https://{}", link.address).into();
    let builder = tenant.proxy();
    builder.folder.write("management", kubeconfig.to_string());
    link.cut();
    let proxy = builder.spawn();

    proxy.answers("/livez").await;
    assert_eq!(proxy.admin("/readyz").await.code, 503);
    proxy.operator(&id).get("/api").await.refused(503, "NotReady");
    link.mend();
    proxy.answers("/readyz").await;
    proxy.operator(&id).get("/api").await.ok();

    link.cut();
    tenant.unenrol("first").await;
    let second = tenant.enrol("second", &server.kubeconfig()).await;
    proxy.operator(&id).get("/api").await.ok();
    link.mend();
    proxy.status_when(&id, Value::is_null).await;
    eventually("the new cluster", async || proxy.operator(&second).get("/api").await.success())
        .await;
}

#[tokio::test]
async fn a_renewed_sveltos_key_keeps_the_connection_settings_that_renewal_dropped() {
    let server = Scripted::plain().await;
    server.present(server.ca.server_named(&["internal.example"]));
    let mut registered = server.kubeconfig_with("dead");
    registered["clusters"][0]["cluster"]["tls-server-name"] = "internal.example".into();
    let renewed = kubeconfig(&server.client().url(), "", &json!({"token": Scripted::TOKEN}));
    let tenant = Tenant::new().await;
    tenant
        .apply(&sveltos_secret(
            &tenant.ns,
            "c",
            &[("kubeconfig", &registered), ("re-kubeconfig", &renewed)],
        ))
        .await;
    tenant
        .apply(&sveltos_cluster(&tenant.ns, "c", &json!({"kubeconfigKeyName": "re-kubeconfig"})))
        .await;
    tenant.proxy().start().await.operator(&tenant.id("sveltos", "c")).get("/api").await.ok();
}

#[tokio::test]
async fn one_key_of_a_mounted_secret_follows_its_siblings_and_the_secret_rules() {
    let server = Scripted::plain().await;
    let naming = |file: &str| {
        kubeconfig(&server.client().url(), &server.ca.pem, &json!({"tokenFile": file})).to_string()
    };
    let builder =
        proxy().with(&json!({"sources": {"file": [{"name": "c", "path": "mount/mine"}]}}));
    let id = "file/default/c";
    let large = "x".repeat(600_000);
    builder
        .folder
        .mount("mount", &[("mine", &naming(&builder.folder.write("outside", Scripted::TOKEN)))]);
    let proxy = builder.start().await;
    assert_contains(&proxy.in_state(id, "invalid").await["message"], "outside the Secret");

    proxy.folder().mount("mount", &[("mine", &naming("token"))]);
    proxy.status_when(id, |status| status["message"].to_string().contains("does not have")).await;
    proxy.folder().mount(
        "mount",
        &[("mine", &naming("token")), ("token", Scripted::TOKEN), ("large", &large)],
    );
    proxy.healthy(id).await;
}

#[tokio::test]
async fn a_namespace_that_cannot_be_listed_holds_up_no_other() {
    let allowed = Tenant::new().await;
    let denied = Tenant::new().await;
    let server = Scripted::plain().await;
    let management = &allowed.fleet.management;
    let id = allowed.enrol("c", &server.kubeconfig()).await;
    let rules =
        json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "list", "watch"]}]);
    let own = management.anonymous().with_token(&allowed.caller("fleetgate", &rules).await);
    let sources = json!({"sources": {"secret": [{"namespaces": [allowed.ns, denied.ns]}]}});
    let builder = proxy().managed_by(management).with(&sources);
    builder.folder.write("management", own.kubeconfig().to_string());
    let proxy = builder.spawn();

    proxy.answers(&format!("/health/{id}")).await;
    assert_eq!(proxy.admin("/readyz").await.code, 503);
    assert_contains(proxy.process.log(), &format!("in the namespace \\\"{}\\\"", denied.ns));
}

#[tokio::test]
async fn karmadas_secret_and_a_certificate_whose_name_ends_in_a_dot_are_served() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    server.present(server.ca.server_named(&["api.example.com."]));
    let keys =
        secret(&tenant.ns, "c", &[("caBundle", &server.ca.pem), ("token", &Scripted::TOKEN)]);
    let karmada = annotated(
        labelled(keys, &json!({"fleetgate.dev/cluster": "true"})),
        "fleetgate.dev/server",
        &server.client().url(),
    );
    let proxy = tenant.proxy().start().await;
    // As for kubectl, the name must be spelt as the certificate has it.
    for (name, state) in [("api.example.com", "unhealthy"), ("api.example.com.", "healthy")] {
        tenant.apply(&annotated(karmada.clone(), "fleetgate.dev/tls-server-name", name)).await;
        proxy.in_state(&tenant.id("secret", "c"), state).await;
    }
}
