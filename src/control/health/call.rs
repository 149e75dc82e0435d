//! The proxy's own small reads from a cluster.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use serde_json::Value;

use crate::cluster::credential::Impersonation;
use crate::cluster::registry::Generation;
use crate::model::{Stage, names};
use crate::net::budget::Need;
use crate::net::request::{Head, SendError};
use crate::net::upstream::Lane;
use crate::net::wire::{Broken, Via};
use crate::util::text::excerpt;

/// A reply is read beyond this size only if the cluster's account has room.
const USUAL_BODY: usize = 32 << 10;
/// The rest of a longer reply is not read.
const MAX_BODY: usize = 1 << 20;
const ATTEMPTS: usize = 4;

pub struct Call<'a> {
    pub generation: &'a Generation,
    pub timeout: Duration,
    pub acts_as: Option<&'a Impersonation>,
}

pub struct ProbeReply {
    pub code: StatusCode,
    pub body: Vec<u8>,
    came_back: bool,
}

/// It has no stage if the budget had no room for the call, which says nothing about the cluster.
pub type ProbeFailure = (Option<Stage>, String);

impl Call<'_> {
    pub async fn get(&self, path: &str) -> Result<ProbeReply, ProbeFailure> {
        self.send(path, None).await
    }

    /// Posts a review. Only reviews may be posted, since they store nothing and so can be sent
    /// again.
    pub async fn post(&self, path: &str, review: &Value) -> Result<ProbeReply, ProbeFailure> {
        self.send(path, Some(review.to_string().into())).await
    }

    async fn send(&self, path: &str, body: Option<Bytes>) -> Result<ProbeReply, ProbeFailure> {
        let attempts = async {
            let mut outcome = self.attempt(path, body.clone()).await;
            for _ in 1..ATTEMPTS {
                if let Err(SendError::Unprocessed(_) | SendError::Lost(_)) = outcome {
                    outcome = self.attempt(path, body.clone()).await;
                }
            }
            outcome
        };
        // Boxed, so that each cluster's idle task does not keep room for this future.
        match Box::pin(tokio::time::timeout(self.timeout, attempts)).await {
            Ok(Ok(answer)) if answer.came_back => Err((Some(Stage::Resolve), Via::REMEDY.into())),
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(SendError::Dial(error))) => Err((Some(error.stage), error.to_string())),
            Ok(Err(SendError::OverBudget(over))) => Err((None, over.to_string())),
            Ok(Err(error)) => Err((Some(Stage::Connect), error.to_string())),
            Err(_) => {
                Err((Some(Stage::Ready), format!("no answer to {path} within {:?}", self.timeout)))
            }
        }
    }

    async fn attempt(&self, path: &str, body: Option<Bytes>) -> Result<ProbeReply, SendError> {
        let mut headers = HeaderMap::new();
        headers.insert(USER_AGENT, HeaderValue::from_static(names::AGENT));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, */*"));
        let method = if body.is_some() { Method::POST } else { Method::GET };
        if body.is_some() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        let impersonation = self.acts_as.map_or(&[][..], Impersonation::headers);
        let head =
            Head { impersonation, has_body: body.is_some(), ..Head::new(&method, path, &headers) };
        let head = self.generation.sign(head).ok_or(SendError::Unsendable("it is too large"))?;
        let pool = &self.generation.pool;
        let mut exchange = pool.send(Lane::Probe, &head, pool.account()).await?;
        if let (Some(sink), Some(mut body)) = (&mut exchange.sink, body) {
            // Ignore a failure to send the body, since the cluster's reply gives the cause.
            let _ = sink.send(&mut body, true).await;
        }
        let reply = exchange.await?;
        let came_back = Via::came_back(&reply);
        let (head, mut reply) = reply.into_parts();
        let lost = |broken: Broken| SendError::Lost(broken.to_string());
        let mut body = reply.read_up_to(USUAL_BODY).await.map_err(lost)?;
        if body.len() >= USUAL_BODY
            && let Ok(_charge) = pool.account().charge(MAX_BODY, Need::Optional)
        {
            body.extend(reply.read_up_to(MAX_BODY - USUAL_BODY).await.map_err(lost)?);
        }
        Ok(ProbeReply { code: head.status, body, came_back })
    }
}

impl ProbeReply {
    /// A string of the JSON body, made safe to show.
    pub fn text(&self, pointer: &str, limit: usize) -> Option<String> {
        let json: Value = serde_json::from_slice(&self.body).ok()?;
        Some(excerpt(json.pointer(pointer)?.as_str()?, limit))
    }
}
