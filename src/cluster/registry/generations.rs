//! A cluster's generations: which one a request gets, and how they follow the cluster's Secret.
//!
//! Nothing here waits or reads a clock. [`Cluster`] does both.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Cluster, Generation};
use crate::cluster::credential::Mint;
use crate::cluster::spec::{Candidate, ClusterSpec};
use crate::model::Refusal;

pub struct Generations {
    view: ArcSwap<GenerationSet>,
    rotation: Mutex<Rotation>,
}

/// The specs and their generations. It is replaced whole, so a request never sees half of a change.
pub struct GenerationSet {
    pub latest: Arc<ClusterSpec>,
    /// The spec in use: `latest`, or the last good one while `latest` is unusable.
    pub serving: Arc<ClusterSpec>,
    pub last_good_until: Option<Instant>,
    /// One generation for each of `serving`'s candidates, best first.
    pub generations: Vec<Arc<Generation>>,
}

/// What a request can do right now.
pub enum GenerationChoice {
    Use(Arc<Generation>),
    Refuse(Refusal),
    /// A UID is expected, and the best generation's endpoint has not been checked yet.
    AwaitUidCheck,
    /// Every generation is rejected or has been tried, or there is none.
    Exhausted,
}

#[derive(Default)]
struct Rotation {
    in_use: Option<Candidate>,
    at: Option<Timestamp>,
}

impl Generations {
    /// There are no generations until [`Self::serve`] is called.
    pub fn new(spec: Arc<ClusterSpec>) -> Self {
        Self { view: ArcSwap::from_pointee(GenerationSet::empty(spec)), rotation: Mutex::default() }
    }

    pub fn view(&self) -> Guard<Arc<GenerationSet>> {
        self.view.load()
    }

    pub fn rotated_at(&self) -> Option<Timestamp> {
        self.rotation.lock().at
    }

    /// Serves `spec`, or keeps the last good one if only its Secrets have become unusable.
    ///
    /// Returns true if the last good spec has just taken over, to serve until `until`.
    pub fn update(&self, spec: Arc<ClusterSpec>, until: Instant, owner: &Cluster) -> bool {
        let view = self.view.load_full();
        let is_unusable =
            |candidate: &Candidate| spec.resolution.unusable.contains(&candidate.secret);
        // The last good spec must not dial a cluster that is now reached only through its agent.
        let keeps_last_good = spec.fault().is_some()
            && view.serving.candidates().iter().all(is_unusable)
            && view.serving.meta.agent.is_some() == spec.meta.agent.is_some();
        if view.generations.is_empty() || !keeps_last_good {
            self.serve(spec, owner);
            return false;
        }
        self.view.store(Arc::new(GenerationSet {
            latest: spec,
            serving: view.serving.clone(),
            last_good_until: Some(view.last_good_until.unwrap_or(until)),
            generations: view.generations.clone(),
        }));
        view.last_good_until.is_none()
    }

    /// Stops serving the last good spec if its time is up. Returns whether it did.
    pub fn expire_last_good(&self, now: Instant, owner: &Cluster) -> bool {
        let view = self.view.load_full();
        let is_expired = view.last_good_until.is_some_and(|until| until <= now);
        if is_expired {
            self.serve(view.latest.clone(), owner);
        }
        is_expired
    }

    /// Serves `spec`. Each unchanged generation is kept, and so is the pool of each unchanged endpoint.
    pub fn serve(&self, spec: Arc<ClusterSpec>, owner: &Cluster) {
        let old = self.view.load_full();
        let mut generations: Vec<Arc<Generation>> = Vec::new();
        for candidate in spec.candidates() {
            if let Some(kept) = old.generations.iter().find(|old| old.is_for(candidate)) {
                generations.push(kept.clone());
                continue;
            }
            let mut all = old.generations.iter().chain(&generations).map(Arc::as_ref);
            let sibling = all.find(|other| *other.pool.endpoint() == *candidate.endpoint);
            generations.push(Arc::new(Generation::new(owner, candidate, sibling)));
        }
        self.replace(GenerationSet { generations, ..GenerationSet::empty(spec) });
    }

    pub fn clear(&self) {
        self.replace(GenerationSet::empty(self.view.load().latest.clone()));
    }

    /// Notes which credential is in use. Returns its candidate if it has replaced another.
    pub fn detect_rotation(&self, now: Timestamp) -> Option<Candidate> {
        let view = self.view.load();
        let active = view.serving.candidates().get(view.active()?)?;
        let mut rotation = self.rotation.lock();
        let previous = rotation.in_use.replace(active.clone())?;
        if previous.is_equivalent(active) {
            return None;
        }
        rotation.at = Some(now);
        Some(active.clone())
    }

    /// Installs `view`, and retires the pools that it no longer has.
    fn replace(&self, view: GenerationSet) {
        let view = Arc::new(view);
        for old in &self.view.swap(view.clone()).generations {
            if !view.generations.iter().any(|new| Arc::ptr_eq(&new.pool, &old.pool)) {
                old.pool.retire();
            }
        }
    }
}

impl GenerationSet {
    fn empty(spec: Arc<ClusterSpec>) -> Self {
        Self { latest: spec.clone(), serving: spec, last_good_until: None, generations: Vec::new() }
    }

    /// Picks the best generation that is neither rejected nor in `tried`.
    pub fn select(&self, tried: &[Arc<Generation>]) -> GenerationChoice {
        let is_usable = |generation: &&Arc<Generation>| {
            generation.rejected_at().is_none()
                && !tried.iter().any(|tried| Arc::ptr_eq(tried, generation))
        };
        let Some(generation) = self.generations.iter().find(is_usable) else {
            return GenerationChoice::Exhausted;
        };
        match self.admits(generation) {
            Some(Ok(())) => GenerationChoice::Use(generation.clone()),
            Some(Err(refusal)) => GenerationChoice::Refuse(refusal),
            None => GenerationChoice::AwaitUidCheck,
        }
    }

    pub fn last_rejection(&self) -> Option<Instant> {
        self.generations.iter().filter_map(|generation| generation.rejected_at()).max()
    }

    /// The index of the generation that new requests get.
    pub fn active(&self) -> Option<usize> {
        self.generations.iter().position(|generation| generation.rejected_at().is_none())
    }

    /// The message for a cluster that rejects every generation, without its subject.
    pub fn rejection(&self) -> String {
        let places = Vec::from_iter(self.serving.candidates().iter().map(Candidate::place));
        let remedy = match self.serving.candidates().first().and_then(|first| first.mint.as_deref())
        {
            None => "write a valid one to",
            Some(Mint::Registered(_)) => "run `fleetgate register` again for",
            Some(_) => "let it know the identity that is minted for",
        };
        format!("rejects every credential (401); {remedy} {}", places.join(" or "))
    }
}
