//! `fleetgate clusters`, and what all commands share.

use lab::fixtures::labelled_secret;
use lab::{Kubectl, Proxy, Scripted};
use serde_json::{Value, json};

use crate::support::*;

async fn two_clusters(tenant: &Tenant) -> Proxy {
    let good = labelled_secret(&tenant.ns, "good", &tenant.fleet.a.admin().kubeconfig());
    tenant.apply(&labelled(good, &json!({"env": "prod"}))).await;
    tenant.enrol("bad", &"").await;
    let proxy = tenant.proxy().file("good", &Scripted::plain().await.kubeconfig()).start().await;
    proxy.healthy(&tenant.id("secret", "good")).await;
    proxy
}

fn words(text: &str) -> Vec<Vec<&str>> {
    text.lines().map(|line| line.split_whitespace().collect()).collect()
}

#[tokio::test]
async fn clusters_has_kubectls_habits() {
    let tenant = Tenant::new().await;
    let proxy = two_clusters(&tenant).await;
    let ns = &tenant.ns;
    let good = tenant.id("secret", "good");
    let bad = tenant.id("secret", "bad");
    let user = Kubectl::new(&proxy.operator(&good));
    let run = async |arguments: &str| run_beside(&user, &format!("clusters {arguments}")).await;

    let table = run(&format!("-n {ns}")).await.ok();
    let table = words(&table);
    assert_eq!(
        table[0],
        ["CLUSTER", "STATE", "STAGE", "VERSION", "EXPIRES", "WARNINGS", "DURATION", "MESSAGE"]
    );
    assert_eq!(table[1][..3], [&*bad, "invalid", "resolve"]);
    assert!(table[1].ends_with(&["it", "is", "empty"]), "{table:?}");
    assert!(
        table.len() == 3 && table[2][..2] == [&*good, "healthy"] && table[2][3].starts_with("v1.")
    );

    assert_eq!(run("-A -l env=prod -o name").await.ok(), format!("{good}\n"));
    let wide = run("-l env=prod -o wide --no-headers").await.ok();
    assert_eq!(
        words(&wide)[0][6..9],
        [&*tenant.fleet.a.admin().url(), &format!("{ns}/good"), "value"]
    );
    let list: Value = serde_json::from_str(&run("-o json").await.ok()).unwrap();
    assert_eq!(list["items"][2], proxy.healthy(&good).await);
    assert_contains(run(&format!("{bad} -o yaml")).await.ok(), "\nstate: invalid\n");
    assert_contains(run("bad").await.ok(), "not key     value: it is empty");
    assert_contains(run(&format!("good -n {ns}")).await.ok(), &tenant.fleet.a.uid().await);

    assert_contains(run("good").await.failed(), &format!("choose from file/default/good, {good}"));
    assert_contains(run("capi/a/absent").await.failed(), "there is no cluster capi/a/absent");
    let nothing = run("-l env=none").await;
    assert_eq!((nothing.code, &*nothing.stdout), (Some(0), ""));
    assert_contains(nothing.stderr, "no cluster");
}

#[tokio::test]
async fn the_proxy_is_reached_by_flags_or_its_admin_listener_and_mistakes_are_named() {
    let tenant = Tenant::new().await;
    let proxy = two_clusters(&tenant).await;
    let user = Kubectl::new(&tenant.fleet.a.admin());
    user.home.write("ca.crt", &proxy.ca().pem);
    let run = async |flags: &str| run_beside(&user, &format!("clusters -o name {flags}")).await;
    let server = format!("--server https://{}", proxy.address);
    let token = tenant.caller("app", &json!([may_use(&["bad"])])).await;

    let trusting = format!("{server} --certificate-authority ca.crt");
    assert_eq!(
        run(&format!("{trusting} --token {token}")).await.ok().trim(),
        tenant.id("secret", "bad")
    );
    for admin in ["--admin ", "--admin http://", "--server http://"] {
        assert_eq!(run(&format!("{admin}{}", proxy.admin_address)).await.ok().lines().count(), 3);
    }
    // The current context's token belongs to another server, so the command must not send it.
    assert_contains(run(&trusting).await.failed(), "the request has no bearer token");
    assert_contains(run(&server).await.failed(), "--certificate-authority");
    let wrong_port = run(&format!("--admin {}", proxy.address)).await;
    assert_contains(wrong_port.failed(), "is not an admin listener");
    assert_contains(run("-A").await.failed(), "is not fleetgate");
    assert_contains(run(&format!("--token {token}")).await.failed(), "it gets no token");
    assert_contains(run_beside(&user, "kubeconfig capi/a/b").await.failed(), "is not fleetgate");
    let offline =
        "kubeconfig capi/a/b --address https://proxy.example --certificate-authority ca.crt";
    assert_contains(
        run_beside(&user, offline).await.ok(),
        "https://proxy.example/clusters/capi/a/b",
    );
    assert_contains(run("--context absent").await.failed(), "no context \"absent\"");
}

#[tokio::test]
async fn completion_in_bash_offers_commands_and_flags() {
    let script = fleetgate(&["completion", "bash"], "").await.ok();
    for (line, expected) in [("cl", "clusters"), ("kubeconfig --by", "--by-host")] {
        let ask = format!(
            "COMP_WORDS=(fleetgate {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _fleetgate fleetgate \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        let bash = std::process::Command::new("bash");
        assert_eq!(lab::run(bash, format!("{script}\n{ask}")).await.ok().trim(), expected);
    }
}

#[tokio::test]
async fn faults_are_counted_and_can_be_listed_alone() {
    let tenant = Tenant::new().await;
    let proxy = two_clusters(&tenant).await;
    let user = Kubectl::new(&proxy.operator(&tenant.id("secret", "good")));
    proxy.healthy("file/default/good").await;

    let faults = run_beside(&user, "clusters --state unhealthy,Invalid --no-headers").await;
    let [row] = &words(&faults.stdout)[..] else { panic!("{faults:?}") };
    assert_eq!(row[..2], [&*tenant.id("secret", "bad"), "invalid"]);
    assert!(row[6].trim_end_matches(['s', 'm']).parse::<u32>().is_ok(), "{row:?}");
    assert_contains(&faults.stderr, "3 clusters: 0 unhealthy, 1 invalid, ");
    let healthy = run_beside(&user, "clusters --state healthy --state pending -o name").await;
    assert_eq!((healthy.stdout.lines().count(), &*healthy.stderr), (2, ""));
    assert_contains(run_beside(&user, "clusters --state ill").await.stderr, "expected healthy,");

    let absent =
        run_beside(&user, &format!("clusters absent --admin {}", proxy.admin_address)).await;
    assert_eq!(absent.failed(), "error: no such cluster absent\n");
}

#[tokio::test]
async fn a_healthy_cluster_whose_secret_has_broken_is_found_by_its_warning() {
    let tenant = Tenant::new().await;
    let proxy = two_clusters(&tenant).await;
    let good = tenant.id("secret", "good");
    let user = Kubectl::new(&proxy.operator(&good));
    tenant.enrol("good", &json!("garbage")).await;

    lab::until("the warning", async || {
        let table = run_beside(&user, "clusters --state warning --no-headers").await.ok();
        let row = words(&table).pop().unwrap_or_default().join(" ");
        table.lines().count() == 1
            && row.starts_with(&format!("{good} healthy"))
            && row.contains("good: ")
    })
    .await;
}

#[tokio::test]
async fn version_is_a_command_too() {
    let version = fleetgate(&["version"], "").await.ok();
    assert_eq!(version, format!("fleetgate {}\n", env!("CARGO_PKG_VERSION")));
}

#[tokio::test]
async fn request_timeout_ends_the_wait_for_a_proxy_that_does_not_answer() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let late = fleetgate(&["clusters", "--request-timeout", "50ms", "--admin", &address], "").await;
    assert_contains(late.failed(), "did not answer within --request-timeout");
}
