//! A count that every thread changes, but whose shared value is seldom written.
//!
//! Each thread has a [`Tab`], which takes its changes until they leave the range from zero to one
//! block. Only then does it report to the shared count. So a thread sees its own changes exactly,
//! and misses at most one block of each other thread's.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

pub struct Level {
    block: isize,
    reported: AtomicIsize,
    unreported: Mutex<Vec<(ThreadId, Arc<AtomicIsize>)>>,
}

/// One thread's access to a [`Level`]. Another thread may use it too, at the cost of contention.
pub struct Tab {
    level: Arc<Level>,
    unreported: Arc<AtomicIsize>,
}

impl Level {
    pub fn new(block: usize) -> Arc<Self> {
        let (reported, unreported) = Default::default();
        Arc::new(Self { block: block as isize, reported, unreported })
    }

    /// The count, with what every thread has yet to report.
    pub fn exact(&self) -> usize {
        let unreported: isize = self.unreported.lock().iter().map(|(_, it)| it.load(Relaxed)).sum();
        (self.reported.load(Relaxed) + unreported).max(0) as usize
    }

    /// The calling thread's tab.
    pub fn tab(self: &Arc<Self>) -> Tab {
        let this_thread = thread::current().id();
        let mut all = self.unreported.lock();
        let found = all.iter().find(|(thread, _)| *thread == this_thread);
        let unreported = found.map(|(_, unreported)| unreported.clone()).unwrap_or_else(|| {
            let unreported = Arc::<AtomicIsize>::default();
            all.push((this_thread, unreported.clone()));
            unreported
        });
        Tab { level: self.clone(), unreported }
    }
}

impl Tab {
    pub fn get(&self) -> usize {
        (self.level.reported.load(Relaxed) + self.unreported.load(Relaxed)).max(0) as usize
    }

    pub fn add(&self, change: isize) {
        let unreported = self.unreported.fetch_add(change, Relaxed) + change;
        if !(0..=self.level.block).contains(&unreported) {
            // Keep half a block, so that the next change in either direction is likely to fit.
            let report = unreported - self.level.block / 2;
            self.unreported.fetch_sub(report, Relaxed);
            self.level.reported.fetch_add(report, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_within_a_block_are_never_reported() {
        let level = Level::new(1000);
        let tab = level.tab();
        for change in [900, -900].repeat(50) {
            tab.add(change);
            assert_eq!((level.reported.load(Relaxed), tab.get()), (0, change.max(0) as usize));
        }
    }

    #[test]
    fn a_thread_never_sees_too_much_and_misses_at_most_a_block_of_another() {
        let level = Level::new(1000);
        let tabs =
            [level.tab(), thread::scope(|scope| scope.spawn(|| level.tab()).join().unwrap())];
        let (mut random, mut held) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..10_000 {
            let change = random.isize(-held.min(1500)..1500);
            tabs[random.usize(..2)].add(change);
            held += change;
            assert_eq!(level.exact(), held as usize);
            assert!(tabs.iter().all(|tab| (0..=1000).contains(&(held - tab.get() as isize))));
        }
    }
}
