//! `fleetgate get`.

use lab::fixtures::*;
use lab::{Kubectl, Proxy, free_address};
use serde_json::{Value, json};

use crate::support::*;

/// Enrols the working clusters `a` and `b`, which have the label `up`, and the unreachable cluster
/// `down`. Each working cluster gets a ConfigMap in a namespace with the tenant's name.
async fn setting() -> (Tenant, Proxy, Kubectl) {
    let tenant = Tenant::new().await;
    let ns = &tenant.ns;
    for (name, cluster) in [("a", &tenant.fleet.a), ("b", &tenant.fleet.b)] {
        cluster.apply(&object("v1", "Namespace", "", ns)).await;
        cluster.apply(&labelled(config_map(ns, &format!("in-{name}")), &json!({"test": ns}))).await;
        let secret = labelled_secret(ns, name, &cluster.admin().kubeconfig());
        tenant.apply(&labelled(secret, &json!({"up": "yes"}))).await;
    }
    tenant.enrol("down", &tenant.fleet.a.admin().via(free_address()).kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let user = Kubectl::new(&proxy.operator(&tenant.id("secret", "a")));
    (tenant, proxy, user)
}

/// Returns a table's rows with single spaces, and without the last column, whose age varies.
fn cells(table: &str) -> Vec<String> {
    let row =
        |line: &str| Vec::from_iter(line.split_whitespace()).split_last().unwrap().1.join(" ");
    table.lines().map(row).collect()
}

async fn on_a_terminal(user: &Kubectl, arguments: &str) -> String {
    let mut terminal = std::process::Command::new("script");
    let line = format!("{BINARY} {arguments} --kubeconfig {}", user.kubeconfig);
    terminal.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
    lab::run(terminal, "").await.ok()
}

#[tokio::test]
async fn get_shows_the_servers_columns_behind_the_cluster_and_names_those_that_failed() {
    let (tenant, _proxy, user) = setting().await;
    let ns = &tenant.ns;
    let [a, b, down] = ["a", "b", "down"].map(|name| tenant.id("secret", name));
    let get = async |arguments: &str| {
        run_beside(&user, &format!("get {arguments} --cluster-selector up")).await
    };

    let all = run_beside(&user, &format!("get cm -n {ns}")).await;
    assert_eq!(
        cells(&all.stdout),
        ["CLUSTER NAME DATA", &format!("{a} in-a 0"), &format!("{b} in-b 0")]
    );
    assert_contains(&all.stderr, &format!("error: {down}: "));
    assert_contains(all.failed(), "1 of 3 clusters failed");

    let everywhere = get(&format!("ConfigMap -A -l test={ns} --no-headers")).await.ok();
    assert_eq!(cells(&everywhere), [format!("{a} {ns} in-a 0"), format!("{b} {ns} in-b 0")]);
    assert!(
        !get("svc").await.ok().contains("SELECTOR")
            && get("svc -o wide").await.ok().contains("SELECTOR")
    );
    let names = get("clusterroles.rbac.authorization.k8s.io view -o name").await.ok();
    assert_eq!(
        names.lines().next().unwrap(),
        format!("{a}   clusterrole.rbac.authorization.k8s.io/view")
    );

    let list: Value =
        serde_json::from_str(&get(&format!("configmaps -n {ns} -o json")).await.ok()).unwrap();
    assert_eq!(list["items"][1]["kind"], "ConfigMap");
    assert_eq!(list["items"][1]["metadata"]["annotations"], json!({"fleetgate.dev/cluster-id": b}));
    let one = get(&format!("cm/in-b -n {ns} -o yaml")).await.ok();
    assert!(one.contains("name: in-b") && one.matches("kind: ConfigMap").count() == 1, "{one}");

    assert_contains(
        get(&format!("cm absent -n {ns}")).await.failed(),
        "no cluster has ConfigMap absent",
    );
    assert_contains(get("nonsense").await.failed(), "no cluster has a resource nonsense");
    let none = get(&format!("deploy -n {ns}")).await;
    assert_eq!(
        (none.code, &*none.stdout, &*none.stderr),
        (Some(0), "", "note: no resources found\n")
    );
    let refused = get("deploy -l !!").await.failed();
    assert!(refused.starts_with("error: "), "{refused}");
    assert_contains(get("deploy,svc -w").await.failed(), "--watch takes one resource");
    assert_contains(run_beside(&user, "get ns --context lab").await.stderr, "--cluster picks");
}

#[tokio::test]
async fn a_custom_resource_is_found_wherever_it_is_and_an_ambiguous_name_is_refused() {
    let (tenant, _proxy, user) = setting().await;
    let short = tenant.ns.replace('-', "");
    let install = async |cluster: &lab::Cluster, group: &str| {
        let crd = crd(&format!("{group}.{short}.example/v1/Gadget"), "Cluster");
        cluster.install(&merged(crd, &json!({"spec": {"names": {"shortNames": [short]}}}))).await;
        cluster.apply(&object(&format!("{group}.{short}.example/v1"), "Gadget", "", "g")).await;
    };
    let says = async |arguments: &str, wanted: &str| {
        lab::eventually(wanted, async || {
            let output = run_beside(&user, &format!("get {arguments} --cluster-selector up")).await;
            if output.code == Some(1) && output.stderr.contains(wanted) {
                Ok(output.stdout)
            } else {
                Err(output)
            }
        })
        .await
    };
    install(&tenant.fleet.b, "first").await;
    let a = tenant.id("secret", "a");
    let b = tenant.id("secret", "b");
    assert_eq!(
        cells(&says(&short, &format!("error: {a}: ")).await),
        ["CLUSTER NAME", &format!("{b} g")]
    );

    install(&tenant.fleet.a, "second").await;
    says(&short, "clusters differ").await;
    assert_contains(
        says(&format!("gadgets.v1.second.{short}.example g"), &format!("error: {b}: ")).await,
        &a,
    );
}

#[tokio::test]
async fn progress_is_shown_on_a_terminal_and_then_erased() {
    let (_tenant, _proxy, user) = setting().await;
    let screen = on_a_terminal(&user, "get ns default --cluster-selector up").await;
    assert_contains(screen, "Heard from 2 clusters, of which 0 failed...\r\x1b[KCLUSTER");
}

#[tokio::test]
async fn an_objects_text_cannot_steer_a_terminal_and_reaches_a_pipe_exactly() {
    let (tenant, _proxy, user) = setting().await;
    let hostile = "a\x1b]0;title\x07\u{9b}2J\u{202e}z";
    let map = object("v1", "ConfigMap", &tenant.ns, "hostile");
    let map = merged(map, &json!({"data": {"k": hostile}}));
    tenant.fleet.a.create(&tenant.fleet.a.admin(), &map).await;
    let get = |format| format!("get cm hostile -n {} --cluster a -o {format}", tenant.ns);
    for format in ["json", "yaml", "jsonpath={.data.k}", "custom-columns=K:.data.k"] {
        let screen = on_a_terminal(&user, &get(format)).await;
        assert_contains(&screen, "title");
        assert!(!screen.contains(['\x07', '\u{9b}', '\u{202e}']), "{format}: {screen:?}");
    }
    assert_eq!(run_beside(&user, &get("jsonpath={.data.k}")).await.ok(), hostile);
}

#[tokio::test]
async fn a_cluster_with_an_odd_answer_is_shown_or_named_and_misleads_no_other() {
    let deep = format!("{{\"items\":{}{}}}", "[".repeat(200), "]".repeat(200));
    let plain = json!({"items": [{"metadata": {"name": "untabled"}}]}).to_string();
    let lie = json!({"resource": "secrets", "singularResource": "namespaces", "scope": "Cluster"});
    let discovery =
        json!({"items": [{"versions": [{"version": "v1", "resources": [lie]}]}]}).to_string();
    let mut builder = proxy().file("real", &fleet().await.a.admin().kubeconfig());
    for (name, answer) in [("deep", deep), ("plain", plain), ("text", "\"ok\"".into())] {
        let discovery = discovery.clone();
        let server = lab::Scripted::start(move |request| {
            let is_lying = request.uri().path() == "/api" && name == "plain";
            std::future::ready(Ok(lab::reply(
                200,
                if is_lying { &discovery } else { &answer }.clone(),
            )))
        });
        builder = builder.file(name, &server.await.kubeconfig());
    }
    let proxy = builder.start().await;
    let user = Kubectl::new(&proxy.operator("file/default/real"));

    let output = run_beside(&user, "get namespaces").await;
    for shown in ["file/default/plain   untabled", "file/default/real    kube-system"] {
        assert_contains(&output.stdout, shown);
    }
    for named in
        ["error: file/default/deep: ", "error: file/default/text: ", "2 of 4 clusters failed"]
    {
        assert_contains(&output.stderr, named);
    }
    assert_contains(run_beside(&user, "get ns/").await.failed(), "cannot be empty");
}

#[tokio::test]
async fn clusters_are_chosen_by_id_or_name_and_a_failure_is_short() {
    let (tenant, _proxy, user) = setting().await;
    let [a, b, down] = ["a", "b", "down"].map(|name| tenant.id("secret", name));
    let get = async |clusters: &str| {
        run_beside(&user, &format!("-n {} get cm {clusters}", tenant.ns)).await
    };

    assert_eq!(cells(&get("--cluster b").await.ok())[1..], [format!("{b} in-b 0")]);
    assert_eq!(get(&format!("--cluster {a} --cluster b")).await.ok().lines().count(), 3);
    assert_contains(get("--cluster absent").await.failed(), "no such cluster absent");

    assert_contains(get("in-a typo --cluster a,down").await.stderr, "has ConfigMap typo");

    let failure = get("--cluster a,down").await.stderr;
    let [cause, count] = Vec::from_iter(failure.lines())[..] else { panic!("{failure}") };
    assert!(cause.matches(&down).count() == 1 && !cause.contains("/health"), "{cause}");
    assert_eq!(
        count,
        format!("error: 1 of 2 clusters failed; `fleetgate clusters {down}` says more")
    );
}

#[tokio::test]
async fn request_timeout_fails_only_the_cluster_that_is_late() {
    let silent = lab::Scripted::start(|_| std::future::pending()).await;
    let proxy = proxy().file("real", &fleet().await.a.admin().kubeconfig());
    let proxy = proxy.file("silent", &silent.kubeconfig()).start().await;
    let user = Kubectl::new(&proxy.operator("file/default/real"));
    let output = run_beside(&user, "get ns default --request-timeout 3").await;
    assert_contains(&output.stdout, "file/default/real   default");
    assert_contains(
        &output.stderr,
        "file/default/silent: the cluster did not answer in full within the time",
    );
}

/// For one cluster, the output must be kubectl's own, with the cluster in front of a table's rows.
#[tokio::test]
async fn resources_formats_and_sorting_are_kubectls() {
    let (tenant, _proxy, user) = setting().await;
    let ns = &tenant.ns;
    tenant.fleet.a.apply(&object("v1", "ServiceAccount", ns, "default")).await;
    for (name, memory, tier) in
        [("web-10", "1Gi", "b"), ("web-9", "2Gi", "a"), ("db", "999Mi", "c")]
    {
        let container =
            json!({"name": "c", "image": name, "resources": {"requests": {"memory": memory}}});
        let pod =
            merged(object("v1", "Pod", ns, name), &json!({"spec": {"containers": [container]}}));
        let labels = json!({"app.kubernetes.io/part-of": name, "tier": tier});
        tenant.fleet.a.apply(&labelled(pod, &labels)).await;
    }
    let spec = json!({"spec": {"type": "ExternalName", "externalName": "a.example"}});
    tenant.fleet.a.apply(&merged(object("v1", "Service", ns, "out"), &spec)).await;
    let job = json!({"template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}}});
    tenant
        .fleet
        .a
        .apply(&merged(object("batch/v1", "Job", ns, "once"), &json!({"spec": job})))
        .await;

    let columns = user
        .home
        .write("columns.txt", "\u{feff}NAME  TIER\r\nmetadata.name  metadata.labels.tier\r\n");
    let template = user.home.write("template.txt", "{range .items[*]}{.metadata.name}\n{end}");
    let both = async |arguments: &str| {
        let line = format!("get -n {ns} {arguments}");
        (run_beside(&user, &format!("{line} --cluster a")).await.ok(), user.run(&line).await.ok())
    };
    let is_age = |word: &&str| word.starts_with(char::is_numeric) && word.ends_with(['s', 'm']);
    let words = |table: &str, skipped| {
        let row = |line: &str| {
            Vec::from_iter(line.split_whitespace().skip(skipped).filter(|word| !is_age(word)))
                .join(" ")
        };
        Vec::from_iter(table.lines().map(row))
    };
    for arguments in [
        "pods,svc,deploy",
        "all",
        "all -o name",
        "pods db web-9",
        "pod/db svc/out",
        "pods --show-labels -L tier,app.kubernetes.io/part-of -o wide",
        "pods --sort-by .metadata.name",
        "pods --sort-by={.spec.containers[0].resources.requests.memory}",
        "pods --sort-by metadata.labels.tier -o name",
        r"pods -o custom-columns=N:.metadata.name,Of:metadata.labels.app\.kubernetes\.io/part-of,X:.no",
        "pods -o custom-columns=IMAGES:.spec.containers[*].image --no-headers",
    ] {
        let (ours, kubectls) = both(arguments).await;
        assert_eq!(words(&ours, 1), words(&kubectls, 0), "{arguments}");
    }
    let (from_file, _) = both(&format!("pod db -o custom-columns-file={columns}")).await;
    assert_eq!(words(&from_file, 1), ["NAME TIER", "db c"]);
    for arguments in [
        "pods -o jsonpath={.items[*].metadata.name}",
        &format!("pods -o jsonpath-file={template}"),
        "pods -o jsonpath={.items[*]['metadata.name','metadata.labels.tier']}",
        "pods -o jsonpath={.items[2,0].spec.containers[].image}",
        "pods -o jsonpath={range.items[*]}{.metadata.name},{end}",
        r#"all -o jsonpath={.items[?(@.metadata.labels.tier!="a")].metadata.name}"#,
        r#"all -o jsonpath={.items[?(@.spec['containers'][0].image!="d,b")].metadata.name}"#,
        "pods -o jsonpath={.items[-1:].kind}:{..image}:{.absent}",
        r#"pods -o jsonpath={.items[?(@.metadata.labels.tier=="a")].metadata.name}{"}\n"}"#,
        "pods -o jsonpath={.items[?(@.spec.terminationGracePeriodSeconds>29)].metadata.name}",
        "pods -o jsonpath={.items[0]['kind','apiVersion']}",
        r"pod db -o jsonpath={.metadata.labels.app\.kubernetes\.io/part-of}",
        r"pod db -o jsonpath={.metadata.labels['app\.kubernetes\.io/part-of']}",
        "pod/db -o jsonpath={.metadata.labels}{.spec.containers[0].resources.*}",
    ] {
        let (ours, kubectls) = both(arguments).await;
        assert_eq!(ours, kubectls, "{arguments}");
    }

    let (ours, kubectls) = both("pods -o jsonpath-as-json={.items[*].metadata.labels}").await;
    assert_eq!(words(&ours, 0), words(&kubectls, 0));

    let rows = r#"jsonpath={range .items[*]}{.metadata.name}{"\t"}{range .spec.containers[*]}[{.name}]{end}{'\n'}{end}"#;
    let mut command = beside(&user, &format!("get pods -n {ns} --cluster a -o"));
    command.arg(rows);
    assert_eq!(lab::run(command, "").await.ok(), "db\t[c]\nweb-10\t[c]\nweb-9\t[c]\n");
    let each = run_beside(&user, "get ns default --cluster a,b -o jsonpath={.metadata.name}").await;
    assert_eq!(each.ok(), "default\ndefault");
    let unsorted =
        run_beside(&user, &format!("get pods -n {ns} --cluster a --sort-by .absent")).await;
    assert_contains(unsorted.failed(), "no object has the field");
}

#[tokio::test]
async fn a_cluster_that_lacks_the_resource_is_said_to() {
    let (tenant, _proxy, user) = setting().await;
    let group = format!("{}.example/v1", tenant.ns);
    tenant.fleet.a.install(&crd(&format!("{group}/Backup"), "Namespaced")).await;
    let arguments = format!("get backups.{}.example -A --cluster-selector up", tenant.ns);
    let expected =
        format!("{}: the cluster does not serve backups of {group}", tenant.id("secret", "b"));
    let said = async || run_beside(&user, &arguments).await.failed().contains(&expected);
    lab::until("discovery to have the resource", said).await;
}

#[tokio::test]
async fn a_watch_shows_each_change_in_each_format_and_says_what_becomes_of_clusters() {
    let (tenant, mut proxy, user) = setting().await;
    let ns = &tenant.ns;
    let [a, b, down] = ["a", "b", "down"].map(|name| tenant.id("secret", name));
    let watch = |name: &str, flags: &str| {
        let mut command = beside(&user, &format!("get cm -n {ns} -w{flags}"));
        lab::Process::spawn(&mut command, user.home.join(name))
    };
    let table = watch("table", "");
    let events = watch("events", " --output-watch-events -o name");
    let named = watch("named", r#" later -o jsonpath={.kind}/{.metadata.name};"#);
    let shows = async |process: &lab::Process, row: &str| {
        let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        lab::until(row, async || process.log().lines().any(|line| words(line).contains(row))).await;
    };
    for row in ["CLUSTER NAME DATA AGE", &format!("{a} in-a"), &format!("{b} in-b")] {
        shows(&table, row).await;
    }
    shows(&table, &format!("error: {down}: ")).await;
    shows(&events, &format!("ADDED {b} configmap/in-b")).await;

    let later = tenant.fleet.b.apply(&config_map(ns, "later")).await;
    shows(&table, &format!("{b} later 0")).await;
    shows(&named, "ConfigMap/later;").await;
    assert!(!named.log().contains("in-a"), "{}", named.log());
    tenant.fleet.b.delete(&later).await;
    shows(&events, &format!("DELETED {b} configmap/later")).await;

    tenant.enrol("down", &tenant.fleet.a.admin().kubeconfig()).await;
    shows(&table, &format!("note: {down}: it is watched again")).await;
    tenant.unenrol("a").await;
    shows(&table, &format!("note: {a}: it has left the watch")).await;
    proxy.restart().await;
    tenant.fleet.b.apply(&config_map(ns, "after-restart")).await;
    shows(&table, "note: the watch has ended").await;
    shows(&table, &format!("{b} after-restart")).await;
    assert_eq!(table.log().matches("CLUSTER").count(), 1);
}
