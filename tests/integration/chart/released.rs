//! Upgrades from what users of earlier releases have stored.

use std::path::PathBuf;

use lab::fixtures::{
    self, argocd_secret, capi_cluster, eks_secret, object, sveltos_cluster, sveltos_secret,
};
use lab::{Client, Cluster, free_address, until};

use super::*;
use crate::support::{assert_contains, fleetgate, labelled};

const FIRST: &str = "410f808";
const SECOND: &str = "5481a00";
/// The fixtures of pointers and of an agent are for this namespace's clusters.
const TEAM: &str = "team-a";

/// A management cluster of the test's own, with an earlier release that has its default sources.
struct Earlier<'a> {
    release: Release<'a>,
    values: Value,
    registered: Value,
}

fn fixture(release: &str, name: &str) -> PathBuf {
    repository().join("tests/fixtures").join(release).join(name)
}

fn objects(release: &str, name: &str, placeholders: &[(&str, &str)]) -> Vec<Value> {
    let mut text = std::fs::read_to_string(fixture(release, name)).unwrap();
    for (name, value) in placeholders {
        text = text.replace(&format!("${{{name}}}"), value);
    }
    serde_saphyr::from_str_multiple(&text).unwrap()
}

/// Stores the registered Secret, and makes the account that it names.
async fn register(management: &Management, cluster: &Cluster) -> Value {
    let account = format!("fleetgate.{TEAM}.edge");
    let token = cluster.token("kube-system", &account, &json!({"expirationSeconds": 600})).await;
    let all = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    cluster.grant("", &format!("system:serviceaccount:kube-system:{account}"), &all).await;
    let placeholders = [
        ("NAMESPACE", TEAM),
        ("UID", &cluster.uid().await),
        ("TOKEN", &token),
        ("CA", &fixtures::base64(&cluster.ca.pem)),
        ("SERVER", &cluster.admin().url()),
    ];
    management.apply(&objects(FIRST, "registered.yaml", &placeholders)[0]).await
}

impl<'a> Earlier<'a> {
    async fn install(management: &'a Management, commit: &str, more: &Value) -> Self {
        for namespace in ["hub", "mgmt", "pointers", TEAM] {
            management.apply(&object("v1", "Namespace", "", namespace)).await;
        }
        let (managed, registered) = (&fleet().await.a, &fleet().await.b);
        let kubeconfig = managed.admin().kubeconfig();
        let tls = json!({"caData": fixtures::base64(&managed.ca.pem)});
        let argocd = json!({"bearerToken": managed.admin().token, "tlsClientConfig": tls});
        let labels = json!({"env": "prod", "fleetgate.dev/handed-over": "true"});
        for object in [
            labelled(capi_cluster(TEAM, "c"), &labels),
            eks_secret(TEAM, "c", &kubeconfig),
            sveltos_cluster(TEAM, "s", &json!({})),
            sveltos_secret(TEAM, "s", &[("kubeconfig", &kubeconfig)]),
            argocd_secret(TEAM, "a", &managed.admin().url(), &argocd),
            sveltos_cluster("mgmt", "mgmt", &json!({})),
            sveltos_secret("mgmt", "mgmt", &[("kubeconfig", &management.admin().kubeconfig())]),
        ] {
            management.apply(&object).await;
        }
        let values = json!({
            "fullnameOverride": "hub", "register": {"namespaces": [TEAM]},
            "config": {"upstream": {"allowLoopback": true}, "credentials": {"renewWithin": "2s"}},
        });
        let (release, values) = (Release::named(management, "hub".into()), merged(values, more));
        release.tools.home.write("values.json", values.to_string());
        let chart = fixture(commit, "fleetgate-0.1.0.tgz");
        release.helm("install", &format!("{} -f values.json", chart.display())).await.ok();
        Self { release, values, registered: register(management, registered).await }
    }

    async fn trust(&self) -> (String, Value, Value) {
        let release = &self.release;
        (release.bundle("hub").await, release.secret("-ca-1").await, release.secret("-tls").await)
    }

    /// Each upgrade that lacks a step must fail, name that step, and leave the pods alone.
    async fn upgrade_by_the_changelog(&self) {
        let release = &self.release;
        let (trust, pod) = (self.trust().await, release.pod().await);
        let refusal = release.configured().await.spawn();
        assert!(!refusal.process.exit().await.success());
        assert_contains(refusal.process.log(), "needs namespaces");
        let upgrade = async |arguments: &str| {
            release.helm("upgrade", &format!("deploy/helm/fleetgate {arguments}")).await
        };
        let half = upgrade("-f values.json --set config.serveManagementCluster=false").await;
        assert_contains(half.failed(), "set `namespaces`");
        let half = upgrade("-f values.json --set namespaces={*}").await;
        assert_contains(half.failed(), "Set config.serveManagementCluster");
        assert_eq!(release.pod().await, pod);

        let changelog = std::fs::read_to_string(repository().join("CHANGELOG.md")).unwrap();
        let steps: Value =
            serde_saphyr::from_str(&guides::page::blocks(&changelog)[0].text).unwrap();
        release.tools.home.write("steps.json", steps.to_string());
        release.tools.home.write("values.json", merged(self.values.clone(), &steps).to_string());
        // With `--reuse-values`, today's templates get the old defaults.
        for arguments in ["--reuse-values -f steps.json", "-f values.json"] {
            upgrade(arguments).await.ok();
            assert_eq!(self.trust().await, trust, "{arguments}");
        }
    }

    /// Returns a caller that may read every cluster.
    async fn assert_serves_every_cluster(&self, proxy: &Proxy) -> Client {
        let Release { management, tools, .. } = &self.release;
        let binding = "--clusterrole hub-view --serviceaccount default:reader";
        tools.run(&format!("create clusterrolebinding reader {binding}")).await.ok();
        let token = management.token("default", "reader", &json!({})).await;
        let caller = Client::new(proxy.address, &self.trust().await.0).with_token(&token);
        let (a, b) = (&fleet().await.a, &fleet().await.b);
        for (source, name, cluster) in
            [("capi", "c", a), ("sveltos", "s", a), ("argocd", "a", a), ("secret", "edge", b)]
        {
            assert_leads_to(&caller, &format!("{source}/{TEAM}/{name}"), cluster).await;
        }
        caller.cluster("sveltos/mgmt/mgmt").get("/api").await.refused(503, "WrongCluster");
        let stored = async || management.stored(&self.registered).await;
        until("the registered token to be renewed", async || {
            stored().await["data"]["token"] != self.registered["data"]["token"]
        })
        .await;
        assert_eq!(stored().await["data"]["value"], self.registered["data"]["value"]);
        caller
    }
}

async fn assert_leads_to(caller: &Client, id: &str, cluster: &Cluster) {
    let read = async || caller.cluster(id).get("/api/v1/namespaces/kube-system").await.success();
    assert_eq!(eventually(id, read).await.json()["metadata"]["uid"], cluster.uid().await);
}

#[tokio::test]
async fn an_upgrade_from_the_first_release_keeps_the_ca_and_every_cluster() {
    let management = Management::start().await;
    let earlier = Earlier::install(&management, FIRST, &json!({})).await;
    let trust = earlier.trust().await;
    earlier.upgrade_by_the_changelog().await;
    earlier.assert_serves_every_cluster(&earlier.release.serve().await).await;

    earlier.release.helm("rollback", "1").await.ok();
    assert_eq!(earlier.trust().await, trust);
}

#[tokio::test]
async fn an_upgrade_from_the_second_release_also_keeps_pointers_their_budget_and_an_agent() {
    let management = Management::start().await;
    management.install(&fixtures::cluster_profile_crd()).await;
    let values = objects(SECOND, "values.yaml", &[]).remove(0);
    let earlier = Earlier::install(&management, SECOND, &values).await;
    let (release, behind_nat) = (&earlier.release, &fleet().await.b);
    let nowhere = behind_nat.admin().via(free_address()).kubeconfig();
    management.apply(&eks_secret(TEAM, "nat", &nowhere)).await;
    let [annotated, agents_secret] = &objects(SECOND, "agent.yaml", &[])[..] else { panic!() };
    management.apply(&merged(capi_cluster(TEAM, "nat"), annotated)).await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().to_string();
    let mut stored = Vec::new();
    for object in objects(SECOND, "published.yaml", &[("NOW", &now)]) {
        stored.push(management.apply(&object).await);
    }

    earlier.upgrade_by_the_changelog().await;
    let listener = json!({"agents": {"listen": free_address(), "peers": []}});
    let proxy = release.configured().await.with(&listener).start().await;
    let caller = earlier.assert_serves_every_cluster(&proxy).await;
    let id = &format!("capi/{TEAM}/nat");
    let agent = proxy.agent(id, &decoded(&agents_secret["data"]["token"]), behind_nat.address);
    agent.folder.write("ca.crt", earlier.trust().await.0);
    let listener = format!("https://localhost:{}", proxy.agents_address().port());
    let _agent = agent.at_url(&listener).start().await;
    assert_leads_to(&caller, id, behind_nat).await;

    // The last hour's one deletion has used up the budget, so the pointers at `gone` must stay.
    let publisher = release.publisher(&proxy).await;
    let replica = publisher.start().await;
    let targets = list(&values["publish"]["targets"]).len() as f64;
    for state in ["current", "held"] {
        let series = format!("fleetgate_publish_pointers{{state=\"{state}\"");
        replica.metric_when(&series, |count| count == targets).await;
    }
    for before in &stored {
        let after = management.stored(before).await;
        for kept in ["/uid", "/labels", "/annotations/fleetgate.dev~1pruned-at"] {
            assert_eq!(
                after["metadata"].pointer(kept),
                before["metadata"].pointer(kept),
                "{before}"
            );
        }
    }
}

/// During a roll, an old pod that restarts reads the new configuration, and it refuses any key that
/// it does not know.
#[tokio::test]
async fn unchanged_values_give_the_configuration_that_the_released_chart_gave() {
    let values = json!({"namespaces": ["a"], "hostRouting": {"domain": "fleet.example"}});
    for release in [FIRST, SECOND] {
        let chart = fixture(release, "fleetgate-0.1.0.tgz");
        let released =
            offline_on(chart.to_str().unwrap(), "template fleetgate -n proxies", &values)
                .await
                .ok();
        let configuration =
            |objects: Vec<Value>| find(&objects, "ConfigMap", "fleetgate")["data"].clone();
        assert_eq!(
            configuration(rendered(&values).await),
            configuration(serde_saphyr::from_str_multiple(&released).unwrap())
        );
    }
}

#[tokio::test]
async fn the_released_configurations_are_valid_once_they_name_their_namespaces() {
    let check = async |config: &Value| fleetgate(&["check", "-"], config.to_string()).await;
    for release in [FIRST, SECOND] {
        for file in fixture(release, "config").read_dir().unwrap() {
            let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
            let released: Value = serde_saphyr::from_str(&text).unwrap();
            let mut config = released.clone();
            for (name, source) in
                config.get_mut("sources").and_then(Value::as_object_mut).into_iter().flatten()
            {
                let entries = match (&**name, source) {
                    ("secret", Value::Array(entries)) => Vec::from_iter(entries),
                    ("argocd", source) => vec![source],
                    _ => Vec::new(),
                };
                entries.into_iter().for_each(|entry| entry["namespaces"] = json!(["*"]));
            }
            if config != released {
                assert_contains(check(&released).await.failed(), "needs namespaces");
            }
            let checked = check(&config).await;
            assert_contains(&checked.stderr, "is a valid configuration");
            checked.ok();
        }
    }
}
