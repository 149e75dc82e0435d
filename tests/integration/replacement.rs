//! Once an id leads to another cluster, no watch resumes from the former one's versions.

use lab::fixtures::{config_map, crd, object};
use lab::{Client, Cluster, Folder, Proxy, Relay, Stream, until};
use serde_json::{Value, json};

use crate::support::*;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

fn version_of(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

async fn list(client: &Client, path: &str) -> u64 {
    version_of(&client.get(path).await.ok().json())
}

async fn resume(client: &Client, path: &str, version: u64) -> Stream {
    client.get(&format!("{path}?watch=true&resourceVersion={version}")).open().await.ok()
}

/// As an API server does, the proxy says so in an event, which is the last.
async fn assert_told_to_list(mut watch: Stream) {
    let event = watch.event().await.expect("an event");
    assert_eq!(
        (&event["type"], &event["object"]["code"]),
        (&json!("ERROR"), &json!(410)),
        "{event}"
    );
    assert_eq!(event["object"]["reason"], "Expired");
    assert_contains(&event["object"]["message"], "fleetgate: ");
    assert_eq!(watch.event().await, None);
}

/// Makes a ConfigMap, and returns the version of the event that shows it.
async fn assert_follows(watch: &mut Stream, cluster: &Cluster) -> u64 {
    let name = format!("seen-{}", fastrand::u32(..));
    cluster.apply(&config_map("default", &name)).await;
    let event = watch.event().await.expect("an event");
    assert_eq!(event["object"]["metadata"]["name"], name, "{event}");
    version_of(&event["object"])
}

async fn leads_to(proxy: &Proxy, id: &str, cluster: &Cluster) {
    let uid = cluster.uid().await;
    proxy.status_when(id, |status| status["uid"] == uid).await;
}

#[tokio::test]
async fn the_former_clusters_versions_are_refused_however_the_secret_changed_and_they_compare() {
    let tenant = Tenant::new().await;
    let (low, high) = tokio::join!(Cluster::start_alone(), Cluster::start_alone());
    let settings = json!({"upstream": {"keepLastGoodFor": 0}});
    let proxy = tenant.proxy().with(&settings).start().await;
    for change in ["rewritten", "invalid", "deleted"] {
        for (order, old, new) in
            [("higher", &low, &high), ("lower", &high, &low), ("passed", &high, &low)]
        {
            high.pass(low.revision().await + 10).await;
            let name = &format!("{change}-{order}");
            let id = &tenant.enrol(name, &old.admin().kubeconfig()).await;
            leads_to(&proxy, id, old).await;
            let client = proxy.operator(id);
            let version = list(&client, MAPS).await;

            match change {
                "invalid" => drop(tenant.enrol(name, &"{{ oops").await),
                "deleted" => tenant.unenrol(name).await,
                _ => {}
            }
            if change != "rewritten" {
                until("the gap", async || client.get("/api").await.code == 503).await;
            }
            tenant.enrol(name, &new.admin().kubeconfig()).await;
            leads_to(&proxy, id, new).await;
            if order == "passed" {
                new.pass(version).await;
            }

            for _ in 0..2 {
                assert_told_to_list(resume(&client, MAPS, version).await).await;
            }
            let mut watch = resume(&client, MAPS, list(&client, MAPS).await).await;
            assert_follows(&mut watch, new).await;
            assert_told_to_list(resume(&client, MAPS, version).await).await;
        }
    }
}

#[tokio::test]
async fn open_watches_are_told_at_once_and_the_fleet_watch_shows_the_new_uid() {
    let fleet = fleet().await;
    let settings = json!({"upstream": {"retireOver": "10h"}});
    let proxy = proxy().file("only", &fleet.a.admin().kubeconfig()).with(&settings).start().await;
    leads_to(&proxy, ONLY, &fleet.a).await;
    let client = proxy.operator(ONLY);
    let path = &config_maps(&fleet.a.namespace("quiet").await);
    let version = list(&client, path).await;
    let in_json = resume(&client, path, version).await;
    let in_protobuf = client.get(&format!("{path}?watch=true")).header("accept", PROTOBUF);
    let in_protobuf = in_protobuf.open().await.ok();
    let operator = proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN);
    let mut statuses = operator.get("/fleet/v1/clusters?watch=true").open().await.ok();

    proxy.folder().write("only", fleet.b.admin().kubeconfig().to_string());
    assert_told_to_list(in_json).await;
    assert_contains(in_protobuf.finish().await.unwrap().text(), "Expired");
    let uid = fleet.b.uid().await;
    while statuses.event().await.unwrap()["object"]["uid"] != uid {}
}

#[tokio::test]
async fn a_cluster_that_is_rebuilt_behind_the_same_address_and_ca_is_found_out_by_its_watches() {
    let mut cluster = Cluster::start_alone().await;
    let kubeconfig = cluster.admin().kubeconfig();
    let rare_probes = json!({"health": {"interval": "10h"}});
    let proxy = proxy().file("only", &kubeconfig).with(&rare_probes).start().await;
    proxy.healthy(ONLY).await;
    let client = proxy.operator(ONLY);
    let version = list(&client, MAPS).await;

    cluster.restore(&Folder::new()).await;
    cluster.pass(version).await;
    // The API server may have been ready too late to serve that version, and say so itself.
    let mut watch = resume(&client, MAPS, version).await;
    assert_eq!(watch.event().await.unwrap()["object"]["code"], 410);
    leads_to(&proxy, ONLY, &cluster).await;
    assert_told_to_list(resume(&client, MAPS, version).await).await;
}

#[tokio::test]
async fn without_a_uid_to_read_another_ca_counts_as_another_cluster() {
    let fleet = fleet().await;
    let name = &format!("reader-{}", fastrand::u32(..));
    let narrow = async |cluster: &Cluster| {
        let rules =
            json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}]);
        cluster.grant("default", &format!("system:serviceaccount:default:{name}"), &rules).await;
        cluster
            .anonymous()
            .with_token(&cluster.token("default", name, &json!({})).await)
            .kubeconfig()
    };
    let proxy = proxy().file("only", &narrow(&fleet.a).await).start().await;
    proxy.healthy(ONLY).await;
    let version = list(&proxy.operator(ONLY), MAPS).await;

    proxy.folder().write("only", narrow(&fleet.b).await.to_string());
    proxy.logs("now leads to another cluster").await;
    assert_told_to_list(resume(&proxy.operator(ONLY), MAPS, version).await).await;

    proxy.folder().write("only", fleet.a.admin().kubeconfig().to_string());
    leads_to(&proxy, ONLY, &fleet.a).await;
    proxy.folder().write("only", narrow(&fleet.b).await.to_string());
    proxy.status_when(ONLY, |it| it["state"] == "healthy" && it["uid"].is_null()).await;
}

#[tokio::test]
async fn a_replica_that_never_knew_the_former_cluster_catches_a_version_from_the_future() {
    let cluster = &fleet().await.a;
    let proxy = proxy().file("only", &cluster.admin().kubeconfig()).start().await;
    let client = proxy.operator(ONLY);
    let future = cluster.revision().await + 1_000_000;
    let not_older = format!("{MAPS}?resourceVersion={future}");
    assert_eq!(client.get(&not_older).await.code, 504, "as on a direct connection");

    cluster.apply(&object("v1", "Namespace", "", "watch")).await;
    let long = json!({"metadata": {"annotations": {"long": "x".repeat(200_000)}}});
    cluster.apply(&lab::fixtures::merged(config_map("watch", "a"), &long)).await;
    let others =
        ["/api/v1/watch/namespaces/default/secrets", "/api/v1/namespaces/watch/configmaps"];
    for path in [MAPS].into_iter().chain(others) {
        assert_told_to_list(resume(&client, path, future).await).await;
    }
    client.get(&not_older).await.refused(410, "ForeignVersion");
}

#[tokio::test]
async fn what_the_new_cluster_gave_out_can_be_resumed_from_in_any_form_and_through_any_replica() {
    let (old, new) = (&fleet().await.a, Cluster::start_alone().await);
    new.install(&crd("example.com/v1/Widget", "Namespaced")).await;
    for number in 0..3 {
        old.apply(&config_map("kube-public", &format!("page-{number}"))).await;
        new.apply(&object("example.com/v1", "Widget", "default", &format!("w{number}"))).await;
        new.apply(&config_map("default", &format!("page-{number}"))).await;
    }
    let first = proxy().file("only", &old.admin().kubeconfig()).start().await;
    let second = first.replica().await;
    let client = first.operator(ONLY);
    let next_page = async |path: &str| {
        let page = client.get(&format!("{path}?limit=1")).await.ok().json();
        format!("{path}?limit=1&continue={}", page["metadata"]["continue"].as_str().unwrap())
    };
    let former_page = next_page("/api/v1/namespaces/kube-public/configmaps").await;
    for replica in [&first, &second] {
        leads_to(replica, ONLY, old).await;
        replica.folder().write("only", new.admin().kubeconfig().to_string());
        leads_to(replica, ONLY, &new).await;
    }
    client.get(&former_page).await.refused(410, "ForeignVersion");
    client.get(&next_page(MAPS).await).await.ok();

    let widgets = "/apis/example.com/v1/namespaces/default/widgets";
    let table = "application/json;as=Table;g=meta.k8s.io;v=v1";
    for (path, accept) in
        [(widgets, "application/json"), (MAPS, PROTOBUF), (MAPS, "application/yaml"), (MAPS, table)]
    {
        new.pass(0).await;
        let version = new.revision().await;
        let exactly = format!("{path}?resourceVersion={version}&resourceVersionMatch=Exact");
        client.get(&exactly).header("accept", accept).header("accept-encoding", "gzip").await.ok();
        let opened = resume(&client, path, version).await.reply;
        assert!(!opened.headers().contains_key("fleetgate-error"), "{path} as {accept}");
    }

    // A new address of the same cluster ends the watch, and costs no list.
    let mut watch = resume(&client, MAPS, list(&client, MAPS).await).await;
    let last_seen = assert_follows(&mut watch, &new).await;
    let moved = Relay::to(new.address).await;
    first.folder().write("only", new.admin().via(moved.address).kubeconfig().to_string());
    assert_eq!(watch.event().await, None);
    assert_follows(&mut resume(&client, MAPS, last_seen).await, &new).await;

    // A client that always lists through one replica and watches through the other gets there.
    let mut watch = lab::eventually("a watch through the other replica", async || {
        new.pass(0).await;
        let watch = resume(&second.operator(ONLY), MAPS, list(&client, MAPS).await).await;
        if watch.reply.headers().contains_key("fleetgate-error") { Err(()) } else { Ok(watch) }
    })
    .await;
    assert_follows(&mut watch, &new).await;
}
