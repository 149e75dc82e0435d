//! `/fleet/v1/query`.

use std::collections::BTreeMap;

use lab::fixtures::*;
use lab::{Client, Proxy, Scripted, eventually, free_address, reply, until};
use serde_json::{Value, json};

use crate::support::*;

/// Runs a fleet query, and returns each cluster's lines by cluster name. Asserts that the summary
/// comes last and agrees with the lines.
async fn ask(client: &Client, target: &str) -> BTreeMap<String, Vec<Value>> {
    let text = client.get(&format!("/fleet/v1/query{target}")).await.ok().text();
    let mut lines =
        Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let summary = lines.pop().unwrap();
    let mut clusters = BTreeMap::<_, Vec<_>>::new();
    for line in lines {
        let name = line["cluster"].as_str().unwrap().rsplit('/').next().unwrap().to_owned();
        clusters.entry(name).or_default().push(line);
    }
    let failed =
        clusters.values().filter(|lines| lines.last().unwrap()["error"].is_object()).count();
    assert_eq!(
        summary,
        json!({"summary": {"succeeded": clusters.len() - failed, "failed": failed}})
    );
    clusters
}

fn operator(proxy: &Proxy) -> Client {
    proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN)
}

#[tokio::test]
async fn every_selected_cluster_appears_as_results_or_as_an_error() {
    let tenant = Tenant::new().await;
    let a = &tenant.fleet.a;
    let b = &tenant.fleet.b;
    let group = format!("{}.example/v1", tenant.ns);
    a.install(&crd(&format!("{group}/Widget"), "Cluster")).await;
    for number in 0..5 {
        a.apply(&object(&group, "Widget", "", &format!("w{number}"))).await;
    }
    let down = a.admin().via(free_address()).kubeconfig();
    for (name, kubeconfig) in [
        ("a", a.admin().kubeconfig()),
        ("no-crd", b.admin().kubeconfig()),
        ("down", down),
        ("invalid", json!({})),
    ] {
        tenant
            .apply(&labelled(
                labelled_secret(&tenant.ns, name, &kubeconfig),
                &json!({"env": "prod"}),
            ))
            .await;
    }
    tenant.enrol("unselected", &a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;

    let target = format!(
        "/apis/{group}/widgets?limit=2&resourceVersionMatch=NotOlderThan&resourceVersion=1&clusterSelector=env%3Dprod"
    );
    let answer = ask(&operator(&proxy), &target).await;
    assert_eq!(Vec::from_iter(answer.keys()), ["a", "down", "invalid", "no-crd"]);
    let sizes = answer["a"].iter().map(|line| line["result"]["items"].as_array().unwrap().len());
    assert_eq!(Vec::from_iter(sizes), [2, 2, 1]);
    for (name, code, reason, from) in [
        ("down", 503, "Unreachable", "fleetgate"),
        ("invalid", 503, "InvalidCluster", "fleetgate"),
        ("no-crd", 404, "NotFound", "cluster"),
    ] {
        let error = &answer[name][0]["error"];
        assert_eq!(
            (&error["code"], &error["reason"], &error["from"]),
            (&json!(code), &json!(reason), &json!(from))
        );
    }
    assert_eq!(
        ask(&operator(&proxy).over_http1(), "/readyz?clusterSelector=!env").await["unselected"][0]
            ["result"],
        "ok"
    );
}

#[tokio::test]
async fn each_cluster_is_authorized_audited_and_counted_and_the_others_are_not_named() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    for name in ["mine", "use-only", "hidden"] {
        tenant.enrol(name, &server.kubeconfig()).await;
    }
    let settings = json!({"audit": {"path": "audit.log"}, "identity": {"mode": "impersonate"}});
    let proxy = tenant.proxy().with(&settings).start().await;
    let rules =
        json!([may_use(&["mine", "use-only"]), rule(&["pods"], &["list"], &["mine", "hidden"])]);
    let client = proxy.anonymous().with_token(&tenant.caller("app", &rules).await);

    let answer = ask(&client, "/api/v1/pods?labelSelector=app%3Dweb").await;
    assert_eq!(Vec::from_iter(answer.keys()), ["mine", "use-only"]);
    assert_eq!(answer["use-only"][0]["error"]["reason"], "Forbidden");
    let [sent] = server.requests().try_into().unwrap();
    assert_eq!(sent.target, "/api/v1/pods?labelSelector=app%3Dweb&limit=500");
    assert_eq!(sent.values("impersonate-user"), [format!("fleetgate:{}", tenant.user("app"))]);
    assert_eq!(sent.values("authorization"), [format!("Bearer {}", Scripted::TOKEN)]);
    assert_eq!(proxy.metric("fleetgate_requests_total").await, 1.0);

    let mut audited = eventually("audit lines", async || {
        let log = std::fs::read_to_string(proxy.folder().join("audit.log")).unwrap();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        <[_; 3]>::try_from(Vec::from_iter(
            lines.map(|line| format!("{} {}", line["resource"], line["code"])),
        ))
    })
    .await;
    audited.sort();
    assert_eq!(audited, ["\"pods\" 200", "\"pods\" 403", "\"query.fleetgate.dev\" 200"]);
    let stranger = proxy.anonymous().with_token(&tenant.caller("stranger", &json!([])).await);
    assert!(ask(&stranger, "/api/v1/pods").await.is_empty());
}

#[tokio::test]
async fn anything_but_one_read_is_refused() {
    let server = Scripted::plain().await;
    let (proxy, _) = proxy_for(&server, json!({})).await;
    let client = operator(&proxy);
    client.call("DELETE", "/fleet/v1/query/api/v1/pods").await.refused(400, "BadRequest");
    for target in [
        "watch/pods",
        "pods?continue=x",
        "pods?clusterSelector=a:b",
        "namespaces/a/pods/p/exec",
        "namespaces/a/pods/p/log?follow=1",
        "namespaces/a/services/s/proxy/reset",
        "pods/../secrets",
    ] {
        client.get(&format!("/fleet/v1/query/api/v1/{target}")).await.refused(400, "BadRequest");
    }
    assert!(server.requests().is_empty());
}

#[tokio::test]
async fn a_cluster_can_fail_only_itself_and_cannot_write_anothers_line() {
    let mut builder =
        proxy().with(&json!({"timeouts": {"query": "8s"}, "limits": {"maxQueryPageSize": "1Mi"}}));
    for (name, body) in [
        ("forger", "{}}\n{\"cluster\":\"file/default/pretty\",\"result\":{}".into()),
        ("huge", json!("x".repeat(2 << 20)).to_string()),
        ("endless", json!({"metadata": {"continue": "more"}}).to_string()),
        ("pretty", format!("{:#}\r\n", json!({"items": ["a\nb", "x".repeat(500_000)]}))),
    ] {
        let server =
            Scripted::start(move |_| std::future::ready(Ok(reply(200, body.clone())))).await;
        builder = builder.file(name, &server.kubeconfig());
    }
    let (silent, _feeds) = Scripted::streaming().await;
    let proxy = builder.file("silent", &silent.kubeconfig()).start().await;

    let answer = ask(&operator(&proxy), "/api/v1/pods").await;
    let [pretty] = &answer["pretty"][..] else { panic!("{:?}", answer["pretty"].len()) };
    assert_eq!(pretty["result"]["items"][0], "a\nb");
    for (name, cause) in [
        ("forger", "not valid JSON"),
        ("huge", "maxQueryPageSize"),
        ("endless", "timeouts.query"),
        ("silent", "timeouts.query"),
    ] {
        assert_contains(&answer[name].last().unwrap()["error"]["message"], cause);
    }
}

#[tokio::test]
async fn results_stream_concurrency_is_bounded_and_leaving_cancels_the_rest() {
    let (server, mut feeds) = Scripted::streaming().await;
    let builder = proxy().with(&json!({"limits": {"maxQueryConcurrency": 2}}));
    let proxy = (0..9)
        .fold(builder, |builder, n| builder.file(&format!("c{n}"), &server.kubeconfig()))
        .start()
        .await;
    let mut lines = operator(&proxy).get("/fleet/v1/query/api/v1/pods").open().await.ok();
    let first = feeds.recv().await.unwrap();
    let second = feeds.recv().await.unwrap();

    first.send("{}").await;
    drop(first);
    assert_eq!(lines.event().await.unwrap()["result"], json!({}));
    let third = feeds.recv().await.unwrap();
    drop(lines);
    lab::within("both reads to be cancelled", async {
        tokio::join!(second.closed(), third.closed())
    })
    .await;
    until("the query's tasks to end", async || {
        proxy.metric("fleetgate_caller_connections").await == 0.0
    })
    .await;
    assert_eq!(server.requests().len(), 3);
}

#[tokio::test]
async fn clusters_that_stall_within_a_large_page_hold_up_no_other() {
    let (server, mut feeds) = Scripted::streaming().await;
    let builder = proxy().with(&json!({"timeouts": {"query": "1h"}}));
    let proxy = (0..5)
        .fold(builder, |builder, n| builder.file(&format!("c{n}"), &server.kubeconfig()))
        .start()
        .await;
    let mut lines = operator(&proxy).get("/fleet/v1/query/api/v1/pods").open().await.ok();
    let mut open = Vec::new();
    for _ in 0..5 {
        let feed = feeds.recv().await.unwrap();
        // Send more than the flow-control windows hold, so that the proxy has read a large part of
        // the page when this loop ends.
        for chunk in ["[".into()].into_iter().chain(vec![" ".repeat(1 << 20); 4]) {
            lab::within("the proxy to read", feed.send(chunk)).await;
        }
        open.push(feed);
    }
    open.pop().unwrap().send("]").await;
    assert_eq!(lines.event().await.unwrap()["result"], json!([]));
}
