//! An agent's tunnel through balancers that end TLS and read HTTP.

use lab::{Agent, ProxyBuilder};
use serde_json::json;

use crate::balancer::Balancer;
use crate::{ID, cluster};

/// What nginx needs for any WebSocket.
const WEBSOCKETS: &str =
    r#"proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection "upgrade";"#;

#[tokio::test]
async fn a_tunnel_passes_nginx_and_nghttp2_under_a_path_prefix() {
    let cluster = cluster().await;
    let builder = ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate")).with_agents();
    builder.folder.write("edge", cluster.admin().kubeconfig().to_string());
    let file = json!({"name": "balanced", "path": "edge", "agent": Agent::hash("token")});
    let proxy = builder.with(&json!({"sources": {"file": [file]}})).start().await;
    let direct = cluster.admin().get("/openapi/v2").await.ok();

    let hub = proxy.agents_address();
    for balancer in [
        Balancer::nginx(hub, proxy.ca(), WEBSOCKETS),
        Balancer::nghttpx(hub, proxy.ca(), "http/1.1", &[]),
    ] {
        proxy.in_state(ID, "unhealthy").await;
        let url = format!("https://{}/agents", balancer.address);
        let agent = proxy.agent(ID, "token", cluster.address).at_url(&url).start().await;
        proxy.healthy(ID).await;
        assert!(proxy.operator(ID).get("/openapi/v2").await.ok().body == direct.body);
        agent.stop().await;
    }
}
