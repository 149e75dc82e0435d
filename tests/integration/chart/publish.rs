//! The publisher's objects, and the bindings for managers.

use lab::Authority;
use lab::fixtures::{capi_cluster, cluster_profile_crd, eks_secret, object};

use super::*;
use crate::support::{assert_contains, labelled};

fn target(form: &str, into: &str, namespace: &str) -> Value {
    json!({"name": form, "form": form, "intoNamespace": into, "sources": ["capi"], "namespaces": [namespace], "copyLabels": ["env"]})
}

#[tokio::test]
async fn with_its_own_file_and_rights_the_publisher_keeps_every_form_and_can_read_no_credential() {
    let tenant = Tenant::new().await;
    let management = &tenant.fleet.management;
    management.install(&cluster_profile_crd()).await;
    let into = management.namespace("pointers").await;
    let forms = ["argocd", "sveltos", "flux", "secret", "multicluster-runtime", "clusterprofile"];
    let values = json!({
        "hostRouting": {"domain": Proxy::DOMAIN},
        "publish": {"enabled": true, "targets": forms.map(|form| target(form, &into, &tenant.ns)), "prune": {"after": "0s", "maxPerHour": 6}},
    });
    let release = Release::confined(&tenant, &values).await;
    let account = format!("{}-publish", release.name);
    release.has_rights(&into, &[]).await;
    let own =
        &release.rights(&account, &tenant.ns).await - &release.rights("nobody", &tenant.ns).await;
    assert_eq!(Vec::from_iter(own), ["use clusters capi.fleetgate.dev"]);

    let proxy = release.serve().await;
    let pod =
        release.get("/apis/apps/v1", "deployments", &account).await["spec"]["template"].take();
    let publisher = release.publisher(&proxy).await;
    let replica = publisher.start().await;

    let written = async |action: &str, at_least: f64| {
        let series = format!("fleetgate_publish_writes_total{{action=\"{action}\"");
        replica.metric_when(&series, |count| count >= at_least).await;
    };
    let cluster = capi_cluster(&tenant.ns, "c");
    tenant.apply(&eks_secret(&tenant.ns, "c", &tenant.fleet.a.admin().kubeconfig())).await;
    tenant.apply(&cluster).await;
    written("create", 7.0).await;
    tenant
        .apply(&labelled(
            cluster.clone(),
            &json!({"env": "prod", "fleetgate.dev/handed-over": "true"}),
        ))
        .await;
    written("update", 6.0).await;
    tenant.delete(&cluster).await;
    written("delete", 7.0).await;

    let enforce = "pod-security.kubernetes.io/enforce=restricted";
    let pod = merged(pod, &object("v1", "Pod", &release.name, "publisher"));
    management.apply(&pod).await;
    let warnings = release
        .tools
        .run(&format!("label --dry-run=server namespace {} {enforce}", release.name))
        .await;
    assert_eq!((warnings.code, &*warnings.stderr), (Some(0), ""));
}

#[tokio::test]
async fn it_is_off_by_default_and_its_pods_are_apart_from_the_proxys() {
    // The second is what `--reuse-values` gives after a release that had neither.
    for values in [json!({}), json!({"publish": null, "managers": null})] {
        let names = Vec::from_iter(
            rendered(&values).await.iter().map(|it| it["metadata"]["name"].to_string()),
        );
        assert!(
            names.iter().all(|name| !name.contains("publish") && !name.contains("argocd")),
            "{names:?}"
        );
    }

    let on = json!({"enabled": true, "targets": [target("argocd", "{namespace}", "*")]});
    let callers = json!({"callers": [{"namespaceSelector": {"matchLabels": {"a": "b"}}}]});
    let objects = rendered(&json!({"publish": on, "networkPolicy": callers})).await;
    let labels = &find(&objects, "Deployment", "fleetgate-publish")["spec"]["template"]["metadata"]
        ["labels"];
    let selects = |selector: &Value| {
        selector.as_object().unwrap().iter().all(|(key, value)| labels[key] == *value)
    };
    assert!(!selects(&find(&objects, "Service", "fleetgate")["spec"]["selector"]));
    assert!(selects(&find(&objects, "Service", "fleetgate-publish")["spec"]["selector"]));
    let admitted = &find(&objects, "NetworkPolicy", "fleetgate")["spec"]["ingress"][0]["from"][1];
    assert!(selects(&admitted["podSelector"]["matchLabels"]));
    assert_contains(&find(&objects, "ClusterRole", "fleetgate-publish")["rules"], "secrets");

    let pem = Authority::new().pem;
    let confined = rendered(&json!({
        "publish": on, "namespaces": ["a"],
        "tls": {"mode": "certManager"}, "caBundle": {"pem": pem, "trustManager": {"enabled": true}},
    }))
    .await;
    assert!(
        !confined
            .iter()
            .any(|it| it["kind"] == "ClusterRole" && it["metadata"]["name"] == "fleetgate-publish")
    );
    let volumes =
        &find(&confined, "Deployment", "fleetgate-publish")["spec"]["template"]["spec"]["volumes"];
    assert_eq!(
        find(&confined, "ConfigMap", text(&volumes[1]["configMap"]["name"]))["data"]["ca.crt"],
        pem
    );

    for (values, cause) in [
        (
            json!({"publish": on, "sources": {"capi": {"enabled": false}}}),
            "source capi, which is off",
        ),
        (
            json!({"publish": {"enabled": true, "targets": [target("secret", "a", "b")]}, "namespaces": ["c"]}),
            "namespace b",
        ),
        (json!({"publish": {"enabled": true}}), "needs publish.targets"),
        (json!({"publish": on, "tls": {"mode": "certManager"}}), "needs caBundle.pem"),
        (
            json!({"publish": {"enabled": true, "targets": [target("flux", "a", "b")]}}),
            "hostRouting.domain",
        ),
        (json!({"publish": {"targets": [{"name": "a", "form": "flux"}]}}), "intoNamespace"),
        (
            json!({"managers": {"flux": {"enabled": true}}, "callerRoles": {"create": false}}),
            "callerRoles",
        ),
    ] {
        assert_contains(offline("template", &values).await.failed(), cause);
    }
}

#[tokio::test]
async fn each_managers_accounts_are_bound_where_it_is_to_have_clusters() {
    let (tenant, other) = (Tenant::new().await, Tenant::new().await);
    let release = Release::new(&tenant).await;
    let on = json!({"enabled": true, "clusterNamespaces": [tenant.ns]});
    release
        .chart("install", &json!({"managers": {"sveltos": on, "argocd": on, "flux": on}}))
        .await
        .ok();
    for account in [
        "projectsveltos:addon-controller",
        "projectsveltos:sc-manager",
        "argocd:argocd-application-controller",
        "argocd:argocd-server",
        "flux-system:helm-controller",
    ] {
        let user = format!("system:serviceaccount:{account}");
        let using = json!({"namespace": tenant.ns, "group": "capi.fleetgate.dev", "resource": "clusters", "verb": "use"});
        release.management.allowed(&user, &using).await;
        let elsewhere = merged(using, &json!({"namespace": other.ns}));
        let review = json!({"spec": {"user": user, "resourceAttributes": elsewhere}});
        let answer = release
            .management
            .admin()
            .post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)
            .await;
        assert_eq!(answer.ok().json()["status"]["allowed"], false);
    }
    let narrower = merged(on, &json!({"clusterRole": format!("{}-view", release.name)}));
    release.chart("upgrade", &json!({"managers": {"flux": narrower}})).await.ok();
    let roles = format!("-n {} get rolebindings -o jsonpath={{..roleRef.name}}", tenant.ns);
    assert_eq!(release.tools.run(&roles).await.ok(), text(&narrower["clusterRole"]));

    let fleet_wide = rendered(&json!({"managers": {"sveltos": {"enabled": true}}})).await;
    assert_eq!(
        list(&find(&fleet_wide, "ClusterRoleBinding", "fleetgate-sveltos")["subjects"]).len(),
        10
    );
}
