//! Any tenant may write a Secret. A hostile one makes its own cluster invalid, and nothing more.

use lab::fixtures::{annotated, argocd_secret, base64, kubermatic_seed, labelled_secret, merged};
use lab::{Folder, Scripted};
use serde_json::{Value, json};

use crate::support::{ONLY, Tenant, assert_contains, everything, proxy_for};

const MARK: &str = "MARKED-s3cr3t";

#[tokio::test]
async fn a_hostile_secret_is_invalid_and_its_token_appears_nowhere() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let folder = Folder::new();
    let ns = &tenant.ns;
    let base = server.kubeconfig_with(MARK);
    let outside = folder.write("token", MARK);
    let ran = folder.join("ran");
    let with = |pointer: &str, patch: Value| {
        let mut config = base.clone();
        let part = config.pointer_mut(pointer).unwrap();
        *part = merged(part.take(), &patch);
        config.to_string()
    };
    let cluster = |patch| with("/clusters/0/cluster", patch);
    let user = |patch| with("/users/0/user", patch);
    let laughs: String = (1..40).map(|i| format!("a{i}: &a{i} [*a{0}, *a{0}]\n", i - 1)).collect();
    let hostile = [
        (user(json!({"tokenFile": outside})), "outside the Secret"),
        (user(json!({"tokenFile": format!("../{MARK}")})), "outside the Secret"),
        (user(json!({"client-certificate": outside, "client-key": outside})), "outside the Secret"),
        (
            cluster(json!({"certificate-authority": outside, "certificate-authority-data": null})),
            "outside the Secret",
        ),
        (user(json!({"token": null, "tokenFile": MARK})), "a key that the Secret does not have"),
        (user(json!({"token": null, "exec": {"command": "touch", "args": [ran, MARK]}})), "`exec`"),
        (
            user(
                json!({"token": null, "auth-provider": {"name": "gcp", "config": {"cmd-path": MARK}}}),
            ),
            "`auth-provider`",
        ),
        (user(json!({"token": format!("{MARK}\r\nImpersonate-User: root")})), "line break"),
        (user(json!({"token": [MARK]})), "wrong type"),
        (
            user(json!({"client-certificate-data": base64(MARK), "client-key-data": base64(MARK)})),
            "not a valid PEM",
        ),
        (cluster(json!({"insecure-skip-tls-verify": MARK})), "wrong type"),
        (
            cluster(json!({"insecure-skip-tls-verify": true, "certificate-authority-data": null})),
            "allowInsecureTLS",
        ),
        (cluster(json!({"insecure-skip-tls-verify": true})), "keep the CA"),
        (cluster(json!({"server": format!("http://{}", server.address)})), "not https://"),
        (
            cluster(json!({"server": format!("https://me:{MARK}@{}", server.address)})),
            "user name or password",
        ),
        (
            cluster(json!({"proxy-url": format!("ftp://me:{MARK}@{}", server.address)})),
            "proxy-url is not",
        ),
        (with("", json!({"current-context": MARK})), "does not define"),
        (with("", json!({"padding": "x".repeat(600_000)})), "maxKubeconfigSize"),
        (format!("deep: {}{MARK}", "[".repeat(200_000)), "levels deep"),
        (format!("a0: &a0 {MARK}\n{laughs}"), "aliases"),
        (format!("clusters: \"{MARK}"), "not valid YAML"),
        (base64(base.to_string()), "base64-encoded once too often"),
        (String::new(), "it is empty"),
    ];
    server.accept(MARK);
    let good = tenant.enrol("good", &base).await;
    let rejected = tenant.enrol("rejected", &server.kubeconfig_with(&format!("{MARK}-dead"))).await;
    let settings =
        json!({"log": {"level": "trace"}, "audit": {"path": "-"}, "upstream": {"refreshWait": 0}});
    let proxy = tenant.proxy().with(&settings).start().await;
    let token = tenant.caller("c", &everything()).await;

    let mut cases = Vec::new();
    for (number, (content, cause)) in hostile.iter().enumerate() {
        cases.push((tenant.enrol(&format!("h{number}"), content).await, *cause));
    }
    let exec =
        json!({"bearerToken": MARK, "execProviderConfig": {"command": "touch", "args": [ran]}});
    for (source, object, cause) in [
        (
            "argocd",
            argocd_secret(ns, "exec", &server.client().url(), &exec),
            "no entry of credentials.allow",
        ),
        (
            "argocd",
            argocd_secret(ns, "own", "https://kubernetes.default.svc", &json!({})),
            "never lends",
        ),
        (
            "kubermatic-seed",
            kubermatic_seed(ns, "far", &json!({"name": "x", "namespace": "default"})),
            "another namespace",
        ),
        (
            "kubermatic-seed",
            kubermatic_seed(ns, "dots", &json!({"name": "../../default/secrets/x"})),
            "not valid",
        ),
        (
            "secret",
            annotated(labelled_secret(ns, "key", &base), "fleetgate.dev/key", "a\n\x1b[2J"),
            r"a\n\u{1b}[2J",
        ),
    ] {
        tenant.apply(&object).await;
        cases.push((tenant.id(source, object["metadata"]["name"].as_str().unwrap()), cause));
    }

    let mut outputs = Vec::new();
    for (id, cause) in cases {
        proxy.in_state(&id, "invalid").await;
        let answer = proxy.client(&token, &id).get("/api").await;
        assert_contains(answer.refused(503, "InvalidCluster"), cause);
        outputs.push(format!("{answer:?}"));
    }
    proxy.client(&token, &good).get("/api").await.ok();
    outputs
        .push(proxy.client(&token, &rejected).get("/api").await.refused(502, "CredentialRejected"));
    outputs.push(proxy.client(MARK, &good).get("/api").await.refused(401, "Unauthenticated"));
    outputs.extend([
        proxy.admin("/health").await.text(),
        proxy.admin("/metrics").await.text(),
        proxy.process.log(),
    ]);

    assert!(!ran.exists(), "a Secret ran a command");
    assert_contains(proxy.process.log(), "DEBUG");
    for output in outputs {
        for secret in [MARK, &base64(MARK)[..16], &token, "\x1b"] {
            assert!(!output.contains(secret), "{secret:?} is in: {output}");
        }
    }
}

#[tokio::test]
async fn a_secret_may_not_name_loopback_by_default() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let direct = tenant.enrol("direct", &server.kubeconfig()).await;
    let mut config = server.kubeconfig();
    config["clusters"][0]["cluster"]["server"] = "https://behind.invalid".into();
    config["clusters"][0]["cluster"]["proxy-url"] =
        format!("http://localhost:{}", server.address.port()).into();
    let by_proxy = tenant.enrol("by-proxy", &config).await;
    let builder = tenant.proxy().file("file", &server.kubeconfig_with("operator's"));
    let proxy = builder.with(&json!({"upstream": null})).start().await;

    for id in [direct, by_proxy] {
        assert_contains(
            proxy.operator(&id).get("/api").await.refused(503, "InvalidCluster"),
            "allowLoopback",
        );
    }
    proxy.status_when("file/default/file", |status| status["stage"] == "authenticate").await;
    assert!(
        server
            .received()
            .iter()
            .all(|request| request.values("authorization") == ["Bearer operator's"])
    );
}

#[tokio::test]
async fn a_cluster_cannot_multiply_its_series_with_invented_status_codes() {
    let server = Scripted::start(async |request| {
        Ok(lab::reply(request.uri().query().unwrap().parse().unwrap(), ""))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    for code in (460..500).chain(600..700).chain([404]) {
        assert_eq!(client.get(&format!("/api?{code}")).await.code, code);
    }
    for (code, count) in [("404", 1.0), ("4xx", 40.0), ("6xx", 100.0)] {
        let series = format!("fleetgate_requests_total{{cluster=\"{ONLY}\",code=\"{code}\"");
        assert_eq!(proxy.metric(&series).await, count);
    }
}
