//! `make demo` runs a real management cluster, three managed clusters, the proxy, a publisher and
//! an agent on loopback.

use std::io::IsTerminal;

use lab::fixtures::{
    annotated, capi_cluster, config_map, deletion_budget, eks_secret, labelled_secret, object,
    sveltos_cluster, sveltos_secret,
};
use lab::{
    Agent, Client, Cluster, Kubectl, Management, Process, Proxy, ProxyBuilder, Publisher, Server,
    until,
};
use serde_json::json;

const EKS: &str = "capi/default/prod-eks";
const EDGE: &str = "sveltos/default/edge";
const SHOP: &str = "secret/default/shop";

#[tokio::main]
async fn main() {
    let binary = std::env::args().nth(1).expect("usage: demo PATH-TO-FLEETGATE");
    // Poll for Ctrl-C first, so that its handler is installed before anything needs cleaning up.
    tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => {}
        () = demo(&binary) => {}
    }
    println!("\nStopped, and cleaned up.");
}

async fn demo(binary: &str) {
    step("Starting four kube-apiservers: one management cluster and three managed ones");
    let (management, eks, edge, shop) =
        tokio::join!(Management::start(), Cluster::start(), Cluster::start(), Cluster::start());
    eks.apply(&config_map("default", "hello-from-prod-eks")).await;
    edge.apply(&config_map("default", "hello-from-edge")).await;

    step("Enrolling prod-eks as Cluster API does on EKS: keys value, relative and token-file");
    let (first, first_account) = eks.admin_account().await;
    management.apply(&capi_cluster("default", "prod-eks")).await;
    management.apply(&eks_secret("default", "prod-eks", &first.kubeconfig())).await;

    step("Enrolling edge as Sveltos does, with its object naming a key that is not there");
    let registered = edge.admin_account().await.0.kubeconfig();
    let spec = json!({"kubeconfigKeyName": "re-kubeconfig"});
    management.apply(&sveltos_cluster("default", "edge", &spec)).await;
    management.apply(&sveltos_secret("default", "edge", &[("kubeconfig", &registered)])).await;

    step("Starting fleetgate, and granting a controller's ServiceAccount the fleet");
    let sources = json!({"sources": {"capi": {}, "sveltos": {}, "secret": [{"namespaces": ["*"]}]}, "locks": {"namespace": "fleetgate"}, "authentication": null, "authorization": null});
    let proxy = ProxyBuilder::new(binary)
        .managed_by(&management)
        .with(&sources)
        .with_agents()
        .start()
        .await;
    let groups = ["capi.fleetgate.dev", "sveltos.fleetgate.dev", "secret.fleetgate.dev"];
    let rules = json!([{"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}]);
    let token = management.caller("default", "controller", &rules).await;

    let [to_eks, to_edge] = [EKS, EDGE].map(|id| Kubectl::new(&proxy.client(&token, id)));
    for (id, kubectl) in [(EKS, &to_eks), (EDGE, &to_edge)] {
        step(&format!(
            "kubectl get configmaps, through /clusters/{id}, with the controller's own token"
        ));
        indent(&kubectl.run("get configmaps").await.ok());
        let status = proxy.healthy(id).await;
        indent(&format!("health: {}, using key {}", status["state"], status["credential"]["key"]));
    }
    indent(&format!("warning: {}", proxy.warning(EDGE, "FallbackKey").await));

    step("fleetgate get configmaps, which asks both clusters at once");
    let mut get = std::process::Command::new(binary);
    get.args(["get", "configmaps", "--kubeconfig", &to_eks.kubeconfig]);
    indent(&lab::run(get, "").await.ok());

    step("Rotating the credential of prod-eks while `kubectl get configmaps --watch` runs");
    let mut watch = to_eks.command("kubectl");
    let watch =
        Process::spawn(watch.args(["get", "configmaps", "--watch"]), to_eks.home.join("watch"));
    proxy.metric_when("fleetgate_open_streams", |open| open == 1.0).await;
    let (second, _) = eks.admin_account().await;
    management.apply(&eks_secret("default", "prod-eks", &second.kubeconfig())).await;
    proxy.status_when(EKS, |status| status["credential"]["rotatedAt"].is_string()).await;
    eks.delete(&first_account).await;
    indent("the Secret has a new token, and the old one's ServiceAccount is deleted");
    until("the old token to die", async || is_refused(&first).await).await;
    indent("the cluster now answers 401 to the old token");
    to_eks.run("create configmap written-after-rotation").await.ok();
    until("the watch to show the write", async || watch.log().contains("after-rotation")).await;
    indent("the same watch, never interrupted, shows a write made through the proxy:\n");
    indent(&watch.log());
    drop(watch);

    let to_management = Kubectl::new(&management.admin());
    let _publisher = publish(&proxy, &token, &management).await;
    let _agent = join_through_an_agent(&proxy, &token, &management, &shop).await;
    step("The publisher has given Argo CD the new cluster too");
    show_pointers(&to_management, 3).await;

    stop_a_runaway(binary, &proxy, &token, &management).await;

    suggest(binary, &proxy, [&to_eks, &to_edge, &to_management]);
    if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
        println!("Everything stays up until you press Ctrl-C.");
        std::future::pending::<()>().await;
    }
    println!("This is not a terminal, so the demo ends here. On one, it stays up for those.");
}

async fn publish(proxy: &Proxy, token: &str, management: &Management) -> (Publisher, Server) {
    step("Starting `fleetgate publish`, which keeps an Argo CD Secret for each cluster");
    management.apply(&object("v1", "Namespace", "", "argocd")).await;
    let target = json!({"name": "gitops", "form": "argocd", "intoNamespace": "argocd", "sources": ["*"], "namespaces": ["default"]});
    let mut publisher = Publisher::new(proxy, token, &management.admin(), "default");
    let running = publisher.set(&json!({"targets": [target]})).start().await;
    show_pointers(&Kubectl::new(&management.admin()), 2).await;
    (publisher, running)
}

async fn show_pointers(kubectl: &Kubectl, count: usize) {
    let columns = r"SECRET:.metadata.name,POINTS-AT:.metadata.annotations.fleetgate\.dev/points-at";
    let list = async || {
        kubectl.run(&format!("-n argocd get secrets -o custom-columns={columns}")).await.ok()
    };
    until("the pointers", async || list().await.lines().count() > count).await;
    indent(&list().await);
}

async fn join_through_an_agent(
    proxy: &Proxy,
    token: &str,
    management: &Management,
    shop: &Cluster,
) -> Agent {
    step("Enrolling shop, a new cluster that is reached only through its agent");
    shop.apply(&config_map("default", "hello-from-shop")).await;
    let agents_token = format!("{:032x}", fastrand::u128(..));
    let secret = labelled_secret("default", "shop", &shop.admin().kubeconfig());
    management.apply(&annotated(secret, "fleetgate.dev/agent", &Agent::hash(&agents_token))).await;
    indent(&format!(
        "before the agent starts: {}",
        proxy.in_state(SHOP, "unhealthy").await["message"]
    ));
    let agent = proxy.agent(SHOP, &agents_token, shop.address).start().await;
    let status = proxy.healthy(SHOP).await;
    indent(&format!(
        "once it has dialled out: {}, with {} tunnel\n\n",
        status["state"], status["agent"]["tunnels"]
    ));
    indent(&Kubectl::new(&proxy.client(token, SHOP)).run("get configmaps").await.ok());
    agent
}

async fn stop_a_runaway(binary: &str, proxy: &Proxy, token: &str, management: &Management) {
    step("Giving the fleet a deletion budget of one cluster, and letting the controller run away");
    let budget = deletion_budget("fleetgate", "fleet", &json!({"maxClusters": 1}));
    management.apply(&budget).await;
    until("the budget", async || proxy.admin("/metrics").await.text().contains("fleetgate/fleet"))
        .await;
    for id in [EDGE, EKS, SHOP] {
        let output = Kubectl::new(&proxy.client(token, id)).run("delete configmaps --all").await;
        assert_eq!(output.code == Some(0), id == EDGE, "{output:?}");
        indent(&format!("{id}: {}", (output.stdout + &output.stderr).lines().next().unwrap()));
    }
    let to_management = Kubectl::new(&management.admin());
    let run = async |line: &str| {
        step(&format!("fleetgate {line}"));
        let mut command = std::process::Command::new(binary);
        command.args(line.split(' ')).args(["--kubeconfig", &to_management.kubeconfig]);
        let output = lab::run(command, "").await.ok();
        indent(&output);
        output
    };
    let listed = run("locks").await;
    let lock = listed.lines().nth(1).and_then(|row| row.split(' ').next()).unwrap();
    run(&format!("unlock {lock}")).await;
}

async fn is_refused(client: &Client) -> bool {
    client.apart().get("/api").await.code == 401
}

fn suggest(binary: &str, proxy: &Proxy, kubectls: [&Kubectl; 3]) {
    let kubectl = lab::tool("kubectl");
    let admin = proxy.admin_address;
    let [eks, edge, management] =
        kubectls.map(|k| format!("kubectl --kubeconfig {}", k.kubeconfig));
    step("What to try next, in another terminal");
    indent(&format!(
        "export PATH={}:$PATH
{eks} get namespaces
{edge} create configmap mine
{binary} clusters --admin {admin}   # or open http://{admin}/
{binary} lock freeze --reason demo --kubeconfig {}   # then create another
{binary} get services -A --kubeconfig {}
curl -s http://{admin}/metrics | grep fleetgate_requests
{management} delete secret prod-eks-kubeconfig   # then the first kubectl again
tail -f {}\n\n",
        kubectl.parent().unwrap().display(),
        kubectls[2].kubeconfig,
        kubectls[0].kubeconfig,
        proxy.folder().join("fleetgate.log").display(),
    ));
}

fn step(title: &str) {
    println!("\n==> {title}");
}

fn indent(text: &str) {
    text.lines().for_each(|line| println!("    {line}"));
}
