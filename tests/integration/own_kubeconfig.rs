//! The commands and `management.kubeconfig` take whatever a Secret may hold, and the user's own
//! plugins too.

use lab::fixtures::{base64, certificate_user, merged};
use lab::{Client, ForwardProxy, Kubectl, Scripted};
use serde_json::{Value, json};

use crate::support::{Tenant, assert_contains, run_beside};

fn changed(base: &Client, cluster: &Value, user: &Value) -> Value {
    let mut config = base.kubeconfig();
    config["clusters"][0]["cluster"] = merged(config["clusters"][0]["cluster"].take(), cluster);
    config["users"][0]["user"] = merged(config["users"][0]["user"].take(), user);
    config
}

fn plugin(script: &str, argument: &str) -> Value {
    let exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "IfAvailable",
        "command": "sh", "args": ["-c", script, argument], "provideClusterInfo": true,
    });
    json!({"token": null, "exec": exec})
}

fn printing(status: &Value) -> Value {
    let answer = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
    plugin(r#"printf %s "$0""#, &answer.to_string())
}

#[tokio::test]
async fn register_and_serve_take_each_form() {
    let tenant = Tenant::new().await;
    let management = &tenant.fleet.management;
    let admin = management.admin();
    let token = admin.token.clone().unwrap();
    let forward = ForwardProxy::to(management.address, None).await;
    let login = ForwardProxy::LOGIN.replace('@', "%40");
    let issued = management.ca.client("operator", "system:masters");
    let serving = std::fs::read(management.folder.join("tls-cert-file")).unwrap();
    let none = json!({});

    let mut unused_context = admin.kubeconfig();
    unused_context["contexts"].as_array_mut().unwrap().push(json!({"name": "old", "context": {}}));
    unused_context["contexts"][0]["user"] = "stray".into();
    let socks = json!({
        "proxy-url": format!("socks5://{login}@{}", forward.address),
        "server": format!("https://localhost:{}", management.address.port()),
    });
    let forms = [
        changed(&admin, &json!({"certificate-authority-data": base64(serving)}), &none),
        changed(&admin, &socks, &none),
        changed(&admin, &json!({"server": management.address}), &none),
        changed(&admin, &none, &json!({"client-certificate-data": "", "client-key-data": ""})),
        changed(&admin, &none, &merged(certificate_user(&issued), &json!({"token": ""}))),
        changed(&admin, &none, &json!({"token": "outdated", "tokenFile": "token"})),
        changed(
            &admin,
            &none,
            &printing(&json!({"token": token, "expirationTimestamp": "0001-01-01T00:00:00Z"})),
        ),
        changed(
            &admin,
            &none,
            &printing(
                &json!({"clientCertificateData": issued.certificate, "clientKeyData": issued.key}),
            ),
        ),
        changed(
            &admin,
            &none,
            &json!({"token": null, "auth-provider": {"name": "oidc", "config": {"id-token": token}}}),
        ),
        unused_context,
    ];
    for (number, form) in forms.iter().enumerate() {
        let user = Kubectl::new(&admin);
        let builder = tenant.proxy();
        for (folder, name) in [(&user.home, "kubeconfig"), (&builder.folder, "management")] {
            folder.write(name, form.to_string());
            folder.write("token", format!("{token}\r\n"));
        }
        let output =
            run_beside(&user, &format!("register x --context lab -n {} --dry-run", tenant.ns))
                .await;
        assert_eq!(output.code, Some(0), "form {number}: {output:?}");
        builder.start().await.metric_when("fleetgate_management_up", |up| up == 1.0).await;
    }
    assert!(!forward.asked_for().is_empty());
}

#[tokio::test]
async fn the_users_plugin_gets_standard_input_and_the_clusters_extension() {
    let server = Scripted::start(async |_| Ok(lab::reply(200, r#"{"items": []}"#))).await;
    let script = r#"read -r token; echo "$KUBERNETES_EXEC_INFO" >&2; echo "{\"status\": {\"token\": \"$token\"}}""#;
    let extension = json!({"name": "client.authentication.k8s.io/exec", "extension": {"clusterName": "prod-1"}});
    let config =
        changed(&server.client(), &json!({"extensions": [extension]}), &plugin(script, ""));
    let user = Kubectl::new(&server.client());
    user.home.write("kubeconfig", config.to_string());
    let output =
        lab::run(crate::support::beside(&user, "clusters"), format!("{}\n", Scripted::TOKEN)).await;
    assert_eq!(output.code, Some(0), "{output:?}");
    assert_contains(output.stderr, r#""config":{"clusterName":"prod-1"}"#);
}

#[tokio::test]
async fn a_plugins_rejected_token_is_replaced_for_the_management_cluster() {
    let tenant = Tenant::new().await;
    let admin = tenant.fleet.management.admin();
    let builder = tenant.proxy();
    // The plugin gives a wrong token the first time that it runs. After that it takes longer than a
    // call may.
    let builder = builder.with(&json!({"management": {"timeout": "1s"}}));
    let script = format!(
        r#"token={}; [ -e "$0" ] && sleep 2 || token=wrong; touch "$0"; echo "{{\"status\": {{\"token\": \"$token\"}}}}""#,
        admin.token.as_ref().unwrap()
    );
    let marker = builder.folder.join("has-run");
    let config = changed(&admin, &json!({}), &plugin(&script, marker.to_str().unwrap()));
    builder.folder.write("management", config.to_string());
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    builder.start().await.healthy(&id).await;
}

#[tokio::test]
async fn a_file_that_a_flag_replaces_need_not_exist() {
    let server = Scripted::start(async |_| Ok(lab::reply(200, r#"{"items": []}"#))).await;
    let in_pod = changed(
        &server.client(),
        &json!({"certificate-authority-data": null, "certificate-authority": "/absent/ca.crt"}),
        &json!({"token": null, "tokenFile": "/absent/token"}),
    );
    let user = Kubectl::new(&server.client());
    user.home.write("kubeconfig", in_pod.to_string());
    user.home.write("ca.crt", &server.ca.pem);
    let flags = "--context lab --certificate-authority ca.crt";
    run_beside(&user, &format!("clusters {flags} --token {}", Scripted::TOKEN)).await.ok();
    run_beside(&user, &format!("kubeconfig capi/a/b {flags}")).await.ok();
    assert_contains(run_beside(&user, &format!("clusters {flags}")).await.failed(), "tokenFile");
}

#[tokio::test]
async fn a_printed_kubeconfig_signs_in_as_its_context_does_and_copies_no_credential() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("a", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let client = proxy.operator(&id);
    let kubectl = Kubectl::new(&client);
    let token = client.token.as_deref().unwrap();
    let file = kubectl.home.write("token", token);
    let answer = r#"{"apiVersion":"client.authentication.k8s.io/v1","kind":"ExecCredential","status":{"token":"%s"}}"#;
    let by_plugin = plugin(&format!(r#"printf '{answer}' "$(cat "$0")""#), &file);
    for user in [by_plugin, json!({"token": null, "tokenFile": file})] {
        std::fs::write(&kubectl.kubeconfig, changed(&client, &json!({}), &user).to_string())
            .unwrap();
        let printed = run_beside(&kubectl, "kubeconfig --all").await.ok();
        assert!(!printed.contains(token), "{printed}");
        let all = kubectl.home.write("all", printed);
        let listed =
            kubectl.run(&format!("--kubeconfig {all} --context {id} get ns default")).await;
        assert_contains(listed.ok(), "default");

        let for_a_pod =
            run_beside(&kubectl, "kubeconfig --all --address https://proxy.example").await;
        assert_contains(for_a_pod.ok(), "tokenFile: /var/run/secrets/");
    }
}

#[tokio::test]
async fn a_token_file_alone_gives_a_kubeconfig_of_the_fleet_which_the_commands_take() {
    let server = Scripted::plain().await;
    let proxy = crate::support::proxy().file("a", &server.kubeconfig());
    let proxy = proxy.file("b", &server.kubeconfig()).start().await;
    let kubectl = Kubectl::new(&proxy.anonymous());
    let token = kubectl.home.write("token", lab::Proxy::OPERATOR_TOKEN);
    let ca = kubectl.home.write("ca.crt", &proxy.ca().pem);
    let flags = format!("--server {} --certificate-authority {ca}", proxy.anonymous().url());
    let printed =
        run_beside(&kubectl, &format!("kubeconfig --all {flags} --token-file {token}")).await;
    let all = kubectl.home.write("all", printed.ok());
    let listed = run_beside(&kubectl, &format!("clusters -o name --kubeconfig {all}")).await;
    assert_eq!(listed.ok(), "file/default/a\nfile/default/b\n");
}
