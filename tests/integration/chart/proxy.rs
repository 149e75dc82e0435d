//! The proxy's own objects.

use lab::fixtures::{object, secret};
use lab::{Authority, Client, until};

use super::*;
use crate::support::assert_contains;

#[tokio::test]
async fn the_chart_lints() {
    let on = json!({"enabled": true});
    let options = json!({
        "tls": {"mode": "certManager"},
        "autoscaling": on, "serviceMonitor": on, "prometheusRule": on, "dashboard": on,
    });
    for values in [json!({}), options] {
        offline_on("fleetgate", "lint --strict", &with_namespaces(&values)).await.ok();
    }
}

#[tokio::test]
async fn bad_values_are_refused_by_name() {
    let off = json!({"enabled": false});
    let key = Authority::new().key();
    let schema = [
        (json!({"replicaCount": 3}), "replicaCount"),
        (json!({"threads": 0}), "threads"),
        (json!({"sources": {"capi": {"namespace": "a"}}}), "namespace"),
        (json!({"namespaces": ["team-*"]}), "namespaces"),
        (json!({"caBundle": {"namespaces": ["*"]}}), "namespaces"),
        (json!({"tls": {"mode": "none"}}), "mode"),
        (json!({"hostRouting": {"domain": "*.example.internal"}}), "domain"),
        (json!({"config": {"shutdown": {"timeout": "1h"}}}), "shutdown"),
        (json!({"caBundle": {"pem": key}}), "pem"),
        (json!({"callerRoles": {"extraViewResources": ["*"]}}), "extraViewResources"),
        (json!({"callerRoles": {"extraViewResources": ["secrets"]}}), "extraViewResources"),
    ];
    for (values, name) in schema {
        let error = offline("template", &values).await.failed();
        assert_contains(error.split_once("of the schema").unwrap().1, name);
    }
    let contradictions = [
        (json!({"shutdown": {"drainSeconds": 21}}), "longer than shutdown.timeoutSeconds"),
        (json!({"sources": {"capi": off, "sveltos": null, "argocd": off, "secret": off}}), "off"),
        (json!({"namespaces": ["a"], "sources": {"capi": {"namespaces": ["b"]}}}), "namespace b"),
        (json!({"tls": {"mode": "certManager", "signer": 2}}), "not among tls.authorities"),
        (json!({"tls": {"mode": "existingSecret"}}), "needs tls.existingSecret"),
        (json!({"tls": {"mode": "certManager"}, "caBundle": {"namespaces": ["a"]}}), ".pem"),
        (json!({"prometheusRule": {"enabled": true, "disabled": ["Typo"]}}), "Typo"),
    ];
    for (values, cause) in contradictions {
        assert_contains(offline("template", &values).await.failed(), cause);
    }
}

#[tokio::test]
async fn upgrades_and_rollbacks_keep_the_ca_and_roll_the_pods_only_for_a_new_configuration() {
    let tenant = Tenant::new().await;
    let release = Release::confined(&tenant, &json!({})).await;
    let state = async || {
        let trust = (release.secret("-ca-1").await, release.bundle(&tenant.ns).await);
        (trust, release.secret("-tls").await, release.pod().await)
    };
    let upgrade = async |values| release.chart("upgrade --reuse-values", &values).await.ok();
    let installed = state().await;

    upgrade(json!({"autoscaling": {"enabled": true}, "dashboard": {"enabled": true}})).await;
    assert_eq!(state().await, installed);

    upgrade(json!({"hostRouting": {"domain": "clusters.example.internal"}})).await;
    let (trust, serving, pod) = state().await;
    assert_eq!(trust, installed.0);
    assert_ne!(pod, installed.2);
    release.tools.home.write("ca.crt", &trust.1);
    let mut verify = release.tools.command("openssl");
    verify.args(["verify", "-x509_strict", "-CAfile", "ca.crt"]);
    verify.args(["-verify_hostname", "prod-1.clusters.example.internal"]);
    lab::run(verify, decoded(&serving["tls.crt"])).await.ok();

    release.helm("rollback", "1").await.ok();
    assert_eq!(state().await, installed);
}

#[tokio::test]
async fn the_pod_is_restricted_and_has_time_to_drain_and_no_key_of_the_ca() {
    let tenant = Tenant::new().await;
    let values = json!({"shutdown": {"delaySeconds": 30, "timeoutSeconds": 300}});
    let release = Release::confined(&tenant, &values).await;
    let enforce = "pod-security.kubernetes.io/enforce=restricted";
    release.tools.run(&format!("label namespace {} {enforce}", release.name)).await.ok();

    let pod = merged(release.pod().await, &object("v1", "Pod", &release.name, "replica"));
    let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", release.name);
    let admit = async |pod| release.management.admin().post(&path, pod).await;
    let lax = merged(pod.clone(), &json!({"spec": {"securityContext": null}}));
    until("the profile to be enforced", async || admit(&lax).await.code == 403).await;
    admit(&pod).await.ok();

    assert!(pod["spec"]["terminationGracePeriodSeconds"].as_u64() > Some(30 + 300 + 2));
    let ca_key = decoded(&release.secret("-ca-1").await["tls.key"]);
    assert!(release.mounted().await.iter().all(|(_, content)| !content.contains(ca_key.trim())));
}

#[tokio::test]
async fn its_rights_are_those_of_the_enabled_sources() {
    let tenant = Tenant::new().await;
    let release = Release::new(&tenant).await;
    release.chart("install", &json!({})).await.ok();
    release.has_rights(&tenant.ns, &[SECRETS, EVENTS, LOCKS, CAPI, SVELTOS]).await;

    let narrower = json!({"sources": {"capi": {"enabled": false}}, "events": {"enabled": false}, "locks": {"enabled": false}});
    release.chart("upgrade", &narrower).await.ok();
    release.has_rights(&tenant.ns, &[SECRETS, SVELTOS]).await;

    let file = json!([{"name": "edge", "path": "/etc/edge"}]);
    let sources =
        json!({"capi": null, "sveltos": null, "argocd": null, "secret": null, "file": file});
    release.chart("upgrade", &json!({"sources": sources})).await.ok();
    release.has_rights(&tenant.ns, &[]).await;
}

#[tokio::test]
async fn confined_to_namespaces_it_has_no_rights_elsewhere() {
    let a = Tenant::new().await;
    let b = Tenant::new().await;
    let seeds = Tenant::new().await;
    let values = json!({"namespaces": [a.ns, b.ns], "sources": {"capi": {"namespaces": [b.ns]}}});
    let release = Release::confined(&a, &values).await;
    release.has_rights(&a.ns, &[SECRETS, EVENTS, LOCKS, SVELTOS]).await;
    release.has_rights(&b.ns, &[SECRETS, EVENTS, LOCKS, SVELTOS, CAPI]).await;
    release.has_rights(&release.name, &[EVENTS, LOCKS]).await;
    release.has_rights("default", &[]).await;

    let kubermatic =
        json!({"enabled": true, "namespaces": [a.ns], "seedSecretNamespaces": [seeds.ns]});
    let sources = json!({"capi": null, "sveltos": null, "argocd": null, "secret": null, "kubermatic": kubermatic});
    release.chart("upgrade", &json!({"sources": sources})).await.ok();
    release.has_rights(&a.ns, &[KUBERMATIC, SECRETS, EVENTS, LOCKS, SEEDS]).await;
    release.has_rights(&b.ns, &[KUBERMATIC]).await;
    release.has_rights(&seeds.ns, &[KUBERMATIC, SECRETS]).await;
    release.has_rights("default", &[KUBERMATIC, EVENTS]).await;
}

#[tokio::test]
async fn the_binary_serves_each_ready_made_role_what_its_name_says() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("a", &tenant.fleet.a.admin().kubeconfig()).await;
    let release = Release::confined(&tenant, &json!({})).await;
    let proxy = release.serve().await;
    let anonymous = Client::new(proxy.address, &release.bundle(&tenant.ns).await).cluster(&id);
    let write = format!("{}?dryRun=All", config_maps("default"));

    for (role, expected) in [
        ("use", [200, 403, 403, 403]),
        ("view", [200, 200, 403, 403]),
        ("view-with-secrets", [200, 200, 200, 403]),
        ("admin", [200, 200, 200, 201]),
    ] {
        let caller = anonymous.with_token(&release.caller(&tenant, role).await);
        let answers = [
            caller.get("/version").await,
            caller.get("/apis/apps/v1/namespaces/default/deployments").await,
            caller.get("/api/v1/namespaces/default/secrets").await,
            caller.post(&write, &json!({"metadata": {"name": tenant.ns}})).await,
        ];
        assert_eq!(answers.map(|answer| answer.code), expected, "{role}");
        let path = format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/{}", release.name);
        let role = release.management.admin().get(&format!("{path}-{role}")).await.ok();
        assert!(!role.text().contains("aggregate-to"));
    }
}

#[tokio::test]
async fn the_documented_replacement_of_the_ca_cuts_off_no_caller() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("a", &tenant.fleet.a.admin().kubeconfig()).await;
    let release = Release::confined(&tenant, &json!({})).await;
    let mut proxy = release.serve().await;
    let token = release.caller(&tenant, "use").await;
    let client = |proxy: &Proxy, bundle: &str| {
        Client::new(proxy.address, bundle).with_token(&token).cluster(&id)
    };
    let first = release.bundle(&tenant.ns).await;

    let hasty = json!({"tls": {"authorities": [1, 2], "signer": 2}});
    assert_contains(release.chart("upgrade", &hasty).await.failed(), "do not trust CA 2 yet");

    let guide = std::fs::read_to_string(repository().join("docs/guides/operate.md")).unwrap();
    let section =
        guide.split("\n## ").find(|section| section.starts_with("Replace the CA")).unwrap();
    let mut bundle = first.clone();
    for step in guides::page::blocks(section).iter().filter(|block| block.language == "yaml") {
        release
            .chart("upgrade --reuse-values", &serde_saphyr::from_str(&step.text).unwrap())
            .await
            .ok();
        // Replicas and callers pick up each step in any order, so try every mix of old and new.
        let new_proxy = release.serve().await;
        let new_bundle = release.bundle(&tenant.ns).await;
        for (proxy, bundle) in
            [(&proxy, &new_bundle), (&new_proxy, &bundle), (&new_proxy, &new_bundle)]
        {
            client(proxy, bundle).get("/version").await.ok();
        }
        proxy = new_proxy;
        bundle = new_bundle;
    }
    assert!(!bundle.contains(first.trim()));
    assert_contains(client(&proxy, &first).connect().await.unwrap_err(), "UnknownIssuer");
}

#[tokio::test]
async fn an_existing_certificate_a_file_source_and_a_token_file_can_be_mounted() {
    let tenant = Tenant::new().await;
    let release = Release::new(&tenant).await;
    let ca = Authority::new();
    let serving = ca.server();
    let kubeconfig = tenant.fleet.a.admin().kubeconfig();
    let own: [(_, &dyn ToString); 4] = [
        ("tls.crt", &serving.certificate),
        ("tls.key", &serving.key),
        ("tokens.csv", &"sesame,operator,1,operators"),
        ("edge", &kubeconfig),
    ];
    tenant.apply(&secret(&release.name, "own", &own)).await;
    let items = ["tokens.csv", "edge"].map(|key| json!({"key": key, "path": key}));
    let values = json!({
        "namespaces": [tenant.ns],
        "tls": {"mode": "existingSecret", "existingSecret": "own"},
        "caBundle": {"pem": ca.pem, "namespaces": [tenant.ns]},
        "sources": {"file": [{"name": "edge", "path": "/etc/own/edge"}]},
        "config": {
            "authentication": {"tokenFile": "/etc/own/tokens.csv"},
            "authorization": {"allowGroups": ["operators"]},
        },
        "extraVolumes": [{"name": "own", "secret": {"secretName": "own", "items": items}}],
        "extraVolumeMounts": [{"name": "own", "mountPath": "/etc/own"}],
    });
    release.chart("install", &values).await.ok();

    let proxy = release.serve().await;
    let client = Client::new(proxy.address, &release.bundle(&tenant.ns).await);
    client.with_token("sesame").cluster("file/default/edge").get("/api").await.ok();
}

#[tokio::test]
async fn cert_manager_is_asked_for_a_certificate_under_a_separate_ca() {
    let pem = Authority::new().pem;
    let values = json!({
        "tls": {"mode": "certManager", "authorities": [1, 2], "signer": 2},
        "hostRouting": {"domain": "clusters.example.internal"},
        "caBundle": {"pem": pem, "trustManager": {"enabled": true}},
    });
    let objects = rendered(&values).await;
    let spec = |kind, name: &str| &find(&objects, kind, name)["spec"];
    let serving = spec("Certificate", "fleetgate");
    let issuer = spec("Issuer", text(&serving["issuerRef"]["name"]));
    let ca = spec("Certificate", "fleetgate-issued-ca-2");
    assert_eq!((&ca["secretName"], &ca["isCA"]), (&issuer["ca"]["secretName"], &json!(true)));
    assert!(spec("Issuer", text(&ca["issuerRef"]["name"]))["selfSigned"].is_object());
    assert_contains(&serving["dnsNames"], "\"*.clusters.example.internal\"");
    let volumes = &spec("Deployment", "fleetgate")["template"]["spec"]["volumes"];
    assert_eq!(volumes[1]["secret"]["secretName"], serving["secretName"]);
    assert_eq!(spec("Bundle", "fleetgate-ca")["sources"][0]["inLine"], pem);

    let own = json!({"name": "own", "kind": "ClusterIssuer"});
    let objects =
        rendered(&merged(values, &json!({"tls": {"certManager": {"issuerRef": own}}}))).await;
    assert_eq!(find(&objects, "Certificate", "fleetgate")["spec"]["issuerRef"], own);
    assert!(objects.iter().all(|object| object["kind"] != "Issuer"));
}

#[tokio::test]
async fn each_release_has_an_installation_id_unless_its_values_give_one() {
    let variable = json!([{"name": "FLEETGATE_INSTALLATION_ID", "value": "proxies/fleetgate"}]);
    for (config, expected) in
        [(json!({}), variable), (json!({"installationId": "eu"}), Value::Null)]
    {
        let objects = rendered(&json!({"config": config, "locks": {"enabled": false}})).await;
        let pod = &find(&objects, "Deployment", "fleetgate")["spec"]["template"]["spec"];
        assert_eq!(pod["containers"][0]["env"], expected);
    }
}

#[tokio::test]
async fn with_no_value_set_a_lock_in_its_own_namespace_holds() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("a", &tenant.fleet.a.admin().kubeconfig()).await;
    let release = Release::confined(&tenant, &json!({})).await;
    tenant.apply(&lab::fixtures::lock(&release.name, "freeze", &json!({"level": "all"}))).await;
    let proxy = release.serve().await;
    let client = Client::new(proxy.address, &release.bundle(&tenant.ns).await).cluster(&id);
    let client = client.with_token(&release.caller(&tenant, "admin").await);
    client.get(&config_maps("default")).await.refused(403, "Locked");
}
