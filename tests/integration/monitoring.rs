//! The chart's alerts and dashboard, against promtool and a real scrape.

use std::collections::BTreeSet;
use std::process::Command;

use lab::fixtures::{annotated, deletion_budget, jwt, kubeconfig, labelled_secret, lock};
use lab::{Agent, Folder, Scripted, repository, run, tool};
use serde_json::{Value, json};

use crate::chart::{find, rendered};
use crate::support::{ONLY, Tenant, assert_contains, far_proxy_for, labelled};

async fn promtool(arguments: &[&str], input: &str) -> String {
    let mut command = Command::new(tool("promtool"));
    command.args(arguments).current_dir(repository().join("deploy/helm/fleetgate"));
    run(command, input).await.ok()
}

/// Returns a scrape of a publisher, and of a proxy that has served a request and has an expiring credential, because
/// some series exist only once there is a request, an expiry or a warning.
async fn scrape() -> String {
    let server = Scripted::plain().await;
    let soon = jiff::Timestamp::now().as_second() + 150;
    let url = format!("https://{}", server.address);
    let expiring = kubeconfig(&url, &server.ca.pem, &json!({"token": jwt("proxy", soon)}));
    let tenant = Tenant::new().await;
    let edge = labelled_secret(&tenant.ns, "edge", &server.kubeconfig());
    tenant.apply(&annotated(edge, "fleetgate.dev/agent", &Agent::hash("token"))).await;
    tenant.apply(&lock(&tenant.ns, "freeze", &json!({"level": "deletions"}))).await;
    tenant.apply(&deletion_budget(&tenant.ns, "few", &json!({"maxClusters": 1}))).await;
    let settings = json!({"metricLabels": ["team"], "locks": {"namespace": tenant.ns}});
    let builder = tenant.proxy().with_agents().with(&settings);
    let proxy =
        builder.file("only", &server.kubeconfig()).file("expiring", &expiring).start().await;
    proxy.operator(ONLY).get("/api").await.ok();
    proxy.metric("fleetgate_cluster_warning").await;
    let publisher = crate::publish::Setting::new("secret").await.publisher;
    let replica = publisher.spawn().await;
    replica.metric_when("fleetgate_publish_leader", |leads| leads == 1.0).await;
    proxy.admin("/metrics").await.ok().text() + &replica.admin("/metrics").await.ok().text()
}

async fn assets() -> Vec<Value> {
    rendered(&json!({
        "tls": {"mode": "certManager"},
        "serviceMonitor": {"enabled": true},
        "dashboard": {"enabled": true},
        "prometheusRule": {"enabled": true},
    }))
    .await
}

fn dashboard(assets: &[Value]) -> Value {
    let file = &find(assets, "ConfigMap", "fleetgate-dashboard")["data"]["fleetgate.json"];
    serde_json::from_str(file.as_str().unwrap()).unwrap()
}

/// Every string under this key, at any depth.
fn strings<'a>(value: &'a Value, key: &str) -> Vec<&'a str> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.values().collect(),
        Value::Array(items) => items.iter().collect(),
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|child| strings(child, key));
    value[key].as_str().into_iter().chain(below).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c))
}

#[tokio::test]
async fn promtool_accepts_a_real_scrape() {
    promtool(&["check", "metrics"], &scrape().await).await;
}

#[tokio::test]
async fn promtool_accepts_the_rules_and_the_dashboards_queries() {
    let assets = assets().await;
    let folder = Folder::new();
    let as_rule =
        |query: &&str| json!({"record": "panel", "expr": query.replace("$__rate_interval", "5m")});
    let panels: Vec<_> = strings(&dashboard(&assets), "expr").iter().map(as_rule).collect();
    let panels = json!({"groups": [{"name": "dashboard", "rules": panels}]});
    for rules in [&find(&assets, "PrometheusRule", "fleetgate")["spec"], &panels] {
        let file = folder.write("rules.json", rules.to_string());
        let report = promtool(&["check", "rules", "--lint=none", &file], "").await;
        assert!(!report.contains(" 0 rules"), "{report}");
    }
}

#[tokio::test]
async fn the_alerts_pass_their_unit_tests() {
    promtool(&["test", "rules", "tests/alerts.yaml", "tests/long-lived-credentials.yaml"], "")
        .await;
}

#[tokio::test]
async fn every_metric_and_error_reason_that_is_named_exists() {
    let assets = assets().await;
    let scrape = scrape().await;
    let rules = find(&assets, "PrometheusRule", "fleetgate");
    let dashboard = dashboard(&assets);
    let samples = scrape.lines().filter(|line| !line.starts_with('#'));
    let known: BTreeSet<_> = samples.flat_map(words).chain(strings(rules, "record")).collect();

    let queries =
        [strings(rules, "expr"), strings(&dashboard, "expr"), strings(&dashboard, "query")];
    for query in queries.concat().into_iter().filter(|query| *query != "prometheus") {
        let is_metric = |word: &&str| word.contains("fleetgate_") || word.starts_with("process_");
        let is_reason =
            |word: &&str| query.contains("_errors_total") && word.starts_with(char::is_uppercase);
        assert!(words(query).any(|word| is_metric(&word)), "no metric in {query}");
        for name in words(query).filter(|word| is_metric(word) || is_reason(word)) {
            assert!(known.contains(name), "{name} is not in a scrape, but in {query}");
        }
    }
}

#[tokio::test]
async fn the_rules_select_what_the_service_monitor_scrapes() {
    let assets = rendered(&json!({
        "fullnameOverride": "gate",
        "serviceMonitor": {"enabled": true},
        "prometheusRule": {"enabled": true, "disabled": ["FleetgateDown"], "alertLabels": {"team": "a"}},
    }))
    .await;
    let monitor = &find(&assets, "ServiceMonitor", "gate")["spec"];
    let service = find(&assets, "Service", "gate-admin");
    for (label, value) in monitor["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(&service["metadata"]["labels"][label], value);
    }
    assert_eq!(monitor["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    let endpoint = &monitor["endpoints"][0];
    assert_eq!(strings(&endpoint["relabelings"], "replacement"), ["gate"]);
    // A source's `namespace` label becomes `exported_namespace`, and the release's namespace takes
    // its place, because the alerts select by it.
    assert_eq!(
        strings(&endpoint["metricRelabelings"], "targetLabel"),
        ["exported_namespace", "namespace"]
    );
    assert_eq!(strings(&endpoint["metricRelabelings"], "replacement"), ["proxies"]);

    let rules = find(&assets, "PrometheusRule", "gate");
    for query in strings(rules, "expr") {
        assert_contains(query, r#"job="gate", namespace="proxies""#);
    }
    let alerts = strings(rules, "alert");
    assert!(alerts.contains(&"FleetgateClusterDown") && !alerts.contains(&"FleetgateDown"));
    assert_eq!(strings(rules, "team").len(), alerts.len());
}

#[tokio::test]
async fn a_series_has_the_listed_labels_of_a_cluster_and_no_others() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let secret = labelled_secret(&tenant.ns, "a", &server.kubeconfig());
    tenant.apply(&labelled(secret, &json!({"example.com/team": "web", "env": "prod"}))).await;
    let listed = json!({"metricLabels": ["example.com/team", "example.com.team", "absent"]});
    let proxy = tenant.proxy().with(&listed).start().await;
    let id = tenant.id("secret", "a");
    proxy.healthy(&id).await;
    let scrape = proxy.admin("/metrics").await.ok().text();
    let series =
        format!("fleetgate_cluster_labels{{cluster=\"{id}\",label_example_com_team=\"web\"}} 1\n");
    assert_contains(scrape, &series);
}

#[tokio::test]
async fn a_series_has_the_round_trip_to_a_cluster() {
    let server = Scripted::plain().await;
    let (proxy, ..) = far_proxy_for(&server.client().with_token(Scripted::TOKEN)).await;
    proxy.metric_when("fleetgate_cluster_round_trip_seconds", |time| time >= 0.02).await;
}

#[tokio::test]
async fn an_alert_about_a_cluster_has_its_listed_labels() {
    let assets = rendered(&json!({
        "serviceMonitor": {"enabled": true},
        "prometheusRule": {"enabled": true},
        "config": {"metricLabels": ["example.com/team"]},
    }))
    .await;
    let folder = Folder::new();
    let rules = find(&assets, "PrometheusRule", "fleetgate")["spec"].to_string();
    let series = |name, pod, more, values| {
        let labels =
            format!(r#"job="fleetgate", namespace="proxies", cluster="a", pod="{pod}"{more}"#);
        json!({"series": format!("fleetgate_cluster_{name}{{{labels}}}"), "values": values})
    };
    let team = r#", label_example_com_team="web""#;
    let test = json!({"rule_files": [folder.write("rules.json", rules)], "tests": [{
        "interval": "1m",
        "input_series": [
            series("up", "x", "", "0x9"), series("labels", "x", team, "1x9"), series("labels", "y", team, "1x9"),
        ],
        "promql_expr_test": [{
            "eval_time": "8m",
            "expr": r#"count by (label_example_com_team) (ALERTS{alertname="FleetgateClusterDown", alertstate="firing"})"#,
            "exp_samples": [{"labels": r#"{label_example_com_team="web"}"#, "value": 1}],
        }],
    }]});
    promtool(&["test", "rules", &folder.write("test.json", test.to_string())], "").await;
}
