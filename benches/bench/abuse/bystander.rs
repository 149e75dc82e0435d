//! The bystander is a well-behaved caller that runs during the abuse. It has its own thread, so
//! that the load generator cannot delay it.

use std::time::{Duration, Instant};

use lab::{Call, Client, Proxy};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::origin::{BUSY_EVENTS, BUSY_WATCH, LIST, SMALL};
use crate::rig::Rig;

pub const ACCOUNT: &str = "bystander";
const TOKENS: usize = 200;
/// A request that takes longer than this counts as failed.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Bystander {
    stop: oneshot::Sender<()>,
    work: JoinHandle<Seen>,
}

#[derive(Default)]
pub struct Seen {
    pub requests: usize,
    pub failures: Vec<String>,
    pub slowest: Duration,
}

/// Creates distinct tokens for the bystander's account. A proxy must review each one the first time
/// that it sees it.
pub async fn tokens(rig: &Rig, ns: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    for _ in 0..TOKENS {
        tokens.push(rig.management.token(ns, ACCOUNT, &json!({})).await);
    }
    tokens
}

impl Bystander {
    pub fn start(proxy: &Proxy, cluster: &str, tokens: Vec<String>) -> Self {
        let client = proxy.client(&tokens[0], cluster);
        let (stop, mut stopped) = oneshot::channel();
        let work = async move {
            let mut seen = Seen::default();
            for token in tokens.iter().cycle() {
                seen.round(&client, token).await;
                if stopped.try_recv().is_ok() {
                    break;
                }
            }
            seen
        };
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { stop, work: spawn_blocking(move || runtime().block_on(work)) }
    }

    pub async fn stop(self) -> Seen {
        let _ = self.stop.send(());
        self.work.await.unwrap()
    }
}

impl Seen {
    /// Sends the requests that are typical of a controller, first on the existing connection and
    /// then on new ones.
    async fn round(&mut self, client: &Client, new_token: &str) {
        self.expect("a read", client.get(SMALL), 2 << 10).await;
        self.expect("a write", client.call("PUT", SMALL).body(vec![0; 100 << 10]), 2 << 10).await;
        self.expect("a list", client.get(LIST), 1 << 20).await;
        self.expect("a watch", client.get(BUSY_WATCH), BUSY_EVENTS << 10).await;
        self.expect("HTTP/1.1", client.over_http1().get(SMALL), 2 << 10).await;
        self.expect("a new token", client.apart().with_token(new_token).get(SMALL), 2 << 10).await;
    }

    async fn expect(&mut self, what: &str, call: Call, length: usize) {
        let began = Instant::now();
        let failure = match tokio::time::timeout(PATIENCE, call.try_answer()).await {
            Ok(Ok(answer)) if (answer.code, answer.body.len()) == (200, length) => None,
            Ok(Ok(answer)) => Some(format!("{} {:.300}", answer.code, answer.text())),
            Ok(Err(error)) => Some(format!("{error:?}")),
            Err(elapsed) => Some(elapsed.to_string()),
        };
        self.requests += 1;
        self.failures.extend(failure.map(|failure| format!("{what}: {failure}")));
        self.slowest = self.slowest.max(began.elapsed());
    }
}
