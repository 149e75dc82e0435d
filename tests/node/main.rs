//! Sessions with a real pod, over WebSocket and over SPDY. `make test-node` runs these.

mod agents;
mod dns;
mod node;
mod pod;

use std::process::{Command, Stdio};

use hyper_util::rt::TokioIo;
use lab::{
    Kubectl, Process, ProxyBuilder, Relay, eventually, free_address, repository, run, until, within,
};
use node::{Node, controller, upgrades};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Whether kubectl uses WebSocket, and the verb that its upgrade then has.
const PROTOCOLS: [(bool, &str); 2] = [(true, "get"), (false, "create")];

fn over(websocket: bool, kubectl: &Kubectl, arguments: &[&str]) -> Command {
    let mut command = kubectl.command("kubectl");
    command.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websocket.to_string());
    command.env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websocket.to_string());
    command.args(arguments);
    command
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

async fn echo_through_port_forward(websocket: bool, kubectl: &Kubectl) {
    let local = free_address();
    let sent = noise(1 << 20);
    let ports = format!("{}:7000", local.port());
    let mut forward =
        over(websocket, kubectl, &["port-forward", "--address=127.0.0.1", "box", &ports]);
    let _forward = Process::spawn(&mut forward, kubectl.home.join("port-forward.log"));
    let mut socket = eventually("the local port", async || TcpStream::connect(local).await).await;

    let (mut input, mut output) = socket.split();
    let mut echo = vec![0; sent.len()];
    let exchange = async { tokio::try_join!(output.write_all(&sent), input.read_exact(&mut echo)) };
    within("the echo", exchange).await.unwrap();
    assert!(echo == sent);
}

#[tokio::test]
async fn exec_carries_stdin_to_its_end_both_outputs_and_the_exit_code() {
    let (proxy, kubectl) = controller().await;
    for (websocket, verb) in PROTOCOLS {
        let script = "wc -c; echo trouble >&2; exit 42";
        let exec = over(
            websocket,
            &kubectl,
            &["exec", "-i", "box", "-c", "main", "--", "sh", "-c", script],
        );
        let output = run(exec, noise(100_000)).await;
        assert_eq!((output.code, output.stdout.trim()), (Some(42), "100000"), "{output:?}");
        assert!(output.stderr.starts_with("trouble"), "{output:?}");
        assert_eq!(upgrades(&proxy, verb).await, 1.0);
    }
}

#[tokio::test]
async fn attach_talks_to_the_running_process() {
    let (proxy, kubectl) = controller().await;
    for (websocket, verb) in PROTOCOLS {
        let mut attach = tokio::process::Command::from(over(
            websocket,
            &kubectl,
            &["attach", "-qi", "box", "-c", "echo"],
        ));
        let mut attach =
            attach.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        attach.stdin.as_mut().unwrap().write_all(b"hello\n").await.unwrap();
        let mut echo = [0; 6];
        within("the echo", attach.stdout.as_mut().unwrap().read_exact(&mut echo)).await.unwrap();
        assert_eq!((&echo, upgrades(&proxy, verb).await), (b"hello\n", 1.0));
    }
}

#[tokio::test]
async fn cp_moves_eight_mebibytes_in_and_out() {
    let (proxy, kubectl) = controller().await;
    let content = noise(8 << 20);
    kubectl.home.write("sent", &content);
    for (websocket, verb) in PROTOCOLS {
        let remote = format!("box:/tmp/{verb}");
        run(over(websocket, &kubectl, &["cp", "-c", "main", "sent", &remote]), "").await.ok();
        run(over(websocket, &kubectl, &["cp", "-c", "main", &remote, verb]), "").await.ok();
        assert!(std::fs::read(kubectl.home.join(verb)).unwrap() == content);
        assert!(upgrades(&proxy, verb).await >= 2.0);
    }
}

#[tokio::test]
async fn port_forward_reaches_the_pod() {
    let (proxy, kubectl) = controller().await;
    for (websocket, verb) in PROTOCOLS {
        echo_through_port_forward(websocket, &kubectl).await;
        assert_eq!(upgrades(&proxy, verb).await, 1.0);
    }
}

#[tokio::test]
async fn logs_are_followed_over_either_http_version() {
    let (proxy, kubectl) = controller().await;
    for (name, disable_http2) in [("http2", ""), ("http1", "true")] {
        let mut logs = over(true, &kubectl, &["logs", "-f", "box", "-c", "main"]);
        proxy.metric_when("fleetgate_open_streams", |open| open == 0.0).await;
        let logs =
            Process::spawn(logs.env("DISABLE_HTTP2", disable_http2), kubectl.home.join(name));
        proxy.metric_when("fleetgate_open_streams", |open| open == 1.0).await;

        let say = format!("echo said-over-{name} > /tmp/draft; mv /tmp/draft /tmp/say");
        run(over(true, &kubectl, &["exec", "box", "-c", "main", "--", "sh", "-c", &say]), "")
            .await
            .ok();
        until("the line", async || logs.log().contains(&format!("said-over-{name}"))).await;
    }
}

#[tokio::test]
async fn logs_are_followed_over_a_websocket() {
    let (proxy, _) = controller().await;
    let call = proxy
        .operator(node::CLUSTER)
        .over_http1()
        .get("/api/v1/namespaces/default/pods/box/log?container=greeter&follow=true");
    let headers = [
        ("connection", "Upgrade"),
        ("upgrade", "websocket"),
        ("origin", "https://localhost"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
    ];
    let reply = headers
        .iter()
        .fold(call, |call, (name, value)| call.header(name, value))
        .open()
        .await
        .reply;
    let mut socket = TokioIo::new(hyper::upgrade::on(reply).await.unwrap());
    let mut frames = Vec::new();
    while !String::from_utf8_lossy(&frames).contains("hello") {
        assert!(within("a frame", socket.read_buf(&mut frames)).await.unwrap() > 0);
    }
}

#[tokio::test]
async fn the_official_python_client_lists_watches_and_execs() {
    let (_proxy, kubectl) = controller().await;
    let mut python = Command::new(repository().join("target/tools/python/bin/python"));
    python.arg(repository().join("tests/node/client.py")).arg(&kubectl.kubeconfig);
    assert_eq!(run(python, "").await.ok(), "list box\nwatch ADDED from-python\nexec 3 hello\n");
}

#[tokio::test]
async fn a_session_that_is_cut_fails_and_says_why_and_keeps_the_output_so_far() {
    let node = Node::shared().await;
    for (websocket, _) in PROTOCOLS {
        for cause in ["token file", "shutting down", "was lost"] {
            let link = Relay::to(node.cluster.address).await;
            let settings = json!({
                "authorization": {"recheckInterval": "100ms"},
                "shutdown": {"drain": 0, "timeout": "1s"},
            });
            let builder = ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate")).with(&settings);
            let kubeconfig = node.cluster.admin().via(link.address).kubeconfig();
            let proxy = builder.file("node", &kubeconfig).start().await;
            let kubectl = Kubectl::new(&proxy.operator("file/default/node"));
            let script = "while echo part; do sleep 0.01; done";
            let mut exec =
                over(websocket, &kubectl, &["exec", "box", "-c", "main", "--", "sh", "-c", script]);
            let exec = Process::spawn(&mut exec, kubectl.home.join("exec.log"));
            until("some output", async || exec.log().contains("part")).await;

            match cause {
                "token file" => drop(proxy.folder().write("tokens.csv", "")),
                "shutting down" => proxy.process.terminate(),
                _ => link.cut(),
            }
            assert_eq!(exec.exit().await.code(), Some(1), "{}", exec.log());
            let log = exec.log();
            let last_line = log.lines().last().unwrap();
            assert!(last_line.contains("fleetgate: the session was cut short"), "{last_line}");
            assert!(last_line.contains(cause), "{last_line}");
        }
    }
}
