//! No caller notices a rotation.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use lab::fixtures::*;
use lab::{Authority, Client, Proxy, Scripted, reply, until};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{Tenant, WATCH, config_maps};

/// A managed cluster that revokes a credential at once, which no real one does, and that
/// remembers each write.
struct Ledger {
    server: Scripted,
    writes: Arc<Mutex<Vec<String>>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Token,
    Certificate,
    Authority,
    RenewalSecretFirst,
    RenewalObjectFirst,
    RegisterAgain,
    Mount,
}

/// Rotates one cluster's credential, in one way, again and again.
struct Rotator<'a> {
    tenant: &'a Tenant,
    proxy: &'a Proxy,
    kind: Kind,
    name: String,
    ledger: Ledger,
    /// The credential that the server accepts now: a token, or a certificate in DER.
    credential: Vec<u8>,
    kubeconfig: Value,
    /// The CA that issued the server's current certificate.
    trusted: String,
}

impl Ledger {
    async fn start() -> Self {
        let writes = Arc::<Mutex<Vec<String>>>::default();
        let record = writes.clone();
        let server = Scripted::start(move |request| {
            let record = record.clone();
            async move {
                if request.method() == "POST" {
                    let body =
                        request.into_body().collect().await.map_err(|_| h2::Reason::CANCEL)?;
                    record.lock().push(String::from_utf8(body.to_bytes().into()).unwrap());
                }
                Ok(reply(200, "{}"))
            }
        });
        Self { server: server.await, writes }
    }
}

impl Rotator<'_> {
    fn id(&self) -> String {
        match self.kind {
            Kind::Mount => format!("file/default/{}", self.name),
            Kind::Token | Kind::Certificate | Kind::Authority => self.tenant.id("capi", &self.name),
            _ => self.tenant.id("sveltos", &self.name),
        }
    }

    /// Revokes the old credential, waits for `gap`, writes the new one, and waits until it is used.
    async fn rotate(&mut self, gap: Duration) {
        let server = self.ledger.server.clone();
        let old_kubeconfig = self.kubeconfig.clone();
        let (credential, user) = match self.kind {
            Kind::Certificate => {
                let issued = server.ca.client("proxy", "admins");
                (issued.der().to_vec(), certificate_user(&issued))
            }
            _ => {
                let token = format!("token-{}", fastrand::u64(..));
                (token.clone().into(), json!({"token": token}))
            }
        };
        let next_ca = Authority::new();
        let overlap = if self.kind == Kind::Authority { &*next_ca.pem } else { "" };
        self.kubeconfig =
            kubeconfig(&server.client().url(), &format!("{}{overlap}", self.trusted), &user);
        server.accept(&credential);
        server.revoke(std::mem::replace(&mut self.credential, credential));
        tokio::time::sleep(gap).await;

        let before = server.requests().len();
        self.write(&old_kubeconfig).await;
        let client = self.proxy.operator(&self.id());
        lab::eventually("the new credential", async || client.get("/api").await.success()).await;
        until("traffic on the new credential", async || server.requests().len() > before + 10)
            .await;
        if self.kind == Kind::Authority {
            server.present(next_ca.server());
            self.trusted = next_ca.pem;
        }
    }

    async fn write(&self, old: &Value) {
        let tenant = self.tenant;
        let ns = &self.tenant.ns;
        let name = &self.name;
        let new = &self.kubeconfig;
        let naming = |key: &str| sveltos_cluster(ns, name, &json!({"kubeconfigKeyName": key}));
        let registered = |kubeconfig| sveltos_secret(ns, name, &[("kubeconfig", kubeconfig)]);
        let renewed = sveltos_secret(ns, name, &[("kubeconfig", old), ("re-kubeconfig", new)]);
        let writes = match self.kind {
            Kind::Token | Kind::Authority => {
                vec![capi_cluster(ns, name), eks_secret(ns, name, new)]
            }
            Kind::Certificate => vec![
                capi_cluster(ns, name),
                secret(ns, &format!("{name}-kubeconfig"), &[("value", new)]),
            ],
            Kind::RenewalSecretFirst => {
                vec![naming("kubeconfig"), renewed, naming("re-kubeconfig")]
            }
            Kind::RenewalObjectFirst => vec![registered(old), naming("re-kubeconfig"), renewed],
            Kind::RegisterAgain => vec![naming("re-kubeconfig"), registered(new)],
            Kind::Mount => {
                return drop(self.proxy.folder().mount(name, &[("value", &new.to_string())]));
            }
        };
        for object in writes {
            tenant.apply(&object).await;
        }
    }
}

/// Reads and writes until told to stop, and returns what it wrote.
async fn traffic(client: Client, worker: usize, stop: &AtomicBool) -> Vec<String> {
    let mut written = Vec::new();
    while !stop.load(Relaxed) {
        let write = json!(format!("{worker}-{}", written.len()));
        client.get("/api/v1/pods").await.ok();
        client.post("/api/v1/pods", &write).await.ok();
        written.push(write.to_string());
    }
    written
}

#[tokio::test]
async fn a_hundred_rotations_fail_no_request_and_apply_no_write_twice() {
    use Kind::*;
    let tenant = Tenant::new().await;
    // `refreshWait` is longer than the default, so that requests still succeed if a busy machine
    // delays the write of the new credential.
    let patient = json!({"upstream": {"refreshWait": "20s"}});
    let proxy = tenant.proxy().path("mount").with(&patient).start().await;

    let exercise = async |kind: Kind| {
        let ledger = Ledger::start().await;
        let mut rotator = Rotator {
            tenant: &tenant,
            proxy: &proxy,
            kind,
            name: format!("{kind:?}").to_lowercase(),
            credential: Scripted::TOKEN.into(),
            kubeconfig: ledger.server.kubeconfig(),
            trusted: ledger.server.ca.pem.clone(),
            ledger,
        };
        rotator.write(&rotator.kubeconfig).await;
        let id = rotator.id();
        let stop = AtomicBool::new(false);
        proxy.healthy(&id).await;
        let workers = join_all((0..3).map(|worker| traffic(proxy.operator(&id), worker, &stop)));
        let rotations = async {
            for round in 0..15 {
                rotator.rotate(Duration::from_millis([1000, 0, 50, 0, 250][round % 5])).await;
            }
            stop.store(true, Relaxed);
        };
        let written = tokio::join!(workers, rotations).0.concat();

        let applied = rotator.ledger.writes.lock().clone();
        assert_eq!(applied.len(), written.len(), "{kind:?}");
        assert_eq!(HashSet::<_>::from_iter(applied), HashSet::from_iter(written), "{kind:?}");
    };
    join_all(
        [
            Token,
            Certificate,
            Authority,
            RenewalSecretFirst,
            RenewalObjectFirst,
            RegisterAgain,
            Mount,
        ]
        .map(exercise),
    )
    .await;

    assert!(proxy.metric("fleetgate_credential_rotations_total").await >= 105.0);
    assert!(proxy.metric("fleetgate_replays_total{cause=\"unauthorized\"}").await > 0.0);
    assert_eq!(proxy.metric("fleetgate_errors_total").await, 0.0);
}

#[tokio::test]
async fn a_real_server_revokes_the_old_token_first_and_nobody_notices() {
    let tenant = Tenant::new().await;
    let cluster = &tenant.fleet.a;
    let ns = cluster.namespace("rotated").await;
    let (old, old_account) = cluster.admin_account().await;
    let (new, _) = cluster.admin_account().await;
    let id = tenant.enrol("c", &old.kubeconfig()).await;
    let proxy = tenant.proxy().with(&json!({"upstream": {"refreshWait": "20s"}})).start().await;
    let client = proxy.operator(&id);
    let mut watch = client.get(&format!("{}?watch=true", config_maps(&ns))).open().await.ok();

    cluster.delete(&old_account).await;
    until("the old token to die", async || old.apart().get("/api").await.code == 401).await;
    let write =
        tokio::spawn(client.post(&config_maps(&ns), &config_map(&ns, "during")).into_future());
    proxy.status_when(&id, |status| status["stage"] == "authenticate").await;
    tenant.enrol("c", &new.kubeconfig()).await;

    assert_eq!(write.await.unwrap().code, 201);
    assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], "during");
    let watches =
        cluster.audited(|event| event["verb"] == "watch" && event["objectRef"]["namespace"] == ns);
    assert_eq!(watches.len(), 1, "the watch reconnected");
    assert!(proxy.healthy(&id).await["credential"]["rotatedAt"].is_string());
}

#[tokio::test]
async fn a_token_is_never_sent_to_the_server_of_another_version() {
    let tenant = Tenant::new().await;
    let servers = [Scripted::plain().await, Scripted::plain().await];
    let id = tenant.enrol("c", &servers[0].kubeconfig_with("0-first")).await;
    servers[0].accept("0-first");
    let proxy = tenant.proxy().with(&json!({"upstream": {"refreshWait": "20s"}})).start().await;

    let stop = AtomicBool::new(false);
    let moves = async {
        let mut previous = (0, "0-first".to_owned());
        for version in 1..=20 {
            let at = version % 2;
            let token = format!("{}-{version}", version % 2);
            servers[at].accept(&token);
            servers[previous.0].revoke(&previous.1);
            tenant.enrol("c", &servers[at].kubeconfig_with(&token)).await;
            let sent = format!("Bearer {token}");
            until("the move", async || {
                servers[at].received().iter().any(|r| r.values("authorization") == [&sent])
            })
            .await;
            previous = (at, token);
        }
        stop.store(true, Relaxed);
    };
    tokio::join!(join_all((0..4).map(|worker| traffic(proxy.operator(&id), worker, &stop))), moves);

    for (at, server) in servers.iter().enumerate() {
        let own = format!("Bearer {at}-");
        assert!(
            server
                .received()
                .iter()
                .all(|request| request.values("authorization")[0].starts_with(&own))
        );
    }
}

#[tokio::test]
async fn a_new_certificate_ends_watches_cleanly_and_spares_other_streams() {
    let tenant = Tenant::new().await;
    let (server, mut feeds) = Scripted::streaming().await;
    let enrol = async || {
        let certificate = server.ca.client("proxy", "admins");
        server.accept(certificate.der());
        tenant.enrol("c", &server.client().with_certificate(&certificate).kubeconfig()).await
    };
    let id = enrol().await;
    let proxy = tenant.proxy().with(&json!({"upstream": {"retireOver": "100ms"}})).start().await;
    let mut watch = proxy.operator(&id).get(WATCH).open().await;
    let mut log = proxy.operator(&id).get("/api/v1/namespaces/a/pods/p/log?follow=1").open().await;
    let _events = feeds.recv().await;
    let lines = feeds.recv().await.unwrap();

    enrol().await;
    assert_eq!(watch.event().await, None);
    lines.send("still here").await;
    assert_eq!(log.chunk().await.unwrap().unwrap(), "still here");
    drop(log);
    // All that remains is the probe's connection, with the new certificate.
    proxy.metric_when("fleetgate_upstream_connections", |open| open == 1.0).await;
}
