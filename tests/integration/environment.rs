//! `HTTPS_PROXY` and `NO_PROXY`.

use lab::fixtures::{base64, kubeconfig, merged};
use lab::reply;
use lab::{Authority, Clouds, ForwardProxy, Kubectl, ProxyBuilder, Scripted};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::support::{BINARY, ONLY, assert_contains, beside, proxy};

/// A server that only a forward proxy can reach.
struct Hidden {
    server: Scripted,
    forward: ForwardProxy,
    /// The address that clients are given. It is this machine, and its port is closed. Go exempts
    /// only loopback from a proxy.
    address: String,
}

impl Hidden {
    async fn start(body: &'static str) -> Self {
        let server = Scripted::start(move |_| async move { Ok(reply(200, body)) }).await;
        server.present(server.ca.server_named(&["0.0.0.0"]));
        let forward = ForwardProxy::to(server.address, None).await;
        Self { server, forward, address: format!("0.0.0.0:{}", lab::free_address().port()) }
    }

    /// The forward proxy with no scheme, which Go takes for `http://`.
    fn proxy_url(&self) -> String {
        format!("{}@{}", ForwardProxy::LOGIN.replace('@', "%40"), self.forward.address)
    }

    fn kubeconfig(&self, user: &Value) -> Value {
        kubeconfig(&format!("https://{}", self.address), &self.server.ca.pem, user)
    }

    fn fleetgate(&self, follows_environment: bool) -> ProxyBuilder {
        proxy()
            .file("only", &self.kubeconfig(&json!({"token": Scripted::TOKEN})))
            .with(&json!({"upstream": {"proxyFromEnvironment": follows_environment}}))
            .env("https_proxy", &self.proxy_url())
    }

    /// The cluster asks for a cloud's token with this command, and `identity` allows it.
    fn minting(
        &self,
        follows: bool,
        command: &str,
        args: &[&str],
        identity: &Value,
    ) -> ProxyBuilder {
        let scope = json!({"namespaces": ["*"], "servers": [format!("https://{}", self.address)]});
        let builder = self
            .fleetgate(follows)
            .with(&json!({"credentials": {"allow": [merged(scope, identity)]}}));
        let user = json!({"exec": {"command": command, "args": args}});
        builder.folder.write("only", self.kubeconfig(&user).to_string());
        builder
    }
}

#[tokio::test]
async fn clusters_follow_the_variables_only_with_the_setting_and_otherwise_say_so() {
    let hidden = Hidden::start("{}").await;
    let ignoring = hidden.fleetgate(false).start().await;
    let message = ignoring.operator(ONLY).get("/api").await.refused(503, "Unreachable");
    assert_contains(message, "https_proxy is ignored; set upstream.proxyFromEnvironment");

    for follows in [false, true] {
        let exempt =
            hidden.fleetgate(follows).env("NO_PROXY", "other.test, 0.0.0.0/8").start().await;
        let message = exempt.operator(ONLY).get("/api").await.refused(503, "Unreachable");
        assert!(!message.contains("ignored"), "{message}");
    }
    assert!(hidden.forward.asked_for().is_empty());

    hidden.fleetgate(true).start().await.operator(ONLY).get("/api").await.ok();
    assert_eq!(hidden.forward.asked_for()[0], hidden.address);
}

#[tokio::test]
async fn a_proxy_url_beats_the_variable() {
    let hidden = Hidden::start("{}").await;
    let named = ForwardProxy::to(hidden.server.address, None).await;
    let mut config = hidden.kubeconfig(&json!({"token": Scripted::TOKEN}));
    let url =
        hidden.proxy_url().replace(&hidden.forward.address.to_string(), &named.address.to_string());
    config["clusters"][0]["cluster"]["proxy-url"] = format!("http://{url}").into();
    let builder = hidden.fleetgate(true);
    builder.folder.write("only", config.to_string());
    builder.start().await.operator(ONLY).get("/api").await.ok();
    assert!(hidden.forward.asked_for().is_empty());
}

#[tokio::test]
async fn token_services_follow_the_setting() {
    let hidden = Hidden::start("{}").await;
    let args = ["get-token", "--server-id", "6dae42f8-4368-4678-94ff-3960e28e3630"];
    let azure = json!({"azure": {"tenantID": "t", "clientID": "c"}});
    // The hidden server stands for the token service too, and answers it with 401.
    for (follows, cause) in [(false, "https_proxy is ignored"), (true, "answered 401")] {
        let builder = hidden.minting(follows, "kubelogin", &args, &azure);
        let roots = builder.folder.write("roots", &hidden.server.ca.pem);
        let identity = builder.folder.write("identity", "identity");
        let proxy = builder
            .env("SSL_CERT_FILE", &roots)
            .env("AZURE_AUTHORITY_HOST", &format!("https://{}/", hidden.address))
            .env("AZURE_FEDERATED_TOKEN_FILE", &identity)
            .start()
            .await;
        assert_contains(&proxy.in_state(ONLY, "unhealthy").await["message"], cause);
    }
}

#[tokio::test]
async fn a_minted_token_may_pass_the_operators_proxy_and_an_agent_on_the_node_is_called_directly() {
    let hidden = Hidden::start("{}").await;
    let clouds = Clouds::start("identity").await;
    let judge = clouds.clone();
    hidden.server.accept_if(move |token| judge.holder(token, "").is_some());
    let proxy = hidden
        .minting(true, "gke-gcloud-auth-plugin", &[], &json!({"gcp": {}}))
        .env("http_proxy", &hidden.proxy_url())
        .env("GCE_METADATA_HOST", &format!("0.0.0.0:{}", clouds.address.port()))
        .start()
        .await;
    proxy.operator(ONLY).get("/api").await.ok();
    assert!(hidden.forward.asked_for().iter().all(|target| *target == hidden.address));
}

#[tokio::test]
async fn the_commands_and_serve_local_always_follow_the_variables() {
    let hidden = Hidden::start(r#"{"items": []}"#).await;
    let user = Kubectl::new(&hidden.server.client());
    user.home
        .write("kubeconfig", hidden.kubeconfig(&json!({"token": Scripted::TOKEN})).to_string());
    let command = |arguments| {
        let mut command = beside(&user, arguments);
        command.env("HTTPS_PROXY", hidden.proxy_url());
        command
    };
    lab::run(command("clusters"), "").await.ok();
    assert_eq!(hidden.forward.asked_for(), [&*hidden.address]);

    let mut exempt = command("clusters");
    exempt.env("no_proxy", &hidden.address);
    assert_contains(lab::run(exempt, "").await.failed(), "refused");

    let _local = lab::Process::spawn(&mut command("serve --local"), user.home.join("log"));
    lab::until("its probe", async || hidden.forward.asked_for().len() > 1).await;
}

#[tokio::test]
async fn a_call_with_no_tls_goes_to_http_proxy_with_its_whole_url_and_no_tunnel() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut command = std::process::Command::new(BINARY);
    command.args(["clusters", "--admin", "http://0.0.0.0:1"]).env_clear();
    command.env("HTTP_PROXY", format!("user:pass@{}", listener.local_addr().unwrap()));
    let relay = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(socket.read_u8().await.unwrap().into());
        }
        socket.write_all(b"HTTP/1.0 200 OK\r\n\r\n{\"items\": []}").await.unwrap();
        head
    };
    let (output, head) = tokio::join!(lab::run(command, ""), lab::within("a request", relay));
    output.ok();
    assert!(head.starts_with("GET http://0.0.0.0:1/health "), "{head}");
    assert_contains(head, &format!("proxy-authorization: Basic {}", base64("user:pass")));
}

#[tokio::test]
async fn an_untrusted_https_proxy_is_not_blamed_on_the_clusters_certificate() {
    let hidden = Hidden::start("{}").await;
    let forward = ForwardProxy::to(hidden.server.address, Some(Authority::new().server())).await;
    let proxy = hidden.fleetgate(true).env("HTTPS_PROXY", &format!("https://{}", forward.address));
    let answer = proxy.start().await.operator(ONLY).get("/api").await;
    assert_contains(answer.refused(503, "Unreachable"), "add the proxy's CA to that bundle");
}
