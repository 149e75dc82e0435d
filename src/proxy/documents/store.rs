//! The stored documents. Equal bodies are held once, by a digest of the bytes that were received.
//!
//! A body takes room until the last reply that uses it has ended, so `maxSize` bounds all of them.
//! Room is made in the namespace that has brought in the most, so one tenant's documents cannot push
//! out those of the others.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge, Registry};
use tokio_util::sync::CancellationToken;

use super::Document;
use crate::util::digest::{Digest, sha256};

/// The memory of an entry, apart from its headers and its body.
const ENTRY_COST: usize = 1 << 10;
const MAX_DOCUMENT: usize = 32 << 20;

pub struct Store {
    max_size: usize,
    entries: Mutex<Entries>,
    bodies: Arc<Bodies>,
    /// The documents that are being downloaded. Each token is cancelled when its download ends.
    downloads: Mutex<HashMap<Digest, CancellationToken>>,
    pub hits: IntCounter,
    pub misses: IntCounter,
    pub saved_bytes: IntCounter,
    evictions: IntCounter,
}

#[derive(Clone)]
pub enum Stored {
    Document(Arc<Document>),
    /// The document is too large, or may be an aggregated API's.
    Bypass,
}

/// The right to download one document. Others wait until it is dropped.
pub struct Claim<'a> {
    store: &'a Store,
    key: Digest,
}

#[derive(Default)]
struct Entries {
    by_key: HashMap<Digest, Entry>,
    shares: HashMap<Arc<str>, Share>,
    clock: u64,
}

struct Entry {
    stored: Stored,
    namespace: Arc<str>,
    used_at: u64,
    /// What it added to the cache: its own cost, and its body unless that was there already.
    weight: usize,
    _room: Room,
}

#[derive(Default)]
struct Share {
    weight: usize,
    /// Its keys, the least recently used first.
    by_age: BTreeMap<u64, Digest>,
}

struct Bodies {
    by_digest: Mutex<HashMap<Digest, Weak<Body>>>,
    used: IntGauge,
}

struct Body {
    bytes: Box<[u8]>,
    digest: Digest,
    room: Room,
}

struct SharedBody(Arc<Body>);

/// Bytes that count against `maxSize` until this is dropped.
struct Room(Arc<Bodies>, usize);

impl Store {
    pub fn new(max_size: usize, metrics: &Registry) -> prometheus::Result<Self> {
        let name = |suffix| format!("fleetgate_document_cache_{suffix}");
        let counter = |suffix, help| {
            let counter = IntCounter::new(name(suffix), help)?;
            metrics.register(Box::new(counter.clone())).map(|()| counter)
        };
        let used = IntGauge::new(name("bytes"), "What the document cache holds.")?;
        metrics.register(Box::new(used.clone()))?;
        Ok(Self {
            max_size,
            entries: Mutex::default(),
            bodies: Arc::new(Bodies { by_digest: Mutex::default(), used }),
            downloads: Mutex::default(),
            hits: counter("hits_total", "Stored documents that a cluster confirmed.")?,
            misses: counter("misses_total", "Documents that were downloaded to be stored.")?,
            saved_bytes: counter(
                "saved_bytes_total",
                "The bodies that were served from the cache.",
            )?,
            evictions: counter("evictions_total", "Entries that were dropped to make room.")?,
        })
    }

    pub fn largest_document(&self) -> usize {
        MAX_DOCUMENT.min(self.max_size / 2)
    }

    pub fn get(&self, key: &Digest) -> Option<Stored> {
        let mut entries = self.entries.lock();
        let entry = entries.remove(key)?;
        let stored = entry.stored.clone();
        entries.insert(*key, entry);
        Some(stored)
    }

    pub fn remove(&self, key: &Digest) {
        self.entries.lock().remove(key);
    }

    /// Claims a download, or returns the token of the one that is under way.
    pub fn claim(&self, key: &Digest) -> Result<Claim<'_>, CancellationToken> {
        let mut downloads = self.downloads.lock();
        if let Some(download) = downloads.get(key) {
            return Err(download.clone());
        }
        downloads.insert(*key, CancellationToken::new());
        Ok(Claim { store: self, key: *key })
    }

    /// Stores `document` with `body`. Returns it, or `None` if open replies leave no room.
    pub fn insert(
        &self,
        key: &Digest,
        namespace: &str,
        document: Document,
        body: &[u8],
    ) -> Option<Arc<Document>> {
        let digest = sha256([body]);
        let cost = ENTRY_COST + document.headers_size();
        let mut entries = self.entries.lock();
        let known = self.bodies.by_digest.lock().get(&digest).and_then(Weak::upgrade);
        let weight = cost + if known.is_some() { 0 } else { body.len() };
        entries.remove(key);
        self.make_room(&mut entries, weight)?;
        let shared = known.unwrap_or_else(|| {
            let body = Arc::new(Body { bytes: body.into(), digest, room: self.take(body.len()) });
            self.bodies.by_digest.lock().insert(digest, Arc::downgrade(&body));
            body
        });
        let document = Arc::new(document.with_body(Bytes::from_owner(SharedBody(shared))));
        entries
            .insert(*key, self.entry(Stored::Document(document.clone()), namespace, weight, cost));
        Some(document)
    }

    /// Notes that requests with this key are to be forwarded as any other.
    pub fn bypass(&self, key: &Digest, namespace: &str) {
        let mut entries = self.entries.lock();
        entries.remove(key);
        if self.make_room(&mut entries, ENTRY_COST).is_some() {
            entries.insert(*key, self.entry(Stored::Bypass, namespace, ENTRY_COST, ENTRY_COST));
        }
    }

    /// `weight` counts against the namespace. `cost` leaves out the body, which takes its own room.
    fn entry(&self, stored: Stored, namespace: &str, weight: usize, cost: usize) -> Entry {
        Entry { stored, namespace: namespace.into(), used_at: 0, weight, _room: self.take(cost) }
    }

    fn make_room(&self, entries: &mut Entries, bytes: usize) -> Option<()> {
        while self.bodies.used.get() as usize + bytes > self.max_size {
            let heaviest = entries.shares.values().max_by_key(|share| share.weight)?;
            let oldest = *heaviest.by_age.values().next()?;
            entries.remove(&oldest);
            self.evictions.inc();
        }
        Some(())
    }

    fn take(&self, bytes: usize) -> Room {
        self.bodies.used.add(bytes as i64);
        Room(self.bodies.clone(), bytes)
    }
}

impl Entries {
    fn insert(&mut self, key: Digest, entry: Entry) {
        self.clock += 1;
        let share = self.shares.entry(entry.namespace.clone()).or_default();
        share.weight += entry.weight;
        share.by_age.insert(self.clock, key);
        self.by_key.insert(key, Entry { used_at: self.clock, ..entry });
    }

    fn remove(&mut self, key: &Digest) -> Option<Entry> {
        let entry = self.by_key.remove(key)?;
        let share = self.shares.get_mut(&entry.namespace)?;
        share.weight -= entry.weight;
        share.by_age.remove(&entry.used_at);
        if share.by_age.is_empty() {
            self.shares.remove(&entry.namespace);
        }
        Some(entry)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some(download) = self.store.downloads.lock().remove(&self.key) {
            download.cancel();
        }
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        let mut by_digest = self.room.0.by_digest.lock();
        // An equal body may have been stored since this one's last user let go of it.
        if by_digest.get(&self.digest).is_some_and(|body| body.strong_count() == 0) {
            by_digest.remove(&self.digest);
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.0.used.sub(self.1 as i64);
    }
}

impl AsRef<[u8]> for SharedBody {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

#[cfg(test)]
mod tests {
    use http::Response;
    use serde_json::json;

    use super::*;
    use crate::testing::fixtures;

    const BODY: usize = 100 << 10;

    fn insert(store: &Store, key: u8, namespace: &str, content: u8) -> Option<Arc<Document>> {
        let spec = fixtures::spec(&[fixtures::kubeconfig_of("https://127.0.0.1:1", "token")]);
        let cluster = fixtures::cluster(&fixtures::config(&json!({})), spec);
        let reply = Response::builder().header("etag", "\"tag\"").body(()).unwrap();
        let document = Document::of(&reply, &cluster.generations()[0].pool).unwrap();
        store.insert(&[key; 32], namespace, document, &[content; BODY])
    }

    /// It has room for three bodies.
    fn store() -> Store {
        Store::new(4 * BODY - 1, &Registry::new()).unwrap()
    }

    fn kept(store: &Store) -> Vec<u8> {
        (0..=u8::MAX).filter(|key| store.entries.lock().by_key.contains_key(&[*key; 32])).collect()
    }

    #[test]
    fn equal_bodies_are_held_once_and_go_with_their_last_entry() {
        let store = store();
        (0..100).for_each(|key| drop(insert(&store, key, &format!("tenant-{key}"), 0)));
        assert_eq!(kept(&store).len(), 100);
        assert!(store.bodies.used.get() < (BODY + 100 * 1200) as i64);

        (0..100).for_each(|key| store.remove(&[key; 32]));
        assert_eq!((store.bodies.used.get(), store.bodies.by_digest.lock().len()), (0, 0));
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
    fn a_body_that_a_reply_still_holds_outlives_its_entry_and_keeps_its_room() {
        let store = store();
        let held = Vec::from_iter((0..3).map(|key| insert(&store, key, "a", key).unwrap()));
        assert!(insert(&store, 3, "a", 3).is_none());
        assert_eq!(held[1].body, [1; BODY][..]);
        drop(held);
        assert!(insert(&store, 3, "a", 3).is_some());
    }
}
