//! EKS: a session from the environment, IRSA or Pod Identity, any role assumed with it, and tokens
//! signed with the result. Clusters share sessions, so a token seldom costs a call.

mod sign;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use http::Request;
use http::header::AUTHORIZATION;
use jiff::{SignedDuration, Timestamp};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::http::{Http, form, xml_text};
use super::minter::{MintFailure, MintReason, bearer, identity_file, required, variable};
use crate::cluster::credential::{Eks, Minted, Role};
use sign::API_VERSION;

/// EKS accepts a token for 15 minutes. One minute is left for clocks that disagree.
const TOKEN_LIFE: SignedDuration = SignedDuration::from_mins(14);
/// How long a failed fetch, or a session fetched after a 401, is reused for other clusters that
/// ask.
const SHARED_FOR: Duration = Duration::from_millis(400);
const MAX_SESSIONS: usize = 4096;

pub struct Sessions(quick_cache::sync::Cache<RoleAndRegion, Arc<Mutex<Option<Fetched>>>>);

type RoleAndRegion = (Option<Role>, String);

struct Fetched {
    outcome: Result<Credentials, MintFailure>,
    at: Instant,
    good_for: Duration,
}

impl Sessions {
    pub fn new() -> Self {
        Self(quick_cache::sync::Cache::new(MAX_SESSIONS))
    }

    pub async fn token(
        &self,
        http: &Http,
        eks: &Eks,
        reason: MintReason,
    ) -> Result<Minted, MintFailure> {
        let own_region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
        let region = eks.region.as_ref().or(own_region.as_ref());
        let region =
            region.ok_or("the cluster's region is not known; name it, or set AWS_REGION")?;
        let sts = Sts { http, region: own_region.as_ref().unwrap_or(region) };
        let own = || self.shared(None, sts.region, reason, sts.own_session());
        let keys = match &eks.role {
            None => own().await?,
            Some(role) => {
                let assume = async { sts.assume(&own().await?, role).await };
                self.shared(Some(role), sts.region, reason, assume).await?
            }
        };
        let token = sign::eks_token(&keys, region, &eks.cluster, SystemTime::now())?;
        let ends = [
            Timestamp::now().checked_add(TOKEN_LIFE).ok(),
            keys.expiry().and_then(|at| at.try_into().ok()),
        ];
        bearer(Some(&token), ends.into_iter().flatten().min())
    }

    async fn shared(
        &self,
        role: Option<&Role>,
        region: &str,
        reason: MintReason,
        fetch: impl Future<Output = Result<Credentials, MintFailure>>,
    ) -> Result<Credentials, MintFailure> {
        let key = (role.cloned(), region.to_owned());
        let Ok::<_, std::convert::Infallible>(slot) =
            self.0.get_or_insert_with(&key, || Ok(Arc::default()));
        let mut slot = slot.lock().await;
        let is_good = |last: &&Fetched| {
            let is_suspect = reason == MintReason::Rejected && last.outcome.is_ok();
            last.at.elapsed() < if is_suspect { SHARED_FOR } else { last.good_for }
        };
        if let Some(last) = slot.as_ref().filter(is_good) {
            return last.outcome.clone();
        }
        let outcome = Box::pin(fetch).await;
        let half_life =
            |end: SystemTime| end.duration_since(SystemTime::now()).unwrap_or_default() / 2;
        let good_for = match &outcome {
            Ok(keys) => keys.expiry().map_or(Duration::MAX, half_life),
            Err(failed) => failed.retry_after.max(SHARED_FOR),
        };
        slot.insert(Fetched { outcome, at: Instant::now(), good_for }).outcome.clone()
    }
}

struct Sts<'a> {
    http: &'a Http,
    region: &'a str,
}

impl Sts<'_> {
    /// The proxy's own session, found in the SDKs' order. The node's identity from the instance
    /// metadata service is never used.
    async fn own_session(&self) -> Result<Credentials, MintFailure> {
        if let Some(id) = variable("AWS_ACCESS_KEY_ID") {
            let secret = required("AWS_SECRET_ACCESS_KEY")?;
            let session = variable("AWS_SESSION_TOKEN");
            return Ok(Credentials::new(id, secret, session, None, "fleetgate"));
        }
        if let Some(path) = variable("AWS_WEB_IDENTITY_TOKEN_FILE") {
            let proof = [("WebIdentityToken", &*identity_file(&path)?)];
            let request =
                self.request("AssumeRoleWithWebIdentity", &required("AWS_ROLE_ARN")?, &proof);
            let xml = self.http.call(request).await?;
            return session(|name| xml_text(&xml, name));
        }
        let url = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI").ok_or(
            "fleetgate has no AWS identity; give its ServiceAccount one by IRSA or Pod Identity",
        )?;
        let proof = identity_file(&required("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")?)?;
        let request = Request::get(url).header(AUTHORIZATION, proof).body(String::new());
        let answer = self.http.json(request).await?;
        session(|name| answer[name.trim_start_matches("Session")].as_str().map(String::from))
    }

    async fn assume(&self, keys: &Credentials, role: &Role) -> Result<Credentials, MintFailure> {
        let external_id = Vec::from_iter(role.external_id.as_deref().map(|id| ("ExternalId", id)));
        let request = self.request("AssumeRole", &role.arn, &external_id);
        let request = sign::signed(request, keys, self.region)?;
        let xml = self.http.call(Ok(request)).await?;
        session(|name| xml_text(&xml, name))
    }

    fn request(
        &self,
        action: &str,
        role: &str,
        more: &[(&str, &str)],
    ) -> http::Result<Request<String>> {
        let url = variable("AWS_ENDPOINT_URL_STS").or_else(|| variable("AWS_ENDPOINT_URL"));
        let fields = [
            ("Action", action),
            ("Version", API_VERSION),
            ("RoleArn", role),
            ("RoleSessionName", "fleetgate"),
        ];
        let url = url.unwrap_or_else(|| sign::regional_endpoint(self.region));
        form(&url, &[&fields, more].concat())
    }
}

fn session(field: impl Fn(&str) -> Option<String>) -> Result<Credentials, MintFailure> {
    let read = || {
        let expiry = field("Expiration")?.parse::<Timestamp>().ok()?.into();
        let id = field("AccessKeyId")?;
        let secret = field("SecretAccessKey")?;
        Some(Credentials::new(id, secret, field("SessionToken"), Some(expiry), "fleetgate"))
    };
    read().ok_or_else(|| "the answer has no AWS session".into())
}
