//! Mixed traffic and cluster churn leak no sockets, tasks or metric series.

use lab::{Proxy, Soak, eventually};

use crate::support::Tenant;

/// Counts the proxy's connections from callers, its data-path tasks and its per-cluster series.
async fn holdings(proxy: &Proxy) -> [usize; 3] {
    let scrape = proxy.admin("/metrics").await.text();
    let series = scrape.lines().filter(|line| line.contains("cluster=")).count();
    let data_tasks = proxy.metric("fleetgate_tasks{thread=\"data\"}").await;
    [proxy.metric("fleetgate_caller_connections").await as usize, data_tasks as usize, series]
}

#[tokio::test]
async fn after_a_soak_sockets_tasks_and_series_are_back_at_their_baseline() {
    let tenant = Tenant::new().await;
    // Allow one call of each kind at a time, so that few idle connections to the management cluster
    // remain to be counted as open descriptors.
    let proxy = tenant
        .proxy()
        .with(&serde_json::json!({"management": {"maxConcurrentCalls": 1}}))
        .start()
        .await;
    let control = async || {
        [
            proxy.metric("process_open_fds").await,
            proxy.metric("fleetgate_tasks{thread=\"control\"}").await,
        ]
    };
    let baseline = holdings(&proxy).await;
    let control_baseline = control().await;

    let mut soak = Soak::new(&tenant.fleet.management, &tenant.ns, &proxy).await;
    for _ in 0..10 {
        assert!(soak.round().await > 20);
    }
    eventually("the baseline", async || {
        let now = holdings(&proxy).await;
        let control_now = control().await;
        let is_spare = |index: usize| control_now[index] <= control_baseline[index] + 4.0;
        (now == baseline && is_spare(0) && is_spare(1)).then_some(()).ok_or((
            now,
            baseline,
            control_now,
            control_baseline,
        ))
    })
    .await;
}
