//! Calls to token services. Their addresses are the operator's, and never a Secret's.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::uri::Scheme;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::rt::TokioExecutor;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tower::service_fn;

use super::minter::{MintFailure, bearer};
use crate::cluster::credential::Minted;
use crate::net::tls::{self, Trust};
use crate::net::upstream::{Connector, DialTimeout, Endpoint, EndpointParts, resolve};

const LONGEST_RETRY_AFTER: u64 = 300;

type Error = Box<dyn std::error::Error + Send + Sync>;

pub struct Http {
    pub max_size: usize,
    pub follows_environment: bool,
    pub connect_timeout: DialTimeout,
}

impl Http {
    /// The body of a successful reply. No redirect is followed.
    pub async fn call(&self, request: http::Result<Request<String>>) -> Result<Bytes, MintFailure> {
        let request =
            request.map_err(|_| "a token service's URL, or a header for it, is not valid")?;
        let host = request.uri().host().unwrap_or_default().to_owned();
        let reply = self.send(request).await;
        let reply =
            reply.map_err(|error| format!("cannot reach {host}: {}", tls::explain(&*error)))?;
        if reply.status().is_success() {
            return Ok(reply.into_body());
        }
        let pause =
            reply.headers().get(RETRY_AFTER).and_then(|v| v.to_str().ok()?.parse::<u64>().ok());
        let code = error_code(reply.body()).map(|code| format!(" ({code})")).unwrap_or_default();
        Err(MintFailure {
            why: format!("{host} answered {}{code}", reply.status()),
            retry_after: Duration::from_secs(pause.unwrap_or(0).min(LONGEST_RETRY_AFTER)),
        })
    }

    pub async fn json(&self, request: http::Result<Request<String>>) -> Result<Value, MintFailure> {
        serde_json::from_slice(&self.call(request).await?)
            .map_err(|_| "the answer is not JSON".into())
    }

    async fn send(&self, request: Request<String>) -> Result<Response<Bytes>, Error> {
        let client = Client::builder(TokioExecutor::new());
        let uri = request.uri();
        // Plain HTTP is for agents on the node, at addresses that the dialler refuses. No proxy could
        // reach them.
        let reply = if uri.scheme() == Some(&Scheme::HTTP) {
            let resolver = service_fn(|name: Name| async move {
                resolve(name.as_str(), 0).await.map(Vec::into_iter)
            });
            client.build(HttpConnector::new_with_resolver(resolver)).request(request)
        } else {
            let endpoint = Endpoint::own(&EndpointParts {
                server: &uri.to_string(),
                tls_server_name: None,
                proxy_url: None,
                follows_environment: self.follows_environment,
                trust: Trust::System,
                certificate: None,
            })?;
            client.build(Connector::new(endpoint, self.connect_timeout)).request(request)
        };
        let (head, body) = reply.await?.into_parts();
        let body = Limited::new(body, self.max_size).collect().await;
        let body =
            body.map_err(|_| "its answer was cut off, or is over credentials.maxOutputSize")?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

pub fn form(url: &str, fields: &[(&str, &str)]) -> http::Result<Request<String>> {
    let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    Request::post(url).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(body)
}

/// Reads the token from an OAuth answer. Some services give `expires_in` as a string.
pub fn access_token(answer: &Value) -> Result<Minted, MintFailure> {
    let seconds = &answer["expires_in"];
    let seconds = seconds.as_i64().or_else(|| seconds.as_str()?.parse().ok());
    let expiry =
        seconds.and_then(|s| Timestamp::now().checked_add(SignedDuration::from_secs(s)).ok());
    bearer(answer["access_token"].as_str(), expiry)
}

/// The text of the first element with this name.
pub fn xml_text(xml: &[u8], name: &str) -> Option<String> {
    let document = roxmltree::Document::parse(str::from_utf8(xml).ok()?).ok()?;
    let element = document.descendants().find(|node| node.tag_name().name() == name)?;
    Some(element.text()?.trim().into())
}

/// The short name of a service's error. Its description is left out, since that may quote the
/// request.
fn error_code(body: &[u8]) -> Option<String> {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let names = [&json["error"], &json["error"]["status"], &json["Code"]];
    let name = names.into_iter().find_map(Value::as_str).map(String::from);
    let name = name.or_else(|| xml_text(body, "Code"));
    let name = name.filter(|name| {
        name.len() <= 40 && name.chars().all(|c| c.is_ascii_alphabetic() || c == '_')
    })?;
    Some(match json["error_codes"][0].as_u64() {
        Some(number) => format!("{name}, AADSTS{number}"),
        None => name,
    })
}
