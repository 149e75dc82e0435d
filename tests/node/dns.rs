//! Names whose addresses change. The sandbox has a hosts file of its own, which is why this is here.

use lab::fixtures::{kubeconfig, labelled_secret, object};
use lab::{ProxyBuilder, Scripted, eventually};
use serde_json::json;

use crate::node::Node;

const ID: &str = "file/default/only";
const SERVICE: &str = "kube-apiserver.hosted.svc";

fn resolve_to(addresses: &[&str]) {
    let lines: String = addresses.iter().map(|address| format!("{address} api.test\n")).collect();
    // Overwritten in place and never shortened, so that `localhost` resolves throughout.
    let mut hosts = std::fs::File::options().write(true).open("/run/hosts").unwrap();
    std::io::Write::write_all(
        &mut hosts,
        format!("127.0.0.1 localhost {SERVICE}\n{lines:<200}").as_bytes(),
    )
    .unwrap();
}

#[tokio::test]
async fn a_new_answer_is_picked_up_and_every_address_is_tried() {
    let server = Scripted::plain().await;
    server.present(server.ca.server_named(&["api.test"]));
    let url = format!("https://api.test:{}", server.address.port());
    let kubeconfig = kubeconfig(&url, &server.ca.pem, &json!({"token": Scripted::TOKEN}));
    // The server listens on 127.0.0.1 alone.
    resolve_to(&["127.0.0.2"]);
    let proxy =
        ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate")).file("only", &kubeconfig).start().await;
    proxy.operator(ID).get("/api").await.refused(503, "Unreachable");

    resolve_to(&["127.0.0.2", "127.0.0.3", "127.0.0.1"]);
    eventually("the new answer", async || proxy.operator(ID).get("/api").await.success()).await;

    a_bare_name_falls_back_to_the_service_in_its_secrets_namespace().await;
}

/// HyperShift's Secrets name `kube-apiserver`, which resolves only in their own namespace. This is
/// part of the test above, since both need the one hosts file.
async fn a_bare_name_falls_back_to_the_service_in_its_secrets_namespace() {
    let server = Scripted::plain().await;
    server.present(server.ca.server_named(&["kube-apiserver"]));
    let url = format!("https://kube-apiserver:{}", server.address.port());
    let kubeconfig = kubeconfig(&url, &server.ca.pem, &json!({"token": Scripted::TOKEN}));
    let management = &Node::shared().await.cluster;
    let namespaces = ["hosted", "elsewhere"];
    for namespace in namespaces {
        management.apply(&object("v1", "Namespace", "", namespace)).await;
        let mut secret = labelled_secret(namespace, "c", &kubeconfig);
        // The other tests' proxies select Secrets by that label.
        secret["metadata"]["labels"].take();
        management.apply(&secret).await;
    }
    let sources = json!({"sources": {"secret": [{"namespaces": ["*"], "namePattern": "c"}]}});
    let builder = ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate")).managed_by(management);
    let proxy = builder.with(&sources).with(&json!({"serveManagementCluster": true})).start().await;
    proxy.operator("secret/hosted/c").get("/api").await.ok();
    proxy.operator("secret/elsewhere/c").get("/api").await.refused(503, "Unreachable");
}
