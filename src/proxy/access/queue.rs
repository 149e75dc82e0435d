//! The order in which reviews get their turn, so that one party's flood delays only its own.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::util::digest::Digest;

/// Reviews that may wait for each one in flight.
const PLACES_PER_TURN: usize = 1024;
/// One user may take one in this many of the turns for each [`ReviewKind`]. A turn is the right to
/// have one review in flight.
const USERS_PER_KIND: usize = 4;

/// The kind of a review, which picks its queue. Renewals wait apart from first reviews, so that no
/// flood of new ones delays the revocation of a known caller's token or grant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ReviewKind {
    NewToken,
    KnownToken,
    NewAccess,
    KnownAccess,
}

pub struct Queues {
    shared: [Queue; 4],
    /// A user's reviews wait here first, so that none can fill a shared queue.
    by_user: DashMap<(Digest, ReviewKind), Arc<Queue>>,
    turns: usize,
    /// The longest wait in each queue.
    patience: Duration,
}

struct Queue {
    places: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

/// The permit to wait in a queue, and the permit to send the review once that wait is over.
type Permits = [OwnedSemaphorePermit; 2];

pub struct ReviewTurn<'a> {
    _shared: Permits,
    _own: Option<(Permits, UserQueue<'a>)>,
}

/// Forgets a user's queue when its last review leaves.
struct UserQueue<'a> {
    queues: &'a Queues,
    key: (Digest, ReviewKind),
    queue: Arc<Queue>,
}

impl Queues {
    pub fn new(turns: usize, patience: Duration) -> Self {
        Self { shared: [turns; 4].map(Queue::new), by_user: DashMap::new(), turns, patience }
    }

    /// Waits for a turn. Returns `None` if a queue is full, or the wait is too long.
    pub async fn turn(&self, kind: ReviewKind, user: Option<Digest>) -> Option<ReviewTurn<'_>> {
        let mut own = None;
        if let Some(user) = user {
            let new = || Arc::new(Queue::new(self.turns.div_ceil(USERS_PER_KIND)));
            let queue = self.by_user.entry((user, kind)).or_insert_with(new).clone();
            let entry = UserQueue { queues: self, key: (user, kind), queue };
            own = Some((entry.queue.wait(self.patience).await?, entry));
        }
        Some(ReviewTurn {
            _shared: self.shared[kind as usize].wait(self.patience).await?,
            _own: own,
        })
    }
}

impl Queue {
    fn new(turns: usize) -> Self {
        let places = Semaphore::new(turns * PLACES_PER_TURN).into();
        Self { places, turns: Semaphore::new(turns).into() }
    }

    async fn wait(&self, patience: Duration) -> Option<Permits> {
        let place = self.places.clone().try_acquire_owned().ok()?;
        let turn = timeout(patience, self.turns.clone().acquire_owned()).await.ok()?.ok()?;
        Some([place, turn])
    }
}

impl Drop for UserQueue<'_> {
    fn drop(&mut self) {
        // The queue is unused if only the map and this guard refer to it.
        self.queues.by_user.remove_if(&self.key, |_, queue| Arc::strong_count(queue) == 2);
    }
}
