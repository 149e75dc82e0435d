//! The listener for agents, and the agent's own chart. `tests/node/pod.rs` runs their pods.

use lab::fixtures::object;
use lab::{Authority, until};

use super::*;
use crate::support::{assert_contains, run_beside};

#[tokio::test]
async fn the_listener_has_its_services_and_replicas_pass_a_narrow_network_policy() {
    assert!(!json!(rendered(&json!({})).await).to_string().contains("8444"));

    let tenant = Tenant::new().await;
    let outside = json!({"ipBlock": {"cidr": "192.0.2.0/24"}});
    let values = json!({
        "agents": {"enabled": true, "existingSecret": "public"},
        "networkPolicy": {"agents": [outside], "egress": [{"to": [outside]}]},
    });
    let release = Release::confined(&tenant, &values).await;
    let name = &release.name;
    let service = async |suffix| {
        release.get("/api/v1", "services", &format!("{name}{suffix}")).await["spec"].take()
    };
    let (public, peers) = (service("-agent").await, service("-peers").await);
    assert_eq!((&public["type"], list(&public["ports"]).len()), (&json!("LoadBalancer"), 1));
    assert_eq!(public["ports"][0]["appProtocol"], "HTTPS");
    assert_eq!(
        (&peers["clusterIP"], &peers["publishNotReadyAddresses"]),
        (&json!("None"), &json!(true))
    );

    let policy = release.get("/apis/networking.k8s.io/v1", "networkpolicies", name).await;
    let replicas = json!({"podSelector": {"matchLabels": peers["selector"]}});
    let rule = |way: &str| list(&policy["spec"][way]).find(|rule| rule["ports"][0]["port"] == 8444);
    assert_eq!(rule("ingress").unwrap()["from"], json!([outside, replicas]));
    assert_eq!(rule("egress").unwrap()["to"], json!([replicas]));

    let file = release.get("/api/v1", "configmaps", name).await["data"]["fleetgate.yaml"].take();
    assert_contains(&file, &format!("{name}-peers.{name}.svc.cluster.local.:8444"));
    assert_contains(release.pod().await, "/etc/fleetgate/agents-tls");
    release.tools.home.write("config", text(&file));
    run_beside(&release.tools, "check --config config").await.ok();
}

#[tokio::test]
async fn the_agents_pod_is_restricted_has_no_token_and_is_the_one_that_enrol_prints() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("edge", &"").await;
    let ca = Authority::new().pem;
    let server = "https://hub.example:8444";
    let values = json!({"server": server, "cluster": id, "certificateAuthority": ca, "token": "t"});
    offline_on("fleetgate-agent", "lint --strict", &values).await.ok();
    for (patch, cause) in [
        (json!({"token": ""}), "either token or existingSecret"),
        (json!({"cluster": ""}), "cluster is needed"),
        (json!({"server": "http://hub.example"}), "server"),
    ] {
        let values = merged(values.clone(), &patch);
        assert_contains(offline_on("fleetgate-agent", "template", &values).await.failed(), cause);
    }

    let kubectl = tenant.fleet.contexts();
    kubectl.home.write("ca.crt", &ca);
    let enrol = format!(
        "agent enrol {id} --server {server} --certificate-authority ca.crt --image fleetgate:0.2.0"
    );
    let [chart, printed] = [
        offline_on("fleetgate-agent", "template fleetgate-agent", &values).await.ok(),
        run_beside(&kubectl, &enrol).await.ok(),
    ]
    .map(|manifests| {
        let objects: Vec<Value> = serde_saphyr::from_str_multiple(&manifests).unwrap();
        assert!(objects.iter().all(|object| !text(&object["apiVersion"]).starts_with("rbac")));
        let [deployment, budget] = ["Deployment", "PodDisruptionBudget"]
            .map(|kind| &find(&objects, kind, "fleetgate-agent")["spec"]);
        assert_eq!(
            (&budget["selector"], &budget["maxUnavailable"]),
            (&deployment["selector"], &json!(1))
        );
        deployment["template"]["spec"].clone()
    });
    let comparable = |pod: &Value| {
        let container = merged(pod["containers"][0].clone(), &json!({"imagePullPolicy": null}));
        merged(
            pod.clone(),
            &json!({"containers": [container], "volumes": null, "topologySpreadConstraints": null}),
        )
    };
    assert_eq!(comparable(&chart), comparable(&printed));
    assert_eq!(chart["automountServiceAccountToken"], false);

    let enforce = "pod-security.kubernetes.io/enforce=restricted";
    kubectl.run(&format!("label namespace {} {enforce}", tenant.ns)).await.ok();
    let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", tenant.ns);
    let admit = async |spec: &Value| {
        let pod = merged(object("v1", "Pod", &tenant.ns, "agent"), &json!({"spec": spec}));
        tenant.fleet.management.admin().post(&path, &pod).await
    };
    let lax = merged(chart.clone(), &json!({"securityContext": null}));
    until("the profile to be enforced", async || admit(&lax).await.code == 403).await;
    admit(&chart).await.ok();
    admit(&printed).await.ok();
}
