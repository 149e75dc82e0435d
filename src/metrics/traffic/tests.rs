use super::*;

fn cluster(name: &str) -> ClusterId {
    ClusterId::parse(&format!("capi/team-a/{name}")).unwrap()
}

fn running(max_series: usize) -> Arc<Traffic> {
    let traffic = Arc::new(Traffic::new(max_series));
    let collected = traffic.clone();
    tokio::spawn(async move { collected.collect_forever().await });
    traffic
}

fn send(traffic: &Traffic, user: &str, name: &str, requests: u64) {
    let tally = traffic.tally(user.into(), cluster(name));
    (0..requests).for_each(|_| tally.count_request());
}

fn requests(report: &TrafficReport) -> Vec<(&str, u64)> {
    report.items.iter().map(|item| (&*item.user, item.counts.requests)).collect()
}

#[tokio::test(start_paused = true)]
async fn requests_are_forgotten_after_two_windows_and_an_open_stream_is_not() {
    let traffic = running(0);
    let watcher = traffic.tally("watcher".into(), cluster("a"));
    let _stream = watcher.count_stream();
    send(&traffic, "ann", "a", 3);
    send(&traffic, "ann", "b", 4);
    sleep(2 * WINDOW - COLLECT_EVERY).await;
    assert_eq!(requests(&traffic.report(None)), [("ann", 7), ("watcher", 0)]);
    assert_eq!(requests(&traffic.report(Some(&cluster("b")))), [("ann", 4)]);
    sleep(2 * COLLECT_EVERY).await;
    let report = traffic.report(None);
    assert_eq!(requests(&report), [("watcher", 0)]);
    assert_eq!((report.seconds, report.total.streams), (65, 1));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_names_takes_bounded_room_and_leaves_a_busy_caller_exact() {
    let traffic = running(0);
    send(&traffic, "busy", "a", 5);
    for number in 0..30_000 {
        send(&traffic, &format!("user-{number}"), "a", 1);
    }
    send(&traffic, "busy", "a", 5);
    for report in [traffic.report(None), traffic.report(Some(&cluster("a")))] {
        assert_eq!(requests(&report)[0], ("busy", 10));
        assert_eq!(report.items.len(), MAX_REPORTED);
    }
    assert_eq!(traffic.report(None).total.requests, 30_010);
    assert!(traffic.tallies.lock().is_empty());
    let window = &traffic.tables.lock().present;
    assert!(window.callers.rows().count() <= MAX_CALLERS);
    assert!(window.callers_on_clusters.rows().count() <= MAX_CALLERS_ON_CLUSTERS);
}

#[tokio::test(start_paused = true)]
async fn the_series_pass_to_the_busiest_callers_and_none_counts_down() {
    let traffic = running(2);
    let series = || {
        let mut all =
            Vec::from_iter(traffic.series().iter().map(|(u, c)| format!("{u}={}", c.requests)));
        all.sort();
        all.join(" ")
    };
    for (user, requests) in [("ann", 1), ("bob", 5), ("cy", 9)] {
        send(&traffic, user, "a", requests);
    }
    assert_eq!(series(), "=9 ann=1 bob=5");
    sleep(WINDOW + COLLECT_EVERY).await;
    send(&traffic, "ann", "a", 1);
    send(&traffic, "cy", "a", 2);
    assert_eq!(series(), "=10 bob=5 cy=2");
    assert!(running(0).series().is_empty());
}
