//! Each set-up of Sveltos's that a hand-over would harm.

use super::*;

const ID: &str = "capi/team/c";
const KINDS: [(&str, &str, &str); 11] = [
    (CONFIG, "ClusterProfile", "Cluster"),
    (CONFIG, "Profile", "Namespaced"),
    (CONFIG, "ClusterPromotion", "Cluster"),
    (CONFIG, "ClusterSummary", "Namespaced"),
    (LIB, "EventTrigger", "Cluster"),
    (LIB, "ClusterSet", "Cluster"),
    (LIB, "Set", "Namespaced"),
    (LIB, "ClusterHealthCheck", "Cluster"),
    (LIB, "RoleRequest", "Cluster"),
    (LIB, "Classifier", "Cluster"),
    ("source.toolkit.fluxcd.io/v1", "GitRepository", "Namespaced"),
];

async fn with_original() -> (Setting, Value) {
    let setting = Setting::new(&KINDS).await;
    let cluster = labelled(capi_cluster("team", "c"), &json!({"env": "prod", "tier": "gold"}));
    let cluster = merged(cluster, &json!({"spec": {"infrastructureRef": {"name": "c"}}}));
    let original = setting.management.apply(&cluster).await;
    (setting, original)
}

impl Setting {
    /// Like [`Self::assert_refused`], for a profile that has been deployed to `cluster`.
    async fn assert_profile_refused(
        &self,
        cluster: &Value,
        objects: &[Value],
        cause: &str,
        is_mended: bool,
    ) {
        let summary = summary(&self.management.apply(&objects[0]).await, cluster);
        self.assert_refused("sveltos", &[objects, &[summary]].concat(), cause, is_mended).await;
    }
}

#[tokio::test]
async fn whatever_would_uninstall_deploy_twice_or_be_left_behind_is_refused_by_name() {
    let (setting, original) = with_original().await;
    let _publisher = setting.publish("sveltos", "pointers").await;
    setting.pointer("sveltosclusters", ID).await;
    let reference = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "namespace": "team", "name": "c"});
    let unguarded = json!({"matchLabels": {"env": "prod"}, "matchExpressions": null});
    let in_namespace =
        merged(profile(&json!({})), &json!({"kind": "Profile", "metadata": {"namespace": "team"}}));
    let tenants =
        labelled(profile(&json!({})), &json!({"projectsveltos.io/serviceaccount-name": "ann"}));
    for (profile, cause, is_mended) in [
        (profile(&json!({"stopMatchingBehavior": null})), "ClusterProfile x would uninstall", true),
        (
            profile(&json!({"clusterSelector": unguarded})),
            "ClusterProfile x would not let go of the original",
            true,
        ),
        (
            profile(&json!({"clusterSelector": {"matchLabels": {"tier": "gold"}}})),
            "would not match the pointer, which differs in tier",
            false,
        ),
        (
            profile(&json!({"clusterSelector": {"matchLabels": null}})),
            "matches a pointer that has no copied label",
            false,
        ),
        (
            profile(&json!({"clusterSelector": null, "clusterRefs": [reference]})),
            "names the original",
            true,
        ),
        (profile(&json!({"syncMode": "DryRun"})), "has the syncMode DryRun", false),
        (
            in_namespace,
            "Profile team/x would not see the pointer, which is in the namespace pointers",
            false,
        ),
        (tenants, "is a tenant's", false),
    ] {
        setting.assert_profile_refused(&original, &[profile], cause, is_mended).await;
    }

    let selecting = |kind, namespace, selector: &Value| {
        with_spec(LIB, kind, namespace, &json!({"clusterSelector": selector}))
    };
    let unguarded = json!({"matchLabels": {"env": "prod"}});
    let untiered = json!({"matchLabels": {"env": "prod"}, "matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]});
    let invalid = json!({"matchExpressions": [{"key": "env", "operator": "In", "values": []}]});
    let promotion = |selector: &Value, behaviour: &str| {
        let spec = json!({"profileSpec": {"stopMatchingBehavior": behaviour}, "stages": [{}, {"clusterSelector": selector}]});
        with_spec(CONFIG, "ClusterPromotion", "", &spec)
    };
    let trigger = |spec: Value| with_spec(LIB, "EventTrigger", "", &spec);
    let chosen = |others: &[Value]| {
        let matching = Vec::from_iter(others.iter().chain([&reference]));
        let status = json!({"selectedClusterRefs": [reference], "matchingClusterRefs": matching});
        merged(selecting("ClusterSet", "", &production()), &json!({"status": status}))
    };
    let by_set = trigger(json!({"clusterSetRefs": ["x"]}));
    for (objects, cause, is_mended) in [
        (
            vec![profile(&json!({"clusterSelector": untiered}))],
            "matches only the pointer, and so would deploy something new",
            false,
        ),
        (vec![profile(&json!({}))], "has not deployed to the original", false),
        (vec![profile(&json!({"clusterSelector": invalid}))], "cannot be evaluated", false),
        (
            vec![promotion(&production(), "WithdrawPolicies")],
            "ClusterPromotion x would uninstall",
            true,
        ),
        (
            vec![promotion(&unguarded, "LeavePolicies")],
            "let go of the original (spec.stages.1.clusterSelector)",
            true,
        ),
        (
            vec![trigger(json!({"sourceClusterSelector": production()}))],
            "EventTrigger x would uninstall",
            true,
        ),
        (
            vec![trigger(
                json!({"destinationClusterSelector": unguarded, "stopMatchingBehavior": "LeavePolicies"}),
            )],
            "(spec.destinationClusterSelector)",
            true,
        ),
        (vec![selecting("ClusterSet", "", &unguarded)], "ClusterSet x would not let go", true),
        (
            vec![selecting("Set", "team", &production())],
            "Set team/x would not see the pointer",
            false,
        ),
        (
            vec![chosen(&[json!({"name": "spare"})])],
            "ClusterSet x would choose another cluster",
            false,
        ),
        (vec![chosen(&[]), by_set], "EventTrigger x would uninstall", true),
        (
            vec![selecting("ClusterHealthCheck", "", &unguarded)],
            "ClusterHealthCheck x would not let go",
            true,
        ),
        (
            vec![selecting("RoleRequest", "", &unguarded)],
            "RoleRequest x would match the pointer",
            true,
        ),
        (
            vec![selecting(
                "RoleRequest",
                "",
                &merged(production(), &json!({"matchLabels": {"tier": "gold"}})),
            )],
            "RoleRequest x would remove its roles",
            false,
        ),
    ] {
        setting.assert_refused("sveltos", &objects, cause, is_mended).await;
    }

    // Sveltos never passes a change of a OneTime profile on to its ClusterSummaries, and may hold
    // back any other's.
    for (mode, change, cause, is_mended) in [
        (
            "Continuous",
            json!({"spec": {"clusterProfileSpec": {"stopMatchingBehavior": "WithdrawPolicies"}}}),
            "ClusterSummary team/c would uninstall",
            true,
        ),
        (
            "OneTime",
            json!({"spec": {"clusterProfileSpec": {"stopMatchingBehavior": null}}}),
            "ClusterSummary team/c would uninstall",
            true,
        ),
        (
            "Continuous",
            json!({"status": {"featureSummaries": [{"status": "Failed"}]}}),
            "ClusterSummary team/c is failing",
            false,
        ),
    ] {
        let profile = profile(&json!({"syncMode": mode}));
        let summary =
            merged(summary(&setting.management.apply(&profile).await, &original), &change);
        setting.assert_refused("sveltos", &[profile, summary], cause, is_mended).await;
    }
    setting.assert_safe("sveltos").await;
}

#[tokio::test]
async fn templates_and_references_that_would_give_something_else_are_refused_by_name() {
    let (setting, original) = with_original().await;
    let _publisher = setting.publish("sveltos", "pointers").await;
    setting.pointer("sveltosclusters", ID).await;
    let chart = |fields: Value| profile(&json!({"helmCharts": [fields]}));
    let deploying = |kind: &str, name: &str| {
        profile(&json!({"policyRefs": [{"kind": kind, "namespace": "default", "name": name}]}))
    };
    let template = |object| annotated(object, "projectsveltos.io/template", "ok");
    let map = |name: &str, text: &str| {
        template(merged(config_map("default", name), &json!({"data": {"a": text}})))
    };
    let repository =
        template(object("source.toolkit.fluxcd.io/v1", "GitRepository", "default", "r"));
    let by_env = "m-{{ .Cluster.metadata.labels.env }}";
    for (objects, cause, is_mended) in [
        (
            vec![chart(json!({"releaseName": "{{ .Cluster.metadata.name }}"}))],
            "uses .Cluster.metadata.name, which differs on the pointer, so its Helm release would be renamed",
            false,
        ),
        (
            vec![chart(json!({"values": "a: {{ index .Cluster.metadata.labels \"tier\" }}"}))],
            "uses .Cluster.metadata.labels.tier",
            false,
        ),
        (
            vec![chart(json!({"valuesFrom": [{"kind": "Secret", "name": "v"}]}))],
            "would look in the pointer's namespace",
            true,
        ),
        (
            vec![
                deploying("ConfigMap", "m"),
                map("m", "{{ .InfrastructureProvider.spec.region }}"),
            ],
            "ConfigMap default/m uses .InfrastructureProvider.spec.region",
            false,
        ),
        (
            vec![deploying("ConfigMap", by_env), map("m-prod", "{{ .Cluster.kind }}")],
            "ConfigMap default/m-prod uses .Cluster.kind",
            false,
        ),
        (
            vec![
                deploying("Secret", "s"),
                template(secret("default", "s", &[("a", &"{{ .Cluster.spec.paused }}")])),
            ],
            "Secret default/s uses .Cluster.spec.paused",
            false,
        ),
        (
            vec![deploying("GitRepository", "r"), repository],
            "GitRepository default/r is a template that cannot be read here",
            false,
        ),
    ] {
        setting.assert_profile_refused(&original, &objects, cause, is_mended).await;
    }

    let management = &setting.management;
    management.apply(&map("m-prod", "{{ .Cluster.metadata.labels.env }}")).await;
    management
        .apply(&merged(
            config_map("default", "m-plain"),
            &json!({"data": {"a": "{{ .Cluster.kind }}"}}),
        ))
        .await;
    management
        .apply(&summary(&management.apply(&deploying("ConfigMap", by_env)).await, &original))
        .await;
    setting.assert_safe("sveltos").await;
}

#[tokio::test]
async fn what_a_bare_pointer_would_match_is_found_before_anything_is_published() {
    let (setting, _) = with_original().await;
    let management = &setting.management;
    setting.assert_refused("sveltos", &[], "The cluster has no pointer", false).await;
    let classifier = with_spec(
        LIB,
        "Classifier",
        "",
        &json!({"classifierLabels": [{"key": "tier", "value": "gold"}]}),
    );
    let check = with_spec(
        LIB,
        "ClusterHealthCheck",
        "",
        &json!({"clusterSelector": merged(production(), &json!({"matchLabels": {"env": null, "tier": "gold"}}))}),
    );
    management.apply(&check).await;
    assert!(!setting.run("sveltos").await.stdout.contains("ClusterHealthCheck"));
    management.apply(&classifier).await;
    assert_contains(
        setting.run("sveltos").await.stdout,
        "ClusterHealthCheck x matches a pointer that has no copied label",
    );
}

#[tokio::test]
async fn a_cluster_that_cannot_move_or_cannot_be_checked_is_refused() {
    let (setting, original) = with_original().await;
    let management = &setting.management;
    let _publisher = setting.publish("sveltos", "pointers").await;
    setting.pointer("sveltosclusters", ID).await;
    setting
        .assert_refused("sveltos capi/team/absent", &[], "is not one of Sveltos's own", false)
        .await;
    assert_contains(
        setting.run("sveltos -l env=dev").await.failed(),
        "Sveltos has no such cluster",
    );
    assert_contains(setting.run("argocd").await.failed(), "Argo CD has no such cluster");

    let rules = json!([{"apiGroups": ["cluster.x-k8s.io", "lib.projectsveltos.io"], "resources": ["*"], "verbs": ["*"]}]);
    management.grant("", "system:serviceaccount:team:half-blind", &rules).await;
    let token = management.token("team", "half-blind", &json!({})).await;
    let blind =
        run_beside(&Kubectl::new(&management.anonymous().with_token(&token)), "handover sveltos")
            .await;
    assert_contains(blind.failed(), "config.projectsveltos.io cannot be read: 403");

    for (change, cause) in [
        (json!({"spec": {"paused": true}}), "Cluster team/c is paused"),
        (json!({"metadata": {"labels": {HANDED_OVER: "yes"}}}), "neither pending nor true"),
    ] {
        management.patch(&original, &change).await;
        let output = setting.run("sveltos").await;
        assert!(output.code == Some(1) && output.stdout.contains(cause), "{output:#?}");
    }
}
