//! `fleetgate serve --local`.

use std::os::unix::fs::PermissionsExt;

use lab::{Kubectl, Process, eventually};
use serde_json::{Value, json};

use crate::support::{assert_contains, beside, fleet, run_beside};

const ARN: &str = "arn:aws:eks:eu-west-1:123456789012:cluster/Prod_1";

/// Starts fleetgate, and returns its process and the path of the kubeconfig that it says to use.
async fn serve(user: &Kubectl, arguments: &str) -> (Process, String) {
    let log = user.home.join(format!("log-{}", fastrand::u64(..)));
    let process = Process::spawn(&mut beside(user, arguments), log);
    let written = eventually("the kubeconfig's path", async || {
        process.assert_running();
        let log = process.log();
        let (_, after) = log.split_once("export KUBECONFIG=").ok_or(&log).map_err(Clone::clone)?;
        after.split_once('\n').map(|(path, _)| path.to_owned()).ok_or(log.clone())
    });
    let written = written.await;
    (process, written)
}

async fn contexts(names: [&str; 2]) -> Value {
    let fleet = fleet().await;
    let mut config =
        json!({"clusters": [], "users": [], "contexts": [], "current-context": names[1]});
    for (name, cluster) in names.into_iter().zip([&fleet.a, &fleet.b]) {
        let mut own = cluster.admin().kubeconfig();
        own["contexts"][0]["context"] =
            json!({"cluster": name, "user": name, "namespace": "kube-system"});
        for list in ["clusters", "users", "contexts"] {
            own[list][0]["name"] = name.into();
            config[list].as_array_mut().unwrap().push(own[list][0].take());
        }
    }
    config
}

#[tokio::test]
async fn every_context_works_under_its_own_name_with_no_set_up() {
    let fleet = fleet().await;
    let mut user = Kubectl::new(&fleet.a.admin());
    user.home.write(".kube/config", contexts([ARN, "dev"]).await.to_string());
    user.kubeconfig.clear();
    let (first, written) = serve(&user, "serve --local").await;
    assert_contains(first.log(), "file/default/arn-aws-eks-eu-west-1-123456789012-cluster-prod-1");

    user.kubeconfig = written;
    let uid = "get namespace kube-system -o jsonpath={.metadata.uid}";
    assert_eq!(user.run(uid).await.ok(), fleet.b.uid().await);
    assert_eq!(user.run(&format!("--context {ARN} {uid}")).await.ok(), fleet.a.uid().await);
    assert_contains(user.run("get configmaps").await.ok(), "extension-apiserver-authentication");
    assert_contains(run_beside(&user, "clusters -o name").await.ok(), "file/default/dev\n");

    let folder = user.home.join(".local/state/fleetgate");
    for name in ["token", "tokens.csv", "tls.key"] {
        assert_eq!(folder.join(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert!(!first.log().contains(&std::fs::read_to_string(folder.join("token")).unwrap()));
    assert_contains(
        run_beside(&user, "serve --local").await.failed(),
        "another fleetgate is using",
    );

    // A restart must work even though KUBECONFIG now points at the kubeconfig that the proxy wrote.
    drop(first);
    let _second = serve(&user, "serve --local").await;
    assert_eq!(user.run(uid).await.ok(), fleet.b.uid().await);
}

#[tokio::test]
async fn contexts_whose_names_differ_only_in_spelling_stay_apart() {
    let fleet = fleet().await;
    let mut user = Kubectl::new(&fleet.a.admin());
    user.home.write("mine", contexts(["Prod_1", "prod-1"]).await.to_string());
    let (_process, written) = serve(&user, "serve --local mine --state-dir state").await;
    user.kubeconfig = written;
    for (context, cluster) in [("Prod_1", &fleet.a), ("prod-1", &fleet.b)] {
        let arguments =
            format!("--context {context} get namespace kube-system -o jsonpath={{.metadata.uid}}");
        assert_eq!(user.run(&arguments).await.ok(), cluster.uid().await);
    }
}

#[tokio::test]
async fn a_mistake_is_named() {
    let mut user = Kubectl::new(&fleet().await.a.admin());
    user.home.write("empty", "");
    user.kubeconfig.clear();
    for (arguments, cause) in [
        ("serve --local", "found no context"),
        ("serve --local absent", "absent: No such file"),
        ("serve --local empty", "empty: it is empty"),
        ("serve --local kubeconfig --state-dir .", "holds other files"),
        ("serve --local kubeconfig --listen 0.0.0.0:8443", "only on loopback"),
    ] {
        assert_contains(run_beside(&user, arguments).await.failed(), cause);
    }
}

#[tokio::test]
async fn the_files_of_kubeconfig_are_merged_as_kubectl_merges_them() {
    let fleet = fleet().await;
    let all = contexts(["a", "b"]).await;
    let mut user = Kubectl::new(&fleet.a.admin());
    let token = &all["users"][1]["user"]["token"];
    // The last file must lose to the earlier ones, and each reference is relative to its own file.
    let shadowed = json!({"name": "b", "cluster": all["clusters"][0]["cluster"]});
    let files = [
        ("empty", json!({})),
        ("contexts", json!({"contexts": all["contexts"], "current-context": "b"})),
        ("clusters/config", json!({"clusters": all["clusters"], "current-context": "a"})),
        (
            "users/config",
            json!({"clusters": [shadowed], "users": [{"name": "b", "user": {"tokenFile": "token"}}]}),
        ),
    ];
    user.home.write("users/token", token.as_str().unwrap());
    let paths = files.map(|(name, content)| user.home.write(name, content.to_string()));
    user.kubeconfig = format!("{}:absent", paths.join(":"));
    let uid = "get namespace kube-system -o jsonpath={.metadata.uid}";
    assert_eq!(user.run(uid).await.ok(), fleet.b.uid().await);

    let (_proxy, written) = serve(&user, "serve --local").await;
    user.kubeconfig = written;
    assert_eq!(user.run(uid).await.ok(), fleet.b.uid().await);

    std::fs::remove_file(&paths[0]).unwrap();
    let mut moved = all["clusters"].clone();
    moved[1]["cluster"] = moved[0]["cluster"].clone();
    user.home.write("clusters/config", json!({"clusters": moved}).to_string());
    user.home.write("users/token", fleet.a.admin().token.as_ref().unwrap());
    let expected = fleet.a.uid().await;
    lab::until("both changes", async || user.run(uid).await.stdout == expected).await;
}

#[tokio::test]
async fn commands_take_a_contexts_name_and_print_a_kubeconfig_that_works_here() {
    let fleet = fleet().await;
    let mut user = Kubectl::new(&fleet.a.admin());
    user.home.write("mine", contexts([ARN, "Dev_1"]).await.to_string());
    let (_process, written) = serve(&user, "serve --local mine --state-dir state").await;
    user.kubeconfig = written;
    let uid = "get namespace kube-system -o jsonpath={.metadata.uid}";
    for (context, cluster) in [(ARN, &fleet.a), ("Dev_1", &fleet.b)] {
        assert_contains(
            run_beside(&user, &format!("clusters {context}")).await.ok(),
            &cluster.admin().url(),
        );
        let expected = cluster.uid().await;
        assert_eq!(run_beside(&user, &format!("{uid} --cluster {context}")).await.ok(), expected);
        let printed = run_beside(&user, &format!("kubeconfig {context}")).await.ok();
        let printed = user.home.write("printed", printed);
        assert_eq!(user.run(&format!("--kubeconfig {printed} {uid}")).await.ok(), expected);
    }
    let for_a_pod = run_beside(&user, "kubeconfig dev-1 --address https://proxy.example").await;
    assert_contains(for_a_pod.ok(), "tokenFile: /var/run/secrets/");
}
