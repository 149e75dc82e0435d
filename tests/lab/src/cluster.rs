//! A real kube-apiserver. Each has its own CA and signing key, so a request that is sent to the
//! wrong one fails.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::client::Client;
use crate::etcd::Etcd;
use crate::fixtures::{config_map, merged, object, plural};
use crate::pki::Authority;
use crate::process::{Folder, Process, free_address};
use crate::relay::Relay;
use crate::tools::tool;
use crate::wait::eventually;

/// Audits only lists, watches and reads of Secrets, which are the calls that tests count.
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- {level: None, users: ['system:apiserver']}
- {level: Metadata, verbs: [list, watch, delete]}
- {level: Metadata, verbs: [get], resources: [{group: '', resources: [secrets]}]}
";

pub struct Cluster {
    pub address: SocketAddr,
    pub ca: Arc<Authority>,
    pub process: Process,
    admin_token: String,
    flags: Vec<String>,
    /// `None` if it shares the etcd of this process.
    own_etcd: Option<Etcd>,
    pub folder: Folder,
}

/// A second API server of a cluster.
pub struct Sibling {
    pub server: Cluster,
    /// Its only way to etcd.
    pub etcd: Relay,
}

impl Cluster {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    pub async fn start_with(extra_flags: &[&str]) -> Self {
        // One etcd serves many API servers, each under its own prefix.
        static ETCD: tokio::sync::OnceCell<Etcd> = tokio::sync::OnceCell::const_new();
        Self::start_on(ETCD.get_or_init(Etcd::start).await, extra_flags).await
    }

    /// Starts a cluster with an etcd of its own, and so with versions of its own.
    pub async fn start_alone() -> Self {
        let etcd = Etcd::start().await;
        let cluster = Self::start_on(&etcd, &[]).await;
        Self { own_etcd: Some(etcd), ..cluster }
    }

    async fn start_on(etcd: &Etcd, extra_flags: &[&str]) -> Self {
        let folder = Folder::new();
        let ca = Arc::new(Authority::new());
        let address = free_address();
        let serving = ca.server();
        let signing = rcgen::KeyPair::generate().unwrap();
        let admin_token = format!("admin-{}", fastrand::u64(..));
        let file = |flag: &str, content: &str| format!("--{flag}={}", folder.write(flag, content));
        let mut flags = vec![
            format!("--etcd-servers={}", etcd.url),
            format!("--etcd-prefix=/{}", address.port()),
            format!("--secure-port={}", address.port()),
            format!("--audit-log-path={}", folder.join("audit.log").display()),
            file("audit-policy-file", AUDIT_POLICY),
            file("tls-cert-file", &serving.certificate),
            file("tls-private-key-file", &serving.key),
            file("client-ca-file", &ca.pem),
            file("token-auth-file", &format!("{admin_token},admin,1,system:masters\n")),
            file("service-account-key-file", &signing.public_key_pem()),
            file("service-account-signing-key-file", &signing.serialize_pem()),
        ];
        let fixed = [
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=198.51.100.0/24",
            "--disable-admission-plugins=ServiceAccount",
        ];
        flags.extend(fixed.iter().chain(extra_flags).map(ToString::to_string));
        let process = spawn(&flags, &folder);
        let cluster = Self { address, ca, process, admin_token, flags, own_etcd: None, folder };
        cluster.ready().await;
        cluster
    }

    pub async fn sibling(&self) -> Sibling {
        let etcd = self.flags[0].rsplit_once("//").unwrap().1.parse().unwrap();
        let (etcd, address, folder) = (Relay::to(etcd).await, free_address(), Folder::new());
        let mut flags = self.flags.clone();
        flags[0] = format!("--etcd-servers=http://{}", etcd.address);
        flags[2] = format!("--secure-port={}", address.port());
        flags[3] = format!("--audit-log-path={}", folder.join("audit.log").display());
        let (process, ca, admin_token) =
            (spawn(&flags, &folder), self.ca.clone(), self.admin_token.clone());
        let server = Self { address, ca, process, admin_token, flags, own_etcd: None, folder };
        server.ready().await;
        Sibling { server, etcd }
    }

    /// Kills the API server if it is still running, and starts it again with the same port and
    /// data.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(&self.flags, &self.folder);
        self.ready().await;
    }

    /// A copy of the data of a cluster from [`Self::start_alone`].
    pub async fn snapshot(&mut self) -> Folder {
        self.process.kill();
        let snapshot = self.own_etcd.as_mut().unwrap().snapshot().await;
        self.restart().await;
        snapshot
    }

    /// Goes back to a snapshot, whose revision is not bumped. An empty folder gives a new cluster
    /// with the same address, CA and credentials.
    pub async fn restore(&mut self, snapshot: &Folder) {
        self.process.kill();
        self.own_etcd.as_mut().unwrap().restore(snapshot).await;
        self.restart().await;
    }

    /// Writes until the cluster's revision is over `version`.
    pub async fn pass(&self, version: u64) {
        let filler = config_map("kube-system", "filler");
        loop {
            let changed =
                merged(filler.clone(), &json!({"data": {"n": fastrand::u64(..).to_string()}}));
            let stored = self.apply(&changed).await;
            if stored["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap()
                > version
            {
                return;
            }
        }
    }

    pub async fn revision(&self) -> u64 {
        let list = self.admin().get("/api/v1/namespaces?limit=1").await.ok().json();
        list["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
    }

    pub fn anonymous(&self) -> Client {
        Client::new(self.address, &self.ca.pem)
    }

    pub fn admin(&self) -> Client {
        self.anonymous().with_token(&self.admin_token)
    }

    /// The UID of `kube-system`.
    pub async fn uid(&self) -> String {
        let namespace = self.admin().get("/api/v1/namespaces/kube-system").await.ok().json();
        namespace["metadata"]["uid"].as_str().unwrap().into()
    }

    /// Creates the object, or replaces what earlier calls set.
    pub async fn apply(&self, object: &Value) -> Value {
        let path = format!("{}?fieldManager=lab&force=true", path_of(object));
        let call = self
            .admin()
            .call("PATCH", &path)
            .header("content-type", "application/apply-patch+yaml");
        call.body(object.to_string()).await.ok().json()
    }

    pub async fn create(&self, client: &Client, object: &Value) {
        client.post(path_of(object).rsplit_once('/').unwrap().0, object).await.ok();
    }

    /// Applies a JSON merge patch to a stored object.
    pub async fn patch(&self, object: &Value, patch: &Value) -> Value {
        let call = self.admin().call("PATCH", &path_of(object));
        call.header("content-type", "application/merge-patch+json")
            .body(patch.to_string())
            .await
            .ok()
            .json()
    }

    /// The stored object with this one's kind and name, or null.
    pub async fn stored(&self, object: &Value) -> Value {
        let answer = self.admin().get(&path_of(object)).await;
        if answer.code == 404 { Value::Null } else { answer.ok().json() }
    }

    pub async fn delete(&self, object: &Value) {
        self.admin().call("DELETE", &path_of(object)).await.ok();
    }

    /// Creates a namespace whose name starts with `purpose`, and returns that name.
    pub async fn namespace(&self, purpose: &str) -> String {
        let name = format!("{purpose}-{:x}", fastrand::u32(..));
        self.apply(&object("v1", "Namespace", "", &name)).await;
        name
    }

    /// Returns a token for this ServiceAccount, and creates the account if need be. `spec` is the
    /// spec of the TokenRequest.
    pub async fn token(&self, namespace: &str, account: &str, spec: &Value) -> String {
        let account = object("v1", "ServiceAccount", namespace, account);
        self.apply(&account).await;
        let request =
            self.admin().post(&format!("{}/token", path_of(&account)), &json!({"spec": spec}));
        request.await.ok().json()["status"]["token"].as_str().unwrap().into()
    }

    /// Creates a ServiceAccount that is allowed everything. Returns a client with its token, and
    /// the account.
    pub async fn admin_account(&self) -> (Client, Value) {
        let name = format!("admin-{:x}", fastrand::u32(..));
        let token = self.token("default", &name, &json!({})).await;
        let rules = json!([
            {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]},
            {"nonResourceURLs": ["*"], "verbs": ["*"]},
        ]);
        self.grant("", &format!("system:serviceaccount:default:{name}"), &rules).await;
        (self.anonymous().with_token(&token), object("v1", "ServiceAccount", "default", &name))
    }

    /// Binds `rules` to a user, in a namespace or (if it is empty) everywhere, and waits until they
    /// are in force. Returns the binding.
    pub async fn grant(&self, namespace: &str, user: &str, rules: &Value) -> Value {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let name = format!("grant-{:x}", fastrand::u64(..));
        let kind = if namespace.is_empty() { "ClusterRole" } else { "Role" };
        let new = |kind: &str, fields| {
            merged(object(&format!("{RBAC}/v1"), kind, namespace, &name), &fields)
        };
        // Add a rule that nothing else grants. Once it is in force, the authorizer has caught up.
        let mut rules = rules.as_array().unwrap().clone();
        rules.push(json!({"apiGroups": ["lab"], "resources": [name], "verbs": ["get"]}));
        let binding = new(
            &format!("{kind}Binding"),
            json!({"roleRef": {"apiGroup": RBAC, "kind": kind, "name": name}, "subjects": [{"kind": "User", "name": user}]}),
        );
        self.apply(&new(kind, json!({"rules": rules}))).await;
        self.apply(&binding).await;
        self.allowed(
            user,
            &json!({"namespace": namespace, "group": "lab", "resource": name, "verb": "get"}),
        )
        .await;
        binding
    }

    /// Waits until the authorizer allows `user` these resource attributes.
    pub async fn allowed(&self, user: &str, attributes: &Value) {
        let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
        eventually("a grant to take effect", async || {
            let answer = self
                .admin()
                .post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)
                .await;
            (answer.json()["status"]["allowed"] == true).then_some(()).ok_or(answer)
        })
        .await;
    }

    pub async fn install(&self, crd: &Value) {
        self.apply(crd).await;
        let spec = &crd["spec"];
        let [group, version, plural] =
            [&spec["group"], &spec["versions"][0]["name"], &spec["names"]["plural"]]
                .map(|part| part.as_str().unwrap());
        let path = format!("/apis/{group}/{version}/{plural}");
        eventually("a CRD to be served", async || self.admin().get(&path).await.success()).await;
    }

    /// Returns the events of the API server's audit log for which `wanted` is true.
    pub fn audited(&self, wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
        let log = std::fs::read_to_string(self.folder.join("audit.log")).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).filter(wanted).collect()
    }

    async fn ready(&self) {
        for path in ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"] {
            eventually("kube-apiserver to start", async || {
                self.process.assert_running();
                let answer =
                    self.admin().get(path).try_answer().await.map_err(|error| error.to_string())?;
                answer.success().map_err(|answer| answer.text())
            })
            .await;
        }
    }
}

fn spawn(flags: &[String], folder: &Folder) -> Process {
    Process::spawn(
        Command::new(tool("kube-apiserver")).args(flags),
        folder.join("kube-apiserver.log"),
    )
}

fn path_of(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let version = text(&object["apiVersion"]);
    let metadata = &object["metadata"];
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope =
        metadata["namespace"].as_str().map(|ns| format!("/namespaces/{ns}")).unwrap_or_default();
    let plural = plural(&text(&object["kind"]));
    format!("/{root}/{version}{scope}/{plural}/{}", text(&metadata["name"]))
}
