//! The management cluster refuses what the proxy would not understand.

use lab::fixtures::merged;

use super::*;

async fn is_accepted(setting: &Setting, object: &Value) -> bool {
    let plural = object["kind"].as_str().unwrap().to_lowercase() + "s";
    let path = format!("/apis/fleetgate.dev/v1/namespaces/{}/{plural}", setting.own);
    let answer = setting.tenant.fleet.management.admin().post(&path, object).await;
    assert!(matches!(answer.code, 201 | 422), "{answer:?}");
    answer.code == 201
}

#[tokio::test]
async fn what_cannot_be_understood_or_would_match_nothing_is_refused_when_it_is_written() {
    let setting = Setting::new().await;
    let scopes = json!([
        {"users": []}, {"users": ["*"]}, {"users": ["ann "]}, {"groups": [""]}, {"users": "ann"},
        {"clusterSelector": ""}, {"clusterSelector": "env: prod"}, {"clusterSelector": "a=b,"},
        {"clusterSelector": {"matchLabels": {"env": "prod"}}},
        {"clusters": []}, {"clusters": ["prod-1"]}, {"clusters": ["capi/team-a/*"]},
    ]);
    let locks = json!([
        {"reason": null}, {"reason": " "}, {"level": "reads"}, {"until": "tomorrow"}, {"until": "2027-01-03"},
        {"until": "2027-02-30T00:00:00Z"}, {"resources": []}, {"resources": ["secret"]},
        {"resources": ["Secrets"]}, {"resources": ["deployments"]}, {"resources": ["apps/deployments"]},
    ]);
    let budgets = json!([
        {"maxClusters": null}, {"maxClusters": -1}, {"window": "0s"}, {"window": ""}, {"window": "1d"},
        {"window": "721h"}, {"action": "lock"}, {"exceptResources": ["jobs"]}, {"approvals": [{"user": "ann"}]},
    ]);
    let each = |own: &Value| {
        [scopes.as_array().unwrap().clone(), own.as_array().unwrap().clone()].concat()
    };
    for spec in each(&locks) {
        assert!(!is_accepted(&setting, &lock(&setting.own, "x", &spec)).await, "{spec}");
    }
    for spec in each(&budgets) {
        let budget = deletion_budget(&setting.own, "x", &merged(json!({"maxClusters": 2}), &spec));
        assert!(!is_accepted(&setting, &budget).await, "{spec}");
    }
}

#[tokio::test]
async fn the_proxy_reads_every_selector_and_time_that_is_accepted() {
    let setting = Setting::new().await;
    let mut random = fastrand::Rng::with_seed(1);
    let words =
        ["env", "a.io/b", "=", "==", "!=", "!", ",", " ", " in ", " notin (", "(", ")", "x", "/"];
    let mut selector =
        || String::from_iter((0..random.usize(1..7)).map(|_| random.choice(words).unwrap()));
    let mut specs = Vec::from_iter((0..300).map(|_| json!({"clusterSelector": selector()})));
    let selectors = ["env in (a, b),!tier", " a = b , c notin(d) "];
    specs.extend(selectors.map(|selector| json!({"clusterSelector": selector})));
    let times = ["2999-01-01T00:00:00+05:30", "8999-12-31T23:59:59.123456789-19:59"];
    specs.extend(times.map(|until| json!({"until": until})));
    let mut accepted = 0;
    for (number, spec) in specs.iter().enumerate() {
        let is_accepted =
            is_accepted(&setting, &lock(&setting.own, &format!("n{number}"), spec)).await;
        assert!(is_accepted || number < 300, "{spec}");
        accepted += usize::from(is_accepted);
    }
    for window in ["1s", "90m", "1h30m", "720h"] {
        assert!(
            is_accepted(
                &setting,
                &deletion_budget(
                    &setting.own,
                    window,
                    &json!({"maxClusters": 1, "window": window})
                )
            )
            .await
        );
    }
    let proxy = setting.proxy().start().await;
    assert!(accepted > 20);
    // One that cannot be read would have the level `all`.
    assert_eq!(proxy.metric(r#"fleetgate_lock{budget="",level="writes""#).await, accepted as f64);
    assert_eq!(proxy.metric("fleetgate_deletion_budget_max_clusters").await, 4.0);
}
