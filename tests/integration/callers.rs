//! Who is calling, and limits for one caller.

use lab::{Client, Proxy, ProxyBuilder, Scripted, eventually, reply};
use serde_json::{Value, json};

use crate::support::{ONLY, WATCH, assert_contains, fleetgate, proxy};

const OTHER: &str = "file/default/other";
const SHARES: [(&str, usize); 3] = [("noisy", 80), ("steady", 15), ("quiet", 5)];

/// A proxy with two clusters, whose three callers each have their name as their token.
fn with_three_callers(server: &Scripted) -> ProxyBuilder {
    let builder = proxy().file("only", &server.kubeconfig()).file("other", &server.kubeconfig());
    let lines = SHARES.map(|(user, _)| format!("{user},{user},1,\"operators,team-{user}\"\n"));
    builder.folder.write("tokens.csv", lines.concat());
    builder
}

/// Sends `count` requests, and returns how many were answered with 200.
async fn served(client: &Client, count: usize) -> usize {
    let mut served = 0;
    for _ in 0..count {
        served += usize::from(client.get("/api/v1/pods").await.code == 200);
    }
    served
}

async fn top(proxy: &Proxy, flags: &[&str]) -> String {
    let admin = proxy.admin_address.to_string();
    fleetgate(&[&["top", "--admin", &admin], flags].concat(), "").await.ok()
}

fn columns(table: &str, count: usize) -> Vec<String> {
    let row = |line: &str| Vec::from_iter(line.split_whitespace().take(count)).join(" ");
    table.lines().map(row).collect()
}

#[tokio::test]
async fn top_shows_each_callers_share_of_the_fleet_and_of_one_cluster() {
    let proxy = with_three_callers(&Scripted::plain().await).start().await;
    for (user, share) in SHARES {
        served(&proxy.client(user, ONLY), share).await;
    }
    assert_eq!(
        columns(&top(&proxy, &[]).await, 3),
        ["USER REQUESTS SHARE", "noisy 80 80%", "steady 15 15%", "quiet 5 5%"]
    );

    served(&proxy.client("quiet", OTHER), 100).await;
    let first_of = async |flags| columns(&top(&proxy, flags).await, 3).remove(1);
    assert_eq!(first_of(&[]).await, "quiet 105 52%");
    assert_eq!(first_of(&["--cluster", "only"]).await, "noisy 80 80%");
    assert_contains(
        proxy.admin("/?cluster=file/default/other").await.ok().text(),
        "<td>quiet</td><td>100</td>",
    );
}

#[tokio::test]
async fn an_override_slows_only_its_user_or_group() {
    let slow = json!({"rate": {"perSecond": 1, "burst": 2}});
    for (entry, setting) in [
        (json!({"users": ["noisy"], "perCaller": slow}), "overrides[0].perCaller.rate"),
        (
            json!({"groups": ["team-noisy"], "perCallerAndCluster": slow}),
            "overrides[0].perCallerAndCluster.rate",
        ),
    ] {
        let limits = json!({"limits": {"overrides": [entry]}});
        let proxy = with_three_callers(&Scripted::plain().await).with(&limits).start().await;
        for (user, share) in SHARES {
            let served = served(&proxy.client(user, ONLY), share).await;
            assert_eq!(served == share, user != "noisy", "{user}: {served} of {share}");
        }
        let noisy = proxy.client("noisy", ONLY);
        let refusal =
            eventually("a refusal", async || noisy.get("/api").await.success().err().ok_or(()))
                .await;
        assert_contains(refusal.refused(429, "TooManyRequests"), setting);
    }
}

#[tokio::test]
async fn an_override_can_raise_a_quota() {
    let (server, _feeds) = Scripted::streaming().await;
    let raised = json!({"users": ["noisy"], "perCaller": {"streams": 2}});
    let limits = json!({"limits": {"perCaller": {"streams": 1}, "overrides": [raised]}});
    let proxy = with_three_callers(&server).with(&limits).start().await;
    let mut open = Vec::new();
    for user in ["noisy", "noisy", "quiet"] {
        open.push(proxy.client(user, ONLY).get(WATCH).open().await.ok());
    }
    for user in ["noisy", "quiet"] {
        proxy.client(user, ONLY).get(WATCH).await.refused(429, "TooManyRequests");
    }
    let streams = Vec::from_iter(columns(&top(&proxy, &["--no-headers"]).await, 5));
    assert_eq!(streams, ["noisy 3 60% 1 2", "quiet 2 40% 1 1"]);
}

#[tokio::test]
async fn errors_and_bytes_are_counted_whoever_made_the_reply() {
    let server = Scripted::start(async |request| {
        let code = if request.method() == "POST" { 409 } else { 200 };
        http_body_util::BodyExt::collect(request.into_body()).await.unwrap();
        Ok(reply(code, "x".repeat(1000)))
    })
    .await;
    let proxy = with_three_callers(&server).start().await;
    let client = proxy.client("noisy", ONLY);
    client.get("/api/v1/pods").await.ok();
    client.call("POST", "/api/v1/namespaces").body("x".repeat(300)).await;
    proxy.client("noisy", "file/default/absent").get("/api").await.refused(503, "UnknownCluster");

    let expected = json!([{"user": "noisy", "requests": 3, "errors": 2, "streams": 0, "requestBytes": 300, "responseBytes": 2000}]);
    eventually("the counts", async || {
        let report: Value = serde_json::from_str(&top(&proxy, &["-o", "json"]).await).unwrap();
        (report["items"] == expected).then_some(()).ok_or(report)
    })
    .await;
}

#[tokio::test]
async fn callers_are_named_only_to_those_who_may_see_full_statuses() {
    let proxy = with_three_callers(&Scripted::plain().await).start().await;
    served(&proxy.client("noisy", ONLY), 1).await;
    for path in ["/", "/callers", "/callers/file/default/only"] {
        assert_contains(proxy.admin(path).await.ok().text(), "noisy");
        let remote = proxy.try_admin_at("fleetgate-admin.example", "GET", path).await.unwrap();
        assert!(!remote.text().contains("noisy"), "{path}");
    }
    assert!(!proxy.admin("/metrics").await.text().contains("noisy"));
    proxy
        .client("noisy", "")
        .at_host("localhost")
        .get("/callers")
        .await
        .refused(400, "MissingClusterPrefix");
}

#[tokio::test]
async fn the_metric_names_a_bounded_number_of_callers_and_counts_the_rest_together() {
    let settings = json!({"callerMetrics": {"maxCallers": 2}});
    let proxy = with_three_callers(&Scripted::plain().await).with(&settings).start().await;
    for (user, share) in SHARES {
        served(&proxy.client(user, ONLY), share).await;
    }
    let scrape = proxy.admin("/metrics").await.text();
    let series =
        scrape.lines().filter_map(|line| line.strip_prefix("fleetgate_caller_requests_total"));
    let mut series = Vec::from_iter(series);
    series.sort_unstable();
    assert_eq!(series, [r#"{user=""} 5"#, r#"{user="noisy"} 80"#, r#"{user="steady"} 15"#]);
}
