//! Tokens for EKS, AKS and GKE, against stand-ins for the clouds' token services.

use std::time::Duration;

use futures_util::future::join_all;
use lab::fixtures::*;
use lab::{Clouds, Proxy, ProxyBuilder, Scripted, until};
use serde_json::{Value, json};

use crate::support::{Tenant, assert_contains};

const IDENTITY: &str = "identity-MARK-1";
const EKS_NAME: &str = "Prod_1";
const TEAM_ROLE: &str = "arn:aws:iam::111122223333:role/team";
const AKS: &str = "kubelogin get-token --server-id 6dae42f8-4368-4678-94ff-3960e28e3630";
const EKS: &str = "aws --region eu-west-1 eks get-token --cluster-name Prod_1";

/// The stand-in token services, a cluster that accepts their tokens only for chosen identities, and
/// a tenant to enrol that cluster in.
struct Setting {
    tenant: Tenant,
    clouds: Clouds,
    server: Scripted,
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Irsa,
    PodIdentityAndRole,
    StaticKeys,
    Azure,
    GoogleMetadata,
    GoogleExchange,
    GoogleImpersonation,
}

impl Way {
    /// Returns this way's entry in `credentials.allow`, the kubeconfig's exec command that asks for
    /// it, and the identity that the cluster sees.
    fn parts(self) -> (Value, &'static str, &'static str) {
        let google = |holder| (json!({"gcp": {}}), "gke-gcloud-auth-plugin", holder);
        match self {
            Self::Irsa => (json!({"aws": {}}), EKS, Clouds::POD_ROLE),
            Self::PodIdentityAndRole => (json!({"aws": {"roleARN": TEAM_ROLE}}), EKS, TEAM_ROLE),
            Self::StaticKeys => (json!({"aws": {}}), EKS, "static"),
            Self::Azure => {
                (json!({"azure": {"tenantID": Clouds::TENANT, "clientID": "app-1"}}), AKS, "app-1")
            }
            Self::GoogleMetadata => google("google-pod"),
            Self::GoogleExchange => google("google-federated"),
            Self::GoogleImpersonation => google("google-account"),
        }
    }
}

impl Setting {
    async fn new(holders: &'static [&'static str]) -> Self {
        let clouds = Clouds::start(IDENTITY).await;
        let server = Scripted::plain().await;
        let judge = clouds.clone();
        server.accept_if(move |token| {
            judge.holder(token, EKS_NAME).is_some_and(|who| holders.contains(&&*who))
        });
        Self { tenant: Tenant::new().await, clouds, server }
    }

    fn proxy(&self, ways: &[Way]) -> ProxyBuilder {
        let scope =
            json!({"namespaces": [self.tenant.ns], "servers": [self.server.client().url()]});
        let allow = Vec::from_iter(ways.iter().map(|way| merged(way.parts().0, &scope)));
        let settings = json!({"credentials": {"allow": allow}, "log": {"level": "trace"}});
        let builder = self
            .tenant
            .proxy()
            .with(&settings)
            .env("AWS_ENDPOINT_URL_STS", &self.clouds.url("/sts"));
        let file = builder.folder.write("identity", format!("{IDENTITY}\n"));
        ways.iter().fold(builder, |builder, way| self.provide(builder, *way, &file))
    }

    fn provide(&self, builder: ProxyBuilder, way: Way, file: &str) -> ProxyBuilder {
        let mut account = json!({
            "type": "external_account", "audience": "pool", "token_url": self.clouds.url("/v1/token"),
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt", "credential_source": {"file": file},
        });
        match way {
            Way::Irsa => builder
                .env("AWS_ROLE_ARN", Clouds::POD_ROLE)
                .env("AWS_WEB_IDENTITY_TOKEN_FILE", file),
            Way::PodIdentityAndRole => builder
                .env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &self.clouds.url("/v1/credentials"))
                .env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", file),
            Way::StaticKeys => builder
                .env("AWS_ACCESS_KEY_ID", Clouds::STATIC_KEY_ID)
                .env("AWS_SECRET_ACCESS_KEY", "secret-STATICKEY"),
            Way::Azure => builder
                .env("AZURE_AUTHORITY_HOST", &self.clouds.url("/"))
                .env("AZURE_FEDERATED_TOKEN_FILE", file),
            Way::GoogleMetadata => {
                builder.env("GCE_METADATA_HOST", &self.clouds.address.to_string())
            }
            Way::GoogleExchange | Way::GoogleImpersonation => {
                if matches!(way, Way::GoogleImpersonation) {
                    account["service_account_impersonation_url"] =
                        self.clouds.url("/v1/account:generateAccessToken").into();
                }
                let path = builder.folder.write("account.json", account.to_string());
                builder.env("GOOGLE_APPLICATION_CREDENTIALS", &path)
            }
        }
    }

    fn kubeconfig(&self, stanza: &str) -> Value {
        let words = Vec::from_iter(stanza.split(' '));
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "command": words[0], "args": words[1..]});
        kubeconfig(&self.server.client().url(), &self.server.ca.pem, &json!({"exec": exec}))
    }
}

async fn rotations(proxy: &Proxy, more: f64) {
    let goal = proxy.metric("fleetgate_credential_rotations_total").await + more;
    proxy.metric_when("fleetgate_credential_rotations_total", |count| count >= goal).await;
}

/// Takes one way of getting tokens through short lifetimes, a rotated identity file, and a token
/// service that throttles and fails. Requests must succeed for as long as a valid token exists.
async fn works_end_to_end(way: Way, kind: &str) {
    let (_, stanza, holder) = way.parts();
    let setting = Setting::new(Vec::leak(vec![holder])).await;
    let clouds = &setting.clouds;
    let id = setting.tenant.enrol("c", &setting.kubeconfig(stanza)).await;
    clouds.issue_for(Duration::from_secs(4));
    let patient = json!({"upstream": {"refreshWait": "30s"}});
    let proxy = setting.proxy(&[way]).with(&patient).start().await;
    let client = proxy.operator(&id);
    client.get("/api").await.ok();
    let status = proxy.healthy(&id).await;
    assert_eq!((&status["credential"]["kind"], &status["warnings"]), (&json!(kind), &json!([])));
    assert!(status["credential"]["expiresAt"].is_string());

    clouds.expect_identity("identity-MARK-2");
    proxy.folder().write("identity", "identity-MARK-2");
    rotations(&proxy, 2.0).await;
    client.get("/api").await.ok();

    // From here on tokens last an hour, so only `renewWithin` or a 401 causes a renewal.
    drop(proxy);
    clouds.issue_for(Duration::from_hours(1));
    clouds.expect_identity(IDENTITY);
    let is_cached = matches!(way, Way::Irsa | Way::PodIdentityAndRole);
    let within = if is_cached { "1h" } else { "500ms" };
    let proxy =
        setting.proxy(&[way]).with(&json!({"credentials": {"renewWithin": within}})).start().await;
    let client = proxy.operator(&id);
    client.get("/api").await.ok();
    for (code, cause) in
        [(429, "429 Too Many Requests (Throttling)"), (500, "500 Internal Server Error (Refused)")]
    {
        clouds.fail_with(Some(code));
        if is_cached {
            clouds.revoke_all();
            client.get("/api").await.refused(502, "CredentialRejected");
        }
        proxy
            .status_when(&id, |status| {
                status["credential"]["renewalError"].to_string().contains(cause)
            })
            .await;
        assert_contains(proxy.warning(&id, "RenewalFailing").await, cause);
        assert_eq!(client.get("/api").await.code, if is_cached { 502 } else { 200 });
    }
    clouds.fail_with(None);
    proxy
        .status_when(&id, |status| status["state"] == "healthy" && status["warnings"] == json!([]))
        .await;
    client.get("/api").await.ok();
    let shown = proxy.process.log() + &proxy.admin("/health").await.text();
    assert!(!["MARK", "ISSUED", "k8s-aws"].iter().any(|mark| shown.contains(mark)), "{shown}");
}

#[tokio::test]
async fn eks_works_by_irsa_and_by_pod_identity_with_a_role() {
    let ways = [Way::Irsa, Way::PodIdentityAndRole];
    join_all(ways.map(|way| Box::pin(works_end_to_end(way, "eks")))).await;
}

#[tokio::test]
async fn aks_works_by_a_federated_token() {
    works_end_to_end(Way::Azure, "aks").await;
}

#[tokio::test]
async fn gke_works_by_a_metadata_server_and_by_exchange() {
    let ways = [Way::GoogleMetadata, Way::GoogleExchange, Way::GoogleImpersonation];
    join_all(ways.map(|way| Box::pin(works_end_to_end(way, "gke")))).await;
}

#[tokio::test]
async fn sveltos_and_argo_cd_get_tokens_and_clusters_share_one_call() {
    let setting = Setting::new(&[Clouds::POD_ROLE, "app-1", "google-pod"]).await;
    let tenant = &setting.tenant;
    let url = setting.server.client().url();
    tenant.apply(&secret(&tenant.ns, "ca", &[("ca.crt", &setting.server.ca.pem)])).await;
    let mut ids = Vec::new();
    for (name, fields) in [
        ("aws", json!({"provider": "AWS", "aws": {"clusterName": EKS_NAME}})),
        (
            "azure",
            json!({"provider": "Azure", "azure": {"tenantID": Clouds::TENANT, "clientID": "app-1"}}),
        ),
        (
            "gcp",
            json!({"provider": "GCP", "gcp": {"projectID": "p", "location": "l", "clusterName": "c"}}),
        ),
    ] {
        let identity = merged(fields, &json!({"endpoint": url, "caSecretRef": {"name": "ca"}}));
        tenant
            .apply(&sveltos_cluster(&tenant.ns, name, &json!({"workloadIdentity": identity})))
            .await;
        ids.push(tenant.id("sveltos", name));
    }
    for (name, fields) in [
        ("aws", json!({"awsAuthConfig": {"clusterName": EKS_NAME}})),
        (
            "azure",
            json!({"execProviderConfig": {"command": "argocd-k8s-auth", "args": ["azure"], "env": {"AZURE_CLIENT_ID": "app-1"}}}),
        ),
        ("gcp", json!({"execProviderConfig": {"command": "argocd-k8s-auth", "args": ["gcp"]}})),
    ] {
        let config =
            merged(fields, &json!({"tlsClientConfig": {"caData": base64(&setting.server.ca.pem)}}));
        tenant.apply(&argocd_secret(&tenant.ns, name, &url, &config)).await;
        ids.push(tenant.id("argocd", name));
    }
    let proxy = setting
        .proxy(&[Way::Irsa, Way::Azure, Way::GoogleMetadata])
        .env("AWS_REGION", "us-east-2")
        .start()
        .await;
    for id in &ids {
        proxy.operator(id).get("/api").await.ok();
    }
    assert_eq!(setting.clouds.calls(), 3);
}

#[tokio::test]
async fn a_crowd_that_meets_a_401_forces_one_renewal_and_none_fails() {
    for way in [Way::Azure, Way::Irsa] {
        let setting = Setting::new(&["app-1", Clouds::POD_ROLE]).await;
        let id = setting.tenant.enrol("c", &setting.kubeconfig(way.parts().1)).await;
        let proxy =
            setting.proxy(&[way]).with(&json!({"upstream": {"refreshWait": "30s"}})).start().await;
        proxy.healthy(&id).await;
        let client = proxy.operator(&id);

        setting.clouds.revoke_all();
        for answer in join_all((0..200).map(|_| client.get("/api").into_future())).await {
            answer.ok();
        }
        assert_eq!(setting.clouds.calls(), 2, "{way:?}");
    }
}

#[tokio::test]
async fn an_object_outside_the_allow_list_causes_no_call_and_says_why() {
    let setting = Setting::new(&[]).await;
    let tenant = &setting.tenant;
    let other = Tenant::new().await;
    let changed = |stanza, field: &str, value: &str| {
        let mut kubeconfig = setting.kubeconfig(stanza);
        kubeconfig["clusters"][0]["cluster"][field] = value.into();
        kubeconfig
    };
    let unlisted = "lists its server";
    let detour = "cannot be combined with proxy-url";
    let not_given = "gives this namespace";
    let cases = [
        (changed(EKS, "server", "https://127.0.0.1:1"), unlisted),
        (
            changed(
                AKS,
                "server",
                &format!("{}/api/v1/pods/p/proxy", setting.server.client().url()),
            ),
            unlisted,
        ),
        (changed(AKS, "proxy-url", "http://127.0.0.1:1"), detour),
        (changed(AKS, "tls-server-name", "localhost"), detour),
        (setting.kubeconfig(&format!("{EKS} --role-arn {TEAM_ROLE}")), not_given),
        (setting.kubeconfig(&format!("{AKS} --client-id app-2")), not_given),
        (setting.kubeconfig("kubelogin get-token --server-id another"), not_given),
        (setting.kubeconfig("gke-gcloud-auth-plugin"), not_given),
        (
            setting.kubeconfig("aws eks get-token --cluster-name c --region s3-us-west-2"),
            "region is not valid",
        ),
    ];
    let mut expected = vec![(other.enrol("c", &setting.kubeconfig(AKS)).await, not_given)];
    for (number, (kubeconfig, why)) in cases.iter().enumerate() {
        expected.push((tenant.enrol(&format!("c{number}"), kubeconfig).await, why));
    }
    let sources = json!({"sources": {"secret": [{"namespaces": [tenant.ns, other.ns]}]}});
    let proxy = setting.proxy(&[Way::Irsa, Way::Azure]).with(&sources).start().await;
    for (id, why) in expected {
        assert_contains(&proxy.in_state(&id, "invalid").await["message"], why);
        proxy.operator(&id).get("/api").await.refused(503, "InvalidCluster");
    }
    assert_eq!((setting.clouds.calls(), setting.server.received().len()), (0, 0));
}

#[tokio::test]
async fn a_first_token_that_cannot_be_had_names_its_cause_and_comes_later() {
    let setting = Setting::new(&["app-1"]).await;
    let azure = setting.tenant.enrol("azure", &setting.kubeconfig(AKS)).await;
    let google =
        setting.tenant.enrol("google", &setting.kubeconfig("gke-gcloud-auth-plugin")).await;
    setting.clouds.fail_with(Some(401));
    let proxy = setting
        .proxy(&[Way::Azure, Way::GoogleMetadata])
        .env("GCE_METADATA_HOST", "")
        .start()
        .await;

    assert_contains(
        &proxy.in_state(&google, "unhealthy").await["message"],
        "asks no metadata server unbidden",
    );
    let status = proxy.in_state(&azure, "unhealthy").await;
    assert_eq!(
        (&status["stage"], &status["credential"]["kind"]),
        (&json!("credential"), &json!("aks"))
    );
    assert_contains(
        proxy.operator(&azure).get("/api").await.refused(503, "InvalidCluster"),
        "401 Unauthorized (Refused)",
    );
    setting.clouds.fail_with(None);
    assert_eq!(proxy.healthy(&azure).await["credential"]["renewalError"], Value::Null);
}

#[tokio::test]
async fn a_paused_eks_cluster_falls_back_to_a_minted_token_while_its_secret_exists() {
    let setting = Setting::new(&["static"]).await;
    let tenant = &setting.tenant;
    let server = &setting.server;
    let id = setting.tenant.id("capi", "c");
    let stored = eks_secret(&tenant.ns, "c", &server.kubeconfig());
    tenant.apply(&merged(capi_cluster(&tenant.ns, "c"), &json!({"spec": {"paused": true}}))).await;
    tenant.apply(&stored).await;
    tenant
        .apply(&secret(&tenant.ns, "c-user-kubeconfig", &[("value", &setting.kubeconfig(EKS))]))
        .await;
    let allowed = setting.proxy(&[Way::StaticKeys]).start().await;
    let unlisted = tenant.proxy().start().await;
    assert_eq!(allowed.healthy(&id).await["credential"]["kind"], "token");

    // When the main Secret turns invalid, its last good version must be used, even though a minted
    // token is available as a standby.
    let has_standby = |status: &Value| status["keys"].to_string().contains("it stands by");
    allowed.status_when(&id, has_standby).await;
    tenant.apply(&secret(&tenant.ns, "c-kubeconfig", &[("value", &"{{ oops")])).await;
    allowed.warning(&id, "LastGoodSecret").await;
    allowed.operator(&id).get("/api").await.ok();
    tenant.apply(&stored).await;
    for proxy in [&allowed, &unlisted] {
        proxy.status_when(&id, |status| !status["warnings"].to_string().contains("LastGood")).await;
    }

    server.revoke(Scripted::TOKEN);
    allowed.operator(&id).post("/api/v1/pods", &json!({})).await.ok();
    assert_contains(allowed.warning(&id, "FallbackKey").await, "c-user-kubeconfig in place of");
    assert_eq!(allowed.healthy(&id).await["credential"]["kind"], "eks");
    unlisted.operator(&id).get("/api").await.refused(502, "CredentialRejected");

    tenant.delete(&stored).await;
    until("access to end", async || {
        allowed.operator(&id).get("/api").await.is_refusal(503, "InvalidCluster")
    })
    .await;
}

#[tokio::test]
async fn paused_gke_and_aks_clusters_have_a_standby_too() {
    for (way, name, kind) in [
        (Way::GoogleMetadata, "c-user-kubeconfig", "gke"),
        (Way::Azure, "c-kubeconfig-user", "aks"),
    ] {
        let setting = Setting::new(&["google-pod", "app-1"]).await;
        let tenant = &setting.tenant;
        let id = tenant.id("capi", "c");
        tenant.apply(&capi_cluster(&tenant.ns, "c")).await;
        tenant
            .apply(&secret(&tenant.ns, "c-kubeconfig", &[("value", &setting.server.kubeconfig())]))
            .await;
        tenant
            .apply(&secret(&tenant.ns, name, &[("value", &setting.kubeconfig(way.parts().1))]))
            .await;
        let proxy = setting.proxy(&[way]).start().await;
        proxy.status_when(&id, |status| status["keys"].to_string().contains("it stands by")).await;

        setting.server.revoke(Scripted::TOKEN);
        proxy.operator(&id).post("/api/v1/pods", &json!({})).await.ok();
        proxy.status_when(&id, |status| status["credential"]["kind"] == kind).await;
    }
}

#[tokio::test]
async fn a_role_is_assumed_with_the_entrys_external_id_which_a_stanza_may_not_contradict() {
    let setting = Setting::new(&[Clouds::PARTNER_ROLE]).await;
    let mut ids = Vec::new();
    for (name, flag) in
        [("same", "-e external-1"), ("unnamed", ""), ("other", "--external-id=other")]
    {
        let stanza = format!("aws-iam-authenticator token -i {EKS_NAME} --region eu-west-1 {flag}");
        ids.push(setting.tenant.enrol(name, &setting.kubeconfig(stanza.trim())).await);
    }
    let aws = json!({"roleARN": Clouds::PARTNER_ROLE, "externalID": Clouds::EXTERNAL_ID});
    let allow =
        json!([{"namespaces": ["*"], "servers": [setting.server.client().url()], "aws": aws}]);
    let builder = setting.proxy(&[Way::StaticKeys]).with(&json!({"credentials": {"allow": allow}}));
    let proxy = builder.start().await;
    proxy.healthy(&ids[0]).await;
    proxy.healthy(&ids[1]).await;
    assert_contains(&proxy.in_state(&ids[2], "invalid").await["message"], "credentials.allow");
}
