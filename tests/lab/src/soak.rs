//! Mixed traffic, cancellations and cluster churn, for the soak test and its benchmark.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::fixtures::{annotated, labelled_secret};
use crate::{Agent, Client, Management, Proxy, Scripted, reply, streamed};

const CLUSTERS: usize = 4;
const CALLERS: usize = 4;
const CALLS_PER_ROUND: usize = 60;

pub struct Soak<'a> {
    management: &'a Management,
    namespace: &'a str,
    proxy: &'a Proxy,
    /// Each of these replicas gets the agent of one cluster in each round.
    pub agents_at: &'a [Proxy],
    server: Scripted,
    token: String,
    rounds: u64,
}

impl<'a> Soak<'a> {
    /// `proxy` must serve the `secret` source in `namespace`.
    pub async fn new(management: &'a Management, namespace: &'a str, proxy: &'a Proxy) -> Self {
        let rules =
            json!([{"apiGroups": ["secret.fleetgate.dev"], "resources": ["*"], "verbs": ["*"]}]);
        let token = management.caller(namespace, "soak", &rules).await;
        Self {
            management,
            namespace,
            proxy,
            agents_at: &[],
            server: server().await,
            token,
            rounds: 0,
        }
    }

    /// Enrols clusters with new names, and rotates and removes them under traffic. Returns how
    /// many requests were answered in full.
    pub async fn round(&mut self) -> usize {
        self.rounds += 1;
        let names: Vec<_> =
            (0..CLUSTERS).map(|number| format!("soak-{}-{number}", self.rounds)).collect();
        let ids: Vec<_> =
            names.iter().map(|name| format!("secret/{}/{name}", self.namespace)).collect();
        let secret = |name: &String| {
            let certificate = self.server.ca.client("soak", "soak");
            let client =
                self.server.client().with_token(Scripted::TOKEN).with_certificate(&certificate);
            let secret = labelled_secret(self.namespace, name, &client.kubeconfig());
            let has_agent = names[..self.agents_at.len()].contains(name);
            if has_agent {
                annotated(secret, "fleetgate.dev/agent", &Agent::hash(name))
            } else {
                secret
            }
        };
        let mut agents = Vec::new();
        for (number, (name, id)) in names.iter().zip(&ids).enumerate() {
            self.management.apply(&secret(name)).await;
            agents.extend(
                self.agents_at
                    .get(number)
                    .map(|at| at.agent(id, name, self.server.address).spawn()),
            );
            self.proxy.healthy(id).await;
        }
        let caller = async |number: usize| {
            let mut random = fastrand::Rng::with_seed(self.rounds * 100 + number as u64);
            let client = self.proxy.anonymous().with_token(&self.token);
            let mut answered = 0;
            for _ in 0..CALLS_PER_ROUND {
                let client = client.cluster(&ids[random.usize(..CLUSTERS)]);
                answered += usize::from(call(&client, &mut random).await == Some(200));
            }
            answered
        };
        let churn = async {
            self.management.apply(&secret(&names[0])).await;
            self.management.delete(&secret(&names[1])).await;
        };
        let answered = tokio::join!(join_all((0..CALLERS).map(caller)), churn).0.iter().sum();
        for name in [&names[..1], &names[2..]].concat() {
            self.management.delete(&secret(&name)).await;
        }
        self.server.forget();
        answered
    }
}

async fn call(client: &Client, random: &mut fastrand::Rng) -> Option<u16> {
    let client = if random.u8(..8) == 0 { client.over_http1() } else { client.clone() };
    let answer = match random.u8(..10) {
        0..3 => client.get("/api/v1/pods").try_answer().await,
        3 | 4 => {
            client
                .post("/api/v1/pods", &json!("x".repeat(random.usize(..100_000))))
                .try_answer()
                .await
        }
        5 => {
            client
                .with_token(&format!("invented-{}", random.u64(..)))
                .get("/api")
                .try_answer()
                .await
        }
        6 => {
            let impatience = Duration::from_millis(random.u64(..5));
            tokio::time::timeout(impatience, client.get("/hang").try_answer()).await.ok()?
        }
        7 => {
            let call = client.over_http1().call("POST", "/api/v1/namespaces/a/pods/p/exec");
            let stream = call
                .header("connection", "upgrade")
                .header("upgrade", "SPDY/3.1")
                .try_open()
                .await
                .ok()?;
            let mut session = TokioIo::new(hyper::upgrade::on(stream.reply).await.ok()?);
            return session.write_all(b"abandoned").await.ok().and(None);
        }
        _ => {
            return client
                .get("/api/v1/pods?watch=1")
                .try_open()
                .await
                .ok()?
                .chunk()
                .await
                .ok()
                .and(None);
        }
    };
    Some(answer.ok()?.code)
}

async fn server() -> Scripted {
    Scripted::start(async |request| match (request.uri().path(), request.uri().query()) {
        ("/hang", _) => std::future::pending().await,
        (path, _) if path.ends_with("/exec") => {
            tokio::spawn(async move {
                let mut session = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
                tokio::io::copy(&mut session, &mut tokio::io::sink()).await.ok()
            });
            Ok(reply(101, ""))
        }
        (_, Some(_watch)) => {
            let (feed, body) = streamed();
            let event = Bytes::from(format!("{}\n", json!("x".repeat(3000))));
            tokio::spawn(async move { while feed.send(event.clone()).await {} });
            Ok(reply(200, "").map(|_| body))
        }
        _ => Ok(reply(200, request.into_body().collect().await.unwrap_or_default().to_bytes())),
    })
    .await
}
