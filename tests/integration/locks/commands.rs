//! `fleetgate lock`, `unlock`, `locks` and `approve`.

use lab::Kubectl;

use super::*;

#[tokio::test]
async fn a_lock_is_written_listed_and_lifted_with_the_users_own_rights() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let (own, management) = (&setting.own, &setting.tenant.fleet.management);
    let id = &setting.enrol(&server, 1).await[0];
    let proxy = setting.proxy().start().await;
    let rules = json!([{"apiGroups": ["fleetgate.dev"], "resources": ["*"], "verbs": ["*"]}]);
    let token = management.caller(own, "oncall", &rules).await;
    let kubectl = Kubectl::new(&management.anonymous().with_token(&token));
    let run = async |line: &str| run_beside(&kubectl, &format!("{line} -n {own}")).await;
    let (client, write) = (proxy.operator(id), format!("PATCH {MAP}"));

    let command = "lock inc --reason INC-42 --user operator --except-group oncall -l env=prod --resource configmaps,pods";
    assert_contains(run(&format!("{command} --dry-run")).await.ok(), "would be created");
    assert_contains(run("locks").await.stderr, "there is no lock");
    assert_eq!(
        run(command).await.ok(),
        format!(
            "lock {own}/inc created; it stops writes by operator except group:oncall (clusters: env=prod): INC-42\n"
        )
    );
    until("the lock", async || is_locked(&client, &write).await).await;
    assert_contains(run(command).await.ok(), "unchanged");
    run("lock brief --reason why --level deletions --for 1h").await.ok();
    let listed = run("locks").await.ok();
    let rows =
        Vec::from_iter(listed.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")));
    assert_eq!(
        rows[2],
        format!("{own}/inc writes operator except group:oncall env=prod configmaps,pods - INC-42")
    );
    assert_contains(&rows[1], "deletions everyone all all in ");
    assert_contains(kubectl.run(&format!("-n {own} get locks inc")).await.ok(), "INC-42");

    for (line, cause) in [
        ("lock inc --reason other", "exists with other terms"),
        ("lock x --reason why --resource deployments", "with its API group"),
        ("lock x --reason why --until 2020-01-01T00:00:00Z", "in the past"),
        ("lock x --reason why --cluster prod-1", "a cluster id has three parts"),
        ("lock x --reason why --selector=", "spec.clusterSelector"),
        ("lock x", "--reason"),
        ("lock default/x --reason why", "cannot create resource \"locks\""),
        ("unlock absent", "\"absent\" not found"),
    ] {
        let output = run(line).await;
        assert_ne!(output.code, Some(0), "{line}");
        assert_contains(output.stderr, cause);
    }
    assert_eq!(
        run(&format!("unlock {own}/inc brief")).await.ok(),
        format!("lock {own}/inc lifted\nlock {own}/brief lifted\n")
    );
    until("the lock to be lifted", async || !is_locked(&client, &write).await).await;

    let elsewhere = Kubectl::new(&setting.tenant.fleet.a.admin());
    for line in ["locks", "lock x --reason why", "unlock x"] {
        assert_contains(run_beside(&elsewhere, line).await.stderr, "this cluster has no Locks");
    }
}

#[tokio::test]
async fn an_approval_lifts_the_budgets_lock_and_lets_one_caller_delete_everywhere_for_a_time() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let (own, management) = (&setting.own, &setting.tenant.fleet.management);
    let ids = setting.enrol(&server, 3).await;
    let other = setting.tenant.caller("other", &everything()).await;
    let proxy = setting.proxy().start().await;
    let budget = setting.budget(&proxy, json!({"maxClusters": 1})).await;
    let delete = &format!("DELETE {MAP}");
    for token in [Proxy::OPERATOR_TOKEN, &other] {
        assert!(!is_locked(&proxy.client(token, &ids[0]), delete).await);
        assert!(is_locked(&proxy.client(token, &ids[1]), delete).await);
    }
    let kubectl = Kubectl::new(&management.admin());
    let run = async |line: &str| run_beside(&kubectl, &format!("{line} -n {own}")).await.ok();
    assert_contains(run("locks").await, "   1/1");

    let said = run("approve prod --user operator --for 30m --reason CHG-7").await;
    assert!(
        said.contains("does not count operator until") && said.matches("lifted").count() == 1,
        "{said}"
    );
    until("the approval", async || !is_locked(&proxy.operator(&ids[1]), delete).await).await;
    assert!(!is_locked(&proxy.operator(&ids[2]), delete).await);
    assert!(is_locked(&proxy.client(&other, &ids[1]), delete).await);
    assert_contains(run("locks").await, "approved, ends in ");

    let over = json!([{"user": "operator", "until": "2020-01-01T00:00:00Z", "reason": "CHG-7"}]);
    management.patch(&budget, &json!({"spec": {"approvals": over}})).await;
    until("the approval to end", async || is_locked(&proxy.operator(&ids[2]), delete).await).await;
}

#[tokio::test]
async fn a_lock_on_an_id_that_has_no_object_draws_a_warning() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    let kubectl = Kubectl::new(&setting.tenant.fleet.management.admin());
    let ns = &setting.tenant.ns;
    let line = format!("lock x --reason why --cluster {id},{id}9,capi/{ns}/c0 -n {}", setting.own);
    let warnings = run_beside(&kubectl, &line).await.stderr;
    assert_contains(&warnings, &format!("there is no Secret {ns}/c09"));
    assert_contains(&warnings, &format!("there is no Cluster {ns}/c0"));
    assert_eq!(warnings.lines().count(), 2);
}
