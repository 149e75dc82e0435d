//! The configuration is strict, and says what is wrong with it.

use lab::fixtures::{argocd_secret, base64, kubermatic_seed};
use lab::{Authority, Folder, Scripted, repository};
use serde_json::json;

use crate::support::{assert_contains, fleetgate};

const VALID: &str = "\
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
tls: {certFile: tls.crt, keyFile: tls.key}
sources:
  capi:
";

#[tokio::test]
async fn check_and_serve_refuse_the_same_files_and_say_why() {
    let folder = Folder::new();
    let plus = |more: &str| format!("{VALID}{more}\n");
    let seed = "apiVersion: kubermatic.k8c.io/v1\nkind: Seed\nmetadata: {name: eu}\nspec: {}\n";
    for (content, complaint) in [
        (seed.into(), ":2: this is a Seed (kubermatic.k8c.io/v1), not a ProxyConfig"),
        (kubermatic_seed("a", "b", &json!({})).to_string(), ": this is a Seed"),
        (String::new(), ": the file is empty"),
        ("# nothing yet\n---\n".into(), ": the file is empty"),
        (
            plus("listn: 127.0.0.1:1"),
            ":6: unknown key \"listn\"; the nearest valid key is \"listen\"",
        ),
        (
            plus("    namespace: [a]"),
            ":6: unknown key \"namespace\"; the nearest valid key is \"namespaces\"",
        ),
        (
            plus("identity: {mode: impersonation}"),
            ":6: unknown value \"impersonation\"; the nearest valid value is \"impersonate\"",
        ),
        (plus("sources: {}"), ":6: duplicate key \"sources\""),
        (plus("    namespaces: a"), ":6: expected a list"),
        (plus("    labelSelector: 'a: b'"), ":6: \"a: b\" is not a label requirement"),
        (plus("timeouts: {idle: 30}"), ":6: \"30\" is not a duration"),
        (plus("listen: ':8443'"), ":6: expected an IP address and a port"),
        (
            plus("  secret: [{namespaces: [a], server: 'https://{nmae}'}]"),
            ": \"https://{nmae}\" has a placeholder other than",
        ),
        (plus("  secret: [{namespaces: [a]}, {}]"), ": entry 2 of sources.secret needs namespaces"),
        (plus("  secret:"), ": entry 1 of sources.secret needs namespaces"),
        (plus("  argocd: {namespaces: []}"), ": sources.argocd needs namespaces"),
        (plus("threads: 0"), ":6: "),
        (plus("hostRouting: {domain: '*.example'}"), ":6: \"*.example\" is not a domain"),
        (
            plus("credentials: {allow: [{namespaces: [a], servers: ['*'], gcp: {}}]}"),
            ":6: \"*\" is not a server",
        ),
        (
            plus("credentials: {allow: [{namespaces: [a], servers: [a]}]}"),
            ": entry 1 of credentials.allow needs exactly one of",
        ),
        (plus("  file: [{name: Prod, path: p}]"), ":6: file source \"Prod\""),
        (
            plus("  file: [{name: a, path: p}, {name: a, path: q}]"),
            ": sources.file lists file/default/a twice",
        ),
        (plus(&format!("---\n{seed}")), ": the file holds 2 documents (ProxyConfig, Seed)"),
        (VALID.replace("  capi:\n", ""), ": sources lists no source"),
        (VALID.replace("/v1", "/v2"), ":1: apiVersion fleetgate.dev/v2 is not known"),
    ] {
        let path = folder.write("config.yaml", content);
        for command in ["check", "serve"] {
            assert_contains(
                fleetgate(&[command, "--config", &path], "").await.failed(),
                &format!("{path}{complaint}"),
            );
        }
    }
}

#[tokio::test]
async fn it_reads_the_same_however_it_was_saved() {
    let folder = Folder::new();
    folder.write("kubeconfig", Scripted::plain().await.kubeconfig().to_string());
    let yaml = format!(
        "{VALID}  file: [{{name: a, path: kubeconfig}}] # relative\nauthorization:\nlimits: {{maxHeaderSize: 4096}}\n"
    );
    let json = json!({
        "apiVersion": "fleetgate.dev/v1", "kind": "ProxyConfig", "tls": {"certFile": "tls.crt", "keyFile": "tls.key"},
        "sources": {"file": [{"name": "a", "path": "kubeconfig"}]},
    });
    for form in [
        yaml.clone().into(),
        format!("\u{feff}---\r\n{}---\r\n", yaml.replace('\n', "\r\n")).into(),
        format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        format!("{json:#}").replace("  ", "\t").into(),
    ] {
        let output =
            fleetgate(&["check", "--config", &folder.write("config", form)], "").await.ok();
        assert_contains(output, "file/default/a: usable");
    }
}

#[tokio::test]
async fn serve_never_guesses_a_management_cluster_and_names_a_missing_file() {
    let folder = Folder::new();
    let serve = async |content: &str| {
        fleetgate(&["serve", "--config", &folder.write("c", content)], "").await.failed()
    };
    assert_contains(serve(VALID).await, "needs a management cluster");
    let standalone = std::fs::read_to_string(repository().join("config/standalone.yaml")).unwrap();
    assert_contains(serve(&standalone).await, &format!("{}", folder.join("tls.crt").display()));
}

#[tokio::test]
async fn the_standalone_example_finds_its_files() {
    let folder = Folder::new();
    let kubeconfig = Scripted::plain().await.kubeconfig().to_string();
    folder.write("clusters/prod.kubeconfig", &kubeconfig);
    folder.mount("clusters/workload", &[("value", &kubeconfig)]);
    let config = folder
        .write("config.yaml", std::fs::read(repository().join("config/standalone.yaml")).unwrap());
    assert_eq!(
        fleetgate(&["check", "--config", &config], "").await.ok().matches(": usable").count(),
        2
    );
}

#[tokio::test]
async fn the_example_allow_list_gives_a_namespace_only_its_own_identity() {
    let config = repository().join("config/minted.yaml");
    let server = "https://a1.gr7.eu-west-1.eks.amazonaws.com";
    let argo = json!({"awsAuthConfig": {"clusterName": "c"}, "tlsClientConfig": {"caData": base64(Authority::new().pem)}});
    let check = async |namespace| {
        let secret = argocd_secret(namespace, "c", server, &argo).to_string();
        fleetgate(&["check", "--config", config.to_str().unwrap(), "-"], secret).await
    };
    assert_contains(check("team-a").await.ok(), "credential  eks");
    assert_contains(check("team-b").await.failed(), "no entry of credentials.allow");
}

#[tokio::test]
async fn the_published_schema_is_the_one_that_the_types_give() {
    let published = std::fs::read_to_string(repository().join("config/schema.json")).unwrap();
    assert!(fleetgate(&["schema"], "").await.ok() == published, "run `make schema`");
}

#[tokio::test]
async fn check_reads_the_management_kubeconfig_and_runs_none_of_its_plugins() {
    let folder = Folder::new();
    let ran = folder.join("ran");
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/usr/bin/touch", "args": [ran]}});
    let good = lab::fixtures::kubeconfig("https://127.0.0.1:1", &Authority::new().pem, &plugin)
        .to_string();
    let check = async |kubeconfig: &str, context: &str| {
        let config = json!({
            "apiVersion": "fleetgate.dev/v1",
            "kind": "ProxyConfig",
            "tls": {"certFile": "absent", "keyFile": "absent"},
            "sources": {"capi": {}},
            "management": {"kubeconfig": folder.write("management", kubeconfig), "context": context},
        });
        fleetgate(&["check", "-c", &folder.write("config", config.to_string())], "").await
    };
    check(&good, "lab").await.ok();
    assert!(!ran.exists());
    assert_contains(check(&good, "other").await.failed(), "it has no context \"other\"");
    assert_contains(check("clusters: {{ oops", "lab").await.failed(), "management.kubeconfig");
}

#[tokio::test]
async fn a_local_management_cluster_is_reached_through_its_own_proxy_url_and_no_other() {
    let management = &crate::support::fleet().await.management;
    let forward = lab::ForwardProxy::to(management.address, None).await;
    let url = forward.url();
    for is_named in [false, true] {
        let mut kubeconfig = management.kubeconfig.clone();
        if is_named {
            kubeconfig["clusters"][0]["cluster"]["proxy-url"] = url.as_str().into();
        }
        let builder = crate::support::Tenant::new().await.proxy().env("HTTPS_PROXY", &url);
        builder.folder.write("management", kubeconfig.to_string());
        let _proxy = builder.start().await;
        assert_eq!(forward.asked_for().is_empty(), !is_named);
    }
}
