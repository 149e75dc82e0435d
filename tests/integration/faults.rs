//! Faults that proxies of this kind have shipped. The others are in `authentication` (empty
//! tokens, uncached reviews, the caller's token) and `untrusted` (commands in a kubeconfig).

use lab::{Scripted, reply, within};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{ONLY, assert_contains, fleet, proxy, proxy_for};
use crate::upgrades::{EXEC, upgrade};

/// Guards against CVE-2018-1002105, in which a refused upgrade left a tunnel open to the backend.
#[tokio::test]
async fn nothing_is_relayed_after_a_refused_upgrade_and_its_connection_is_never_reused() {
    let server = Scripted::start(async |_| Ok(reply(400, "no upgrade"))).await;
    server.speak_only_http1();
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let mut raw = client.over_http1().connect().await.unwrap();
    let requests = format!(
        "GET /clusters/{ONLY}{EXEC} HTTP/1.1\r\nhost: h\r\nauthorization: Bearer {}\r\n\
         connection: upgrade\r\nupgrade: websocket\r\n\r\n\
         GET /api/v1/secrets HTTP/1.1\r\nhost: h\r\nconnection: close\r\n\r\n",
        lab::Proxy::OPERATOR_TOKEN
    );
    raw.write_all(requests.as_bytes()).await.unwrap();
    let mut replies = String::new();
    let _ = within("both replies", raw.read_to_string(&mut replies)).await;
    assert_contains(&replies, "no upgrade");
    assert_contains(&replies, "MissingClusterPrefix");

    // Send the upgrade and the next request on one connection, so that they use one thread's pool.
    let mut raw = client.over_http1().connect().await.unwrap();
    let authorized = format!(
        "GET /clusters/{ONLY}/next HTTP/1.1\r\nauthorization: Bearer {}",
        lab::Proxy::OPERATOR_TOKEN
    );
    let (first, second) = requests.split_once("GET /api/v1/secrets HTTP/1.1").unwrap();
    raw.write_all(first.as_bytes()).await.unwrap();
    assert!(within("the refusal", raw.read_buf(&mut Vec::with_capacity(4096))).await.unwrap() > 0);
    raw.write_all(format!("{authorized}{second}").as_bytes()).await.unwrap();
    let _ = within("the next reply", raw.read_to_end(&mut Vec::new())).await;
    let [a, b, next] = server.requests().try_into().unwrap();
    assert_eq!([&*a.target, &b.target, &next.target], [EXEC, EXEC, "/next"]);
    assert!(![a.connection, b.connection].contains(&next.connection));
}

#[tokio::test]
async fn a_switch_that_nobody_asked_for_is_not_relayed() {
    let server = Scripted::start(async |_| Ok(reply(101, ""))).await;
    server.speak_only_http1();
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    client.over_http1().get("/api/v1/pods").await.refused(502, "BadUpstream");
    upgrade(&client, "GET", "/apis/metrics.k8s.io/v1beta1", "websocket")
        .await
        .refused(502, "BadUpstream");
    assert!(server.last().values("upgrade").is_empty());
}

/// Guards against CVE-2021-31999 and CVE-2022-23652, in which a caller removed the proxy's
/// impersonation headers by listing them in `Connection`.
#[tokio::test]
async fn connection_cannot_name_the_identity_headers_away() {
    let server = Scripted::plain().await;
    let (_proxy, client) = proxy_for(&server, json!({"identity": {"mode": "impersonate"}})).await;
    let named = "authorization, Impersonate-User, impersonate-group, x-forwarded-for, x-hop";
    client.over_http1().get("/api").header("connection", named).header("x-hop", "1").await.ok();

    let request = server.last();
    assert_eq!(request.values("authorization"), ["Bearer scripted-token"]);
    assert_eq!(request.values("impersonate-user"), ["fleetgate:operator"]);
    assert_eq!(
        request.values("impersonate-group"),
        ["fleetgate:operators", "fleetgate:system:authenticated"]
    );
    assert_eq!(request.values("x-forwarded-for"), ["127.0.0.1"]);
    assert!(request.values("x-hop").is_empty());
}

#[tokio::test]
async fn neither_side_can_speak_for_the_proxy() {
    let server = Scripted::start(async |_| {
        let mut forged = reply(200, "{}");
        for (name, value) in [
            ("fleetgate-cluster", "capi/a/b"),
            ("fleetgate-error", "Forbidden"),
            ("warning", "299 - \"kept\""),
        ] {
            forged.headers_mut().insert(name, value.parse().unwrap());
        }
        Ok(forged)
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let forged = [
        "x-remote-user",
        "x-remote-extra-a",
        "proxy-authorization",
        "x-forwarded-for",
        "x-real-ip",
        "forwarded",
        "fleetgate-cluster",
    ];
    for client in [client.over_http1(), client] {
        let call = forged.iter().fold(client.get("/api"), |call, name| call.header(name, "forged"));
        let answer = call.header("audit-id", "kept").await.ok();
        assert!(!format!("{:?}", server.last()).contains("forged"), "{:?}", server.last());
        assert_eq!(server.last().values("audit-id"), ["kept"]);
        assert_eq!(answer.headers.get_all("fleetgate-cluster").iter().collect::<Vec<_>>(), [ONLY]);
        assert_eq!(
            (answer.header("fleetgate-error"), answer.header("warning")),
            (None, Some("299 - \"kept\""))
        );
    }
}

/// Guards against CVE-2022-3172, in which an aggregated API could redirect clients to any URL.
#[tokio::test]
async fn a_redirect_is_never_followed_and_is_relayed_only_within_the_cluster() {
    let elsewhere = Scripted::plain().await;
    let server = Scripted::start(async |request| {
        let mut redirect = reply(302, "");
        redirect.headers_mut().insert("location", request.headers()["x-to"].clone());
        Ok(redirect)
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;

    for location in
        [elsewhere.client().url(), format!("//{}/", elsewhere.address), "/../other/api".into()]
    {
        client.get("/api").header("x-to", &location).await.refused(502, "BadUpstream");
    }
    for location in ["/apis?a=b".into(), format!("{}/apis?a=b", server.client().url())] {
        let answer = client.get("/api").header("x-to", &location).await;
        assert_eq!(
            (answer.code, answer.header("location")),
            (302, Some(&*format!("/clusters/{ONLY}/apis?a=b")))
        );
    }
    assert_eq!((elsewhere.received().len(), server.requests().len()), (0, 5));
}

#[tokio::test]
async fn a_real_servers_openapi_redirect_keeps_the_prefix() {
    let proxy = proxy().file("only", &fleet().await.a.admin().kubeconfig()).start().await;
    let answer = proxy.operator(ONLY).get("/openapi/v3/api/v1?hash=stale").await;
    assert_eq!(answer.code, 301);
    let target =
        answer.header("location").unwrap().strip_prefix(&format!("/clusters/{ONLY}")).unwrap();
    proxy.operator(ONLY).get(target).await.ok();
}

#[tokio::test]
async fn a_path_is_forwarded_byte_for_byte_or_refused() {
    let server = Scripted::plain().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    for client in [client.over_http1(), client] {
        let odd = "/api/v1/namespaces/a/services/https%3As:80/proxy/a%2Fb//%7e?labelSelector=a%3D1+b&x=%zz&&";
        client.get(odd).await.ok();
        for target in [
            "/../other/api",
            "/openapi/%2E%2e/api/v1/secrets",
            "/api/v1/namespaces/a%2Fsecrets",
            "/api/v1/pods?watch=1&watch=0",
        ] {
            client.get(target).await.refused(400, "BadRequest");
        }
        assert_eq!(server.last().target, odd);
    }
}
