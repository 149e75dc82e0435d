//! Renews the token of a cluster that `fleetgate register` enrolled, by using it to request the
//! next.
//!
//! Replicas need no leader. The write names the Secret's version, so one of two racing replicas
//! wins, and the other gets the winner's token from its watch.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};

use super::minter::{MintFailure, bearer};
use crate::cluster::credential::{Minted, Registration};
use crate::cluster::spec::Candidate;
use crate::config::Upstream;
use crate::metrics::Gauge;
use crate::model::names;
use crate::net::budget::Account;
use crate::net::management::{Management, describe, status_code};
use crate::net::request::Head;
use crate::net::upstream::{Lane, Pool};

const MAX_ANSWER: usize = 64 << 10;

/// Requests a new token, and writes it to the Secret unless `management` is `None`.
pub async fn renew(
    registration: &Registration,
    candidate: &Candidate,
    upstream: &Arc<Upstream>,
    management: Option<&Management>,
) -> Result<Minted, MintFailure> {
    let answer = request_token(registration, candidate, upstream).await?;
    let token = answer["status"]["token"].as_str();
    let minted = bearer(token, None)?;
    let Some(management) = management else { return Ok(minted) };
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": registration.version},
        "data": {Registration::TOKEN_KEY: STANDARD.encode(token.unwrap_or_default())},
    }));
    let params = PatchParams { field_manager: Some("fleetgate".into()), ..PatchParams::default() };
    let secrets = Api::<Secret>::namespaced(management.client.clone(), &registration.namespace);
    let Err(error) = secrets.patch_metadata(&registration.name, &params, &patch).await else {
        return Ok(minted);
    };
    Err(MintFailure::from(match status_code(&error) {
        // Another replica wrote first. Wait for the watch to bring its version, which ends this job.
        Some(409) => std::future::pending().await,
        Some(403) => format!(
            "fleetgate may not patch Secrets in namespace {}; list it in the chart's \
             register.namespaces",
            registration.namespace
        ),
        _ => format!("cannot write the Secret: {}", describe(&error)),
    }))
}

async fn request_token(
    registration: &Registration,
    candidate: &Candidate,
    upstream: &Arc<Upstream>,
) -> Result<Value, String> {
    let target = format!(
        "{}/api/v1/namespaces/{}/serviceaccounts/{}/token",
        candidate.endpoint.server.base_path,
        Registration::ACCOUNT_NAMESPACE,
        registration.account
    );
    let headers = [(CONTENT_TYPE, "application/json"), (USER_AGENT, names::AGENT)];
    let headers =
        HeaderMap::from_iter(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    let credential = &Vec::from_iter(candidate.credential.headers());
    let head = Head { credential, has_body: true, ..Head::new(&Method::POST, &target, &headers) };
    let request = json!({"spec": {"expirationSeconds": registration.lifetime.as_secs()}});
    let mut body = Bytes::from(request.to_string());
    let account = Account::unlimited();
    let pool =
        Pool::new(candidate.endpoint.clone(), upstream.clone(), Gauge::default(), account.clone());
    let exchange = Arc::new(pool).send(Lane::Probe, &head, &account).await;
    let mut exchange = exchange.map_err(|error| error.to_string())?;
    if let Some(sink) = &mut exchange.sink {
        // Ignore a failure to send the body, since the cluster's reply gives the cause.
        let _ = sink.send(&mut body, true).await;
    }
    let (reply, mut body) = exchange.await.map_err(|error| error.to_string())?.into_parts();
    if !reply.status.is_success() {
        let is_revoked = matches!(reply.status.as_u16(), 401 | 403 | 404);
        let advice = if is_revoked { "; run `fleetgate register` again" } else { "" };
        return Err(format!("the cluster answered {}{advice}", reply.status));
    }
    let answer = body.read_up_to(MAX_ANSWER).await.map_err(|broken| broken.to_string())?;
    Ok(serde_json::from_slice(&answer).unwrap_or_default())
}
