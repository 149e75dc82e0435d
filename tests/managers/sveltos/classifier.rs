//! What Sveltos's Classifier and its agent do when a pointer appears. No kubelet runs, so the test
//! starts the agent itself, with the arguments of the Deployment that the Classifier has made.

use lab::{Cluster, Folder, eventually, until};

use super::*;

/// Waits until the agent's Deployment is for the cluster object of this name, and runs it.
async fn run_agent(managed: &Cluster, name: &str) -> (Program, Value) {
    let deployment = object("apps/v1", "Deployment", NAMESPACE, "sveltos-agent-manager");
    let (arguments, uid) = eventually("the agent's Deployment", async || {
        let stored = managed.stored(&deployment).await;
        let given = stored["spec"]["template"]["spec"]["containers"][0]["args"].as_array().cloned();
        let given = given.unwrap_or_default().into_iter().map(|it| it.as_str().unwrap().to_owned());
        let is_kept = |it: &String| {
            ["--cluster-", "--current-cluster", "--run-mode", "--version"]
                .iter()
                .any(|flag| it.starts_with(flag))
        };
        let arguments = Vec::from_iter(given.filter(is_kept)).join(" ");
        match arguments.contains(&format!("--cluster-name={name} ")) {
            true => Ok((arguments, stored["metadata"]["uid"].clone())),
            false => Err(arguments),
        }
    })
    .await;
    let arguments = format!("{arguments} {}", listeners(free_address()));
    (
        Program::start(
            "sveltos-agent",
            Folder::new(),
            &managed.admin().kubeconfig(),
            &arguments,
            &[],
        ),
        uid,
    )
}

#[tokio::test]
async fn a_bare_pointer_is_classified_too_and_a_profile_that_would_then_match_it_is_found() {
    let sveltos = Sveltos::start().await;
    let setting @ Setting { management, managed, .. } = &sveltos.setting;
    let flags = format!("{} --version=main", listeners(free_address()));
    let _classifier = setting
        .run("classifier", "projectsveltos/classifier-manager", &flags, &[("NAMESPACE", NAMESPACE)])
        .await;
    let original = sveltos.capi_cluster("prod", &managed.admin().kubeconfig()).await;
    let spec = json!({
        "classifierLabels": [{"key": "tier", "value": "gold"}],
        "kubernetesVersionConstraints": [{"comparison": "GreaterThan", "version": "1.20.0"}],
    });
    management
        .apply(&merged(
            object("lib.projectsveltos.io/v1beta1", "Classifier", "", "tier"),
            &json!({"spec": spec}),
        ))
        .await;
    let is_classified =
        async |cluster| management.stored(cluster).await["metadata"]["labels"]["tier"] == "gold";
    let (agent, deployment) = run_agent(managed, "prod").await;
    until("the original's label", async || is_classified(&original).await).await;

    sveltos
        .deploy_with(1, &json!({"clusterSelector": {"matchLabels": {"env": null, "tier": "gold"}}}))
        .await;
    let uids = has(managed, &DEPLOYED, 1).await;
    let checked = lab::run(setting.fleetgate("handover sveltos --dry-run"), "").await.stdout;
    assert!(
        checked.contains("ClusterProfile add-ons matches a pointer that has no copied label"),
        "{checked}"
    );
    sveltos.deploy_with(1, &json!({"clusterSelector": {"matchLabels": {"tier": "gold"}}})).await;
    sveltos.manages(&[TEAM]).await;

    let _publisher =
        setting.publish(&json!({"form": "sveltos", "intoNamespace": "pointers"})).await;
    let pointer = setting.list_when(POINTERS, |all| all.len() == 1).await.remove(0);
    drop(agent);
    let (_agent, same_deployment) =
        run_agent(managed, pointer["metadata"]["name"].as_str().unwrap()).await;
    assert_eq!(same_deployment, deployment);
    until("the pointer's label", async || is_classified(&pointer).await).await;
    sveltos.manages(&[TEAM]).await;

    for (arguments, namespace) in
        [("handover sveltos", "pointers"), ("handover sveltos --back", TEAM)]
    {
        lab::run(setting.fleetgate(arguments), "").await.ok();
        sveltos.manages(&[namespace]).await;
        assert_eq!(has(managed, &DEPLOYED, 1).await, uids);
        assert!(is_classified(&original).await && is_classified(&pointer).await);
    }
}
