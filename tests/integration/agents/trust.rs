//! What a token gives, and what the listener tells a stranger.

use futures_util::future::join_all;
use lab::fixtures::{argocd_secret, base64, merged};
use lab::{Answer, Scripted, until};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::*;

/// Asks for a tunnel as an agent would, with these headers added.
async fn ask(proxy: &Proxy, headers: &[(&str, &str)]) -> Answer {
    let call = proxy.anonymous().via(proxy.agents_address()).over_http1().get("/tunnel/v1");
    let upgrade = [
        ("connection", "Upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
    ];
    let all = upgrade.iter().chain(headers);
    let mut answer = all.fold(call, |call, (name, value)| call.header(name, value)).await;
    answer.headers.remove("date");
    answer
}

#[tokio::test]
async fn a_wrong_token_another_clusters_token_and_another_server_get_no_credential() {
    let tenant = Tenant::new().await;
    let (real, impostor) = tokio::join!(Scripted::plain(), Scripted::plain());
    let kubeconfig = real.kubeconfig();
    let id = enrol_with(&tenant, "edge", &kubeconfig, &[TOKEN]).await;
    let other = enrol_with(&tenant, "other", &impostor.kubeconfig(), &["another"]).await;
    let proxy = tenant.proxy().with_agents().start().await;
    let client = proxy.operator(&id);

    for token in ["wrong", "another", &Agent::hash(TOKEN)] {
        let agent = proxy.agent(&id, token, impostor.address).spawn();
        agent.logs("answered 401").await;
        assert_contains(client.get("/api").await.refused(503, "Unreachable"), "no agent");
    }
    assert!(proxy.metric("fleetgate_agent_refusals_total").await >= 3.0);

    let _astray = proxy.agent(&id, TOKEN, impostor.address).start().await;
    proxy.status_when(&id, |status| status["stage"] == "tls").await;
    client.get("/api").await.refused(503, "Unreachable");
    proxy.operator(&other).get("/api").await.refused(503, "Unreachable");
    // The kubeconfigs' URLs work, so this also shows that neither cluster was dialled directly.
    assert!(real.received().is_empty() && impostor.received().is_empty());
}

#[tokio::test]
async fn the_listener_says_nothing_of_clusters_and_takes_no_token_for_a_hop() {
    let [proxy, _other] = behind_agent(&fleet().await.a.admin()).start_two_with_agents().await;
    let right = format!("Bearer {TOKEN}");
    let cluster = ("fleetgate-cluster", ONLY);
    let usual = ask(&proxy, &[]).await;
    assert_eq!((usual.code, usual.body.len()), (401, 0));
    let port = ("fleetgate-replica-port", "1");
    for headers in [
        &[cluster, ("authorization", "Bearer wrong")][..],
        &[("fleetgate-cluster", "file/default/absent"), ("authorization", &right)],
        &[("fleetgate-cluster", "../"), ("authorization", &right)],
        &[cluster, ("authorization", "Bearer ")],
        &[cluster, ("authorization", &format!("Bearer {}", Proxy::OPERATOR_TOKEN))],
        &[cluster, ("authorization", &right), ("fleetgate-replica-proof", TOKEN), port],
        &[cluster, ("authorization", &right), ("fleetgate-replica-proof", &base64(TOKEN)), port],
    ] {
        let answer = ask(&proxy, headers).await;
        assert_eq!(
            (answer.code, &answer.headers, &answer.body),
            (401, &usual.headers, &usual.body)
        );
    }
    assert_eq!(ask(&proxy, &[cluster, ("authorization", &right)]).await.code, 101);

    let stranger = proxy.anonymous().via(proxy.agents_address()).over_http1();
    let operator = stranger.with_token(Proxy::OPERATOR_TOKEN);
    for path in ["/metrics", "/fleet/v1/clusters", "/clusters/file/default/only/api", "/tunnel/v1"]
    {
        let answer = operator.get(path).await;
        assert_eq!((answer.code, answer.body.len()), (404, 0), "{path}");
    }
    for path in ["/", "/healthz"] {
        assert_eq!(stranger.get(path).await.ok().body.len(), 0);
    }
    assert_eq!(ask(&proxy, &[("padding", &"x".repeat(9 << 10))]).await.code, 431);
}

#[tokio::test]
async fn idle_strangers_make_way_for_an_agent_and_take_no_callers_place() {
    let a = &fleet().await.a;
    // This budget has room for some sixty unchecked connections.
    let budget = json!({"limits": {"memoryBudget": "16Mi"}});
    let proxy = behind_agent(&a.admin()).with_agents().with(&budget).start().await;
    let strangers = (0..80).map(|_| TcpStream::connect(proxy.agents_address()));
    let mut strangers = join_all(strangers).await;
    proxy.operator(ONLY).get("/api").await.refused(503, "Unreachable");

    let _agent = proxy.agent(ONLY, TOKEN, a.address).start().await;
    assert!(proxy.metric("fleetgate_memory_drops_total{part=\"anonymous\"}").await > 10.0);
    assert!(strangers.remove(0).unwrap().read_u8().await.is_err());
    comes_back(&proxy.operator(ONLY)).await;
}

#[tokio::test]
async fn a_cluster_has_at_most_eight_tunnels_to_a_replica() {
    let a = &fleet().await.a;
    let proxy = behind_agent(&a.admin()).with_agents().start().await;
    let agents = Vec::from_iter((0..9).map(|_| proxy.agent(ONLY, TOKEN, a.address).spawn()));
    until("a refusal", async || agents.iter().any(|it| it.process.log().contains("answered 429")))
        .await;
    has_tunnels(&proxy, ONLY, 8).await;
}

#[tokio::test]
async fn removing_a_hash_ends_its_tunnels_and_no_others() {
    let tenant = Tenant::new().await;
    let (server, _feeds) = Scripted::streaming().await;
    let id = enrol_with(&tenant, "edge", &server.kubeconfig(), &["old", "new"]).await;
    let proxy = tenant.proxy().with_agents().start().await;
    let old = proxy.agent(&id, "old", server.address).start().await;
    proxy.healthy(&id).await;
    let mut watch = proxy.operator(&id).get(WATCH).open().await.ok();
    let new = proxy.agent(&id, "new", server.address).start().await;

    enrol_with(&tenant, "edge", &server.kubeconfig(), &["new"]).await;
    assert_eq!(watch.event().await, None);
    old.logs("answered 401").await;
    has_tunnels(&proxy, &id, 1).await;
    assert!(!new.process.log().contains("a tunnel ended"));

    old.folder.write("token", "new");
    has_tunnels(&proxy, &id, 2).await;
    tenant.unenrol("edge").await;
    new.logs("answered 401").await;
}

#[tokio::test]
async fn a_cluster_that_breaks_the_rules_is_invalid_and_its_last_good_version_is_not_dialled() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let with = |patch| {
        let mut kubeconfig = server.kubeconfig();
        let cluster = &mut kubeconfig["clusters"][0]["cluster"];
        *cluster = merged(cluster.take(), &patch);
        kubeconfig
    };
    let lax = json!({"upstream": {"allowInsecureTLS": true}});
    let on = tenant.proxy().with(&lax).with_agents().start().await;
    let off = tenant.proxy().start().await;
    let hash = Agent::hash(TOKEN);
    let no_ca = json!({"certificate-authority-data": null});
    let insecure = merged(no_ca.clone(), &json!({"insecure-skip-tls-verify": true}));
    for (name, proxy, patch, value, cause) in [
        ("off", &off, json!({}), &*hash, "it needs `agents`"),
        ("no-ca", &on, no_ca, &hash, "must pin a CA"),
        ("insecure", &on, insecure, &hash, "may not skip TLS verification"),
        ("proxied", &on, json!({"proxy-url": "http://127.0.0.1:1"}), &hash, "no proxy-url"),
        ("empty", &on, json!({}), "", "it lists no hash"),
        ("pasted", &on, json!({}), TOKEN, "entry 1 is not sha256:"),
    ] {
        let id = tenant.enrol(name, &server.kubeconfig()).await;
        proxy.healthy(&id).await;
        let secret = annotated(labelled_secret(&tenant.ns, name, &with(patch)), ANNOTATION, value);
        tenant.apply(&secret).await;
        let status = proxy.in_state(&id, "invalid").await;
        assert_contains(&status["message"], cause);
        assert!(!status.to_string().contains(TOKEN));
        proxy.operator(&id).get("/api").await.refused(503, "InvalidCluster");
    }

    let id = tenant.enrol("broken", &server.kubeconfig()).await;
    on.healthy(&id).await;
    tenant.enrol("broken", &"{{").await;
    on.warning(&id, "LastGoodSecret").await;
    tenant.apply(&annotated(labelled_secret(&tenant.ns, "broken", &"{{"), ANNOTATION, &hash)).await;
    on.in_state(&id, "invalid").await;
    assert!(server.requests().is_empty());
}

#[tokio::test]
async fn a_minted_credential_goes_through_an_agent_only_if_its_entry_says_so() {
    let server = "https://a1.gr7.eu-west-1.eks.amazonaws.com";
    let tls = json!({"caData": base64(lab::Authority::new().pem)});
    let argo = json!({"awsAuthConfig": {"clusterName": "c"}, "tlsClientConfig": tls});
    let secret = annotated(argocd_secret("a", "c", server, &argo), ANNOTATION, &Agent::hash(TOKEN));
    let folder = lab::Folder::new();
    let check = async |is_allowed: bool| {
        let entry = json!({"namespaces": ["a"], "servers": [server], "aws": {}, "throughAgents": is_allowed});
        let config = json!({
            "apiVersion": "fleetgate.dev/v1", "kind": "ProxyConfig", "tls": {"certFile": "c", "keyFile": "k"},
            "sources": {"argocd": {"namespaces": ["*"]}}, "agents": {}, "credentials": {"allow": [entry]},
        });
        let config = folder.write("config", config.to_string());
        fleetgate(&["check", "--config", &config, "-"], secret.to_string()).await
    };
    assert_contains(check(false).await.failed(), "sets throughAgents");
    assert_contains(check(true).await.ok(), "credential  eks");
}
