//! A panic in a background task ends the process.
//!
//! Serving on without a source, a probe, a renewal or the sweep would hand out access that was
//! revoked, and look healthy meanwhile. A panic on a data thread costs only its own request, unless
//! it is in the sweep, whose end `serve` waits for.

use std::panic;
use std::thread;

use tokio::sync::mpsc;

use crate::net::listener::DATA_THREAD;

/// Resolves, with the thread's name, at the first panic on any thread but a data thread.
pub fn in_background() -> impl Future<Output = Option<String>> {
    let (sender, mut panics) = mpsc::unbounded_channel();
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        let name = thread::current().name().unwrap_or_default().to_owned();
        if !name.starts_with(DATA_THREAD) {
            let _ = sender.send(name);
        }
    }));
    async move { panics.recv().await }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::process::Command;

    use super::*;
    use crate::net::listener::Workers;

    /// The hook is for the whole process, so it would hear of any other test's panic.
    #[test]
    fn the_hook_is_tested_in_a_process_of_its_own() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        let output = alone.args(["--ignored", "a_panic_in_a_detached_task"]).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }

    #[tokio::test]
    #[ignore = "the test above runs it"]
    async fn a_panic_in_a_detached_task_is_noticed_unless_it_is_a_requests() {
        let noticed = in_background();
        let start = |name| Workers::start(name, NonZeroUsize::MIN).unwrap();
        let data = start(DATA_THREAD);
        let probe = start("probe");
        assert!(data.spawn(async { panic!("in a request") }).await.is_err());
        let page =
            data.spawn(async { drop(tokio::task::spawn_blocking(|| panic!("in a page")).await) });
        page.await.unwrap();
        drop(probe.spawn(async { panic!("in a probe") }));
        assert_eq!(noticed.await.unwrap(), "probe-0");
    }
}
