//! What holds with no value but `namespaces`.

use std::time::{Duration, Instant};

use lab::fixtures::{
    capi_cluster, eks_secret, labelled_secret, object, sveltos_cluster, sveltos_secret,
};
use lab::{Client, until};

use super::*;
use crate::support::{assert_contains, labelled, run_beside};

struct Installed {
    tenant: Tenant,
    release: Release<'static>,
    proxy: Proxy,
}

impl Installed {
    async fn new() -> Self {
        let tenant = Tenant::new().await;
        let management = &tenant.fleet.management;
        let release = Release::named(management, management.namespace("fleetgate").await);
        release.chart("install", &json!({"namespaces": [tenant.ns]})).await.ok();
        // The lab's clusters are on loopback.
        let loopback = json!({"upstream": {"allowLoopback": true}});
        let proxy = release.configured().await.with(&loopback).start().await;
        Self { tenant, release, proxy }
    }

    async fn client(&self, token: &str) -> Client {
        let ca = self.release.bundle(&self.release.name).await;
        Client::new(self.proxy.address, &ca).with_token(token)
    }

    async fn administrator(&self) -> Client {
        self.client(&self.release.caller(&self.tenant, "admin").await).await
    }

    /// Makes the Cluster API cluster `prod-1`, and waits until it is served with these labels.
    async fn cluster(&self, labels: Value) -> String {
        let Tenant { ns, fleet } = &self.tenant;
        self.tenant.apply(&eks_secret(ns, "prod-1", &fleet.a.admin().kubeconfig())).await;
        self.tenant.apply(&labelled(capi_cluster(ns, "prod-1"), &labels)).await;
        let id = self.tenant.id("capi", "prod-1");
        self.proxy.status_when(&id, |it| it["state"] == "healthy" && it["labels"] == labels).await;
        id
    }

    /// Waits for the audit line of the request that had this reply.
    async fn line_of(&self, answer: lab::Answer) -> Value {
        let id = answer.header("audit-id").unwrap();
        eventually("the audit line", async || {
            let mut lines = self.audit_lines().into_iter();
            lines.find(|it| it["auditId"] == id && it["stage"] == "finished").ok_or(())
        })
        .await
    }

    fn audit_lines(&self) -> Vec<Value> {
        let log = self.proxy.process.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter(|line| line["stage"].is_string() && line["sourceIp"].is_string()).collect()
    }
}

#[tokio::test]
async fn the_management_cluster_is_no_part_of_the_fleet_whatever_its_credential_may_read() {
    let installed = Installed::new().await;
    let Installed { tenant, proxy, .. } = &installed;
    let (management, ns) = (&tenant.fleet.management, &tenant.ns);
    let only_secrets = json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["list"]}]);
    let narrow = management.anonymous().with_token(&tenant.caller("narrow", &only_secrets).await);
    let administrator = installed.administrator().await;
    let served = installed.cluster(json!({})).await;
    for (name, credential) in [("mgmt", management.admin()), ("narrow", narrow)] {
        tenant.apply(&sveltos_secret(ns, name, &[("kubeconfig", &credential.kubeconfig())])).await;
        tenant.apply(&sveltos_cluster(ns, name, &json!({}))).await;
        let id = tenant.id("sveltos", name);
        proxy.status_when(&id, |status| status["stage"] == "identity").await;
        let secrets = format!("/api/v1/namespaces/{ns}/secrets");
        let refusal = administrator.cluster(&id).get(&secrets).await.refused(503, "WrongCluster");
        assert_contains(refusal, "serveManagementCluster: true");
        let confirmed = administrator.get(&format!("/fleet/v1/clusters/{id}?confirm=true")).await;
        confirmed.refused(503, "WrongCluster");
    }
    let fleet = administrator.get("/fleet/v1/clusters").await.ok().json();
    assert_eq!(Vec::from_iter(list(&fleet["items"]).map(|it| text(&it["id"]))), [&served]);
    let metrics = proxy.admin("/metrics").await.text();
    assert!(metrics.contains(&served) && !metrics.contains("cluster=\"sveltos/"), "{metrics}");
}

#[tokio::test]
async fn a_secret_joins_the_fleet_only_from_a_namespace_that_the_operator_has_named() {
    let (installed, scratch) = tokio::join!(Installed::new(), Tenant::new());
    let kubeconfig = scratch.fleet.b.admin().kubeconfig();
    let intruder = labelled_secret(&scratch.ns, "intruder", &kubeconfig);
    scratch.apply(&labelled(intruder, &json!({"env": "prod"}))).await;
    let trusted = installed.tenant.enrol_in("prod", "trusted", &kubeconfig).await;
    installed.proxy.healthy(&trusted).await;
    assert_eq!(list(&installed.proxy.admin("/health").await.json()["items"]).len(), 1);

    let unsaid = offline("template", &json!({"namespaces": []})).await.failed();
    assert_contains(unsaid, "set `namespaces`");
}

#[tokio::test]
async fn every_change_is_logged_with_its_author_and_what_it_really_did() {
    let installed = Installed::new().await;
    let (cluster, user) = (&installed.tenant.fleet.a, installed.tenant.user("admin"));
    let client = installed.administrator().await.cluster(&installed.cluster(json!({})).await);
    let namespace = &cluster.namespace("audited").await;
    let maps = &config_maps(namespace);
    client.get(maps).await.ok();

    // The name of the large one is in a compressed reply.
    for (accept, size) in
        [("json", 1), ("json", 500_000), ("yaml", 1), ("vnd.kubernetes.protobuf", 1)]
    {
        let map = json!({"metadata": {"generateName": "made-"}, "data": {"a": "x".repeat(size)}});
        let create = client.post(maps, &map).header("accept", &format!("application/{accept}"));
        let line = installed.line_of(create.header("accept-encoding", "gzip").await.ok()).await;
        cluster.admin().get(&format!("{maps}/{}", text(&line["name"]))).await.ok();
        assert_eq!((&line["user"], &line["dryRun"]), (&json!(user), &json!(false)));
        assert_contains(&line["groups"], "system:serviceaccounts");
    }
    let map = json!({"metadata": {"name": "kept"}});
    let dry = client.post(&format!("{maps}?dryRun=All"), &map).await.ok();
    assert_eq!(installed.line_of(dry).await["dryRun"], true);

    // A deletion's query counts only if it has no body.
    for (query, body) in
        [("?dryRun=All", ""), ("", r#"{"dryRun": ["All"]}"#), ("?dryRun=All", "{}"), ("", "")]
    {
        cluster.apply(&merged(object("v1", "ConfigMap", namespace, "kept"), &map)).await;
        let delete = client.call("DELETE", &format!("{maps}/kept{query}")).body(body);
        let delete =
            delete.header("content-type", "application/json").header("user-agent", "app/1");
        let line = installed.line_of(delete.await.ok()).await;
        let is_kept = cluster.admin().get(&format!("{maps}/kept")).await.code == 200;
        assert_eq!(line["dryRun"], is_kept, "{query} {body}");
        let own_line = || cluster.audited(|event| event["auditID"] == line["auditId"]).pop();
        let own_line = eventually("the cluster's line", async || own_line().ok_or(())).await;
        assert_eq!(own_line["userAgent"], format!("app/1 fleetgate-caller/{user}"));
    }

    let exec = format!("/api/v1/namespaces/{namespace}/pods/p/exec?command=psql&command=hunter2");
    assert_eq!(installed.line_of(client.call("POST", &exec).await).await["program"], "psql");
    let secrets = client.get(&format!("/api/v1/namespaces/{namespace}/secrets")).await.ok();
    assert_eq!(installed.line_of(secrets).await["verb"], "list");
    assert_eq!(installed.audit_lines().iter().filter(|line| line["verb"] == "list").count(), 1);
    assert!(!installed.proxy.process.log().contains("hunter2"));
}

#[tokio::test]
async fn the_default_field_manager_is_the_one_of_a_direct_connection() {
    let installed = Installed::new().await;
    let cluster = &installed.tenant.fleet.a;
    let proxied = installed.administrator().await.cluster(&installed.cluster(json!({})).await);
    let maps = &format!("{}?dryRun=All", config_maps("default"));
    let map = json!({"metadata": {"name": installed.tenant.ns}, "data": {"a": "b"}});
    for agent in ["kubectl/v1.34.0 (linux/amd64)", "my controller", "", &"x".repeat(2000)] {
        let manager = async |client: &Client| {
            let mut made = client.post(maps, &map).header("user-agent", agent).await.ok().json();
            made["metadata"]["managedFields"][0]["manager"].take()
        };
        assert_eq!(manager(&proxied).await, manager(&cluster.admin()).await, "{agent}");
    }
}

#[tokio::test]
async fn no_write_is_let_in_three_seconds_after_its_binding_or_its_account_is_deleted() {
    let installed = Installed::new().await;
    let Installed { tenant, release, .. } = &installed;
    let id = installed.cluster(json!({})).await;
    let maps = &format!("{}?dryRun=All", config_maps("default"));
    let map = json!({"metadata": {"name": tenant.ns}});
    release.caller(tenant, "admin").await;
    for (deleted, spec, code) in [
        ("serviceaccount", json!({"audiences": ["fleetgate"]}), 401),
        ("serviceaccount", json!({}), 401),
        ("rolebinding", json!({}), 403),
    ] {
        let token = release.management.token(&tenant.ns, "admin", &spec).await;
        let client = installed.client(&token).await.cluster(&id);
        until("a write", async || client.post(maps, &map).await.code == 201).await;
        release.tools.run(&format!("-n {} delete {deleted} admin", tenant.ns)).await.ok();
        let deleted_at = Instant::now();
        until("the refusal", async || {
            let is_overdue = deleted_at.elapsed() > Duration::from_secs(3);
            let answer = client.post(maps, &map).await;
            assert!(answer.code == code || !is_overdue, "{deleted} {spec}: {}", answer.code);
            answer.code == code
        })
        .await;
    }
}

#[tokio::test]
async fn a_request_for_the_pods_address_gets_no_details() {
    let installed = Installed::new().await;
    installed.cluster(json!({})).await;
    for (host, has_details) in [("localhost:8080", true), ("192.0.2.9:8080", false)] {
        let health = installed.proxy.try_admin_at(host, "GET", "/health").await.unwrap().text();
        assert_eq!(health.contains("prod-1-kubeconfig"), has_details, "{health}");
        let callers = installed.proxy.try_admin_at(host, "GET", "/callers").await.unwrap();
        assert_eq!(callers.code == 200, has_details);
    }
}

#[tokio::test]
async fn a_render_keeps_the_ca_or_fails_and_names_the_mode_to_use() {
    let Installed { tenant, release, .. } = Installed::new().await;
    let values = json!({"namespaces": [tenant.ns]});
    let blind = offline_on("fleetgate", "template", &values).await.failed();
    assert_contains(blind, "set tls.mode to existingSecret or certManager");

    let checked = release.chart("template --dry-run=server", &values).await.ok();
    assert_contains(checked, text(&release.secret("-ca-1").await["tls.crt"]));
}

#[tokio::test]
async fn a_printed_pointer_has_no_label_until_its_cluster_is_handed_over() {
    let installed = Installed::new().await;
    let host = format!("localhost:{}", installed.proxy.address.port());
    let context = installed.administrator().await.at_host(&host);
    let tools = Kubectl::new(&context.cluster(&installed.cluster(json!({})).await));
    for (handed_over, flags, has_labels) in [
        (json!({}), "", false),
        (json!({"fleetgate.dev/handed-over": "pending"}), "", false),
        (json!({}), " --originals-ignored", true),
        (json!({"fleetgate.dev/handed-over": "true"}), "", true),
    ] {
        let id = installed.cluster(merged(json!({"env": "prod"}), &handed_over)).await;
        let command = format!("kubeconfig {id} -o sveltos{flags}");
        let printed = run_beside(&tools, &command).await;
        assert_eq!(printed.stderr.contains("handed-over=true"), !has_labels, "{}", printed.stderr);
        assert_eq!(printed.ok().contains("env: prod"), has_labels, "{handed_over}{flags}");
    }
}

#[tokio::test]
async fn a_pointer_whose_hand_over_label_vanishes_is_paused_and_keeps_its_labels() {
    let installed = Installed::new().await;
    let Installed { tenant, release, proxy } = &installed;
    let into = release.management.namespace("pointers").await;
    let target = json!({
        "name": "sveltos", "form": "sveltos", "intoNamespace": into,
        "sources": ["capi"], "namespaces": ["*"], "copyLabels": ["env"],
    });
    let publish = json!({"publish": {"enabled": true, "targets": [target]}});
    release.chart("upgrade --reuse-values", &publish).await.ok();
    let publisher = release.publisher(proxy).await;
    let replica = publisher.start().await;
    let pointers = format!("/apis/lib.projectsveltos.io/v1beta1/namespaces/{into}/sveltosclusters");
    for (handed_over, state, env, paused) in [
        (json!("true"), "current", json!("prod"), false),
        (json!(null), "paused", json!("prod"), true),
        (json!("pending"), "withheld", json!(null), false),
    ] {
        let label = json!({"fleetgate.dev/handed-over": handed_over});
        installed.cluster(merged(json!({"env": "prod"}), &label)).await;
        let series = format!("fleetgate_publish_pointers{{state=\"{state}\"");
        replica.metric_when(&series, |count| count == 1.0).await;
        let pointer = &tenant.fleet.management.admin().get(&pointers).await.json()["items"][0];
        assert_eq!(pointer["metadata"]["labels"]["env"], env, "{state}");
        assert_eq!(pointer["spec"]["paused"] == true, paused, "{state}");
    }
}

#[tokio::test]
async fn the_guides_deployer_has_no_right_that_kubernetes_edit_lacks() {
    let installed = Installed::new().await;
    let (tenant, cluster) = (&installed.tenant, &installed.tenant.fleet.a);
    let guide = std::fs::read_to_string(repository().join("docs/guides/grants.md")).unwrap();
    let mut blocks = guides::page::blocks(&guide).into_iter();
    let role = blocks.find(|block| block.text.starts_with("# web-deployer.yaml")).unwrap();
    // Sets need a setting, so this names the one cluster instead.
    let role: Value = serde_saphyr::from_str(&role.text.replace("set:prod", "prod-1")).unwrap();

    let mut edit = Vec::new();
    for part in ["edit", "view"] {
        let roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
        let part = cluster.admin().get(&format!("{roles}/system:aggregate-to-{part}")).await.json();
        edit.extend(list(&part["rules"]).cloned());
    }
    for rule in list(&role["rules"]).skip(1) {
        for (named, verb) in
            list(&rule["resources"]).flat_map(|it| list(&rule["verbs"]).map(move |verb| (it, verb)))
        {
            let (resource, group) = text(named).split_once('.').unwrap_or((text(named), ""));
            let covers = |own: &Value| {
                list(&own["apiGroups"]).any(|it| it == group)
                    && list(&own["resources"]).any(|it| it == resource)
                    && list(&own["verbs"]).any(|it| it == verb)
            };
            assert!(edit.iter().any(covers), "edit may not {verb} {named}");
        }
    }

    let id = installed.cluster(json!({})).await;
    let deployer = installed.client(&tenant.caller("deployer", &role["rules"]).await).await;
    let delete = |path: &str| deployer.cluster(&id).call("DELETE", path);
    assert_eq!(delete("/apis/apps/v1/namespaces/web/deployments/absent").await.code, 404);
    delete("/apis/apps/v1/namespaces/db/deployments/absent").await.refused(403, "Forbidden");
    delete("/api/v1/namespaces/web/resourcequotas/own").await.refused(403, "Forbidden");
}
