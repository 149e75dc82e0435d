//! A real kubelet with one running pod, behind the proxy.

use std::process::Command;

use lab::fixtures::{labelled_secret, merged, object};
use lab::{Kubectl, Management, Process, Proxy, ProxyBuilder, eventually, tool};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub const CLUSTER: &str = "secret/default/node";
/// Prints a line whenever `/tmp/say` appears, and echoes whatever reaches port 7000.
const SCRIPT: &str = "nc -ll -p 7000 -e cat & \
                      while sleep 0.1; do [ -e /tmp/say ] && cat /tmp/say && rm /tmp/say; done";

pub struct Node {
    pub cluster: Management,
    token: String,
    kubelet: Process,
}

/// A proxy of its own for each test, and a controller's kubectl for the node's cluster.
pub async fn controller() -> (Proxy, Kubectl) {
    let node = Node::shared().await;
    let builder = ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate")).managed_by(&node.cluster);
    // The node's one cluster is both the management cluster and the managed one.
    let settings =
        json!({"sources": {"secret": [{"namespaces": ["*"]}]}, "serveManagementCluster": true});
    let proxy = builder.with(&settings).start().await;
    let kubectl = Kubectl::new(&proxy.client(&node.token, CLUSTER));
    (proxy, kubectl)
}

/// How many upgrades with this verb the proxy has carried.
pub async fn upgrades(proxy: &Proxy, verb: &str) -> f64 {
    proxy
        .metric(&format!(
            "fleetgate_requests_total{{cluster=\"{CLUSTER}\",code=\"101\",verb=\"{verb}\"}}"
        ))
        .await
}

impl Node {
    pub async fn shared() -> &'static Self {
        static NODE: OnceCell<Node> = OnceCell::const_new();
        NODE.get_or_init(Self::start).await
    }

    /// Returns once the pod is ready.
    pub async fn run(&self, pod: Value) {
        let placed =
            json!({"spec": {"nodeName": "localhost", "hostNetwork": true, "hostPID": true}});
        let created = self.cluster.apply(&merged(pod, &placed)).await;
        let [namespace, name] =
            ["namespace", "name"].map(|key| created["metadata"][key].as_str().unwrap());
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        eventually("the pod to be ready", async || {
            self.kubelet.assert_running();
            let status = self.cluster.admin().get(&path).await.json()["status"].take();
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            let ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
            ready.then_some(()).ok_or(status)
        })
        .await;
    }

    async fn start() -> Self {
        let containerd = "/run/containerd/containerd.sock";
        assert!(
            std::fs::exists("/run/containerd.toml").unwrap(),
            "run this through `make test-node`"
        );
        let cluster = Management::without_crds().await;
        let admin = cluster.admin().kubeconfig();
        let settings = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "127.0.0.1",
            "containerRuntimeEndpoint": format!("unix://{containerd}"),
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "failSwapOn": false,
            "localStorageCapacityIsolation": false,
            "makeIPTablesUtilChains": false,
            "evictionHard": {"memory.available": "1Mi"},
        });
        let mut kubelet = Command::new(tool("kubelet"));
        kubelet.args(["--hostname-override=localhost", "--node-ip=192.0.2.1"]);
        kubelet.args(["--kubeconfig", &cluster.folder.write("kubeconfig", admin.to_string())]);
        kubelet.args(["--config", &cluster.folder.write("kubelet.json", settings.to_string())]);
        let kubelet = Process::spawn(&mut kubelet, cluster.folder.join("kubelet.log"));

        let container = |name, command: &str| json!({"name": name, "image": "localhost/busybox:1", "imagePullPolicy": "Never", "stdin": true, "command": ["sh", "-c", command]});
        let containers = [
            container("main", SCRIPT),
            container("echo", "cat"),
            container("greeter", "echo hello; cat"),
        ];
        let spec = json!({"spec": {"containers": containers}});

        cluster.apply(&labelled_secret("default", "node", &admin)).await;
        let rules =
            json!([{"apiGroups": ["secret.fleetgate.dev"], "resources": ["*"], "verbs": ["*"]}]);
        let token = cluster.caller("default", "controller", &rules).await;
        let node = Self { cluster, token, kubelet };
        node.run(merged(object("v1", "Pod", "default", "box"), &spec)).await;
        node
    }
}
