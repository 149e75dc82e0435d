//! A web application behind `proxy`. A stand-in gives the headers that the API server would.

use lab::{Client, Proxy, Scripted, reply};
use serde_json::json;

use crate::support::*;

const APP: &str = "/api/v1/namespaces/default/pods/box:8080/proxy";

/// Answers with the code in the query, and with each header `x-give-NAME` as `NAME`.
async fn application() -> Scripted {
    Scripted::start(async |request| {
        let mut answer = reply(request.uri().query().unwrap_or("200").parse().unwrap(), "");
        for (name, value) in request.headers() {
            if let Some(name) = name.as_str().strip_prefix("x-give-") {
                answer
                    .headers_mut()
                    .append(name.parse::<http::HeaderName>().unwrap(), value.clone());
            }
        }
        Ok(answer)
    })
    .await
}

/// What the caller gets for a header of a reply with this code.
async fn relayed(client: &Client, code: u16, name: &str, value: &str) -> String {
    let call =
        client.get(&format!("{APP}/shop/cart?{code}")).header(&format!("x-give-{name}"), value);
    let answer = call.await;
    assert_eq!(answer.code, code, "{name}: {value}");
    answer.header(name).unwrap_or("none").into()
}

async fn by_host(proxy: &Proxy) -> Client {
    let status = proxy.healthy(ONLY).await;
    proxy.operator(ONLY).at_host(status["host"].as_str().unwrap())
}

#[tokio::test]
async fn each_header_that_names_one_of_its_pages_gets_the_prefix() {
    let server = application().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let spell = |text: &str| {
        let text = text.replace("HOST", &server.address.to_string()).replace("APP", APP);
        text.replace("PREFIX", &format!("/clusters/{ONLY}"))
    };
    for (code, name, given, expected) in [
        (302, "location", "http://HOSTAPP/login", "PREFIXAPP/login"),
        (202, "location", "http://HOSTAPP/uploads/1", "PREFIXAPP/uploads/1"),
        (202, "location", "https://store.example/1", "https://store.example/1"),
        (200, "content-location", "APP/cart.json", "PREFIXAPP/cart.json"),
        (200, "refresh", "5; url=APP/done?a=b", "5; url=PREFIXAPP/done?a=b"),
        (
            200,
            "link",
            "<APP/2>; rel=next, <https://cdn.example/>",
            "<PREFIXAPP/2>; rel=next, <https://cdn.example/>",
        ),
        (200, "service-worker-allowed", "/", "PREFIX/"),
    ] {
        assert_eq!(relayed(&client, code, name, &spell(given)).await, spell(expected));
    }
}

#[tokio::test]
async fn a_cookie_comes_back_to_its_own_cluster_and_to_no_other() {
    let (proxy, client) = proxy_for(&application().await, host_routing()).await;
    let at_own_host = by_host(&proxy).await;
    for (given, path) in [
        (format!("a=b; Path={APP}; Secure"), APP),
        ("a=b; Secure; path = /; DOMAIN=clusters.test".into(), "/"),
        ("a=b;Path=/first; Secure;Path=/last".into(), "/last"),
        ("a=b; Secure".into(), &format!("{APP}/shop")),
        ("a=b; Secure; Path=relative".into(), &format!("{APP}/shop")),
        (format!("a=b; Secure; Path=/{}", "x".repeat(2000)), "/"),
    ] {
        for (client, prefix) in [(&client, &*format!("/clusters/{ONLY}")), (&at_own_host, "")] {
            let expected = format!("a=b; Secure; Path={prefix}{path}");
            assert_eq!(relayed(client, 200, "set-cookie", &given).await, expected);
        }
    }
    assert_eq!(relayed(&client, 200, "set-cookie2", "a=b").await, "none");
    let from_a_gateway = client.get("/api").header("x-give-set-cookie", "a=b").await;
    assert_eq!(
        from_a_gateway.header("set-cookie").unwrap(),
        format!("a=b; Path=/clusters/{ONLY}/")
    );
}

#[tokio::test]
async fn its_own_pages_look_like_its_own_in_origin_and_referer() {
    let server = application().await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    let (own, cluster) = (proxy.anonymous().url(), server.client().url());
    for (name, sent, expected) in [
        ("origin", own.clone(), Some(cluster.clone())),
        ("origin", "https://evil.example".into(), Some("https://evil.example".into())),
        ("referer", format!("{}{APP}/a", client.url()), Some(format!("{cluster}{APP}/a"))),
        ("referer", format!("{own}/clusters/{ONLY}-2{APP}/a"), None),
    ] {
        client.get(APP).header(name, &sent).await.ok();
        assert_eq!(server.last().values(name).pop(), expected.as_deref(), "{name}: {sent}");
    }
}

#[tokio::test]
async fn a_grant_of_get_reads_its_pages_and_does_nothing_else() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("a", &server.kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let rules = json!([rule(&["*"], &["use", "get"], &[])]);
    let client = proxy.client(&tenant.caller("scraper", &rules).await, &id);
    for (line, expected) in [
        (format!("GET {APP}/metrics"), 200),
        ("GET /api/v1/namespaces/default/services/web/proxy/".into(), 200),
        (format!("POST {APP}/metrics"), 403),
        ("GET /api/v1/nodes/n/proxy/metrics".into(), 403),
    ] {
        assert_eq!(code(&client, &line).await, expected, "{line}");
    }
    let upgrade = client.over_http1().get(APP).header("connection", "upgrade");
    upgrade.header("upgrade", "websocket").await.refused(403, "Forbidden");
}
