//! `check` and `--dry-run`.

use lab::{Folder, Kubectl, repository};

use super::*;

#[tokio::test]
async fn a_dry_run_prints_each_change_and_makes_none() {
    let mut setting = Setting::new("argocd").await;
    assert_contains(
        setting.publisher.dry_run().await.stderr,
        "the target argocd selects no cluster",
    );
    for name in ["gone", "gone-too", "relabelled", "same"] {
        setting.cluster(name, json!({"env": "prod"})).await;
    }
    let replica =
        setting.publisher.set(&json!({"prune": {"after": "10m", "maxPerHour": 1}})).start().await;
    in_state(&replica, "current", 4).await;
    replica.stop().await;
    assert_eq!(setting.publisher.dry_run().await.ok(), "");

    setting.remove_cluster("gone").await;
    setting.remove_cluster("gone-too").await;
    setting.cluster("relabelled", json!({"region": "eu"})).await;
    setting.cluster("new", json!({})).await;
    let before = setting.pointers("argocd").await;
    let forecast = setting.publisher.dry_run().await.ok();
    let expected = [
        ("/gone: delete Secret", "(the cluster is gone, and prune.after is 10m)"),
        ("/gone-too: its deletion is held back", "prune.maxPerHour is used up"),
        ("/new: create Secret", ""),
        ("/relabelled: update Secret", "no labels.env, labels.region=eu)"),
    ];
    assert_eq!(forecast.lines().count(), expected.len(), "{forecast}");
    for (line, (action, end)) in forecast.lines().zip(expected) {
        assert!(line.contains(action) && line.ends_with(end), "{line}");
    }
    assert_eq!(setting.pointers("argocd").await, before);

    setting.proxy.stop().await;
    assert_contains(setting.publisher.dry_run().await.failed(), "cannot read clusters capi/");
}

#[tokio::test]
async fn check_and_publish_refuse_the_same_files_and_say_why() {
    let example = repository().join("config/publish.yaml");
    fleetgate(&["check", "--config", example.to_str().unwrap()], "").await.ok();
    let example = std::fs::read_to_string(example).unwrap();
    let folder = Folder::new();
    folder.write("empty", "");
    for (old, new, complaint) in [
        ("kind: PublishConfig", "kind: publishconfig", "not a PublishConfig"),
        ("form: argocd", "form: argo", "the nearest valid value is \"argocd\""),
        ("copyLabels: [env]", "copyLabel: [env]", "the nearest valid key is \"copyLabels\""),
        ("  intoNamespace: argocd\n", "", "\"intoNamespace\" is required"),
        ("  namespaces: [team-a, team-b]\n", "", "\"namespaces\" is required"),
        ("[team-a, team-b]", "[]", "must each name what it trusts"),
        ("[team-a, team-b]", "[team-*]", "namespace \"team-*\""),
        ("intoNamespace: argocd", "intoNamespace: '{name}'", "intoNamespace must be"),
        ("intoNamespace: argocd", "intoNamespace: {namespace}", "in quotes"),
        ("sources: [capi]", "sources: [cluster-api]", "the source is not one of"),
        ("name: gitops", "name: add-ons", "twice"),
        ("name: gitops", "name: Git Ops", "its name must be"),
        ("[env, region]", "[env=prod]", "keys of labels"),
        ("[env, region]", "[fleetgate.dev/target]", "fleetgate's own"),
        ("https://", "http://", "proxy.server must be"),
        (":8443", ":8443/clusters/capi/a/b", "with no path"),
        ("after: 10m", "after: 10", "not a duration"),
        ("maxPerHour: 5", "maxPerHour: 50000", "over 10000"),
    ] {
        let file = folder.write("publish.yaml", example.replacen(old, new, 1));
        for command in ["check", "publish"] {
            assert_contains(fleetgate(&[command, "--config", &file], "").await.failed(), complaint);
        }
    }
    let file = folder.write("publish.yaml", example.replace("/etc/fleetgate/ca/ca.crt", "empty"));
    assert_contains(fleetgate(&["check", "-c", &file], "").await.failed(), "no PEM certificate");
    assert_contains(
        fleetgate(&["serve", "-c", &file], "").await.failed(),
        "this is a PublishConfig",
    );
}

#[tokio::test]
async fn the_schema_takes_either_kind_of_file_and_no_mixture() {
    // Helm is the validator, since it checks a chart's values against the chart's schema.
    let helm = Kubectl::new(&fleet().await.a.anonymous());
    helm.home.write("chart/Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0}");
    helm.home.write("chart/values.schema.json", fleetgate(&["schema"], "").await.ok());
    let example = |name| std::fs::read_to_string(repository().join("config").join(name)).unwrap();
    let (publish, proxy) = (example("publish.yaml"), example("fleetgate.yaml"));
    for (file, is_valid) in [
        (publish.clone(), true),
        (proxy.clone(), true),
        (publish.replace("form: argocd", "form: argo"), false),
        (publish.replace("PublishConfig", "ProxyConfig"), false),
        (publish + "threads: 2\n", false),
        (proxy + "targets: []\n", false),
    ] {
        helm.home.write("chart/values.yaml", &file);
        assert_eq!(helm.helm("template chart").await.code == Some(0), is_valid, "{file}");
    }
}
