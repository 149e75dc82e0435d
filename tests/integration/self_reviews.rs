//! What a caller or an administrator is told about a grant is true.

use lab::{Client, Kubectl, Output};
use serde_json::{Value, json};

use crate::support::{
    Tenant, assert_contains, everything, finer_grants, may_use, rule, run_beside,
};

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

async fn review(client: &Client, spec: Value) -> Value {
    client.post(REVIEWS, &json!({"spec": spec})).await.ok().json()["status"].take()
}

#[track_caller]
fn says_yes(output: &Output) -> bool {
    match (output.code, output.stdout.get(..2)) {
        (Some(0), Some("ye")) => true,
        (Some(1), Some("no")) => false,
        _ => panic!("{output:?}"),
    }
}

/// kubectl sends these reviews in protobuf.
#[tokio::test]
async fn kubectl_auth_can_i_says_yes_only_if_both_the_grant_and_the_cluster_allow() {
    let tenant = Tenant::new().await;
    let cluster = &tenant.fleet.a;
    let stored = cluster.token("default", &tenant.ns, &json!({})).await;
    let all_in_core = json!([{"apiGroups": [""], "resources": ["*"], "verbs": ["*"]}]);
    cluster.grant("", &format!("system:serviceaccount:default:{}", tenant.ns), &all_in_core).await;
    let narrow =
        tenant.enrol("narrow", &cluster.anonymous().with_token(&stored).kubeconfig()).await;
    let admin = tenant.enrol("admin", &cluster.admin().kubeconfig()).await;
    let proxy = tenant.proxy().with(&finer_grants()).start().await;
    let rules = json!([
        may_use(&[]),
        rule(&["pods", "pods/exec", "deployments.apps"], &["get", "list"], &[]),
        rule(&["*"], &["delete"], &["*/web"]),
    ]);
    let token = tenant.caller("viewer", &rules).await;

    let kubectl = Kubectl::new(&proxy.client(&token, &admin));
    for (question, expected) in [
        ("* *", false),
        ("list pods -A", true),
        ("list deployments", true),
        ("list secrets", false),
        ("get pods --subresource=exec", false),
        ("delete secrets -n web", true),
        ("delete secrets -n db", false),
        ("delete nodes -n web", false),
        ("delete namespaces/web -n web", false),
        ("get /version", true),
        ("get /metrics", false),
    ] {
        let answer = kubectl.run(&format!("auth can-i {question}")).await;
        assert_eq!(says_yes(&answer), expected, "{question}");
    }
    let sent = kubectl.run("auth can-i list pods -v=8").await.stderr;
    assert_contains(sent, "Content-Type: application/vnd.kubernetes.protobuf");

    let kubectl = Kubectl::new(&proxy.client(&token, &narrow));
    assert!(says_yes(&kubectl.run("auth can-i list pods").await));
    assert!(!says_yes(&kubectl.run("auth can-i list deployments").await));
}

#[tokio::test]
async fn a_review_in_json_needs_only_use_and_its_no_names_the_missing_rule() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let rules = json!([may_use(&[]), rule(&["pods"], &["list"], &[])]);
    let client = proxy.client(&tenant.caller("app", &rules).await, &id);
    let about =
        |verb| json!({"resourceAttributes": {"verb": verb, "resource": "pods", "group": null}});

    for client in [&client, &client.over_http1()] {
        assert_eq!(review(client, about("list")).await["allowed"], true);
        let denied = review(client, about("delete")).await;
        assert_eq!(denied["allowed"], false);
        assert_contains(
            &denied["reason"],
            "resources: [pods], resourceNames: [c], verbs: [delete]",
        );
    }
    for body in [json!({}), json!({"spec": {}}), json!({"spec": {"resourceAttributes": 7}})] {
        assert_contains(
            client.post(REVIEWS, &body).await.refused(400, "BadRequest"),
            "JSON or protobuf",
        );
    }
    let in_type = |kind| client.call("POST", REVIEWS).header("content-type", kind);
    in_type("application/cbor").body(&b"\xa0"[..]).await.refused(415, "BadRequest");
    let in_yaml =
        in_type("application/yaml").body("spec: {nonResourceAttributes: {verb: get, path: /logs}}");
    assert_eq!(in_yaml.await.ok().json()["status"]["allowed"], false);
    let large = json!({"spec": about("list"), "padding": "x".repeat(70_000)});
    client.post(REVIEWS, &large).await.refused(413, "TooLarge");

    let stranger = proxy.client(&tenant.caller("stranger", &json!([])).await, &id);
    stranger.post(REVIEWS, &json!({"spec": about("list")})).await.refused(403, "Forbidden");
}

#[tokio::test]
async fn the_list_of_rules_is_the_clusters_only_for_a_caller_that_is_granted_everything() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let list = async |name, rules| {
        let client = proxy.client(&tenant.caller(name, &rules).await, &id);
        Kubectl::new(&client).run("auth can-i --list --no-headers").await
    };

    assert_contains(list("admin", everything()).await.ok(), "*.*");
    let viewer = list("viewer", json!([may_use(&[]), rule(&["*"], &["get", "list"], &[])])).await;
    assert_contains(&viewer.stderr, "the list may be incomplete");
    assert_eq!(viewer.ok(), "");
}

#[tokio::test]
async fn fleetgate_can_i_checks_a_grant_and_prints_the_missing_rule() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol_in("prod", "prod-1", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().with(&finer_grants()).start().await;
    let rules = json!([
        may_use(&["set:prod"]),
        rule(&["deployments.apps"], &["create"], &["set:prod/web"])
    ]);
    let deployer = Kubectl::new(&proxy.client(&tenant.caller("deployer", &rules).await, &id));
    let operator = Kubectl::new(&proxy.operator(&id));
    let can_i = async |asker, question: &str| {
        run_beside(asker, &format!("can-i {question} --cluster prod-1")).await
    };

    let other = format!("--as {}", tenant.user("deployer"));
    for (question, expected) in [
        ("use clusters", true),
        ("create deploy -n web", true),
        ("create deployments.apps -n db", false),
        ("create deployments", false),
        ("get /metrics", false),
    ] {
        assert_eq!(says_yes(&can_i(&deployer, question).await), expected, "{question}");
        assert_eq!(says_yes(&can_i(&operator, &format!("{question} {other}")).await), expected);
    }
    assert_contains(
        can_i(&operator, &format!("patch deploy/scale -n web {other}")).await.failed(),
        "resources: [deployments.apps/scale], resourceNames: [prod-1/web], verbs: [patch]",
    );

    let about_ann = "use clusters --as ann --as-group operators";
    assert_contains(
        can_i(&deployer, about_ann).await.failed(),
        "resources: [subjectaccessreviews]",
    );
    let may_review = json!([{"apiGroups": ["authorization.k8s.io"], "resources": ["subjectaccessreviews"], "verbs": ["create"]}]);
    tenant.fleet.management.grant("", &tenant.user("deployer"), &may_review).await;
    assert!(says_yes(&can_i(&deployer, about_ann).await));
    assert!(!says_yes(&can_i(&deployer, "use clusters --as ann").await));
}
