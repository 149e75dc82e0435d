//! Counts what hyper, h2 and rustls allocate, and compares that with `net::budget::costs`.
//!
//! Only this thread's allocations are counted, so the other end of each connection has its own.

mod callers;
mod clusters;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;

struct Scale {
    near: Runtime,
    far: Handle,
    _stop: oneshot::Sender<()>,
}

impl Scale {
    fn new() -> Self {
        let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
        let (far, (stop, stopped)) = (runtime(), oneshot::channel());
        let handle = far.handle().clone();
        std::thread::spawn(move || far.block_on(stopped));
        Self { near: runtime(), far: handle, _stop: stop }
    }

    /// Runs `work` on the other thread. Its result is not dropped here.
    async fn far<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        self.far.spawn(work).await.unwrap()
    }

    /// The result of `work`, and by how much this thread's memory grew meanwhile.
    fn weigh<T>(&self, work: impl Future<Output = T>) -> (T, usize) {
        let mut result = None;
        let settled = async {
            result = Some(work.await);
            // Over loopback, whatever has been sent has arrived, and needs only its turn.
            for _ in 0..100 {
                tokio::task::yield_now().await;
            }
        };
        let growth = allocation_counter::measure(|| self.near.block_on(settled)).bytes_current;
        (result.unwrap(), growth.max(0) as usize)
    }
}

/// A charge that is far too high fails too, since the test would then prove nothing.
#[track_caller]
fn assert_covers(charged: usize, allocated: usize) {
    assert!(
        (charged / 8..=charged).contains(&allocated),
        "{allocated} allocated, {charged} charged"
    );
}
