//! `fleetgate register`, and the renewal of its token.

use std::cell::Cell;

use lab::fixtures::{config_map, labelled_secret};
use lab::{Kubectl, Management, Output, Proxy, eventually};
use serde_json::{Value, json};

use crate::support::*;

/// An operator whose current context is the management cluster, and who has contexts `a` and `b`.
struct Operator {
    tenant: Tenant,
    kubectl: Kubectl,
    id: String,
}

impl Operator {
    async fn new() -> Self {
        let tenant = Tenant::new().await;
        let kubectl = tenant.fleet.contexts();
        Self { id: tenant.id("secret", "edge"), tenant, kubectl }
    }

    async fn run(&self, command: &str, flags: &str) -> Output {
        run_beside(&self.kubectl, &format!("{command} edge -n {} {flags}", self.tenant.ns)).await
    }

    /// Runs `fleetgate register`, and returns what it says that it did to the account, the role,
    /// the two bindings and the Secret.
    async fn register(&self, flags: &str) -> Vec<String> {
        let output = self.run("register", format!("--context a {flags}").trim()).await.ok();
        assert!(!output.contains("eyJ"), "a token was printed");
        output
            .lines()
            .filter_map(|line| Some(line.split_once(": ")?.1.split_once(' ')?.1.into()))
            .collect()
    }

    async fn secret(&self) -> Value {
        let path = format!("/api/v1/namespaces/{}/secrets/edge", self.tenant.ns);
        self.tenant.fleet.management.admin().get(&path).await.json()
    }

    async fn account_exists(&self) -> bool {
        let path = format!(
            "/api/v1/namespaces/kube-system/serviceaccounts/fleetgate.{}.edge",
            self.tenant.ns
        );
        self.tenant.fleet.a.admin().get(&path).await.code == 200
    }

    async fn allow_renewal(&self) {
        let rules = json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["patch"]}]);
        self.tenant.fleet.management.grant(&self.tenant.ns, Management::USER, &rules).await;
    }

    async fn proxy(&self, renew_within: &str) -> Proxy {
        self.tenant
            .proxy()
            .with(&json!({"credentials": {"renewWithin": renew_within}}))
            .start()
            .await
    }

    async fn renewal(&self) {
        let old = self.secret().await["data"]["token"].take();
        lab::until("a renewal", async || self.secret().await["data"]["token"] != old).await;
    }
}

async fn comes_to_answer(proxy: &Proxy, id: &str, path: &str, code: u16) {
    eventually(path, async || {
        Some(proxy.operator(id).get(path).await).filter(|a| a.code != code).map_or(Ok(()), Err)
    })
    .await;
}

#[tokio::test]
async fn register_again_changes_only_what_differs_and_leaves_a_working_cluster() {
    let operator = Operator::new().await;
    assert_eq!(operator.register("--dry-run").await, ["created (dry run)"; 5]);
    assert!(operator.secret().await["code"] == 404 && !operator.account_exists().await);
    assert_eq!(operator.register("--label env=prod,tier=edge").await, ["created"; 5]);
    let first = operator.secret().await;
    let unpromised = operator.run("register", "--context a").await.stderr;
    assert_contains(unpromised, "a proxy serves it if its sources.secret covers the namespace");
    assert_eq!(operator.register("--label env=prod").await, ["unchanged"; 5]);
    assert_eq!(operator.secret().await, first);

    operator.allow_renewal().await;
    let renewing = operator.proxy("1s").await;
    operator.renewal().await;
    drop(renewing);
    let proxy = operator.proxy("1h").await;
    let id = &operator.id;
    let status = proxy.healthy(id).await;
    assert_eq!(
        (&status["credential"]["kind"], &status["labels"]["tier"]),
        (&json!("registered"), &json!("edge"))
    );
    let renewed = operator.secret().await;
    assert_eq!(operator.register("").await, ["unchanged"; 5]);
    assert_eq!(operator.secret().await, renewed);
    comes_to_answer(&proxy, id, "/api/v1/secrets", 200).await;

    let narrowed = operator.register("--role system:discovery --label tier-").await;
    assert_eq!(narrowed[3..], ["deleted", "created", "configured"]);
    assert_eq!(operator.secret().await["data"], renewed["data"]);
    comes_to_answer(&proxy, id, "/api/v1/secrets", 403).await;
    let status = proxy.status_when(id, |status| status["labels"]["tier"].is_null()).await;
    assert_eq!((&status["state"], &status["warnings"]), (&json!("healthy"), &json!([])));
}

#[tokio::test]
async fn register_again_mends_a_deleted_account_and_unregister_removes_all() {
    let operator = Operator::new().await;
    operator.register("").await;
    let account = format!(
        "--context a -n kube-system delete serviceaccount fleetgate.{}.edge",
        operator.tenant.ns
    );
    operator.kubectl.run(&account).await.ok();
    assert_eq!(
        operator.register("").await,
        ["created", "unchanged", "unchanged", "unchanged", "configured"]
    );
    let proxy = operator.proxy("1h").await;
    comes_to_answer(&proxy, &operator.id, "/api/v1/secrets", 200).await;

    assert_contains(operator.run("unregister", "--context b").await.failed(), "is not the cluster");
    operator.run("unregister", "--context a --dry-run").await.ok();
    assert!(operator.secret().await["kind"] == "Secret" && operator.account_exists().await);
    assert_eq!(
        operator.run("unregister", "--context a").await.ok().matches(" deleted\n").count(),
        5
    );
    assert_eq!(
        operator.run("unregister", "--context a").await.ok().matches("is not there").count(),
        5
    );
    proxy.status_when(&operator.id, Value::is_null).await;
}

#[tokio::test]
async fn a_secret_that_register_did_not_make_is_never_written() {
    let operator = Operator::new().await;
    assert_contains(
        operator.run("register", "--context a --role absent").await.failed(),
        "no ClusterRole absent",
    );
    let tenant = &operator.tenant;
    tenant.apply(&labelled_secret(&tenant.ns, "edge", &"another's")).await;
    for command in ["register", "unregister"] {
        assert_contains(
            operator.run(command, "--context a").await.failed(),
            "was not made by fleetgate register",
        );
    }
    assert!(!operator.account_exists().await);

    // The proxy must not renew even a copy with every label and annotation, since the copy lacks
    // the registered Secret's type.
    tenant.unenrol("edge").await;
    operator.register("").await;
    let original = operator.secret().await;
    let metadata = json!({"name": "copy", "namespace": tenant.ns, "labels": original["metadata"]["labels"], "annotations": original["metadata"]["annotations"]});
    let copy = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": original["data"]});
    let stored = tenant.fleet.management.apply(&copy).await;
    operator.allow_renewal().await;
    let proxy = operator.proxy("1s").await;
    operator.renewal().await;
    assert_eq!(proxy.healthy(&tenant.id("secret", "copy")).await["credential"]["kind"], "token");
    assert_eq!(tenant.fleet.management.apply(&copy).await, stored);
}

#[tokio::test]
async fn two_replicas_renew_one_token_with_no_failed_request_and_no_lost_write() {
    let operator = Operator::new().await;
    let tenant = &operator.tenant;
    let id = &operator.id;
    operator.register("").await;
    let first = operator.proxy("700ms").await;
    let mut replicas = [first.replica().await, first];
    assert_contains(replicas[0].warning(id, "RenewalFailing").await, "may not patch Secrets");
    operator.allow_renewal().await;
    comes_to_answer(&replicas[0], id, "/api/v1/secrets", 200).await;

    let ns = tenant.fleet.a.namespace("renewal").await;
    let writes = Cell::new(0);
    let is_over = Cell::new(false);
    let traffic = async {
        let clients = replicas.each_ref().map(|replica| replica.operator(id));
        while !is_over.get() {
            let number = writes.replace(writes.get() + 1);
            clients[number % 2]
                .post(&config_maps(&ns), &config_map(&ns, &format!("c{number}")))
                .await
                .ok();
        }
    };
    // `register` writes labels to the Secret while both replicas renew its token.
    let renewals = async {
        for round in 0..5 {
            operator.register(&format!("--label round-{round}=yes")).await;
            operator.renewal().await;
        }
        is_over.set(true);
    };
    tokio::join!(traffic, renewals);
    assert_eq!(
        tenant.fleet.a.admin().get(&config_maps(&ns)).await.json()["items"]
            .as_array()
            .unwrap()
            .len(),
        writes.get()
    );
    assert_eq!(
        operator.secret().await["metadata"]["labels"].to_string().matches("round-").count(),
        5
    );

    for replica in &mut replicas {
        replica.process.kill();
    }
    let restarted = operator.proxy("1h").await;
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let whoami = async |client: lab::Client| {
        client.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &review).await.ok().json()
            ["status"]
            .take()
    };
    let stored = operator
        .kubectl
        .run(&format!(
            "-n {} get secret edge -o go-template={{{{.data.token|base64decode}}}}",
            tenant.ns
        ))
        .await
        .ok();
    // The review includes the token's id (JTI), so equal answers prove that the proxy uses the
    // stored token.
    let seen = whoami(restarted.operator(id)).await;
    assert_contains(&seen, "JTI=");
    assert_eq!(seen, whoami(tenant.fleet.a.anonymous().with_token(&stored)).await);
}

#[tokio::test]
async fn register_again_keeps_what_it_is_not_told_and_never_moves_to_another_cluster_unasked() {
    let operator = Operator::new().await;
    let server = format!("https://localhost:{}", operator.tenant.fleet.a.address.port());
    operator.register(&format!("--role view --token-lifetime 1h --server {server}")).await;
    let first = operator.secret().await;
    assert_eq!(operator.register("").await, ["unchanged"; 5]);
    assert_contains(operator.run("register", "--context b").await.failed(), "--replace");
    assert_eq!(operator.secret().await, first);

    operator.run("register", "--context b --replace").await.ok();
    let status = operator.proxy("1h").await.healthy(&operator.id).await;
    assert_eq!(status["uid"], operator.tenant.fleet.b.uid().await);
}
