//! Threads that each have a runtime of their own, so that no task ever changes threads.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;

use crate::metrics::Gauge;

/// The prefix of the names of the threads that serve callers.
pub const DATA_THREAD: &str = "data";

#[derive(Clone)]
pub struct Workers(Arc<[Worker]>);

struct Worker {
    runtime: Handle,
    load: Gauge,
}

impl Workers {
    /// Starts `count` threads, which last as long as the process.
    pub fn start(name: &str, count: NonZeroUsize) -> io::Result<Self> {
        let start = |number| {
            let runtime = Builder::new_current_thread()
                .thread_name(format!("{name}-blocking"))
                .on_thread_park(super::nap::take_if_busy)
                .enable_all()
                .build()?;
            let worker = Worker { runtime: runtime.handle().clone(), load: Gauge::default() };
            let thread = std::thread::Builder::new().name(format!("{name}-{number}"));
            thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(worker)
        };
        (0..count.get()).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// The calling runtime as the only worker.
    #[cfg(test)]
    pub fn here() -> Self {
        Self([Worker { runtime: Handle::current(), load: Gauge::default() }].into())
    }

    /// The tasks alive on all threads.
    pub fn tasks(&self) -> usize {
        self.0.iter().map(|worker| worker.runtime.metrics().num_alive_tasks()).sum()
    }

    /// Runs one task on each thread.
    pub fn spawn_on_each<F: Future<Output = ()> + Send + 'static>(
        &self,
        task: impl Fn() -> F,
    ) -> Vec<JoinHandle<()>> {
        self.0.iter().map(|worker| worker.runtime.spawn(task())).collect()
    }

    /// Runs `task` on the thread that has the fewest tasks.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        let worker = self.0.iter().min_by_key(|worker| worker.load.get()).unwrap_or(&self.0[0]);
        let counted = worker.load.count();
        // An async block would have room for `task` twice, before and after its start.
        worker.runtime.spawn(task.map(|()| drop(counted)))
    }
}
