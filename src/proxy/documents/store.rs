//! The stored documents. Equal bodies are held once, by a digest of the bytes that were received.
//!
//! Room is made in the namespace that holds the most, so one tenant's documents cannot push out those
//! of the others. A body that outlives its entry is held only by replies, whose callers pay for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge, Registry};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Document, DocumentBody};
use crate::util::digest::{Digest, sha256};

/// The memory of an entry, apart from its headers and its body.
const ENTRY_OVERHEAD: usize = 1 << 10;
const MAX_DOCUMENT: usize = 32 << 20;
/// How long a document is passed on before the cache tries it again. The reason may have gone, as
/// when the credential has been given more rights.
const BYPASS: Duration = Duration::from_mins(5);

pub struct DocumentStore {
    max_size: usize,
    entries: Mutex<Entries>,
    /// The documents that are being downloaded. Each token is cancelled when its download ends.
    downloads: Mutex<HashMap<Digest, CancellationToken>>,
    pub hits: IntCounter,
    pub misses: IntCounter,
    pub saved_bytes: IntCounter,
    evictions: IntCounter,
    size: IntGauge,
}

#[derive(Clone)]
pub enum StoredDocument {
    Document(Arc<Document>),
    /// The document is too large, or may be an aggregated API's.
    Bypass {
        until: Instant,
    },
}

/// The right to download one document. Others wait until it is dropped.
pub struct DownloadClaim<'a> {
    store: &'a DocumentStore,
    key: Digest,
}

#[derive(Default)]
struct Entries {
    by_key: HashMap<Digest, StoreEntry>,
    total: StoreContents,
    shares: HashMap<Arc<str>, NamespacePart>,
    clock: u64,
}

struct StoreEntry {
    stored: StoredDocument,
    /// The digest of the document's body, or of nothing for a bypass.
    digest: Digest,
    namespace: Arc<str>,
    used_at: u64,
}

/// One namespace's part of the cache. A body that others have too counts here in full.
#[derive(Default)]
struct NamespacePart {
    holdings: StoreContents,
    /// Its keys, the least recently used first.
    by_age: BTreeMap<u64, Digest>,
}

/// The memory of some entries, in which each distinct body counts once.
#[derive(Default)]
struct StoreContents {
    bytes: usize,
    /// Each body, with the number of entries that have it.
    bodies: HashMap<Digest, (Bytes, usize)>,
}

impl DocumentStore {
    pub fn new(max_size: usize, metrics: &Registry) -> prometheus::Result<Self> {
        let name = |suffix| format!("fleetgate_document_cache_{suffix}");
        let counter = |suffix, help| {
            let counter = IntCounter::new(name(suffix), help)?;
            metrics.register(Box::new(counter.clone())).map(|()| counter)
        };
        let size = IntGauge::new(name("bytes"), "What the document cache holds.")?;
        metrics.register(Box::new(size.clone()))?;
        Ok(Self {
            max_size,
            entries: Mutex::default(),
            downloads: Mutex::default(),
            hits: counter("hits_total", "Stored documents that a cluster confirmed.")?,
            misses: counter("misses_total", "Documents that were downloaded to be stored.")?,
            saved_bytes: counter(
                "saved_bytes_total",
                "The bodies that were served from the cache.",
            )?,
            evictions: counter("evictions_total", "Entries that were dropped to make room.")?,
            size,
        })
    }

    pub fn largest_document(&self) -> usize {
        MAX_DOCUMENT.min(self.max_size / 2)
    }

    pub fn get(&self, key: &Digest) -> Option<StoredDocument> {
        let is_over = |stored: &StoredDocument| matches!(stored, StoredDocument::Bypass { until } if *until <= Instant::now());
        self.entries.lock().mark_used(key).filter(|stored| !is_over(stored))
    }

    pub fn remove(&self, key: &Digest) {
        let mut entries = self.entries.lock();
        entries.remove(key);
        self.size.set(entries.total.bytes as i64);
    }

    /// Claims a download, or returns the token of the one that is under way.
    pub fn claim(&self, key: &Digest) -> Result<DownloadClaim<'_>, CancellationToken> {
        let mut downloads = self.downloads.lock();
        if let Some(download) = downloads.get(key) {
            return Err(download.clone());
        }
        downloads.insert(*key, CancellationToken::new());
        Ok(DownloadClaim { store: self, key: *key })
    }

    /// Stores `document` with `body`, and returns the cache's copy of the body.
    pub fn insert(
        &self,
        key: &Digest,
        namespace: &str,
        mut document: Document,
        body: DocumentBody,
    ) -> Bytes {
        let DocumentBody { bytes, digest } = body;
        let mut entries = self.entries.lock();
        let known = entries.total.bodies.get(&digest).map(|(body, _)| body.clone());
        let body = known.unwrap_or(bytes);
        document.body = body.clone();
        entries.insert(key, namespace, StoredDocument::Document(document.into()), digest);
        self.evict(&mut entries);
        body
    }

    /// Notes that requests with this key are to be forwarded as any other, for a while.
    pub fn bypass(&self, key: &Digest, namespace: &str) {
        let bypass = StoredDocument::Bypass { until: Instant::now() + BYPASS };
        let mut entries = self.entries.lock();
        entries.insert(key, namespace, bypass, sha256([&[][..]]));
        self.evict(&mut entries);
    }

    fn evict(&self, entries: &mut Entries) {
        while entries.total.bytes > self.max_size
            && let Some(largest) = entries.shares.values().max_by_key(|share| share.holdings.bytes)
            && let Some(&oldest) = largest.by_age.values().next()
        {
            entries.remove(&oldest);
            self.evictions.inc();
        }
        self.size.set(entries.total.bytes as i64);
    }
}

impl Entries {
    fn insert(&mut self, key: &Digest, namespace: &str, stored: StoredDocument, digest: Digest) {
        self.remove(key);
        self.clock += 1;
        let entry = StoreEntry { stored, digest, namespace: namespace.into(), used_at: self.clock };
        let share = self.shares.entry(entry.namespace.clone()).or_default();
        share.by_age.insert(entry.used_at, *key);
        share.holdings.add(&entry);
        self.total.add(&entry);
        self.by_key.insert(*key, entry);
    }

    fn mark_used(&mut self, key: &Digest) -> Option<StoredDocument> {
        let entry = self.by_key.get_mut(key)?;
        let by_age = &mut self.shares.get_mut(&entry.namespace)?.by_age;
        self.clock += 1;
        by_age.remove(&std::mem::replace(&mut entry.used_at, self.clock));
        by_age.insert(self.clock, *key);
        Some(entry.stored.clone())
    }

    fn remove(&mut self, key: &Digest) {
        if let Some(entry) = self.by_key.remove(key)
            && let Some(share) = self.shares.get_mut(&entry.namespace)
        {
            self.total.remove(&entry);
            share.holdings.remove(&entry);
            share.by_age.remove(&entry.used_at);
            if share.by_age.is_empty() {
                self.shares.remove(&entry.namespace);
            }
        }
    }
}

impl StoreEntry {
    /// Its memory apart from the body, and its body.
    fn parts(&self) -> (usize, Bytes) {
        match &self.stored {
            StoredDocument::Document(document) => {
                (ENTRY_OVERHEAD + document.headers_size(), document.body.clone())
            }
            StoredDocument::Bypass { .. } => (ENTRY_OVERHEAD, Bytes::new()),
        }
    }
}

impl StoreContents {
    fn add(&mut self, entry: &StoreEntry) {
        let (overhead, body) = entry.parts();
        let (body, users) = self.bodies.entry(entry.digest).or_insert((body, 0));
        self.bytes += overhead + if *users == 0 { body.len() } else { 0 };
        *users += 1;
    }

    fn remove(&mut self, entry: &StoreEntry) {
        let (overhead, body) = entry.parts();
        self.bytes -= overhead;
        match self.bodies.get_mut(&entry.digest) {
            Some((_, users)) if *users > 1 => *users -= 1,
            _ => {
                self.bodies.remove(&entry.digest);
                self.bytes -= body.len();
            }
        }
    }
}

impl Drop for DownloadClaim<'_> {
    fn drop(&mut self) {
        if let Some(download) = self.store.downloads.lock().remove(&self.key) {
            download.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use http::Response;
    use serde_json::json;

    use super::*;
    use crate::testing::fixtures;

    const BODY: usize = 100 << 10;

    fn insert(store: &DocumentStore, key: u8, namespace: &str, content: u8) -> Bytes {
        let spec = fixtures::spec(&[fixtures::kubeconfig_of("https://127.0.0.1:1", "token")]);
        let cluster = fixtures::cluster(&fixtures::config(&json!({})), spec);
        let reply = Response::builder().header("etag", "\"tag\"").body(()).unwrap();
        let document = Document::of(&reply, &cluster.generations()[0].pool).unwrap();
        let body = DocumentBody { bytes: vec![content; BODY].into(), digest: [content; 32] };
        store.insert(&[key; 32], namespace, document, body)
    }

    /// It has room for three bodies.
    fn store() -> DocumentStore {
        DocumentStore::new(4 * BODY - 1, &Registry::new()).unwrap()
    }

    fn kept(store: &DocumentStore) -> Vec<u8> {
        (0..=u8::MAX).filter(|key| store.entries.lock().by_key.contains_key(&[*key; 32])).collect()
    }

    #[test]
    fn equal_bodies_are_held_once_and_go_with_their_last_entry() {
        let store = store();
        (0..100).for_each(|key| drop(insert(&store, key, &format!("tenant-{key}"), 0)));
        assert_eq!(kept(&store).len(), 100);
        assert!(store.size.get() < (BODY + 100 * 1200) as i64);

        (0..100).for_each(|key| store.remove(&[key; 32]));
        assert_eq!((store.size.get(), store.entries.lock().total.bodies.len()), (0, 0));
    }

    #[test]
    fn the_namespace_that_holds_the_most_loses_what_it_used_least_recently() {
        let store = store();
        insert(&store, 0, "quiet", 0);
        for key in 1..20 {
            insert(&store, key, "flooding", key);
            store.get(&[1; 32]);
        }
        assert_eq!(kept(&store), [0, 1, 19]);
    }

    #[test]
    fn a_body_counts_against_a_namespace_however_often_and_by_whomever_it_was_stored() {
        let store = store();
        insert(&store, 0, "quiet", 0);
        for key in 1..20 {
            insert(&store, 100, "first", key);
            insert(&store, key, "flooding", key);
            insert(&store, key, "flooding", key);
            store.remove(&[100; 32]);
        }
        assert_eq!(kept(&store), [0, 18, 19]);
    }

    #[test]
    fn replies_that_nobody_reads_keep_their_bodies_and_push_out_no_other_namespace() {
        let store = store();
        insert(&store, 0, "quiet", 0);
        let unread = Vec::from_iter((1..20).map(|key| insert(&store, key, "flooding", key)));
        assert_eq!(kept(&store), [0, 18, 19]);
        assert_eq!(unread[0], [1; BODY][..]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_document_that_was_passed_on_is_tried_again_later() {
        let store = store();
        store.bypass(&[0; 32], "a");
        assert!(matches!(store.get(&[0; 32]), Some(StoredDocument::Bypass { .. })));
        tokio::time::advance(BYPASS).await;
        assert!(store.get(&[0; 32]).is_none());
    }
}
