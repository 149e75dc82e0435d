//! Unusual paths get what the API server gives them, and are authorized as it reads them.

use lab::fixtures::config_map;
use serde_json::json;

use crate::support::{Tenant, assert_contains, may_use, rule};

#[tokio::test]
async fn an_empty_namespace_is_all_namespaces_and_needs_the_same_grant() {
    let tenant = Tenant::new().await;
    let direct = tenant.fleet.a.admin();
    let namespace = tenant.fleet.a.namespace("paths").await;
    tenant.fleet.a.apply(&config_map(&namespace, &namespace)).await;
    let id = tenant.enrol("c", &direct.kubeconfig()).await;
    let rules = json!([may_use(&[]), rule(&["configmaps"], &["list"], &[])]);
    let token = tenant.caller("reader", &rules).await;
    let proxy = tenant.proxy().start().await;
    let client = proxy.client(&token, &id);

    for path in ["namespaces//configmaps", "namespaces//configmaps/", "configmaps//"] {
        let path = format!("/api/v1/{path}?fieldSelector=metadata.name%3D{namespace}");
        let items = client.get(&path).await.ok().json()["items"].take();
        assert_eq!(items[0]["metadata"]["namespace"], namespace, "{path}");
        assert_eq!(items, direct.get(&path).await.ok().json()["items"], "{path}");
    }
    for (path, resource) in [
        ("/api/v1/namespaces//secrets", "secrets"),
        ("/apis/apps/v1/namespaces//deployments", "deployments.apps"),
    ] {
        assert_contains(client.get(path).await.refused(403, "Forbidden"), resource);
        proxy.operator(&id).get(path).await.ok();
    }
}

#[tokio::test]
async fn the_api_server_serves_no_other_doubled_slash() {
    let tenant = Tenant::new().await;
    let direct = tenant.fleet.a.admin();
    let id = tenant.enrol("c", &direct.kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    for path in [
        "//version",
        "//api/v1/pods",
        "/api//v1/pods",
        "/api/v1//pods",
        "/apis/apps//v1/deployments",
        "/api/v1/namespaces///configmaps",
        "/api/v1/namespaces/default//configmaps",
        "/api/v1/namespaces//services/kubernetes",
        "/api/v1/namespaces/default/services//kubernetes",
        "/api/v1/namespaces//status",
    ] {
        assert!(direct.get(path).await.code >= 400, "the API server serves {path}");
        assert_contains(proxy.operator(&id).get(path).await.refused(400, "BadRequest"), "empty");
    }
}
