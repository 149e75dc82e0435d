//! The HTTP/2 client against nginx and nghttp2, each in front of a real API server, as a cluster's
//! load balancer would be, and an agent's tunnel through both. `make test-balancers` runs it.

mod agents;
mod balancer;

use std::collections::HashSet;

use balancer::Balancer;
use futures_util::future::join_all;
use lab::fixtures::{config_map, merged};
use lab::{Client, Cluster, Proxy, ProxyBuilder};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

const ID: &str = "file/default/balanced";
const WRITERS: usize = 40;

/// A proxy whose one cluster is behind a balancer.
struct Balanced {
    proxy: Proxy,
    client: Client,
    config_maps: String,
    namespace: String,
    balancer: Balancer,
}

#[tokio::test]
async fn nginx_sends_goaway_every_few_requests() {
    let balanced = Balanced::by_nginx("keepalive_requests 7;").await;
    balanced.write_and_read(2 << 10).await;
    assert!(balanced.replays().await > 0.0);
}

#[tokio::test]
async fn nginx_has_small_windows_and_frames() {
    let settings = "http2_body_preread_size 1k; client_body_buffer_size 1k; http2_chunk_size 100;";
    Balanced::by_nginx(settings).await.write_and_read(100 << 10).await;
}

/// nginx decodes with a table of fixed size, and these values evict each other from it.
#[tokio::test]
async fn nginx_follows_the_tables_evictions() {
    Balanced::by_nginx("").await.send_many_user_agents().await;
}

#[tokio::test]
async fn nghttp2_sends_goaway_every_few_requests() {
    let balanced = Balanced::by_nghttpx(&["--frontend-max-requests=7"]).await;
    balanced.write_and_read(2 << 10).await;
    // The probe has one connection, and 80 requests would need no more than one other.
    assert!(balanced.balancer.process.log().matches("send GOAWAY").count() > 1);
}

#[tokio::test]
async fn nghttp2_has_small_windows_and_pads_its_frames() {
    let flags = [
        "--frontend-http2-window-size=700",
        "--frontend-http2-max-concurrent-streams=5",
        "--padding=60",
    ];
    Balanced::by_nghttpx(&flags).await.write_and_read(100 << 10).await;
}

#[tokio::test]
async fn nghttp2_resizes_both_tables() {
    for size in [0, 200, 65_536] {
        let flags = ["decoder", "encoder"]
            .map(|half| format!("--frontend-http2-{half}-dynamic-table-size={size}"));
        Balanced::by_nghttpx(&[&flags[0], &flags[1]]).await.send_many_user_agents().await;
    }
}

async fn cluster() -> &'static Cluster {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    CLUSTER.get_or_init(Cluster::start).await
}

/// How many watches the API server has ended because they fell behind.
async fn dropped_watchers() -> usize {
    let metrics = cluster().await.admin().get("/metrics").await.ok().text();
    let series = metrics.lines().filter(|line| line.starts_with("apiserver_terminated_watchers"));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

impl Balanced {
    async fn by_nginx(settings: &str) -> Self {
        let cluster = cluster().await;
        Self::behind(Balancer::nginx(cluster.address, &cluster.ca, settings)).await
    }

    async fn by_nghttpx(flags: &[&str]) -> Self {
        let cluster = cluster().await;
        Self::behind(Balancer::nghttpx(cluster.address, &cluster.ca, "h2", flags)).await
    }

    async fn behind(balancer: Balancer) -> Self {
        let cluster = cluster().await;
        let admin = cluster.admin().via(balancer.address);
        lab::eventually("the balancer", async || admin.get("/api").try_answer().await).await;

        let builder = ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate"));
        let proxy = builder.file("balanced", &admin.kubeconfig()).start().await;
        let namespace = cluster.namespace("balanced").await;
        Self {
            client: proxy.operator(ID),
            proxy,
            config_maps: format!("/api/v1/namespaces/{namespace}/configmaps"),
            namespace,
            balancer,
        }
    }

    /// Creates many objects of this size at once. Each must be made once, and come back whole from a
    /// read and from a watch that was opened before.
    async fn write_and_read(&self, size: usize) {
        let list = self.client.get(&self.config_maps).await.ok().json();
        let watch_after = async |seen: &Value| {
            let version = seen["metadata"]["resourceVersion"].as_str().unwrap();
            let path = format!("{}?watch=true&resourceVersion={version}", self.config_maps);
            self.client.get(&path).open().await.ok()
        };
        let dropped_before = dropped_watchers().await;
        let mut watch = watch_after(&list).await;

        let content = |name: &str| json!({"text": name.repeat(size / name.len())});
        let write_and_read = async |index| {
            let name = format!("object-{index}");
            let object =
                merged(config_map(&self.namespace, &name), &json!({"data": content(&name)}));
            // A create that was applied twice would get 409.
            self.client.post(&self.config_maps, &object).await.ok();
            let read = self.client.get(&format!("{}/{name}", self.config_maps)).await.ok();
            assert_eq!(read.json()["data"], content(&name));
        };
        let watched = async {
            let mut last = list.clone();
            let mut names = HashSet::new();
            let mut ends = 0;
            while names.len() < WRITERS {
                // The API server ends a watch that falls behind, as one behind small windows may.
                // Any other end is a fault.
                let Some(mut event) = watch.event().await else {
                    ends += 1;
                    assert!(ends <= dropped_watchers().await - dropped_before);
                    watch = watch_after(&last).await;
                    continue;
                };
                last = event["object"].take();
                let name = last["metadata"]["name"].as_str().unwrap();
                assert_eq!(last["data"], content(name));
                assert!(names.insert(name.to_owned()), "{name} came twice");
            }
        };
        tokio::join!(join_all((0..WRITERS).map(write_and_read)), watched);
    }

    /// The API server names a field manager after the user agent, which shows what it was sent.
    async fn send_many_user_agents(&self) {
        for index in (0..20).chain(0..20).map(|index| index * 7 % 11) {
            let manager = format!("agent-{index}");
            let agent = format!("{manager}/{}", "x".repeat(index * 150));
            let object = merged(config_map(&self.namespace, "c"), &json!({"data": {"a": "b"}}));
            let create = self.client.post(&format!("{}?dryRun=All", self.config_maps), &object);
            let reply = create.header("user-agent", &agent).await.ok();
            assert_eq!(reply.json()["metadata"]["managedFields"][0]["manager"], manager);
            assert_eq!(reply.header("content-type"), Some("application/json"));
        }
    }

    async fn replays(&self) -> f64 {
        self.proxy.metric("fleetgate_replays_total").await
    }
}
