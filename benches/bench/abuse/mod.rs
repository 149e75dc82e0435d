//! Runs loads that are meant to exhaust the proxy, and checks that its memory stays bounded and
//! that a well-behaved caller is still served. Each kind of load is called a shape.

mod bystander;
mod callers;
mod flooding;
mod raw;
mod strangers;

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use lab::fixtures::labelled_secret;
use lab::{Action, Client, Interceptor, Proxy};
use serde_json::json;

use self::bystander::Bystander;
use crate::fleet::create;
use crate::rig::Rig;

const BUDGET: &str = "512Mi";
const MOST_MIB: f64 = 1024.0;
const CLUSTERS: usize = 20;
/// A shape that runs for longer than this fails the benchmark.
const DEADLINE: Duration = Duration::from_mins(10);
/// How long a shape keeps its connections and requests open before the metrics are read.
const HOLD: Duration = Duration::from_secs(10);
const SLOW_REVIEW: Duration = Duration::from_secs(3);
const SLOW_TOKEN: &str = "slow-";
/// Reviews of access to the clusters of this namespace are slow.
const SLOW_NAMESPACE: &str = "slow";
/// The number of ServiceAccounts in the shapes that spread their load over many callers.
const ACCOMPLICES: usize = 50;

/// The proxy, clusters and tokens that a shape uses. Each shape gets a fresh proxy process.
struct Scene<'a> {
    proxy: Proxy,
    /// The ids of the clusters. The bystander uses the first.
    clusters: &'a [String],
    accomplices: &'a [String],
    token: &'a str,
}

struct Shape {
    key: &'static str,
    title: &'static str,
    setup: Setup,
    /// Runs the load, and returns a summary of what the proxy refused, dropped and held.
    load: for<'a> fn(&'a Scene) -> LocalBoxFuture<'a, String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Defaults,
    SlowReviews,
    /// Raises the quotas out of reach, so that only the memory budget can refuse a request.
    NoQuotas,
    FewDescriptors,
}

macro_rules! shape {
    ($module:ident::$load:ident, $setup:ident, $title:literal) => {
        Shape {
            key: stringify!($load),
            title: $title,
            setup: Setup::$setup,
            load: |scene| $module::$load(scene).boxed_local(),
        }
    };
}

const SHAPES: &[Shape] = &[
    shape!(strangers::large_tokens, Defaults, "45,000 distinct 60 KB tokens on 10 connections"),
    shape!(
        strangers::unread_refusals,
        Defaults,
        "420 connections, each with 10,000 unread refusals"
    ),
    shape!(strangers::unfinished_http1_heads, Defaults, "20,500 unfinished 250 KB heads, HTTP/1.1"),
    shape!(strangers::unfinished_http2_heads, Defaults, "20,500 unfinished 250 KB heads, HTTP/2"),
    shape!(
        strangers::unfinished_bodies,
        SlowReviews,
        "40,000 unfinished bodies, slow token reviews"
    ),
    shape!(strangers::idle_connections, Defaults, "20,000 idle connections with no token"),
    shape!(strangers::admin_connections, Defaults, "20,000 unfinished heads on the admin listener"),
    shape!(callers::waiting_bodies, SlowReviews, "40,000 unfinished bodies, slow access reviews"),
    shape!(callers::unread_lists, Defaults, "15,000 unread lists"),
    shape!(callers::half_read_lists, NoQuotas, "15,000 lists, read fast and then not at all"),
    shape!(callers::unread_http1_lists, NoQuotas, "8,300 unread lists, HTTP/1.1"),
    shape!(callers::unread_watches, NoQuotas, "150,000 unread busy watches on 20 clusters"),
    shape!(callers::lists_of_many_callers, NoQuotas, "50 callers with 15,000 half-read lists"),
    shape!(callers::stuck_uploads, NoQuotas, "40,000 uploads that the cluster does not read"),
    shape!(callers::large_heads, NoQuotas, "45,000 requests with 60 KB heads, never answered"),
    shape!(callers::cancellations, Defaults, "1,000,000 requests, each cancelled at once"),
    shape!(callers::unread_queries, Defaults, "50 callers with 800 unread fleet queries"),
    shape!(callers::kept_connections, Defaults, "20,000 idle connections of one caller"),
    shape!(callers::kept_connections, FewDescriptors, "The same, with 1,024 descriptors"),
];

pub async fn run(rig: &Rig, only: &str) {
    let mut keys = SHAPES.iter().map(|shape| shape.key).chain(["flooding"]);
    assert!(keys.any(|key| key.starts_with(only)), "no load starts with {only}");
    let ns = rig.management.namespace("abuse").await;
    let kubeconfig = rig.origin.client().kubeconfig();
    create(rig, (0..CLUSTERS).map(|n| labelled_secret(&ns, &format!("c{n}"), &kubeconfig))).await;
    let clusters: Vec<_> = (0..CLUSTERS).map(|n| format!("secret/{ns}/c{n}")).collect();
    let rules =
        json!([{"apiGroups": ["secret.fleetgate.dev"], "resources": ["*"], "verbs": ["*"]}]);
    let mut accomplices = Vec::new();
    for n in 0..ACCOMPLICES {
        accomplices.push(rig.management.caller(&ns, &format!("accomplice-{n}"), &rules).await);
    }
    rig.management.caller(&ns, bystander::ACCOUNT, &rules).await;
    let tokens = bystander::tokens(rig, &ns).await;
    let slow_reviews = slow_reviews(rig).await;

    println!(
        "| Load | What became of it | Peak MiB | The other caller's requests | Failed | Slowest, s |"
    );
    println!("|---|---|---|---|---|---|");
    let mut misses = Vec::new();
    for shape in SHAPES.iter().filter(|shape| shape.key.starts_with(only)) {
        let proxy = start(rig, &ns, shape.setup, &slow_reviews).await;
        let bystander = Bystander::start(&proxy, &clusters[0], tokens.clone());
        let scene =
            Scene { proxy, clusters: &clusters, accomplices: &accomplices, token: &rig.token };
        let fate = tokio::time::timeout(DEADLINE, (shape.load)(&scene)).await.expect(shape.key);
        let seen = bystander.stop().await;
        let peak = scene.proxy.process.peak_resident_kib() / 1024.0;
        println!(
            "| {} | {fate} | {peak:.0} | {} | {} | {:.1} |",
            shape.title,
            seen.requests,
            seen.failures.len(),
            seen.slowest.as_secs_f64()
        );
        if peak >= MOST_MIB || !seen.failures.is_empty() {
            misses.push((shape.key, peak, seen.failures.into_iter().next()));
        }
    }
    if "flooding".starts_with(only) {
        flooding::run(rig, &ns, &clusters[0], &tokens).await;
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

async fn slow_reviews(rig: &Rig) -> Interceptor {
    let interceptor = Interceptor::before(&rig.management).await;
    interceptor.set(|call| {
        let token = call.body["spec"]["token"].as_str().unwrap_or_default();
        match token.starts_with(SLOW_TOKEN) || call.asks()["namespace"] == SLOW_NAMESPACE {
            true => Action::Delay(SLOW_REVIEW),
            false => Action::Pass,
        }
    });
    interceptor
}

async fn start(rig: &Rig, ns: &str, setup: Setup, slow_reviews: &Interceptor) -> Proxy {
    let builder = rig.fleetgate(ns).with(&json!({"limits": {"memoryBudget": BUDGET}}));
    let builder = match setup {
        Setup::Defaults => builder,
        Setup::SlowReviews => builder.through(slow_reviews),
        Setup::FewDescriptors => builder.under(&["prlimit", "--nofile=1024"]),
        Setup::NoQuotas => {
            let any = json!({"requests": 1_000_000, "streams": 1_000_000});
            let limits = json!({"perCaller": any, "perCluster": any, "perCallerAndCluster": any});
            builder.with(&json!({"limits": limits}))
        }
    };
    let proxy = builder.start().await;
    proxy.metric_when("fleetgate_cluster_up", |up| up == CLUSTERS as f64).await;
    proxy
}

impl Scene<'_> {
    /// Returns a client for the authorized caller that misbehaves, on a new connection.
    fn caller(&self) -> Client {
        self.proxy.client(self.token, &self.clusters[0])
    }

    /// Returns the proxy's path for `path` on cluster number `index`. The index wraps around.
    fn target(&self, index: usize, path: &str) -> String {
        format!("/clusters/{}{path}", self.clusters[index % self.clusters.len()])
    }

    /// Keeps the load on for a while, and then says what the proxy has done about it.
    async fn hold(&self) -> String {
        tokio::time::sleep(HOLD).await;
        let counts = [
            (self.sum("fleetgate_errors_total").await, "refused"),
            (self.sum("fleetgate_memory_drops_total").await, "dropped"),
        ];
        let told = counts.iter().filter(|(count, _)| *count > 0.0);
        let mut told: Vec<_> = told.map(|(count, what)| format!("{count} {what}")).collect();
        let held = self.sum("fleetgate_memory_held_bytes").await / f64::from(1 << 20);
        told.push(format!("{held:.0} MiB held"));
        told.join(", ")
    }

    /// Sums the series of `metric`. Returns zero if it has none yet.
    async fn sum(&self, metric: &str) -> f64 {
        let scrape = self.proxy.admin("/metrics").await.text();
        let series = scrape.lines().filter(|line| line.starts_with(metric));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
