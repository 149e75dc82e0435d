//! Each form leads to its cluster, and follows it.

use lab::fixtures::*;
use lab::{Authority, ForwardProxy, Kubectl, Proxy, run};

use super::*;

const FORMS: [&str; 6] =
    ["argocd", "sveltos", "flux", "secret", "multicluster-runtime", "clusterprofile"];

/// The UID of the cluster that a kubeconfig leads to. A forward proxy takes the place of wildcard DNS.
async fn reached(proxy: &Proxy, kubeconfig: &str) -> String {
    let dns = ForwardProxy::to(proxy.address, None).await;
    let user = Kubectl::new(&proxy.anonymous());
    user.home.write("kubeconfig", kubeconfig);
    let mut kubectl = user.command("kubectl");
    kubectl.env("HTTPS_PROXY", dns.url());
    kubectl.args(["get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}"]);
    run(kubectl, "").await.ok()
}

#[tokio::test]
async fn every_form_leads_to_a_new_cluster_and_follows_its_labels_and_the_ca() {
    let mut setting = Setting::new("secret").await;
    setting.management.install(&cluster_profile_crd()).await;
    let token = setting.tenant.caller("reader", &everything()).await;
    let token_file = setting.publisher.folder.write("reader", &token);
    let settings = json!({"tokenFile": token_file, "originalsIgnored": true});
    let targets = FORMS.map(|form| setting.target(form, &settings));
    let replica = setting.publisher.set(&json!({"targets": targets})).start().await;
    let id = setting.cluster("prod", json!({"env": "prod", "owner": "ann"})).await;
    in_state(&replica, "current", 6).await;

    let Setting { proxy, management, into, .. } = &setting;
    let sveltos = setting.pointer("sveltos", &id).await["spec"].take();
    let beside = object("v1", "Secret", into, sveltos["kubeconfigName"].as_str().unwrap());
    let argo = setting.pointer("argocd", &id).await;
    let argo_config: Value = serde_json::from_str(&decoded(&argo, "config")).unwrap();
    let flux = setting.pointer("flux", &id).await["data"].take();
    let is_healthy = |profile: &Value| profile["status"]["conditions"][0]["status"] == "True";
    let profile = setting.pointer_when("clusterprofile", &id, is_healthy).await["status"].take();
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": BINARY, "args": ["token", "--file", token_file]}});
    let with = |cluster: &Value, user: &Value| {
        let mut config = kubeconfig("", "", user);
        config["clusters"][0]["cluster"] = cluster.clone();
        config.to_string()
    };
    let uid = setting.tenant.fleet.a.uid().await;
    for kubeconfig in [
        decoded(&setting.pointer("secret", &id).await, "value"),
        decoded(&setting.pointer("multicluster-runtime", &id).await, "kubeconfig"),
        decoded(&management.stored(&beside).await, sveltos["kubeconfigKeyName"].as_str().unwrap()),
        with(
            &json!({"server": decoded(&argo, "server"), "certificate-authority-data": argo_config["tlsClientConfig"]["caData"]}),
            &json!({"exec": argo_config["execProviderConfig"]}),
        ),
        with(
            &json!({"server": flux["address"], "certificate-authority-data": base64(flux["ca.crt"].as_str().unwrap())}),
            &json!({"token": token}),
        ),
        with(&profile["accessProviders"][0]["cluster"], &plugin),
    ] {
        assert_eq!(reached(proxy, &kubeconfig).await, uid);
    }

    setting.cluster("prod", json!({"region": "eu", "owner": "ann"})).await;
    for form in FORMS {
        let pointer =
            setting.pointer_when(form, &id, |it| it["metadata"]["labels"]["region"] == "eu").await;
        let labels = &pointer["metadata"]["labels"];
        assert!(labels["env"].is_null() && labels["owner"].is_null(), "{labels}");
        assert_eq!(pointer["metadata"]["annotations"]["fleetgate.dev/ignore"], "true");
    }

    // A bundle that cannot be read is not published, and a key beside the certificates never is.
    let next = Authority::new();
    let bundle = format!("{}\n{}", proxy.ca().pem, next.pem);
    setting.publisher.folder.write("ca.crt", "");
    replica.metric_when("fleetgate_publish_watch_up{watch=\"proxy.caFile\"}", |up| up == 0.0).await;
    assert_eq!(setting.pointer("flux", &id).await["data"]["ca.crt"], proxy.ca().pem);
    setting.publisher.folder.write("ca.crt", format!("{bundle}{}", next.key()));
    setting.pointer_when("flux", &id, |it| it["data"]["ca.crt"] == bundle).await;
    let has_bundle = |it: &Value| decoded(it, "config").contains(&base64(&bundle));
    setting.pointer_when("argocd", &id, has_bundle).await;
    let has_bundle = |it: &Value| it["status"].to_string().contains(&base64(&bundle));
    setting.pointer_when("clusterprofile", &id, has_bundle).await;
}

#[tokio::test]
async fn nothing_is_written_through_a_rotation_and_restarts() {
    let mut setting = Setting::new("secret").await;
    setting.management.install(&cluster_profile_crd()).await;
    let targets = FORMS.map(|form| setting.target(form, &json!({"originalsIgnored": true})));
    let id = setting.cluster("prod", json!({"env": "prod"})).await;
    setting.proxy.healthy(&id).await;
    let first = setting.publisher.set(&json!({"targets": targets})).start().await;
    in_state(&first, "current", 6).await;
    first.stop().await;

    let replica = setting.publisher.start().await;
    in_state(&replica, "current", 6).await;
    let rotated = setting.tenant.fleet.a.admin_account().await.0.kubeconfig();
    setting.tenant.apply(&eks_secret(&setting.tenant.ns, "prod", &rotated)).await;
    setting.proxy.status_when(&id, |status| status["credential"]["rotatedAt"].is_string()).await;
    setting.proxy.stop().await;
    in_state(&replica, "stale", 6).await;
    setting.proxy.start_again().await;
    in_state(&replica, "current", 6).await;
    assert_eq!(writes(&replica).await, 0.0);
}

#[tokio::test]
async fn restrictions_follow_the_original_and_stay_while_they_are_unknown() {
    let setting = Setting::new("argocd").await;
    let replica = setting.publisher.start().await;
    let plain =
        argocd_secret(&setting.tenant.ns, "c", "https://api.invalid", &json!({"bearerToken": "t"}));
    let id = setting.tenant.id("argocd", "c");
    let emptied = merged(plain.clone(), &json!({"data": null}));
    setting.tenant.apply(&emptied).await;
    in_state(&replica, "failed", 1).await;
    assert_eq!(writes(&replica).await, 0.0);

    setting
        .tenant
        .apply(&merged(plain.clone(), &json!({"data": {"project": base64("shop")}})))
        .await;
    assert_eq!(decoded(&setting.pointer("argocd", &id).await, "project"), "shop");
    let labels = json!({"env": "prod", "fleetgate.dev/handed-over": "true"});
    setting.tenant.apply(&emptied).await;
    setting.proxy.status_when(&id, |status| status["restrictions"].is_null()).await;
    setting.tenant.apply(&labelled(emptied, &labels)).await;
    assert_eq!(
        decoded(&setting.has_labels("argocd", &id, json!({"env": "prod"})).await, "project"),
        "shop"
    );

    setting.tenant.apply(&plain).await;
    setting.pointer_when("argocd", &id, |pointer| pointer["data"]["project"].is_null()).await;
}

#[tokio::test]
async fn a_pause_follows_the_original_unless_sveltos_keeps_a_window() {
    let setting = Setting::new("sveltos").await;
    let _replica = setting.publisher.start().await;
    let id = setting.tenant.id("sveltos", "c");
    let original = async |spec: Value| {
        setting.tenant.apply(&sveltos_cluster(&setting.tenant.ns, "c", &spec)).await
    };
    let window = |from| json!({"from": from, "to": "0 9 * * *"});

    original(json!({"paused": true, "activeWindow": window("0 1 * * *")})).await;
    let pointer = setting.pointer("sveltos", &id).await;
    assert_eq!(pointer["spec"]["paused"], true);
    setting.management.patch(&pointer, &json!({"spec": {"paused": false}})).await;
    original(json!({"paused": true, "activeWindow": window("0 2 * * *")})).await;
    let has_moved = |it: &Value| it["spec"]["activeWindow"]["from"] == "0 2 * * *";
    assert_eq!(setting.pointer_when("sveltos", &id, has_moved).await["spec"]["paused"], false);

    original(json!({"paused": true})).await;
    setting
        .pointer_when("sveltos", &id, |it| {
            it["spec"]["paused"] == true && it["spec"]["activeWindow"].is_null()
        })
        .await;
    original(json!({})).await;
    setting.pointer_when("sveltos", &id, |it| it["spec"]["paused"].is_null()).await;

    // The pause that Sveltos made for a window ends with that window.
    original(json!({"activeWindow": window("0 2 * * *")})).await;
    setting.pointer_when("sveltos", &id, has_moved).await;
    setting.management.patch(&pointer, &json!({"spec": {"paused": true}})).await;
    original(json!({})).await;
    setting.pointer_when("sveltos", &id, |it| it["spec"].as_object().unwrap().len() == 2).await;
}

#[tokio::test]
async fn argo_cds_pause_and_the_overrides_of_sveltoss_agents_follow_the_original() {
    let mut setting = Setting::new("argocd").await;
    let targets = ["argocd", "sveltos"].map(|form| setting.target(form, &json!({})));
    let _replica = setting.publisher.set(&json!({"targets": targets})).start().await;
    let ns = &setting.tenant.ns;
    let argo =
        ("argocd", argocd_secret(ns, "c", "https://api.invalid", &json!({"bearerToken": "t"})));
    let (capi, sveltos) =
        (("capi", capi_cluster(ns, "c")), ("sveltos", sveltos_cluster(ns, "c", &json!({}))));
    let pause = "argocd.argoproj.io/skip-reconcile";
    let [agent, drift] = ["sveltosagent", "driftdetection"]
        .map(|it| format!("{it}.projectsveltos.io/config-override-ref"));
    for ((source, original), key, value, expected) in [
        (&argo, pause, "True", json!("true")),
        (&argo, pause, "yes", Value::Null),
        (&argo, pause, "1", json!("true")),
        (&capi, &agent, "mirror", json!(format!("{ns}/mirror"))),
        (&capi, &agent, "", Value::Null),
        (&sveltos, &drift, "/mirror", json!(format!("{ns}/mirror"))),
        (&sveltos, &drift, "platform/mirror", json!("platform/mirror")),
    ] {
        setting.tenant.apply(&annotated(original.clone(), key, value)).await;
        let form = if *source == "argocd" { "argocd" } else { "sveltos" };
        let repeats = |it: &Value| it.is_object() && it["metadata"]["annotations"][key] == expected;
        setting.pointer_when(form, &setting.tenant.id(source, "c"), repeats).await;
    }
}

#[tokio::test]
async fn a_target_that_cannot_be_written_harms_no_other_and_recovers() {
    let mut setting = Setting::new("secret").await;
    let missing = format!("{}-later", setting.into);
    let targets = [
        setting.target("flux", &json!({"intoNamespace": missing})),
        setting.target("secret", &json!({})),
    ];
    let replica = setting.publisher.set(&json!({"targets": targets})).start().await;
    let id = setting.cluster("prod", json!({})).await;
    setting.pointer("secret", &id).await;
    in_state(&replica, "failed", 1).await;
    assert_contains(replica.process.log(), &missing);

    setting.tenant.apply(&object("v1", "Namespace", "", &missing)).await;
    in_state(&replica, "current", 2).await;
}
