//! What the tests of a runaway manager share: ten clusters, two replicas and a budget of two.

use lab::fixtures::deletion_budget;
use lab::{Cluster, Proxy, balance, eventually, until};
use serde_json::{Value, json};

use crate::setting::*;

pub const CLUSTERS: usize = 10;
const BUDGET: usize = 2;
const LOCKS: &str = "/apis/fleetgate.dev/v1/locks";

impl Setting {
    /// Writes the budget, and has later pointers lead to two replicas. Returns the second.
    pub async fn brake(&mut self) -> Proxy {
        self.management.apply(&budget()).await;
        let second = self.proxy.replica().await;
        self.address = balance(vec![self.proxy.address, second.address]).await;
        second
    }

    pub async fn assert_nothing_was_counted(&self) {
        assert_eq!(self.management.stored(&budget()).await["status"], Value::Null);
    }

    /// Waits until the manager has been stopped in every cluster that the budget leaves it no room for.
    pub async fn until_stopped(&self, replicas: [&Proxy; 2], refused_before: &[usize]) {
        self.list_when(LOCKS, |locks| !locks.is_empty()).await;
        eventually("refusals in the other clusters", async || {
            let refused = refusals(replicas).await;
            let stopped = refused.iter().zip(refused_before).filter(|(now, before)| now > before);
            (stopped.count() >= CLUSTERS - BUDGET).then_some(()).ok_or(refused)
        })
        .await;
    }

    /// The manual's last step.
    pub async fn unlock(&self) {
        for lock in self.list_when(LOCKS, |locks| !locks.is_empty()).await {
            let line = format!("unlock {}", lock["metadata"]["name"].as_str().unwrap());
            lab::run(self.fleetgate(&line), "").await.ok();
        }
    }

    pub async fn assert_unlocked(&self) {
        assert_eq!(self.list_when(LOCKS, |_| true).await, [] as [Value; 0]);
    }
}

fn budget() -> Value {
    deletion_budget("fleetgate", "fleet", &json!({"maxClusters": BUDGET, "window": "1h"}))
}

/// The deletions that were refused in each of the clusters `c0`, `c1` and so on.
pub async fn refusals(replicas: [&Proxy; 2]) -> Vec<usize> {
    let scrape =
        replicas[0].admin("/metrics").await.text() + &replicas[1].admin("/metrics").await.text();
    let of_cluster = |number| {
        let series = format!("/c{number}\",code=\"403\",verb=\"delete\"}} ");
        scrape.lines().filter_map(|line| line.split_once(&series)?.1.parse::<usize>().ok()).sum()
    };
    (0..CLUSTERS).map(of_cluster).collect()
}

/// Reports how many clusters have a new UID for any object, and holds that against the budget.
pub fn assert_within_budget(change: &str, before: &[Vec<Value>], after: &[Vec<Value>]) {
    let harmed = before.iter().zip(after).filter(|(before, after)| before != after).count();
    println!("through fleetgate, {change}: {harmed} of {CLUSTERS} clusters lost an object");
    assert!(harmed <= BUDGET);
}

pub async fn until_all_is_lost(change: &str, clusters: &[Cluster], names: &[&str]) {
    for cluster in clusters {
        for name in names {
            until("a deletion", async || cluster.stored(&deployed(name, 0)).await.is_null()).await;
        }
    }
    println!("directly, {change}: all {} clusters lost every object", clusters.len());
}
