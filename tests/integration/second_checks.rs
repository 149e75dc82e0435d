//! A grant has no effect that the same rule would not have under RBAC. The oracle is a real API
//! server, which gets each write directly from a ServiceAccount with the matching role.

use lab::fixtures::{base64, merged, object};
use lab::{Answer, Client, Cluster, Kubectl, Proxy, Scripted};
use serde_json::{Value, json};

use crate::support::*;

const RBAC: &str = "rbac.authorization.k8s.io";
const JSON: &str = "application/json";
const APPLY: &str = "application/apply-patch+yaml";

/// Two callers with the same rule, of which one goes through the proxy.
struct Twins {
    direct: Client,
    proxied: Client,
}

struct Setting {
    tenant: Tenant,
    cluster: Cluster,
    proxy: Proxy,
    id: String,
}

impl Setting {
    /// The cluster is the test's own, since some writes change what it allows.
    async fn new() -> Self {
        let (tenant, cluster) = tokio::join!(Tenant::new(), Cluster::start());
        let id = tenant.enrol("c", &cluster.admin().kubeconfig()).await;
        let proxy = tenant.proxy().with(&finer_grants()).start().await;
        Self { tenant, cluster, proxy, id }
    }

    /// Each of `resources` is as a grant names it. An empty `namespace` means the whole cluster.
    async fn twins(&self, namespace: &str, resources: &[&str], verbs: &[&str]) -> Twins {
        let account = &format!("twin-{}", fastrand::u32(..));
        let in_role = |named: &&str| {
            let (resource, subresource) = named.split_at(named.find('/').unwrap_or(named.len()));
            let (name, group) = resource.split_once('.').unwrap_or((resource, ""));
            let group = if name == "*" { "*" } else { group };
            json!({"apiGroups": [group], "resources": [format!("{name}{subresource}")], "verbs": verbs})
        };
        let user = format!("system:serviceaccount:default:{account}");
        self.cluster.grant(namespace, &user, &resources.iter().map(in_role).collect()).await;
        let token = self.cluster.token("default", account, &json!({})).await;
        let scope = format!("c/{namespace}");
        let grant = json!([may_use(&[]), rule(resources, verbs, &[scope.trim_end_matches('/')])]);
        Twins {
            direct: self.cluster.anonymous().with_token(&token),
            proxied: self.proxy.client(&self.tenant.caller(account, &grant).await, &self.id),
        }
    }
}

async fn write(client: &Client, method: &str, path: &str, kind: &str, body: &Value) -> Answer {
    let call =
        client.call(method, &format!("{path}?fieldManager=test")).header("content-type", kind);
    call.body(body.to_string()).await
}

/// A valid object of each of several kinds, with its collection's path.
fn samples(namespace: &str, name: &str) -> Vec<(String, Value)> {
    let pod = json!({"spec": {"hostPID": true, "containers": [{"name": "c", "image": "none"}]}});
    let role = json!({"rules": [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]});
    let binding =
        json!({"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin"}});
    let service = json!({"spec": {"clusterIP": "None"}});
    let rbac = &format!("{RBAC}/v1");
    let sample = |(version, kind, namespace, fields): (&str, &str, &str, &Value)| {
        let root = if version == "v1" { "api" } else { "apis" };
        let scope =
            if namespace.is_empty() { "".into() } else { format!("/namespaces/{namespace}") };
        let path = format!("/{root}/{version}{scope}/{}s", kind.to_lowercase());
        (path, merged(object(version, kind, namespace, name), fields))
    };
    Vec::from(
        [
            ("v1", "Pod", namespace, &pod),
            ("v1", "Service", namespace, &service),
            ("v1", "Node", "", &json!({})),
            ("coordination.k8s.io/v1", "Lease", namespace, &json!({})),
            (rbac, "Role", namespace, &role),
            (rbac, "RoleBinding", namespace, &binding),
            (rbac, "ClusterRole", "", &role),
            (rbac, "ClusterRoleBinding", "", &binding),
        ]
        .map(sample),
    )
}

#[tokio::test]
async fn for_each_set_of_verbs_the_same_objects_exist_afterwards_as_under_the_matching_role() {
    let setting = Setting::new().await;
    let cluster = &setting.cluster;
    let verbs = ["create", "update", "patch", "escalate", "bind"];
    let mut made = 0;
    for set in 1..1 << verbs.len() {
        let held = verbs.iter().enumerate().filter(|(index, _)| set & 1 << index != 0);
        let held = Vec::from_iter(held.map(|(_, verb)| *verb));
        let scope = if set % 3 == 0 { "default" } else { "" };
        let twins = setting.twins(scope, &["*"], &held).await;
        for (method, kind) in [("POST", JSON), ("PUT", JSON), ("PATCH", APPLY)] {
            let outcomes = async |client: &Client, side: &str| {
                let name = format!("{side}-{set}-{}", method.to_lowercase());
                let mut outcomes = Vec::new();
                for (collection, body) in samples("default", &name) {
                    let path = format!("{collection}/{name}");
                    let target = if method == "POST" { &collection } else { &path };
                    let code = write(client, method, target, kind, &body).await.code;
                    outcomes.push((collection, code, cluster.stored(&body).await.is_object()));
                }
                outcomes
            };
            let (direct, proxied) = tokio::join!(
                outcomes(&twins.direct, "direct"),
                outcomes(&twins.proxied, "proxied")
            );
            for (direct, proxied) in direct.iter().zip(&proxied) {
                assert_eq!(proxied, direct, "{method} with {held:?} in {scope:?}");
                made += usize::from(proxied.2);
            }
        }
    }
    assert!(made > 100, "only {made} objects were made");
}

#[tokio::test]
async fn a_caller_without_create_still_changes_what_exists_and_only_it_pays_for_a_read() {
    let setting = Setting::new().await;
    let editor = setting.twins("", &["*"], &["patch", "update"]).await.proxied;
    for (collection, body) in samples("default", "there").into_iter().take(4) {
        let stored = setting.cluster.apply(&body).await;
        let path = format!("{collection}/there");
        write(&editor, "PUT", &path, JSON, &stored).await.ok();
        let changed = labelled(body, &json!({"changed": "yes"}));
        write(&editor, "PATCH", &path, APPLY, &changed).await.ok();
        assert_eq!(setting.cluster.stored(&changed).await["metadata"]["labels"]["changed"], "yes");
    }
    let (collection, body) = samples("default", "absent").remove(0);
    for kind in
        [APPLY, "Application/Apply-Patch+YAML; charset=utf-8", "application/apply-patch+cbor"]
    {
        let refusal = write(&editor, "PATCH", &format!("{collection}/absent"), kind, &body).await;
        assert_contains(refusal.refused(403, "Forbidden"), "verbs: [create]");
    }

    let server = Scripted::plain().await;
    let id = setting.tenant.enrol("scripted", &server.kubeconfig()).await;
    setting.proxy.healthy(&id).await;
    for (name, verbs, reads) in [("maker", &["patch", "create"][..], 0), ("editor", &["patch"], 1)]
    {
        let token =
            setting.tenant.caller(name, &json!([may_use(&[]), rule(&["*"], verbs, &[])])).await;
        let path = format!("{collection}/{name}");
        write(&setting.proxy.client(&token, &id), "PATCH", &path, APPLY, &body).await.ok();
        assert_eq!(server.received().iter().filter(|it| it.target == path).count(), reads);
    }
}

/// The API server asks for `create` before it validates, so an empty object shows what a PUT would do.
#[tokio::test]
async fn a_put_of_an_absent_object_gets_the_api_servers_own_code_for_each_of_its_resources() {
    let setting = Setting::new().await;
    let twins = setting.twins("", &["*"], &["update", "escalate", "bind"]).await;
    let admin = setting.cluster.admin();
    let groups = admin.get("/apis").await.json()["groups"].take();
    let groups =
        groups.as_array().unwrap().iter().map(|it| &it["preferredVersion"]["groupVersion"]);
    let mut compared = 0;
    for version in groups.map(|it| it.as_str().unwrap()).chain(["v1"]) {
        let root = format!("/{}/{version}", if version == "v1" { "api" } else { "apis" });
        for resource in admin.get(&root).await.json()["resources"].as_array().unwrap() {
            let named = resource["name"].as_str().unwrap();
            let (plural, subresource) = named.split_at(named.find('/').unwrap_or(named.len()));
            let has_more_checks = ["certificates", "admissionreg", "resource.k8s"];
            if !resource["verbs"].to_string().contains("update")
                || !matches!(subresource, "" | "/status")
                || has_more_checks.iter().any(|group| version.starts_with(group))
            {
                continue;
            }
            let scope = if resource["namespaced"] == true { "/namespaces/default" } else { "" };
            let path = format!("{root}{scope}/{plural}/absent{subresource}");
            let body = object(version, resource["kind"].as_str().unwrap(), "", "absent");
            let direct = write(&twins.direct, "PUT", &path, JSON, &body).await;
            let proxied = write(&twins.proxied, "PUT", &path, JSON, &body).await;
            // The API server finds a few of these empty objects invalid before it asks for `create`.
            let expected = if matches!(direct.code, 422 | 500) { 403 } else { direct.code };
            assert_eq!(proxied.code, expected, "{path}: {}", direct.text());
            compared += 1;
        }
    }
    assert!(compared > 50, "only {compared} resources were compared");
}

#[tokio::test]
async fn approving_a_certificate_or_writing_a_policy_needs_the_api_servers_further_right() {
    let setting = Setting::new().await;
    let cluster = &setting.cluster;
    let key = rcgen::KeyPair::generate().unwrap();
    let request =
        rcgen::CertificateParams::default().serialize_request(&key).unwrap().pem().unwrap();
    let spec = json!({"request": base64(request), "signerName": "example.com/s", "usages": ["client auth"]});
    let requests = "certificatesigningrequests.certificates.k8s.io";
    let path = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
    for (verbs, expected) in [(&["update"][..], 403), (&["update", "approve"], 200)] {
        let resources = [&*format!("{requests}/approval"), "signers.certificates.k8s.io"];
        let twins = setting.twins("", &resources, verbs).await;
        for client in [twins.direct, twins.proxied] {
            let name = format!("request-{}", fastrand::u32(..));
            let new = object("certificates.k8s.io/v1", "CertificateSigningRequest", "", &name);
            let stored = cluster.apply(&merged(new, &json!({"spec": spec}))).await;
            let approval =
                json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}});
            let approved = merged(stored, &approval);
            let answer =
                write(&client, "PUT", &format!("{path}/{name}/approval"), JSON, &approved).await;
            assert_eq!(answer.code, expected, "{verbs:?}: {}", answer.text());
        }
    }

    let policies = "validatingadmissionpolicies.admissionregistration.k8s.io";
    let path = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    let rules = json!([{"apiGroups": ["none"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*"]}]);
    let policy = json!({"metadata": {"generateName": "policy-"}, "spec": {
        "paramKind": {"apiVersion": "v1", "kind": "Secret"},
        "matchConstraints": {"resourceRules": rules},
        "validations": [{"expression": "true"}],
    }});
    for (resource, is_made) in [(policies, false), ("*", true)] {
        let twins = setting.twins("", &[resource], &["create", "get"]).await;
        for client in [twins.direct, twins.proxied] {
            assert_eq!(client.post(path, &policy).await.code == 201, is_made, "{resource}");
        }
    }
}

#[tokio::test]
async fn what_needs_no_grant_or_a_narrow_one_is_what_rbac_gives() {
    let setting = Setting::new().await;
    let twins = setting.twins("", &["users"], &["impersonate"]).await;
    for client in [&twins.direct, &twins.proxied] {
        for (path, expected) in
            [("/readyz?verbose", 200), ("/readyz/etcd", 403), ("/livez/etcd", 403)]
        {
            assert_eq!(client.get(path).await.code, expected, "{path}");
        }
        for (user, expected) in [("ann", 200), ("system:serviceaccount:kube-system:default", 403)] {
            assert_eq!(client.get("/api").header("impersonate-user", user).await.code, expected);
        }
        assert_contains(Kubectl::new(client).run("auth whoami").await.ok(), "Username");
    }
}

/// The lab's API server has this option behind an alpha gate, so a stand-in gets the deletions.
#[tokio::test]
async fn an_unsafe_deletion_needs_its_own_verb_in_every_encoding() {
    const OPTION: &str = "ignoreStoreReadErrorWithClusterBreakingPotential";
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &Scripted::plain().await.kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let caller = async |name, verbs: &[&str]| {
        proxy.client(
            &tenant.caller(name, &json!([may_use(&[]), rule(&["*"], verbs, &[])])).await,
            &id,
        )
    };
    let careful = caller("careful", &["delete"]).await;
    let trusted = caller("trusted", &["delete", "unsafe-delete-ignore-read-errors"]).await;
    for is_unsafe in [false, true] {
        let flag = u8::from(is_unsafe);
        let in_cbor =
            [&[0xd9, 0xd9, 0xf7, 0xa1, 0x58, 48], OPTION.as_bytes(), &[0xf4 + flag]].concat();
        for (query, kind, body) in [
            (format!("{OPTION}={is_unsafe}"), JSON, Vec::new()),
            (String::new(), JSON, format!(r#"{{"\u0069{}": {is_unsafe}}}"#, &OPTION[1..]).into()),
            (String::new(), "application/yaml", format!("{OPTION}: {is_unsafe}").into()),
            (
                String::new(),
                "application/vnd.kubernetes.protobuf",
                [&b"k8s\0\x12\x02\x30"[..], &[flag]].concat(),
            ),
            (String::new(), "application/cbor", in_cbor),
        ] {
            let delete = |client: &Client| {
                let call = client.call("DELETE", &format!("/api/v1/nodes/n?{query}"));
                call.header("content-type", kind).body(body.clone())
            };
            assert_eq!(delete(&careful).await.code, if is_unsafe { 403 } else { 200 }, "{kind}");
            delete(&trusted).await.ok();
        }
    }
    careful.call("DELETE", "/api/v1/nodes/n").body("{").await.refused(400, "BadRequest");
}

#[tokio::test]
async fn an_apply_without_create_cannot_make_an_object_again_that_is_deleted_while_it_is_sent() {
    let (tenant, cluster) = (Tenant::new().await, &fleet().await.a);
    let namespace = cluster.namespace("pinned").await;
    let secret = object("v1", "Secret", &namespace, "s");
    let path = format!("/api/v1/namespaces/{namespace}/secrets/s");
    cluster.apply(&secret).await;
    let id = tenant.enrol("c", &cluster.admin().kubeconfig()).await;
    let token =
        tenant.caller("c", &json!([may_use(&[]), rule(&["secrets"], &["patch"], &[])])).await;
    let proxy = tenant.proxy().start().await;

    let (feed, body) = lab::streamed();
    let apply = proxy.client(&token, &id);
    let apply = apply.call("PATCH", &format!("{path}?fieldManager=test&force=true"));
    let delete = async {
        let is_read = |event: &Value| event["verb"] == "get" && event["requestURI"] == path;
        lab::until("the proxy's read", async || !cluster.audited(is_read).is_empty()).await;
        cluster.delete(&secret).await;
        feed.send(secret.to_string()).await;
        drop(feed);
    };
    let (answer, ()) =
        tokio::join!(apply.header("content-type", APPLY).streaming(body).into_future(), delete);
    assert_eq!(answer.code, 409, "{}", answer.text());
    assert_eq!(cluster.admin().get(&path).await.code, 404);
}

#[tokio::test]
async fn an_apply_in_yaml_without_create_has_the_same_result_as_directly() {
    let setting = Setting::new().await;
    setting.cluster.install(&lab::fixtures::crd("example.com/v1/Widget", "Namespaced")).await;
    let twins = setting.twins("", &["widgets.example.com"], &["patch"]).await;
    let mut specs = Vec::new();
    for (name, client) in [("direct", &twins.direct), ("proxied", &twins.proxied)] {
        setting.cluster.apply(&object("example.com/v1", "Widget", "default", name)).await;
        let yaml = format!(
            "apiVersion: example.com/v1\nkind: Widget\nmetadata: {{name: {name}}}\nspec:\n  \
             plain: [0644, 0o17, 0x1F, 1_000, 1e3, 0.1, 1.10, +1, 9007199254740993, yes, Off, n, ~, \
             2027-01-02, 1:30, '1', 1.2.3, é]\n  a: &a {{b: c}}\n  d: {{<<: *a}}\n  text: |\n    one\n    two\n"
        );
        let path = format!("/apis/example.com/v1/namespaces/default/widgets/{name}?fieldManager=t");
        let call = client.call("PATCH", &path).header("content-type", APPLY).body(yaml);
        specs.push(call.await.ok().json()["spec"].take());
    }
    assert_eq!(specs[1], specs[0]);
}
