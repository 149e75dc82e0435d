//! Exec plugins.

use std::os::unix::fs::PermissionsExt;

use lab::fixtures::{kubeconfig, merged};
use lab::{Folder, Kubectl, Process, ProxyBuilder, Scripted, eventually, until};
use serde_json::{Value, json};

use crate::support::*;

const V1: &str = "client.authentication.k8s.io/v1";
const V1BETA1: &str = "client.authentication.k8s.io/v1beta1";

fn credential(api_version: &str, status: &Value) -> String {
    json!({"apiVersion": api_version, "kind": "ExecCredential", "status": status}).to_string()
}

/// Adds a cluster whose kubeconfig runs the plugin `sh -c SCRIPT FOLDER`, and allows exactly that
/// command in `credentials.allow`.
fn with_plugin(
    builder: ProxyBuilder,
    server: &Scripted,
    api_version: &str,
    script: &str,
) -> ProxyBuilder {
    let args = json!(["-c", script, builder.folder.path()]);
    let exec = json!({"apiVersion": api_version, "command": "sh", "args": args, "provideClusterInfo": true});
    let url = server.client().url();
    let fixed = json!({"command": "/bin/sh", "args": args, "env": {"FIXED": "yes"}});
    let allow =
        json!([{"namespaces": ["default"], "sources": ["file"], "servers": [url], "exec": fixed}]);
    let builder = builder.file("only", &kubeconfig(&url, &server.ca.pem, &json!({"exec": exec})));
    builder.with(&json!({"credentials": {"allow": allow}, "upstream": {"refreshWait": "30s"}}))
}

#[tokio::test]
async fn a_plugin_gives_tokens_and_certificates_and_is_run_again_after_a_401() {
    for api_version in [V1, V1BETA1] {
        let server = Scripted::plain().await;
        let builder = with_plugin(proxy(), &server, api_version, "env > $0/env; cat $0/answer");
        builder.folder.write("answer", credential(api_version, &json!({"token": Scripted::TOKEN})));
        let proxy = builder.env("OWN_SECRET", "ours").start().await;
        proxy.operator(ONLY).get("/api").await.ok();
        let env = std::fs::read_to_string(proxy.folder().join("env")).unwrap();
        assert!(env.contains("FIXED=yes") && !env.contains("OWN_SECRET"), "{env}");
        let info = env.lines().find_map(|line| line.strip_prefix("KUBERNETES_EXEC_INFO=")).unwrap();
        let info: Value = serde_json::from_str(info).unwrap();
        assert_eq!(
            (&info["apiVersion"], &info["spec"]["cluster"]["server"]),
            (&json!(api_version), &json!(server.client().url()))
        );

        let pair = server.ca.client("admin", "admins");
        let status = json!({"clientCertificateData": pair.certificate, "clientKeyData": pair.key, "expirationTimestamp": "2090-01-01T00:00:00Z"});
        proxy.folder().write("answer", credential(api_version, &status));
        server.accept(pair.der());
        server.revoke(Scripted::TOKEN);
        proxy.operator(ONLY).post("/api/v1/pods", &json!({})).await.ok();
        assert!(server.last().values("authorization").is_empty());
        let shown = &proxy.healthy(ONLY).await["credential"];
        assert_eq!(
            (&shown["kind"], &shown["expiresAt"]),
            (&json!("exec"), &status["expirationTimestamp"])
        );
    }
}

#[tokio::test]
async fn a_plugin_that_misbehaves_is_named_and_never_quoted() {
    let server = Scripted::plain().await;
    let expired =
        credential(V1, &json!({"token": "MARK", "expirationTimestamp": "2001-01-01T00:00:00Z"}));
    for (script, cause) in [
        ("echo MARK; echo MARK >&2; exit 3", "exit status: 3"),
        ("echo MARK", "printed no ExecCredential"),
        (
            &format!("echo '{}'", credential(V1BETA1, &json!({"token": "MARK"}))),
            "printed no ExecCredential",
        ),
        (&format!("echo '{}'", credential(V1, &json!({}))), "has no token"),
        (&format!("echo '{expired}'"), "expired already"),
        ("yes MARK", "more than credentials.maxOutputSize"),
    ] {
        let proxy = with_plugin(proxy(), &server, V1, script).start().await;
        let status = proxy.in_state(ONLY, "unhealthy").await;
        assert_contains(&status["credential"]["renewalError"], cause);
        assert!(!(status.to_string() + &proxy.process.log()).contains("MARK"));

        let config = proxy.folder().join("fleetgate.json");
        let check = async |flags: &[&str]| {
            fleetgate(&[&["check", "-c", config.to_str().unwrap()], flags].concat(), "").await
        };
        assert_contains(check(&[]).await.ok(), "credential  exec, expiry unknown");
        assert_contains(check(&["--mint"]).await.failed(), cause);
    }
}

#[tokio::test]
async fn a_plugin_that_hangs_is_ended_with_its_children() {
    let script = "sleep 600 & echo $! >> $0/children; wait";
    let builder = with_plugin(proxy(), &Scripted::plain().await, V1, script);
    let proxy = builder.with(&json!({"credentials": {"timeout": "1s"}})).start().await;
    assert_contains(&proxy.in_state(ONLY, "unhealthy").await["message"], "credentials.timeout");
    let children = || std::fs::read_to_string(proxy.folder().join("children")).unwrap_or_default();
    until("a child", async || children().contains('\n')).await;
    // Make the cluster invalid, so that the proxy stops retrying and starts no more children.
    proxy.folder().write("only", "");
    proxy.in_state(ONLY, "invalid").await;
    let is_alive = |id: &str| {
        std::fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| line.starts_with(b"sleep"))
    };
    until("the children to end", async || !children().lines().any(is_alive)).await;
}

#[tokio::test]
async fn only_the_very_command_that_the_operator_fixed_is_run() {
    let server = Scripted::plain().await;
    let mut builder = with_plugin(proxy(), &server, V1, "touch $0/ran");
    let allowed: Value =
        serde_json::from_slice(&std::fs::read(builder.folder.join("only")).unwrap()).unwrap();
    let args = &allowed["users"][0]["user"]["exec"]["args"];
    let changes = [
        json!({"command": "/tmp/sh"}),
        json!({"args": [args[0], args[1], args[2], "more"]}),
        json!({"env": [{"name": "LD_PRELOAD", "value": "x"}]}),
        json!({"env": [{"name": "FIXED", "value": "no"}]}),
    ];
    builder.folder.write("only", "");
    for (number, change) in changes.iter().enumerate() {
        let mut config = allowed.clone();
        config["users"][0]["user"]["exec"] =
            merged(config["users"][0]["user"]["exec"].take(), change);
        builder = builder.file(&format!("c{number}"), &config);
    }
    let proxy = builder.start().await;
    for number in 0..changes.len() {
        let status = proxy.in_state(&format!("file/default/c{number}"), "invalid").await;
        assert_contains(&status["message"], "no entry of credentials.allow");
    }
    assert!(!proxy.folder().join("ran").exists());
}

#[tokio::test]
async fn serve_local_runs_the_users_own_plugin_with_the_users_environment() {
    let cluster = &fleet().await.a;
    let mut user = Kubectl::new(&cluster.admin());
    user.home.write("answer", credential(V1, &json!({"token": cluster.admin().token})));
    let folder = Folder::new();
    let plugin = folder.write("bin/login", "#!/bin/sh\ncat \"$HOME/$WHICH\"\n");
    std::fs::set_permissions(plugin, std::fs::Permissions::from_mode(0o700)).unwrap();
    let exec = json!({"apiVersion": V1, "command": "./bin/login", "env": [{"name": "WHICH", "value": "answer"}]});
    user.kubeconfig = folder.write(
        "config",
        kubeconfig(&cluster.admin().url(), &cluster.ca.pem, &json!({"exec": exec})).to_string(),
    );

    let _proxy =
        Process::spawn(&mut beside(&user, "serve --local --state-dir state"), folder.join("log"));
    user.kubeconfig = user.home.join("state/kubeconfig").to_str().unwrap().into();
    eventually("the kubeconfig", async || std::fs::metadata(&user.kubeconfig)).await;
    assert_contains(user.run("get namespaces").await.ok(), "kube-system");
}

#[tokio::test]
async fn a_plugin_that_repeats_a_rejected_token_is_asked_until_it_has_another() {
    let server = Scripted::plain().await;
    let builder = with_plugin(proxy(), &server, V1, "cat $0/answer; echo >> $0/runs");
    builder.folder.write("answer", credential(V1, &json!({"token": "stale"})));
    let proxy = builder.start().await;
    let runs = || std::fs::read(proxy.folder().join("runs")).unwrap_or_default().len();
    until("a forced run", async || runs() >= 2).await;
    proxy.folder().write("answer", credential(V1, &json!({"token": Scripted::TOKEN})));
    proxy.healthy(ONLY).await;
}
