//! An upgrade from what users of the first release have stored.

use std::path::PathBuf;

use lab::fixtures::{
    self, argocd_secret, capi_cluster, eks_secret, sveltos_cluster, sveltos_secret,
};
use lab::{Client, until};

use super::*;
use crate::support::{assert_contains, fleetgate};

fn fixture(name: &str) -> PathBuf {
    repository().join("tests/fixtures/410f808").join(name)
}

/// Stores the registered Secret, and makes the account that it names.
async fn register(tenant: &Tenant) -> Value {
    let cluster = &tenant.fleet.b;
    let account = format!("fleetgate.{}.edge", tenant.ns);
    let token = cluster.token("kube-system", &account, &json!({"expirationSeconds": 600})).await;
    let all = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    cluster.grant("", &format!("system:serviceaccount:kube-system:{account}"), &all).await;
    let secret = std::fs::read_to_string(fixture("registered.yaml"))
        .unwrap()
        .replace("${NAMESPACE}", &tenant.ns)
        .replace("${UID}", &cluster.uid().await)
        .replace("${TOKEN}", &token)
        .replace("${CA}", &fixtures::base64(&cluster.ca.pem))
        .replace("${SERVER}", &cluster.admin().url());
    tenant.fleet.management.apply(&serde_saphyr::from_str(&secret).unwrap()).await
}

#[tokio::test]
async fn an_upgrade_keeps_the_ca_and_serves_every_cluster() {
    let tenant = Tenant::new().await;
    let ns = &tenant.ns;
    let managed = &tenant.fleet.a;
    let kubeconfig = managed.admin().kubeconfig();
    let argocd = json!({"bearerToken": managed.admin().token, "tlsClientConfig": {"caData": fixtures::base64(&managed.ca.pem)}});
    for object in [
        capi_cluster(ns, "c"),
        eks_secret(ns, "c", &kubeconfig),
        sveltos_cluster(ns, "s", &json!({})),
        sveltos_secret(ns, "s", &[("kubeconfig", &kubeconfig)]),
        argocd_secret(ns, "a", &managed.admin().url(), &argocd),
    ] {
        tenant.apply(&object).await;
    }
    let registered = register(&tenant).await;

    let release = Release::new(&tenant).await;
    let values = json!({
        "namespaces": [ns], "caBundle": {"namespaces": [ns]}, "register": {"namespaces": [ns]},
        "config": {"upstream": {"allowLoopback": true}, "credentials": {"renewWithin": "2s"}},
    });
    release.tools.home.write("values.json", values.to_string());
    release
        .helm("install", &format!("{} -f values.json", fixture("fleetgate-0.1.0.tgz").display()))
        .await
        .ok();
    let token = release.caller(&tenant, "view").await;
    let trust = async || {
        (release.bundle(ns).await, release.secret("-ca-1").await, release.secret("-tls").await)
    };
    let before = trust().await;

    // Today's binary meets the old configuration first, as when only the image is changed. With
    // `--reuse-values`, today's templates get the old defaults.
    for (action, arguments) in [
        ("status", ""),
        ("upgrade", "deploy/helm/fleetgate --reuse-values"),
        ("upgrade", "deploy/helm/fleetgate -f values.json"),
        ("rollback", "1"),
    ] {
        release
            .tools
            .helm(format!("{action} {0} -n {0} {arguments}", release.name).trim())
            .await
            .ok();
        assert_eq!(trust().await, before, "{action} {arguments}");
        let proxy = release.serve().await;
        let caller = Client::new(proxy.address, &before.0).with_token(&token);
        for (source, name, cluster) in [
            ("capi", "c", managed),
            ("sveltos", "s", managed),
            ("argocd", "a", managed),
            ("secret", "edge", &tenant.fleet.b),
        ] {
            let answer = caller
                .cluster(&tenant.id(source, name))
                .get("/api/v1/namespaces/kube-system")
                .await;
            assert_eq!(answer.ok().json()["metadata"]["uid"], cluster.uid().await);
        }
        let stored = async || tenant.fleet.management.stored(&registered).await;
        until("the registered token to be renewed", async || {
            stored().await["data"]["token"] != registered["data"]["token"]
        })
        .await;
        assert_eq!(stored().await["data"]["value"], registered["data"]["value"]);
    }
}

/// During a roll, an old pod that restarts reads the new configuration, and it refuses any key that
/// it does not know.
#[tokio::test]
async fn unchanged_values_give_the_configuration_that_the_released_chart_gave() {
    let values = json!({"namespaces": ["a"], "hostRouting": {"domain": "fleet.example"}});
    let chart = fixture("fleetgate-0.1.0.tgz");
    let released = offline_on(chart.to_str().unwrap(), "template fleetgate", &values).await.ok();
    let configuration =
        |objects: Vec<Value>| find(&objects, "ConfigMap", "fleetgate")["data"].clone();
    assert_eq!(
        configuration(rendered(&values).await),
        configuration(serde_saphyr::from_str_multiple(&released).unwrap())
    );
}

#[tokio::test]
async fn the_released_configurations_are_still_valid() {
    for name in ["fleetgate", "minted", "other-managers", "standalone"] {
        let file = fixture(&format!("config/{name}.yaml"));
        let checked = fleetgate(&["check", "-"], std::fs::read(file).unwrap()).await;
        assert_contains(&checked.stderr, "is a valid configuration");
        checked.ok();
    }
}
