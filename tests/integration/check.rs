//! `fleetgate check`, and through it the choice of keys. Nothing here is dialled.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lab::fixtures::*;
use lab::{Authority, Folder, repository};
use serde_json::{Value, json};

use crate::support::{assert_contains, fleetgate, labelled};

const SERVER: &str = "https://api.example";

type Keys<'a> = &'a [(&'a str, &'a dyn ToString)];

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64
}

fn with_token(server: &str, token: &str) -> Value {
    kubeconfig(server, &Authority::new().pem, &json!({"token": token}))
}

fn lasting(seconds: i64) -> Value {
    with_token(SERVER, &jwt("s", now() + seconds))
}

fn list(objects: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

async fn statuses(options: &[&str], input: impl AsRef<[u8]>) -> Vec<Value> {
    let output = fleetgate(&[&["check", "-o", "json", "-"], options].concat(), input).await;
    let items: Value =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let items = items["items"].as_array().unwrap().clone();
    let failed = items.is_empty() || items.iter().any(|item| item["state"] == "invalid");
    assert_eq!(output.code, Some(failed.into()), "{output:?}");
    items
}

async fn status(objects: &[Value]) -> Value {
    let [status] = statuses(&[], list(objects)).await.try_into().unwrap();
    status
}

fn warnings(status: &Value) -> Vec<&str> {
    status["warnings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|warning| warning["reason"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn the_sveltos_key_table() {
    let short = lasting(3600);
    let long = lasting(7200);
    let dead = lasting(-60);
    let elsewhere = with_token("https://other.example", "t");
    let no_user = merged(elsewhere.clone(), &json!({"users": []}));
    let old = "kubeconfig";
    let new = "re-kubeconfig";
    // The named key, the keys present, the right choice, and whether it draws a warning.
    let table: [(&str, Keys<'_>, Option<&str>, bool); _] = [
        (old, &[(old, &short), (new, &long)], Some(old), false),
        (old, &[(old, &dead), (new, &long)], Some(new), true),
        (new, &[(old, &long), (new, &short)], Some(new), false),
        (new, &[(old, &long), (new, &dead)], Some(old), true),
        (new, &[(old, &long)], Some(old), true),
        ("", &[(old, &long), (new, &short)], Some(old), false),
        ("", &[(old, &short), (new, &long)], Some(new), false),
        ("", &[("any", &long)], Some("any"), false),
        ("", &[("value", &short), ("relative", &long), ("token-file", &"t")], Some("value"), false),
        ("", &[("a", &long), ("b", &long)], None, false),
        ("c", &[("a", &long), ("b", &long)], None, false),
        ("c", &[("a", &long)], None, false),
        ("c", &[(old, &long)], None, false),
        (old, &[("b", &long)], None, false),
        (old, &[(old, &no_user), (new, &long)], None, false),
        ("b", &[("b", &with_token("http://other.example", "t")), (old, &long)], None, false),
        ("b", &[("a", &elsewhere), ("b", &long)], Some("b"), false),
        ("b", &[(old, &long), ("b", &"garbage")], None, false),
        (new, &[(old, &elsewhere), (new, &dead)], Some(new), false),
    ];
    for (row, (named, keys, choice, warns)) in table.into_iter().enumerate() {
        let cluster = sveltos_cluster("ns", "c", &json!({"kubeconfigKeyName": named}));
        let status = status(&[cluster, sveltos_secret("ns", "c", keys)]).await;
        assert_eq!(status["credential"]["key"].as_str(), choice, "row {row}: {status:#}");
        assert_eq!(warnings(&status).contains(&"FallbackKey"), warns, "row {row}: {status:#}");
        assert_eq!(status["keys"].as_array().unwrap().len(), keys.len(), "row {row}: {status:#}");
    }
    for (spec, cause) in [
        (json!({"pullMode": true}), "pull mode"),
        (json!({"workloadIdentity": {"provider": "AWS", "endpoint": SERVER}}), "workloadIdentity"),
    ] {
        assert_contains(&status(&[sveltos_cluster("ns", "c", &spec)]).await["message"], cause);
    }
}

#[tokio::test]
async fn the_text_says_which_key_and_why_not_the_others() {
    let url = base64url("https://sts.example/?X-Amz-Date=20200102T030405Z&X-Amz-Expires=60");
    let secret = eks_secret("team", "prod", &with_token(SERVER, &format!("k8s-aws-v1.{url}")));
    let cluster = merged(capi_cluster("team", "prod"), &json!({"spec": {"paused": true}}));
    let text = fleetgate(&["check", "-"], list(&[cluster, secret])).await.ok();
    let days = text.split_once("Z (").unwrap().1.split_once("d ago").unwrap().0;
    let expected = format!(
        "capi/team/prod: usable
  server      https://api.example
  read from   team/prod-kubeconfig
  credential  token, expired 2020-01-02T03:19:05Z ({days}d ago)
  uses key    value: Cluster API keeps the kubeconfig there
  not key     relative: it is the same as key \"value\"
  not key     token-file: it is not read as a kubeconfig
  warning     RenewalPaused: the credential expired at 2020-01-02T03:19:05Z; Cluster API does not renew it while the cluster is paused
\n"
    );
    assert_eq!(text, expected);
}

#[tokio::test]
async fn expiry_draws_a_warning_only_when_it_is_near() {
    let with_certificate_for = |days: u64| {
        let ca = Authority::new();
        let end = SystemTime::now() + Duration::from_hours(24 * days);
        let user = certificate_user(&ca.client_expiring("admin", "ops", end));
        kubeconfig(SERVER, &ca.pem, &merged(user, &json!({"token": "opaque"})))
    };
    for (config, expected) in [
        (lasting(600), &[][..]),
        (lasting(60), &["CredentialExpiring"]),
        (lasting(-1), &["CredentialExpired"]),
        (with_token(SERVER, "opaque"), &[]),
        (with_certificate_for(8), &[]),
        (with_certificate_for(6), &["CredentialExpiring"]),
    ] {
        assert_eq!(warnings(&status(&[labelled_secret("ns", "c", &config)]).await), expected);
    }
}

#[tokio::test]
async fn annotations_that_redirect_a_credential_count_only_on_the_secret() {
    let mut two = lasting(3600);
    two["clusters"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "b", "cluster": {"server": "https://b.example"}}));
    two["contexts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "b", "context": {"cluster": "b", "user": "lab"}}));
    let secret = secret(
        "ns",
        "c-kubeconfig",
        &[("value", &two), ("mine", &with_token("https://mine.example", "t"))],
    );
    for (name, value, server) in [
        ("fleetgate.dev/key", "mine", "https://mine.example"),
        ("fleetgate.dev/context", "b", "https://b.example"),
        ("fleetgate.dev/server", "https://moved.example", "https://moved.example"),
    ] {
        let on_secret =
            status(&[capi_cluster("ns", "c"), annotated(secret.clone(), name, value)]).await;
        let on_object =
            status(&[annotated(capi_cluster("ns", "c"), name, value), secret.clone()]).await;
        assert_eq!(
            (&on_secret["server"], &on_object["server"]),
            (&json!(server), &json!(SERVER)),
            "{name}"
        );
    }
}

#[tokio::test]
async fn forbidden_addresses_are_invalid_before_anything_is_dialled() {
    for host in ["169.254.169.254", "[fd00:ec2::254]", "0xa9fea9fe", "metadata.google.internal"] {
        let mut by_proxy = lasting(3600);
        by_proxy["clusters"][0]["cluster"]["proxy-url"] = format!("socks5://{host}").into();
        for config in [with_token(&format!("https://{host}"), "t"), by_proxy] {
            assert_contains(
                &status(&[labelled_secret("ns", "c", &config)]).await["message"],
                "metadata address",
            );
        }
    }
}

#[tokio::test]
async fn each_managers_example_picks_the_right_secret_and_key() {
    let good = lasting(3600);
    let local = with_token("https://localhost:8443", "t");
    let labelled = |label: &str, name, key| {
        merged(
            secret("team-a", name, &[(key, &good)]),
            &json!({"metadata": {"labels": {label: "true"}}}),
        )
    };
    let ours = |name, key| labelled("fleetgate.dev/cluster", name, key);
    let others = [
        ours("crossplane", "kubeconfig"),
        ours("flux", "value.yaml"),
        secret("team-a", "hypershift-admin-kubeconfig", &[("kubeconfig", &good)]),
        ours("k0smotron", "value"),
        secret(
            "team-a",
            "kamaji2-admin-kubeconfig",
            &[("admin.conf", &good), ("admin.svc", &local)],
        ),
        secret(
            "team-a",
            "kamaji-admin-kubeconfig",
            &[("admin.conf", &local), ("admin.svc", &good)],
        ),
        labelled("sigs.k8s.io/multicluster-runtime-kubeconfig", "multicluster", "kubeconfig"),
        ours("rancher", "value"),
        secret("team-a", "vc-config-dev", &[("config.yaml", &"sync: {}")]),
        secret("team-a", "vc-dev", &[("config", &local), ("client-key", &"k")]),
    ];
    let built_in = [
        argocd_secret("argocd", "argo", SERVER, &json!({"BearerToken": "t"})),
        capi_cluster("team-a", "c"),
        eks_secret("team-a", "c", &good),
        secret("team-a", "c-user-kubeconfig", &[("value", &good)]),
        kubermatic_seed("team-a", "eu", &json!({"name": "seed"})),
        secret("team-a", "seed", &[("kubeconfig", &good)]),
        kubermatic_cluster("x1", "cluster-x1"),
        secret("cluster-x1", "admin-kubeconfig", &[("kubeconfig", &good)]),
        secret(
            "cluster-x1",
            "internal-admin-kubeconfig",
            &[("kubeconfig", &with_token("https://apiserver.svc.", "t"))],
        ),
    ];
    let chosen = async |example: &str, objects| {
        let config = repository().join("config").join(example);
        let line = |status: Value| {
            format!("{} {} {}", status["id"], status["credential"]["key"], status["server"])
        };
        let statuses = statuses(&["--config", config.to_str().unwrap()], list(objects)).await;
        statuses
            .into_iter()
            .map(line)
            .map(|line| line.replace('"', "").replace(SERVER, "-"))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        chosen("other-managers.yaml", &others).await,
        [
            "secret/team-a/crossplane kubeconfig -",
            "secret/team-a/flux value.yaml -",
            "secret/team-a/hypershift-admin-kubeconfig kubeconfig -",
            "secret/team-a/k0smotron value -",
            "secret/team-a/kamaji-admin-kubeconfig admin.svc -",
            "secret/team-a/kamaji2-admin-kubeconfig admin.conf -",
            "secret/team-a/multicluster kubeconfig -",
            "secret/team-a/rancher value -",
            "secret/team-a/vc-dev config https://dev.team-a.svc",
        ]
    );
    assert_eq!(
        chosen("fleetgate.yaml", &built_in).await,
        [
            "argocd/argocd/argo config -",
            "capi/team-a/c value -",
            "kubermatic-seed/team-a/eu kubeconfig -",
            "kubermatic/cluster-x1/x1 kubeconfig https://apiserver.svc.",
        ]
    );
}

#[tokio::test]
async fn manifests_read_the_same_however_they_were_saved() {
    let config = with_token(SERVER, "t");
    let objects = [capi_cluster("ns", "c"), secret("ns", "c-kubeconfig", &[("value", &config)])];
    let yaml = format!(
        "# mine\n---\napiVersion: cluster.x-k8s.io/v1beta1\nkind: Cluster\nmetadata: {{name: c, namespace: ns}}\n---\n---\n\
         apiVersion: v1\nkind: Secret\nmetadata: {{name: c-kubeconfig, namespace: ns}}\nstringData:\n  value: |\n    {config}\n"
    );
    let expected = statuses(&[], list(&objects)).await;
    assert_eq!(expected[0]["state"], "pending");
    for form in [
        yaml.clone().into(),
        format!("\u{feff}{}", yaml.replace('\n', "\r\n")).into(),
        format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        format!("{:#}\n{:#}\n", objects[0], objects[1]).into(),
    ] {
        assert_eq!(statuses(&[], form).await, expected);
    }
}

#[tokio::test]
async fn a_kubeconfig_or_a_secret_alone_is_explained_and_anything_else_is_an_error() {
    let folder = Folder::new();
    let mut config = lasting(3600);
    assert_contains(
        fleetgate(&["check", &folder.write("My Prod.yaml", config.to_string())], "").await.ok(),
        "file/default/my-prod: usable",
    );
    assert_eq!(warnings(&status(&[eks_secret("ns", "c", &config)]).await), ["NotSelected"]);

    config["current-context"].take();
    assert_eq!(statuses(&[], config.to_string()).await[0]["server"], SERVER);
    config["contexts"].as_array_mut().unwrap().push(json!({"name": "other"}));
    for (input, cause) in [
        (config.to_string(), "2 contexts and no current-context"),
        (base64(config.to_string()), "once too often"),
        (list(&[capi_cluster("ns", "c")]), "ns/c-kubeconfig is not in the input"),
        (list(&[config_map("ns", "c")]), "no cluster that a source would serve"),
        (with_token(SERVER, "REDACTED").to_string(), "--raw"),
        (
            format!("{}\n---\n{}", lasting(3600), labelled_secret("ns", "c", &"junk")),
            "not a kubeconfig",
        ),
        (list(&[]), "no cluster that a source would serve"),
        ("just: yaml".into(), "neither a kubeconfig nor"),
        (String::new(), "it is empty"),
    ] {
        assert_contains(fleetgate(&["check", "-"], input).await.failed(), cause);
    }
}

#[tokio::test]
async fn a_seed_reaches_into_another_namespace_only_where_that_is_allowed() {
    let folder = Folder::new();
    let config = |allowed: &str| {
        let sources = json!({"kubermatic": {"seedSecretNamespaces": [allowed]}});
        let tls = json!({"certFile": "c", "keyFile": "k"});
        let config = json!({"apiVersion": "fleetgate.dev/v1", "kind": "ProxyConfig", "tls": tls, "sources": sources});
        folder.write("config", config.to_string())
    };
    let seed = kubermatic_seed("ns", "eu", &json!({"name": "s", "namespace": "shared"}));
    let input = list(&[seed, secret("shared", "s", &[("kubeconfig", &lasting(3600))])]);
    for (allowed, state) in [("shared", "pending"), ("other", "invalid")] {
        assert_eq!(statuses(&["--config", &config(allowed)], &input).await[0]["state"], state);
    }
}

#[tokio::test]
async fn all_contexts_are_checked_on_request_and_otherwise_counted() {
    let mut config = with_token(SERVER, "t");
    let good = config["contexts"][0]["context"].clone();
    let broken = merged(good.clone(), &json!({"cluster": "absent"}));
    config["current-context"] = "good".into();
    config["contexts"] = json!([
        {"name": "good", "context": good},
        {"name": "Also_Good", "context": good},
        {"name": "broken", "context": broken},
    ]);
    let current = fleetgate(&["check", "-"], config.to_string()).await;
    assert_eq!(current.code, Some(0));
    assert_contains(current.stderr, "skipped 2 of its 3 contexts; --all-contexts");

    let all = statuses(&["--all-contexts"], config.to_string()).await;
    assert_eq!(
        Vec::from_iter(all.iter().map(|status| [&status["id"], &status["state"]])),
        [
            ["file/default/also-good", "pending"],
            ["file/default/broken", "invalid"],
            ["file/default/good", "pending"]
        ]
    );
}

#[tokio::test]
async fn another_programs_config_map_is_not_taken_for_a_configuration() {
    let data = json!({"data": {"publish.yaml": "topic: [", "fleetgate.yaml": "url: x"}});
    let other = merged(object("v1", "ConfigMap", "a", "other"), &data);
    let cluster = labelled_secret("a", "edge", &with_token(SERVER, "t"));
    fleetgate(&["check", "-"], list(&[other.clone(), cluster.clone()])).await.ok();

    let own = labelled(other, &json!({"app.kubernetes.io/name": "fleetgate-publish"}));
    let checked = fleetgate(&["check", "-"], list(&[own, cluster])).await;
    assert_contains(checked.stderr, "error: ConfigMap other, key publish.yaml");
}

#[tokio::test]
async fn a_configuration_is_judged_the_same_with_and_without_its_flag() {
    let folder = Folder::new();
    let standalone = std::fs::read(repository().join("config/standalone.yaml")).unwrap();
    let config = folder.write("fleetgate.yaml", standalone);
    for file in ["tls.crt", "tls.key", "clusters/prod.kubeconfig"] {
        folder.write(file, "damaged");
    }
    let other = folder.write("other.json", object("apps/v1", "Deployment", "a", "b").to_string());
    for rest in [&[][..], &[&*other]] {
        let flagged = fleetgate(&[&["check", "--config", &config], rest].concat(), "").await;
        let plain = fleetgate(&[&["check", &config], rest].concat(), "").await;
        assert_contains(&flagged.stderr, "tls.crt");
        assert_eq!(flagged.code, Some(1));
        assert_eq!(
            (plain.code, plain.stdout, plain.stderr),
            (flagged.code, flagged.stdout, flagged.stderr)
        );
    }
}
