//! One agent and one proxy.

use futures_util::future::join_all;
use lab::fixtures::{capi_cluster, eks_secret};
use lab::{ForwardProxy, Scripted, free_address, until};

use super::*;

#[tokio::test]
async fn a_real_cluster_is_served_and_rotated_through_its_agent_and_health_says_when_it_has_none() {
    let tenant = Tenant::new().await;
    let (ns, a) = (&tenant.ns, &tenant.fleet.a);
    tenant.apply(&annotated(capi_cluster(ns, "edge"), ANNOTATION, &Agent::hash(TOKEN))).await;
    tenant.apply(&eks_secret(ns, "edge", &unreachable(&a.admin()))).await;
    // A loopback URL is only a name here, so it needs no permission.
    let settings = json!({"upstream": {"allowLoopback": false}, "health": {"interval": "1h"}});
    let proxy = tenant.proxy().with_agents().with(&settings).start().await;
    let id = tenant.id("capi", "edge");
    let client = proxy.operator(&id);

    let status = proxy.in_state(&id, "unhealthy").await;
    let first_absence = status["agent"]["absentSince"].as_str().unwrap().to_owned();
    let since = format!("no agent has been connected since {}", &first_absence[..19]);
    assert_contains(&status["message"], &since);
    assert_contains(client.get("/api").await.refused(503, "Unreachable"), &since);
    assert_contains(proxy.admin("/").await.text(), "agent: none since");
    assert_eq!(proxy.metric("fleetgate_agent_tunnels").await, 0.0);

    let agent = proxy.agent(&id, TOKEN, a.address).start().await;
    assert_eq!(proxy.healthy(&id).await["agent"], json!({"tunnels": 1, "absentSince": null}));
    assert_contains(proxy.admin("/").await.text(), "agent: 1 tunnel");
    assert_eq!(proxy.metric("fleetgate_agent_tunnels").await, 1.0);
    client.get(&config_maps("default")).await.ok();

    let (other, account) = a.admin_account().await;
    tenant.apply(&eks_secret(ns, "edge", &unreachable(&other))).await;
    proxy.status_when(&id, |status| status["credential"]["rotatedAt"].is_string()).await;
    let review = client.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({}));
    assert_contains(review.await.ok().text(), account["metadata"]["name"].as_str().unwrap());

    agent.stop().await;
    let status = proxy.in_state(&id, "unhealthy").await;
    let time = |text: &str| text.parse::<jiff::Timestamp>().unwrap();
    assert!(time(status["agent"]["absentSince"].as_str().unwrap()) > time(&first_absence));
    assert!(!(agent.process.log() + &proxy.process.log()).contains(TOKEN));
}

#[tokio::test]
async fn a_reply_that_nobody_reads_does_not_hold_up_others() {
    let (server, mut feeds) = Scripted::streaming().await;
    // Over HTTP/1.1, each reply has a stream of the tunnel to itself, and can fill its window.
    server.speak_only_http1();
    let proxy =
        behind_agent(&server.client().with_token(Scripted::TOKEN)).with_agents().start().await;
    let _agent = proxy.agent(ONLY, TOKEN, server.address).start().await;
    proxy.healthy(ONLY).await;
    let client = proxy.operator(ONLY);

    let _unread = join_all((0..3).map(|_| client.get("/api/v1/pods").open())).await;
    for _ in 0..3 {
        let feed = feeds.recv().await.unwrap();
        tokio::spawn(async move { while feed.send(vec![b'x'; 64 << 10]).await {} });
    }
    proxy.metric_when("fleetgate_memory_held_bytes{part=\"shared\"}", |held| held > 6e6).await;

    let read = client.get("/api/v1/nodes").open().await.ok();
    let feed = feeds.recv().await.unwrap();
    tokio::spawn(async move { feed.send(vec![b'y'; 20 << 20]).await });
    assert_eq!(read.finish().await.unwrap().body.len(), 20 << 20);
}

#[tokio::test]
async fn the_agent_passes_an_https_proxy_and_never_sends_its_target_through_it() {
    let a = &fleet().await.a;
    let proxy = behind_agent(&a.admin()).with_agents().start().await;
    let forward = ForwardProxy::to(proxy.agents_address(), None).await;
    let hub = format!("hub.{}:8444", Proxy::DOMAIN);
    let mut agent = proxy.agent(ONLY, TOKEN, a.address).at_url(&format!("https://{hub}"));
    agent.command.env("HTTPS_PROXY", forward.url()).env("HTTP_PROXY", forward.url());
    let _agent = agent.start().await;
    comes_back(&proxy.operator(ONLY)).await;
    assert_eq!(forward.asked_for(), [hub]);
}

#[tokio::test]
async fn an_agent_whose_target_is_down_says_so() {
    let proxy = behind_agent(&fleet().await.a.admin()).with_agents().start().await;
    let target = free_address();
    let _agent = proxy.agent(ONLY, TOKEN, target).start().await;
    let cause = format!("it says: cannot connect to {target}");
    until("the cause", async || {
        proxy.operator(ONLY).get("/api").await.refused(503, "Unreachable").contains(&cause)
    })
    .await;
}

#[tokio::test]
async fn the_listener_can_have_a_certificate_of_its_own() {
    let a = &fleet().await.a;
    let public = lab::Authority::new();
    let serving = public.server();
    let builder = behind_agent(&a.admin()).with_agents();
    builder.folder.write("public.crt", serving.certificate);
    builder.folder.write("public.key", serving.key);
    let tls = json!({"agents": {"tls": {"certFile": "public.crt", "keyFile": "public.key"}}});
    let proxy = builder.with(&tls).start().await;

    let agent = proxy.agent(ONLY, TOKEN, a.address).spawn();
    agent.logs("cannot set up TLS").await;
    agent.folder.write("ca.crt", &public.pem);
    comes_back(&proxy.operator(ONLY)).await;
}

#[tokio::test]
async fn the_token_file_is_read_as_people_save_it_and_bad_settings_stop_the_start() {
    let a = &fleet().await.a;
    let proxy = behind_agent(&a.admin()).with_agents().start().await;
    let utf16 = format!("\u{feff}{TOKEN}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [TOKEN.into(), format!("\u{feff} {TOKEN}\r\n\r\n").into_bytes(), utf16] {
        let agent = proxy.agent(ONLY, TOKEN, a.address);
        agent.folder.write("token", content);
        agent.start().await;
    }

    let folder = lab::Folder::new();
    let flags = [
        ("--server", "https://127.0.0.1:1".into()),
        ("--certificate-authority", folder.write("ca.crt", &a.ca.pem)),
        ("--cluster", ONLY.into()),
        ("--token-file", folder.write("token", TOKEN)),
        ("--target", "127.0.0.1:1".into()),
    ];
    for (flag, value, cause) in [
        ("--token-file", folder.write("empty", "\n"), "it must hold one token"),
        ("--token-file", folder.write("two", "one\ntwo\n"), "it must hold one token"),
        ("--certificate-authority", folder.write("text", "text"), "no valid PEM certificate"),
        ("--server", "http://127.0.0.1:1".into(), "is not https://"),
        ("--target", String::new(), "this is not a pod"),
    ] {
        let others = flags.iter().filter(|(name, _)| *name != flag);
        let mut arguments = vec!["agent"];
        arguments.extend(others.flat_map(|(name, value)| [*name, value]));
        arguments.extend([flag, &value].into_iter().filter(|_| !value.is_empty()));
        assert_contains(fleetgate(&arguments, "").await.failed(), cause);
    }
}
