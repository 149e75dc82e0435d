//! Grants for one namespace of a managed cluster.

use lab::fixtures::{config_map, merged, object};
use lab::{Call, Client, Kubectl, Scripted};
use serde_json::{Value, json};

use crate::support::{Tenant, assert_contains, code, config_maps, finer_grants, may_use, rule};

const READ_AND_WRITE: [&str; 7] = ["get", "list", "watch", "create", "update", "patch", "delete"];
const RBAC: &str = "rbac.authorization.k8s.io";

const DEPLOYMENT: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: site}
spec:
  selector: {matchLabels: {app: site}}
  template:
    metadata: {labels: {app: site}}
    spec: {containers: [{name: site, image: none}]}
";

#[tokio::test]
async fn a_team_deploys_to_its_namespace_of_each_production_cluster_and_reaches_nothing_else() {
    let tenant = Tenant::new().await;
    let fleet = tenant.fleet;
    let web = &tenant.ns;
    let mut production = Vec::new();
    for (name, cluster) in [("prod-1", &fleet.a), ("prod-2", &fleet.b)] {
        cluster.apply(&object("v1", "Namespace", "", web)).await;
        production
            .push((tenant.enrol_in("prod", name, &cluster.admin().kubeconfig()).await, cluster));
    }
    let dev = tenant.enrol_in("dev", "dev-1", &fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().with(&finer_grants()).start().await;
    let in_web = format!("set:prod/{web}");
    let rules = json!([may_use(&["set:prod"]), rule(&["*"], &READ_AND_WRITE, &[&in_web])]);
    let token = tenant.caller("deployer", &rules).await;

    for (id, cluster) in &production {
        let helm = Kubectl::new(&proxy.client(&token, id));
        helm.home.write("chart/Chart.yaml", "apiVersion: v2\nname: site\nversion: 1.0.0\n");
        helm.home.write("chart/templates/deployment.yaml", DEPLOYMENT);
        helm.helm(&format!("install -n {web} site ./chart")).await.ok();
        cluster.admin().get(&format!("/apis/apps/v1/namespaces/{web}/deployments/site")).await.ok();
        assert_contains(helm.helm("list -n kube-system").await.failed(), "prod-");
    }

    let client = proxy.client(&token, &production[0].0);
    for (line, expected) in [
        ("GET /api/v1/namespaces/WEB", 200),
        ("GET /api/v1/namespaces/WEB/secrets", 200),
        ("GET /api/v1/namespaces/kube-system/configmaps", 403),
        ("GET /api/v1/namespaces/%6Bube-system/configmaps", 403),
        ("GET /api/v1/namespaces/kube-system/configmaps/WEB", 403),
        ("GET /api/v1/namespaces/kube-system/configmaps?namespace=WEB", 403),
        ("GET /api/v1/watch/namespaces/kube-system/configmaps", 403),
        ("GET /api/v1/configmaps", 403),
        ("GET /api/v1/configmaps?fieldSelector=metadata.namespace%3DWEB", 403),
        ("GET /api/v1/watch/configmaps", 403),
        ("GET /api/v1/namespaces//configmaps", 403),
        ("GET /api/v1/namespaces/*/configmaps", 403),
        ("GET /api/v1/namespaces/WEB,kube-system/configmaps", 403),
        ("GET /api/v1/namespaces/WEB/namespaces/kube-system/configmaps", 403),
        ("GET /api/v1/namespaces/WEB/../kube-system/configmaps", 400),
        ("GET /api/v1/namespaces/WEB/%2E%2E/kube-system/configmaps", 400),
        ("GET /api/v1/namespaces/WEB%2F..%2Fkube-system/configmaps", 400),
        ("GET /api/v1/namespaces/WEB/configmaps/..%2F..%2Fkube-system%2Fconfigmaps", 400),
        ("GET /api/v1/namespaces", 403),
        ("GET /api/v1/namespaces/kube-system", 403),
        ("GET /api/v1/nodes", 403),
        ("GET /metrics", 403),
        ("PATCH /api/v1/namespaces/WEB", 403),
        ("PUT /api/v1/namespaces/WEB/finalize", 403),
        ("DELETE /api/v1/namespaces/WEB", 403),
    ] {
        assert_eq!(code(&client, &line.replace("WEB", web)).await, expected, "{line}");
    }
    let elsewhere = client.post(&config_maps(web), &config_map("kube-system", "planted")).await;
    assert_eq!(elsewhere.code, 400);
    let query = "/fleet/v1/query/api/v1/namespaces/kube-system/configmaps";
    let queried = proxy.anonymous().with_token(&token).get(query).await.ok().text();
    assert_contains(queried, r#"{"summary":{"failed":2,"succeeded":0}}"#);

    for path in ["/version", &config_maps(web)] {
        proxy.client(&token, &dev).get(path).await.refused(403, "Forbidden");
    }
}

#[tokio::test]
async fn a_namespace_can_be_named_for_one_cluster_or_for_all_unless_that_is_turned_off() {
    let tenant = Tenant::new().await;
    let kubeconfig = Scripted::plain().await.kubeconfig();
    for name in ["one", "two", "unusable"] {
        tenant.enrol(name, &kubeconfig).await;
    }
    let rules = json!([
        may_use(&["one", "two"]),
        rule(&["pods"], &["list"], &["one/web"]),
        rule(&["services"], &["list"], &["*/web"]),
    ]);
    let token = tenant.caller("app", &rules).await;
    let proxy = tenant.proxy().start().await;
    let with =
        |authorization| tenant.proxy().with(&json!({"authorization": authorization})).start();
    let off = with(json!({"managedNamespaces": false})).await;
    // An authorizer that denies `one` would not deny `one/web`.
    let under_denials = with(json!({"broadReviews": false})).await;

    for (name, path, expected) in [
        ("one", "web/pods", 200),
        ("two", "web/pods", 403),
        ("one", "db/pods", 403),
        ("one", "web/services", 200),
        ("two", "web/services", 200),
        ("two", "db/services", 403),
        ("unusable", "web/services", 403),
    ] {
        let id = tenant.id("secret", name);
        let line = format!("GET /api/v1/namespaces/{path}");
        assert_eq!(code(&proxy.client(&token, &id), &line).await, expected, "{name} {path}");
        for off in [&off, &under_denials] {
            assert_eq!(code(&off.client(&token, &id), &line).await, 403, "{name} {path}");
        }
    }
    for (proxy, narrowest) in [(&proxy, "two/db"), (&off, "two")] {
        let call =
            proxy.client(&token, &tenant.id("secret", "two")).get("/api/v1/namespaces/db/pods");
        let rule = format!("resources: [pods], resourceNames: [{narrowest}], verbs: [list]");
        assert_contains(call.await.refused(403, "Forbidden"), &rule);
    }
}

#[tokio::test]
async fn writing_roles_or_bindings_needs_escalate_or_bind() {
    let tenant = Tenant::new().await;
    let cluster = &tenant.fleet.a;
    let web = &cluster.namespace("web").await;
    let id = tenant.enrol("c", &cluster.admin().kubeconfig()).await;
    let as_caller = json!({"users": [tenant.user("impersonated")], "mode": "impersonate"});
    let settings = merged(finer_grants(), &json!({"identity": {"overrides": [as_caller]}}));
    let proxy = tenant.proxy().with(&settings).start().await;

    let write = |client: &Client, kind: &str| -> Call {
        let fields =
            json!({"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin"}});
        let written = merged(object(&format!("{RBAC}/v1"), kind, web, "mine"), &fields);
        let plural = format!("{}s", kind.to_lowercase());
        client.post(&format!("/apis/{RBAC}/v1/namespaces/{web}/{plural}?dryRun=All"), &written)
    };
    let caller = async |name, scope: &str, verbs: &[&str]| {
        let rules = json!([may_use(&[]), rule(&["*"], verbs, &[scope])]);
        proxy.client(&tenant.caller(name, &rules).await, &id)
    };
    let in_web = &format!("c/{web}");

    let writer = caller("writer", in_web, &READ_AND_WRITE).await;
    for (kind, missing) in [("Role", "verbs: [escalate]"), ("RoleBinding", "verbs: [bind]")] {
        assert_contains(write(&writer, kind).await.refused(403, "Forbidden"), missing);
    }
    let binder = caller("binder", in_web, &["create", "bind"]).await;
    write(&binder, "RoleBinding").await.ok();
    write(&binder, "Role").await.refused(403, "Forbidden");
    write(&caller("escalator", in_web, &["create", "escalate"]).await, "Role").await.ok();
    let everywhere = caller("whole-cluster", "c", &["create"]).await;
    write(&everywhere, "RoleBinding").await.refused(403, "Forbidden");

    // In `impersonate` mode the cluster's own guard sees the caller, and so decides.
    let impersonated = caller("impersonated", in_web, &["create"]).await;
    let may_write = json!([{"apiGroups": [RBAC], "resources": ["*"], "verbs": ["create"]}]);
    cluster.grant(web, &format!("fleetgate:{}", tenant.user("impersonated")), &may_write).await;
    write(&impersonated, "Role").await.ok();
    assert_contains(write(&impersonated, "RoleBinding").await.text(), "not currently held");
}

#[tokio::test]
async fn a_namespaces_grant_covers_each_namespaced_resource_of_the_api_server_and_no_other() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &Scripted::plain().await.kubeconfig()).await;
    let proxy = tenant.proxy().with(&finer_grants()).start().await;
    let rules = json!([may_use(&[]), rule(&["*"], &["list"], &["c/web"])]);
    let client = proxy.client(&tenant.caller("app", &rules).await, &id);

    let discovery = Kubectl::new(&tenant.fleet.a.admin());
    for (namespaced, expected) in [(true, 200), (false, 403)] {
        let names =
            discovery.run(&format!("api-resources -o name --namespaced={namespaced}")).await.ok();
        let is_built_in = |name: &&str| name.ends_with(".k8s.io") || name.matches('.').count() < 2;
        let names = Vec::from_iter(names.lines().filter(is_built_in));
        assert!(names.len() > 20, "{names:?}");
        for name in names {
            let (resource, group) = name.split_once('.').unwrap_or((name, ""));
            let line = format!("GET {}/namespaces/web/{resource}", api_root(group));
            assert_eq!(code(&client, &line).await, expected, "{name}");
        }
    }
}

fn api_root(group: &str) -> String {
    if group.is_empty() { "/api/v1".into() } else { format!("/apis/{group}/v1") }
}

/// Groups and resources, for random Roles and random requests.
const RESOURCES: [(&str, &str); 10] = [
    ("", "pods"),
    ("", "pods/log"),
    ("", "pods/exec"),
    ("", "secrets"),
    ("", "namespaces"),
    ("", "namespaces/status"),
    ("", "nodes"),
    ("apps", "deployments"),
    ("apps", "deployments/scale"),
    (RBAC, "clusterroles"),
];

/// Random rules, as a grant for `name` and as the Role that it is meant to match.
fn random_rules(random: &mut fastrand::Rng, name: &str) -> (Value, Value) {
    let mut grant = vec![may_use(&[])];
    let mut role = Vec::new();
    for _ in 0..4 {
        let (group, resource) = random.choice([&RESOURCES[..], &[("*", "*"); 3]].concat()).unwrap();
        let verbs =
            random.choose_multiple([&READ_AND_WRITE[..], &["deletecollection", "*"]].concat(), 3);
        let in_grant = match (group, resource.split_once('/')) {
            ("" | "*", _) => resource.to_owned(),
            (_, Some((resource, subresource))) => format!("{resource}.{group}/{subresource}"),
            (_, None) => format!("{resource}.{group}"),
        };
        grant.push(rule(&[&in_grant], &verbs, &[name]));
        role.push(json!({"apiGroups": [group], "resources": [resource], "verbs": verbs}));
    }
    (grant.into(), role.into())
}

/// A method and a path, in one of the many ways to spell a namespace or its absence.
fn random_request(random: &mut fastrand::Rng, web: &str) -> (&'static str, String) {
    let (group, resource) = random.choice(RESOURCES).unwrap();
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let scopes = [
        "/namespaces/WEB",
        "/namespaces/WEB",
        "/namespaces/WEB",
        "/namespaces/WEB",
        "/namespaces/WEB",
        "/watch/namespaces/WEB",
        "/proxy/namespaces/WEB",
        "/namespaces/%77EB",
        "",
        "/watch",
        "/namespaces/",
        "/namespaces/default",
        "/namespaces/WEB%20",
        "/namespaces/WEB/namespaces/default",
        "/namespaces/default/namespaces/WEB",
        "/Namespaces/WEB",
        "/namespaces/WEB/status",
    ];
    let scope = random.choice(scopes).unwrap();
    let name = random.choice(["", "/x", "/WEB", "/default"]).unwrap();
    let query = random
        .choice(["", "&watch=1", "&namespace=WEB", "&fieldSelector=metadata.name%3DWEB"])
        .unwrap();
    let method =
        random.choice(["GET", "GET", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]).unwrap();
    let path =
        format!("{}{scope}/{resource}{name}/{subresource}?dryRun=All{query}", api_root(group));
    (method, path.replace("WEB", web).replace("EB", &web[1..]))
}

/// The proxy forwards to a stand-in, so that a 200 is its decision alone. The judge is a real API
/// server, which gets the same request from a ServiceAccount that has the matching RoleBinding.
#[tokio::test]
async fn a_namespaces_grant_never_allows_more_than_the_matching_role_binding() {
    let tenant = Tenant::new().await;
    let judge = &tenant.fleet.a;
    let web = &judge.namespace("web").await;
    let id = tenant.enrol_in("prod", "c", &Scripted::plain().await.kubeconfig()).await;
    let proxy = tenant.proxy().with(&finer_grants()).start().await;

    let mut random = fastrand::Rng::with_seed(15);
    let mut allowed = 0;
    for (round, clusters) in ["c", "*", "set:prod"].repeat(2).into_iter().enumerate() {
        let account = &format!("account-{round}");
        let (grant, role) = random_rules(&mut random, &format!("{clusters}/{web}"));
        let proxied = proxy.client(&tenant.caller(account, &grant).await, &id);
        judge.grant(web, &format!("system:serviceaccount:{web}:{account}"), &role).await;
        let direct = judge.anonymous().with_token(&judge.token(web, account, &json!({})).await);
        for _ in 0..200 {
            let (method, path) = random_request(&mut random, web);
            if proxied.call(method, &path).open().await.reply.status() == 200 {
                let judged = direct.call(method, &path).open().await.reply.status();
                assert_ne!(judged, 403, "{method} {path} with {role}");
                allowed += 1;
            }
        }
    }
    assert!(allowed > 100, "only {allowed} requests were compared");
}
