//! The values that only pass something on, and checking a rendered chart.

use super::*;
use crate::support::{assert_contains, fleetgate};

fn target() -> Value {
    json!({"name": "all", "form": "secret", "intoNamespace": "{namespace}", "sources": ["*"], "namespaces": ["*"]})
}

fn name_lookup() -> Value {
    json!({
        "dnsPolicy": "Default",
        "dnsConfig": {"options": [{"name": "ndots", "value": "2"}]},
        "hostAliases": [{"ip": "192.0.2.1", "hostnames": ["api.example"]}],
    })
}

#[tokio::test]
async fn the_usual_values_reach_their_objects_and_the_server_takes_them() {
    let tenant = Tenant::new().await;
    let balancer = json!({"type": "LoadBalancer", "loadBalancerSourceRanges": ["192.0.2.0/24"], "loadBalancerClass": "example.com/own", "externalTrafficPolicy": "Local"});
    let extra = |suffix| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("{{{{ .Release.Name }}}}-{suffix}")}});
    let values = json!({
        "service": balancer,
        "agents": {"enabled": true, "service": balancer},
        "initContainers": [{"name": "plugin", "image": "plugin:1"}],
        "extraObjects": [extra("object"), extra("text").to_string()],
    });
    let release = Release::confined(&tenant, &merged(values, &name_lookup())).await;
    let name = &release.name;
    for service in [name.clone(), format!("{name}-agent")] {
        let spec = release.get("/api/v1", "services", &service).await["spec"].take();
        assert_eq!(merged(spec.clone(), &balancer), spec);
    }
    let pod = release.pod().await["spec"].take();
    assert_eq!(merged(pod.clone(), &name_lookup()), pod);
    assert_eq!(pod["initContainers"][0]["name"], "plugin");
    for suffix in ["object", "text"] {
        release.get("/api/v1", "configmaps", &format!("{name}-{suffix}")).await;
    }

    let unenforced = json!({"service": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}});
    assert_contains(offline("template", &unenforced).await.failed(), "of the type LoadBalancer");
}

#[tokio::test]
async fn common_labels_are_on_every_object_and_pod_and_in_no_selector() {
    let on = json!({"enabled": true});
    let values = json!({
        "commonLabels": {"team": "platform"},
        "publish": {"enabled": true, "targets": [target()]},
        "managers": {"flux": on},
        "agents": on, "autoscaling": on, "serviceMonitor": on, "prometheusRule": on, "dashboard": on,
    });
    for object in rendered(&values).await {
        let name = format!("{} {}", object["kind"], object["metadata"]["name"]);
        for holder in [&object].into_iter().chain(object["spec"].get("template")) {
            assert_eq!(holder["metadata"]["labels"]["team"], "platform", "{name}");
        }
        assert!(!object["spec"]["selector"].to_string().contains("team"), "{name}");
    }
    let selected = json!({"commonLabels": {"app.kubernetes.io/component": "x"}});
    offline("template", &selected).await.failed();
}

#[tokio::test]
async fn the_agents_chart_takes_common_labels_and_the_settings_for_name_lookup() {
    let values = json!({"server": "https://hub.example", "cluster": "capi/a/b", "token": "t", "commonLabels": {"team": "edge"}});
    let manifests =
        offline_on("fleetgate-agent", "template fleetgate-agent", &merged(values, &name_lookup()))
            .await;
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&manifests.ok()).unwrap();
    let pod = &find(&objects, "Deployment", "fleetgate-agent")["spec"]["template"];
    assert_eq!(merged(pod["spec"].clone(), &name_lookup()), pod["spec"]);
    assert!(objects.iter().chain([pod]).all(|it| it["metadata"]["labels"]["team"] == "edge"));
}

#[tokio::test]
async fn check_validates_the_configurations_of_a_rendered_chart() {
    let check = async |values: Value| {
        fleetgate(&["check", "-"], offline("template fleetgate", &values).await.ok()).await
    };
    let valid = check(json!({"publish": {"enabled": true, "targets": [target()]}})).await;
    assert_eq!((valid.code, &*valid.stdout), (Some(0), ""));
    assert_eq!(
        valid.stderr,
        "ok: ConfigMap fleetgate, key fleetgate.yaml is a valid configuration\n\
         ok: ConfigMap fleetgate-publish, key publish.yaml is a valid configuration\n"
    );
    let misspelt = check(json!({"config": {"limits": {"perCallr": {"requests": 5}}}})).await;
    assert_contains(misspelt.failed(), r#"the nearest valid key is "perCaller""#);
    let slow =
        json!({"publish": {"enabled": true, "targets": [target()], "prune": {"after": "soon"}}});
    assert_contains(check(slow).await.failed(), "key publish.yaml:");
}
