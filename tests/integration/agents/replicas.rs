//! The hop between replicas.

use lab::{Issued, free_address, until};

use super::*;

/// Replaces the proxy's certificate and key, and waits until it has loaded them.
async fn renew(proxy: &Proxy, serving: &Issued) {
    let reloads = || proxy.process.log().matches("reloaded").count();
    let before = reloads();
    proxy.folder().write("tls.crt", &serving.certificate);
    proxy.folder().write("tls.key", &serving.key);
    until("the reload", async || reloads() > before).await;
}

#[tokio::test]
async fn a_replica_with_no_tunnel_goes_through_one_that_has_it() {
    let a = &fleet().await.a;
    let [holder, other] = behind_agent(&a.admin()).start_two_with_agents().await;
    let client = other.operator(ONLY);
    assert_contains(client.get("/api").await.refused(503, "Unreachable"), "no agent");

    let agent = holder.agent(ONLY, TOKEN, a.address).start().await;
    assert_eq!(other.healthy(ONLY).await["agent"], json!({"tunnels": 0, "absentSince": null}));
    client.get(&config_maps("default")).await.ok();
    assert_contains(other.admin("/").await.text(), "agent: through another replica");

    agent.process.kill();
    until("the absence", async || client.get("/api").await.text().contains("no agent")).await;
}

#[tokio::test]
async fn an_agent_that_leads_elsewhere_does_not_hide_a_right_one_from_another_replica() {
    let fleet = fleet().await;
    let [holder, mut other] = behind_agent(&fleet.a.admin()).start_two_with_agents().await;
    let _right = holder.agent(ONLY, TOKEN, fleet.a.address).start().await;
    holder.healthy(ONLY).await;
    let _astray = holder.agent(ONLY, TOKEN, fleet.b.address).start().await;
    has_tunnels(&holder, ONLY, 2).await;
    other.restart().await;
    comes_back(&other.operator(ONLY)).await;
}

#[tokio::test]
async fn replicas_link_while_they_share_the_current_or_the_previous_key() {
    let a = &fleet().await.a;
    let [holder, mut other] = behind_agent(&a.admin()).start_two_with_agents().await;
    let _agent = holder.agent(ONLY, TOKEN, a.address).start().await;

    renew(&holder, &holder.ca().server()).await;
    other.restart().await;
    comes_back(&other.operator(ONLY)).await;

    let third = holder.ca().server();
    renew(&holder, &third).await;
    other.logs("shares no key with this replica").await;
    other.operator(ONLY).get("/api").await.refused(503, "Unreachable");

    renew(&other, &third).await;
    comes_back(&other.operator(ONLY)).await;
}

#[tokio::test]
async fn a_new_replica_is_used_before_any_name_lists_it() {
    let a = &fleet().await.a;
    let address = free_address();
    let peers =
        json!({"agents": {"listen": address, "peers": [format!("localhost:{}", address.port())]}});
    let old = behind_agent(&a.admin()).with(&peers).start().await;
    let new = old.twin().with_agents().start().await;
    let _agent = new.agent(ONLY, TOKEN, a.address).start().await;
    comes_back(&old.operator(ONLY)).await;
    assert_eq!(old.metric("fleetgate_agent_peers").await, 1.0);
}

#[tokio::test]
async fn a_replica_with_a_new_key_is_ready_only_once_the_old_ones_have_that_key() {
    let a = &fleet().await.a;
    let address = free_address();
    let old = behind_agent(&a.admin())
        .with(&json!({"agents": {"listen": address, "peers": [address]}}))
        .start()
        .await;
    let _agent = old.agent(ONLY, TOKEN, a.address).start().await;
    let (new, serving) = (old.twin().with_agents(), old.ca().server());
    new.folder.write("tls.crt", &serving.certificate);
    new.folder.write("tls.key", &serving.key);
    let new = new.spawn();
    let health = async |proxy: &Proxy| {
        proxy.anonymous().via(proxy.agents_address()).over_http1().get("/").await.code
    };

    new.logs("shares no key").await;
    until("the cause", async || new.admin("/readyz").await.text().contains("shares no key")).await;
    assert_eq!(
        (new.admin("/readyz").await.code, health(&new).await, health(&old).await),
        (503, 503, 200)
    );
    assert_contains(
        new.operator(ONLY).get("/api").await.refused(503, "Unreachable"),
        "shares no key",
    );

    renew(&old, &serving).await;
    new.answers("/readyz").await;
    assert_eq!(health(&new).await, 200);
    new.operator(ONLY).get("/api").await.ok();
}
