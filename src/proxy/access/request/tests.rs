use super::*;

fn parse(line: &str, headers: &[(&'static str, &str)]) -> Result<ApiRequest, Refusal> {
    let (method, target) = line.split_once(' ').unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let header =
        |(name, value): &(&'static str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    ApiRequest::parse(&method.parse().unwrap(), path, query, &headers.iter().map(header).collect())
}

/// What a request needs beyond `use`.
fn needs(line: &str, headers: &[(&'static str, &str)]) -> String {
    let request = parse(line, headers).unwrap();
    let mut needs =
        request.needs(false).map(|right| format!("{} {}", right.verb.as_str(), right.resource));
    assert_eq!(needs.next().unwrap(), "use clusters");
    needs.collect::<Vec<_>>().join(", ")
}

#[test]
fn verb_and_resource_are_those_of_kube_apiserver() {
    for (line, expected) in [
        ("GET /api/v1/pods", "list pods"),
        ("HEAD /api/v1/namespaces/a/pods/", "list pods"),
        ("GET /api/v1/namespaces/a/pods/p?watch=true", "get pods"),
        ("GET /api/v1/namespaces/a/%73ecrets/s", "get secrets"),
        ("GET /api/v1/namespaces/a", "get namespaces"),
        ("PUT /api/v1/namespaces/a/finalize", "update namespaces/finalize"),
        ("GET /api/v1/namespaces/a/pods/p/log", "get pods/log"),
        ("PATCH /apis/apps/v1/namespaces/a/deployments/d/scale", "patch deployments.apps/scale"),
        ("DELETE /apis/apps/v1/namespaces/a/deployments", "deletecollection deployments.apps"),
        ("GET /api/v1/watch/namespaces/a/pods/p", "watch pods"),
        ("GET /api/v1/pods?watch=True", "watch pods"),
        ("GET /api/v1/pods?w%61tch", "watch pods"),
        ("GET /api/v1/pods?watch=no&watch=1", "watch pods"),
        ("GET /api/v1/pods?watch=FALSE", "list pods"),
        ("GET /api/v1/pods?watch=0&labelSelector=a;b", "list pods"),
        ("GET /api/v1/namespaces//configmaps", "list configmaps"),
        ("GET /apis/apps/v1/namespaces//deployments/?watch=1", "watch deployments.apps"),
        ("GET /api/v1/watch/namespaces//pods", "watch pods"),
        ("GET /api/v1/namespaces//", "list namespaces"),
        ("GET /api/v1/pods///", "list pods"),
        ("GET /metrics", "get nonresource"),
        ("GET /version/x", "get nonresource"),
        ("GET /readyz/etcd", "get nonresource"),
        ("POST /apis/apps/v1", "post nonresource"),
    ] {
        assert_eq!(needs(line, &[]), expected, "{line}");
    }
}

#[test]
fn use_alone_gives_discovery_and_health() {
    for path in
        ["", "/", "/version/", "/api", "/api/v1/", "/apis/apps/v1", "/openapi/v3/a%2Fb", "/livez"]
    {
        assert_eq!(needs(&format!("GET {path}"), &[]), "", "{path}");
    }
}

#[test]
fn a_reader_cannot_open_a_shell() {
    for (line, expected) in [
        ("GET /api/v1/namespaces/a/pods/p/exec", "get pods/exec, create pods/exec"),
        ("POST /api/v1/namespaces/a/pods/p/attach", "create pods/attach"),
        ("GET /api/v1/nodes/n/proxy/a%2Fb//c", "get nodes/proxy, create nodes/proxy"),
        ("GET /api/v1/proxy/nodes/n/exec", "proxy nodes, create nodes"),
    ] {
        assert_eq!(needs(line, &[]), expected, "{line}");
    }
}

#[test]
fn only_a_plain_read_of_a_workloads_page_needs_no_create() {
    let page = "/api/v1/namespaces/a/services/s:80/proxy/metrics";
    assert_eq!(needs(&format!("GET {page}"), &[]), "get services/proxy");
    assert_eq!(needs("HEAD /api/v1/namespaces/a/pods/p/proxy/", &[]), "get pods/proxy");
    assert_eq!(needs(&format!("PUT {page}"), &[]), "update services/proxy, create services/proxy");
    let upgrade = [("connection", "Upgrade"), ("upgrade", "websocket")];
    assert_eq!(
        needs(&format!("GET {page}"), &upgrade),
        "get services/proxy, create services/proxy"
    );
}

#[test]
fn each_impersonation_header_needs_its_own_grant() {
    let headers = [("impersonate-user", "u"), ("impersonate-extra-scope", "s")];
    assert_eq!(needs("GET /api", &headers), "impersonate users/u, impersonate userextras");
    assert!(parse("GET /api", &[("impersonate-future", "x")]).is_err());
}

#[test]
fn what_two_parsers_could_read_differently_is_refused() {
    for line in [
        "GET /openapi/../api/v1/secrets",
        "GET /openapi/%2e%2E/api/v1/secrets",
        "GET /openapi/..%2fapi/v1/secrets",
        "GET /api%2fv1%2fsecrets",
        "GET /apis/apps/v1%2Fdeployments",
        "GET /api/v1/namespaces/a/pods/p%2Fexec",
        "GET //api/v1/secrets",
        "GET /api/v1/namespaces/a/pods//exec",
        "GET /api/v1/namespaces//configmaps/secrets",
        "PUT /api/v1/namespaces//finalize",
        "GET /api/v1/pods%zz",
        "GET /api/v1/pods?watch=true&watch=false",
        "GET /api/v1/pods?watch=true;a=b",
        "GET /api/v1/pods?a=b;watch=true",
        "GET /api/v1/pods?watch=%zz",
        "GET /api/v1/pods?watch=fal%C5%BFe",
        "DELETE /api/v1/watch/pods",
        "USE /api/v1/clusters",
    ] {
        let refusal = parse(line, &[]).err().unwrap_or_else(|| panic!("{line} was accepted"));
        assert_eq!(refusal.failure, Failure::BadRequest, "{line}");
    }
}

#[test]
fn upgrades_are_for_sessions_and_websocket_reads_only() {
    let upgrades = |line, protocol| {
        let headers = [("connection", "keep-alive, Upgrade"), ("upgrade", protocol)];
        parse(line, &headers).unwrap().upgrade.is_some()
    };
    assert!(upgrades("POST /api/v1/namespaces/a/pods/p/exec", "SPDY/3.1"));
    assert!(upgrades("GET /api/v1/pods?watch=1", "websocket"));
    assert!(upgrades("GET /api/v1/namespaces/a/pods/p/log", "websocket"));
    assert!(!upgrades("GET /api/v1/pods?watch=1", "h2c"));
    assert!(!upgrades("GET /api/v1/pods", "websocket"));
    assert!(!upgrades("GET /apis/metrics.k8s.io/v1beta1", "websocket"));
}

#[test]
fn upgrading_an_aggregated_subresource_needs_create_as_exec_does() {
    let console =
        "GET /apis/subresources.kubevirt.io/v1/namespaces/a/virtualmachineinstances/m/vnc";
    let resource = "virtualmachineinstances.subresources.kubevirt.io/vnc";
    let upgrade = [("connection", "Upgrade"), ("upgrade", "websocket")];
    assert_eq!(needs(console, &[]), format!("get {resource}"));
    assert_eq!(needs(console, &upgrade), format!("get {resource}, create {resource}"));
    assert!(parse("GET /api/v1/namespaces/a/pods/p/status", &upgrade).unwrap().upgrade.is_none());
    assert!(
        parse("GET /apis/apps/v1/namespaces/a/deployments/d", &upgrade).unwrap().upgrade.is_none()
    );
}

#[test]
fn a_watch_resumes_from_any_event_only_if_it_surely_names_a_version() {
    for (query, expected) in [
        ("resourceVersion=17", WatchStart::AfterVersion),
        ("resourceVersion=10&sendInitialEvents=false", WatchStart::AfterVersion),
        ("", WatchStart::CurrentState),
        ("resourceVersion=", WatchStart::CurrentState),
        ("resourceVersion=0", WatchStart::CurrentState),
        ("resourceVersion=%300", WatchStart::CurrentState),
        ("resourceVersion=0&resourceVersion=17", WatchStart::CurrentState),
        ("resourceVersion=17;a=b", WatchStart::CurrentState),
        ("resourceVersion=17%zz", WatchStart::CurrentState),
        ("sendInitialEvents=false", WatchStart::CurrentState),
        ("sendInitialEvents=true&resourceVersion=17", WatchStart::StreamingList),
    ] {
        for path in ["/api/v1/pods?watch=1&", "/api/v1/watch/pods?"] {
            let request = parse(&format!("GET {path}{query}"), &[]).unwrap();
            assert_eq!(request.watch_start, expected, "{path}{query}");
        }
    }
}

#[test]
fn a_namespaces_grant_covers_only_requests_that_stay_inside_it() {
    for (line, expected) in [
        ("GET /api/v1/namespaces/web/pods", Some("web")),
        ("GET /api/v1/namespaces/%77eb/pods", Some("web")),
        ("GET /api/v1/watch/namespaces/web/pods", Some("web")),
        ("GET /api/v1/namespaces/web", Some("web")),
        ("PATCH /api/v1/namespaces/web", None),
        ("DELETE /api/v1/namespaces/web", None),
        ("PUT /api/v1/namespaces/web/finalize", None),
        ("GET /api/v1/namespaces/web/namespaces/other", None),
        ("GET /apis/project.openshift.io/v1/namespaces/web", None),
        ("GET /api/v1/namespaces/web/nodes", None),
        ("GET /api/v1/namespaces/*/pods", None),
        ("GET /api/v1/namespaces//pods", None),
        ("GET /api/v1/pods?fieldSelector=metadata.namespace%3Dweb", None),
        ("GET /metrics", None),
    ] {
        let request = parse(line, &[]).unwrap();
        assert_eq!(request.needs(true).nth(1).unwrap().namespace, expected, "{line}");
        assert_eq!(request.needs(false).nth(1).unwrap().namespace, None, "{line}");
    }
}

#[test]
fn a_write_needs_each_right_that_the_api_server_would_ask_of_its_author() {
    let rbac = "rbac.authorization.k8s.io";
    let certificates = "certificates.k8s.io";
    for (method, group, path, expected) in [
        ("POST", rbac, "namespaces/a/roles", "escalate roles in a"),
        ("PUT", rbac, "clusterroles/r", "escalate clusterroles"),
        ("PATCH", rbac, "namespaces/a/rolebindings/r", "bind roles in a, bind clusterroles in a"),
        ("POST", rbac, "clusterrolebindings", "bind clusterroles"),
        ("POST", rbac, "namespaces/a/clusterrolebindings", "bind clusterroles"),
        ("DELETE", rbac, "namespaces/a/roles/r", ""),
        ("POST", "authorization.openshift.io", "namespaces/a/roles", "escalate roles in a"),
        ("POST", "iam.example", "namespaces/a/roles", ""),
        ("POST", certificates, "certificatesigningrequests", "create certificatesigningrequests"),
        ("PUT", certificates, "certificatesigningrequests/c/approval", "approve signers"),
        ("PUT", certificates, "namespaces/a/podcertificaterequests/c/status", "sign signers"),
        ("POST", certificates, "clustertrustbundles", "attest signers"),
        ("POST", "admissionregistration.k8s.io", "mutatingadmissionpolicybindings", "get *"),
        (
            "PATCH",
            "resource.k8s.io",
            "namespaces/a/resourceclaims/c/status",
            "patch resourceclaims, arbitrary-node:patch resourceclaims",
        ),
    ] {
        let line = format!("{method} /apis/{group}/v1/{path}");
        let request = parse(&line, &[]).unwrap();
        let words = |right: Right<'_>| {
            let place = right.namespace.map(|it| format!(" in {it}")).unwrap_or_default();
            format!("{} {}{place}", right.verb.as_str(), right.resource.split('.').next().unwrap())
        };
        let rights = Vec::from_iter(request.second_checks(true).map(words));
        assert_eq!(rights.join(", "), expected, "{line}");
    }
}
