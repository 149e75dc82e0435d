//! `fleetgate agent enrol`, and `fleetgate register --agent`.

use lab::fixtures::{capi_cluster, decoded, eks_secret, object};
use lab::{Kubectl, Management, Output, until};

use super::*;

/// An operator with the contexts of [`Fleet::contexts`], and a running proxy.
struct Operator {
    tenant: Tenant,
    kubectl: Kubectl,
    proxy: Proxy,
}

impl Operator {
    async fn new(settings: &Value) -> Self {
        let tenant = Tenant::new().await;
        let kubectl = tenant.fleet.contexts();
        let proxy = tenant.proxy().with_agents().with(settings).start().await;
        kubectl.home.write("ca.crt", &proxy.ca().pem);
        Self { tenant, kubectl, proxy }
    }

    /// Enrols `a` as Cluster API would, and returns its id.
    async fn capi(&self) -> String {
        let Tenant { ns, fleet } = &self.tenant;
        self.tenant.apply(&capi_cluster(ns, "edge")).await;
        self.tenant.apply(&eks_secret(ns, "edge", &unreachable(&fleet.a.admin()))).await;
        self.tenant.id("capi", "edge")
    }

    async fn enrol(&self, id: &str, flags: &str) -> Output {
        let usual = format!(
            "--server https://{} --certificate-authority ca.crt --image image:1 --agent-namespace {}",
            self.proxy.agents_address(),
            self.tenant.ns
        );
        run_beside(&self.kubectl, format!("agent enrol {id} {usual} {flags}").trim()).await
    }

    async fn hashes(&self) -> Value {
        let cluster =
            self.tenant.fleet.management.stored(&capi_cluster(&self.tenant.ns, "edge")).await;
        cluster["metadata"]["annotations"][ANNOTATION].clone()
    }

    async fn installed(&self, kind: &str) -> Value {
        let version = if kind == "Secret" { "v1" } else { "apps/v1" };
        self.tenant.fleet.a.stored(&object(version, kind, &self.tenant.ns, "fleetgate-agent")).await
    }

    /// Runs the installed Deployment's command on its Secret's files, as a kubelet would.
    async fn run_installed(&self) -> (lab::Process, lab::Folder) {
        let folder = lab::Folder::new();
        let secret = self.installed("Secret").await;
        for key in ["token", "ca.crt"] {
            folder.write(key, decoded(&secret, key));
        }
        let deployment = self.installed("Deployment").await;
        let arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"].as_array();
        let local = |argument: &Value| {
            let argument = argument.as_str().unwrap().replace("0.0.0.0:8080", "127.0.0.1:0");
            argument.replace("/etc/fleetgate-agent", folder.path().to_str().unwrap())
        };
        let mut command = std::process::Command::new(BINARY);
        command.env_clear().args(arguments.unwrap().iter().map(local));
        command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        command.env("KUBERNETES_SERVICE_PORT", self.tenant.fleet.a.address.port().to_string());
        (lab::Process::spawn(&mut command, folder.join("log")), folder)
    }
}

#[tokio::test]
async fn a_rerun_reuses_the_installed_token_or_adds_a_hash() {
    let operator = Operator::new(&json!({})).await;
    let id = operator.capi().await;
    let dry = operator.enrol(&id, "--context a --dry-run").await.ok();
    assert_eq!(dry.matches("created (dry run)").count(), 4);
    assert!(operator.hashes().await.is_null() && operator.installed("Secret").await.is_null());

    let output = operator.enrol(&id, "--context a").await;
    let token = decoded(&operator.installed("Secret").await, "token");
    assert!(!format!("{output:?}").contains(&token));
    assert_eq!(output.ok().matches(" created\n").count(), 4);
    let first = Agent::hash(&token);
    assert_eq!(operator.hashes().await, first);
    let _agent = operator.run_installed().await;
    operator.proxy.healthy(&id).await;

    let ns = &operator.tenant.ns;
    let edit = format!("--context a -n {ns} set env deployment/fleetgate-agent NO_PROXY=kept");
    operator.kubectl.run(&edit).await.ok();
    assert_eq!(operator.enrol(&id, "--context a").await.ok().matches(" unchanged\n").count(), 3);
    operator.enrol(&id, "--context a --target 127.0.0.1:6443").await.ok();
    let bare = format!("agent enrol {id} --context a --agent-namespace {ns} --image image:2");
    run_beside(&operator.kubectl, &format!("{bare} --server https://127.0.0.1:2")).await.ok();
    assert_eq!(decoded(&operator.installed("Secret").await, "ca.crt"), operator.proxy.ca().pem);
    let deployment = operator.installed("Deployment").await;
    assert_eq!(deployment.to_string().matches("--server=").count(), 1);
    assert_contains(&deployment, "--server=https://127.0.0.1:2");
    assert_contains(&deployment, "--certificate-authority=");
    assert_contains(&deployment, "--target=127.0.0.1:6443");
    assert_contains(&deployment, "kept");
    assert_eq!(operator.hashes().await, first);

    operator.kubectl.run(&format!("--context a -n {ns} delete secret fleetgate-agent")).await.ok();
    operator.enrol(&id, "--context a").await.ok();
    let second = Agent::hash(&decoded(&operator.installed("Secret").await, "token"));
    assert_eq!(operator.hashes().await, format!("{first},{second}"));
}

#[tokio::test]
async fn printed_manifests_install_an_agent_that_a_later_run_takes_over() {
    let operator = Operator::new(&json!({})).await;
    let id = operator.capi().await;
    let manifests = operator.enrol(&id, "").await.ok();
    operator.kubectl.feed("--context a apply -f -", manifests).await.ok();
    let _agent = operator.run_installed().await;
    operator.proxy.healthy(&id).await;

    let hashes = operator.hashes().await;
    assert_eq!(operator.enrol(&id, "--context a").await.ok().matches(" unchanged\n").count(), 3);
    assert_eq!(operator.hashes().await, hashes);
}

#[tokio::test]
async fn a_failure_in_either_cluster_leaves_the_other_as_it_was() {
    let operator = Operator::new(&json!({})).await;
    let tenant = &operator.tenant;
    let absent = operator.enrol(&tenant.id("capi", "absent"), "--context a").await;
    assert_contains(absent.failed(), "not found");
    assert_contains(operator.enrol(ONLY, "--context a").await.failed(), "sources.file");

    let id = operator.capi().await;
    assert_contains(
        operator.enrol(&id, "--context lab").await.failed(),
        "is the management cluster",
    );
    let expected = annotated(
        capi_cluster(&tenant.ns, "edge"),
        "fleetgate.dev/expected-uid",
        &tenant.fleet.b.uid().await,
    );
    tenant.apply(&expected).await;
    assert_contains(operator.enrol(&id, "--context a").await.failed(), "is not the cluster");
    tenant.apply(&annotated(capi_cluster(&tenant.ns, "edge"), ANNOTATION, "oops")).await;
    assert_contains(operator.enrol(&id, "--context a").await.failed(), "entry 1 is not");
    assert!(operator.installed("Secret").await.is_null());

    tenant.apply(&capi_cluster(&tenant.ns, "edge")).await;
    let other = tenant.enrol("other", &tenant.fleet.a.admin().kubeconfig()).await;
    operator.enrol(&other, "--context a").await.ok();
    assert_contains(operator.enrol(&id, "--context a").await.failed(), &format!("is for {other}"));
    assert!(operator.hashes().await.is_null());
}

#[tokio::test]
async fn register_does_both_steps_and_its_token_is_renewed_through_the_tunnel() {
    let operator = Operator::new(&json!({"credentials": {"renewWithin": "1s"}})).await;
    let Tenant { ns, fleet } = &operator.tenant;
    let rules = json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["patch"]}]);
    fleet.management.grant(ns, Management::USER, &rules).await;
    let usual = format!("edge -n {ns} --context a");
    let register = format!(
        "register {usual} --server https://127.0.0.1:1 --agent --agent-server https://{} \
         --agent-certificate-authority ca.crt --agent-image image:1 --agent-namespace {ns}",
        operator.proxy.agents_address()
    );
    let output = run_beside(&operator.kubectl, &register).await;
    assert!(!output.stderr.contains("warning"), "{output:?}");
    output.ok();
    let secret = async || fleet.management.stored(&object("v1", "Secret", ns, "edge")).await;
    let first = secret().await;

    let _agent = operator.run_installed().await;
    operator.proxy.healthy(&operator.tenant.id("secret", "edge")).await;
    until("a renewal", async || secret().await["data"]["token"] != first["data"]["token"]).await;
    for again in [register, format!("register {usual}")] {
        run_beside(&operator.kubectl, &again).await.ok();
        assert_eq!(secret().await["metadata"]["annotations"], first["metadata"]["annotations"]);
    }

    run_beside(&operator.kubectl, &format!("unregister {usual}")).await.ok();
    assert!(operator.installed("Secret").await.is_null());
    assert!(operator.installed("Deployment").await.is_null());
}
