//! No cluster is deployed to twice.

use lab::fixtures::*;
use lab::{Kubectl, Relay};

use super::*;

#[tokio::test]
async fn labels_wait_for_the_hand_over_wherever_the_manager_sees_the_original() {
    let mut setting = Setting::new("sveltos").await;
    let targets = ["sveltos", "argocd"].map(|form| setting.target(form, &json!({})));
    // The budget is for changes of the file, and must not delay what the cluster's object says.
    let settings = json!({"targets": targets, "prune": {"maxPerHour": 0}});
    let _replica = setting.publisher.set(&settings).start().await;
    let ns = &setting.tenant.ns;
    let originals = [
        ("capi", capi_cluster(ns, "c"), "sveltos"),
        ("sveltos", sveltos_cluster(ns, "c", &json!({})), "sveltos"),
        ("argocd", argocd_secret(ns, "c", "https://api.invalid", &json!({})), "argocd"),
        ("secret", labelled_secret(ns, "other", &""), "neither"),
    ];
    for (source, original, seen_by) in originals {
        let id = setting.tenant.id(source, original["metadata"]["name"].as_str().unwrap());
        for (env, handed_over) in
            [("a", json!(null)), ("b", json!("true")), ("c", json!("pending"))]
        {
            let labels = json!({"env": env, "fleetgate.dev/handed-over": handed_over});
            setting.tenant.apply(&labelled(original.clone(), &labels)).await;
            for form in ["sveltos", "argocd"] {
                let is_withheld = form == seen_by && handed_over != "true";
                setting
                    .has_labels(
                        form,
                        &id,
                        if is_withheld { json!({}) } else { json!({"env": env}) },
                    )
                    .await;
            }
        }
    }
}

#[tokio::test]
async fn a_pointer_whose_hand_over_vanishes_keeps_its_labels_and_is_paused_until_the_label_is_back()
{
    let mut setting = Setting::new("sveltos").await;
    let selected = json!({"labelSelector": "env=prod"});
    let targets = ["sveltos", "argocd"].map(|form| setting.target(form, &selected));
    let replica = setting.publisher.set(&json!({"targets": targets})).start().await;
    let ns = &setting.tenant.ns;
    let argocd = argocd_secret(ns, "c", "https://api.invalid", &json!({}));
    for (form, original, pause) in [
        ("sveltos", sveltos_cluster(ns, "c", &json!({})), "/spec/paused"),
        ("argocd", argocd, "/metadata/annotations/argocd.argoproj.io~1skip-reconcile"),
    ] {
        let id = &setting.tenant.id(form, "c");
        let label = async |labels| setting.tenant.apply(&labelled(original.clone(), &labels)).await;
        let is_paused = |it: &Value| it.pointer(pause).is_some_and(|it| it == true || it == "true");
        let handed_over = json!({"env": "prod", "fleetgate.dev/handed-over": "true"});
        let mistyped = json!({"env": "prod", "fleetgate.dev/handed-over": "false"});
        label(handed_over.clone()).await;
        let before = setting.has_labels(form, id, json!({"env": "prod"})).await;
        for slip in [json!({"env": "prod"}), json!({}), mistyped] {
            label(slip).await;
            let paused = setting.pointer_when(form, id, is_paused).await;
            assert_eq!(paused["metadata"]["labels"], before["metadata"]["labels"]);
            in_state(&replica, "paused", 1).await;

            label(handed_over.clone()).await;
            let resumed =
                setting.pointer_when(form, id, |it| it.is_object() && !is_paused(it)).await;
            assert_eq!(resumed["metadata"]["uid"], before["metadata"]["uid"]);
            assert_eq!(resumed["spec"], before["spec"]);
        }
    }

    // Sveltos would end the pause when the window opens.
    let window = json!({"activeWindow": {"from": "0 20 * * 5", "to": "0 7 * * 1"}});
    setting.tenant.apply(&sveltos_cluster(ns, "c", &window)).await;
    in_state(&replica, "paused", 1).await;
    let spec = &setting.pointer("sveltos", &setting.tenant.id("sveltos", "c")).await["spec"];
    assert_eq!((&spec["paused"], &spec["activeWindow"]), (&json!(true), &Value::Null));
}

#[tokio::test]
async fn a_cluster_that_moves_between_targets_never_has_two_sveltos_pointers() {
    let mut setting = Setting::new("sveltos").await;
    let elsewhere = setting.management.namespace("pointers").await;
    let targets = [
        setting.target(
            "sveltos",
            &json!({"name": "dev", "labelSelector": "env=dev", "intoNamespace": elsewhere}),
        ),
        setting.target("sveltos", &json!({"labelSelector": "env=prod"})),
    ];
    let replica =
        setting.publisher.set(&json!({"targets": targets, "prune": {"after": "1h"}})).start().await;
    let id = setting.cluster("c", json!({"env": "dev"})).await;
    in_state(&replica, "withheld", 1).await;
    setting.cluster("c", json!({"env": "prod"})).await;
    in_state(&replica, "conflict", 1).await;
    assert_eq!(setting.pointers("sveltos").await, [] as [Value; 0]);
    replica.stop().await;

    let _replica = setting.publisher.set(&json!({"prune": {"after": "0s"}})).start().await;
    setting.pointer("sveltos", &id).await;
}

#[tokio::test]
async fn labels_that_a_change_of_the_file_drops_stay_within_the_budget() {
    for change in [
        json!({"copyLabels": ["region"], "originalsIgnored": true}),
        json!({"originalsIgnored": false}),
    ] {
        let mut setting = Setting::new("sveltos").await;
        setting.retarget("sveltos", &json!({"originalsIgnored": true}));
        for name in ["a", "b", "c"] {
            setting.cluster(name, json!({"env": "prod"})).await;
        }
        let replica = setting.publisher.set(&json!({"prune": {"maxPerHour": 1}})).start().await;
        in_state(&replica, "current", 3).await;
        replica.stop().await;

        setting.retarget("sveltos", &change);
        let replica = setting.publisher.start().await;
        replica
            .metric_when("fleetgate_publish_held_back{change=\"labels\"", |held| held == 2.0)
            .await;
        let pointers = eventually("one pointer to lose its label", async || {
            let mut pointers = setting.pointers("sveltos").await;
            pointers.retain(|pointer| copied(pointer) == json!({"env": "prod"}));
            if pointers.len() == 2 { Ok(pointers) } else { Err(pointers.len()) }
        })
        .await;

        // A label that is held back still follows the cluster's own object.
        let id =
            pointers[0]["metadata"]["annotations"]["fleetgate.dev/points-at"].as_str().unwrap();
        for labels in [json!({"env": "dev"}), json!({})] {
            setting.cluster(id.rsplit('/').next().unwrap(), labels.clone()).await;
            setting.has_labels("sveltos", id, labels).await;
        }
    }
}

#[tokio::test]
async fn no_sveltos_pointer_is_made_while_another_targets_cannot_be_listed() {
    let mut setting = Setting::new("sveltos").await;
    setting.cluster("c", json!({})).await;
    let hidden = setting.management.namespace("pointers").await;
    let holder = setting.target("sveltos", &json!({"name": "holder", "intoNamespace": hidden}));
    let replica = setting.publisher.set(&json!({"targets": [holder]})).start().await;
    in_state(&replica, "withheld", 1).await;
    replica.stop().await;

    setting.confine_publisher(&everything()).await;
    let targets =
        [setting.target("sveltos", &json!({})), holder, setting.target("flux", &json!({}))];
    let replica = setting.publisher.set(&json!({"targets": targets})).spawn().await;
    replica.metric_when("fleetgate_publish_leader", |leads| leads == 1.0).await;
    // All work but the holder's two: seven of clusters, three of pointers, and the CA file.
    replica.metric_when("fleetgate_publish_watch_up", |up| up == 11.0).await;
    // A round takes the targets in order, so the first has had its turn once the last has.
    let id = setting.cluster("c", json!({"env": "new"})).await;
    setting.pointer_when("flux", &id, |it| it["metadata"]["labels"]["env"] == "new").await;
    assert_eq!(setting.pointers("sveltos").await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_replica_that_lags_in_silence_takes_no_label_back_and_deletes_no_pointer() {
    let mut setting = Setting::new("sveltos").await;
    let id = setting.cluster("c", json!({"env": "prod"})).await;
    let link = Relay::to(setting.management.address).await;
    // It would not notice the silence by itself within this test.
    let patient = json!({"management": {"watchTimeout": "290s"}, "authorization": {"cacheAllowedFor": "1h", "cacheDeniedFor": "1h"}});
    let lagging = setting.proxy.twin().with(&patient);
    let through_link = setting.management.admin().via(link.address).kubeconfig();
    lagging.folder.write("management", through_link.to_string());
    let lagging = lagging.start().await;
    let to_lagging = lagging.address;
    let at = |port: u16| json!({"proxy": {"server": format!("https://localhost:{port}")}});
    // The lagging replica must know the publisher before it is cut off.
    let replica = setting.publisher.set(&at(to_lagging.port())).start().await;
    in_state(&replica, "withheld", 1).await;
    replica.stop().await;

    link.freeze();
    let replica = setting.publisher.set(&at(setting.proxy.address.port())).start().await;
    let handed_over = json!({"env": "prod", "fleetgate.dev/handed-over": "true"});
    setting.cluster("c", handed_over.clone()).await;
    let unseen = setting.cluster("unseen", handed_over).await;
    for id in [&id, &unseen] {
        setting.has_labels("sveltos", id, json!({"env": "prod"})).await;
    }
    replica.stop().await;

    let replica = setting.publisher.set(&at(to_lagging.port())).start().await;
    in_state(&replica, "stale", 2).await;
    assert_eq!(writes(&replica).await, 0.0);
    link.mend();
    in_state(&replica, "current", 2).await;
    for id in [&id, &unseen] {
        assert_eq!(copied(&setting.pointer("sveltos", id).await), json!({"env": "prod"}));
    }
}

#[tokio::test]
async fn a_changed_into_namespace_gives_no_second_pointer_while_the_first_may_exist() {
    for form in ["sveltos", "argocd"] {
        let mut setting = Setting::new(form).await;
        let former = setting.management.namespace("pointers").await;
        setting.retarget(form, &json!({"intoNamespace": former}));
        let id =
            setting.cluster("c", json!({"env": "prod", "fleetgate.dev/handed-over": "true"})).await;
        let replica = setting.publisher.start().await;
        in_state(&replica, "current", 1).await;
        replica.stop().await;

        setting.retarget(form, &json!({}));
        let replica = setting.publisher.start().await;
        replica.logs(&format!("{former}/c-")).await;
        in_state(&replica, "conflict", 1).await;
        replica.stop().await;

        // The chart takes the rights in the former namespace away.
        setting.confine_publisher(&everything()).await;
        let replica = setting.publisher.start().await;
        let forget = format!(
            "-n {} annotate lease fleetgate-publish-{form} fleetgate.dev/published-into-",
            setting.into
        );
        replica.logs(&forget).await;
        assert_eq!(setting.pointers(form).await, [] as [Value; 0]);
        Kubectl::new(&setting.management.admin()).run(&forget).await.ok();
        setting.has_labels(form, &id, json!({"env": "prod"})).await;
    }
}
