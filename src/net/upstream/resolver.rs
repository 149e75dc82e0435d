//! DNS look-ups, kept apart from all other work and from one another.
//!
//! `getaddrinfo` blocks a thread and cannot be cancelled. So a name has one look-up in flight,
//! however many dials wait for it, and each runs on a thread of its own. Names wait for a thread in
//! separate lanes by how their last look-up went, so those whose name server hangs delay no name
//! that has been answering.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce};

/// The threads of each [`NameSpeed`].
const THREADS: [usize; 3] = [128, 512, 32];
/// A look-up that takes longer puts its name in [`NameSpeed::Slow`].
const PROMPT: Duration = Duration::from_secs(2);
const REMEMBERED_NAMES: usize = 100_000;

type PendingAddresses = SetOnce<Result<Vec<IpAddr>, String>>;
type LookUp = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;

#[derive(Clone, Copy)]
enum NameSpeed {
    Prompt,
    New,
    Slow,
}

struct Resolver {
    look_up: Box<LookUp>,
    in_flight: Mutex<HashMap<String, Weak<PendingAddresses>>>,
    lanes: quick_cache::sync::Cache<String, NameSpeed>,
    threads: [Arc<Semaphore>; 3],
}

/// Looks a host up. Cancelling this leaves the look-up running for other dials.
pub async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    static SYSTEM: LazyLock<Arc<Resolver>> = LazyLock::new(|| {
        Resolver::new(THREADS, |host| Ok((host, 0).to_socket_addrs()?.map(|at| at.ip()).collect()))
    });
    let addresses = match host.parse() {
        Ok(address) => vec![address],
        Err(_) => SYSTEM.resolve(host).await?,
    };
    Ok(addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect())
}

impl Resolver {
    fn new(
        threads: [usize; 3],
        look_up: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            look_up: Box::new(look_up),
            in_flight: Mutex::default(),
            lanes: quick_cache::sync::Cache::new(REMEMBERED_NAMES),
            threads: threads.map(|count| Arc::new(Semaphore::new(count))),
        })
    }

    async fn resolve(self: &Arc<Self>, host: &str) -> io::Result<Vec<IpAddr>> {
        let joined = self.in_flight.lock().get(host).and_then(Weak::upgrade);
        let answer = match joined {
            Some(answer) => answer,
            None => {
                let lane = self.lanes.get(host).unwrap_or(NameSpeed::New);
                let thread = self.threads[lane as usize].clone().acquire_owned().await;
                self.start(host, thread.map_err(io::Error::other)?)?
            }
        };
        answer.wait().await.clone().map_err(io::Error::other)
    }

    /// Joins the look-up that another dial has started meanwhile, if there is one.
    fn start(
        self: &Arc<Self>,
        host: &str,
        thread: OwnedSemaphorePermit,
    ) -> io::Result<Arc<PendingAddresses>> {
        let mut in_flight = self.in_flight.lock();
        if let Some(answer) = in_flight.get(host).and_then(Weak::upgrade) {
            return Ok(answer);
        }
        let answer = Arc::new(PendingAddresses::new());
        let resolver = self.clone();
        let name = host.to_owned();
        let slot = answer.clone();
        std::thread::Builder::new().name("dns".into()).spawn(move || {
            let began = Instant::now();
            let addresses = (resolver.look_up)(&name).map_err(|error| error.to_string());
            let lane = if began.elapsed() < PROMPT { NameSpeed::Prompt } else { NameSpeed::Slow };
            resolver.in_flight.lock().remove(&name);
            resolver.lanes.insert(name, lane);
            drop(thread);
            let _ = slot.set(addresses);
        })?;
        in_flight.insert(host.into(), Arc::downgrade(&answer));
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn names_that_hang_take_a_thread_each_and_delay_no_name_that_has_been_answering() {
        let gate = Arc::new(tokio::sync::Mutex::new(()));
        let calls = Arc::new(AtomicUsize::new(0));
        let hang = gate.clone();
        let count = calls.clone();
        let resolver = Resolver::new([1, 3, 1], move |host| {
            if host != "good" {
                count.fetch_add(1, Relaxed);
                drop(hang.blocking_lock());
            }
            Ok(vec![[192, 0, 2, 1].into()])
        });
        resolver.resolve("good").await.unwrap();

        let hanging = gate.lock().await;
        // Each dial gives up at once, as one does at its timeout.
        for host in ["a", "a", "a", "b", "a", "b"] {
            assert!(resolver.resolve(host).now_or_never().is_none());
        }
        assert_eq!(resolver.threads[NameSpeed::New as usize].available_permits(), 1);
        for n in 0..600 {
            assert!(resolver.resolve(&format!("c{n}")).now_or_never().is_none());
        }
        resolver.resolve("good").await.unwrap();
        assert!(calls.load(Relaxed) <= 3);
        drop(hanging);
        resolver.resolve("c599").await.unwrap();
    }
}
