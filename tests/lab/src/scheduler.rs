//! A real kube-scheduler, as a controller whose informers must not list again.

use serde_json::json;

use crate::client::Client;
use crate::cluster::Cluster;
use crate::fixtures::{merged, object};
use crate::process::Process;
use crate::tools::Kubectl;
use crate::wait::until;

pub struct Scheduler<'a> {
    cluster: &'a Cluster,
    _process: Process,
    _kubectl: Kubectl,
}

impl<'a> Scheduler<'a> {
    /// The name under which the cluster must know the credential that its requests arrive with.
    pub const USER: &'static str = "scheduler";

    /// Returns once its informers have synced.
    pub async fn start(cluster: &'a Cluster, through: &Client) -> Self {
        let kubectl = Kubectl::new(through);
        let mut command = kubectl.command("kube-scheduler");
        command.args([
            "--leader-elect=false",
            "--secure-port=0",
            "--kubeconfig",
            &kubectl.kubeconfig,
        ]);
        let process = Process::spawn(&mut command, kubectl.home.join("scheduler.log"));
        let scheduler = Self { cluster, _process: process, _kubectl: kubectl };
        scheduler.notices("at-start").await;
        scheduler
    }

    /// How many of its lists or watches have ended.
    pub fn count(&self, verb: &str) -> usize {
        let ended = self.cluster.audited(|event| {
            event["verb"] == verb
                && event["user"]["username"] == Self::USER
                && event["userAgent"].as_str().is_some_and(|it| it.starts_with("kube-scheduler"))
                && event["stage"] != "ResponseStarted"
        });
        ended.len()
    }

    /// Makes a pod that fits nowhere, and waits until it is marked. That needs every informer.
    pub async fn notices(&self, name: &str) {
        let spec = json!({"spec": {"containers": [{"name": "c", "image": "none"}]}});
        self.cluster.apply(&merged(object("v1", "Pod", "default", name), &spec)).await;
        let pod = format!("/api/v1/namespaces/default/pods/{name}");
        until("the scheduler", async || {
            self.cluster.admin().get(&pod).await.text().contains("Unschedulable")
        })
        .await;
    }
}
