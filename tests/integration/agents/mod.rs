//! Clusters that are reached through an agent. `tests/node/agents.rs` has the network namespaces.

mod crowds;
mod enrol;
mod faults;
mod replicas;
mod trust;
mod tunnel;

use lab::fixtures::{annotated, kubeconfig, labelled_secret};
use lab::{Agent, Client, Proxy, ProxyBuilder, eventually};
use serde_json::{Value, json};

use crate::support::*;

const TOKEN: &str = "the-agents-token";
const ANNOTATION: &str = "fleetgate.dev/agent";

/// A kubeconfig for `server` whose URL leads nowhere, so that only an agent can reach it.
fn unreachable(server: &Client) -> Value {
    let user = server.kubeconfig()["users"][0]["user"].take();
    kubeconfig("https://127.0.0.1:1", &server.ca, &user)
}

/// A proxy whose only cluster is behind an agent with [`TOKEN`].
fn behind_agent(server: &Client) -> ProxyBuilder {
    let builder = proxy();
    builder.folder.write("only", unreachable(server).to_string());
    let file = json!({"name": "only", "path": "only", "agent": Agent::hash(TOKEN)});
    builder.with(&json!({"sources": {"file": [file]}, "shutdown": {"drain": "2s"}}))
}

/// Writes a cluster's Secret with the hashes of these tokens, and returns its id.
async fn enrol_with(tenant: &Tenant, name: &str, kubeconfig: &Value, tokens: &[&str]) -> String {
    let hashes = Vec::from_iter(tokens.iter().map(|token| Agent::hash(token))).join(",");
    let secret = labelled_secret(&tenant.ns, name, kubeconfig);
    tenant.apply(&annotated(secret, ANNOTATION, &hashes)).await;
    tenant.id("secret", name)
}

async fn comes_back(client: &Client) {
    eventually("an answer", async || client.apart().get("/api").await.success()).await;
}

async fn has_tunnels(proxy: &Proxy, id: &str, count: usize) {
    proxy.status_when(id, |status| status["agent"]["tunnels"] == count).await;
}
