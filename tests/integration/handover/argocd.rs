//! Each set-up of Argo CD's that a hand-over would harm.

use super::*;

const ARGO: &str = "argoproj.io/v1alpha1";
const SERVER: &str = "https://api.invalid";

/// An ApplicationSet that is safe to move, unless `change` makes it otherwise.
fn set(change: &Value) -> Value {
    let spec = json!({
        "generators": [{"clusters": {"selector": production()}}],
        "syncPolicy": {"preserveResourcesOnDeletion": true},
        "template": {
            "metadata": {"name": "on-{{name}}"},
            "spec": {"destination": {"server": "{{server}}"}, "source": {"path": "{{metadata.labels.env}}"}},
        },
    });
    with_spec(ARGO, "ApplicationSet", "team", &merged(spec, change))
}

fn application(change: &Value) -> Value {
    let spec = json!({"project": "x", "destination": {"server": SERVER, "namespace": "web"}, "source": {"path": "prod"}});
    let usual = merged(
        with_spec(ARGO, "Application", "team", &spec),
        &json!({"status": {"sourceType": "Directory"}}),
    );
    merged(usual, change)
}

#[tokio::test]
async fn whatever_would_delete_deploy_twice_or_be_left_behind_is_refused_by_name() {
    let kinds =
        ["Application", "ApplicationSet", "AppProject"].map(|kind| (ARGO, kind, "Namespaced"));
    let setting = Setting::new(&kinds).await;
    let management = &setting.management;
    let original = labelled(
        argocd_secret("team", "c", SERVER, &json!({})),
        &json!({"env": "prod", "tier": "gold"}),
    );
    management.apply(&annotated(original, "region", "eu")).await;
    let _publisher = setting.publish("argocd", "team").await;
    setting.pointer("secrets", "argocd/team/c").await;

    let generating = |generator: Value| set(&json!({"generators": [generator]}));
    let clusters = json!({"clusters": {"selector": production()}});
    let unguarded = json!({"clusters": {"selector": {"matchLabels": {"env": "prod"}}}});
    let source = |source: Value| set(&json!({"template": {"spec": {"source": source}}}));
    let finalizers =
        json!({"metadata": {"finalizers": ["resources-finalizer.argocd.argoproj.io/background"]}});
    let by_name = json!({"spec": {"destination": {"server": null, "name": "Free Text"}}});
    for (object, cause, is_mended) in [
        (
            set(&json!({"syncPolicy": null})),
            "ApplicationSet team/x would delete what it has deployed",
            true,
        ),
        (set(&json!({"template": finalizers})), "its template has a finalizer", true),
        (
            set(&json!({"syncPolicy": {"applicationsSync": "create-update"}})),
            "deletes no Application",
            true,
        ),
        (generating(unguarded.clone()), "would not let go of the original", true),
        (
            generating(
                json!({"matrix": {"generators": [{"git": {}}, {"merge": {"generators": [unguarded]}}]}}),
            ),
            "(spec.generators.0.matrix.generators.1.merge.generators.0.clusters.selector)",
            true,
        ),
        (generating(json!({"clusters": {}})), "matches a pointer that has no copied label", false),
        (
            generating(
                json!({"clusters": {"selector": {"matchLabels": {"env": "{{path.basename}}"}}}}),
            ),
            "cannot be evaluated",
            false,
        ),
        (
            generating(merged(
                clusters.clone(),
                &json!({"clusters": {"selector": {"matchLabels": {"tier": "gold"}}}}),
            )),
            "would not match the pointer, which differs in tier",
            false,
        ),
        (
            generating(json!({"merge": {"mergeKeys": ["server"], "generators": [clusters]}})),
            "uses server",
            false,
        ),
        (
            generating(merged(
                clusters.clone(),
                &json!({"selector": {"matchLabels": {"name": "c"}}}),
            )),
            "uses name",
            false,
        ),
        (
            source(json!({"path": "clusters/{{ .name }}"})),
            "uses name, which differs on the pointer (spec.template.spec.source.path)",
            false,
        ),
        (
            source(json!({"path": "{{metadata.annotations.region}}"})),
            "uses metadata.annotations.region",
            false,
        ),
        (
            source(json!({"helm": {"releaseName": "{{nameNormalized}}"}})),
            "so its Helm release would be renamed",
            false,
        ),
        (application(&json!({})), "Application team/x names the original", true),
        (application(&by_name), "Application team/x names the original", true),
    ] {
        setting.assert_refused("argocd", &[object], cause, is_mended).await;
    }

    let project = with_spec(
        ARGO,
        "AppProject",
        "team",
        &json!({"destinations": [{"server": "https://*.invalid", "namespace": "*"}]}),
    );
    let hooked = json!({"metadata": {"finalizers": ["post-delete-finalizer.argocd.argoproj.io"]}});
    for (set, change, others, cause, is_mended) in [
        (
            set(&json!({})),
            json!({"status": {"sourceType": "Helm"}}),
            vec![],
            "would rename a Helm release",
            false,
        ),
        (set(&json!({})), json!({"status": null}), vec![], "may be a Helm chart", false),
        (
            set(&json!({})),
            json!({}),
            vec![project],
            "AppProject team/x does not allow the pointer",
            true,
        ),
        (
            generating(json!({"list": {}})),
            json!({}),
            vec![],
            "change the generator of Application team/x",
            false,
        ),
        (
            set(&json!({})),
            merged(
                hooked.clone(),
                &json!({"spec": {"destination": {"server": "https://kubernetes.default.svc"}}}),
            ),
            vec![],
            "Application team/x has the finalizer post-delete",
            false,
        ),
        (
            set(&json!({})),
            hooked,
            vec![],
            "Application team/x has the finalizer post-delete",
            false,
        ),
    ] {
        let generated = owned_by(application(&change), &management.apply(&set).await);
        setting
            .assert_refused("argocd", &[vec![set, generated], others].concat(), cause, is_mended)
            .await;
    }
    management.patch(&application(&json!({})), &json!({"metadata": {"finalizers": null}})).await;

    // Another installation's objects do not count, and a release with a name of its own keeps it.
    let settings = labelled(
        config_map("pointers", "argocd-cm"),
        &json!({"app.kubernetes.io/part-of": "argocd"}),
    );
    management.apply(&settings).await;
    management.apply(&application(&json!({"metadata": {"namespace": "pointers"}}))).await;
    let named = json!({"spec": {"source": {"helm": {"releaseName": "web"}}}, "status": {"sourceType": "Helm"}});
    management
        .apply(&owned_by(application(&named), &management.apply(&set(&json!({}))).await))
        .await;
    setting.assert_safe("argocd").await;
}
