//! Sending a request for a document that the cache may have.

use std::time::Duration;

use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH};
use http::{HeaderMap, StatusCode};
use serde_json::Value;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::send::{Sending, SentReply};
use super::{Forwarder, Upload};
use crate::model::Refusal;
use crate::net::budget::Need;
use crate::net::request::Head;
use crate::net::upstream::UpstreamBody;
use crate::proxy::access::ApiTarget;
use crate::proxy::documents::{
    Document, DocumentBody, DocumentRequest, DocumentStore, DownloadClaim, StoredDocument,
};
use crate::proxy::in_flight::InFlight;

/// A request that has no answer after this many rounds is forwarded as any other. Servers of mixed
/// versions behind one address can contradict each other for ever.
const ROUNDS: usize = 3;
/// The longest that a request waits for others' downloads, in all its rounds. kubectl gives up after
/// 32 seconds, and must then still have time for a download of its own.
const PATIENCE: Duration = Duration::from_secs(10);

/// One caller's request for a document.
pub(super) struct Lookup<'a> {
    forwarder: &'a Forwarder,
    store: &'a DocumentStore,
    open: &'a InFlight,
    head: Head<'a>,
    wanted: DocumentRequest,
    began: Instant,
}

impl Forwarder {
    /// `None` unless the request is for a document that the cache takes.
    pub(super) fn document_lookup<'a>(
        &'a self,
        open: &'a InFlight,
        target: ApiTarget<'_>,
        head: Head<'a>,
    ) -> Option<Box<Lookup<'a>>> {
        let store = self.documents.as_ref().filter(|_| !head.has_body)?;
        let wanted = DocumentRequest::of(&open.cluster.id, head.method, target, head.headers)?;
        Some(Box::new(Lookup { forwarder: self, store, open, head, wanted, began: Instant::now() }))
    }
}

impl<'a> Lookup<'a> {
    pub async fn run(self: Box<Self>) -> Result<SentReply<'a>, Refusal> {
        for _ in 0..ROUNDS {
            let answered = match self.store.get(&self.wanted.key) {
                Some(StoredDocument::Bypass { .. }) => break,
                Some(StoredDocument::Document(document)) => self.revalidate(&document).await?,
                // A caller with a copy of its own will most likely get a 304, so it takes no
                // `DownloadClaim`, which would make other callers wait for it.
                None if self.head.headers.contains_key(IF_NONE_MATCH) => {
                    self.keep(self.send(self.head.headers).await?, None).await?
                }
                None => match self.store.claim(&self.wanted.key) {
                    Ok(claim) => {
                        self.keep(self.send(self.head.headers).await?, Some(claim)).await?
                    }
                    Err(download) => self.wait_for(download).await,
                },
            };
            if let Some(answered) = answered {
                return Ok(answered);
            }
        }
        self.send(self.head.headers).await
    }

    /// Asks, as the caller, whether `document` is current. Here and below, `None` asks for another
    /// round.
    async fn revalidate(&self, document: &Document) -> Result<Option<SentReply<'a>>, Refusal> {
        let mut conditional = self.head.headers.clone();
        conditional.insert(IF_NONE_MATCH, document.validator.clone());
        conditional.remove(IF_MODIFIED_SINCE);
        let (mut reply, generation) = self.send(&conditional).await?;
        if reply.status() != StatusCode::NOT_MODIFIED {
            return self.keep((reply, generation), None).await;
        }
        if !document.is_confirmed_by(reply.headers(), &generation.pool) {
            self.store.remove(&self.wanted.key);
            return Ok(None);
        }
        let own_copy = self.head.headers.get(IF_NONE_MATCH);
        if !own_copy.is_some_and(|etag| document.has_etag(etag)) {
            // The reply may hold the body after it has been evicted, so the caller is charged for it.
            let Ok(charge) = self.open.account().charge(document.body.len(), Need::Optional) else {
                return self.send(self.head.headers).await.map(Some);
            };
            self.store.saved_bytes.inc_by(document.body.len() as u64);
            *reply.status_mut() = StatusCode::OK;
            document.describe(reply.headers_mut());
            *reply.body_mut() = UpstreamBody::whole(charge.attach_to(document.body.clone()));
        }
        self.store.hits.inc();
        Ok(Some((reply, generation)))
    }

    /// Stores the reply if it may be. It is read whole first, so that a caller who reads slowly does
    /// not hold up those who wait for it.
    async fn keep(
        &self,
        (mut reply, generation): SentReply<'a>,
        claim: Option<DownloadClaim<'_>>,
    ) -> Result<Option<SentReply<'a>>, Refusal> {
        let (key, namespace) = (&self.wanted.key, self.open.cluster.id.namespace());
        let Some(document) = Document::of(&reply, &generation.pool) else {
            return Ok(Some((reply, generation)));
        };
        let claim = match claim.map_or_else(|| self.store.claim(key), Ok) {
            Ok(claim) => claim,
            Err(_) if self.began.elapsed() >= PATIENCE => return Ok(Some((reply, generation))),
            Err(download) => {
                drop(reply);
                return Ok(self.wait_for(download).await);
            }
        };
        let is_own = self.is_the_api_servers_own().await;
        if is_own == Some(false) {
            self.store.bypass(key, namespace);
        }
        if is_own != Some(true) {
            return Ok(Some((reply, generation)));
        }

        self.store.misses.inc();
        let mut body = Vec::new();
        let mut charge = self.open.account().empty_charge();
        while let Some(chunk) = reply.body_mut().chunk().await {
            let Ok(chunk) = chunk else { return Ok(None) };
            if body.len() + chunk.len() > self.store.largest_document() {
                self.store.bypass(key, namespace);
                return Ok(None);
            }
            body.extend_from_slice(&chunk);
            // A caller that is short of memory gets the document as a stream.
            if charge.resize(body.capacity(), Need::Optional).is_err() {
                drop((reply, body, claim));
                return self.send(self.head.headers).await.map(Some);
            }
        }
        // Move the charge into the blocking task, since that runs on if this request is cancelled.
        let headers = reply.headers().clone();
        let checked = spawn_blocking(move || (DocumentBody::check(body, &headers), charge)).await;
        let Ok((body, mut charge)) = checked else { return Ok(None) };
        let body = match body {
            Ok(whole) => self.store.insert(key, namespace, document, whole),
            Err(cut) => cut,
        };
        charge.shrink_to(body.len());
        *reply.body_mut() = UpstreamBody::whole(charge.attach_to(body));
        Ok(Some((reply, generation)))
    }

    /// An aggregated API may answer each caller differently under one ETag, so its documents are not
    /// stored. Nor are those whose APIService the credential may not read. `None` means that the
    /// cluster gave no clear answer.
    async fn is_the_api_servers_own(&self) -> Option<bool> {
        let Some(name) = &self.wanted.api_service else {
            return Some(true);
        };
        let target = format!("/apis/apiregistration.k8s.io/v1/apiservices/{name}");
        let reply = self.forwarder.read(self.open, &target, "application/json").await.ok()?;
        let service: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        match reply.status() {
            StatusCode::OK if service["kind"] == "APIService" => {
                Some(service["spec"]["service"].is_null())
            }
            StatusCode::FORBIDDEN => Some(false),
            _ => None,
        }
    }

    async fn send(&self, headers: &HeaderMap) -> Result<SentReply<'a>, Refusal> {
        let head = Head { headers, ..self.head };
        Sending::new(self.forwarder, self.open, head, Upload::default()).run().await
    }

    /// Waits for another caller's download. The next round still asks the cluster as this caller,
    /// since the cluster may refuse it.
    async fn wait_for(&self, download: CancellationToken) -> Option<SentReply<'a>> {
        let _ = timeout_at(self.began + PATIENCE, download.cancelled()).await;
        None
    }
}
