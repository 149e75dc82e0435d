//! Two replicas in a network namespace from which the node's API server cannot be reached.

use std::process::Command;

use lab::{Agent, Kubectl, Process, ProxyBuilder, run, until};
use serde_json::json;

use crate::node::Node;
use crate::{PROTOCOLS, echo_through_port_forward, noise, over};

const EDGE: &str = "file/default/edge";
const HUB: [u8; 4] = [203, 0, 113, 2];
/// The API server listens only on the sandbox's own loopback, which the hub's is not.
const NETWORK: &str = "
    ip netns add hub
    ip link add name to-hub type veth peer name to-edge netns hub
    ip address add 203.0.113.1/30 dev to-hub
    ip link set to-hub up
    ip -n hub address add 203.0.113.2/30 dev to-edge
    ip -n hub link set to-edge up
    ip -n hub link set lo up";

#[tokio::test]
async fn kubectl_helm_a_watch_exec_and_port_forward_work_through_either_replica() {
    let cluster = &Node::shared().await.cluster;
    let mut shell = Command::new("sh");
    shell.args(["-ec", NETWORK]);
    run(shell, "").await.ok();

    let builder = ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate"));
    let builder = builder.under(&["nsenter", "--net=/run/netns/hub"]).at(HUB.into());
    builder.folder.write("own", cluster.admin().kubeconfig().to_string());
    let across = cluster.admin().via(([203, 0, 113, 1], cluster.address.port()).into());
    builder.folder.write("across", across.kubeconfig().to_string());
    let files = json!([
        {"name": "edge", "path": "own", "agent": Agent::hash("token")},
        {"name": "direct", "path": "own"},
        {"name": "across", "path": "across"},
    ]);
    let replicas = builder.with(&json!({"sources": {"file": files}})).start_two_with_agents().await;
    for id in ["file/default/direct", "file/default/across"] {
        replicas[0].status_when(id, |status| status["stage"] == "connect").await;
    }
    let _agent = replicas[0].agent(EDGE, "token", cluster.address).start().await;

    for (replica, tunnels) in replicas.iter().zip([1, 0]) {
        assert_eq!(replica.healthy(EDGE).await["agent"]["tunnels"], tunnels);
        let kubectl = Kubectl::new(&replica.operator(EDGE));
        assert!(kubectl.run("get pods").await.ok().contains("box"));

        let mut watch = kubectl.command("kubectl");
        let watch = Process::spawn(
            watch.args(["get", "configmaps", "--watch-only"]),
            kubectl.home.join("watch"),
        );
        replica.metric_when("fleetgate_open_streams", |open| open == 1.0).await;
        let name = format!("by-helm-{tunnels}");
        kubectl.home.write("chart/Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0}");
        let template = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\n");
        kubectl.home.write("chart/templates/map.yaml", template);
        kubectl.helm(&format!("install {name} ./chart")).await.ok();
        until("the watch to show Helm's write", async || watch.log().contains(&name)).await;

        for (websocket, _) in PROTOCOLS {
            let exec = ["exec", "-i", "box", "-c", "main", "--", "sh", "-c", "wc -c; exit 42"];
            let output = run(over(websocket, &kubectl, &exec), noise(3 << 20)).await;
            assert_eq!((output.code, output.stdout.trim()), (Some(42), "3145728"), "{output:?}");
            echo_through_port_forward(websocket, &kubectl).await;
        }
    }
}
