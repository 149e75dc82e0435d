//! It changes only what it made, and tenants cannot reach each other's pointers.

use lab::fixtures::*;

use super::*;

#[tokio::test]
async fn its_own_fields_are_repaired_and_those_of_others_stay() {
    let mut setting = Setting::new("sveltos").await;
    setting.retarget("sveltos", &json!({"originalsIgnored": true}));
    let _replica = setting.publisher.start().await;
    let id = setting.cluster("c", json!({"env": "prod"})).await;
    let made = setting.pointer("sveltos", &id).await;

    let edit = json!({
        "metadata": {"labels": {"env": "dev", "projectsveltos.io/k8s-version": "v1.34.0"}},
        "spec": {"kubeconfigKeyName": "other", "paused": true, "data": {"a": "b"}},
    });
    setting.management.patch(&made, &edit).await;
    let labels = json!({"env": "prod", "projectsveltos.io/k8s-version": "v1.34.0"});
    let repaired = setting.has_labels("sveltos", &id, labels).await;
    assert_eq!(
        repaired["spec"],
        merged(made["spec"].clone(), &json!({"paused": true, "data": {"a": "b"}}))
    );

    setting.tenant.delete(&made).await;
    setting.has_labels("sveltos", &id, json!({"env": "prod"})).await;
}

#[tokio::test]
async fn an_object_that_it_did_not_make_is_never_changed_joined_or_deleted() {
    let setting = Setting::new("sveltos").await;
    let id = setting.cluster("c", json!({})).await;
    let forecast = setting.publisher.dry_run().await.ok();
    let name = forecast.lines().nth(1).unwrap().rsplit('/').next().unwrap();
    let into = &setting.into;
    let marked = |object, target: Value, points_at: &str| {
        labelled(
            annotated(object, "fleetgate.dev/points-at", points_at),
            &json!({"fleetgate.dev/target": target}),
        )
    };
    let cluster = sveltos_cluster(into, name, &json!({}));
    let secret = sveltos_secret(into, name, &[("kubeconfig", &"theirs")]);
    // A copy under another name points at a cluster that does not exist.
    let gone = setting.tenant.id("capi", "gone");
    let copy = marked(sveltos_cluster(into, "copy", &json!({})), json!("sveltos"), &gone);
    let copy = setting.management.apply(&copy).await;

    for (foreign, other_half) in [
        (secret.clone(), &cluster),
        (cluster.clone(), &secret),
        (marked(cluster.clone(), json!(null), &id), &secret),
        (marked(cluster.clone(), json!("another"), &id), &secret),
        (marked(cluster.clone(), json!("sveltos"), &gone), &secret),
    ] {
        let stored = setting.management.apply(&foreign).await;
        let replica = setting.publisher.start().await;
        in_state(&replica, "conflict", 1).await;
        assert_eq!(writes(&replica).await, 0.0);
        assert_eq!(setting.management.stored(&foreign).await, stored);
        assert_eq!(setting.management.stored(other_half).await, Value::Null);
        replica.stop().await;
        setting.tenant.delete(&foreign).await;
    }
    assert_eq!(setting.management.stored(&copy).await, copy);
}

#[tokio::test]
async fn only_trusted_clusters_are_published_and_equal_names_do_not_collide() {
    let mut setting = Setting::new("argocd").await;
    let (rival, untrusted) = (Tenant::new().await, Tenant::new().await);
    setting.proxy.set(
        &json!({"sources": {"capi": {"namespaces": [setting.tenant.ns, rival.ns, untrusted.ns]}}}),
    );
    setting.proxy.restart().await;
    setting.publisher.folder.write("token", Proxy::OPERATOR_TOKEN);
    setting.retarget(
        "argocd",
        &json!({"sources": ["capi"], "namespaces": [setting.tenant.ns, rival.ns]}),
    );

    let long = "x".repeat(250);
    let names = ["a.b", "a-b", &format!("{long}1"), &format!("{long}2")];
    let hostile =
        json!({"fleetgate.dev/target": "other", "argocd.argoproj.io/secret-type": "repository"});
    for tenant in [&untrusted, &setting.tenant, &rival] {
        for name in names {
            tenant.apply(&labelled(capi_cluster(&tenant.ns, name), &hostile)).await;
            setting.proxy.status_when(&tenant.id("capi", name), Value::is_object).await;
        }
    }
    let other_source = setting.tenant.enrol("a-b", &"").await;
    setting.proxy.status_when(&other_source, Value::is_object).await;

    let replica = setting.publisher.start().await;
    in_state(&replica, "current", 8).await;
    for tenant in [&setting.tenant, &rival] {
        for name in names {
            let id = tenant.id("capi", name);
            let pointer = setting.pointer("argocd", &id).await;
            assert!(decoded(&pointer, "server").ends_with(&id));
            assert_eq!(pointer["metadata"]["labels"]["argocd.argoproj.io/secret-type"], "cluster");
        }
    }
    assert_eq!(setting.pointers("argocd").await.len(), 8);
}

#[tokio::test]
async fn beside_the_cluster_its_pointer_leaves_the_credential_alone_and_is_not_served() {
    let mut setting = Setting::new("sveltos").await;
    setting.into = setting.tenant.ns.clone();
    let targets = ["sveltos", "secret"]
        .map(|form| setting.target(form, &json!({"intoNamespace": "{namespace}"})));
    let id = setting.cluster("c", json!({})).await;
    let credential = object("v1", "Secret", &setting.into, "c-kubeconfig");
    let before = setting.management.stored(&credential).await;
    let _replica = setting.publisher.set(&json!({"targets": targets})).start().await;
    setting.pointer("sveltos", &id).await;
    setting.pointer("secret", &id).await;

    assert_eq!(setting.management.stored(&credential).await, before);
    let served = setting.proxy.replica().await.admin("/health").await.json();
    assert_eq!(served["items"].as_array().unwrap().len(), 1);
}
